"""The per-site terms that all of `regress`'s fits share, and the parameterisation of effects.

Write r for a bulk value minus its expectation, v = wᵀΣw + τ² for its variance, and e = r / √v.
Apart from terms that the covariates absorb, the tensor is E[Z | x] = Σ w e / √v. So every fit is a
regression of the phenotype on linear combinations of the k columns t_h = w_h e / √v.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import (
    batched_identity,
    batched_inverse,
    batched_matmul,
    batched_outer,
    batched_transposed_matmul,
    compute_gram,
    make_gram_operator,
    solve_conjugate_gradient,
)
from jaxtca.tca.likelihood import compute_bulk_variance
from jaxtca.tca.posterior import SampleDesignArrays, SiteParameters, compute_bulk_residuals

# A residual variance below this proportion of the phenotype's variance is rounding error.
MIN_UNEXPLAINED_PROPORTION = 1e-6
# The rounding error of a sum over a thousand samples, in units in the last place: about √1000.
_SUM_ERROR_IN_ULPS = 30
# At least this proportion of a cell type's variance is specific to it, so that the cell types'
# effects are identifiable.
_MIN_SPECIFIC_PROPORTION = 0.01


class RegressSiteTerms(NamedTuple):
    """The terms that all fits of a site share. Per-sample arrays are zero at missing values.

    Attributes:
        observed: 1 for an observed value, and 0 for a missing one.
        observed_count: The number of observed values.
        y: The phenotype's residuals given the covariates, scaled to a mean square of 1.
        null_variance: Their mean square before scaling, which is the variance without an effect.
        e: The standardised bulk residuals.
        inverse_sd: 1 / √v.
        specific_variance: The diagonal D of Σ = D + λλᵀ.
        common_sigma: λ.
    """

    observed: Float[Array, "sites n"]
    observed_count: Float[Array, " sites"]
    y: Float[Array, "sites n"]
    null_variance: Float[Array, " sites"]
    e: Float[Array, "sites n"]
    inverse_sd: Float[Array, "sites n"]
    specific_variance: Float[Array, "k sites"]
    common_sigma: Float[Array, "k sites"]


class EffectParameterization(NamedTuple):
    """Standardised coordinates u for a hypothesis H, under which the cell types' effects are H b.

    With b = R u and Rᵀ (HᵀΣH) R = I, the methylation's contribution has the variance |u|².

    Attributes:
        to_effects: R.
        covariances: Σ H, so that the design columns of b are t · covariances.
        loadings: Σ H R, so that the design columns of u are t · loadings.
        padding: A diagonal with 1 for each zero column of H, which keeps matrices invertible.
    """

    to_effects: Float[Array, "d d sites"]
    covariances: Float[Array, "k d sites"]
    loadings: Float[Array, "k d sites"]
    padding: Float[Array, "d d 1"]


class StandardizedFit(NamedTuple):
    """An estimate of u, in units of the phenotype's standard deviation without an effect.

    Attributes:
        log_likelihood_gain: The log-likelihood minus that without an effect.
        effect: u.
        information: The inverse of its covariance.
    """

    log_likelihood_gain: Float[Array, " sites"]
    effect: Float[Array, "d sites"]
    information: Float[Array, "d d sites"]


class EliminatedCovariates(NamedTuple):
    """The terms that eliminate the covariates' block F from a system [[A, Bᵀ], [B, F]]."""

    inverse: Float[Array, "f f sites"]  # F⁻¹
    coupling: Float[Array, "f d sites"]  # F⁻¹B
    explained_gram: Float[Array, "d d sites"]  # BᵀF⁻¹B


def compute_site_terms(
    values: Float[Array, "sites n"],
    observed: Float[Array, "sites n"],
    samples: SampleDesignArrays,
    parameters: SiteParameters,
    phenotype: Float[Leaf, " n"],
    basis: Float[Leaf, "n p"],
    factors: Float[Leaf, "n factors"],
) -> RegressSiteTerms:
    """Compute the shared terms. `phenotype` must be orthogonal to the orthonormal `basis`.

    The orthonormal `factors` are removed from the bulk values. As covariates alone, their products
    with the fractions would remain in the tensor, and be the same at every site that they move.
    """
    w = jnp.asarray(samples.fractions)
    n = observed.sum(1)
    residuals = jnp.where(observed > 0, compute_bulk_residuals(values, samples, parameters), 0)
    common = jnp.asarray(parameters.common_sigma).T
    residual_variance = (residuals**2).sum(1) / n
    sigma2 = _replace_zero_variances(jnp.asarray(parameters.sigma).T ** 2, residual_variance, w)
    specific = jnp.maximum(sigma2 - common**2, _MIN_SPECIFIC_PROPORTION * sigma2)
    inverse_sd = observed * jax.lax.rsqrt(
        compute_bulk_variance(specific, jnp.full(len(values), samples.tau**2), w)
        + (common.T @ w.T) ** 2
    )
    if factors.shape[1]:
        fitted = _solve_observed(observed, factors, residuals @ factors) @ factors.T
        # The variances that the model estimated include the factors' part.
        sum_squares = ((residuals * inverse_sd) ** 2).sum(1)
        residuals = observed * (residuals - fitted)
        remaining = ((residuals * inverse_sd) ** 2).sum(1) / sum_squares
        specific, common = specific * remaining[None], common * jnp.sqrt(remaining)[None]
        inverse_sd *= jax.lax.rsqrt(remaining)[:, None]

    # The coefficients are nonzero only at sites with missing values.
    alpha = _solve_observed(observed, basis, (observed - 1) @ (basis * phenotype[:, None]))
    y = observed * (phenotype[None] - alpha @ basis.T)
    null_variance = (y**2).sum(1) / n
    return RegressSiteTerms(
        observed=observed,
        observed_count=n,
        y=y / jnp.sqrt(null_variance)[:, None],
        null_variance=null_variance,
        e=residuals * inverse_sd,
        inverse_sd=inverse_sd,
        specific_variance=specific,
        common_sigma=common,
    )


