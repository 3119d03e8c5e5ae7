"""`Matrix`, a sites × samples matrix whose rows are read on demand, and array indexing."""

import hashlib
import pickle
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import Protocol

import numpy as np
import pandas as pd

from jaxtca.diagnostics import Diagnostic
from jaxtca.io.input_files import InputFile

_HASH_CHUNK_VALUES = 1 << 22
# Runs of consecutive columns that fill a cache line are copied faster as slices than by index.
_MIN_MEAN_RUN_LENGTH = 16


class SupportsShape(Protocol):
    """A NumPy or JAX array, a DataArray, or an AnnData object."""

    @property
    def shape(self) -> tuple[int, ...]: ...


class Matrix(ABC):
    """A sites × samples matrix, in memory or in a file.

    Attributes:
        sites: Unique string IDs of the rows.
        samples: Unique string IDs of the columns.
        labelled: False for an array without IDs, whose `sites` and `samples` are indices.
        sample_sheet: The sample sheet that the same file or object contains, if any.
        notes: What was dropped or merged on opening. The notes have already been logged.
        portable: Whether a pickled copy contains no values and reads them from the original file.
        input_files: The files that `open_matrix` read it from.
        annotation_names: The columns of the source table that are not samples.

    Example:
        >>> jaxtca.open_matrix(cohort.betas)
        <Matrix: 200 sites × 120 samples>
    """

    sites: pd.Index
    samples: pd.Index
    labelled: bool = True
    sample_sheet: pd.DataFrame | None = None
    notes: tuple[Diagnostic, ...] = ()
    portable: bool = False
    input_files: frozenset[InputFile] = frozenset()
    annotation_names: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of sites and samples."""
        return len(self.sites), len(self.samples)

    @abstractmethod
    def read(self, rows: np.ndarray) -> np.ndarray:
        """Read the sites at the indices `rows`. This method is thread-safe.

        Args:
            rows: Indices into `sites`.

        Returns:
            Floats of shape (rows, samples), with NaN for missing values. The array may be a view of
            shared memory, so callers must not modify it.

        Example:
            >>> jaxtca.open_matrix(cohort.betas).read(np.arange(8)).shape
            (8, 120)
        """

    def read_scattered(self, rows: np.ndarray) -> np.ndarray:
        """Return `read(rows)` for unsorted `rows`, accessing the file in ascending order.

        Args:
            rows: Indices into `sites`, in any order.

        Returns:
            Floats of shape (rows, samples), in the order of `rows`.
        """
        return self.read(np.sort(rows))[np.argsort(np.argsort(rows))]

    def read_samples(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return `read(rows)` for only the samples at the indices `columns`.

        Args:
            rows: Indices into `sites`.
            columns: Indices into `samples`.

        Returns:
            Floats of shape (rows, columns).
        """
        return select_columns(self.read(rows), columns)

    def fingerprint(self) -> str:
        """Compute a digest that changes if the IDs or the values do.

        Returns:
            A SHA-256 digest, in hexadecimal.
        """
        sample_ids = "\0".join(self.samples.tolist())
        content = "\n".join((self._sites_digest, sample_ids, self._fingerprint_values()))
        return hashlib.sha256(content.encode()).hexdigest()

    @cached_property
    def _sites_digest(self) -> str:
        return hashlib.sha256("\0".join(self.sites.tolist()).encode()).hexdigest()

    def _fingerprint_values(self) -> str:
        """Hash all values. Subclasses override this if they can avoid reading them."""
        site_count, sample_count = self.shape
        digest = hashlib.sha256()
        chunk_rows = max(_HASH_CHUNK_VALUES // max(sample_count, 1), 1)
        for start in range(0, site_count, chunk_rows):
            chunk = self.read(np.arange(start, min(start + chunk_rows, site_count)))
            digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()

    def __repr__(self) -> str:
        return f"<Matrix: {len(self.sites):,} sites × {len(self.samples):,} samples>"


class ArrayMatrix(Matrix):
    """A matrix backed by a NumPy array."""

    def __init__(
        self, values: np.ndarray, sites: pd.Index, samples: pd.Index, labelled: bool = True
    ) -> None:
        self.values = values
        self.sites = sites
        self.samples = samples
        self.labelled = labelled

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.values[as_slice(rows)]


class MatrixView(Matrix):
    """Selected samples of another matrix, optionally transformed.

    Args:
        base: The underlying matrix.
        columns: Sample indices in `base`, in any order. The default is all samples.
        transform: An elementwise function. It must be picklable: a module-level function, or a
            `partial` of one.
    """

    def __init__(
        self,
        base: Matrix,
        columns: np.ndarray | None = None,
        transform: Callable[[np.ndarray], np.ndarray] | None = None,
    ) -> None:
        if columns is None:
            columns = np.arange(base.shape[1])
        self.sites = base.sites
        self.samples = base.samples[as_slice(columns)]
        self.labelled = base.labelled
        self.sample_sheet = base.sample_sheet
        self.notes = base.notes
        self.portable = base.portable
        self.input_files = base.input_files
        self.base = base
        self.columns = columns
        self.transform = transform

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self.read_samples(rows, np.arange(len(self.columns)))

    def read_samples(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        # Nested views compose their indices, so only the innermost matrix copies values.
        values = self.base.read_samples(rows, self.columns[columns])
        return values if self.transform is None else self.transform(values)

    @cached_property
    def _sites_digest(self) -> str:
        return self.base._sites_digest

    def _fingerprint_values(self) -> str:
        pickled_transform = pickle.dumps(self.transform).hex()
        return f"{self.base._fingerprint_values()} {self.columns.tolist()} {pickled_transform}"


def select_columns(values: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return `values[:, columns]`: a view if `columns` are consecutive, else a row-major copy."""
    if isinstance(column_slice := as_slice(columns), slice):
        return values[:, column_slice]
    selected = np.empty((len(values), len(columns)), values.dtype)
    copy_columns(values, columns, selected)
    return selected


def copy_columns(values: np.ndarray, columns: np.ndarray, out: np.ndarray) -> None:
    """Assign `out[:] = values[:, columns]` without NumPy's column-major intermediate copy."""
    run_starts = find_run_starts(columns).tolist()
    if len(run_starts) * _MIN_MEAN_RUN_LENGTH > len(columns) and values.flags.c_contiguous:
        np.take(values, columns, axis=1, out=out, mode="clip")  # mode="raise" buffers `out`
        return
    for start, stop in pairwise([*run_starts, len(columns)]):
        first_column = columns[start]
        out[:, start:stop] = values[:, first_column : first_column + stop - start]


def find_run_starts(indices: np.ndarray) -> np.ndarray:
    """Return the offsets in `indices` at which a run of consecutive integers starts."""
    return np.flatnonzero(np.diff(indices, prepend=-2) != 1)


def gather_rows(
    rows: np.ndarray,
    boundaries: np.ndarray,
    read_part: Callable[[int, np.ndarray], np.ndarray],
    out: np.ndarray,
) -> np.ndarray:
    """Fill and return `out` with `rows` of a matrix that is stored in consecutive parts.

    Args:
        rows: Row indices, in any order.
        boundaries: The first row of each part, followed by the total row count.
        read_part: Maps a part's index and row indices within that part to their values.
        out: An array with a row for each of `rows`.
    """
    part_indices = np.searchsorted(boundaries, rows, side="right") - 1
    for part_index in np.unique(part_indices).tolist():
        is_in_part = part_indices == part_index
        out[is_in_part] = read_part(part_index, rows[is_in_part] - boundaries[part_index])
    return out


def as_slice(indices: np.ndarray) -> slice | np.ndarray:
    """Convert consecutive `indices` to a slice, which indexes without a copy. Return others."""
    if len(indices) and (np.diff(indices) == 1).all():
        return slice(int(indices[0]), int(indices[-1]) + 1)
    return indices


def as_floats(values: np.ndarray) -> np.ndarray:
    """Convert all but unmasked float32 arrays to float64, with NaN for masked values."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(np.float64), np.nan)
    return np.asarray(values, np.float32 if values.dtype == np.float32 else np.float64)
