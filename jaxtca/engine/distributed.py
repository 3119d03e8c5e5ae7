"""Run blocks on the workers of a Dask cluster."""

import logging
import os
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import PyTree

from jaxtca.concurrency import map_futures
from jaxtca.engine.devices import floor_power_of_two
from jaxtca.engine.runner import BlockJob, BlockRunner
from jaxtca.engine.site_arrays import take_sites
from jaxtca.engine.source import BlockSource
from jaxtca.errors import InputError

if TYPE_CHECKING:
    from distributed import Client, Future


# Limits for one task. Values sent by the client pass through the scheduler, so their limit is
# lower.
_MAX_VALUES_READ_BY_WORKER = 1 << 23
_MAX_VALUES_SENT_BY_CLIENT = 1 << 20
# Seconds without a result before the workers are counted. It doubles each time there are none.
_INITIAL_TIMEOUT_SECONDS = 5.0

logger = logging.getLogger("jaxtca")


def connect_client(address: str) -> "Client":
    """Return a client of the scheduler at `address`."""
    try:
        from distributed import Client

        return Client(address, set_as_default=False)
    except ImportError as error:
        raise InputError("A cluster needs Dask: install jaxtca's `dask` extra.") from error
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from error


def get_task_site_count(job: BlockJob, source: BlockSource) -> int:
    """Return the number of sites in one Dask task."""
    values = _MAX_VALUES_READ_BY_WORKER if source.portable else _MAX_VALUES_SENT_BY_CLIENT
    return job.block_size or floor_power_of_two(values / source.shape[1])


def map_on_workers(
    client: "Client",
    job: BlockJob,
    source: BlockSource,
    rows: np.ndarray,
    by_site: PyTree,
    site_ranges: list[slice],
) -> Iterator[PyTree]:
    """Yield the result for each of the `site_ranges` of `rows`.

    The job and the source are tasks, not scattered data, so that Dask can recompute them when
    the worker that held them dies.
    """
    # A GPU would take larger blocks than a task holds, and fill them with padding.
    shape = min(job.shape[0], get_task_site_count(job, source)), job.shape[1]
    runner = client.submit(_WorkerBlockRunner, replace(job, shape=shape), pure=False)
    remote_source = (
        client.submit(_unwrap_source, _OpaqueArgument(source), pure=False)
        if source.portable
        else None
    )

    def submit_task(site_range: slice) -> "Future":
        rows_or_values = rows[site_range] if source.portable else source.read(rows[site_range])
        inputs = _OpaqueArgument((rows_or_values, take_sites(by_site, site_range)))
        return client.submit(_run_task, runner, remote_source, inputs, pure=False)

    def get_prefetch_count() -> int:
        """Count the workers each time, since a job scheduler may add some at any time."""
        return 2 * sum(client.nthreads().values()) + 2

    yield from map_futures(
        submit_task,
        site_ranges,
        get_prefetch_count,
        lambda future: _wait_for_result(client, future),
    )


def _wait_for_result(client: "Client", future: "Future") -> PyTree:
    from distributed import KilledWorker

    timeout_seconds = _INITIAL_TIMEOUT_SECONDS
    while True:
        try:
            return future.result(timeout=timeout_seconds)
        except KilledWorker as error:
            raise ChildProcessError(
                "Dask workers died repeatedly on the same block of sites, most likely for lack of "
                "memory. Give them more memory or fewer threads, or reduce the block size. The log "
                f"of the last one, {error.last_worker.address}, has the cause."
            ) from None
        except TimeoutError:
            if future.status == "error":  # the task itself raised it
                raise
        if not client.nthreads():
            logger.warning(
                "The Dask cluster has no workers. Waiting for one: check that its jobs are queued."
            )
            timeout_seconds *= 2


class _WorkerBlockRunner(BlockRunner):
    """Allocates GPU memory on demand. JAX would preallocate 75% in each worker of a node."""

    def __init__(self, job: BlockJob) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        super().__init__(job)

    def __reduce__(self) -> tuple[type, tuple[BlockJob]]:
        return _WorkerBlockRunner, (self.job,)


class _OpaqueArgument[T]:
    """Keeps Dask from searching an argument for tasks."""

    def __init__(self, value: T) -> None:
        self.value = value


def _unwrap_source(source: _OpaqueArgument[BlockSource]) -> BlockSource:
    return source.value


def _run_task(
    runner: BlockRunner,
    source: BlockSource | None,
    inputs: _OpaqueArgument[tuple[np.ndarray, PyTree]],
) -> PyTree:
    rows_or_values, by_site = inputs.value
    return runner(rows_or_values if source is None else source.read(rows_or_values), by_site)
