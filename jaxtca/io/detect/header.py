"""Detect the header among the first rows of a table, and derive the column names."""

import re
from collections import Counter
from pathlib import PurePath
from statistics import median_high

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import (
    match_pattern,
    normalize_strings,
    parse_numbers,
    unescape_formulas,
)
from jaxtca.io.detect.ids import (
    ID_COLUMN_PATTERN,
    LOOSE_ID_COLUMN_PATTERN,
    is_probe_like,
    is_row_number_column,
)
from jaxtca.messages import format_name_list

type TextRows = list[list[str]]

_MAX_TITLE_ROWS = 50
_PREVIEW_COLUMNS = 100
# The columns of formats that have no header, by extension and number of fields.
_PLINK_COLUMNS = {
    (".bim", 6): ["chromosome", "ID", "cM", "position", "A1", "A2"],
    (".bim", 5): ["chromosome", "ID", "position", "A1", "A2"],
    (".map", 4): ["chromosome", "ID", "cM", "position"],
    (".map", 3): ["chromosome", "ID", "position"],
}
_BED_COLUMNS = ["chrom", "start", "end", "name"]
_BED_RECORD = re.compile(r"(chr\w+|\d\d?|[XYM]|MT) \d+ \d+")


def is_blank(row: list[str]) -> bool:
    """Return whether every cell of `row` is empty or whitespace."""
    return not any(cell.strip() for cell in row)


def canonicalize_column_name(name: object) -> str:
    """Reduce a column name to its lowercase letters and digits, for comparison with aliases."""
    return re.sub(r"[\W_]", "", str(name).lower())


def find_header(rows: TextRows) -> tuple[int, list[str]]:
    """Return the index of the header in `rows`, and a name for each column.

    Raises:
        InputError: If there is no header or no data, or they have different numbers of fields.
    """
    row_indices = [index for index, row in enumerate(rows) if not is_blank(row)]
    candidates = [rows[index] for index in row_indices[: 2 * _MAX_TITLE_ROWS]]
    if not candidates:
        raise InputError("There is no table.")
    non_empty_cells = [list(filter(str.strip, row)) for row in candidates]
    typical_count = median_high(map(len, non_empty_cells))
    min_count = min(typical_count - 1, 0.75 * typical_count)
    best = next(index for index, cells in enumerate(non_empty_cells) if len(cells) >= min_count)
    # A title or a row of group names can have nearly as many cells as the header below it.
    for index in range(best + 1, min(best + _MAX_TITLE_ROWS, len(candidates))):
        if _is_better_header(candidates[index], candidates[best], candidates[-1]):
            best = index
        elif len(non_empty_cells[index]) > 2:
            break
    # A row of measure names has more cells than the row of sample IDs above it, which is the
    # header. `merge_second_header` combines the two.
    follows_full_row = best > 0 and len(non_empty_cells[best - 1]) > 2
    if follows_full_row and _has_only_repeated_names(candidates[best]):
        best -= 1
    header = candidates[best]
    body = candidates[best + 1 :]
    if not body:
        raise InputError(
            f"There are no rows below the header ({format_name_list(non_empty_cells[best], 3)})."
        )
    if match_pattern(non_empty_cells[best], r"^\s*-?0[.,]\d+").mean() >= 0.5:
        raise InputError(
            f"The header is missing: the table starts with {format_name_list(header, 3)}."
        )
    names = unescape_formulas(normalize_strings(header)).to_pylist()
    return row_indices[best], _align_header(names, body)


def find_implied_header(rows: TextRows, file_name: str) -> tuple[int, list[str]] | None:
    """Return the result of `find_header` for a BED, .bim or .map file that has no header.

    The index is that of the row before the first record. Columns without a standard name get "".
    """
    # BED allows comments and browser settings before the records.
    records = (
        (index, row)
        for index, row in enumerate(rows)
        if not is_blank(row) and not re.match(r"#|(track|browser)\b", row[0])
    )
    index, row = next(records, (0, []))
    if index and len(rows[index - 1]) == len(row) and not is_blank(rows[index - 1][1:]):
        return None  # a header that starts with "#"
    for (extension, field_count), names in _PLINK_COLUMNS.items():
        is_match = extension in PurePath(file_name).suffixes and len(row) == field_count
        if is_match and row[names.index("position")][:1].isdecimal():
            return index - 1, names
    if not _BED_RECORD.fullmatch(" ".join(row[:3])):
        return None
    start, end = int(row[1]), int(row[2])
    # Under another extension, only an interval as short as a CpG is distinct from sample numbers.
    if ".bed" in PurePath(file_name).suffixes or 0 <= end - start <= 2 < start:
        return index - 1, (_BED_COLUMNS + [""] * len(row))[: len(row)]
    return None


