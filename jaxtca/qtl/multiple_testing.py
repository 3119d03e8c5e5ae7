"""Correct each site's p-value for the variants and tests in its window.

Over permutations, the maximum statistic in a window is nearly Gumbel (see `pair_statistic`):

    P(maximum ≥ x) = 1 − exp(−Λ),   Λ = exp(−(x − location) / scale).

The location and scale are estimated from the permutations' mean and variance, so a p-value can be
far below 1 / permutations. If a window spans several tiles, the Λ of its segments are summed.
"""

from typing import NamedTuple

import numpy as np

from jaxtca.qtl.tile_scan import TileMaxima
from jaxtca.qtl.windows import CisWindows, WindowTiling, compact_windows
from jaxtca.stats.status import SiteStatus

_GUMBEL_VARIANCE = np.pi**2 / 6
_GUMBEL_KURTOSIS = 27 / 5


class CorrectedSiteTests(NamedTuple):
    """The result of the scan, for each of `CisWindows.site_rows`.

    Attributes:
        status: `SiteStatus` codes.
        lead_variant_rows: The row in the genotypes of the variant with the largest statistic.
        statistics: That statistic.
        p_values: Its p-value, corrected for the window.
        effective_test_counts: The number of independent pairs whose maximum statistic would have
            the same median.
        reported_windows: The windows, narrowed to the pairs that may belong in the pairs file.
    """

    status: np.ndarray
    lead_variant_rows: np.ndarray
    statistics: np.ndarray
    p_values: np.ndarray
    effective_test_counts: np.ndarray
    reported_windows: CisWindows


def correct_site_p_values(
    maxima: TileMaxima, tiling: WindowTiling, permutation_count: int
) -> CorrectedSiteTests:
    """Combine the segments of each site's window, and compute the p-value of its maximum."""
    windows = tiling.windows
    tile_indices, site_offsets = np.nonzero(tiling.spans.stop > tiling.spans.start)
    segments = TileMaxima(*(np.asarray(field)[tile_indices, site_offsets] for field in maxima))
    segment_sites = tiling.first_site[tile_indices] + site_offsets
    variant_offsets = tiling.first_variant[tile_indices]
    order = np.lexsort((-segments.statistic, segment_sites))
    lead_segments = order[np.searchsorted(segment_sites[order], np.arange(len(windows.site_rows)))]
    statistics = np.asarray(segments.statistic, float)[lead_segments]

    variances = _shrink_variances(np.asarray(segments.null_variance, float), permutation_count)
    scale = np.sqrt(variances / _GUMBEL_VARIANCE)
    location = segments.null_mean - np.euler_gamma * scale
    with np.errstate(over="ignore"):
        segment_hazards = np.exp(-(statistics[segment_sites] - location) / scale)
    hazards = np.bincount(segment_sites, segment_hazards)
    # In the far tail, a small error in the scale could violate two bounds that always hold: the
    # nominal p-value of the lead pair, and its Bonferroni correction.
    nominal_hazards = np.exp(-statistics)
    hazards = np.clip(hazards, nominal_hazards, windows.sizes * nominal_hazards)

    lead_variants = (variant_offsets + segments.lead_variant)[lead_segments]
    return CorrectedSiteTests(
        status=np.asarray(segments.status[lead_segments]),
        lead_variant_rows=windows.variant_rows[lead_variants],
        statistics=statistics,
        p_values=-np.expm1(-hazards),
        effective_test_counts=np.maximum(np.bincount(segment_sites, np.exp(location)), 1),
        reported_windows=_narrow_to_reported_pairs(
            segments, segment_sites, variant_offsets, windows
        ),
    )


def _narrow_to_reported_pairs(
    segments: TileMaxima,
    segment_sites: np.ndarray,
    variant_offsets: np.ndarray,
    windows: CisWindows,
) -> CisWindows:
    """Shrink each window to the smallest range that covers its segments' reported variants."""
    has_pairs = np.asarray((segments.reported_stop > 0) & (segments.status == SiteStatus.OK))
    sites = segment_sites[has_pairs]
    start = np.full(len(windows.site_rows), len(windows.variant_rows))
    stop = np.zeros(len(windows.site_rows), int)
    np.minimum.at(start, sites, (variant_offsets + segments.reported_start)[has_pairs])
    np.maximum.at(stop, sites, (variant_offsets + segments.reported_stop)[has_pairs])
    return compact_windows(windows.site_rows, windows.variant_rows, start, stop)


def _shrink_variances(variances: np.ndarray, permutation_count: int) -> np.ndarray:
    """Shrink the log variances towards their mean, by empirical Bayes.

    The log of a variance estimated from m draws has the sampling variance (kurtosis − 1) / m, and
    a bias of minus half of that.
    """
    sampling_variance = (_GUMBEL_KURTOSIS - 1) / permutation_count
    log_variances = np.log(np.maximum(variances, np.finfo(float).eps)) + sampling_variance / 2
    prior_variance = max(log_variances.var() - sampling_variance, 0)
    shrinkage_weight = prior_variance / (prior_variance + sampling_variance)
    mean = log_variances.mean()
    return np.exp(mean + shrinkage_weight * (log_variances - mean))
