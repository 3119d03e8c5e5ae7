"""`spatial=True` on `saliva-chr22`, with random groups and planted effects.

One group is shifted up or down at 5% of the sites, by a multiple of the site's sd: in
runs of five consecutive sites, or scattered. The noise is real, so neighbours are correlated.
"""

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import binom

import jaxtca
from bench.data import DATA_DIRECTORY, read_cohort
from bench.screening.data import build_parser, load_or_fit_kernels
from jaxtca.screening.prior import apply_shared_prior, compute_bayesian_q_values


def plant_effects(
    betas, groups, run_length: int, effect_size: float, proportion: float, rng: np.random.Generator
):
    """Return the betas with effects, and a mask of their sites. Rows are in genomic order."""
    starts = run_length * rng.choice(
        len(betas) // run_length, int(proportion * len(betas) / run_length), False
    )
    has_effect = np.zeros(len(betas), bool)
    has_effect[starts[:, None] + np.arange(run_length)] = True
    shift = (
        effect_size
        * betas.std(axis=1)
        * rng.choice([-1, 1], len(betas) // run_length + 1).repeat(run_length)[: len(betas)]
        * has_effect
    )
    return (betas + np.outer(shift, groups)).clip(0, 1), has_effect


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--sites", type=int, default=2500, help="consecutive, of 25,139")
    parser.add_argument("--sizes", type=float, nargs="+", default=[0.6])
    parser.add_argument("--seeds", type=int, default=6)
    arguments = parser.parse_args()
    all_betas = read_cohort("saliva-chr22")[0]
    site_table = pd.read_csv(DATA_DIRECTORY / "saliva-chr22/sites.csv.gz", index_col=0)
    kernels = load_or_fit_kernels(
        "saliva", arguments.kernel_cache, lambda: jaxtca.fit_kernels(all_betas)
    )

    passed = True
    cases = [(run_length, effect_size) for effect_size in arguments.sizes for run_length in (5, 1)]
    for run_length, effect_size in [*cases, (1, 0.0)]:
        counts = np.zeros((2, 2), int)
        for seed in range(arguments.seeds):
            rng = np.random.default_rng(seed)
            start = rng.integers(len(all_betas) - arguments.sites + 1)
            window = all_betas.iloc[start : start + arguments.sites]
            groups = rng.permutation(window.shape[1]) % 2
            betas, has_effect = plant_effects(
                window, groups, run_length, effect_size, 0.05 * (effect_size > 0), rng
            )
            result = jaxtca.screen(
                betas, groups, kernels=kernels, site_table=site_table, spatial=True
            )
            is_screened = result.table["prob_equal"].notna().to_numpy()
            table, has_effect = result.table[is_screened], has_effect[is_screened]
            # Without the spatial prior, the Bayes factors would be the same.
            log_odds = apply_shared_prior(table["log_bayes_factor"].to_numpy()).log_odds
            for row, q in enumerate(
                (compute_bayesian_q_values(expit(log_odds)), table["q_value"].to_numpy())
            ):
                counts[row] += (has_effect & (q <= 0.05)).sum(), (~has_effect & (q <= 0.05)).sum()
        (true_independent, false_independent), (true_spatial, false_spatial) = counts
        print(
            f"Runs of {run_length}, {effect_size} sd, true / false: "
            f"{true_independent} / {false_independent} independent, "
            f"{true_spatial} / {false_spatial} spatial "
            f"({true_spatial / max(true_independent, 1):.2f}×, "
            f"{false_spatial / max(true_spatial + false_spatial, 1):.1%} false)",
            flush=True,
        )
        passed &= true_spatial >= (1.5 if run_length > 1 else 0.95) * true_independent
        passed &= false_spatial <= binom.ppf(0.975, true_spatial + false_spatial, 0.05)
    raise SystemExit(0 if passed else "A result misses its target.")
