"""Least squares of the phenotype on the estimated tensor, and its test statistics.

T holds the columns t_h of `site_terms.py`, adjusted for the covariates. Without an effect, the
scores U = Tᵀy have the covariance V = TᵀΩT, where Ω is the phenotype's correlation between samples.
That needs no model of the methylation: a site may have any tails, and any intraclass correlation.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import (
    batched_matmul,
    batched_matvec,
    batched_solve,
    batched_transposed_matvec,
    compute_gram,
    congruence_transform,
)
from jaxtca.regression.site_terms import (
    MIN_UNEXPLAINED_PROPORTION,
    EffectParameterization,
    RegressSiteTerms,
    StandardizedFit,
    compute_weighted_cross_products,
    eliminate_covariates,
)


class IntraclassCorrelation(eqx.Module):
    """One grouping's term of Ω: two samples of a cluster have that cluster's `correlation`."""

    cluster_codes: Int[Leaf, " n"]
    correlation: Float[Leaf, " clusters"]


class TensorMoments(NamedTuple):
    """The tensor's k adjusted columns and their cross products.

    Attributes:
        columns: T.
        explained_gram: The part of the unadjusted Gram matrix that the covariates explain.
        gram: M = TᵀT.
        scores: U.
        score_covariance: V.
    """

    columns: Float[Array, "k sites n"]
    explained_gram: Float[Array, "k k sites"]
    gram: Float[Array, "k k sites"]
    scores: Float[Array, "k sites"]
    score_covariance: Float[Array, "k k sites"]


class TwoStepStatistics(NamedTuple):
    """The statistics for testing some effects b of a fit, given its other effects.

    Attributes:
        partial_r_squared: Wald's bᵀ Cov(b)⁻¹ b, over the residual sum of squares given the other
            effects. For independent samples it is the squared partial correlation.
        leverage_sum_squares: Σ h_i², for the diagonal h of the projection on the tested columns.
        design_effect: The factor by which the clusters divide Wald's statistic.
    """

    partial_r_squared: Float[Leaf, "*batch"]
    leverage_sum_squares: Float[Leaf, "*batch"]
    design_effect: Float[Leaf, "*batch"]


def compute_tensor_moments(
    terms: RegressSiteTerms,
    w: Float[Array, "n k"],
    basis: Float[Array, "n p"],
    correlations: tuple[IntraclassCorrelation, ...],
) -> TensorMoments:
    """Adjust the tensor's columns for the covariates in `basis`, and compute their moments."""
    weighted_residuals = terms.e * terms.inverse_sd
    cross_products = compute_weighted_cross_products(weighted_residuals, basis, w)
    eliminated = eliminate_covariates(terms.observed, basis, cross_products)
    fitted = jnp.einsum("pks,np->ksn", eliminated.coupling, basis)
    columns = (weighted_residuals[None] * w.T[:, None] - fitted) * terms.observed[None]
    gram = compute_gram(weighted_residuals**2, w) - eliminated.explained_gram
    covariance = gram + sum(_sum_within_clusters(columns, grouping) for grouping in correlations)
    scores = ((weighted_residuals * terms.y) @ w).T
    return TensorMoments(columns, eliminated.explained_gram, gram, scores, covariance)


def fit_two_step(
    terms: RegressSiteTerms, moments: TensorMoments, effects: EffectParameterization
) -> StandardizedFit:
    """Regress the phenotype on the hypothesis's columns of the tensor, by least squares."""
    n = terms.observed_count
    gram = congruence_transform(moments.gram, effects.loadings) + effects.padding
    scores = batched_transposed_matvec(effects.loadings, moments.scores)
    effect = batched_solve(gram, scores[:, None])[:, 0]
    unexplained = jnp.maximum(1 - (effect * scores).sum(0) / n, MIN_UNEXPLAINED_PROPORTION)
    return StandardizedFit(-n / 2 * jnp.log(unexplained), effect, gram / unexplained[None, None])


