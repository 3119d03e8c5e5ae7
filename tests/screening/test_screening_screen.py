"""`screen` on simulated and real cohorts."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import gammaln

import jaxtca
from bench.screening.data import simulate_from_kernels
from jaxtca import Kernels
from jaxtca.screening.adaptive_sampling import choose_block_size
from jaxtca.screening.bins import bin_values
from jaxtca.screening.design import compute_bin_edges

KERNELS = Kernels([0.1, 0.35, 0.6, 0.9], 0.1, [2, 1, 0.5, 0.3])


@pytest.fixture(scope="module")
def simulated():
    rng = np.random.default_rng(0)
    return simulate_from_kernels(KERNELS, [16, 48], rng.random(3000) < 0.7, rng)


@pytest.fixture(scope="module")
def betas(simulated):
    return pd.DataFrame(simulated.values).rename(index="cg{}".format)


@pytest.fixture(scope="module")
def result(simulated, betas):
    return jaxtca.screen(betas, simulated.groups, kernels=KERNELS)


def test_probabilities_are_calibrated_and_p0_is_recovered(simulated, result):
    assert result.prior_equal == pytest.approx(simulated.equal.mean(), abs=0.025)
    p = result.table["prob_equal"].to_numpy()
    bins = np.digitize(p, [0.05, 0.2, 0.5, 0.8, 0.9])
    excess, variance = np.bincount(bins, simulated.equal - p), np.bincount(bins, p * (1 - p))
    assert np.abs(excess / np.sqrt(variance)).max() < 3
    is_hit = (result.table["q_value"] <= 0.1).to_numpy()
    assert is_hit.sum() > 300 and simulated.equal[is_hit].mean() == pytest.approx(0.1, abs=0.03)


def test_uncertain_sites_get_more_sweeps(simulated, betas, result):
    table = result.table
    assert (table["status"] == "ok").all() and table["mcse"].max() <= 0.02
    precise_table = jaxtca.screen(
        betas[:300], simulated.groups, kernels=KERNELS, tolerance=0.004
    ).table
    is_uncertain = precise_table["prob_equal"].between(0.3, 0.7)
    assert (
        precise_table["sweeps"][is_uncertain].mean()
        > 2 * precise_table["sweeps"][~is_uncertain].mean()
    )
    assert [choose_block_size(count) for count in (10, 65, 3000)] == [64, 512, 4096]


def test_weights_are_calibrated_and_densities_normalized(simulated, result):
    for group in (0, 1):
        fitted, true_weights = result.weights[group].to_numpy(), simulated.weights[:, group]
        # A posterior mean predicts the truth with a slope of 1.
        assert np.polyfit(fitted[:, 1], true_weights[:, 1], 1)[0] == pytest.approx(1, abs=0.03)
    density = result.density("cg7")
    np.testing.assert_allclose(np.trapezoid(density, density.index, axis=0), 1, atol=1e-4)
    expected = KERNELS.density(0.3) @ result.weights[1].loc["cg7"]
    assert result.density("cg7", 0.3)[1].item() == pytest.approx(expected)
    assert "3,000 sites" in repr(result)


def test_table_has_group_moments_and_distance(simulated, betas, result):
    table = result.table
    for group in (0, 1):
        group_betas = betas.loc[:, simulated.groups == group]
        np.testing.assert_allclose(table[f"mean_{group}"], group_betas.mean(axis=1), atol=1e-6)
        np.testing.assert_allclose(table[f"sd_{group}"], group_betas.std(axis=1), atol=1e-6)
    for site in table.index[:20]:
        density = result.density(site)
        distance = np.trapezoid((density[0] - density[1]).abs(), density.index) / 2
        assert table.loc[site, "distance"] == pytest.approx(distance, abs=0.002)
    assert "Not adjusted" in repr(result)


def test_prior_driven_hits_are_marked(simulated, betas):
    result = jaxtca.screen(betas, simulated.groups, kernels=KERNELS, prior_equal=0.05)
    marked = result.table.index[result.table["prior_driven"]]
    assert len(marked) > 100
    assert set(marked) == set(result.hits().query("log_bayes_factor > 0").index)


def test_binning_is_exact_for_cubics_and_accurate_for_log_densities(simulated):
    values = simulated.values[:50].copy()
    values[::3, ::7] = np.nan
    binned = jax.jit(bin_values, static_argnums=2)(
        values, simulated.groups[None], 2, compute_bin_edges(KERNELS)
    )
    nodes, counts = (np.float64(array).T for array in binned)
    is_in_row = np.array([simulated.groups >= 0, simulated.groups == 0, simulated.groups == 1])
    for function, error in (
        (lambda x: 1 + x - 4 * x**2 + 5 * x**3, 1e-4),
        (lambda x: np.log(KERNELS.density(np.clip(x, 0, 1)) @ [0.7, 0.01, 0.29, 0]), 0.001 * 64),
    ):
        expected = np.nan_to_num(function(np.float64(values))) @ is_in_row.T
        np.testing.assert_allclose((counts * function(nodes)).sum(2), expected, atol=error)


@pytest.mark.parametrize("sd", [[0.05, 0.3], [0.2, 0.2], [0.01, 0.02]])
def test_binning_is_accurate_for_unbounded_kernels_with_wide_outer_bins(sd):
    kernels = Kernels([0.7, 1.2], sd, 1, bounded=False)
    simulated = simulate_from_kernels(
        kernels, [16, 48], np.ones(50, bool), np.random.default_rng(0)
    )
    edges = compute_bin_edges(kernels)
    binned = jax.jit(bin_values, static_argnums=2)(
        simulated.values, simulated.groups[None], 2, edges
    )

    def compute_log_likelihood(x):
        log_densities = kernels.log_density(x)
        return np.log(np.exp(log_densities - log_densities.max(-1, keepdims=True)) @ [0.2, 0.8])

    actual = (np.asarray(binned.counts) * compute_log_likelihood(binned.nodes)).sum(0)[0]
    np.testing.assert_allclose(actual, compute_log_likelihood(simulated.values).sum(1), atol=0.03)


def test_draws_depend_on_the_seed_but_not_on_block_size_or_site_order(simulated, betas):
    def screen_sites(subset, **options):
        return jaxtca.screen(subset, simulated.groups, kernels=KERNELS, **options).table

    table = screen_sites(betas[:200])
    reordered = screen_sites(betas[:200][::-1], block_size=7)[::-1]
    # Rounding can swap two sites of equal strength, which moves their q-values by one rank.
    np.testing.assert_allclose(reordered.pop("q_value"), table.pop("q_value"), atol=1 / 200)
    pd.testing.assert_frame_equal(reordered, table, atol=1e-4)
    assert (
        screen_sites(betas[:200], seed=1)["log_bayes_factor"] != table["log_bayes_factor"]
    ).all()


def test_sites_that_reach_max_sweeps_are_not_converged(simulated, betas):
    result = jaxtca.screen(betas, simulated.groups, kernels=KERNELS, tolerance=0.004, max_sweeps=8)
    is_unconverged = result.table["status"] == "not_converged"
    assert is_unconverged.any() and (result.table["mcse"][~is_unconverged] <= 0.0082).all()
    assert result.table["prob_equal"].notna().all() and "not_converged" in result.notes[-1]


def test_gene_priors_reduce_the_error():
    rng, genes = np.random.default_rng(1), np.arange(3000) // 15
    simulated = simulate_from_kernels(
        KERNELS, [16, 48], rng.random(3000) < np.where(genes % 4, 0.98, 0.1), rng
    )
    names = pd.Series([f"G{g};other" for g in genes])
    without_genes = jaxtca.screen(simulated.values, simulated.groups, kernels=KERNELS)
    result = jaxtca.screen(simulated.values, simulated.groups, kernels=KERNELS, genes=names[:14:-1])
    errors = [
        np.abs(screen_result.table["prob_equal"] - simulated.equal).mean()
        for screen_result in (result, without_genes)
    ]
    assert errors[0] < 0.5 * errors[1]
    assert result.genes.loc["G4", "prior_equal"] < 0.4 < 0.8 < result.genes.loc["G5", "prior_equal"]
    assert result.genes.loc["(no gene)", "n_sites"] == 15
    assert result.table["gene"].iloc[20] == "G1"


def test_strongest_sites_get_their_exact_bayes_factor():
    """With well-separated kernels the memberships are certain, even for a value far from both."""
    kernels, n = Kernels([0.2, 0.8], 0.001, [0.5, 2], bounded=False), 2000
    high_count = np.array([0, 1, 10, 500, 1000, 1900, 1999, 2000])
    second_group = np.where(np.arange(n) < high_count[:, None], 0.8, 0.2)
    values = np.hstack([np.full((len(high_count), n), -50.0), second_group])
    table = jaxtca.screen(values, np.arange(2 * n) // n, kernels=kernels, tolerance=1e-12).table

    def compute_log_beta(low_count, high_count):
        return (
            gammaln(0.5 + low_count)
            + gammaln(2 + high_count)
            - gammaln(2.5 + low_count + high_count)
        )

    expected = (
        compute_log_beta(2 * n - high_count, high_count)
        + compute_log_beta(0, 0)
        - compute_log_beta(n, 0)
        - compute_log_beta(n - high_count, high_count)
    )
    np.testing.assert_allclose(table["log_bayes_factor"], expected, rtol=1e-4, atol=2e-3)
    assert expected[-1] < -2000


def test_breast_tumours_match_the_long_exact_chains(data, cohort):
    betas, _, samples = cohort("breast-tumours")
    expected = pd.read_csv(data / "breast-tumours/screening-expected.csv", index_col=0)
    kernels = data / "breast-tumours/kernels.csv"
    result = jaxtca.screen(betas[:120], "basal", samples=samples, kernels=kernels, prior_equal=0.5)
    error = (result.table["prob_equal"] - expected["prob_equal_exact"]).abs()
    assert error.count() == 120 and error.mean() < 0.006 and error.max() < 0.07


def test_seeds_agree_on_blood_where_sites_leave_most_kernels_empty(data, cohort):
    betas = cohort("blood-658")[0].iloc[:200, :12]
    mean = [0.059, 0.092, 0.156, 0.277, 0.449, 0.587, 0.7, 0.785, 0.846, 0.925]
    sd = [0.015, 0.016, 0.036, 0.051, 0.065, 0.037, 0.038, 0.027, 0.026, 0.03]
    options = {"kernels": Kernels(mean, sd, 0.02), "prior_equal": 0.5, "max_sweeps": 2048}
    tables = [jaxtca.screen(betas, [0, 1] * 6, seed=seed, **options).table for seed in range(3)]
    prob_equal = pd.concat(
        [table.query("status == 'ok'")["prob_equal"] for table in tables], axis=1
    )
    assert len(prob_equal) > 190 and (prob_equal.max(axis=1) - prob_equal.min(axis=1)).max() < 0.15


def test_permuted_labels_give_no_hits(data, cohort):
    betas, _, samples = cohort("colon-tumours")
    kernels = data / "breast-tumours/kernels.csv"
    options = {"kernels": kernels, "hidden_factors": 0, "permutation_check": True}
    result = jaxtca.screen(betas[:500], samples["group"], **options)
    assert result.prior_equal < 0.9 and result.permuted.prior_equal > 0.95
    assert (result.permuted.table["prob_equal"] < 0.01).sum() <= 1
    assert result.table["n"].tolist() == betas[:500].count(axis=1).tolist()
