"""`Study.save` and `load_study`."""

import dataclasses
import shutil
import zipfile

import jax
import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError
from jaxtca.study import design_file
from jaxtca.study.summary import build_summary_table
from tests.reference.cases import FAILED_SAMPLE, MISSING_AGE_SAMPLE, RELEASED_FILES, make_sample_ids


@pytest.fixture(scope="module")
def directory(study, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "study"
    study.save(path, format="tsv")
    return path


@pytest.fixture(scope="module")
def directory_without_design(directory):
    path = shutil.copytree(directory, directory.with_name("legacy"))
    (path / "design").unlink()
    return path


def assert_same_tables(actual, expected, **tolerances):
    for name in ("table", "patterns", "composition"):
        pd.testing.assert_frame_equal(
            getattr(actual, name), getattr(expected, name), obj=name, **tolerances
        )
    pd.testing.assert_frame_equal(actual.hits(), expected.hits())
    pd.testing.assert_series_equal(actual.groups, expected.groups)
    np.testing.assert_allclose(actual.factors, expected.factors, atol=1e-6)
    assert (actual.name, actual.fdr) == (expected.name, expected.fdr)
    assert (actual.cell_types, actual.levels) == (expected.cell_types, expected.levels)
    assert actual.notes == expected.notes


def assert_same_leaves(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for actual_leaf, leaf in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert type(actual_leaf) is type(leaf)
        np.testing.assert_array_equal(actual_leaf, leaf, strict=True)


def test_directory_has_the_documented_files(directory):
    names = {path.name for path in directory.iterdir() if path.suffix != ".json"}
    assert names - {".jaxtca", "hidden_factors.csv"} == {
        *("associations.parquet", "associations.tsv", "hits.csv", "summary.parquet"),
        *("patterns.csv", "composition.csv", "regions.csv", "regions.bed"),
        *("report.html", "model", "design"),
    }
    with zipfile.ZipFile(directory / "design") as archive:
        assert all(name.endswith((".json", ".parquet")) for name in archive.namelist())


def test_study_round_trips(study, directory):
    loaded = jaxtca.load_study(directory)
    assert_same_tables(loaded, study)
    assert repr(loaded) == repr(study)
    assert [note.code for note in loaded.notes] == [note.code for note in study.notes]
    assert loaded.table.attrs.keys() == study.table.attrs.keys()
    assert_same_leaves(loaded.association.whitened_design, study.association.whitened_design)
    assert_same_leaves(loaded.association.effects, study.association.effects)
    assert_same_leaves(loaded.prior, study.prior)
    pd.testing.assert_frame_equal(build_summary_table(loaded), build_summary_table(study))


def test_loaded_study_needs_its_betas_to_be_saved_again(study, simulated, directory, tmp_path):
    with pytest.raises(InputError, match=r"load_study\(directory, betas\)"):
        jaxtca.load_study(directory).save(tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
    jaxtca.load_study(directory, simulated.betas.round(3)).save(tmp_path / "copy")
    assert_same_tables(jaxtca.load_study(tmp_path / "copy"), study)


def test_other_betas_raise(simulated, directory):
    betas = simulated.betas
    with pytest.raises(InputError, match="do not reproduce the saved results"):
        jaxtca.load_study(directory, betas.set_axis(betas.columns[::-1], axis=1))
    with pytest.raises(InputError, match="lack some of the samples"):
        jaxtca.load_study(directory, betas.iloc[:, 1:])


def test_several_studies_with_clusters_and_estimated_fractions_round_trip(simulated, tmp_path):
    sheet = simulated.samples.assign(chip=[f"chip{index // 6}" for index in range(300)])
    chip_effects = np.random.default_rng(0).normal(0, 0.02, (250, 50)).repeat(6, axis=1)
    studies = jaxtca.ewas(
        simulated.betas + chip_effects,
        samples=sheet,
        reference=simulated.mu + 50 * simulated.age_effects,
        phenotype=["disease", sheet["age"].rename("age/years")],
        clusters="chip",
        hidden_factors=1,
    )
    studies.save(tmp_path / "out")
    loaded = jaxtca.load_study(tmp_path / "out", simulated.betas + chip_effects)
    pd.testing.assert_frame_equal(loaded.overview(), studies.overview())
    for name, expected in studies.items():
        actual = loaded[name]
        assert_same_tables(actual, expected)
        assert actual.association.whitened_design.intercepts
        assert_same_leaves(actual.association.whitened_design, expected.association.whitened_design)
        assert str(actual.clusters) == str(expected.clusters)
        fractions, expected_fractions = actual.estimated, expected.estimated
        pd.testing.assert_frame_equal(fractions, expected_fractions)
        pd.testing.assert_frame_equal(fractions.fit, expected_fractions.fit)
    np.testing.assert_array_equal(loaded["age/years"].phenotype, sheet["age"])
    with pytest.raises(InputError, match="several phenotypes"):
        jaxtca.regions(tmp_path / "out", simulated.betas)
    with pytest.raises(InputError, match=r"several phenotypes.*age_years.*disease"):
        jaxtca.meta([tmp_path / "out"])


def test_damaged_associations_file_raises(simulated, directory, tmp_path):
    path = shutil.copytree(directory, tmp_path / "study") / "associations.parquet"
    content = path.read_bytes()
    table = pd.read_parquet(path)
    without_metadata = table.copy()
    without_metadata.attrs = {}
    truncated_contents = [content[:length] for length in (0, 3, 100, len(content) // 2, -1)]
    edited_contents = [edited.to_parquet() for edited in (table[:-1], without_metadata)]
    for damaged_content in (*truncated_contents, *edited_contents):
        path.write_bytes(damaged_content)
        with pytest.raises(InputError, match=r"associations\.parquet"):
            jaxtca.regions(path.parent, simulated.betas)


def test_directory_without_design_file_loads_its_tables(study, directory_without_design):
    loaded = jaxtca.load_study(directory_without_design)
    assert_same_tables(loaded, study, check_dtype=False, check_index_type=False)
    assert loaded.table.attrs["inflation"] == pytest.approx(study.table.attrs["inflation"])
    assert f"hits at FDR 0.05: {len(study.hits())}" in repr(loaded)
    with pytest.raises(InputError, match=r"load_study\(directory, betas\)"):
        _ = loaded.clusters


def test_directory_without_design_file_is_completed_from_its_betas(
    study, simulated, directory_without_design, tmp_path
):
    loaded = jaxtca.load_study(directory_without_design, simulated.betas)
    assert repr(loaded) == repr(study)
    for cell_type, expected in study.table.attrs["cell_types"].items():
        assert loaded.table.attrs["cell_types"][cell_type] == pytest.approx(expected, rel=1e-3)
    loaded.save(tmp_path / "migrated")
    assert repr(jaxtca.load_study(tmp_path / "migrated")) == repr(study)


def test_released_directory_loads():
    loaded = jaxtca.load_study(RELEASED_FILES / "study")
    hits = pd.read_csv(RELEASED_FILES / "study/hits.csv", index_col="site")
    assert list(loaded.hits().index) == list(hits.index)
    assert len(loaded.groups) == loaded.table["n"].max()
    excluded_ids = {make_sample_ids("a")[index] for index in (FAILED_SAMPLE, MISSING_AGE_SAMPLE)}
    assert excluded_ids <= {name for note in loaded.notes for name in note.sample_ids}


def test_existing_directory_is_replaced_only_with_overwrite(study, directory):
    with pytest.raises(InputError, match="overwrite"):
        study.save(directory)


def test_invalid_arguments_raise(study, directory, tmp_path):
    with pytest.raises(InputError, match="format must be"):
        study.save(tmp_path / "out", format="xlsx")
    for path in (tmp_path, directory / "summary.parquet"):
        with pytest.raises(InputError, match="not the whole directory"):
            jaxtca.load_study(path)


@pytest.mark.parametrize("record_type", design_file._RECORD_FORMATS)
def test_key_map_covers_every_field(record_type):
    record_class, attribute_names = design_file._RECORD_FORMATS[record_type]
    if dataclasses.is_dataclass(record_class):
        field_names = [field.name for field in dataclasses.fields(record_class)]
    else:
        field_names = record_class._fields
    assert sorted(attribute_names.values()) == sorted(field_names)


def test_text_phenotype_with_missing_values_round_trips(tmp_path):
    cohort = jaxtca.simulate(100, 120, 3)
    samples = cohort.samples.assign(sex=cohort.samples["sex"].mask(np.arange(120) < 10))
    study = jaxtca.ewas(cohort.betas, cohort.fractions, samples, phenotype="sex")
    study.save(tmp_path / "results")
    for actual in (study, jaxtca.load_study(tmp_path / "results", cohort.betas)):
        assert actual.dataset.samples.equals(samples.index[10:])
        assert actual.betas.samples.equals(samples.index)
