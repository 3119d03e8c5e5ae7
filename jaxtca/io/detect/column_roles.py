"""Detect the ID column, the value columns and the orientation of a matrix."""

import logging
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtca.diagnostics import Diagnostic
from jaxtca.errors import InputError
from jaxtca.io.detect import measures
from jaxtca.io.detect.cell_values import (
    CellValues,
    match_pattern,
    normalize_strings,
    parse_numbers,
    to_strings,
)
from jaxtca.io.detect.coordinates import (
    CoordinateColumns,
    find_coordinate_columns,
    format_locus_ids,
    parse_positions,
)
from jaxtca.io.detect.ids import (
    ID_COLUMN_PATTERN,
    PROBE_ID_PATTERN,
    UNNAMED_COLUMN_PATTERN,
    build_id_index,
    build_site_index,
    find_id_column,
    is_probe_like,
    is_row_number_column,
    is_transposed,
    match_known_ids,
)
from jaxtca.io.detect.measures import ValueRange
from jaxtca.io.matrix import Matrix
from jaxtca.messages import SampleIds, format_name_list

NO_IDS_MESSAGE = "No column contains IDs. Save the matrix with its row and column names."

_P_VALUE_PATTERN = r"(?i)detection|((p|(^|[^a-z])p[ ._-])val(ue)?s?|(^|[^a-z])det[ ._]?p)($|[^a-z])"
_SIGNAL_PATTERN = r"(?i)meth|signal|intensit|beads|[ ._](grn|green|red|[mu])$"
_ANNOTATION_PATTERN = (
    r"(?i)^(#?chr(om(osome)?)?(_\w+)?|seqnames|pos(ition)?|mapinfo|start|end|strand"
    r"|genes?([ ._].*)?|(genomic_)?coordinate(_\d+)?|genome_build|(probe[ ._]?id|address).*"
    r"|(ucsc|cpg|relation_to|regulatory_feature|probe)_[a-z].*)$"
)
_SUMMARY_ROW_PATTERN = r"(?i)^((grand )?totals?|sum|mean|average)(:\d*)?$"
_STATISTIC_PATTERN = (
    r"(?i)(^|[ ._-])maf$|allele[ ._]?freq|^\(c\)m$"
    r"|^(row[ ._]?)?(mean|median|average|delta|sd|var|variance)s?([ ._]beta)?$"
)
_MAX_ID_CANDIDATES = 100
# An Illumina manifest has fewer integer columns than this: addresses, positions and builds.
_MAX_INTEGER_ANNOTATIONS = 10

logger = logging.getLogger("jaxtca")


@dataclass(frozen=True)
class MatrixHints:
    """The caller's prior knowledge of a matrix. `open_matrix` documents the attributes."""

    samples: pd.Index | None = None
    whole_numbers: bool = False


@dataclass(frozen=True)
class TablePreview:
    """The first rows of a table.

    Attributes:
        names: The column names.
        values: The cells as floats, with NaN for missing and for non-numeric ones.
        is_non_numeric: Whether each cell is neither a number nor missing.
        get_column: Maps a column index to its unparsed cells.
        decimal_mark: "." or ",".
        file_name: The name of the table's file, if it is text.
    """

    names: CellValues
    values: np.ndarray
    is_non_numeric: np.ndarray
    get_column: Callable[[int], CellValues]
    decimal_mark: str
    file_name: str = ""


