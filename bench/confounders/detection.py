"""The error rates and the run time of `find_clusters`.

python -m bench.confounders.detection [--draws 100] [--time]
"""

import argparse
import time

import numpy as np
import pandas as pd

from bench.association.planted import simulate_planted_study
from bench.confounders.studies import simulate_sibships, simulate_two_visits
from bench.data import read_cohort
from jaxtca.confounders.clusters import SUBSAMPLE_SITE_COUNT, find_clusters
from jaxtca.confounders.groupings import SampleClusters
from jaxtca.diagnostics import Diagnostics

INDEPENDENT_COHORTS = ("planted", "blood-100", "breast-tumours", "sorted-blood/mix-500")


def detect_clusters(betas: pd.DataFrame, basis: np.ndarray, sheet: pd.DataFrame) -> SampleClusters:
    return find_clusters(betas.to_numpy(), basis, sheet, "auto", Diagnostics(quiet=True))


def detect_in_random_subset(cohort: tuple | None, rng: np.random.Generator) -> SampleClusters:
    """Search a random subset of `cohort`, with its sheet and three random groupings.

    Without `cohort`, a new planted study is used.
    """
    if cohort is None:
        seed = int(rng.integers(1 << 30))
        cohort = simulate_planted_study("mixed", seed, copies=4, planted=20)[:3]
    betas, fractions, sheet = cohort
    order = rng.permutation(betas.shape[1])
    sample_ids = betas.columns[order[: rng.integers(40, betas.shape[1] + 1)]]
    n = len(sample_ids)
    sheet = pd.DataFrame(index=sample_ids) if sheet is None else sheet.loc[sample_ids]
    sheet = sheet.assign(**{f"of {size}": rng.permutation(n) // size for size in (2, 4, 12)})
    basis = np.ones((n, 1)) if fractions is None else fractions.loc[sample_ids].to_numpy()
    rows = rng.permutation(len(betas))[:SUBSAMPLE_SITE_COUNT]
    return detect_clusters(betas.iloc[rows][sample_ids], basis, sheet)


def print_false_detections(draw_count: int) -> None:
    rng = np.random.default_rng(0)
    for name in INDEPENDENT_COHORTS:
        cohort = None if name == "planted" else read_cohort(name)
        results = [detect_in_random_subset(cohort, rng) for _ in range(draw_count)]
        grouping_count = sum(map(bool, results))
        duplicate_count = sum(bool(clusters.near_identical) for clusters in results)
        print(
            f"{name}: a grouping in {grouping_count} of {draw_count}, "
            f"a duplicate in {duplicate_count}"
        )


def print_pair_recall(seed_count: int) -> None:
    for simulate_study in (simulate_two_visits, simulate_sibships):
        for copies, max_correlation in ((1, 0.95), (4, 0.95), (4, 0.4)):
            true_count = detected_count = false_count = 0
            for seed in range(seed_count):
                study = simulate_study(seed, copies=copies, max_correlation=max_correlation)
                clusters = detect_clusters(
                    study.betas, study.fractions.to_numpy(), study.samples[[]]
                )
                people = pd.factorize(study.samples["person"])[0]
                codes = clusters.groupings[0].codes if clusters else np.arange(len(people))
                is_related = np.triu(people[:, None] == people, 1)
                is_detected = np.triu(codes[:, None] == codes, 1)
                true_count += is_related.sum()
                detected_count += (is_related & is_detected).sum()
                false_count += (is_detected & ~is_related).sum()
            print(
                f"{simulate_study.__name__}, {500 * copies} sites, correlation "
                f"0–{max_correlation}, no column: {detected_count / true_count:.1%} of "
                f"{true_count} pairs found, {false_count} false"
            )


def print_run_times() -> None:
    rng = np.random.default_rng(0)
    for n in (500, 2000, 5000):
        values = rng.normal(size=(SUBSAMPLE_SITE_COUNT, n))
        values += rng.normal(size=(SUBSAMPLE_SITE_COUNT, n // 2))[:, np.arange(n) // 2]
        sheet = pd.DataFrame({"age": rng.integers(20, 80, n), "chip": rng.permutation(n) // 8})
        basis = rng.normal(size=(n, 18))
        wall_start, cpu_start = time.perf_counter(), time.process_time()
        clusters = detect_clusters(pd.DataFrame(values), basis, sheet)
        wall_seconds = time.perf_counter() - wall_start
        cpu_seconds = time.process_time() - cpu_start
        print(f"{n} samples: {wall_seconds:.2f} s, {cpu_seconds:.2f} s of CPU; {clusters}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=100)
    parser.add_argument("--time", action="store_true")
    arguments = parser.parse_args()
    if arguments.time:
        print_run_times()
    else:
        print_false_detections(arguments.draws)
        print_pair_recall(max(arguments.draws // 10, 1))


if __name__ == "__main__":
    main()
