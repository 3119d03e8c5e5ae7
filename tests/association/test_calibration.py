"""Short versions of bench/association/calibration.py and power.py, and permutation p-values."""

import numpy as np
import pytest
from scipy import stats

import jaxtca
from bench.association.calibration import measure_false_positives
from bench.association.null_studies import (
    PHENOTYPE_KINDS,
    draw_null_phenotype,
    fit_cohort,
    fit_least_squares,
    get_type_columns,
)
from bench.association.power import measure_power
from jaxtca.association.associate import compute_associations
from jaxtca.association.hypothesis import AssociationHypothesis
from jaxtca.association.permutation_test import generate_null_phenotypes
from jaxtca.confounders.groupings import SampleClusters

pytestmark = pytest.mark.usefixtures("reduced_draw_count")


@pytest.fixture(scope="module", params=["blood-658", "blood-100"])
def blood(request, data):
    return fit_cohort(request.param, site_count=500)


@pytest.mark.parametrize("kind", PHENOTYPE_KINDS)
def test_false_positive_rate_in_real_blood(blood, kind):
    ratios = measure_false_positives(blood, (kind,), 30 if blood.betas.shape[1] > 100 else 60)
    for test in ("any", "bulk", "joint"):
        assert 0.85 < ratios[test, 0.05] < 1.2
    for test in ("differ", "by type"):
        assert 0.8 < ratios[test, 0.05] < 1.25
    assert 0.6 < ratios["by type", 0.001] < 1.5


def test_power_and_coverage_in_real_blood(blood):
    mean = measure_power(blood, "balanced", 20, with_r=False).loc["mean"]
    assert mean["jaxtca"] > mean["least squares"]
    assert 0.93 < mean["coverage"] < 0.97
    assert mean["estimate / truth"] == pytest.approx(1, abs=0.03)


def test_strong_effect_in_small_study_is_genome_wide_significant(data):
    blood = fit_cohort("blood-100", site_count=500)
    rng = np.random.default_rng(0)
    type_count = blood.model.fractions.shape[1]
    p_values = []
    for _ in range(4):
        y = draw_null_phenotype("balanced", blood.model, rng)
        fit = fit_least_squares(blood.betas.to_numpy(), blood.build_design(y), type_count)
        # Ten least-squares standard errors, equal in all cell types.
        shift = np.outer(10 * fit.residual_std / np.sqrt(fit.precision.sum()), y - y.mean())
        table = jaxtca.associate(blood.model, (blood.betas + shift).clip(0, 1), y)
        p_values.append(table["p_joint"])
    assert (np.array(p_values) < 5e-8).mean() > 0.7


def test_very_rare_cell_type_is_tested_with_a_warning(data):
    blood = fit_cohort("blood-658", site_count=500)
    y = draw_null_phenotype("unbalanced", blood.model, np.random.default_rng(0))
    (result,) = compute_associations(blood.model, blood.betas, [y])
    assert result.table["p_Eos"].notna().all()
    summaries = result.table.attrs["cell_types"]
    assert min(summaries, key=lambda name: summaries[name]["effective_samples"]) == "Eos"
    (warning,) = (note for note in result.notes if note.code == "imprecise_cell_types")
    assert "'Eos'" in warning
    assert warning in result.table.attrs["notes"]


@pytest.mark.parametrize("distribution", ["noisier cases", "skewed", "bimodal", "heavy-tailed"])
def test_false_positive_rate_with_non_normal_noise(simulated, model, distribution):
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(6):
        y = draw_null_phenotype("balanced", model, rng)
        z = rng.normal(size=simulated.betas.shape)
        noise = {
            "noisier cases": z * (1 + 0.5 * y.to_numpy()),
            "skewed": np.exp(0.6 * z),
            "bimodal": z + 30 * (rng.random(z.shape) < 0.3),
            "heavy-tailed": rng.standard_t(3, z.shape),
        }[distribution]
        table = jaxtca.associate(model, 0.3 + 0.01 * noise, y)
        p_values.append(get_type_columns(table, "p", model))
    assert 0.7 < (np.array(p_values) < 0.05).mean() / 0.05 < 1.25
    assert (np.array(p_values) < 0.002).mean() / 0.002 < 1.5


def test_false_positive_rate_when_most_cases_are_missing(data):
    blood = fit_cohort("blood-100", site_count=500)
    rng = np.random.default_rng(0)
    p_values = []
    for _ in range(20):
        y = draw_null_phenotype("balanced", blood.model, rng)
        betas = 0 * blood.betas + rng.normal(0.5, 0.03, blood.betas.shape)
        betas = betas.mask(rng.random(betas.shape) < 0.7 * y.to_numpy())
        table = jaxtca.associate(blood.model, betas, y)
        p_values.append(get_type_columns(table, "p", blood.model))
    assert 0.7 < (np.array(p_values) < 0.05).mean() / 0.05 < 1.25


def test_permutation_p_values_agree_with_analytic_ones(simulated, model):
    table = jaxtca.associate(model, simulated.betas, "disease", permutations=39)
    has_effect = simulated.effects.any(axis=1)
    assert (table["perm_p_joint"][has_effect] == 1 / 40).mean() > 0.9
    assert stats.spearmanr(table["perm_p_Neu"], table["p_Neu"])[0] > 0.95
    assert table["perm_p_joint"][~has_effect].mean() == pytest.approx(0.51, abs=0.05)
    assert all(0.7 < ratios["0.05"] < 1.25 for ratios in table.attrs["calibration"].values())


def test_null_phenotypes_keep_covariate_correlations_in_any_sample_order(simulated, model):
    sheet = simulated.samples
    design = model.design.drop_covariates(cell=["disease"])
    y = (sheet["age"] / 20 + 5 * simulated.fractions["Neu"] + sheet["disease"]).to_frame()
    hypothesis = AssociationHypothesis(design, y, [])
    draws = np.hstack(list(generate_null_phenotypes(hypothesis, SampleClusters(), 200, 0)))
    for covariate in (sheet["age"], simulated.fractions["Neu"]):
        correlation = np.corrcoef(draws.T, covariate)[-1, :-1].mean()
        assert correlation == pytest.approx(y[0].corr(covariate), abs=0.02)
    assert abs(np.corrcoef(draws.T, sheet["disease"])[-1, :-1].mean()) < 0.15

    reversed_design = design.select_samples(np.arange(200)[::-1])
    reversed_hypothesis = AssociationHypothesis(reversed_design, y[::-1], [])
    (reversed_draw,) = generate_null_phenotypes(reversed_hypothesis, SampleClusters(), 1, 0)
    np.testing.assert_allclose(reversed_draw[::-1, 0], draws[:, 0])
