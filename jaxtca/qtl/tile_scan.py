"""Block functions that test every pair in a tile of sites and variants, by matrix products.

Let r be a site's scores, g a variant's dosages, W the fractions and Q the covariates' basis. The
tested columns are Z = diag(g) W. Since r is orthogonal to Q and has length 1,

    s = Zᵀr,   A = ZᵀZ − (QᵀZ)ᵀ(QᵀZ),   R² = sᵀA⁻¹s,   and along a direction d, (dᵀs)² / dᵀA d.

A depends only on the variant, and s for all pairs is one product of the dosages with the vectors
r ∘ w. An axis of length 3 indexes the tests of `pair_statistic`: bulk, marginal and joint.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import batched_identity, batched_inverse, compute_gram
from jaxtca.qtl.normal_scores import RankTransform, compute_normal_scores
from jaxtca.qtl.pair_statistic import KNOT_COUNT, MAX_KNOT
from jaxtca.stats.status import check_sites

# Variants per matrix product: enough for full throughput, and few enough to fit a CPU's cache.
VARIANT_CHUNK_SIZE = 256
# A has a rounding error of a few machine epsilons. A ridge of this many epsilons on its diagonal
# suppresses the directions in which it is singular.
RIDGE_EPSILONS = 100


class QTLNullModel(NamedTuple):
    """The model without a variant, which all pairs share.

    Attributes:
        basis: Orthonormal columns that span the fractions, covariates and hidden factors.
        fraction_basis: The Q factor of the fractions.
        fraction_r_factor: Their R factor, so that they are `fraction_basis @ fraction_r_factor`.
        min_sample_count: The number of observed samples that a site needs.
        bounded: Whether the values are betas.
    """

    basis: Float[np.ndarray, "n p"]
    fraction_basis: Float[np.ndarray, "n k"]
    fraction_r_factor: Float[np.ndarray, "k k"]
    min_sample_count: int
    bounded: bool


class ScanParameters(NamedTuple):
    """The inputs that all tiles share.

    Attributes:
        null_model: The model without a variant.
        rank_transform: Converts residuals to normal scores.
        permuted_scores: Random permutations of the normal scores.
        statistic_table: From `pair_statistic.tabulate_statistics`.
        report_thresholds: For each test, the R² above which a pair may belong in the pairs file.
    """

    null_model: QTLNullModel
    rank_transform: RankTransform
    permuted_scores: Float[np.ndarray, "permutations n"]
    statistic_table: Float[np.ndarray, "3 knots"]
    report_thresholds: Float[np.ndarray, " 3"]


class VariantSpans(NamedTuple):
    """Each site's half-open range of variants within its tile. It is empty for a padding site."""

    start: Int[np.ndarray, "... sites"]
    stop: Int[np.ndarray, "... sites"]


class TileMaxima(NamedTuple):
    """Each site's maximum statistic within one tile, and its null distribution.

    Attributes:
        status: `SiteStatus` codes.
        lead_variant: The index, within the tile, of the variant with the largest statistic.
        statistic: That statistic.
        null_mean: The mean of the maximum statistic over the permutations.
        null_variance: Its variance over the permutations.
        reported_start: The first variant that exceeds a report threshold.
        reported_stop: One past the last such variant, or 0 if there is none.
    """

    status: Int[Leaf, "... sites"]
    lead_variant: Int[Leaf, "... sites"]
    statistic: Float[Leaf, "... sites"]
    null_mean: Float[Leaf, "... sites"]
    null_variance: Float[Leaf, "... sites"]
    reported_start: Int[Leaf, "... sites"]
    reported_stop: Int[Leaf, "... sites"]


class _RunningMaxima(NamedTuple):
    """Each test's largest R² over the chunks so far, and the range of variants to report."""

    r_squared: Float[Array, "3 sites"]
    lead_variant: Int[Array, "3 sites"]
    permuted_r_squared: Float[Array, "3 sites permutations"]
    reported_start: Int[Array, " sites"]
    reported_stop: Int[Array, " sites"]


def find_lead_variants(
    tiles: Float[Array, "tiles values"], parameters: ScanParameters, spans: VariantSpans
) -> TileMaxima:
    """Find each site's lead variant in each tile of a block.

    A row of `tiles` holds the sites' values followed by the variants' dosages, flattened.
    """
    return jax.lax.map(lambda item: _find_tile_maxima(item[0], item[1], parameters), (tiles, spans))


def compute_pair_statistics(
    tiles: Float[Array, "tiles values"], parameters: ScanParameters, spans: VariantSpans
) -> Float[Array, "tiles variants sites"]:
    """Compute every pair's statistic in each tile of a block. It is −∞ outside a site's window."""
    return jax.lax.map(
        lambda item: _compute_tile_statistics(item[0], item[1], parameters), (tiles, spans)
    )


