"""The output directory, resuming, and `ewas` from arrays."""

import gc
import shutil

import numpy as np
import pandas as pd
import pytest

import jaxtca
from bench.preprocessing.accuracy import read_all_betas
from jaxtca import InputError
from jaxtca.cli import main
from jaxtca.confounders.sample_records import find_sample_records
from jaxtca.preprocessing.array_source import ArraySource
from jaxtca.preprocessing.stages import STAGE_SIZE, ResumableFiles
from jaxtca.preprocessing.technical_columns import add_technical_columns


@pytest.fixture
def read_rows(monkeypatch):
    """Record the indices of the arrays that are read."""
    rows = []
    read = ArraySource.read
    monkeypatch.setattr(ArraySource, "read", lambda self, new: rows.extend(new) or read(self, new))
    return rows


def raise_interrupt(*_, **__):
    raise KeyboardInterrupt


def test_interrupted_command_resumes(
    arrays, idat_directory, manifest, tmp_path, read_rows, monkeypatch
):
    output = tmp_path / "output"
    command = ["preprocess", str(idat_directory), f"--platform={manifest}", f"--out={output}"]
    commit_stage = ResumableFiles.commit_stage
    with monkeypatch.context() as patch:
        patch.setattr(
            ResumableFiles,
            "commit_stage",
            lambda self, count: (commit_stage if count == STAGE_SIZE else raise_interrupt)(
                self, count
            ),
        )
        assert main(command) == 130
    assert not output.exists()
    read_rows.clear()
    assert main(command) == 0
    assert sorted(read_rows) == list(range(STAGE_SIZE, 40))
    assert list(tmp_path.iterdir()) == [output]
    matrix = jaxtca.open_matrix(output / "betas.zarr")
    np.testing.assert_array_equal(matrix.read(np.arange(1500)), read_all_betas(arrays))
    assert sorted(matrix.sample_sheet) == [
        "chip",
        "control_probes_1",
        "control_probes_2",
        "control_probes_3",
        "control_probes_4",
        "position",
    ]
    assert main(command) == 2


def test_output_is_as_private_as_the_idat_files(chip_directory, manifest, tmp_path):
    next(chip_directory.iterdir()).chmod(0o600)
    arrays = jaxtca.preprocess_idats(chip_directory, tmp_path / "output", platform=manifest)
    assert not any(path.stat().st_mode & 0o077 for path in arrays.directory.rglob("*"))


def test_control_probes_record_a_batch_that_crosses_chips(arrays):
    is_in_batch = np.arange(len(arrays.controls)) % 3 == 0
    controls = arrays.controls.mul(1 + is_in_batch, axis=0)
    sheet = add_technical_columns(arrays.samples[[]], arrays.qc, controls)
    assert abs(np.corrcoef(sheet["control_probes_1"], is_in_batch)[0, 1]) > 0.95
    records = {record.name: record for record in find_sample_records(sheet)}
    assert all(records[name].is_technical for name in sheet)
    assert [name for name in sheet if records[name].is_batch] == ["chip"]


@pytest.mark.parametrize(
    "misspelled",
    [
        {"phenotype": "typo"},
        {"global_covariates": "position + control_probes_1 + typo"},
        {"clusters": ["chip", "typo"]},
        {"reference": "typo", "fractions": None},
    ],
)
def test_misspelled_name_is_reported_before_preprocessing(
    misspelled, idat_directory, manifest, truth, read_rows
):
    options = {"fractions": "none", "phenotype": "disease", "platform": manifest} | misspelled
    with pytest.raises(InputError, match="'typo'"):
        jaxtca.ewas(idat_directory, samples=truth.samples, **options)
    assert read_rows == []


def test_ewas_command_finds_effects_and_faults(
    idat_directory, manifest, truth, tmp_path, read_rows, capsys, monkeypatch
):
    output = tmp_path / "study"
    command = [
        *("ewas", str(idat_directory), "--phenotype=disease", f"--out={output}"),
        *(f"--{name}={idat_directory / name}.csv" for name in ("samples", "fractions")),
        *(f"--{name}={manifest}" for name in ("platform", "site-table")),
    ]
    with monkeypatch.context() as patch:
        patch.setattr("jaxtca.study.ewas.associate_dataset", raise_interrupt)
        assert main(command) == 130
    assert main(command) == 0
    assert sorted(read_rows) == list(range(40))
    assert list(tmp_path.iterdir()) == [output]

    report = (output / "report.html").read_text("utf-8")
    for text in (capsys.readouterr().out, report[: report.index("<nav>")]):
        assert all(sample in text for sample in truth.samples.index[:4])
    assert "Sample identity" in report
    study = jaxtca.load_study(output, output / "betas.zarr")
    assert study.qc["failed"].sum() == study.qc["sex_mismatch"].sum() == 1
    table = study.table
    is_masked = pd.read_csv(manifest, sep="\t", index_col=0)["masked"][table.index]
    np.testing.assert_array_equal(table["flag"].eq("masked"), is_masked)
    np.testing.assert_array_equal(table["status"].eq("masked"), is_masked)
    assert not table["hit"][is_masked].any()
    assert table["hit"][truth.effects["Neu"].ne(0) & ~is_masked].all()
    assert table["hit"][~truth.effects.any(axis=1)].sum() <= 0.15 * table["hit"].sum()


def test_ewas_accepts_arrays_in_every_form(arrays, idat_directory, manifest, truth, tmp_path):
    site_table = pd.DataFrame({"masked": truth.effects["Neu"].ne(0)})
    fractions = truth.fractions.set_axis(arrays.qc["name"])
    options = {"phenotype": "disease", "site_table": site_table, "keep_masked": True}
    sheet_path = idat_directory / "samples.csv"
    study = jaxtca.ewas(idat_directory, fractions, sheet_path, platform=manifest, **options)
    flagged = study.table[site_table["masked"]]
    assert flagged["hit"].all() and flagged["flag"].str.endswith("masked").all()
    assert {"chip", "position"} <= set(study.model.samples)

    copied_directory = shutil.copytree(arrays.directory, tmp_path / "copy")
    corrected_sheet = truth.samples.assign(sex=arrays.qc["predicted_sex"])
    for source, sheet, mismatch_count in (
        (arrays, None, 1),
        (copied_directory, corrected_sheet, 0),
    ):
        other = jaxtca.ewas(source, fractions, sheet, **options)
        np.testing.assert_allclose(other.table["p_any"], study.table["p_any"])
        assert other.qc["sex_mismatch"].sum() == mismatch_count

    temporary_directory = study.temporary_directory
    assert temporary_directory.exists()
    del study
    gc.collect()
    assert not temporary_directory.exists()