def merge_second_header(names: list[str], rows: TextRows) -> list[str] | None:
    """Return a matrix's column names if `rows[0]` is a second header row, else None.

    A second header row has text where all other rows have numbers. It gives each column's measure,
    as in TCGA files, which is appended to `names`; or a unit or group, which is ignored.
    """
    if len(rows) < 2 or is_probe_like(rows[0][:1]):
        return None
    values, is_text = parse_numbers(rows[0], ",")
    if np.isfinite(values[1:]).any():
        return None
    measures = normalize_strings(rows[0]).to_pylist()
    is_numeric_column = np.any([_is_finite_number(row) for row in rows[1:10]], axis=0)
    is_text_above_numbers = is_text[1:][is_numeric_column[1:] & match_pattern(measures, ".")[1:]]
    if not (len(is_text_above_numbers) and is_text_above_numbers.all()):
        return None
    # A name also applies to the unnamed columns after it, as in merged cells.
    samples = pd.Series([name or None for name in names]).ffill().fillna("").tolist()
    has_repeated_samples = len(set(samples)) < len(samples)
    if not has_repeated_samples and not match_pattern(measures, "(?i)beta.?value").any():
        return names
    pairs = zip(samples[1:], measures[1:], strict=True)
    return names[:1] + [f"{sample}.{measure}" if measure else "" for sample, measure in pairs]


def _is_finite_number(cells: list[str]) -> np.ndarray:
    return np.isfinite(parse_numbers(cells, ",").values)


def _has_only_repeated_names(row: list[str]) -> bool:
    """Return whether each name after the first occurs more than once, unlike a sample ID."""
    counts = Counter(filter(str.strip, row[1:]))
    return bool(counts) and min(counts.values()) > 1


def _is_better_header(row: list[str], current_header: list[str], data_row: list[str]) -> bool:
    """Return whether `row` has more names than `current_header`, and text above the numbers."""
    current_name_count = _count_distinct_names(current_header)
    if _count_distinct_names(row) <= current_name_count:
        return False
    if _starts_with_id_name(row):
        return True
    # R and pandas write headers that name every column except the first.
    lacks_first_name = len(current_header) < len(row) or not current_header[0].strip()
    if lacks_first_name and current_name_count == len(row[:_PREVIEW_COLUMNS]) - 1 > 1:
        return False
    column_count = min(len(row), len(data_row), _PREVIEW_COLUMNS)
    is_numeric_column = _is_finite_number(data_row[:column_count])
    return bool(
        is_numeric_column.any()
        and parse_numbers(row[:column_count], ",").is_non_numeric[is_numeric_column].all()
    )


def _count_distinct_names(row: list[str]) -> int:
    return len({cell.strip() for cell in row[:_PREVIEW_COLUMNS]} - {""})


def _starts_with_id_name(row: list[str]) -> bool:
    return bool(match_pattern(normalize_strings(row[:1]), ID_COLUMN_PATTERN)[0])


def _align_header(header: list[str], body: TextRows) -> list[str]:
    """Pad or trim `header` to the most frequent length of the rows in `body`."""
    column_count = Counter(map(len, body)).most_common(1)[0][0]
    if len(header) >= column_count:
        while len(header) > column_count and not header[-1]:
            header.pop()
        return header
    body = [row for row in body if len(row) == column_count]
    extra_count = column_count - len(header)
    are_extra_fields_empty = all(is_blank(row[len(header) :]) for row in body)
    includes_id_column = (
        not header[0]
        or _starts_with_id_name(header)
        or match_pattern(header[:1], LOOSE_ID_COLUMN_PATTERN)[0]
    )
    if are_extra_fields_empty and (includes_id_column or extra_count > 1):
        return header + [""] * extra_count
    if extra_count == 1 and not are_extra_fields_empty:
        # R omits the column of row names from the header. But if the header starts with an ID
        # column, and shifting it would put numbers in that column, the rows have an extra field.
        has_extra_field = (
            _starts_with_id_name(header)
            and _is_finite_number([row[1] for row in body]).all()
            and not is_row_number_column("", [row[0] for row in body])
        )
        if not has_extra_field:
            return ["", *header]
    raise InputError(
        f"The header has {len(header):,} fields ({format_name_list(header, 3)}), but the rows have "
        f"{column_count:,} ({format_name_list(body[0], 3)}). Give each column a name. With decimal "
        "commas, separate the fields by semicolons or tabs."
    )
