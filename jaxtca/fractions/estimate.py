"""`estimate_fractions`: estimate cell fractions by deconvolution against a reference panel."""

from typing import Literal, Unpack, get_args

import numpy as np
import pandas as pd

from jaxtca.data.aliases import BetasLike, Scale
from jaxtca.data.dataset import MethylationDataset, align_dataset
from jaxtca.data.result_metadata import build_result_metadata
from jaxtca.diagnostics import Diagnostic, Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.fractions.deconvolution import ReferenceBasis, deconvolve_block
from jaxtca.fractions.reference import (
    ReferenceLike,
    prepend_intercept,
    read_markers,
    read_reference,
    report_dropped_columns,
    validate_marker_overlap,
)
from jaxtca.io.input_files import track_input_files
from jaxtca.io.matrix import ArrayMatrix
from jaxtca.linalg.dense import orthonormalize_design
from jaxtca.messages import Parameter, SampleIds

type DeconvolutionMethod = Literal["auto", "robust", "projection"]

# The fit is poor below this correlation between a sample's markers and its estimated mixture.
_MIN_FIT_CORRELATION = 0.8
# The median absolute error, as a proportion of the reference's range. In the right tissue the root
# mean squared error is about 0.05 (Vellame et al. 2023, Epigenetics 18:2137659), so most markers
# have a smaller error.
_MAX_RELATIVE_ERROR = 0.05
# Projection minimises the squared error, and wrong markers add to that of both methods alike. A
# robust fit with more than this multiple of it has more misfit than noise.
_MAX_SQUARED_ERROR_RATIO = 2
# A column with a smaller mean fraction is absent from the samples.
_MIN_MEAN_FRACTION = 0.01
# In the named panels, every profile's standard deviation is at least 0.7 times the median one.
_MIN_RELATIVE_STD = 2 / 3


class EstimatedFractions(pd.DataFrame):
    """A DataFrame of samples × cell types, as `estimate_fractions` returns it.

    Attributes:
        fit: By sample: `n_markers`, the `rmse` and `correlation` between its markers and the
            estimated mixture, and `status`. A sample's fractions are NaN unless that is "ok".

    Example:
        >>> list(jaxtca.estimate_fractions(cohort.betas, cohort.mu).fit)
        ['n_markers', 'rmse', 'correlation', 'status']
    """

    _metadata = ["fit"]  # noqa: RUF012 (pandas' convention)


@track_input_files
def estimate_fractions(
    betas: BetasLike,
    reference: ReferenceLike,
    *,
    method: DeconvolutionMethod = "auto",
    scale: Scale = "beta",
    allow_poor_fit: bool = False,
    **options: Unpack[EngineOptions],
) -> EstimatedFractions:
    """Estimate each sample's cell fractions from a reference panel.

    Args:
        betas: Sites × samples: a DataFrame, an array, a path, or the result of `open_matrix`.
        reference: Markers × cell types: a DataFrame, an array, a path, or the name of one of
            `jaxtca.datasets.PANELS`. It holds betas, unless `scale` is "unbounded".
        method: "robust" is Huber regression with an intercept, with negative slopes set to zero.
            "projection" is least squares over non-negative fractions that sum to 1. "auto" is
            "robust", unless that fails for this reference and projection does not.
        scale: The scale of `betas`: "beta", "m", "percent" or "unbounded".
        allow_poor_fit: Whether to return fractions even if the reference fits most samples poorly.
        **options: The keywords of `jaxtca.engine.Engine`, such as `precision` and `device`.

    Returns:
        Samples × cell types, whose rows sum to 1. Its `fit` attribute has each sample's goodness
        of fit.

    Raises:
        InputError: If the betas have too few of the markers, or the reference fits most samples
            poorly.

    Example:
        >>> jaxtca.estimate_fractions(cohort.betas, reference=cohort.mu).shape
        (120, 3)
    """
    validate_deconvolution_method(method, "method")
    engine = Engine(**options)
    diagnostics = Diagnostics()
    dataset = align_dataset(betas, diagnostics, scale=scale).validate_scale()
    return deconvolve_dataset(
        dataset, reference, engine, diagnostics, method=method, allow_poor_fit=allow_poor_fit
    )


def validate_deconvolution_method(method: DeconvolutionMethod, parameter_name: str) -> None:
    """Raise `InputError` unless `method` is "auto", "robust" or "projection"."""
    if method not in get_args(DeconvolutionMethod.__value__):
        raise InputError(
            Parameter(parameter_name), f" must be 'auto', 'robust' or 'projection', not {method!r}."
        )


