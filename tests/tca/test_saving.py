"""The saved form of a model, in the current and the released format versions."""

import json
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError
from jaxtca.cli import main


@pytest.mark.parametrize("overrides", [{}, {"cell_covariates": None, "global_covariates": None}])
def test_model_round_trips(sim, fit, overrides, tmp_path):
    sheet = sim.samples.assign(
        mixed=[1, "a"] * 60, kind=pd.Categorical(["tensor", "y"] * 60, ["tensor", "y"])
    )
    model = fit(samples=sheet, **overrides)
    model.save(tmp_path / "model")
    loaded = jaxtca.load(tmp_path / "model")
    for name in (
        "mu",
        "sigma",
        "gamma",
        "delta",
        "common_sigma",
        "covariance",
        "fractions",
        "log_likelihood",
        "status",
    ):
        assert getattr(loaded, name).equals(getattr(model, name)), name
    assert loaded.samples.drop(columns="mixed").equals(sheet.drop(columns="mixed"))
    assert (loaded.tau, loaded.provenance, repr(loaded)) == (
        model.tau,
        model.provenance,
        repr(model),
    )
    np.testing.assert_array_equal(jaxtca.tensor(loaded, sim.betas), jaxtca.tensor(model, sim.betas))


def test_notes_keep_their_code_and_sample_ids(sim, fit, tmp_path):
    model = fit(fractions=sim.fractions.drop("S0007"))
    model.save(tmp_path / "model")
    diagnostic = jaxtca.load(tmp_path / "model").notes[0]
    assert diagnostic == model.notes[0]
    assert (diagnostic.code, diagnostic.item_count) == ("samples_not_in_table", 1)
    assert diagnostic.sample_ids == ("S0007",)


def test_saved_keys_are_those_of_the_format(fit, tmp_path):
    fit().save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model") as archive:
        manifest = json.loads(archive.read("manifest.json"))
        members = {name.removesuffix(".parquet") for name in archive.namelist()}
    assert manifest["version"] == 4
    assert set(manifest) == {
        *("format", "version", "tau", "method", "scale", "notes", "provenance", "given_samples"),
        *("cell_terms", "global_terms", "variables", "gamma_covariates", "merged"),
    }
    assert members == {
        *("manifest.json", "sites", "mu", "sigma", "common_sigma", "gamma", "delta"),
        *("fractions", "cell", "global", "acts_in", "samples"),
    }


def test_categorical_columns_round_trip(sim, fit, tmp_path):
    sheet = sim.samples.assign(
        stage=pd.Categorical(np.arange(120) % 3), band=pd.cut(sim.samples["age"], 3)
    )
    fit(samples=sheet).save(tmp_path / "model")
    loaded = jaxtca.load(tmp_path / "model").samples
    for name in ("stage", "band"):
        assert loaded[name].cat.codes.equals(sheet[name].cat.codes)


def test_format_version_1_opens():
    """The file holds a fit of the other fixtures' first five sites. It is never rewritten."""
    directory = Path(__file__).parent / "fixtures"
    model, betas = (
        jaxtca.load(directory / "version-1.model"),
        pd.read_csv(directory / "X.csv", index_col=0),
    )
    tensor = jaxtca.tensor(model, betas.iloc[:5], clip=False).to_numpy()
    bulk = (tensor * model.fractions.to_numpy()).sum(2) + model.delta @ model.design.global_.T
    np.testing.assert_allclose(bulk, betas.iloc[:5], atol=1e-5)  # its tau is 0
    assert model.gamma["age"].shape == (5, 4)


def test_format_version_3_keeps_one_covariance_for_all_pairs():
    """Version 3 wrote the fixtures from the first four sites of `released_betas.csv`."""
    directory = Path(__file__).parent / "fixtures"
    model = jaxtca.load(directory / "version-3.model")
    betas = pd.read_csv(directory / "released_betas.csv", index_col=0).iloc[:4]
    with np.load(directory / "version-3.npz") as expected:
        assert (expected["covariance"] > 0).all()
        np.testing.assert_allclose(model.covariance, expected["covariance"])
        np.testing.assert_allclose(jaxtca.tensor(model, betas), expected["tensor"], atol=1e-6)


