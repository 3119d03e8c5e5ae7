"""`tensor`, against the dense equations and its invariances."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import jaxtca
from tests.tca import dense


@pytest.fixture(scope="module")
def model(fit):
    return fit()


@pytest.fixture(scope="module")
def unclipped(sim, model):
    return jaxtca.tensor(model, sim.betas, clip=False, sd=True)


def test_posterior_matches_equations_9_and_11(sim, model, unclipped):
    assert unclipped["mean"].dims == ("site", "sample", "cell_type")
    covariances = jaxtca.tensor(model, sim.betas, covariance=True)["covariance"]
    assert covariances.dims == ("site", "sample", "cell_type", "other_cell_type")
    for site in sim.betas.index[:3]:
        mean, covariance = dense.compute_posterior(model, sim.betas, site)
        sd = np.sqrt(np.einsum("nhh->nh", covariance))
        np.testing.assert_allclose(covariances.sel(site=site), covariance, atol=1e-8, rtol=0)
        np.testing.assert_allclose(unclipped["mean"].sel(site=site), mean, atol=1e-5, rtol=0)
        np.testing.assert_allclose(unclipped["sd"].sel(site=site), sd, atol=1e-5, rtol=0)


def test_noiseless_tensor_reproduces_the_bulk_values(sim, model):
    noiseless = replace(model, tau=0.0, sigma=model.sigma.assign(Mono=0.0))
    z = jaxtca.tensor(noiseless, sim.betas, clip=False, sd=True)
    bulk = (z["mean"].values * model.fractions.values).sum(2) + model.delta @ model.design.global_.T
    np.testing.assert_allclose(bulk, sim.betas, atol=1e-5)
    assert (z["sd"].sel(cell_type="Mono") == 0).all()


def test_a_missing_beta_gives_the_prior(sim, model):
    betas = sim.betas.copy()
    betas.iloc[0, 0] = np.nan
    z = jaxtca.tensor(model, betas, clip=False, sd=True).isel(site=0, sample=0)
    effects = sum(model.gamma[c].iloc[0] * sim.samples[c].iloc[0] for c in ("disease", "age"))
    np.testing.assert_allclose(z["mean"], model.mu.iloc[0] + effects, atol=1e-6)
    np.testing.assert_allclose(z["sd"], model.sigma.iloc[0], atol=1e-6)


def test_covariate_effects_can_be_removed(sim, model, unclipped):
    adjusted = jaxtca.tensor(model, sim.betas, clip=False, sd=True, covariate_effects=False)
    covariates = model.design.cell - model.design.cell.mean()
    effects = sum(
        model.gamma[c].values[:, None] * covariates[c].values[:, None] for c in covariates
    )
    np.testing.assert_allclose(unclipped["mean"] - adjusted["mean"], effects, atol=1e-6)


def test_clipping_is_counted(sim, model):
    model = replace(model, sigma=model.sigma.assign(Mono=1.0))
    raw = jaxtca.tensor(model, sim.betas, clip=False, sd=True)["mean"]
    clipped = jaxtca.tensor(model, sim.betas)
    assert clipped.attrs["clipped"] == ((raw < 0) | (raw > 1)).sum() > 0
    np.testing.assert_allclose(clipped, raw.clip(0, 1), atol=1e-6)


def test_sites_and_samples_are_looked_up_by_id(sim, model, unclipped):
    sites = ["cg00000050", "cg00000002"]
    z = jaxtca.tensor(model, sim.betas.iloc[::-1, ::-1], sites=sites, clip=False, sd=True)
    xr.testing.assert_allclose(z, unclipped.sel(site=sites), atol=1e-6)
    with pytest.raises(jaxtca.InputError, match=r"the model.*'cg1'"):
        jaxtca.tensor(model, sim.betas, sites=["cg1"])


def test_new_samples_use_the_fitted_levels_and_centering(sim, fit):
    model = fit(cell_covariates="disease + scale(age)")
    sample_ids = sim.samples.index[sim.samples["plate"] == "P3"][:5]
    new_inputs = {"fractions": sim.fractions.iloc[:, ::-1], "samples": sim.samples}
    new_inputs = {
        name: table.loc[sample_ids].add_prefix("new", axis=0) for name, table in new_inputs.items()
    }
    betas = sim.betas[sample_ids].add_prefix("new")
    expected = jaxtca.tensor(model, sim.betas).sel(sample=sample_ids)
    np.testing.assert_allclose(jaxtca.tensor(model, betas, **new_inputs), expected, atol=1e-6)
    with pytest.raises(jaxtca.InputError, match="P9"):
        jaxtca.tensor(
            model, betas, **new_inputs | {"samples": new_inputs["samples"].assign(plate="P9")}
        )


def test_tensor_is_invariant_to_the_origin_of_a_global_covariate(sim, fit):
    age = sim.samples["age"]
    sheet = sim.samples.assign(birth_year=2020 - age, centered=age - age.mean())
    uncentered, centered = (
        fit(samples=sheet, cell_covariates="disease", global_covariates=c)
        for c in ("birth_year", "centered")
    )
    expected = jaxtca.tensor(centered, sim.betas)
    for new_inputs in ({}, {"fractions": sim.fractions, "samples": sheet}):
        np.testing.assert_allclose(
            jaxtca.tensor(uncentered, sim.betas, **new_inputs), expected, atol=1e-4
        )


def test_new_samples_do_not_reuse_the_fitted_samples_covariates(sim):
    betas, fractions = sim.betas.to_numpy(), sim.fractions.to_numpy()
    model = jaxtca.fit(betas, fractions, global_covariates=sim.samples[["age"]].to_numpy())
    with pytest.raises(jaxtca.InputError, match="not a column"):
        jaxtca.tensor(model, betas[:, ::-1], fractions=fractions[::-1])


def test_a_site_without_a_fit_is_nan_and_reported(sim, fit):
    betas = sim.betas.copy()
    betas.iloc[4] = 0.5
    z = jaxtca.tensor(fit(betas=betas), betas)
    assert z.isnull().any(["sample", "cell_type"]).values.nonzero()[0].tolist() == [4]
    assert "cg00000004" in z.attrs["notes"][0]


def test_tensor_streams_to_disk(sim, model, unclipped, tmp_path):
    options = {"clip": False, "sd": True}
    jaxtca.tensor(model, sim.betas, out=tmp_path / "z.zarr", block_size=32, **options)
    np.testing.assert_allclose(xr.open_zarr(tmp_path / "z.zarr")["sd"], unclipped["sd"], atol=1e-6)
    jaxtca.tensor(model, sim.betas, out=tmp_path / "z", format="tsv", **options)
    table = pd.read_csv(tmp_path / "z/CD4T.tsv", sep="\t", index_col=0)
    np.testing.assert_allclose(table, unclipped["mean"].sel(cell_type="CD4T"), atol=1e-6)


def test_the_covariance_streams_to_disk(sim, model, tmp_path):
    expected = jaxtca.tensor(model, sim.betas, covariance=True)["covariance"]
    jaxtca.tensor(model, sim.betas, covariance=True, out=tmp_path / "z.zarr")
    np.testing.assert_array_equal(xr.open_zarr(tmp_path / "z.zarr")["covariance"], expected)


def test_a_model_argument_of_another_type_raises(sim):
    with pytest.raises(jaxtca.InputError, match=r"jaxtca\.fit.*DataFrame"):
        jaxtca.tensor(sim.betas, sim.betas)


@pytest.mark.parametrize("method", ["shrunk", "ml"])
def test_a_single_cell_type_matches_the_dense_equations(sim, fit, method):
    model = fit(merge_cell_types={"blood": list(sim.fractions)}, method=method, tau=0.01)
    assert (model.status == "ok").all()
    assert (model.covariance == 0).all()
    z = jaxtca.tensor(model, sim.betas, clip=False)
    mean, _ = dense.compute_posterior(model, sim.betas, "cg00000000")
    np.testing.assert_allclose(z[0], mean, atol=1e-5)
    np.testing.assert_allclose(
        model.log_likelihood, dense.compute_log_likelihood(model, sim.betas), atol=2e-3
    )


def test_insufficient_memory_raises(sim, model, monkeypatch):
    monkeypatch.setattr("jaxtca.tca.tensor.get_free_memory_bytes", lambda: 1000)
    with pytest.raises(jaxtca.InputError, match=r"GB.*\bout\b"):
        jaxtca.tensor(model, sim.betas)