def center_dosages(dosages: Float[Array, "variants n"]) -> Float[Array, "variants n"]:
    """Subtract each variant's mean dosage, and impute a missing call by that mean."""
    return jnp.nan_to_num(dosages - jnp.nanmean(dosages, axis=1, keepdims=True))


def _find_tile_maxima(tile: Array, spans: VariantSpans, parameters: ScanParameters) -> TileMaxima:
    null_model = parameters.null_model
    site_count = len(spans.start)
    tile = tile.reshape(-1, len(null_model.basis))
    sites = check_sites(tile[:site_count], null_model.min_sample_count, null_model.bounded)
    # The permutations are tested as additional sites.
    values = jnp.concatenate([sites.centered, parameters.permuted_scores])
    observed = jnp.concatenate([sites.observed, jnp.ones_like(parameters.permuted_scores)])
    weighted_scores = _compute_weighted_scores(values, observed, parameters)

    def add_chunk(chunk_index: Array, maxima: _RunningMaxima) -> _RunningMaxima:
        offset = chunk_index * VARIANT_CHUNK_SIZE
        dosages = jax.lax.dynamic_slice_in_dim(tile, site_count + offset, VARIANT_CHUNK_SIZE)
        r_squared = _compute_r_squared(dosages, weighted_scores, null_model)
        start = jnp.clip(spans.start - offset, 0, VARIANT_CHUNK_SIZE)
        stop = jnp.clip(spans.stop - offset, 0, VARIANT_CHUNK_SIZE)
        indices = jnp.arange(VARIANT_CHUNK_SIZE, dtype=jnp.int32)[:, None]
        in_window = (indices >= start[None]) & (indices < stop[None])
        site_r_squared = jnp.where(in_window[None], r_squared[:, :, :site_count], -1)
        chunk_maximum = site_r_squared.max(1)
        is_maximum = site_r_squared == chunk_maximum[:, None]
        chunk_lead = offset + jnp.where(is_maximum, indices[None], VARIANT_CHUNK_SIZE).min(1)
        is_reported = (site_r_squared > parameters.report_thresholds[:, None, None]).any(0)
        permuted_maximum = _compute_span_maxima(r_squared[:, :, site_count:], start, stop)
        reported_start = jnp.where(is_reported, offset + indices, len(tile)).min(0)
        reported_stop = jnp.where(is_reported, offset + indices + 1, 0).max(0)
        is_larger = chunk_maximum > maxima.r_squared
        return _RunningMaxima(
            r_squared=jnp.maximum(chunk_maximum, maxima.r_squared),
            lead_variant=jnp.where(is_larger, chunk_lead, maxima.lead_variant),
            permuted_r_squared=jnp.maximum(permuted_maximum, maxima.permuted_r_squared),
            reported_start=jnp.minimum(reported_start, maxima.reported_start),
            reported_stop=jnp.maximum(reported_stop, maxima.reported_stop),
        )

    initial_maxima = _RunningMaxima(
        r_squared=jnp.full((3, site_count), -1, tile.dtype),
        lead_variant=jnp.zeros((3, site_count), jnp.int32),
        permuted_r_squared=jnp.zeros((3, site_count, len(parameters.permuted_scores)), tile.dtype),
        reported_start=jnp.full(site_count, len(tile), jnp.int32),
        reported_stop=jnp.zeros(site_count, jnp.int32),
    )
    # Trailing chunks that hold only padding are skipped.
    chunk_count = -(-spans.stop.max() // VARIANT_CHUNK_SIZE)
    maxima = jax.lax.fori_loop(jnp.int32(0), chunk_count, add_chunk, initial_maxima)
    statistics = _interpolate_statistics(maxima.r_squared, parameters)
    lead_variant = jnp.take_along_axis(maxima.lead_variant, statistics.argmax(0)[None], axis=0)[0]
    null_statistics = _interpolate_statistics(maxima.permuted_r_squared, parameters).max(0)
    return TileMaxima(
        status=sites.status,
        lead_variant=lead_variant,
        statistic=statistics.max(0),
        null_mean=null_statistics.mean(1),
        null_variance=null_statistics.var(1, ddof=1),
        reported_start=maxima.reported_start,
        reported_stop=maxima.reported_stop,
    )


def _compute_tile_statistics(
    tile: Array, spans: VariantSpans, parameters: ScanParameters
) -> Float[Array, "variants sites"]:
    null_model = parameters.null_model
    site_count = len(spans.start)
    tile = tile.reshape(-1, len(null_model.basis))
    sites = check_sites(tile[:site_count], null_model.min_sample_count, null_model.bounded)
    weighted_scores = _compute_weighted_scores(sites.centered, sites.observed, parameters)

    def compute_chunk_statistics(dosages: Array) -> Array:
        r_squared = _compute_r_squared(dosages, weighted_scores, null_model)
        return _interpolate_statistics(r_squared, parameters).max(0)

    chunks = tile[site_count:].reshape(-1, VARIANT_CHUNK_SIZE, tile.shape[1])
    statistics = jax.lax.map(compute_chunk_statistics, chunks).reshape(-1, site_count)
    indices = jnp.arange(len(statistics))[:, None]
    in_window = (indices >= spans.start[None]) & (indices < spans.stop[None])
    return jnp.where(in_window, statistics, -jnp.inf)


def _compute_weighted_scores(
    values: Array, observed: Array, parameters: ScanParameters
) -> Float[Array, "n k sites"]:
    """Compute r ∘ w for every site and every column w of the fractions' basis."""
    basis = jnp.asarray(parameters.null_model.basis)
    scores = compute_normal_scores(values, observed, basis, parameters.rank_transform)
    return parameters.null_model.fraction_basis[:, :, None] * scores.T[:, None, :]


def _compute_r_squared(
    dosages: Float[Array, "variants n"],
    weighted_scores: Float[Array, "n k sites"],
    null_model: QTLNullModel,
) -> Float[Array, "3 variants sites"]:
    """Compute the R² of the bulk test, of the best single cell type, and of the joint test."""
    n, k, site_count = weighted_scores.shape
    g = center_dosages(dosages)
    information = _compute_information(g, null_model)
    inverse = batched_inverse(information)
    # The fractions sum to 1, so the bulk direction is the sum of the cell types' directions.
    r_factor = null_model.fraction_r_factor
    directions = jnp.column_stack([r_factor.sum(1), r_factor])
    squared_norms = jnp.einsum("ad,bd,abv->dv", directions, directions, information)
    s = (g @ weighted_scores.reshape(n, k * site_count)).reshape(len(g), k, site_count)

    unit_directions = directions[:, :, None] / jnp.sqrt(squared_norms)[None]
    directional = jnp.einsum("adv,vas->vds", unit_directions, s) ** 2
    joint = (s * jnp.einsum("abv,vbs->vas", inverse, s)).sum(1)
    return jnp.stack([directional[:, 0], directional[:, 1:].max(1), joint])


def _compute_information(
    g: Float[Array, "variants n"], null_model: QTLNullModel
) -> Float[Array, "k k variants"]:
    """Compute A for every variant, including its ridge."""
    n, k = null_model.fraction_basis.shape
    products = (null_model.fraction_basis[:, :, None] * null_model.basis[:, None, :]).reshape(n, -1)
    projections = (g @ products).reshape(len(g), k, -1)
    gram = compute_gram(g**2, jnp.asarray(null_model.fraction_basis))
    ridge = RIDGE_EPSILONS * jnp.finfo(g.dtype).eps * jnp.trace(gram)[None, None] / k
    explained = jnp.einsum("vap,vbp->abv", projections, projections)
    return gram - explained + ridge * batched_identity(k, len(g))


def _compute_span_maxima(
    values: Float[Array, "3 variants permutations"], start: Array, stop: Array
) -> Float[Array, "3 sites permutations"]:
    """Compute the maximum over each site's range of variants, or 0 for an empty range.

    This is a range-maximum query on a sparse table. Each level holds the maxima of all runs of
    `width` variants, and two such runs cover any range of up to twice that width.
    """
    lengths = (stop - start)[None, :, None]
    maxima = jnp.zeros((len(values), len(start), values.shape[2]), values.dtype)
    run_maxima = values
    for level in range(VARIANT_CHUNK_SIZE.bit_length()):
        width = 1 << level
        left = jnp.take(run_maxima, start, axis=1, mode="clip")
        right = jnp.take(run_maxima, stop - width, axis=1, mode="clip")
        maxima = jnp.where(lengths >= width, jnp.maximum(left, right), maxima)
        run_maxima = jnp.maximum(run_maxima[:, :-width], run_maxima[:, width:])
    return maxima


def _interpolate_statistics(
    r_squared: Float[Array, "3 a ..."], parameters: ScanParameters
) -> Float[Array, "3 a ..."]:
    """Convert each test's R² to its statistic, by linear interpolation in the table."""
    knots = jnp.sqrt(-jnp.log1p(-jnp.clip(r_squared, 0, 1))) * ((KNOT_COUNT - 1) / MAX_KNOT)
    knots = jnp.minimum(knots, KNOT_COUNT - 1)
    lower_indices = jnp.minimum(knots.astype(jnp.int32), KNOT_COUNT - 2)
    gather = jax.vmap(lambda table, indices: table[indices])
    lower = gather(parameters.statistic_table, lower_indices)
    upper = gather(parameters.statistic_table, lower_indices + 1)
    return lower + (knots - lower_indices) * (upper - lower)
