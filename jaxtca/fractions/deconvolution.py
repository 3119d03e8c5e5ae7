"""Reference-based deconvolution: solve x ≈ R w for the fractions w, given a sample's markers x.

A block is samples × markers. A missing marker has a weight of zero.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import (
    batched_diagonal,
    batched_inverse,
    compute_gram,
    congruence_transform,
    solve_box_qp,
)
from jaxtca.optimize import loop
from jaxtca.optimize.transformations import scale_by_fisher_scoring

type MarkerArray = Float[Array, "samples markers"]

# Huber's (1981) threshold, in standard deviations: 95% efficient if the errors are normal.
_HUBER_THRESHOLD = 1.345
# The median absolute value of a standard normal, Φ⁻¹(3/4).
_NORMAL_MAD = 0.6745
# An exact mixture has zero residuals, so its scale is kept above float32's rounding error.
_MIN_RELATIVE_SCALE = 1e-6
# A sample has converged when no coefficient changes by more than this.
_TOLERANCE = 1e-5
_MAX_ITERATIONS = 200
# This brackets a median to within 2⁻¹⁸ of twice the mean, which is finer than `_TOLERANCE`.
_BISECTIONS = 18


class ReferenceBasis(eqx.Module):
    """The reference profiles R, and the orthonormal `basis = [1 | R] @ to_coefficients`.

    `robust` selects Huber regression instead of constrained projection.
    """

    profiles: Float[Leaf, "markers k"]
    basis: Float[Leaf, "markers k+1"]
    to_coefficients: Float[Leaf, "k+1 k+1"]
    robust: bool

    @property
    def to_slopes(self) -> Float[Leaf, "k k+1"]:
        """The map from coordinates on the basis to the cell types' coefficients."""
        return self.to_coefficients[1:]


class DeconvolutionResult(NamedTuple):
    """Each sample's fractions and goodness of fit.

    Attributes:
        n_markers: The number of observed markers.
        rmse, correlation: Between those markers and the estimated mixture.
        noise_gain: The largest standard error of a fraction, per unit of noise in the markers.
    """

    fractions: Float[Array, "samples k"]
    n_markers: Int[Array, " samples"]
    rmse: Float[Array, " samples"]
    correlation: Float[Array, " samples"]
    noise_gain: Float[Array, " samples"]
    converged: Bool[Array, " samples"]


class _UnnormalizedFractions(NamedTuple):
    """The cell types' non-negative coefficients, before they are scaled to sum to 1."""

    coefficients: Float[Array, "samples k"]
    converged: Bool[Array, " samples"]


class _MedianBracket(NamedTuple):
    lower: Float[Array, " samples"]
    upper: Float[Array, " samples"]


def deconvolve_block(
    values: MarkerArray, reference: ReferenceBasis, _: None
) -> DeconvolutionResult:
    """Estimate each sample's fractions, and measure how well they fit."""
    is_observed = jnp.isfinite(values)
    markers = jnp.where(is_observed, values, 0)
    observed = is_observed.astype(values.dtype)
    fit = (_fit_huber if reference.robust else _fit_projection)(markers, observed, reference)
    fractions = fit.coefficients / fit.coefficients.sum(1, keepdims=True)
    mixture = fractions @ reference.profiles.T
    return DeconvolutionResult(
        fractions=fractions,
        n_markers=is_observed.sum(1),
        rmse=jnp.sqrt((observed * (markers - mixture) ** 2).sum(1) / observed.sum(1)),
        correlation=_compute_correlation(markers, mixture, observed),
        noise_gain=_compute_noise_gain(observed, reference),
        converged=fit.converged,
    )


def _compute_correlation(
    x: MarkerArray, y: MarkerArray, observed: MarkerArray
) -> Float[Array, " samples"]:
    def center_rows(values: MarkerArray) -> MarkerArray:
        mean = (observed * values).sum(1) / observed.sum(1)
        return observed * (values - mean[:, None])

    x = center_rows(x)
    y = center_rows(y)
    return (x * y).sum(1) / jnp.sqrt((x**2).sum(1) * (y**2).sum(1))


def _compute_noise_gain(
    observed: MarkerArray, reference: ReferenceBasis
) -> Float[Array, " samples"]:
    """Compute √max diag T (QᵀQ)⁻¹ Tᵀ, for the basis Q at the observed markers and T `to_slopes`."""
    covariance = batched_inverse(compute_gram(observed, reference.basis))
    variances = batched_diagonal(congruence_transform(covariance, reference.to_slopes.T))
    return jnp.sqrt(variances).max(0)


