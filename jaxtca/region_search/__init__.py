"""`regions`: runs of neighbouring sites that change together."""