def compute_design_effects(
    moments: TensorMoments, effects: EffectParameterization
) -> Float[Array, "d sites"]:
    """Compute the factor by which the clusters multiply each estimate's variance."""
    contrasts = _compute_contrasts(moments, effects)
    independent_variance = (contrasts * batched_matmul(moments.gram, contrasts)).sum(0)
    clustered_variance = (contrasts * batched_matmul(moments.score_covariance, contrasts)).sum(0)
    return jnp.where(independent_variance > 0, clustered_variance / independent_variance, 1)


def compute_test_statistics(
    terms: RegressSiteTerms,
    moments: TensorMoments,
    effects: EffectParameterization,
    tested_mask: Float[Array, " d"],
) -> TwoStepStatistics:
    """Compute the statistics for the effects where `tested_mask` is 1, given the others."""
    # With the untested columns first, orthonormalisation adjusts the tested ones for them.
    order = jnp.argsort(tested_mask)
    is_tested = tested_mask[order]
    directions = orthonormalize_in_metric(effects.covariances[:, order], moments.gram)
    scores = batched_transposed_matvec(directions, moments.scores)
    untested_sum_squares = ((1 - is_tested)[:, None] * scores**2).sum(0)
    n = terms.observed_count
    residual_sum_squares = jnp.maximum(n - untested_sum_squares, MIN_UNEXPLAINED_PROPORTION * n)

    directions *= is_tested[None, :, None]
    scores *= is_tested[:, None]
    padding = jnp.diag(1 - is_tested)[:, :, None]
    covariance = congruence_transform(moments.score_covariance, directions) + padding
    wald = (scores * batched_solve(covariance, scores[:, None])[:, 0]).sum(0)
    leverages = (jnp.einsum("kds,ksn->dsn", directions, moments.columns) ** 2).sum(0)
    design_effect = jnp.where(wald > 0, (scores**2).sum(0) / wald, 1)
    return TwoStepStatistics(wald / residual_sum_squares, (leverages**2).sum(1), design_effect)


def orthonormalize_in_metric(
    columns: Float[Array, "k d sites"], metric: Float[Array, "k k sites"]
) -> Float[Array, "k d sites"]:
    """Apply modified Gram–Schmidt in the inner product aᵀMb. A zero column stays zero.

    Forming the columns' Gram matrix instead would square their condition number, which is large
    when the cell types are correlated.
    """
    index = jnp.arange(columns.shape[1])[None, :, None]

    def orthonormalize_column(j: Array, columns: Array) -> Array:
        squared_norm = (columns[:, j] * batched_matvec(metric, columns[:, j])).sum(0)
        unit = columns[:, j] * jnp.where(squared_norm == 0, 0, jax.lax.rsqrt(squared_norm))[None]
        projections = batched_transposed_matvec(columns, batched_matvec(metric, unit))
        deflated = jnp.where(index > j, columns - unit[:, None] * projections[None], columns)
        return jnp.where(index == j, unit[:, None], deflated)

    return jax.lax.fori_loop(0, columns.shape[1], orthonormalize_column, columns)


def _compute_contrasts(
    moments: TensorMoments, effects: EffectParameterization
) -> Float[Array, "k d sites"]:
    """Compute C = L (LᵀML)⁻¹ Rᵀ, for which the estimates are b = CᵀU."""
    gram = congruence_transform(moments.gram, effects.loadings) + effects.padding
    return batched_matmul(effects.loadings, batched_solve(gram, effects.to_effects.swapaxes(0, 1)))


def _sum_within_clusters(
    columns: Float[Array, "k sites n"], grouping: IntraclassCorrelation
) -> Float[Array, "k k sites"]:
    """Compute Σ ρ t_i t_jᵀ over pairs i ≠ j of a cluster: all pairs, minus those with i = j."""
    codes, correlation = grouping.cluster_codes, jnp.asarray(grouping.correlation)
    cluster_sums = jax.ops.segment_sum(columns.transpose(2, 0, 1), codes, len(correlation))
    all_pairs = jnp.einsum("ghs,gls->hls", cluster_sums * correlation[:, None, None], cluster_sums)
    self_pairs = jnp.einsum("hsn,lsn->hls", columns * correlation[codes][None, None], columns)
    return all_pairs - self_pairs
