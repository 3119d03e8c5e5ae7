"""Arrays and DataFrames, including those that were loaded from R and Excel files."""

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import to_strings
from jaxtca.io.detect.column_roles import (
    NO_IDS_MESSAGE,
    MatrixHints,
    detect_column_roles,
    find_blank_rows,
)
from jaxtca.io.detect.frame_values import (
    build_frame_preview,
    find_numeric_columns,
    get_preview_row_count,
    parse_frame_values,
)
from jaxtca.io.detect.header import merge_second_header
from jaxtca.io.detect.ids import build_positional_ids
from jaxtca.io.detect.table_index import move_index_to_columns
from jaxtca.io.matrix import ArrayMatrix, Matrix, as_floats, as_slice


def wrap_array(source: object) -> Matrix:
    """Wrap an unlabelled sites × samples array."""
    values = convert_to_float_array(source)
    return ArrayMatrix(values, *build_positional_ids(values.shape), labelled=False)


def convert_to_float_array(source: object) -> np.ndarray:
    """Convert a dense or sparse array-like to floats, or raise `InputError`."""
    try:
        values = source.toarray() if hasattr(source, "toarray") else np.asanyarray(source)
        if values.dtype.kind in "cmM":
            raise TypeError(f"their dtype is {values.dtype}")
        return as_floats(values)
    except (TypeError, ValueError) as error:
        raise InputError(f"The betas must be a matrix of numbers or a path: {error}.") from error


def wrap_frame(table: pd.DataFrame, hints: MatrixHints, *, require_ids: bool = False) -> Matrix:
    """Wrap the columns of `table` that contain betas, without a copy if possible.

    Args:
        table: Sites × samples or samples × sites. The row IDs are in its index or in a column.
        hints: See `open_matrix`.
        require_ids: Whether a default index is an error, instead of serving as IDs.
    """
    if isinstance(table.columns, pd.MultiIndex):
        raise InputError(f"The betas' columns have {table.columns.nlevels} levels. Keep one.")
    if table.empty:
        raise InputError(f"The betas are empty: {table.shape[0]} × {table.shape[1]}.")
    table = _apply_second_header(table)
    first_rows = move_index_to_columns(table.iloc[: get_preview_row_count(table.shape[1])])
    level_count = first_rows.shape[1] - table.shape[1]
    # An index contains labels, whatever its name and dtype.
    first_rows = first_rows.set_axis([""] * level_count + list(table.columns), axis=1)
    _format_float_levels(first_rows, level_count)
    roles = detect_column_roles(build_frame_preview(first_rows), hints)
    if require_ids and (roles.id_column is None or isinstance(table.columns, pd.RangeIndex)):
        raise InputError(NO_IDS_MESSAGE)
    labels = [
        table.index.get_level_values(index)
        if index < level_count
        else pd.Index(table.iloc[:, index - level_count])
        for index in roles.label_columns
    ]
    row_ids = roles.build_row_ids(labels) if labels else table.index
    value_table = table.iloc[:, as_slice(roles.value_columns - level_count)]
    values = parse_frame_values(value_table, roles, row_ids)
    if require_ids:
        text_ids = row_ids = to_strings(row_ids)
        if (is_blank := find_blank_rows(text_ids, values)).any():
            row_ids, values = text_ids.filter(~is_blank), values[~is_blank]
    matrix = ArrayMatrix(values.T if roles.is_transposed else values, *roles.build_axes(row_ids))
    return roles.attach_diagnostics(matrix)


def _apply_second_header(table: pd.DataFrame) -> pd.DataFrame:
    """Merge the first row into the column names if it is a second header, as in TCGA files."""
    if find_numeric_columns(table).any():
        return table
    first_rows = move_index_to_columns(table.iloc[:10])
    level_count = first_rows.shape[1] - table.shape[1]
    text_rows = [to_strings(row).to_pylist() for row in first_rows.to_numpy(object)]
    names = merge_second_header(to_strings(first_rows.columns).to_pylist(), text_rows)
    return table if names is None else table.iloc[1:].set_axis(names[level_count:], axis=1)


def _format_float_levels(first_rows: pd.DataFrame, level_count: int) -> None:
    """Convert float index levels to non-numeric text in place, so they are not taken for betas."""
    for level in range(level_count):
        if first_rows.dtypes.iloc[level].kind == "f":
            first_rows.isetitem(level, [f"#{value}" for value in first_rows.iloc[:, level]])
