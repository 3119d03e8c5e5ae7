"""The screen with `fractions`, on mixtures of sorted blood, and with related samples.

The mixtures' groups differ in nothing but composition, so every hit is false. Differences in spread
are planted at a fifth of the sites: one group's deviations from what its composition predicts are
multiplied by 1.25 to 2.5.
"""

import argparse

import numpy as np
import pandas as pd

import jaxtca
from bench.confounders.studies import (
    draw_clustered_phenotype,
    read_blood_chips,
    simulate_two_visits,
)
from bench.data import read_cohort
from bench.screening.data import build_parser, load_or_fit_kernels, read_screen_cohort


def draw_group_designs(fractions: pd.DataFrame, rng: np.random.Generator) -> dict[str, pd.Series]:
    def split_at_median(score: pd.Series) -> pd.Series:
        return (score > score.median()).astype(int)

    neutrophils = fractions["Neu"]
    return {
        "at random": split_at_median(0 * neutrophils + rng.normal(size=len(fractions))),
        "by neutrophils and noise": split_at_median(
            neutrophils + rng.normal(0, neutrophils.std(), 500)
        ),
        "by neutrophils": split_at_median(neutrophils),
        "by CD4 T cells": split_at_median(fractions["CD4T"]),
    }


def inflate_group_variance(betas, sites: slice, fractions, groups, rng) -> pd.DataFrame:
    basis = np.linalg.qr(fractions)[0]
    values = betas.to_numpy(copy=True)
    residuals = values[sites] - values[sites] @ basis @ basis.T
    factor = rng.uniform(1.25, 2.5, (len(residuals), 1))
    values[sites] += (factor - 1) * residuals * groups.to_numpy()
    return pd.DataFrame(values.clip(0, 1), betas.index, betas.columns)


def check_composition(arguments: argparse.Namespace) -> bool:
    betas, fractions, _ = read_cohort("sorted-blood/mix-500")
    designs = draw_group_designs(fractions, np.random.default_rng(0))

    def run_screen(betas, groups, **options):
        return jaxtca.screen(betas, groups, clusters=None, hidden_factors=0, **options)

    # The groups hardly affect the kernels, so one fit of each kind serves all designs.
    random_groups = designs["at random"]
    unadjusted_options = {
        "kernels": load_or_fit_kernels(
            "mix-500", arguments.kernel_cache, lambda: jaxtca.fit_kernels(betas)
        )
    }
    kernels = load_or_fit_kernels(
        "adjusted",
        arguments.kernel_cache,
        lambda: run_screen(betas, random_groups, fractions=fractions).kernels,
    )
    adjusted_options = {"kernels": kernels, "fractions": fractions}

    def count_planted_hits(groups: pd.Series, options: dict) -> int:
        """Count true hits over five plantings, which together use every site once."""
        hit_count = 0
        for first_site in range(5):
            sites = np.s_[first_site::5]
            rng = np.random.default_rng(first_site + 1)
            planted = inflate_group_variance(betas, sites, fractions, groups, rng)
            hit_count += (
                run_screen(planted, groups, **options).hits().index.isin(betas.index[sites]).sum()
            )
        return hit_count

    reference_count = count_planted_hits(random_groups, unadjusted_options)
    print(
        f"Planted at {len(betas):,} sites; with random groups, unadjusted: {reference_count} found"
    )
    passed = True
    for name, groups in designs.items():
        unadjusted_count = len(run_screen(betas, groups, **unadjusted_options).hits())
        adjusted_result = run_screen(betas, groups, permutation_check=True, **adjusted_options)
        hit_count = count_planted_hits(groups, adjusted_options)
        print(
            f"Groups {name}: {unadjusted_count} hits, {len(adjusted_result.hits())} adjusted, "
            f"{len(adjusted_result.permuted.hits())} permuted; {hit_count} planted found",
            flush=True,
        )
        passed &= (
            len(adjusted_result.hits()) <= len(adjusted_result.permuted.hits())
            and hit_count >= 0.9 * reference_count
        )
    return passed


def check_blood(arguments: argparse.Namespace) -> bool:
    """Screen arthritis, then null groups that are drawn by composition or by chip."""
    betas, disease, kernels = read_screen_cohort("blood-658", arguments.kernel_cache)
    fractions = read_cohort("blood-658")[1]
    rng = np.random.default_rng(0)

    def count_hits(groups, **options) -> int:
        return len(
            jaxtca.screen(betas, groups, kernels=kernels, hidden_factors=0, **options).hits()
        )

    print(
        f"Arthritis: {count_hits(disease)} hits, "
        f"{count_hits(disease, fractions=fractions)} adjusted"
    )
    score = fractions[fractions.mean().idxmax()]
    composition_groups = [
        score + rng.normal(0, score.std(), len(score)) > score.median() for _ in range(5)
    ]
    false_counts = [count_hits(groups, fractions=fractions) for groups in composition_groups]
    print(
        f"Groups drawn by composition: {count_hits(composition_groups[0])} hits, "
        f"adjusted {false_counts}"
    )
    chip_counts = [
        count_hits(draw_clustered_phenotype("between", read_blood_chips(), rng)) for _ in range(5)
    ]
    print(f"Groups drawn by chip: {chip_counts} hits", flush=True)
    return sum(false_counts) + sum(chip_counts) <= 1


def check_repeated_visits(arguments: argparse.Namespace) -> bool:
    """Screen null groups of 150 people with two visits each."""
    kernels = read_screen_cohort("blood-658", arguments.kernel_cache).kernels
    study = simulate_two_visits(0, copies=8)
    groups = study.samples["between"]
    cases = {
        "as independent": {"clusters": None},
        "with the person in the sheet": {"samples": study.samples[["person"]]},
        "without a sheet": {"permutation_check": True},
    }
    passed = True
    for name, options in cases.items():
        result = jaxtca.screen(study.betas, groups, kernels=kernels, **options)
        for labels, screen_result in (("", result), (", permuted", result.permuted)):
            if screen_result is not None:
                h1_proportion = (screen_result.table["log_bayes_factor"] < 0).mean()
                print(
                    f"Two visits, {name}{labels}: {len(screen_result.hits())} hits of "
                    f"{len(study.betas):,}; the Bayes factor favours H1 at {h1_proportion:.2%}",
                    flush=True,
                )
        passed &= "clusters" in options or not len(result.hits())
    return passed


CHECKS = {"composition": check_composition, "blood": check_blood, "visits": check_repeated_visits}

if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--only", choices=list(CHECKS))
    arguments = parser.parse_args()
    passed = [
        run_check(arguments) for name, run_check in CHECKS.items() if arguments.only in (None, name)
    ]
    raise SystemExit(0 if all(passed) else "A result misses its target.")