def parameterize_effects(
    hypothesis: Float[Array, "k d"], terms: RegressSiteTerms
) -> EffectParameterization:
    """Compute R for a 0/1 matrix H that has at most one 1 in each row.

    Then HᵀΣH = D + m mᵀ, with D diagonal and m = Hᵀλ. With a = m / √D and
    s_j² = 1 + a_1² + … + a_j², its inverse Cholesky factor is

        √D_i R_ij = s_(j−1) / s_j  for i = j,    −a_i a_j / (s_(j−1) s_j)  for i < j.

    A symmetric root would put the common variance into every column, and float32 would then lose
    the specific variances.
    """
    common_sums = hypothesis.T @ terms.common_sigma
    is_padding = 1 - hypothesis.max(0)
    root_diagonal = jnp.sqrt(hypothesis.T @ terms.specific_variance + is_padding[:, None])
    a = common_sums / root_diagonal
    s = jnp.sqrt(1 + jnp.cumsum(a**2, axis=0))
    previous_s = jnp.concatenate([jnp.ones_like(s[:1]), s[:-1]])
    upper_mask = jnp.triu(jnp.ones((len(a), len(a))), 1)[:, :, None]
    diagonal = batched_identity(*a.shape) * (previous_s / s)[None]
    upper_triangle = upper_mask * batched_outer(a) / (previous_s * s)[None]
    to_effects = (diagonal - upper_triangle) / root_diagonal[:, None]
    covariances = terms.specific_variance[:, None] * hypothesis[:, :, None]
    covariances += terms.common_sigma[:, None] * common_sums[None]
    loadings = batched_matmul(covariances, to_effects)
    return EffectParameterization(
        to_effects, covariances, loadings, jnp.diag(is_padding)[:, :, None]
    )


def compute_weighted_cross_products(
    weights: Float[Array, "sites n"], columns: Float[Array, "n f"], w: Float[Array, "n k"]
) -> Float[Array, "f k sites"]:
    """Compute Cᵀ diag(weights) W for each site."""
    products = (columns[:, :, None] * w[:, None]).reshape(len(w), -1)
    return (weights @ products).T.reshape(columns.shape[1], w.shape[1], -1)


def eliminate_covariates(
    weights: Float[Array, "sites n"],
    columns: Float[Array, "n f"],
    cross_products: Float[Array, "f d sites"],
    diagonal: Float[Array, "f 1 sites"] | float = 0.0,
) -> EliminatedCovariates:
    """Eliminate F = Cᵀ diag(weights) C + diag(diagonal), where B is `cross_products`."""
    identity = batched_identity(columns.shape[1], len(weights))
    # The ridge covers a covariate without any observed sample, such as a plate that failed.
    ridge = diagonal + _get_rounding_error(weights)
    inverse = batched_inverse(compute_gram(weights, columns) + ridge * identity)
    coupling = batched_matmul(inverse, cross_products)
    explained_gram = batched_transposed_matmul(cross_products, coupling)
    return EliminatedCovariates(inverse, coupling, explained_gram)


def _solve_observed(
    observed: Float[Array, "sites n"],
    columns: Float[Leaf, "n p"],
    right_side: Float[Array, "sites p"],
) -> Float[Array, "sites p"]:
    """Solve the normal equations of the orthonormal `columns`, on each site's observed samples."""
    # Conjugate gradients need p steps in exact arithmetic, and get 2p + 10 to allow for rounding.
    max_steps = 2 * columns.shape[1] + 10
    apply_gram = make_gram_operator(observed, jnp.asarray(columns))
    tolerance = _get_rounding_error(observed)
    return solve_conjugate_gradient(apply_gram, right_side, tolerance, max_steps)


def _get_rounding_error(array: Array) -> float:
    return _SUM_ERROR_IN_ULPS * float(jnp.finfo(array.dtype).eps)


def _replace_zero_variances(
    sigma2: Float[Array, "k sites"],
    residual_variance: Float[Array, " sites"],
    w: Float[Array, "n k"],
) -> Float[Array, "k sites"]:
    """Replace each σ² of zero, which would leave its cell type untested.

    The replacement is the variance that would explain the site if all cell types had it, or about
    one standard error of σ_h² if that is less: the bulk values cannot distinguish either from zero.
    That standard error is √(2 v² / Σ w_h⁴), from the Fisher information of a normal variance.
    """
    sum_squares = (w**2).sum(1)
    pooled_variance = residual_variance / sum_squares.mean()
    relative_error = jnp.sqrt(2 * (sum_squares**2).mean() / (w**4).sum(0))
    replacement = pooled_variance[None] * jnp.minimum(relative_error, 1)[:, None]
    return jnp.where(sigma2 == 0, replacement, sigma2)
