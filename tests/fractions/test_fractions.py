"""`estimate_fractions`, against EpiDISH, dense solvers and simulated mixtures."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxtca
from jaxtca import InputError, estimate_fractions
from jaxtca.cli import main

METHODS = ("robust", "projection")


@pytest.fixture(scope="module")
def mixture():
    rng = np.random.default_rng(0)
    sites = [f"cg{j:08d}" for j in range(80)]
    reference = pd.DataFrame(rng.beta(0.4, 0.4, (80, 4)), sites, list("ABCD"))
    truth = pd.DataFrame(rng.dirichlet([0.5] * 4, 30), [f"s{i}" for i in range(30)], list("ABCD"))
    return reference @ truth.T + rng.normal(0, 0.02, (80, 30)), reference, truth


def fit_dense_huber(x, profiles):
    design, weights = np.column_stack([np.ones(len(x)), profiles]), np.ones(len(x))
    for _ in range(300):
        coefficients = np.linalg.lstsq(design * weights[:, None] ** 0.5, x * weights**0.5)[0]
        magnitudes = np.abs(x - design @ coefficients)
        weights = np.minimum(1, 1.345 * np.median(magnitudes) / 0.6745 / magnitudes)
    slopes = coefficients[1:].clip(0)
    return slopes / slopes.sum()


def fit_dense_projection(x, profiles):
    return minimize(
        lambda w: ((x - profiles @ w) ** 2).sum(),
        np.full(4, 0.25),
        bounds=[(0, 1)] * 4,
        constraints={"type": "eq", "fun": lambda w: w.sum() - 1},
        tol=1e-12,
    ).x


@pytest.mark.parametrize("method", METHODS)
def test_agrees_with_epidish(data, method):
    directory = data / "blood-markers"
    fractions = estimate_fractions(
        directory / "betas.csv.gz", directory / "reference.csv", method=method
    )
    expected = pd.read_csv(directory / f"expected-{method}.csv", index_col=0)
    assert list(fractions.columns) == list(expected.columns)
    np.testing.assert_allclose(fractions.loc[expected.index], expected, atol=5e-4)


@pytest.mark.parametrize(
    ("method", "fit_dense"), [("robust", fit_dense_huber), ("projection", fit_dense_projection)]
)
def test_each_sample_uses_its_observed_markers(mixture, method, fit_dense):
    betas, reference, _ = mixture
    betas = betas.mask(np.random.default_rng(1).random(betas.shape) < 0.2)
    fractions = estimate_fractions(betas, reference, method=method)
    for sample, column in betas.items():
        x = column.dropna()
        profiles = reference.loc[x.index].to_numpy()
        np.testing.assert_allclose(
            fractions.loc[sample], fit_dense(x.to_numpy(), profiles), atol=1e-4
        )
        fitted, fit = profiles @ fractions.loc[sample].to_numpy(), fractions.fit.loc[sample]
        assert fit["n_markers"] == len(x)
        assert fit["rmse"] == pytest.approx(np.sqrt(((x - fitted) ** 2).mean()), abs=1e-5)
        assert fit["correlation"] == pytest.approx(np.corrcoef(x, fitted)[0, 1], abs=1e-5)


@pytest.mark.parametrize("method", METHODS)
def test_exact_mixtures_and_pure_samples_are_recovered(mixture, method):
    _, reference, truth = mixture
    truth = truth.copy()
    truth.iloc[:4] = np.eye(4)
    fractions = estimate_fractions(reference @ truth.T, reference, method=method)
    np.testing.assert_allclose(fractions, truth, atol=1e-4)


def test_robust_regression_resists_outlying_markers(mixture):
    betas, reference, truth = mixture
    betas = betas.copy()
    betas.iloc[:8] = 1 - betas.iloc[:8].round()
    robust, projected = (estimate_fractions(betas, reference, method=m) - truth for m in METHODS)
    assert robust.abs().mean(axis=None) < 0.5 * projected.abs().mean(axis=None)


def test_result_is_invariant_to_input_order_and_type(mixture):
    betas, reference, _ = mixture
    expected = estimate_fractions(betas, reference)
    shuffled = estimate_fractions(betas.iloc[::-1, ::-1], reference.sample(frac=1, random_state=0))
    np.testing.assert_allclose(shuffled.loc[expected.index], expected, atol=1e-4)
    for arguments in ((betas.to_numpy(), reference.to_numpy()), (betas, reference.reset_index())):
        np.testing.assert_allclose(estimate_fractions(*arguments), expected, atol=1e-4)


def test_epic_v2_replicates_are_averaged(mixture):
    betas, reference, _ = mixture
    second = (betas.iloc[:20] - 0.05).add_suffix("_BC11", axis=0)
    first = betas.add_suffix("_TC21", axis=0)
    first.iloc[:20] += 0.05
    first.iloc[0, 0], second.iloc[0, 0] = np.nan, betas.iloc[0, 0]
    fractions = estimate_fractions(pd.concat([first, second]), reference)
    np.testing.assert_allclose(fractions, estimate_fractions(betas, reference), atol=1e-4)
    assert (fractions.fit["n_markers"] == 80).all()
    note = fractions.attrs["notes"][0]
    assert (note.code, note.item_count) == ("replicate_markers_averaged", 20)


@pytest.mark.parametrize("method", METHODS)
def test_an_invalid_sample_gets_a_status_and_does_not_affect_others(mixture, method):
    betas, reference, _ = mixture
    corrupted = betas.copy()
    corrupted["s0"], corrupted["s1"], corrupted["s3"] = np.nan, 0.5, 1 - betas["s3"]
    corrupted.iloc[10:, 2] = np.nan
    fractions = estimate_fractions(corrupted, reference, method=method)
    assert list(fractions.fit["status"][:3]) == ["too_few_markers", "no_fit", "too_few_markers"]
    assert fractions.iloc[:3].isna().all(axis=None)
    assert any("s3" in note.sample_ids for note in fractions.attrs["notes"])
    expected = estimate_fractions(betas, reference, method=method)
    np.testing.assert_allclose(fractions.iloc[4:], expected.iloc[4:], atol=1e-5)


def test_invalid_inputs_raise_with_the_cause(mixture):
    betas, reference, _ = mixture
    ambiguous = reference.copy()
    ambiguous.iloc[:40, 3] = ambiguous.iloc[:40, 2] + np.linspace(0, 0.01, 40)
    for arguments, pattern in [
        ((betas.iloc[:12], reference), "12 of the reference's 80 markers.*at least 20"),
        ((betas.add_prefix("x", axis=0), reference), "0 of the.*'xcg00000000'"),
        ((betas.iloc[:40], ambiguous), "discriminate 'C', 'D'"),
        ((betas, reference.assign(E=reference["A"])), "profiles of 'E'"),
        ((betas, reference * 100), "must contain betas"),
        ((betas, reference.T), "markers × cell types"),
        ((betas, reference.assign(E=["low", *[0.5] * 79])), "non-numeric.*'E'"),
        ((betas, "blood"), "'blood'.*Salas"),
        ((betas, None), "reference must be a table.*NoneType"),
    ]:
        with pytest.raises(InputError, match=pattern):
            estimate_fractions(*arguments)


def test_fractions_command_accepts_a_panel_name(offline, tmp_path):
    panel = jaxtca.datasets.panel("saliva")
    truth = pd.DataFrame([[0.7, 0.3], [0.2, 0.8]], ["007", "NA"], panel.columns)
    (panel @ truth.T).to_csv(tmp_path / "betas.csv")
    command = ["fractions", str(tmp_path / "betas.csv"), "--reference", "SALIVA"]
    command += ["--out", str(tmp_path / "w.csv"), "--fit", str(tmp_path / "fit.csv")]
    assert main(command) == 0
    fractions = pd.read_csv(tmp_path / "w.csv", dtype={"sample": str}, na_filter=False).set_index(
        "sample"
    )
    np.testing.assert_allclose(fractions.loc[truth.index, truth.columns], truth, atol=1e-4)
    assert list(pd.read_csv(tmp_path / "fit.csv")["n_markers"]) == [100, 100]
    assert main(command) == 2


def test_annotation_columns_are_excluded(mixture):
    betas, reference, _ = mixture
    rng = np.random.default_rng(2)
    annotations = {
        "gene": "TP53",
        "chromosome": rng.integers(1, 3, 80),
        "start": rng.integers(1e4, 1e8, 80),
        "F": rng.uniform(5, 50, 80),
        "p.value": rng.uniform(0, 1, 80),
        "specificity": rng.uniform(0.5, 1, 80),
    }
    fractions = estimate_fractions(betas, reference.assign(**annotations))
    pd.testing.assert_frame_equal(fractions, estimate_fractions(betas, reference))
    assert all(repr(name) in " ".join(fractions.attrs["notes"]) for name in annotations)


def test_a_cell_type_absent_from_all_samples_is_kept(mixture):
    _, reference, truth = mixture
    truth = truth.assign(D=0).div(1 - truth["D"], axis=0)
    np.testing.assert_allclose(estimate_fractions(reference @ truth.T, reference), truth, atol=1e-4)


def test_a_sample_in_percent_gets_no_fractions(mixture):
    betas, reference, _ = mixture
    fractions = estimate_fractions(betas.assign(s4=100 * betas["s4"]), reference)
    assert list(fractions.index[fractions.isna().any(axis=1)]) == ["s4"]


def test_a_reference_for_another_tissue_raises(mixture):
    betas, reference, _ = mixture
    other_tissue = 0.3 * reference + 0.7 * np.random.default_rng(1).beta(0.4, 0.4, reference.shape)
    with pytest.raises(InputError, match=r"30 of 30 samples.*allow_poor_fit=True"):
        estimate_fractions(betas, other_tissue)
    fractions = estimate_fractions(betas, other_tissue, allow_poor_fit=True)
    assert any(len(note.sample_ids) == 30 for note in fractions.attrs["notes"])


def test_a_cell_type_that_robust_regression_zeroes_is_reported(offline, data):
    betas = data / "cortex" / "pfcdata.rda"
    fractions = estimate_fractions(betas, "brain-ANOVA-3", method="robust")
    (zeroed_type,) = fractions.columns[fractions.max() == 0]
    assert repr(zeroed_type) in fractions.attrs["notes"][-1]


@pytest.mark.parametrize(
    ("case", "reference"),
    [
        ("reference-object-name", "panels.rda::blood"),
        ("epicv2-suffixes-trimmed", "reference.csv"),
    ],
)
def test_references_with_object_names_or_trimmed_suffixes(data, case, reference):
    directory = data / "awkward" / case
    fractions = estimate_fractions(directory / "betas.csv", f"{directory}/{reference}")
    truth = pd.read_csv(directory / "truth.csv", index_col=0)
    assert list(fractions.columns) == ["A", "B", "C"]
    np.testing.assert_allclose(fractions, truth, atol=0.02)


def test_a_column_of_marker_weights_is_excluded(data):
    directory = data / "awkward" / "reference-weight-column"
    betas, reference = (
        pd.read_csv(directory / f"{n}.csv", index_col=0) for n in ("betas", "reference")
    )
    expected = [fit_dense_huber(x.to_numpy(), reference[["A", "B", "C"]]) for _, x in betas.items()]
    fractions = estimate_fractions(directory / "betas.csv", directory / "reference.csv")
    np.testing.assert_allclose(fractions, expected, atol=1e-3)
