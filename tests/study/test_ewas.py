"""`ewas`, from its inputs to the study and the files of the command."""

import shlex
from dataclasses import replace
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from scipy.special import logit

import jaxtca
from jaxtca import InputError
from jaxtca.cli import main
from jaxtca.data import alignment
from jaxtca.data import dataset as dataset_module
from jaxtca.io import matrix_reader, table_reader
from jaxtca.io.matrix import ArrayMatrix
from jaxtca.study.design_effect import estimate_design_effect

COVARIATES = {"cell_covariates": "age", "global_covariates": "sex + plate + smoking"}


def test_true_sites_and_their_cell_types_are_detected(study, simulated):
    table, truth = study.table, simulated.effects != 0
    called = table[[f"called_{name}" for name in truth]].to_numpy()
    assert table["hit"][truth.any(axis=1)].mean() > 0.8
    assert (table["hit"] & ~truth.any(axis=1)).sum() <= 4
    assert (called & truth).sum().sum() > 0.7 * truth.sum().sum()
    assert (called & ~truth).sum().sum() <= 3
    assert not called[~table["hit"]].any()
    assert list(table["status"][:2]) == ["constant", "too_few_samples"]

    hits = study.hits()
    assert set(hits.index) == set(table.index[table["q_any"] <= 0.05])
    assert hits["p_any"].is_monotonic_increasing
    assert hits["cell_types"].iloc[0] == truth.loc[hits.index[0]].idxmax()
    assert hits["pattern"].iloc[0] == hits["cell_types"].iloc[0]
    assert set(study.patterns.index[:3]) == set(truth.columns)
    assert f"hits at FDR 0.05: {len(hits)}" in repr(study)


