"""Detect cohorts that share samples, and correct the pooled variances for them.

Two cohorts estimate an effect with standardised errors that correlate ρ. Rotate their z-scores to
the pooled z-score and the standardised difference, by the weights (a, b) with a² + b² = 1. Under
the null hypothesis these have the variances 1 + e and 1 − e, where e = 2abρ is the *excess*.

True effects also correlate the z-scores, but they cancel in the difference, and heterogeneity only
adds to its variance. Conservative p-values reduce that variance, but do not correlate the z-scores.
So an overlap requires both signs, and e is estimated as the smaller of the two.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import chdtr, fdtr

from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Parameter
from jaxtca.meta_analysis.fixed_effects import PooledEstimate, PooledStatistics, StandardizedScores
from jaxtca.meta_analysis.pooling import CohortPool, PoolingResult

type OverlapMode = Literal["auto", "allow", "none"]
# The correlation ρ of the errors, for each pair of cohorts that overlap.
type Overlaps = Mapping[tuple[str, str], float]

# The probability of finding an overlap among independent, calibrated cohorts.
_ALPHA = 1e-3
# The asymptotic efficiency of `_estimate_variances` relative to the mean square, for normal data.
_KERNEL_EFFICIENCY = 2 / (32 * (3**-0.5 - 0.5))
_MAX_Z = 15  # keeps the products of the kernels above 0
# Correlated sites leave each cohort's inflation uncertain however many there are. This limit makes
# the smallest detectable excess about 0.05, which inflates rejections at 1e-3 by a third.
_MAX_DEGREES_OF_FREEDOM = 10_000
# The correction has one ρ for all sites and cell types. Above this excess it must be requested.
_MAX_AUTOMATIC_EXCESS = 0.2
_MAX_CORRELATION = 0.99  # keeps the correction of Cochran's Q finite


class OverlapEvidence(NamedTuple):
    """The comparison of two cohorts' z-scores.

    Attributes:
        excess: The estimate of e.
        correlation: The estimate of ρ.
        p_value: The larger p-value of the two signs.
        explains_correlation: Whether e accounts for most of the correlation of the z-scores. If
            not, the cohorts may share only true effects and a strong unadjusted factor.
    """

    excess: float
    correlation: float
    p_value: float
    explains_correlation: bool


class _NullVariances(NamedTuple):
    pooled: float
    difference: float
    df: float


def find_overlaps(
    scores: Mapping[str, StandardizedScores],
    level_count: int,
    mode: OverlapMode,
    diagnostics: Diagnostics,
) -> Overlaps:
    """Compare each pair of cohorts in their bulk effects, and in all their effects.

    Args:
        scores: By cohort, for the same sites. They are NaN where a cohort has no estimate.
        level_count: The number of bulk effects.
        mode: The `overlap` of `meta`.
        diagnostics: Receives each overlap.

    Raises:
        InputError: If `mode` is "auto" and two cohorts overlap substantially.
    """
    pairs = [] if mode == "none" else list(combinations(scores, 2))
    overlaps: dict[tuple[str, str], float] = {}
    for first, second in pairs:
        # The bulk effects alone still overlap if the cohorts estimated their fractions differently.
        column_counts = {level_count, scores[first].z.shape[1]}
        alpha = _ALPHA / (len(pairs) * len(column_counts))
        candidates = [compare_scores(scores[first], scores[second], n) for n in column_counts]
        for evidence in sorted(candidates, reverse=True):
            if not evidence.p_value < alpha:
                continue
            if mode == "auto":
                _validate_small_overlap(first, second, evidence)
            # A negative correlation makes the pooled tests conservative, so it is not corrected.
            if evidence.correlation > 0:
                overlaps.setdefault((first, second), evidence.correlation)
    for (first, second), correlation in overlaps.items():
        diagnostics.record_warning(
            "cohorts_overlap",
            f"The errors of {first!r} and {second!r} correlate {correlation:.2f}, as if they "
            "share samples. The pooled standard errors and tests allow for that; n does not.",
        )
    return overlaps


def compare_scores(
    first: StandardizedScores, second: StandardizedScores, column_count: int
) -> OverlapEvidence:
    """Estimate the overlap from the first `column_count` z-scores of every site."""
    z_1, precision_1, z_2, precision_2 = (array[:, :column_count] for array in (*first, *second))
    is_shared = np.isfinite(z_1 + z_2)
    if not is_shared.any():
        return OverlapEvidence(0, 0, 1, False)
    z_1, z_2 = z_1[is_shared], z_2[is_shared]
    norm = np.hypot(precision_1, precision_2)[is_shared]
    a, b = precision_1[is_shared] / norm, precision_2[is_shared] / norm
    # A cohort that is given twice with opposite codings has a negative correlation.
    sign = 1 if np.sign(z_1 * z_2).sum() >= 0 else -1
    pooled_variance, difference_variance, df = _estimate_variances(
        a * z_1 + sign * b * z_2, b * z_1 - sign * a * z_2
    )
    variance_ratio = difference_variance / pooled_variance
    excess_from_correlation = (1 - variance_ratio) / (1 + variance_ratio)
    excess = min(1 - difference_variance, excess_from_correlation)
    return OverlapEvidence(
        excess=excess,
        correlation=sign * min(excess / np.mean(2 * a * b), _MAX_CORRELATION),
        p_value=max(chdtr(df, df * difference_variance), fdtr(df, df, variance_ratio)),
        explains_correlation=2 * excess > excess_from_correlation,
    )


def compute_variance_inflation(
    weights: Mapping[str, np.ndarray], overlaps: Overlaps, between_variance: np.ndarray | float = 0
) -> np.ndarray:
    """Compute the variance of a weighted mean, relative to that for independent cohorts.

    Args:
        weights: By cohort, its inverse sampling variances, which are 0 where it has no estimate.
        overlaps: The correlations of the sampling errors. Cohorts without `weights` are ignored.
        between_variance: The variance τ² of random effects, which is added to each cohort's.
    """
    total = sum(weight / (1 + between_variance * weight) for weight in weights.values())

    def compute_weighted_error(name: str) -> np.ndarray:
        return np.sqrt(weights[name]) / (1 + between_variance * weights[name])

    covariance = sum(
        correlation * compute_weighted_error(first) * compute_weighted_error(second)
        for (first, second), correlation in overlaps.items()
        if first in weights and second in weights
    )
    return 1 + 2 * covariance / np.where(total > 0, total, np.inf)


def correct_for_overlaps(
    pooling: CohortPool, pooled: PoolingResult, overlaps: Overlaps
) -> PoolingResult:
    """Multiply the pooled variances by `compute_variance_inflation`. The effects are unchanged."""
    if not overlaps:
        return pooled
    statistics = pooled.statistics
    by_type_cohorts = pooling.get_by_type_cohorts()
    by_type_weights = {
        name: weight * (name in by_type_cohorts) for name, weight in pooled.bulk_weights.items()
    }
    bulk_inflation = compute_variance_inflation(pooled.bulk_weights, overlaps)
    by_type_inflation = compute_variance_inflation(by_type_weights, overlaps)

    def inflate_variance(estimate: PooledEstimate, inflation: np.ndarray) -> PooledEstimate:
        covariance = estimate.packed_covariance * inflation[:, None]
        return PooledEstimate(estimate.effects, covariance, estimate.chi2 / inflation)

    # What the pooled estimate gains in variance, the differences between the cohorts lose.
    df = statistics.cochran_df
    expected_q = df - statistics.bulk.effects.shape[1] * (bulk_inflation - 1)
    corrected = PooledStatistics(
        by_type=inflate_variance(statistics.by_type, by_type_inflation),
        bulk=inflate_variance(statistics.bulk, bulk_inflation),
        marginal_chi2=statistics.marginal_chi2 / by_type_inflation[:, None],
        conditional_chi2=statistics.conditional_chi2 / by_type_inflation[:, None],
        differ_chi2=statistics.differ_chi2 / by_type_inflation,
        cochran_q=statistics.cochran_q * df / np.where(expected_q > 0, expected_q, np.inf),
        cochran_df=df,
    )
    return pooled._replace(statistics=corrected)


def _estimate_variances(pooled: np.ndarray, difference: np.ndarray) -> _NullVariances:
    """Estimate the two variances at the null sites, from E exp(−x² / 2) = (1 + variance)^(−1/2).

    Each variable's kernel weights the other's mean. That discounts the sites with an effect, and
    causes no bias, because the two are independent for independent cohorts.
    """
    z = np.clip([pooled, difference], -_MAX_Z, _MAX_Z)
    pooled_kernel, difference_kernel = np.exp(-(z**2) / 2)
    joint_sum = pooled_kernel @ difference_kernel
    effective_count = pooled_kernel.sum() ** 2 / (pooled_kernel @ pooled_kernel)
    return _NullVariances(
        pooled=max((difference_kernel.sum() / joint_sum) ** 2 - 1, np.finfo(float).eps),
        difference=max((pooled_kernel.sum() / joint_sum) ** 2 - 1, 0),
        df=1 / (1 / (_KERNEL_EFFICIENCY * effective_count) + 1 / _MAX_DEGREES_OF_FREEDOM),
    )


def _validate_small_overlap(first: str, second: str, evidence: OverlapEvidence) -> None:
    if evidence.excess > _MAX_AUTOMATIC_EXCESS and evidence.explains_correlation:
        raise InputError(
            f"The cohorts {second!r} and {first!r} appear to share samples: their errors correlate "
            f"{evidence.correlation:.2f}, so pooling would count those samples twice. Remove them "
            "from one cohort, or correct for the correlation with ",
            Parameter("overlap", "allow"),
            ". If no person is in both, set ",
            Parameter("overlap", "none"),
            ".",
        )
