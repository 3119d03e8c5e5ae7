"""The screen's sampler, as a NumPyro `MCMCKernel`, and its model for NumPyro's other samplers."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import logit, logsumexp
from jaxtyping import Array, Bool, Float, Key
from numpyro.infer.mcmc import MCMCKernel

from jaxtca.screening.data import Data
from jaxtca.screening.normal_approximation import IntensityPosterior
from jaxtca.screening.proposal import WeightedCandidates, fit_proposal

# Candidates per row and sweep. A row keeps its weights with a probability of about 1 / (their
# effective sample size), and on real sites that size is at least a tenth of their number.
CANDIDATE_COUNT = 32


class PosteriorDraw(NamedTuple):
    """One draw from the joint posterior.

    Attributes:
        equal: Whether H0 holds.
        prob_equal: The conditional probability of H0. Its mean has less variance than `equal`'s.
        prior_equal: P0.
        weights: Each group's mixture weights under the drawn hypothesis.
    """

    equal: Bool[Array, " sites"]
    prob_equal: Float[Array, " sites"]
    prior_equal: Float[Array, ""]
    weights: Float[Array, "sites groups kernels"]


class SweepStatistics(NamedTuple):
    """The importance-sampling statistics of each row of weights, under that row's hypothesis.

    Attributes:
        log_sum: The log of the sum of the new candidates' importance weights.
        log_sum_squares: The log of the sum of their squares.
        mean_weights: The expectation of the mixture weights that the sweep draws.
    """

    log_sum: Float[Array, " batch"]
    log_sum_squares: Float[Array, " batch"]
    mean_weights: Float[Array, "kernels batch"]


class GibbsState(NamedTuple):
    """The state of `SharedKernelGibbs`.

    Attributes:
        z: A `PosteriorDraw` as a dict, which is what `MCMC.get_samples` returns.
        statistics: The statistics of the last sweep.
        current: Each row's weights, as a single candidate. The importance weight is zero for a
            row of the hypothesis that was not drawn.
        rng_key: The key for the next sweep. With fixed hypotheses, each row has its own.
    """

    z: dict[str, Array]
    statistics: SweepStatistics
    current: WeightedCandidates
    rng_key: Array


class SharedKernelGibbs(MCMCKernel):
    """Particle Gibbs over hypotheses, P0 and weights, for `numpyro.infer.MCMC`.

    Kernel memberships are marginalised. A sweep draws candidates for each row of weights from its
    proposal, and replaces one by the current weights (Andrieu, Doucet and Holenstein 2010). With S
    the mean importance weight of a row's candidates, it then draws

    - H0 with odds P0 S_0 / ((1 − P0) ∏_g S_g), where only the rows of the current hypothesis keep
      their weights: the proposals are the pseudo-priors of Carlin and Chib (1995);
    - each row's weights among its candidates, in proportion to their importance weights;
    - P0 from its beta distribution.

    These are exact conditionals, so the chain samples the posterior for any proposal.

    Args:
        data: The likelihood and prior of the sites.
        prior_equal: P0. By default it has a uniform prior, and is sampled.
        fixed_hypotheses: Run each row as an independent chain under its own hypothesis, as
            `screen` does, and draw no hypothesis. `MCMC.run` then takes one key for each of the
            rows × sites chains, so that a site's draws depend on no other site.

    Example:
        >>> import jax
        >>> from numpyro.infer import MCMC
        >>> from jaxtca.screening.data import Data
        >>> from jaxtca.screening.mcmc import SharedKernelGibbs
        >>> kernels = jaxtca.Kernels([0.2, 0.8], 0.1, 1)
        >>> data = Data.of(kernels.log_density([[0.1, 0.3, 0.7, 0.9]]), [0, 0, 1, 1], kernels.alpha)
        >>> mcmc = MCMC(SharedKernelGibbs(data), num_warmup=100, num_samples=500)  # doctest: +SKIP
        >>> mcmc.run(jax.random.key(0))  # doctest: +SKIP
    """

    def __init__(
        self, data: Data, prior_equal: float | None = None, *, fixed_hypotheses: bool = False
    ) -> None:
        kernel_count, node_count, self.row_count, self.site_count = data.likelihood.shape
        posterior = IntensityPosterior(
            likelihood=data.likelihood.reshape(kernel_count, node_count, -1),
            counts=data.counts.reshape(node_count, -1),
            alpha=data.alpha[:, None],
        )
        self.proposal = jax.jit(fit_proposal)(posterior)
        self.prior_equal = prior_equal
        self.fixed_hypotheses = fixed_hypotheses

    @property
    def sample_field(self) -> str:
        """The field of the state that NumPyro collects as samples."""
        return "z"

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: GibbsState | None,
        model_args: object,
        model_kwargs: object,
    ) -> GibbsState:
        """Create the initial state of the chain. `MCMC.run` calls this method.

        Args:
            rng_key: A typed JAX key, or its key data.
            num_warmup: Unused.
            init_params: A state to continue from, or None.
            model_args: Unused.
            model_kwargs: Unused.

        Returns:
            `init_params` with the new key, or a state without current weights.
        """
        is_typed = jnp.issubdtype(rng_key.dtype, jax.dtypes.prng_key)
        key = rng_key if is_typed else jax.random.wrap_key_data(rng_key)
        if init_params is not None:
            return init_params._replace(rng_key=key)
        return self._vectorize_chains(self._build_initial_state, key)(key)

    def sample(self, state: GibbsState, model_args: object, model_kwargs: object) -> GibbsState:
        """Run one sweep.

        Args:
            state: The result of `init` or of the previous sweep.
            model_args: Unused.
            model_kwargs: Unused.

        Returns:
            The next state.
        """
        return self._vectorize_chains(self._run_sweep, state.rng_key)(state)

    def _vectorize_chains[T](
        self, function: Callable[[T], GibbsState], key: Array
    ) -> Callable[[T], GibbsState]:
        """Map `function` over the leading axis that `chain_method="vectorized"` adds, if any."""
        return jax.vmap(function) if key.ndim and not self.fixed_hypotheses else function

    def _build_initial_state(self, key: Array) -> GibbsState:
        mode = self.proposal.conditionals.mode
        zeros = jnp.zeros_like(mode[0])
        draw = PosteriorDraw(
            equal=jnp.zeros(self.site_count, bool),
            prob_equal=jnp.zeros(self.site_count),
            prior_equal=jnp.asarray(0.5 if self.prior_equal is None else self.prior_equal, float),
            weights=jnp.zeros((self.site_count, self.row_count - 1, len(mode))),
        )
        placeholder = WeightedCandidates(mode[:, None], zeros[None] - jnp.inf)
        statistics = SweepStatistics(zeros, zeros, mode)
        return GibbsState(draw._asdict(), statistics, placeholder, key)

    def _run_sweep(self, state: GibbsState) -> GibbsState:
        kernel_count, _, batch_size = state.current.log_g.shape
        # One uniform for each kernel of each candidate, and a last one to select a candidate.
        uniform_count = kernel_count * CANDIDATE_COUNT + 1
        if self.fixed_hypotheses:
            key, uniforms = draw_chain_uniforms(state.rng_key, uniform_count)
        else:
            key, uniforms = _draw_uniforms(state.rng_key, (uniform_count, batch_size))
        new = self.proposal.draw_candidates(
            uniforms[:-1].reshape(kernel_count, CANDIDATE_COUNT, -1)
        )
        is_first = (jnp.arange(CANDIDATE_COUNT) == 0)[:, None]
        is_retained = is_first & (state.current.log_weight > -jnp.inf)
        log_g = jnp.where(is_retained[None], state.current.log_g, new.log_g)
        log_weight = jnp.where(is_retained, state.current.log_weight, new.log_weight)

        probability = jax.nn.softmax(log_weight, axis=0)
        selected = (probability.cumsum(0)[:-1] < uniforms[-1:]).sum(0)[None]
        current = WeightedCandidates(
            log_g=jnp.take_along_axis(log_g, selected[None], axis=1),
            log_weight=jnp.take_along_axis(log_weight, selected, axis=0),
        )
        statistics = SweepStatistics(
            log_sum=logsumexp(new.log_weight, axis=0),
            log_sum_squares=logsumexp(2 * new.log_weight, axis=0),
            mean_weights=(jax.nn.softmax(log_g, axis=0) * probability[None]).sum(1),
        )
        state = state._replace(statistics=statistics, current=current, rng_key=key)
        return state if self.fixed_hypotheses else self._draw_hypotheses(state, log_weight)

    def _draw_hypotheses(self, state: GibbsState, log_weight: Array) -> GibbsState:
        key, hypothesis_key, prior_key = jax.random.split(state.rng_key, 3)
        log_sum = logsumexp(log_weight, axis=0)
        log_mean = self.proposal.log_scale + log_sum - jnp.log(CANDIDATE_COUNT)
        log_mean = log_mean.reshape(self.row_count, self.site_count)
        prior_equal = state.z["prior_equal"]
        prob_equal = jax.nn.sigmoid(logit(prior_equal) + log_mean[0] - log_mean[1:].sum(0))
        equal = jax.random.bernoulli(hypothesis_key, prob_equal)
        if self.prior_equal is None:
            prior_equal = jax.random.beta(prior_key, 1.0 + equal.sum(), 1.0 + (~equal).sum())

        log_g = state.current.log_g.reshape(-1, self.row_count, self.site_count).T
        log_g = jnp.where(equal[:, None, None], log_g[:, :1], log_g[:, 1:])
        draw = PosteriorDraw(equal, prob_equal, prior_equal, jax.nn.softmax(log_g, axis=-1))
        is_active = (jnp.arange(self.row_count) == 0)[:, None] == equal[None]
        active_log_weight = jnp.where(is_active.reshape(1, -1), state.current.log_weight, -jnp.inf)
        current = state.current._replace(log_weight=active_log_weight)
        return state._replace(z=draw._asdict(), current=current, rng_key=key)


def draw_chain_uniforms(
    keys: Key[Array, " batch"], count: int
) -> tuple[Key[Array, " batch"], Float[Array, "count batch"]]:
    """Return each chain's next key, and `count` uniforms that depend only on its current key."""
    return jax.vmap(lambda key: _draw_uniforms(key, (count,)), out_axes=(0, -1))(keys)


