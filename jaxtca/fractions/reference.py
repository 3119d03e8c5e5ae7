"""Reading and validation of a reference panel, and of its markers in the betas."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca import datasets
from jaxtca.data.aliases import PathLike, Scale
from jaxtca.data.cell_type_columns import find_statistic_columns
from jaxtca.data.covariate_basis import find_independent_columns
from jaxtca.data.fraction_table import MAX_CELL_TYPES
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.manifest_reader import strip_replicate_suffixes
from jaxtca.io.matrix import Matrix, SupportsShape
from jaxtca.io.table_reader import read_table
from jaxtca.linalg.dense import orthonormalize_design
from jaxtca.messages import Parameter, format_name_list
from jaxtca.stats.beta_range import MAX_BETA, MIN_BETA

# A table of markers × cell types, its path, or the name of a built-in panel.
type ReferenceLike = PathLike | pd.DataFrame | SupportsShape

# The markers are held in memory.
_MAX_MARKERS = 50_000
# The betas need this many markers for each cell type, or this proportion of a smaller reference.
_MIN_MARKERS_PER_CELL_TYPE = 5
_MIN_MARKER_PROPORTION = 0.8
# Betas deviate from a reference by 0.03 or more, so at this gain the standard error of a fraction
# is about 0.1.
_MAX_NOISE_GAIN = 3


class MarkerRequirements(NamedTuple):
    """The limits on each sample's `n_markers` and `noise_gain`; see `DeconvolutionResult`."""

    min_marker_count: int
    max_noise_gain: float


