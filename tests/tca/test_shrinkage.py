"""The accuracy of the default estimator. `python -m bench.tca.tensor_accuracy` has more cases."""

import numpy as np
import pytest

import jaxtca
from bench.tca.mixtures import (
    NOISE_STD,
    mix_colon_tissues,
    read_blood_mixtures,
    simulate_correlated_types,
)
from bench.tca.tensor_accuracy import estimate_tensor, get_bulk_tensor, score_tensor


@pytest.mark.parametrize(("name", "max_rmse"), [("mix-100", 0.041), ("mix-500", 0.0358)])
def test_tensor_error_on_sorted_cells(data, name, max_rmse):
    mixtures = read_blood_mixtures(name)
    assert score_tensor(estimate_tensor(mixtures), mixtures.true_tensor).rmse <= max_rmse


def test_tensor_beats_the_bulk_with_two_tissues_and_thirty_samples(data):
    mixtures = mix_colon_tissues(30)
    bulk_rmse = score_tensor(get_bulk_tensor(mixtures), mixtures.true_tensor).rmse
    assert score_tensor(estimate_tensor(mixtures), mixtures.true_tensor).rmse < 0.7 * bulk_rmse


@pytest.mark.parametrize("correlation", [0, 0.4, 0.7])
def test_the_correlation_between_cell_types_is_recovered(correlation):
    mixtures = simulate_correlated_types(
        0, sample_count=200, correlation=correlation, factor_proportion=0
    )
    model = jaxtca.fit(mixtures.betas, mixtures.fractions)
    estimate = (model.covariance / model.sigma.prod(axis=1)).median()
    assert estimate == pytest.approx(correlation, abs=0.15)


def test_tau_is_not_overestimated_in_a_small_cohort():
    mixtures = simulate_correlated_types(0, correlation=0.7, factor_proportion=0)
    assert jaxtca.fit(mixtures.betas, mixtures.fractions).tau == pytest.approx(NOISE_STD, rel=0.4)


def test_a_factor_correlated_with_the_fractions_by_chance_does_not_bias_mu():
    rng = np.random.default_rng(0)
    fractions = rng.dirichlet([4, 4], 30)
    factor = rng.normal(size=30)
    factor -= fractions @ np.linalg.lstsq(fractions, factor)[0]
    factor += 0.25 * (fractions[:, 0] - fractions[:, 0].mean()) / fractions[:, 0].std()
    mu = rng.uniform(0.3, 0.7, (2000, 1)) + rng.normal(0, 0.03, (2000, 2))
    loadings = rng.normal(0, 0.02, 2000)
    betas = mu @ fractions.T + np.outer(loadings, factor) + rng.normal(0, 0.02, (2000, 30))

    def compute_bias_slope(estimate):
        return np.polyfit(loadings, (estimate - mu) @ [1, -1], 1)[0]

    least_squares_bias = compute_bias_slope(np.linalg.lstsq(fractions, betas.T)[0].T)
    assert abs(compute_bias_slope(jaxtca.fit(betas, fractions).mu)) < 0.25 * least_squares_bias


def test_shrinkage_beats_the_bulk_and_maximum_likelihood_in_every_cell_type(sim, fit):
    truth = sim.tensor.to_numpy()
    shrunk, ml = (
        score_tensor(jaxtca.tensor(fit(method=method), sim.betas).values, truth).rmse_by_type
        for method in ("shrunk", "ml")
    )
    assert (shrunk < ml).all()
    assert (shrunk < score_tensor(sim.betas.to_numpy()[:, :, None], truth).rmse_by_type).all()


def test_tau_and_sigma_are_recovered(fit):
    cohort = jaxtca.simulate(1000, 500, seed=5)
    # The standard deviation of this site is below τ.
    cohort.betas.iloc[0] = np.float32(0.02 + np.random.default_rng(0).normal(0, 0.003, 500))
    model = fit(betas=cohort.betas, fractions=cohort.fractions, samples=cohort.samples)
    assert model.tau == pytest.approx(cohort.tau, rel=0.15)
    np.testing.assert_allclose(np.log(model.sigma / cohort.sigma).mean(), 0, atol=0.15)
    assert np.corrcoef(model.sigma["Neu"], cohort.sigma["Neu"])[0, 1] > 0.9
    assert np.abs(model.delta - cohort.delta).mean(axis=None) < 0.002


def test_a_site_that_is_missing_in_most_cases_is_shrunk_more(sim, fit):
    betas = sim.betas.copy()
    betas.iloc[:15, np.flatnonzero(sim.samples["disease"])[8:]] = np.nan
    model, observed = fit(betas=betas), betas.iloc[0].notna().to_numpy()
    effect_errors = (model.gamma["disease"] - sim.effects).iloc[:15]
    assert np.sqrt((effect_errors**2).mean(axis=None)) < 0.05
    tensor_errors = (jaxtca.tensor(each, sim.betas) - sim.tensor for each in (model, fit()))
    missing_rmse, complete_rmse = (
        np.sqrt((errors[:15, observed] ** 2).mean()) for errors in tensor_errors
    )
    assert missing_rmse < 1.3 * complete_rmse


def test_a_single_site_falls_back_to_a_weak_prior(sim, fit):
    mu = np.vstack([fit(betas=sim.betas.iloc[[j]], cell_covariates=None).mu for j in range(8)])
    expected = sim.tensor[:8].mean("sample").to_numpy()
    assert np.sqrt(np.mean((mu - expected) ** 2)) < 0.04


def test_fit_of_unbounded_data_is_affine_equivariant(sim, fit):
    expected, scaled = fit(), fit(betas=sim.betas.astype(float) * 1e4 + 5e4, scale="unbounded")
    np.testing.assert_allclose((scaled.mu - 5e4) / 1e4, expected.mu, atol=1e-3)
    assert scaled.tau / 1e4 == pytest.approx(expected.tau, rel=1e-3)
