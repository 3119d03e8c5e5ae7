"""Each sample's distribution of the phenotype without an effect, where the F test is not valid."""

import numpy as np
from jaxtyping import Float
from scipy.special import chdtri, log_expit, ndtri

from jaxtca.regression.saddlepoint import PhenotypeDistribution
from jaxtca.stats.quadrature import compute_lobatto_quadrature
from jaxtca.stats.ridge_glm import fit_ridge_glm

# The probability that each check rejects a normal phenotype, for which the F test is exact.
_ALPHA = 0.01
# This is the skewness of 38% cases. At the least favourable site, the exponent of the F test's tail
# probability is then 4% too large (Kearns and Saul 1998).
_MAX_SKEWNESS = 0.5
# Up to this excess kurtosis, the variance of a typical site's statistic is within a few per cent
# of that for a normal phenotype (Box and Watson 1962).
_MAX_EXCESS_KURTOSIS = 1.0
# Five support points reproduce the range and seven moments of a numeric phenotype.
_NODE_COUNT = 5
_MIN_PROBABILITY = 1e-30  # keeps the logarithm finite


def compute_excess_kurtosis(residuals: Float[np.ndarray, " n"]) -> float:
    """Compute the excess kurtosis of `residuals`, which have mean 0."""
    return float(np.mean(residuals**4) / residuals.var() ** 2 - 3)


def requires_saddlepoint(
    residuals: Float[np.ndarray, " n"], basis: Float[np.ndarray, "n p"], is_binary: bool
) -> bool:
    """Test whether the adjusted phenotype is skewed or heavy-tailed, or has unequal variances.

    `basis` is orthonormal, with the intercept first. Unequal variances alone do not count if
    `is_binary`: they are then lowest at extreme covariates, which makes the F test conservative.
    """
    sample_count, column_count = basis.shape
    z = residuals / residuals.std()
    # Under normality, skewness and kurtosis have the variances 6 / n and 24 / n.
    limit = -ndtri(_ALPHA / 2) * np.sqrt(6 / sample_count)
    is_skewed = abs(np.mean(z**3)) > max(limit, _MAX_SKEWNESS)
    is_heavy_tailed = compute_excess_kurtosis(z) > max(2 * limit, _MAX_EXCESS_KURTOSIS)
    # Koenker's (1981) statistic is n R² for the regression of the squares on the covariates.
    explained = np.square(z**2 @ basis[:, 1:]).sum()
    is_heteroscedastic = explained > chdtri(column_count - 1, _ALPHA) * np.var(z**2)
    return bool(is_skewed or is_heavy_tailed or (is_heteroscedastic and not is_binary))


def fit_binary_distribution(
    is_case: np.ndarray, basis: Float[np.ndarray, "n p"], fraction_count: int
) -> PhenotypeDistribution:
    """Fit each sample's probability of `is_case` by logistic regression on `basis`.

    The first `fraction_count` columns of `basis` span the fractions.
    """
    y = is_case.astype(float)
    fit = fit_ridge_glm(y, *_build_predictors(basis, fraction_count), "binomial")
    log_probabilities = log_expit(np.array([-fit.predictor, fit.predictor]))
    mean_variance = np.exp(log_probabilities.sum(axis=0)).mean()
    deviations = np.array([-y, 1 - y]) / np.sqrt(mean_variance)
    return PhenotypeDistribution(
        log_probabilities, deviations, np.zeros_like(deviations), np.asarray(fit.effective_df)
    )


def fit_numeric_distribution(
    residuals: Float[np.ndarray, " n"], basis: Float[np.ndarray, "n p"], fraction_count: int
) -> PhenotypeDistribution:
    """Fit one empirical distribution to `residuals`, times a scale that is log-linear in `basis`.

    The first `fraction_count` columns of `basis` span the fractions.
    """
    z = residuals / residuals.std()
    fit = fit_ridge_glm(z**2, *_build_predictors(basis, fraction_count), "quasi_poisson")
    scales = np.exp(fit.predictor / 2)
    standardized = z / scales
    nodes, weights = compute_lobatto_quadrature(standardized, _NODE_COUNT)
    log_weights = np.log(np.maximum(weights, _MIN_PROBABILITY))
    return PhenotypeDistribution(
        log_probabilities=np.repeat(log_weights[:, None], len(z), axis=1),
        deviations=nodes[:, None] * scales - z,
        square_deviations=nodes[:, None] ** 2 - standardized**2,
        fitted_df=np.asarray(float(basis.shape[1])),
    )


def _build_predictors(basis: np.ndarray, fraction_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the standardised columns without the intercept, and their group codes.

    The fractions determine the samples' leverages, so they are not shrunk with other covariates.
    """
    is_fraction = np.arange(1, basis.shape[1]) < fraction_count
    return basis[:, 1:] * np.sqrt(len(basis)), is_fraction.astype(int)