def read_reference(
    reference: ReferenceLike, matrix: Matrix, scale: Scale, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Read a reference as numeric markers × cell types, without missing values.

    Replicate probes are averaged under their base name. `attrs["credit"]` is the citation of a
    built-in panel, and otherwise None.

    Raises:
        InputError: If the table has the wrong shape, duplicate cell types or invalid values.
    """
    table = _load_reference_table(reference, matrix)
    cell_types = table.columns.astype(str).rename("cell_type")
    if not cell_types.is_unique:
        duplicates = format_name_list(cell_types[cell_types.duplicated()])
        raise InputError(f"The reference has duplicate cell types: {duplicates}.")
    _validate_shape(table, max_extra_columns=MAX_CELL_TYPES)
    panel = _select_cell_type_columns(table.set_axis(cell_types, axis=1), scale, diagnostics)
    _validate_shape(panel)

    is_complete = np.isfinite(panel.to_numpy()).all(axis=1)
    if not is_complete.any():
        raise InputError("No marker of the reference has a value for every cell type.")
    if len(incomplete := panel.index[~is_complete]):
        diagnostics.record_warning(
            "incomplete_reference_markers",
            f"Excluded {len(incomplete):,} markers with missing values in the reference: "
            f"{format_name_list(incomplete)}.",
            item_count=len(incomplete),
        )
    panel = panel[is_complete]
    panel = panel.groupby(strip_replicate_suffixes(panel.index.astype(str)), sort=False).mean()
    panel.attrs = {"credit": table.attrs.get("credit")}
    return panel


def is_panel_name(reference: str) -> bool:
    """Return whether `reference` is to be taken as the name of a panel, since it is no file."""
    return not Path(reference.partition("::")[0]).expanduser().is_file()


def _load_reference_table(reference: ReferenceLike, matrix: Matrix) -> pd.DataFrame:
    if isinstance(reference, str) and is_panel_name(reference):
        return datasets.panel(reference)
    if isinstance(reference, str | os.PathLike):
        return read_table(reference, ids=matrix.sites, allow_replicates=True)
    if isinstance(reference, pd.DataFrame):
        # `pd.read_csv` without `index_col` leaves the marker IDs in the first column.
        has_default_index = isinstance(reference.index, pd.RangeIndex) and reference.size
        has_id_column = has_default_index and reference.dtypes.iloc[0].kind == "O"
        return reference.set_index(reference.columns[0]) if has_id_column else reference
    values = np.asarray(reference)
    if values.ndim != 2:
        raise InputError(
            Parameter("reference"),
            " must be a table of markers × cell types or the name of a panel, not a "
            f"{values.ndim}-dimensional {type(reference).__name__}.",
        )
    if len(values) != len(matrix.sites):
        raise InputError(
            f"A reference without marker IDs is aligned by position, but it has {len(values):,} "
            f"rows and the betas have {len(matrix.sites):,} sites."
        )
    return pd.DataFrame(values, matrix.sites)


def _validate_shape(table: pd.DataFrame, max_extra_columns: int = 0) -> None:
    marker_count, column_count = table.shape
    if not 2 <= column_count <= min(MAX_CELL_TYPES, marker_count - 2) + max_extra_columns:
        raise InputError(
            f"The reference must be markers × cell types, with 2 to {MAX_CELL_TYPES} cell types "
            "and at least 2 more markers than cell types, but its shape is "
            f"{marker_count:,} × {column_count:,}."
        )


def _select_cell_type_columns(
    table: pd.DataFrame, scale: Scale, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Convert the profiles to floats, and drop columns such as genes, positions and statistics."""
    numeric = table.apply(pd.to_numeric, errors="coerce").astype(float)
    is_profile = (numeric.count() > table.count() / 2) & ~find_statistic_columns(table.columns)
    if scale != "unbounded":
        is_beta = (numeric > MIN_BETA) & (numeric < MAX_BETA)
        is_count_column = (numeric.fillna(0) % 1 == 0).all() & (numeric.max() > 1)
        is_beta_column = is_profile & ~is_count_column & (is_beta.sum() > numeric.count() / 2)
        if is_beta_column.sum() >= 2:
            is_profile = is_beta_column
    panel = numeric.loc[:, is_profile]

    has_text = (panel.isna() & table[panel.columns].notna()).any()
    if has_text.any():
        names = format_name_list(panel.columns[has_text])
        raise InputError(f"The reference has non-numeric values in the columns {names}.")
    minimum = panel.min(axis=None)
    maximum = panel.max(axis=None)
    if scale != "unbounded" and (minimum <= MIN_BETA or maximum >= MAX_BETA):
        raise InputError(
            f"The reference must contain betas, but its values range from {minimum:.4g} to "
            f"{maximum:.4g}."
        )
    report_dropped_columns(table.columns[~is_profile], diagnostics)
    return panel


def report_dropped_columns(names: pd.Index, diagnostics: Diagnostics) -> None:
    """Record that these columns of the reference are not cell types, if there are any."""
    if len(names):
        diagnostics.record_warning(
            "reference_columns_excluded",
            "Excluded columns of the reference that are not cell types: "
            f"{format_name_list(names, 12)}.",
            item_count=len(names),
        )


def read_markers(
    matrix: Matrix, marker_ids: pd.Index, scale: Scale, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Read those of `marker_ids` that have any value, as markers × samples.

    Replicate probes are averaged, and values outside the range of betas become NaN.
    """
    base_names = strip_replicate_suffixes(matrix.sites)
    rows = np.flatnonzero(base_names.isin(marker_ids))
    if len(rows) > _MAX_MARKERS:
        raise InputError(
            f"The reference shares {len(rows):,} sites with the betas; the limit is "
            f"{_MAX_MARKERS:,}. Restrict it to the markers that discriminate the cell types."
        )
    values = matrix.read(rows) if len(rows) else np.empty((0, len(matrix.samples)))
    is_valid = np.isfinite(values)
    if scale != "unbounded":
        is_valid = (values > MIN_BETA) & (values < MAX_BETA)
    if invalid_count := np.count_nonzero(~is_valid & ~np.isnan(values)):
        diagnostics.record_warning(
            "marker_values_out_of_range",
            f"Treated {invalid_count:,} out-of-range marker values as missing.",
            item_count=int(invalid_count),
        )
    markers = pd.DataFrame(np.where(is_valid, values, np.nan), base_names[rows], matrix.samples)
    if replicated_count := markers.index[markers.index.duplicated()].nunique():
        diagnostics.record_warning(
            "replicate_markers_averaged",
            f"Averaged the replicate probes of {replicated_count:,} markers.",
            item_count=replicated_count,
        )
    return markers.groupby(level=0).mean().dropna(how="all")


def validate_marker_overlap(
    panel: pd.DataFrame, marker_ids: pd.Index, site_ids: pd.Index
) -> MarkerRequirements:
    """Check that the betas have enough of the panel's markers, and return the limits per sample.

    Args:
        panel: The result of `read_reference`.
        marker_ids: The markers of the panel that the betas have.
        site_ids: All sites of the betas, for the error message.

    Raises:
        InputError: If there are too few markers, or they cannot discriminate the cell types.
    """
    k = panel.shape[1]
    min_marker_count = max(
        k + 2, min(_MIN_MARKERS_PER_CELL_TYPE * k, int(_MIN_MARKER_PROPORTION * len(panel)))
    )
    overlap = f"The betas have {len(marker_ids):,} of the reference's {len(panel):,} markers"
    if len(marker_ids) < min_marker_count:
        raise InputError(
            f"{overlap}, but {k} cell types require at least {min_marker_count}. The reference has "
            f"{format_name_list(panel.index, 3)}; the betas have {format_name_list(site_ids, 3)}. "
            "Estimate the fractions before filtering sites."
        )
    panel_gains = _compute_noise_gains(panel)
    if len(collinear := panel_gains.index[np.isinf(panel_gains)]):
        raise InputError(
            f"The reference's profiles of {format_name_list(collinear)} are constant or collinear "
            "with the other profiles."
        )
    max_noise_gain = max(_MAX_NOISE_GAIN / np.ptp(panel.to_numpy()), 2 * panel_gains.max())
    gains = _compute_noise_gains(panel.loc[marker_ids])
    if len(unidentified := gains.index[gains > max_noise_gain]):
        raise InputError(
            f"{overlap}, and too few of them discriminate {format_name_list(unidentified)} from "
            "the other cell types."
        )
    return MarkerRequirements(min_marker_count, max_noise_gain)


def prepend_intercept(profiles: pd.DataFrame) -> np.ndarray:
    return np.column_stack([np.ones(len(profiles)), profiles])


def _compute_noise_gains(profiles: pd.DataFrame) -> pd.Series:
    """Compute each fraction's standard error per unit of noise; infinite for a collinear profile.

    If X T is orthonormal, then (XᵀX)⁻¹ = T Tᵀ, so these are the norms of the rows of T.
    """
    is_independent = find_independent_columns(prepend_intercept(profiles))[1:]
    _, to_coefficients = orthonormalize_design(prepend_intercept(profiles.loc[:, is_independent]))
    gains = pd.Series(np.inf, profiles.columns)
    gains[is_independent] = np.linalg.norm(to_coefficients[1:], axis=1)
    return gains
