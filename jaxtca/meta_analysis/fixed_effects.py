"""Block functions of the fixed-effect meta-analysis.

Cohort c has estimates b_c with covariance S_c, and b_c = G_c β for the pooled effects β. Then

    information = Σ G_cᵀ S_c⁻¹ G_c,    score = Σ G_cᵀ S_c⁻¹ b_c,    β = information⁻¹ score.

The bulk effect is pooled by the same formula. A small cohort's Wald statistics are not normal in
the far tail, although its p-values are calibrated. The tests therefore pool a second, calibrated
set of estimates: the bulk effect and the cell types' deviations from it, each rescaled so that its
Wald statistic equals the χ² quantile of the cohort's own p-value.

An underestimated variance raises both a cohort's χ² and its weight. The tests by cell type
therefore weight a cohort by its variance under the null hypothesis, S (1 + χ² / df), which is
independent of its χ².

A site has m = types × levels effects. Records have sites on the first axis, and the small matrices
inside the functions have them on the last.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import (
    batched_diagonal,
    batched_inverse,
    batched_inverse_cholesky,
    batched_matvec,
    batched_solve,
    congruence_transform,
)
from jaxtca.linalg.packed import pack_symmetric, unpack_symmetric


class CohortSummaryStatistics(NamedTuple):
    """One cohort's statistics, other than the covariance of its effects.

    Attributes:
        effects: The estimates b by cell type and level.
        bulk_effects: The bulk estimates.
        bulk_se: Their standard errors.
        bulk_chi2: The χ² quantile of `p_bulk`.
        differ_chi2: The χ² quantile of `p_differ`.
        residual_df: The degrees of freedom of each site's variance.
    """

    effects: Float[Leaf, "sites m"]
    bulk_effects: Float[Leaf, "sites levels"]
    bulk_se: Float[Leaf, "sites levels"]
    bulk_chi2: Float[Leaf, " sites"]
    differ_chi2: Float[Leaf, " sites"]
    residual_df: Float[Leaf, " sites"]


class EffectMapping(NamedTuple):
    """The factors of G = cell_types ⊗ levels, which maps the pooled effects to a cohort's."""

    cell_types: Float[np.ndarray, "cohort_types types"]
    levels: Float[np.ndarray, "cohort_levels levels"]


class NormalEquations(NamedTuple):
    """The terms of the generalised least-squares problem.

    Attributes:
        information: Σ Gᵀ S⁻¹ G, packed.
        score: Σ Gᵀ S⁻¹ b.
        calibrated_score: The same sum for the calibrated estimates.
    """

    information: Float[Leaf, "sites pairs"]
    score: Float[Leaf, "sites m"]
    calibrated_score: Float[Leaf, "sites m"]


class PoolingSums(NamedTuple):
    """The quantities that are summed over cohorts.

    Attributes:
        by_type: The normal equations of the effects by cell type.
        bulk: The normal equations of the bulk effects.
        bulk_wald: bᵀ S⁻¹ b of the bulk effects.
        bulk_effect_count: The number of bulk effects.
        weight: The trace of the information by cell type.
        null_weight: That trace under the null hypothesis.
    """

    by_type: NormalEquations
    bulk: NormalEquations
    bulk_wald: Float[Leaf, " sites"]
    bulk_effect_count: Float[Leaf, " sites"]
    weight: Float[Leaf, " sites"]
    null_weight: Float[Leaf, " sites"]


class StandardizedScores(NamedTuple):
    """A cohort's calibrated estimates as uncorrelated z-scores, for comparison with other cohorts.

    The bulk effects come first. The cell types' deviations from them follow, and are NaN for a
    cohort that has only bulk effects.

    Attributes:
        z: The z-scores.
        precision: The inverse standard errors of the corresponding effects.
    """

    z: Float[Leaf, "sites m"]
    precision: Float[Leaf, "sites m"]


class PooledEstimate(NamedTuple):
    """Pooled effects, their covariance, and the χ² statistic of their calibrated joint test."""

    effects: Float[Leaf, "sites m"]
    packed_covariance: Float[Leaf, "sites pairs"]
    chi2: Float[Leaf, " sites"]


