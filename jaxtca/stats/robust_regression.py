"""Robust regression of many sites on one orthonormal design Q, by the logistic M-estimator.

With gᵢ² = 1 − leverage, the score of sample i is ψᵢ = gᵢ tanh(rᵢ / (s gᵢ)), and the fit solves
Qᵀψ = 0. Dividing by gᵢ (Schweppe's form) prevents a high-leverage outlier from masking itself.
Each site's scale s is chosen so that its scores have the kurtosis that normal noise would give.
A site with light tails is therefore fitted almost by least squares, a site with outliers has their
influence bounded as much as necessary, and the scores of all sites have similar distributions.

The iteration is one optax transformation, `scale_by_robust_newton`, written for both NumPy and JAX
arrays. Block functions run it through the shared loop with `solve_on_device`. Nuisance parameters
are estimated with `solve_on_host`, which compiles nothing.
"""

from typing import Any, NamedTuple

import numpy as np
import optax
from jaxtyping import Float

from jaxtca.linalg import Leaf
from jaxtca.optimize.loop import LossEvaluation, Solver, SolverState, init_state, minimize_loss

# The ratio of s to the sd of normal noise that gives 99% of the efficiency of least squares.
_TUNING_CONSTANT = 2.36
_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(64)
_NORMAL_SCORES = np.tanh(_NODES / _TUNING_CONSTANT)
_NORMAL_MEAN_SQUARE = float(np.average(_NORMAL_SCORES**2, weights=_WEIGHTS))
_NORMAL_KURTOSIS = float(np.average(_NORMAL_SCORES**4, weights=_WEIGHTS)) / _NORMAL_MEAN_SQUARE**2
# The ratio of the normal distribution's sd to its mean absolute deviation.
_STD_PER_MEAN_DEVIATION = float(np.sqrt(np.pi / 2))
# The largest factor by which one step changes s. Without a limit, s could converge faster than the
# coefficients and collapse to zero at a site where most values are equal.
_MAX_SCALE_CHANGE = 4.0
# Each step reduces the distance to the solution by a factor of about three.
STEP_COUNT = 4
# d log Var(estimate) / d log E ψ², given that the variance is E ψ² / (E ψ′)² and ψ′ = 1 − ψ².
VARIANCE_ELASTICITY = 1 + 2 * _NORMAL_MEAN_SQUARE / (1 - _NORMAL_MEAN_SQUARE)


class RobustProblem(NamedTuple):
    """The data of the robust regression of a block of sites.

    Attributes:
        residuals: The least-squares residuals, 0 where a value is missing.
        basis: The orthonormal design Q.
        leverage_factor: g = √(1 − leverage).
        observed: 1 for an observed value and 0 for a missing one. A single row, to be broadcast,
            if no value is missing.
        observed_count: The number of observed values.
        df: The residual degrees of freedom.
    """

    residuals: Float[Leaf, "sites n"]
    basis: Float[Leaf, "n p"]
    leverage_factor: Float[Leaf, "1 n"]
    observed: Float[Leaf, "#sites n"]
    observed_count: Float[Leaf, "#sites 1"]
    df: Float[Leaf, "#sites 1"]


class RobustScores(NamedTuple):
    """The scores ψ at one set of coefficients and scales, and their moments.

    Attributes:
        bounded_residuals: ψ / g.
        inverse_scale: 1 / s.
        mean_square: Σψ² divided by the residual degrees of freedom.
        kurtosis: The kurtosis of ψ.
    """

    bounded_residuals: Float[Leaf, "sites n"]
    inverse_scale: Float[Leaf, "sites 1"]
    mean_square: Float[Leaf, "sites 1"]
    kurtosis: Float[Leaf, "sites 1"]

    @property
    def mean_derivative(self) -> Float[Leaf, "sites 1"]:
        """E ψ′, but at least ½. Since ψ′ ≤ 1, a step then overshoots by less than it gains."""
        return self.mean_square.__array_namespace__().maximum(1 - self.mean_square, 0.5)

    @property
    def inverse_curvature(self) -> Float[Leaf, "sites 1"]:
        """s / E ψ′, which converts a sum of scores into a change of the coefficients."""
        return 1 / (self.inverse_scale * self.mean_derivative)


class RobustSolution(NamedTuple):
    """The result of the iteration.

    Attributes:
        offsets: The coordinates on Q, minus the least-squares coordinates.
        scores: The scores at those coordinates.
    """

    offsets: Float[Leaf, "sites p"]
    scores: RobustScores


class RobustFit(NamedTuple):
    """A problem with its solution, and the least-squares coordinates on Q that it started from."""

    problem: RobustProblem
    scores: RobustScores
    offsets: Float[Leaf, "sites p"]
    least_squares_coordinates: Float[Leaf, "sites p"]

    @property
    def coordinates(self) -> Float[Leaf, "sites p"]:
        """The robust coordinates on Q."""
        return self.least_squares_coordinates + self.offsets

    def compute_psi(self) -> Float[Leaf, "sites n"]:
        """Compute the score ψ of each value."""
        return self.scores.bounded_residuals * self.problem.leverage_factor

    def project_scores(self, columns: Float[Leaf, "n c"]) -> Float[Leaf, "sites c"]:
        """Compute ψᵀ `columns` for each site, without forming ψ."""
        return _project_scores(self.scores, self.problem, columns)

    def compute_relative_variances(self) -> Float[Leaf, "sites n"]:
        """Compute ψᵢ² / gᵢ² over its mean, which estimates each sample's relative variance.

        It is 1 where a value is missing.
        """
        variances = self.scores.bounded_residuals * self.scores.bounded_residuals
        variances *= 1 / self.scores.mean_square
        variances += 1 - self.problem.observed
        return variances


