"""The loop over blocks of sites, which every analysis uses."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import chain
from numbers import Integral
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

import equinox as eqx
import jax
import numpy as np
from jaxtyping import PyTree
from tqdm import tqdm

from jaxtca.concurrency import get_numpy_thread_count, map_threaded
from jaxtca.engine import distributed
from jaxtca.engine.checkpoints import Checkpoint, open_checkpoint
from jaxtca.engine.device_cache import DeviceCache
from jaxtca.engine.devices import choose_thread_count, describe_devices
from jaxtca.engine.runner import BlockJob, BlockRunner, apply_jax_settings, cast_floats
from jaxtca.engine.site_arrays import SiteArrayBuilder, SiteBlock, regroup_blocks, take_sites
from jaxtca.engine.source import BlockSource
from jaxtca.errors import InputError
from jaxtca.messages import Parameter
from jaxtca.resources import limit_blas_threads

if TYPE_CHECKING:
    from distributed import Client

_compile_function = cache(eqx.filter_jit)
# The float64 arithmetic on this many sites stays in a core's cache.
_POSTPROCESS_SITE_COUNT = 1 << 13


class EngineOptions(TypedDict, total=False):
    """The keywords that every analysis takes to control its computation. See `Engine`."""

    precision: Literal["float32", "float64"]
    block_size: int | None
    progress: bool | None
    device: Literal["cpu", "gpu"] | None
    client: "Client | None"


class PassOptions(TypedDict, total=False):
    """Keywords of one pass over the sites. See `Engine.map`."""

    rows: np.ndarray | None
    bytes_per_site: int
    label: str
    unit: str


def _ignore_block(block: SiteBlock) -> None:
    """Store nothing, for a pass whose caller consumes each block itself."""


@dataclass(frozen=True)
class Engine:
    """Runs pure JAX functions, and returns NumPy.

    Attributes:
        precision: The floating-point type of all arrays on the device.
        block_size: Sites in a block. By default, it is chosen from the device's memory.
        progress: Whether to draw a progress bar. By default, only on a terminal or in a notebook.
        device: "cpu" or "gpu". By default, all GPUs if JAX has any.
        client: A `dask.distributed.Client`, whose workers then run the blocks.

    Raises:
        InputError: If an attribute has an invalid value.

    Example:
        >>> from jaxtca.engine import Engine
        >>> Engine(precision="float64").precision
        'float64'
    """

    precision: Literal["float32", "float64"] = "float32"
    block_size: int | None = None
    progress: bool | None = None
    device: Literal["cpu", "gpu"] | None = None
    client: "Client | None" = None
    _device_cache: DeviceCache = field(default_factory=DeviceCache, repr=False, compare=False)

    def __post_init__(self) -> None:
        if self.precision not in ("float32", "float64"):
            raise InputError(
                Parameter("precision"), f" must be 'float32' or 'float64', not {self.precision!r}."
            )
        if self.device not in (None, "cpu", "gpu"):
            raise InputError(Parameter("device"), f" must be 'cpu' or 'gpu', not {self.device!r}.")
        size = self.block_size
        if size is not None and (not isinstance(size, Integral) or size < 1):
            raise InputError(Parameter("block_size"), f" must be a positive integer, not {size!r}.")
        if self.client is not None and not hasattr(self.client, "nthreads"):
            raise InputError(
                Parameter("client"), f" must be a dask.distributed.Client, not {self.client!r}."
            )

    def call(self, function: Callable[..., PyTree], *arguments: PyTree) -> PyTree:
        """Compile and run `function(*arguments)` on this machine. Non-array leaves are static."""
        arguments = cast_floats(arguments, self.precision)
        checkpoint = open_checkpoint(lambda: self._list_dependencies(function, arguments))
        # Beside a cluster, this process leaves any GPU to the workers.
        with apply_jax_settings(self.precision, "cpu" if self.client else self.device):
            for _, leaves in list(checkpoint.replay()) if checkpoint else ():
                shapes = eqx.filter_eval_shape(function, *arguments)
                return jax.tree.unflatten(jax.tree.structure(shapes), leaves)
            result = jax.device_get(_compile_function(function)(*arguments))
        if checkpoint:
            checkpoint.append(slice(0, 1), jax.tree.leaves(result))
        return result

    def map(
        self,
        function: Callable[..., PyTree],
        source: BlockSource,
        shared: PyTree,
        by_site: PyTree = None,
        *,
        rows: np.ndarray | None = None,
        bytes_per_site: int,
        label: str,
        unit: str = "sites",
        max_site_count: int | None = None,
        full_optimization: bool = False,
        variable_iterations: bool = False,
        postprocess_block: Callable[[PyTree], PyTree] | None = None,
    ) -> PyTree:
        """Return `function(values, shared, by_site)` for all sites, as a pytree of arrays.

        Args:
            function: Pure and defined at module level. It takes a block of `values` (sites ×
                samples) and returns a pytree of arrays with sites on the first axis.
            source: The matrix.
            shared: A pytree that every block receives. Its non-array leaves are static.
            by_site: A pytree of arrays with one row for each of `rows`.
            rows: Indices in `source`, at least one; all by default. The block shape does not
                depend on them, so a pass over a subsample or unconverged sites does not recompile.
            bytes_per_site: The function's working memory in float32, roughly.
            label: For the progress bar.
            unit: What the bar counts.
            max_site_count: Caps the block size; by default, the source's number of sites. A pass
                over a copy of some sites gives the whole matrix's, to share its program.
            full_optimization: Whether it runs long enough to repay a slower compilation.
            variable_iterations: Whether some sites take many times the iterations of others.
            postprocess_block: Runs on the host, on the results of some thousand sites at a time,
                while later blocks are computed. Its return value replaces those results.
        """
        rows = np.arange(source.shape[0]) if rows is None else rows
        shape = max_site_count or source.shape[0], source.shape[1]
        job = self._create_job(
            function,
            shape,
            shared,
            bytes_per_site,
            full_optimization=full_optimization,
            variable_iterations=variable_iterations,
        )
        checkpoint = open_checkpoint(
            lambda: self._list_dependencies(function, (source.fingerprint(), rows, shared, by_site))
        )
        builder = SiteArrayBuilder(len(rows))
        store_block = builder.add_block if postprocess_block is None else _ignore_block

        def generate_blocks() -> Iterator[SiteBlock]:
            completed_count = 0
            structure = cache(
                lambda: BlockRunner(job).infer_result_structure(take_sites(by_site, slice(1)))
            )
            for sites, leaves in checkpoint.replay() if checkpoint else ():
                block = SiteBlock(sites, jax.tree.unflatten(structure(), leaves))
                store_block(block)
                yield block
                completed_count = sites.stop
            if completed_count < len(rows):
                for block in self._run_blocks(
                    job, source, rows, by_site, label, unit, completed_count, store_block
                ):
                    if checkpoint:
                        checkpoint.append(block.sites, jax.tree.leaves(block.arrays))
                    yield block

        def store_postprocessed(block: SiteBlock) -> None:
            assert postprocess_block is not None
            builder.add_block(SiteBlock(block.sites, postprocess_block(block.arrays)))

        if postprocess_block is None:
            deque(generate_blocks(), 0)
        else:
            chunks = regroup_blocks(generate_blocks(), _POSTPROCESS_SITE_COUNT)
            with limit_blas_threads():
                deque(map_threaded(store_postprocessed, chunks, get_numpy_thread_count()), 0)
        return builder.arrays

    def stream(
        self,
        function: Callable[..., PyTree],
        source: BlockSource,
        shared: PyTree,
        by_site: PyTree = None,
        *,
        rows: np.ndarray | None = None,
        bytes_per_site: int,
        label: str,
        unit: str = "sites",
        full_optimization: bool = False,
        is_reduction: bool = False,
        max_thread_count: int | None = None,
    ) -> Iterator[SiteBlock]:
        """Yield each block of `map`'s result with its slice of `rows`, for very large results.

        `max_thread_count` bounds the blocks in flight, and so the memory if one row is large.
        """
        rows = np.arange(source.shape[0]) if rows is None else rows
        job = self._create_job(
            function,
            source.shape,
            shared,
            bytes_per_site,
            full_optimization=full_optimization,
            is_reduction=is_reduction,
        )
        return self._run_blocks(
            job, source, rows, by_site, label, unit, max_thread_count=max_thread_count
        )

    def sum(
        self,
        function: Callable[..., PyTree],
        source: BlockSource,
        shared: PyTree,
        by_site: PyTree = None,
        **options: Unpack[PassOptions],
    ) -> PyTree:
        """Return the float64 sum over blocks of `function(values, shared, by_site, weight)`.

        `weight` is 1 for a site and 0 for padding.
        """
        total = None
        for _, block in self.stream(
            function, source, shared, by_site, is_reduction=True, **options
        ):
            total = block if total is None else jax.tree.map(np.add, total, block)
        return total

    def open_checkpoint(
        self, function: Callable[..., PyTree], source: BlockSource, *inputs: PyTree
    ) -> Checkpoint | None:
        """Return a checkpoint for a `stream` that goes to disk; None outside `resumable`."""
        return open_checkpoint(
            lambda: self._list_dependencies(function, (source.fingerprint(), inputs))
        )

    def create_progress_bar(
        self, label: str, total: int, unit: str, completed_count: int = 0
    ) -> tqdm:
        """Create a progress bar. By default it appears only after one second."""
        is_disabled = None if self.progress is None else not self.progress
        delay = 0 if self.progress else 1
        return tqdm(
            desc=label,
            total=total,
            initial=completed_count,
            unit=f" {unit}",
            disable=is_disabled,
            delay=delay,
        )

    def _create_job(
        self,
        function: Callable[..., PyTree],
        shape: tuple[int, int],
        shared: PyTree,
        size: int,
        **job_options: bool,
    ) -> BlockJob:
        block_size = None if self.block_size is None else int(self.block_size)
        return BlockJob(
            function, shared, shape, size, self.precision, block_size, self.device, **job_options
        )

    def _run_blocks(
        self,
        job: BlockJob,
        source: BlockSource,
        rows: np.ndarray,
        by_site: PyTree,
        label: str,
        unit: str,
        completed_count: int = 0,
        store_block: Callable[[SiteBlock], None] = _ignore_block,
        max_thread_count: int | None = None,
    ) -> Iterator[SiteBlock]:
        def split_sites(size: int) -> list[slice]:
            return [
                slice(i, min(i + size, len(rows))) for i in range(completed_count, len(rows), size)
            ]

        def store_result(sites: slice, arrays: PyTree) -> SiteBlock:
            store_block(SiteBlock(sites, arrays))
            return SiteBlock(sites, arrays)

        def run_block(sites: slice) -> SiteBlock:
            return store_result(
                sites, runner.run_rows(source, rows[sites], take_sites(by_site, sites))
            )

        results: Iterator[SiteBlock]
        if self.client is None:
            runner = BlockRunner(job)
            runner.attach_cache(self._device_cache, source, rows[completed_count:])
            site_ranges = split_sites(runner.block_site_count)
            device_name = describe_devices(runner.devices)
            thread_count = choose_thread_count(runner.devices)
            thread_count = min(thread_count, max_thread_count or thread_count)
            # The first block runs alone, so that the program compiles once. Then reading overlaps
            # computing, and every core has a block.
            results = chain(
                map(run_block, site_ranges[:1]),
                map_threaded(run_block, site_ranges[1:], thread_count),
            )
        else:
            site_ranges = split_sites(distributed.get_task_site_count(job, source))
            device_name = "Dask's workers"
            results = map(
                store_result,
                site_ranges,
                distributed.map_on_workers(self.client, job, source, rows, by_site, site_ranges),
            )
        with self.create_progress_bar(
            f"{label} on {device_name}", len(rows), unit, completed_count
        ) as progress_bar:
            for block in results:
                progress_bar.update(block.sites.stop - block.sites.start)
                yield block

    def _list_dependencies(self, function: Callable[..., PyTree], inputs: PyTree) -> list[object]:
        """List the inputs of a result, in float32 so that last bits do not differ by machine."""
        return [function, self.precision, *jax.tree.leaves(cast_floats(inputs, "float32"))]
