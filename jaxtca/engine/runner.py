"""Run a block function, with the inputs that its blocks share, on this machine's devices."""

import logging
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, make_single_device_sharding
from jaxtyping import PyTree

from jaxtca.engine.device_cache import DeviceCache, DeviceMatrixView
from jaxtca.engine.devices import (
    choose_device_site_count,
    get_compiler_options,
    get_local_devices,
    get_memory_limit,
)
from jaxtca.engine.site_arrays import take_sites
from jaxtca.engine.source import BlockSource

_SHARDED = PartitionSpec("sites")
_REPLICATED = PartitionSpec()

logger = logging.getLogger("jaxtca")


@dataclass(frozen=True)
class BlockJob:
    """A picklable description of a pass, independent of any machine.

    Attributes:
        shape: The maximum number of sites in a block, and the number of samples.
        is_reduction: Whether the function also takes weights, and returns sums over the sites.

    The other attributes are as in `Engine` and `Engine.map`.
    """

    function: Callable[..., PyTree]
    shared: PyTree
    shape: tuple[int, int]
    bytes_per_site: int
    precision: str
    block_size: int | None
    device: str | None
    is_reduction: bool = False
    full_optimization: bool = False
    variable_iterations: bool = False


class BlockRunner:
    """Runs a job on any number of sites, in blocks of one shape, sharded over the devices."""

    def __init__(self, job: BlockJob) -> None:
        self.job = job
        self.devices = get_local_devices(job.device)
        self._is_accelerator = get_memory_limit(self.devices[0]) is not None
        self.block_site_count = _choose_block_site_count(job, self.devices)
        arrays, static = eqx.partition(cast_floats(job.shared, job.precision), eqx.is_array)
        leaves, tree_structure = jax.tree.flatten(static)
        self._program = _build_program(
            job.function,
            tuple(leaves),
            tree_structure,
            self.devices,
            job.is_reduction,
            job.full_optimization,
        )
        with apply_jax_settings(job.precision, job.device):
            self._arrays = jax.device_put(arrays, _create_sharding(self.devices, _REPLICATED))
        self._resize_lock = threading.Lock()
        self._device_cache = DeviceCache()
        self._device_view: DeviceMatrixView | None = None

    def attach_cache(
        self, device_cache: DeviceCache, source: BlockSource, rows: np.ndarray
    ) -> None:
        """Let `run_rows` read these rows from the device cache, if that saves uploads."""
        self._device_cache = device_cache
        self._device_view = device_cache.get_view(source, rows, self.job.precision, self.devices[0])

    def run_rows(self, source: BlockSource, rows: np.ndarray, by_site: PyTree) -> PyTree:
        """Return the function's result for these rows of the source."""
        if self._device_view is None:
            return self(source.read(rows), by_site)

        def read_values(selection: np.ndarray | slice) -> np.ndarray | jax.Array:
            device_view = self._device_view
            if device_view is None:  # the cache was evicted to free memory
                return cast_floats(source.read(rows[selection]), self.job.precision)
            return device_view.read(rows[selection])

        return self._run_blocks(read_values, len(rows), by_site)

    def __call__(self, values: np.ndarray, by_site: PyTree) -> PyTree:
        """Return the function's result for these values."""
        return self._run_blocks(
            cast_floats(values, self.job.precision).__getitem__, len(values), by_site
        )

    def infer_result_structure(self, by_site: PyTree) -> jax.tree_util.PyTreeDef:
        """Return the structure of the result's pytree, without computing it."""
        values = np.zeros((self.block_site_count, self.job.shape[1]), self.job.precision)
        by_site = take_sites(
            cast_floats(by_site, self.job.precision), _pad_selection(0, 1, self.block_site_count)
        )
        with apply_jax_settings(self.job.precision, self.job.device):
            return jax.tree.structure(self._program.trace(values, self._arrays, by_site).out_info)

    def _run_blocks(
        self, read_values: Callable[..., np.ndarray | jax.Array], site_count: int, by_site: PyTree
    ) -> PyTree:
        """Run the sites block by block. If the device runs out of memory, continue with less."""
        by_site = cast_floats(by_site, self.job.precision)
        results = []
        completed_count = 0
        while completed_count < site_count:
            size = self.block_site_count
            count = min(size, site_count - completed_count)
            selection = _pad_selection(completed_count, count, size)
            try:
                with apply_jax_settings(self.job.precision, self.job.device):
                    results.append(
                        self._run_block(
                            read_values(selection), take_sites(by_site, selection), count
                        )
                    )
                completed_count += count
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                if not any(
                    marker in str(error) for marker in ("RESOURCE_EXHAUSTED", "Out of memory")
                ):
                    raise
                self._reduce_memory_use(size, error)
        if len(results) == 1:
            return results[0]
        return jax.tree.map(
            lambda *a: sum(a) if self.job.is_reduction else np.concatenate(a), *results
        )

    def _run_block(self, values: np.ndarray | jax.Array, by_site: PyTree, count: int) -> PyTree:
        """Run one padded block, and return the result for its first `count` sites."""
        if self._is_accelerator:
            # Blocks from the host and from the device need the same sharding, or each would
            # compile.
            values = jax.device_put(values, _create_sharding(self.devices, _SHARDED))
        if self.job.is_reduction:
            weight = (np.arange(len(values)) < count).astype(values.dtype)
            sums = jax.device_get(self._program(values, self._arrays, by_site, weight))
            return jax.tree.map(lambda by_device: by_device.sum(0, dtype=float), sums)
        return take_sites(
            jax.device_get(self._program(values, self._arrays, by_site)), slice(count)
        )

    def _reduce_memory_use(self, size: int, error: Exception) -> None:
        count = len(self.devices)
        with self._resize_lock:
            if self._device_view is not None:
                self._device_view = None
                self._device_cache.clear()
            elif size == count:
                message = "The device has too little free memory for even one site."
                raise MemoryError(message) from error
            elif self.block_site_count == size:
                self.block_site_count = size // count // 2 * count
                logger.warning(
                    "Out of device memory: continuing with blocks of %d sites.",
                    self.block_site_count,
                )


