"""The likelihood and prior of the mixture weights, which are the sampler's only input.

A site has 1 + G rows of weights: row 0 is shared by all groups under H0, and row 1 + g belongs to
group g under H1. The likelihood of a row is ∏_b (Σ_k π_k f_k(x_b))^(c_b), over nodes x_b with
counts c_b. The nodes are the observed values, or the quadrature nodes of their bins. Sites lie on
the last axis.
"""

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float


class Data(eqx.Module):
    """The input of `SharedKernelGibbs` and `shared_kernel_model`.

    Attributes:
        likelihood: The kernel densities f_k(x_b), scaled so that the largest at each node is 1.
        counts: c_b, the number of a row's values that each node represents.
        alpha: The parameters of the Dirichlet prior on the weights.

    Example:
        >>> from jaxtca.screening.data import Data
        >>> Data.of(np.zeros((1, 4, 2)), [0, 0, 1, 1], [1, 1]).counts.shape
        (4, 3, 1)
    """

    likelihood: Float[Array, "kernels nodes rows sites"]
    counts: Float[Array, "nodes rows sites"]
    alpha: Float[Array, " kernels"]

    @classmethod
    def of(cls, log_density: ArrayLike, groups: ArrayLike, alpha: ArrayLike) -> "Data":
        """Build the sampler's input from unbinned values.

        Args:
            log_density: log f_k(x), as sites × samples × kernels. NaN marks a missing value.
            groups: Each sample's group, numbered from 0. A negative number excludes the sample.
            alpha: The parameters of the Dirichlet prior, one for each kernel.

        Returns:
            The input, with one node for each sample.

        Example:
            >>> from jaxtca.screening.data import Data
            >>> kernels = jaxtca.Kernels([0.2, 0.8], 0.1, 1)
            >>> log_density = kernels.log_density([[0.1, 0.3, 0.7, 0.9]])
            >>> Data.of(log_density, [0, 0, 1, 1], kernels.alpha).likelihood.shape
            (2, 4, 3, 1)
        """
        codes = np.asarray(groups, int)
        is_in_row = np.column_stack([codes >= 0, codes[:, None] == np.arange(codes.max() + 1)])
        likelihood = compute_scaled_densities(jnp.asarray(log_density).T)[:, :, None]
        counts = is_in_row[:, :, None] & (likelihood.sum(0) > 0)
        likelihood = jnp.broadcast_to(likelihood, (len(likelihood), *counts.shape))
        return cls(likelihood, jnp.asarray(counts, float), jnp.asarray(alpha, float))


def compute_normal_log_density(x: Array, mean: Array, sd: Array, log_peak: Array) -> Array:
    """Compute log f(x) of a normal kernel whose log normalising constant is `log_peak`."""
    # The bound keeps the square finite in float32.
    return log_peak - jnp.minimum(jnp.abs(x - mean) * (1 / sd), 1e18) ** 2 / 2


def compute_density_ratio(log_density: Array, max_log_density: Array) -> Array:
    """Divide a density by the largest, so that a value far from all kernels does not underflow."""
    # Two evaluations of a huge term can round differently, so the ratio is capped at 1.
    ratio = jnp.exp(jnp.minimum(log_density - max_log_density, 0))
    return jnp.where(max_log_density > -jnp.inf, ratio, 0)


def compute_scaled_densities(
    log_density: Float[Array, "kernels ..."],
) -> Float[Array, "kernels ..."]:
    """Compute each kernel's density over the largest. It is 0 for a missing value."""
    return compute_density_ratio(log_density, log_density.max(0, keepdims=True))
