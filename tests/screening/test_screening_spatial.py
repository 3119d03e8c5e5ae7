"""The Markov prior along the genome."""

from itertools import groupby, product

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import jaxtca
from jaxtca.screening.spatial import (
    MarkovParameters,
    estimate_markov_parameters,
    estimate_normalizer,
    smooth_log_odds,
)


@pytest.mark.parametrize("site_count", [1, 2, 6, 7])
def test_smoothing_agrees_with_a_sum_over_all_hypotheses(site_count):
    rng, markov = np.random.default_rng(site_count), MarkovParameters(0.7, 0.8, 300.0)
    log_factors, distances_bp = (
        rng.normal(0, 3, site_count),
        np.array([np.inf, 5, 100, np.inf, 0, 900, 40])[:site_count],
    )
    equal = np.array(list(product([0, 1], repeat=site_count)))
    copy_probability = 0.8 * np.exp(-distances_bp / 300)
    transitions = copy_probability * (equal == np.roll(equal, 1, 1)) + (
        1 - copy_probability
    ) * np.where(equal, 0.7, 0.3)
    weights = transitions.prod(1) * np.exp(equal @ log_factors)
    np.testing.assert_allclose(
        expit(smooth_log_odds(log_factors, distances_bp, markov)), weights @ equal / weights.sum()
    )


@pytest.mark.parametrize("persistence", [0, 0.8])
def test_persistence_is_recovered(persistence):
    rng, site_count = np.random.default_rng(0), 10_000
    distances_bp = np.append(np.inf, rng.exponential(300, site_count - 1))
    is_new = rng.random(site_count) > persistence * np.exp(-distances_bp / 500)
    equal = (rng.random(site_count) < 0.8)[np.cumsum(is_new) - 1]
    log_factors = 4.5 - 3 * rng.normal(3.0 * ~equal)
    markov = estimate_markov_parameters(
        log_factors, distances_bp, MarkovParameters(0.5, 0.5, 1000.0), None
    )
    assert markov.prior_equal == pytest.approx(0.8, abs=0.02)
    probe_distances = np.array([50, 500])
    np.testing.assert_allclose(
        markov.compute_copy_probability(probe_distances),
        persistence * np.exp(-probe_distances / 500),
        atol=0.06,
    )


def test_likelihood_ratio_has_mean_1_under_h0_at_any_complexity():
    """For N(0, 1) against N(d, 1), Z is exp(−d² / 8). Uninformative sites must not form runs."""
    rng = np.random.default_rng(0)
    d = np.repeat([0.0, 1.5], [2000, 20_000])
    permuted, null = d**2 / 2 - d * rng.normal(size=(2, len(d)))
    complexity = 1 + d + rng.random(len(d))
    normalizer = estimate_normalizer(permuted, complexity)
    assert np.median(normalizer.normalizer) == pytest.approx(np.exp(-(1.5**2) / 8), abs=0.03)
    ratio = np.exp(-normalizer.compute_log_ratio(null, complexity))
    np.testing.assert_allclose([ratio[:2000].mean(), ratio[2000:].mean()], 1, atol=0.04)


def test_runs_follow_genomic_order_not_row_order(small_study, tmp_path):
    sites = pd.Index([f"cg{j}" for j in range(16)], name="site")
    values = np.tile([0.1, 0.1, 0.5, 0.5, 0.9, 0.9, 0.5, 0.5], (16, 1))
    values[[2, 3, 4, 7, 8, 9]] = small_study.groups
    betas = pd.DataFrame(values, sites)
    # The second run spans two chromosomes, and the last site has no position.
    site_table = pd.DataFrame(
        {"chromosome": ["1"] * 8 + ["2"] * 7, "position": range(10, 25)}, sites[:15]
    )
    options = {"kernels": small_study.kernels, "site_table": site_table, "spatial": True}
    result = jaxtca.screen(betas, small_study.groups, **options)
    is_site_hit = result.table["q_value"] <= 0.05
    assert is_site_hit.iloc[[2, 3, 4, 7, 8, 9]].all() and not is_site_hit.iloc[12:].any()
    hit_runs = [
        list(group)
        for (_, is_hit), group in groupby(
            sites[:15], lambda site: (site_table["chromosome"][site], is_site_hit[site])
        )
        if is_hit
    ]
    expected = [[run[0], run[-1], len(run)] for run in hit_runs if len(run) > 1]
    assert result.runs[["first_site", "last_site", "n_sites"]].to_numpy().tolist() == expected
    shuffled = jaxtca.screen(betas.sample(frac=1, random_state=0), small_study.groups, **options)
    pd.testing.assert_frame_equal(shuffled.table.loc[sites], result.table, atol=1e-4)
    jaxtca.report.screen_report(result, betas, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "2:18–" in page and page.index("Not adjusted") < page.index("What was analysed")
