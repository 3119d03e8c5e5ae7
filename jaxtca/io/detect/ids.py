"""Validate and match site and sample IDs, and detect the column and axis that contain them."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeGuard

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import (
    CellValues,
    match_pattern,
    normalize_strings,
    parse_numbers,
    to_strings,
)
from jaxtca.messages import format_name_list

PROBE_ID_PATTERN = r"(?i)^(cg\d{5,}|ch\.\w+\.\d+|rs\d{3,}($|_)|nv-|chr\w{1,2}[:_.-]\d+)"
# The names that pandas, R and readr generate for a column without one.
UNNAMED_COLUMN_PATTERN = (
    r"^(|Unnamed: ?\d+(\.\d+)?|X(\.\d+)?|\.\.\.\d+|__index_level_\d+__|index|level_0)$"
)
ID_COLUMN_PATTERN = (
    r"(?i)^(id|id_ref|ilmnid|row[._]?names?|(site|cpg|probe|target|marker|sample)s?([ _.]?id)?)$"
)
LOOSE_ID_COLUMN_PATTERN = r"(?i)^(sample|probe|cpg)|(^|[ _.])id|id$|name$|barcode|accession"
_ROW_NUMBER_PATTERN = r"^(0|[1-9]\d*)$"
_UNSUFFIXED_PROBE_PATTERN = r"^(cg\d{8}|ch\.\w+\.\d+[FR]|rs\d+|nv-[^_]+)$"
# `object` in pandas 2, and `str` in pandas 3.
_STRING_DTYPE = pd.Index([], dtype=str).dtype
_PREVIEW_ROWS = 1000


class _IdColumnRank(NamedTuple):
    """The evidence that a column contains the IDs, in descending priority. Higher is better."""

    has_known_ids: bool
    known_id_count: int
    has_probe_ids: bool
    has_id_name: bool
    is_unique_and_complete: bool
    has_loose_id_name: bool
    is_not_row_numbers: bool
    negated_index: int


def build_id_index(ids: CellValues, axis_name: str) -> pd.Index:
    """Convert `ids` to an index of normalised strings, named `axis_name`.

    Raises:
        InputError: If an ID is empty or duplicated, or `ids` has several levels.
    """
    index = _build_string_index(ids, axis_name)
    _validate_unique_ids(index)
    return index


def build_site_index(ids: CellValues) -> pd.Index:
    """Return `build_id_index(ids, "site")`, but allow replicate probes to share a CpG's name."""
    index = _build_string_index(ids, "site")
    if index.is_unique:
        return index
    if not match_pattern(index[index.duplicated()], _UNSUFFIXED_PROBE_PATTERN).all():
        _validate_unique_ids(index)
    return index


def build_positional_ids(shape: tuple[int, ...]) -> tuple[pd.Index, pd.Index]:
    """Return the site and sample IDs "0", "1", ... for an unlabelled array of this `shape`."""
    if len(shape) != 2:
        raise InputError(f"The betas must be sites × samples, not of shape {shape}.")
    site_count, sample_count = shape
    return (
        build_id_index(pd.RangeIndex(site_count), "site"),
        build_id_index(pd.RangeIndex(sample_count), "sample"),
    )


def _build_string_index(ids: CellValues, axis_name: str) -> pd.Index:
    if isinstance(ids, pd.MultiIndex):
        raise InputError(f"The {axis_name} IDs have {ids.nlevels} levels. Keep one.")
    is_integer_index = isinstance(ids, pd.Index) and ids.dtype.kind in "iu"
    original = to_strings(pa.array(ids) if is_integer_index else ids)
    normalized = normalize_strings(original)
    if _is_string_index(ids) and normalized.equals(original):
        # A view shares the index's hash table, and compares equal to it in constant time.
        index = ids.view()
        index.name = axis_name
    else:
        index = pd.Index(normalized.to_numpy(zero_copy_only=False), dtype=str, name=axis_name)
    empty_indices = np.flatnonzero(np.asarray(pc.equal(normalized, "")))
    if len(empty_indices):
        first_empty = empty_indices[0]
        location = f"The one after {index[first_empty - 1]!r}" if first_empty else "The first"
        raise InputError(f"Every {axis_name} needs an ID. {location} has none.")
    return index


def _is_string_index(ids: CellValues) -> TypeGuard[pd.Index]:
    return (
        isinstance(ids, pd.Index) and ids.dtype == _STRING_DTYPE and ids.inferred_type == "string"
    )


def _validate_unique_ids(index: pd.Index) -> None:
    if not index.is_unique:
        duplicates = index[index.duplicated()].unique()
        raise InputError(f"Duplicated {index.name} IDs: {format_name_list(duplicates)}.")


