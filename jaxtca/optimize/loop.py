"""The package's optimisation loop: evaluate, update, project, test for convergence.

It solves many independent problems at once, such as the sites of a block. Problems are on the last
axis of every array, and a problem that has stopped keeps its state while the others continue.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float, Int, PyTree

from jaxtca.linalg import Leaf


class LossEvaluation(NamedTuple):
    """The loss and its derivatives at one set of parameters.

    Attributes:
        gradient: Has the structure of the parameters.
        curvature: The Hessian or an approximation, in the form that the optimiser expects.
        value: The loss, if the optimiser needs it.
        aux: Auxiliary output, for the next evaluation or for the caller.
    """

    gradient: PyTree
    curvature: PyTree = None
    value: Float[Leaf, " problems"] | None = None
    aux: PyTree = None


class SolverState(NamedTuple):
    """The state of the loop between two steps.

    Attributes:
        parameters: The parameters after the last update, which have not been evaluated yet.
        update: The last update, before projection.
        optimizer_state: The state of the optax transformation.
        aux: The auxiliary output of the last evaluation.
        done: Whether each problem has stopped.
        step_count: The number of updates so far.
    """

    parameters: PyTree
    update: PyTree
    optimizer_state: PyTree
    aux: PyTree
    done: Bool[Leaf, " problems"]
    step_count: Int[Leaf, ""]


class Solver(NamedTuple):
    """An optimisation method.

    Attributes:
        optimizer: Its `update` also receives the keywords `curvature`, `value` and `aux`.
        project: Projects updated parameters onto the feasible set.
        stop: Returns which problems are done after an update. Without it, the loop takes
            `max_steps` steps.
    """

    optimizer: optax.GradientTransformationExtraArgs
    project: Callable[[PyTree], PyTree] | None = None
    stop: Callable[[SolverState], Bool[Array, " problems"]] | None = None


def init_state(
    solver: Solver,
    parameters: PyTree,
    aux: PyTree = None,
    done: Bool[Leaf, " problems"] | None = None,
) -> SolverState:
    """Create the state before the first step. `aux` must have the shapes that evaluations give."""
    problem_count = jax.tree.leaves(parameters)[0].shape[-1]
    return SolverState(
        parameters=parameters,
        update=jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), parameters),
        optimizer_state=solver.optimizer.init(parameters),
        aux=aux,
        done=np.zeros(problem_count, bool) if done is None else done,
        step_count=np.zeros((), np.int32),
    )


def apply_step(solver: Solver, state: SolverState, evaluation: LossEvaluation) -> SolverState:
    """Update, project and test for convergence, given the `evaluation` at `state.parameters`."""
    update, optimizer_state = solver.optimizer.update(
        evaluation.gradient,
        state.optimizer_state,
        state.parameters,
        curvature=evaluation.curvature,
        value=evaluation.value,
        aux=evaluation.aux,
    )
    parameters = optax.apply_updates(state.parameters, update)
    if solver.project is not None:
        parameters = solver.project(parameters)
    updated = SolverState(
        parameters, update, optimizer_state, evaluation.aux, state.done, state.step_count + 1
    )
    if solver.stop is None:
        return updated
    return select_per_problem(state.done, state, updated._replace(done=solver.stop(updated)))


def minimize_loss(
    solver: Solver,
    evaluate: Callable[[SolverState], LossEvaluation],
    state: SolverState,
    max_steps: int | Array,
) -> SolverState:
    """Iterate inside a compiled program, until all problems are done or `max_steps` is reached."""
    return jax.lax.while_loop(
        lambda state: _should_continue(state, max_steps),
        lambda state: apply_step(solver, state, evaluate(state)),
        state,
    )


def minimize_on_host(
    solver: Solver,
    evaluate: Callable[[SolverState], LossEvaluation],
    state: SolverState,
    max_steps: int,
    call: Callable[..., SolverState],
) -> SolverState:
    """Iterate as `minimize_loss` does, in a Python loop, so that `evaluate` can run a whole pass.

    `call` runs `apply_step`, and is normally `Engine.call`. Define `solver` at module level, so
    that its step is compiled only once.
    """
    while _should_continue(state, max_steps):
        state = call(apply_step, solver, state, evaluate(state))
    return state


def select_per_problem(mask: Bool[Array, " problems"], on_true: PyTree, on_false: PyTree) -> PyTree:
    """Select between two pytrees for each problem. Scalar leaves are taken from `on_false`."""

    def select_leaf(a: Array, b: Array) -> Array:
        return jnp.where(jnp.broadcast_to(mask, b.shape), a, b) if jnp.ndim(b) else b

    return jax.tree.map(select_leaf, on_true, on_false)


def _should_continue(state: SolverState, max_steps: int | Array) -> Bool[Leaf, ""]:
    return ~state.done.all() & (state.step_count < max_steps)
