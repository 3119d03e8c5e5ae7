"""Gibbs sampling of the shared kernels, with a maximum-likelihood update of α in each sweep.

The prior is normal-inverse-gamma: σ² ~ InverseGamma(a, b) and μ | σ ~ Normal(1/2, σ² / λ), for
values that span about [0, 1]. Truncation breaks its conjugacy, since each value's density is
divided by the kernel's mass in [0, 1]. So (μ, log σ) is drawn from its exact conditional by slice
sampling, which needs only each kernel's count, sum and sum of squares.
"""

import math
from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import digamma, erfc
from jaxtyping import Array, Float

from jaxtca.screening.data import compute_density_ratio, compute_normal_log_density
from jaxtca.screening.memberships import (
    Memberships,
    count_memberships,
    draw_memberships,
    split_into_chunks,
)
from jaxtca.screening.prng import SiteKeys, draw_gamma, draw_uniform, fold_in

# a, b and λ. They are equivalent to two observations for a σ near 0.01, and to 0.01 of one for μ.
PRIOR_SHAPE = 1.0
PRIOR_SCALE = 1e-4
PRIOR_WEIGHT = 0.01
# A truncated kernel's mean stays within this many sd of [0, 1]. A point mass at zero would
# otherwise drive it to where its mass in [0, 1] underflows.
MAX_MEAN_OFFSET_IN_SDS = 2.0

# The likelihood of α is maximal at 0 for a kernel that few sites use, and at ∞ for identical sites.
_ALPHA_RANGE = (0.02, 1000.0)
# The slice sampler is exact for any initial width, and each rejection halves the interval. The
# width is this many standard errors, but at most `_MAX_SLICE_WIDTH` σ for μ, or that much of log σ.
_SLICE_WIDTH_IN_SES = 40
_MAX_SLICE_WIDTH = 4
_MAX_SLICE_DRAWS = 50


class KernelParameters(NamedTuple):
    """The kernels' parameters. α = 0 marks padding, so that one program serves several K."""

    mean: Float[Array, " kernels"]
    log_sd: Float[Array, " kernels"]
    alpha: Float[Array, " kernels"]


class KernelShapes(NamedTuple):
    """The parameters that the slice sampler draws."""

    mean: Float[Array, " kernels"]
    log_sd: Float[Array, " kernels"]


class KernelSufficientStatistics(NamedTuple):
    """The number of each kernel's values, and their sums of x − μ and (x − μ)² at its current μ."""

    value_count: Float[Array, " kernels"]
    deviation_sum: Float[Array, " kernels"]
    sum_squares: Float[Array, " kernels"]


class KernelPosteriorMeans(NamedTuple):
    """The posterior means of the kernels' parameters and of each site's weights."""

    kernels: KernelParameters
    weights: Float[Array, "sites kernels"]


class _KernelChainState(NamedTuple):
    kernels: KernelParameters
    memberships: Memberships
    running_mean: KernelPosteriorMeans


class _SliceState(NamedTuple):
    uniform_count: Array
    left: Array
    right: Array
    step: Array
    done: Array


