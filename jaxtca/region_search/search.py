"""Find significant regions from the sites' statistics, at a family-wise error rate."""

from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float

from jaxtca.region_search.peaks import sample_windows, simulate_peaks
from jaxtca.region_search.windows import (
    RSquaredNull,
    SiteWindows,
    compute_window_variances,
    count_windows,
    find_candidate_windows,
    select_disjoint_windows,
)
from jaxtca.study.genome_neighbors import ScoreReader

# A region is extended over neighbouring sites whose own p-value is at most this.
_NOMINAL_ALPHA = 0.05


class SignificantRegions(NamedTuple):
    """The regions that a search found, in genome order.

    Attributes:
        regions: Their ranges of sites.
        p_values: The p-value of each region's most significant window.
        adjusted_p_values: An upper bound on the null probability of so small a p-value in any
            window.
        se_ratios: The standard error of the mean of the sites' t statistics. It is 1 for identical
            sites, and 1 / √size for independent ones.
    """

    regions: SiteWindows
    p_values: np.ndarray
    adjusted_p_values: np.ndarray
    se_ratios: np.ndarray

    @classmethod
    def create_empty(cls) -> Self:
        """Return the result of a search that found no region."""
        return cls(SiteWindows(*np.zeros((2, 0), int)), *np.zeros((3, 0)))


def search_regions(
    r: Float[np.ndarray, "sites columns"],
    runs: SiteWindows,
    load_scores: Callable[[np.ndarray], ScoreReader],
    null: RSquaredNull,
    *,
    sample_count: int,
    fwer: float,
    seed: int,
) -> SignificantRegions:
    """Test every window, and merge the significant ones into regions.

    Args:
        r: Each site's correlation with the phenotype, in genome order; see `windows`.
        runs: Each site's run. At least one run must have two sites.
        load_scores: Computes the scores of the sites in a Boolean mask, in one pass over the
            matrix, and returns their reader.
        null: The null distribution of ‖r‖².
        sample_count: The number of samples, which sets the size of a chunk of scores.
        fwer: The family-wise error rate.
        seed: For the simulation of peaks.
    """
    site_count = len(r)
    rng = np.random.default_rng(seed)
    subsample = sample_windows(runs, rng)
    # Every run that has a window has a peak, so no p-value above fwer / run_count is significant.
    run_count = len(np.unique(runs.start[count_windows(runs) > 0]))
    windows = find_candidate_windows(r, runs, null, fwer / run_count)
    read_scores = load_scores(
        windows.build_site_mask(site_count) | subsample.neighborhoods.build_site_mask(site_count)
    )
    peaks = simulate_peaks(subsample, read_scores, null, rng)

    variances = compute_window_variances(windows, read_scores, site_count, sample_count)
    squared_sums = (windows.sum_values(r) ** 2).sum(1)
    r_squared = squared_sums / np.maximum(variances, np.finfo(np.float32).eps)
    selected = select_disjoint_windows(windows, r_squared, site_count)
    window_p_values = null.compute_p_value(r_squared[selected])
    is_significant = peaks.compute_expected_count(window_p_values) <= fwer
    significant_windows = windows.select_windows(selected[is_significant])

    is_nominal = (r**2).sum(1) >= null.compute_r_squared(_NOMINAL_ALPHA)
    merged = _merge_adjacent_windows(significant_windows, is_nominal, r, runs)
    merged_indices = np.searchsorted(merged.start, significant_windows.start, side="right") - 1
    region_indices, first_windows = np.unique(merged_indices, return_index=True)
    regions = merged.select_windows(region_indices)
    p_values = np.minimum.reduceat(window_p_values[is_significant], first_windows)

    is_supported = _has_second_site(regions, r, null)
    regions = regions.select_windows(is_supported)
    p_values = p_values[is_supported]
    se_ratios = [
        _compute_se_ratio(r[span], read_scores(np.arange(span.start, span.stop)))
        for span in regions.iter_slices()
    ]
    return SignificantRegions(
        regions, p_values, peaks.compute_expected_count(p_values), np.array(se_ratios)
    )


def _merge_adjacent_windows(
    windows: SiteWindows, is_nominal: np.ndarray, r: np.ndarray, runs: SiteWindows
) -> SiteWindows:
    """Merge disjoint `windows` and nominally significant sites into maximal ranges.

    Two segments are merged if they are adjacent, lie in one run, and have the same direction.
    """
    single_sites = np.flatnonzero(is_nominal & ~windows.build_site_mask(len(r)))
    segments = SiteWindows(
        np.sort(np.r_[windows.start, single_sites]), np.sort(np.r_[windows.stop, single_sites + 1])
    )
    r_sums = segments.sum_values(r)
    is_adjacent = segments.start[1:] == segments.stop[:-1]
    is_same_run = runs.start[segments.start[1:]] < segments.start[1:]
    is_same_direction = np.vecdot(r_sums[1:], r_sums[:-1]) > 0
    is_first = np.ones(len(r_sums), bool)
    is_first[1:] = ~(is_adjacent & is_same_run & is_same_direction)
    stops = np.maximum.reduceat(segments.stop, np.flatnonzero(is_first))
    return SiteWindows(segments.start[is_first], stops)


def _has_second_site(regions: SiteWindows, r: np.ndarray, null: RSquaredNull) -> np.ndarray:
    """Return whether each region has support beyond its most significant site.

    Without this, one strong site and a neighbour that is nominal by chance would form a region.
    The second site in the region's direction must be nominally significant. It must also either
    strengthen the first, (r₁ + r₂) / √2 ≥ r₁, or stay significant after Bonferroni's correction
    over the regions.
    """
    top_two = np.zeros((len(regions.start), 2))
    for index, span in enumerate(regions.iter_slices()):
        is_concordant = r[span] @ r[span].sum(0) > 0
        top_two[index] = np.sort(np.linalg.norm(r[span], axis=1) * is_concordant)[-2:]
    second_r, first_r = top_two.T
    p_values = null.compute_p_value(second_r**2)
    strengthens_first = first_r + second_r >= np.sqrt(2) * first_r
    passes_bonferroni = p_values * len(p_values) <= _NOMINAL_ALPHA
    return (p_values <= _NOMINAL_ALPHA) & (strengthens_first | passes_bonferroni)


def _compute_se_ratio(r: np.ndarray, u: np.ndarray) -> float:
    """Compute √(Σ_jk correlation_jk) / size, for the scores' residuals on the phenotype."""
    variance_of_sum = (u.sum(0, dtype=float) ** 2).sum() - (r.sum(0) ** 2).sum()
    site_variances = (1 - (r**2).sum(1)).clip(np.finfo(float).eps)
    ratio = np.sqrt(max(variance_of_sum, 0)) / np.sqrt(site_variances).sum()
    # The subtraction is imprecise for a very strong effect, so the ratio is clipped to its values
    # for independent and for identical sites.
    return float(np.clip(ratio, len(r) ** -0.5, 1))
