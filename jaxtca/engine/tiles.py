"""Combine two sources, to compute on pairs of their rows, such as sites and nearby variants."""

import hashlib
from dataclasses import dataclass

import numpy as np

from jaxtca.engine.source import BlockSource


@dataclass(frozen=True)
class RowRanges:
    """For each tile, a range of one source's rows.

    Attributes:
        source: Its columns are the samples.
        order: Row indices in the source. Tile t has `order[start[t] : stop[t]]`, at least one.
        padded_row_count: The row count to which each range is padded with zeros.
    """

    source: BlockSource
    order: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    padded_row_count: int

    @classmethod
    def from_single_rows(cls, source: BlockSource, rows: np.ndarray) -> "RowRanges":
        """Create ranges of one row for each tile."""
        return cls(source, rows, np.arange(len(rows)), np.arange(len(rows)) + 1, 1)

    def read_into(self, tiles: np.ndarray, out: np.ndarray) -> None:
        """Read these tiles' ranges into `out`, which is tiles × padded rows × samples."""
        if self.padded_row_count == 1:
            rows, inverse_indices = np.unique(self.order[self.start[tiles]], return_inverse=True)
            out[:, 0] = self.source.read(rows)[inverse_indices]
            return
        for tile, tile_values in zip(tiles, out, strict=True):
            rows = self.order[self.start[tile] : self.stop[tile]]
            tile_values[: len(rows)] = self.source.read(rows)


class TileSource:
    """A source whose row is a tile: a row range of each of two sources, stacked and flattened.

    The engine then shards, sends and resumes tiles as it does sites.
    """

    def __init__(self, upper: RowRanges, lower: RowRanges, precision: str) -> None:
        self._upper = upper
        self._lower = lower
        self._precision = precision
        # A worker decodes a file in chunks, so rows in random order would each cost a whole chunk.
        self.portable = all(
            ranges.source.portable and _is_mostly_increasing(ranges.order)
            for ranges in (upper, lower)
        )

    @property
    def shape(self) -> tuple[int, int]:
        row_count = self._upper.padded_row_count + self._lower.padded_row_count
        return len(self._upper.start), row_count * self._upper.source.shape[1]

    def read(self, rows: np.ndarray) -> np.ndarray:
        flat_tiles = np.zeros((len(rows), self.shape[1]), self._precision)
        tiles = flat_tiles.reshape(len(rows), -1, self._upper.source.shape[1])
        with np.errstate(over="ignore"):
            self._upper.read_into(rows, tiles[:, : self._upper.padded_row_count])
            self._lower.read_into(rows, tiles[:, self._upper.padded_row_count :])
        return flat_tiles

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for ranges in (self._upper, self._lower):
            digest.update(f"{ranges.source.fingerprint()} {ranges.padded_row_count}".encode())
            for indices in (ranges.order, ranges.start, ranges.stop):
                digest.update(np.ascontiguousarray(indices, np.int64).data)
        return digest.hexdigest()


def _is_mostly_increasing(rows: np.ndarray) -> bool:
    """Return whether at most a quarter of the steps decrease; in random order, half do."""
    return bool(np.count_nonzero(np.diff(rows) < 0) <= len(rows) / 4)
