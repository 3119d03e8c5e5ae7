"""The time that the search for regions adds to a study.

    python -m bench.region_search.speed [--sites 865000] [--samples 1000]

The matrix repeats a simulated cohort of 5,000 sites with six cell types. One site in twenty has a
strong effect, so many windows must be tested.
"""

import argparse
import logging
import time

import numpy as np
import pandas as pd

import jaxtca
from bench.process import MODEL, time_call
from bench.study.site_tables import build_site_ids, simulate_site_table

_DISTINCT_SITE_COUNT = 5000


def measure_search(site_count: int, sample_count: int) -> None:
    cohort = jaxtca.simulate(_DISTINCT_SITE_COUNT, sample_count)
    values = np.resize(cohort.betas.to_numpy(np.float32), (site_count, sample_count))
    betas = pd.DataFrame(values, build_site_ids(site_count), cohort.betas.columns, copy=False)
    inputs = betas, cohort.fractions, cohort.samples
    site_table = simulate_site_table(betas.index)
    study = jaxtca.ewas(*inputs, phenotype="disease", site_table=site_table, **MODEL)
    cpu_start = time.process_time()
    wall_seconds, regions = time_call(jaxtca.regions, study)
    cpu_seconds = time.process_time() - cpu_start
    print(f"{len(regions):,} regions in {wall_seconds:.1f} s ({cpu_seconds:.1f} s of CPU)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=865_000)
    parser.add_argument("--samples", type=int, default=1000)
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    measure_search(arguments.sites, arguments.samples)


if __name__ == "__main__":
    main()
