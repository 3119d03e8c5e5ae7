"""Files written by commit 7e1a735 still open and work. Never regenerate them.

`released_files/study` is the output of the case "ewas" without its report. It holds a model of
format version 2, whose notes name two samples, and a summary of version 1.
`released_files/kernels` is `fit_kernels("a/betas.csv", 6)`.
"""

import io
import json
import shlex
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca.cli import main
from tests.reference.cases import (
    FAILED_SAMPLE,
    GRAN_EFFECT_SITES,
    MISSING_AGE_SAMPLE,
    RELEASED_FILES,
    SITE_IDS,
    make_sample_ids,
)
from tests.reference.comparison import compare_files, compare_tables, read_table

STUDY_DIRECTORY = RELEASED_FILES / "study"
EXCLUDED_SAMPLE_IDS = [make_sample_ids("a")[index] for index in (FAILED_SAMPLE, MISSING_AGE_SAMPLE)]


@pytest.fixture
def run_command(working_directory, tmp_path, monkeypatch):
    """Return a command runner for `tmp_path`, which holds the released files and cohort "a"."""
    shutil.copytree(RELEASED_FILES, tmp_path, dirs_exist_ok=True)
    shutil.copytree(working_directory / "a", tmp_path / "a")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "matplotlib.backends.backend_agg.FigureCanvasAgg.print_png", lambda *args, **kwargs: None
    )

    def run(command_line):
        assert main(shlex.split(command_line)) == 0

    return run


def read_manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read("manifest.json"))


def test_model_loads_and_saves_without_loss(tmp_path):
    assert read_manifest(STUDY_DIRECTORY / "model")["version"] == 2
    model = jaxtca.load(STUDY_DIRECTORY / "model")
    assert list(model.mu.index) == SITE_IDS
    assert len(model.notes) == len(read_manifest(STUDY_DIRECTORY / "model")["notes"])
    for sample_id in EXCLUDED_SAMPLE_IDS:
        assert sum(sample_id in str(note) for note in model.notes) == 1
    model.save(tmp_path / "model")
    differences = compare_files(tmp_path / "model", STUDY_DIRECTORY / "model", "model")
    assert all(difference.startswith("model/sites.parquet") for difference in differences)
    # The covariance of two cell types has moved from that table to `common_sigma`.
    with zipfile.ZipFile(STUDY_DIRECTORY / "model") as archive:
        expected = pd.read_parquet(io.BytesIO(archive.read("sites.parquet")))
    saved = jaxtca.load(tmp_path / "model")
    np.testing.assert_allclose(saved.covariance, expected["covariance"], rtol=1e-5)
    np.testing.assert_array_equal(saved.log_likelihood, expected["log_likelihood"])
    assert list(saved.status) == list(expected["status"])


def test_kernels_load_and_save_without_loss(tmp_path):
    kernels = jaxtca.Kernels.load(RELEASED_FILES / "kernels")
    assert len(kernels) == 6
    assert kernels.bounded
    kernels.save(tmp_path / "kernels")
    assert not list(compare_files(tmp_path / "kernels", RELEASED_FILES / "kernels", "kernels"))


def test_model_works_in_tensor(run_command, tmp_path, released_directory):
    sites = "cg00000041 cg00000003 cg00000130"
    run_command(f"tensor study/model a/betas.csv --sites {sites} --sd --out tensor")
    for name in ("Gran.tsv", "Mono.sd.tsv"):
        expected = released_directory / "tensor_text/tensor" / name
        assert not list(compare_files(tmp_path / "tensor" / name, expected, name))


def test_sample_ids_in_model_notes_stay_out_of_shareable_tables(run_command):
    run_command(
        "associate study/model a/betas.csv --phenotype disease --clusters none "
        "--hidden-factors 1 --out tests.parquet"
    )
    metadata = json.dumps(pd.read_parquet("tests.parquet").attrs)
    assert not any(sample_id in metadata for sample_id in make_sample_ids("a"))


def test_summary_works_in_meta(run_command, tmp_path, released_directory):
    assert pd.read_parquet("study/summary.parquet").attrs["provenance"]["version"] == 1
    shutil.copytree(released_directory / "ewas_cohort_b/replication", "replication")
    run_command("meta study/summary.parquet replication --out pooled")
    expected = released_directory / "meta/pooled/associations.parquet"
    actual, expected = read_table(tmp_path / "pooled/associations.parquet"), read_table(expected)
    # Calls follow from a prior that is not part of the files.
    tests = expected.filter(regex=r"^(site|n|hit|(effect|se|p|q)_.*)$").columns
    assert not list(compare_tables(actual[tests], expected[tests], "meta"))


def test_study_directory_works_in_regions(run_command, tmp_path):
    run_command("regions study a/betas.csv --out regions")
    actual, expected = (
        read_table(tmp_path / name / "regions.csv") for name in ("regions", "study")
    )
    assert len(expected) == 2
    # The level is now shared with the search for effects that differ by type.
    bulk = expected.filter(regex=r"^(?!prob_|called_|pattern|cell_types|p_adjusted)").columns
    assert not list(compare_tables(actual[bulk], expected[bulk], "regions"))


def test_kernels_work_in_screen(run_command):
    run_command(
        "screen a/betas.csv --samples a/samples.csv --groups disease --kernels kernels --out screen"
    )
    table = pd.read_parquet("screen/screen.parquet").set_index("site")
    is_hit = table["q_value"] <= 0.05
    assert is_hit[SITE_IDS[GRAN_EFFECT_SITES]].sum() >= 7
    assert is_hit.sum() <= 22
    np.testing.assert_array_equal(
        jaxtca.Kernels.load("screen/kernels").table, jaxtca.Kernels.load("kernels").table
    )