def _draw_uniforms(key: Array, shape: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the next key, and uniforms strictly inside (0, 1)."""
    next_key, draw_key = jax.random.split(key)
    # Drawn in float32, so that both precisions use the same values.
    uniforms = jax.random.uniform(draw_key, shape, jnp.float32, minval=2.0**-24)
    return next_key, uniforms.astype(float)


def shared_kernel_model(data: Data) -> None:
    """Define the NumPyro model of the weights under both hypotheses, memberships marginalised.

    The sample site `weights` is sites × (1 + groups) × kernels: row 0 is shared by all groups
    under H0, and the others belong to each group under H1. Each hypothesis is conditioned on all
    the data. Marginalising the hypothesis too would leave the weights of the improbable one at
    their prior, from where a chain does not return to their posterior.

    Args:
        data: The likelihood and prior of the sites.

    Example:
        >>> from numpyro.handlers import seed, trace
        >>> from jaxtca.screening.data import Data
        >>> from jaxtca.screening.mcmc import shared_kernel_model
        >>> kernels = jaxtca.Kernels([0.2, 0.8], 0.1, 1)
        >>> data = Data.of(kernels.log_density([[0.1, 0.3, 0.7, 0.9]]), [0, 0, 1, 1], kernels.alpha)
        >>> trace(seed(shared_kernel_model, 0)).get_trace(data)["weights"]["value"].shape
        (1, 3, 2)
    """
    _, row_count, site_count = data.counts.shape
    with numpyro.plate("site", site_count, dim=-2), numpyro.plate("row", row_count, dim=-1):
        weights = numpyro.sample("weights", dist.Dirichlet(jnp.asarray(data.alpha)[None, None]))
    density = jnp.einsum("kbrs,srk->brs", data.likelihood, weights)
    numpyro.factor("values", (data.counts * jnp.log(density + (data.counts == 0))).sum())
