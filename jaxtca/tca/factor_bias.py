"""Latent factors in the residuals, and the bias that they add to the estimates of μ and γ.

Let a latent factor f change site j by l_j f. The residuals contain the part of f that is orthogonal
to the design, and so identify the loading l_j. The rest of f correlates with the fractions or a
covariate by chance, and adds α l_j to the site's estimate z_j, with one α for all sites. If the
residual part has norm 1 on ν degrees of freedom, then α ~ N(0, 1 / ν).

The slope of z on l across sites therefore estimates α, as in RUV-4 (Gagnon-Bartsch, Jacob and Speed
2013). But true effects may correlate with the loadings too: tumours vary most where they differ
from normal tissue. So only the proportion of a slope that chance can explain is removed.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri, softmax

from jaxtca.linalg.dense import orthonormalize_columns
from jaxtca.stats.irls import fit_irls
from jaxtca.stats.marchenko_pastur import compute_marchenko_pastur_edge

MAX_FACTORS = 12
# Each factor needs this many residual degrees of freedom, and this many sites to estimate a slope.
_MIN_DF_PER_FACTOR = 4
_MIN_SITES_PER_FACTOR = 20
_POWER_ITERATIONS = 4
# The largest eigenvalue of pure noise can exceed the Marchenko–Pastur edge by a few per cent.
_EDGE_MARGIN = 1.1
_IRLS_ITERATIONS = 8
# The median of χ² on one degree of freedom.
_CHI_SQUARED_MEDIAN = ndtri(0.75) ** 2
# A grid for κ, the squared correlation of true effects with the loadings. Half of the prior is on
# κ = 0, and the other values are about evenly spaced in log κ.
_KAPPA_GRID = np.array([0, 0.003, 0.01, 0.03, 0.1, 0.3, 1])
_KAPPA_PRIOR = np.array([6, 1, 1, 1, 1, 1, 1]) / 12


class FactorBias(NamedTuple):
    """The bias that the factors add to the estimates of a coefficient group.

    Attributes:
        slopes: Estimates × factors: the α to remove.
        removed_proportions: By factor, the proportion of its bias that this removes from the least
            precise estimate.
    """

    slopes: np.ndarray
    removed_proportions: np.ndarray


class _LoadingSlopes(NamedTuple):
    """By factor: the slope, its sampling variance, and its square if the correlation were 1."""

    estimate: np.ndarray
    variance: np.ndarray
    max_square: np.ndarray


def estimate_residual_factors(residuals: np.ndarray, residual_df: int) -> np.ndarray:
    """Find the principal axes above the noise level, as samples × `MAX_FACTORS` padded with zeros.

    `residuals` are sites × samples, with unit variance on `residual_df` degrees of freedom, and
    zero where a value is missing.
    """
    site_count, sample_count = residuals.shape
    max_count = min(
        MAX_FACTORS, residual_df // _MIN_DF_PER_FACTOR, site_count // _MIN_SITES_PER_FACTOR
    )
    factors = np.zeros((sample_count, MAX_FACTORS), residuals.dtype)
    if not max_count:
        return factors
    # Subspace iteration, oversampled by a factor of 2 (Halko, Martinsson and Tropp 2011).
    subspace = residuals[: 2 * max_count].T
    for _ in range(_POWER_ITERATIONS):
        subspace = orthonormalize_columns(residuals.T @ (residuals @ subspace))
    _, singular_values, vt = np.linalg.svd(residuals @ subspace, full_matrices=False)

    eigenvalues = singular_values[:max_count].astype(float) ** 2
    sum_of_squares = np.einsum("sn,sn->s", residuals, residuals).sum(dtype=float)
    remaining_df = residual_df - np.arange(1, max_count + 1)
    mean_remaining_eigenvalue = (sum_of_squares - np.cumsum(eigenvalues)) / remaining_df
    edge = mean_remaining_eigenvalue * compute_marchenko_pastur_edge(residual_df, site_count)
    factor_count = np.logical_and.accumulate(eigenvalues > _EDGE_MARGIN * edge).sum()
    factors[:, :factor_count] = (subspace @ vt.T)[:, :factor_count]
    return factors


def estimate_factor_bias(
    z: np.ndarray, error_variance: np.ndarray, loadings: np.ndarray, residual_df: int
) -> FactorBias:
    """Estimate the part of the slopes of `z` on `loadings` that is due to chance.

    A slope has the variance 1 / ν + sampling variance + κ · max_square, of which the first term is
    chance. One κ applies to the whole group, and is integrated out.

    Args:
        z: Estimates × sites.
        error_variance: That of `z`, by site.
        loadings: Factors × sites.
        residual_df: ν.
    """
    bias = FactorBias(np.zeros((len(z), len(loadings))), np.zeros(len(loadings)))
    is_factor = loadings.any(axis=1)
    rows = np.flatnonzero(z.any(axis=1))  # small groups are padded with zeros
    if not is_factor.any():
        return bias
    fits = [_fit_loading_slopes(z[row], error_variance, loadings[is_factor]) for row in rows]
    slopes = _LoadingSlopes(*map(np.array, zip(*fits, strict=True)))

    effect_variances = _KAPPA_GRID[:, None, None] * slopes.max_square
    variances = 1 / residual_df + slopes.variance + effect_variances
    log_likelihoods = -(np.log(variances) + slopes.estimate**2 / variances).sum((1, 2)) / 2
    posterior = softmax(np.log(_KAPPA_PRIOR) + log_likelihoods)
    # The posterior mean would remove the variance that is due to chance, if true effects had the
    # same correlation with every factor at every site. They do not, so two adjustments make the
    # removal conservative: κ is scaled up for a slope that far exceeds chance, and the proportion
    # is squared. Neither matters when κ = 0 and the slope is precise.
    variances += effect_variances * residual_df * slopes.estimate**2
    proportions = np.tensordot(posterior, 1 / residual_df / variances, 1) ** 2
    bias.slopes[np.ix_(rows, is_factor)] = proportions * slopes.estimate
    bias.removed_proportions[is_factor] = proportions[0]
    return bias


def _fit_loading_slopes(
    z: np.ndarray, error_variance: np.ndarray, loadings: np.ndarray
) -> _LoadingSlopes:
    """Regress `z` on `loadings` with Cauchy errors, so that sites without an effect dominate."""

    def compute_cauchy_weights(residuals: np.ndarray) -> np.ndarray:
        effect_variance = max(np.median(residuals**2 / _CHI_SQUARED_MEDIAN - error_variance), 0)
        return 2 / (error_variance + effect_variance + residuals**2)

    design = np.column_stack([loadings.T, np.ones(len(z))])
    fit = fit_irls(design, z, compute_cauchy_weights, z - np.median(z), _IRLS_ITERATIONS)
    inverse_information = np.diag(np.linalg.pinv(fit.information, hermitian=True))[:-1]
    sum_of_squares = fit.weights @ (z - np.average(z, weights=fit.weights)) ** 2
    # The Fisher information of a Cauchy error is half of its expected IRLS weight.
    return _LoadingSlopes(
        fit.coefficients[:-1], 2 * inverse_information, sum_of_squares * inverse_information
    )
