"""The logistic M-estimator, on the host and through the shared optax loop."""

import numpy as np
import pytest
from scipy import integrate, optimize, stats

from jaxtca.engine import Engine, tree
from jaxtca.stats.robust_regression import RobustFit, RobustProblem, solve_on_device, solve_on_host


@pytest.fixture(scope="module")
def problem():
    """Simulate heavy-tailed noise at 20 sites, with 10% of the values missing."""
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(np.column_stack([np.ones(150), rng.normal(size=(150, 3))])).Q
    values = rng.standard_t(3, (20, 150))
    observed = 1.0 * (rng.random(values.shape) > 0.1)
    residuals = np.array(
        [
            mask * (row - basis @ np.linalg.lstsq(mask[:, None] * basis, mask * row)[0])
            for row, mask in zip(values, observed, strict=True)
        ]
    )
    leverage_factor = np.sqrt(1 - np.square(basis).sum(axis=1))[None]
    observed_count = observed.sum(axis=1, keepdims=True)
    df = observed_count - basis.shape[1]
    return RobustProblem(residuals, basis, leverage_factor, observed, observed_count, df)


def test_device_takes_the_same_steps_as_host(problem):
    expected = solve_on_host(problem)
    actual = Engine("float64").call(solve_on_device, problem)
    for leaves in zip(tree.leaves(actual), tree.leaves(expected), strict=True):
        np.testing.assert_allclose(*leaves, rtol=1e-9, atol=1e-12)


def test_host_uses_only_numpy_and_keeps_float32(problem):
    solution = solve_on_host(tree.map(lambda array: array.astype(np.float32), problem))
    for leaf in tree.leaves(solution):
        assert type(leaf) is np.ndarray
        assert leaf.dtype == np.float32


def test_solution_minimizes_loss_and_has_normal_kurtosis(problem):
    offsets, scores = solve_on_host(problem, step_count=100)
    g = problem.leverage_factor[0]

    def compute_loss(trial_offsets):
        residuals = problem.observed[0] * (problem.residuals[0] - problem.basis @ trial_offsets)
        return np.sum(g**2 * np.log(np.cosh(residuals * scores.inverse_scale[0] / g)))

    expected_offsets = optimize.minimize(compute_loss, np.zeros(4), tol=1e-10).x
    np.testing.assert_allclose(offsets[0], expected_offsets, atol=1e-4)

    def compute_normal_moment(power):
        return integrate.quad(lambda z: np.tanh(z / 2.36) ** power * stats.norm.pdf(z), -10, 10)[0]

    psi = RobustFit(problem, scores, offsets, 0 * offsets).compute_psi()
    kurtosis = problem.observed_count[:, 0] * (psi**4).sum(axis=1) / (psi**2).sum(axis=1) ** 2
    expected_kurtosis = compute_normal_moment(4) / compute_normal_moment(2) ** 2
    np.testing.assert_allclose(kurtosis, expected_kurtosis, rtol=1e-3)
