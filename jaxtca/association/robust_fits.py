"""Whitening of a block of sites, and its robust fits without and with the phenotype."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxtca.association.whitened_design import RandomIntercept, WhitenedDesign
from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import make_gram_operator, solve_conjugate_gradient
from jaxtca.stats.robust_regression import STEP_COUNT, RobustFit, RobustProblem, solve_on_device
from jaxtca.stats.status import check_sites

# Least squares only initialises the robust fit, so its error need only be well below the fit's
# standard error.
_LEAST_SQUARES_TOLERANCE = 1e-4
_MAX_LEAST_SQUARES_STEPS = 40


class NullAndFullFits(NamedTuple):
    """The two robust fits of a block.

    Attributes:
        null: The fit without the phenotype, which does not depend on it.
        full: The fit with the phenotype, which is equivariant under an added effect. Its
            coordinates are relative to least squares without the phenotype.
        mean: The mean of each site's observed values.
        status: A `SiteStatus`.
    """

    null: RobustFit
    full: RobustFit
    mean: Float[Array, " sites"]
    status: Int[Array, " sites"]


class LeastSquaresFit(NamedTuple):
    """Residuals, which are 0 where a value is missing, and coordinates on an orthonormal basis."""

    residuals: Float[Array, "sites n"]
    coordinates: Float[Array, "sites p"]


def fit_null_and_full(values: Float[Array, "sites n"], design: WhitenedDesign) -> NullAndFullFits:
    """Validate and whiten `values`, and fit them without and with the tested columns."""
    min_sample_count = design.rank + design.fraction_count + 1
    checked = check_sites(values, min_sample_count, design.bounded, design.allow_missing)
    observed = checked.observed
    whitened = _whiten_values(checked.centered, observed, design)
    null_start = fit_least_squares(whitened, observed, design.nuisance_basis, design)
    # Without missing values, the tested columns are orthogonal to the nuisance columns.
    refitted_basis = design.basis if design.allow_missing else design.tested_basis
    full_start = fit_least_squares(null_start.residuals, observed, refitted_basis, design)

    observed_count = observed.sum(1, keepdims=True)
    full_df = observed_count - design.rank
    if design.exact_missing:
        full_df += (observed @ design.level_indicators == 0).sum(1, keepdims=True)
    full_df = jnp.maximum(full_df, 1)
    null_df = full_df + design.tested_basis.shape[1]

    def fit_robustly(
        start: LeastSquaresFit, basis: Leaf, leverage_factor: Leaf, df: Array, step_count: int
    ) -> RobustFit:
        problem = RobustProblem(
            start.residuals, basis, leverage_factor[None], observed, observed_count, df
        )
        solution = solve_on_device(problem, step_count)
        padding_count = basis.shape[1] - start.coordinates.shape[1]
        start_coordinates = jnp.pad(start.coordinates, ((0, 0), (padding_count, 0)))
        return RobustFit(problem, solution.scores, solution.offsets, start_coordinates)

    null = fit_robustly(
        null_start, design.nuisance_basis, design.null_leverage_factor, null_df, STEP_COUNT
    )
    # `associate_block` takes the last step of the full fit, with the observed information.
    full = fit_robustly(
        full_start, design.basis, design.full_leverage_factor, full_df, STEP_COUNT - 1
    )
    return NullAndFullFits(null, full, checked.mean, checked.status)


def compute_null_scores(
    values: Float[Array, "sites n"], design: WhitenedDesign, _: None
) -> Float[Array, "sites n"]:
    """Compute each site's scores without the phenotype, orthogonal to the covariates, with norm 1.

    The inner product of two rows is the null correlation of the two sites' bulk statistics.
    """
    null = fit_null_and_full(values, design).null
    basis = null.problem.basis
    psi = null.compute_psi() - null.project_scores(basis) @ basis.T
    return psi / jnp.linalg.norm(psi, axis=1, keepdims=True)


def compute_retained_effect(
    observed: Float[Array, "#sites n"], design: WhitenedDesign
) -> Float[Array, " #sites"]:
    """Compute the proportion of an effect that remains after whitening.

    A missing value is imputed under the null hypothesis, which attenuates the effect in the rest of
    its cluster. The attenuation is linear, so it is measured by whitening the bulk column with the
    site's missing values.
    """

    def compute_with_missing() -> Array:
        column = design.tested_basis[:, 0]
        whitened = _whiten_values(observed * design.unwhitened_bulk_column[None], observed, design)
        return (whitened @ column) / (observed @ column**2)

    ones = jnp.ones(len(observed))
    if not design.intercepts:
        return ones
    return branch_on_missing(observed, design, compute_with_missing, lambda: ones)


def sum_by_group(
    values: Float[Array, "sites n"], intercept: RandomIntercept
) -> Float[Array, "sites groups"]:
    """Sum each site's `values` within the groups of `intercept`."""
    return jax.ops.segment_sum(values.T, intercept.codes, len(intercept.sizes)).T


