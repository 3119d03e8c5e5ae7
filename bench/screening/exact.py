"""The screen's error against long exact chains, and that of binning, with default kernels.

P0 is 0.5. The chains draw the hypothesis and use every value, unbinned. They run on random
sites, and on those whose pr(H0) is nearest 1/2, where errors are largest.
"""

import jax
import numpy as np
from numpyro.infer import MCMC
from scipy.special import expit, logsumexp

import jaxtca
from bench.screening.data import GROUP_COLUMNS, ScreenCohort, build_parser, read_screen_cohort
from jaxtca.screening.bins import bin_values
from jaxtca.screening.data import Data
from jaxtca.screening.design import compute_bin_edges
from jaxtca.screening.mcmc import SharedKernelGibbs
from jaxtca.screening.proposal import SequentialProposal

SITE_COUNT = 24
SWEEP_COUNT = 1500


def run_exact_chains(values: np.ndarray, codes: np.ndarray, kernels: jaxtca.Kernels) -> np.ndarray:
    data = Data.of(kernels.log_density(values), codes, kernels.alpha)
    mcmc = MCMC(
        SharedKernelGibbs(data, 0.5), num_warmup=20, num_samples=SWEEP_COUNT, progress_bar=False
    )
    mcmc.run(jax.random.key(0))
    return np.mean(mcmc.get_samples()["prob_equal"], 0, dtype=float)


def compute_binning_error(
    values: np.ndarray, codes: np.ndarray, kernels: jaxtca.Kernels
) -> np.ndarray:
    """Compute each log Bayes factor's error, from both likelihoods at the same candidates."""
    edges = compute_bin_edges(kernels)
    binned = jax.jit(bin_values, static_argnums=2)(values, codes[None], 2, edges)
    nodes, counts = (np.asarray(array, float).T for array in binned)
    unbinned = Data.of(kernels.log_density(values), codes, kernels.alpha)
    proposal = SharedKernelGibbs(unbinned).proposal
    shape = len(kernels), 512, 3 * len(values)
    uniforms = jax.random.uniform(jax.random.key(0), shape, minval=2.0**-24)
    candidates = jax.jit(SequentialProposal.draw_candidates)(proposal, uniforms)
    g = np.exp(np.asarray(candidates.log_g, float)).reshape(len(kernels), -1, 3, len(values))
    log_weights = np.asarray(candidates.log_weight, float).reshape(g.shape[1:])

    def compute_log_likelihood(x: np.ndarray, count: np.ndarray, g: np.ndarray) -> np.ndarray:
        log_densities = kernels.log_density(x[count > 0].clip(0, 1))
        densities = np.exp(log_densities - log_densities.max(1, keepdims=True))
        return count[count > 0] @ np.log(densities @ g + 1e-300)

    errors = np.zeros((len(values), 3))
    for site, row in np.ndindex(errors.shape):
        row_g = g[:, :, row, site]
        unbinned_counts = np.asarray(unbinned.counts[:, row, site], float)
        change = compute_log_likelihood(nodes[site, row], counts[site, row], row_g)
        change -= compute_log_likelihood(values[site], unbinned_counts, row_g)
        log_weight = log_weights[:, row, site]
        errors[site, row] = logsumexp(log_weight + change) - logsumexp(log_weight)
    return errors[:, 0] - errors[:, 1:].sum(1)


def check_cohort(name: str, cohort: ScreenCohort, seed_count: int) -> bool:
    options = {"kernels": cohort.kernels, "prior_equal": 0.5, "clusters": None}
    tables = [
        jaxtca.screen(cohort.betas, cohort.groups, seed=seed, **options).table
        for seed in range(seed_count)
    ]
    # Selected by a separate run, so that the selection does not bias the measured errors.
    undecided = tables.pop()["log_bayes_factor"].abs().nsmallest(SITE_COUNT).index
    sites = undecided.append(cohort.betas.sample(SITE_COUNT, random_state=0).index)
    values = cohort.betas.loc[sites].to_numpy()
    codes = np.unique(cohort.groups, return_inverse=True)[1]
    exact = run_exact_chains(values, codes, cohort.kernels)
    prob_equal, mcse = (
        np.array([table.loc[sites, column] for table in tables])
        for column in ("prob_equal", "mcse")
    )
    errors = np.abs(prob_equal - exact)

    shift = compute_binning_error(values, codes, cohort.kernels)
    log_odds = tables[0].loc[sites, "log_bayes_factor"].to_numpy()
    probability_change = np.abs(expit(log_odds + shift) - expit(log_odds))
    print(
        f"{name}: {len(cohort.kernels)} kernels, "
        f"{len(compute_bin_edges(cohort.kernels)) - 1} bins\n"
        f"  against exact chains: mean {errors[:, SITE_COUNT:].mean():.4f} at random sites, "
        f"{errors[:, :SITE_COUNT].mean():.4f} at undecided ones, worst {errors.max():.4f}; "
        f"over the reported mcse {np.sqrt((errors**2).sum() / (mcse**2).sum()):.2f}\n"
        f"  binning: pr(H0) moves by {probability_change.mean():.5f} on average, "
        f"{probability_change.max():.5f} at most",
        flush=True,
    )
    return (
        errors[:, SITE_COUNT:].mean() <= 0.01
        and errors.max() <= 0.1
        and probability_change.max() < 0.015
    )


if __name__ == "__main__":
    parser = build_parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    passed = [
        check_cohort(name, read_screen_cohort(name, arguments.kernel_cache), arguments.seeds)
        for name in GROUP_COLUMNS
    ]
    raise SystemExit(0 if all(passed) else "A result misses its target.")
