"""The optax transformations that the solver loop runs. Problems are on the last axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import batched_identity, batched_solve, solve_box_qp
from jaxtca.optimize.loop import select_per_problem

Transformation: TypeAlias = optax.GradientTransformationExtraArgs  # noqa: UP040 (it is called)

# About 100 times float32's machine epsilon, so that the pivots of an elimination stay positive.
_DAMPING = 1e-5
# Matters only for a parameter with zero information, whose step is then 0 instead of 0 / 0.
_RIDGE = 1e-20


class BacktrackingState(NamedTuple):
    """The best point so far.

    Attributes:
        parameters: The point.
        value: Its loss.
        step: The next step to try from it.
        decrement: −gradient · step for the full step: twice the decrease that Newton's method
            predicts.
        accepted: Whether it is the point that was evaluated last.
    """

    parameters: Float[Leaf, "p problems"]
    value: Float[Leaf, " problems"]
    step: Float[Leaf, "p problems"]
    decrement: Float[Leaf, " problems"]
    accepted: Bool[Leaf, " problems"]


class FalsePositionState(NamedTuple):
    """The last point evaluated, and the last with a gradient of opposite sign (NaN if none)."""

    previous: Float[Leaf, "1 problems"]
    previous_gradient: Float[Leaf, "1 problems"]
    opposite: Float[Leaf, "1 problems"]
    opposite_gradient: Float[Leaf, "1 problems"]


def make_stateless_transformation(transform: Callable[..., Array]) -> Transformation:
    """Create the transformation whose update is `transform(updates, parameters, curvature)`."""

    def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Array, Any]:
        return transform(updates, params, extra["curvature"]), state

    return Transformation(optax.init_empty_state, update)


def scale_by_fisher_scoring(
    lower: float | None = None, damping: float = _DAMPING
) -> Transformation:
    """Turn the gradient g into the step −I⁻¹g, where I is the `curvature`, `(p, p, problems)`.

    Args:
        lower: A lower bound on the parameters. The step then minimises the quadratic model subject
            to it, because a clipped step can be an ascent direction for correlated parameters.
        damping: The relative amount by which the diagonal of I is increased.
    """

    def compute_step(gradient: Array, parameters: Array, curvature: Array) -> Array:
        identity = batched_identity(*gradient.shape)
        information = curvature * (1 + damping * identity) + _RIDGE * identity
        if lower is None:
            return -batched_solve(information, gradient[:, None])[:, 0]
        upper = jnp.full_like(parameters, jnp.inf)
        return solve_box_qp(information, gradient, lower - parameters, upper)

    return make_stateless_transformation(compute_step)


def clip_by_max_norm(max_norm: float) -> Transformation:
    """Scale each problem's step down, so that no parameter changes by more than `max_norm`."""

    def clip_step(step: Array, parameters: Array, curvature: Array) -> Array:
        return step / jnp.maximum(jnp.abs(step).max(0, keepdims=True) / max_norm, 1)

    return make_stateless_transformation(clip_step)


def scale_by_grid_linesearch(
    compute_loss: Callable[[Array], Array], step_sizes: Sequence[float]
) -> Transformation:
    """Scale each problem's step by the one of `step_sizes` that minimises `compute_loss`."""

    def scale_step(step: Array, parameters: Array, curvature: Array) -> Array:
        sizes = jnp.array(step_sizes)
        losses = jax.lax.map(lambda size: compute_loss(parameters + size * step), sizes)
        return step * sizes[jnp.nan_to_num(losses, nan=jnp.inf).argmin(0)][None]

    return make_stateless_transformation(scale_step)


def backtrack_step(inner: Transformation, loss_tolerance: float = 0.0) -> Transformation:
    """Take the steps of a stateless `inner`, halving and retrying any that increases the loss.

    An increase of up to `loss_tolerance` is accepted, to allow for rounding error.
    """

    def init(params: Any) -> BacktrackingState:
        infinite = np.full(params.shape[-1], np.inf, params.dtype)
        zero_step = np.zeros(params.shape, params.dtype)
        return BacktrackingState(
            params, infinite, zero_step, infinite, np.zeros(len(infinite), bool)
        )

    def update(
        updates: Any, state: Any, params: Any = None, **extra: Any
    ) -> tuple[Array, BacktrackingState]:
        step: Any = inner.update(updates, inner.init(params), params, **extra)[0]
        accepted = extra["value"] <= state.value + loss_tolerance
        decrement = -(updates * step).sum(0)
        if_accepted = BacktrackingState(params, extra["value"], step, decrement, accepted)
        if_rejected = state._replace(step=state.step / 2, accepted=accepted)
        best = select_per_problem(accepted, if_accepted, if_rejected)
        return best.step + (best.parameters - params), best

    return Transformation(init, update)


def scale_by_false_position() -> Transformation:
    """Find a root of the gradient in one positive parameter, without second derivatives.

    The parameter is doubled or halved until the gradient changes sign. Secant steps within that
    bracket follow, with the Illinois rule (Dowell and Jarratt 1971): the gradient of a retained
    endpoint is halved, so that both endpoints converge.
    """

    def init(params: Any) -> FalsePositionState:
        return FalsePositionState(*[np.full(params.shape, np.nan, params.dtype)] * 4)

    def update(
        updates: Any, state: Any, params: Any = None, **_: Any
    ) -> tuple[Array, FalsePositionState]:
        sign_changed = updates * state.previous_gradient < 0
        opposite = jnp.where(sign_changed, state.previous, state.opposite)
        opposite_gradient = jnp.where(
            sign_changed, state.previous_gradient, state.opposite_gradient / 2
        )
        secant_step = (opposite - params) * updates / (updates - opposite_gradient)
        bracketing_step = jnp.where(updates < 0, params, -params / 2)
        step = jnp.where(jnp.isnan(opposite), bracketing_step, secant_step)
        return step, FalsePositionState(params, updates, opposite, opposite_gradient)

    return Transformation(init, update)