def as_id_index(ids: Iterable[str] | None) -> pd.Index | None:
    """Wrap the IDs that a caller passes as a hint in an index, without validating them."""
    return ids if ids is None or isinstance(ids, pd.Index) else pd.Index(list(ids), dtype=object)


def is_probe_like(labels: CellValues) -> bool:
    """Return whether at least half of an even subsample of `labels` have the form of site IDs."""
    preview = labels[:: max(len(labels) // _PREVIEW_ROWS, 1)]
    return (
        len(labels) > 0
        and match_pattern(normalize_strings(preview), PROBE_ID_PATTERN).mean() >= 0.5
    )


def match_known_ids(labels: CellValues, known_ids: pd.Index | None) -> np.ndarray:
    """Return a mask of the `labels` in `known_ids`, ignoring case and R's `make.names` changes."""
    if known_ids is None:
        return np.zeros(len(labels), bool)
    return np.asarray(pc.is_in(_canonicalize_ids(labels), _canonicalize_ids(known_ids)))


def _canonicalize_ids(ids: CellValues) -> pa.Array:
    text = pc.replace_substring_regex(pc.utf8_lower(normalize_strings(ids)), r"[^\pL\pN_]", ".")
    return pc.replace_substring_regex(text, r"^x(\d)", r"\1")


def is_transposed(
    row_labels: CellValues, column_labels: CellValues, known_samples: pd.Index | None
) -> bool:
    """Return whether a matrix with these labels is samples × sites."""
    if match_known_ids(column_labels, known_samples).any():
        return False
    if is_probe_like(column_labels):
        return not is_probe_like(row_labels)
    if known_samples is None or is_probe_like(row_labels):
        return False
    # Integer labels may be row numbers, which match numbered samples by chance.
    is_known = match_known_ids(row_labels, known_samples)
    return bool((is_known & ~match_pattern(row_labels, _ROW_NUMBER_PATTERN)).any())


def is_row_number_column(name: str, values: CellValues) -> bool:
    """Return whether this is an unnamed column of row numbers, as R and pandas write."""
    return bool(
        match_pattern([name], UNNAMED_COLUMN_PATTERN)[0]
        and match_pattern(values[:_PREVIEW_ROWS], _ROW_NUMBER_PATTERN).all()
    )


def find_id_column(
    names: Sequence[str], columns: Sequence[CellValues], known_ids: pd.Index | None
) -> int | None:
    """Return the index of the column with the most `known_ids`, else of the likeliest ID column.

    Returns None if no column is plausible.
    """
    is_unnamed = match_pattern(names, UNNAMED_COLUMN_PATTERN)
    has_id_name = match_pattern(names, ID_COLUMN_PATTERN)
    has_loose_id_name = match_pattern(names, LOOSE_ID_COLUMN_PATTERN)
    ranks = {}
    for index, column in enumerate(columns):
        preview = normalize_strings(column[:_PREVIEW_ROWS])
        non_empty = preview.filter(pc.not_equal(preview, ""))
        if not len(non_empty):
            continue
        is_row_numbers = is_row_number_column(names[index], non_empty)
        is_unique = len(non_empty.unique()) == len(non_empty)
        values, is_non_numeric = parse_numbers(non_empty, ",")
        is_text = is_non_numeric.mean() > 0.5
        is_integer = (values == values.round()).all()
        name_suggests_ids = (
            has_id_name[index]
            or (has_loose_id_name[index] and (is_text or is_integer))
            or (is_unnamed[index] and index == 0)
        )
        is_plausible = name_suggests_ids or is_text or (index == 0 and is_unique and is_integer)
        known_id_count = 0
        # Ages and counts match numbered samples by chance, but they are not unique.
        if known_ids is not None and (is_plausible or is_unique):
            known_id_count = _count_known_ids(column, known_ids, preview)
        if known_id_count or is_plausible:
            ranks[index] = _IdColumnRank(
                has_known_ids=known_id_count > 0 and not is_row_numbers,
                known_id_count=known_id_count,
                has_probe_ids=is_probe_like(non_empty),
                has_id_name=(has_id_name[index] or is_unnamed[index]) and not is_row_numbers,
                is_unique_and_complete=is_unique and len(non_empty) == len(preview),
                has_loose_id_name=has_loose_id_name[index],
                is_not_row_numbers=not is_row_numbers,
                negated_index=-index,
            )
    return max(ranks, key=ranks.__getitem__, default=None)


def _count_known_ids(column: CellValues, known_ids: pd.Index, preview: pa.Array) -> int:
    is_long = len(column) > 100 * _PREVIEW_ROWS
    if is_long and not is_probe_like(preview) and is_probe_like(known_ids):
        return 0  # avoids a pass over every column of a manifest
    return int(match_known_ids(to_strings(column).unique(), known_ids).sum())
