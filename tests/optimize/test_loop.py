"""The optimisation loop, on problems with known solutions."""

import jax.numpy as jnp
import numpy as np
import optax

from jaxtca.engine import Engine
from jaxtca.optimize import loop

call = Engine(precision="float64").call
MINIMIZERS = np.array([[0.5, 100.0, -3.0]])
GRADIENT_DESCENT = loop.Solver(
    optax.with_extra_args_support(optax.scale(-0.5)),
    project=optax.projections.projection_non_negative,
    stop=lambda state: jnp.abs(state.update[0]) < 0.01,
)


def evaluate_quadratic(state):
    return loop.LossEvaluation(gradient=state.parameters - MINIMIZERS)


def test_problems_stop_independently_and_stay_feasible():
    initial = loop.init_state(GRADIENT_DESCENT, np.zeros((1, 3)))
    compiled = call(
        lambda state: loop.minimize_loss(GRADIENT_DESCENT, evaluate_quadratic, state, 20), initial
    )
    on_host = loop.minimize_on_host(GRADIENT_DESCENT, evaluate_quadratic, initial, 20, call)
    for final in (compiled, on_host):
        # Step n is the minimiser / 2ⁿ, which falls below 0.01 at n = 6 and at n = 14.
        np.testing.assert_allclose(final.parameters, [[0.5 * (1 - 2**-6), 100 * (1 - 2**-14), 0]])
        assert final.done.tolist() == [True, True, False]
        assert final.step_count == 20
