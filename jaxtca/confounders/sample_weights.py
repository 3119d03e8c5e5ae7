"""Weights for samples whose noise differs at all sites.

Below, e denotes a site's squared robust scores divided by their mean.
"""

import numpy as np
from jaxtyping import Bool, Float

from jaxtca.confounders.site_subsample import SiteSubsample, fit_subsample
from jaxtca.linalg.dense import orthonormalize_columns
from jaxtca.stats.robust_regression import VARIANCE_ELASTICITY

_WEIGHT_ITERATIONS = 2
_STD_ELASTICITY = VARIANCE_ELASTICITY / 2  # d log sd / d log e
# The largest ratio of a sample's precision to the median, in either direction. Without a limit, a
# sample with almost no residual would dominate the result.
_MAX_PRECISION_RATIO = 9.0
# A proportion of the information on the phenotype. Up to this, missing values change a leverage by
# less than 1/9.
_MAX_MISSING_INFORMATION = 0.1
MIN_SITE_COUNT = 10


def estimate_sample_weights(
    subsample: SiteSubsample,
    nuisance_basis: Float[np.ndarray, "n p"],
    tested_basis: Float[np.ndarray, "n m"],
) -> Float[np.ndarray, " n"]:
    """Estimate 1 / sd for each sample, so that its mean e over sites is 1 (Ritchie et al. 2006).

    The fit uses only `nuisance_basis`. If it included the phenotype, the weights would favour that
    phenotype over a permutation of it. `tested_basis` only determines which sites are used.
    """
    sample_count = len(nuisance_basis)
    is_usable = find_nearly_complete_sites(subsample.observed, tested_basis)
    if is_usable.sum() < MIN_SITE_COUNT:
        return np.ones(sample_count)
    subsample = SiteSubsample(subsample.values[is_usable], subsample.observed[is_usable])
    log_weights = np.zeros(sample_count)
    for _ in range(_WEIGHT_ITERATIONS):
        weights = np.exp(log_weights)
        basis = orthonormalize_columns(weights[:, None] * nuisance_basis)
        fit = fit_subsample(subsample.apply_weights(weights), basis)
        variances = fit.compute_relative_variances()
        log_variances = np.log(np.maximum(variances.mean(axis=0, dtype=float), 1e-3))
        # Only the proportion 1 − leverage of a residual's variance is due to its sample.
        one_minus_leverage = fit.problem.leverage_factor[0] ** 2
        log_weights -= one_minus_leverage * log_variances * _STD_ELASTICITY
    null_variance = _STD_ELASTICITY**2 * variances.var(dtype=float) / len(variances)
    signal_proportion = compute_signal_proportion(log_weights.var(), null_variance)
    log_weights = (log_weights - np.median(log_weights)) * signal_proportion
    limit = np.log(_MAX_PRECISION_RATIO) / 2
    return np.exp(np.clip(log_weights, -limit, limit))


def find_nearly_complete_sites(
    observed: np.ndarray, tested_basis: np.ndarray
) -> Bool[np.ndarray, " sites"]:
    """Find the sites where missing values remove little of the information on the phenotype.

    Missing values raise the leverage of the rest of their group, which biases its variance down.
    """
    profile = compute_variance_profile(tested_basis)[:, 0].astype(np.float32)
    return (1 - observed) @ profile <= _MAX_MISSING_INFORMATION


def compute_signal_proportion(total_variance: float, null_variance: float) -> float:
    """Compute the proportion of `total_variance` that exceeds `null_variance`."""
    return 1 - null_variance / total_variance if total_variance > null_variance else 0.0


def compute_variance_profile(basis: np.ndarray) -> Float[np.ndarray, "n 1"]:
    """Compute each sample's proportion of the variance of the scores on an orthonormal `basis`."""
    return np.square(basis).mean(axis=1, keepdims=True)
