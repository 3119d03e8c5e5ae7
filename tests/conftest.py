import gc
import os
from pathlib import Path

import jax
import pytest

from bench.data import DATA_DIRECTORY, read_cohort
from tests.engine.lowering import every_program_lowers_for_cuda  # noqa: F401

jax.config.update("jax_numpy_rank_promotion", "raise")
# For parallel workers, which start after this: idle BLAS threads would spin on each other's cores.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


# A compiled program holds many memory mappings. XLA crashes at Linux's limit for a process, which
# is 65,530 by default, and one test module may add tens of thousands.
MAX_RETAINED_MAPPINGS = 25_000


@pytest.fixture(scope="module", autouse=True)
def release_compiled_programs():
    """Clear JAX's caches before a module, if the process has too many memory mappings."""
    mappings = Path("/proc/self/maps")
    if mappings.exists() and mappings.read_bytes().count(b"\n") > MAX_RETAINED_MAPPINGS:
        jax.clear_caches()
        gc.collect()


@pytest.fixture(scope="session")
def data():
    """Return the directory of real data. If it is absent, skip the test, or fail it in CI."""
    if not DATA_DIRECTORY.is_dir():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("../shared/data is absent")
    return DATA_DIRECTORY


@pytest.fixture(scope="session")
def cohort(data):
    """Return a reader of real data sets as (betas, fractions, samples), with None if absent."""
    return read_cohort


@pytest.fixture
def offline(data, monkeypatch):
    monkeypatch.setenv("JAXTCA_DATA", str(data))
