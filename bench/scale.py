"""Whole cohorts from disk: the commands `fit`, `associate` and `screen`, cold, in time and memory.

    python -m bench.scale [--keep DIRECTORY] [array] [growth] [screen]

`array` is 865,000 × 1,000 from Parquet and from CSV (12 GB of disk). `growth` varies the sites and
the samples, and `screen` does so for the screen, which takes half an hour.
"""

import argparse
import tempfile
from pathlib import Path

import pyarrow.parquet
from pyarrow import csv

from bench.process import MODEL_FLAGS, CommandCost, measure_command, run_in_new_process, time_call


def simulate_cohort(directory: Path, sites: int, samples: int) -> Path:
    cohort = directory / f"{sites}x{samples}"
    if not cohort.exists():
        measure_command("simulate", f"--sites={sites}", f"--samples={samples}", f"--out={cohort}")
    return cohort / "betas.parquet"


def convert_to_csv(parquet: Path) -> Path:
    path, source = parquet.with_suffix(".csv"), pyarrow.parquet.ParquetFile(parquet)
    if not path.exists():
        with csv.CSVWriter(path, source.schema_arrow) as writer:
            for batch in source.iter_batches(8192):
                writer.write_batch(batch)
    return path


def parse_with_pyarrow(path: Path) -> None:
    for _ in csv.open_csv(path, csv.ReadOptions(block_size=16 << 20)):
        pass


def fit_and_test(betas: Path) -> CommandCost:
    tables = [f"--{name}={betas.parent / name}.csv" for name in ("fractions", "samples")]
    with tempfile.TemporaryDirectory() as out:
        fit = measure_command("fit", betas, *tables, *MODEL_FLAGS, f"--out={out}/model")
        test = measure_command(
            "associate", f"{out}/model", betas, "--phenotype=disease", f"--out={out}/tests.parquet"
        )
    total = CommandCost(fit.seconds + test.seconds, max(fit.gigabytes, test.gigabytes))
    print(
        f"{betas.parent.name:>13} {betas.suffix:9} fit {fit.seconds:6.1f} s, "
        f"test {test.seconds:6.1f} s, both {total.seconds:6.1f} s; peak {total.gigabytes:.2f} GB",
        flush=True,
    )
    return total


def measure_array(directory: Path) -> None:
    parquet = simulate_cohort(directory, 865_000, 1000)
    # A command's peak memory includes its parent's, so this process must stay small.
    text = run_in_new_process(convert_to_csv, parquet)
    parquet_cost, csv_cost = fit_and_test(parquet), fit_and_test(text)
    parsing = run_in_new_process(time_call, parse_with_pyarrow, text)[0]
    added = (csv_cost.seconds - parquet_cost.seconds) / 2
    print(
        f"CSV adds {added:.1f} s to each command; "
        f"pyarrow parses it in {parsing:.1f} s ({added / parsing:.2f}×)"
    )


def measure_growth(directory: Path) -> None:
    for sites, samples in (
        (100_000, 500),
        (300_000, 500),
        (1_000_000, 500),
        (100_000, 1500),
        (100_000, 5000),
    ):
        fit_and_test(simulate_cohort(directory, sites, samples))


def measure_screen(directory: Path) -> None:
    for sites, samples in (100_000, 500), (1_000_000, 500), (100_000, 5000):
        betas = simulate_cohort(directory, sites, samples)
        groups = f"--samples={betas.parent}/samples.csv", "--groups=disease"
        with tempfile.TemporaryDirectory() as out:
            cost = measure_command("screen", betas, *groups, f"--out={out}/screen")
        print(
            f"{betas.parent.name:>13} screen {cost.seconds:6.1f} s; peak {cost.gigabytes:.2f} GB",
            flush=True,
        )


PARTS = {"array": measure_array, "growth": measure_growth, "screen": measure_screen}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help="default: all")
    parser.add_argument("--keep", type=Path, help="a directory that caches the input files")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in arguments.parts or PARTS:
            PARTS[part](arguments.keep or Path(scratch))
