"""`--overwrite` replaces neither an input nor the result of another command."""

import os
import shutil

import pandas as pd
import pytest

import jaxtca
from jaxtca.cli import main

EWAS = "ewas cohort/betas.parquet --samples cohort/samples.csv --phenotype disease"
FRACTIONS = "--fractions cohort/fractions.csv"
ASSOCIATE = "associate x/model cohort/betas.parquet --phenotype disease"


@pytest.fixture(scope="module")
def results_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("overwrite")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        for command in (
            "simulate --out cohort --sites 100 --samples 120 --cell-types 3",
            f"{EWAS} {FRACTIONS} --out x",
            f"{ASSOCIATE} --out tests.csv",
            f"{ASSOCIATE} --out tests.parquet",
            "convert cohort/betas.parquet --out betas.zarr",
            "tensor x/model betas.zarr --out tensor.zarr",
        ):
            assert main(command.split()) == 0
    shutil.copytree(directory / "x", directory / "y")
    (directory / "link").symlink_to("x")
    (directory / "thesis.csv").write_text("chapter,pages\n1,20\n")
    return directory


@pytest.fixture(autouse=True)
def working_directory(results_directory, tmp_path, monkeypatch):
    shutil.copytree(results_directory, tmp_path, symlinks=True, dirs_exist_ok=True)
    os.link(tmp_path / "tests.csv", tmp_path / "hard_link.csv")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("flags", [["--overwrite"], []])
@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("regions x cohort/betas.parquet --out x", "is the input"),
        ("meta x y --out x", "is the input"),
        ("meta x/summary.parquet y --out x", "contains the input"),
        ("meta x y --out link", "is the input"),
        ("meta link/ y --out ./cohort/../x/", "is the input"),
        ("meta ~/x y --out x", "is the input"),
        (f"{EWAS} {FRACTIONS} --out cohort", "contains the input"),
        (f"{EWAS} {FRACTIONS} --sites link/hits.csv --out x", "contains the input"),
        (f"{ASSOCIATE} --sites hard_link.csv --out tests.csv", "is the input"),
        ("convert betas.zarr::betas --out betas.zarr", "is the input"),
        ("tensor x/model betas.zarr --out x/model", "is the input"),
        (f"fit betas.zarr {FRACTIONS} --out cohort/fractions.csv", "is the input"),
        ("refactor betas.zarr --n-components 2 --out a.csv --ranking betas.zarr", "is the input"),
        ("simulate --out x", "another kind"),
        ("regions x cohort/betas.parquet --out y", "another kind"),
        (f"{EWAS} {FRACTIONS} --out tensor.zarr", "another kind"),
        (f"fit betas.zarr {FRACTIONS} --out y", "another kind"),
        ("convert cohort/betas.parquet --out tensor.zarr", "another kind"),
        ("regress x/model betas.zarr --phenotype age --out tests.csv", "another kind"),
        ("regress x/model betas.zarr --phenotype age --out tests.parquet", "another kind"),
        (f"{ASSOCIATE} --out thesis.csv", "not written by"),
        (f"{ASSOCIATE} --out y/summary.parquet", "not written by"),
    ],
)
def test_refusal_changes_no_file(command, expected, flags, tmp_path, capsys):
    files_before = read_files(tmp_path)
    assert main([*command.split(), *flags]) == 2
    message = capsys.readouterr().err
    assert expected in message
    assert "--overwrite" not in message
    assert read_files(tmp_path) == files_before


@pytest.mark.parametrize(
    "command",
    [
        "simulate --sites 10 --samples 20 --out cohort",
        f"{EWAS} {FRACTIONS} --out y",
        f"{ASSOCIATE} --out tests.csv",
        f"{ASSOCIATE} --out tests.parquet",
        f"fit betas.zarr {FRACTIONS} --out y/model",
        "convert cohort/betas.parquet --out betas.zarr",
        "tensor x/model betas.zarr --out tensor.zarr",
    ],
)
def test_a_command_replaces_its_own_kind(command, capsys):
    assert main(command.split()) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main([*command.split(), "--overwrite"]) == 0


def test_python_functions_replace_no_input(tmp_path):
    files_before = read_files(tmp_path)
    model = jaxtca.fit("betas.zarr", "cohort/fractions.csv")
    with pytest.raises(jaxtca.InputError, match="is the input"):
        model.save("cohort/fractions.csv", overwrite=True)
    with pytest.raises(jaxtca.InputError, match="is the input"):
        jaxtca.tensor(model, jaxtca.open_matrix("betas.zarr"), out="betas.zarr", overwrite=True)
    with pytest.raises(jaxtca.InputError, match="another kind"):
        model.save("x", overwrite=True)
    assert read_files(tmp_path) == files_before


def test_a_loaded_model_can_be_saved_to_its_path():
    model = jaxtca.load("x/model")
    model.save("x/model", overwrite=True)
    pd.testing.assert_frame_equal(jaxtca.load("x/model").mu, model.mu)
