"""Validation of phenotypes, options and sites, and the `associate` command."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca.cli import main


@pytest.mark.parametrize(
    "recode",
    [
        lambda y: y,
        lambda y: y.iloc[::-1],
        lambda y: y.rename(None),
        lambda y: y.to_numpy(),
        lambda y: y.map({0: "control", 1: "case"}),
        lambda y: y.astype(bool),
    ],
)
def test_series_replaces_covariate_with_same_values(simulated, model, disease_table, recode):
    table = jaxtca.associate(model, simulated.betas, recode(simulated.samples["disease"]))
    pd.testing.assert_frame_equal(table, disease_table, rtol=1e-4)


def test_series_with_same_name_but_other_values_keeps_covariate(simulated, model):
    sheet = simulated.samples
    shuffled = sheet["disease"].sample(frac=1, random_state=0).set_axis(sheet.index)
    table = jaxtca.associate(model, simulated.betas, shuffled)
    expected = jaxtca.associate(model, simulated.betas, shuffled.rename("y"))
    pd.testing.assert_frame_equal(table, expected)


def test_samples_without_phenotype_are_excluded_and_ids_only_logged(simulated, model, caplog):
    y = simulated.samples["disease"].mask(np.arange(200) < 20)
    table = jaxtca.associate(model, simulated.betas, y)
    assert (table["n"] == 180).all()
    assert any("20 samples" in note for note in table.attrs["notes"])
    assert "S0000" in caplog.text
    assert "S0000" not in str(table.attrs)


@pytest.mark.parametrize("as_series", [False, True])
def test_phenotype_aliased_with_nested_batch_is_rejected(simulated, fit_simulated, as_series):
    sheet = simulated.samples
    sheet = sheet.assign(batch=sheet["sex"] + sheet["disease"].astype(str))
    model = fit_simulated(sheet, cell="age", global_="batch")
    with pytest.raises(jaxtca.InputError, match=r"'disease' is aliased with 'batch"):
        jaxtca.associate(model, simulated.betas, sheet["disease"] if as_series else "disease")


@pytest.mark.parametrize(
    ("build_phenotype", "expected_message"),
    [
        (lambda s: s.fractions["Neu"].round(6), "aliased with .*'Neu'"),
        (lambda s: (s.samples["age"] * 12).rename("months"), "aliased with 'age in"),
        (lambda s: s.samples["age"].rank(method="first").le(2).rename("y"), "smallest has 2"),
        (lambda s: s.samples["age"].iloc[:12], "need 1[0-9] samples"),
        (lambda s: s.samples["age"] * 0, "does not vary"),
        (lambda s: s.samples.index.to_series(), "the limit is"),
        (lambda s: "height", "'height'"),
    ],
)
def test_untestable_phenotype_is_rejected(simulated, model, build_phenotype, expected_message):
    with pytest.raises(jaxtca.InputError, match=expected_message):
        jaxtca.associate(model, simulated.betas, build_phenotype(simulated))


@pytest.mark.parametrize(
    "options",
    [
        {"scope": "bulk"},
        {"scope": "global", "cell_types": "Neu"},
        {"cell_types": "Eos"},
        {"permutations": -1},
        {"permutations": 10**9},
        {"permutations": 1, "seed": "a"},
    ],
)
def test_invalid_options_are_rejected(simulated, model, options):
    with pytest.raises(jaxtca.InputError):
        jaxtca.associate(model, simulated.betas, "disease", **options)


def test_invalid_sites_get_a_status_without_affecting_others(simulated, model):
    values = simulated.betas.to_numpy().copy()
    values[0] = 0.5
    values[1] = 0
    values[2] = np.nan
    values[3, 8:] = np.nan
    values[4, simulated.samples["disease"] == 1] = np.nan
    values[5, 0] = np.inf
    values[6, simulated.samples["sex"] == "M"] = np.nan
    table = jaxtca.associate(model, values, "disease", hidden_factors=0)
    statuses = ["constant"] * 2 + ["too_few_samples"] * 2 + ["collinear", "out_of_range", "ok"]
    assert list(table["status"][:7]) == statuses
    assert not table["factor_dependent"].any()
    statistics = table.drop(columns=["n", "status", "factor_dependent"])
    assert statistics[:6].isna().all(axis=None)
    assert np.isfinite(statistics[6:]).all(axis=None)
    expected = jaxtca.associate(model, simulated.betas, "disease", hidden_factors=0)
    np.testing.assert_allclose(table["se_Neu"][7:], expected["se_Neu"][7:], 0.005)


def test_unfitted_site_keeps_its_status_and_has_no_test(simulated):
    betas = simulated.betas.copy()
    betas.iloc[0, 0] = 999
    covariates = {"cell_covariates": "disease + age", "global_covariates": "sex"}
    model = jaxtca.fit(betas, simulated.fractions, simulated.samples, **covariates)
    first_row = jaxtca.associate(model, betas, "disease").iloc[0]
    assert first_row["status"] == "out_of_range"
    assert np.isnan(first_row["p_joint"])


def test_associate_command(simulated, model, disease_table, tmp_path, capsys):
    model_path, betas_path, output_path, sheet_path = (
        str(tmp_path / name) for name in ("model", "betas.parquet", "out.parquet", "more.csv")
    )
    model.save(model_path)
    simulated.betas.to_parquet(betas_path)
    simulated.samples["disease"].rename("later").mask(np.arange(200) < 20).to_csv(sheet_path)
    command = ["associate", model_path, betas_path, "--out", output_path, "--phenotype"]
    assert main([*command, "disease", "--permutations", "2"]) == 0
    table = pd.read_parquet(output_path).set_index("site")
    np.testing.assert_allclose(table["p_joint"], disease_table["p_joint"], 1e-6)
    assert "perm_p_joint" in table
    assert "inflation" in capsys.readouterr().out
    assert main([*command, "later", "--samples", sheet_path, "--overwrite"]) == 2
    error_text = capsys.readouterr().err
    assert "'later' is aliased with 'disease" in error_text
    assert "--clusters" in error_text
