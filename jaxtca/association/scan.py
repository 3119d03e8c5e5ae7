"""Passes of the block functions over the sites, for one or several designs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from jaxtca.association.association_block import (
    BlockStatistics,
    associate_block,
    associate_permuted_block,
)
from jaxtca.association.whitened_design import (
    PermutedDesigns,
    PhenotypeTerms,
    WhitenedDesign,
    stack_permuted_designs,
)
from jaxtca.data.alignment import select_matrix_samples
from jaxtca.engine import Engine, SiteArrayBuilder, SiteBlock, map_with_missing_rerun
from jaxtca.io.matrix import ArrayMatrix, Matrix

# The number of values that are kept in memory while several designs are run over them.
MAX_CHUNK_VALUE_COUNT = 1 << 26


class ScanSites(NamedTuple):
    """The sites to test.

    Attributes:
        matrix: The betas.
        rows: The sites' indices in `matrix`.
        is_unfitted: Whether the model has no fit for each of `rows`.
    """

    matrix: Matrix
    rows: np.ndarray
    is_unfitted: np.ndarray

    def select_sites(self, index: slice | np.ndarray) -> "ScanSites":
        """Return the sites at `index` of `rows`."""
        return ScanSites(self.matrix, self.rows[index], self.is_unfitted[index])

    def count_chunks(self) -> int:
        """Count the chunks of `MAX_CHUNK_VALUE_COUNT` values that the sites need."""
        return -(-len(self.rows) * self.matrix.shape[1] // MAX_CHUNK_VALUE_COUNT)

    def load_into_memory(self) -> "ScanSites":
        """Read the sites into an array, so that further passes do not read the file."""
        matrix = self.matrix
        loaded = ArrayMatrix(matrix.read(self.rows), matrix.sites[self.rows], matrix.samples)
        return ScanSites(loaded, np.arange(len(self.rows)), self.is_unfitted)


class ScanTask(NamedTuple):
    """One design to run over the sites.

    Attributes:
        design: The input of the block function.
        sample_mask: The samples of the matrix that `design` is for.
        postprocess_block: Converts the results of some sites on the host, to a record of arrays by
            site. For `run_task`, the record must have the field `observed_count`.
    """

    design: WhitenedDesign
    sample_mask: np.ndarray
    postprocess_block: Callable[[BlockStatistics], Any]


def scan_sites(engine: Engine, sites: ScanSites, tasks: Sequence[ScanTask]) -> list[Any]:
    """Return the postprocessed results of each of `tasks`, reading the matrix only once."""
    if len(tasks) == 1:
        return [run_task(engine, sites, tasks[0])]
    chunk_count = sites.count_chunks()
    if chunk_count == 1:
        loaded = sites.load_into_memory()
        return [run_task(engine, loaded, task) for task in tasks]
    site_count = len(sites.rows)
    row_count = -(-site_count // chunk_count)
    builders = [SiteArrayBuilder(site_count) for _ in tasks]
    for start in range(0, site_count, row_count):
        index = slice(start, start + row_count)
        loaded = sites.select_sites(index).load_into_memory()
        for task, builder in zip(tasks, builders, strict=True):
            builder.add_block(SiteBlock(index, run_task(engine, loaded, task)))
    return [builder.arrays for builder in builders]


def run_task(engine: Engine, sites: ScanSites, task: ScanTask) -> Any:
    """Run `task` on all `sites`, and rerun any with missing values that its design disallows."""

    def map_sites(allow_missing: bool, index: slice | np.ndarray) -> Any:
        design = task.design._replace(allow_missing=allow_missing)
        selected = sites.select_sites(index)
        return _map_blocks(engine, associate_block, design, selected, task._replace(design=design))

    return map_with_missing_rerun(
        map_sites, lambda results: results.observed_count == 0, task.design.allow_missing
    )


def run_permuted_task(
    engine: Engine, sites: ScanSites, task: ScanTask, terms: Sequence[PhenotypeTerms]
) -> Any:
    """Run `task` for all permutations in `terms` at once. Results are sites × permutations."""
    if engine.block_size is not None:  # the user chose it for the memory of a single design
        engine = replace(engine, block_size=max(engine.block_size // len(terms), 1))
    designs = stack_permuted_designs(task.design, terms)
    return _map_blocks(engine, associate_permuted_block, designs, sites, task, len(terms))


def _map_blocks(
    engine: Engine,
    block_function: Callable[..., BlockStatistics],
    shared: WhitenedDesign | PermutedDesigns,
    sites: ScanSites,
    task: ScanTask,
    design_count: int = 1,
) -> Any:
    n, m = task.design.tested_basis.shape
    floats_per_site = 7 * n + 12 * m * m
    if task.design.exact_missing and task.design.allow_missing:
        floats_per_site += 4 * m * n
    return engine.map(
        block_function,
        select_matrix_samples(sites.matrix, task.sample_mask),
        shared,
        sites.is_unfitted,
        rows=sites.rows,
        bytes_per_site=4 * floats_per_site * design_count,
        label="Testing",
        postprocess_block=task.postprocess_block,
    )
