"""The block function of the paper's estimator, which maximises equation 17 for a given τ."""

from dataclasses import replace
from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, Int

from jaxtca.linalg import Leaf
from jaxtca.optimize import loop
from jaxtca.optimize.transformations import (
    backtrack_step,
    scale_by_false_position,
    scale_by_fisher_scoring,
)
from jaxtca.stats.status import SiteStatus, update_status
from jaxtca.tca.alternating_step import compute_alternating_step
from jaxtca.tca.mean_model import (
    FLOAT64_TOLERANCE,
    InitialFit,
    TcaBlockEstimates,
    VarianceComponents,
    WhitenedBasis,
    build_block_estimates,
    compute_initial_fit,
    project_mu_to_bounds,
)

# A lower bound on τ², as a proportion of the site's variance. The likelihood is unbounded if a
# sample's variance can reach 0.
_MIN_NOISE_PROPORTION = 1e-6
# The minimum proportion of a site's variance that the start assigns to σ², even if τ² could explain
# all of it.
_MIN_SIGNAL_PROPORTION = 0.05
# The mean need not be exact while the variances change: each iteration reduces its error tenfold.
_INEXACT_TOLERANCE = 0.1
# The conventional sample size at which a likelihood's asymptotic shape can be relied on.
_MIN_SAMPLES_PER_COEFFICIENT = 10
# The search for τ stops at a relative step below this.
_TAU_TOLERANCE = 1e-4


class MaximumLikelihoodInputs(NamedTuple):
    """The inputs that all sites share.

    Attributes:
        initial_proportions: Each cell type's proportion of the variance at the start.
    """

    basis: WhitenedBasis
    tau: Float[Leaf, ""]
    initial_proportions: Float[Leaf, " k"]
    max_iterations: Int[Leaf, ""]


class LocalMaximum(NamedTuple):
    """The result from one start.

    Attributes:
        noise_score: The derivative of the log-likelihood with respect to τ².
        needs_restart: Whether another start may reach a higher maximum.
    """

    estimates: TcaBlockEstimates
    noise_score: Float[Leaf, " sites"]
    needs_restart: Bool[Leaf, " sites"]


class _MeanUpdate(NamedTuple):
    """The shift of the coordinates before and after an iteration, and its gain and score in τ²."""

    shift_before: Float[Array, "p sites"]
    shift_after: Float[Array, "p sites"]
    gain: Float[Array, " sites"]
    noise_score: Float[Array, " sites"]


def _has_tau_converged(state: loop.SolverState) -> Array:
    return (jnp.abs(state.update) < _TAU_TOLERANCE * state.parameters)[0]


TAU_SOLVER = loop.Solver(scale_by_false_position(), stop=_has_tau_converged)


def fit_ml_block(
    values: Float[Array, "sites n"], inputs: MaximumLikelihoodInputs, _: None
) -> LocalMaximum:
    """Alternate weighted least squares with scoring steps on σ² ≥ 0, until neither improves."""
    basis = inputs.basis
    k = basis.cell_type_count
    initial = compute_initial_fit(values, basis)
    tau2 = jnp.maximum((inputs.tau / initial.scale) ** 2, _MIN_NOISE_PROPORTION)[None]
    tolerance = FLOAT64_TOLERANCE if basis.constrain_mu else _INEXACT_TOLERANCE

    def evaluate_loss(state: loop.SolverState) -> loop.LossEvaluation:
        accepted = state.optimizer_state.accepted
        shift = loop.select_per_problem(accepted, state.aux.shift_after, state.aux.shift_before).T

        def project_update(weights: Array, update: Array) -> Array:
            return project_mu_to_bounds(shift + update, weights, initial, basis) - shift

        step = compute_alternating_step(
            initial.residuals - shift @ basis.q.T,
            initial.observed,
            basis.compute_variance(VarianceComponents(jnp.concatenate([state.parameters, tau2]))),
            basis.q,
            basis.variance_design,
            basis.get_solver_limits(tolerance),
            project_update if basis.constrain_mu else None,
        )
        gradient, information = step.derivatives
        aux = _MeanUpdate(shift.T, (shift + step.update).T, step.gain, -gradient[k])
        return loop.LossEvaluation(gradient[:k], information[:k, :k], -step.log_likelihood, aux)

    mean_design = basis.variance_design.mean(0)
    signal = jnp.maximum(1 - tau2 * mean_design[k], _MIN_SIGNAL_PROPORTION)
    sigma2 = signal * (inputs.initial_proportions / mean_design[:k])[:, None]
    zero_shift = jnp.zeros_like(initial.coordinates.T)
    zeros = jnp.zeros_like(initial.scale)
    solver = _build_solver(values)
    aux = _MeanUpdate(zero_shift, zero_shift, zeros, zeros)
    state = loop.init_state(solver, sigma2, aux, done=initial.status != SiteStatus.OK.value)
    state = loop.minimize_loss(solver, evaluate_loss, state, inputs.max_iterations)

    status = update_status(initial.status, (~state.done, SiteStatus.NOT_CONVERGED))
    noise_score = state.aux.noise_score / initial.scale**2
    components = VarianceComponents(jnp.concatenate([state.optimizer_state.parameters, tau2]))
    estimates = build_block_estimates(
        replace(initial, status=status), state.aux.shift_after.T, components, basis
    )
    return LocalMaximum(estimates, noise_score, _flag_for_restart(initial))


def _build_solver(values: Float[Array, "sites n"]) -> loop.Solver:
    """Build Fisher scoring with backtracking, with tolerances for the precision of `values`."""
    if values.dtype == jnp.float32:
        gain_tolerance = 1e-6
        rounding_error = 3e-7 * values.shape[1]  # a few ulps for each sample's term
    else:
        gain_tolerance = 1e-9
        rounding_error = 1e-10

    def has_converged(state: loop.SolverState) -> Array:
        gain = state.aux.gain + state.optimizer_state.decrement
        return state.optimizer_state.accepted & (gain < gain_tolerance)

    optimizer = backtrack_step(scale_by_fisher_scoring(lower=0.0), loss_tolerance=rounding_error)
    return loop.Solver(optimizer, optax.projections.projection_non_negative, has_converged)


def _flag_for_restart(initial: InitialFit) -> Bool[Array, " sites"]:
    """Flag sites with few samples or with outliers, whose likelihood may have several maxima.

    The kurtosis of n normal values is 3, with a standard error of √(24 / n).
    """
    sample_count = initial.observed.sum(1)
    squares = initial.residuals**2
    kurtosis = sample_count * (squares**2).sum(1) / squares.sum(1) ** 2
    has_outliers = kurtosis > 3 + 2 * jnp.sqrt(24 / sample_count)
    has_few_samples = sample_count < _MIN_SAMPLES_PER_COEFFICIENT * initial.coordinates.shape[1]
    return (initial.status == SiteStatus.OK.value) & (has_few_samples | has_outliers)
