"""What `meta` does with damaged summaries, overlapping cohorts and independent ones.

    python -m bench.meta_analysis.safeguards corruption [--flips 200]
    python -m bench.meta_analysis.safeguards overlap [--seeds 3] [--whole-tissue]
    python -m bench.meta_analysis.safeguards independent [--seeds 3]

`corruption` flips one random bit of a summary at a time. `overlap` pools two null cohorts with the
real noise of `blood-658` that share some of their people. `independent` pools disjoint halves of
studies with many true effects.
"""

import argparse
import logging
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

import jaxtca
from bench.association.planted import COVARIATES, read_blood_cohort, simulate_planted_study
from bench.data import read_cohort
from jaxtca.study.result import Study

_COHORT_SIZE = 200
_SHARED_PROPORTIONS = (0, 0.1, 0.25, 0.5, 1)
_TESTS = ("any", "bulk", "joint")
_ALPHA = 1e-3
_FIRST_SEED = 100


def measure_corruption(flip_count: int) -> None:
    cohorts = [jaxtca.simulate(250, 300, 3, seed=seed) for seed in range(2)]
    studies = [
        jaxtca.ewas(cohort.betas, cohort.fractions, cohort.samples, phenotype="disease")
        for cohort in cohorts
    ]
    outcomes: Counter[str] = Counter()
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, f"{name}.parquet") for name in "ab"]
        for study, path in zip(studies, paths, strict=True):
            jaxtca.write_summary(study, path)
        expected = jaxtca.meta(paths)
        content = paths[0].read_bytes()
        for bit in np.random.default_rng(_FIRST_SEED).integers(8 * len(content), size=flip_count):
            damaged = bytearray(content)
            damaged[bit // 8] ^= 1 << bit % 8
            paths[0].write_bytes(damaged)
            try:
                actual = jaxtca.meta(paths)
            except jaxtca.InputError:
                outcomes["rejected"] += 1
                continue
            names = ("table", "composition", "cohorts")
            is_same = all(getattr(actual, name).equals(getattr(expected, name)) for name in names)
            outcomes["same result" if is_same else "changed result"] += 1
    for outcome in ("rejected", "same result", "changed result"):
        print(f"{outcome}: {outcomes[outcome]}")


def measure_overlap(seed_count: int, is_whole_tissue: bool) -> None:
    rejection_counts = dict.fromkeys(_SHARED_PROPORTIONS, 0)
    rates = {}
    for seed in range(_FIRST_SEED, _FIRST_SEED + seed_count):
        study = simulate_planted_study("CD4", seed, samples=2 * _COHORT_SIZE, planted=0)
        sample_ids = np.random.default_rng(seed).permutation(study.betas.columns)
        fractions = "none" if is_whole_tissue else study.fractions
        sheet = study.samples.assign(noise=np.random.default_rng(seed).normal(size=len(sample_ids)))
        studies = {}
        for proportion in (None, *_SHARED_PROPORTIONS):
            start = 0 if proportion is None else round((1 - proportion) * _COHORT_SIZE)
            # The second cohort replaces a covariate, so that no two analyses are identical.
            covariates = COVARIATES if proportion is None else [COVARIATES[0], "noise"]
            betas = study.betas[sample_ids[start : start + _COHORT_SIZE]]
            studies[proportion] = jaxtca.ewas(
                betas, fractions, sheet, phenotype="y", global_covariates=covariates
            )
        for proportion in _SHARED_PROPORTIONS:
            for mode in ("auto", "allow", "none"):
                try:
                    table = jaxtca.meta([studies[None], studies[proportion]], overlap=mode).table
                except jaxtca.InputError:
                    rejection_counts[proportion] += 1
                    continue
                rates[proportion, mode, seed] = {
                    test: (table[f"p_{test}"] < _ALPHA).mean() / _ALPHA for test in _TESTS
                }
    print(f"Pairs of cohorts rejected, of {seed_count}, by shared proportion: {rejection_counts}")
    print(f"Rejections at {_ALPHA:g} over the nominal rate, by shared proportion and `overlap`")
    print(pd.DataFrame(rates).T.groupby(level=[0, 1]).mean().round(2).to_string())


def generate_independent_pairs(seed: int) -> Iterator[tuple[str, list[Study]]]:
    """Yield the label of each data set, and the studies of its two random halves."""
    planted = simulate_planted_study("mixed", seed, samples=2 * _COHORT_SIZE, planted=10_000)
    blood_betas, blood_fractions, blood_sheet = read_blood_cohort()
    tumor_betas, _, tumor_sheet = read_cohort("breast-tumours")
    has_status = tumor_sheet["PGR_status"].isin(["Positive", "Negative"])
    tumor_betas = tumor_betas[tumor_sheet.index[has_status]]
    inputs = {
        "effects at 50% of sites": (planted.betas, planted.fractions, planted.samples, "y"),
        "blood-658, age": (blood_betas, blood_fractions, blood_sheet, "age"),
        "breast-tumours, PGR": (tumor_betas, "none", tumor_sheet, "PGR_status"),
    }
    for label, (betas, fractions, sheet, phenotype) in inputs.items():
        sample_ids = np.random.default_rng(seed).permutation(betas.columns)
        halves = sample_ids[: len(sample_ids) // 2 * 2].reshape(2, -1)
        yield (
            label,
            [jaxtca.ewas(betas[ids], fractions, sheet, phenotype=phenotype) for ids in halves],
        )


def measure_independent(seed_count: int) -> None:
    counts = {}
    for seed in range(_FIRST_SEED, _FIRST_SEED + seed_count):
        for label, studies in generate_independent_pairs(seed):
            try:
                pooled = jaxtca.meta(studies)
            except jaxtca.InputError:
                counts[label, seed] = {"pairs": 1, "rejected": 1, "corrected": 0, "hits": 0}
                continue
            is_corrected = any(note.code == "cohorts_overlap" for note in pooled.notes)
            hit_count = len(pooled.hits())
            counts[label, seed] = {
                "pairs": 1,
                "rejected": 0,
                "corrected": int(is_corrected),
                "hits": hit_count,
            }
    print(pd.DataFrame(counts).T.groupby(level=0).sum().to_string())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=("corruption", "overlap", "independent"))
    parser.add_argument("--flips", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--whole-tissue", action="store_true")
    arguments = parser.parse_args()
    logging.getLogger("jaxtca").setLevel(logging.ERROR)
    if arguments.benchmark == "corruption":
        measure_corruption(arguments.flips)
    elif arguments.benchmark == "overlap":
        measure_overlap(arguments.seeds, arguments.whole_tissue)
    else:
        measure_independent(arguments.seeds)


if __name__ == "__main__":
    main()
