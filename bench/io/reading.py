"""Measure the time and peak memory of reading a matrix with jaxtca and with plain pyarrow.

    python -m bench.io.reading [--sites 43250] [--samples 1000] [--formats csv parquet zarr]

Each reader runs in a new process. pyarrow decodes the file into a table, and also as a stream of
batches that it discards. jaxtca opens the file and follows the access pattern of `fit` and
`associate`: a random subset of sites, then two passes in blocks on all cores, with one sample
excluded. "overhead" is jaxtca's time minus that of the same reads from memory, divided by
pyarrow's time for the table.
"""

import argparse
import resource
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow.csv
import pyarrow.parquet

from bench.process import run_in_new_process
from jaxtca.concurrency import map_threaded
from jaxtca.io.matrix import MatrixView
from jaxtca.io.matrix_reader import open_matrix
from jaxtca.io.write.matrix_store import write_matrix_store
from jaxtca.resources import get_core_count

BLOCK_SITE_COUNT = 512
SCATTERED_SITE_COUNT = 4096


@dataclass(frozen=True)
class ReadCost:
    wall_seconds: float
    cpu_seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.wall_seconds:8.2f}{self.cpu_seconds:8.2f}{self.peak_bytes / 1e6:10.0f}"


def simulate_betas(site_count: int, sample_count: int) -> pd.DataFrame:
    values = np.random.default_rng(0).random((site_count, sample_count), np.float32)
    index = pd.Index([f"cg{i:08}" for i in range(site_count)], name="site")
    return pd.DataFrame(values, index, [f"s{i}" for i in range(sample_count)], copy=False)


def write_betas(path: Path, site_count: int, sample_count: int) -> None:
    betas = simulate_betas(site_count, sample_count)
    if path.suffix == ".parquet":
        betas.to_parquet(path)  # as pandas does: one row group, with dictionaries
    elif path.suffix == ".csv":
        pyarrow.csv.write_csv(pyarrow.table(betas.round(6).reset_index()), path)
    else:
        write_matrix_store(open_matrix(betas), path, overwrite=False)


def read_with_pyarrow(path: Path) -> None:
    if path.suffix == ".csv":
        pyarrow.csv.read_csv(path, pyarrow.csv.ReadOptions(block_size=16 << 20))
    else:
        pyarrow.parquet.read_table(path)


def stream_with_pyarrow(path: Path) -> None:
    if path.suffix == ".csv":
        batches = pyarrow.csv.open_csv(path, pyarrow.csv.ReadOptions(block_size=16 << 20))
    else:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches()
    for _ in batches:
        pass


def read_with_jaxtca(source: Path | pd.DataFrame) -> None:
    full_matrix = open_matrix(source)
    matrix = MatrixView(full_matrix, np.delete(np.arange(full_matrix.shape[1]), 7))
    all_rows = np.arange(matrix.shape[0])
    scattered_rows = np.sort(np.random.default_rng(0).permutation(all_rows)[:SCATTERED_SITE_COUNT])
    for rows in (scattered_rows, all_rows, all_rows):
        blocks = (
            rows[start : start + BLOCK_SITE_COUNT]
            for start in range(0, len(rows), BLOCK_SITE_COUNT)
        )
        for _ in map_threaded(matrix.read, blocks, get_core_count()):
            pass


def measure_reader[T](reader: Callable[[T], None], source: T) -> ReadCost:
    initial_bytes = psutil.Process().memory_info().rss
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    reader(source)
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024  # kB on Linux
    return ReadCost(
        time.perf_counter() - wall_start,
        time.process_time() - cpu_start,
        peak_bytes - initial_bytes,
    )


def measure_from_memory(site_count: int, sample_count: int) -> ReadCost:
    return measure_reader(read_with_jaxtca, simulate_betas(site_count, sample_count))


def main() -> None:
    formats = ["csv", "parquet", "zarr"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=43_250)
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--formats", nargs="+", choices=formats, default=formats)
    arguments = parser.parse_args()
    shape = (arguments.sites, arguments.samples)
    print(f"{'':28}{'wall s':>8}{'CPU s':>8}{'peak MB':>10}{'overhead':>10}")
    memory_cost = run_in_new_process(measure_from_memory, *shape)
    print(f"{'memory':10}{'jaxtca':18}{memory_cost}")
    for extension in arguments.formats:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"betas.{extension}")
            run_in_new_process(write_betas, path, *shape)
            jaxtca_cost = run_in_new_process(measure_reader, read_with_jaxtca, path)
            overhead_text = ""
            if extension != "zarr":
                table_cost = run_in_new_process(measure_reader, read_with_pyarrow, path)
                print(f"{extension:10}{'pyarrow, table':18}{table_cost}")
                stream_cost = run_in_new_process(measure_reader, stream_with_pyarrow, path)
                print(f"{extension:10}{'pyarrow, batches':18}{stream_cost}")
                overhead_seconds = jaxtca_cost.wall_seconds - memory_cost.wall_seconds
                overhead_text = f"{overhead_seconds / table_cost.wall_seconds:9.2f}×"
            print(f"{extension:10}{'jaxtca':18}{jaxtca_cost}{overhead_text}")


if __name__ == "__main__":
    main()
