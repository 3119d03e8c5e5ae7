"""The importance proposal for a row of weights, which draws one kernel's intensity at a time.

With α far below 1 the posterior of an intensity g_k has a spike at zero, and overlapping kernels
give it narrow ridges. No standard family has both. So g_k is drawn, given the earlier kernels, from
a piecewise exponential density in log g_k. Its unnormalised log density at a knot t is

    α_k log t + profile_k(t) + ν_k log(1 + s_k / (t + r_k)).

The profile is the exact log-likelihood with the earlier kernels at the mode, and the later ones at
their conditional mean under the normal approximation. The last term adds the dependence on earlier
draws. It approximates the likelihood by (t + r_k)^ν_k, matching its gradient and curvature: the
offset r_k is the other kernels' contribution at the values that kernel k covers, and earlier draws
shift it by s_k.

The importance weights are exact, so the constants here affect efficiency and never the posterior.
"""

import math
from collections.abc import Iterable
from functools import reduce
from itertools import accumulate, pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln
from jaxtyping import Array, Float

from jaxtca.screening.normal_approximation import (
    IntensityPosterior,
    NormalApproximation,
    fit_normal_approximation,
)

# The number and range of the knots across the body of a marginal posterior.
_BODY_KNOT_COUNT = 8
_BODY_HALF_WIDTH_IN_SDS = 4.0
# The intensity of the knot for an effectively empty kernel, and the minimum for a body knot.
_EMPTY_INTENSITY = 0.002
_MIN_BODY_INTENSITY = 0.04
# Above the body, the density of log g decays as g^(−_TAIL_POWER): slower than the posterior.
_TAIL_POWER = 2.0
# The outermost knots truncate exp(−17) of a tail, which is below float32's resolution.
_TAIL_LOG_CUTOFF = 17.0
# Log heights are clipped this far below the maximum, so that none underflows.
_MAX_LOG_HEIGHT_RANGE = 40.0
# Adjacent log heights differ by at least this, so that no formula gives 0 / 0.
_MIN_LOG_HEIGHT_CHANGE = 1e-3
# The shifted offset r + s is at least this proportion of r.
_MIN_OFFSET_PROPORTION = 0.02
# A smaller curvature of the log-likelihood is rounding error.
_MIN_CURVATURE = 1e-6


class ProposalConditionals(NamedTuple):
    """Each kernel's proposal density given the earlier kernels.

    Attributes:
        log_knots: log t.
        log_height: The unnormalised log density at the knots, with earlier kernels at the mode.
        shift_scale: 1 / (t + r), which multiplies s.
        min_shift: The lower bound of s.
        shift_slope: At [k, j], the derivative of a later kernel's s_j with respect to g_k.
    """

    alpha: Float[Array, " kernels"]
    mode: Float[Array, "kernels batch"]
    log_knots: Float[Array, "kernels knots batch"]
    log_height: Float[Array, "kernels knots batch"]
    shift_scale: Float[Array, "kernels knots batch"]
    nu: Float[Array, "kernels batch"]
    min_shift: Float[Array, "kernels batch"]
    shift_slope: Float[Array, "kernels kernels batch"]


class WeightedCandidates(NamedTuple):
    """Draws from the proposal.

    Attributes:
        log_g: The log intensities.
        log_weight: The log importance weights, minus `SequentialProposal.log_scale`.
    """

    log_g: Float[Array, "kernels candidates batch"]
    log_weight: Float[Array, "candidates batch"]


class _ProposalScanState(NamedTuple):
    """The inputs of one kernel's draw.

    They are gathered one iteration ahead, because XLA does not vectorise a loop that indexes them.
    """

    conditional: ProposalConditionals
    log_height: Float[Array, "knots candidates batch"]
    uniforms: Float[Array, "candidates batch"]
    shifts: Float[Array, "kernels candidates batch"]
    log_weight: Float[Array, "candidates batch"]


class _PiecewiseDraw(NamedTuple):
    log_g: Float[Array, "candidates batch"]
    log_density: Float[Array, "candidates batch"]