def scale_by_robust_newton(problem: RobustProblem) -> optax.GradientTransformationExtraArgs:
    """Return the transformation that takes Newton's step with the expected curvature.

    The parameters are the offsets from least squares, with sites on the first axis, and must start
    at zero. The state is the `RobustScores` at the current parameters. Each update also adapts the
    scale s and evaluates the scores at the new parameters, as optax's line searches do. The next
    gradient and the final scores are therefore read from the state, at no further cost.
    """
    xp = problem.residuals.__array_namespace__()

    def init(params: Any) -> RobustScores:
        deviations = xp.abs(problem.residuals) * problem.leverage_factor
        mean_deviation = xp.sum(deviations, axis=1, keepdims=True) / problem.df
        # The constant prevents a division by zero at a constant site, whose result is discarded.
        scale = _TUNING_CONSTANT * _STD_PER_MEAN_DEVIATION * mean_deviation + 1e-30
        return _compute_scores(problem.residuals, 1 / scale, problem)

    def update(updates: Any, state: Any, params: Any = None, **_: Any) -> tuple[Any, RobustScores]:
        step = -state.inverse_curvature * updates
        # Near the solution, the kurtosis is roughly proportional to the square root of s.
        scale_change = (_NORMAL_KURTOSIS / state.kurtosis) ** 2
        scale_change = xp.clip(scale_change, 1 / _MAX_SCALE_CHANGE, _MAX_SCALE_CHANGE)
        residuals = problem.residuals - (params + step) @ problem.basis.T
        residuals *= problem.observed
        return step, _compute_scores(residuals, state.inverse_scale / scale_change, problem)

    return optax.GradientTransformationExtraArgs(init, update)


def solve_on_device(problem: RobustProblem, step_count: int = STEP_COUNT) -> RobustSolution:
    """Take `step_count` steps from least squares, inside a compiled program."""

    def evaluate_gradient(state: SolverState) -> LossEvaluation:
        return LossEvaluation(_compute_gradient(state.optimizer_state, problem))

    # All sites take all steps, so the loop does not need them on the last axis.
    solver = Solver(scale_by_robust_newton(problem))
    state = init_state(solver, _create_zero_offsets(problem))
    state = minimize_loss(solver, evaluate_gradient, state, step_count)
    return RobustSolution(state.parameters, state.optimizer_state)


def solve_on_host(problem: RobustProblem, step_count: int = STEP_COUNT) -> RobustSolution:
    """Take the steps of `solve_on_device` in NumPy.

    The shared loop is bypassed, because `optax.apply_updates` would convert the arrays to JAX's.
    """
    transformation = scale_by_robust_newton(problem)
    offsets = _create_zero_offsets(problem)
    scores: Any = transformation.init(offsets)
    for _ in range(step_count):
        step, scores = transformation.update(_compute_gradient(scores, problem), scores, offsets)
        offsets = offsets + step
    return RobustSolution(offsets, scores)


def compute_small_sample_correction(scores: RobustScores) -> Float[Leaf, "sites 1"]:
    """Compute Var ψ′ / (E ψ′)², the correction of Huber (1981, section 7.6).

    An estimate's sd exceeds its asymptotic value by this proportion times the leverage.
    """
    return (_NORMAL_KURTOSIS - 1) * (scores.mean_square / scores.mean_derivative) ** 2


def _create_zero_offsets(problem: RobustProblem) -> Float[Leaf, "sites p"]:
    residuals = problem.residuals
    shape = len(residuals), problem.basis.shape[1]
    return residuals.__array_namespace__().zeros(shape, dtype=residuals.dtype)


def _compute_gradient(scores: RobustScores, problem: RobustProblem) -> Float[Leaf, "sites p"]:
    """Compute −Qᵀψ, the gradient of the loss s Σ gᵢ² log cosh(rᵢ / (s gᵢ))."""
    return -_project_scores(scores, problem, problem.basis)


def _compute_scores(
    residuals: Float[Leaf, "sites n"], inverse_scale: Float[Leaf, "sites 1"], problem: RobustProblem
) -> RobustScores:
    xp = residuals.__array_namespace__()
    standardized = residuals * inverse_scale
    standardized *= 1 / problem.leverage_factor
    bounded_residuals = xp.tanh(standardized)
    squares = bounded_residuals * problem.leverage_factor
    squares *= squares
    square_sum = xp.sum(squares, axis=1, keepdims=True)
    fourth_power_sum = xp.vecdot(squares, squares)[:, None] + 1e-30
    kurtosis = problem.observed_count * fourth_power_sum / (square_sum + 1e-15) ** 2
    return RobustScores(bounded_residuals, inverse_scale, square_sum / problem.df, kurtosis)


def _project_scores(
    scores: RobustScores, problem: RobustProblem, columns: Float[Leaf, "n c"]
) -> Float[Leaf, "sites c"]:
    return scores.bounded_residuals @ (problem.leverage_factor.T * columns)
