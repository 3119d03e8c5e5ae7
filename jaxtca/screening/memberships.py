"""The kernel membership of each value, for the Gibbs sampler that fits the kernels.

Sites lie on the last axis, so that a sweep is element-wise. Samples are split into chunks of
`CHUNK_SIZE`, so that counting unrolls to the same few additions for any number of samples.
"""

from collections.abc import Sequence
from itertools import accumulate

import jax.numpy as jnp
from jaxtyping import Array, Float, Int8

from jaxtca.screening.prng import SiteKeys, draw_uniform

CHUNK_SIZE = 16

type Memberships = Int8[Array, "chunk_size chunks sites"]


def split_into_chunks(
    values: Float[Array, "sites samples"],
) -> Float[Array, "chunk_size chunks sites"]:
    """Split the samples into chunks, padding the last with NaN."""
    padding = -values.shape[1] % CHUNK_SIZE
    padded = jnp.pad(values.T, ((0, padding), (0, 0)), constant_values=jnp.nan)
    return padded.reshape(-1, CHUNK_SIZE, len(values)).swapaxes(0, 1)


def draw_memberships(
    keys: SiteKeys, densities: Sequence[Array], weights: Float[Array, "kernels sites"]
) -> Memberships:
    """Draw from pr(C = k) ∝ π_k f_k(x) by inversion. A missing value gets the unused index K."""
    masses = (density * weights[k, None, None] for k, density in enumerate(densities))
    cumulative_masses = list(accumulate(masses))
    total_mass = cumulative_masses[-1]
    target_mass = draw_uniform(keys, total_mass.shape[:-1]) * total_mass
    memberships = jnp.full(target_mass.shape, len(densities), jnp.int32)
    for k in reversed(range(len(densities))):
        memberships = jnp.where(target_mass < cumulative_masses[k], k, memberships)
    return memberships.astype(jnp.int8)


def count_memberships(memberships: Memberships, kernel_count: int) -> Float[Array, "kernels sites"]:
    """Count each site's values in each kernel.

    A loop should carry the memberships and count them in its next iteration. Within one iteration,
    XLA fuses the draw into the count and repeats it for every kernel.
    """
    kernel_indices = jnp.arange(kernel_count, dtype=jnp.int8)[None, :, None]
    # Unrolled additions of bytes are vectorised on a CPU; a reduction is 10 times slower.
    chunk_counts = sum((row[:, None] == kernel_indices).astype(jnp.int8) for row in memberships)
    return jnp.asarray(chunk_counts, float).sum(0)
