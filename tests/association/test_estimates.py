"""`associate` against simulated truth and dense least squares, and its invariances."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxtca
from bench.association.null_studies import fit_least_squares, get_type_columns
from jaxtca.confounders.factor_dependence import DEPENDENCE_COLUMNS


def assert_same_tests(actual, expected, tolerance=1e-3):
    expected = expected.loc[actual.index]
    for name in actual.filter(regex="^[pq]_"):
        logs = np.log10(actual[name]), np.log10(expected[name])
        np.testing.assert_allclose(*logs, rtol=tolerance, atol=tolerance)
    assert actual["status"].equals(expected["status"])


def get_estimates(table, model):
    return get_type_columns(table, "effect", model), get_type_columns(table, "se", model)


def mask_randomly(betas, missing_proportion):
    return betas.mask(np.random.default_rng(0).random(betas.shape) < missing_proportion)


def test_effects_are_unbiased_with_nominal_coverage(simulated, model, disease_table):
    effect, se = get_estimates(disease_table, model)
    truth = simulated.effects.to_numpy()
    assert 0.93 < (np.abs(effect - truth) < 1.96 * se).mean() < 0.97
    assert (effect * truth).sum() / (truth**2).sum() == pytest.approx(1, abs=0.04)


def test_simulated_effects_are_detected_at_nominal_fdr(simulated, disease_table):
    has_effect = simulated.effects.any(axis=1)
    is_hit = disease_table["q_joint"] < 0.05
    assert is_hit[has_effect].mean() > 0.9
    assert has_effect[is_hit].mean() > 0.9
    expected_q = stats.false_discovery_control(disease_table["p_Neu"])
    np.testing.assert_allclose(disease_table["q_Neu"], expected_q)


def test_confidence_intervals_agree_with_p_values(model, disease_table):
    effect, se = get_estimates(disease_table, model)
    z = np.abs(effect / se)
    p_values = get_type_columns(disease_table, "p", model)[:, :-1]
    np.testing.assert_array_equal(z > stats.norm.isf(0.025), p_values < 0.05)
    differences = np.abs(stats.norm.isf(p_values / 2) - z)
    assert differences[z < 1.96].max() < 0.02
    # Beyond the critical value, the p-value also depends on the score statistic.
    assert np.median(differences[(z > 1.96) & (z < 3)]) < 0.08


def test_p_values_match_least_squares_for_normal_noise(simulated, model):
    noise = np.random.default_rng(0).normal(0.5, 0.02, simulated.betas.shape)
    table = jaxtca.associate(model, noise, "disease")
    w = simulated.fractions.to_numpy()
    disease, age = simulated.samples[["disease", "age"]].to_numpy().T
    is_male = simulated.samples["sex"] == "M"
    design = np.column_stack([w, is_male, w * age[:, None], w * disease[:, None]])
    expected_z = stats.norm.isf(fit_least_squares(noise, design, 3).p_values)
    actual_z = stats.norm.isf(get_type_columns(table, "p", model))
    assert np.median(np.abs(actual_z - expected_z)) < 0.15
    assert abs(np.mean(actual_z - expected_z)) < 0.05
    assert stats.kstest(table["p_joint"], "uniform").pvalue > 0.01


@pytest.mark.parametrize("missing_proportion", [0, 0.2])
def test_estimates_are_equivariant_under_added_effect(simulated, model, missing_proportion):
    betas = mask_randomly(simulated.betas, missing_proportion)
    shift = 0.3 * simulated.fractions["CD4T"] * (simulated.samples["disease"] - 0.5)
    # Sample weights are estimated after removing significant effects, so both runs have the same.
    before, after = (
        jaxtca.associate(model, betas + size * shift, "disease", hidden_factors=0)
        for size in (4, 5)
    )
    effect_before, se_before = get_estimates(before, model)
    effect_after, se_after = get_estimates(after, model)
    expected_change = np.broadcast_to([0, 0.3, 0], effect_after.shape)
    np.testing.assert_allclose(effect_after - effect_before, expected_change, atol=2e-4)
    np.testing.assert_allclose(se_after, se_before, 2e-3)
    np.testing.assert_array_equal(after["n"], betas.notna().sum(axis=1))

    effect, se = get_estimates(jaxtca.associate(model, betas + shift, "disease"), model)
    z = (effect - simulated.effects.to_numpy() - [0, 0.3, 0]) / se
    assert 0.93 < (np.abs(z) < 1.96).mean() < 0.97


def test_missing_betas_match_excluding_those_samples(simulated, model):
    betas = simulated.betas.copy()
    betas.iloc[:, :20] = np.nan
    with_missing = jaxtca.associate(model, betas, "disease", hidden_factors=0)
    y = simulated.samples["disease"].iloc[20:]
    with_excluded = jaxtca.associate(model, simulated.betas, y, hidden_factors=0)
    effect, se = get_estimates(with_missing, model)
    expected_effect, expected_se = get_estimates(with_excluded, model)
    assert np.abs((effect - expected_effect) / expected_se).max() < 0.2
    assert np.median(se / expected_se) == pytest.approx(1, abs=0.02)


def test_single_outlier_neither_creates_nor_masks_hits(simulated, model):
    betas = simulated.betas.copy()
    betas.iloc[:, 7] = np.where(betas.iloc[:, 7] > 0.5, 0, 1).astype("float32")
    table = jaxtca.associate(model, betas, "disease")
    has_effect = simulated.effects.any(axis=1)
    assert (table["p_joint"][~has_effect] < 0.05).mean() < 0.07
    assert (table["p_joint"][has_effect] < 0.01).mean() > 0.85


@pytest.mark.parametrize(
    ("cell", "global_", "method"),
    [("age", "sex", "shrunk"), ("age", "sex + disease", "shrunk"), ("disease + age", "sex", "ml")],
)
def test_results_do_not_depend_on_fit(
    simulated, fit_simulated, disease_table, cell, global_, method
):
    model = fit_simulated(cell=cell, global_=global_, method=method)
    assert_same_tests(jaxtca.associate(model, simulated.betas, "disease"), disease_table, 1e-6)


@pytest.mark.parametrize("options", [{"precision": "float64"}, {"block_size": 64}])
def test_results_do_not_depend_on_precision_or_block_size(simulated, model, options):
    betas = mask_randomly(simulated.betas, 0.05)
    expected = jaxtca.associate(model, betas, "disease")
    assert_same_tests(jaxtca.associate(model, betas, "disease", **options), expected)


def test_results_do_not_depend_on_order_or_units(simulated, disease_table):
    betas = simulated.betas.iloc[::-1, ::-1]
    sheet = simulated.samples
    sheet = sheet.assign(age=1e6 + 365 * sheet["age"], disease=5 - sheet["disease"] / 8)
    covariates = {"cell_covariates": "age", "global_covariates": "sex"}
    model = jaxtca.fit(betas, simulated.fractions, sheet, **covariates)
    table = jaxtca.associate(model, betas, "disease")
    assert_same_tests(disease_table, table)
    expected_effect = -8 * disease_table["effect_Neu"]
    np.testing.assert_allclose(table["effect_Neu"][::-1], expected_effect, atol=1e-4)


def test_selecting_sites_does_not_change_their_p_values(simulated, model, disease_table):
    sites = list(simulated.betas.index[[400, 3, 77]])
    table = jaxtca.associate(model, simulated.betas, "disease", sites=sites)
    assert list(table.index) == sites
    assert_same_tests(table.filter(regex="^p_|status"), disease_table, 1e-5)


def test_phenotype_with_three_levels(simulated, model):
    is_former = simulated.samples["smoking"] == "former"
    noise = np.random.default_rng(1).normal(0.5, 0.01, simulated.betas.shape)
    betas = noise + (0.2 * simulated.fractions["CD4T"] * is_former).to_numpy()
    table = jaxtca.associate(model, betas, "smoking")
    assert table["effect_CD4T[former]"].mean() == pytest.approx(0.2, abs=0.005)
    assert table["effect_CD4T[current]"].mean() == pytest.approx(0, abs=0.005)
    assert table["se_CD4T[former]"].mean() == pytest.approx(table["effect_CD4T[former]"].std(), 0.1)
    assert (table["p_CD4T"] < 1e-4).all()
    assert 0.03 < (table[["p_Neu", "p_CD8T"]] < 0.05).mean(axis=None) < 0.07
    assert_same_tests(table, jaxtca.associate(model, betas, "smoking", reference="former"))


def test_global_effect_has_nominal_coverage(simulated, model):
    table = jaxtca.associate(model, simulated.betas, "sex", scope="global")
    assert list(table.columns) == [
        "p_joint",
        "q_joint",
        "effect",
        "se",
        *DEPENDENCE_COLUMNS,
        "n",
        "status",
    ]
    errors = (table["effect"] - simulated.delta["sex[T.M]"]).abs()
    assert 0.92 < (errors < 1.96 * table["se"]).mean() < 0.98


def test_single_cell_type_test_equals_joint_test(simulated, model):
    table = jaxtca.associate(model, simulated.betas, "disease", cell_types="CD4T")
    np.testing.assert_allclose(table["p_CD4T"], table["p_joint"], 1e-3)
    truth = simulated.effects["CD4T"]
    assert (table["effect_CD4T"] / truth)[truth != 0].mean() == pytest.approx(1, abs=0.05)


def test_inflation_and_cell_type_summaries(disease_table):
    chi_squares = stats.chi2.isf(disease_table["p_joint"], 3)
    expected = np.median(chi_squares) / stats.chi2.median(3)
    assert disease_table.attrs["inflation"]["joint"] == pytest.approx(expected, 1e-3)
    summary = pd.DataFrame(disease_table.attrs["cell_types"]).T
    assert summary["median_se"].is_monotonic_increasing
    assert (summary["variance_inflation"] > 1).all()
    assert summary["effective_samples"].between(10, 200).all()
