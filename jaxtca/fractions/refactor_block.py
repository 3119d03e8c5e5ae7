"""The block functions of ReFACTor (Rahmani et al. 2016).

Let z be a site's standardised values, and V the k leading principal axes of all sites. Sites are
ranked by the distance between z and its approximation V Vᵀz, both scaled to unit norm:

    distance² = 2 − 2 ‖Vᵀz‖ / ‖z‖
"""

from typing import NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.dense import project_out_of_rows

# If the covariates leave less than this proportion of a site's variance, the residuals are mostly
# float32 rounding error, which standardisation would amplify.
_MIN_UNEXPLAINED_PROPORTION = 1e-8


class RefactorInputs(eqx.Module):
    """The inputs that all sites share.

    Attributes:
        basis: Orthonormal columns that span the intercept and the covariates.
        min_sd: Sites with a smaller standard deviation are filtered out.
        axes: Orthonormal columns to project onto, or None for the identity.
    """

    basis: Float[Leaf, "samples covariates"]
    min_sd: Float[Leaf, ""]
    axes: Float[Leaf, "samples axes"] | None


class RefactorScores(eqx.Module):
    """Each site's distance from its low-rank approximation, and the results of the filters.

    Attributes:
        observed: Whether at least half of the samples have a value.
        variable: Whether the site passes `min_sd`, and is not explained by the covariates.
    """

    distance: Float[Array, " sites"]
    observed: Bool[Array, " sites"]
    variable: Bool[Array, " sites"]


class NormalizedResiduals(NamedTuple):
    """Residuals `z` of unit norm, and the filters of `RefactorScores`.

    `z` is zero where a value is missing, and throughout a site that fails a filter.
    """

    z: Float[Array, "sites samples"]
    observed: Bool[Array, " sites"]
    variable: Bool[Array, " sites"]


def normalize_residuals(
    values: Float[Array, "sites samples"], inputs: RefactorInputs, _: None = None
) -> NormalizedResiduals:
    """Project the covariates out of each site, scale it to unit norm, and apply the filters."""
    is_observed = jnp.isfinite(values)
    sample_count = is_observed.sum(1)
    # Subtracting one of the site's own values first makes a constant site exactly zero.
    shifted = values - jnp.max(values, 1, where=is_observed, initial=-jnp.inf, keepdims=True)
    mean = jnp.sum(shifted, 1, where=is_observed) / jnp.maximum(sample_count, 1)
    centered = jnp.where(is_observed, shifted - mean[:, None], 0)
    residuals = jnp.where(is_observed, project_out_of_rows(centered, inputs.basis), 0)
    total_sum_of_squares = (centered**2).sum(1)
    residual_sum_of_squares = (residuals**2).sum(1)

    is_mostly_observed = 2 * sample_count >= values.shape[1]
    is_variable = total_sum_of_squares >= inputs.min_sd**2 * (sample_count - 1)
    is_variable &= residual_sum_of_squares > _MIN_UNEXPLAINED_PROPORTION * total_sum_of_squares
    normalized = residuals / jnp.sqrt(residual_sum_of_squares)[:, None]
    z = jnp.where((is_mostly_observed & is_variable)[:, None], normalized, 0)
    return NormalizedResiduals(z, is_mostly_observed, is_variable)


def compute_cross_products(
    values: Float[Array, "sites samples"],
    inputs: RefactorInputs,
    _: None,
    site_weights: Float[Array, " sites"],
) -> Float[Array, "samples axes"]:
    """Compute this block's term of ZᵀZ times `inputs.axes`, for the normalised residuals Z."""
    z = normalize_residuals(values, inputs).z * site_weights[:, None]
    return z.T @ (z if inputs.axes is None else z @ inputs.axes)


def score_sites(
    values: Float[Array, "sites samples"], inputs: RefactorInputs, _: None
) -> RefactorScores:
    """Compute each site's distance from its projection onto `inputs.axes`."""
    assert inputs.axes is not None
    residuals = normalize_residuals(values, inputs)
    correlation = jnp.linalg.norm(residuals.z @ inputs.axes, axis=1)
    distance = jnp.sqrt(jnp.maximum(2 - 2 * correlation, 0))
    return RefactorScores(distance, residuals.observed, residuals.variable)
