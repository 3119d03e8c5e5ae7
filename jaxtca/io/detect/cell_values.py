"""Parse the cells of a table as numbers, booleans, missing values or text."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.extensions import ExtensionArray

from jaxtca.errors import InputError
from jaxtca.messages import format_name_list

type CellValues = (
    Sequence[object]
    | np.ndarray
    | pd.Index
    | pd.Series
    | ExtensionArray
    | pa.Array
    | pa.ChunkedArray
)

_MISSING_TOKENS = (
    *("", "na", "n/a", "n.a.", "nan", "null", "<na>", ".", "?"),
    *("#n/a", "#div/0!", "#value!", "#num!", "#ref!", "#name?", "#null!", "#nv"),
)
# In a text column, the additional tokens are valid categories, as in "treatment: none".
_MISSING_NUMBER_TOKENS = (*_MISSING_TOKENS, "none", "missing", "unknown", "nd", "-", "--", "–", "—")

_NUMBER_PATTERN = r"(?i)^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_INTEGER_PATTERN = r"^-?\d{1,18}$"
_DECIMAL_COMMA_PATTERN = r"(?i)^[-+−]?\d*,\d+(e[-+]?\d+)? ?%?$"
_DECIMAL_POINT_PATTERN = r"^-?\d*\.\d+$"
_LOCALIZED_NUMBER_PATTERN = r"^[-+−]?\d+([.,'’\pZ]\d{3})*([.,]\d+)? ?%?$"
# In "1,234" and "1.234", the mark can be a decimal mark or a thousands separator.
_AMBIGUOUS_COMMA_PATTERN = r"^[-+]?[1-9]\d{0,2},\d{3}$"
_AMBIGUOUS_POINT_PATTERN = r"^[-+]?[1-9]\d{0,2}\.\d{3}$"
_FORMULA_START_PATTERN = r"[=+\-@\t\r]"
_PREVIEW_ROWS = 1000


class ParsedNumbers(NamedTuple):
    """Cells parsed as numbers.

    Attributes:
        values: Floats, with NaN for missing and for non-numeric cells.
        is_non_numeric: Whether each cell is neither a number nor a token for a missing value.
    """

    values: np.ndarray
    is_non_numeric: np.ndarray


def to_strings(values: CellValues) -> pa.Array:
    """Convert any values to Arrow strings: a missing value to "", and 1.0 to "1"."""
    if isinstance(getattr(values, "dtype", None), pd.ArrowDtype):
        values = pa.array(values)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        text = values.cast(pa.large_string())
    elif pd.api.types.infer_dtype(values, skipna=True) == "string":
        text = pa.array(values, pa.large_string(), from_pandas=True)
    else:
        text = pa.array([_format_value(value) for value in values], pa.large_string())
    return (text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text).fill_null("")


def _format_value(value: object) -> str:
    if value is None or value is pd.NA or value != value:
        return ""
    if isinstance(value, float | np.floating) and -1e16 < float(value) < 1e16 and value % 1 == 0:
        return str(int(value))
    if hasattr(value, "isoformat"):
        return str(value).removesuffix(" 00:00:00")
    return value.decode() if isinstance(value, bytes) else str(value)


def normalize_strings(values: CellValues) -> pa.Array:
    """Convert values to Arrow strings in Unicode form NFC, without surrounding whitespace."""
    text = pc.utf8_trim_whitespace(to_strings(values))
    if pc.all(pc.string_is_ascii(text), min_count=0).as_py():
        return text
    return to_strings(pd.Series(text.to_pylist()).str.normalize("NFC").str.strip("\u200b\ufeff"))


def match_pattern(values: CellValues, pattern: str) -> np.ndarray:
    """Return a mask of the values whose text contains a match of the RE2 `pattern`."""
    return np.asarray(pc.match_substring_regex(to_strings(values), pattern))


def escape_formulas(text: pa.Array) -> pa.Array:
    """Prefix an apostrophe to each string that a spreadsheet would evaluate as a formula."""
    escaped = pc.replace_substring_regex(text, f"(?s)^('*{_FORMULA_START_PATTERN}.)", r"'\1")
    return pc.if_else(pc.match_substring_regex(text, _NUMBER_PATTERN), text, escaped)


def unescape_formulas(text: pa.Array) -> pa.Array:
    """Invert `escape_formulas`."""
    if not pc.any(pc.starts_with(text, "'")).as_py():
        return text
    return pc.replace_substring_regex(text, f"(?s)^'('*{_FORMULA_START_PATTERN}.)", r"\1")


def parse_numbers(
    cells: CellValues, decimal_mark: str = ".", *, allow_percent: bool = False
) -> ParsedNumbers:
    """Parse `cells` as floats. With `decimal_mark=","`, a decimal point is accepted too.

    With `allow_percent`, "45%" is 0.45.
    """
    text = to_strings(cells)
    if decimal_mark == ",":
        text = pc.replace_substring(text, ",", ".")
    # A cast is fast except for each cell that fails, so short missing tokens are excluded first.
    is_missing = np.asarray(pc.binary_length(text)) <= len("null")
    is_missing[is_missing] = _match_tokens(text.filter(is_missing), _MISSING_NUMBER_TOKENS)
    with suppress(pa.ArrowInvalid):
        if not is_missing.any():
            return ParsedNumbers(np.asarray(text.cast(pa.float64())), is_missing)
        values = np.full(len(text), np.nan)
        values[~is_missing] = text.filter(~is_missing).cast(pa.float64())
        return ParsedNumbers(values, np.zeros(len(text), bool))
    text = pc.replace_substring(pc.utf8_trim_whitespace(text), "−", "-")
    if allow_percent:
        text = pc.replace_substring_regex(text, r"(\d)\pZ?%$", r"\1e-2")
    is_number = pc.match_substring_regex(text, _NUMBER_PATTERN)
    values = pc.if_else(is_number, text, None).cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_valid = np.asarray(is_number) | _match_tokens(text, _MISSING_NUMBER_TOKENS)
    return ParsedNumbers(values, ~is_valid)


def detect_decimal_mark(cells: CellValues) -> str:
    """Return "," if more cells have an unambiguous decimal comma than a decimal point, else "."."""
    text = pc.utf8_trim_whitespace(to_strings(cells))
    is_unambiguous = ~match_pattern(text, f"{_AMBIGUOUS_COMMA_PATTERN}|{_AMBIGUOUS_POINT_PATTERN}")
    comma_count = (match_pattern(text, _DECIMAL_COMMA_PATTERN) & is_unambiguous).sum()
    point_count = (match_pattern(text, _DECIMAL_POINT_PATTERN) & is_unambiguous).sum()
    return "," if comma_count > point_count else "."


def infer_column_types(table: pd.DataFrame) -> pd.DataFrame:
    """Convert each text column of `table` that contains only numbers, or only TRUE and FALSE."""
    decimal_mark = detect_decimal_mark(table.iloc[:_PREVIEW_ROWS].to_numpy(object).ravel())
    columns = {}
    for name, column in table.items():
        text = normalize_strings(column)
        values = _parse_numeric_column(text, decimal_mark)
        columns[name] = _parse_text_column(text) if values is None else values
    return pd.DataFrame(columns, index=table.index)


def _parse_numeric_column(text: pa.Array, decimal_mark: str) -> np.ndarray | None:
    """Parse a column of integers, floats or percentages. Return None for any other column."""
    preview = text[:_PREVIEW_ROWS]
    is_long = len(text) > _PREVIEW_ROWS
    if is_long and parse_numbers(pc.utf8_rtrim(preview, "%"), ",").is_non_numeric.any():
        return None
    if all(match_pattern(cells, _INTEGER_PATTERN).all() for cells in (preview, text)):
        return np.array(text.cast(pa.int64()))
    is_percentage = np.asarray(pc.ends_with(text, "%"))
    text = pc.utf8_rtrim(text, "%") if is_percentage.any() else text
    if decimal_mark == ",":
        has_point = match_pattern(text, r"\.\d")
        if has_point.any() and match_pattern(text, _AMBIGUOUS_POINT_PATTERN)[has_point].all():
            return None  # in a table with decimal commas, 1.234 may mean 1234
    values, is_non_numeric = parse_numbers(text, decimal_mark)
    if is_non_numeric.any():
        values, is_non_numeric = parse_numbers(text, detect_decimal_mark(text))
    is_present = ~np.isnan(values)
    if is_non_numeric.any() or not (is_present.any() or _match_tokens(text, _MISSING_TOKENS).all()):
        return None
    if is_percentage.any():
        return values / 100 if is_percentage[is_present].all() else None
    return np.array(values)


def _parse_text_column(text: pa.Array) -> np.ndarray:
    """Return booleans if all cells are TRUE or FALSE, else strings. Missing values are NaN."""
    is_missing = _match_tokens(text, _MISSING_TOKENS)
    if not _match_tokens(text, ("true", "false"))[~is_missing].all():
        return np.where(is_missing, np.nan, unescape_formulas(text).to_numpy(zero_copy_only=False))
    booleans = _match_tokens(text, ("true",))
    return np.where(is_missing, np.nan, booleans.astype(object)) if is_missing.any() else booleans


def _match_tokens(text: pa.Array, lowercase_tokens: Iterable[str]) -> np.ndarray:
    return np.asarray(pc.is_in(pc.ascii_lower(text), pa.array(lowercase_tokens, text.type)))


def validate_unmixed_column(column: pd.Series) -> None:
    """Check that a text column is not a numeric one with a few cells that could not be parsed.

    Such a column would be treated as categorical. Call this only on columns that an analysis uses.

    Raises:
        InputError: If most cells are numbers, and some are text or have thousands separators.
    """
    if pd.api.types.is_numeric_dtype(column) or isinstance(column.dtype, pd.CategoricalDtype):
        return
    column = column.dropna()
    text = normalize_strings(column)
    is_number = match_pattern(text, f"{_LOCALIZED_NUMBER_PATTERN}|{_NUMBER_PATTERN}")
    if is_number.sum() <= len(column) / 2:
        return
    is_invalid = parse_numbers(text).is_non_numeric if is_number.all() else ~is_number
    if not is_invalid.any():
        is_invalid = match_pattern(text, _AMBIGUOUS_POINT_PATTERN)
        if match_pattern(text, r"\.").sum() != is_invalid.sum():
            return
    if is_invalid.any():
        raise InputError(
            f"The column {column.name!r} is numeric, but "
            f"{format_name_list(column.index[is_invalid], 3)} "
            f"{'has' if is_invalid.sum() == 1 else 'have'} "
            f"{format_name_list(column[is_invalid], 3)}. Write plain numbers without thousands "
            "separators, or leave those cells empty."
        )