def sample_kernels(
    values: Float[Array, "sites samples"],
    keys: SiteKeys,
    initial: KernelParameters,
    sweep_count: Array,
    bounded: bool,
    estimate_alpha: bool,
) -> KernelPosteriorMeans:
    """Run one chain, and return the posterior means over its second half."""
    x = split_into_chunks(values)
    kernel_count = len(initial.mean)
    is_active = initial.alpha > 0

    def assign_values(keys: SiteKeys, kernels: KernelParameters, weights: Array) -> Memberships:
        log_mass = compute_log_mass(kernels.mean, kernels.log_sd) if bounded else 0
        log_peak = jnp.where(is_active, -kernels.log_sd - log_mass, -jnp.inf)
        # A list, not an array: XLA then fuses all kernels into one pass, which is 4 times faster.
        log_densities = [
            compute_normal_log_density(x, *parameters)
            for parameters in zip(kernels.mean, jnp.exp(kernels.log_sd), log_peak, strict=True)
        ]
        maximum = reduce(jnp.maximum, log_densities)
        densities = [compute_density_ratio(log_density, maximum) for log_density in log_densities]
        return draw_memberships(keys, densities, weights)

    def run_sweep(sweep_index: Array, state: _KernelChainState) -> _KernelChainState:
        sweep_keys = fold_in(keys, sweep_index)
        counts = count_memberships(state.memberships, kernel_count)
        shapes = KernelShapes(state.kernels.mean, state.kernels.log_sd)
        statistics = _compute_sufficient_statistics(x, state.memberships, counts, shapes.mean)
        kernel_keys = fold_in(sweep_keys[:, :1], jnp.arange(3, 3 + kernel_count))
        shapes = draw_kernels(kernel_keys, shapes, statistics, bounded)
        alpha = update_alpha(state.kernels.alpha, counts) if estimate_alpha else state.kernels.alpha
        kernels = KernelParameters(shapes.mean, shapes.log_sd, alpha)
        concentration = alpha[:, None] + counts
        weights = draw_gamma(fold_in(sweep_keys, 0), concentration)

        # The rate is 1 throughout the first half of the chain, which discards it.
        rate = 1 / jnp.maximum(sweep_index - sweep_count // 2, 1)
        latest = KernelPosteriorMeans(kernels, (concentration / concentration.sum(0)[None]).T)
        running_mean = jax.tree.map(
            lambda old, new: old + rate * (new - old), state.running_mean, latest
        )
        memberships = assign_values(fold_in(sweep_keys, 1), kernels, weights)
        return _KernelChainState(kernels, memberships, running_mean)

    equal_weights = jnp.ones((kernel_count, len(values)))
    memberships = assign_values(fold_in(keys, 0), initial, equal_weights)
    state = _KernelChainState(initial, memberships, KernelPosteriorMeans(initial, equal_weights.T))
    return jax.lax.fori_loop(1, sweep_count + 1, run_sweep, state).running_mean


def compute_log_mass(mean: Array, log_sd: Array) -> Array:
    """Compute the log of a normal distribution's mass in [0, 1]."""
    reflected_mean = jnp.minimum(mean, 1 - mean)
    scale = jnp.exp(-log_sd) / math.sqrt(2)
    return jnp.log((erfc(-reflected_mean * scale) - erfc((1 - reflected_mean) * scale)) / 2)


def draw_kernels(
    keys: SiteKeys, current: KernelShapes, statistics: KernelSufficientStatistics, bounded: bool
) -> KernelShapes:
    """Update μ and log σ twice each, by slice sampling from their conditional posterior."""
    n, deviation_sum, sum_squares = statistics

    def compute_log_posterior(mean: Array, log_sd: Array) -> Array:
        shift = mean - current.mean
        squares = sum_squares - 2 * shift * deviation_sum + n * shift**2
        squares += PRIOR_WEIGHT * (mean - 0.5) ** 2 + 2 * PRIOR_SCALE
        # Relative to the current σ, so that float32 resolves the terms that n multiplies.
        log_sd_term = (n + 2 * PRIOR_SHAPE + 1) * (log_sd - current.log_sd)
        log_density = -log_sd_term - squares * jnp.exp(-2 * log_sd) / 2
        if not bounded:
            return log_density
        is_in_support = jnp.abs(mean - 0.5) < 0.5 + MAX_MEAN_OFFSET_IN_SDS * jnp.exp(log_sd)
        return jnp.where(is_in_support, log_density - n * compute_log_mass(mean, log_sd), -jnp.inf)

    def update_coordinate(move_index: Array, shapes: KernelShapes) -> KernelShapes:
        mean, log_sd = shapes
        width = jnp.minimum(_SLICE_WIDTH_IN_SES / n**0.5, _MAX_SLICE_WIDTH)
        mean_width = width * jnp.exp(log_sd) * (move_index % 2)
        log_sd_width = width * (1 - move_index % 2)
        # Outside [0, 1], μ and σ are strongly correlated, so one move scales them together.
        offset = (mean - jnp.clip(mean, 0, 1)) * (bounded & (move_index == 2))

        def apply_step(t: Array) -> KernelShapes:
            new_mean = mean + t * mean_width + offset * jnp.expm1(t * log_sd_width)
            return KernelShapes(new_mean, log_sd + t * log_sd_width)

        def compute_log_density(t: Array) -> Array:
            log_jacobian = jnp.where(offset == 0, 0, t * log_sd_width)
            return compute_log_posterior(*apply_step(t)) + log_jacobian

        return apply_step(_draw_slice_step(fold_in(keys, move_index), compute_log_density))

    return jax.lax.fori_loop(0, 4, update_coordinate, current)


def update_alpha(alpha: Array, counts: Float[Array, "kernels sites"]) -> Array:
    """Take Minka's fixed-point step towards the maximum of α's Dirichlet-multinomial likelihood."""
    is_active = alpha > 0
    # The totals are appended as a last row, so that one call of digamma serves both.
    a = jnp.append(jnp.where(is_active, alpha, 1), alpha.sum())[:, None]
    n = jnp.vstack([counts, counts.sum(0)])
    digamma_sums = (digamma(a + n) - digamma(a)).sum(1)
    updated = jnp.clip(alpha * digamma_sums[:-1] / digamma_sums[-1], *_ALPHA_RANGE)
    return jnp.where(is_active, updated, 0)


def _draw_slice_step(keys: SiteKeys, compute_log_density: Callable[[Array], Array]) -> Array:
    """Draw a step from 0 by Neal's slice sampler, shrinking a random interval of width 1."""
    left = -draw_uniform(keys, (), 1)
    threshold = compute_log_density(0 * left) + jnp.log(draw_uniform(keys, (), 0))

    def shrink_interval(state: _SliceState) -> _SliceState:
        uniform = draw_uniform(keys, (), state.uniform_count)
        proposal = state.left + (state.right - state.left) * uniform
        is_accepted = ~state.done & (compute_log_density(proposal) >= threshold)
        return _SliceState(
            uniform_count=state.uniform_count + 1,
            left=jnp.where(proposal < 0, proposal, state.left),
            right=jnp.where(proposal < 0, state.right, proposal),
            step=jnp.where(is_accepted, proposal, state.step),
            done=state.done | is_accepted,
        )

    def should_continue(state: _SliceState) -> Array:
        return ~state.done.all() & (state.uniform_count < _MAX_SLICE_DRAWS)

    done = jnp.zeros(left.shape, bool)
    initial = _SliceState(jnp.int32(2), left, left + 1, jnp.zeros_like(left), done)
    return jax.lax.while_loop(should_continue, shrink_interval, initial).step


def _compute_sufficient_statistics(
    x: Array, memberships: Memberships, counts: Array, mean: Array
) -> KernelSufficientStatistics:
    kernel_indices = jnp.arange(len(mean), dtype=jnp.int8)[:, None]
    rows = zip(x.reshape(len(x), 1, -1), memberships.reshape(len(x), 1, -1), strict=True)
    deviations = [
        jnp.where(row_memberships == kernel_indices, row_values - mean[:, None], 0)
        for row_values, row_memberships in rows
    ]
    deviation_sum = jnp.sum(sum(deviations), 1)
    sum_squares = jnp.sum(sum(deviation**2 for deviation in deviations), 1)
    return KernelSufficientStatistics(counts.sum(1), deviation_sum, sum_squares)
