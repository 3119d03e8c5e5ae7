"""The type I error rate of `meqtl`, and the agreement of its p-values with permutation p-values.

    python -m bench.qtl.calibration [--runs 200]

The real study is run repeatedly with its genotypes permuted. That gives the rejection rate, and a
permutation p-value for each site to compare with its corrected p-value.
"""

import argparse
import logging

import numpy as np
import pandas as pd

from bench.qtl.studies import load_real_study, simulate_planted_study

ALPHAS = (0.05, 0.01, 0.001)
# With fewer exceedances, a permutation p-value itself has an error of a factor of 1.5 or more.
MIN_EXCEEDANCE_COUNT = 10
PERMUTATION_COUNT = 1000
COLUMNS = ["p_any", "p_nominal", "hit"]


def print_rejection_rates(label: str, tables: list[pd.DataFrame]) -> None:
    p_values = np.concatenate([table["p_any"].dropna() for table in tables])
    ratios = ", ".join(f"{np.mean(p_values <= alpha) / alpha:.2f}× at {alpha}" for alpha in ALPHAS)
    hit_rate = np.mean([table["hit"].any() for table in tables])
    print(f"{label}: {ratios}; {hit_rate:.1%} of {len(tables):,} studies have a hit")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    run_count = parser.parse_args().runs
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    rng = np.random.default_rng(0)
    study = load_real_study()

    def run_permuted(**options) -> pd.DataFrame:
        return study.permute_genotypes(rng).run_meqtl(**options).table[COLUMNS]

    null_tables = [run_permuted(seed=seed) for seed in range(run_count)]
    print_rejection_rates("Real study, genotypes permuted", null_tables)

    # The remaining runs contribute only `p_nominal`, so they use the cheapest settings.
    while len(null_tables) < PERMUTATION_COUNT:
        null_tables.append(run_permuted(permutations=32, clusters=None))
    observed = study.run_meqtl().table
    exceedance_counts = sum(table["p_nominal"] <= observed["p_nominal"] for table in null_tables)
    permutation_p_values = (exceedance_counts + 1) / (len(null_tables) + 1)
    is_precise = exceedance_counts >= MIN_EXCEEDANCE_COUNT
    ratios = (observed["p_any"] / permutation_p_values)[is_precise]
    print(
        f"Corrected p over that of {len(null_tables):,} permutations, at {len(ratios)} sites: "
        f"median {ratios.median():.2f}, from {ratios.min():.2f} to {ratios.max():.2f}; "
        f"{ratios.between(0.5, 2).mean():.1%} are within a factor of 2"
    )
    remaining = observed["p_any"][~is_precise]
    print(f"At the other {len(remaining)} sites, the largest corrected p is {remaining.max():.4f}")

    for sample_count in (150, 600):
        tables = []
        for seed in range(run_count // 5):
            simulated = simulate_planted_study(
                "mixed", seed, sample_count=sample_count, meqtl_count=0
            )
            tables.append(simulated.run_meqtl(seed=seed).table[COLUMNS])
        print_rejection_rates(f"blood-658, {sample_count} samples, unrelated genotypes", tables)


if __name__ == "__main__":
    main()
