"""The correction of a robust estimate towards least squares, where the groups differ in shape.

At a skewed site, a robust fit estimates a location between the mean and the mode. That location
moves with the variance, so groups with equal means and unequal variances would appear to differ.

Let D be the least-squares estimate minus the robust one. If the groups differ only by a shift, D
has a mean of zero (Hausman 1978); otherwise its mean is the bias. With the prior N(0, τ² Var D) for
that mean, the posterior estimate is the robust one plus w D, where w = τ² / (1 + τ²), and its
variance is the same mixture of the two variances.

τ² has two parts, both estimated from all sites, so that a study whose groups have equal shapes
keeps the power of the robust fit. One is the bias that the study's differences in variance would
give at the site's skewness. The other is a mixture over sites, for any other difference in shape.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.special import chdtri

from jaxtca.association.whitened_design import BiasPrior
from jaxtca.linalg import Leaf
from jaxtca.linalg.dense import project_out
from jaxtca.stats.robust_regression import VARIANCE_ELASTICITY, RobustFit

# The mixture's values of τ². They give w = 0, ½, ¾ and so on, up to practically least squares.
_BIAS_VARIANCES = np.array([0.0, 1, 3, 15, 63, 255])
NO_BIAS_PRIOR = BiasPrior(np.zeros(()), np.eye(len(_BIAS_VARIANCES))[0])
_EM_ITERATIONS = 100
# The level of the likelihood-ratio test that the mixture has more than its first component.
_MIXTURE_ALPHA = 1e-3
# A subsample of 2,000 sites can miss a component with this weight, so none gets less.
_MIN_MIXTURE_WEIGHT = 1e-3
_TINY = 1e-30


class LeastSquaresComparison(NamedTuple):
    """The terms by which a site's bulk coordinates are compared, for independent samples.

    Attributes:
        difference_variance: Var D.
        least_squares_variance: The variance of the least-squares estimate, as in Welch's test.
        squared_skew: The square of the site's mean minus its robust location, over Var D, at the
            upper end of its interval.
    """

    difference_variance: Float[Leaf, " sites"]
    least_squares_variance: Float[Leaf, " sites"]
    squared_skew: Float[Leaf, " sites"]


def compare_with_least_squares(
    fit: RobustFit, bulk_basis: Float[Leaf, "n d"], group_weight: Float[Leaf, ""]
) -> LeastSquaresComparison:
    """Compute the variances from each sample's influence on the two estimates.

    Args:
        fit: The fit with the phenotype, in NumPy or JAX arrays.
        bulk_basis: The orthonormal columns of the bulk effect.
        group_weight: The weight of a site's own variances by group, against its pooled variance.
    """
    problem = fit.problem
    xp = problem.residuals.__array_namespace__()
    profile = xp.mean(bulk_basis * bulk_basis, axis=1)
    corrected_profile = profile / problem.leverage_factor[0] ** 2
    missing_weight = (1 - problem.observed) @ profile

    def compute_variance(influence: Leaf) -> Leaf:
        squares = influence * influence
        pooled = xp.sum(squares, axis=1) / problem.df[:, 0]
        sandwich = squares @ corrected_profile + missing_weight * pooled
        # A small group seldom holds any of the outliers that determine the variance, so the
        # sandwich is too small. If it does hold one, the pooled variance is.
        return sandwich + (1 - group_weight) * xp.maximum(pooled - sandwich, 0) + _TINY

    robust_influence = fit.scores.inverse_curvature * fit.compute_psi()
    difference_variance = compute_variance(problem.residuals - robust_influence)
    skew = xp.abs(fit.offsets @ xp.mean(problem.basis, axis=0)) / xp.sqrt(difference_variance)
    # Where most values are tied, the bias is many robust standard errors, so a skew that is
    # estimated as zero by chance would give a false hit. Its standard error is 1 / √n.
    upper_bound = skew + 2 / xp.sqrt(problem.observed_count[:, 0])
    return LeastSquaresComparison(
        difference_variance, compute_variance(problem.residuals), upper_bound * upper_bound
    )


def compute_least_squares_weight(
    chi_square: Float[Leaf, " sites"],
    df: int,
    squared_skew: Float[Leaf, " sites"],
    prior: BiasPrior,
) -> Float[Leaf, " sites"]:
    """Compute the posterior mean of w, given `chi_square` = |D|² / Var D with `df` coordinates."""
    xp = chi_square.__array_namespace__()
    precisions = _compute_precisions(squared_skew * prior.scale_variance)
    posterior = prior.mixture_weights[:, None] * _compute_likelihoods(chi_square, df, precisions)
    return xp.sum((1 - precisions) * posterior, axis=0) / (xp.sum(posterior, axis=0) + _TINY)


def estimate_bias_prior(
    fit: RobustFit, bulk_basis: Float[np.ndarray, "n d"], group_weight: np.ndarray
) -> BiasPrior:
    """Estimate the prior of the bias from the `fit` of a subsample of sites."""
    df = bulk_basis.shape[1]
    bulk_basis = bulk_basis.astype(np.float32)
    scale_variance = _estimate_scale_variance(fit, bulk_basis)
    comparison = compare_with_least_squares(fit, bulk_basis, group_weight)
    differences = -fit.offsets @ (fit.problem.basis.T @ bulk_basis)
    chi_square = np.square(differences, dtype=float).sum(axis=1) / comparison.difference_variance
    precisions = _compute_precisions(comparison.squared_skew * scale_variance)
    likelihoods = _compute_likelihoods(chi_square, df, precisions) + _TINY
    weights = np.full(len(_BIAS_VARIANCES), 1 / len(_BIAS_VARIANCES))
    for _ in range(_EM_ITERATIONS):
        weights *= (likelihoods / (weights @ likelihoods)).mean(axis=1)
    if 2 * np.log(weights @ likelihoods / likelihoods[0]).sum() < chdtri(1, _MIXTURE_ALPHA):
        weights = np.asarray(NO_BIAS_PRIOR.mixture_weights)
    return BiasPrior(np.asarray(scale_variance), np.maximum(weights, _MIN_MIXTURE_WEIGHT))


def _estimate_scale_variance(fit: RobustFit, bulk_basis: Float[np.ndarray, "n d"]) -> float:
    """Estimate the mean squared bias of a bulk coordinate, for a skew of 1.

    For a bulk column z and relative sds σ, it is zᵀσ if the skew is proportional to σ. It is twice
    that for counting noise, whose skew is proportional to σ², and that case is assumed.
    """
    deviations = (fit.compute_relative_variances() - 1) * (VARIANCE_ELASTICITY / 2)
    coordinates = (1 + deviations) @ bulk_basis
    # Only the excess over two standard errors counts, of the sites' noise and of the correlation
    # that a random phenotype has with the noisiness of the samples.
    site_variance = deviations.var(dtype=float) * (1 + 2 * np.sqrt(2 / len(deviations)))
    sample_variance = project_out(1 + deviations.mean(axis=0), fit.problem.basis).var(dtype=float)
    excess = np.square(coordinates).mean(dtype=float) - site_variance - 2**2 * sample_variance
    return 2**2 * max(float(excess), 0.0)


def _compute_precisions(base_variance: Float[Leaf, " sites"]) -> Float[Leaf, "components sites"]:
    """Compute 1 / (1 + τ²) for each component of the mixture."""
    xp = base_variance.__array_namespace__()
    variances = xp.asarray(_BIAS_VARIANCES[:, None], dtype=base_variance.dtype)
    return 1 / (1 + variances + base_variance[None])


def _compute_likelihoods(
    chi_square: Float[Leaf, " sites"], df: int, precisions: Float[Leaf, "components sites"]
) -> Float[Leaf, "components sites"]:
    """Compute each component's likelihood, relative to the largest."""
    xp = chi_square.__array_namespace__()
    log_likelihoods = (df * xp.log(precisions) - precisions * chi_square[None]) / 2
    return xp.exp(log_likelihoods - xp.max(log_likelihoods, axis=0, keepdims=True))
