"""The host alone: fit and test with every compiled program stubbed out, as if it took no time.

    python -m bench.host [--sites 935000] [--samples 2000] [--columnwise] [--parquet] [--profile]

It needs twice the matrix's size in memory: 15 GB. A first run records the programs' results, and
the timed runs replay them. As for an H100, the host uploads each page of the matrix once.
Copies to and from the device are not included.
"""

import argparse
import cProfile
import logging
import pstats
import tempfile
import time
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import jax
import numpy as np
import pandas as pd
import pyarrow.parquet

import jaxtca
from bench.process import MODEL, run_in_new_process, time_call
from jaxtca.engine import device_cache, devices, engine, runner

DISTINCT_SITES = 4096
H100_BYTES = 60 << 30


@contextmanager
def stub_programs(recorded: dict):
    """Replay each pass's first block result for all its blocks, at an H100's block size."""
    pass_counter = count()

    def wrap_with_replay(build_program):
        def make_stub(*arguments):
            program = build_program(*arguments)
            pass_index = next(pass_counter)

            def stub(*inputs):
                if pass_index not in recorded:
                    recorded[pass_index] = jax.device_get(program(*inputs))
                return jax.tree.map(np.copy, recorded[pass_index])

            return stub

        return make_stub

    def choose_h100_site_count(device, *requirements):
        mock_device = SimpleNamespace(memory_stats=lambda: {"bytes_limit": H100_BYTES})
        return devices.choose_device_site_count(mock_device, *requirements)

    with ExitStack() as stack:
        stack.enter_context(
            patch.object(runner, "_build_program", wrap_with_replay(runner._build_program))
        )
        stack.enter_context(
            patch.object(engine, "_compile_function", wrap_with_replay(engine._compile_function))
        )
        stack.enter_context(
            patch.object(runner, "choose_device_site_count", choose_h100_site_count)
        )
        if recorded:
            mock_jax = SimpleNamespace(device_put=lambda *_: np.zeros((0, 0)))
            stack.enter_context(
                patch.object(devices, "get_memory_limit", lambda device: H100_BYTES)
            )
            stack.enter_context(patch.object(device_cache, "jax", mock_jax))
            stack.enter_context(patch.object(device_cache, "_gather_values", lambda page, *_: page))
            stack.enter_context(
                patch.object(device_cache, "_merge_gathered_rows", lambda block, *_: block)
            )
        yield


def tile_sites(betas: pd.DataFrame, sites: int, columnwise: bool) -> pd.DataFrame:
    """Repeat `betas` to `sites` rows, scaling each copy to avoid Parquet's dictionary encoding."""
    values = np.empty((sites, betas.shape[1]), np.float32, order="F" if columnwise else "C")
    for start in range(0, sites, len(betas)):
        values[start : start + len(betas)] = betas.to_numpy()[: sites - start] * (
            1 - start / sites / 100
        )
    ids = pd.Index([f"cg{j:08d}" for j in range(sites)])
    return pd.DataFrame(values, ids, betas.columns, copy=False)


def time_parquet_read(path: Path) -> float:
    return time_call(lambda: pyarrow.parquet.read_table(path, pre_buffer=False).shape)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=935_000)
    parser.add_argument("--samples", type=int, default=2000)
    parser.add_argument("--columnwise", action="store_true", help="as pandas reads a file")
    parser.add_argument("--parquet", action="store_true", help="also from a file")
    parser.add_argument("--profile", action="store_true")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    cohort = jaxtca.simulate(DISTINCT_SITES, arguments.samples)
    betas = tile_sites(cohort.betas, arguments.sites, arguments.columnwise)
    recorded: dict = {}

    def fit_and_test(source) -> None:
        with stub_programs(recorded):
            model = jaxtca.fit(source, cohort.fractions, cohort.samples, **MODEL, progress=False)
            jaxtca.associate(model, source, "disease", progress=False)

    def time_analysis(source) -> float:
        cpu = time.process_time()
        wall = time_call(fit_and_test, source)[0]
        print(f"{wall:.2f} s ({time.process_time() - cpu:.2f} s of CPU)", flush=True)
        return wall

    fit_and_test(betas)
    print(f"{arguments.sites:,} × {arguments.samples:,} from memory: ", end="")
    # A new index, so that its IDs are hashed again.
    in_memory = time_analysis(
        pd.DataFrame(betas.values, list(betas.index), betas.columns, copy=False)
    )
    if arguments.profile:
        with cProfile.Profile() as profile:
            fit_and_test(betas)
        pstats.Stats(profile).sort_stats("cumulative").print_stats("jaxtca", 45)
    if arguments.parquet:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "betas.parquet")
            betas.to_parquet(path)
            del betas
            pyarrow.default_memory_pool().release_unused()
            # The first time brings the file into the system's cache.
            first, decoding = (run_in_new_process(time_parquet_read, path) for _ in range(2))
            print("From Parquet: ", end="")
            added = time_analysis(path) - in_memory
            print(f"It adds {added / decoding:.2f}× the {decoding:.1f} s that pyarrow takes.")
            print(f"Its first read took {first:.1f} s.")


if __name__ == "__main__":
    main()