@dataclass(frozen=True)
class ColumnRoles:
    """How the columns of a table map to a matrix.

    Attributes:
        id_column: The index of the column with the row IDs, if there is one.
        value_columns: The indices of the columns with the matrix's values.
        labels: For each value column, its sample ID, or its site ID if `is_transposed`.
        is_transposed: Whether the table's rows are samples.
        decimal_mark: "." or ",".
        diagnostics: The columns that were excluded or renamed.
        locus_columns: The coordinates that name the rows of a table without IDs.
        annotation_names: The names of the columns that are not values, if the rows are sites.
    """

    id_column: int | None
    value_columns: np.ndarray
    labels: pd.Index
    is_transposed: bool
    decimal_mark: str
    diagnostics: tuple[Diagnostic, ...]
    locus_columns: CoordinateColumns | None = None
    annotation_names: tuple[str, ...] = ()

    @property
    def label_columns(self) -> list[int]:
        """The indices of the columns that `build_row_ids` needs."""
        if self.locus_columns is not None:
            return [self.locus_columns.chromosome, self.locus_columns.position]
        return [] if self.id_column is None else [self.id_column]

    def build_row_ids(self, labels: Sequence[CellValues]) -> CellValues:
        """Return the row IDs, given the cells of `label_columns`."""
        if self.locus_columns is None:
            return labels[0]
        positions = parse_positions(normalize_strings(labels[1])) + self.locus_columns.offset
        return format_locus_ids(labels[0], positions)

    def build_axes(self, row_ids: CellValues) -> tuple[pd.Index, pd.Index]:
        """Return the matrix's site and sample IDs, given the IDs of all rows of the table."""
        index = (
            build_id_index(row_ids, "sample") if self.is_transposed else build_site_index(row_ids)
        )
        if match_pattern(index[-1:], _SUMMARY_ROW_PATTERN).any():
            raise InputError(f"The last row, {index[-1]!r}, is a summary of the others. Delete it.")
        return (self.labels, index) if self.is_transposed else (index, self.labels)

    def attach_diagnostics(self, matrix: Matrix) -> Matrix:
        """Log the diagnostics, set them as the notes of `matrix`, and return it."""
        for diagnostic in self.diagnostics:
            logger.warning(diagnostic)
        matrix.notes = self.diagnostics
        matrix.annotation_names = self.annotation_names
        return matrix

    def parse_values(
        self, cells: CellValues, row_ids: CellValues, column_slice: slice = slice(None)
    ) -> np.ndarray:
        """Parse the row-major `cells` of `value_columns[column_slice]` into a 2-D array.

        Raises:
            InputError: If a cell is not numeric. The message names its row and column.
        """
        labels = self.labels[column_slice]
        values, is_non_numeric = parse_numbers(cells, self.decimal_mark, allow_percent=True)
        if is_non_numeric.any():
            first_invalid = int(is_non_numeric.argmax())
            row, column = divmod(first_invalid, len(labels))
            raise InputError(
                f"{str(cells[first_invalid])[:40]!r} is not a number (row {str(row_ids[row])!r}, "
                f"column {labels[column]!r}). Correct it, or write NA for a missing value."
            )
        return values.reshape(-1, len(labels))


@dataclass(frozen=True)
class _ColumnFeatures:
    """Features of each column, computed from its name and first rows.

    Attributes:
        is_identified: The name is a known sample ID, or one of a majority of probe IDs.
        is_integer_annotation: The cells are integers that are not matrix values, like positions.
    """

    names: np.ndarray
    magnitudes: np.ndarray
    value_ranges: np.ndarray
    is_identified: np.ndarray
    has_non_integers: np.ndarray
    is_text: np.ndarray
    is_integer_annotation: np.ndarray
    is_unnamed: np.ndarray


def detect_column_roles(preview: TablePreview, hints: MatrixHints) -> ColumnRoles:
    """Classify the columns of a table by their names and first rows.

    Raises:
        InputError: If no column can contain betas, or sample IDs are duplicated.
    """
    features = _compute_column_features(preview, hints)
    names = features.names
    is_identified = features.is_identified
    id_column, transposed = _detect_id_column(preview, features, hints.samples)
    # These columns are excluded without a diagnostic.
    is_ignored = features.is_unnamed & ~features.has_non_integers & ~is_identified
    locus_columns = None if transposed else _find_locus_columns(preview, names, id_column)
    if locus_columns is not None:
        id_column = locus_columns.chromosome
        ends = [] if locus_columns.end is None else [locus_columns.end]
        is_ignored[[locus_columns.position, *ends]] = True
    if id_column is not None:
        is_ignored[id_column] = True
    is_annotation = match_pattern(names, _ANNOTATION_PATTERN) & ~features.has_non_integers
    is_annotation |= match_pattern(names, _STATISTIC_PATTERN)
    is_numeric = ~is_ignored & (is_identified | ~(is_annotation | features.is_text))
    is_auxiliary = match_pattern(names, _P_VALUE_PATTERN) | features.is_integer_annotation
    is_candidate = is_numeric & (is_identified | ~is_auxiliary)

    if not transposed:
        is_candidate &= ~_find_sparse_annotations(preview, features, is_candidate)

    diagnostics = [] if locus_columns is None else list(locus_columns.notes)
    if not transposed and measures.beta_suffix_marks_samples(
        names[is_candidate], preview.values[:, is_candidate], hints.samples
    ):
        is_kept = is_candidate & measures.has_beta_suffix(names)
        labels = measures.strip_beta_suffixes(names[is_kept])
    else:
        is_kept = _select_by_value_range(features, is_numeric, is_candidate, transposed, hints)
        labels = names[is_kept]
        has_other_measures = (is_numeric & ~is_kept).sum() >= is_kept.sum()
        if has_other_measures or match_pattern(labels, "(?i)beta").all():
            sample_ids = measures.extract_sample_ids(labels, hints.samples)
            if sample_ids is not None:
                diagnostics.append(_describe_extracted_ids(labels))
                labels = sample_ids
    if len(excluded_names := names[~is_kept & ~is_ignored]):
        diagnostics.append(_describe_excluded_columns(excluded_names))
    return ColumnRoles(
        id_column=id_column,
        value_columns=np.flatnonzero(is_kept),
        labels=build_site_index(labels) if transposed else build_id_index(labels, "sample"),
        is_transposed=transposed,
        decimal_mark=preview.decimal_mark,
        diagnostics=tuple(diagnostics),
        locus_columns=locus_columns,
        annotation_names=() if transposed else tuple(names[~is_kept]),
    )


