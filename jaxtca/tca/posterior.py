"""The posterior of a sample's methylation in each cell type, given its bulk value.

These are equations 9 and 11 of the paper, extended to correlated cell types.
"""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.linalg import Leaf


class SampleDesignArrays(eqx.Module):
    """The model's inputs that all sites share: the samples' fractions and covariates, and τ."""

    fractions: Float[Leaf, "n k"]
    cell_covariates: Float[Leaf, "n p1"]
    global_covariates: Float[Leaf, "n p2"]
    tau: Float[Leaf, ""]


class SiteParameters(eqx.Module):
    """The model's parameters at each site.

    A person's cell types have the covariance Σ, with σ_h² on its diagonal and λ_h λ_l elsewhere.
    λ is `common_sigma`, which is at most σ, and is zero in the paper.
    """

    mu: Float[Leaf, "sites k"]
    sigma: Float[Leaf, "sites k"]
    gamma: Float[Leaf, "sites p1 k"]
    delta: Float[Leaf, "sites p2"]
    common_sigma: Float[Leaf, "sites k"]


class CellTypePosterior(NamedTuple):
    """The posterior moments of ε = Z − μ − cᵀγ, for one sample at one site."""

    mean: Float[Array, " k"]
    variance: Float[Array, " k"]
    covariance: Float[Array, "k k"]


class TensorRequest(NamedTuple):
    """The samples, and the options of `jaxtca.tensor` with the same names."""

    samples: SampleDesignArrays
    covariate_effects: bool
    clip: bool
    sd: bool
    covariance: bool


class TensorSiteInputs(NamedTuple):
    """The sites' parameters, and the `offset` in their μ that is due to the global covariates."""

    parameters: SiteParameters
    offset: Float[Leaf, " sites"]


def compute_sample_posterior(
    residual: Float[Array, ""],
    fractions: Float[Array, " k"],
    sigma: Float[Array, " k"],
    common_sigma: Float[Array, " k"],
    tau: Float[Array, ""],
) -> CellTypePosterior:
    """Condition one sample at one site on its bulk `residual` r. If r is NaN, return the prior.

    With w the fractions, v = wᵀΣw + τ² and the Kalman gain g = Σw / v, equations 9 and 11 become

        mean = g r,    S = (I − g wᵀ) Σ (I − g wᵀ)ᵀ + τ² g gᵀ.

    They need no matrix inverse, so σ = 0 and τ = 0 are valid. S equals Σ − v g gᵀ, but as a sum of
    squares (Joseph's form) it avoids cancellation where one cell type has all of the variance.
    """
    # Σ = diag(specific_variances) + λλᵀ.
    specific_variances = jnp.maximum(sigma**2 - common_sigma**2, 0)
    bulk_common_sigma = common_sigma @ fractions
    variance = specific_variances @ fractions**2 + bulk_common_sigma**2 + tau**2
    is_informative = jnp.isfinite(residual) & (variance > 0)
    bulk_covariance = specific_variances * fractions + common_sigma * bulk_common_sigma
    gain = bulk_covariance * jnp.where(is_informative, 1 / variance, 0)
    mean = bulk_covariance * jnp.where(is_informative, residual / variance, 0)

    error_map = jnp.eye(len(fractions)) - jnp.outer(gain, fractions)
    square_root = jnp.column_stack(
        [
            error_map * jnp.sqrt(specific_variances)[None],
            common_sigma - gain * bulk_common_sigma,
            gain * tau,
        ]
    )
    return CellTypePosterior(mean, (square_root**2).sum(1), square_root @ square_root.T)


def compute_posteriors(
    values: Float[Array, "sites n"], samples: SampleDesignArrays, parameters: SiteParameters
) -> CellTypePosterior:
    """Map `compute_sample_posterior` over sites, on the first axis, and samples, on the last."""
    over_samples = jax.vmap(compute_sample_posterior, in_axes=(0, 0, None, None, None), out_axes=-1)
    over_sites = jax.vmap(over_samples, in_axes=(0, None, 0, 0, None))
    residuals = compute_bulk_residuals(values, samples, parameters)
    return over_sites(
        residuals, samples.fractions, parameters.sigma, parameters.common_sigma, samples.tau
    )


def compute_cell_type_means(
    samples: SampleDesignArrays, parameters: SiteParameters
) -> Float[Array, "sites k n"]:
    """Compute the prior means μ_h + cᵀγ_h (equation 1)."""
    shape = (*parameters.mu.shape, len(samples.fractions))
    means = jnp.broadcast_to(parameters.mu[:, :, None], shape)
    # Covariates are few, and XLA fuses an unrolled sum with its consumers, unlike a matrix product.
    for c in range(samples.cell_covariates.shape[1]):
        means += parameters.gamma[:, c, :, None] * samples.cell_covariates[None, None, :, c]
    return means


def compute_bulk_residuals(
    values: Float[Leaf, "sites n"], samples: SampleDesignArrays, parameters: SiteParameters
) -> Float[Leaf, "sites n"]:
    """Subtract the expected bulk values (equation 36) from NumPy or JAX `values`. NaN stays NaN."""
    xp = values.__array_namespace__()
    fractions = samples.fractions
    interactions = samples.cell_covariates[:, :, None] * fractions[:, None]
    design = xp.concatenate(
        [fractions, interactions.reshape(len(fractions), -1), samples.global_covariates], axis=1
    )
    gamma = parameters.gamma.reshape(len(values), -1)
    coefficients = xp.concatenate([parameters.mu, gamma, parameters.delta], axis=1)
    return values - coefficients @ design.T


def compute_tensor_block(
    values: Float[Array, "sites n"], request: TensorRequest, sites: TensorSiteInputs
) -> dict[str, Array]:
    """Compute the posterior "mean", the count of "clipped" values, and any "sd" and "covariance".

    Samples are on the last axis.
    """
    posterior = compute_posteriors(values, request.samples, sites.parameters)
    if request.covariate_effects:
        prior_mean = compute_cell_type_means(request.samples, sites.parameters)
    else:
        prior_mean = sites.parameters.mu[:, :, None]
    mean = posterior.mean + prior_mean - sites.offset[:, None, None]
    result = {"mean": mean, "clipped": jnp.zeros(len(values))}
    if request.clip:
        # XLA fuses a sum over unstacked cell types. A reduction over two axes would materialise
        # the comparisons.
        clipped = sum(jnp.where((z < 0) | (z > 1), 1.0, 0) for z in jnp.unstack(mean, axis=1))
        result = {"mean": jnp.clip(mean, 0, 1), "clipped": jnp.sum(clipped, 1)}
    if request.sd:
        result["sd"] = jnp.sqrt(posterior.variance)
    if request.covariance:
        result["covariance"] = posterior.covariance
    return result
