"""Measure work in a process of its own, so that imports and compilation count."""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from typing import NamedTuple

# The standard workload's model, for a cohort from `jaxtca.simulate`.
MODEL = {"cell_covariates": "disease + age", "global_covariates": "sex + plate + smoking"}
MODEL_FLAGS = tuple(f"--{name.replace('_', '-')}={value}" for name, value in MODEL.items())


class CommandCost(NamedTuple):
    seconds: float
    gigabytes: float


def measure_command(*arguments, cache=None) -> CommandCost:
    """Return the wall time and peak memory of a command; cold without a `cache` directory."""
    with tempfile.TemporaryDirectory() as empty_directory:
        caches = dict.fromkeys(
            ("JAX_COMPILATION_CACHE_DIR", "MPLCONFIGDIR"), str(cache or empty_directory)
        )
        start = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "jaxtca", *map(str, arguments)],
            env=os.environ | caches,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
        )
        with process.stderr:
            messages = process.stderr.read()
        _, process.returncode, resource_usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if process.returncode:
        raise SystemExit(f"jaxtca {arguments[0]} failed:\n{messages}")
    return CommandCost(
        seconds, resource_usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9
    )


def run_in_new_process(function, *arguments):
    """Run `function(*arguments)` in a new interpreter with no compilation cache."""
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"
    try:
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, *arguments).result()
    finally:
        del os.environ["JAX_ENABLE_COMPILATION_CACHE"]


def time_call(function, *arguments, **keywords):
    """Return the wall time of one call, and its result."""
    start = time.perf_counter()
    result = function(*arguments, **keywords)
    return time.perf_counter() - start, result
