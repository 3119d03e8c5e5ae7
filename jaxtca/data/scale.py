"""Validate the scale of a matrix on a subsample of its sites, and convert it to betas."""

from typing import get_args

import numpy as np
import pandas as pd
from scipy.special import expit

from jaxtca.data.aliases import Scale
from jaxtca.engine import select_random_sites
from jaxtca.errors import InputError
from jaxtca.io.matrix import Matrix, MatrixView
from jaxtca.messages import Message, Parameter, SampleIds

VALIDATION_SITE_COUNT = 1000
# A sample with fewer observed values in the subsample is not assessed.
MIN_OBSERVED_SITES = 20
# Batch correction moves betas slightly outside [0, 1]. Beyond this distance they are out of range.
_BETA_RANGE_TOLERANCE = 0.25
# With a larger proportion of values out of range, the matrix is on another scale.
_MAX_OUT_OF_RANGE_PROPORTION = 0.01
# With a larger proportion of its values out of range, a sample is on another scale.
_MAX_SAMPLE_OUT_OF_RANGE_PROPORTION = 0.25
# A larger proportion of samples on another scale indicates a second data set, not failed arrays.
_MAX_OFF_SCALE_SAMPLE_PROPORTION = 0.1
# The distance by which noise may move a value past the end of its range.
_NOISE_TOLERANCE = 0.05
# Batch correction moves fewer percentages than this below −1.
_MAX_INVALID_PERCENT_PROPORTION = 0.05
# M-values are log₂ ratios of 16-bit signals.
_MAX_M_VALUE = 30


def read_random_sites(matrix: Matrix) -> np.ndarray:
    """Read up to `VALIDATION_SITE_COUNT` sites, chosen by ID and so independent of their order."""
    return matrix.read(np.sort(select_random_sites(matrix.sites, VALIDATION_SITE_COUNT)))


def validate_scale_name(scale: Scale) -> None:
    """Raise `InputError` unless `scale` is "beta", "m", "percent" or "unbounded"."""
    if scale not in get_args(Scale.__value__):
        raise InputError(
            Parameter("scale"), f" must be 'beta', 'm', 'percent' or 'unbounded', not {scale!r}."
        )


def validate_value_range(
    values: np.ndarray, sample_ids: pd.Index, scale: Scale, *, is_model_scale: bool = False
) -> None:
    """Raise `InputError` unless the values are on `scale`. A few off-scale samples are tolerated.

    Args:
        values: A subsample of sites × samples, as stored.
        sample_ids: The IDs of its columns.
        scale: "beta", "m" or "percent".
        is_model_scale: The scale is that of a fitted model, so the message suggests no other.
    """
    if not np.isfinite(values).any():
        raise InputError("The betas hold no numbers: every value is missing.")
    if scale == "m":
        _validate_m_values(values, is_model_scale)
    elif scale == "percent":
        _validate_percentages(values, is_model_scale)
    else:
        _validate_betas(values, sample_ids, is_model_scale)


def find_off_scale_outliers(values: np.ndarray, scale: Scale) -> np.ndarray:
    """Return a mask of the samples that are not on `scale`, if they are a small minority."""
    is_off_scale = _find_off_scale_samples(values, scale)
    return is_off_scale & _is_small_minority(is_off_scale)


def convert_m_to_beta(values: np.ndarray) -> np.ndarray:
    """Return β = 2^M / (1 + 2^M)."""
    return expit(values * np.log(2))


def convert_percent_to_beta(values: np.ndarray) -> np.ndarray:
    """Return β = percentage / 100."""
    return values / 100


_CONVERSIONS = {"m": convert_m_to_beta, "percent": convert_percent_to_beta}


def convert_values(values: np.ndarray, scale: Scale) -> np.ndarray:
    """Convert M-values or percentages to betas. Return values on another scale unchanged."""
    return _CONVERSIONS[scale](values) if scale in _CONVERSIONS else values


def view_as_betas(matrix: Matrix, scale: Scale) -> Matrix:
    """Return a view that applies `convert_values` on reading, or else the matrix itself."""
    return MatrixView(matrix, transform=_CONVERSIONS[scale]) if scale in _CONVERSIONS else matrix


def convert_to_betas(matrix: Matrix, scale: Scale) -> Matrix:
    """Validate the scale of a matrix that is not part of a dataset, and return `view_as_betas`."""
    validate_scale_name(scale)
    if scale != "unbounded":
        validate_value_range(read_random_sites(matrix), matrix.samples, scale)
    return view_as_betas(matrix, scale)


def _find_out_of_range_values(values: np.ndarray, scale: Scale) -> np.ndarray:
    if scale == "m":
        return np.abs(values) > _MAX_M_VALUE
    return np.abs(convert_values(values, scale) - 0.5) > 0.5 + _BETA_RANGE_TOLERANCE


def _find_off_scale_samples(values: np.ndarray, scale: Scale) -> np.ndarray:
    observed_counts = np.isfinite(values).sum(axis=0)
    out_of_range_counts = _find_out_of_range_values(values, scale).sum(axis=0)
    max_counts = _MAX_SAMPLE_OUT_OF_RANGE_PROPORTION * observed_counts
    is_off_scale = out_of_range_counts > max_counts
    if scale == "percent":  # betas lie within the range of percentages
        is_off_scale |= ~_find_out_of_range_values(values, "beta").any(axis=0)
    return (observed_counts >= MIN_OBSERVED_SITES) & is_off_scale


