"""One `jaxtca ewas` on the IDAT files of a generated cohort of EPIC v2's size, against its truth.

    python -m bench.preprocessing.planted [--probes 937055] [--samples 96]

`simulate_idats` plants effects, a failed array, a sex swap and a duplicate.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd

import jaxtca
from bench.preprocessing.manifests import EPIC_V2_PROBE_COUNT, write_manifest
from bench.process import measure_command, run_in_new_process


def write_cohort(directory: Path, probe_count: int, sample_count: int) -> pd.Series:
    """Write the manifest and the IDAT files, and return whether each site has an effect."""
    manifest = write_manifest(directory / "manifest.tsv", probe_count)
    truth = jaxtca.simulate_idats(directory / "idats", manifest, sample_count, affected=0.001)
    return truth.effects.any(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probes", type=int, default=EPIC_V2_PROBE_COUNT)
    parser.add_argument("--samples", type=int, default=96)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        has_effect = run_in_new_process(
            write_cohort, directory, arguments.probes, arguments.samples
        )
        cost = measure_command(
            "ewas",
            directory / "idats",
            *(f"--{name}={directory}/idats/{name}.csv" for name in ("samples", "fractions")),
            *(f"--{name}={directory}/manifest.tsv" for name in ("platform", "site-table")),
            "--phenotype=disease",
            "--cell-covariates=age",
            "--global-covariates=sex + plate + smoking",
            f"--out={directory}/study",
        )
        study = jaxtca.load_study(directory / "study")
    is_hit, is_masked = study.table["hit"], study.table["status"].eq("masked")
    print(study)
    print(
        f"{(is_hit & has_effect).sum():,} of {(has_effect & ~is_masked).sum():,} unmasked effects "
        f"found; {(is_hit & ~has_effect).sum():,} of {is_hit.sum():,} hits false; "
        f"{(is_hit & is_masked).sum():,} hits among {is_masked.sum():,} masked probes; "
        f"{cost.seconds:.0f} s, peak memory {cost.gigabytes:.2f} GB"
    )


if __name__ == "__main__":
    main()
