"""Detect and mask codes for missing values, such as −9, 999 or "unknown"."""

import re
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.data.aliases import MissingCodes, MissingCodeValues
from jaxtca.errors import InputError
from jaxtca.messages import Parameter, format_name_list

# As questionnaires, SPSS and PLINK write them: 9, 99, 98, 999.9, 888, −9, −99, −1.
_NUMERIC_CODE = re.compile(r"-?(9+[78]?|88+|77+)(\.9+)?|-[178]")
_TEXT_CODE = re.compile(
    r"(?i)\W*(|unk|unkn?own|missing|nd|n\.d|nk|refused|declined|no data|(don'?t|do not) know"
    r"|not[ _](available|known|recorded|reported|stated|specified|provided|collected)|99+)\W*|-9"
)
_SIGNS = re.compile(r"\W*[+<>]\W*")
# A value this many sds beyond a normal sample's extreme has a probability below 1e-6.
_MIN_OUTLIER_STD = 4


class DeclaredCodes(NamedTuple):
    """The codes that the user declared for one column, and whether there are no others."""

    codes: list[str | float]
    is_complete: bool


def get_declared_codes(missing_codes: MissingCodes, name: object) -> DeclaredCodes:
    """Return the codes of column `name`.

    A list applies to all columns. An entry for the column, or an empty list, is complete.
    """
    if missing_codes is None:
        return DeclaredCodes([], is_complete=False)
    if not isinstance(missing_codes, Mapping):
        codes = _convert_codes_to_list(missing_codes)
        return DeclaredCodes(codes, is_complete=not codes)
    entries = [codes for key, codes in missing_codes.items() if matches_column_name(key, name)]
    return DeclaredCodes(
        [code for entry in entries for code in _convert_codes_to_list(entry)], bool(entries)
    )


def matches_column_name(key: object, name: object) -> bool:
    return str(key).strip().casefold() == str(name).strip().casefold()


def _convert_codes_to_list(codes: MissingCodeValues) -> list[str | float]:
    code_array = np.array(list(codes) if isinstance(codes, set | frozenset) else codes, object)
    if code_array.ndim > 1 or not all(map(np.isscalar, code_array.ravel())):
        raise InputError(Parameter("missing_codes"), f" must hold numbers or text, not {codes!r}.")
    return list(code_array.ravel())


def mask_codes(column: pd.Series, codes: list[str | float]) -> pd.Series:
    """Mask the values that equal a code, as case-insensitive text or as a number."""
    if not codes:
        return column
    code_texts = pd.Series(codes, dtype=object).astype(str).str.strip().str.casefold()
    numbers = pd.to_numeric(code_texts, errors="coerce").dropna()
    text = column.astype(str).str.strip().str.casefold()
    return column.mask(text.isin(code_texts) | pd.to_numeric(text, errors="coerce").isin(numbers))


def validate_no_missing_codes(column: pd.Series) -> None:
    """Raise `InputError` for values that resemble codes, since only the user can decide."""
    values = column.dropna()
    if pd.api.types.infer_dtype(values.to_numpy()) == "string":
        suspected_codes = _find_text_codes(list(values.unique()))
        location = "among its levels"
    elif np.asarray(values).dtype.kind in "iuf":
        suspected_codes = _find_numeric_codes(values.to_numpy(float))
        location = "far from its other values"
    else:
        return
    if not suspected_codes:
        return
    name = str(column.name)
    sample_count = len(values) - mask_codes(values, suspected_codes).count()
    raise InputError(
        f"{name!r} has {format_name_list(suspected_codes)} {location}, in {sample_count:,} "
        "samples. If that is a code for missing, set ",
        Parameter("missing_codes", {name: suspected_codes}),
        "; if it is a real value, set ",
        Parameter("missing_codes", {name: []}),
        ".",
    )


def _find_text_codes(levels: list[str]) -> list[str | float]:
    # Beside "+", a dash means "negative".
    has_signs = any(_SIGNS.fullmatch(level) for level in levels)
    candidates = [level for level in levels if not has_signs or re.search(r"\w", level)]
    return [level for level in candidates if _TEXT_CODE.fullmatch(level)]


def _find_numeric_codes(values: np.ndarray) -> list[str | float]:
    """Return the numbers that resemble codes and are outliers, or the only negative values."""
    values = values[np.isfinite(values)]
    candidates = [v for v in np.unique(values).tolist() if _NUMERIC_CODE.fullmatch(f"{v:.7g}")]
    regular_values = values[~np.isin(values, candidates)]
    spacings = np.diff(np.unique(regular_values))
    if not len(spacings):
        return []
    margin = _MIN_OUTLIER_STD * regular_values.std()
    upper_limit = regular_values.max() + margin
    lower_limit = regular_values.min() - margin
    if regular_values.min() >= 0:
        # A value one step below the regular values is on their scale, as in −1, 0, 1.
        lower_limit = max(lower_limit, min(regular_values.min() - np.median(spacings), 0))
    outliers = [value for value in candidates if not lower_limit <= value <= upper_limit]
    return [int(value) if value.is_integer() else float(f"{value:.7g}") for value in outliers]
