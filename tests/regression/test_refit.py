"""`fit(refit_fractions=True)`, against R TCA, SciPy and the simulated truth."""

import numpy as np
import pandas as pd
import pytest
import scipy.optimize

import jaxtca
from bench.data import read_sorted_blood
from bench.regression.supplement_data import (
    compute_fraction_errors,
    simulate_mixed_cohort,
    simulate_noisy_fractions,
)
from jaxtca import InputError
from jaxtca.cli import main
from jaxtca.engine import Engine
from jaxtca.optimize import loop
from jaxtca.tca.posterior import SampleDesignArrays, SiteParameters
from jaxtca.tca.refit_steps import FRACTION_SOLVER, compute_fraction_loss, restrict_to_simplex


def fit_with_refit(r, **overrides):
    defaults = {"betas": r.X, "fractions": r.noisy, "refit_sites": r.X.index}
    return jaxtca.fit(**defaults | overrides, refit_fractions=True)


def compute_correlation(fractions, truth):
    return compute_fraction_errors(fractions, truth)[0]


def test_refit_is_as_accurate_as_r_tca(r):
    model = fit_with_refit(r)
    assert compute_correlation(model.fractions, r.W) > compute_correlation(r.r_refitted, r.W) - 0.01
    assert model.fractions.min(axis=None) >= 0
    np.testing.assert_allclose(model.fractions.sum(axis=1), 1)
    assert model.refit.converged.all()


@pytest.mark.parametrize("input_correlation", [0.5, 0.7, 0.9])
def test_noisy_fractions_improve_and_the_objective_never_increases(study, input_correlation):
    """A small version of the paper's figure 2, with covariates, on the sites ReFACTor selects."""
    truth = study.cohort.fractions
    noisy = simulate_noisy_fractions(truth, input_correlation, seed=0)
    model = study.fit(fractions=noisy, refit_fractions=True)
    initial_correlation, initial_error = compute_fraction_errors(noisy, truth)
    correlation, error = compute_fraction_errors(model.fractions, truth)
    assert correlation > max(initial_correlation, 0.88)
    assert error < 0.7 * initial_error
    objective = np.array(model.refit.objective)
    assert (np.diff(objective) <= 1e-6 * np.abs(objective[1:])).all()
    assert objective[-1] < objective[0]


def test_fractions_attenuated_by_noise_are_expanded():
    betas, noisy, truth = simulate_mixed_cohort(3, 0.7, seed=3)
    model = jaxtca.fit(betas, noisy, refit_fractions=True)
    assert compute_correlation(model.fractions, truth) > 0.93
    assert (model.fractions.std() > 0.6 * truth.std()).all()
    assert ((model.mu < -0.1) | (model.mu > 1.1)).mean(axis=None) < 0.05


def test_fractions_are_not_fitted_to_donor_effects(data):
    betas, truth, _ = read_sorted_blood("mix-500")
    model = jaxtca.fit(betas, simulate_noisy_fractions(truth, 0.8, seed=0), refit_fractions=True)
    assert compute_correlation(model.fractions, truth) > 0.95


def test_an_unidentified_contrast_keeps_its_input_values():
    rng = np.random.default_rng(0)
    fractions = rng.dirichlet([8, 4, 4], 80)
    mu = rng.uniform(0.2, 0.8, (100, 2))[:, [0, 1, 1]]
    betas = mu @ fractions.T + rng.normal(0, 0.02, (100, 80))
    refitted = jaxtca.fit(betas, fractions, refit_fractions=True).fractions.to_numpy()
    contrast = [0, 1, -1]
    assert np.corrcoef(refitted @ contrast, fractions @ contrast)[0, 1] > 0.98


def test_missing_values_a_constant_site_and_an_empty_sample(r):
    betas = r.X.mask(np.random.default_rng(0).random(r.X.shape) < 0.05)
    betas.iloc[:, 3], betas.iloc[0] = np.nan, 0.5
    model = fit_with_refit(r, betas=betas)
    empty_sample = betas.columns[3]
    assert list(betas.columns[~model.refit.converged]) == [empty_sample]
    (note,) = (note for note in model.notes if note.code == "refit_not_converged")
    assert note.sample_ids == (empty_sample,)
    assert betas.index[0] not in model.refit.sites
    np.testing.assert_allclose(model.fractions.iloc[3], r.noisy.iloc[3], atol=0.01)
    assert compute_correlation(model.fractions, r.W) > 0.85


def test_fraction_solver_reaches_scipys_optimum_on_the_simplex():
    rng = np.random.default_rng(0)
    mu, sigma = rng.random((40, 4)), rng.uniform(0.02, 0.1, (40, 4))
    truth = rng.dirichlet([0.3] * 4, 6)
    betas = mu @ truth.T + rng.normal(0, 0.06, (40, 6))
    parameters = SiteParameters(mu, sigma, np.zeros((40, 0, 4)), np.zeros((40, 0)), 0 * sigma)
    engine, no_covariates = Engine(), np.zeros((6, 0))

    def evaluate_loss(state):
        fractions = state.parameters.T
        samples = SampleDesignArrays(fractions, no_covariates, no_covariates, np.asarray(0.04))
        loss = engine.call(compute_fraction_loss, betas, samples, parameters, np.ones(40))
        return restrict_to_simplex(loss, state.parameters)

    solver = FRACTION_SOLVER._replace(stop=None)
    state = loop.init_state(solver, np.full((4, 6), 0.25))
    best = loop.minimize_on_host(solver, evaluate_loss, state, 30, engine.call).optimizer_state
    fractions = best.parameters.T
    assert (fractions < 1e-6).any()

    def compute_dense_loss(w, x):
        variance = sigma**2 @ w**2 + 0.04**2
        return (np.log(2 * np.pi * variance) + (x - mu @ w) ** 2 / variance).sum() / 2

    simplex = {
        "bounds": [(0, 1)] * 4,
        "constraints": scipy.optimize.LinearConstraint(np.ones(4), 1, 1),
    }
    for sample in range(6):
        expected = scipy.optimize.minimize(
            compute_dense_loss, np.full(4, 0.25), betas[:, sample], tol=1e-10, **simplex
        )
        np.testing.assert_allclose(fractions[sample], expected.x, atol=1e-3)
        assert best.value[sample] == pytest.approx(expected.fun, abs=1e-3)


def test_too_few_or_unknown_refit_sites_raise(r):
    with pytest.raises(InputError, match="15 sites") as raised:
        fit_with_refit(r, refit_sites=r.X.index[:10])
    assert raised.value.message.parameter_names == ("refit_sites",)
    with pytest.raises(InputError, match=r"the betas.*'cg'"):
        fit_with_refit(r, refit_sites=["cg"])


def test_fit_command_saves_the_refit(r, tmp_path):
    r.X.to_csv(tmp_path / "betas.csv")
    r.noisy.to_csv(tmp_path / "fractions.csv")
    command = f"fit {tmp_path}/betas.csv --fractions {tmp_path}/fractions.csv --refit-fractions"
    assert main([*command.split(), "--out", f"{tmp_path}/model"]) == 0
    loaded, expected = jaxtca.load(tmp_path / "model"), fit_with_refit(r, refit_sites=None)
    pd.testing.assert_frame_equal(loaded.fractions, expected.fractions, atol=1e-4)
    pd.testing.assert_series_equal(loaded.refit.converged, expected.refit.converged)
