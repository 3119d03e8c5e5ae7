"""Reference panels, array annotations and an example cohort, downloaded once and verified.

This is the only package of jaxtca that uses the network. The environment variable `JAXTCA_DATA` can
be set to a directory that contains the files, or to the URL of a mirror.
"""

from jaxtca.datasets.annotation import load_annotation
from jaxtca.datasets.panels import PANELS, arthritis, panel

__all__ = ["PANELS", "arthritis", "load_annotation", "panel"]
