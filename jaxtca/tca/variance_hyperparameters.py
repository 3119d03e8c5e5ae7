"""The parameters of the variance prior that all sites share, and their hyperprior."""

from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import block_diag
from scipy.special import logit

from jaxtca.tca.variance_bins import CHI_SQUARED_VARIANCE, VarianceBins
from jaxtca.tca.variance_prior import VariancePrior

# The prior guess of the correlation between a person's cell types: that of neurons and glia.
_INITIAL_CELL_TYPE_CORRELATION = 0.4
# The variance of a cell type's log variance around its site's: about that of sorted blood cells.
_INITIAL_WITHIN_VARIANCE = 1.0
# The variance of logit ρ across sites, which the data barely determine. Around a correlation of
# 0.4, it gives 95% of sites one between 0.09 and 0.83.
_CORRELATION_LOGIT_VARIANCE = 1.0
# No mode on the logit scale reaches ρ = 0, and a remainder of 0.03 costs the conditional tests of
# `regress` much of their power. Under 15% of the hyperprior lies below 0.05, so data that move the
# mode there favour exact independence by a Bayes factor of about 6.
_MIN_CORRELATION = 0.05
_NEGLIGIBLE_CORRELATION = 1e-6
# Hyperprior scales: how far the logarithms are expected to lie from their initial values. The cell
# types are tied closely, because the data say almost nothing about a rare one.
_LEVEL_SD = np.log(4)
_TYPE_SCALE = np.log(1.25)
_CORRELATION_SCALE = np.log(3)
_WITHIN_SD = np.log(2)
_BETWEEN_SD = np.log(3)
_TAU2_SD = np.log(3)
# Samples' variances are taken to differ by at least 1%, which keeps the hyperprior invertible.
_MIN_SAMPLE_DISPERSION = 0.01**2


class VarianceHyperparameters(NamedTuple):
    """The unconstrained parameters of a `VariancePrior`; see `variance_prior` for the model.

    Attributes:
        log_multipliers: By bin: the logarithm of a factor on its variance at every site. A sample
            of low quality, or with a large score on a latent factor, varies more everywhere.
            Without these, such samples would pass for a dependence on the fractions.
    """

    mean: np.ndarray
    log_within: float
    log_between: float
    log_tau2: float
    log_multipliers: np.ndarray

    def with_vector(self, vector: np.ndarray) -> Self:
        """Invert `to_vector`, for parameters with the shapes of these."""
        mean, scalars, multipliers = np.split(
            vector.astype(float), len(self.mean) + np.array([0, 3])
        )
        return type(self)(mean, scalars[0], scalars[1], scalars[2], multipliers)

    def to_vector(self) -> np.ndarray:
        return np.hstack(self)

    def select_independence(self) -> Self:
        """Make the cell types independent if their correlation is below `_MIN_CORRELATION`."""
        if self.mean[-1] >= logit(_MIN_CORRELATION):
            return self
        return self._replace(mean=np.append(self.mean[:-1], logit(_NEGLIGIBLE_CORRELATION)))

    def to_prior(self) -> VariancePrior:
        covariance = np.exp(self.log_within) * np.eye(len(self.mean) - 1) + np.exp(self.log_between)
        precision = block_diag(np.linalg.inv(covariance), 1 / _CORRELATION_LOGIT_VARIANCE)
        return VariancePrior(self.mean, precision, np.asarray(self.log_tau2), self.log_multipliers)


