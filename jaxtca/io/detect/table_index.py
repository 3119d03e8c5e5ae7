"""Detect the ID column and the orientation of a table, and index the table by its IDs."""

import logging
import re

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import (
    CellValues,
    infer_column_types,
    match_pattern,
    normalize_strings,
    to_strings,
    unescape_formulas,
)
from jaxtca.io.detect.ids import (
    UNNAMED_COLUMN_PATTERN,
    build_id_index,
    build_site_index,
    find_id_column,
    is_probe_like,
    is_row_number_column,
    match_known_ids,
)
from jaxtca.messages import format_name_list

# Only this many rows without an ID are inspected for content, for the count in the warning.
_MAX_INSPECTED_ROWS = 1000
# The columns of a chip's barcode and of the position on it, in lowercase without separators.
_CHIP_POSITION_COLUMNS = (
    ("sentrixid", "sentrixposition"),
    ("sentrixbarcode", "sentrixposition"),
    ("sentrixbarcodea", "sentrixpositiona"),
    ("slide", "array"),
)

logger = logging.getLogger("jaxtca")


def move_index_to_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its index levels as the first columns, unless the index is a default."""
    index = table.index
    if isinstance(index, pd.RangeIndex) and index.name is None:
        return table
    level_names = ["" if name is None else name for name in index.names]
    # `reset_index` warns about fragmentation if each column is a block, as after `read_csv`.
    levels = index.to_frame(index=False).set_axis(level_names, axis=1)
    return pd.concat([levels, table.reset_index(drop=True)], axis=1)


def set_id_index(
    table: pd.DataFrame,
    known_ids: pd.Index | None,
    *,
    infer_types: bool = False,
    allow_replicates: bool = False,
) -> pd.DataFrame:
    """Index `table` by its IDs, transposing it if they are the column names.

    Args:
        table: Its index counts as a column.
        known_ids: IDs from another input. The column with the most of them becomes the index.
        infer_types: Whether the cells are unparsed text.
        allow_replicates: Whether replicate probes may share a CpG's name.

    Returns:
        The rows that have an ID. A table without an ID column gets a default index.

    Raises:
        InputError: If IDs are duplicated, or there are `known_ids` but no ID column.
    """
    table = move_index_to_columns(table)
    names = normalize_strings(table.columns).to_pylist()
    columns = [column.array for _, column in table.items()]
    chip_ids = _build_chip_position_ids(names, columns)
    id_column = find_id_column(names + ["barcode"] * len(chip_ids), columns + chip_ids, known_ids)
    if id_column is None:
        if known_ids is not None and not match_known_ids(names, known_ids).any():
            raise InputError(
                f"No column contains IDs such as {format_name_list(known_ids[:3])}. The columns "
                f"are {format_name_list(names, 10)}."
            )
        data = _select_data_columns(table, None, infer_types)
        return data.dropna(how="all").reset_index(drop=True)

    ids = normalize_strings((columns + chip_ids)[id_column])
    ids = unescape_formulas(ids) if infer_types else ids
    if not match_known_ids(ids, known_ids).any():
        if known_ids is not None:
            _validate_unrounded_barcodes(chip_ids)
        if _has_ids_in_header(names, ids, known_ids) and id_column < len(names):
            return set_id_index(
                _transpose_table(table, id_column),
                known_ids,
                infer_types=infer_types,
                allow_replicates=allow_replicates,
            )
    has_id = match_pattern(ids, ".")
    if is_probe_like(ids) or names[id_column : id_column + 1] == ["site"]:
        site_ids = ids.filter(has_id)
        index = build_site_index(site_ids) if allow_replicates else build_id_index(site_ids, "site")
    else:
        index = build_id_index(ids.filter(has_id), "sample")
    rows_without_id = np.flatnonzero(~has_id)[:_MAX_INSPECTED_ROWS]
    dropped_count = sum(match_pattern(table.iloc[row], r"\S").any() for row in rows_without_id)
    if dropped_count and known_ids is not None:
        logger.warning(f"Excluded {dropped_count:,} rows of a table that have no ID.")
    return _select_data_columns(table[has_id].set_axis(index), id_column, infer_types)


def build_sample_sheet(table: pd.DataFrame, samples: pd.Index) -> pd.DataFrame | None:
    """Index a table that has a row for each of `samples`. Return None if it has no columns."""
    return set_id_index(table.set_axis(samples), samples) if table.shape[1] else None


def _select_data_columns(
    table: pd.DataFrame, id_column: int | None, infer_types: bool
) -> pd.DataFrame:
    """Drop the ID column, unnamed empty columns, and the row numbers that R and pandas write."""
    names = normalize_strings(table.columns).to_pylist()
    kept_names = {}
    for index, is_unnamed in enumerate(match_pattern(names, UNNAMED_COLUMN_PATTERN)):
        cells = table.iloc[:, index].array
        is_empty = is_unnamed and not match_pattern(cells, r"\S").any()
        # After the ID column, a column named "X" or "index" contains data.
        is_leading = id_column is not None and (index < id_column or index == 0)
        is_row_numbers = is_leading and is_row_number_column(names[index], cells)
        if index != id_column and not is_empty and not is_row_numbers:
            kept_names[index] = names[index] or f"column {index + 1}"
    header = build_id_index(list(kept_names.values()), "column").rename(None)
    table = table.iloc[:, list(kept_names)].set_axis(header, axis=1)
    return infer_column_types(table) if infer_types else table


def _has_ids_in_header(names: list[str], row_ids: CellValues, known_ids: pd.Index | None) -> bool:
    if match_known_ids(names, known_ids).any():
        return True
    return is_probe_like(names[1:]) and not is_probe_like(row_ids)


def _transpose_table(table: pd.DataFrame, header_column: int) -> pd.DataFrame:
    transposed = table.iloc[:, np.arange(table.shape[1]) != header_column].T.infer_objects()
    header = table.iloc[:, header_column].to_numpy(object)
    return transposed.set_axis(header, axis=1).rename_axis("sample")


def _build_chip_position_ids(names: list[str], columns: list[CellValues]) -> list[list[str]]:
    """Derive candidate ID columns as array pipelines do: BARCODE_POSITION, or the IDAT basename."""
    columns_by_name = {
        re.sub(r"[ ._]", "", name.lower()): column
        for name, column in zip(names, columns, strict=True)
    }
    candidates = []
    for name_pair in _CHIP_POSITION_COLUMNS:
        if all(name in columns_by_name for name in name_pair):
            chips, positions = (
                normalize_strings(columns_by_name[name]).to_pylist() for name in name_pair
            )
            pairs = zip(chips, positions, strict=True)
            candidates.append(["_".join(pair) if all(pair) else "" for pair in pairs])
    if "basename" in columns_by_name:
        paths = to_strings(columns_by_name["basename"]).to_pylist()
        candidates.append([re.split(r"[/\\]", path)[-1] for path in paths])
    return candidates


def _validate_unrounded_barcodes(chip_ids: list[list[str]]) -> None:
    for column in chip_ids:
        is_rounded = match_pattern(column, r"(?i)^\d[.,]\d+e\+\d+_")
        if is_rounded.any():
            raise InputError(
                "A spreadsheet has rounded the chip barcodes, as in "
                f"{column[is_rounded.argmax()]!r}. Format that column as text and save the sheet "
                "again."
            )
