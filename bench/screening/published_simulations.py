"""Lock's simulations: the Bayes-error table, and the Bayes factor's two asymptotic rates."""

import argparse
from itertools import product

import numpy as np
import pandas as pd
from scipy.special import expit, rel_entr

import jaxtca
from bench.screening.data import simulate_from_kernels
from jaxtca.concurrency import map_threaded
from jaxtca.resources import get_core_count

# By (N, M): the talk's Bayes error and standard error with P0 estimated, then with P0 = 0.5.
PUBLISHED_ERRORS = {
    (30, 10): [(0.40, 0.03), (0.41, 0.02)],
    (30, 60): [(0.32, 0.02), (0.36, 0.02)],
    (30, 360): [(0.31, 0.02), (0.36, 0.01)],
    (120, 10): [(0.20, 0.04), (0.20, 0.03)],
    (120, 60): [(0.19, 0.03), (0.20, 0.02)],
    (120, 360): [(0.16, 0.01), (0.18, 0.01)],
    (480, 10): [(0.07, 0.02), (0.08, 0.02)],
    (480, 60): [(0.09, 0.02), (0.09, 0.02)],
    (480, 360): [(0.08, 0.01), (0.09, 0.01)],
}


def compute_bayes_errors(case: tuple[int, int, int, int]) -> list[float]:
    """Screen one data set with default settings, which estimate the kernels and their number."""
    n, m, null_tenths, _ = case
    rng = np.random.default_rng(case)
    true_kernels = jaxtca.Kernels(rng.gamma(1, 1, 5), rng.uniform(0, 0.5, 5), 1, bounded=False)
    simulated = simulate_from_kernels(
        true_kernels, [n // 2, n // 2], np.arange(m) < m * null_tenths // 10, rng
    )
    kernels = jaxtca.fit_kernels(simulated.values, scale="unbounded")
    # With missing values up to the largest N, and one block size, the cases share their programs.
    values = np.pad(simulated.values, ((0, 0), (0, 480 - n)), constant_values=np.nan)
    groups = np.append(simulated.groups, np.arange(480 - n) % 2)
    table = jaxtca.screen(values, groups, kernels=kernels, clusters=None, block_size=16).table
    estimates = table["prob_equal"], expit(table["log_bayes_factor"])
    return [np.abs(prob_equal - simulated.equal).mean() for prob_equal in estimates]


def check_bayes_errors(repeats: int) -> bool:
    print("    N    M  P0         jaxtca         talk         excess in combined standard errors")
    max_excess = -np.inf
    for (n, m), published in PUBLISHED_ERRORS.items():
        cases = list(product([n], [m], range(1, 10), range(repeats)))
        errors = np.array(
            [
                compute_bayes_errors(cases[0]),
                *map_threaded(compute_bayes_errors, cases[1:], get_core_count()),
            ]
        )
        for name, estimated_errors, (published_error, published_se) in zip(
            ("fitted", "0.5"), errors.T, published, strict=True
        ):
            se = estimated_errors.std(ddof=1) / np.sqrt(len(estimated_errors))
            excess = (estimated_errors.mean() - published_error) / np.hypot(se, published_se)
            max_excess = max(max_excess, excess)
            print(
                f"{n:5}{m:5}  {name:8} {estimated_errors.mean():.3f} ± {se:.3f}  "
                f"{published_error:.2f} ± {published_se:.2f}"
                f"  {excess:+.1f}",
                flush=True,
            )
    return max_excess <= 2


def compute_asymptotic_ratios(
    k: int, n: int, separate: bool, rng: np.random.Generator
) -> dict[str, float]:
    """Compute log Bayes factors at 8 sites under each hypothesis, over their leading terms.

    The theory takes memberships as known, which they are if the kernels are `separate`. Otherwise
    the kernels are drawn as in the talk, once for all N, and the mixtures' divergence leads.
    """
    kernel_rng = np.random.default_rng(k)
    mean, sd = kernel_rng.uniform(0, 1, k), kernel_rng.uniform(0, 1 / k, k)
    kernels = jaxtca.Kernels(*(((np.arange(k) + 0.5) / k, 0.1 / k) if separate else (mean, sd)), 1)
    simulated = simulate_from_kernels(kernels, [n // 2, n // 2], np.arange(16) < 8, rng)
    result = jaxtca.screen(
        simulated.values,
        simulated.groups,
        kernels=kernels,
        prior_equal=0.5,
        max_sweeps=512,
        clusters=None,
    )
    null, alternative = np.split(result.table["log_bayes_factor"].to_numpy(), 2)

    def compute_divergence(p: np.ndarray) -> np.ndarray:
        return rel_entr(p, p.mean(1, keepdims=True)).sum(2).mean(1)

    weights, grid_size = simulated.weights[8:], 4000
    mixtures = weights @ kernels.density((np.arange(grid_size) + 0.5) / grid_size).T / grid_size
    return {
        "H0": null.mean() * 2 / (k - 1),
        "H1 by weights": alternative.sum() / (-n * compute_divergence(weights).sum()),
        "H1 by mixtures": alternative.sum() / (-n * compute_divergence(mixtures).sum()),
    }


def check_asymptotic_rates() -> bool:
    rng, sizes = np.random.default_rng(0), (100, 1_000, 10_000, 100_000)
    kinds = {"separate": True, "as in the talk": False}
    cases = product(kinds, (2, 5, 9), sizes)
    table = pd.DataFrame(
        {(kind, k, n): compute_asymptotic_ratios(k, n, kinds[kind], rng) for kind, k, n in cases}
    ).T
    table = table.rename_axis(["kernels", "K", "N"]).groupby(["kernels", "N"]).mean()
    print("\nH0: 2 log B / (K − 1), which should grow as log N.")
    print("H1: log B / (−N × divergence), which should approach 1. Means over K = 2, 5 and 9.")
    print(table.round(3))
    slopes = {kind: np.polyfit(np.log(sizes), table.loc[kind, "H0"], 1)[0] for kind in kinds}
    print(
        "Slope of H0 in log N:", ", ".join(f"{kind} {slope:.2f}" for kind, slope in slopes.items())
    )
    final_ratio = table.loc["separate"].iloc[-1]["H1 by weights"]
    return abs(slopes["separate"] - 1) < 0.15 and abs(final_ratio - 1) < 0.05


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=5, help="for each P; the talk has 5")
    parser.add_argument("--only", choices=("errors", "rates"))
    arguments = parser.parse_args()
    errors_pass = arguments.only == "rates" or check_bayes_errors(arguments.repeats)
    rates_pass = arguments.only == "errors" or check_asymptotic_rates()
    raise SystemExit(0 if errors_pass and rates_pass else "A result falls short of the talk's.")
