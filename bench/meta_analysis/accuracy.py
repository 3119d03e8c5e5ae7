"""The power of `meta` relative to one study of all samples, and its error rates.

    python -m bench.meta_analysis.accuracy planted [--seeds 3]
    python -m bench.meta_analysis.accuracy null [--cohorts 6] [--samples 100] [--cases 0.5]
    python -m bench.meta_analysis.accuracy halves [--seeds 3]

`planted` splits the planted study of 600 samples into three cohorts. `null` pools cohorts that have
the real noise of `blood-658` and a random phenotype. `halves` pools two random halves of that
cohort for age, whose effect forms a hidden factor.
"""

import argparse
import logging
from functools import partial

import numpy as np
import pandas as pd

import jaxtca
from bench.association.planted import PATTERNS, simulate_planted_study
from bench.data import read_cohort
from bench.study.planted import count_outcomes, run_ewas

_TESTS = ("any", "bulk", "joint", "differ", "heterogeneity")
_ALPHAS = (0.05, 1e-3, 1e-4, 1e-5)


def measure_power(seed_count: int) -> None:
    counts = {}
    for pattern in PATTERNS:
        for seed in range(seed_count):
            study = simulate_planted_study(pattern, seed, samples=600)
            shuffled_ids = np.random.default_rng(seed).permutation(study.betas.columns)
            cohorts = [run_ewas(study, pd.Index(ids)) for ids in np.split(shuffled_ids, 3)]
            counts["single", pattern, seed] = count_outcomes(study, run_ewas(study).table)
            counts["pooled", pattern, seed] = count_outcomes(study, jaxtca.meta(cohorts).table)
    totals = pd.DataFrame(counts).T.groupby(level=[0, 1], sort=False).sum()
    single = totals.loc["single"]
    pooled = totals.loc["pooled"]
    proportions = {}
    for outcome in ("hits", "calls"):
        true_name = f"true {outcome}"
        false_name = f"false {outcome}"
        proportions[f"{true_name}, pooled / single"] = pooled[true_name] / single[true_name]
        for label, table in (("pooled", pooled), ("single", single)):
            discovery_counts = table[false_name] + table[true_name]
            proportions[f"{false_name}, {label}"] = table[false_name] / discovery_counts
    table = pd.DataFrame(proportions)
    table.loc["mean"] = table.mean()
    print((100 * table).round(1).to_string())
    print((100 * pooled.sum() / single.sum())[["true hits", "true calls"]].round(1).to_string())


def measure_error_rates(
    cohort_count: int, sample_count: int, case_proportion: float, seed_count: int
) -> None:
    tables = []
    for seed in range(seed_count):
        studies = []
        for cohort in range(cohort_count):
            study_seed = seed * cohort_count + cohort
            study = simulate_planted_study("CD4", study_seed, samples=sample_count, planted=0)
            ranks = np.random.default_rng([seed, cohort]).permutation(sample_count)
            study.samples["y"] = 1.0 * (ranks < case_proportion * sample_count)
            studies.append(run_ewas(study))
        tables.append(jaxtca.meta(studies).table)
    combined = pd.concat(tables)
    rates = {
        alpha: {test: (combined[f"p_{test}"] < alpha).mean() / alpha for test in _TESTS}
        for alpha in _ALPHAS
    }
    print(f"Rejection rate over the nominal rate, in {len(combined):,} tests")
    print(pd.DataFrame(rates).round(2).to_string())
    print(f"{sum(table['hit'].any() for table in tables)} of {seed_count} runs have a hit")


def measure_halves(seed_count: int) -> None:
    betas, fractions, sheet = read_cohort("blood-658")
    run_age_ewas = partial(
        jaxtca.ewas,
        fractions=fractions,
        samples=sheet,
        phenotype="age",
        global_covariates=list(sheet.columns.drop("age")),
    )
    is_whole_hit = run_age_ewas(betas).table["hit"]
    rows = {}
    for seed in range(100, 100 + seed_count):
        halves = np.random.default_rng(seed).permutation(betas.columns).reshape(2, -1)
        pooled = jaxtca.meta([run_age_ewas(betas[sample_ids]) for sample_ids in halves])
        table = pooled.table
        rows[seed] = {
            "hits": table["hit"].sum(),
            "also in the whole": (table["hit"] & is_whole_hit).sum(),
            "or factor-dependent": (
                table[["hit", "factor_dependent"]].any(axis=1) & is_whole_hit
            ).sum(),
            "estimands": [
                cohort.summary.header.estimand for cohort in pooled.pooling.cohorts.values()
            ],
            "notes": [note.code for note in pooled.notes],
        }
    print(f"The whole cohort has {is_whole_hit.sum()} hits. Pooled halves, by seed:")
    print(pd.DataFrame.from_dict(rows, "index").to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("planted", "null", "halves"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cohorts", type=int, default=6)
    parser.add_argument("--samples", type=int, default=100)
    parser.add_argument("--cases", type=float, default=0.5)
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    if arguments.benchmark == "planted":
        measure_power(arguments.seeds)
    elif arguments.benchmark == "halves":
        measure_halves(arguments.seeds)
    else:
        measure_error_rates(arguments.cohorts, arguments.samples, arguments.cases, arguments.seeds)


if __name__ == "__main__":
    main()
