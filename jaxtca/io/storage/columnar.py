"""Chunked access to a matrix in a columnar file: Parquet or Feather."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtca.concurrency import map_on_io_threads
from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import CellValues, to_strings
from jaxtca.io.detect.column_roles import (
    NO_IDS_MESSAGE,
    ColumnRoles,
    MatrixHints,
    detect_column_roles,
)
from jaxtca.io.detect.frame_values import (
    build_frame_preview,
    get_preview_row_count,
    parse_frame_values,
)
from jaxtca.io.matrix import Matrix
from jaxtca.io.source_file import SourceFile
from jaxtca.io.storage.chunked_matrix import ChunkedMatrix
from jaxtca.messages import format_name_list

# This many rows of a column chunk stay in the CPU cache while they are converted to row-major.
_VALUE_BATCH_ROWS = 4096
_ID_BATCH_ROWS = 1 << 20
_FLOAT_TYPES = {pa.float32(), pa.float64()}


class ColumnarReader(Protocol):
    """Picklable, thread-safe access to the columns of a file.

    Attributes:
        schema: The Arrow schema, with any pandas metadata.
        row_group_sizes: The number of rows in each separately stored group.
        chunk_columns: The number of columns to read together.
    """

    schema: pa.Schema
    row_group_sizes: list[int]
    chunk_columns: int

    def read_batches(
        self, names: list[str], row_groups: range, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        """Yield the columns `names` of `row_groups`, in batches of at most `batch_rows` rows."""


def open_columnar_matrix(file: SourceFile, reader: ColumnarReader, hints: MatrixHints) -> Matrix:
    """Read the IDs and first rows of a columnar file. The values are decoded on demand."""
    row_count = sum(reader.row_group_sizes)
    if not row_count:
        raise InputError("The table has no rows.")
    stored_names = pd.Index(reader.schema.names)
    if not stored_names.is_unique:
        duplicates = stored_names[stored_names.duplicated()].unique()
        raise InputError(f"Duplicated column names: {format_name_list(duplicates)}.")
    index_specs = (reader.schema.pandas_metadata or {}).get("index_columns", [])
    # pandas stores the index after the columns, but detection expects it first and unnamed.
    index_names = [spec for spec in index_specs if isinstance(spec, str) and spec in stored_names]
    column_names = stored_names[~stored_names.isin(index_names)].tolist()
    names = index_names + column_names
    first_rows = _read_first_rows(reader, names)
    first_rows = first_rows.set_axis([""] * len(index_names) + column_names, axis=1)
    roles = detect_column_roles(build_frame_preview(first_rows), hints)
    if roles.id_column is None:
        row_ids = _get_range_index(index_specs)
    else:
        all_groups = range(len(reader.row_group_sizes))
        label_names = [names[index] for index in roles.label_columns]
        batches = reader.read_batches(label_names, all_groups, _ID_BATCH_ROWS)
        chunks = [[to_strings(batch[name]) for name in label_names] for batch in batches]
        row_ids = roles.build_row_ids(list(map(pa.concat_arrays, zip(*chunks, strict=True))))
    sites, samples = roles.build_axes(row_ids)
    if len(row_ids) != row_count:
        raise InputError(NO_IDS_MESSAGE)
    value_names = [names[index] for index in roles.value_columns]
    store = _ColumnarStore(reader, value_names, roles, samples if roles.is_transposed else sites)
    return roles.attach_diagnostics(ChunkedMatrix(file, store, sites, samples))


def _read_first_rows(reader: ColumnarReader, names: list[str]) -> pd.DataFrame:
    first_group = int(np.flatnonzero(reader.row_group_sizes)[0])
    row_groups = range(first_group, first_group + 1)
    row_count = get_preview_row_count(len(names))

    def read_column_chunk(start: int) -> pd.DataFrame:
        chunk_names = names[start : start + reader.chunk_columns]
        return _convert_to_frame(next(reader.read_batches(chunk_names, row_groups, row_count)))

    chunk_starts = range(0, len(names), reader.chunk_columns)
    return pd.concat(map_on_io_threads(read_column_chunk, chunk_starts), axis=1)


def _get_range_index(index_specs: list[str | dict[str, int]]) -> CellValues:
    """Return the `RangeIndex` in pandas' metadata, unless it is the default, which has no IDs."""
    for spec in index_specs:
        if isinstance(spec, dict) and (spec["name"] or spec["start"]):
            return pd.RangeIndex(spec["start"], spec["stop"], spec["step"])
    raise InputError(NO_IDS_MESSAGE)


def _convert_to_frame(batch: pa.RecordBatch) -> pd.DataFrame:
    return batch.replace_schema_metadata().to_pandas(use_threads=False)


class _ColumnarStore:
    """A `ChunkStore` whose row chunks are the file's row groups, or its columns if transposed."""

    is_slow = True

    def __init__(
        self, reader: ColumnarReader, value_names: list[str], roles: ColumnRoles, row_ids: pd.Index
    ) -> None:
        self._reader = reader
        self._value_names = value_names
        self._roles = roles
        self._row_ids = row_ids
        self._group_boundaries = np.cumsum([0, *reader.row_group_sizes])
        self._all_groups = range(len(reader.row_group_sizes))
        chunk_starts = range(0, len(value_names), reader.chunk_columns)
        self._column_slices = [slice(start, start + reader.chunk_columns) for start in chunk_starts]
        self.row_boundaries = (
            np.array([*chunk_starts, len(value_names)])
            if roles.is_transposed
            else self._group_boundaries
        )

    def read_row_chunk(self, chunk_index: int) -> np.ndarray:
        if self._roles.is_transposed:
            return self._read_columns(self._column_slices[chunk_index], self._all_groups).T
        row_groups = range(chunk_index, chunk_index + 1)
        return np.hstack(
            [self._read_columns(columns, row_groups) for columns in self._column_slices]
        )

    def stream_column_chunks(self) -> list[Iterator[np.ndarray]]:
        if self._roles.is_transposed:
            return [map_on_io_threads(self.read_row_chunk, range(len(self._column_slices)))]
        return [self._stream_columns(columns, self._all_groups) for columns in self._column_slices]

    def _read_columns(self, columns: slice, row_groups: range) -> np.ndarray:
        return np.vstack(list(self._stream_columns(columns, row_groups)))

    def _stream_columns(self, columns: slice, row_groups: range) -> Iterator[np.ndarray]:
        start = self._group_boundaries[row_groups.start]
        names = self._value_names[columns]
        for batch in self._reader.read_batches(names, row_groups, _VALUE_BATCH_ROWS):
            if set(batch.schema.types) <= _FLOAT_TYPES:
                yield batch.to_tensor(null_to_nan=True).to_numpy()
            else:
                row_ids = self._row_ids[start : start + len(batch)]
                yield parse_frame_values(_convert_to_frame(batch), self._roles, row_ids, columns)
            start += len(batch)
