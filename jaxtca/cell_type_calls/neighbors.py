"""The hits' neighbouring sites, and the estimation of how much they share. See `neighbor_model`."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit, logsumexp, softmax

from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.neighbor_model import NeighborWindows
from jaxtca.cell_type_calls.passes import PatternPasses
from jaxtca.linalg.packed import get_packed_diagonal_indices

# A window has up to this many neighbours on each side. The cost of a hit is proportional to it.
WINDOW_RADIUS = 6
# The correlation of methylation vanishes over about this distance (Eckhardt et al. 2006).
MAX_NEIGHBOR_GAP_BP = 1000
# The grids on which the parameters have a uniform prior.
_PROBABILITY_GRID = (np.arange(40) + 0.5) / 40
_DECAY_RATE_GRID = np.array([0, 0.5, 1, 2, 4, 8]) / MAX_NEIGHBOR_GAP_BP
# An adjacent pair of hits is counted once from each side.
_PAIR_WEIGHT = 0.5
_OFFSETS = np.outer([-1, 1], np.arange(1, WINDOW_RADIUS + 1))


class SitePositions(NamedTuple):
    """Where a study's tested sites lie, and how their errors are correlated.

    Attributes:
        genome_order: Rows of the effects, sorted by position.
        gaps: Each one's distance in base pairs from its predecessor; infinite at the start of a
            chromosome.
        compute_lag_correlations: Maps ascending indices into `genome_order`, and a number of lags,
            to an array whose element [j, lag] correlates the j-th of those sites with the
            (j − lag)-th.
    """

    genome_order: Int[np.ndarray, " sites"]
    gaps: Float[np.ndarray, " sites"]
    compute_lag_correlations: Callable[[np.ndarray, int], np.ndarray]


class NeighborSharing(NamedTuple):
    """What adjacent sites share.

    Attributes:
        effect: The persistence of an effect at a distance of 0.
        decay_rate: The decrease of the log persistence per base pair.
        pattern: The probability that a copied effect has the same pattern.
    """

    effect: float
    decay_rate: float
    pattern: float


class HitNeighborhoods:
    """The windows of those hits that have a neighbour.

    Attributes:
        hit_rows: Those hits' rows in the effects, in ascending order. Every method's `rows` are
            among them.
    """

    def __init__(
        self, effects: CellTypeEffects, positions: SitePositions, is_hit: np.ndarray
    ) -> None:
        self._effects = effects
        self._genome_order = order = positions.genome_order
        centers = np.flatnonzero(is_hit[order])
        centers = centers[np.argsort(order[centers])]
        neighbors = centers[:, None, None] + _OFFSETS
        padded_gaps = np.pad(positions.gaps, WINDOW_RADIUS, constant_values=np.inf)
        gaps = padded_gaps[neighbors + (_OFFSETS < 0) + WINDOW_RADIUS]
        is_present = np.logical_and.accumulate(gaps <= MAX_NEIGHBOR_GAP_BP, axis=2)
        neighbors = np.where(is_present, neighbors, centers[:, None, None])
        has_neighbor = is_present.any(axis=(1, 2))

        self.hit_rows = order[centers[has_neighbor]]
        self._gaps = np.where(is_present, gaps, np.nan)[has_neighbor]
        # Indices into `genome_order`. A window is padded with its centre.
        self._windows = np.column_stack([centers, neighbors.reshape(-1, _OFFSETS.size)])
        self._windows = self._windows[has_neighbor]
        self._covered_sites = np.unique(self._windows)
        if len(self._covered_sites):
            self._lag_correlations = positions.compute_lag_correlations(
                self._covered_sites, _OFFSETS.size + 1
            )

    def get_neighbor_rows(self, rows: np.ndarray) -> Int[np.ndarray, "rows 2 radius"]:
        """Return the rows of each hit's neighbours, padded with its own."""
        windows = self._windows[np.searchsorted(self.hit_rows, rows)]
        return self._genome_order[windows[:, 1:]].reshape(-1, *_OFFSETS.shape)

    def build_windows(self, rows: np.ndarray, sharing: NeighborSharing) -> NeighborWindows:
        """Gather the arrays of the hits' windows."""
        indices = np.searchsorted(self.hit_rows, rows)
        windows = self._windows[indices]
        window_rows = self._genome_order[windows]
        persistence = sharing.effect * np.exp(-sharing.decay_rate * self._gaps[indices])
        return NeighborWindows(
            estimates=self._effects.estimate[window_rows],
            neighbor_covariance=self._effects.packed_covariance[window_rows[:, 1:]],
            persistence=np.nan_to_num(persistence),
            correlation=self._get_correlations(windows[:, :, None], windows[:, None]),
        )

    def estimate_sharing(
        self,
        passes: PatternPasses,
        rows: np.ndarray,
        probabilities: Float[np.ndarray, "rows patterns"],
        proportions: Float[np.ndarray, " patterns"],
        log_odds: float,
    ) -> NeighborSharing:
        """Estimate the parameters by their posterior means, from the sites adjacent to hits.

        The likelihood is that of each adjacent site given its hit, so the selection of the hits
        does not bias it. Correlated errors would resemble a shared pattern, so the part of the
        site's error that the hit's residual predicts is subtracted first.

        Args:
            passes: Computes the Bayes factors.
            rows: The hits to use.
            probabilities: Their patterns' posterior probabilities, without the neighbours.
            proportions: The patterns' proportions among the effects.
            log_odds: The log prior odds of an effect.
        """
        indices = np.searchsorted(self.hit_rows, rows)
        pair_hits, sides = np.isfinite(self._gaps[indices, :, 0]).nonzero()
        centers = self._windows[indices[pair_hits], 0]
        adjacent = centers + _OFFSETS[sides, 0]
        adjacent_rows = self._genome_order[adjacent]

        estimates = self._effects.estimate
        fitted = passes.average_patterns(rows, probabilities).mean
        residuals = estimates[rows] - fitted.reshape(-1, *estimates.shape[1:])
        scale_ratios = self._compute_scales(adjacent_rows) / self._compute_scales(rows)[pair_hits]
        slopes = self._get_correlations(centers, adjacent) * scale_ratios
        innovations = estimates[adjacent_rows] - slopes[:, None, None] * residuals[pair_hits]
        log_factors = passes.compute_log_bayes_factors(adjacent_rows, innovations)

        # Likelihood ratios against an independent site, of a copy with and without the pattern.
        log_mean_factors = logsumexp(log_factors, axis=1, b=proportions)
        prior = expit(log_odds)
        effect_ratios = expit(log_mean_factors + log_odds) / prior
        null_ratios = expit(-log_mean_factors - log_odds) / (1 - prior)
        relative_factors = np.exp(log_factors - log_mean_factors[:, None])
        effect_probabilities = probabilities.sum(axis=1)[pair_hits]
        null_terms = (1 - effect_probabilities) * null_ratios
        return _compute_posterior_means(
            effect_ratios * np.vecdot(probabilities[pair_hits], relative_factors) + null_terms,
            effect_ratios * effect_probabilities + null_terms,
            self._gaps[indices[pair_hits], sides, 0],
        )

    def _get_correlations(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Look up the correlations of sites of one window, given as indices in genome order."""
        later = np.searchsorted(self._covered_sites, np.maximum(first, second))
        return np.where(first == second, 1, self._lag_correlations[later, abs(first - second)])

    def _compute_scales(self, rows: np.ndarray) -> np.ndarray:
        """Compute the geometric mean of each site's standard errors."""
        diagonal = get_packed_diagonal_indices(self._effects.estimate[0].size)
        variances = self._effects.packed_covariance[rows][:, diagonal].astype(float)
        return np.exp(np.log(variances).mean(axis=1) / 2)


def _compute_posterior_means(
    shared_ratios: np.ndarray, redrawn_ratios: np.ndarray, gaps: np.ndarray
) -> NeighborSharing:
    """Average the grids over the posterior, given each pair's likelihood ratios and distance."""
    grid = _PROBABILITY_GRID
    copy_ratios = np.outer(grid, shared_ratios) + np.outer(1 - grid, redrawn_ratios)
    log_likelihood = np.array(
        [
            np.log1p(np.outer(grid, np.exp(-rate * gaps))[:, None] * (copy_ratios - 1)).sum(axis=2)
            for rate in _DECAY_RATE_GRID
        ]
    )
    posterior = softmax(_PAIR_WEIGHT * log_likelihood)
    return NeighborSharing(
        effect=float(posterior.sum(axis=(0, 2)) @ grid),
        decay_rate=float(posterior.sum(axis=(1, 2)) @ _DECAY_RATE_GRID),
        pattern=float(posterior.sum(axis=(0, 1)) @ grid),
    )
