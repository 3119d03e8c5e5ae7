"""Windows of neighbouring sites, and their test statistic.

A site's statistic r is the correlation of its null-model scores u with the phenotype. It is a
vector if the phenotype has several design columns. A window's statistic is the same correlation for
the sum of its sites' scores,

    r_window = Σ r_j / ‖Σ u_j‖,    where ‖u_j‖ = 1, so that ‖Σ u_j‖² = Σ_jk correlation_jk.

The scores do not depend on the phenotype, so under the null hypothesis a window's r has the same
distribution as a single site's, although the correlations are estimated. This is Läuter's
standardised sum test.

All site indices in this module refer to genome order.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import special

from jaxtca.study.genome_neighbors import ScoreReader, compute_lag_correlations

# The cost of the search is proportional to this. A longer region is found as several adjacent
# windows, which are then merged.
MAX_WINDOW_SIZE = 20


class RSquaredNull(NamedTuple):
    """The null distribution of ‖r‖², Beta(column_count / 2, df / 2), which is that of an F test.

    Attributes:
        column_count: The number of the phenotype's design columns.
        df: The residual degrees of freedom.
    """

    column_count: int
    df: float

    def compute_p_value(self, r_squared: np.ndarray) -> np.ndarray:
        """Compute the p-value of ‖r‖², the proportion of variance that the phenotype explains."""
        return special.betainc(self.df / 2, self.column_count / 2, 1 - np.minimum(r_squared, 1))

    def compute_r_squared(self, p_value: np.ndarray | float) -> np.ndarray:
        """Invert `compute_p_value`."""
        return 1 - special.betaincinv(self.df / 2, self.column_count / 2, p_value)


class SiteWindows(NamedTuple):
    """Half-open ranges of site indices, from `start` to `stop`."""

    start: Int[np.ndarray, " windows"]
    stop: Int[np.ndarray, " windows"]

    @property
    def sizes(self) -> Int[np.ndarray, " windows"]:
        """The number of sites in each window."""
        return self.stop - self.start

    def select_windows(self, selection: np.ndarray) -> Self:
        """Return the windows that an index array or a Boolean mask selects."""
        return self._replace(start=self.start[selection], stop=self.stop[selection])

    def build_site_mask(self, site_count: int) -> Bool[np.ndarray, " sites"]:
        """Return whether each site lies in at least one window."""
        start_counts = np.bincount(self.start, minlength=site_count + 1)
        stop_counts = np.bincount(self.stop, minlength=site_count + 1)
        return np.cumsum(start_counts - stop_counts)[:-1] > 0

    def sum_values(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, which has sites on the first axis, over each window."""
        cumulative = np.cumsum(np.insert(values, 0, 0, axis=0), axis=0)
        return cumulative[self.stop] - cumulative[self.start]

    def iter_slices(self) -> Iterator[slice]:
        """Yield each window as a slice."""
        return map(slice, self.start.tolist(), self.stop.tolist())


def find_runs(chromosome: np.ndarray, position: np.ndarray, max_gap: float) -> SiteWindows:
    """Return each site's run: the maximal range in which neighbours are at most `max_gap` apart.

    Args:
        chromosome: Each site's chromosome, as an integer code.
        position: Each site's position, ascending within a chromosome.
        max_gap: In base pairs.
    """
    is_run_start = np.ones(len(position), bool)
    is_run_start[1:] = (np.diff(position) > max_gap) | (np.diff(chromosome) != 0)
    boundaries = np.append(np.flatnonzero(is_run_start), len(position))
    run_indices = np.cumsum(is_run_start) - 1
    return SiteWindows(boundaries[run_indices], boundaries[run_indices + 1])


def count_windows(runs: SiteWindows) -> Int[np.ndarray, " sites"]:
    """Count the windows of 2 to `MAX_WINDOW_SIZE` sites of one run that start at each site."""
    remaining_sites = runs.stop - np.arange(len(runs.stop))
    return np.minimum(remaining_sites, MAX_WINDOW_SIZE) - 1


def find_candidate_windows(
    r: Float[np.ndarray, "sites columns"], runs: SiteWindows, null: RSquaredNull, p_value: float
) -> SiteWindows:
    """Return the windows that could reach `p_value`, so that only their sites are read again.

    For independent sites ‖Σ u‖² is distributed as size × χ²_df / df, and it is larger for
    positively correlated ones. A window is kept if it reaches `p_value` at the 0.1% quantile.
    """
    min_variance_per_site = special.chdtri(null.df, 0.999) / null.df
    threshold_per_site = null.compute_r_squared(p_value) * min_variance_per_site
    window_counts = count_windows(runs)
    starts = []
    stops = []
    for size in range(2, MAX_WINDOW_SIZE + 1):
        start = np.flatnonzero(window_counts >= size - 1)
        r_sums = SiteWindows(start, start + size).sum_values(r)
        start = start[(r_sums**2).sum(1) >= threshold_per_site * size]
        starts.append(start)
        stops.append(start + size)
    return SiteWindows(np.concatenate(starts), np.concatenate(stops))


def compute_window_variances(
    windows: SiteWindows, read_scores: ScoreReader, site_count: int, sample_count: int
) -> np.ndarray:
    """Compute each window's ‖Σ u_j‖², from the correlations at lags below `MAX_WINDOW_SIZE`."""
    site_indices = np.flatnonzero(windows.build_site_mask(site_count))
    lag_correlations = compute_lag_correlations(
        site_indices, read_scores, MAX_WINDOW_SIZE, sample_count
    )
    # Each site adds 1, plus twice its correlations with the preceding sites of the window.
    increments = 1 + 2 * np.cumsum(lag_correlations, axis=1)
    first_rows = np.searchsorted(site_indices, windows.start)
    sizes = windows.sizes
    variances = np.zeros(len(sizes))
    for offset in range(MAX_WINDOW_SIZE):
        has_offset = sizes > offset
        variances[has_offset] += increments[first_rows[has_offset] + offset, offset]
    return variances


def select_disjoint_windows(
    windows: SiteWindows, statistics: np.ndarray, site_count: int
) -> np.ndarray:
    """Greedily select non-overlapping windows, in descending order of `statistics`.

    Returns:
        The indices of the selected `windows`, sorted by genomic position.
    """
    order = np.argsort(-statistics, kind="stable")
    is_covered = bytearray(site_count)
    selected = []
    spans = windows.select_windows(order).iter_slices()
    for index, span in zip(order.tolist(), spans, strict=True):
        if 1 not in is_covered[span]:
            is_covered[span] = b"\1" * (span.stop - span.start)
            selected.append(index)
    indices = np.array(selected, int)
    return indices[np.argsort(windows.start[indices])]
