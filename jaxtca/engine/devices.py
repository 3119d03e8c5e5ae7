"""Select the devices, and the number of sites in a block on each."""

import logging
from functools import cache
from pathlib import Path

import jax

from jaxtca.errors import InputError
from jaxtca.resources import get_core_count

# A CPU is fastest on blocks that stay in its cache.
_CPU_BLOCK_BYTES = 16 << 20
# A block iterates until its slowest site converges, and small blocks cost a CPU little.
_MAX_VARIABLE_ITERATION_CPU_SITES = 64
# Even beyond the cache, a block should fill a vector register: eight floats.
_MIN_BLOCK_SITES = 8
# An accelerator needs large blocks, but several are in flight so that transfers overlap
# computation.
_BLOCK_MEMORY_PROPORTION = 0.08
MAX_INPUT_BYTES = 64 << 20
_MAX_BLOCK_SITES = 1 << 16
_DEVICE_FILE_DIRECTORY = Path("/dev")

logger = logging.getLogger("jaxtca")


@cache
def get_local_devices(platform: str | None) -> tuple[jax.Device, ...]:
    """Return this machine's devices of one platform; by default, of JAX's default backend."""
    try:
        devices = tuple(jax.local_devices(backend=platform))
    except RuntimeError as error:
        raise InputError(f"JAX has no {platform or 'usable'} device here: {error}") from error
    on_cpu = devices[0].platform == "cpu"
    if platform is None and on_cpu and any(_DEVICE_FILE_DIRECTORY.glob("nvidia[0-9]*")):
        logger.warning(
            "This machine has an NVIDIA GPU, but JAX cannot use it, so the CPU is computing. "
            "Install jaxtca's `cuda` extra, and check JAX_PLATFORMS and CUDA_VISIBLE_DEVICES."
        )
    logger.info("Computing on %s.", describe_devices(devices))
    return devices


def describe_devices(devices: tuple[jax.Device, ...]) -> str:
    """Return the count and model of the devices, for messages."""
    if devices[0].platform == "cpu" and len(devices) == 1:
        return f"the CPU ({get_core_count()} cores)"
    return f"{len(devices)} × {devices[0].device_kind}"


def get_memory_limit(device: jax.Device) -> int | None:
    """Return the bytes that JAX may allocate on an accelerator, or None for a CPU."""
    return (device.memory_stats() or {}).get("bytes_limit")


def choose_device_site_count(
    device: jax.Device, work_bytes: float, input_bytes: int, variable_iterations: bool = False
) -> int:
    """Return the sites in one device's block, from the working and input bytes of one site.

    It is a power of two, so that similar jobs share a compiled program.
    """
    memory_limit = get_memory_limit(device)
    budget = _BLOCK_MEMORY_PROPORTION * memory_limit if memory_limit else _CPU_BLOCK_BYTES
    maximum = (
        _MAX_VARIABLE_ITERATION_CPU_SITES
        if variable_iterations and not memory_limit
        else _MAX_BLOCK_SITES
    )
    max_fitting_sites = min(budget / work_bytes, MAX_INPUT_BYTES / input_bytes, maximum)
    minimum = min(_MIN_BLOCK_SITES, MAX_INPUT_BYTES / work_bytes)
    return floor_power_of_two(max(max_fitting_sites, minimum))


def floor_power_of_two(maximum: float) -> int:
    """Return the largest power of two up to `maximum`, and at least 1."""
    return 1 << (max(int(maximum), 1).bit_length() - 1)


def choose_thread_count(devices: tuple[jax.Device, ...]) -> int:
    """Return one thread for each core and one for reading, within an accelerator's memory."""
    return min(get_core_count() + 1, 32 if devices[0].platform == "cpu" else 8)


def get_compiler_options(
    device: jax.Device, full_optimization: bool
) -> dict[str, int | bool | str]:
    """Return XLA's options for a block program.

    On a CPU they halve the compilation time, at no cost to programs of matrix products, unless
    `full_optimization` is requested. They also enable AVX-512 where the processor has it.
    """
    if device.platform != "cpu":
        return {}
    options: dict[str, int | bool | str] = {"xla_cpu_prefer_vector_width": 512}
    if full_optimization:
        return options
    options["xla_backend_optimization_level"] = 2
    # Each core has a block of its own, so splitting a block's loops only moves data between them.
    options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return options