def _choose_block_site_count(job: BlockJob, devices: tuple[jax.Device, ...]) -> int:
    sites, samples = job.shape
    if job.block_size is None:
        item_bytes = np.dtype(job.precision).itemsize
        working_bytes = job.bytes_per_site * item_bytes / 4
        sites_per_device = choose_device_site_count(
            devices[0], working_bytes, samples * item_bytes, job.variable_iterations
        )
    else:
        sites_per_device = -(-job.block_size // len(devices))
    max_needed = 1 << ((sites - 1) // len(devices)).bit_length()
    return len(devices) * min(sites_per_device, max_needed)


@contextmanager
def apply_jax_settings(precision: str, device: str | None) -> Iterator[None]:
    """Set JAX's precision and default device, for the current thread only."""
    with (
        jax.enable_x64(precision == "float64"),
        jax.default_matmul_precision("highest"),
        jax.default_device(get_local_devices(device)[0]),
    ):
        yield


def cast_floats(tree: PyTree, precision: str) -> PyTree:
    """Cast floating-point arrays to `precision`. A value that overflows becomes infinite."""

    def cast_leaf(leaf: PyTree) -> PyTree:
        is_float = isinstance(leaf, np.ndarray | np.floating) and leaf.dtype.kind == "f"
        return np.asarray(leaf, precision, order="C") if is_float else leaf

    with np.errstate(over="ignore"):
        return jax.tree.map(cast_leaf, tree)


def _pad_selection(start: int, count: int, size: int) -> slice | np.ndarray:
    """Pad a short block with its last site, which adds no new failure or iterations."""
    if count == size:
        return slice(start, start + size)
    return start + np.minimum(np.arange(size), count - 1)


def _create_sharding(devices: tuple[jax.Device, ...], spec: PartitionSpec) -> Sharding:
    if len(devices) == 1:
        return make_single_device_sharding(devices[0])
    return NamedSharding(Mesh(devices, "sites"), spec)


@cache
def _build_program(
    function: Callable[..., PyTree],
    leaves: tuple[Hashable, ...],
    tree_structure: jax.tree_util.PyTreeDef,
    devices: tuple[jax.Device, ...],
    is_reduction: bool,
    full_optimization: bool,
) -> jax.stages.Wrapped:
    """Return the jitted function. `leaves` and `tree_structure` are the static shared inputs."""
    static = jax.tree.unflatten(tree_structure, leaves)

    def run_block(values: jax.Array, arrays: PyTree, *by_site: PyTree) -> PyTree:
        # XLA 0.11 crashes on a sharded argument that is empty, so none is ever read.
        arrays, by_site = jax.tree.map(
            lambda a: a if a.size else jnp.zeros_like(a), (arrays, by_site)
        )
        result = function(values, eqx.combine(arrays, static), *by_site)
        return jax.tree.map(lambda a: a[None], result) if is_reduction else result

    run_block.__name__ = function.__name__
    options = get_compiler_options(devices[0], full_optimization)
    if len(devices) == 1:
        return jax.jit(run_block, compiler_options=options)
    # Under `shard_map` each device runs its own loops, and none waits for another.
    mesh = Mesh(devices, "sites")
    specs = (_SHARDED, _REPLICATED, _SHARDED, _SHARDED)[: 3 + is_reduction]
    sharded = jax.shard_map(
        run_block, mesh=mesh, in_specs=specs, out_specs=_SHARDED, check_vma=False
    )
    return jax.jit(sharded, compiler_options=options)
