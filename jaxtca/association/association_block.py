"""The block function of `associate`: score tests from the null fit, estimates from the full fit.

Z denotes the tested columns of the basis, and ψ the robust scores. Small matrices have sites on
the last axis, as in `linalg.batched`.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int
from scipy.special import chdtri

from jaxtca.association.information import ObservedInformation, compute_observed_information
from jaxtca.association.location_bias import (
    compare_with_least_squares,
    compute_least_squares_weight,
)
from jaxtca.association.robust_fits import compute_retained_effect, fit_null_and_full, sum_by_group
from jaxtca.association.score_statistics import (
    ScoreStatistics,
    compute_conditional_statistics,
    compute_score_statistics,
)
from jaxtca.association.whitened_design import PermutedDesigns, PhenotypeTerms, WhitenedDesign
from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import (
    batched_diagonal,
    batched_inverse_cholesky,
    batched_matmul,
    batched_matvec,
    batched_solve,
    compute_gram,
    congruence_transform,
    shrink_to_identity,
)
from jaxtca.linalg.packed import pack_symmetric
from jaxtca.stats.null_distribution import convert_to_chi_square
from jaxtca.stats.robust_regression import (
    VARIANCE_ELASTICITY,
    RobustFit,
    compute_small_sample_correction,
)
from jaxtca.stats.status import MIN_RELATIVE_STD, SiteStatus, update_status

# An effect is not identified if missing values multiply its variance by this much.
_MAX_VARIANCE_INFLATION = 1e3
# A between-cluster variance is a difference of estimates, and can be negative. The floor is the
# proportion of the variance that lies within pairs whose members have a correlation of 0.98.
_MIN_VARIANCE_RATIO = 0.02
_CRITICAL_CHI_SQUARE = float(chdtri(1, 0.05))
# The two statistics are asymptotically equal. If one is twice the other, the model does not fit.
_MAX_SCORE_TO_WALD_RATIO = 2.0


class BlockStatistics(NamedTuple):
    """The results for a block of sites. All test statistics are on the χ² scale.

    Attributes:
        score_statistics: The bulk, marginal and joint score statistics.
        conditional_scores: The score statistic of each cell type, given the others.
        conditional_wald: The Wald statistic of each cell type.
        differ_wald: The Wald statistic for a difference between the cell types.
        effect: The effects per sd of each phenotype column, ordered by cell type.
        se: Their standard errors.
        packed_covariance: The upper triangle of their covariance matrix.
        bulk_effect: The effect that is common to all cell types.
        bulk_se: Its standard error.
        observed_count: The number of observed values. It is 0 at a site with missing values if
            the design does not allow them.
        status: A `SiteStatus`.
    """

    score_statistics: ScoreStatistics
    conditional_scores: Float[Leaf, "sites k"]
    conditional_wald: Float[Leaf, "sites k"]
    differ_wald: Float[Leaf, " sites"]
    effect: Float[Leaf, "sites m"]
    se: Float[Leaf, "sites m"]
    packed_covariance: Float[Leaf, "sites pairs"]
    bulk_effect: Float[Leaf, "sites d"]
    bulk_se: Float[Leaf, "sites d"]
    observed_count: Int[Leaf, " sites"]
    status: Int[Leaf, " sites"]


class _RobustEstimate(NamedTuple):
    """The tested coordinates of the full fit.

    Attributes:
        coordinates: The estimates.
        covariance: Their covariance.
        design_effect: The factor by which clusters and missing values change the bulk variance.
    """

    coordinates: Float[Array, "m sites"]
    covariance: Float[Array, "m m sites"]
    design_effect: Float[Array, " sites"]


def associate_block(
    values: Float[Array, "sites n"], design: WhitenedDesign, is_unfitted: Bool[Array, " sites"]
) -> BlockStatistics:
    """Test and estimate the effects at each site. One that `is_unfitted` is never given OK."""
    m = len(design.effect_transform)
    d = len(design.bulk_transform)
    uncertainty = design.log_variance_uncertainty
    null, full, mean, status = fit_null_and_full(values, design)
    observed = full.problem.observed
    information = compute_observed_information(observed, design)
    variances = full.compute_relative_variances()
    sandwich = compute_gram(variances, design.tested_basis)
    cluster_std = _compute_cluster_std_ratios(full, design)
    # Missing values reduce the degrees of freedom of both strata proportionally.
    df = design.strata.df[:, None] * full.problem.df.T / (len(design.tested_basis) - design.rank)

    mean_variance = (variances * design.fraction_basis.T[:1] ** 2).sum(1)
    group_variance_ratio = jnp.trace(sandwich[:d, :d]) / d / mean_variance
    group_std = jnp.sqrt(1 + design.shrinkage_weights.groups * (group_variance_ratio - 1))
    score_df = _combine_df(df, uncertainty[0])
    eigenvectors = design.strata.eigenvectors
    scores = _studentize_scores(null, information)
    scores = eigenvectors @ (eigenvectors.T @ scores / cluster_std) / group_std[None]

    robust = _estimate_coordinates(full, information, sandwich, cluster_std, design)
    coordinates, covariance = _remove_location_bias(robust, full, design)
    scores = _limit_bulk_scores(
        scores,
        robust_wald=_compute_wald(robust.coordinates[:d], robust.covariance[:d, :d]),
        corrected_wald=_compute_wald(coordinates[:d], covariance[:d, :d]),
        d=d,
    )
    score_statistics, conditional_scores = _compute_score_tests(scores, null, score_df, design)

    retained = compute_retained_effect(observed, design)
    coordinates /= retained[None]
    covariance /= retained[None, None] ** 2
    effect = design.effect_transform @ coordinates
    effect_covariance = congruence_transform(covariance, design.effect_transform.T)
    effect_df = _combine_df(df.min(0)[None], uncertainty[1:-1, None])
    bulk_covariance = congruence_transform(covariance[:d, :d], design.bulk_transform.T)
    differ = _compute_wald(coordinates[d:], covariance[d:, d:]) if m > d else jnp.zeros(len(values))
    differ = convert_to_chi_square(differ, m - d, _combine_df(df[1], uncertainty[-1]))

    residual_std = jnp.sqrt(full.scores.mean_square[:, 0]) * full.scores.inverse_curvature[:, 0]
    min_std = MIN_RELATIVE_STD * (1 if design.bounded else jnp.abs(mean))
    variance_inflation = (information.whitener[:, -m:] ** 2).sum(0).max(0)
    min_group_size = (observed @ design.group_indicators).min(1)
    is_collinear = ~(variance_inflation < _MAX_VARIANCE_INFLATION) | (min_group_size < m // d)
    is_finite = jnp.isfinite(score_statistics.joint + differ + effect_covariance.sum((0, 1)))
    has_unexpected_missing = jnp.isnan(mean) & (not design.allow_missing)
    return BlockStatistics(
        score_statistics=score_statistics,
        conditional_scores=conditional_scores.T,
        conditional_wald=_compute_conditional_wald(effect, effect_covariance, effect_df, d).T,
        differ_wald=differ,
        effect=effect.T,
        se=_compute_standard_errors(effect_covariance, effect_df).T,
        packed_covariance=pack_symmetric(effect_covariance),
        bulk_effect=(design.bulk_transform @ coordinates[:d]).T,
        bulk_se=_compute_standard_errors(bulk_covariance, score_df[:1]).T,
        observed_count=jnp.where(has_unexpected_missing, 0, observed.sum(1)).astype(jnp.int32),
        status=update_status(
            status,
            (residual_std <= min_std, SiteStatus.CONSTANT),
            (is_collinear, SiteStatus.COLLINEAR),
            (is_unfitted | ~is_finite, SiteStatus.NOT_CONVERGED),
        ),
    )


def associate_permuted_block(
    values: Float[Array, "sites n"], designs: PermutedDesigns, is_unfitted: Bool[Array, " sites"]
) -> BlockStatistics:
    """Run `associate_block` for a batch of permutations, which form the results' second axis.

    The null fit does not depend on the mapped terms, so it is computed only once.
    """

    def test_permutation(terms: PhenotypeTerms) -> BlockStatistics:
        return associate_block(values, designs.design.replace_phenotype(terms), is_unfitted)

    return jax.vmap(test_permutation, out_axes=1)(designs.stacked_terms)


def _compute_cluster_std_ratios(fit: RobustFit, design: WhitenedDesign) -> Float[Array, "m sites"]:
    """Compute the score's sd along each of the strata's eigenvectors, relative to no clusters."""
    total = (fit.scores.mean_square * fit.problem.df)[:, 0]
    between = [
        sum_by_group(fit.compute_psi(), intercept) ** 2 @ (1 / intercept.sizes)
        for intercept in design.intercepts
    ]
    forms = jnp.stack([total, *between]) / total[None]
    return jnp.sqrt(jnp.maximum(design.strata.eigenvector_weights @ forms, _MIN_VARIANCE_RATIO))


def _studentize_scores(
    null: RobustFit, information: ObservedInformation
) -> Float[Array, "m sites"]:
    """Compute S / σ, where S = Zᵀψ and σ² is the residual mean square of ψ given Z."""
    scores = information.standardize_scores(null)
    total = (null.scores.mean_square * null.problem.df)[:, 0]
    unexplained = jnp.maximum(total - (scores**2).sum(0), total / _MAX_VARIANCE_INFLATION)
    return scores * jnp.sqrt((null.problem.df[:, 0] - len(scores)) / unexplained)[None]


def _compute_score_tests(
    scores: Float[Array, "m sites"],
    null: RobustFit,
    df: Float[Array, "2 sites"],
    design: WhitenedDesign,
) -> tuple[ScoreStatistics, Float[Array, "k sites"]]:
    """Compute the score statistics, and the conditional statistic of each cell type.

    For each phenotype column, the scores have the covariance Uᵀ diag(ψ²) U / σ². It is shrunk
    towards the identity, and accounts for a variance that depends on the fractions.
    """
    directions = design.marginal_directions
    scores = scores.reshape(len(directions), -1, scores.shape[1])
    covariance = compute_gram(null.compute_relative_variances(), design.fraction_basis)
    covariance = shrink_to_identity(covariance, design.shrinkage_weights.fractions)
    whitened = batched_matmul(batched_inverse_cholesky(covariance), scores)
    marginal_std = jnp.sqrt(batched_diagonal(congruence_transform(covariance, directions.T)))
    marginal = jnp.tensordot(directions, scores, 1) / marginal_std[:, None]
    conditional = compute_conditional_statistics(whitened, design.conditional_directions, df.min(0))
    return compute_score_statistics(whitened, marginal, df[0], df[1]), conditional


def _estimate_coordinates(
    full: RobustFit,
    information: ObservedInformation,
    sandwich: Float[Array, "m m sites"],
    cluster_std: Float[Array, "m sites"],
    design: WhitenedDesign,
) -> _RobustEstimate:
    """Compute the tested coordinates after a last Newton step, and their covariance.

    The covariance is Huber's σ² = s² E ψ² / (E ψ′)² times the sandwich B⁻¹ M B⁻¹. The matrix
    M = Zᵀ diag(ψ²) Z / E ψ² is shrunk towards the identity, and since ψ′ = 1 − ψ²,
    B⁻¹ ≈ I + (M − I) E ψ² / E ψ′.
    """
    m = len(design.effect_transform)
    inverse_curvature = full.scores.inverse_curvature.T
    inverse_information_root = information.whitener[:, -m:].transpose(1, 0, 2)
    last_step = inverse_curvature * information.standardize_scores(full)
    coordinates = full.coordinates[:, -m:].T + batched_matvec(inverse_information_root, last_step)

    # If the fit has not converged, as when most values are equal, the step adds to the variance.
    variance = inverse_curvature[0] ** 2 * full.scores.mean_square[:, 0] + (last_step**2).mean(0)
    meat = shrink_to_identity(sandwich, design.shrinkage_weights.effects)
    bread = shrink_to_identity(meat, (VARIANCE_ELASTICITY - 1) / 2)
    eigenvectors = design.strata.eigenvectors
    std = cluster_std * jnp.sqrt(variance)[None]
    strata_root = jnp.tensordot(eigenvectors[:, None] * eigenvectors[None], std, 1)
    root = batched_matmul(inverse_information_root, strata_root)
    correction = compute_small_sample_correction(full.scores).T[None]
    root += correction * jnp.tensordot(design.leverage_gram, root, 1)
    factor = batched_matmul(root, bread)
    # F M Fᵀ. If `batched_matmul` were nested, XLA would recompute the inner call per term.
    covariance = (batched_matmul(factor, meat)[:, None] * factor[None]).sum(2)
    d = len(design.bulk_transform)
    return _RobustEstimate(coordinates, covariance, (root[:d] ** 2).sum((0, 1)) / d / variance)


def _remove_location_bias(
    robust: _RobustEstimate,
    full: RobustFit,
    design: WhitenedDesign,
) -> tuple[Float[Array, "m sites"], Float[Array, "m m sites"]]:
    """Move the bulk coordinates and their variance towards least squares; see `location_bias`."""
    m = len(design.effect_transform)
    d = len(design.bulk_transform)
    comparison = compare_with_least_squares(
        full, design.tested_basis[:, :d], design.shrinkage_weights.groups
    )
    is_bulk = (np.arange(m) < d)[:, None]
    difference = is_bulk * (full.least_squares_coordinates[:, -m:].T - robust.coordinates)
    chi_square = (difference**2).sum(0) / (comparison.difference_variance * robust.design_effect)
    weight = compute_least_squares_weight(chi_square, d, comparison.squared_skew, design.bias_prior)
    robust_variance = jnp.trace(robust.covariance[:d, :d]) / d
    excess = jnp.maximum(
        comparison.least_squares_variance * robust.design_effect / robust_variance - 1, 0
    )
    std_ratio = jnp.sqrt(1 + is_bulk * (weight * excess)[None])
    return (
        robust.coordinates + weight[None] * difference,
        robust.covariance * std_ratio[:, None] * std_ratio[None],
    )


def _limit_bulk_scores(
    scores: Float[Array, "m sites"],
    robust_wald: Float[Array, " sites"],
    corrected_wald: Float[Array, " sites"],
    d: int,
) -> Float[Array, "m sites"]:
    """Shrink the bulk scores where they claim more than the estimate of the effect supports.

    They lose the share of the evidence that the correction of the location bias removed. They also
    cannot exceed the Wald statistic by much, which happens if the null fit misses a small group.
    """
    statistic = (scores[:d] ** 2).sum(0)
    limit = corrected_wald * jnp.clip(statistic / robust_wald, 1, _MAX_SCORE_TO_WALD_RATIO)
    limit = jnp.fmax(limit, float(chdtri(d, 0.05)) / _MAX_SCORE_TO_WALD_RATIO)
    shrinkage = jnp.sqrt(limit / jnp.maximum(statistic, limit))
    return jnp.concat([scores[:d] * shrinkage[None], scores[d:]])


def _compute_conditional_wald(
    effect: Float[Array, "m sites"], covariance: Array, df: Array, d: int
) -> Float[Array, "k sites"]:
    """Compute the Wald statistic of each cell type's `d` effects."""
    if d == 1:
        return convert_to_chi_square(effect**2 / batched_diagonal(covariance), 1, df)
    m, site_count = effect.shape
    indices = np.arange(m).reshape(-1, d).T
    blocks = covariance[indices[:, None], indices[None]].reshape(d, d, -1)
    wald = _compute_wald(effect[indices].reshape(d, -1), blocks).reshape(-1, site_count)
    return convert_to_chi_square(wald, d, df[indices].mean(0))


def _compute_standard_errors(covariance: Array, df: Array) -> Array:
    """Compute errors scaled by Student's quantile over the normal one, so ± 1.96 se covers 95%."""
    critical_t_squared = df * jnp.expm1(_CRITICAL_CHI_SQUARE / (df - 0.5))
    return jnp.sqrt(batched_diagonal(covariance) * critical_t_squared / _CRITICAL_CHI_SQUARE)


def _combine_df(df: Array, log_variance_uncertainty: Array) -> Array:
    """Add the uncertainty to 2 / `df`, the variance of a log variance, and convert back to df."""
    return jnp.maximum(2 / (2 / df + log_variance_uncertainty), 1)


def _compute_wald(
    estimate: Float[Array, "a sites"], covariance: Float[Array, "a a sites"]
) -> Float[Array, " sites"]:
    # Standardise first, because products of variances could leave the range of float32.
    std = jnp.sqrt(batched_diagonal(covariance))
    z_scores = estimate / std
    correlation = covariance / std[:, None] / std[None]
    return (z_scores * batched_solve(correlation, z_scores[:, None])[:, 0]).sum(0)
