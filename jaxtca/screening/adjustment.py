"""Adjustment of a site's values for covariates, which preserves the differences between groups.

A value is modelled as x = m + s ε. The location m and the log of the scale s are each linear in
the groups and the covariates. The distribution of ε is unspecified, so each group keeps its shape.
The adjusted value is m* + s* ε, where m* and log s* depend only on the group.

The groups' estimated effects cannot serve as m*: where groups and covariates are correlated, their
errors exceed those of independent samples, and the screen would report them as differences. With C
an orthonormal basis of the group contrasts and R its residual given the covariates,

    m* = mean(m) + C (RᵀR)^(−1/2) Rᵀ m,

which has exactly the error of independent samples, and the t statistic of the regression.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxtca.linalg.batched import make_gram_operator, solve_conjugate_gradient
from jaxtca.linalg.dense import orthonormalize_columns, project_out

# Without missing values, the first step of conjugate gradients is exact.
_CONJUGATE_GRADIENT_TOLERANCE = 1e-4
# A sample with a leverage this near 1 is fitted exactly, and has no information about its group.
_MIN_ONE_MINUS_LEVERAGE = 1e-6
# The scale is fitted by Fisher scoring, starting from each group's mean absolute residual.
_SCORING_STEPS = 4
# Residuals are clipped at this multiple of the mean absolute residual: 3.2 standard deviations for
# normal errors. One outlier would otherwise distort the scale of every sample.
_MAX_RESIDUAL_RATIO = 4.0
_EPSILON = 1e-20


class LocationScaleDesign(NamedTuple):
    """The design of the location and scale regressions, with the linear maps derived from it.

    Attributes:
        basis: An orthonormal basis. The first G columns span the groups, the rest the covariates.
        to_locations: The map from coefficients to each group's m*.
        to_means: The map from coefficients to each group's mean at the covariates' mean.
        residual_scale: The factor that gives each residual its variance without covariates.
        contrasts: R (RᵀR)^(−1/2).
        predicted_contrasts: Each canonical contrast's prediction from the covariates, centred
            within groups. Its squared norm is r² / (1 − r²), for the canonical correlation r.
        prediction_variance: The mean square of `predicted_contrasts` in each sample's group.
    """

    basis: Float[np.ndarray, "samples columns"]
    to_locations: Float[np.ndarray, "columns groups"]
    to_means: Float[np.ndarray, "columns groups"]
    residual_scale: Float[np.ndarray, " samples"]
    contrasts: Float[np.ndarray, "samples groups-1"]
    predicted_contrasts: Float[np.ndarray, "samples groups-1"]
    prediction_variance: Float[np.ndarray, "samples groups-1"]


class AdjustedValues(NamedTuple):
    """The values to screen, and each group's mean at the covariates' mean."""

    values: Float[Array, "sites samples"]
    means: Float[Array, "sites groups"]


def build_location_scale_design(groups: np.ndarray, covariates: np.ndarray) -> LocationScaleDesign:
    """Build the design from the group codes and an orthonormal basis of the covariates.

    `covariates` must begin with the intercept, and must not span any group contrast.
    """
    indicators = np.eye(groups.max() + 1)[groups]
    group_sizes = indicators.sum(0)
    contrasts = orthonormalize_columns(np.hstack([covariates[:, :1], indicators[:, 1:]]))[:, 1:]
    residual_contrasts = project_out(contrasts, covariates)
    u, singular_values, vt = np.linalg.svd(residual_contrasts, full_matrices=False)
    group_contrasts = indicators.T @ contrasts / group_sizes[:, None]

    basis = orthonormalize_columns(np.hstack([indicators, covariates[:, 1:]]))
    one_minus_leverage = 1 - (basis**2).sum(1)
    target_variance = 1 - 1 / group_sizes[groups]
    residual_scale = np.sqrt(
        target_variance / np.maximum(one_minus_leverage, _MIN_ONE_MINUS_LEVERAGE)
    )
    residual_scale[(one_minus_leverage < _MIN_ONE_MINUS_LEVERAGE) & (target_variance > 0)] = np.nan
    predicted = (contrasts @ (contrasts.T @ u) - u) / singular_values
    return LocationScaleDesign(
        basis=basis,
        to_locations=basis.T @ (1 / len(groups) + u @ vt @ group_contrasts.T),
        to_means=basis.T @ (1 / len(groups) + u / singular_values @ vt @ group_contrasts.T),
        residual_scale=residual_scale,
        contrasts=u @ vt,
        predicted_contrasts=predicted,
        prediction_variance=(indicators.T @ predicted**2 / group_sizes[:, None])[groups],
    )


def adjust_values(
    values: Float[Array, "sites samples"],
    groups: Int[Array, " samples"],
    design: LocationScaleDesign,
) -> AdjustedValues:
    """Remove the covariates' effects on location and scale, from each site's observed samples."""
    observed = jnp.isfinite(values)
    observed_count = jnp.maximum(observed.sum(1, keepdims=True), 1)
    mean = jnp.where(observed, values, 0).sum(1, keepdims=True) / observed_count
    coefficients = _solve_least_squares(values - mean, observed, design.basis)
    residuals = (values - mean - coefficients @ design.basis.T) * design.residual_scale[None]
    residuals *= jnp.exp(-_estimate_covariate_log_scale(residuals, groups, design))
    locations = mean + coefficients @ design.to_locations
    return AdjustedValues(locations[:, groups] + residuals, mean + coefficients @ design.to_means)


def _solve_least_squares(
    y: Array, observed: Array, basis: np.ndarray
) -> Float[Array, "sites columns"]:
    apply_gram = make_gram_operator(observed.astype(y.dtype), jnp.asarray(basis))
    return solve_conjugate_gradient(
        apply_gram, jnp.where(observed, y, 0) @ basis, _CONJUGATE_GRADIENT_TOLERANCE, basis.shape[1]
    )


def _estimate_covariate_log_scale(
    residuals: Array, groups: Array, design: LocationScaleDesign
) -> Array:
    """Estimate log s − log s* by a regression of |residual| with a log link (Harvey 1976).

    At most sites the covariates hardly affect the scale, and the estimate would only add noise. So
    it is multiplied by the James–Stein factor, 1 − (its null mean square) / (its square).
    """
    observed = jnp.isfinite(residuals)
    magnitudes = jnp.where(observed, jnp.abs(residuals), 0)
    group_count = design.to_locations.shape[1]
    indicators = jax.nn.one_hot(groups, group_count)
    group_scales = magnitudes @ indicators / jnp.maximum(observed @ indicators, 1)
    initial_log_scale = jnp.log(group_scales + _EPSILON)[:, groups]

    def compute_scores(coefficients: Array) -> Array:
        ratio = magnitudes * jnp.exp(-initial_log_scale - coefficients @ design.basis.T)
        is_informative = observed & (group_scales > 0)[:, groups]
        return jnp.where(is_informative, jnp.minimum(ratio, _MAX_RESIDUAL_RATIO) - 1, 0)

    def apply_scoring_step(_: Array, coefficients: Array) -> Array:
        return coefficients + compute_scores(coefficients) @ design.basis

    zeros = jnp.zeros((len(residuals), design.basis.shape[1]))
    coefficients = jax.lax.fori_loop(0, _SCORING_STEPS, apply_scoring_step, zeros)
    residual_df = jnp.maximum(observed.sum(1) - design.basis.shape[1], 1)
    score_variance = (compute_scores(coefficients) ** 2).sum(1) / residual_df
    covariate_coefficients = coefficients[:, group_count:]
    null_square = covariate_coefficients.shape[1] * score_variance
    observed_square = (covariate_coefficients**2).sum(1) + _EPSILON
    shrinkage_weight = jnp.maximum(1 - null_square / observed_square, 0)
    # The log scale of a group with zero variance is undefined.
    shrinkage_weight *= (group_scales > 0).all(1)

    log_scale = initial_log_scale + coefficients @ design.basis.T
    target_log_scale = (log_scale @ design.basis @ design.to_locations)[:, groups]
    return shrinkage_weight[:, None] * (log_scale - target_log_scale)
