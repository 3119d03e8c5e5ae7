"""The shared host statistics, against SciPy and simulation."""

import numpy as np
import pytest
from scipy import optimize, stats

from jaxtca.stats.fdr import compute_q_values
from jaxtca.stats.genomic_inflation import compute_genomic_inflation
from jaxtca.stats.irls import fit_irls
from jaxtca.stats.marchenko_pastur import compute_marchenko_pastur_edge


def test_q_values_ignore_untested_sites():
    p_values = np.random.default_rng(4).random(50) ** 3
    q_values = compute_q_values(np.insert(p_values, 7, np.nan))
    assert np.isnan(q_values[7])
    np.testing.assert_allclose(np.delete(q_values, 7), stats.false_discovery_control(p_values))


@pytest.mark.parametrize("df", [1, 4])
def test_genomic_inflation_recovers_the_scale_of_the_statistics(df):
    statistics = 1.3 * stats.chi2.ppf((np.arange(101) + 0.5) / 101, df)
    p_values = np.append(stats.chi2.sf(statistics, df), np.nan)
    original = p_values.copy()
    assert compute_genomic_inflation(p_values, df) == pytest.approx(1.3)
    np.testing.assert_array_equal(p_values, original)


def test_genomic_inflation_is_nan_without_tests():
    assert np.isnan(compute_genomic_inflation(np.full(3, np.nan)))


@pytest.mark.parametrize(("site_count", "residual_df"), [(1000, 150), (150, 1000)])
def test_marchenko_pastur_edge_is_the_largest_noise_eigenvalue(site_count, residual_df):
    noise = np.random.default_rng(0).normal(0, 3, (site_count, residual_df))
    mean_eigenvalue = np.square(noise).sum() / residual_df
    expected = np.linalg.svdvals(noise)[0] ** 2 / mean_eigenvalue
    edge = compute_marchenko_pastur_edge(residual_df, site_count)
    assert edge == pytest.approx(expected, rel=0.04)


def test_irls_minimizes_the_huber_loss():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(200, 3))
    response = design @ [1, -2, 0] + rng.standard_cauchy(200)
    fit = fit_irls(design, response, lambda r: 1 / np.maximum(np.abs(r), 1), response, 50)
    expected = optimize.least_squares(
        lambda b: response - design @ b, np.zeros(3), loss="huber", ftol=1e-14
    )
    np.testing.assert_allclose(fit.coefficients, expected.x, atol=1e-5)
    np.testing.assert_allclose(fit.residuals, expected.fun, atol=1e-4)
