"""Chunked access to a dense or sparse array in a Zarr store or an HDF5 file."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise, product
from math import ceil
from typing import Any

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.file_format import FileFormat
from jaxtca.io.matrix import Matrix, as_floats
from jaxtca.io.optional_imports import import_optional
from jaxtca.io.source_file import SourceFile, translate_read_errors
from jaxtca.io.storage.chunked_matrix import ChunkedMatrix
from jaxtca.io.storage.raw_arrays import find_row_runs, read_row_runs

# A group or array of zarr or h5py. The two have the same interface, but no common type.
type StoreNode = Any

_ROW_CHUNK_VALUES = 1 << 18
_COLUMN_BLOCK_VALUES = 1 << 24
# HDF5 reads at least 64 kB from each row of a contiguous array.
_MIN_HDF5_READ_VALUES = 1 << 13


@contextmanager
def open_store_root(file: SourceFile) -> Iterator[StoreNode]:
    """Open the root group or array of a Zarr store or an HDF5 file, read-only."""
    if file.format is FileFormat.ZARR:
        import zarr

        yield zarr.open(str(file.path), mode="r")
    else:
        h5py = import_optional("h5py")
        # Given a path, HDF5 requests a lock, which fails if a notebook has the file open.
        with file.path.open("rb", buffering=0) as stream, h5py.File(stream, "r") as root:
            yield root


def is_array_node(node: StoreNode) -> bool:
    """Return whether `node` is a dense array. AnnData stores a sparse one as a group."""
    return hasattr(node, "shape")


class ArrayStore:
    """A `ChunkStore` for a dense, CSR or CSC array.

    Args:
        file: The Zarr store or HDF5 file.
        array_path: The array's path in it, or None if the root is the array.
        is_transposed: Whether the stored array is samples × sites.
        missing_value: A value to read as NaN.

    Raises:
        InputError: If a Zarr store lacks a chunk of the array.
    """

    is_slow = False

    def __init__(
        self,
        file: SourceFile,
        array_path: str | None,
        is_transposed: bool,
        missing_value: float | None = None,
    ) -> None:
        self._file = file
        self._array_path = array_path
        self._is_transposed = is_transposed
        self._missing_value = missing_value
        self._zarr_node: StoreNode = None
        axis_order = slice(None, None, -1 if is_transposed else 1)
        with self._open_node() as node:
            self._shape = _as_sliceable(node).shape[axis_order]
            self._native_chunk_shape = _get_native_chunk_shape(node)[axis_order]
            if file.format is FileFormat.ZARR:
                _validate_chunks_present(file, node)
        site_count, sample_count = self._shape
        self._chunk_rows = _round_to_multiple(
            _ROW_CHUNK_VALUES // max(sample_count, 1), self._native_chunk_shape[0]
        )
        self.row_boundaries = np.array([*range(0, site_count, self._chunk_rows), site_count])

    def build_matrix(self, sites: pd.Index, samples: pd.Index) -> Matrix:
        """Label the array, or raise `InputError` if its shape does not match the IDs."""
        if self._shape != (len(sites), len(samples)):
            raise InputError(
                f"There are IDs for {len(sites):,} sites and {len(samples):,} samples, but the "
                f"matrix has the shape {self._shape}."
            )
        node = self._zarr_node
        if node is not None and not self._is_transposed and _has_raw_chunks(node):
            return _RawZarrMatrix(self._file, node, sites, samples)
        return ChunkedMatrix(self._file, self, sites, samples)

    def read_row_chunk(self, chunk_index: int) -> np.ndarray:
        sites = slice(*self.row_boundaries[chunk_index : chunk_index + 2].tolist())
        return self._read_block(sites, slice(0, self._shape[1]))

    def stream_column_chunks(self) -> list[Iterator[np.ndarray]]:
        sample_count = self._shape[1]
        chunk_columns = _round_to_multiple(
            _COLUMN_BLOCK_VALUES // self._chunk_rows, self._native_chunk_shape[1]
        )
        return [
            self._stream_column_chunk(slice(start, min(start + chunk_columns, sample_count)))
            for start in range(0, sample_count, chunk_columns)
        ]

    def _stream_column_chunk(self, samples: slice) -> Iterator[np.ndarray]:
        for start, stop in pairwise(self.row_boundaries.tolist()):
            yield self._read_block(slice(start, stop), samples)

    @contextmanager
    def _open_node(self) -> Iterator[StoreNode]:
        if self._zarr_node is not None:
            yield self._zarr_node
            return
        with open_store_root(self._file) as root:
            node = root if self._array_path is None else root[self._array_path]
            # A Zarr node is cached, because it holds no file handle and can be pickled.
            self._zarr_node = node if self._file.format is FileFormat.ZARR else None
            yield node

    def _read_block(self, sites: slice, samples: slice) -> np.ndarray:
        selection = (samples, sites) if self._is_transposed else (sites, samples)
        with self._open_node() as node:
            block = _as_sliceable(node)[selection]
            values = as_floats(block if is_array_node(node) else block.toarray())
        if self._missing_value is not None and not np.isnan(self._missing_value):
            values = np.where(values == self._missing_value, np.nan, values)
        return values.T if self._is_transposed else values


class _RawZarrMatrix(Matrix):
    """Reads single rows directly from uncompressed Zarr chunks that span all samples.

    The zarr library would read each row's whole chunk, of thousands of sites.
    """

    portable = True

    def __init__(
        self, file: SourceFile, array: StoreNode, sites: pd.Index, samples: pd.Index
    ) -> None:
        self.sites = sites
        self.samples = samples
        self._file = file
        self._array = array
        self._file_fingerprint = file.fingerprint()

    def read(self, rows: np.ndarray) -> np.ndarray:
        chunk_indices, chunk_rows = np.divmod(rows, self._array.chunks[0])
        values = np.empty((len(rows), self.shape[1]), self._array.dtype)
        group_starts = np.flatnonzero(np.diff(chunk_indices, prepend=-1)).tolist()
        with translate_read_errors(self._file):
            for start, stop in pairwise([*group_starts, len(rows)]):
                key = self._array.metadata.encode_chunk_key((int(chunk_indices[start]), 0))
                with (self._file.path / self._array.path / key).open("rb", buffering=0) as stream:
                    runs = find_row_runs(chunk_rows[start:stop])
                    read_row_runs(stream, 0, runs, values[start:stop])
        return values

    def _fingerprint_values(self) -> str:
        return self._file_fingerprint


def _has_raw_chunks(node: StoreNode) -> bool:
    """Return whether a Zarr node has the layout that `jaxtca convert` writes."""
    return (
        is_array_node(node)
        and "all_chunks_stored" in node.attrs
        and (node.metadata.zarr_format, node.order, node.dtype) == (2, "C", np.float32)
        and not (node.compressors or node.filters or node.chunks[1] != node.shape[1])
        and np.isnan(node.fill_value)
    )


def _as_sliceable(node: StoreNode) -> StoreNode:
    """Return an object that can be sliced by rows and columns."""
    if is_array_node(node):
        return node
    return import_optional("anndata.io").sparse_dataset(node, should_cache_indptr=False)


def _get_native_chunk_shape(node: StoreNode) -> tuple[int, ...]:
    """Return the shape of the smallest block that can be read efficiently."""
    array = _as_sliceable(node)
    row_count, column_count = array.shape
    if not is_array_node(node):
        return (1, column_count) if array.format == "csr" else (row_count, 1)
    return node.chunks or (1, max(min(column_count, _MIN_HDF5_READ_VALUES), 1))


def _round_to_multiple(target: int, unit: int) -> int:
    """Round `target` down to a multiple of `unit`, but not below `unit`."""
    return max(target // unit, 1) * unit


def _validate_chunks_present(file: SourceFile, node: StoreNode) -> None:
    """Detect an incomplete copy of a store. Zarr silently reads absent chunks as the fill value."""
    sparse_names = ("data", "indices", "indptr")
    for array in [node] if is_array_node(node) else [node[name] for name in sparse_names]:
        file_shape = array.shards or array.chunks
        grid_shape = (ceil(size / step) for size, step in zip(array.shape, file_shape, strict=True))
        keys = [
            array.metadata.encode_chunk_key(index) for index in product(*map(range, grid_shape))
        ]
        present_count = sum((file.path / array.path / key).exists() for key in keys)
        if present_count < len(keys):
            raise InputError(
                f"The store is truncated: {array.path or 'the array'} has {present_count:,} of its "
                f"{len(keys):,} chunks. Copy it again. If the other chunks do contain only "
                f"{array.fill_value}, write it with Zarr's write_empty_chunks=True."
            )
