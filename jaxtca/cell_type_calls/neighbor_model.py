"""The block function that pools a site's evidence with that of its neighbours.

Along a chromosome, the sites' states (no effect, or a pattern) form a reversible Markov chain.
With the probability `persistence`, a site copies from its neighbour whether there is an effect, and
otherwise it draws that from the prior. If it copies an effect, it also copies the pattern with the
probability `pattern_sharing`. Each site has its own effect size.

Neighbours' errors are correlated, so their evidence is not independent. An error e changes a site's
log likelihood ratios by about z·e, where z is its z-score. The sum over a run has the variance zᵀRz
instead of zᵀz, so the log likelihoods are divided by that ratio, the run's design effect.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxtca.cell_type_calls.bayes_factors import PatternFits, fit_patterns
from jaxtca.cell_type_calls.site_posterior import compute_expected_effects
from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import batched_matvec


class NeighborChain(NamedTuple):
    """The parameters of the Markov chain that do not depend on distance.

    Attributes:
        directions: Those of the candidate patterns.
        proportions: The patterns' proportions among the effects. All are positive.
        log_odds: The log prior odds of an effect.
        pattern_sharing: The probability that a copied effect has the same pattern.
    """

    directions: Float[Leaf, "directions types"]
    proportions: Float[Leaf, " patterns"]
    log_odds: Float[Leaf, ""]
    pattern_sharing: Float[Leaf, ""]


class NeighborWindows(NamedTuple):
    """Each site's window: the site, then its neighbours on the left and right, nearest first.

    Attributes:
        estimates: The estimated effects.
        neighbor_covariance: Their packed covariances, without that of the site itself.
        persistence: That between each neighbour and the next nearer site; 0 for padding.
        correlation: R, the correlations of the errors.
    """

    estimates: Float[Leaf, "sites window types columns"]
    neighbor_covariance: Float[Leaf, "sites window-1 pairs"]
    persistence: Float[Leaf, "sites 2 radius"]
    correlation: Float[Leaf, "sites window window"]


class PooledEvidence(NamedTuple):
    """The evidence on each site's state from its whole window.

    Attributes:
        log_bayes_factors: For each pattern, against no effect.
        link_probabilities: The probability that each neighbour's effect is a copy of the site's.
        design_effect: The factor by which correlated errors reduce the evidence on the pattern.
    """

    log_bayes_factors: Float[Leaf, "sites patterns"]
    link_probabilities: Float[Leaf, "sites 2 radius"]
    design_effect: Float[Leaf, " sites"]


def pool_neighbor_evidence(
    packed_covariance: Float[Array, "sites pairs"], chain: NeighborChain, windows: NeighborWindows
) -> PooledEvidence:
    """Compute each site's Bayes factors given its neighbours, by the forward algorithm."""
    site_count, window_size, k, d = windows.estimates.shape
    covariance = jnp.hstack([packed_covariance[:, None], windows.neighbor_covariance])
    fits = fit_patterns(
        covariance.reshape(site_count * window_size, -1),
        chain.directions,
        windows.estimates.reshape(-1, k, d),
    )
    log_factors = fits.log_bayes_factors.reshape(site_count, window_size, -1)
    log_proportions = jnp.log(chain.proportions)[None, None]
    log_mean_factors = jax.nn.logsumexp(log_factors + log_proportions, axis=2)
    relative_logs = log_factors - log_mean_factors[:, :, None]

    links = _compute_link_probabilities(log_mean_factors, windows.persistence, chain.log_odds)
    own_probabilities = jnp.exp(relative_logs[:, 0] + log_proportions[0])
    z = _compute_z_scores(fits, own_probabilities, chain.directions)
    z *= jnp.column_stack([jnp.ones(site_count), links.reshape(site_count, -1)])
    variance = (z[:, :, None] * windows.correlation * z[:, None]).sum(axis=(1, 2))
    design_effect = jnp.fmax(variance / (z**2).sum(axis=1), 1)
    # Evidence on the pattern is pooled, and so has to be discounted, only as far as it is shared.
    pattern_design_effect = 1 + chain.pattern_sharing * (design_effect - 1)
    log_mean_factors /= design_effect[:, None]
    relative_logs /= pattern_design_effect[:, None, None]
    relative_logs -= jax.nn.logsumexp(relative_logs + log_proportions, axis=2, keepdims=True)

    messages = _pass_messages(
        log_mean_factors[:, 1:].reshape(links.shape),
        jnp.exp(relative_logs[:, 1:]).reshape(*links.shape, -1),
        windows.persistence,
        chain,
    )
    pooled = log_mean_factors[:, :1] + relative_logs[:, 0] + messages.sum(axis=1)
    return PooledEvidence(pooled, links, pattern_design_effect)


