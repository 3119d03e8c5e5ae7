"""Neighbouring sites that share their pattern."""

from itertools import product

import numpy as np
from scipy.special import expit

from jaxtca.cell_type_calls.bayes_factors import fit_patterns
from jaxtca.cell_type_calls.neighbor_model import (
    NeighborChain,
    NeighborWindows,
    pool_neighbor_evidence,
)
from jaxtca.cell_type_calls.neighbors import SitePositions
from jaxtca.engine import Engine
from tests.cell_type_calls.simulated_effects import count_calls, run_calls, simulate_effects

SINGLE_TYPES = np.eye(6)
DIRECTIONS = SINGLE_TYPES[:2]
PROPORTIONS = np.array([0.5, 0.3, 0.2])
LOG_ODDS = np.float64(-3)


def build_positions(error_correlation, site_count=2000):
    """Put each five consecutive sites in one run."""

    def compute_lag_correlations(sites, lag_count):
        return np.full((len(sites), lag_count), error_correlation)

    rows = np.arange(site_count)
    return SitePositions(rows, np.where(rows % 5, 50, np.inf), compute_lag_correlations)


def pool_window(effects, rows, persistence, pattern_sharing, correlation):
    """Pool one window. Also return its sites' own log Bayes factors."""
    engine = Engine("float64")
    covariance, estimates = effects.packed_covariance[rows], effects.estimate[rows]
    chain = NeighborChain(DIRECTIONS, PROPORTIONS, LOG_ODDS, np.float64(pattern_sharing))
    windows = NeighborWindows(
        estimates[None], covariance[None, 1:], persistence[None], correlation[None]
    )
    pooled = engine.call(pool_neighbor_evidence, covariance[:1], chain, windows)
    fits = engine.call(fit_patterns, covariance, DIRECTIONS, estimates)
    return pooled.log_bayes_factors[0], fits.log_bayes_factors


def test_pooled_bayes_factors_equal_the_sum_over_all_paths():
    effects = simulate_effects(SINGLE_TYPES[[0, 0, 1, 0]], site_count=5, z_range=(2, 4))[0]
    persistence = np.array([[0.9, 0.5], [0.7, 0.6]])
    actual, log_factors = pool_window(effects, [2, 1, 0, 3, 4], persistence, 0.8, np.eye(5))

    # State 0 is no effect. The sites are in genome order.
    prior = np.append(expit(-LOG_ODDS), expit(LOG_ODDS) * PROPORTIONS)
    copy = np.eye(4)
    copy[1:, 1:] = 0.8 * np.eye(3) + 0.2 * PROPORTIONS
    transitions = [weight * copy + (1 - weight) * prior for weight in (0.5, 0.9, 0.7, 0.6)]
    likelihood = np.exp(np.pad(log_factors[[2, 1, 0, 3, 4]], ((0, 0), (1, 0))))
    posterior = np.zeros(4)
    for path in product(range(4), repeat=5):
        steps = [matrix[path[j], path[j + 1]] for j, matrix in enumerate(transitions)]
        posterior[path[2]] += prior[path[0]] * np.prod(steps) * likelihood[range(5), path].prod()
    ratios = posterior / prior
    np.testing.assert_allclose(actual, np.log(ratios[1:] / ratios[0]), atol=1e-8)


def test_identical_neighbors_add_no_evidence():
    effects = simulate_effects(SINGLE_TYPES[:1], site_count=5, z_range=(6, 7))[0]
    persistence = np.full((2, 2), 1 - 1e-9)
    actual, log_factors = pool_window(effects, [0] * 5, persistence, 1, np.ones((5, 5)))
    np.testing.assert_allclose(np.diff(actual), np.diff(log_factors[0]), atol=1e-3)


def test_runs_that_share_a_pattern_get_more_calls():
    shapes = SINGLE_TYPES[np.random.default_rng(1).integers(6, size=40)].repeat(5, axis=0)
    effects, is_hit, truth = simulate_effects(shapes, error_correlation=0.2)
    table, calls = run_calls(effects, is_hit, positions=build_positions(0.2))
    right_count, false_count = count_calls(table, truth)
    assert right_count > 1.3 * count_calls(run_calls(effects, is_hit)[0], truth)[0]
    assert false_count <= 0.075 * (right_count + false_count)
    assert calls.sharing.pattern > 0.8


def test_correlated_errors_are_not_taken_for_a_shared_pattern():
    shapes = SINGLE_TYPES[np.random.default_rng(1).integers(6, size=200)]
    effects, is_hit, truth = simulate_effects(shapes, error_correlation=0.7)
    table, calls = run_calls(effects, is_hit, positions=build_positions(0.7))
    right_count, false_count = count_calls(table, truth)
    assert right_count > 0.9 * count_calls(run_calls(effects, is_hit)[0], truth)[0]
    assert false_count <= 0.075 * (right_count + false_count)
    assert calls.sharing.pattern < 0.2


def test_hits_outside_the_training_set_are_pooled_too(monkeypatch):
    shapes = SINGLE_TYPES[np.random.default_rng(1).integers(6, size=40)].repeat(5, axis=0)
    effects, is_hit, truth = simulate_effects(shapes)
    monkeypatch.setattr("jaxtca.cell_type_calls.calls.MAX_TRAINING_HITS", 50)
    table = run_calls(effects, is_hit, positions=build_positions(0.0))[0]
    right_count, false_count = count_calls(table, truth)
    assert right_count > 0.8 * truth[is_hit].any(axis=2).sum()
    assert false_count <= 0.075 * (right_count + false_count)
