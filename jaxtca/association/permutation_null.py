"""Null distributions of the score statistics, from permutations pooled over a subsample of sites.

The null scores do not depend on the phenotype, so one matrix product tests hundreds of permuted
phenotypes at every site of the subsample. Outliers, skewness and unequal variances affect these
million draws in the same way as they affect the observed statistics.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtca.association.score_statistics import (
    compute_conditional_statistics,
    compute_score_statistics,
)
from jaxtca.association.tested_basis import build_tested_basis
from jaxtca.association.whitened_design import WhitenedDesign
from jaxtca.concurrency import map_on_cores
from jaxtca.confounders.site_subsample import CHUNK_VALUE_COUNT
from jaxtca.stats.null_distribution import EmpiricalNull, fit_empirical_null
from jaxtca.stats.p_value_combination import combine_p_values, compute_recalibration_knots
from jaxtca.stats.robust_regression import RobustFit

DRAW_COUNT = 1 << 20
_MAX_PERMUTATIONS = 2048
# A design with more effects than this gets proportionally fewer draws, which bounds the run time.
_MAX_EFFECTS_WITH_ALL_DRAWS = 16
_RECALIBRATION_STRIDE = 8


class NullDistributions(NamedTuple):
    """The empirical null distribution of each score statistic.

    Attributes:
        bulk: For an effect that is equal in all cell types.
        marginal: For an effect in a single cell type.
        joint: For effects of any pattern.
        differ: For effects that differ between the cell types.
        conditional: For one cell type's effect given the others, pooled over the types.
        combination_knots: The knots for `recalibrate_p_values`.
    """

    bulk: EmpiricalNull
    marginal: EmpiricalNull
    joint: EmpiricalNull
    differ: EmpiricalNull
    conditional: EmpiricalNull
    combination_knots: Float[np.ndarray, "2 knots"]


class PermutedStatistics(NamedTuple):
    """Sites × permutations. `conditional` has all k cell types, for every k-th permutation."""

    bulk: np.ndarray
    marginal: np.ndarray
    joint: np.ndarray
    conditional: np.ndarray


def estimate_null_distributions(
    null_fit: RobustFit,
    design: WhitenedDesign,
    phenotype: Float[np.ndarray, "n d"],
    id_order: np.ndarray,
) -> NullDistributions:
    """Fit the null distributions to the statistics of permutations of `phenotype`.

    Args:
        null_fit: The fit of the subsample without the phenotype.
        design: The design of the observed phenotype.
        phenotype: Centred columns.
        id_order: The indices that sort the samples by ID, so that the draws do not depend on the
            order of the samples.
    """
    m = len(design.effect_transform)
    d = phenotype.shape[1]
    site_count = len(null_fit.coordinates)
    draw_count = DRAW_COUNT * min(_MAX_EFFECTS_WITH_ALL_DRAWS / m, 1)
    permutation_count = min(int(np.ceil(draw_count / site_count)), _MAX_PERMUTATIONS)
    rng = np.random.default_rng(0)
    indices = rng.permuted(np.tile(id_order, (permutation_count, 1)), axis=1)
    phenotypes = phenotype[indices[:, np.argsort(id_order)]]
    draws = compute_permuted_statistics(null_fit, design, phenotypes)
    bulk = fit_empirical_null(draws.bulk, d)
    if m == d:
        return NullDistributions(bulk, bulk, bulk, bulk, bulk, np.zeros((2, 1)))
    marginal = fit_empirical_null(draws.marginal, d)
    joint = fit_empirical_null(draws.joint, m)

    # The combination needs recalibration only at moderate p, for which fewer draws suffice.
    subset = np.s_[:, ::_RECALIBRATION_STRIDE]
    combined = combine_p_values(
        bulk.compute_p_values(draws.bulk[subset].ravel()),
        marginal.compute_p_values(draws.marginal[subset].ravel()),
        joint.compute_p_values(draws.joint[subset].ravel()),
    )
    return NullDistributions(
        bulk=bulk,
        marginal=marginal,
        joint=joint,
        differ=fit_empirical_null(draws.joint - draws.bulk, m - d),
        conditional=fit_empirical_null(draws.conditional, d),
        combination_knots=compute_recalibration_knots(combined),
    )


def compute_permuted_statistics(
    null_fit: RobustFit, design: WhitenedDesign, phenotypes: Float[np.ndarray, "permutations n d"]
) -> PermutedStatistics:
    """Compute the score statistics of `associate_block` for many phenotypes, on the host.

    The whitened errors are treated as independent.
    """
    permutation_count, n, d = phenotypes.shape
    k = len(design.marginal_directions)
    nuisance_basis = null_fit.problem.basis
    fraction_basis = design.fraction_basis.astype(np.float32)
    conditional_directions = design.conditional_directions.astype(np.float32)
    psi = null_fit.compute_psi() / np.sqrt(null_fit.scores.mean_square * null_fit.problem.df)
    site_count = len(psi)
    standardizers = _compute_score_standardizers(null_fit, design).astype(np.float32)
    # A permuted phenotype is independent of the missing values, so they count as scores of zero.
    df = np.full((1, 1), n - nuisance_basis.shape[1] - k * d, np.float32)

    def test_batch(batch: np.ndarray) -> PermutedStatistics:
        columns = fraction_basis[:, :, None] * batch[:, :, None].astype(np.float32)
        columns = columns.reshape(len(batch), n, k * d)
        columns -= nuisance_basis @ (nuisance_basis.T @ columns)
        tested_bases = build_tested_basis(columns, d).transpose(1, 2, 0).reshape(n, -1)
        scores = (psi @ tested_bases).reshape(site_count, k * d, -1)
        unexplained = np.maximum(1 - np.einsum("smb,smb->sb", scores, scores), 1e-3)
        scores *= np.sqrt(df / unexplained)[:, None]
        scores = standardizers @ scores.reshape(site_count, k, -1)
        scores = scores.reshape(site_count, 2 * k, d, -1).transpose(1, 2, 0, 3)
        whitened, marginal = np.split(np.ascontiguousarray(scores), 2)
        conditional = compute_conditional_statistics(whitened[..., ::k], conditional_directions, df)
        statistics = compute_score_statistics(whitened, marginal, df, df)
        return PermutedStatistics(*statistics, conditional=np.hstack(conditional))

    # A batch's scores must fit in the cache. Its columns are read less, and may be 4 times larger.
    row_count = max(site_count, n // 4)
    batch_count = int(np.ceil(permutation_count * row_count * k * d / CHUNK_VALUE_COUNT))
    batches = np.array_split(phenotypes, min(batch_count, permutation_count))
    return PermutedStatistics(*map(np.hstack, zip(*map_on_cores(test_batch, batches), strict=True)))


def _compute_score_standardizers(
    null_fit: RobustFit, design: WhitenedDesign
) -> Float[np.ndarray, "sites 2*k k"]:
    """Compute each site's k rows that whiten its scores, and k that give the marginal z-scores."""
    basis = design.fraction_basis
    n, k = basis.shape
    products = (basis[:, :, None] * basis[:, None]).reshape(n, -1)
    site_covariance = null_fit.compute_relative_variances() @ products.astype(np.float32)
    weight = design.shrinkage_weights.fractions
    covariance = weight * site_covariance.reshape(-1, k, k) + (1 - weight) * np.eye(k)
    directions = design.marginal_directions
    marginal_std = np.sqrt(((directions @ covariance) * directions).sum(axis=2, keepdims=True))
    return np.hstack([np.linalg.inv(np.linalg.cholesky(covariance)), directions / marginal_std])
