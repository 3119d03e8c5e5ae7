"""The time and peak memory of `jaxtca preprocess` on arrays of EPIC v2's size, beside gunzip.

    python -m bench.preprocessing.speed [--pairs 200 2000] [--keep DIRECTORY]

The cohorts are hard links to eight generated, gzipped pairs. gunzip runs as one process per core,
and discards its output. The command's time includes its imports, compilation and report. For 2,000
pairs it needs 15 GB of disk.
"""

import argparse
import gzip
import os
import resource
import shutil
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jaxtca
from bench.preprocessing.manifests import write_manifest
from bench.process import measure_command, run_in_new_process
from jaxtca.resources import get_core_count

_DISTINCT_PAIR_COUNT = 8


def write_distinct_pairs(directory: Path) -> None:
    manifest = write_manifest(directory / "manifest.tsv")
    jaxtca.simulate_idats(directory / "distinct", manifest, _DISTINCT_PAIR_COUNT + 1)
    for index, path in enumerate(sorted((directory / "distinct").rglob("*.idat"))):
        if index >= 2:  # the first array has failed, and would not be written
            Path(f"{path}.gz").write_bytes(gzip.compress(path.read_bytes(), 6))
        path.unlink()


def link_cohort(directory: Path, pair_count: int) -> list[Path]:
    shutil.rmtree(directory / "idats", ignore_errors=True)
    (directory / "idats").mkdir()
    for channel in ("Grn", "Red"):
        sources = sorted((directory / "distinct").rglob(f"*_{channel}.idat.gz"))
        for index in range(pair_count):
            os.link(sources[index % len(sources)], directory / f"idats/S{index}_{channel}.idat.gz")
    return sorted((directory / "idats").iterdir())


def get_child_cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_gunzip(paths: list[Path]) -> float:
    """Return the wall time of decompressing the files on all cores."""

    def decompress_file(path: Path) -> None:
        subprocess.run(["gunzip", "-c", path], stdout=subprocess.DEVNULL, check=True)

    start = time.perf_counter()
    with ThreadPoolExecutor(get_core_count()) as pool:
        list(pool.map(decompress_file, paths))
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, nargs="+", default=[200, 2000])
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the input files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.keep or Path(temporary_directory)
        directory.mkdir(exist_ok=True)
        if not (directory / "distinct").exists():
            # A child's peak memory would otherwise start from this process's.
            run_in_new_process(write_distinct_pairs, directory)
        for pair_count in arguments.pairs:
            paths = link_cohort(directory, pair_count)
            start_cpu = get_child_cpu_seconds()
            gunzip_seconds = run_gunzip(paths)
            gunzip_cpu = get_child_cpu_seconds() - start_cpu
            flags = "--platform", directory / "manifest.tsv", "--out", directory / "output"
            cost = measure_command("preprocess", directory / "idats", *flags)
            cpu = get_child_cpu_seconds() - start_cpu - gunzip_cpu
            shutil.rmtree(directory / "output")
            print(
                f"{pair_count} pairs on {get_core_count()} cores: {cost.seconds:.1f} s, "
                f"{cost.seconds / gunzip_seconds:.2f} × gunzip's {gunzip_seconds:.1f} s; CPU time "
                f"{cpu:.1f} s, {cpu / gunzip_cpu:.2f} × gunzip's {gunzip_cpu:.1f} s; "
                f"peak memory {cost.gigabytes:.2f} GB",
                flush=True,
            )


if __name__ == "__main__":
    main()
