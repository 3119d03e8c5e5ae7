"""The time and peak memory of `jaxtca ewas`, including the report, with cold caches.

    python -m bench.study.speed [--sites 865000] [--samples 1000] [--keep DIRECTORY]

It runs the arthritis cohort, and then a simulated array from Parquet with a manifest of the size of
Illumina's.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from bench.data import DATA_DIRECTORY
from bench.process import measure_command
from bench.scale import simulate_cohort

_FILLER_COLUMN_COUNT = 43


def write_manifest(path: Path, site_count: int) -> None:
    rng = np.random.default_rng(0)
    chromosomes = rng.choice([*map(str, range(1, 23)), "X"], site_count)
    positions = rng.integers(1, 10**8, site_count)
    filler = ",".join(["ACGTACGTACGTAC"] * _FILLER_COLUMN_COUNT)
    with path.open("w") as stream:
        stream.write("Illumina, Inc.\n[Assay]\nIlmnID,CHR,MAPINFO,UCSC_RefGene_Name,")
        stream.write(",".join(f"column{j}" for j in range(_FILLER_COLUMN_COUNT)) + "\n")
        for j, (chromosome, position) in enumerate(zip(chromosomes, positions, strict=True)):
            stream.write(f"cg{j:08d},{chromosome},{position},G{j // 30};G{j // 30},{filler}\n")
        stream.write("[Controls]\n")


def measure_ewas(label: str, betas: Path, output_directory: Path, *flags: object) -> None:
    """Run the command with the fractions and the sheet beside `betas`, and print its cost."""
    table_flags = [f"--{table}={betas.parent / table}.csv" for table in ("fractions", "samples")]
    output_flags = "--out", output_directory, "--overwrite"
    cost = measure_command(
        "ewas", betas, *table_flags, "--phenotype=disease", *flags, *output_flags
    )
    report_megabytes = (output_directory / "report.html").stat().st_size / 1e6
    print(
        f"{label}: {cost.seconds:.1f} s, peak memory {cost.gigabytes:.2f} GB, "
        f"report {report_megabytes:.1f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=865_000, help="0: the arthritis cohort only")
    parser.add_argument("--samples", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="a directory in which to cache the input files")
    arguments = parser.parse_args()
    site_count = arguments.sites
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = arguments.keep or Path(temporary_directory)
        measure_ewas(
            "blood-658",
            DATA_DIRECTORY / "blood-658/betas.csv.gz",
            directory / "arthritis",
            "--cell-covariates=age + sexF",
            "--global-covariates=smoking_current + smoking_ex + smoking_occasional",
        )
        if not site_count:
            return
        label = f"{site_count}x{arguments.samples}"
        manifest = directory / f"manifest-{site_count}.csv"
        if not manifest.exists():
            write_manifest(manifest, site_count)
        measure_ewas(
            label,
            simulate_cohort(directory, site_count, arguments.samples),
            directory / f"results-{label}",
            "--cell-covariates=age",
            "--global-covariates=sex + plate + smoking",
            f"--site-table={manifest}",
        )


if __name__ == "__main__":
    main()
