"""The posterior of a row of weights, and its normal approximation at the mode.

Dirichlet weights are independent gamma variables divided by their sum, π = g / Σg. Giving the sum
the distribution Gamma(Σα + N) leaves that of π unchanged, and the posterior of the intensities g is

    p(g | X) ∝ ∏_k g_k^(α_k − 1) exp(−g_k) × ∏_b (Σ_k g_k f_kb)^(c_b).

So g_k is approximately the number of values that come from kernel k. The last axis, `batch`, is
the flattened rows × sites.
"""

from functools import reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

# Keeps the logarithm finite at a node where every kernel with positive weight has density 0.
_MIN_DENSITY = 1e-30
# The approximation only shapes a proposal, so these affect efficiency and never the posterior.
_NEWTON_STEPS = 8
_MIN_STEP_RATIO = 0.1  # of an intensity after a Newton step to its value before


class IntensityPosterior(NamedTuple):
    """The terms f_kb, c_b and α_k of p(g | X)."""

    likelihood: Float[Array, "kernels nodes batch"]
    counts: Float[Array, "nodes batch"]
    alpha: Float[Array, "kernels 1"]

    def compute_mixture(self, g: Float[Array, "kernels batch"]) -> Float[Array, "nodes batch"]:
        """Compute Σ_k g_k f_kb."""
        # Unrolled additions are several times faster on a CPU than a reduction.
        terms = (density * g[k, None] for k, density in enumerate(self.likelihood))
        return reduce(jnp.add, terms) + _MIN_DENSITY

    def rescale_at(self, g: Float[Array, "kernels batch"]) -> "IntensityPosterior":
        """Rescale f_kb so that the mixture is 1 at `g`, and log-likelihoods near it are small."""
        return self._replace(likelihood=self.likelihood / self.compute_mixture(g)[None])

    def compute_log_likelihood(
        self, g: Float[Array, "kernels points batch"]
    ) -> Float[Array, "points batch"]:
        """Compute Σ_b c_b log Σ_k g_k f_kb at several points."""
        mixture = jnp.einsum("kbl,kpl->lbp", self.likelihood, g)
        return jnp.einsum("bl,lbp->pl", self.counts, jnp.log(mixture + _MIN_DENSITY))


class NormalApproximation(NamedTuple):
    """A normal distribution, factorised as each kernel's conditional given the earlier kernels.

    Attributes:
        mode: The intensities at the posterior mode of log g.
        gradient: The gradient of the log-likelihood at the mode, Σ_b c_b f_kb / Σ_j g_j f_jb.
        prior_precision: The precision of the normal that approximates the prior.
        precision: The precision of g_k given the earlier kernels, with later ones marginalised.
        coupling: At [k, j], the entry for an earlier kernel j in that precision matrix.
        direction: At [k, j], the slope on g_k of the mean of a later kernel j. It is 1 at j = k.
    """

    mode: Float[Array, "kernels batch"]
    gradient: Float[Array, "kernels batch"]
    prior_precision: Float[Array, "kernels batch"]
    precision: Float[Array, "kernels batch"]
    coupling: Float[Array, "kernels kernels batch"]
    direction: Float[Array, "kernels kernels batch"]

    def apply_covariance(self, vector: Float[Array, "kernels batch"]) -> Array:
        """Multiply `vector` by the covariance, Σ_k direction_k direction_kᵀ / precision_k."""
        coefficients = (self.direction * vector[None]).sum(1) / self.precision
        return (self.direction * coefficients[:, None]).sum(0)

    def compute_variance(self) -> Float[Array, "kernels batch"]:
        """Compute the marginal variance of each intensity."""
        return (self.direction**2 / self.precision[:, None]).sum(0)


def fit_normal_approximation(posterior: IntensityPosterior) -> NormalApproximation:
    """Find the mode by alternating Newton steps, which are fast, with monotone EM steps."""

    def update_mode(_: Array, previous: NormalApproximation) -> NormalApproximation:
        step = previous.apply_covariance(previous.gradient - 1 + posterior.alpha / previous.mode)
        g = jnp.maximum(previous.mode + step, _MIN_STEP_RATIO * previous.mode)
        scaled = posterior._replace(counts=posterior.counts / posterior.compute_mixture(g))
        g = posterior.alpha + g * _compute_gradient(scaled)
        return _expand_at(g, posterior.rescale_at(g))

    # Equal weights. With `direction` zero, the first Newton step is zero.
    ones = jnp.ones_like(posterior.likelihood[:, 0])
    zeros = jnp.zeros((len(ones), *ones.shape))
    initial = NormalApproximation(ones, ones, ones, ones, zeros, zeros)
    return jax.lax.fori_loop(0, _NEWTON_STEPS, update_mode, initial)


def _compute_gradient(posterior: IntensityPosterior) -> Float[Array, "kernels batch"]:
    """Compute the log-likelihood's gradient at the point where the mixture is scaled to 1."""
    return (posterior.likelihood * posterior.counts[None]).sum(1)


def _expand_at(
    g: Float[Array, "kernels batch"], posterior: IntensityPosterior
) -> NormalApproximation:
    """Expand the log posterior to second order at `g`, at which it must be rescaled."""
    # The prior's curvature at a mode of log g is α / g². For a small α that ignores the constraint
    # g ≥ 0, so the precision of an exponential with mean g + 1 is added.
    prior_precision = posterior.alpha / g**2 + 1 / (g + 1) ** 2
    information = jnp.einsum(
        "kbl,jbl->kjl", posterior.likelihood * posterior.counts[None], posterior.likelihood
    )
    identity = jnp.eye(len(g))[:, :, None]

    def eliminate_kernel(matrix: Array, k: Array) -> tuple[Array, Array]:
        """Take one Gauss–Jordan step, and return the pivot column from before it too."""
        column = matrix[:, k]
        row = matrix[k] / column[k, None]
        return matrix - (column - identity[k])[:, None] * row[None], column

    kernel_indices = jnp.arange(len(g))
    matrix = information + identity * prior_precision[None]
    _, columns = jax.lax.scan(eliminate_kernel, matrix, kernel_indices, reverse=True)
    is_earlier = (kernel_indices[None] < kernel_indices[:, None])[:, :, None]
    return NormalApproximation(
        mode=g,
        gradient=_compute_gradient(posterior),
        prior_precision=prior_precision,
        precision=jnp.maximum((columns * identity).sum(1), prior_precision),
        coupling=jnp.where(is_earlier, columns, 0),
        direction=jnp.where(is_earlier.swapaxes(0, 1), -columns, identity),
    )
