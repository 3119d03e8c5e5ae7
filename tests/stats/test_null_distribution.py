"""Empirical null distributions, and the combination of p-values."""

import numpy as np
import pytest
from scipy import stats

from jaxtca.stats.null_distribution import fit_empirical_null
from jaxtca.stats.p_value_combination import combine_p_values


@pytest.mark.parametrize(("df", "scale"), [(1, 1.3), (6, 0.8)])
def test_empirical_null_extrapolates_beyond_its_draws(df, scale):
    null = fit_empirical_null(scale * np.random.default_rng(0).chisquare(df, 1 << 20), df)
    alphas = np.array([0.5, 0.05, 1e-3, 1e-6, 1e-7])
    ratios = null.compute_p_values(scale * stats.chi2.isf(alphas, df)) / alphas
    np.testing.assert_allclose(ratios[:3], 1, atol=0.1)
    assert (np.abs(np.log(ratios)) < np.log(2)).all()


def test_combination_is_calibrated_for_correlated_tests():
    rng = np.random.default_rng(0)
    z = np.sqrt(0.7) * rng.normal(size=(500_000, 1)) + np.sqrt(0.3) * rng.normal(size=(500_000, 3))
    p_values = combine_p_values(*(2 * stats.norm.sf(np.abs(z))).T)
    assert (p_values < 1e-3).mean() == pytest.approx(1e-3, rel=0.25)


def test_combination_doubles_a_very_small_bulk_p_value():
    combined = combine_p_values(np.array([1e-200]), np.array([0.5]), np.array([1.0]))
    assert combined == pytest.approx(2e-200, abs=0)