class SequentialProposal(NamedTuple):
    """A row's marginal likelihood is exp(`log_scale`) times the mean importance weight."""

    posterior: IntensityPosterior
    conditionals: ProposalConditionals
    log_scale: Float[Array, " batch"]

    def draw_candidates(
        self, uniforms: Float[Array, "kernels candidates batch"]
    ) -> WeightedCandidates:
        """Transform independent uniforms into independent candidates, by inversion."""

        def gather_kernel(k: Array | int, shifts: Array, log_weight: Array) -> _ProposalScanState:
            conditional = jax.tree.map(lambda by_kernel: by_kernel[k], self.conditionals)
            shift = jnp.maximum(shifts[k], conditional.min_shift[None])
            log_ratio = jnp.log(1 + shift[None] * conditional.shift_scale[:, None])
            log_height = conditional.log_height[:, None] + conditional.nu[None, None] * log_ratio
            return _ProposalScanState(conditional, log_height, uniforms[k], shifts, log_weight)

        def draw_intensity(
            state: _ProposalScanState, next_kernel: Array
        ) -> tuple[_ProposalScanState, Array]:
            conditional = state.conditional
            log_g, log_density = _draw_piecewise_exponential(
                conditional.log_knots, state.log_height, state.uniforms
            )
            deviation = jnp.exp(log_g) - conditional.mode[None]
            log_weight = state.log_weight + conditional.alpha * log_g - deviation - log_density
            shifts = state.shifts + conditional.shift_slope[:, None] * deviation[None]
            return gather_kernel(next_kernel, shifts, log_weight), log_g

        initial = gather_kernel(0, jnp.zeros(uniforms.shape), jnp.zeros(uniforms.shape[1:]))
        next_kernels = jnp.roll(jnp.arange(len(uniforms)), -1)
        final, log_g = jax.lax.scan(draw_intensity, initial, next_kernels)
        log_likelihood = self.posterior.compute_log_likelihood(jnp.exp(log_g))
        return WeightedCandidates(log_g, final.log_weight + log_likelihood)


def fit_proposal(posterior: IntensityPosterior) -> SequentialProposal:
    """Fit a proposal to each row's posterior. The fit is deterministic."""
    normal = fit_normal_approximation(posterior)
    rescaled = posterior.rescale_at(normal.mode)
    alpha = posterior.alpha
    knots = _choose_knots(normal, alpha)
    log_height = alpha[:, None] * jnp.log(knots) + _compute_profile(rescaled, normal, knots)

    # ν log(t + r) has the gradient ν / (t + r) and the curvature ν / (t + r)².
    curvature = jnp.maximum(normal.precision - normal.prior_precision, _MIN_CURVATURE)
    offset = jnp.maximum(normal.gradient / curvature - normal.mode, _EMPTY_INTENSITY)

    def add_tail_knots(at_knots: Array, left_change: Array | float, right_change: float) -> Array:
        left, right = at_knots[:, :1] + left_change, at_knots[:, -1:] + right_change
        return jnp.concatenate([left, at_knots, right], 1)

    # The left tail decays as g^α, as the posterior does.
    left_width = _TAIL_LOG_CUTOFF / alpha[:, None]
    conditionals = ProposalConditionals(
        alpha=alpha[:, 0],
        mode=normal.mode,
        log_knots=add_tail_knots(jnp.log(knots), -left_width, _TAIL_LOG_CUTOFF / _TAIL_POWER),
        log_height=add_tail_knots(log_height, -_TAIL_LOG_CUTOFF, -_TAIL_LOG_CUTOFF),
        shift_scale=add_tail_knots(1 / (knots + offset[:, None]), 0, 0),
        nu=curvature * (normal.mode + offset) ** 2,
        min_shift=(_MIN_OFFSET_PROPORTION - 1) * offset,
        shift_slope=(normal.coupling / curvature[:, None]).swapaxes(0, 1),
    )
    return SequentialProposal(rescaled, conditionals, _compute_log_scale(posterior, normal.mode))


def _choose_knots(normal: NormalApproximation, alpha: Array) -> Float[Array, "kernels knots batch"]:
    """Return one knot for an empty kernel, then knots evenly spaced in √g.

    On that scale the posterior of a count is nearly normal.
    """
    mode = normal.mode
    data_precision = jnp.maximum(1 / normal.compute_variance() - normal.prior_precision, 0)
    # An empty kernel's posterior is Gamma(α, α / mode), whose tail is as long as an exponential's.
    # A quarter of the precision for g ≥ 0 is kept, so that the knots cover both ends of a ridge.
    prior_precision = jnp.minimum(alpha, alpha**2) / mode**2 + 1 / (2 * mode + 2) ** 2
    sd = jnp.sqrt(mode + jax.lax.rsqrt(data_precision + prior_precision)) - jnp.sqrt(mode)
    # The root of a Poisson count has sd 1/2. Narrower posteriors are skewed, so they are widened.
    sd = jnp.maximum(sd, jnp.minimum(2 * sd, 1 / 2))
    min_root = math.sqrt(_MIN_BODY_INTENSITY)
    lower = jnp.maximum(jnp.sqrt(mode) - _BODY_HALF_WIDTH_IN_SDS * sd, min_root)
    upper = jnp.maximum(jnp.sqrt(mode) + _BODY_HALF_WIDTH_IN_SDS * sd, 2 * min_root)
    body = jnp.linspace(lower, upper, _BODY_KNOT_COUNT, axis=1) ** 2
    return jnp.concatenate([jnp.full_like(body[:, :1], _EMPTY_INTENSITY), body], axis=1)


