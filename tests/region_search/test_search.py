"""The search for regions, on scores whose null distribution is known exactly."""

import numpy as np
import pytest

from jaxtca.linalg.dense import normalize_rows
from jaxtca.region_search.peaks import sample_windows, simulate_peaks
from jaxtca.region_search.search import search_regions
from jaxtca.region_search.windows import (
    MAX_WINDOW_SIZE,
    RSquaredNull,
    SiteWindows,
    compute_window_variances,
    count_windows,
    find_runs,
)

SAMPLE_COUNT = 60
SINGLE_COLUMN_NULL = RSquaredNull(1, SAMPLE_COUNT - 1)


def simulate_scores(run_sizes, correlation, rng):
    """Return unit-length scores that are equicorrelated within each run, and the runs."""
    run_indices = np.repeat(np.arange(len(run_sizes)), run_sizes)
    run_factors = rng.normal(size=(len(run_sizes), SAMPLE_COUNT))[run_indices]
    noise = rng.normal(size=(len(run_indices), SAMPLE_COUNT))
    u = normalize_rows(np.sqrt(correlation) * run_factors + np.sqrt(1 - correlation) * noise)
    return u.astype(np.float32), find_runs(run_indices, np.arange(len(run_indices)), 500)


def enumerate_windows(runs):
    bounds = [
        (start, stop)
        for start, run_stop in enumerate(runs.stop)
        for stop in range(start + 2, min(start + MAX_WINDOW_SIZE, run_stop) + 1)
    ]
    return SiteWindows(*np.array(bounds).T)


def run_search(r, u, runs):
    return search_regions(
        r[:, None],
        runs,
        lambda _: u.__getitem__,
        SINGLE_COLUMN_NULL,
        sample_count=SAMPLE_COUNT,
        fwer=0.05,
        seed=0,
    )


def find_region_bounds(r, u, runs):
    return list(zip(*run_search(r, u, runs).regions, strict=True))


def test_runs_end_at_max_gap_and_at_chromosomes():
    runs = find_runs(np.array([0, 0, 0, 0, 1, 1]), np.array([1, 501, 1002, 1003, 1004, 1010]), 500)
    assert runs.start.tolist() == [0, 0, 2, 2, 4, 4]
    assert runs.stop.tolist() == [2, 2, 4, 4, 6, 6]


@pytest.mark.parametrize("sample_count", [SAMPLE_COUNT, 10**5], ids=["one chunk", "many chunks"])
def test_window_variances_equal_the_dense_sum(sample_count):
    rng = np.random.default_rng(0)
    u, runs = simulate_scores([1, 3, 70, 2, 25], 0.3, rng)
    windows = enumerate_windows(runs)
    assert len(windows.start) == count_windows(runs).sum()
    windows = windows.select_windows(rng.random(len(windows.start)) < 0.02)
    expected = [(u[span].sum(0, dtype=float) ** 2).sum() for span in windows.iter_slices()]
    actual = compute_window_variances(windows, u.__getitem__, len(u), sample_count)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize(("correlation", "column_count"), [(0, 1), (0.7, 1), (0.3, 2)])
def test_familywise_error_rate_matches_alpha(correlation, column_count):
    """Test the best window of 4,000 random phenotypes. Bonferroni's rate would be far lower."""
    rng = np.random.default_rng(1)
    u, runs = simulate_scores(rng.integers(1, 16, 40), correlation, rng)
    null = RSquaredNull(column_count, SAMPLE_COUNT - column_count)
    peaks = simulate_peaks(sample_windows(runs, rng), u.__getitem__, null, rng)
    window_scores = normalize_rows(enumerate_windows(runs).sum_values(u)).astype(np.float32)
    phenotypes = np.linalg.qr(rng.normal(size=(4000, SAMPLE_COUNT, column_count)))[0]
    phenotypes = phenotypes.astype(np.float32)
    r_squared = sum((window_scores @ phenotypes[:, :, j].T) ** 2 for j in range(column_count))
    min_p_values = null.compute_p_value(r_squared.max(axis=0).astype(float))
    assert 0.038 < (peaks.compute_expected_count(min_p_values) <= 0.05).mean() < 0.06


def test_adjacent_windows_merge_only_within_a_run_and_direction():
    u, runs = simulate_scores([80, 10], 0, np.random.default_rng(2))
    r = np.zeros(len(u))
    r[5:55] = 0.35
    r[55:60] = -0.35
    r[75:85] = 0.35  # spans the boundary between the runs
    assert find_region_bounds(r, u, runs) == [(5, 55), (55, 60), (75, 80), (80, 85)]


def test_single_significant_site_is_not_a_region():
    u, runs = simulate_scores([10, 10], 0, np.random.default_rng(3))
    r = np.zeros(len(u))
    r[4] = 0.95
    assert not find_region_bounds(r, u, runs)
    r[5] = 0.5
    assert find_region_bounds(r, u, runs) == [(4, 6)]


def test_neighbor_that_is_nominal_by_chance_does_not_make_a_region():
    u, runs = simulate_scores([3] * 20, 0, np.random.default_rng(3))
    r = np.tile([0, 0.95, 0], 20)
    r[0] = 0.28  # p = 0.03; one null site in twenty is nominally significant
    assert not find_region_bounds(r, u, runs)


def test_identical_sites_have_the_p_value_of_one_site():
    u, runs = simulate_scores([5] * 20, 1, np.random.default_rng(4))
    r = np.zeros(len(u))
    r[:5] = 0.3  # p = 0.02 at each, which would combine to 1e-9 if they were independent
    assert not find_region_bounds(r, u, runs)
    r[:5] = 0.6
    result = run_search(r, u, runs)
    expected = SINGLE_COLUMN_NULL.compute_p_value(np.array([0.36]))
    np.testing.assert_allclose(result.p_values, expected, rtol=1e-3)
    np.testing.assert_allclose(result.se_ratios, 1, rtol=1e-5)
