"""Use the faster program, which assumes that no value is missing, wherever it suffices."""

from collections.abc import Callable

import numpy as np

from jaxtca.engine.site_arrays import put_sites


def map_with_missing_rerun[T](
    map_sites: Callable[[bool, slice | np.ndarray], T],
    find_missing: Callable[[T], np.ndarray],
    expects_missing: bool,
) -> T:
    """Run all sites, then rerun those with missing values that the program did not expect.

    Args:
        map_sites: Takes whether to allow for missing values and an index of the sites, and returns
            a pytree of arrays with one row for each of them.
        find_missing: Returns the mask of a result's sites that have missing values.
        expects_missing: Allow for missing values from the start, so that there is no rerun.
    """
    result = map_sites(expects_missing, slice(None))
    if not expects_missing and len(indices := np.flatnonzero(find_missing(result))):
        put_sites(result, indices, map_sites(True, indices))
    return result
