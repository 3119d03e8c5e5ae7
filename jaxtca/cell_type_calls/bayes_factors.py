"""Each pattern's Bayes factor and effect size, from a site's estimated effects.

The estimates b are normal around the true effects, with precision P. If the effects lie in the
span of D, the sufficient statistic is

    χ² = bᵀP D (DᵀP D)⁻¹ DᵀP b,

the squared norm of as many z-scores as D has columns. Without an effect these are standard normal.
With one they are modelled as Cauchy, as in Zellner and Siow's prior, so that no effect size is
implausible. The Bayes factor is the ratio of the two densities. The posterior mean and variance of
the effect follow from the derivatives of the Cauchy log density (Tweedie's formula; Efron 2011).
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import batched_diagonal, batched_inverse, batched_matvec
from jaxtca.linalg.packed import unpack_symmetric

# In standard errors. It is near the threshold for a hit (p = 6e-5), which gives 50% power.
_TYPICAL_EFFECT = 4.0
# With many columns the Cauchy density is more peaked at 0 than any density of effects plus noise.
# This cap on the shrinkage corresponds to effects whose variance equals that of the noise.
_MAX_SHRINKAGE = 0.5


class EffectFit(NamedTuple):
    """The fit of several hypotheses at each site, each with one free size per phenotype column.

    Attributes:
        log_bayes_factors: Relative to no effect.
        mean: The posterior mean of the size, given the hypothesis.
        variance: Its posterior variance.
    """

    log_bayes_factors: Float[Array, "sites hypotheses"]
    mean: Float[Array, "columns sites hypotheses"]
    variance: Float[Array, "columns sites hypotheses"]


class PatternFits(NamedTuple):
    """The fits of all patterns. The m effects of a site are ordered by cell type.

    Attributes:
        log_bayes_factors: For each direction, then for the unconstrained pattern.
        by_direction: The fit of each direction.
        by_type: The fit of each cell type to its own estimates, for the unconstrained pattern.
        estimates: The estimates b.
        covariance: Their covariance.
        precision: Its inverse P.
    """

    log_bayes_factors: Float[Array, "sites patterns"]
    by_direction: EffectFit
    by_type: EffectFit
    estimates: Float[Array, "m sites"]
    covariance: Float[Array, "m m sites"]
    precision: Float[Array, "m m sites"]


def compute_squared_scale(df: int) -> float:
    """Compute the squared Cauchy scale of each of `df` z-scores: noise plus 1 / df of an effect."""
    return 1 + _TYPICAL_EFFECT**2 / df


def compute_log_bayes_factor(chi_square: Array, df: int) -> Array:
    """Compute the log ratio of the multivariate Cauchy and normal densities of `df` z-scores."""
    scale = compute_squared_scale(df)
    constant = math.lgamma((df + 1) / 2) - math.lgamma(1 / 2) + df / 2 * math.log(2 / scale)
    return constant - (df + 1) / 2 * jnp.log(1 + chi_square / scale) + chi_square / 2


def fit_patterns(
    packed_covariance: Float[Array, "sites pairs"],
    directions: Float[Leaf, "directions types"],
    estimates: Float[Array, "sites types columns"],
) -> PatternFits:
    """Fit each of `directions`, and the unconstrained pattern.

    A direction fixes the cell types' relative effects, with a free size for each phenotype column.
    """
    site_count, k, d = estimates.shape
    m = k * d
    b = estimates.reshape(site_count, m).T
    covariance = unpack_symmetric(packed_covariance, m)
    precision = batched_inverse(covariance)
    score = batched_matvec(precision, b)

    block_shape = k, d, k, d, site_count
    outer_products = directions[:, :, None] * directions[:, None, :]
    information = jnp.einsum("hiljs,phl->ijsp", precision.reshape(block_shape), outer_products)
    projected_score = jnp.einsum("his,ph->isp", score.reshape(k, d, site_count), directions)
    sizes, variances = _solve_with_inverse_diagonal(information, projected_score)
    by_direction = _shrink_sizes(sizes, variances, (sizes * projected_score).sum(axis=0))

    type_covariance = jnp.einsum("hihjs->ijsh", covariance.reshape(block_shape))
    type_estimates = estimates.transpose(2, 0, 1)
    type_scores, _ = _solve_with_inverse_diagonal(type_covariance, type_estimates)
    by_type = _shrink_sizes(
        type_estimates,
        jnp.einsum("iish->ish", type_covariance),
        (type_estimates * type_scores).sum(axis=0),
    )
    unconstrained = compute_log_bayes_factor((score * b).sum(axis=0), m)
    log_bayes_factors = jnp.column_stack([by_direction.log_bayes_factors, unconstrained])
    return PatternFits(log_bayes_factors, by_direction, by_type, b, covariance, precision)


def _shrink_sizes(
    sizes: Float[Array, "d sites count"],
    variances: Float[Array, "d sites count"],
    chi_square: Float[Array, "sites count"],
) -> EffectFit:
    """Convert least-squares sizes and their variances to posterior ones."""
    d = len(sizes)
    inverse_spread = 1 / (compute_squared_scale(d) + chi_square[None])
    shrinkage = jnp.minimum((d + 1) * inverse_spread, _MAX_SHRINKAGE)
    return EffectFit(
        compute_log_bayes_factor(chi_square, d),
        (1 - shrinkage) * sizes,
        (1 - shrinkage) * variances + 2 * shrinkage * inverse_spread * sizes**2,
    )


def _solve_with_inverse_diagonal(
    matrix: Float[Array, "d d sites count"], vector: Float[Array, "d sites count"]
) -> tuple[Float[Array, "d sites count"], Float[Array, "d sites count"]]:
    """Compute A⁻¹v and the diagonal of A⁻¹."""
    d = len(vector)
    if d == 1:
        inverse = 1 / matrix[0]
        return inverse * vector, inverse
    inverse = batched_inverse(matrix.reshape(d, d, -1))
    solution = batched_matvec(inverse, vector.reshape(d, -1))
    return solution.reshape(vector.shape), batched_diagonal(inverse).reshape(vector.shape)
