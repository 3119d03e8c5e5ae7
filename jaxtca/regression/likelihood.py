"""The likelihood of a phenotype given a site's bulk values (the paper's equations 34–37).

The phenotype's covariates include the model's, so they absorb μ + cᵀγ. Write s² = φ² + βᵀΣβ for
the variance of y given only the covariates, and β = s H R u as in `site_terms.py`. The equations
then reduce to a correlation that differs by sample:

    (y_i − c_iᵀα) / s  ~  N(ρ_i e_i, 1 − ρ_i²),    ρ_i = w_iᵀ Σ H R u / √v_i,

and φ² ≥ 0 becomes |u| ≤ 1. The parameters are u, and the unconstrained (1/s, −α/s), which multiply
y and c. With d_i for the left side minus its mean, the loss is

    ½ Σ (d_i² / (1 − ρ_i²) + log(1 − ρ_i²)) + n log s.

Nothing depends on the phenotype's unit. Small matrices have sites on the last axis.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxtca.linalg.batched import (
    batched_matmul,
    batched_matvec,
    batched_outer,
    batched_transposed_matvec,
    compute_gram,
    congruence_transform,
)
from jaxtca.optimize import loop
from jaxtca.regression.newton import NewtonParameters, ReducedHessian, scale_by_constrained_newton
from jaxtca.regression.site_terms import (
    EffectParameterization,
    EliminatedCovariates,
    RegressSiteTerms,
    StandardizedFit,
    compute_weighted_cross_products,
    eliminate_covariates,
)

# Newton's method normally needs under ten. A site that reaches this gets the two-step estimates.
_MAX_STEPS = 60
# For this many steps the unconstrained parameters keep their Hessian at u = 0, which saves a Gram
# matrix of all covariates per step. It changes only the optimiser's path.
_FIXED_CURVATURE_STEPS = 6
# When τ is near 0, one sample's variance can tend to 0, and the likelihood is unbounded. A site
# stops once a sample has this multiple of the typical weight: its |ρ| is then above 0.97.
_MAX_WEIGHT_RATIO = 20


class PhenotypeLikelihoodFit(NamedTuple):
    """The estimates, and whether they are at a maximum of the likelihood."""

    fit: StandardizedFit
    converged: Bool[Array, " sites"]


class _PhenotypeLikelihoodInputs(NamedTuple):
    """The loss's inputs. Unconstrained parameters are relative to the null fit, to suit float32.

    Attributes:
        columns: The orthonormal phenotype and covariates, which those parameters multiply.
        scale_slope: The relative change of 1 / s per unit of the first of them.
    """

    terms: RegressSiteTerms
    effects: EffectParameterization
    w: Float[Array, "n k"]
    columns: Float[Array, "n f"]
    scale_slope: Float[Array, " sites"]


class _PhenotypeLikelihoodAux(NamedTuple):
    eliminated: EliminatedCovariates
    has_dominant_sample: Bool[Array, " sites"]


def maximize_phenotype_likelihood(
    terms: RegressSiteTerms,
    effects: EffectParameterization,
    w: Float[Array, "n k"],
    basis: Float[Array, "n p"],
    phenotype: Float[Array, " n"],
    explained_gram: Float[Array, "k k sites"],
) -> PhenotypeLikelihoodFit:
    """Maximise the likelihood by Newton's method from u = 0.

    `explained_gram` is the field of that name in `TensorMoments`.
    """
    columns = jnp.column_stack([phenotype / jnp.sqrt(len(phenotype)), basis])
    scale_slope = jnp.sqrt(terms.null_variance / len(phenotype))
    inputs = _PhenotypeLikelihoodInputs(terms, effects, w, columns, scale_slope)
    _, d, site_count = effects.loadings.shape
    f = columns.shape[1]
    initial = NewtonParameters(jnp.zeros((d, site_count)), jnp.zeros((f, site_count)))
    eliminated = EliminatedCovariates._make(
        jnp.zeros((*shape, site_count)) for shape in ((f, f), (f, d), (d, d))
    )
    aux = _PhenotypeLikelihoodAux(eliminated, jnp.zeros(site_count, bool))

    solver = loop.Solver(scale_by_constrained_newton(), stop=_should_stop)
    state = loop.init_state(solver, initial, aux)
    state = loop.minimize_loss(solver, partial(_evaluate_loss, inputs), state, _MAX_STEPS)

    parameters = state.parameters
    information = _compute_information(inputs, parameters, explained_gram)
    scale_ratio = 1 + scale_slope * parameters.unconstrained[0]  # the null's s over the fit's
    fit = StandardizedFit(
        log_likelihood_gain=-state.optimizer_state.predicted_loss,
        effect=parameters.constrained / scale_ratio[None],
        information=information * scale_ratio[None, None] ** 2,
    )
    converged = state.done & ~_is_degenerate(state) & jnp.isfinite(information.sum((0, 1)))
    return PhenotypeLikelihoodFit(fit, converged)


def _compute_correlations(
    inputs: _PhenotypeLikelihoodInputs, parameters: NewtonParameters
) -> Float[Array, "sites n"]:
    """Compute ρ."""
    type_covariances = batched_matvec(inputs.effects.loadings, parameters.constrained)
    return inputs.terms.inverse_sd * (type_covariances.T @ inputs.w.T)


def _evaluate_loss(
    inputs: _PhenotypeLikelihoodInputs, state: loop.SolverState
) -> loop.LossEvaluation:
    """Compute the loss minus that of the null fit, with its gradient and Hessian."""
    terms, effects, w, columns, scale_slope = inputs
    n = terms.observed_count
    parameters = state.parameters
    rho = _compute_correlations(inputs, parameters)
    weight = terms.observed / (1 - rho**2)
    deviation = terms.y + parameters.unconstrained.T @ columns.T - rho * terms.e
    scale_change = scale_slope * parameters.unconstrained[0]

    # The first and second derivatives of each sample's loss, in its deviation and in ρ.
    grad_deviation = deviation * weight
    grad_rho = rho * (grad_deviation**2 - weight) - terms.e * grad_deviation
    hessian_mixed = (2 * rho * grad_deviation - terms.e) * weight
    hessian_rho = grad_deviation**2 + hessian_mixed**2 * (1 - rho**2) - (1 + rho**2) * weight**2

    loss = (deviation * grad_deviation - terms.y**2 + jnp.log(1 - rho**2)).sum(1) / 2
    loss -= n * jnp.log1p(scale_change)
    is_scale = jnp.arange(columns.shape[1]) == 0
    grad_log_scale = is_scale[:, None] * (scale_slope / (1 + scale_change))[None]  # of log(1 / s)
    type_gradient = ((grad_rho * terms.inverse_sd) @ w).T
    gradient = NewtonParameters(
        constrained=batched_transposed_matvec(effects.loadings, type_gradient),
        unconstrained=(grad_deviation @ columns).T - n[None] * grad_log_scale,
    )

    def recompute_elimination() -> EliminatedCovariates:
        type_products = compute_weighted_cross_products(
            hessian_mixed * terms.inverse_sd, columns, w
        )
        cross_products = batched_matmul(type_products, effects.loadings)
        diagonal = n[None] * grad_log_scale**2
        return eliminate_covariates(weight, columns, cross_products, diagonal[:, None])

    should_recompute = (state.step_count == 0) | (state.step_count >= _FIXED_CURVATURE_STEPS)
    eliminated = jax.lax.cond(should_recompute, recompute_elimination, lambda: state.aux.eliminated)
    type_hessian = compute_gram(hessian_rho * terms.inverse_sd**2, w)
    constrained_hessian = congruence_transform(type_hessian, effects.loadings)
    hessian = ReducedHessian(
        schur_complement=constrained_hessian - eliminated.explained_gram + effects.padding,
        coupling=eliminated.coupling,
        solved_gradient=batched_matvec(eliminated.inverse, gradient.unconstrained),
    )
    typical_weight = n / (terms.observed - rho**2).sum(1)
    has_dominant_sample = weight.max(1) > _MAX_WEIGHT_RATIO * typical_weight
    aux = _PhenotypeLikelihoodAux(eliminated, has_dominant_sample)
    return loop.LossEvaluation(gradient, hessian, loss, aux)


def _is_degenerate(state: loop.SolverState) -> Bool[Array, " sites"]:
    return state.aux.has_dominant_sample & state.optimizer_state.accepted


def _should_stop(state: loop.SolverState) -> Bool[Array, " sites"]:
    return state.optimizer_state.converged | _is_degenerate(state)


def _compute_information(
    inputs: _PhenotypeLikelihoodInputs, parameters: NewtonParameters, explained_gram: Array
) -> Float[Array, "d d sites"]:
    """Compute the expected information of u, with s² and α eliminated.

    A normal with mean m and variance V has m′m′ᵀ / V + V′V′ᵀ / (2 V²). Here m = ρ e, V = 1 − ρ².
    """
    terms, effects = inputs.terms, inputs.effects
    rho = _compute_correlations(inputs, parameters)
    weight = terms.observed / (1 - rho**2)
    sample_information = terms.e**2 * weight + 2 * (rho * weight) ** 2
    type_information = compute_gram(sample_information * terms.inverse_sd**2, inputs.w)
    scale_coupling = ((rho * weight**2 * terms.inverse_sd) @ inputs.w).T
    type_information -= 2 * batched_outer(scale_coupling) / (weight**2).sum(1)[None, None]
    return (
        congruence_transform(type_information - explained_gram, effects.loadings) + effects.padding
    )
