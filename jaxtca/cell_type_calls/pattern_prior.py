"""Estimate a study's prior over patterns from its hits."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.optimize import brentq
from scipy.special import chdtri, expit, fdtrc

from jaxtca.association.effects import CellTypeEffects
from jaxtca.cell_type_calls.bayes_factors import compute_squared_scale
from jaxtca.cell_type_calls.candidate_patterns import CandidatePatterns, build_candidate_patterns
from jaxtca.cell_type_calls.gibbs_sampler import (
    PatternBaseMeasure,
    PatternPosterior,
    sample_pattern_posterior,
)
from jaxtca.cell_type_calls.passes import PatternPasses
from jaxtca.cell_type_calls.support_prior import MAX_ENUMERATED_TYPES
from jaxtca.engine import Engine

# Each pilot run can move the sampled supports by two or three types.
_PILOT_RUN_COUNT = 2
_PILOT_SWEEP_COUNT = 48
_PILOT_SUPPORT_COUNT = 128
# Smaller proportions would overflow the float32 ratios of `neighbor_model`.
_MIN_PROPORTION = 1e-20


class PatternPrior(NamedTuple):
    """The prior over patterns that was estimated from a study.

    Attributes:
        candidates: The patterns.
        posterior: The posterior of their proportions; None if the study has no hit.
    """

    candidates: CandidatePatterns
    posterior: PatternPosterior | None

    def get_proportions(self) -> Float[np.ndarray, " patterns"]:
        """Return the expected proportion of each pattern. The last is the unconstrained one."""
        if self.posterior is None:
            return PatternBaseMeasure(self.candidates).compute_mean().clip(_MIN_PROPORTION)
        return self.posterior.mean_proportions.clip(_MIN_PROPORTION)


def choose_candidates(
    effects: CellTypeEffects,
    moment_rows: np.ndarray,
    training_rows: np.ndarray,
    cell_type_correlation: np.ndarray | None,
    *,
    log_odds: float,
    design_effect: float,
    engine: Engine,
) -> CandidatePatterns:
    """List the patterns. If there are too many, sample those near the patterns of the hits.

    Args:
        effects: The estimates, by site.
        moment_rows: The sites from which the fractions' moments are estimated.
        training_rows: The hits that inform the prior.
        cell_type_correlation: As for `call_cell_types`.
        log_odds: The log prior odds of an effect.
        design_effect: As for `call_cell_types`.
        engine: Computes the Bayes factors.
    """
    moments = _estimate_fraction_moments(effects, moment_rows)
    candidates = build_candidate_patterns(moments, cell_type_correlation)
    if len(moments) <= MAX_ENUMERATED_TYPES or not len(training_rows):
        return candidates
    for _ in range(_PILOT_RUN_COUNT):
        passes = PatternPasses(effects, candidates, engine)
        log_factors = passes.compute_log_bayes_factors(training_rows)
        pilot = estimate_prior(
            candidates, log_factors, log_odds, design_effect, sweep_count=_PILOT_SWEEP_COUNT
        )
        # Systematic sampling of the directions, by their proportions.
        cumulative = pilot.get_proportions()[:-1].cumsum()
        quantiles = (np.arange(_PILOT_SUPPORT_COUNT) + 0.5) / _PILOT_SUPPORT_COUNT
        supports = candidates.support[np.searchsorted(cumulative, quantiles * cumulative[-1])]
        candidates = build_candidate_patterns(moments, cell_type_correlation, supports)
    return candidates


def estimate_prior(
    candidates: CandidatePatterns,
    log_bayes_factors: Float[np.ndarray, "hits patterns"],
    log_odds: float,
    design_effect: float,
    **sampler_options: int,
) -> PatternPrior:
    """Sample the proportions of the `candidates`, given the hits' Bayes factors."""
    # Under each pattern, a hit may still be a false positive.
    log_likelihood = np.logaddexp(log_bayes_factors + log_odds, 0)
    posterior = sample_pattern_posterior(
        log_likelihood, PatternBaseMeasure(candidates), 1 / design_effect, **sampler_options
    )
    return PatternPrior(candidates, posterior)


def estimate_log_odds(hit_count: int, test_count: float, fdr: float, df: int) -> float:
    """Estimate the log prior odds of an effect: true hits / power / tests.

    The Benjamini–Hochberg threshold is p ≤ fdr × hits / tests. A study without hits is treated as
    having one, because it may have effects that are too few to detect.
    """
    hit_count = max(hit_count, 1)
    test_count = max(test_count, hit_count)
    threshold = chdtri(df, fdr * hit_count / test_count)
    power = fdtrc(df, 1, threshold / (df * compute_squared_scale(df)))
    return float(np.log((1 - fdr) * hit_count / power / test_count))


def increase_odds_to_fdr(
    log_odds: float, log_bayes_factors: np.ndarray, responsibilities: np.ndarray, fdr: float
) -> float:
    """Increase `log_odds` until the expected proportion of false hits is at most `fdr`.

    The result is at most 0, which is even odds, unless `log_odds` is already higher.
    """

    def compute_excess_fdr(trial_log_odds: float) -> float:
        null_probabilities = responsibilities * expit(-log_bayes_factors - trial_log_odds)
        return float(null_probabilities.sum(axis=1).mean() - fdr)

    if compute_excess_fdr(log_odds) <= 0:
        return log_odds
    max_log_odds = max(log_odds, 0)
    if compute_excess_fdr(max_log_odds) >= 0:
        return max_log_odds
    return brentq(compute_excess_fdr, log_odds, max_log_odds)


def _estimate_fraction_moments(
    effects: CellTypeEffects, rows: np.ndarray
) -> Float[np.ndarray, "types types"]:
    """Estimate E[wwᵀ], which is proportional to the effects' precision and sums to 1."""
    _, type_count, column_count = effects.estimate.shape
    covariance = effects.unpack_covariance(rows)
    covariance = covariance[np.isfinite(covariance).all(axis=(1, 2))]
    if not len(covariance):
        return np.eye(type_count) / type_count
    precision = np.linalg.pinv(covariance, hermitian=True)
    precision = precision.reshape(-1, type_count, column_count, type_count, column_count)
    by_type = np.einsum("shili->shl", precision)
    return (by_type / by_type.sum(axis=(1, 2), keepdims=True)).mean(axis=0)
