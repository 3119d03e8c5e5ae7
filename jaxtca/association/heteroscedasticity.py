"""Unequal variances: the weight of each site's own pattern, beside the shared sample weights.

Let e be a site's squared scores divided by their mean. A weighted average Σ aᵢ eᵢ varies between
sites by sampling error, and by more if the sites truly differ. The proportion of its variance that
is not sampling error is the empirical Bayes weight of the site's average (Efron and Morris 1973).
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtca.association.whitened_design import VarianceShrinkageWeights
from jaxtca.confounders.sample_weights import (
    MIN_SITE_COUNT,
    compute_signal_proportion,
    compute_variance_profile,
    find_nearly_complete_sites,
)
from jaxtca.linalg.packed import get_pair_indices
from jaxtca.stats.robust_regression import VARIANCE_ELASTICITY, RobustFit


class VarianceHeterogeneity(NamedTuple):
    """How much the sites differ in the pattern of their variances.

    Attributes:
        shrinkage_weights: The weights of the site-specific variances.
        sampling_variance: The variance of e among the samples of a site.
    """

    shrinkage_weights: VarianceShrinkageWeights
    sampling_variance: float


EQUAL_VARIANCES = VarianceHeterogeneity(
    VarianceShrinkageWeights(np.zeros(()), np.zeros(()), np.zeros(())), 0.0
)


def estimate_variance_heterogeneity(
    null_fit: RobustFit,
    full_fit: RobustFit,
    fraction_basis: Float[np.ndarray, "n k"],
    tested_basis: Float[np.ndarray, "n m"],
    bulk_count: int,
) -> VarianceHeterogeneity:
    """Estimate the shrinkage weights from the fits without and with the phenotype.

    The first `bulk_count` columns of `tested_basis` span the bulk effect.
    """
    is_usable = find_nearly_complete_sites(null_fit.problem.observed, tested_basis)
    if is_usable.sum() < MIN_SITE_COUNT:
        return EQUAL_VARIANCES
    null_variances = null_fit.compute_relative_variances()[is_usable]
    full_variances = full_fit.compute_relative_variances()[is_usable]
    null_factor = null_fit.problem.leverage_factor[0]
    full_factor = full_fit.problem.leverage_factor[0]
    bulk_profile = compute_variance_profile(tested_basis[:, :bulk_count])
    group_contrast = bulk_profile - compute_variance_profile(fraction_basis[:, :1])
    weights = VarianceShrinkageWeights(
        fractions=_estimate_weight(null_variances, _multiply_pairs(fraction_basis), null_factor),
        groups=_estimate_weight(full_variances, group_contrast, full_factor),
        effects=_estimate_weight(full_variances, _multiply_pairs(tested_basis), full_factor),
    )
    return VarianceHeterogeneity(weights, float(full_variances.var(dtype=float)))


def compute_log_variance_uncertainty(
    heterogeneity: VarianceHeterogeneity,
    tested_basis: Float[np.ndarray, "n m"],
    effect_transform: Float[np.ndarray, "m m"],
    leverage_factor: Float[np.ndarray, " n"],
    bulk_count: int,
) -> Float[np.ndarray, " m+2"]:
    """Compute the posterior variances of the log variances: bulk score, each effect, contrasts.

    Each is the shrinkage weight of the site's average times that average's sampling variance.
    """
    estimator_weights = tested_basis @ effect_transform.T
    has_contrasts = tested_basis.shape[1] > bulk_count
    profiles = [
        compute_variance_profile(tested_basis[:, :bulk_count]),
        estimator_weights**2 / np.square(estimator_weights).sum(axis=0),
        compute_variance_profile(tested_basis[:, bulk_count:] if has_contrasts else tested_basis),
    ]
    variance_factors = _compute_variance_factors(np.hstack(profiles), leverage_factor)
    null_variances = heterogeneity.sampling_variance * variance_factors
    weights = heterogeneity.shrinkage_weights
    effect_terms = weights.effects * VARIANCE_ELASTICITY**2 * null_variances[1:]
    return np.r_[weights.groups * null_variances[0], effect_terms]


def _estimate_weight(
    variances: Float[np.ndarray, "sites n"],
    coefficients: Float[np.ndarray, "n averages"],
    leverage_factor: np.ndarray,
) -> np.ndarray:
    """Estimate one shrinkage weight for the averages Σ aᵢ eᵢ whose aᵢ are `coefficients`."""
    centered = coefficients - coefficients.mean(axis=0)
    total_variance = np.var(variances @ centered.astype(np.float32), axis=0, dtype=float).sum()
    variance_factor = _compute_variance_factors(coefficients, leverage_factor).sum()
    null_variance = variances.var(dtype=float) * variance_factor
    # Only the excess beyond two standard errors of the null variance counts as signal.
    upper_bound = null_variance * (1 + 2 * np.sqrt(2 / len(variances)))
    return np.asarray(compute_signal_proportion(total_variance, upper_bound))


def _compute_variance_factors(coefficients: np.ndarray, leverage_factor: np.ndarray) -> np.ndarray:
    """Compute Var Σ aᵢ eᵢ / Var e for each column a of `coefficients`.

    The mean of e is fixed, and each sample has 1 − leverage degrees of freedom.
    """
    centered = coefficients - coefficients.mean(axis=0)
    sample_df = np.maximum(leverage_factor[:, None] ** 2, 1 / len(coefficients))
    return (centered**2 / sample_df).sum(axis=0)


def _multiply_pairs(columns: np.ndarray) -> np.ndarray:
    """Multiply all pairs of columns, scaled so that their sum of squares is rotation-invariant."""
    first, second = get_pair_indices(columns.shape[1])
    return columns[:, first] * columns[:, second] * np.where(first == second, 1, np.sqrt(2))
