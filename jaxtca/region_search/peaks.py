"""The family-wise error rate of the search over windows.

A window is a peak if no nearby window has a larger statistic. The window with the largest statistic
in the genome is a peak, so under the null hypothesis

    P(any window has a p-value below p) ≤ E[number of peaks with a p-value below p].

Peaks are rare and nearly independent, so the bound is tight. Bonferroni's bound instead counts a
peak once for each window that overlaps it. The expectation is a sum over windows, which is
estimated by simulating a random subsample of them with their sites' observed correlations.
"""

from functools import cache
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float

from jaxtca.linalg.dense import normalize_rows
from jaxtca.region_search.windows import (
    MAX_WINDOW_SIZE,
    RSquaredNull,
    SiteWindows,
    count_windows,
)
from jaxtca.study.genome_neighbors import ScoreReader

# These give a Monte Carlo error of a few percent in an adjusted p-value.
_SAMPLED_WINDOW_COUNT = 1000
_DRAWS_PER_WINDOW = 8
# A window is compared with those within this many sites of it. Any radius gives a valid bound.
_NEIGHBORHOOD_RADIUS = 4
# If 1 − ρ² is below this, two windows are identical to the precision of float32 scores.
_MIN_UNEXPLAINED_VARIANCE = 1e-6


class WindowSubsample(NamedTuple):
    """A uniform random sample of all windows.

    Attributes:
        windows: The sampled windows.
        neighborhoods: For each, the range of sites that contains its competing windows.
        total_count: The number of windows in the genome.
    """

    windows: SiteWindows
    neighborhoods: SiteWindows
    total_count: int


class PeakDistribution(NamedTuple):
    """Simulated thresholds below which a random window's p-value makes it a peak.

    Attributes:
        thresholds: One for each draw of each sampled window, in ascending order.
        window_count: The number of windows in the genome.
    """

    thresholds: Float[np.ndarray, " draws"]
    window_count: int

    def compute_expected_count(self, p_values: np.ndarray) -> np.ndarray:
        """Compute E[number of peaks below p] = window_count × mean(min(p, threshold))."""
        draw_count = len(self.thresholds)
        below_counts = np.searchsorted(self.thresholds, p_values)
        cumulative = np.cumsum(np.append(0, self.thresholds))
        minimum_sums = cumulative[below_counts] + p_values * (draw_count - below_counts)
        return self.window_count * minimum_sums / draw_count


def sample_windows(runs: SiteWindows, rng: np.random.Generator) -> WindowSubsample:
    """Draw windows uniformly, with replacement, from all windows of `runs`."""
    cumulative_counts = np.cumsum(count_windows(runs))
    window_indices = np.sort(rng.integers(cumulative_counts[-1], size=_SAMPLED_WINDOW_COUNT))
    start = np.searchsorted(cumulative_counts, window_indices, side="right")
    stop = start + 1 + cumulative_counts[start] - window_indices
    neighborhoods = SiteWindows(
        np.maximum(start - _NEIGHBORHOOD_RADIUS, runs.start[start]),
        np.minimum(stop + _NEIGHBORHOOD_RADIUS, runs.stop[start]),
    )
    return WindowSubsample(SiteWindows(start, stop), neighborhoods, int(cumulative_counts[-1]))


def simulate_peaks(
    subsample: WindowSubsample,
    read_scores: ScoreReader,
    null: RSquaredNull,
    rng: np.random.Generator,
) -> PeakDistribution:
    """Simulate the p-value at which each sampled window becomes a peak."""
    t_thresholds = []
    for window, neighborhood in zip(
        subsample.windows.iter_slices(), subsample.neighborhoods.iter_slices(), strict=True
    ):
        site_indices = np.arange(neighborhood.start, neighborhood.stop)
        u = read_scores(site_indices).astype(float)
        in_window = (site_indices >= window.start) & (site_indices < window.stop)
        t_thresholds.append(_simulate_peak_thresholds(u @ u.T, in_window, null.column_count, rng))
    t_squared = np.concatenate(t_thresholds) ** 2
    p_thresholds = null.compute_p_value(t_squared / (t_squared + null.df))
    return PeakDistribution(np.sort(p_thresholds), subsample.total_count)


def _simulate_peak_thresholds(
    correlation: Float[np.ndarray, "sites sites"],
    in_window: Bool[np.ndarray, " sites"],
    column_count: int,
    rng: np.random.Generator,
) -> Float[np.ndarray, " draws"]:
    """Simulate the smallest t statistic at which the window is a peak of its neighbourhood.

    If the window's statistic is t e₁, a competing window's is ρ t e₁ + a, where ρ is their
    correlation and a is normal and independent of t. Then ‖ρ t e₁ + a‖ ≤ t holds for

        t ≥ (ρ a₁ + √(ρ² a₁² + (1 − ρ²) ‖a‖²)) / (1 − ρ²).
    """
    site_count = len(in_window)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    square_root = eigenvectors * np.sqrt(eigenvalues.clip(0))
    competitors = normalize_rows(_build_window_indicators(site_count) @ square_root)
    direction = normalize_rows(in_window @ square_root)
    rho = competitors @ direction
    is_distinct = 1 - rho**2 > _MIN_UNEXPLAINED_VARIANCE
    rho = rho[is_distinct]
    noise = rng.standard_normal((column_count, _DRAWS_PER_WINDOW, site_count))
    a = noise @ (competitors[is_distinct] - rho[:, None] * direction).T
    rho_a1 = rho * a[0]
    thresholds = (rho_a1 + np.sqrt(rho_a1**2 + (1 - rho**2) * (a**2).sum(0))) / (1 - rho**2)
    return thresholds.max(axis=1, initial=0)


@cache
def _build_window_indicators(site_count: int) -> Float[np.ndarray, "windows sites"]:
    """Return the indicator vectors of all windows within `site_count` consecutive sites."""
    first, last = np.triu_indices(site_count, 1)
    is_allowed = last - first < MAX_WINDOW_SIZE
    indices = np.arange(site_count)
    return 1.0 * ((indices >= first[is_allowed, None]) & (indices <= last[is_allowed, None]))
