"""Assemble and index pytrees of arrays whose first axis is the sites."""

import threading
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import PyTree

from jaxtca.row_groups import regroup_rows


class SiteBlock(NamedTuple):
    """A range of consecutive sites, and a pytree of arrays with a row for each."""

    sites: slice
    arrays: PyTree


class SiteArrayBuilder:
    """Assembles arrays by site from blocks. Threads may add blocks, and so share page faults."""

    def __init__(self, site_count: int) -> None:
        self.arrays: PyTree = None
        self._site_count = site_count
        self._allocation_lock = threading.Lock()

    def add_block(self, block: SiteBlock) -> None:
        """Copy a block into its rows, allocating the arrays on the first call."""
        with self._allocation_lock:
            if self.arrays is None:
                self.arrays = jax.tree.map(self._allocate_like, block.arrays)
        put_sites(self.arrays, block.sites, block.arrays)

    def _allocate_like(self, block: np.ndarray) -> np.ndarray:
        """Keep the block's memory layout, so that contiguous columns stay contiguous."""
        return np.empty_like(block, shape=(self._site_count, *block.shape[1:]))


def put_sites(arrays: PyTree, selection: slice | np.ndarray, replacement: PyTree) -> None:
    """Overwrite the selected sites of a pytree of arrays."""
    for target, values in zip(jax.tree.leaves(arrays), jax.tree.leaves(replacement), strict=True):
        target[selection] = values


def take_sites(tree: PyTree, selection: slice | np.ndarray) -> PyTree:
    """Return the selected sites of a pytree of arrays."""
    return jax.tree.map(lambda leaf: leaf[selection], tree)


def regroup_blocks(blocks: Iterator[SiteBlock], site_count: int) -> Iterator[SiteBlock]:
    """Yield the same consecutive sites in blocks of `site_count`; the last may be shorter."""
    first_block = next(blocks)
    structure = jax.tree.structure(first_block.arrays)
    start = first_block.sites.start
    block_leaves = (jax.tree.leaves(block.arrays) for block in chain([first_block], blocks))
    for leaves in regroup_rows(block_leaves, site_count):
        stop = start + len(leaves[0])
        yield SiteBlock(slice(start, stop), jax.tree.unflatten(structure, leaves))
        start = stop
