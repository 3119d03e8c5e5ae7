"""The public interface of `regress`: error rates, invalid input and the command."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError
from jaxtca.cli import main
from jaxtca.diagnostics import Diagnostics


def get_diagnostic(diagnostics, code):
    (diagnostic,) = (diagnostic for diagnostic in diagnostics if diagnostic.code == code)
    return diagnostic


def simulate_null_p_values(model, betas, draw_phenotype, repeat_count, **options):
    rng = np.random.default_rng(0)
    tables = [
        jaxtca.regress(model, betas, draw_phenotype(rng), **options) for _ in range(repeat_count)
    ]
    p = pd.concat(tables).filter(regex="^p_").to_numpy()
    assert np.isfinite(p).all()
    return p


@pytest.mark.parametrize("cause", ["age", "sex", "fractions"])
def test_model_covariates_cause_no_false_hits(study, cause):
    sheet, w = study.cohort.samples, study.cohort.fractions
    confounder = {"age": sheet.age, "sex": (sheet.sex == "M") * 1.0, "fractions": w.Neu}[cause]
    confounder = (confounder - confounder.mean()) / confounder.std()
    betas = study.betas + 0.02 * confounder * (w.Neu if cause == "age" else 1)
    p = simulate_null_p_values(
        study.fit(betas=betas), betas, lambda rng: 3 * confounder + rng.normal(size=len(w)), 10
    )
    assert 0.75 * 0.05 < (p < 0.05).mean() < 1.25 * 0.05
    assert p.min() > 1e-5


def test_binary_phenotype_is_calibrated_and_has_power(study):
    p = simulate_null_p_values(study.model, study.betas, lambda rng: rng.random(200) < 0.3, 10)
    assert 0.75 * 0.05 < (p < 0.05).mean() < 1.25 * 0.05
    labels = (study.y > 0).map({True: "case", False: "control"})
    table = jaxtca.regress(study.model, study.betas, labels)
    numeric_table = jaxtca.regress(study.model, study.betas, (study.y > 0) * 1)
    np.testing.assert_allclose(table.effect_Neu, numeric_table.effect_Neu)
    assert (table.q_joint[200:] < 0.05).mean() > 0.4
    assert (table.q_joint[:200] < 0.05).sum() <= 4


@pytest.mark.parametrize("two_step", [False, True])
def test_joint_outlier_of_phenotype_and_site_is_not_a_hit(study, two_step):
    y, betas = study.y.copy(), study.betas.copy()
    y.iloc[0], betas.iloc[:20, 0] = 10, 1.0 * (betas.iloc[:20, 0] < 0.5)
    model = study.fit(betas=betas)
    with Diagnostics() as diagnostics:
        table = jaxtca.regress(model, betas, y, two_step=two_step)
    assert table.statistic_joint[:20].median() > 30
    assert table.p_joint[:20].min() > 1e-4
    assert (table.p_joint[200:] < 1e-3).mean() > 0.3
    assert get_diagnostic(diagnostics, "phenotype_outliers_clipped") in table.attrs["notes"]


def test_zero_sigma_preserves_power_and_calibration(study):
    model = study.fit(method="ml")
    assert (model.sigma == 0).any(axis=1).mean() > 0.2
    tables = [
        jaxtca.regress(fitted_model, study.betas, study.y) for fitted_model in (model, study.model)
    ]
    assert np.isfinite(tables[0].drop(columns="status").to_numpy(float)).all()
    ml, shrunk = ((table.p_joint[200:] < 1e-3).sum() for table in tables)
    assert ml >= shrunk - 3 > 20
    p = simulate_null_p_values(
        model, study.betas, lambda rng: rng.normal(size=200), 10, test="marginal"
    )
    assert 0.75 * 0.05 < (p < 0.05).mean() < 1.25 * 0.05


def test_unbounded_likelihood_falls_back_to_two_step(study):
    model = replace(study.model, tau=0.0)
    y = study.betas.iloc[0] + 1e-5 * study.y
    with Diagnostics() as diagnostics:
        table = jaxtca.regress(model, study.betas, y)
    assert (table.status == "ok").all()
    assert table.two_step.iloc[0]
    assert table.p_joint.iloc[0] < 1e-50
    assert get_diagnostic(diagnostics, "likelihood_unbounded").item_count == table.two_step.sum()


def test_invalid_sites_get_a_status(study):
    betas = study.betas.copy()
    betas.iloc[0] = 0.5
    model = study.fit(betas=betas)
    betas.iloc[1, 5:], betas.iloc[2, 0], betas.iloc[3] = np.nan, np.inf, np.nan
    table = jaxtca.regress(model, betas, study.y)
    expected = ["constant", "too_few_samples", "out_of_range", "too_few_samples"]
    assert list(table.status[:4]) == expected
    assert table.iloc[:4].select_dtypes(float).isna().all(axis=None)
    assert table.p_joint[4:].notna().all()


def test_phenotype_covariates_with_missing_values_are_adjusted_for(study):
    extra_sheet = pd.DataFrame({"weight": np.random.default_rng(0).normal(size=200)}, study.y.index)
    y = study.y + 50 * extra_sheet.weight
    y.iloc[0], extra_sheet.iloc[1] = np.nan, np.nan
    table = jaxtca.regress(
        study.model, study.betas, y, covariates="weight + age", samples=extra_sheet
    )
    reference_table = jaxtca.regress(study.model, study.betas, study.y)
    assert (table.n == 198).all()
    assert np.corrcoef(table.statistic_joint, reference_table.statistic_joint)[0, 1] > 0.99


@pytest.mark.parametrize(
    "phenotype",
    [
        lambda cohort: "age",
        lambda cohort: "sex",
        lambda cohort: (12 * cohort.samples.age + 7).rename("months"),
        lambda cohort: (cohort.samples.age / 7).round(3) - (cohort.samples.sex == "F"),
        lambda cohort: (cohort.samples.plate == "P1").to_numpy(),
        lambda cohort: cohort.fractions.CD4T + cohort.fractions.CD8T,
    ],
)
def test_circular_phenotypes_raise(study, phenotype):
    with pytest.raises(InputError, match="circular"):
        jaxtca.regress(study.model, study.betas, phenotype(study.cohort))


def test_transformed_covariate_is_circular(study):
    model = study.fit(cell_covariates="log(age)")
    for phenotype in ("age", 12 * study.cohort.samples.age.rename("months")):
        with pytest.raises(InputError, match=r"circular.*log\(age\)"):
            jaxtca.regress(model, study.betas, phenotype)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test": "both"}, "test must be one of"),
        ({"test": "custom"}, "test='custom'.*alternative"),
        ({"test": "custom", "alternative": ["Eos"]}, "Unknown cell types 'Eos'"),
        ({"test": "custom", "alternative": "Neu", "null": "CD4T"}, "proper subset"),
        ({"test": "custom", "alternative": "Neu", "null": "Neu"}, "proper subset"),
        ({"null": "Neu"}, "null.*test='custom'"),
        ({"hidden_factors": -1}, "hidden_factors must be"),
        ({"covariates": "disease"}, "collinear with 'disease'"),
        ({"covariates": np.random.default_rng(0).normal(size=(200, 190))}, "Too few samples"),
        ({"phenotype": np.array(list("abcd") * 50)}, "4 levels"),
    ],
)
def test_invalid_options_raise(study, options, message):
    with pytest.raises(InputError, match=message):
        jaxtca.regress(study.model, study.betas, **{"phenotype": "disease"} | options)


def test_command_writes_the_result_of_the_function(study, tmp_path, capsys):
    study.model.save(tmp_path / "model")
    study.betas.to_csv(tmp_path / "betas.csv")
    study.y.to_csv(tmp_path / "more.csv")
    command = ["regress", f"{tmp_path}/model", f"{tmp_path}/betas.csv"]
    command += ["--samples", f"{tmp_path}/more.csv", "--out", f"{tmp_path}/out.csv"]
    assert main([*command, "--phenotype", "age"]) == 2
    assert "circular" in capsys.readouterr().err
    custom = ["--test", "custom", "--null", "CD4T", "--alternative", "CD4T", "Neu"]
    assert main([*command, "--phenotype", "y", *custom]) == 0
    expected = jaxtca.regress(
        study.model, study.betas, study.y, test="custom", null="CD4T", alternative=["Neu", "CD4T"]
    )
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv").p_joint, expected.p_joint, 1e-2)


def test_betas_that_disagree_with_the_model_raise(study):
    mislabeled = study.betas.set_axis(study.betas.index[::-1])
    with pytest.raises(InputError, match="model"):
        jaxtca.regress(study.model, mislabeled, study.y)
