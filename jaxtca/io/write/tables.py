"""Write a result table as Parquet, CSV or TSV, with its provenance and notes."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaxtca.concurrency import map_on_io_threads
from jaxtca.errors import InputError
from jaxtca.io.write.atomic import validate_output_path, write_atomically
from jaxtca.io.write.delimited import (
    SEPARATORS_BY_EXTENSION,
    convert_to_cells,
    format_header,
    format_rows,
)

TABLE_EXTENSIONS = ("parquet", *SEPARATORS_BY_EXTENSION)
_METADATA_KEYS = ("provenance", "notes")
# How `format_json` starts a sidecar file, depending on its first key.
_SIDECAR_SIGNATURES = tuple(f'{{\n "{key}"'.encode() for key in _METADATA_KEYS)
_CHUNK_CELLS = 1 << 19


def validate_table_path(path: str | os.PathLike[str], overwrite: bool) -> Path:
    """Raise the `InputError` that `write_table` would raise for `path`, before the computation."""
    _get_table_extension(path)
    return validate_output_path(path, overwrite)


def write_table(table: pd.DataFrame, path: str | os.PathLike[str], *, overwrite: bool) -> None:
    """Write `table` atomically in the format of the extension, with the index as the first column.

    The provenance and notes in `table.attrs` are stored in Parquet's metadata or, for a text file,
    in the sidecar file NAME.json.

    Raises:
        InputError: If the extension is not in `TABLE_EXTENSIONS`, or `path` may not be replaced.
    """
    extension = _get_table_extension(path)
    metadata = {key: table.attrs[key] for key in _METADATA_KEYS if key in table.attrs}
    table = table.copy(deep=False)
    table.attrs = {}  # pandas would deep-copy them in each operation
    has_default_index = isinstance(table.index, pd.RangeIndex) and table.index.name is None
    if not has_default_index:
        # Equivalent to `reset_index`, which copies every column in pandas 2.
        names = table.iloc[:0].reset_index().columns
        for level in range(table.index.nlevels):
            table.insert(level, names[level], table.index.get_level_values(level))
        table.index = pd.RangeIndex(len(table))
    with write_atomically(path, overwrite) as temporary_path:
        if extension == "parquet":
            _write_parquet(table, metadata, temporary_path)
        else:
            _write_delimited(table, temporary_path, extension)
    if extension != "parquet":
        _write_sidecar(metadata, Path(f"{Path(path).expanduser()}.json"))


def format_json(metadata: Mapping[str, object]) -> str:
    """Format `metadata` as indented JSON, converting values of other types to strings."""
    return json.dumps(dict(metadata), indent=1, default=str) + "\n"


def _get_table_extension(path: str | os.PathLike[str]) -> str:
    for extension in TABLE_EXTENSIONS:
        if Path(path).name.lower().endswith(f".{extension}"):
            return extension
    raise InputError(f"The name {path} must end in one of .{', .'.join(TABLE_EXTENSIONS)}.")


def _write_parquet(table: pd.DataFrame, metadata: Mapping[str, object], path: Path) -> None:
    arrow_table = pa.Table.from_pandas(table, preserve_index=False)
    # `pandas.read_parquet` restores `attrs` from this key.
    attrs_entry = {b"PANDAS_ATTRS": format_json(metadata).encode()}
    arrow_table = arrow_table.replace_schema_metadata(arrow_table.schema.metadata | attrs_entry)
    # Dictionary encoding is slow for floats, and does not shrink them.
    categorical_names = [
        field.name for field in arrow_table.schema if pa.types.is_dictionary(field.type)
    ]
    pq.write_table(arrow_table, path, use_dictionary=["status", *categorical_names])


def _write_delimited(table: pd.DataFrame, path: Path, extension: str) -> None:
    chunk_rows = max(_CHUNK_CELLS // max(table.shape[1], 1), 1)

    def format_chunk(start: int) -> bytes:
        chunk = table.iloc[start : start + chunk_rows]
        return format_rows([convert_to_cells(column) for _, column in chunk.items()], extension)

    with path.open("wb") as stream:
        stream.write(format_header(table.columns, extension))
        stream.writelines(map_on_io_threads(format_chunk, range(0, len(table), chunk_rows)))


def _write_sidecar(metadata: Mapping[str, object], path: Path) -> None:
    """Write or remove a table's sidecar file. An unrelated file of that name is not modified."""
    if path.exists():
        with path.open("rb") as stream:
            if not stream.read(20).startswith(_SIDECAR_SIGNATURES):
                return
    if metadata:
        with write_atomically(path, overwrite=True) as temporary_path:
            temporary_path.write_bytes(format_json(metadata).encode())
    else:
        path.unlink(missing_ok=True)
