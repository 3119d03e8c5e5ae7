"""Design effects, for groups that differ more under H0 than independent samples would.

The design effect is the factor by which the variance of a contrast grows (Kish 1965). Each value's
likelihood is weighted by its inverse, which gives the likelihood the curvature of the effective
sample size. No weight exceeds 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxtca.screening.adjustment import LocationScaleDesign

_EPSILON = 1e-20  # avoids 0 / 0 for a kernel without values


class ClusterContrastOverlap(NamedTuple):
    """How one clustering of the samples aligns with the contrasts between groups.

    Attributes:
        cluster_codes: Each sample's cluster, numbered from 0.
        max_pair_sum: The largest Σ_{i≠j} u_i u_j within clusters, over unit contrasts u.
    """

    cluster_codes: Int[np.ndarray, " samples"]
    max_pair_sum: Float[np.ndarray, ""]


def compute_cluster_overlap(
    cluster_codes: np.ndarray, contrasts: Float[np.ndarray, "samples contrasts"]
) -> ClusterContrastOverlap:
    """Compute the overlap of a clustering with orthonormal `contrasts`."""
    cluster_sums = np.zeros((cluster_codes.max() + 1, contrasts.shape[1]))
    np.add.at(cluster_sums, cluster_codes, contrasts)
    max_pair_sum = np.asarray(np.linalg.norm(cluster_sums, 2) ** 2 - 1)
    return ClusterContrastOverlap(cluster_codes.astype(np.int32), max_pair_sum)


def compute_cluster_design_effect(
    residuals: Float[Array, "sites samples"], overlaps: tuple[ClusterContrastOverlap, ...]
) -> Float[Array, " sites"]:
    """Compute the design effect of related samples, from the values minus their group's mean.

    A contrast Σ u_i x_i with Σ u_i² = 1 has the variance σ² (1 + ρ Σ_{i≠j} u_i u_j), where the sum
    is over pairs within a cluster and ρ is the site's intraclass correlation.
    """
    observed = (~jnp.isnan(residuals)).astype(residuals.dtype)
    residuals = jnp.nan_to_num(residuals)
    variance = (residuals**2).sum(1) / observed.sum(1)
    design_effect = jnp.ones(len(residuals))
    for cluster_codes, max_pair_sum in overlaps:
        pair_count = _sum_pair_products(observed, cluster_codes)
        covariance = _sum_pair_products(residuals, cluster_codes) / pair_count
        correlation = jnp.clip(jnp.nan_to_num(covariance / variance), 0, 1)
        design_effect += correlation * max_pair_sum
    return jnp.maximum(design_effect, 1)


def compute_confounding_design_effect(
    is_in_kernel: Bool[Array, "sites kernels samples"], design: LocationScaleDesign
) -> Float[Array, " sites"]:
    """Compute the design effect of residual confounding, as where each mode has its own slope.

    If the covariates still predict a value's most likely kernel within the groups, with a χ² of
    df + λ, then under H0 the groups differ with a χ² of df + λ r² / (1 − r²). The design effect is
    that divided by df, which is one less than the number of occupied kernels if the groups share
    some. Each sample's prediction has its own group's variance: with a pooled variance, a kernel
    occupied only by the more variable group would appear to be predicted by the covariates.
    """
    indicators = is_in_kernel.astype(float)
    totals = indicators @ design.predicted_contrasts
    variances = indicators @ design.prediction_variance + _EPSILON
    chi_square = (totals**2 / variances).sum(1) - totals.sum(1) ** 2 / variances.sum(1)
    df = jnp.maximum(indicators.any(2).sum(1, keepdims=True) - 1, 1)
    # Under the null, χ² / df has mean 1 and sd √(2 / df). Only the excess over one sd counts.
    excess = chi_square / df - (1 + jnp.sqrt(2 / df))
    return 1 + jnp.maximum((excess * (design.predicted_contrasts**2).sum(0)[None]).max(1), 0)


def _sum_pair_products(
    x: Float[Array, "sites samples"], cluster_codes: np.ndarray
) -> Float[Array, " sites"]:
    """Compute Σ_{i≠j} x_i x_j over pairs within clusters."""
    cluster_sums = jax.ops.segment_sum(x.T, cluster_codes, x.shape[1])
    return (cluster_sums**2).sum(0) - (x**2).sum(1)
