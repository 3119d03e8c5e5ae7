"""The block function that turns the intensities of each array into betas.

In order: the channel of each type I probe (Zhou et al. 2017), non-linear dye bias, detection by
pOOBAH (Zhou et al. 2018) and background subtraction by noob (Triche et al. 2013).

Every correction is a monotone function of the intensity. So each is estimated from histograms and
applied as a lookup table over their bins, and nothing is sorted.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import erfc
from jaxtyping import Array, Bool, Float, Int

from jaxtca.linalg import Leaf

GREEN, RED = 0, 1
# The bins keep this many significant bits of a 16-bit intensity. They are exact below 1,024, which
# includes the background, and above it they change a beta by at most 0.0005.
_SIGNIFICANT_BITS = 10
BIN_COUNT = (18 - _SIGNIFICANT_BITS) << (_SIGNIFICANT_BITS - 1)
_BIN_SHIFTS = np.maximum((np.arange(BIN_COUNT) >> (_SIGNIFICANT_BITS - 1)) - 1, 0)
_BIN_STARTS = (np.arange(BIN_COUNT) - (_BIN_SHIFTS << (_SIGNIFICANT_BITS - 1))) << _BIN_SHIFTS
_BIN_CENTERS = _BIN_STARTS + ((1 << _BIN_SHIFTS) - 1) / 2
# The threshold on pOOBAH's p-value in Zhou et al. (2018).
MAX_DETECTION_P = 0.05
# Triche et al. (2013) add this to each signal, which stabilises the betas of weak probes.
_NOOB_OFFSET = 15
# A lower bound on noob's mean signal, which matters only for an array without any.
_MIN_MEAN_SIGNAL = 10
_HUBER_THRESHOLD = 1.5
_MAD_TO_STD = 1.4826
# This resolves the range of the intensities to 0.004.
_BISECTION_STEP_COUNT = 24
# Below this z-score, the truncated normal's mean is taken from its asymptotic expansion.
_MIN_EXACT_Z = -8.0


class ProbeDesign(NamedTuple):
    """What all arrays of a platform share.

    An array has a column for each probe's unmethylated or only bead type, and then one for each
    type I probe's methylated bead type.

    Attributes:
        type_one_rows: The indices of the type I probes.
        is_red: For each of those, whether it is designed for the red channel.
    """

    type_one_rows: Int[Leaf, " type_one"]
    is_red: Bool[Leaf, " type_one"]


class CorrectedArray(NamedTuple):
    """The results for one array, or for several with a leading axis.

    Attributes:
        betas: Corrected, and NaN where a probe is not detected.
        raw_betas: Uncorrected, and NaN only where a bead type is absent.
        signals: The corrected sum of both alleles.
        intensity: The mean uncorrected sum of both alleles.
        channel_agreement: The proportion of type I probes that are brighter in their designed
            channel, averaged over both designs. It is 0.5 for noise.
        background: By channel, the median out-of-band intensity.
        detection_limit: By channel, the lowest intensity that is detected.
    """

    betas: Float[Leaf, "*arrays probes"]
    raw_betas: Float[Leaf, "*arrays probes"]
    signals: Float[Leaf, "*arrays probes"]
    intensity: Float[Leaf, "*arrays"]
    channel_agreement: Float[Leaf, "*arrays"]
    background: Int[Leaf, "*arrays 2"]
    detection_limit: Int[Leaf, "*arrays 2"]


def correct_arrays(
    values: Int[Array, "arrays values"], design: ProbeDesign, _by_array: None
) -> CorrectedArray:
    """Correct each row, which has the green columns and then the red ones.

    A bead type that the array lacks has the intensity 0 in both channels.
    """
    intensities = values.astype(jnp.int32).reshape(len(values), 2, -1)
    return jax.lax.map(partial(_correct_array, design=design), intensities)


def _correct_array(intensities: Int[Array, "2 beads"], design: ProbeDesign) -> CorrectedArray:
    rows = design.type_one_rows
    probe_count = intensities.shape[1] - len(rows)
    first_beads = intensities[:, :probe_count]
    # Channel × allele (methylated, unmethylated) × type I probe.
    pairs = jnp.stack([intensities[:, probe_count:], first_beads[:, rows]], axis=1)
    is_pair_present = (pairs.max(0) > 0).all(0)
    is_first_present = first_beads.max(0) > 0
    is_present = is_first_present.at[rows].set(is_pair_present)

    pair_maxima = pairs.max(1)
    is_red = _infer_channels(pairs, is_pair_present, design.is_red)
    is_in_band = jnp.stack([is_pair_present & ~is_red, is_pair_present & is_red])
    in_band = jax.vmap(_count_bins)(pairs, is_in_band)
    out_of_band = jax.vmap(_count_bins)(pairs, is_in_band[::-1])
    type_two = jax.vmap(_count_bins, (0, None))(first_beads, is_first_present.at[rows].set(False))

    unbiased = jax.vmap(_correct_dye_bias)(in_band, in_band[::-1])
    tables = jax.vmap(_subtract_background)(unbiased, in_band + type_two, out_of_band)
    background, limits = (
        jax.vmap(_find_quantile, (0, None))(out_of_band, probability)
        for probability in (0.5, 1 - MAX_DETECTION_P)
    )
    is_detected = is_present & (first_beads.at[:, rows].set(pair_maxima) >= limits[:, None]).any(0)

    def select_alleles(transform: Callable[[int, Array], Array], is_red: Array) -> Array:
        """Return allele × probe. A type II probe has M in green and U in red."""
        green, red = (transform(channel, pairs[channel]) for channel in (GREEN, RED))
        alleles = jnp.stack([transform(channel, first_beads[channel]) for channel in (GREEN, RED)])
        return alleles.at[:, rows].set(jnp.where(is_red[None], red, green))

    corrected = select_alleles(lambda channel, values: tables[channel][_find_bins(values)], is_red)
    raw = select_alleles(lambda _, values: values.astype(float), design.is_red)
    contrast = jnp.sign(pair_maxima[RED] - pair_maxima[GREEN]).astype(float)
    red_contrast, green_contrast = (
        _average(contrast, is_pair_present & mask) for mask in (design.is_red, ~design.is_red)
    )
    signals, raw_signals = corrected[0] + corrected[1], raw[0] + raw[1]
    raw_betas = jnp.maximum(raw[0], 1) / jnp.maximum(raw_signals, 2)
    return CorrectedArray(
        betas=jnp.where(is_detected, corrected[0] / signals, jnp.nan),
        raw_betas=jnp.where(is_present, raw_betas, jnp.nan),
        signals=signals,
        intensity=_average(raw_signals, is_present),
        channel_agreement=0.5 + (red_contrast - green_contrast) / 4,
        background=background,
        detection_limit=limits,
    )


def _average(values: Array, mask: Array) -> Array:
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)


def _find_bins(intensities: Array) -> Array:
    shifts = jnp.maximum(32 - _SIGNIFICANT_BITS - jax.lax.clz(intensities), 0)
    return (shifts << (_SIGNIFICANT_BITS - 1)) + (intensities >> shifts)


def _count_bins(intensities: Array, mask: Array) -> Int[Array, " bins"]:
    """Return the histogram of the `intensities` where `mask`, along their last axis, is true."""
    weights = jnp.broadcast_to(mask, intensities.shape).astype(jnp.int32)
    return jnp.zeros(BIN_COUNT, jnp.int32).at[_find_bins(intensities).ravel()].add(weights.ravel())


def _find_quantile_bin(counts: Int[Array, " bins"], probability: float) -> Array:
    """Return the first bin at which the distribution function reaches `probability`."""
    cumulative = jnp.cumsum(counts)
    return (cumulative < probability * cumulative[-1]).sum()


def _find_quantile(counts: Int[Array, " bins"], probability: float) -> Array:
    return jnp.asarray(_BIN_STARTS, jnp.int32)[_find_quantile_bin(counts, probability)]


def _infer_channels(pairs: Array, is_present: Array, is_designed_red: Array) -> Array:
    """Return whether each type I probe is red. A SNP at the extension base can switch it.

    It is the brighter channel, unless even that is within the background.
    """
    maxima = pairs.max(1)
    is_brighter_red = maxima[RED] > maxima[GREEN]
    dimmer = jnp.where(is_brighter_red[None], pairs[GREEN], pairs[RED])
    limit = _find_quantile(_count_bins(dimmer, is_present), 1 - MAX_DETECTION_P)
    return jnp.where(maxima.max(0) < limit, is_designed_red, is_brighter_red)


def _correct_dye_bias(
    counts: Int[Array, " bins"], other_counts: Int[Array, " bins"]
) -> Float[Array, " bins"]:
    """Map each bin's intensity to its mean with the same quantile of the other channel.

    The arguments are the histograms of the in-band type I intensities. Between observed values the
    map is linear. It is proportional below the lowest, and a shift above the highest.
    """
    centers = jnp.asarray(_BIN_CENTERS, float)
    cumulative, other_cumulative = jnp.cumsum(counts), jnp.cumsum(other_counts)
    rank_ratio = (other_cumulative[-1] - 1) / jnp.maximum(cumulative[-1] - 1, 1)
    other_ranks = jnp.rint((cumulative - (counts + 1) / 2) * rank_ratio).astype(jnp.int32)
    other_bins = jnp.minimum(
        jnp.searchsorted(other_cumulative, other_ranks, "right"), BIN_COUNT - 1
    )
    midpoints = (centers + centers[other_bins]) / 2

    bins = jnp.arange(BIN_COUNT)
    lower = jax.lax.cummax(jnp.where(counts > 0, bins, 0))
    upper = jax.lax.cummin(jnp.where(counts > 0, bins, BIN_COUNT), reverse=True)
    is_interpolated = upper < BIN_COUNT
    upper = jnp.minimum(upper, BIN_COUNT - 1)
    lower_values = jnp.where(lower > 0, midpoints[lower], 0)
    slopes = (midpoints[upper] - lower_values) / jnp.maximum(centers[upper] - centers[lower], 1)
    return lower_values + jnp.where(is_interpolated, slopes, 1) * (centers - centers[lower])


def _subtract_background(
    values: Float[Array, " bins"],
    foreground_counts: Int[Array, " bins"],
    background_counts: Int[Array, " bins"],
) -> Float[Array, " bins"]:
    """Return E[S | S + B = value] plus the offset, for S ~ Exp(mean α) and B ~ N(μ, σ²).

    It is the mean of N(value − μ − σ² / α, σ²) truncated at zero.
    """
    locations, scales = jax.vmap(_estimate_huber_location, (None, 0))(
        values, jnp.stack([background_counts, foreground_counts])
    )
    mu, sigma = locations[0], jnp.maximum(scales[0], 1)
    alpha = jnp.maximum(locations[1] - mu, _MIN_MEAN_SIGNAL)
    z = (values - mu - sigma**2 / alpha) / sigma
    exact_z = jnp.maximum(z, _MIN_EXACT_Z)
    mills_ratio = jnp.sqrt(2 / jnp.pi) * jnp.exp(-(exact_z**2) / 2) / erfc(-exact_z / jnp.sqrt(2))
    tail_z = -jnp.minimum(z, _MIN_EXACT_Z)
    # Laplace's continued fraction, which has no cancellation.
    tail_mean = 1 / (tail_z + 2 / (tail_z + 3 / tail_z))
    return sigma * jnp.where(z > _MIN_EXACT_Z, z + mills_ratio, tail_mean) + _NOOB_OFFSET


def _estimate_huber_location(
    values: Float[Array, " bins"], counts: Int[Array, " bins"]
) -> tuple[Array, Array]:
    """Return Huber's location of a histogram, and the scaled MAD that it is computed with."""
    weights = counts / jnp.maximum(counts.sum(), 1).astype(values.dtype)
    median = values[_find_quantile_bin(counts, 0.5)]
    distances = jnp.abs(values - median)
    scale = _MAD_TO_STD * _find_root(
        lambda mad: jnp.where(distances <= mad, weights, 0).sum() - 0.5, values[-1]
    )
    bound = _HUBER_THRESHOLD * jnp.maximum(scale, 1)
    location = _find_root(
        lambda center: (weights * jnp.clip(center - values, -bound, bound)).sum(), values[-1]
    )
    return location, scale


def _find_root(function: Callable[[Array], Array], maximum: Array) -> Array:
    """Find the root of a non-decreasing function in [0, `maximum`], by bisection."""

    def halve_interval(_: int, interval: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = interval
        middle = (low + high) / 2
        is_below = function(middle) < 0
        return jnp.where(is_below, middle, low), jnp.where(is_below, high, middle)

    interval = jnp.zeros_like(maximum), maximum
    return jax.lax.fori_loop(0, _BISECTION_STEP_COUNT, halve_interval, interval)[1]