class VarianceHyperprior(NamedTuple):
    """The centre of the hyperprior, and the variance of each bin's log multiplier."""

    center: VarianceHyperparameters
    multiplier_variance: np.ndarray

    def compute_precision(self, current: VarianceHyperparameters) -> np.ndarray:
        """Compute the precision matrix of the normal prior with the same gradient at `current`.

        In most tissues the cell types have similar variances, but a tumour differs from its stroma,
        and the correlation may be zero. So the deviation d of each type from the types' average,
        and of logit ρ, has a Cauchy prior. With the scale s, its gradient is that of a normal prior
        with the variance (s² + d²) / 2.
        """
        deviations = current.mean - self.center.mean
        k = len(deviations) - 1
        deviations[:k] -= deviations[:k].mean()
        scales = np.array([*np.full(k, _TYPE_SCALE), _CORRELATION_SCALE])
        variances = VarianceHyperparameters(
            mean=(scales**2 + deviations**2) / 2,
            log_within=_WITHIN_SD**2,
            log_between=_BETWEEN_SD**2,
            log_tau2=_TAU2_SD**2,
            log_multipliers=self.multiplier_variance,
        )
        covariance = np.diag(variances.to_vector())
        covariance[:k, :k] += _LEVEL_SD**2
        return np.linalg.inv(covariance)


def make_diffuse_prior(bins: VarianceBins) -> VariancePrior:
    """Create a prior for data in any unit: similar cell types, any total variance, and no noise."""
    bin_count, k = bins.whitened_fractions.shape
    return VarianceHyperparameters(
        mean=np.zeros(k + 1),
        log_within=-3.0,
        log_between=10.0,
        log_tau2=-200.0,
        log_multipliers=np.zeros(bin_count),
    ).to_prior()


def build_hyperprior(
    scales: np.ndarray, bins: VarianceBins, sample_dispersion: float, tau: float | None
) -> VarianceHyperprior:
    """Centre the hyperprior on the mean and the variance of the sites' log variances.

    The cell types have equal variances. Unless `tau` is given, τ² is a quarter of the 5th
    percentile of the sites' residual variances.

    Args:
        scales: Those of `InitialFit`.
        bins: The bins of samples.
        sample_dispersion: The result of `estimate_sample_dispersion`.
        tau: The given τ, or None.
    """
    bin_count, k = bins.whitened_fractions.shape
    log_variances = 2 * np.log(scales)
    noise_coefficient = bins.compute_df_proportions() @ bins.variance_design[:, -1]
    low_variance = np.exp(np.quantile(log_variances, 0.05)) / noise_coefficient
    correlation = _INITIAL_CELL_TYPE_CORRELATION
    level = log_variances.mean() - np.log(1 - correlation + correlation * noise_coefficient)
    center = VarianceHyperparameters(
        mean=np.array([*np.full(k, level), logit(correlation)]),
        log_within=np.log(_INITIAL_WITHIN_VARIANCE),
        # One pseudo-site keeps the variance positive if there are few sites.
        log_between=np.log(log_variances.var() + 1 / len(scales)),
        log_tau2=np.log(low_variance / 4 if tau is None else max(tau**2, np.finfo(float).tiny)),
        log_multipliers=np.zeros(bin_count),
    )
    return VarianceHyperprior(center, sample_dispersion / np.maximum(bins.membership.sum(0), 1))


def estimate_sample_dispersion(
    squares: np.ndarray, observed: np.ndarray, bins: VarianceBins, variance_design: np.ndarray
) -> float:
    """Estimate the squared coefficient of variation of the samples' variances, given the fractions.

    Each sample's mean square across sites is regressed on its row of `variance_design`. M sites
    explain the relative variance 2 / M around that fit, and the rest belongs to the samples.

    Args:
        squares: Sites × samples: the squares of `InitialFit.residuals`.
        observed: Sites × samples: 1 for an observed value.
        bins: The bins of samples.
        variance_design: That of `WhitenedBasis`.
    """
    site_weights = bins.compute_likelihood_weights(squares, observed)
    site_counts = site_weights @ observed
    df = site_counts * bins.one_minus_leverage
    sums = site_weights @ squares
    coefficients, _, rank, _ = np.linalg.lstsq(df[:, None] * variance_design, sums)
    expected = df * np.maximum(variance_design @ coefficients, 0)
    is_usable = expected > 0
    relative_errors = sums[is_usable] / expected[is_usable] - 1
    excess = relative_errors**2 * len(df) / max(len(df) - rank, 1)
    excess -= CHI_SQUARED_VARIANCE / site_counts[is_usable]
    return max(float(np.average(excess, weights=df[is_usable])), _MIN_SAMPLE_DISPERSION)
