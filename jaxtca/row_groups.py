"""Regroup a stream of array blocks into groups of a fixed number of rows."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np


def regroup_rows(
    blocks: Iterable[Sequence[np.ndarray]], row_count: int
) -> Iterator[list[np.ndarray]]:
    """Yield the same rows in groups of `row_count`; the last group may be shorter.

    Args:
        blocks: Consecutive blocks. Each is a sequence of arrays with equal numbers of rows.
        row_count: The rows in a group. A group that lies within one block is a view of it.
    """
    pieces: list[list[np.ndarray]] = []
    buffered_count = 0
    for block in blocks:
        start = 0
        while start < len(block[0]):
            stop = min(len(block[0]), start + row_count - buffered_count)
            pieces.append([array[start:stop] for array in block])
            buffered_count += stop - start
            start = stop
            if buffered_count == row_count:
                yield _concatenate_pieces(pieces)
                pieces = []
                buffered_count = 0
    if pieces:
        yield _concatenate_pieces(pieces)


def _concatenate_pieces(pieces: list[list[np.ndarray]]) -> list[np.ndarray]:
    if len(pieces) == 1:
        return pieces[0]
    return [np.concatenate(arrays) for arrays in zip(*pieces, strict=True)]
