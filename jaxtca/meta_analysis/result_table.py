"""The tables of a meta-analysis: the columns of `associate` plus heterogeneity, and the cohorts."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from scipy.special import chdtrc

from jaxtca.association.effect_columns import BULK_TERM, get_effect_columns
from jaxtca.association.p_values import AssociationPValues
from jaxtca.association.postprocessing import EffectEstimates
from jaxtca.association.result_table import build_result_columns, compute_inflation_by_test
from jaxtca.linalg.dense import orthonormalize_columns
from jaxtca.linalg.packed import get_packed_diagonal_indices, get_packed_indices
from jaxtca.meta_analysis.fixed_effects import PooledEstimate, PooledStatistics
from jaxtca.meta_analysis.pooling import AlignedCohort, PoolingResult
from jaxtca.stats.null_distribution import compute_chi_square_p_values
from jaxtca.stats.p_value_combination import (
    combine_p_values,
    compute_recalibration_knots,
    recalibrate_p_values,
)

# The smallest recalibrated level, 0.005, is then estimated from about 300 draws.
_NULL_DRAW_COUNT = 1 << 16


def build_pooled_table(
    pooled: PoolingResult,
    annotations: pd.DataFrame,
    cohort_statuses: pd.Series,
    cell_types: list[str],
    levels: list[str],
    *,
    is_bulk_only: bool = False,
) -> pd.DataFrame:
    """Build the table of pooled tests by site, with the inflation factors in its `attrs`.

    Args:
        pooled: The pooled statistics.
        annotations: The sites' annotations, indexed by site ID.
        cohort_statuses: The status to report at a site that no cohort tested.
        cell_types: The pooled cell types.
        levels: The design columns of the pooled phenotype.
        is_bulk_only: Whether `p_any` is `p_bulk` at every site, and not only at the sites without
            estimates by cell type.
    """
    statistics = pooled.statistics
    p_values = _compute_p_values(statistics, is_bulk_only)
    by_type = _compute_standard_errors(statistics.by_type)
    bulk = _compute_standard_errors(statistics.bulk)
    columns = build_result_columns(p_values, by_type, bulk, cell_types, levels)
    columns |= _build_heterogeneity_columns(statistics)
    columns["cohorts"] = pooled.cohort_counts
    columns["n"] = pooled.sample_counts
    columns["status"] = np.where(pooled.cohort_counts > 0, "ok", cohort_statuses.astype(object))
    table = pd.DataFrame({**annotations, **columns}, annotations.index, copy=False)
    table.attrs["inflation"] = compute_inflation_by_test(p_values, cell_types, len(levels))
    return table


def build_estimate_columns(
    statistics: PooledStatistics, cell_types: list[str], levels: list[str]
) -> dict[str, np.ndarray]:
    """Return the columns of the effects and standard errors, in the bulk and in each cell type."""
    columns: dict[str, np.ndarray] = {}
    for estimate, terms in ((statistics.bulk, [BULK_TERM]), (statistics.by_type, cell_types)):
        effects, standard_errors = _compute_standard_errors(estimate)
        columns.update(zip(get_effect_columns("effect", terms, levels), effects.T, strict=True))
        columns.update(zip(get_effect_columns("se", terms, levels), standard_errors.T, strict=True))
    return columns


def build_cohort_table(cohorts: Mapping[str, AlignedCohort]) -> pd.DataFrame:
    """Build `MetaAnalysisResult.cohorts`, with one row per cohort."""
    rows = {
        name: {
            "samples": cohort.summary.header.sample_count,
            "sites": len(cohort.row_mapping.cohort_rows),
            "inflation": cohort.summary.header.inflation,
            "adjusted_for": "; ".join(cohort.summary.header.adjusted_for),
        }
        for name, cohort in cohorts.items()
    }
    return pd.DataFrame.from_dict(rows, "index").rename_axis("cohort")


def _compute_p_values(statistics: PooledStatistics, is_bulk_only: bool) -> AssociationPValues:
    """Convert the χ² statistics. With one cell type, all tests but `differ` coincide."""
    level_count = statistics.bulk.effects.shape[1]
    effect_count = statistics.by_type.effects.shape[1]
    bulk = compute_chi_square_p_values(statistics.bulk.chi2, level_count)
    if effect_count == level_count:
        return AssociationPValues(
            any=bulk, bulk=bulk, joint=bulk, differ=bulk * np.nan, by_type=bulk[:, None]
        )
    joint = compute_chi_square_p_values(statistics.by_type.chi2, effect_count)
    marginal = compute_chi_square_p_values(statistics.marginal_chi2, level_count)
    combined = bulk
    if not is_bulk_only and np.isfinite(joint).any():
        knots = _simulate_null_knots(
            statistics.by_type.packed_covariance, effect_count // level_count, level_count
        )
        combined = recalibrate_p_values(combine_p_values(bulk, marginal, joint), knots)
    return AssociationPValues(
        any=np.where(np.isnan(joint), bulk, combined),
        bulk=bulk,
        joint=joint,
        differ=compute_chi_square_p_values(statistics.differ_chi2, effect_count - level_count),
        by_type=compute_chi_square_p_values(statistics.conditional_chi2, level_count),
    )


def _simulate_null_knots(
    packed_covariance: np.ndarray, type_count: int, level_count: int
) -> np.ndarray:
    """Simulate the body of the combined p-value's null distribution, for normal estimates.

    If the information at the mean covariance is L Lᵀ, the scores are L z for standard normal z.
    The χ² statistic of effects along the columns of A is the squared projection of z on LᵀA.
    """
    effect_count = type_count * level_count
    mean_packed = np.mean(packed_covariance, axis=0, where=np.isfinite(packed_covariance))
    cholesky = np.linalg.cholesky(np.linalg.inv(mean_packed[get_packed_indices(effect_count)]))
    z = np.random.default_rng(0).standard_normal((_NULL_DRAW_COUNT, effect_count))

    def test_direction(type_weights: np.ndarray) -> np.ndarray:
        directions = np.kron(type_weights[:, None], np.eye(level_count))
        basis = orthonormalize_columns(cholesky.T @ directions)
        return compute_chi_square_p_values(np.square(z @ basis).sum(axis=1), level_count)

    bulk = test_direction(np.ones(type_count))
    marginal = np.column_stack([test_direction(weights) for weights in np.eye(type_count)])
    joint = compute_chi_square_p_values(np.square(z).sum(axis=1), effect_count)
    return compute_recalibration_knots(combine_p_values(bulk, marginal, joint))


def _compute_standard_errors(estimate: PooledEstimate) -> EffectEstimates:
    diagonal = get_packed_diagonal_indices(estimate.effects.shape[1])
    return EffectEstimates(estimate.effects, np.sqrt(estimate.packed_covariance[:, diagonal]))


def _build_heterogeneity_columns(statistics: PooledStatistics) -> dict[str, np.ndarray]:
    """Compute Cochran's Q, its p-value and I² = max(0, 1 − df / Q). All are NaN for one cohort."""
    df = statistics.cochran_df
    q = np.where(df > 0, statistics.cochran_q.clip(0), np.nan)
    return {"cochran_q": q, "i2": 1 - df / np.maximum(q, df), "p_heterogeneity": chdtrc(df, q)}
