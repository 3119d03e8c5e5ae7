"""Cohorts that share samples are rejected or corrected for, and independent ones are pooled."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jaxtca
from jaxtca import InputError
from jaxtca.diagnostics import Diagnostics
from jaxtca.meta_analysis.fixed_effects import StandardizedScores
from jaxtca.meta_analysis.overlap import compute_variance_inflation, find_overlaps


def simulate_scores(correlation, effect_std, *, site_count=20_000, precision=1, noise_std=1):
    """Simulate two cohorts' z-scores. The second has `precision` times that of the first."""
    rng = np.random.default_rng(0)
    errors = rng.multivariate_normal([0, 0], [[1, correlation], [correlation, 1]], site_count)
    effects = rng.normal(size=site_count) * np.resize(effect_std, site_count)
    precisions = np.tile([1, precision], (site_count, 1))
    z = effects[:, None] * precisions + noise_std * errors
    return {
        name: StandardizedScores(z[:, [index]], precisions[:, [index]])
        for index, name in enumerate("ab")
    }


def find_correlation(scores, mode):
    return find_overlaps(scores, 1, mode, Diagnostics(quiet=True)).get(("a", "b"), 0)


@pytest.mark.parametrize("effect_std", [0, [0, 0, 3], 0.5, 10])
@pytest.mark.parametrize("precision", [1, 2])
def test_correlation_is_estimated_whatever_the_true_effects(effect_std, precision):
    assert not find_correlation(simulate_scores(0, effect_std, precision=precision), "auto")
    for expected in (0.25, 0.5, 0.95):
        actual = find_correlation(
            simulate_scores(expected, effect_std, precision=precision), "allow"
        )
        assert actual == pytest.approx(expected, abs=0.05)


def test_conservative_p_values_are_not_an_overlap():
    assert not find_correlation(simulate_scores(0, 0, noise_std=0.8), "auto")


def test_small_overlap_is_corrected_and_large_one_is_rejected():
    assert find_correlation(simulate_scores(0.1, 0), "auto") == pytest.approx(0.1, abs=0.02)
    for correlation, site_count in ((0.25, 3000), (0.5, 500), (1, 3), (-1, 3)):
        scores = simulate_scores(correlation, 0, site_count=site_count)
        with pytest.raises(InputError, match=r"'b' and 'a' appear to share samples"):
            find_correlation(scores, "auto")
        assert not find_correlation(scores, "none")


def test_variance_inflation_equals_the_dense_formula():
    se = np.array([1.0, 2.0, 0.5])
    correlation = np.array([[1, 0.3, 0], [0.3, 1, 0.1], [0, 0.1, 1]])
    weights = {name: np.array([error**-2, 0]) for name, error in zip("abc", se, strict=True)}
    for between_variance in (0, 0.7):
        covariance = correlation * np.outer(se, se) + between_variance * np.eye(3)
        mean_weights = 1 / covariance.diagonal()
        expected = mean_weights @ covariance @ mean_weights / mean_weights.sum()
        overlaps = {("a", "b"): 0.3, ("b", "c"): 0.1}
        actual = compute_variance_inflation(weights, overlaps, between_variance)
        np.testing.assert_allclose(actual, [expected, 1])


def test_corrected_tests_hold_their_level():
    errors = np.hstack([scores.z for scores in simulate_scores(0.5, 0).values()])
    site_ids = [f"cg{index:08d}" for index in range(len(errors))]
    tables = [pd.DataFrame({"effect": z, "se": 1, "n": 5000}, site_ids) for z in errors.T]
    result = jaxtca.meta(tables, overlap="allow")
    assert [note.code for note in result.notes] == ["cohorts_overlap"]
    np.testing.assert_allclose(result.table["se_bulk"], np.sqrt(1.5 / 2), rtol=0.01)
    for name in ("p_any", "p_heterogeneity"):
        assert stats.kstest(result.table[name], "uniform").pvalue > 1e-3


def test_same_people_with_other_covariates_are_rejected(population, studies):
    sample_ids = studies[0].groups.index
    samples = population.samples.assign(smoking=population.samples["smoking"].to_numpy()[::-1])
    reanalysis = jaxtca.ewas(
        population.betas[sample_ids],
        population.fractions,
        samples,
        phenotype="disease",
        cell_covariates="age",
        global_covariates="sex + plate + smoking",
    )
    with pytest.raises(InputError, match=r"'cohort 3' and 'cohort 1' appear to share samples"):
        jaxtca.meta([studies[0], studies[1], reanalysis])


def test_half_overlapping_studies_are_rejected_or_corrected(population, run_cohort, studies):
    overlapping = [studies[0], run_cohort(0.5)]
    is_null = (population.effects == 0).all(axis=1)
    z = [(study.table["effect_bulk"] / study.table["se_bulk"])[is_null] for study in overlapping]
    expected_ratio = 1 + z[0].corr(z[1])
    with pytest.raises(InputError, match=r"share samples.*overlap='allow'"):
        jaxtca.meta(overlapping)
    corrected, uncorrected = (jaxtca.meta(overlapping, overlap=mode) for mode in ("allow", "none"))
    for term in ("bulk", *corrected.cell_types):
        assert corrected.table[f"effect_{term}"].equals(uncorrected.table[f"effect_{term}"])
        variance_ratio = (corrected.table[f"se_{term}"] / uncorrected.table[f"se_{term}"]) ** 2
        np.testing.assert_allclose(variance_ratio, expected_ratio, atol=0.1)
    composition_ratio = corrected.composition["se"] / uncorrected.composition["se"]
    np.testing.assert_allclose(composition_ratio**2, expected_ratio, atol=0.1)
    for test in ("any", "joint", "differ"):
        inflation = [result.table.attrs["inflation"][test] for result in (corrected, uncorrected)]
        assert inflation[1] > 1.3 * inflation[0]
    with pytest.raises(InputError, match="overlap must be"):
        jaxtca.meta(overlapping, overlap=True)
