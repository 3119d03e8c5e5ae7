"""Format columns as CSV or TSV, with Arrow."""

import gzip
from collections.abc import Iterable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from jaxtca.io.detect.cell_values import escape_formulas, to_strings

SEPARATORS_BY_EXTENSION = {"csv": ",", "csv.gz": ",", "tsv": "\t", "tsv.gz": "\t"}
# Includes every separator at which a spreadsheet may split, and the quote and comment characters
# of R's read.table.
_SPECIAL_CHARACTER_PATTERN = "[,;\t\r\n\"'#]"


def convert_to_cells(values: pd.Series | pd.Index) -> pa.Array:
    """Convert a column for writing: keep numbers, spell booleans as R does, and escape formulas."""
    if values.dtype.kind in "fiu":
        return pa.array(values, from_pandas=True)
    if isinstance(values.dtype, pd.CategoricalDtype):
        categorical = pd.Categorical(values)
        codes = pa.array(categorical.codes, mask=categorical.codes < 0)
        return convert_to_cells(categorical.categories).take(codes)
    if pd.api.types.infer_dtype(values, skipna=True) == "boolean":
        return pc.if_else(pa.array(values, pa.bool_(), from_pandas=True), "TRUE", "FALSE")
    return pc.if_else(np.asarray(pd.isna(values)), None, escape_formulas(to_strings(values)))


def format_header(names: Iterable[object], extension: str) -> bytes:
    """Return the first line of a file with these column `names`."""
    cells = convert_to_cells(pd.Index([str(name) for name in names]))
    return format_rows([cells.slice(index, 1) for index in range(len(cells))], extension)


def format_rows(columns: list[pa.Array], extension: str) -> bytes:
    """Return the rows of `columns` as bytes to append to a file. Gzip members can be appended."""
    options = pyarrow.csv.WriteOptions(
        include_header=False,
        delimiter=SEPARATORS_BY_EXTENSION[extension],
        null_string="NA",
        # Arrow quotes either all strings or none. Unquoted output suits `cut` and `awk`.
        quoting_style="needed" if any(map(_needs_quotes, columns)) else "none",
    )
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(columns, names=[""] * len(columns)), sink, options)
    buffer = sink.getvalue()
    # Slower compression levels barely shrink digits further.
    return gzip.compress(buffer, 1, mtime=0) if extension.endswith(".gz") else buffer.to_pybytes()


def _needs_quotes(column: pa.Array) -> bool:
    if not pa.types.is_large_string(column.type):
        return False
    return bool(pc.any(pc.match_substring_regex(column, _SPECIAL_CHARACTER_PATTERN)).as_py())
