"""Draws of the weights by NumPyro's NUTS, with a step size and trajectory for each site."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float
from numpyro.distributions.transforms import StickBreakingTransform
from numpyro.infer.hmc import HMCState, hmc
from numpyro.infer.util import potential_energy

from jaxtca.screening.block import ScreenInputs, SiteRandomStreams, prepare_screen_block
from jaxtca.screening.data import Data
from jaxtca.screening.mcmc import shared_kernel_model

CHAIN_COUNT = 2
DRAW_COUNT = 256

_WARMUP_STEPS = 200
_THINNING = 2
# Every site of a block takes as long as the block's longest trajectory.
_MAX_TREE_DEPTH = 6


class NutsDraws(NamedTuple):
    """Draws of the weights. Row 0 is H0, and row 1 + g is group g under H1."""

    weights: Float[Array, "sites chains draws rows kernels"]
    diverging: Bool[Array, "sites chains draws"]


class NutsSiteInputs(NamedTuple):
    """Each site's random streams, and the weights at which its chains start."""

    streams: SiteRandomStreams
    initial_weights: Float[Array, "sites rows kernels"]


def sample_nuts_block(
    values: Float[Array, "sites samples"], inputs: ScreenInputs, site_inputs: NutsSiteInputs
) -> NutsDraws:
    """Run `CHAIN_COUNT` chains of `shared_kernel_model` for each site of a block."""
    data = prepare_screen_block(values, inputs, site_inputs.streams).data
    site_keys = site_inputs.streams.derive_chain_keys()
    to_simplex = StickBreakingTransform()

    def make_potential(likelihood: Array, counts: Array) -> Callable[[Array], Array]:
        site = Data(likelihood[..., None], counts[..., None], data.alpha)
        return lambda z: potential_energy(shared_kernel_model, (site,), {}, {"weights": z[None]})

    init_kernel, sample_kernel = hmc(potential_fn_gen=make_potential)

    def run_site_chain(key: Array, weights: Array, likelihood: Array, counts: Array) -> NutsDraws:
        def draw_next(state: HMCState, _: None) -> tuple[HMCState, NutsDraws]:
            state = sample_kernel(state, (likelihood, counts))
            return state, NutsDraws(to_simplex(state.z), state.diverging)

        # The inverse transform is infinite on the boundary of the simplex.
        interior = jax.nn.softmax(jnp.log(weights + jnp.finfo(weights.dtype).eps ** 0.5))
        state = init_kernel(
            to_simplex.inv(interior),
            _WARMUP_STEPS,
            step_size=0.1,
            max_tree_depth=_MAX_TREE_DEPTH,
            model_args=(likelihood, counts),
            rng_key=key,
        )
        _, draws = jax.lax.scan(draw_next, state, length=_WARMUP_STEPS + _THINNING * DRAW_COUNT)
        return jax.tree.map(lambda by_step: by_step[_WARMUP_STEPS::_THINNING], draws)

    def run_block_chain(chain_index: Array) -> NutsDraws:
        keys = jax.vmap(jax.random.fold_in, (0, None))(site_keys, chain_index)
        return jax.vmap(run_site_chain, (0, 0, -1, -1))(
            keys, site_inputs.initial_weights, data.likelihood, data.counts
        )

    # NumPyro's transforms rely on rank promotion.
    with jax.numpy_rank_promotion("allow"):
        draws = jax.lax.map(run_block_chain, jnp.arange(CHAIN_COUNT))
    return jax.tree.map(lambda by_chain: by_chain.swapaxes(0, 1), draws)