def _compute_link_probabilities(
    log_mean_factors: Float[Array, "sites window"],
    persistence: Float[Array, "sites 2 radius"],
    log_odds: Float[Leaf, ""],
) -> Float[Array, "sites 2 radius"]:
    """Multiply, outwards, each adjacent pair's posterior probability of a copied effect."""
    outer = log_mean_factors[:, 1:].reshape(persistence.shape) + log_odds
    center = jnp.broadcast_to(log_mean_factors[:, :1, None] + log_odds, (len(outer), 2, 1))
    inner = jnp.concatenate([center, outer[:, :, :-1]], axis=2)
    prior = jax.nn.sigmoid(log_odds)
    both_effects = persistence * jax.nn.sigmoid(inner) * jax.nn.sigmoid(outer) / prior
    no_effects = persistence * jax.nn.sigmoid(-inner) * jax.nn.sigmoid(-outer) / (1 - prior)
    return jnp.cumprod(both_effects / (both_effects + no_effects + 1 - persistence), axis=2)


def _compute_z_scores(
    fits: PatternFits,
    own_probabilities: Float[Array, "sites patterns"],
    directions: Float[Leaf, "directions types"],
) -> Float[Array, "sites window"]:
    """Compute the z-scores of a window along the expected effects of its first site."""
    site_count = len(own_probabilities)
    window_size = fits.estimates.shape[1] // site_count
    weighted_sizes = own_probabilities[None, :, :-1] * fits.by_direction.mean[:, ::window_size]
    expected = compute_expected_effects(weighted_sizes, directions)
    expected += own_probabilities[None, :, -1] * fits.estimates[:, ::window_size]
    expected = jnp.repeat(expected, window_size, axis=1)
    score = batched_matvec(fits.precision, expected)
    z = (score * fits.estimates).sum(axis=0) * jax.lax.rsqrt((score * expected).sum(axis=0))
    return z.reshape(site_count, window_size)


def _pass_messages(
    log_mean_factors: Float[Array, "sites 2 radius"],
    relative_factors: Float[Array, "sites 2 radius patterns"],
    persistence: Float[Array, "sites 2 radius"],
    chain: NeighborChain,
) -> Float[Array, "sites 2 patterns"]:
    """Compute the log Bayes factors that each side's neighbours give for the central site.

    The state of the recursion is the ratio of a site's distribution, given the sites beyond it, to
    the prior: for no effect, and for each pattern.
    """
    prior = jax.nn.sigmoid(chain.log_odds)

    def absorb_site(
        ratios: tuple[Array, Array], site: tuple[Array, Array, Array]
    ) -> tuple[tuple[Array, Array], None]:
        null_ratio, pattern_ratios = ratios
        log_mean_factor, relative_factor, copy_probability = site
        pattern_ratios *= relative_factor
        mean_ratio = pattern_ratios @ chain.proportions
        log_odds = chain.log_odds + log_mean_factor + jnp.log(mean_ratio / null_ratio)
        effect_ratio = copy_probability * jax.nn.sigmoid(log_odds) / prior
        null_ratio = copy_probability * jax.nn.sigmoid(-log_odds) / (1 - prior)
        copied = chain.pattern_sharing * pattern_ratios / mean_ratio[..., None]
        pattern_ratios = effect_ratio[..., None] * (copied + 1 - chain.pattern_sharing)
        redrawn = 1 - copy_probability
        return (null_ratio + redrawn, pattern_ratios + redrawn[..., None]), None

    sites = jax.tree.map(
        lambda values: jnp.moveaxis(values, 2, 0), (log_mean_factors, relative_factors, persistence)
    )
    initial = jnp.ones_like(sites[0][0]), jnp.ones_like(sites[1][0])
    (null_ratio, pattern_ratios), _ = jax.lax.scan(absorb_site, initial, sites, reverse=True)
    return jnp.log(pattern_ratios / null_ratio[..., None])
