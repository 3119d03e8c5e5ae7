"""Both estimators, against R, SciPy, dense formulas and the simulated truth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import lsq_linear, minimize
from scipy.stats import norm

import jaxtca
from jaxtca.engine import select_random_sites
from jaxtca.tca import shrinkage_block
from tests.tca import dense

FIXTURE_DIRECTORY = Path(__file__).parent / "fixtures"
# For `lsq_linear`: the 4 μ of `sim` are in [0, 1], and its 13 γ and δ are unbounded.
COEFFICIENT_BOUNDS = (
    np.r_[np.zeros(4), np.full(13, -np.inf)],
    np.r_[np.ones(4), np.full(13, np.inf)],
)


def mask_random_values(betas):
    return betas.mask(np.random.default_rng(0).random(betas.shape) < 0.1)


def assert_models_close(actual, expected, tolerance=1e-3):
    """Compare two models at the sites of `expected`."""
    sites = expected.mu.index
    np.testing.assert_allclose(actual.tau, expected.tau, atol=tolerance / 100)
    for name in ("mu", "sigma", "delta"):
        np.testing.assert_allclose(
            getattr(actual, name).loc[sites], getattr(expected, name), atol=tolerance
        )
    np.testing.assert_allclose(
        actual.log_likelihood[sites], expected.log_likelihood, atol=10 * tolerance
    )


def assert_likelihood_matches_dense(model, betas):
    assert (model.status == "ok").all()
    expected = dense.compute_log_likelihood(model, betas)
    np.testing.assert_allclose(model.log_likelihood, expected, atol=2e-3)


def test_likelihood_is_at_least_that_of_r_tca():
    """`python -m bench.tca.likelihood --fixtures` writes these files, with R TCA 1.2.1."""
    betas, fractions, cell_covariates, global_covariates, r_fit = (
        pd.read_csv(FIXTURE_DIRECTORY / f"{name}.csv", index_col=0)
        for name in ("X", "W", "C1", "C2", "r_ml")
    )
    model = jaxtca.fit(
        betas,
        fractions,
        cell_covariates=cell_covariates,
        global_covariates=global_covariates,
        method="ml",
        tau=r_fit["tau"].iloc[0],
    )
    log_likelihood = dense.compute_log_likelihood(model, betas)
    assert (log_likelihood >= r_fit["log_likelihood"] - 0.01).mean() >= 0.99


@pytest.mark.parametrize("method", ["ml", "shrunk"])
def test_reported_likelihood_is_equation_17_on_the_observed_samples(sim, fit, method):
    betas = mask_random_values(sim.betas)
    assert_likelihood_matches_dense(fit(betas=betas, method=method), betas)


def test_scipy_cannot_improve_the_maximum(sim, fit):
    def compute_profile_loss(sigma, x, design, fractions):
        std = np.sqrt(fractions**2 @ sigma**2 + 0.01**2)
        coefficients = np.linalg.lstsq(design / std[:, None], x / std)[0]
        return -norm.logpdf(x, design @ coefficients, std).sum()

    betas = mask_random_values(sim.betas)
    model = fit(betas=betas, method="ml", tau=0.01)
    design, fractions = dense.build_design(model), model.fractions.to_numpy()
    for index, x in enumerate(betas.to_numpy(float)[:15]):
        observed = ~np.isnan(x)
        optimum = minimize(
            compute_profile_loss,
            model.sigma.iloc[index] + 0.002,
            (x[observed], design[observed], fractions[observed]),
            method="Nelder-Mead",
        )
        assert model.log_likelihood.iloc[index] > -optimum.fun - 1e-3


def test_estimated_tau_maximizes_the_likelihood(fit):
    cohort = jaxtca.simulate(100, 3000, 2, tau=0.03)
    inputs = {"betas": cohort.betas, "fractions": cohort.fractions, "samples": cohort.samples}
    model = fit(**inputs, method="ml")
    assert model.tau == pytest.approx(0.03, rel=0.1)
    for factor in (0.97, 1.03):
        perturbed = fit(**inputs, method="ml", tau=model.tau * factor)
        assert perturbed.log_likelihood.sum() < model.log_likelihood.sum()


def test_constrained_means_solve_the_bounded_problem(sim, fit):
    model = fit(method="ml", tau=0.01, constrain_mu=True)
    design = dense.build_design(model)
    expected = [
        lsq_linear(design / std[:, None], x / std, COEFFICIENT_BOUNDS, "bvls", 1e-14).x
        for x, std in zip(sim.betas.to_numpy(float), dense.compute_bulk_std(model), strict=True)
    ]
    assert ((model.mu < 1e-9) | (model.mu > 1 - 1e-9)).any(axis=1).sum() > 20
    np.testing.assert_allclose(dense.stack_coefficients(model), expected, atol=1e-6)


def test_constrained_shrinkage_refits_the_other_coefficients(sim, fit):
    betas = (sim.betas - sim.betas.min(axis=1).to_numpy()[:, None]).astype(float)
    unconstrained, constrained = fit(betas=betas), fit(betas=betas, constrain_mu=True)
    assert unconstrained.mu.min(axis=None) < -0.02
    design = dense.build_design(constrained)
    fitted_values = dense.stack_coefficients(unconstrained) @ design.T
    expected = [
        lsq_linear(design / std[:, None], x / std, COEFFICIENT_BOUNDS, "bvls", 1e-14).x
        for x, std in zip(fitted_values, dense.compute_bulk_std(constrained), strict=True)
    ]
    np.testing.assert_allclose(dense.stack_coefficients(constrained), expected, atol=2e-3)


@pytest.mark.parametrize("tau", [0, 0.02])
def test_a_specified_tau_is_not_estimated(fit, model, tau):
    fitted = fit(method=model.method, tau=tau)
    assert fitted.tau == tau
    assert (fitted.status == "ok").all()


def test_fit_is_invariant_to_site_and_sample_order(sim, fit, model):
    betas = sim.betas.sample(frac=1, random_state=0).sample(frac=1, axis=1, random_state=1)
    assert_models_close(fit(betas=betas, fractions=sim.fractions[::-1], method=model.method), model)


@pytest.mark.parametrize("options", [{"block_size": 7}, {"precision": "float64"}])
def test_fit_is_invariant_to_block_size_and_precision(fit, model, options):
    assert_models_close(fit(method=model.method, **options), model)


@pytest.mark.parametrize("unit", [1e-9, 3e7])
def test_fit_is_invariant_to_the_unit_of_a_covariate(sim, fit, model, unit):
    rescaled = fit(samples=sim.samples.assign(age=sim.samples["age"] * unit), method=model.method)
    assert_models_close(rescaled, model)
    np.testing.assert_allclose(rescaled.gamma["age"] * unit, model.gamma["age"], atol=2e-5)


def test_invalid_sites_get_a_status_and_do_not_affect_other_sites(sim, fit, model):
    valid = sim.betas.iloc[0].astype(float)
    sample_indices = np.arange(len(valid))
    rows_and_statuses = {
        "infinite": (valid.mask(sample_indices == 3, np.inf), "out_of_range"),
        "missing_code": (valid.mask(sample_indices == 3, -999), "out_of_range"),
        "ten_values": (valid.mask(sample_indices >= 10), "too_few_samples"),
        "no_cases": (valid.mask(sim.samples["disease"] == 1), "collinear"),
        "constant": (0 * valid + 0.5, "constant"),
        "empty": (np.nan * valid, "too_few_samples"),
        "nearly_constant": (0.5 + 1e-8 * valid, "constant"),
    }
    invalid = pd.DataFrame({name: row for name, (row, _) in rows_and_statuses.items()}).T
    fitted = fit(betas=pd.concat([sim.betas, invalid]), method=model.method)
    expected = [status for _, status in rows_and_statuses.values()]
    assert fitted.status[invalid.index].tolist() == expected
    assert np.isnan(dense.stack_coefficients(fitted)[100:]).all()
    assert [note.item_count for note in fitted.notes if "'nearly_constant'" in note] == [2]
    assert_models_close(fitted, model)


def test_a_site_that_is_missing_on_one_plate_is_fitted(sim, fit, model):
    betas = sim.betas.copy()
    betas.loc["cg00000000", sim.samples["plate"] == "P2"] = np.nan
    fitted = fit(betas=betas, method=model.method)
    assert fitted.status.iloc[0] == "ok"
    expected = fit(betas=betas.loc[:, sim.samples["plate"] != "P2"], method="ml", tau=fitted.tau)
    if model.method == "ml":
        np.testing.assert_allclose(fitted.mu.iloc[0], expected.mu.iloc[0], atol=2e-3)
    assert fitted.log_likelihood.iloc[0] > expected.log_likelihood.iloc[0] - 15


def test_constrain_mu_requires_values_on_the_reference_plate(sim, fit):
    betas = sim.betas.copy()
    betas.loc["cg00000000", sim.samples["plate"] == "P1"] = np.nan
    status = fit(betas=betas, constrain_mu=True).status
    assert status[status != "ok"].to_dict() == {"cg00000000": "collinear"}


def test_sites_with_missing_values_outside_the_subsample_are_rerun(sim, fit, monkeypatch):
    monkeypatch.setattr("jaxtca.tca.passes.SUBSAMPLE_SIZE", 50)
    betas = sim.betas.copy()
    betas.iloc[select_random_sites(betas.index, 100)[50:], :5] = np.nan
    assert_likelihood_matches_dense(fit(betas=betas), betas)


def test_subsample_passes_and_main_pass_share_one_program(monkeypatch):
    """As on a GPU, a block is larger than the subsample."""
    monkeypatch.setattr("jaxtca.tca.passes.SUBSAMPLE_SIZE", 50)
    traced_shapes = []
    compute_initial_fit = shrinkage_block.compute_initial_fit

    def record_shape(values, basis):
        traced_shapes.append(values.shape)
        return compute_initial_fit(values, basis)

    monkeypatch.setattr(shrinkage_block, "compute_initial_fit", record_shape)
    cohort = jaxtca.simulate(200, 23, 2)
    jaxtca.fit(cohort.betas, cohort.fractions)
    assert traced_shapes == [(256, 23)]


def test_a_matrix_of_constant_sites_raises(sim, fit):
    with pytest.raises(jaxtca.InputError, match="No site can be fitted"):
        fit(betas=sim.betas * 0 + 0.3)
