"""The false-positive rate of `regress` on real noise, for several kinds of phenotype."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from bench.confounders.studies import (
    CLUSTERED_PHENOTYPES,
    draw_clustered_phenotype,
    read_blood_chips,
    simulate_two_visits,
)
from bench.regression.level import SKEWED_PHENOTYPES, compute_rejection_ratios


@pytest.fixture(scope="module")
def blood(cohort):
    betas, fractions, samples = cohort("blood-658")
    return jaxtca.fit(betas, fractions, samples), betas


@pytest.mark.parametrize("test", ["joint", "marginal"])
def test_permuted_age_is_calibrated(blood, test):
    rng = np.random.default_rng(0)
    age = blood[0].samples.age
    ages = (pd.Series(rng.permutation(age), age.index) for _ in range(20))
    ratio_at_0_05, ratio_at_0_001 = compute_rejection_ratios(*blood, ages, test=test, clusters=None)
    assert 0.75 < ratio_at_0_05 < 1.25
    assert 0.25 < ratio_at_0_001 < 1.75


@pytest.mark.parametrize(
    ("name", "two_step"),
    [
        ("20 cases", False),
        ("5 cases", True),
        ("10 cases with more neutrophils", True),
        ("zero but in 15", True),
    ],
)
def test_few_cases_do_not_inflate_the_tail(blood, name, two_step):
    """The plain F test rejects at least ten times too often at 0.001 here."""
    rng = np.random.default_rng(0)
    neutrophils = blood[0].fractions.Nue.to_numpy()
    phenotypes = (SKEWED_PHENOTYPES[name](rng, neutrophils) for _ in range(10))
    ratios = compute_rejection_ratios(*blood, phenotypes, two_step=two_step, clusters=None)
    assert ratios[0] < 1.25
    assert ratios[1] < 2


def test_phenotype_clustered_by_chip_is_calibrated(blood):
    rng = np.random.default_rng(0)
    chips = read_blood_chips()
    phenotypes = [draw_clustered_phenotype("between", chips, rng) for _ in range(20)]
    ratio_at_0_05, ratio_at_0_001 = compute_rejection_ratios(*blood, phenotypes)
    assert 0.75 < ratio_at_0_05 < 1.25
    assert ratio_at_0_001 < 1.75


def test_float32_suffices_for_a_rare_type_among_correlated_ones(blood):
    options = {"two_step": True, "clusters": None}
    single, double = (
        jaxtca.regress(*blood, "age", precision=precision, **options)
        for precision in ("float32", "float64")
    )
    np.testing.assert_allclose(np.log(single.p_joint), np.log(double.p_joint), atol=0.01)
    np.testing.assert_allclose(single.se_Eos, double.se_Eos, rtol=0.01)


@pytest.fixture(scope="module")
def visits(data):
    study = simulate_two_visits(0, copies=8)
    sheet = study.samples[["age", "sexF"]]
    return jaxtca.fit(study.betas, study.fractions, sheet, global_covariates="age + sexF"), study


@pytest.mark.parametrize("kind", CLUSTERED_PHENOTYPES)
def test_unlabeled_repeated_visits_are_calibrated(visits, kind):
    model, study = visits
    rng = np.random.default_rng(0)
    phenotypes = [draw_clustered_phenotype(kind, study.samples.person, rng) for _ in range(4)]
    ratio_at_0_05, ratio_at_0_001 = compute_rejection_ratios(model, study.betas, phenotypes)
    assert 0.75 < ratio_at_0_05 < 1.25
    assert ratio_at_0_001 < 1.75


def test_phenotype_with_too_few_clusters_raises(visits):
    model, study = visits
    plate = pd.Series(np.arange(300) % 4, study.samples.index, name="plate")
    with pytest.raises(jaxtca.InputError, match="effective degrees of freedom") as error:
        jaxtca.regress(model, study.betas, plate > 1, samples=plate.to_frame(), clusters="plate")
    assert "covariates" in error.value.message.parameter_names
