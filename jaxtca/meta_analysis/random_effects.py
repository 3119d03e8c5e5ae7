"""Random effects for the bulk effect, with the moment estimate of DerSimonian and Laird (1986).

Cohort c has the estimate b_c with sampling variance 1 / w_c, and its true effect varies around the
mean effect with the variance τ². Then τ² = max(0, Q − df) / (Σ w − Σ w² / Σ w) for Cochran's Q,
and the mean is estimated with the weights 1 / (1 / w_c + τ²).
"""

from typing import NamedTuple

import numpy as np

from jaxtca.errors import InputError
from jaxtca.messages import Parameter
from jaxtca.meta_analysis.fixed_effects import PooledEstimate
from jaxtca.meta_analysis.overlap import Overlaps, compute_variance_inflation
from jaxtca.meta_analysis.pooling import CohortPool, PoolingResult, compute_chi2_quantile


class RandomEffectsResult(NamedTuple):
    """The pooled result with the mean bulk effect, and each site's τ² (NaN for one cohort)."""

    pooled: PoolingResult
    between_variance: np.ndarray


def validate_single_effect(pooling: CohortPool) -> None:
    """Raise `InputError` unless every cohort has one bulk effect."""
    for name, cohort in pooling.cohorts.items():
        if cohort.effect_mapping.levels.size > 1:
            raise InputError(
                Parameter("random_effects"),
                f" requires a numeric phenotype or one with two levels, but {name!r} has "
                f"{len(cohort.effect_mapping.levels) + 1} levels.",
            )


def pool_random_effects(
    pooling: CohortPool, pooled: PoolingResult, overlaps: Overlaps
) -> RandomEffectsResult:
    """Replace the bulk estimate of `pooled`, whose Q must already be corrected for `overlaps`."""
    statistics = pooled.statistics
    weights = pooled.bulk_weights
    weight_sum, squared_weight_sum = np.zeros((2, pooling.site_count))
    for weight in weights.values():
        weight_sum += weight
        squared_weight_sum += weight**2
    is_estimable = pooled.cohort_counts > 1
    with np.errstate(divide="ignore", invalid="ignore"):
        excess_q = np.maximum(statistics.cochran_q - statistics.cochran_df, 0)
        slope = weight_sum - squared_weight_sum / weight_sum
        between_variance = np.where(is_estimable, excess_q / slope, 0)

    information, score, calibrated_score = np.zeros((3, pooling.site_count))
    for name, weight in weights.items():
        summary, row_mapping, effect_mapping = pooling.cohorts[name]
        is_used = weight[row_mapping.pooled_rows] > 0
        rows = row_mapping.pooled_rows[is_used]
        table = summary.read(["effect_bulk", "p_bulk"]).iloc[row_mapping.cohort_rows[is_used]]
        effects = table["effect_bulk"].to_numpy(float) / effect_mapping.levels.item()
        chi2 = compute_chi2_quantile(table["p_bulk"].to_numpy(float), 1)
        random_weight = weight[rows] / (1 + between_variance[rows] * weight[rows])
        information[rows] += random_weight
        score[rows] += random_weight * effects
        calibrated_score[rows] += random_weight * np.sign(effects) * np.sqrt(chi2 / weight[rows])

    information[pooled.cohort_counts == 0] = np.nan
    inflation = compute_variance_inflation(weights, overlaps, between_variance)
    bulk = PooledEstimate(
        effects=(score / information)[:, None],
        packed_covariance=(inflation / information)[:, None],
        chi2=calibrated_score**2 / (information * inflation),
    )
    by_type = bulk if len(pooling.cell_types) == 1 else statistics.by_type
    return RandomEffectsResult(
        pooled._replace(statistics=statistics._replace(bulk=bulk, by_type=by_type)),
        np.where(is_estimable, between_variance, np.nan),
    )
