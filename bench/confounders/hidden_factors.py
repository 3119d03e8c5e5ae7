"""Hits at default settings where a batch or a real effect forms a hidden factor.

    python -m bench.confounders.hidden_factors [PART ...] [--seeds 3] [--first-seed 1000]

Rates pool the seeds. "Covered" is the proportion of true or unadjusted hits that are hits or
factor-dependent.
"""

import argparse
import logging
from collections.abc import Callable
from functools import cache

import numpy as np
import pandas as pd

import jaxtca
from bench.association.calibration import print_table
from bench.association.dependent import fit_study
from bench.association.planted import COVARIATES, PlantedStudy, compute_bulk_p_values
from bench.confounders.real_effects import (
    BATCH_RECORDS,
    simulate_strong_batch,
    simulate_unequal_variances,
    simulate_variable_response,
)
from bench.confounders.studies import read_blood_chips
from bench.data import read_cohort
from jaxtca.stats.fdr import compute_q_values

FDR = 0.05
SCREEN_KERNEL_COUNT = 9
AGE_COVARIATES = ["sexF", "disease"]
TUMOUR_PHENOTYPES = ("PGR_status", "her2_status", "age_diagnosis")


def run_associate(study: PlantedStudy) -> pd.DataFrame:
    table = jaxtca.associate(fit_study(study), study.betas, "y")
    return table.assign(hit=table["q_any"] <= FDR)


def run_regress(study: PlantedStudy) -> pd.DataFrame:
    table = jaxtca.regress(fit_study(study), study.betas, "y")
    return table.assign(hit=table["q_joint"] <= FDR)


@cache
def fit_blood_kernels() -> jaxtca.Kernels:
    """Fit kernels once: all studies have the sites of `blood-658`."""
    return jaxtca.fit_kernels(read_cohort("blood-658")[0], SCREEN_KERNEL_COUNT)


def run_screen(study: PlantedStudy) -> pd.DataFrame:
    inputs = {"samples": study.samples, "fractions": study.fractions, "covariates": COVARIATES}
    table = jaxtca.screen(study.betas, "y", kernels=fit_blood_kernels(), **inputs).table
    return table.assign(hit=table["q_value"] <= FDR)


def score_studies(studies: list[PlantedStudy], run: Callable = run_associate) -> dict[str, float]:
    """Score the hits of `run` against the truth, beside those of least squares."""
    tables = [
        run(study).assign(
            is_true=study.effects.any(axis=1),
            least_squares=compute_q_values(compute_bulk_p_values(study)) <= FDR,
        )
        for study in studies
    ]
    table = pd.concat(tables, ignore_index=True)
    is_false_hit = table["hit"] & ~table["is_true"]
    true_sites = table[table["is_true"]]
    return {
        "found": true_sites["hit"].mean(),
        "false": is_false_hit.sum() / max(table["hit"].sum(), 1),
        "covered": (true_sites["hit"] | true_sites["factor_dependent"]).mean(),
        "false marked": table["factor_dependent"][is_false_hit].mean(),
        "found, least squares": true_sites["least_squares"].mean(),
        "false, least squares": 1 - table["is_true"][table["least_squares"]].mean(),
    }


def measure_responses(seeds: range) -> pd.DataFrame:
    rows = {
        ("misreported" if misreported else "variable", proportion, chips): score_studies(
            [simulate_variable_response(seed, proportion, misreported, chips) for seed in seeds]
        )
        for misreported in (False, True)
        for proportion, chips in ((0.01, False), (0.05, False), (0.05, True), (0.25, True))
    }
    return pd.DataFrame(rows).T.rename_axis(["dose", "sites", "chips"])


def measure_batches(seeds: range) -> pd.DataFrame:
    cases = [(record, r, True) for record in BATCH_RECORDS for r in (0.3, 0.55, 0.8)]
    cases += [("none", 0.55, False), ("unrecorded", 0.55, False)]
    rows = {
        (record, correlation, binary): score_studies(
            [simulate_strong_batch(seed, correlation, record, binary=binary) for seed in seeds]
        )
        for record, correlation, binary in cases
    }
    return pd.DataFrame(rows).T.rename_axis(["record", "correlation", "binary"])


def measure_other_analyses(seeds: range, run: Callable) -> pd.DataFrame:
    rows = {
        (record, correlation): score_studies(
            [simulate_strong_batch(seed, correlation, record) for seed in seeds], run
        )
        for record in ("chips", "none", "sheet")
        for correlation in (0.3, 0.5)
    }
    return pd.DataFrame(rows).T.rename_axis(["record", "correlation"])


def compare_with_unadjusted(table: pd.DataFrame, unadjusted: pd.DataFrame) -> dict[str, float]:
    is_hit, is_unadjusted_hit = table["q_any"] <= FDR, unadjusted["q_any"] <= FDR
    return {
        "unadjusted hits": is_unadjusted_hit.sum(),
        "hits": is_hit.sum(),
        "kept": is_hit[is_unadjusted_hit].mean(),
        "covered": (is_hit | table["factor_dependent"])[is_unadjusted_hit].mean(),
    }