def find_blank_rows(ids: pa.Array, values: np.ndarray) -> np.ndarray:
    """Return a mask of the rows that have neither an ID nor a value."""
    is_blank = ~match_pattern(ids, r"\S")
    is_blank[is_blank] = np.isnan(values[is_blank]).all(axis=1)
    return is_blank


def _find_locus_columns(
    preview: TablePreview, names: np.ndarray, id_column: int | None
) -> CoordinateColumns | None:
    """Return the coordinate columns, if the table has no other column that identifies its rows."""
    leading_names = names[:_MAX_ID_CANDIDATES].tolist()
    builds = find_coordinate_columns(leading_names, preview.get_column, preview.file_name)
    if not builds:
        return None
    columns = builds[0]
    if id_column is None or id_column in (columns.chromosome, columns.position, columns.end):
        return columns
    ids = normalize_strings(preview.get_column(id_column))
    is_unique = is_probe_like(ids) or len(ids.unique()) == len(ids)
    return None if is_unique and not is_row_number_column(names[id_column], ids) else columns


def _find_sparse_annotations(
    preview: TablePreview, features: _ColumnFeatures, is_candidate: np.ndarray
) -> np.ndarray:
    """Return a mask of the mostly empty columns beside the samples, such as an allele frequency.

    A sample that is mostly missing differs from those by its name, which has the others' form.
    """
    is_annotation = np.zeros(len(is_candidate), bool)
    if not is_candidate.any():
        return is_annotation
    value_counts = np.isfinite(preview.values).sum(axis=0)
    min_count = np.quantile(value_counts[is_candidate], 0.75, method="higher") / 2
    is_sample = is_candidate & (features.is_identified | (value_counts >= min_count))
    first, last = np.flatnonzero(is_sample)[[0, -1]]
    is_annotation = is_candidate & ~is_sample
    is_annotation[first:last] = False
    is_annotation[last:] &= value_counts[last:] > 0  # a failed array has no value
    if is_annotation.any():
        sample_forms = set(map(_get_name_form, features.names[is_sample]))
        forms = map(_get_name_form, features.names[is_annotation])
        is_annotation[is_annotation] = [form not in sample_forms for form in forms]
    return is_annotation


def _get_name_form(name: str) -> str:
    """Reduce a name to its runs of letters and digits: "a0" for both P001 and Ctrl12."""
    return re.sub(r"\d+", "0", re.sub(r"[^\W\d_]+", "a", name))


def _describe_extracted_ids(column_names: np.ndarray) -> Diagnostic:
    return Diagnostic(
        "sample_ids_extracted",
        "Extracted the sample IDs from longer column names",
        SampleIds(column_names, text=f": {format_name_list(column_names, 2)}"),
        ".",
        item_count=len(column_names),
    )


def _describe_excluded_columns(column_names: np.ndarray) -> Diagnostic:
    return Diagnostic(
        "non_sample_columns_excluded",
        f"Excluded {len(column_names):,} columns that are not samples",
        SampleIds(column_names),  # a name such as "S1 Detection Pval" contains a sample ID
        ".",
        item_count=len(column_names),
    )


