"""The rank-based inverse normal transform of each site's residuals, which bounds outliers.

After the transform, all sites have the same n scores in different orders. A permutation of one
site's scores is therefore a permutation of every other site's, and neighbouring sites share them.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.special import ndtri

from jaxtca.linalg.dense import project_out_of_rows
from jaxtca.stats.status import MIN_RELATIVE_STD

# In standard deviations. It clips one normal value in 370.
CLIP_THRESHOLD = 3.0
# Each iteration multiplies the influence of a single outlier by CLIP_THRESHOLD / √n, and the error
# from missing values by the proportion that is missing.
CLIP_ITERATIONS = 8


class RankTransform(NamedTuple):
    """The parameters of the transform, which all sites share.

    Attributes:
        scores: Φ⁻¹(rank / (n + 1)), in ascending order.
        tie_order: A random order of the samples, which breaks ties. Their order in the input could
            be correlated with ancestry.
        variance_basis: Centred orthonormal columns that span the fractions and their squares: the
            regressors of a site's log standard deviation.
    """

    scores: Float[np.ndarray, " n"]
    tie_order: Int[np.ndarray, " n"]
    variance_basis: Float[np.ndarray, "n m"]


def build_rank_transform(
    sample_order: Int[np.ndarray, " n"],
    fractions: Float[np.ndarray, "n k"],
    rng: np.random.Generator,
) -> RankTransform:
    """Build the transform. `sample_order` sorts the samples canonically, such as by ID."""
    regressors = np.hstack([fractions, fractions**2])
    vectors, singular_values, _ = np.linalg.svd(
        regressors - regressors.mean(0), full_matrices=False
    )
    sample_count = len(sample_order)
    return RankTransform(
        scores=ndtri(np.arange(1, sample_count + 1) / (sample_count + 1)),
        tie_order=rng.permutation(sample_order).astype(np.int32),
        variance_basis=vectors[:, singular_values > MIN_RELATIVE_STD],
    )


def compute_normal_scores(
    values: Float[Array, "sites n"],
    observed: Float[Array, "sites n"],
    basis: Float[Array, "n p"],
    transform: RankTransform,
) -> Float[Array, "sites n"]:
    """Compute unit-length scores that are orthogonal to the covariates' orthonormal `basis`.

    The covariates are projected out both before and after ranking, because ranking is non-linear.
    A missing value has a residual of zero, so it gets a score near the median.
    """
    residuals = _compute_robust_residuals(values, observed, basis)
    residuals = _standardize_residuals(residuals, observed, jnp.asarray(transform.variance_basis))
    order = _argsort_rows(residuals, jnp.asarray(transform.tie_order))
    rows = jnp.arange(len(values))[:, None]
    scores = jnp.zeros_like(values).at[rows, order].set(transform.scores[None], unique_indices=True)
    scores = project_out_of_rows(scores, basis)
    return scores / jnp.linalg.norm(scores, axis=1, keepdims=True)


def _compute_robust_residuals(
    values: Float[Array, "sites n"], observed: Float[Array, "sites n"], basis: Float[Array, "n p"]
) -> Float[Array, "sites n"]:
    """Compute residuals, in standard deviations, of a fit that clips outliers and imputes NaNs.

    With least squares, one extreme value would determine the order of all the other residuals.
    """
    observed_counts = jnp.maximum(observed.sum(1, keepdims=True), 1)

    def compute_std(residuals: Array) -> Array:
        variance = (observed * residuals**2).sum(1, keepdims=True) / observed_counts
        return jnp.sqrt(jnp.maximum(variance, jnp.finfo(values.dtype).tiny))

    def update_fit(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        residuals, clipped = state
        limit = CLIP_THRESHOLD * compute_std(clipped)
        clipped = observed * jnp.clip(residuals, -limit, limit)
        step = clipped @ basis @ basis.T
        return residuals - step, clipped - step

    residuals, clipped = jax.lax.fori_loop(0, CLIP_ITERATIONS, update_fit, (values, values))
    return observed * residuals / compute_std(clipped)


def _standardize_residuals(
    residuals: Float[Array, "sites n"],
    observed: Float[Array, "sites n"],
    variance_basis: Float[Array, "n m"],
) -> Float[Array, "sites n"]:
    """Divide each residual by the standard deviation that its sample's fractions predict.

    Samples that are rich in a variable cell type have a larger variance, and also have the most
    leverage in the test of that type. Permutations assume equal variances, so they would miss this.
    The log standard deviation is one Fisher scoring step of a gamma regression of |r| on
    `variance_basis`. James–Stein shrinkage leaves a homoscedastic site unchanged.
    """
    tiny = jnp.finfo(residuals.dtype).tiny
    observed_counts = jnp.maximum(observed.sum(1, keepdims=True), 1)
    magnitudes = jnp.minimum(jnp.abs(residuals), CLIP_THRESHOLD)
    mean_magnitude = jnp.maximum(magnitudes.sum(1, keepdims=True) / observed_counts, tiny)
    relative_deviations = observed * (magnitudes / mean_magnitude - 1)
    coefficients = relative_deviations @ variance_basis
    null_squared_norm = variance_basis.shape[1] * (relative_deviations**2).mean(1, keepdims=True)
    squared_norm = jnp.maximum((coefficients**2).sum(1, keepdims=True), tiny)
    shrinkage_weight = jnp.maximum(1 - null_squared_norm / squared_norm, 0)
    fitted = (shrinkage_weight * coefficients) @ variance_basis.T
    log_std = fitted * (observed.shape[1] / observed_counts)
    return residuals * jnp.exp(-jnp.clip(log_std, -CLIP_THRESHOLD, CLIP_THRESHOLD))


def _argsort_rows(
    residuals: Float[Array, "sites n"], tie_order: Int[Array, " n"]
) -> Int[Array, "sites n"]:
    """Return each row's `argsort`, with ties broken by `tie_order`.

    A CPU sorts plain integers four times as fast, so each key packs the quantised residual into
    its high bits and the sample's rank in `tie_order` into its low bits.
    """
    sample_count = len(tie_order)
    key_dtype = jnp.int64 if residuals.dtype == jnp.float64 else jnp.int32
    index_bits = (sample_count - 1).bit_length()
    value_bits = jnp.iinfo(key_dtype).bits - 2 - index_bits
    bounded = residuals / (CLIP_THRESHOLD + jnp.abs(residuals))
    quantized = jnp.round(bounded * 2.0**value_bits).astype(key_dtype)
    ranks = jnp.arange(sample_count, dtype=key_dtype)
    tie_ranks = jnp.zeros(sample_count, key_dtype).at[tie_order].set(ranks)
    keys = (quantized << index_bits) + tie_ranks[None]
    sorted_tie_ranks = jax.lax.sort(keys, is_stable=False) & ((1 << index_bits) - 1)
    return tie_order[sorted_tie_ranks]
