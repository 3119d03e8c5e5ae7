"""The variance of a bulk value, v_i = Σ_h w_ih² σ_h² + τ², and the normal likelihood."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.linalg.batched import compute_gram, move_sites_last


class VarianceDerivatives(NamedTuple):
    """Derivatives of the negative log-likelihood with respect to c variance components."""

    gradient: Float[Array, "c sites"]
    information: Float[Array, "c c sites"]


def compute_bulk_variance(
    sigma2: Float[Array, "k sites"], tau2: Float[Array, " sites"], fractions: Float[Array, "n k"]
) -> Float[Array, "sites n"]:
    """Compute v_i = Σ_h w_ih² σ_h² + τ², where w is `fractions`."""
    return sigma2.T @ (fractions**2).T + tau2[:, None]


def compute_log_likelihood(
    residuals: Float[Array, "sites n"],
    variance: Float[Array, "sites n"],
    observed: Float[Array, "sites n"],
) -> Float[Array, " sites"]:
    """Compute −½ Σ (log v + r² / v − 1): equation 17, plus (log 2π + 1) / 2 for each sample.

    For residuals of unit variance this offset keeps the partial sums near zero, so that float32
    resolves small improvements.
    """
    return -0.5 * (observed * (jnp.log(variance) + residuals**2 / variance - 1)).sum(1)


def compute_variance_derivatives(
    squared_residuals: Float[Array, "sites n"],
    variance: Float[Array, "sites n"],
    weights: Float[Array, "sites n"],
    variance_design: Float[Array, "n c"],
) -> VarianceDerivatives:
    """Differentiate ½ Σ_i (weight_i · log v_i + r_i² / v_i) in θ, where v = variance_design @ θ.

    With l_i the rows of `variance_design`,

        gradient    = ½ Σ_i l_i (weight_i − r_i² / v_i) / v_i
        information = ½ Σ_i l_i l_iᵀ r_i² / v_i³

    This is the average of the observed and the expected information (Gilmour et al. 1995). It is
    positive semidefinite, and unlike the expected information it does not overshoot on heavy tails.
    """
    precision = 1 / variance
    standardized_squares = squared_residuals * precision
    gradient = ((weights - standardized_squares) * precision) @ (variance_design / 2)
    information = compute_gram(standardized_squares * precision**2, variance_design) / 2
    return VarianceDerivatives(move_sites_last(gradient), information)
