"""A temporary copy of a matrix, for files that do not support random access."""

import logging
import os
import queue
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from io import FileIO
from itertools import chain, pairwise

import numpy as np
import pandas as pd
import pyarrow as pa

from jaxtca.concurrency import map_on_io_threads
from jaxtca.disk import translate_disk_full_errors
from jaxtca.io.matrix import Matrix, as_slice, copy_columns, select_columns
from jaxtca.io.storage.raw_arrays import RowRuns, find_row_runs, read_row_runs, write_bytes
from jaxtca.io.storage.scratch import DISK_FULL_ADVICE, find_scratch_directory, open_scratch_file

# A matrix up to this size stays in memory at full precision. A larger one is stored as float32.
MAX_IN_MEMORY_VALUES = 1 << 24
# Column chunks are read this many values at a time, so they stay in the CPU cache until joined.
_READ_BATCH_VALUES = 1 << 19

# A matrix's column chunks from left to right, each as its blocks of rows from top to bottom.
type ColumnChunks = Iterable[Iterable[np.ndarray]]

logger = logging.getLogger("jaxtca")


@dataclass(frozen=True)
class _StoredColumnChunk:
    """All rows of `column_count` columns, as a row-major float32 array at `offset` in `file`."""

    file: FileIO
    offset: int
    column_count: int

    def read(self, runs: RowRuns, row_count: int) -> np.ndarray:
        values = np.empty((row_count, self.column_count), np.float32)
        read_row_runs(self.file, self.offset, runs, values)
        return values


class MatrixSpool:
    """A copy of a matrix, in memory if it is small and in temporary files otherwise.

    Any number of threads can read it concurrently.

    Args:
        column_chunks: The values, which the constructor consumes.
        expected_value_count: An estimate of their number, for checking the free space beforehand.
        parallel: Whether several column chunks can be decoded concurrently.
    """

    def __init__(
        self, column_chunks: ColumnChunks, expected_value_count: int, *, parallel: bool = False
    ) -> None:
        self._values: np.ndarray | None = None
        if expected_value_count <= MAX_IN_MEMORY_VALUES:
            column_chunks = self._load_into_memory(iter(column_chunks))
        if self._values is None:
            self._directory = find_scratch_directory(
                4 * expected_value_count, "A temporary copy of the betas"
            )
            logger.info(f"Reading the betas into a temporary file in {self._directory}.")
            # Writes to one file are serialised, so each thread appends to a separate file.
            self._idle_files: queue.SimpleQueue[FileIO] = queue.SimpleQueue()
            map_chunks = map_on_io_threads if parallel else map
            self._chunks = list(map_chunks(self._write_column_chunk, column_chunks))
        pa.default_memory_pool().release_unused()

    def read(self, rows: np.ndarray, columns: np.ndarray | None = None) -> np.ndarray:
        """Read the values at `rows` and `columns`. The default is all columns."""
        if self._values is not None:
            values = self._values[as_slice(rows)]
            return values if columns is None else select_columns(values, columns)
        boundaries = np.cumsum([0, *(chunk.column_count for chunk in self._chunks)])
        column_count = boundaries[-1]
        if columns is None:
            columns = np.arange(column_count)
        elif (np.diff(columns) <= 0).any():
            return select_columns(self.read(rows), columns)
        if len(self._chunks) == 1 and len(columns) == column_count:
            return self._chunks[0].read(find_row_runs(rows), len(rows))
        values = np.empty((len(rows), len(columns)), np.float32)
        batch_rows = max(_READ_BATCH_VALUES // column_count, 1)
        for start in range(0, len(rows), batch_rows):
            batch = slice(start, start + batch_rows)
            runs = find_row_runs(rows[batch])
            parts = [chunk.read(runs, len(rows[batch])) for chunk in self._chunks]
            _join_columns(parts, boundaries, columns, values[batch])
        return values

    def _load_into_memory(self, column_chunks: Iterator[Iterable[np.ndarray]]) -> ColumnChunks:
        """Set `_values`, or return all chunks, including consumed ones, if they are too large."""
        loaded_chunks: list[list[np.ndarray]] = []
        value_count = 0
        for column_chunk in column_chunks:
            blocks = iter(column_chunk)
            loaded_chunks.append([])
            for block in blocks:
                loaded_chunks[-1].append(block)
                value_count += block.size
                if value_count > MAX_IN_MEMORY_VALUES:
                    current_chunk = chain(loaded_chunks[-1], blocks)
                    return chain(loaded_chunks[:-1], [current_chunk], column_chunks)
        self._values = np.hstack([np.vstack(chunk) for chunk in loaded_chunks])
        return ()

    def _write_column_chunk(self, blocks: Iterable[np.ndarray]) -> _StoredColumnChunk:
        with translate_disk_full_errors(self._directory, DISK_FULL_ADVICE):
            file = self._acquire_file()
            offset = file.seek(0, os.SEEK_END)
            for block in blocks:
                with np.errstate(over="ignore"):
                    values = np.ascontiguousarray(block, np.float32)
                write_bytes(file, values.reshape(-1).view(np.uint8).data)
        self._idle_files.put(file)
        return _StoredColumnChunk(file, offset, block.shape[1])

    def _acquire_file(self) -> FileIO:
        try:
            return self._idle_files.get_nowait()
        except queue.Empty:
            return open_scratch_file(self._directory, owner=self)


class SpooledMatrix(Matrix):
    """A matrix that was parsed into `spool` from the file with the given fingerprint."""

    def __init__(
        self, spool: MatrixSpool, sites: pd.Index, samples: pd.Index, file_fingerprint: str
    ) -> None:
        self.sites = sites
        self.samples = samples
        self._spool = spool
        self._file_fingerprint = file_fingerprint

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._spool.read(rows)

    def read_samples(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self._spool.read(rows, columns)

    def _fingerprint_values(self) -> str:
        return self._file_fingerprint


def _join_columns(
    parts: list[np.ndarray], boundaries: np.ndarray, columns: np.ndarray, out: np.ndarray
) -> None:
    """Copy the ascending `columns` of the `parts`, which start at `boundaries`, into `out`."""
    if len(columns) == boundaries[-1]:
        np.concatenate(parts, axis=1, out=out)
        return
    output_ranges = pairwise(np.searchsorted(columns, boundaries))
    for part, first_column, (start, stop) in zip(parts, boundaries, output_ranges, strict=False):
        if stop > start:
            copy_columns(part, columns[start:stop] - first_column, out[:, start:stop])
