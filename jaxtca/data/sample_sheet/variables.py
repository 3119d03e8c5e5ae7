"""Infer whether a sheet column holds numbers, dates or categories, and its missing values.

`read_variable` infers this from the values, whatever the file format, and expresses it in the
column's dtype. `prepare_for_encoding` then follows the dtype.
"""

import numpy as np
import pandas as pd

from jaxtca.data.aliases import MissingCodes
from jaxtca.data.sample_sheet.dates import parse_dates
from jaxtca.data.sample_sheet.missing_codes import (
    get_declared_codes,
    mask_codes,
    validate_no_missing_codes,
)
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.detect import cell_values
from jaxtca.messages import format_name_list

# Far above the number of chips or families in a cohort that a design can adjust for.
_MAX_LEVELS = 1000
# NumPy's kinds of booleans, numbers, durations and dates.
_NON_TEXT_KINDS = "biufmM"


def read_variable(
    column: pd.Series, missing_codes: MissingCodes, *, is_declared_categorical: bool = False
) -> pd.Series:
    """Return the column as numbers, dates or text, with NaN for missing values.

    Ambiguous values raise `InputError`, unless the column is declared categorical with C(name).
    """
    declared_codes = get_declared_codes(missing_codes, column.name)
    column = mask_codes(column, declared_codes.codes)
    if _is_text(column):
        column = _parse_text_column(
            column, is_declared_categorical, keep_missing_words=declared_codes.is_complete
        )
    if not declared_codes.is_complete:
        validate_no_missing_codes(column)
    if is_declared_categorical or not _is_text(column):
        return column
    dates = parse_dates(column)
    if dates is not None:
        return dates
    _validate_text_levels(column)
    return column


def _is_text(column: pd.Series) -> bool:
    """Return whether the column holds text, or objects such as dates that are parsed as text."""
    if column.dtype.kind in _NON_TEXT_KINDS:
        return False
    inferred_type = pd.api.types.infer_dtype(column.dropna().to_numpy(object))
    return inferred_type not in ("boolean", "integer", "floating", "mixed-integer-float", "empty")


def _parse_text_column(
    column: pd.Series, is_declared_categorical: bool, keep_missing_words: bool
) -> pd.Series:
    """Infer the type as for a text file's column. A categorical keeps its order of levels."""
    text = convert_to_text(column)
    values = cell_values.infer_column_types(text.to_frame("values"))["values"].rename(column.name)
    is_factor = isinstance(column.dtype, pd.CategoricalDtype)
    # Two levels give the same model as two numbers, and one of them can be the reference.
    if (
        values.dtype.kind in "iuf"
        and values.nunique() > 2
        and not (is_declared_categorical or is_factor)
    ):
        return values
    text = text if keep_missing_words else text.where(values.notna())
    if is_factor:
        levels = convert_to_text(column.cat.categories.to_series()).dropna().unique()
        return text.astype(pd.CategoricalDtype(levels)).cat.remove_unused_categories()
    return text


def _validate_text_levels(column: pd.Series) -> None:
    cell_values.validate_unmixed_column(column)
    levels = pd.Index(column.dropna().astype(str).unique())
    normalized_levels = levels.str.normalize("NFKC").str.casefold().str.rstrip(".")
    normalized_levels = normalized_levels.str.replace(r"[\s_-]+(?=[^\W\d])", " ", regex=True)
    if len(similar_levels := levels[normalized_levels.duplicated(keep=False)]):
        raise InputError(
            f"{column.name!r} has levels that differ in case or punctuation: "
            f"{format_name_list(similar_levels)}. Correct the sheet, or write C({column.name}) if "
            "these really are its categories."
        )


def convert_to_text(column: pd.Series) -> pd.Series:
    """Return trimmed text, with integers and dates formatted as in a file."""
    text = cell_values.normalize_strings(
        column.astype(object).where(column.notna(), None)
    ).to_pylist()
    return pd.Series([word or np.nan for word in text], column.index, object, column.name)


def normalize_levels(column: pd.Series) -> pd.Series:
    """Convert a complete column so that its levels have the same names from every file format."""
    if column.dtype.kind == "M":
        return convert_to_text(column)
    if column.dtype.kind == "f" and (column % 1 == 0).all() and column.abs().max() < 2**63:
        return column.astype(np.int64)
    return column


def read_variable_like(
    column: pd.Series, model_column: pd.Series, missing_codes: MissingCodes
) -> pd.Series:
    """Read a column of new samples with the type of the model's column."""
    if _is_text(model_column):
        return convert_to_text(read_variable(column, missing_codes, is_declared_categorical=True))
    column = read_variable(column, missing_codes)
    if not _is_text(column):
        return column
    numbers = pd.to_numeric(column.astype(object), errors="coerce")
    if len(text_values := column[numbers.isna() & column.notna()].unique()):
        raise InputError(
            f"{column.name!r} holds no text in the model, but here {format_name_list(text_values)}."
        )
    return numbers


def prepare_for_encoding(column: pd.Series, categorical: bool = False) -> pd.Series:
    """Return the column as floats or categories. A date becomes days since 1970."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.cat.remove_unused_categories()
    if column.dtype.kind not in _NON_TEXT_KINDS:
        column = column.where(~is_missing(column)).infer_objects()
    if column.dtype.kind == "M":
        column = column - pd.Timestamp(0, tz=column.dt.tz)
    if column.dtype.kind == "m":
        column = column / pd.Timedelta(days=1)
    is_number = column.dtype.kind in "biuf" or pd.api.types.infer_dtype(column) == "boolean"
    if is_number and not categorical:
        return column.astype(float)
    if not is_number:
        column = column.map(lambda value: str(value).strip(), na_action="ignore")
    if column.nunique() > _MAX_LEVELS:
        raise InputError(
            f"{column.name!r} has {column.nunique():,} levels; the limit is {_MAX_LEVELS}."
        )
    return column.astype("category")


def describe_variable(column: pd.Series, categorical: bool) -> str:
    """Describe how a complete column was read, so that the user can check it."""
    encoded = prepare_for_encoding(column, categorical)
    if isinstance(encoded.dtype, pd.CategoricalDtype):
        levels = encoded.cat.categories
        # Levels that few samples share may be IDs, which do not belong in a log.
        listed_levels = (
            f" ({format_name_list(levels, 4)})" if len(levels) <= np.sqrt(len(column)) else ""
        )
        return f"{column.name!r} as {len(levels):,} categories{listed_levels}"
    if column.dtype.kind == "M":
        return f"{column.name!r} as dates, with one slope a day"
    return f"{column.name!r} as a number from {encoded.min():.6g} to {encoded.max():.6g}"


def is_missing(column: pd.Series) -> pd.Series:
    """Return the mask of the values that are NaN or blank text."""
    if column.dtype.kind in _NON_TEXT_KINDS:
        return column.isna()
    return column.isna() | (column.astype(str).str.strip() == "")


def find_complete_rows(
    table: pd.DataFrame, description: str, diagnostics: Diagnostics
) -> np.ndarray:
    """Return the mask of the rows without missing values, and report the other samples."""
    missing_mask = pd.DataFrame(
        {c: is_missing(table[c]) for c in table.columns}, table.index, dtype=bool
    )
    is_incomplete = missing_mask.any(axis=1).to_numpy()
    columns = format_name_list(table.columns[missing_mask.any()])
    if is_incomplete.all():
        raise InputError(f"Every sample has missing {description} ({columns}).")
    diagnostics.record_excluded_samples(
        "samples_with_missing_values",
        table.index[is_incomplete],
        f"with missing {description} ({columns})",
    )
    return ~is_incomplete
