"""Unit-length scores whose inner products are the null correlations of the sites' bulk tests."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.association.robust_fits import compute_null_scores, sum_by_group
from jaxtca.association.whitened_design import WhitenedDesign


def compute_unit_scores_block(
    values: Float[Array, "sites n"], design: WhitenedDesign, _: None
) -> Float[Array, "sites scores"]:
    """Compute a row u of length 1 for each site of a block.

    With clusters, the variance of the bulk score is w₀ ‖ψ‖² + Σ_c w_c ‖P_c ψ‖², where P_c averages
    within the groups of grouping c (see `ErrorStrata`). The covariance of two sites is the same
    bilinear form in their two ψ. Between-group and within-group correlations are thus weighted as
    this phenotype's test weights them. A positive w_c appends the group sums to u. A negative one
    scales the group means of ψ by √(1 + w_c / w₀).
    """
    psi = compute_null_scores(values, design, None)
    weights = design.strata.weights[0]
    sample_weight = jnp.maximum(weights[0], jnp.finfo(psi.dtype).eps)
    sample_scores = jnp.sqrt(sample_weight) * psi
    group_scores = []
    for weight, intercept in zip(weights[1:], design.intercepts, strict=True):
        shrinkage = 1 - jnp.sqrt(jnp.clip(1 + weight / sample_weight, 0, 1))
        group_means = sum_by_group(sample_scores, intercept) / intercept.sizes[None]
        sample_scores -= shrinkage * group_means[:, intercept.codes]
        scale = jnp.sqrt(jnp.maximum(weight, 0) / intercept.sizes)
        group_scores.append(sum_by_group(psi, intercept) * scale[None])
    u = jnp.hstack([sample_scores, *group_scores])
    return u / jnp.linalg.norm(u, axis=1, keepdims=True)