def _compute_profile(
    posterior: IntensityPosterior, normal: NormalApproximation, knots: Array
) -> Float[Array, "kernels knots batch"]:
    """Compute the log posterior at each kernel's knots, without that kernel's α log g."""
    mode = normal.mode[:, None]

    def profile_kernel(k: Array) -> Float[Array, "knots batch"]:
        is_profiled = (jnp.arange(len(mode)) == k)[:, None, None]
        g = mode + normal.direction[k][:, None] * (knots[k] - mode[k])[None]
        # The conditional mean of a later kernel can be negative, so it is clipped.
        g = jnp.where(is_profiled, g, jnp.maximum(g, jnp.minimum(mode, posterior.alpha[:, None])))
        deviation = g - mode
        # In the normal approximation, the prior's gradient cancels the likelihood's at the mode.
        log_prior = (
            -normal.gradient[:, None] * deviation
            - normal.prior_precision[:, None] * deviation**2 / 2
        )
        log_prior = jnp.where(is_profiled, -deviation, log_prior).sum(0)
        return posterior.compute_log_likelihood(g) + log_prior

    return jax.lax.map(profile_kernel, jnp.arange(len(mode)))


def _compute_log_scale(posterior: IntensityPosterior, mode: Array) -> Float[Array, " batch"]:
    """Compute the log of the constant factor of the importance weights.

    With A = Σα, it is log [∏_b (Σ_k mode_k f_kb)^(c_b) exp(−Σ mode) Γ(A) / Γ(A + N) / ∏ Γ(α_k)].
    The terms of size N log N are cancelled analytically, so that float32 suffices.
    """
    alpha_sum = posterior.alpha.sum()
    total = alpha_sum + posterior.counts.sum(0)
    log_mixture = jnp.log(posterior.compute_mixture(mode) / total[None])
    log_likelihood = (posterior.counts * log_mixture).sum(0)
    log_gammas = gammaln(alpha_sum) - gammaln(posterior.alpha).sum() - alpha_sum * jnp.log(total)
    return log_likelihood + (total - mode.sum(0)) + log_gammas - _compute_stirling_remainder(total)


def _compute_stirling_remainder(a: Array) -> Array:
    """Compute log Γ(a) − a log a + a. For a ≥ 10, Stirling's series is accurate to 3e-6."""
    series = jnp.log(2 * math.pi / a) / 2 + 1 / (12 * a)
    return jnp.where(a < 10, gammaln(a) - a * jnp.log(a) + a, series)


def _draw_piecewise_exponential(
    log_knots: Float[Array, "knots batch"],
    log_height: Float[Array, "knots candidates batch"],
    uniforms: Float[Array, "candidates batch"],
) -> _PiecewiseDraw:
    """Invert the distribution function of a density whose log is linear between knots."""
    max_log_height = log_height.max(0)[None]
    starts = jnp.maximum(log_height[:-1] - max_log_height, -_MAX_LOG_HEIGHT_RANGE)
    stops = jnp.maximum(log_height[1:] - max_log_height, -_MAX_LOG_HEIGHT_RANGE)
    widths = jnp.diff(log_knots, axis=0)[:, None]
    is_flat = jnp.abs(stops - starts) < _MIN_LOG_HEIGHT_CHANGE
    stops = jnp.where(is_flat, starts + _MIN_LOG_HEIGHT_CHANGE, stops)
    masses = widths * (jnp.exp(stops) - jnp.exp(starts)) / (stops - starts)
    cumulative_masses = list(accumulate(masses))
    target_mass = uniforms * cumulative_masses[-1]

    # Sums over indicators are vectorised on a CPU, and gathers are not.
    is_past_knot: list[Array | float] = [
        1.0,
        *((target_mass > mass).astype(float) for mass in cumulative_masses[:-1]),
        0.0,
    ]
    indicators = [left - right for left, right in pairwise(is_past_knot)]

    def select_piece(by_piece: Iterable[Array | float]) -> Array:
        return reduce(jnp.add, map(jnp.multiply, indicators, by_piece))

    left_knot = select_piece(log_knots[:-1, None])
    width = select_piece(widths)
    start = select_piece(starts)
    log_height_change = select_piece(stops) - start
    mass_within = target_mass - select_piece([0.0, *cumulative_masses[:-1]])

    # Within an exponential piece, the height is linear in the mass to the left.
    height = jnp.exp(start) + mass_within * log_height_change / width
    height = jnp.maximum(height, math.exp(-_MAX_LOG_HEIGHT_RANGE))
    proportion = jnp.clip((jnp.log(height) - start) / log_height_change, 0, 1)
    return _PiecewiseDraw(
        log_g=left_knot + proportion * width,
        log_density=start + proportion * log_height_change - jnp.log(cumulative_masses[-1]),
    )
