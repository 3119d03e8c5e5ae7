"""The accepted and rejected inputs of `screen` and of its command."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError, Kernels
from jaxtca.cli import main


@pytest.fixture(scope="module")
def betas(small_study):
    return pd.DataFrame(small_study.values).rename(index="cg{}".format, columns="s{}".format)


@pytest.fixture(scope="module")
def labels(small_study, betas):
    return pd.Series(np.array(["case", "control"])[small_study.groups], betas.columns, name="arm")


@pytest.fixture(scope="module")
def run_screen(small_study):
    return lambda *arguments, **options: jaxtca.screen(
        *arguments, **{"kernels": small_study.kernels} | options
    )


def test_all_forms_of_groups_give_the_same_table(run_screen, betas, labels):
    expected = run_screen(betas, labels).table
    for result in (
        run_screen(betas, labels[::-1]),
        run_screen(betas.iloc[:, ::-1], labels),
        run_screen(betas, labels.to_numpy()),
        run_screen(betas, list(labels == "control")),
        run_screen(betas, pd.Categorical(labels, ["case", "unused", "control"])),
        run_screen(betas, "Arm", samples=labels.to_frame()[::-1]),
    ):
        actual = result.table.set_axis(expected.columns, axis=1)
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("missing_label", [None, np.nan, " "])
@pytest.mark.parametrize("dtype", [object, "category"])
def test_unlabeled_samples_are_excluded(run_screen, betas, labels, missing_label, dtype):
    extended_labels = pd.Series([*labels, missing_label], [*labels.index, "extra"], dtype=dtype)
    result = run_screen(betas.assign(extra=0.5), extended_labels)
    pd.testing.assert_frame_equal(result.table, run_screen(betas, labels).table)
    assert result.notes[0].sample_ids == ("extra",) and "extra" not in str(result.table.attrs)


def test_group_of_one_sample_matches_enumeration(run_screen, small_study, compute_exact_posterior):
    groups = np.array([1, 1, 0, 1, 1, 1, 1, 1])
    table = run_screen(small_study.values, groups).table
    error = (
        table["log_bayes_factor"]
        - compute_exact_posterior(small_study.values, groups, small_study.kernels)[0]
    )
    assert (error.abs() < 4 * table["mcse_log_bayes_factor"]).all()


@pytest.mark.parametrize("prior_equal", [1e-300, 1 - 1e-16])
def test_extreme_prior_gives_finite_results(run_screen, betas, labels, prior_equal):
    table = run_screen(betas, labels, prior_equal=prior_equal).table
    np.testing.assert_allclose(table["prob_equal"], prior_equal, atol=1e-9)
    np.testing.assert_allclose(table["mcse"], 0, atol=1e-9)


def test_invalid_sites_get_a_status_and_do_not_affect_others(run_screen, betas, labels):
    corrupted = betas.copy()
    corrupted.loc["cg6"] = np.nan
    corrupted.loc["cg7", labels == "case"] = np.nan
    corrupted.loc["cg8", "s1"] = np.inf
    corrupted.loc["cg1", "s1"] = -0.02
    result = run_screen(corrupted, labels)
    failed = result.table.query("status != 'ok'")
    assert failed["status"].tolist() == ["too_few_samples", "too_few_samples", "out_of_range"]
    assert failed["prob_equal"].isna().all() and result.weights.loc["cg8"].isna().all()
    expected = run_screen(betas.drop(failed.index), labels).table
    pd.testing.assert_frame_equal(result.table.drop(failed.index), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": ["a"] * 8}, "only one group"),
        ({"groups": [None] * 8}, "no group"),
        ({"groups": np.arange(8) / 3}, "8 groups"),
        ({"groups": [0, 1]}, "by position"),
        ({"groups": "arm"}, "groups='arm'.*samples"),
        ({"groups": np.zeros((8, 2))}, "one column"),
        ({"groups": ["Case", "case ", "control", "control"] * 2}, "differ in case"),
        ({"spatial": True}, "spatial=True.*site_table"),
        ({"spatial": True, "genes": {"cg1": "A"}}, "genes.*spatial=True"),
        ({"covariates": np.arange(8.0) ** 2}, "8 samples are too few"),
        ({"clusters": "person"}, "person"),
        ({"prior_equal": 1}, "prior_equal"),
        ({"tolerance": 0}, "tolerance"),
        ({"max_sweeps": 5}, "max_sweeps"),
        ({"seed": 0.5}, "seed"),
        ({"method": "em"}, "method"),
        ({"kernels": 9}, "kernels must be"),
        ({"scale": "unbounded"}, "truncated"),
        ({"genes": {"cg1": "A"}, "prior_equal": 0.5}, "genes.*prior_equal"),
        ({"genes": {"elsewhere": "A"}}, "elsewhere"),
    ],
)
def test_invalid_options_raise_and_name_the_cause(small_study, betas, labels, options, message):
    with pytest.raises(InputError, match=message):
        jaxtca.screen(betas, **{"groups": labels, "kernels": small_study.kernels} | options)


def test_invalid_matrices_raise(run_screen, betas, labels):
    with pytest.raises(InputError, match="M-values"):
        run_screen(betas * 10 - 5, labels)
    with pytest.raises(InputError, match="at least two groups"):
        run_screen(betas.mask(np.tile(labels == "case", (16, 1))), labels)
    with pytest.raises(InputError, match="at most 55,555 sites"):
        run_screen(np.full((60_000, 8), 0.5), labels.to_numpy(), method="nuts")


def test_command_writes_the_result_of_the_function(
    small_study, betas, labels, run_screen, tmp_path, capsys
):
    genes = pd.DataFrame({"gene": ["A", "B"] * 8}, betas.index)
    options = {"samples": labels, "genes": genes, "kernels": small_study.kernels.table}
    betas.to_csv(tmp_path / "betas.csv")
    command = ["screen", str(tmp_path / "betas.csv"), "--out", str(tmp_path / "out")]
    for name, table in options.items():
        table.to_csv(tmp_path / f"{name}.csv")
        command += [f"--{name}", str(tmp_path / f"{name}.csv")]
    assert main([*command, "--groups", "absent"]) == 2 and not (tmp_path / "out").exists()
    assert main([*command, "--groups", "arm", "--seed", "3"]) == 0
    assert "P0 = " in capsys.readouterr().out
    table = pd.read_parquet(tmp_path / "out/screen.parquet").set_index("site")
    expected = run_screen(betas, labels, genes=genes, seed=3)
    np.testing.assert_allclose(table["prob_equal"], expected.table["prob_equal"], atol=1e-5)
    assert pd.read_csv(tmp_path / "out/genes.csv")["gene"].tolist() == ["A", "B"]
    assert "Screen of arm" in (tmp_path / "out/report.html").read_text("utf-8")
    assert len(Kernels.load(tmp_path / "out/kernels")) == 3
    assert main([*command, "--groups", "arm"]) == 2
