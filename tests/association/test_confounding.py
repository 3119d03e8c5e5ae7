"""`associate` with sample clusters and latent factors: short versions of the benchmark."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxtca
from bench.association.calibration import compute_rate_ratios
from bench.association.dependent import add_latent_factor, count_hits, fit_study
from bench.association.null_studies import fit_cohort
from bench.association.planted import simulate_planted_study
from bench.confounders.studies import (
    CLUSTERED_PHENOTYPES,
    draw_clustered_phenotype,
    read_blood_chips,
    simulate_related_study,
)
from jaxtca.association.associate import compute_associations

pytestmark = pytest.mark.usefixtures("reduced_draw_count")


@pytest.mark.parametrize(
    ("group_sizes", "dropped_columns"), [([2] * 150, []), ([1, 2, 3, 4, 5] * 20, ["person"])]
)
def test_false_positive_rate_among_relatives(data, group_sizes, dropped_columns):
    study = simulate_related_study(np.array(group_sizes), 0, copies=24)
    model = fit_study(study, study.samples.drop(columns=dropped_columns))
    betas = study.betas.mask(np.random.default_rng(0).random(study.betas.shape) < 0.01)
    tables = jaxtca.associate(model, betas, CLUSTERED_PHENOTYPES)
    assert tables["between"].attrs["clusters"]["groupings"][0]["largest"] == max(group_sizes)
    for table in tables.values():
        assert (table["q_any"] < 0.05).sum() <= 1
    ratios = compute_rate_ratios(list(tables.values()), (0.05, 1e-3))
    for test in ("any", "bulk", "joint", "by type"):
        assert 0.8 < ratios[test, 0.05] < 1.25
        assert ratios[test, 1e-3] < 1.75
    unadjusted = jaxtca.associate(model, betas, "between", clusters=None)
    assert (unadjusted["p_bulk"] < 0.05).mean() > 0.075


def test_false_positive_rate_for_phenotype_constant_within_chips(data):
    blood = fit_cohort("blood-658")
    chips = read_blood_chips()
    rng = np.random.default_rng(0)
    phenotypes = [
        draw_clustered_phenotype("between", chips, rng).rename(f"y{index}") for index in range(12)
    ]
    tables = jaxtca.associate(blood.model, blood.betas, phenotypes)
    ratios = compute_rate_ratios(list(tables.values()), (0.05,))
    assert all(0.75 < ratio < 1.25 for ratio in ratios.values())


def test_factor_adjustment_removes_false_hits_and_keeps_dense_effects(data):
    unconfounded = simulate_planted_study("CD4", 0, copies=8, planted=100)
    confounded = add_latent_factor(unconfounded, 0)
    true_count, false_count = count_hits(confounded)
    assert false_count < 0.1 * (true_count + false_count)
    assert true_count > 0.85 * count_hits(unconfounded)[0]
    assert count_hits(confounded, hidden_factors=0)[1] > true_count

    dense = simulate_planted_study("CD4", 0, copies=8, planted=1200)
    assert count_hits(dense)[0] > 0.9 * count_hits(dense, hidden_factors=0)[0]


def test_age_factor_is_an_effect_and_power_exceeds_bulk_regression(cohort):
    betas, fractions, sheet = cohort("blood-658")
    model = jaxtca.fit(betas, fractions, sheet, global_covariates=list(sheet.columns))
    basis = np.linalg.qr(np.hstack([fractions, sheet.drop(columns="age"), sheet[["age"]]])).Q
    coordinates = betas.to_numpy() @ basis
    df = len(basis) - basis.shape[1]
    variances = np.square(betas.to_numpy() - coordinates @ basis.T).sum(axis=1) / df
    bulk_q = stats.false_discovery_control(stats.f.sf(coordinates[:, -1] ** 2 / variances, 1, df))
    (result,) = compute_associations(model, betas, ["age"])
    assert (result.table["q_any"] < 0.05).sum() > (bulk_q < 0.05).sum()
    decision = result.hidden_factors.decisions.iloc[0]
    assert (decision["decision"], decision["batch"]) == ("effect", "chip")
    assert "factors_follow_phenotype" in [note.code for note in result.notes]


def test_simulated_latent_factor_is_recovered(model):
    rng = np.random.default_rng(0)
    factor = rng.normal(size=200)
    values = rng.normal(0.5, 0.02, (500, 200)) + np.outer(rng.normal(0, 0.01, 500), factor)
    (result,) = compute_associations(model, values, ["disease"])
    assert result.factors.shape == (200, 1)
    assert abs(np.corrcoef(result.factors["factor_1"], factor)[0, 1]) > 0.95
    (result,) = compute_associations(model, values, ["disease"], hidden_factors=3)
    assert result.factors.shape == (200, 3)


def test_power_within_pairs_matches_paired_t_test(simulated):
    rng = np.random.default_rng(0)
    people, y = np.divmod(np.arange(200), 2)
    correlations = rng.uniform(0, 0.95, (4000, 1))
    noise = np.sqrt(correlations) * rng.normal(size=(4000, 100))[:, people]
    noise += np.sqrt(1 - correlations) * rng.normal(size=(4000, 200))
    effects = np.where(np.arange(4000)[:, None] < 800, 5 * np.sqrt((1 - correlations) / 50), 0)
    values = 0.5 + 0.02 * (noise + effects * rng.choice([-1, 1], (4000, 1)) * y)
    sheet = pd.DataFrame({"y": y}, simulated.samples.index)
    table = jaxtca.associate(jaxtca.fit(values, simulated.fractions, sheet), values, "y")
    paired_p = stats.ttest_rel(values[:800, ::2], values[:800, 1::2], axis=1).pvalue
    assert (table["p_bulk"][:800] < 1e-4).mean() > 0.95 * (paired_p < 1e-4).mean()
    assert 0.8 < (table["p_bulk"][800:] < 0.05).mean() / 0.05 < 1.25


def test_clusters_without_degrees_of_freedom_are_rejected(simulated, model):
    with pytest.raises(jaxtca.InputError, match="degrees of freedom") as raised:
        jaxtca.associate(model, simulated.betas, "disease", clusters="disease")
    assert raised.value.message.parameter_names == ("clusters",)


@pytest.mark.parametrize("factor_count", [-1, 1.5, "many", True, 99])
def test_invalid_factor_count_is_rejected(simulated, model, factor_count):
    with pytest.raises(jaxtca.InputError) as raised:
        jaxtca.associate(model, simulated.betas, "disease", hidden_factors=factor_count)
    assert raised.value.message.parameter_names == ("hidden_factors",)


def test_larger_variance_in_cases_gives_no_factors_or_hits(simulated, model):
    y = pd.Series(1.0 * (np.arange(200) < 20), simulated.samples.index)
    values = 0.5 + 0.01 * np.random.default_rng(0).normal(size=(500, 200)) * (1 + y.to_numpy())
    table = jaxtca.associate(model, values, y)
    assert table.attrs["hidden_factors"] == 0
    assert stats.kstest(table["p_any"], "uniform").pvalue > 0.01


@pytest.mark.parametrize("covariates", [None, "person"])
def test_pairs_with_many_missing_values_are_calibrated_and_unbiased(simulated, covariates):
    rng = np.random.default_rng(0)
    people, y = np.divmod(np.arange(200), 2)
    noise = 3 * rng.normal(size=(2000, 100))[:, people] + rng.normal(size=(2000, 200))
    values = 0.5 + 0.01 * (noise + 2 * np.outer(np.arange(2000) < 200, y))
    values[rng.random(values.shape) < 0.2] = np.nan
    labels = [f"P{person}" for person in people]
    sheet = pd.DataFrame({"y": y, "person": labels}, simulated.samples.index)
    model = jaxtca.fit(values, simulated.fractions, sheet, global_covariates=covariates)
    table = jaxtca.associate(model, values, "y")
    assert table["effect_bulk"][:200].mean() == pytest.approx(0.02, rel=0.03)
    assert 0.75 < (table["p_any"][200:] < 0.05).mean() / 0.05 < 1.25
    assert (table["p_any"][200:] < 1e-4).sum() <= 1
