"""The block function of the default estimator, which applies priors estimated across sites."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import make_gram_operator, move_sites_last, solve_conjugate_gradient
from jaxtca.linalg.dense import project_out_of_rows
from jaxtca.tca.alternating_step import ConjugateGradientLimits, solve_weighted_least_squares
from jaxtca.tca.coefficient_groups import CoefficientGroup, UnshrunkEstimates
from jaxtca.tca.mean_model import (
    TcaBlockEstimates,
    WhitenedBasis,
    build_block_estimates,
    compute_initial_fit,
    project_mu_to_bounds,
)
from jaxtca.tca.variance_bins import VarianceBins
from jaxtca.tca.variance_prior import VariancePrior, fit_variances

# After whitening the weights are nearly equal, so one exact line search along the gradient achieves
# nearly all of the gain from reweighting.
_REWEIGHTING_LIMITS = ConjugateGradientLimits(tolerance=1e-5, max_steps=1)
# Missing values are treated as missing at random if every group retains this much information.
_MIN_RETAINED_INFORMATION = 0.8
# Missing values can leave a direction, such as one plate's effect, with zero information. Complete
# data give every direction the information 1.
_RIDGE = 1e-3
_MISSING_TOLERANCE = 1e-4


class ShrinkageInputs(NamedTuple):
    """The inputs that all sites share.

    Attributes:
        factors: Orthonormal latent factors of the residuals, padded with zero columns.
        groups: Stacked along a first axis.
        skip_shrinkage: Whether to return the means without shrinkage or bounds, as the estimation
            of the priors needs. It is an array, so that both cases use one compiled program.
    """

    basis: WhitenedBasis
    bins: VarianceBins
    variance_prior: VariancePrior
    factors: Float[Leaf, "n factors"]
    groups: CoefficientGroup
    skip_shrinkage: Bool[Leaf, ""]


class ShrinkageFit(NamedTuple):
    """The estimates for a block, and a value that the estimation of the priors needs.

    Attributes:
        error_variance: `UnshrunkEstimates.error_variance` for each group.
    """

    estimates: TcaBlockEstimates
    error_variance: Float[Leaf, "sites groups"]


class _MissingValueCorrection(NamedTuple):
    """The update that refits the unconstrained coordinates, and a factor on the error variance."""

    update: Float[Array, "p sites"]
    variance_inflation: Float[Array, " sites"]


def fit_shrinkage_block(
    values: Float[Array, "sites n"], priors: ShrinkageInputs, _: None
) -> ShrinkageFit:
    """Find the variances' posterior mode, reweight the fit, and shrink each coefficient group."""
    basis = priors.basis
    n, p = basis.q.shape
    initial = compute_initial_fit(values, basis)
    variances = fit_variances(initial, priors.bins, priors.variance_prior)
    weights = initial.observed / basis.compute_variance(variances)
    shift = solve_weighted_least_squares(initial.residuals, weights, basis.q, _REWEIGHTING_LIMITS)

    scale = initial.scale[None]
    coordinates = initial.coordinates.T + scale * shift.T
    loadings = move_sites_last(initial.residuals @ priors.factors)
    # Without missing values, a coordinate's error variance is the harmonic mean of the samples'.
    complete_variance = initial.scale**2 * (initial.residual_df + p) / weights.sum(1)
    random_inflation = (n - p) / initial.residual_df
    least_precise = priors.groups.to_coordinates[:, :, 0].T
    retained_information = initial.observed @ (basis.q @ least_precise) ** 2
    needs_correction = retained_information.min(1) < _MIN_RETAINED_INFORMATION

    def shrink_group(
        update: Float[Array, "p sites"], group: CoefficientGroup
    ) -> tuple[Array, Array]:
        correction = _MissingValueCorrection(jnp.zeros_like(update), random_inflation)
        if basis.allow_missing:
            correction = jax.lax.cond(
                needs_correction.any(),
                lambda: _correct_for_missing(
                    update, initial.observed, needs_correction, group, basis
                ),
                lambda: correction,
            )
        update += correction.update
        inflation = jnp.maximum(correction.variance_inflation, random_inflation)
        sites = UnshrunkEstimates(
            coordinates=coordinates + update,
            mean=initial.mean,
            scale=initial.scale,
            error_variance=complete_variance * inflation,
            loadings=loadings,
            residual_df=initial.residual_df,
        )
        return update + group.compute_update(sites), sites.error_variance

    update, error_variance = jax.lax.scan(shrink_group, jnp.zeros_like(coordinates), priors.groups)
    shrunk_shift = shift + (update / scale).T
    if basis.constrain_mu:
        shrunk_shift = project_mu_to_bounds(shrunk_shift, weights, initial, basis)
    shift = jnp.where(priors.skip_shrinkage, shift, shrunk_shift)
    return ShrinkageFit(build_block_estimates(initial, shift, variances, basis), error_variance.T)


def _correct_for_missing(
    update: Float[Array, "p sites"],
    observed: Float[Array, "sites n"],
    needs_correction: Bool[Array, " sites"],
    group: CoefficientGroup,
    basis: WhitenedBasis,
) -> _MissingValueCorrection:
    """Correct the sites that lack much of a group's information, for example most of the cases.

    Let G be the Gram matrix of the unconstrained coordinates on the observed samples. They are
    refitted by least squares given the preceding groups' `update`, and the estimate along the least
    precise direction u has the variance uᵀG⁻¹u.
    """

    def project_out_fixed(coordinates: Array) -> Array:
        return project_out_of_rows(coordinates, group.fixed_directions)

    apply_gram = make_gram_operator(jnp.tile(observed, (2, 1)), basis.q)
    score = -project_out_fixed(make_gram_operator(observed, basis.q)(update.T))
    least_precise = jnp.broadcast_to(group.to_coordinates[:, 0], score.shape)
    right_hand_side = jnp.concatenate(
        [jnp.where(needs_correction[:, None], part, 0) for part in (score, least_precise)]
    )
    solutions = solve_conjugate_gradient(
        lambda b: project_out_fixed(apply_gram(b)) + _RIDGE * b,
        right_hand_side,
        *basis.get_solver_limits(_MISSING_TOLERANCE),
    )
    refit_update, influence = jnp.split(solutions, 2)
    variance_inflation = (observed * (influence @ basis.q.T) ** 2).sum(1)
    return _MissingValueCorrection(refit_update.T, variance_inflation)
