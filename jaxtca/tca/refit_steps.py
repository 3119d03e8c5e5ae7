"""The array code of a refit: steps on the sites' parameters, and on each sample's fractions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Bool, Float

from jaxtca.linalg import Leaf
from jaxtca.optimize import loop
from jaxtca.optimize.transformations import (
    BacktrackingState,
    backtrack_step,
    scale_by_fisher_scoring,
    scale_by_grid_linesearch,
)
from jaxtca.stats.status import check_sites
from jaxtca.tca.alternating_step import ConjugateGradientLimits, compute_alternating_step
from jaxtca.tca.likelihood import compute_bulk_variance, compute_log_likelihood
from jaxtca.tca.posterior import (
    SampleDesignArrays,
    SiteParameters,
    compute_bulk_residuals,
    compute_cell_type_means,
)

# In log-likelihood per sample. A step of d standard errors gains d² / 2, so this is d = 0.1.
GAIN_TOLERANCE = 0.005
# The fractions change again after each iteration, so the sites' means need not be exact.
_CONJUGATE_GRADIENT_LIMITS = ConjugateGradientLimits(tolerance=1e-4, max_steps=10)
# Multiples of the scoring step for the line search. Including 0 ensures that the loss never rises.
_STEP_SIZES = (0, 0.3, 1)
# The penalty on changing the sum of the fractions, relative to the trace of the curvature, which
# bounds the curvature in every other direction.
_SUM_PENALTY_RATIO = 10


class SiteRequirements(NamedTuple):
    """The arguments of `check_sites`."""

    min_sample_count: int
    bounded: bool


class SiteUpdateInputs(NamedTuple):
    """The samples, an orthonormal basis of their design, and its map to (μ, γ, δ)."""

    samples: SampleDesignArrays
    q: Float[Leaf, "n p"]
    to_coefficients: Float[Leaf, "coefficients p"]


class SiteUpdate(NamedTuple):
    """The sites' updated parameters, and the standard deviation of each site's residuals."""

    parameters: SiteParameters
    residual_std: Float[Leaf, " sites"]


def compute_site_status(
    values: Float[Array, "sites n"], requirements: SiteRequirements, _: None
) -> Array:
    return check_sites(values, requirements.min_sample_count, requirements.bounded).status


def update_site_parameters(
    values: Float[Array, "sites n"], inputs: SiteUpdateInputs, parameters: SiteParameters
) -> SiteUpdate:
    """Run one iteration of the paper's fit, starting from `parameters`."""
    fractions = inputs.samples.fractions
    site_count, covariate_count, k = parameters.gamma.shape
    observed = jnp.isfinite(values).astype(values.dtype)
    residuals = compute_bulk_residuals(values, inputs.samples, parameters)
    residuals = jnp.where(observed > 0, residuals, 0)
    sigma2 = parameters.sigma.T**2
    tau2 = jnp.broadcast_to(inputs.samples.tau**2, site_count)
    variance = compute_bulk_variance(sigma2, tau2, fractions)
    step = compute_alternating_step(
        residuals, observed, variance, inputs.q, fractions**2, _CONJUGATE_GRADIENT_LIMITS
    )

    def compute_loss(trial_sigma2: Float[Array, "k sites"]) -> Float[Array, " sites"]:
        variance = compute_bulk_variance(jnp.maximum(trial_sigma2, 0), tau2, fractions)
        return -compute_log_likelihood(step.residuals, variance, observed)

    optimizer = optax.chain(
        scale_by_fisher_scoring(lower=0.0), scale_by_grid_linesearch(compute_loss, _STEP_SIZES)
    )
    solver = loop.Solver(optimizer, optax.projections.projection_non_negative)
    evaluation = loop.LossEvaluation(step.derivatives.gradient, step.derivatives.information)
    state = loop.apply_step(solver, loop.init_state(solver, sigma2), evaluation)

    mu_update, gamma_update, delta_update = jnp.split(
        step.update @ inputs.to_coefficients.T, [k, k + covariate_count * k], axis=1
    )
    updated = SiteParameters(
        mu=parameters.mu + mu_update,
        sigma=jnp.sqrt(state.parameters.T),
        gamma=parameters.gamma + gamma_update.reshape(site_count, covariate_count, k),
        delta=parameters.delta + delta_update,
        common_sigma=parameters.common_sigma,
    )
    return SiteUpdate(updated, jnp.sqrt((step.residuals**2).sum(1) / observed.sum(1)))


