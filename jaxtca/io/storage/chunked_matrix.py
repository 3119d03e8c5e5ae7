"""A matrix that stays in its file and is decoded in chunks of sites."""

import threading
from collections import OrderedDict
from typing import Protocol

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.matrix import Matrix, as_slice, select_columns
from jaxtca.io.source_file import SourceFile, translate_read_errors
from jaxtca.io.storage import spool
from jaxtca.io.storage.spool import ColumnChunks, MatrixSpool

_MAX_ROW_CHUNK_VALUES = 1 << 25
_MAX_CACHE_BYTES = 256 << 20
_MAX_CACHED_CHUNKS = 16
# Scattered reads decode whole chunks for a few rows. Once the unused rows amount to this many
# passes over the matrix, a spool is cheaper.
_MAX_OVERHEAD_PASSES = 4

# The latest on-disk spool, by file fingerprint and selected samples. With it, `fit(path)` and
# `associate(path)` decode the file once.
_spool_cache: dict[tuple[str, str], MatrixSpool] = {}


class ChunkStore(Protocol):
    """Picklable access to the values of a sites × samples matrix in one file format.

    Attributes:
        row_boundaries: The first site of each row chunk, followed by the site count.
        is_slow: Whether one pass costs so much that the first read should create a spool.
    """

    row_boundaries: np.ndarray
    is_slow: bool

    def read_row_chunk(self, chunk_index: int) -> np.ndarray:
        """Decode all samples of one row chunk."""

    def stream_column_chunks(self) -> ColumnChunks:
        """Return all values as lazy blocks of bounded size. Chunks can be consumed concurrently."""


class ChunkedMatrix(Matrix):
    """Reads row chunks through an LRU cache, or from a spool if chunks are too slow or large."""

    def __init__(
        self, file: SourceFile, store: ChunkStore, sites: pd.Index, samples: pd.Index
    ) -> None:
        self.sites = sites
        self.samples = samples
        self._file = file
        self._store = store
        self._file_fingerprint = file.fingerprint()
        max_chunk_rows = int(np.diff(store.row_boundaries).max(initial=0))
        self.portable = max_chunk_rows * len(samples) <= _MAX_ROW_CHUNK_VALUES
        self._reset_cache(-1 if store.is_slow else _MAX_OVERHEAD_PASSES * len(sites))

    def _reset_cache(self, overhead_budget: float) -> None:
        # How many more rows may be decoded than are requested. Below 0, reads use a spool.
        self._overhead_budget = overhead_budget if self.portable else -1
        self._lock = threading.Lock()
        self._cache: OrderedDict[int, np.ndarray] = OrderedDict()
        self._spool: MatrixSpool | None = None

    def __getstate__(self) -> dict[str, object]:
        transient_names = ("_lock", "_cache", "_spool")
        return {name: value for name, value in vars(self).items() if name not in transient_names}

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        # A Dask worker reads only its own blocks, so it never spools the whole matrix.
        self._reset_cache(overhead_budget=np.inf)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._read_values(np.asarray(rows), None)

    def read_samples(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self._read_values(np.asarray(rows), columns)

    def _read_values(self, rows: np.ndarray, columns: np.ndarray | None) -> np.ndarray:
        if not len(rows):
            return np.empty((0, self.shape[1] if columns is None else len(columns)))
        if self._spool is None:
            with self._lock, translate_read_errors(self._file):
                if self._spool is None and self._overhead_budget >= 0:
                    values = self._read_from_chunks(rows)
                    return values if columns is None else select_columns(values, columns)
                self._spool = self._spool or self._build_spool()
        return self._spool.read(rows, columns)

    def _build_spool(self) -> MatrixSpool:
        if self._file.fingerprint() != self._file_fingerprint:
            raise InputError("The file has changed since it was opened.")
        self._cache.clear()
        value_count = self.shape[0] * self.shape[1]
        if value_count <= spool.MAX_IN_MEMORY_VALUES:
            return MatrixSpool(self._store.stream_column_chunks(), value_count)
        key = (self._file_fingerprint, repr((self.shape, self.samples.tolist())))
        shared_spool = _spool_cache.get(key)
        if shared_spool is None:
            _spool_cache.clear()
            shared_spool = _spool_cache[key] = MatrixSpool(
                self._store.stream_column_chunks(), value_count, parallel=True
            )
        return shared_spool

    def _read_from_chunks(self, rows: np.ndarray) -> np.ndarray:
        boundaries = self._store.row_boundaries
        chunk_indices = np.searchsorted(boundaries, rows, side="right") - 1
        parts = []
        for chunk_index in np.unique(chunk_indices).tolist():
            chunk_rows = rows[chunk_indices == chunk_index] - boundaries[chunk_index]
            # A view would keep the chunk alive after its eviction.
            parts.append(self._get_row_chunk(chunk_index)[as_slice(chunk_rows)].copy())
        self._overhead_budget += len(rows)
        if len(parts) == 1:
            return parts[0]
        return np.vstack(parts)[as_slice(np.argsort(np.argsort(chunk_indices, kind="stable")))]

    def _get_row_chunk(self, chunk_index: int) -> np.ndarray:
        if chunk_index not in self._cache:
            # Threads request rows slightly out of order, so the previous chunk is never evicted.
            while len(self._cache) > 1 and self._is_cache_full():
                self._cache.popitem(last=False)
            self._cache[chunk_index] = self._store.read_row_chunk(chunk_index)
            self._overhead_budget -= len(self._cache[chunk_index])
        self._cache.move_to_end(chunk_index)
        return self._cache[chunk_index]

    def _is_cache_full(self) -> bool:
        cached_bytes = sum(chunk.nbytes for chunk in self._cache.values())
        return len(self._cache) >= _MAX_CACHED_CHUNKS or cached_bytes > _MAX_CACHE_BYTES

    def _fingerprint_values(self) -> str:
        return self._file_fingerprint