def test_command_writes_the_study(study, simulated, site_table, tmp_path, capsys, monkeypatch):
    simulated.betas.to_csv(tmp_path / "betas.csv")
    sheet = simulated.samples.assign(surname=[f"Name{i}" for i in range(300)])
    tables = {"w": simulated.fractions.iloc[1:], "s": sheet, "p": site_table}
    for name, table in tables.items():
        table.iloc[::-1].to_csv(tmp_path / f"{name}.csv")
    (tmp_path / "s.csv").chmod(0o600)
    monkeypatch.chdir(tmp_path)
    command = shlex.split(
        "ewas betas.csv --fractions w.csv --samples s.csv --phenotype disease --site-table p.csv "
        "--cell-covariates age --global-covariates sex+plate+smoking --format tsv --out out"
    )
    assert main(command) == 0
    table = pd.read_parquet("out/associations.parquet").set_index("site")
    model = jaxtca.load("out/model")
    expected = jaxtca.associate(model, simulated.betas, "disease")
    np.testing.assert_allclose(np.log(table["p_any"]), np.log(expected["p_any"]), 1e-3, 1e-3)
    assert list(table.columns) == list(study.table.columns)
    text = pd.read_csv("out/associations.tsv", sep="\t", index_col="site", dtype={"position": str})
    np.testing.assert_allclose(text["p_any"], table["p_any"])
    assert list(text["position"]) == list(site_table["pos"].astype(str))
    raw_text = pd.read_csv("out/associations.tsv", sep="\t", dtype=str)
    assert set(raw_text["hit"]) == {"TRUE", "FALSE"}
    assert list(text["island"]) == list(site_table["Relation_to_UCSC_CpG_Island"])
    assert list(text["region"]) == list(site_table["UCSC_RefGene_Group"])
    hits = pd.read_csv("out/hits.csv", index_col="site")
    assert set(hits.index) == set(table.index[table["hit"]])
    assert list(hits["gene"]) == list(site_table["gene"][hits.index])

    assert set(model.samples) == {"disease", "age", "sex", "plate", "smoking"}
    assert not (tmp_path / "out/model").stat().st_mode & 0o077
    excluded_id = simulated.samples.index[0].encode()
    assert not (tmp_path / "out/design").stat().st_mode & 0o077
    files_with_id = {
        path.name for path in (tmp_path / "out").iterdir() if excluded_id in path.read_bytes()
    }
    assert {"report.html"} <= files_with_id <= {"report.html", "model", "design"}

    # An earlier result survives a run without --overwrite, and a failure at the last step.
    before = {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert main(command) == 2
    assert "--overwrite" in capsys.readouterr().err

    def raise_disk_full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr("jaxtca.report.ewas_report", raise_disk_full)
    assert main([*command, "--overwrite", "--fdr", "0.2"]) == 1
    assert before == {path: path.read_bytes() for path in (tmp_path / "out").iterdir()}


def test_m_values_with_a_reference_and_refactor_components(simulated, tmp_path):
    reference = simulated.mu + 50 * simulated.age_effects
    m_values = logit(simulated.betas.clip(0.001, 0.999)) / np.log(2)
    study = jaxtca.ewas(
        m_values,
        samples=simulated.samples,
        phenotype=simulated.samples["disease"].to_numpy(),
        reference=reference,
        refactor_components=1,
        scale="m",
        **COVARIATES,
    )
    assert (study.model.fractions - simulated.fractions).abs().mean(axis=None) < 0.03
    assert study.estimated.fit["status"].eq("ok").all()
    assert study.model.scale == "m" and "refactor1" in study.model.delta
    assert (simulated.effects.loc[study.hits().index] != 0).any(axis=1).mean() > 0.7
    jaxtca.report.ewas_report(study, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    for phrase in (
        "robust regression",
        "250 markers",
        "Sparse PCA",
        "M-values",
        "order of the matrix",
    ):
        assert phrase in page


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"phenotype": "cancer"}, "'cancer' is not a column"),
        ({"samples": None}, "needs a sample sheet"),
        ({"fractions": None}, "either fractions"),
        ({"reference": "Salas"}, "either fractions"),
        ({"fdr": 5}, "fdr must be"),
        ({"phenotype": ["disease", "cancer"]}, "'cancer' is not a column"),
        ({"clusters": "family"}, "'family' is not a column"),
        ({"exclude_chromosomes": "X"}, "needs a site_table"),
        ({"subset": "age > 500"}, "None of the 300 samples"),
        ({"subset": "disease == 1"}, "does not vary"),
        ({"sites": ["cg99999999"]}, "No site is left"),
        ({"site_table": pd.DataFrame({"gene": ["A"]}, ["cg99999999"])}, "none of the sites"),
    ],
)
def test_invalid_input_raises_before_the_fit(simulated, monkeypatch, overrides, message):
    monkeypatch.setattr("jaxtca.study.ewas.fit_dataset", None)
    defaults = {
        "fractions": simulated.fractions,
        "samples": simulated.samples,
        "phenotype": "disease",
    }
    with pytest.raises(InputError, match=message):
        jaxtca.ewas(simulated.betas, **defaults | overrides)