def deconvolve_dataset(
    dataset: MethylationDataset,
    reference: ReferenceLike,
    engine: Engine,
    diagnostics: Diagnostics,
    *,
    method: DeconvolutionMethod,
    allow_poor_fit: bool,
) -> EstimatedFractions:
    """Estimate the fractions of a dataset that still includes its failed samples."""
    is_failed = dataset.samples.isin(dataset.find_failed_samples())
    panel = read_reference(reference, dataset.matrix, dataset.scale, diagnostics)
    credit = panel.attrs["credit"]
    markers = read_markers(dataset.matrix, panel.index, dataset.scale, diagnostics)

    def deconvolve_with(panel: pd.DataFrame, method: DeconvolutionMethod) -> EstimatedFractions:
        return _deconvolve_samples(engine, dataset, is_failed, markers, panel, method)

    is_automatic = method == "auto"
    method = "robust" if is_automatic else method
    fractions = deconvolve_with(panel, method)
    if credit is None and len(dropped_columns := _find_non_profile_columns(fractions, panel)):
        report_dropped_columns(dropped_columns, diagnostics)
        panel = panel.drop(columns=dropped_columns)
        fractions = deconvolve_with(panel, method)
    diagnostics.record_info(
        "reference_marker_overlap",
        f"The betas have {len(markers):,} of the reference's {len(panel):,} markers.",
        item_count=len(markers),
    )
    if credit is not None:
        diagnostics.log_info(f"The reference is from {credit}.")

    if (fractions.fit["status"] != "ok").all():
        _report_failures(fractions.fit, diagnostics)
    is_mismatched = _find_mismatched_samples(fractions, markers, panel)
    if is_mismatched.mean() > 0.5 or (method == "robust" and (fractions.max() == 0).any()):
        # The method may be the cause, so the reference is rejected only if both methods fail.
        alternative = deconvolve_with(panel, "projection" if method == "robust" else "robust")
        if not allow_poor_fit:
            is_mismatched &= _find_mismatched_samples(alternative, markers, panel)
            _validate_tissue(is_mismatched, fractions.fit)
        if method == "robust" and (findings := _list_robust_faults(fractions, alternative)):
            error_ratio = fractions.fit["rmse"].median() / alternative.fit["rmse"].median()
            outcome = "Projection may suit this reference better."
            if is_automatic and error_ratio**2 > _MAX_SQUARED_ERROR_RATIO:
                fractions, method, outcome = alternative, "projection", "Used projection."
            for code, finding in findings:
                diagnostics.record_warning(code, f"{finding} {outcome}")
    _report_failures(fractions.fit, diagnostics)
    _report_poor_fits(fractions.fit, diagnostics)
    fractions.attrs |= build_result_metadata(
        "estimate_fractions",
        diagnostics,
        engine,
        method=method,
        scale=dataset.scale,
        n_markers=len(markers),
        credit=credit,
    )
    return fractions


def _deconvolve_samples(
    engine: Engine,
    dataset: MethylationDataset,
    is_failed: np.ndarray,
    markers: pd.DataFrame,
    panel: pd.DataFrame,
    method: DeconvolutionMethod,
) -> EstimatedFractions:
    """Return the fractions and each sample's goodness of fit. `markers` is markers × samples."""
    requirements = validate_marker_overlap(panel, markers.index, dataset.sites)
    profiles = panel.loc[markers.index]
    basis, coefficient_transform = orthonormalize_design(prepend_intercept(profiles))
    estimates = engine.map(
        deconvolve_block,
        ArrayMatrix(markers.to_numpy().T, dataset.samples, markers.index),
        ReferenceBasis(
            profiles.to_numpy(), basis, coefficient_transform, robust=method == "robust"
        ),
        bytes_per_site=4 * len(markers) * (8 + panel.shape[1]),
        label="Fractions",
    )

    # The negated comparisons are also true for NaN.
    status_masks = {
        "too_few_markers": (estimates.n_markers < requirements.min_marker_count)
        | ~(estimates.noise_gain <= requirements.max_noise_gain),
        # A single sample of one pure cell type fails sample QC, but the reference explains it.
        "no_fit": ~(estimates.correlation > 0)
        | (is_failed & (estimates.correlation < _MIN_FIT_CORRELATION)),
        "not_converged": ~estimates.converged,
    }
    status = np.select(list(status_masks.values()), list(status_masks), "ok")
    is_ok = status == "ok"
    values = np.where(is_ok[:, None], estimates.fractions.astype(float), np.nan)
    values /= values.sum(axis=1, keepdims=True)
    fractions = EstimatedFractions(values, dataset.samples, panel.columns)
    fit_columns = {
        "n_markers": estimates.n_markers,
        "rmse": np.where(is_ok, estimates.rmse, np.nan),
        "correlation": np.where(is_ok, estimates.correlation, np.nan),
        "status": status,
    }
    fractions.fit = pd.DataFrame(fit_columns, dataset.samples)
    return fractions