def read_blood_subset(sample_indices: np.ndarray) -> tuple[pd.DataFrame, ...]:
    betas, fractions, sheet = read_cohort("blood-658")
    sample_ids = betas.columns[np.sort(sample_indices)]
    return betas[sample_ids], fractions.loc[sample_ids], sheet.loc[sample_ids]


def measure_age(seeds: range) -> pd.DataFrame:
    """Compare age's hits and effects in 20 random subsets with the unadjusted ones."""
    rows = {}
    for index in range(20):
        rng = np.random.default_rng([seeds.start, index])
        sample_count = (250, 300, 350)[index % 3]
        betas, fractions, sheet = read_blood_subset(rng.permutation(658)[:sample_count])
        model = jaxtca.fit(
            betas,
            fractions,
            sheet,
            global_covariates=AGE_COVARIATES,
            merge_cell_types={"Gran": ["Nue", "Eos"]},
        )
        table = jaxtca.associate(model, betas, "age")
        unadjusted = jaxtca.associate(model, betas, "age", hidden_factors=0)
        design = np.hstack([model.fractions, sheet[[*AGE_COVARIATES, "age"]]])
        least_squares = np.linalg.lstsq(design, betas.T)[0][-1]
        ratios = (table["effect_bulk"] / least_squares)[unadjusted["q_any"] <= FDR]
        rows[index] = compare_with_unadjusted(table, unadjusted) | {"effect": ratios.median()}
    return pd.DataFrame(rows).T.describe().loc[["min", "50%", "max"]]


def fit_whole_tissue(betas: pd.DataFrame, sheet: pd.DataFrame) -> jaxtca.Model:
    return jaxtca.fit(betas, pd.DataFrame({"tissue": 1.0}, betas.columns), sheet)


def count_contradictions(table: pd.DataFrame) -> int:
    """Count the sites whose 95% interval disagrees with `p_bulk` at 0.05."""
    excludes_zero = table["effect_bulk"].abs() > 1.959964 * table["se_bulk"]
    return (excludes_zero != (table["p_bulk"] < 0.05)).sum()


def measure_tumours(_: range) -> pd.DataFrame:
    rows = {}
    cases = [("breast-tumours", name) for name in TUMOUR_PHENOTYPES] + [("colon-tumours", "group")]
    for cohort, name in cases:
        betas, _, sheet = read_cohort(cohort)
        if name.endswith("status"):
            sheet[name] = sheet[name].where(sheet[name].isin(["Positive", "Negative"]))
        model = fit_whole_tissue(betas, sheet)
        table = jaxtca.associate(model, betas, name)
        unadjusted = jaxtca.associate(model, betas, name, hidden_factors=0)
        contradictions = count_contradictions(table) + count_contradictions(unadjusted)
        rows[cohort, name] = compare_with_unadjusted(table, unadjusted)
        rows[cohort, name]["contradictions"] = contradictions
    return pd.DataFrame(rows).T


def measure_unequal_variances(seeds: range) -> pd.DataFrame:
    rows = {}
    for proportion, case_proportion in ((1, 0.5), (0.2, 0.5), (1, 0.25), (1, 0.75)):
        hit_counts = []
        for seed in seeds:
            betas, sheet = simulate_unequal_variances(seed, proportion, case_proportion)
            table = jaxtca.associate(fit_whole_tissue(betas, sheet), betas, "y")
            hit_counts.append((table["q_any"] <= FDR).sum())
        rows[proportion, case_proportion] = {"mean": np.mean(hit_counts), "most": max(hit_counts)}
    return pd.DataFrame(rows).T.rename_axis(["sites", "cases"])


def measure_screen_by_chips(seeds: range) -> pd.DataFrame:
    """Count the screen's hits for groups without an effect that are runs of consecutive chips."""
    betas, fractions, sheet = read_cohort("blood-658")
    chip_ranks = pd.factorize(read_blood_chips(), sort=True)[0]
    rows = {}
    for run_length in (4, 9, 18, 36):
        shifted_ranks = (chip_ranks + seeds.start) % (chip_ranks.max() + 1)
        groups = pd.Series(shifted_ranks // run_length % 2, sheet.index, name="run")
        covariates = "disease + age + sexF"
        result = jaxtca.screen(
            betas, groups, samples=sheet, fractions=fractions, covariates=covariates
        )
        rows[run_length] = {"hits": len(result.hits())}
    return pd.DataFrame(rows).T.rename_axis("chips in a run")


MEASUREMENTS = {
    "age": measure_age,
    "response": measure_responses,
    "batch": measure_batches,
    "tumours": measure_tumours,
    "variances": measure_unequal_variances,
    "regress": lambda seeds: measure_other_analyses(seeds, run_regress),
    "screen": lambda seeds: measure_other_analyses(seeds, run_screen),
    "screen-chips": measure_screen_by_chips,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=MEASUREMENTS, metavar=" | ".join(MEASUREMENTS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=1000)
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)
    for part in arguments.parts:
        print_table(part, MEASUREMENTS[part](seeds), 3)


if __name__ == "__main__":
    main()
