"""One iteration of the paper's fit: update the mean, then differentiate in the variances.

Both maximum likelihood and the refit of the fractions repeat it.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Float

from jaxtca.linalg.batched import make_gram_operator, solve_conjugate_gradient
from jaxtca.tca.likelihood import (
    VarianceDerivatives,
    compute_log_likelihood,
    compute_variance_derivatives,
)

# Maps the sample weights and an unconstrained update of the coordinates to a feasible update.
type BoundProjection = Callable[[Array, Array], Array]


class ConjugateGradientLimits(NamedTuple):
    """The relative residual and the number of steps at which conjugate gradients stop."""

    tolerance: float
    max_steps: int


class AlternatingStep(NamedTuple):
    """The result of one iteration.

    Attributes:
        update: The change in the mean's coordinates.
        gain: The resulting increase in log-likelihood, to first order.
        residuals: The residuals after the update; zero where a value is missing.
        log_likelihood: Its value after the update.
        derivatives: With respect to the variance components, after the update.
    """

    update: Float[Array, "sites p"]
    gain: Float[Array, " sites"]
    residuals: Float[Array, "sites n"]
    log_likelihood: Float[Array, " sites"]
    derivatives: VarianceDerivatives


def solve_weighted_least_squares(
    residuals: Float[Array, "sites n"],
    weights: Float[Array, "sites n"],
    q: Float[Array, "n p"],
    limits: ConjugateGradientLimits,
) -> Float[Array, "sites p"]:
    """Find the b that minimises Σ_i weight_i (r_i − q_iᵀb)² (equations 18–27)."""
    operator = make_gram_operator(weights, q)
    return solve_conjugate_gradient(operator, (weights * residuals) @ q, *limits)


def compute_alternating_step(
    residuals: Float[Array, "sites n"],
    observed: Float[Array, "sites n"],
    variance: Float[Array, "sites n"],
    q: Float[Array, "n p"],
    variance_design: Float[Array, "n c"],
    limits: ConjugateGradientLimits,
    project: BoundProjection | None = None,
) -> AlternatingStep:
    """Refit the mean on the orthonormal `q`, and differentiate in `variance_design`'s terms."""
    weights = observed / variance
    update = solve_weighted_least_squares(residuals, weights, q, limits)
    if project is not None:
        update = project(weights, update)
    fitted = update @ q.T
    new_residuals = observed * (residuals - fitted)
    return AlternatingStep(
        update=update,
        gain=abs((weights * residuals * fitted).sum(1)),
        residuals=new_residuals,
        log_likelihood=compute_log_likelihood(new_residuals, variance, observed),
        derivatives=compute_variance_derivatives(
            new_residuals**2, variance, observed, variance_design
        ),
    )
