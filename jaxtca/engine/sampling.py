"""Randomness derived from site IDs, so that results do not depend on the order of sites."""

import weakref
from numbers import Integral

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.messages import Parameter

# Keyed by the seed and the `id` of an index, which is not hashable. An entry lives as long as it.
_hash_cache: dict[tuple[int, int], np.ndarray] = {}


def hash_site_ids(sites: pd.Index, seed: int = 0) -> np.ndarray:
    """Return a uniform uint64 for each ID, as a cached read-only array.

    `.view(np.uint32).reshape(-1, 2)` converts it to JAX key data.
    """
    if not isinstance(seed, Integral):
        raise InputError(Parameter("seed"), f" must be an integer, not {seed!r}.")
    key = id(sites), int(seed) % 2**64
    if key not in _hash_cache:
        ids = sites.to_numpy(dtype=object)
        hashes = pd.util.hash_array(ids, hash_key=f"{key[1]:016x}", categorize=False)
        hashes.flags.writeable = False
        _hash_cache[key] = hashes
        weakref.finalize(sites, _hash_cache.pop, key, None)
    return _hash_cache[key]


def select_random_sites(
    sites: pd.Index, size: int, seed: int = 0, among: np.ndarray | None = None
) -> np.ndarray:
    """Return the indices of at most `size` random sites, ordered by the hashes of their IDs.

    `among` restricts the choice to these indices. A smaller subsample is a prefix of a larger one.
    """
    hashes = hash_site_ids(sites, seed)
    if among is not None:
        hashes = hashes[among]
    indices = np.argpartition(hashes, size)[:size] if size < len(hashes) else np.arange(len(hashes))
    indices = indices[np.argsort(hashes[indices])]
    return indices if among is None else among[indices]
