"""`meqtl`: cis-meQTL mapping in all cell types at once."""
