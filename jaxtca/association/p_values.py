"""Conversion of a block's statistics to p-values, in float64.

Hits are determined by score tests, calibrated by `permutation_null`. The tests of each cell type
and of a difference between types must remain valid when other effects are present, as the Wald
tests of the full fit do. But a few outliers can bias the full fit, whereas the null fit bounds
their influence. So those tests blend the Wald statistic with the score statistic, and use the Wald
statistic alone once the score tests show conclusively that the site has an effect.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from jaxtca.association.association_block import BlockStatistics
from jaxtca.association.permutation_null import NullDistributions
from jaxtca.stats.null_distribution import compute_chi_square_p_values
from jaxtca.stats.p_value_combination import combine_p_values, recalibrate_p_values
from jaxtca.stats.status import SiteStatus

# The weight of the Wald statistic rises from 0 to 1 between these values of log p_any: where a site
# becomes significant among thousands, and where it is significant on any array.
_LOG_P_AT_ZERO_WEIGHT = np.log(1e-4)
_LOG_P_AT_FULL_WEIGHT = np.log(1e-8)


class AssociationPValues(NamedTuple):
    """The p-values of each test. They are NaN at a site whose status is not OK.

    Attributes:
        any: The combination of the bulk, marginal and joint tests.
        bulk: For an effect that is equal in all cell types.
        joint: For effects of any pattern.
        differ: For effects that differ between the cell types.
        by_type: For each cell type's effect, given the others.
    """

    any: Float[np.ndarray, " sites"]
    bulk: Float[np.ndarray, " sites"]
    joint: Float[np.ndarray, " sites"]
    differ: Float[np.ndarray, " sites"]
    by_type: Float[np.ndarray, "sites types"]


class CalibratedTests(NamedTuple):
    """The result of `calibrate_tests`.

    Attributes:
        p_values: The p-values of each test.
        bulk_se_ratio: The factor on `se_bulk` that keeps effect / se consistent with the score
            test.
    """

    p_values: AssociationPValues
    bulk_se_ratio: Float[np.ndarray, " sites"]


def calibrate_tests(block: BlockStatistics, nulls: NullDistributions) -> CalibratedTests:
    """Compute all p-values. With one cell type, `differ` is NaN and the others are identical."""
    d = nulls.bulk.df
    m = nulls.joint.df
    nan_mask = build_nan_mask(block.status)
    scores = block.score_statistics
    bulk_score = nulls.bulk.calibrate_statistics(scores.bulk + nan_mask)
    bulk = compute_chi_square_p_values(bulk_score, d)
    if m == d:
        p_values = AssociationPValues(bulk, bulk, bulk, bulk * np.nan, bulk[:, None])
        se_ratio = _compute_se_ratio(block, bulk_score, _compute_wald_weight(bulk), d)
        return CalibratedTests(p_values, se_ratio)

    joint = nulls.joint.compute_p_values(scores.joint + nan_mask)
    marginal = nulls.marginal.compute_p_values(scores.marginal + nan_mask)
    combined = combine_p_values(bulk, marginal, joint)
    combined = recalibrate_p_values(combined, nulls.combination_knots)
    wald_weight = _compute_wald_weight(combined)
    differ = nulls.differ.calibrate_statistics(scores.joint + nan_mask - scores.bulk)
    differ += wald_weight * (block.differ_wald + nan_mask - differ)
    conditional = _blend_wald_and_score(
        np.add(block.conditional_wald.T, nan_mask, order="C"),
        nulls.conditional.calibrate_statistics(np.ascontiguousarray(block.conditional_scores.T)),
        wald_weight,
        d,
    )
    p_values = AssociationPValues(
        any=combined,
        bulk=bulk,
        joint=joint,
        differ=compute_chi_square_p_values(differ, m - d),
        by_type=compute_chi_square_p_values(conditional, d).T,
    )
    return CalibratedTests(p_values, _compute_se_ratio(block, bulk_score, wald_weight, d))


def build_nan_mask(status: np.ndarray) -> Float[np.ndarray, " sites"]:
    """Build an additive float64 mask: 0 where `status` is OK, and NaN elsewhere."""
    return np.where(status == SiteStatus.OK, 0, np.nan)


def _compute_wald_weight(p_values: np.ndarray) -> np.ndarray:
    log_range = _LOG_P_AT_FULL_WEIGHT - _LOG_P_AT_ZERO_WEIGHT
    return np.clip((np.log(p_values) - _LOG_P_AT_ZERO_WEIGHT) / log_range, 0, 1)


def _blend_wald_and_score(
    wald: np.ndarray, score: np.ndarray, wald_weight: np.ndarray, df: int
) -> np.ndarray:
    """Return `wald` up to its 5% critical value, and its weighted mean with `score` beyond it.

    Significance at 5% therefore agrees with the confidence interval. The excess of `score` over the
    critical value is limited to twice that of `wald`, which makes the result continuous.
    """
    critical_value = chdtri(df, 0.05)
    wald_excess = np.maximum(wald - critical_value, 0)
    score_excess = np.clip(score - critical_value, 1e-3 * wald_excess, 2 * wald_excess)
    return wald + (1 - wald_weight) * (score_excess - wald_excess)


def _compute_se_ratio(
    block: BlockStatistics, bulk_score: np.ndarray, wald_weight: np.ndarray, df: int
) -> np.ndarray:
    """Compute the factor on `se_bulk` that makes its 95% interval agree with `p_bulk` at 0.05.

    The levels' largest z² is clipped to bounds that meet at the critical value when the score does,
    so the factor is continuous. It is 1 where the two already agree, except that z² cannot exceed a
    significant score until `wald_weight` lifts that bound.
    """
    se = np.where(np.isnan(bulk_score)[:, None], np.nan, block.bulk_se)
    wald = np.square(block.bulk_effect / se).max(axis=1) + 1e-300
    critical_value = chdtri(df, 0.05)
    excess = bulk_score - critical_value
    upper = critical_value + excess / np.where(excess > 0, np.maximum(1 - wald_weight, 1e-9), 2)
    # With several levels, a significant joint test need not make any one of them significant.
    lower = (critical_value + np.minimum(4 * excess, np.abs(excess) / (2 + np.abs(excess)))) * (
        df == 1
    )
    return np.sqrt(wald / np.clip(wald, lower, upper))
