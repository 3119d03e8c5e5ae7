"""Other studies' tables of site, effect, standard error and n, and random effects."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxtca
from jaxtca import InputError
from jaxtca.cli import main
from jaxtca.meta_analysis.effect_table import open_effect_table
from tests.meta_analysis.conftest import COHORT_SIZE, SITE_COUNT

COLUMN_NAMES = {"effect_bulk": "effect", "se_bulk": "se", "n": "n"}


@pytest.fixture(scope="module")
def tables(studies):
    return [study.table[list(COLUMN_NAMES)].rename(columns=COLUMN_NAMES) for study in studies]


def stack_column(tables, name):
    return np.array([table[name] for table in tables], float)


def test_table_contributes_to_the_bulk_columns_only(studies, tables, pooled):
    result = jaxtca.meta({"other": tables[2], "a": studies[0], "b": studies[1]})
    assert "'case' relative to 'control'" in result.notes[0]
    for name in ("effect_bulk", "se_bulk", "cochran_q", "cohorts", "n"):
        np.testing.assert_allclose(result.table[name], pooled.table[name], rtol=1e-6)
    without_table = jaxtca.meta(studies[:2])
    names = [f"{prefix}_{term}" for prefix in ("effect", "se", "p") for term in result.cell_types]
    np.testing.assert_allclose(result.table[names], without_table.table[names], rtol=1e-9)
    assert result.table["hit"].sum() > without_table.table["hit"].sum()
    pd.testing.assert_frame_equal(result.composition, without_table.composition)

    site = result.table.index[3]
    row = result.by_cohort(site).loc[site, "other"]
    assert row["effect_bulk"] == pytest.approx(tables[2].loc[site, "effect"])
    assert row.drop(["effect_bulk", "se_bulk", "n"]).isna().all()


def test_tables_alone_are_pooled_with_student_p_values(tables):
    small_tables = [table.assign(n=12) for table in tables]
    small_tables[0].iloc[0, 0], small_tables[0].iloc[1, 1] = np.nan, 0
    table = jaxtca.meta(small_tables).table
    assert table["cohorts"].tolist() == [2, 2] + [3] * (SITE_COUNT - 2)
    effects, se = (stack_column(tables, name)[:, 2:] for name in ("effect", "se"))
    z = np.sign(effects) * stats.norm.isf(stats.t.sf(abs(effects / se), 10))
    expected = 2 * stats.norm.sf(abs((z / se).sum(0)) / np.sqrt((se**-2).sum(0)))
    np.testing.assert_allclose(table["p_any"][2:], expected, rtol=1e-6)
    np.testing.assert_allclose(table["effect_bulk"][2:], np.average(effects, 0, se**-2))


def test_random_effects_equal_dersimonian_and_laird(studies, tables):
    rng = np.random.default_rng(0)
    noise = 4 * tables[2]["se"] * rng.normal(size=SITE_COUNT)
    tables = [*tables[:2], tables[2].assign(effect=tables[2]["effect"] + noise)]
    effects, variances = stack_column(tables, "effect"), stack_column(tables, "se") ** 2
    weights = 1 / variances
    q = (weights * (effects - np.average(effects, 0, weights)) ** 2).sum(0)
    tau2 = np.maximum(q - 2, 0) / (weights.sum(0) - (weights**2).sum(0) / weights.sum(0))
    weights = 1 / (variances + tau2)
    mean, se = np.average(effects, 0, weights), weights.sum(0) ** -0.5

    cohorts = [*studies[:2], tables[2]]
    table = jaxtca.meta(cohorts, random_effects=True).table
    np.testing.assert_allclose(table["tau2"], tau2, rtol=1e-6, atol=1e-15)
    np.testing.assert_allclose(table["effect_bulk"], mean, rtol=1e-6)
    np.testing.assert_allclose(table["se_bulk"], se, rtol=1e-6)
    np.testing.assert_allclose(stats.norm.isf(table["p_bulk"] / 2), abs(mean / se), 0.1, 0.1)
    np.testing.assert_array_equal(table["p_any"], table["p_bulk"])
    assert table["hit"].sum() < jaxtca.meta(cohorts).table["hit"].sum()


def test_other_scale_or_direction_is_rejected_until_units_state_it(studies, tables, pooled):
    for unit, message in ((100, "another scale.* times"), (-1, "opposite.*'cohort 3': -1")):
        table = tables[2] * [unit, abs(unit), 1]
        with pytest.raises(InputError, match=message):
            jaxtca.meta([*studies[:2], table])
        result = jaxtca.meta([*studies[:2], table], units={"cohort 3": unit})
        np.testing.assert_allclose(result.table["effect_bulk"], pooled.table["effect_bulk"], 1e-6)
    confirmed = jaxtca.meta([*studies[:2], table], units={"cohort 3": 1})
    assert confirmed.notes[-1].code == "cohort_effects_opposite"


def test_table_of_the_same_samples_is_rejected(studies, tables):
    with pytest.raises(InputError, match="share samples"):
        jaxtca.meta([studies[0], tables[0]])


def test_invalid_tables_are_rejected(studies, tables):
    table = tables[1]
    tables_by_message = {
        "no column 'se'": table.rename(columns={"se": "sd"}),
        "'beta', 'logFC' could be 'effect'": table.rename(columns={"effect": "beta"}).assign(
            logFC=0
        ),
        "no column of site IDs": table.reset_index(drop=True),
        "se is negative": table.assign(se=table["effect"]),
        "n is less than 3": table.assign(n=1),
        "n is not a whole number": table.assign(n=3.456),
        "not numbers: 'many'": table.assign(n="many"),
        "No row": table.assign(se=0),
        "Duplicated site IDs": pd.concat([table, table[:1]]),
    }
    for message, invalid_table in tables_by_message.items():
        with pytest.raises(InputError, match=message):
            jaxtca.meta([studies[0], invalid_table])


def test_sample_counts_may_have_thousands_separators(tables):
    counts = np.resize(np.array(["1,200", "1\xa0200", "1200", None]), SITE_COUNT)
    summary = open_effect_table(tables[0].assign(n=counts), "other")
    assert summary.read(["n"])["n"][:4].tolist() == [1200, 1200, 1200, 0]


def test_command_reads_a_table_as_other_programs_save_it(studies, tables, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "matplotlib.backends.backend_agg.FigureCanvasAgg.print_png", lambda *_, **__: None
    )
    jaxtca.write_summary(studies[0], "own.parquet")
    table = tables[1].copy()
    table.loc["cg99999999"] = 0.5, 0.005, COHORT_SIZE
    saved = table.rename(columns={"effect": "Estimate", "se": "Std. Error", "n": "N"})
    text = saved.assign(Gene="A")[::-1].rename_axis("CpG").to_csv(sep=";", decimal=",")
    (tmp_path / "other.csv").write_text(f"Table S1\n\n{text}")
    assert main(["meta", "own.parquet", "other.csv", "--random-effects", "--out", "pooled"]) == 0
    actual = pd.read_parquet("pooled/associations.parquet").set_index("site")
    expected = jaxtca.meta([studies[0], table], random_effects=True).table
    np.testing.assert_allclose(actual["p_any"], expected["p_any"], rtol=1e-6)
    assert pd.read_csv("pooled/cohorts.csv")["cohort"].tolist() == ["own", "other"]
    only_in_table = actual.loc["cg99999999"]
    assert only_in_table["hit"] and only_in_table["pattern"] == "unresolved"
    assert "DerSimonian" in (tmp_path / "pooled/report.html").read_text("utf-8")
