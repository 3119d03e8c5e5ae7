"""The direct and the total effect are saved, and are pooled separately."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca.cli import main
from jaxtca.io.write.tables import write_table
from jaxtca.study.summary import build_summary_table, open_summary
from tests.meta_analysis.conftest import COHORT_SIZE, SITE_COUNT
from tests.reference.cases import RELEASED_FILES


@pytest.fixture(scope="module")
def responses(population):
    """Return three studies of an effect that varies between cases. Only the last lacks chips."""
    rng = np.random.default_rng(1)
    samples = population.samples.rename(columns={"plate": "center"})  # not a technical record
    doses = (samples["disease"] == "case") * rng.exponential(size=len(samples))
    effects = (np.arange(SITE_COUNT) % 3 == 0) * rng.choice([-0.015, 0.015], SITE_COUNT)
    betas = (population.betas + np.outer(effects, doses)).clip(0, 1)
    with_chips = samples.assign(chip=[f"chip{index // 12}" for index in range(len(samples))])
    return [
        jaxtca.ewas(
            betas.iloc[:, index * COHORT_SIZE : (index + 1) * COHORT_SIZE],
            population.fractions,
            sheet,
            phenotype="disease",
            cell_covariates="age",
            global_covariates="sex + center + smoking",
        )
        for index, sheet in enumerate((with_chips, with_chips, samples))
    ]


def compute_mean_effect(studies, selection):
    tables = [study.association.alternatives.get(selection, study).table for study in studies]
    effects, se = (
        np.array([table[name] for table in tables], float) for name in ("effect_bulk", "se_bulk")
    )
    return np.average(effects, 0, se**-2)


def test_total_effects_are_pooled_if_every_cohort_reports_them(responses):
    studies = responses[:2]
    assert [list(study.association.alternatives) for study in studies] == [["direct"]] * 2
    result = jaxtca.meta(studies)
    table = result.table
    assert not result.notes
    np.testing.assert_allclose(table["effect_bulk"], compute_mean_effect(studies, "total"))
    np.testing.assert_array_equal(table["q_total"], table["q_any"])
    assert table["factor_dependent"].equals(table["hit"] & (table["q_direct"] > 0.05))
    assert table["factor_dependent"][::3].mean() > 0.5


def test_total_effect_is_not_pooled_with_a_direct_one(responses):
    studies = responses[1:]
    assert list(studies[1].association.alternatives) == ["total"]
    result = jaxtca.meta(studies)
    table = result.table
    assert [note.code for note in result.notes] == ["cohort_estimands_differ"]
    np.testing.assert_allclose(table["effect_bulk"], compute_mean_effect(studies, "direct"))
    np.testing.assert_array_equal(table["q_direct"], table["q_any"])
    assert (table["hit"] | table["factor_dependent"])[::3].mean() > 0.9
    site = table.index[0]
    expected = [compute_mean_effect([study], "direct")[0] for study in studies]
    np.testing.assert_allclose(result.by_cohort(site)["effect_bulk"], expected)


def test_columns_equal_q_any_without_such_factors(pooled):
    for name in ("q_direct", "q_total"):
        np.testing.assert_array_equal(pooled.table[name], pooled.table["q_any"])
    assert not pooled.table["factor_dependent"].any()


def test_version_1_with_hidden_factors_is_a_direct_effect(responses, tmp_path):
    assert open_summary(RELEASED_FILES / "study").header.estimand == "direct"
    table = build_summary_table(responses[2])
    provenance = table.attrs["provenance"]
    provenance["columns"] = [name for name in table if not name.startswith("total_")]
    provenance["version"] = 1
    del provenance["checksum"]
    for key in ("genome", "estimand", "alternatives"):
        del provenance["header"][key]
    write_table(table[provenance["columns"]], tmp_path / "old.parquet", overwrite=False)
    result = jaxtca.meta([responses[1], tmp_path / "old.parquet"])
    assert result.notes[-1].code == "cohorts_without_total_effect"
    np.testing.assert_allclose(result.table["q_any"], jaxtca.meta(responses[1:]).table["q_any"])
    np.testing.assert_allclose(result.table["q_total"], jaxtca.meta(responses[1:2]).table["q_any"])


def test_saved_studies_keep_both_effects(responses, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "matplotlib.backends.backend_agg.FigureCanvasAgg.print_png", lambda *_, **__: None
    )
    responses[1].save("a")
    jaxtca.write_summary(responses[2], "b.parquet")
    actual, expected = map(build_summary_table, (jaxtca.load_study("a"), responses[1]))
    assert actual.attrs["provenance"]["checksum"] == expected.attrs["provenance"]["checksum"]

    assert main(["meta", "a", "b.parquet", "--out", "pooled"]) == 0
    table = jaxtca.meta(responses[1:]).table
    listed = pd.read_csv("pooled/hits.csv", index_col="site")
    assert set(listed.index) == set(table.index[table["hit"] | table["factor_dependent"]])
    report = (tmp_path / "pooled/report.html").read_text("utf-8")
    assert f"{table['factor_dependent'].sum()} outside them" in report
