"""Block functions that average the effects in each cell type over the patterns."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.cell_type_calls.bayes_factors import PatternFits, fit_patterns
from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import batched_identity, batched_matvec, batched_outer, batched_solve

# A pattern fixes the ratios of its types' effects, which real effects follow only approximately.
# Each effect deviates with this coefficient of variation, which keeps its sign within three sd.
EFFECT_VARIATION = 1 / 3
# The odds that a type has an effect although its pattern has none. They matter only if its own
# estimate contradicts the pattern by more than three standard errors.
_EXCEPTION_LOG_ODDS = math.log(0.003)


class SitePosterior(NamedTuple):
    """The posterior of each site's effects, including the possibility of none.

    Attributes:
        probability: The probability of an effect in each cell type.
        mean: The mean of each effect, ordered by cell type and then by phenotype column.
        std: Its standard deviation.
    """

    probability: Float[Leaf, "sites types"]
    mean: Float[Leaf, "sites m"]
    std: Float[Leaf, "sites m"]


class PatternShapes(NamedTuple):
    """The fields of `CandidatePatterns` that the block functions use."""

    shape: Float[Leaf, "directions types"]
    direction: Float[Leaf, "directions types"]


def compute_posterior_from_odds(
    packed_covariance: Float[Array, "sites pairs"],
    prior: tuple[PatternShapes, Float[Array, " patterns"]],
    estimates: Float[Array, "sites types columns"],
) -> SitePosterior:
    """Compute the posterior, given the patterns and their log prior odds against no effect."""
    patterns, prior_log_odds = prior
    fits = fit_patterns(packed_covariance, patterns.direction, estimates)
    log_odds = fits.log_bayes_factors + prior_log_odds[None]
    offset = jnp.maximum(log_odds.max(axis=1, keepdims=True), 0)
    odds = jnp.exp(log_odds - offset)
    total = odds.sum(axis=1, keepdims=True) + jnp.exp(-offset)
    return _average_patterns(fits, patterns, odds / total)


def compute_posterior_from_probabilities(
    packed_covariance: Float[Array, "sites pairs"],
    patterns: PatternShapes,
    by_site: tuple[Float[Array, "sites types columns"], Float[Array, "sites patterns"]],
) -> tuple[SitePosterior, Float[Array, "sites patterns"]]:
    """Compute the posterior, given the estimates and each pattern's posterior probability.

    The log Bayes factors are returned too, so that one program serves both uses.
    """
    estimates, probabilities = by_site
    fits = fit_patterns(packed_covariance, patterns.direction, estimates)
    return _average_patterns(fits, patterns, probabilities), fits.log_bayes_factors


def compute_expected_effects(
    weighted_sizes: Float[Array, "columns sites directions"],
    shapes: Float[Leaf, "directions types"],
) -> Float[Array, "m sites"]:
    """Sum size × shape over the directions."""
    effects = jnp.einsum("isp,ph->ish", weighted_sizes, shapes)
    return _order_by_type(effects)


def _average_patterns(
    fits: PatternFits, patterns: PatternShapes, probabilities: Float[Array, "sites patterns"]
) -> SitePosterior:
    weights = probabilities[:, :-1]
    _, sizes, variances = fits.by_direction
    weighted_sizes = weights[None] * sizes
    mean = compute_expected_effects(weighted_sizes, patterns.shape)
    weighted_squares = weighted_sizes * sizes + weights[None] * variances
    mean_square = compute_expected_effects(weighted_squares, patterns.shape**2)

    # In the unconstrained pattern, each cell type independently has an effect with probability ½.
    type_log_factors, sizes, variances = fits.by_type
    type_squares = sizes**2 + variances
    free_weights = probabilities[:, -1:] * jax.nn.sigmoid(type_log_factors)
    free_mean = _order_by_type(free_weights[None] * sizes)
    free_mean_square = _order_by_type(free_weights[None] * type_squares)

    # An effect in a type outside the pattern is a deviation too.
    pattern_probability = weights @ jnp.abs(jnp.sign(patterns.shape))
    omission_probability = jnp.maximum(weights.sum(axis=1, keepdims=True) - pattern_probability, 0)
    exceptions = omission_probability * jax.nn.sigmoid(type_log_factors + _EXCEPTION_LOG_ODDS)
    deviation_variance = EFFECT_VARIATION**2 * mean_square
    deviation_variance += _order_by_type(exceptions[None] * type_squares)

    fitted = compute_expected_effects(weighted_sizes, patterns.direction) + free_mean
    shift, extra_variance = _estimate_deviations(fits, fitted, deviation_variance)
    mean += free_mean
    variance = jnp.maximum(mean_square + free_mean_square - mean**2, 0) + extra_variance
    probability = pattern_probability + free_weights + exceptions
    return SitePosterior(jnp.minimum(probability, 1), (mean + shift).T, jnp.sqrt(variance).T)


def _estimate_deviations(
    fits: PatternFits, fitted: Float[Array, "m sites"], prior_variance: Float[Array, "m sites"]
) -> tuple[Float[Array, "m sites"], Float[Array, "m sites"]]:
    """Compute the posterior mean and variance of the effects' deviations from the pattern.

    The deviations are independent, with the diagonal covariance D. The pattern's free size absorbs
    their part along the `fitted` effects f, which leaves U = T D Tᵀ for T = I − f fᵀP / fᵀP f. With
    the estimates' covariance V, the posterior has the mean U (U + V)⁻¹(b − f) and the covariance
    U (U + V)⁻¹V. An effect in one type thus has no deviation, and precise estimates are unchanged.
    """
    score = batched_matvec(fits.precision, fitted)
    score /= jnp.maximum((score * fitted).sum(axis=0), jnp.finfo(score.dtype).eps)[None]
    weighted_score = prior_variance * score
    cross_term = fitted[:, None] * weighted_score[None]
    deviation_covariance = (
        batched_identity(*fitted.shape) * prior_variance[None]
        - cross_term
        - cross_term.swapaxes(0, 1)
        + batched_outer(fitted) * (weighted_score * score).sum(axis=0)[None, None]
    )
    gain = batched_solve(deviation_covariance + fits.covariance, deviation_covariance)
    shift = (gain * (fits.estimates - fitted)[:, None]).sum(axis=0)
    return shift, jnp.maximum((gain * fits.covariance).sum(axis=0), 0)


def _order_by_type(values: Float[Array, "columns sites types"]) -> Float[Array, "m sites"]:
    return values.transpose(2, 0, 1).reshape(-1, values.shape[1])
