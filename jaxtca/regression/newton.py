"""Damped Newton steps within the unit ball, as an optax transformation with sites last."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Bool, Float, PyTree

from jaxtca.linalg.batched import batched_matvec, batched_transposed_matvec
from jaxtca.optimize.loop import select_per_problem
from jaxtca.regression.trust_region import compute_jacobi_eigenpairs, solve_trust_region_subproblem

# A site has converged when a step's predicted gain in log-likelihood is below this, which moves an
# effect by √(2 × 2e-4) = 0.02 standard errors. That step is still taken, and leaves a far smaller
# error.
_TOLERANCE = 2e-4
# float32 resolves a large loss less well, so the tolerance grows with it, and doubles at this one.
_LOSS_SCALE = 100
# Levenberg–Marquardt's schedule: the damping's factor, and its value after the first rejection.
_DAMPING_FACTOR = 4
_INITIAL_DAMPING = 0.5


class NewtonParameters(NamedTuple):
    """The parameters, or a gradient or an update with their structure."""

    constrained: Float[Array, "d sites"]  # confined to the unit ball
    unconstrained: Float[Array, "f sites"]


class ReducedHessian(NamedTuple):
    """The Hessian [[A, Bᵀ], [B, F]], with the unconstrained parameters' block F eliminated."""

    schur_complement: Float[Array, "d d sites"]  # A − BᵀF⁻¹B
    coupling: Float[Array, "f d sites"]  # F⁻¹B
    solved_gradient: Float[Array, "f sites"]  # F⁻¹ times the unconstrained gradient


class NewtonIterate(NamedTuple):
    """A set of parameters, with the loss and its derivatives there."""

    loss: Float[Array, " sites"]
    parameters: NewtonParameters
    gradient: NewtonParameters
    hessian: ReducedHessian


class DampedNewtonState(NamedTuple):
    """The optimiser's state.

    Attributes:
        best: The iterate with the lowest loss so far.
        damping: The Levenberg–Marquardt damping.
        accepted: Whether the last evaluated iterate became `best`.
        predicted_loss: The loss after the update, according to the quadratic model.
        converged: Whether the predicted gain is below the tolerance.
    """

    best: NewtonIterate
    damping: Float[Array, " sites"]
    accepted: Bool[Array, " sites"]
    predicted_loss: Float[Array, " sites"]
    converged: Bool[Array, " sites"]


class _NewtonProposal(NamedTuple):
    parameters: NewtonParameters
    predicted_gain: Float[Array, " sites"]  # the decrease from the best loss


def scale_by_constrained_newton() -> optax.GradientTransformationExtraArgs:
    """Create a transformation whose steps minimise a quadratic model over the unit ball.

    Its `update` takes the keywords `value` and `curvature`. A step that increases a site's loss is
    rejected and repeated with more damping, so the best loss never increases.
    """

    def init(params: NewtonParameters) -> DampedNewtonState:
        d, site_count = params.constrained.shape
        f = len(params.unconstrained)
        zeros = jnp.zeros(site_count)
        false = jnp.zeros(site_count, bool)
        hessian = ReducedHessian._make(
            jnp.zeros((*shape, site_count)) for shape in ((d, d), (f, d), (f,))
        )
        best = NewtonIterate(zeros + jnp.inf, params, params, hessian)
        return DampedNewtonState(best, zeros, false, zeros, false)

    def update(
        updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: PyTree
    ) -> tuple[NewtonParameters, DampedNewtonState]:
        current = NewtonIterate(extra_args["value"], params, updates, extra_args["curvature"])
        accepted = current.loss <= state.best.loss
        best = select_per_problem(accepted, current, state.best)
        decreased = state.damping / _DAMPING_FACTOR
        increased = state.damping * _DAMPING_FACTOR + _INITIAL_DAMPING
        damping = jnp.where(accepted, decreased, increased)

        proposal = _propose_step(best, damping)
        tolerance = _TOLERANCE * (1 + jnp.abs(best.loss) / _LOSS_SCALE)
        converged = ~(proposal.predicted_gain * (1 + damping) > tolerance)  # true for NaN too
        step = jax.tree.map(jnp.subtract, proposal.parameters, params)
        predicted_loss = best.loss - proposal.predicted_gain
        return step, DampedNewtonState(best, damping, accepted, predicted_loss, converged)

    return optax.GradientTransformationExtraArgs(init, update)


def _propose_step(best: NewtonIterate, damping: Float[Array, " sites"]) -> _NewtonProposal:
    """Minimise the damped quadratic model about the best iterate."""
    _, parameters, gradient, hessian = best
    reduced_gradient = gradient.constrained - batched_transposed_matvec(
        hessian.coupling, gradient.unconstrained
    )

    # In the eigenbasis the model is separable.
    eigenvalues, eigenvectors = compute_jacobi_eigenpairs(hessian.schur_complement)
    eigenvalues = eigenvalues + damping[None] * (jnp.abs(eigenvalues) + 1)
    rotated_start = batched_matvec(eigenvectors, parameters.constrained)
    rotated_gradient = batched_matvec(eigenvectors, reduced_gradient)
    linear_term = eigenvalues * rotated_start - rotated_gradient
    rotated_step = solve_trust_region_subproblem(eigenvalues, linear_term) - rotated_start
    constrained_step = batched_transposed_matvec(eigenvectors, rotated_step)
    constrained_gain = -(rotated_step * (rotated_gradient + eigenvalues * rotated_step / 2)).sum(0)

    # The unconstrained parameters move to their minimum given the constrained ones.
    damped_step = hessian.solved_gradient / (1 + damping[None])
    unconstrained_gain = (damped_step * gradient.unconstrained).sum(0) / 2
    coupled_step = batched_matvec(hessian.coupling, constrained_step)
    proposed = NewtonParameters(
        constrained=parameters.constrained + constrained_step,
        unconstrained=parameters.unconstrained - damped_step - coupled_step,
    )
    return _NewtonProposal(proposed, unconstrained_gain + constrained_gain)