def _compute_column_features(preview: TablePreview, hints: MatrixHints) -> _ColumnFeatures:
    names = normalize_strings(preview.names)
    values = np.where(np.isfinite(preview.values), preview.values, np.nan)
    non_integer_counts = np.count_nonzero(values % 1 > 0, axis=0)
    text_counts = preview.is_non_numeric.sum(axis=0)
    magnitudes = measures.compute_magnitudes(values)
    value_ranges = measures.classify_magnitudes(magnitudes)
    is_probe = match_pattern(names, PROBE_ID_PATTERN) & is_probe_like(names)
    max_value = 2 if hints.whole_numbers else 1
    is_integer = (np.abs(values) > max_value).any(axis=0) & (non_integer_counts == 0)
    # If most columns are integers, they are the matrix's values: counts, or rounded percentages.
    are_integers_annotations = (
        hints.whole_numbers
        or (
            is_integer.sum() <= _MAX_INTEGER_ANNOTATIONS
            and (value_ranges == ValueRange.BETAS).any()
        )
        or is_integer.sum() <= np.count_nonzero(non_integer_counts)
    )
    return _ColumnFeatures(
        names=names.to_numpy(zero_copy_only=False),
        magnitudes=magnitudes,
        value_ranges=value_ranges,
        is_identified=match_known_ids(names, hints.samples) | is_probe,
        has_non_integers=non_integer_counts > 0,
        is_text=(text_counts > 0) & (non_integer_counts <= 0.1 * text_counts),
        is_integer_annotation=is_integer & are_integers_annotations,
        is_unnamed=match_pattern(names, UNNAMED_COLUMN_PATTERN),
    )


def _detect_id_column(
    preview: TablePreview, features: _ColumnFeatures, known_samples: pd.Index | None
) -> tuple[int | None, bool]:
    """Return the index of the column with the row IDs, and whether they are sample IDs."""
    is_first = np.arange(len(features.names)) == 0
    has_id_name = features.is_unnamed | match_pattern(features.names, ID_COLUMN_PATTERN)
    has_id_name &= is_first | ~features.has_non_integers
    is_candidate = features.is_text | features.is_integer_annotation | has_id_name
    candidates = np.flatnonzero(is_candidate & ~features.is_identified)[:_MAX_ID_CANDIDATES]
    # `find_id_column` favours its first column, so column 0 is always passed, if only as empty.
    cells_by_column = {0: [], **{index: preview.get_column(index) for index in candidates.tolist()}}
    column_indices = list(cells_by_column)
    names = features.names[column_indices].tolist()
    columns = list(cells_by_column.values())
    best = find_id_column(names, columns, known_samples)
    row_ids = [] if best is None else to_strings(columns[best])
    transposed = is_transposed(row_ids, features.names, known_samples)
    if not transposed:
        best = find_id_column(names, columns, None)
    return None if best is None else column_indices[best], transposed


def _select_by_value_range(
    features: _ColumnFeatures,
    is_numeric: np.ndarray,
    is_candidate: np.ndarray,
    transposed: bool,
    hints: MatrixHints,
) -> np.ndarray:
    """Return `is_candidate` without the columns of raw signals and of secondary measures."""
    names = features.names
    value_ranges = features.value_ranges
    is_identified = features.is_identified
    is_signal = is_numeric & (value_ranges == ValueRange.SIGNALS) & ~is_identified
    is_excluded = is_signal & match_pattern(names, _SIGNAL_PATTERN)
    if not (transposed or hints.whole_numbers):
        has_values = is_numeric & (value_ranges != ValueRange.EMPTY)
        is_excluded[has_values] |= measures.find_secondary_measures(
            names[has_values], features.magnitudes[has_values]
        )
    if transposed and is_identified.any() and ValueRange.WIDE not in value_ranges[is_identified]:
        # Covariates, such as age or BMI, beside the probes.
        is_excluded |= np.isin(value_ranges, (ValueRange.WIDE, ValueRange.SIGNALS))
    is_kept = is_candidate & (is_identified | ~is_excluded)
    may_be_betas = is_identified | (features.has_non_integers & (value_ranges < ValueRange.SIGNALS))
    if (is_kept & may_be_betas).any():
        return is_kept
    # Only large values and auxiliary measures remain. If nothing marks them as raw signals, they
    # may be valid data on an unbounded scale.
    if is_signal.any() and is_excluded.any():
        raise InputError(
            f"The columns contain raw signals ({format_name_list(names[is_signal], 2)}), not "
            "betas. Compute betas as methylated / (methylated + unmethylated + 100), or with minfi "
            "or SeSAMe."
        )
    if not is_kept.any():
        raise InputError(
            f"No column contains betas. The columns are {format_name_list(names, 10)}."
        )
    return is_kept
