"""The hits and calls of `jaxtca.ewas`, at its default settings, on the planted study.

    python -m bench.study.planted [--seeds 10] [--cases NAME ...]

The proportions of false hits and calls are pooled over the seeds. The studies' shapes repeat, so
the programs compile once for each number of samples.
"""

import argparse
import logging
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jaxtca
from bench.association.planted import (
    COVARIATES,
    PATTERNS,
    PlantedStudy,
    compute_bulk_p_values,
    simulate_planted_study,
)
from jaxtca.stats.fdr import compute_q_values
from jaxtca.study.result import Study

_FDR = 0.05
_ARRAY_WIDE_ALPHA = 9e-8


class PlantedScenario(NamedTuple):
    """A variant of the planted study.

    Attributes:
        patterns: The patterns of cell types to simulate, one study each.
        options: Keywords of `simulate_planted_study`.
        fraction_noise_std: The noise added to the fractions that `ewas` receives.
        seed_multiplier: Multiplies the number of seeds.
    """

    patterns: tuple[str, ...] = PATTERNS
    options: dict[str, Any] | None = None
    fraction_noise_std: float = 0.0
    seed_multiplier: int = 1


SCENARIOS = {
    "standard": PlantedScenario(),
    "noisy-fractions": PlantedScenario(fraction_noise_std=0.02),
    "20-sites": PlantedScenario(options={"planted": 20}),
    "mixed": PlantedScenario(("mixed",)),
    "658-samples": PlantedScenario(options={"samples": 658}),
    "no-effects": PlantedScenario(("all types",), {"planted": 0}, seed_multiplier=10),
    "continuous": PlantedScenario(options={"continuous": True}),
}


def add_fraction_noise(study: PlantedStudy, std: float, seed: int) -> PlantedStudy:
    noise = np.random.default_rng([seed, 1]).normal(0, std, study.fractions.shape)
    fractions = (study.fractions + noise).clip(lower=0)
    return study._replace(fractions=fractions.div(fractions.sum(axis=1), axis=0))


def run_ewas(study: PlantedStudy, sample_ids: pd.Index | None = None) -> Study:
    """Run `ewas` on `sample_ids`, or by default on all samples."""
    inputs = study.betas, study.fractions, study.samples
    if sample_ids is not None:
        inputs = (
            study.betas[sample_ids],
            study.fractions.loc[sample_ids],
            study.samples.loc[sample_ids],
        )
    return jaxtca.ewas(*inputs, phenotype="y", global_covariates=COVARIATES)


def count_outcomes(study: PlantedStudy, table: pd.DataFrame) -> dict[str, int]:
    """Count the true and false hits and calls in `table`, and those of a bulk regression."""
    has_effect = study.effects.to_numpy() != 0
    is_true_site = has_effect.any(axis=1)
    is_hit = table["hit"].to_numpy()
    is_called = table[[f"called_{name}" for name in study.effects]].to_numpy()
    bulk_p_values = compute_bulk_p_values(study)
    masks = {
        "sites": is_true_site,
        "true hits": is_hit & is_true_site,
        "false hits": is_hit & ~is_true_site,
        "bulk hits": (compute_q_values(bulk_p_values) <= _FDR) & is_true_site,
        "array-wide hits": (table["p_any"].to_numpy() < _ARRAY_WIDE_ALPHA) & is_true_site,
        "bulk array-wide hits": (bulk_p_values < _ARRAY_WIDE_ALPHA) & is_true_site,
        "effects": has_effect,
        "true calls": is_called & has_effect,
        "false calls": is_called & ~has_effect,
        "single calls": is_called.sum(axis=1) == 1,
        "single-type patterns": table["pattern"].isin(study.effects.columns).to_numpy(),
        "any hit": is_hit.any(),
    }
    return {name: int(mask.sum()) for name, mask in masks.items()}


def compute_percentages(totals: pd.DataFrame) -> pd.DataFrame:
    """Convert the counts by pattern to percentages, and append their mean."""
    hit_counts = totals["true hits"] + totals["false hits"]
    call_counts = totals["true calls"] + totals["false calls"]
    proportions = {
        "hit power": totals["true hits"] / totals["sites"],
        "bulk power": totals["bulk hits"] / totals["sites"],
        "false hits": totals["false hits"] / hit_counts,
        "p < 9e-8": totals["array-wide hits"] / totals["sites"],
        "bulk p < 9e-8": totals["bulk array-wide hits"] / totals["sites"],
        "call power": totals["true calls"] / totals["effects"],
        "false calls": totals["false calls"] / call_counts,
        "one call": totals["single calls"] / hit_counts,
        "one type": totals["single-type patterns"] / hit_counts,
    }
    table = 100 * pd.DataFrame(proportions)
    table.loc["mean"] = table.mean()
    power_ratio = (table["hit power"] / table["bulk power"]).round(3)
    return table.round(1).assign(**{"hits / bulk": power_ratio})


def measure_scenario(name: str, seed_count: int) -> None:
    scenario = SCENARIOS[name]
    seed_count *= scenario.seed_multiplier
    counts_by_pattern = {}
    for pattern in scenario.patterns:
        rows = []
        for seed in range(seed_count):
            study = simulate_planted_study(pattern, seed, **(scenario.options or {}))
            if scenario.fraction_noise_std:
                study = add_fraction_noise(study, scenario.fraction_noise_std, seed)
            rows.append(count_outcomes(study, run_ewas(study).table))
        counts_by_pattern[pattern] = pd.DataFrame(rows).sum()
    totals = pd.DataFrame(counts_by_pattern).T
    print(f"\n{name}, {seed_count} seeds")
    if totals["sites"].sum():
        print(compute_percentages(totals).to_string(), flush=True)
    else:
        print(f"studies with any hit: {totals['any hit'].sum() / seed_count:.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--cases", nargs="+", choices=SCENARIOS, default=list(SCENARIOS))
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    for name in arguments.cases:
        measure_scenario(name, arguments.seeds)


if __name__ == "__main__":
    main()
