"""Convert .rds and .RData files to Python values with rdata, which never executes R code.

The overrides here cover the inputs on which rdata 1.1 fails or returns wrong values.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rdata import conversion, parser
from rdata.parser import RObject, RObjectInfo, RObjectType

from jaxtca.errors import InputError
from jaxtca.io.matrix import as_floats

# A converted R object: an array, a list, a mapping, or a namespace of an S4 object's slots.
type RValue = Any
type RAttributes = Mapping[str, RValue]

# The value of R's `scipen` for integers, which it formats as 100000 and not as 1e+05.
_FIXED_NOTATION_SCIPEN = 99
_CODE_TYPES = {
    RObjectType[name] for name in ("CLO", "BCODE", "LANG", "PROM", "DOT", "EXTPTR", "EXPR")
}


def read_r_file(path: Path) -> RValue:
    """Parse and convert a whole file, or raise `InputError` if rdata cannot parse it."""
    altrep_constructors = {
        **parser.DEFAULT_ALTREP_MAP,
        b"compact_intseq": _expand_integer_sequence,
        b"deferred_string": _expand_deferred_strings,
    }
    class_constructors = {
        **conversion.DEFAULT_CLASS_MAP,
        "factor": _convert_factor,
        "ordered": _convert_factor,
        "Date": _convert_dates,
        "POSIXct": _convert_timestamps,
        "integer64": _convert_integer64,
    }
    # rdata warns about each class that it converts to plain slots, which is intended here.
    with warnings.catch_warnings(action="ignore"):
        try:
            parsed = parser.parse_file(path, altrep_constructor_dict=altrep_constructors)
        except (NotImplementedError, RecursionError, ValueError) as error:
            raise InputError(
                f"The file is truncated, or contains an object that only R can read ({error}). "
                "Save only the matrix or the table, as in saveRDS(getBeta(x), file)."
            ) from error
        return _RConverter(class_constructors, default_encoding="utf-8").convert(parsed)


class _RConverter(conversion.SimpleConverter):
    def _convert_next(self, data: parser.RData | RObject) -> RValue:
        node = data.object if isinstance(data, parser.RData) else data
        # rdata fails on most functions and formulas, which any workspace may contain.
        if node.info.type in _CODE_TYPES:
            return None
        # Its data frames drop columns with duplicated names, and fail on list columns.
        if node.info.type is RObjectType.VEC and node.info.object:
            attributes = conversion.convert_attrs(node, self._convert_next)
            if "data.frame" in attributes.get("class", ()):
                columns = [self._convert_next(column) for column in node.value]
                index = _convert_row_names(attributes)
                return build_data_frame(attributes.get("names", ()), columns, index)
        value = super()._convert_next(node)
        if isinstance(value, bytes):  # R on Windows saves strings without an encoding mark
            from ftfy import guess_bytes

            return guess_bytes(value)[0]
        return value


def build_data_frame(
    names: Sequence[str], columns: Sequence[RValue], index: pd.Index
) -> pd.DataFrame:
    """Build a DataFrame from those `columns` that are atomic vectors, with NaN for NA."""
    vector_shapes = ((len(index),), (len(index), 1))
    vectors = {
        column_index: _convert_column(column)
        for column_index, column in enumerate(columns)
        if getattr(column, "shape", None) in vector_shapes
    }
    kept_names = [str(names[column_index]) for column_index in vectors]
    return pd.DataFrame(vectors, index=index).set_axis(kept_names, axis=1)


def convert_to_floats(values: np.ndarray) -> np.ndarray:
    """Convert to floats with quiet NaNs. R's NA is a signalling NaN, for which NumPy warns."""
    values = as_floats(values)
    values[np.isnan(values)] = np.nan
    return values


def _convert_column(column: RValue) -> np.ndarray | pd.Categorical:
    if isinstance(column, pd.Categorical):
        return column
    if column.dtype.kind == "b" and np.ma.is_masked(column):
        return np.where(column.mask, np.nan, column.data.astype(object)).ravel()
    if column.dtype.kind == "f" or np.ma.is_masked(column):
        return convert_to_floats(np.asanyarray(column)).ravel()
    column = np.asarray(column).ravel()
    return column.astype(object) if column.dtype.kind == "U" else column


def _convert_row_names(attributes: RAttributes) -> pd.Index:
    row_names = attributes.get("row.names", ())
    # R stores automatic row names as (NA, -row_count).
    if np.ma.is_masked(row_names):
        return pd.RangeIndex(abs(int(row_names[1])))
    return pd.Index(np.asarray(row_names).tolist())


def _expand_integer_sequence(state: RObject) -> tuple[RObjectInfo, np.ndarray]:
    """Expand a compact sequence. rdata omits the last two values of a descending one, as 6:1."""
    info, _ = parser.DEFAULT_ALTREP_MAP[b"compact_intseq"](state)
    length, start, step = map(int, state.value)
    return info, (start + step * np.arange(length)).astype(np.int32)


def _expand_deferred_strings(state: RObject) -> tuple[RObjectInfo, list[RObject]]:
    """Evaluate as.character() of numbers. rdata formats NA as "nan", and exceeds R's 15 digits."""
    numbers, scipen = state.value
    values = convert_to_floats(numbers.value)
    rounded = np.array([float(f"{value:.15g}") for value in values])
    if numbers.info.type is RObjectType.INT:
        scipen = replace(scipen, value=_FIXED_NOTATION_SCIPEN)
    format_numbers = parser.DEFAULT_ALTREP_MAP[b"deferred_string"]
    info, strings = format_numbers(replace(state, value=(replace(numbers, value=rounded), scipen)))
    for index in np.flatnonzero(np.isnan(values)):
        strings[index].value = None
    return info, strings


def _convert_factor(codes: RValue, attributes: RAttributes) -> pd.Categorical:
    """Convert a factor. rdata fails on one that contains NA."""
    levels = np.array([None, *np.asarray(attributes["levels"]).tolist()], object)
    values = levels[np.nan_to_num(convert_to_floats(np.asanyarray(codes))).astype(int)]
    return pd.Categorical(values, [level for level in levels if level is not None])


def _convert_dates(days: RValue, attributes: RAttributes) -> np.ndarray:
    dates = pd.to_datetime(convert_to_floats(np.asanyarray(days)), unit="D")
    return dates.strftime("%Y-%m-%d").to_numpy(object)


def _convert_timestamps(seconds: RValue, attributes: RAttributes) -> np.ndarray:
    """Format timestamps as R prints them, in the column's time zone or else in UTC."""
    time_zone = str(attributes.get("tzone", [""])[0]) or "UTC"
    times = pd.to_datetime(convert_to_floats(np.asanyarray(seconds)), unit="s", utc=True)
    times = times.tz_convert(time_zone)
    are_dates = times.normalize().equals(times)
    return times.strftime("%Y-%m-%d" if are_dates else "%Y-%m-%d %H:%M:%S").to_numpy(object)


def _convert_integer64(bits: RValue, attributes: RAttributes) -> np.ndarray:
    """Convert bit64's integers, which are stored in the bits of doubles. The minimum means NA."""
    values = np.ascontiguousarray(bits, np.float64).view(np.int64)
    return np.ma.masked_equal(values, np.iinfo(np.int64).min)
