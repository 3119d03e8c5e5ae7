"""Preview and parse a DataFrame whose columns may be numbers or text."""

import numpy as np
import pandas as pd

from jaxtca.io.detect.cell_values import CellValues, detect_decimal_mark, parse_numbers
from jaxtca.io.detect.column_roles import ColumnRoles, TablePreview

_MAX_PREVIEW_ROWS = 200
_MAX_PREVIEW_CELLS = 1 << 21


def get_preview_row_count(column_count: int) -> int:
    """Return how many rows of a table with `column_count` columns to preview."""
    return max(min(_MAX_PREVIEW_ROWS, _MAX_PREVIEW_CELLS // column_count), 2)


def build_frame_preview(first_rows: pd.DataFrame) -> TablePreview:
    """Parse the first rows of a table, for `detect_column_roles`."""
    is_numeric = find_numeric_columns(first_rows)
    text_cells = first_rows.iloc[:, ~is_numeric].to_numpy(object)
    decimal_mark = detect_decimal_mark(text_cells.ravel())
    parsed = parse_numbers(text_cells.ravel(), decimal_mark, allow_percent=True)
    values = np.empty(first_rows.shape)
    values[:, is_numeric] = first_rows.iloc[:, is_numeric].to_numpy(np.float64, na_value=np.nan)
    values[:, ~is_numeric] = parsed.values.reshape(text_cells.shape)
    is_non_numeric = np.zeros(first_rows.shape, bool)
    is_non_numeric[:, ~is_numeric] = parsed.is_non_numeric.reshape(text_cells.shape)
    return TablePreview(
        names=first_rows.columns,
        values=values,
        is_non_numeric=is_non_numeric,
        get_column=lambda index: first_rows.iloc[:, index].array,
        decimal_mark=decimal_mark,
    )


def parse_frame_values(
    table: pd.DataFrame, roles: ColumnRoles, row_ids: CellValues, column_slice: slice = slice(None)
) -> np.ndarray:
    """Convert `table`, which has the columns `roles.value_columns[column_slice]`, to floats.

    Raises:
        InputError: If a cell is not numeric. The message names its entry in `row_ids`.
    """
    if set(table.dtypes) in ({np.dtype("float32")}, {np.dtype("float64")}):
        return table.to_numpy()
    is_numeric = find_numeric_columns(table)
    if is_numeric.all():
        return table.to_numpy(np.float64, na_value=np.nan)
    values = np.empty(table.shape, order="F")
    for index, label_index in enumerate(range(len(roles.labels))[column_slice]):
        column = table.iloc[:, index]
        if is_numeric[index]:
            values[:, index] = column.to_numpy(np.float64, na_value=np.nan)
        else:
            label_slice = slice(label_index, label_index + 1)
            values[:, [index]] = roles.parse_values(column.to_numpy(object), row_ids, label_slice)
    return values


def find_numeric_columns(table: pd.DataFrame) -> np.ndarray:
    """Return a mask of the columns with a float or integer dtype."""
    return np.array([dtype.kind in "fiu" for dtype in table.dtypes], bool)
