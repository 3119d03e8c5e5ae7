"""Estimate the prior and the hits' patterns again, given each hit's neighbours."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import expit, softmax

from jaxtca.cell_type_calls.neighbor_model import NeighborChain, PooledEvidence
from jaxtca.cell_type_calls.neighbors import WINDOW_RADIUS, HitNeighborhoods, NeighborSharing
from jaxtca.cell_type_calls.passes import PatternPasses
from jaxtca.cell_type_calls.pattern_prior import PatternPrior, estimate_prior
from jaxtca.cell_type_calls.site_posterior import SitePosterior

# Hits × patterns in memory at a time.
_CHUNK_VALUE_COUNT = 1 << 22


class TrainingHits(NamedTuple):
    """The hits that inform the prior, each judged without its neighbours.

    Attributes:
        rows: Their rows in the effects.
        log_bayes_factors: For each pattern, against no effect.
        probabilities: Each pattern's posterior probability.
    """

    rows: Int[np.ndarray, " hits"]
    log_bayes_factors: Float[np.ndarray, "hits patterns"]
    probabilities: Float[np.ndarray, "hits patterns"]


def pool_hits_with_neighbors(
    passes: PatternPasses,
    neighborhoods: HitNeighborhoods,
    training: TrainingHits,
    prior: PatternPrior,
    *,
    log_odds: float,
    design_effect: float,
    store_other_hits: Callable[[np.ndarray, SitePosterior], None],
) -> tuple[PatternPrior, Float[np.ndarray, "hits patterns"], NeighborSharing]:
    """Estimate how much neighbours share, and pool the evidence of every hit that has one.

    Hits that share a pattern are one observation of the proportions, so one of them represents the
    others in the sampler, with the evidence of its whole window.

    Args:
        passes: Runs the block functions.
        neighborhoods: The windows. At least one belongs to a training hit.
        training: The hits that `prior` was estimated from.
        prior: The estimate without neighbours.
        log_odds: The log prior odds of an effect.
        design_effect: That of all hits, including the correlations between neighbours.
        store_other_hits: Receives the rows and posteriors of the hits outside `training`.

    Returns:
        The new prior, the training hits' new `probabilities`, and the estimated sharing.
    """
    has_neighbor = np.isin(training.rows, neighborhoods.hit_rows)
    rows = training.rows[has_neighbor]
    sharing = neighborhoods.estimate_sharing(
        passes, rows, training.probabilities[has_neighbor], prior.get_proportions(), log_odds
    )

    def pool_evidence(rows: np.ndarray, prior: PatternPrior) -> PooledEvidence:
        chain = NeighborChain(
            prior.candidates.direction,
            prior.get_proportions(),
            np.float64(log_odds),
            np.float64(sharing.pattern),
        )
        return passes.pool_neighbors(rows, chain, neighborhoods.build_windows(rows, sharing))

    evidence = pool_evidence(rows, prior)
    log_factors = training.log_bayes_factors.copy()
    log_factors[has_neighbor] = np.nan_to_num(evidence.log_bayes_factors)
    # The probability that a hit's neighbour has a copy of its pattern.
    shares = evidence.link_probabilities * sharing.pattern ** np.arange(1, WINDOW_RADIUS + 1)
    linked_rows = np.where(shares > 0.5, neighborhoods.get_neighbor_rows(rows), -1)
    representatives = _choose_representatives(training, dict(zip(rows, linked_rows, strict=True)))
    leads, lead_indices = np.unique(representatives, return_inverse=True)
    local_design_effect = np.append(evidence.design_effect, np.ones((~has_neighbor).sum())).mean()
    remaining_design_effect = max(design_effect / local_design_effect, 1)
    prior = estimate_prior(prior.candidates, log_factors[leads], log_odds, remaining_design_effect)
    assert prior.posterior is not None
    log_proportions = np.log(prior.get_proportions())

    # A hit's own run has informed the proportions, so using them as its prior would count the run
    # twice. The sampler does not. Its result for the representative therefore replaces that part
    # of a hit's distribution which the two have in common.
    plug_in = softmax(np.logaddexp(log_factors + log_odds, 0) + log_proportions, axis=1)
    lead_plug_in = plug_in[representatives].clip(np.finfo(float).tiny)
    common = np.minimum(plug_in, lead_plug_in)
    sampled = prior.posterior.responsibilities[lead_indices]
    responsibilities = plug_in - common + sampled * (common / lead_plug_in)
    responsibilities /= responsibilities.sum(axis=1, keepdims=True)

    other_rows = np.setdiff1d(neighborhoods.hit_rows, rows)
    chunk_size = max(_CHUNK_VALUE_COUNT // len(log_proportions), 1)
    for start in range(0, len(other_rows), chunk_size):
        chunk = other_rows[start : start + chunk_size]
        pattern_odds = pool_evidence(chunk, prior).log_bayes_factors + log_odds + log_proportions
        probabilities = softmax(np.pad(pattern_odds, ((0, 0), (0, 1))), axis=1)[:, :-1]
        store_other_hits(chunk, passes.average_patterns(chunk, probabilities))
    return prior, responsibilities * expit(log_factors + log_odds), sharing


def _choose_representatives(
    training: TrainingHits, linked_rows: dict[int, np.ndarray]
) -> Int[np.ndarray, " hits"]:
    """Assign each hit to the strongest representative that is linked to it, or else to itself."""
    indices = {row: index for index, row in enumerate(training.rows)}
    representatives = np.full(len(training.rows), -1)
    for index in np.argsort(-training.log_bayes_factors.max(axis=1), kind="stable"):
        if representatives[index] < 0:
            representatives[index] = index
            for row in np.ravel(linked_rows.get(training.rows[index], [])):
                if row in indices and representatives[indices[row]] < 0:
                    representatives[indices[row]] = index
    return representatives