def test_released_model_reproduces_its_tensor(tmp_path):
    """Commit 4d4e30b wrote the fixtures from `simulate(12, 40, 3, seed=7, missing=0.02)`."""
    directory = Path(__file__).parent / "fixtures"
    betas = pd.read_csv(directory / "released_betas.csv", index_col=0)
    model = jaxtca.load(directory / "released.model")
    assert list(model.samples) == ["disease", "age", "sex", "plate", "smoking"]
    model.save(tmp_path / "again")
    tensor = jaxtca.tensor(jaxtca.load(tmp_path / "again"), betas, sd=True)
    with np.load(directory / "released_tensor.npz") as expected:
        for name in ("mean", "sd"):
            np.testing.assert_allclose(tensor[name], expected[name], atol=1e-6)
    with pytest.raises(InputError, match="does not describe"):
        jaxtca.tensor(model, betas**1.3)


def test_trimmed_sheet_keeps_the_covariates(sim, fit, tmp_path):
    sheet = sim.samples.assign(name="A. Person", bmi=25.0)
    model = fit(samples=sheet, cell_covariates="disease", global_covariates="log(age)")
    model.trim_sheet("bmi").save(tmp_path / "model")
    loaded = jaxtca.load(tmp_path / "model")
    assert list(loaded.samples) == ["disease", "age", "bmi"]
    assert b"A. Person" not in (tmp_path / "model").read_bytes()
    new_samples = {"fractions": sim.fractions, "samples": sheet}
    expected = jaxtca.tensor(model, sim.betas)
    np.testing.assert_allclose(jaxtca.tensor(loaded, sim.betas, **new_samples), expected, atol=1e-6)


def test_command_reports_that_it_saves_the_sheet(sim, tmp_path, capsys):
    for name in ("betas", "fractions", "samples"):
        getattr(sim, name).to_csv(tmp_path / f"{name}.csv")
    (tmp_path / "samples.csv").chmod(0o600)
    files = f"{tmp_path}/betas.csv --fractions {tmp_path}/fractions.csv --out {tmp_path}/model"
    assert main(["fit", *files.split(), "--samples", f"{tmp_path}/samples.csv"]) == 0
    assert "the whole sample sheet ('disease', 'age'" in capsys.readouterr().out
    assert (tmp_path / "model").stat().st_mode & 0o077 == 0


def test_save_replaces_a_file_only_with_overwrite(fit, tmp_path):
    path, model = tmp_path / "model", fit()
    path.write_text("existing content")
    with pytest.raises(InputError, match="overwrite"):
        model.save(path)
    assert path.read_text() == "existing content"
    model.save(path, overwrite=True)
    assert jaxtca.load(path).tau == model.tau


def test_damaged_or_newer_file_raises(fit, tmp_path):
    fit().save(tmp_path / "model")
    (tmp_path / "truncated").write_bytes((tmp_path / "model").read_bytes()[:5000])
    with zipfile.ZipFile(tmp_path / "newer", "w") as archive:
        archive.writestr("manifest.json", json.dumps({"format": "jaxtca-model", "version": 99}))
    for name, message in {
        "truncated": "not a zip",
        "newer": "upgrade jaxtca",
        "absent": "No such",
    }.items():
        with pytest.raises(InputError, match=message):
            jaxtca.load(tmp_path / name)


@pytest.mark.parametrize(
    "term", ["I(open({!r}, 'w'))", "I(age.to_csv({!r}))", "np.save({!r}, age)"]
)
def test_saved_formula_cannot_run_code(sim, fit, term, tmp_path):
    model = fit()
    cohort = replace(model.cohort, cell_terms=[term.format(str(tmp_path / "side_effect"))])
    replace(model, cohort=cohort).save(tmp_path / "model")
    with pytest.raises(InputError, match="not arithmetic"):
        jaxtca.tensor(jaxtca.load(tmp_path / "model"), sim.betas, fractions=sim.fractions)
    assert not list(tmp_path.glob("side_effect*"))
