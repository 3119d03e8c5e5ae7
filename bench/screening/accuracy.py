"""The default screen against long exact chains, on permuted labels, and on simulated truth."""

import numpy as np
import pandas as pd

import jaxtca
from bench.data import DATA_DIRECTORY, read_cohort
from bench.screening.data import (
    NINE_KERNELS,
    build_parser,
    read_screen_cohort,
    simulate_from_kernels,
)


def check_against_exact_chains(seed_count: int) -> bool:
    betas, _, samples = read_cohort("breast-tumours")
    exact = pd.read_csv(DATA_DIRECTORY / "breast-tumours/screening-expected.csv", index_col=0)
    options = {"kernels": DATA_DIRECTORY / "breast-tumours/kernels.csv", "prior_equal": 0.5}
    tables = [
        jaxtca.screen(betas.loc[exact.index], samples["basal"], seed=seed, **options).table
        for seed in range(seed_count)
    ]
    prob_equal, mcse = (
        np.array([table[name] for table in tables]) for name in ("prob_equal", "mcse")
    )
    errors = np.abs(prob_equal - exact["prob_equal_exact"].to_numpy())
    print(f"Error against the exact chains, over {seed_count} seeds:")
    for name, values in (("mean", errors.mean(1)), ("worst", errors.max(1))):
        print(f"  {name} of 120 sites: {values.mean():.4f} on average, {values.max():.4f} at most")
    ratio = np.sqrt(prob_equal.var(0, ddof=1).sum() / (mcse**2).mean(0).sum())
    print(f"  sd between seeds over the reported mcse: {ratio:.2f}")
    return errors.mean(1).max() <= 0.01 and errors.max() <= 0.1


def check_permuted_labels(name: str, cache_directory) -> bool:
    betas, groups, kernels = read_screen_cohort(name, cache_directory)
    result = jaxtca.screen(betas, groups, kernels=kernels, permutation_check=True)
    print(f"{name}: {len(betas):,} sites, {len(result.kernels)} kernels")
    for labels, screen in (("true", result), ("permuted", result.permuted)):
        strong_count = (screen.table["prob_equal"] < 0.01).sum()
        print(
            f"  {labels} labels: P0 {screen.prior_equal:.3f}, {strong_count} sites below 0.01, "
            f"{(screen.table['status'] != 'ok').sum()} not converged, "
            f"{screen.table['sweeps'].mean():.0f} sweeps a site"
        )
    return result.permuted.prior_equal > 0.95 and strong_count <= len(betas) / 500


def check_calibration() -> bool:
    rng = np.random.default_rng(0)
    simulated = simulate_from_kernels(NINE_KERNELS, [50, 50], rng.random(10_000) < 0.8, rng)
    result = jaxtca.screen(simulated.values, simulated.groups, kernels=NINE_KERNELS)
    table = result.table.assign(equal=simulated.equal)
    bins = table.groupby(np.digitize(table["prob_equal"], [0.05, 0.2, 0.4, 0.6, 0.8, 0.95]))
    summary = bins.agg(
        sites=("equal", "size"), predicted=("prob_equal", "mean"), observed=("equal", "mean")
    )
    false_proportion = table["equal"][table["q_value"] <= 0.05].mean()
    print(f"From the model: P0 {result.prior_equal:.3f} for a true {simulated.equal.mean():.3f}")
    print(f"  false discoveries at q = 0.05: {false_proportion:.3f}\n{summary.round(3)}")
    se = np.sqrt(summary["predicted"] * (1 - summary["predicted"]) / summary["sites"])
    return ((summary["predicted"] - summary["observed"]).abs() < 3 * se).all()


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    passed = [
        check_against_exact_chains(arguments.seeds),
        check_permuted_labels("breast-tumours", arguments.kernel_cache),
        check_permuted_labels("colon-tumours", arguments.kernel_cache),
        check_calibration(),
    ]
    raise SystemExit(0 if all(passed) else "A result misses its target.")