def compute_fraction_loss(
    values: Float[Array, "sites n"],
    samples: SampleDesignArrays,
    parameters: SiteParameters,
    site_weights: Float[Array, " sites"],
) -> loop.LossEvaluation:
    """Sum each sample's negative log-likelihood over a block, with derivatives in its fractions w.

    With m_h the cell types' means, r the residual and v the variance, a site contributes

        loss                = ½ (log 2πv + r² / v)
        gradient_h          = w_h σ_h² (1 / v − r² / v²) − m_h r / v
        expected Hessian_hl = m_h m_l / v + 2 w_h w_l σ_h² σ_l² / v².

    The derivatives are valid for steps that preserve the sum of the fractions.
    """
    w = samples.fractions.T
    k = len(w)
    sigma2 = parameters.sigma**2
    observed = jnp.isfinite(values) * site_weights[:, None]
    residuals = jnp.where(observed > 0, compute_bulk_residuals(values, samples, parameters), 0)
    variance = compute_bulk_variance(sigma2.T, jnp.broadcast_to(samples.tau**2, len(values)), w.T)
    precision = observed / variance
    weighted_residuals = residuals * precision
    loss = (observed * jnp.log(2 * jnp.pi * variance) + residuals * weighted_residuals).sum(0) / 2

    means = compute_cell_type_means(samples, parameters)
    # Only differences between the means matter, and centring preserves them in float32.
    means -= means.mean(1, keepdims=True)
    gradient = w * (sigma2.T @ (precision - weighted_residuals**2))
    gradient -= (means * weighted_residuals[:, None]).sum(0)
    sigma2_products = (sigma2[:, :, None] * sigma2[:, None]).reshape(len(values), -1)
    product_sums = (sigma2_products.T @ precision**2).reshape(k, k, -1)
    variance_information = product_sums * 2 * w[:, None] * w[None]
    mean_information = jnp.einsum("shn,sln->hln", means * precision[:, None], means)
    return loop.LossEvaluation(gradient, mean_information + variance_information, loss)


def restrict_to_simplex(
    evaluation: loop.LossEvaluation, fractions: Float[np.ndarray, "k n"]
) -> loop.LossEvaluation:
    """Modify the derivatives, so that scoring steps preserve the sum of the fractions."""
    # At the optimum this is the Lagrange multiplier of the sum constraint.
    multiplier = (evaluation.gradient * fractions).sum(0)
    # Adding a constant to every entry of the curvature penalises any change in the sum.
    sum_penalty = _SUM_PENALTY_RATIO * np.trace(evaluation.curvature) + 1
    return evaluation._replace(
        gradient=evaluation.gradient - multiplier, curvature=evaluation.curvature + sum_penalty
    )


def project_onto_simplex(fractions: Float[Array, "k n"]) -> Float[Array, "k n"]:
    return jax.vmap(optax.projections.projection_simplex, in_axes=1, out_axes=1)(fractions)


def has_converged(best: BacktrackingState) -> Bool[Leaf, " n"]:
    """Test whether each sample's predicted gain is below `GAIN_TOLERANCE`."""
    return best.decrement / 2 < GAIN_TOLERANCE


def _have_all_converged(state: loop.SolverState) -> Bool[Array, " n"]:
    """Stop all samples together, since a pass costs the same for one sample as for all."""
    return jnp.full_like(state.done, has_converged(state.optimizer_state).all())


# The gradient is preconditioned by the information and projected in that metric, because with
# similar cell types gradient descent oscillates for hundreds of passes. The sum penalty inflates
# the diagonal, so the relative damping is lower than the default.
FRACTION_SOLVER = loop.Solver(
    backtrack_step(scale_by_fisher_scoring(lower=0.0, damping=1e-6)),
    project_onto_simplex,
    _have_all_converged,
)