def _find_non_profile_columns(fractions: pd.DataFrame, panel: pd.DataFrame) -> pd.Index:
    """Return the columns that are absent from the samples and vary less than a profile does."""
    stds = panel.std()
    is_absent = fractions.mean() < _MIN_MEAN_FRACTION
    is_non_profile = is_absent & (stds < _MIN_RELATIVE_STD * stds.median())
    return panel.columns[is_non_profile & ((~is_non_profile).sum() >= 2)]


def _report_failures(fit: pd.DataFrame, diagnostics: Diagnostics) -> None:
    for status, failed in fit[fit["status"] != "ok"].groupby("status"):
        diagnostic = Diagnostic(
            "samples_without_fractions",
            f"{len(failed):,} samples have no fractions ({status})",
            SampleIds(failed.index),
            ".",
            item_count=len(failed),
        )
        if len(failed) == len(fit):
            raise InputError("The reference fits no sample. ", diagnostic)
        diagnostics.add_diagnostic(diagnostic)


def _report_poor_fits(fit: pd.DataFrame, diagnostics: Diagnostics) -> None:
    if len(sample_ids := fit.index[fit["correlation"] < _MIN_FIT_CORRELATION]):
        diagnostics.record_warning(
            "reference_poor_fit",
            f"The reference fits {len(sample_ids):,} samples poorly (correlation below "
            f"{_MIN_FIT_CORRELATION})",
            SampleIds(sample_ids),
            ". Check that it is a reference for this tissue.",
            item_count=len(sample_ids),
        )


def _find_mismatched_samples(
    fractions: EstimatedFractions, markers: pd.DataFrame, panel: pd.DataFrame
) -> pd.Series:
    """Return, by sample, whether it has both a low correlation and large errors at most markers.

    Correlation alone is insufficient. A few wrong markers lower it, and an even mixture of opposite
    profiles is constant, so it correlates with nothing.
    """
    mixtures = panel.loc[markers.index] @ fractions.T
    median_errors = (markers - mixtures).abs().median()
    has_large_errors = median_errors > _MAX_RELATIVE_ERROR * np.ptp(panel.to_numpy())
    has_low_correlation = fractions.fit["correlation"] < _MIN_FIT_CORRELATION
    return (has_low_correlation & has_large_errors) | (fractions.fit["status"] == "no_fit")


def _validate_tissue(is_mismatched: pd.Series, fit: pd.DataFrame) -> None:
    if is_mismatched.mean() > 0.5:
        raise InputError(
            f"The reference fits {is_mismatched.sum():,} of {len(fit):,} samples poorly, with a "
            f"median correlation of {fit['correlation'].median():.2f}. It seems to be a reference "
            "for another tissue. If it is the right one, estimate the fractions with ",
            Parameter("allow_poor_fit", True),
            ".",
        )


def _list_robust_faults(
    robust: EstimatedFractions, projected: EstimatedFractions
) -> list[tuple[str, str]]:
    """Return a code and text for each sign that the intercept or a slope has absorbed a type."""
    is_absorbed = (robust.max() == 0) & (projected.mean() >= _MIN_MEAN_FRACTION)
    findings = [
        (
            "cell_type_zero_in_robust_fit",
            f"Robust regression sets {name!r} to zero everywhere, but projection gives it "
            f"{projected[name].mean():.0%} on average.",
        )
        for name in robust.columns[is_absorbed]
    ]
    robust_correlation = robust.fit["correlation"].median()
    projected_correlation = projected.fit["correlation"].median()
    if robust_correlation < _MIN_FIT_CORRELATION <= projected_correlation:
        text = (
            "Projection fits this reference better than robust regression does: the median "
            f"correlation is {projected_correlation:.2f} against {robust_correlation:.2f}."
        )
        findings.append(("projection_fits_better", text))
    return findings
