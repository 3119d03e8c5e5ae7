"""The time and peak memory of `jaxtca meta`.

    python -m bench.meta_analysis.speed [--sites 900000] [--cohorts 20]

Each summary resamples the results of a simulated cohort of 5,000 sites with six cell types.
"""

import argparse
import logging
import tempfile
from pathlib import Path

import numpy as np

import jaxtca
from bench.process import MODEL, measure_command
from bench.study.site_tables import build_site_ids, simulate_site_table
from jaxtca.io.write.tables import write_table
from jaxtca.study.summary import add_checksum, build_summary_table

_DISTINCT_SITE_COUNT = 5000


def measure_pooling(site_count: int, cohort_count: int) -> None:
    cohort = jaxtca.simulate(_DISTINCT_SITE_COUNT, effect_size=0.02)
    study = jaxtca.ewas(
        cohort.betas,
        cohort.fractions,
        cohort.samples,
        phenotype="disease",
        site_table=simulate_site_table(cohort.betas.index),
        **MODEL,
    )
    template = build_summary_table(study)
    site_table = simulate_site_table(build_site_ids(site_count))
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{index}.parquet") for index in range(cohort_count)]
        for index, path in enumerate(paths):
            rows = np.random.default_rng(index).integers(_DISTINCT_SITE_COUNT, size=site_count)
            summary = template.iloc[rows].set_axis(site_table.index).assign(**site_table)
            write_table(add_checksum(summary), path, overwrite=False)
        cost = measure_command("meta", *paths, "--out", Path(directory, "pooled"))
    print(
        f"{cohort_count} cohorts of {site_count:,} sites: {cost.seconds:.0f} s, "
        f"{cost.gigabytes:.2f} GB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=900_000)
    parser.add_argument("--cohorts", type=int, default=20)
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    measure_pooling(arguments.sites, arguments.cohorts)


if __name__ == "__main__":
    main()
