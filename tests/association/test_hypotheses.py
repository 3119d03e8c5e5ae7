"""The bulk test, the test of a difference between cell types, interactions, and phenotype lists."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxtca
from jaxtca.association import scan
from jaxtca.association.associate import compute_associations


@pytest.fixture(scope="module")
def noise(simulated):
    return np.random.default_rng(5).normal(0.5, 0.01, simulated.betas.shape)


def test_bulk_effect_matches_ordinary_least_squares(simulated, model, noise):
    w = simulated.fractions.to_numpy()
    disease, age = simulated.samples[["disease", "age"]].to_numpy().T
    design = np.column_stack([w, simulated.samples["sex"] == "M", w * age[:, None], disease])
    coefficients, residual_squares = np.linalg.lstsq(design, noise.T)[:2]
    effect = coefficients[-1]
    variances = residual_squares / (200 - design.shape[1])
    se = np.sqrt(variances * np.linalg.inv(design.T @ design)[-1, -1])
    table = jaxtca.associate(model, noise, "disease")
    assert np.median(np.abs(table["effect_bulk"] - effect) / se) < 0.1
    assert np.median(table["se_bulk"] / se) == pytest.approx(1, abs=0.03)
    assert np.median(np.abs(stats.norm.isf(table["p_bulk"] / 2) - np.abs(effect) / se)) < 0.1


@pytest.mark.parametrize("effect_size", [0, 0.006, 0.2])
def test_p_differ_is_uniform_under_common_effect(simulated, model, noise, effect_size):
    signs = np.random.default_rng(0).choice([-1, 1], 500)
    betas = noise + effect_size * np.outer(signs, simulated.samples["disease"])
    table = jaxtca.associate(model, betas, "disease")
    assert stats.kstest(table["p_differ"], "uniform").pvalue > 0.01


def test_p_differ_detects_effect_in_one_cell_type(simulated, model, noise):
    betas = noise.copy()
    betas[:50] += 0.2 * (simulated.fractions["CD4T"] * simulated.samples["disease"]).to_numpy()
    assert (jaxtca.associate(model, betas, "disease")["p_differ"][:50] < 1e-4).all()


def test_effect_covariance_matches_sampling_distribution(model, noise):
    effects = compute_associations(model, noise, ["smoking"])[0].effects
    estimates = effects.estimate.reshape(500, -1)
    precisions = np.linalg.inv(effects.unpack_covariance(slice(None)))
    chi_squares = np.einsum("si,sij,sj->s", estimates, precisions, estimates)
    assert stats.kstest(chi_squares, stats.chi2(6).cdf).pvalue > 0.01


def test_interaction_is_adjusted_for_main_effects(simulated, model, noise):
    w = simulated.fractions
    disease = simulated.samples["disease"]
    is_male = simulated.samples["sex"] == "M"
    betas = noise + (0.3 * w["Neu"] * disease - 0.3 * w["CD8T"] * is_male).to_numpy()
    betas[:100] += (0.2 * w["CD4T"] * disease * is_male).to_numpy()
    table = jaxtca.associate(model, betas, "disease:sex")
    assert table["effect_CD4T"][:100].mean() == pytest.approx(0.2, abs=0.01)
    assert (table["q_any"][:100] < 0.05).all()
    assert stats.kstest(table["p_any"][100:], "uniform").pvalue > 0.01
    with pytest.raises(jaxtca.InputError, match="'disease:sex:age'"):
        jaxtca.associate(model, betas, "disease:sex:age")


@pytest.mark.parametrize("chunk_site_count", [300, 500], ids=["two chunks", "one chunk"])
def test_phenotype_list_equals_separate_runs(
    simulated, model, disease_table, monkeypatch, chunk_site_count
):
    monkeypatch.setattr(scan, "MAX_CHUNK_VALUE_COUNT", chunk_site_count * 200)
    tables = jaxtca.associate(model, simulated.betas, ["disease", "smoking"], reference="former")
    pd.testing.assert_frame_equal(tables["disease"], disease_table, rtol=1e-3)
    expected = jaxtca.associate(model, simulated.betas, "smoking", reference="former")
    pd.testing.assert_frame_equal(tables["smoking"], expected, rtol=1e-3)


def test_duplicate_phenotype_names_are_rejected(simulated, model):
    phenotypes = ["disease", simulated.samples["disease"].iloc[20:]]
    with pytest.raises(jaxtca.InputError, match=r"name.*'disease'"):
        jaxtca.associate(model, simulated.betas, phenotypes)


@pytest.mark.parametrize("unit", [1e-100, 1e100])
def test_results_are_equivariant_under_extreme_units(simulated, model, disease_table, unit):
    table = jaxtca.associate(model, simulated.betas, simulated.samples["disease"] * unit)
    np.testing.assert_allclose(np.log(table["p_any"]), np.log(disease_table["p_any"]), 1e-3, 1e-3)
    np.testing.assert_allclose(table["se_Neu"] * unit, disease_table["se_Neu"], 1e-3)
