"""A counter-based random number generator, for the Gibbs sampler that fits the kernels.

That sampler draws a uniform for every value in each sweep, and does little else. On a CPU,
`jax.random`'s default generator and its gamma sampler are loops of their own, which cost several
times the rest of the sweep. These draws are element-wise, so XLA fuses them into the loops that
consume them. The screen's own sampler does far more work per draw, and uses `jax.random`.

Each site has a key of two 32-bit words, and sites lie on the last axis. A draw depends only on its
key and its counter.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, UInt32

type SiteKeys = UInt32[Array, "2 sites"]


class _RejectionState(NamedTuple):
    """Loop state of the gamma sampler. `accepted` is 0 until a proposal is accepted."""

    uniform_count: Array
    accepted: Array


def _hash_counter(first_word: Array, second_word: Array, counter: Array | int) -> Array:
    """Return 32 random bits per counter, from three xorshift-multiply rounds under a 64-bit key.

    The shifts and multipliers are those of Wellons's public-domain hash `triple32`.
    """
    x = first_word + jnp.asarray(counter).astype(jnp.uint32) * jnp.uint32(0x9E3779B9)
    x = (x ^ (x >> 17)) * jnp.uint32(0xED5AD4BB) + second_word
    x = (x ^ (x >> 11)) * jnp.uint32(0xAC4C1B51)
    x = (x ^ (x >> 15)) * jnp.uint32(0x31848BAB)
    return x ^ (x >> 14)


def fold_in(keys: SiteKeys, counter: Array | int) -> SiteKeys:
    """Derive keys that are independent for each value of `counter`."""
    return _hash_counter(keys, ~keys[::-1], jnp.atleast_2d(counter))


def draw_uniform(keys: SiteKeys, shape: tuple[int, ...], offset: Array | int = 0) -> Array:
    """Draw uniforms strictly inside (0, 1), with shape `(*shape, sites)`.

    For a given `shape`, the draws of different `offset`s are independent.
    """
    size = math.prod(shape)
    counter = (jnp.arange(size, dtype=jnp.int32) + offset * size).reshape(*shape, 1)
    first_word, second_word = keys.reshape(2, *(1,) * len(shape), -1)
    bits = _hash_counter(first_word, second_word, counter) >> 9
    return (bits.astype(jnp.int32).astype(float) + 0.5) * 2.0**-23


def draw_gamma(keys: SiteKeys, concentration: Float[Array, "... sites"]) -> Array:
    """Draw exactly from Gamma(a, 1), by Marsaglia and Tsang's rejection method.

    Draws from Gamma(a + 1) and multiplies by U^(1/a), which is valid for a < 1 too. A draw depends
    only on its own proposals, not on how many the other elements need.
    """
    shape = concentration.shape[:-1]
    d = concentration + 2 / 3
    c = jax.lax.rsqrt(9 * d)

    def propose_draws(state: _RejectionState) -> _RejectionState:
        uniform_count, accepted = state
        x = math.sqrt(2) * jax.lax.erf_inv(2 * draw_uniform(keys, shape, uniform_count) - 1)
        step = x * c
        # v = (1 + step)³. The bound is x²/2 + d(1 − v + log v), without the terms that cancel.
        bound = d * (3 * (jnp.log1p(step) - step) + step**2 * (1.5 - step))
        log_uniform = jnp.log(draw_uniform(keys, shape, uniform_count + 1))
        is_accepted = (accepted == 0) & (log_uniform < bound)
        accepted = jnp.where(is_accepted, d * (1 + step) ** 3, accepted)
        return _RejectionState(uniform_count + 2, accepted)

    def should_continue(state: _RejectionState) -> Array:
        return (state.accepted == 0).any()

    # A NaN concentration would never be accepted; `concentration * 0` marks it as finished.
    initial = _RejectionState(jnp.int32(1), concentration * 0)
    accepted = jax.lax.while_loop(should_continue, propose_draws, initial).accepted
    return accepted * jnp.exp(jnp.log(draw_uniform(keys, shape)) / concentration)
