"""The saddlepoint statistic of the two-step scores, for a phenotype that is not normal.

A few samples dominate the scores Tᵀy if the phenotype has few cases or a long tail, and the site
has outlying values or fractions. The F distribution then understates their tail by orders of
magnitude. With K the scores' cumulant generating function, the statistic

    2 max_θ (θᵀ Tᵀy − K(θ))

has the tail of χ² whatever their distribution (Robinson, Ronchetti and Young 2003). It is a
likelihood ratio in the family that tilts each sample's distribution by exp(t_iᵀθ y_i), and for a
binary phenotype that of logistic regression. The sum of the phenotype and of its squares are tilted
in every fit, which conditions on them as a permutation does.
"""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import batched_identity
from jaxtca.optimize import loop
from jaxtca.optimize.transformations import backtrack_step, scale_by_fisher_scoring
from jaxtca.regression.block import RegressInputs
from jaxtca.regression.site_terms import compute_site_terms, parameterize_effects
from jaxtca.regression.two_step import compute_tensor_moments, orthonormalize_in_metric
from jaxtca.stats.status import check_sites
from jaxtca.tca.posterior import SiteParameters

# Newton's method normally needs under fifteen evaluations, including those that it rejects.
_MAX_STEPS = 60
# The Newton decrement is the remaining error of the statistic, so a p-value is within about 0.5%.
_MIN_DECREMENT = 0.01
_SOLVER = loop.Solver(
    backtrack_step(scale_by_fisher_scoring()),
    stop=lambda state: ~(state.optimizer_state.decrement > _MIN_DECREMENT),  # true for NaN too
)


class PhenotypeDistribution(eqx.Module):
    """Each sample's discrete distribution of the phenotype, without an effect.

    Attributes:
        log_probabilities: Those of the support points.
        deviations: Each support point minus the observed value, scaled to a mean variance of 1.
        square_deviations: The same difference between the squares of the standardised values. It
            is zero for a binary phenotype, whose sum determines its sum of squares.
        fitted_df: The degrees of freedom that fitting the mean has used.
    """

    log_probabilities: Float[Leaf, "points n"]
    deviations: Float[Leaf, "points n"]
    square_deviations: Float[Leaf, "points n"]
    fitted_df: Float[Leaf, ""]


def compute_saddlepoint_block(
    values: Float[Array, "sites n"],
    shared: tuple[RegressInputs, PhenotypeDistribution],
    parameters: SiteParameters,
) -> Float[Array, "sites fits"]:
    """Compute the statistic of each fit against the fit without an effect."""
    inputs, distribution = shared
    w, basis = jnp.asarray(inputs.samples.fractions), jnp.asarray(inputs.basis)
    observed = check_sites(values, inputs.min_sample_count, inputs.bounded).observed
    terms = compute_site_terms(
        values, observed, inputs.samples, parameters, inputs.phenotype, basis, inputs.factors
    )
    moments = compute_tensor_moments(terms, w, basis, ())
    effect_matrices = jnp.asarray(inputs.effect_matrices)
    effect_count = effect_matrices.shape[2]
    intercept = observed * jax.lax.rsqrt(terms.observed_count)[:, None]
    # The maximum is infinite if d effects separate the cases, and too large if they almost do. This
    # ridge on orthonormal columns has the weight of d samples.
    ridge = effect_count / terms.observed_count

    def minimize_fit(effect_matrix: Float[Array, "k d"]) -> Float[Array, " sites"]:
        covariances = parameterize_effects(effect_matrix, terms).covariances
        directions = orthonormalize_in_metric(covariances, moments.gram)
        columns = jnp.einsum("kds,ksn->sdn", directions, moments.columns)
        design = jnp.concatenate([columns, intercept[:, None]], axis=1)
        evaluate = partial(_evaluate_loss, design, observed, distribution, ridge)
        state = loop.init_state(_SOLVER, jnp.zeros((effect_count + 2, len(values))))
        return loop.minimize_loss(_SOLVER, evaluate, state, _MAX_STEPS).optimizer_state.value

    losses = jax.lax.map(minimize_fit, jnp.concatenate([0 * effect_matrices[:1], effect_matrices]))
    # The factor undoes the ridge's shrinkage of a quadratic loss.
    return 2 * ((1 + ridge)[None] * (losses[:1] - losses[1:])).T


def _evaluate_loss(
    design: Float[Array, "sites f n"],
    observed: Float[Array, "sites n"],
    distribution: PhenotypeDistribution,
    ridge: Float[Array, " sites"],
    state: loop.SolverState,
) -> loop.LossEvaluation:
    """Compute K(θ) − θᵀ(observed statistics) and the penalty, with the gradient and Hessian.

    The last parameter tilts the squares, with the last column of `design` as its coefficient.
    """
    theta = state.parameters
    intercept = design[:, -1]
    linear_tilt = (design * theta[:-1].T[:, :, None]).sum(1)
    square_tilt = intercept * theta[-1][:, None]
    linear = jnp.asarray(distribution.deviations)[:, None]
    square = jnp.asarray(distribution.square_deviations)[:, None]
    exponents = distribution.log_probabilities[:, None] + linear * linear_tilt[None]
    exponents += square * square_tilt[None]
    max_exponent = exponents.max(0)
    weights = jnp.exp(exponents - max_exponent[None])
    total_weight = weights.sum(0)

    def compute_mean(statistic: Array) -> Float[Array, "sites n"]:
        # XLA fuses a sum over unstacked support points, unlike a reduction over the first axis.
        return sum(jnp.unstack(weights * statistic)) / total_weight

    linear_mean, square_mean = compute_mean(linear), compute_mean(square)
    linear, square = linear - linear_mean[None], square - square_mean[None]
    linear_block = jnp.einsum("sfn,sgn->fgs", design * compute_mean(linear**2)[:, None], design)
    cross_column = (design * (intercept * compute_mean(linear * square))[:, None]).sum(2).T
    square_variance = (intercept**2 * compute_mean(square**2)).sum(1)
    last_row = jnp.concatenate([cross_column, square_variance[None]])
    hessian = jnp.concatenate([jnp.hstack([linear_block, cross_column[:, None]]), last_row[None]])
    gradient = jnp.concatenate(
        [(design * linear_mean[:, None]).sum(2).T, (intercept * square_mean).sum(1)[None]]
    )
    loss = (observed * (max_exponent + jnp.log(total_weight))).sum(1)
    return loop.LossEvaluation(
        gradient=gradient + ridge[None] * theta,
        curvature=hessian + ridge[None, None] * batched_identity(*theta.shape),
        value=loss + ridge * (theta**2).sum(0) / 2,
    )
