"""Parquet files."""

import queue
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from jaxtca.concurrency import get_io_thread_count
from jaxtca.io.detect.column_roles import MatrixHints
from jaxtca.io.matrix import Matrix
from jaxtca.io.source_file import SourceFile
from jaxtca.io.storage.columnar import open_columnar_matrix

# An open column buffers a page and a dictionary, of a megabyte or more each, however few rows are
# requested. So a file is read in column chunks, which can be wider if the row groups are short.
_OPEN_COLUMN_COUNT = 200  # summed over all threads
_MAX_CHUNK_COLUMNS = 2000
_COLUMN_BLOCK_VALUES = 1 << 22
# The metadata that pandas writes for a table with a column per site exceeds Thrift's defaults.
_THRIFT_LIMITS = {"thrift_string_size_limit": 2**31 - 1, "thrift_container_size_limit": 2**31 - 1}


def open_parquet_matrix(file: SourceFile, hints: MatrixHints) -> Matrix:
    """Open the matrix in a Parquet file."""
    return open_columnar_matrix(file, _ParquetReader(file.path), hints)


def read_parquet_table(file: SourceFile) -> pd.DataFrame:
    """Read a whole Parquet file."""
    return pd.read_parquet(file.path, **_THRIFT_LIMITS)


class _ParquetReader:
    """A `ColumnarReader` with a pool of open `ParquetFile`s."""

    def __init__(self, path: Path) -> None:
        self._path = path
        parquet_file = self._open_file(None)
        self._metadata = parquet_file.metadata
        self.schema = parquet_file.schema_arrow
        row_groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
        self.row_group_sizes = [row_group.num_rows for row_group in row_groups]
        columns_per_block = _COLUMN_BLOCK_VALUES // max([*self.row_group_sizes, 1])
        columns_per_thread = _OPEN_COLUMN_COUNT // max(get_io_thread_count(), 2)
        self.chunk_columns = min(max(columns_per_block, columns_per_thread), _MAX_CHUNK_COLUMNS)
        # A `ParquetFile` is not thread-safe, and takes seconds to open if it has a column per site.
        self._idle_files: queue.SimpleQueue[pq.ParquetFile] = queue.SimpleQueue()
        self._idle_files.put(parquet_file)

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return _ParquetReader, (self._path,)

    def read_batches(
        self, names: list[str], row_groups: range, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        try:
            parquet_file = self._idle_files.get_nowait()
        except queue.Empty:
            parquet_file = self._open_file(self._metadata)
        try:
            for row_group in row_groups:
                yield from parquet_file.iter_batches(
                    batch_rows, [row_group], names, use_threads=False
                )
        finally:
            self._idle_files.put(parquet_file)

    def _open_file(self, metadata: pq.FileMetaData | None) -> pq.ParquetFile:
        # With the default buffering, Arrow prefetches whole columns and more.
        return pq.ParquetFile(
            self._path, metadata=metadata, pre_buffer=False, buffer_size=1 << 16, **_THRIFT_LIMITS
        )
