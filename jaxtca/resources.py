"""The cores and memory available to this process, which on a cluster are fewer than the node's.

Slurm and containers set their limits on a cgroup (v1 or v2) above the process's own. `proclimits`
reads those ancestors, which Dask does not.
"""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache

import proclimits
import psutil
import threadpoolctl

_blas_limit_lock = threading.Lock()


def get_core_count() -> int:
    """Return the number of cores in the process's affinity mask, capped by its CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return math.ceil(min(allowed or 1, _get_cpu_quota()))


def get_free_memory_bytes() -> int:
    """Return the available memory, capped by the cgroup's limit."""
    free_bytes = psutil.virtual_memory().available
    budget = proclimits.get_memory_budget()
    return free_bytes if budget is None else min(free_bytes, budget.available)


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread while other threads use the cores, as its idle threads busy-wait.

    The limit applies to the whole process, so only the outermost caller sets and restores it.
    """
    with ExitStack() as stack:
        if _blas_limit_lock.acquire(blocking=False):
            stack.callback(_blas_limit_lock.release)
            stack.enter_context(threadpoolctl.threadpool_limits(1, "blas"))
        yield


@cache
def _get_cpu_quota() -> float:
    return proclimits.get_cpu_limit() or math.inf