class PooledStatistics(NamedTuple):
    """The pooled estimates and test statistics.

    Attributes:
        by_type: The effects by cell type.
        bulk: The bulk effects.
        marginal_chi2: Tests each cell type, assuming no effect in the others.
        conditional_chi2: Tests each cell type, allowing any effect in the others.
        differ_chi2: Tests that all cell types have the same effect.
        cochran_q: Tests that all cohorts have the same bulk effect.
        cochran_df: The degrees of freedom of `cochran_q`.
    """

    by_type: PooledEstimate
    bulk: PooledEstimate
    marginal_chi2: Float[Leaf, "sites types"]
    conditional_chi2: Float[Leaf, "sites types"]
    differ_chi2: Float[Leaf, " sites"]
    cochran_q: Float[Leaf, " sites"]
    cochran_df: Float[Leaf, " sites"]


def compute_cohort_terms(
    packed_covariance: Float[Array, "sites pairs"],
    mapping: EffectMapping,
    cohort: CohortSummaryStatistics,
) -> tuple[PoolingSums, StandardizedScores]:
    """Compute one cohort's terms of the sums, and its z-scores. They are NaN if S is singular."""
    effects = cohort.effects.T
    bulk_effects = cohort.bulk_effects.T
    information = batched_inverse(unpack_symmetric(packed_covariance, len(effects)))

    # A summary has no covariance between the levels' bulk effects. The effect common to all cell
    # types estimates the same quantity, so its correlation is used.
    common_design = _build_common_effect_matrix(len(mapping.cell_types), len(bulk_effects))
    common_covariance = batched_inverse(congruence_transform(information, common_design))
    common_score = common_design.T @ batched_matvec(information, effects)
    common_effects = batched_matvec(common_covariance, common_score)
    se_ratio = cohort.bulk_se.T / jnp.sqrt(jnp.diagonal(common_covariance).T)
    bulk_information = batched_inverse(common_covariance * se_ratio[:, None] * se_ratio[None])

    calibrated_bulk = _rescale_to_chi2(bulk_effects, bulk_information, cohort.bulk_chi2)
    deviations = effects - common_design @ common_effects
    calibrated_deviations = _rescale_to_chi2(deviations, information, cohort.differ_chi2)
    calibrated = common_design @ (calibrated_bulk / se_ratio) + calibrated_deviations

    g = jnp.kron(mapping.cell_types, mapping.levels)
    null_precision_ratio = 1 / (1 + (cohort.bulk_chi2 + cohort.differ_chi2) / cohort.residual_df)
    null_weighted = calibrated * jnp.sqrt(null_precision_ratio)[None]
    weight = jnp.trace(congruence_transform(information, g))
    site_count = len(packed_covariance)
    terms = PoolingSums(
        by_type=_build_normal_equations(g, information, effects, null_weighted),
        bulk=_build_normal_equations(
            mapping.levels, bulk_information, bulk_effects, calibrated_bulk
        ),
        bulk_wald=_compute_quadratic_form(bulk_effects, bulk_information),
        bulk_effect_count=jnp.full(site_count, len(bulk_effects)),
        weight=weight,
        null_weight=weight * null_precision_ratio,
    )

    # In this basis, the coordinates after the common effects are the deviations from them.
    type_count, level_count = mapping.cell_types.shape[1], mapping.levels.shape[1]
    basis = np.eye(type_count * level_count)
    basis[:, :level_count] = _build_common_effect_matrix(type_count, level_count)
    bulk_scores = _standardize_estimates(mapping.levels, bulk_information, calibrated_bulk)
    type_scores = _standardize_estimates(g @ basis, information, calibrated)
    pairs = zip(bulk_scores, type_scores, strict=True)
    return terms, StandardizedScores(
        *(jnp.hstack([bulk, by_type[:, level_count:]]) for bulk, by_type in pairs)
    )


