"""Test whether a matrix can be the one that a model was fitted to, which IDs alone do not show.

At the fit, a site's residuals have mean 0, have the model's variance, and are uncorrelated with
the fitted values. This bounds the statistics of any proportion s of the samples: a standardised
mean square of at most 1 / s, and a mean of at most √((1 − s) / s) standard deviations. Each test
takes the median over sites, so it is insensitive to a few edited sites.
"""

import numpy as np

from jaxtca.errors import InputError
from jaxtca.tca.posterior import SampleDesignArrays, SiteParameters, compute_bulk_residuals

# The median of this many sites has a standard error of a tenth of their standard deviation.
_AGREEMENT_SITE_COUNT = 200
# The mean shift, in standard deviations, that shrinkage, rounding and bounds on μ may cause. It is
# Cohen's "small" effect.
_SHIFT_TOLERANCE = 0.2
# The factor by which they may raise the variance.
_VARIANCE_TOLERANCE = 3
# No sample of the same tissue deviates by four standard deviations at most sites.
_MAX_MEAN_SQUARE = 16
# A site's slope on its fitted values is used if its standard error is at most 1/2.
_MIN_SLOPE_INFORMATION = 4
# The median slope is tested only with at least this many such sites.
_MIN_SLOPE_COUNT = 10


def select_agreement_rows(site_count: int, requested_rows: np.ndarray) -> np.ndarray:
    """Return evenly spaced rows of the whole matrix and of the requested rows, sorted."""
    all_rows = np.arange(site_count)
    return np.union1d(_thin_rows(all_rows), _thin_rows(requested_rows))


def validate_agreement(
    values: np.ndarray,
    samples: SampleDesignArrays,
    parameters: SiteParameters,
    fitted_sample_count: int | None,
) -> None:
    """Raise `InputError` if the model clearly does not describe `values`.

    Args:
        values: Sites × samples.
        samples: The design of those samples.
        parameters: The model's parameters at those sites.
        fitted_sample_count: The size of the fitted cohort that includes the samples, or None for
            new samples.
    """
    values = np.where(np.isfinite(values), values, np.nan).astype(float)
    residuals = compute_bulk_residuals(values, samples, parameters)
    variances = (parameters.sigma**2 - parameters.common_sigma**2) @ samples.fractions.T**2
    variances += (parameters.common_sigma @ samples.fractions.T) ** 2 + samples.tau**2
    is_usable = np.isfinite(residuals) & (variances > 0)
    has_values = is_usable.any(axis=1)
    if not has_values.any():
        return
    weights = np.divide(1, variances, out=np.zeros_like(variances), where=is_usable)[has_values]
    fitted_values = np.where(is_usable, values - residuals, 0)[has_values]
    residuals = np.where(is_usable, residuals, 0)[has_values]
    sample_counts = is_usable[has_values].sum(axis=1)
    mean_squares = (weights * residuals**2).sum(axis=1) / sample_counts

    if fitted_sample_count is None:
        cause = _describe_excess_variance(mean_squares, _MAX_MEAN_SQUARE)
    else:
        proportion = float(np.median(sample_counts)) / fitted_sample_count
        max_mean_square = min(_VARIANCE_TOLERANCE / proportion, _MAX_MEAN_SQUARE)
        cause = (
            _describe_excess_variance(mean_squares, max_mean_square)
            or _describe_mean_shift(residuals, weights, sample_counts, proportion)
            or _describe_low_slope(residuals, fitted_values, weights, proportion)
        )
    if cause:
        raise InputError(
            f"The model does not describe these betas: {cause}. They may be from another cohort, "
            "normalised differently, or labelled with other samples' IDs. Pass the matrix that "
            "the model was fitted to, or fit a model to this one."
        )


def _thin_rows(rows: np.ndarray) -> np.ndarray:
    return rows[:: max(len(rows) // _AGREEMENT_SITE_COUNT, 1)]


def _describe_excess_variance(mean_squares: np.ndarray, max_mean_square: float) -> str | None:
    median = np.median(mean_squares)
    if median <= max_mean_square:
        return None
    return f"at the median site they lie {np.sqrt(median):.1f} standard deviations from its fit"


def _describe_mean_shift(
    residuals: np.ndarray, weights: np.ndarray, sample_counts: np.ndarray, proportion: float
) -> str | None:
    shifts = (weights * residuals).sum(axis=1) / np.sqrt(weights.sum(axis=1) * sample_counts)
    median = np.median(np.abs(shifts))
    if median <= np.sqrt((1 - proportion) / proportion) + _SHIFT_TOLERANCE:
        return None
    return f"the median site's mean has shifted by {median:.2f} standard deviations"


def _describe_low_slope(
    residuals: np.ndarray, fitted_values: np.ndarray, weights: np.ndarray, proportion: float
) -> str | None:
    """Test the slope of the betas on the fitted values: 1 for the fitted samples, 0 for others."""
    centered = fitted_values - np.average(fitted_values, axis=1, weights=weights, keepdims=True)
    information = (weights * centered**2).sum(axis=1)
    is_informative = information >= _MIN_SLOPE_INFORMATION
    if proportion < 0.5 or is_informative.sum() < _MIN_SLOPE_COUNT:
        return None
    scores = (weights * centered * residuals).sum(axis=1)
    slope = 1 + np.median(scores[is_informative] / information[is_informative])
    if slope >= proportion / 2:
        return None
    return f"they do not follow the samples' fractions and covariates (slope {slope:.2f}, not 1)"
