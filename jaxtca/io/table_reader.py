"""`read_table`: read a sample sheet, fractions, a reference panel or a result into memory."""

import os
from collections.abc import Callable, Iterable

import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.column_roles import MatrixHints
from jaxtca.io.detect.ids import as_id_index
from jaxtca.io.detect.table_index import set_id_index
from jaxtca.io.file_format import SINGLE_TABLE_FORMATS, FileFormat
from jaxtca.io.formats.delimited import read_delimited_table
from jaxtca.io.formats.excel import read_excel_table
from jaxtca.io.formats.feather import read_feather_table
from jaxtca.io.formats.parquet import read_parquet_table
from jaxtca.io.formats.r import read_r_table
from jaxtca.io.matrix_reader import MATRIX_OPENERS
from jaxtca.io.source_file import SourceFile, resolve_source_file, translate_read_errors


def read_table(
    path: str | os.PathLike[str],
    *,
    ids: Iterable[str] | None = None,
    allow_replicates: bool = False,
) -> pd.DataFrame:
    """Read a table and index it by its string IDs.

    Args:
        path: A file in any supported format. If it contains both betas and a sample sheet, the
            sample sheet is read.
        ids: IDs from another input, which determine the ID column and the orientation.
        allow_replicates: Whether replicate probes may share a CpG's name.

    Raises:
        InputError: If the file cannot be read, or IDs are missing or duplicated.
    """
    return open_table(path, allow_replicates=allow_replicates)(ids)


def open_table(
    path: str | os.PathLike[str], *, allow_replicates: bool = False
) -> Callable[[Iterable[str] | None], pd.DataFrame]:
    """Return a function that maps `ids` to `read_table(path, ids=ids)`.

    Text, Parquet and Feather files are parsed only on the first call. The other formats are parsed
    on each call, because `ids` select among their worksheets, objects or axes.
    """
    file = resolve_source_file(path)
    raw_table: pd.DataFrame | None = None

    def read_indexed_table(ids: Iterable[str] | None) -> pd.DataFrame:
        nonlocal raw_table
        known_ids = as_id_index(ids)
        with translate_read_errors(file):
            if raw_table is None or file.format not in SINGLE_TABLE_FORMATS:
                raw_table = read_raw_table(file, known_ids)
            table = set_id_index(
                raw_table,
                known_ids,
                infer_types=file.format in (FileFormat.TEXT, FileFormat.EXCEL),
                allow_replicates=allow_replicates,
            )
        table.attrs = raw_table.attrs
        return table

    return read_indexed_table


def read_raw_table(file: SourceFile, known_ids: pd.Index | None) -> pd.DataFrame:
    """Read a table without indexing it. `known_ids` select among worksheets, objects or axes."""
    match file.format:
        case FileFormat.TEXT:
            return read_delimited_table(file)
        case FileFormat.EXCEL:
            return read_excel_table(file, known_ids)
        case FileFormat.PARQUET:
            return read_parquet_table(file)
        case FileFormat.FEATHER:
            return read_feather_table(file)
        case FileFormat.R:
            return read_r_table(file, known_ids)
    sample_sheet = MATRIX_OPENERS[file.format](file, MatrixHints(known_ids)).sample_sheet
    if sample_sheet is None:
        raise InputError("The file contains a matrix, but no sample sheet.")
    return sample_sheet