def branch_on_missing[T](
    observed: Array,
    design: WhitenedDesign,
    if_missing: Callable[[], T],
    if_complete: Callable[[], T],
) -> T:
    """Call `if_missing` if the block has a missing value, and otherwise `if_complete`.

    Unless `design.allow_missing` is set, only `if_complete` is compiled.
    """
    if not design.allow_missing:
        return if_complete()
    return jax.lax.cond(observed.min() == 0, if_missing, if_complete)


def fit_least_squares(
    values: Float[Array, "sites n"],
    observed: Float[Array, "#sites n"],
    basis: Float[Leaf, "n p"],
    design: WhitenedDesign,
) -> LeastSquaresFit:
    """Regress the observed `values` on an orthonormal `basis`. Missing values must be 0."""
    projection = values @ basis

    def solve_normal_equations() -> Array:
        operator = make_gram_operator(observed, basis)
        return solve_conjugate_gradient(
            operator, projection, _LEAST_SQUARES_TOLERANCE, _MAX_LEAST_SQUARES_STEPS
        )

    coordinates = branch_on_missing(observed, design, solve_normal_equations, lambda: projection)
    return LeastSquaresFit(values - observed * (coordinates @ basis.T), coordinates)


def _whiten_values(
    values: Float[Array, "sites n"], observed: Float[Array, "#sites n"], design: WhitenedDesign
) -> Float[Array, "sites n"]:
    """Compute xᵢ − θ x̄ in each group, with θ = 1 − 1 / √(1 + λ size), then weight the samples."""
    if design.intercepts:
        values = branch_on_missing(
            observed, design, lambda: _impute_missing(values, observed, design), lambda: values
        )
    for intercept in design.intercepts:
        theta = 1 - jax.lax.rsqrt(1 + intercept.variance_ratio * intercept.sizes)
        shifts = sum_by_group(values, intercept) * (theta / intercept.sizes)[None]
        values -= shifts[:, intercept.codes]
    return observed * values * design.sample_weights[None]


def _impute_missing(
    values: Float[Array, "sites n"], observed: Float[Array, "sites n"], design: WhitenedDesign
) -> Float[Array, "sites n"]:
    """Replace missing values, which group means need, with their prediction under the null.

    That is the covariates' fit plus each intercept's posterior mean, λ Σr / (1 + λ observed).
    """
    fit = fit_least_squares(values, observed, design.unwhitened_basis, design)
    predicted = fit.coordinates @ design.unwhitened_basis.T
    residuals = fit.residuals
    for intercept in design.intercepts:
        ratio = intercept.variance_ratio
        shrinkage = ratio / (1 + ratio * sum_by_group(observed, intercept))
        posterior_means = (shrinkage * sum_by_group(residuals, intercept))[:, intercept.codes]
        predicted += posterior_means
        residuals -= observed * posterior_means
    return jnp.where(observed > 0, values, predicted)
