"""The marginal likelihood of each row of weights, from NumPyro runs of the sampler.

A chain that draws its hypothesis never visits H0 at a strongly differing site, so it cannot
estimate the Bayes factor there. Every row therefore runs as a chain under its own hypothesis. The
mean importance weight of its new candidates is an unbiased estimate of its marginal likelihood,
and because they are independent, their variance gives its standard error. The chain itself gives
the posterior mean of the mixture weights.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp
from jaxtyping import Array, Float, Key
from numpyro.infer import MCMC

from jaxtca.screening.data import Data
from jaxtca.screening.mcmc import GibbsState, SharedKernelGibbs, SweepStatistics

# The length of one `MCMC.run` is static in the compiled program. The number of batches is not, so
# one program serves chains of every length.
SWEEPS_PER_BATCH = 8


class ImportanceSums(NamedTuple):
    """Sums over a chain's sweeps. Row 0 is H0, and row 1 + g is group g under H1.

    Attributes:
        log_scale: The constant to add to each log importance weight.
        log_sum: The log of the sum of the importance weights.
        log_sum_squares: The log of the sum of their squares.
        weights: The sum of each sweep's mean mixture weights.
    """

    log_scale: Float[Array, "sites rows"]
    log_sum: Float[Array | np.ndarray, "sites rows"]
    log_sum_squares: Float[Array | np.ndarray, "sites rows"]
    weights: Float[Array, "sites rows kernels"]


class _BatchLoopState(NamedTuple):
    chain: GibbsState
    total: SweepStatistics


def run_chains(site_keys: Key[Array, " sites"], data: Data, sweep_count: Array) -> ImportanceSums:
    """Run a chain for each row, and sum its statistics.

    `sweep_count` must be a multiple of `SWEEPS_PER_BATCH`. The first sweep is an importance
    resampling draw, so there is no warm-up to discard.
    """
    sampler = SharedKernelGibbs(data, fixed_hypotheses=True)

    def run_batch(_: Array, state: _BatchLoopState) -> _BatchLoopState:
        mcmc = MCMC(sampler, num_warmup=0, num_samples=SWEEPS_PER_BATCH, progress_bar=False)
        mcmc.run(state.chain.rng_key, init_params=state.chain, extra_fields=("statistics",))
        terms = jax.tree.map(
            lambda total, by_sweep: jnp.vstack([total[None], by_sweep]),
            state.total,
            mcmc.get_extra_fields()["statistics"],
        )
        total = SweepStatistics(
            log_sum=logsumexp(terms.log_sum, axis=0),
            log_sum_squares=logsumexp(terms.log_sum_squares, axis=0),
            mean_weights=terms.mean_weights.sum(0),
        )
        return _BatchLoopState(mcmc.last_state, total)

    row_keys = jax.vmap(lambda key: jax.random.split(key, sampler.row_count), out_axes=1)(site_keys)
    chain = sampler.init(row_keys.ravel(), 0, None, (), {})
    log_zero = jnp.full_like(chain.statistics.log_sum, -jnp.inf)
    empty_sum = SweepStatistics(log_zero, log_zero, jnp.zeros_like(chain.statistics.mean_weights))
    batch_count = sweep_count // SWEEPS_PER_BATCH
    total = jax.lax.fori_loop(0, batch_count, run_batch, _BatchLoopState(chain, empty_sum)).total

    def move_sites_first(array: Array) -> Array:
        return array.reshape(*array.shape[:-1], sampler.row_count, sampler.site_count).T

    return ImportanceSums(*map(move_sites_first, (sampler.proposal.log_scale, *total)))