def _fit_huber(
    markers: MarkerArray, observed: MarkerArray, reference: ReferenceBasis
) -> _UnnormalizedFractions:
    """Fit a Huber regression with an intercept by IRLS, and set negative slopes to zero.

    A residual r has the weight min(1, 1.345 s / |r|), where s = median |r| / 0.6745 is re-estimated
    in each iteration. The first iteration is least squares.
    """
    basis = reference.basis
    min_scale = _MIN_RELATIVE_SCALE * jnp.abs(reference.profiles).max()

    def evaluate_loss(state: loop.SolverState) -> loop.LossEvaluation:
        residuals = markers - (basis @ state.parameters).T
        magnitudes = jnp.abs(residuals)
        scale = jnp.maximum(_compute_median(magnitudes, observed) / _NORMAL_MAD, min_scale)
        huber_weights = jnp.minimum(1, _HUBER_THRESHOLD * scale[:, None] / magnitudes)
        weights = observed * jnp.where(state.step_count == 0, 1, huber_weights)
        gradient = -((weights * residuals) @ basis).T
        return loop.LossEvaluation(gradient, curvature=compute_gram(weights, basis))

    def should_stop(state: loop.SolverState) -> Bool[Array, " samples"]:
        max_change = jnp.abs(reference.to_slopes @ state.update).max(0)
        # The negated comparison also stops a sample whose update is NaN.
        return ~(max_change > _TOLERANCE)

    solver = loop.Solver(scale_by_fisher_scoring(damping=0), stop=should_stop)
    state = loop.init_state(solver, jnp.zeros((basis.shape[1], len(markers)), markers.dtype))
    state = loop.minimize_loss(solver, evaluate_loss, state, _MAX_ITERATIONS)
    slopes = reference.to_slopes @ state.parameters
    return _UnnormalizedFractions(jnp.maximum(slopes.T, 0), jnp.asarray(state.done))


def _compute_median(magnitudes: MarkerArray, observed: MarkerArray) -> Float[Array, " samples"]:
    """Compute each row's median by bisection, since XLA's sort is several times slower on a CPU."""
    magnitudes = jnp.where(observed > 0, magnitudes, jnp.inf)
    half_count = observed.sum(1) / 2

    def count_at_most(limit: Array) -> Array:
        is_at_most = (magnitudes <= limit[:, None]).astype(magnitudes.dtype)
        return is_at_most @ jnp.ones(magnitudes.shape[1], magnitudes.dtype)

    def bisect_bracket(_: int, bracket: _MedianBracket) -> _MedianBracket:
        midpoint = (bracket.lower + bracket.upper) / 2
        is_upper_bound = count_at_most(midpoint) >= half_count
        return _MedianBracket(
            lower=jnp.where(is_upper_bound, bracket.lower, midpoint),
            upper=jnp.where(is_upper_bound, midpoint, bracket.upper),
        )

    # The median of non-negative numbers is at most twice their mean (Markov's inequality).
    twice_mean = jnp.where(observed > 0, magnitudes, 0).sum(1) / half_count
    bracket = _MedianBracket(jnp.zeros_like(twice_mean), twice_mean)
    limit = jax.lax.fori_loop(0, _BISECTIONS, bisect_bracket, bracket).upper
    is_below = magnitudes <= limit[:, None]
    max_below = jnp.where(is_below, magnitudes, 0).max(1)
    min_above = jnp.where(is_below, jnp.inf, magnitudes).min(1)
    return jnp.where(count_at_most(limit) > half_count, max_below, (max_below + min_above) / 2)


def _fit_projection(
    markers: MarkerArray, observed: MarkerArray, reference: ReferenceBasis
) -> _UnnormalizedFractions:
    """Find a multiple of the w that minimises ‖x − R w‖², subject to w ≥ 0 and Σw = 1.

    On the simplex the error is wᵀA w, where A is the Gram matrix of the columns x − R_h. So w is
    proportional to the v ≥ 0 that minimises vᵀA v / tr A + (Σv − k)² / k, which has only bounds.
    """
    k = reference.profiles.shape[1]
    differences = observed[:, :, None] * (markers[:, :, None] - reference.profiles[None])
    gram = jnp.einsum("smh,sml->hls", differences, differences)
    hessian = gram / jnp.trace(gram)[None, None] + 1 / k
    ones = jnp.ones((k, len(markers)), markers.dtype)
    coefficients = solve_box_qp(hessian, gradient=-ones, lower=0 * ones, upper=jnp.inf * ones)
    return _UnnormalizedFractions(coefficients.T, observed.sum(1) > 0)
