"""The interface that the engine requires of a matrix."""

from collections.abc import Callable
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np


class BlockSource(Protocol):
    """A matrix that can be read by rows.

    Attributes:
        portable: Whether a pickled copy is small, and reads the same values on another machine.
    """

    portable: bool

    @property
    def shape(self) -> tuple[int, int]: ...

    def read(self, rows: np.ndarray) -> np.ndarray: ...

    def fingerprint(self) -> str: ...


@runtime_checkable
class ColumnViewSource(Protocol):
    """A source that selects columns of another, and optionally transforms the values."""

    base: BlockSource
    columns: slice | np.ndarray
    transform: Callable[[np.ndarray], np.ndarray] | None


class ColumnSelection(NamedTuple):
    """A source expressed as columns of the base source that stores its values."""

    base: BlockSource
    columns: np.ndarray


def resolve_column_selection(source: BlockSource) -> ColumnSelection:
    """Resolve views that only select columns, so that they can share one copy on a device."""
    columns = np.arange(source.shape[1])
    while isinstance(source, ColumnViewSource) and source.transform is None:
        columns = np.arange(source.base.shape[1])[source.columns][columns]
        source = source.base
    return ColumnSelection(source, columns)
