"""A compressed temporary copy of a matrix with few distinct values, such as genotypes."""

from array import array

import numpy as np
import pyarrow as pa

from jaxtca.disk import translate_disk_full_errors
from jaxtca.io.matrix import gather_rows
from jaxtca.io.storage.raw_arrays import read_bytes, write_bytes
from jaxtca.io.storage.scratch import DISK_FULL_ADVICE, find_scratch_directory, open_scratch_file


class CompressedSpool:
    """Float32 rows in a temporary file, compressed in chunks. It implements `Dosages`.

    Args:
        column_count: The length of each row.
        file_fingerprint: The fingerprint of the file that the rows are parsed from.
    """

    portable = False

    def __init__(self, column_count: int, file_fingerprint: str) -> None:
        self._column_count = column_count
        self._file_fingerprint = file_fingerprint
        self._directory = find_scratch_directory()
        self._file = open_scratch_file(self._directory, owner=self)
        # Where each chunk starts, followed by where the last one ends.
        self._byte_boundaries = [0]
        self._row_boundaries = array("q", [0])

    @property
    def shape(self) -> tuple[int, int]:
        return self._row_boundaries[-1], self._column_count

    def append_chunk(self, values: np.ndarray) -> None:
        """Append rows as one chunk. Reading any of them decompresses them all."""
        values = np.ascontiguousarray(values, np.float32)
        compressed = memoryview(pa.compress(values.data.cast("B"), "zstd", asbytes=True))
        with translate_disk_full_errors(self._directory, DISK_FULL_ADVICE):
            write_bytes(self._file, compressed)
        self._byte_boundaries.append(self._byte_boundaries[-1] + len(compressed))
        self._row_boundaries.append(self._row_boundaries[-1] + len(values))

    def read(self, rows: np.ndarray) -> np.ndarray:
        values = np.empty((len(rows), self._column_count), np.float32)
        return gather_rows(rows, np.asarray(self._row_boundaries), self._read_chunk_rows, values)

    def fingerprint(self) -> str:
        return self._file_fingerprint

    def _read_chunk_rows(self, chunk_index: int, rows: np.ndarray) -> np.ndarray:
        start_byte, stop_byte = self._byte_boundaries[chunk_index : chunk_index + 2]
        start_row, stop_row = self._row_boundaries[chunk_index : chunk_index + 2]
        compressed = memoryview(bytearray(stop_byte - start_byte))
        read_bytes(self._file, start_byte, compressed)
        byte_count = (stop_row - start_row) * self._column_count * np.dtype(np.float32).itemsize
        values = np.frombuffer(pa.decompress(compressed, byte_count, "zstd"), np.float32)
        return values.reshape(-1, self._column_count)[rows]
