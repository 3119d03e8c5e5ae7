"""The run time of `associate` for several phenotypes and for permutations, in new processes."""

import argparse
import logging

import numpy as np
import pandas as pd

import jaxtca
from bench.process import MODEL, run_in_new_process, time_call


def time_associate(
    site_count: int, phenotype_count: int, permutation_count: int, run_count: int
) -> list[float]:
    """Return the seconds of each run. The first includes compilation."""
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    cohort = jaxtca.simulate(site_count)
    model = jaxtca.fit(cohort.betas, cohort.fractions, cohort.samples, **MODEL)
    values = np.random.default_rng(0).normal(size=(phenotype_count, len(cohort.samples)))
    phenotypes = [
        pd.Series(row, cohort.samples.index, name=f"y{index}") for index, row in enumerate(values)
    ]

    def run_associate() -> None:
        jaxtca.associate(
            model, cohort.betas, phenotypes, permutations=permutation_count, progress=False
        )

    return [time_call(run_associate)[0] for _ in range(run_count)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=20_000)
    site_count = parser.parse_args().sites
    for permuted_site_count in (20, 200, 2000):
        (seconds,) = run_in_new_process(time_associate, permuted_site_count, 1, 1000, 1)
        label = f"1,000 permutations of {permuted_site_count:,} sites × 500"
        print(f"{label}: {seconds:.1f} s", flush=True)
    cold, warm = run_in_new_process(time_associate, site_count, 1, 0, 2)
    (hundred,) = run_in_new_process(time_associate, site_count, 100, 0, 1)
    print(
        f"{site_count:,} × 500: one phenotype {cold:.2f} s cold and {warm:.2f} s warm; "
        f"100 take {hundred:.1f} s cold ({hundred / cold:.0f}× and {hundred / warm:.0f}×)"
    )


if __name__ == "__main__":
    main()