def _is_small_minority(mask: np.ndarray) -> bool:
    return mask.sum() <= max(1, _MAX_OFF_SCALE_SAMPLE_PROPORTION * len(mask)) and not mask.all()


def _validate_betas(values: np.ndarray, sample_ids: pd.Index, is_model_scale: bool) -> None:
    is_off_scale = _find_off_scale_samples(values, "beta")
    has_few_off_scale = _is_small_minority(is_off_scale)
    if has_few_off_scale:
        values = values[:, ~is_off_scale]
    is_out_of_range = _find_out_of_range_values(values, "beta")
    # At least two sites must be affected, because one invalid site never stops an analysis.
    spans_several_sites = is_out_of_range.any(axis=1).sum() >= min(2, len(values))
    is_other_scale = is_out_of_range.mean() > _MAX_OUT_OF_RANGE_PROPORTION and spans_several_sites
    shift_description = _describe_shifted_values(values)
    if not (is_other_scale or shift_description):
        return

    finite = values[np.isfinite(values)]
    minimum, maximum = finite.min(), finite.max()
    advice = Message("For data that are not methylation, set ", Parameter("scale", "unbounded"))
    if is_model_scale:
        advice = Message("The model was fitted to betas")
    elif not has_few_off_scale and 0 < is_off_scale.mean() < 1 - _MAX_OFF_SCALE_SAMPLE_PROPORTION:
        off_scale_ids = sample_ids[is_off_scale]
        advice = Message(
            f"This applies to {len(off_scale_ids):,} samples", SampleIds(off_scale_ids)
        )
    raise InputError(
        f"The values range from {minimum:.4g} to {maximum:.4g}, but betas lie in [0, 1]. "
        "They look like ",
        shift_description or _describe_likely_scale(minimum, maximum, is_model_scale),
        ". ",
        advice,
        ".",
    )


def _describe_likely_scale(minimum: float, maximum: float, is_model_scale: bool) -> str:
    if minimum < -_BETA_RANGE_TOLERANCE and maximum < _MAX_M_VALUE:
        if is_model_scale:
            return "M-values"
        return Message("M-values: convert them with ", Parameter("scale", "m"))
    if maximum <= 100 * (1 + _BETA_RANGE_TOLERANCE):
        if is_model_scale:
            return "percentages: divide them by 100"
        return Message("percentages: divide them by 100, or set ", Parameter("scale", "percent"))
    return "raw signals: compute betas as methylated / (methylated + unmethylated)"


def _validate_m_values(values: np.ndarray, is_model_scale: bool) -> None:
    premise = Message(Parameter("scale", "m"), " was given")
    if is_model_scale:
        premise = Message("The model was fitted to M-values")
    finite = values[np.isfinite(values)]
    if finite.min() >= 0 and finite.max() <= 1:
        raise InputError(premise, ", but the values lie in [0, 1] as betas do.")
    if description := _describe_shifted_values(values):
        raise InputError(premise, f", but these are not M-values. They look like {description}.")
    if not _is_small_minority(_find_off_scale_samples(values, "m")):
        raise InputError(
            premise, f", but the values reach {finite.max():.4g}, beyond the range of M-values."
        )


def _validate_percentages(values: np.ndarray, is_model_scale: bool) -> None:
    premise = Message(Parameter("scale", "percent"), " was given")
    if is_model_scale:
        premise = Message("The model was fitted to percentages")
    if not _find_out_of_range_values(values, "beta").any():
        raise InputError(premise, ", but the values lie in [0, 1] as betas do.")
    is_off_scale = _find_off_scale_samples(values, "percent")
    if not _is_small_minority(is_off_scale):
        raise InputError(
            premise, f", but {is_off_scale.sum():,} samples have betas, or values outside [0, 100]."
        )
    values = values[:, ~is_off_scale]
    # M-values lie within the tolerance of the range, but many are below −1.
    is_invalid = _find_out_of_range_values(values, "percent") | (values < -1)
    if is_invalid.mean() > _MAX_INVALID_PERCENT_PROPORTION:
        raise InputError(
            premise,
            f", but the values range from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}.",
        )


def _describe_shifted_values(values: np.ndarray) -> str | None:
    """Describe values that lie on both sides of 0 and within ±0.5; return None for others."""
    finite = values[np.isfinite(values)]
    exceeds_half = (np.abs(finite) > 0.5 + _NOISE_TOLERANCE).mean() > _MAX_OUT_OF_RANGE_PROPORTION
    if exceeds_half or (finite < -_NOISE_TOLERANCE).mean() <= _MAX_OUT_OF_RANGE_PROPORTION:
        return None
    site_means = np.where(np.isfinite(values), values, 0).mean(axis=1)
    if np.abs(site_means).max() < _NOISE_TOLERANCE:
        return "residuals: add each site's mean"
    return "betas minus 0.5: add 0.5"
