"""Binning of the values, so that the cost of a sweep does not depend on the number of samples.

The values of one group in one bin are replaced by their two-point Gauss quadrature rule: two nodes
with counts that match the values' number, mean, variance and third moment. A sum over the values
is then exact for any cubic, and for any function if the bin holds at most two values.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

# A kernel whose density is a million times below the largest is negligible in a bin.
_MAX_LOG_DENSITY_RATIO = np.log(1e6)
# The maximum change of a kernel's distance across a bin, in standard deviations. The binning error
# is proportional to its fourth power; bench/screening/exact.py measures it.
_MAX_DISTANCE_PER_BIN = 1.25
# Bins are split until their number is a multiple of this, so that similar sets of kernels share a
# compiled program.
_BIN_COUNT_MULTIPLE = 16
# The rounding error of the variance in a bin of width 1 whose values are all equal.
_MIN_VARIANCE = 1e-6


class BinnedValues(NamedTuple):
    """Quadrature nodes and their counts. Row 0 pools all groups, and row 1 + g is group g."""

    nodes: Float[Array, "nodes rows sites"]
    counts: Float[Array, "nodes rows sites"]


def choose_bin_edges(grid: np.ndarray, log_density: np.ndarray) -> np.ndarray:
    """Choose bin edges among the points of a fine `grid`, given log f_k as points × kernels.

    Within a bin one kernel has the largest density, so that log [f_k / max_j f_j] is smooth. A
    kernel's distance is √(−2 × that), which changes fastest where two kernels overlap.
    """
    log_ratios = log_density - log_density.max(1, keepdims=True)
    log_ratios = np.maximum(log_ratios, -_MAX_LOG_DENSITY_RATIO)
    dominant_kernel = log_ratios.argmax(1)
    change = np.abs(np.diff(np.sqrt(-2 * log_ratios), axis=0)).max(1)
    # Where kernels overlap, the same limit applies to the z-score under the dominant kernel.
    z_scores = np.sqrt(2 * np.minimum(log_density.max(0) - log_density, _MAX_LOG_DENSITY_RATIO))
    z_change = np.abs(np.diff(z_scores, axis=0))[np.arange(len(change)), dominant_kernel[1:]]
    change = np.where(change > 0, np.maximum(change, z_change), 0)
    distance = np.append(0, np.cumsum(change))
    dominance_changes = 1 + np.flatnonzero(np.diff(dominant_kernel))
    # Where only one kernel has density, a bin can be too wide for float32 to resolve its values.
    # That is harmless only if the density ratios are constant over the whole bin.
    plateau_ends = 1 + np.flatnonzero(np.diff(change == 0))
    breakpoints = np.unique(np.concatenate([[0], dominance_changes, plateau_ends, [len(grid) - 1]]))
    index_arrays = [breakpoints]
    for start, stop in zip(distance[breakpoints[:-1]], distance[breakpoints[1:]], strict=True):
        bin_count = int(np.ceil((stop - start) / _MAX_DISTANCE_PER_BIN))
        interior = np.linspace(start, stop, bin_count + 1)[1:-1]
        index_arrays.append(np.searchsorted(distance, interior))
    indices = np.unique(np.concatenate(index_arrays))
    while (len(indices) - 1) % _BIN_COUNT_MULTIPLE and (np.diff(indices) > 1).any():
        widest = np.argmax(np.where(np.diff(indices) > 1, np.diff(distance[indices]), -1))
        indices = np.insert(indices, widest + 1, (indices[widest] + indices[widest + 1]) // 2)
    return grid[indices]


def bin_values(
    values: Float[Array, "sites samples"],
    groups: Int[Array, "#sites samples"],
    group_count: int,
    edges: Float[Array, " edges"],
) -> BinnedValues:
    """Compute each bin's quadrature rule. Values are clipped to the edges; NaN is ignored."""
    observed = ~jnp.isnan(values)
    x = jnp.clip(jnp.where(observed, values, edges[0]), edges[0], edges[-1])
    bin_index = jnp.searchsorted(edges[1:-1], x, side="right")
    centers = (edges[1:] + edges[:-1]) / 2
    widths = jnp.diff(edges)
    t = (x - centers[bin_index]) / widths[bin_index]

    powers = jnp.stack([jnp.ones_like(t), t, t**2, t**3], axis=-1) * observed[..., None]
    site_index = jnp.arange(len(values))[:, None]
    power_sums = jnp.zeros((len(centers), group_count, len(values), 4))
    power_sums = power_sums.at[bin_index, groups, site_index].add(powers)
    power_sums = jnp.concatenate([power_sums.sum(1, keepdims=True), power_sums], axis=1)

    rule = _compute_gauss_rule(power_sums)
    nodes = jnp.tile(centers, 2)[:, None, None] + jnp.tile(widths, 2)[:, None, None] * rule.nodes
    return BinnedValues(nodes, rule.counts)


def _compute_gauss_rule(power_sums: Float[Array, "bins rows sites 4"]) -> BinnedValues:
    """Compute the two-point rule from the sums of 1, t, t² and t³ over values t in [−1/2, 1/2].

    About the mean, the nodes are the roots of the orthogonal polynomial u² − (m₃ / m₂) u − m₂.
    """
    count = power_sums[..., 0]
    mean, mean_square, mean_cube = (
        power_sums[..., power] / jnp.maximum(count, 1) for power in (1, 2, 3)
    )
    variance = jnp.maximum(mean_square - mean**2, _MIN_VARIANCE)
    third_moment = mean_cube - 3 * mean * mean_square + 2 * mean**3
    midpoint = third_moment / variance / 2
    half_width = jnp.sqrt(midpoint**2 + variance)
    upper_proportion = (half_width - midpoint) / (2 * half_width)
    nodes = jnp.concatenate([mean + midpoint - half_width, mean + midpoint + half_width])
    counts = jnp.concatenate([count * (1 - upper_proportion), count * upper_proportion])
    # Only rounding can put a node outside its bin.
    return BinnedValues(jnp.clip(nodes, -1 / 2, 1 / 2), counts)