def test_unlabeled_arrays_with_missing_values(simulated, tmp_path):
    phenotype = simulated.samples["disease"].to_numpy(float, copy=True)
    phenotype[:7] = np.nan
    fractions = simulated.fractions.to_numpy(copy=True)
    fractions[-3:] = np.nan
    study = jaxtca.ewas(simulated.betas.to_numpy(), fractions, phenotype=phenotype)
    assert (study.table["n"] == 290).all()
    assert (simulated.effects != 0).any(axis=1).to_numpy()[study.table["hit"]].mean() > 0.8
    jaxtca.report.ewas_report(study, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert sorted(note.item_count for note in study.notes if note.sample_ids) == [3, 3, 7]
    assert "3 samples" in page and "7 samples" in page


def test_absent_cell_type_is_excluded(simulated):
    absent_profile = np.random.default_rng(0).random(250)
    reference = simulated.mu.assign(Eos=absent_profile)
    # Subtracting that type's profile gives it a negative slope in every sample.
    betas = (1.05 * simulated.betas).sub(0.05 * absent_profile, axis=0)
    study = jaxtca.ewas(
        betas, samples=simulated.samples, phenotype="disease", reference=reference, **COVARIATES
    )
    assert study.cell_types == list(simulated.fractions)
    (diagnostic,) = [note for note in study.notes if note.code == "cell_types_absent"]
    assert "'Eos'" in diagnostic


def test_exclusion_equals_removal_from_the_inputs(simulated, site_table):
    betas, sheet = simulated.betas, simulated.samples
    shared_options = {"fractions": simulated.fractions, "phenotype": "disease", **COVARIATES}
    study = jaxtca.ewas(
        betas,
        samples=sheet,
        subset="sex == 'F'",
        site_table=site_table,
        exclude_chromosomes=["X", "Y"],
        exclude_sites=betas.index[:10],
        sites=betas.index[::2],
        **shared_options,
    )
    kept_betas = betas[site_table["chr"] != "chrX"].drop(betas.index[:10], errors="ignore")
    expected = jaxtca.ewas(kept_betas, samples=sheet[sheet["sex"] == "F"], **shared_options).table
    assert list(study.model.mu.index) == list(kept_betas.index)
    expected = expected[expected.index.isin(betas.index[::2])]
    pd.testing.assert_series_equal(study.table["p_any"], expected["p_any"], rtol=1e-3)
    assert list(study.table["position"]) == list(site_table["pos"][expected.index])


def spy_on(monkeypatch, owner, name):
    """Replace a function by one that also records its calls, and return that."""
    spy = mock.create_autospec(getattr(owner, name), side_effect=getattr(owner, name))
    monkeypatch.setattr(owner, name, spy)
    return spy


@pytest.mark.parametrize("estimates_fractions", [False, True])
def test_each_input_is_opened_aligned_and_validated_once(
    simulated, site_table, tmp_path, monkeypatch, estimates_fractions
):
    monkeypatch.chdir(tmp_path)
    simulated.betas.to_parquet("betas.parquet")
    simulated.fractions.to_csv("fractions.csv")
    simulated.samples.to_csv("samples.csv")
    options = {"fractions": "fractions.csv"}
    expected_tables = ["fractions", "sample sheet"]
    if estimates_fractions:
        reference = simulated.mu + 50 * simulated.age_effects
        options = {"reference": reference, "refactor_components": 1}
        expected_tables = ["sample sheet", "covariates"]  # the covariates are the components
    opened = spy_on(monkeypatch, matrix_reader, "_open_source")
    parsed = spy_on(monkeypatch, table_reader, "read_raw_table")
    aligned = spy_on(monkeypatch, alignment._TableSource, "align_frame")
    validated = spy_on(monkeypatch, dataset_module, "validate_value_range")

    study = jaxtca.ewas(
        "betas.parquet",
        samples="samples.csv",
        phenotype="disease",
        site_table=site_table,
        **options | COVARIATES,
    )
    study.save("out")
    assert opened.call_count == 1
    parsed_files = [call.args[0].path.name for call in parsed.call_args_list]
    assert parsed_files == ["fractions.csv"] * (not estimates_fractions) + ["samples.csv"]
    assert [call.args[0].name for call in aligned.call_args_list] == expected_tables
    assert validated.call_count == 1


def list_failed_samples(notes):
    return [name for note in notes if note.code == "samples_failed" for name in note.sample_ids]


def test_sample_qc_ignores_excluded_samples_and_sites(simulated):
    betas, sample_ids = simulated.betas.copy(), simulated.betas.columns
    # Among all samples, the constant ones are a subgroup. In the subset, one of them has failed.
    betas.iloc[:, :100] = 0.5
    # This sample is on another scale only at the excluded sites.
    betas.iloc[:100, -1] *= 100
    study = jaxtca.ewas(
        betas,
        simulated.fractions,
        simulated.samples,
        phenotype="disease",
        subset=sample_ids[99:],
        exclude_sites=betas.index[:100],
    )
    assert list_failed_samples(study.notes) == [sample_ids[99]]
    assert list(study.groups.index) == list(sample_ids[100:])


def test_sample_qc_before_the_tests_matches_associate(simulated):
    """Two samples of another tissue pass QC together, but one of them lacks a covariate."""
    betas, sheet = simulated.betas.copy(), simulated.samples.astype({"age": float})
    betas.iloc[:, 0] = betas.iloc[:, 1] = np.random.default_rng(0).random(250, np.float32)
    sheet.loc[sheet.index[0], "age"] = np.nan
    study = jaxtca.ewas(betas, simulated.fractions, sheet, phenotype="disease", **COVARIATES)
    assert list_failed_samples(study.model.notes) == []
    assert list_failed_samples(study.notes) == [sheet.index[1]]
    expected = jaxtca.associate(study.model, betas, "disease")
    pd.testing.assert_series_equal(study.table["p_any"], expected["p_any"])


def test_phenotype_list_with_an_interaction(simulated, tmp_path, monkeypatch):
    betas, sheet = simulated.betas.astype(float), simulated.samples
    betas.iloc[0], betas.iloc[1] = 0.5, np.nan
    null_sites = betas.index[2:][(simulated.effects[2:] == 0).all(axis=1)][:10]
    betas.loc[null_sites] += 0.1 * sheet["disease"] * (sheet["sex"] == "M")
    monkeypatch.chdir(tmp_path)
    for name, table in {"b": betas, "w": simulated.fractions, "s": sheet}.items():
        table.to_parquet(f"{name}.parquet")
    command = (
        "ewas b.parquet --fractions w.parquet --samples s.parquet --out out --cell-covariates age "
        "--phenotype disease:sex --phenotype smoking --reference-level former "
        "--global-covariates sex+plate+smoking"
    )
    assert main(command.split()) == 0
    overview = pd.read_csv("out/phenotypes.csv", index_col="phenotype")
    assert overview["folder"].to_dict() == {"disease:sex": "disease_sex", "smoking": "smoking"}
    hits = pd.read_csv("out/disease_sex/hits.csv", index_col="site")
    assert len(hits.index.intersection(null_sites)) >= 9 and len(hits) <= 12
    assert "effect_Neu[never]" in pd.read_parquet("out/smoking/associations.parquet")
    assert "disease" not in jaxtca.load("out/smoking/model").samples


def test_one_cell_type_with_a_hidden_batch(simulated, tmp_path):
    rng, sheet = np.random.default_rng(0), simulated.samples
    batch = rng.random(300) < 0.3 + 0.3 * sheet["disease"].to_numpy()
    values = rng.normal(0.5, 0.02, (250, 300)) + np.outer(rng.normal(0, 0.02, 250), batch)
    values[:10] += 0.03 * sheet["disease"].to_numpy()
    values[:, 1] = values[:, 0] + rng.normal(0, 0.001, 250)
    betas = pd.DataFrame(values, simulated.betas.index, sheet.index)
    sheet = sheet.assign(freezer=np.where(batch, "old", "new"))
    study = jaxtca.ewas(betas, "none", sheet, phenotype="disease")
    assert study.table["hit"][:10].all() and study.table["hit"].sum() <= 12
    assert study.factor_links.iloc[:, 0].idxmax() == "freezer"
    jaxtca.report.ewas_report(study, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "freezer 9" in page and "one cell type" in page
    assert all(" = ".join(sheet.index[:2]) in text for text in (page, repr(study)))


def test_design_effect_equals_the_number_of_copies(study):
    rows = np.repeat(study.table.index.get_indexer(study.hits().index[:1]), 20)
    table = study.table.iloc[rows].reset_index(drop=True)
    copies = ArrayMatrix(study.dataset.matrix.read(rows), table.index, study.dataset.samples)
    design_effect = estimate_design_effect(replace(study.association, table=table), copies, 0.05)
    assert design_effect == pytest.approx(20)
    assert study.table.attrs["design_effect"] < 1.5
