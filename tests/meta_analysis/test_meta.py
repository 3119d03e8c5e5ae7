"""`meta`, compared with dense formulas, and invariant to how the cohorts were coded."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxtca
from jaxtca import InputError
from jaxtca.cli import main
from jaxtca.io.write.tables import write_table
from jaxtca.study.summary import add_checksum, build_summary_table, open_summary
from tests.meta_analysis.conftest import COHORT_SIZE, SITE_COUNT


def assert_results_close(actual, expected, sign=1):
    """Compare two pooled results, to within the rounding error of a float32 fit."""
    for term in ("bulk", *expected.cell_types):
        expected_se = expected.table[f"se_{term}"]
        difference = sign * actual.table[f"effect_{term}"] - expected.table[f"effect_{term}"]
        assert (difference.abs() < 0.01 * expected_se).all()
        np.testing.assert_allclose(actual.table[f"se_{term}"], expected_se, rtol=0.01)
    # The permutations that calibrate a cohort's p-values depend on the order of its cell types.
    log_p_values = [np.log(result.table["p_any"]) for result in (actual, expected)]
    np.testing.assert_allclose(*log_p_values, rtol=0.05, atol=0.05)


def compute_information(study):
    return np.linalg.inv(study.association.effects.unpack_covariance(...))


def write_summary_table(table, path):
    write_table(add_checksum(table), path, overwrite=False)
    return path


def get_note(result, code):
    (note,) = (note for note in result.notes if note.code == code)
    return note


def test_estimates_equal_the_dense_formula(studies, pooled):
    information = np.array([compute_information(study) for study in studies])
    estimates = np.array([study.association.effects.estimate for study in studies], float)
    covariance = np.linalg.inv(information.sum(0))
    expected = covariance @ (information @ estimates).sum(0)
    table = pooled.table
    for h, name in enumerate(pooled.cell_types):
        np.testing.assert_allclose(table[f"effect_{name}"], expected[:, h, 0], atol=1e-12)
        np.testing.assert_allclose(table[f"se_{name}"], np.sqrt(covariance[:, h, h]), rtol=1e-9)

    effects = np.array([study.table["effect_bulk"] for study in studies], float)
    weights = np.array([study.table["se_bulk"] for study in studies], float) ** -2
    mean = np.average(effects, axis=0, weights=weights)
    q = (weights * (effects - mean) ** 2).sum(0)
    np.testing.assert_allclose(table["effect_bulk"], mean, atol=1e-14)
    np.testing.assert_allclose(table["se_bulk"], weights.sum(0) ** -0.5, rtol=1e-9)
    np.testing.assert_allclose(table["cochran_q"], q, rtol=1e-6)
    np.testing.assert_allclose(table["i2"], np.maximum(1 - 2 / q, 0), atol=1e-6)
    np.testing.assert_allclose(table["p_heterogeneity"], stats.chi2.sf(q, 2), rtol=1e-6)
    z = np.sign(effects) * stats.norm.isf([study.table["p_bulk"] / 2 for study in studies])
    stouffer_z = (np.sqrt(weights) * z).sum(0) / np.sqrt(weights.sum(0))
    np.testing.assert_allclose(table["p_bulk"], 2 * stats.norm.sf(abs(stouffer_z)), rtol=1e-6)


def test_pooling_has_more_power_than_any_cohort(population, studies, pooled):
    has_effect = (population.effects != 0).to_numpy()
    is_true_site = has_effect.any(axis=1)
    assert set(studies[0].table) < set(pooled.table)
    is_hit = pooled.table["hit"].to_numpy()
    true_hit_counts = [(study.table["hit"] & is_true_site).sum() for study in studies]
    assert (is_hit & is_true_site).sum() > max(true_hit_counts)
    assert (is_hit & ~is_true_site).sum() <= 0.15 * is_hit.sum()
    pooled_calls, *cohort_calls = (
        result.table.filter(like="called_").to_numpy() for result in (pooled, *studies)
    )
    true_call_counts = [(calls & has_effect).sum() for calls in cohort_calls]
    assert (pooled_calls & has_effect).sum() > max(true_call_counts)
    assert (pooled_calls & ~has_effect).sum() <= 0.15 * pooled_calls.sum()
    for test in ("any", "joint", "differ", "heterogeneity"):
        assert stats.kstest(pooled.table.loc[~is_true_site, f"p_{test}"], "uniform").pvalue > 1e-3


def test_single_cohort_keeps_its_results(studies):
    expected = studies[0].table
    actual = jaxtca.meta(studies[:1]).table
    for name in ("p_bulk", "p_differ", "effect_bulk", "se_bulk"):
        np.testing.assert_allclose(actual[name], expected[name], rtol=1e-5)
    assert actual["p_heterogeneity"].isna().all()


def test_repr_counts_the_cohorts(pooled):
    assert "3 cohorts" in repr(pooled)


def test_sites_and_array_versions_may_differ(population, studies, pooled, tmp_path):
    """Two cohorts lack some sites. The third has EPIC v2 IDs, and an imprecise replicate."""
    sites = population.betas.index
    first, second, third = map(build_summary_table, studies)
    replicate = third.iloc[[20]].assign(se_bulk=1.0, effect_bulk=5.0)
    third = pd.concat([replicate, third]).set_axis(
        pd.Index([f"{sites[20]}_BC11", *(sites + "_TC21")], name="site")
    )
    paths = [tmp_path / f"{name}.parquet" for name in "abc"]
    for table, path in zip((first.iloc[5:], second.iloc[:9:-1], third), paths, strict=True):
        write_summary_table(table, path)
    result = jaxtca.meta(paths)
    assert [note.code for note in result.notes] == ["sites_matched_without_suffixes"]
    table = result.table.loc[sites]
    assert table["cohorts"].tolist() == [1] * 5 + [2] * 5 + [3] * 240
    assert table["n"].tolist() == (COHORT_SIZE * table["cohorts"]).tolist()
    np.testing.assert_allclose(table["p_joint"][10:], pooled.table["p_joint"][10:], rtol=1e-8)

    by_cohort = result.by_cohort(sites[[20, 7]])
    assert by_cohort.index.tolist() == [(sites[row], name) for row in (20, 7) for name in "abc"]
    expected = [study.table["effect_bulk"].iloc[row] for row in (20, 7) for study in studies]
    expected[4] = np.nan
    np.testing.assert_allclose(by_cohort["effect_bulk"], expected)
    ax = jaxtca.plot.forest(result, sites[7], ax=Figure().subplots())
    assert [label.get_text() for label in ax.get_yticklabels()] == [*"abc", "Pooled"]


@pytest.mark.parametrize(
    ("differing_count", "stripped_count"), [(0, 0), (2, 2), (10, SITE_COUNT), (240, SITE_COUNT)]
)
def test_sites_are_pooled_if_suffixes_differ(
    studies, pooled, tmp_path, differing_count, stripped_count
):
    sites = pooled.table.index
    rows = np.arange(SITE_COUNT)
    other_ids = (sites + "_TC21").where(rows >= differing_count, sites + "_BC11")
    paths = []
    for study, site_ids in zip(studies, (sites + "_TC21", other_ids, other_ids), strict=True):
        table = build_summary_table(study).set_axis(site_ids)
        paths.append(write_summary_table(table, tmp_path / f"{len(paths)}.parquet"))
    result = jaxtca.meta(paths)
    assert list(result.table.index) == list(sites.where(rows < stripped_count, sites + "_TC21"))
    np.testing.assert_allclose(result.table["p_any"], pooled.table["p_any"])
    assert [note.item_count for note in result.notes] == [differing_count] * (differing_count > 0)


def test_genome_builds_are_not_mixed(studies, tmp_path):
    paths = []
    for study, shift, row_count in zip(studies, (0, 77, 0), (100, 250, 200), strict=True):
        positions = np.arange(SITE_COUNT) + shift
        table = build_summary_table(study).assign(chromosome="1", position=positions)
        paths.append(tmp_path / f"{row_count}.parquet")
        write_summary_table(table.iloc[:row_count], paths[-1])
    result = jaxtca.meta(paths)
    np.testing.assert_array_equal(result.table["position"].dropna(), np.arange(200))
    assert "'250'" in get_note(result, "cohort_genome_build_differs")


def test_reference_levels_are_harmonized(run_cohort, studies, pooled):
    mixed = [*studies[:2], run_cohort(2, reference_level="case")]
    with pytest.raises(InputError, match=r"'control' in 'cohort 1'.*'case' in 'cohort 3'"):
        jaxtca.meta(mixed)
    result = jaxtca.meta(mixed, reference_level="control")
    assert_results_close(result, pooled)
    np.testing.assert_allclose(result.composition["effect"], pooled.composition["effect"])
    assert_results_close(jaxtca.meta(mixed, reference_level="case"), pooled, sign=-1)


def test_phenotype_codes_and_names_are_harmonized(population, run_cohort, studies, pooled):
    codes = population.samples["disease"].map({"case": 1, "control": 3}).astype(float)
    mixed = {"a": studies[0], "b": studies[1], "c": run_cohort(2, "status", phenotype_values=codes)}
    with pytest.raises(InputError, match=r"'disease' in 'a', 'b'; 'status' in 'c'"):
        jaxtca.meta(mixed)
    with pytest.raises(InputError, match=r"only 'a' has 'control', 'case'.*'c' has '1', '3'"):
        jaxtca.meta(mixed, phenotype="disease")
    options = {"phenotype": "disease", "reference_level": "control"}
    recoded = jaxtca.meta(mixed, recode={"c": {1: "case", "3": "control"}}, **options)
    assert_results_close(recoded, pooled)
    reversed_result = jaxtca.meta(mixed, recode={"c": {3: "case", 1: "control"}}, **options)
    assert "'c'" in get_note(reversed_result, "cohort_effects_opposite")
    assert not pooled.notes


def test_positions_in_different_builds_are_not_matched(studies, tmp_path):
    positions = 1000 + 50 * np.arange(SITE_COUNT)
    site_ids = pd.Index([f"chr1:{position}" for position in positions], name="site")
    paths = []
    for study, genome in zip(studies, ("hg19", "hg19", "hg38"), strict=True):
        table = build_summary_table(study).assign(chromosome="1", position=positions)
        table.attrs["provenance"]["header"]["genome"] = genome
        paths.append(tmp_path / f"{len(paths)}.parquet")
        write_summary_table(table.set_axis(site_ids), paths[-1])
    assert jaxtca.meta(paths[:2]).table.attrs["provenance"]["options"]["genome"] == "hg19"
    for arguments, genome in ((paths, None), (paths[2:], "hg19")):
        with pytest.raises(InputError, match=r"'2' are positions in hg38.*hg19"):
            jaxtca.meta(arguments, genome=genome)


def test_units_are_harmonized(population, run_cohort):
    in_years = [run_cohort(0, "age"), run_cohort(1, "age")]
    mixed = [in_years[0], run_cohort(1, "age", phenotype_values=12 * population.samples["age"])]
    with pytest.raises(InputError, match=r"units=\{'cohort 2': 1\}"):
        jaxtca.meta(mixed)
    assert_results_close(jaxtca.meta(mixed, units={"cohort 2": 1 / 12}), jaxtca.meta(in_years))


def test_cell_types_are_renamed_and_merged(population, run_cohort, studies, pooled):
    first, second, third = population.fractions.columns
    renamed = population.fractions[[third, first, second]].rename(columns={first: "other"})
    mixed = [*studies[:2], run_cohort(2, fractions=renamed)]
    with pytest.raises(InputError, match=rf"'cohort 1' has '{first}'.*'cohort 3' has 'other'"):
        jaxtca.meta(mixed)
    assert_results_close(jaxtca.meta(mixed, merge_cell_types={first: "other"}), pooled)

    merged = jaxtca.meta(studies, merge_cell_types={"both": [second, third]})
    g = np.array([[1, 0], [0, 1], [0, 1]])
    weights = [g.T @ compute_information(study) for study in studies]
    score = sum(
        weight @ study.association.effects.estimate
        for weight, study in zip(weights, studies, strict=True)
    )
    expected = np.linalg.solve(sum(weights) @ g, score)
    np.testing.assert_allclose(merged.table["effect_both"], expected[:, 1, 0], atol=1e-12)


def test_multilevel_effects_do_not_depend_on_the_cohort_reference(run_cohort):
    first = run_cohort(0, "stage")
    expected = jaxtca.meta([first, run_cohort(1, "stage")])
    second = run_cohort(1, "stage", reference_level="late")
    actual = jaxtca.meta([first, second], reference_level="none")
    assert actual.get_effect_columns("se") == ["se_bulk[early]", "se_bulk[late]"]
    for term in ("bulk", *expected.cell_types):
        columns = expected.get_effect_columns("effect", term)
        se = expected.table[expected.get_effect_columns("se", term)].to_numpy()
        z = (actual.table[columns] - expected.table[columns]).abs() / se
        # `associate` inflates se_bulk by the largest z of a level, which depends on the reference.
        assert ((z.median() if term == "bulk" else z.max()) < 0.02).all()
    assert stats.kstest(actual.table["p_any"], "uniform").pvalue > 1e-3


def test_invalid_studies_are_rejected(studies, tmp_path):
    summary = build_summary_table(studies[0])
    write_summary_table(summary.set_axis("x" + summary.index), tmp_path / "x.parquet")
    write_table(studies[0].table, tmp_path / "table.parquet", overwrite=False)
    summary.attrs["provenance"]["version"] += 1
    write_table(summary, tmp_path / "newer.parquet", overwrite=False)
    arguments_by_message = {
        "list of studies": studies[0],
        "not a Series": [studies[0].table["n"]],
        "'cohort 3' and 'cohort 1'": [studies[0], studies[1], studies[0]],
        "shares no site": [studies[1], tmp_path / "x.parquet"],
        "not a summary": [tmp_path / "table.parquet"],
        "format version 3": [tmp_path / "newer.parquet"],
        "has no summary.parquet": [tmp_path],
    }
    for message, argument in arguments_by_message.items():
        with pytest.raises(InputError, match=message):
            jaxtca.meta(argument)
    with pytest.raises(InputError, match="recode names 'leeds'"):
        jaxtca.meta(studies, recode={"leeds": {}})


def test_summary_has_the_keys_of_format_version_2(studies, tmp_path):
    jaxtca.write_summary(studies[0], tmp_path / "a.parquet")
    provenance = pd.read_parquet(tmp_path / "a.parquet").attrs["provenance"]
    assert provenance["version"] == 2
    assert list(provenance["header"]) == [
        *("coding", "cell_types", "samples", "df", "bounded", "adjusted_for", "inflation"),
        *("design_effect", "likeness", "fraction_effects", "fraction_errors"),
        *("genome", "estimand", "alternatives"),
    ]
    assert list(provenance["header"]["coding"]) == ["name", "reference", "columns", "codes", "sd"]
    actual = open_summary(tmp_path / "a.parquet").read_effects()
    for actual_array, expected_array in zip(actual, studies[0].association.effects, strict=True):
        np.testing.assert_array_equal(actual_array, expected_array)


def test_summary_contains_no_sample_id(population, run_cohort, tmp_path):
    sample_ids = population.samples.index
    with_missing = population.samples["disease"].mask(sample_ids == sample_ids[7])
    study = run_cohort(0, phenotype_values=with_missing)
    assert any(sample_ids[7] in note.sample_ids for note in study.notes)
    jaxtca.write_summary(study, tmp_path / "a.parquet")
    table = pd.read_parquet(tmp_path / "a.parquet")
    text = table.to_csv() + repr(table.attrs)
    assert not [sample_id for sample_id in sample_ids if sample_id in text]
    assert len(table) == SITE_COUNT and table.shape[1] < 20
    assert len(repr(table.attrs)) < 2000


def test_command_writes_the_pooled_table_and_report(studies, pooled, tmp_path, capsys):
    names = ["<b>", "$x$", "c"]
    paths = [str(tmp_path / f"{name}.parquet") for name in names]
    for study, path in zip(studies, paths, strict=True):
        jaxtca.write_summary(study, path)
    output_directory = tmp_path / "pooled"
    recode_flags = [f"--recode={name}:case=ill" for name in names]
    assert main(["meta", *paths, *recode_flags[:2], "--out", str(output_directory)]) == 2
    assert "--recode" in capsys.readouterr().err
    assert main(["meta", *paths, *recode_flags, "--out", str(output_directory)]) == 0
    table = pd.read_parquet(output_directory / "associations.parquet").set_index("site")
    np.testing.assert_allclose(table["p_any"], pooled.table["p_any"])
    report = (output_directory / "report.html").read_text("utf-8")
    assert report.count("Forest plot: ") == 18
    assert "&lt;b&gt;" in report and "<b>" not in report
