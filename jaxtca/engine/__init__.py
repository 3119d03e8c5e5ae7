"""Map a function over blocks of sites. Independent of statistics and file formats."""

from jax import tree  # results are pytrees, and this is all of JAX that callers need

from jaxtca.engine.engine import Engine, EngineOptions
from jaxtca.engine.missing_values import map_with_missing_rerun
from jaxtca.engine.sampling import hash_site_ids, select_random_sites
from jaxtca.engine.site_arrays import SiteArrayBuilder, SiteBlock, put_sites, take_sites

__all__ = [
    "Engine",
    "EngineOptions",
    "SiteArrayBuilder",
    "SiteBlock",
    "hash_site_ids",
    "map_with_missing_rerun",
    "put_sites",
    "select_random_sites",
    "take_sites",
    "tree",
]