def solve_fixed_effects(
    cohort_counts: Float[Array, "sites 1"], _: None, sums: PoolingSums
) -> PooledStatistics:
    """Compute the pooled effects and tests. They are NaN at a site that no cohort tested.

    The engine maps over the rows of a matrix, and `cohort_counts` serves only as that matrix.
    """
    level_count = sums.bulk.score.shape[1]
    bulk = _solve_normal_equations(sums.bulk)
    # The covariance of the calibrated score is the information times null_weight / weight.
    score = sums.by_type.calibrated_score.T * jnp.sqrt(sums.weight / sums.null_weight)[None]
    effect_count = len(score)
    by_type = _solve_normal_equations(sums.by_type._replace(calibrated_score=score.T))
    information = unpack_symmetric(sums.by_type.information, effect_count)
    covariance = unpack_symmetric(by_type.packed_covariance, effect_count)
    calibrated = batched_matvec(covariance, score)

    type_slices = [
        slice(start, start + level_count) for start in range(0, effect_count, level_count)
    ]
    marginal = [_compute_wald_statistic(score[h], information[h, h]) for h in type_slices]
    conditional = [_compute_wald_statistic(calibrated[h], covariance[h, h]) for h in type_slices]
    common_design = _build_common_effect_matrix(len(type_slices), level_count)
    common_chi2 = _compute_wald_statistic(
        common_design.T @ score, congruence_transform(information, common_design)
    )
    return PooledStatistics(
        by_type=by_type,
        bulk=bulk,
        marginal_chi2=jnp.stack(marginal, axis=1),
        conditional_chi2=jnp.stack(conditional, axis=1),
        differ_chi2=by_type.chi2 - common_chi2,
        cochran_q=sums.bulk_wald - (sums.bulk.score * bulk.effects).sum(1),
        cochran_df=sums.bulk_effect_count - level_count,
    )


def _build_normal_equations(
    g: Leaf, information: Array, effects: Array, calibrated_effects: Array
) -> NormalEquations:
    return NormalEquations(
        information=pack_symmetric(congruence_transform(information, g)),
        score=batched_matvec(information, effects).T @ g,
        calibrated_score=batched_matvec(information, calibrated_effects).T @ g,
    )


def _standardize_estimates(g: Leaf, information: Array, effects: Array) -> StandardizedScores:
    """Whiten the score Gᵀ S⁻¹ b, each coordinate given the preceding ones."""
    whitener = batched_inverse_cholesky(congruence_transform(information, g))
    z = batched_matvec(whitener, g.T @ batched_matvec(information, effects))
    return StandardizedScores(z.T, 1 / batched_diagonal(whitener).T)


def _solve_normal_equations(equations: NormalEquations) -> PooledEstimate:
    score = equations.score.T
    covariance = batched_inverse(unpack_symmetric(equations.information, len(score)))
    return PooledEstimate(
        effects=batched_matvec(covariance, score).T,
        packed_covariance=pack_symmetric(covariance),
        chi2=_compute_quadratic_form(equations.calibrated_score.T, covariance),
    )


def _rescale_to_chi2(effects: Array, information: Array, chi2: Leaf) -> Array:
    """Return the multiple of `effects` whose Wald statistic equals `chi2`."""
    wald = _compute_quadratic_form(effects, information)
    return effects * jnp.where(wald == 0, 0, jnp.sqrt(chi2 / jnp.abs(wald)))[None]


def _build_common_effect_matrix(type_count: int, level_count: int) -> Float[np.ndarray, "m levels"]:
    """Return the matrix that repeats one effect per level in every cell type."""
    return np.tile(np.eye(level_count), (type_count, 1))


def _compute_quadratic_form(vector: Array, matrix: Array) -> Array:
    """Compute vᵀ M v for each site."""
    return (vector * batched_matvec(matrix, vector)).sum(0)


def _compute_wald_statistic(vector: Array, covariance: Array) -> Array:
    """Compute vᵀ C⁻¹ v for each site."""
    return (vector * batched_solve(covariance, vector[:, None])[:, 0]).sum(0)
