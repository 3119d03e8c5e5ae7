"""Read and write uncompressed row-major arrays in unbuffered files.

Positional reads are twice as fast as a memory map, whose pages also count as the process's memory.
"""

import os
import threading
from io import FileIO

import numpy as np

from jaxtca.io.matrix import find_run_starts

# The first row and the row count of each run of consecutive rows.
type RowRuns = list[tuple[int, int]]

_seek_lock = threading.Lock()


def find_row_runs(rows: np.ndarray) -> RowRuns:
    """Group `rows` into runs of consecutive indices, each of which takes one read."""
    run_starts = find_run_starts(rows)
    run_lengths = np.diff(run_starts, append=len(rows))
    return list(zip(np.asarray(rows)[run_starts].tolist(), run_lengths.tolist(), strict=True))


def read_row_runs(file: FileIO, array_offset: int, runs: RowRuns, out: np.ndarray) -> None:
    """Fill `out` with rows of the array at byte `array_offset`. This function is thread-safe."""
    row_bytes = out.shape[1] * out.itemsize
    buffer = out.reshape(-1).view(np.uint8).data
    start = 0
    for first_row, row_count in runs:
        stop = start + row_count * row_bytes
        read_bytes(file, array_offset + first_row * row_bytes, buffer[start:stop])
        start = stop


def read_bytes(file: FileIO, offset: int, buffer: memoryview) -> None:
    """Fill `buffer` from byte `offset` of `file`. This function is thread-safe.

    Raises:
        EOFError: If the file ends first.
    """
    while len(buffer):
        if hasattr(os, "preadv"):
            byte_count = os.preadv(file.fileno(), [buffer], offset)
        else:  # Windows
            with _seek_lock:
                file.seek(offset)
                byte_count = file.readinto(buffer)
        if not byte_count:
            raise EOFError(f"the file ends before byte {offset + len(buffer):,}")
        buffer = buffer[byte_count:]
        offset += byte_count


def write_bytes(file: FileIO, buffer: memoryview) -> None:
    """Write all of `buffer`, of which one call of `write` may take only a part."""
    while len(buffer):
        buffer = buffer[file.write(buffer) :]
