"""The prior of a pattern's support, which is the set of cell types that have an effect.

A support is a typical one (no type, all types, or a group of related types), in which each type has
been switched independently with probability ¼. Whatever the other types do, a type's prior
probability of an effect is therefore between ¼ and ¾. Those values are too uncertain to call the
type or to exclude it, so either decision needs evidence on that type.
"""

from itertools import combinations, product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float
from scipy.cluster.hierarchy import linkage

SWITCH_PROBABILITY = 0.25
# The probabilities of the typical supports. Related groups share theirs equally.
_NO_TYPE_WEIGHT = 0.5
_ALL_TYPES_WEIGHT = 0.3
_RELATED_WEIGHT = 0.2
# Up to this many cell types, every support is listed: at most 2⁸ − 1 = 255.
MAX_ENUMERATED_TYPES = 8
# With more types, this many supports are sampled, besides those that are always listed.
_SAMPLED_SUPPORT_COUNT = 256
_MAX_DRAW_COUNT = 16 * _SAMPLED_SUPPORT_COUNT
# The proposal switches this many types of a probable support on average, so that it reaches every
# support that differs in one type, and many that differ in two.
_PROPOSAL_SWITCH_COUNT = 1.5
# The proportion of draws from the prior itself, which bounds the importance weights.
_DEFENSIVE_PROPORTION = 0.2


class BernoulliMixture(NamedTuple):
    """A mixture of distributions under which the cell types are independent.

    Attributes:
        weights: The components' probabilities.
        inclusion: The probability that each type is in the support, under each component.
    """

    weights: Float[np.ndarray, " components"]
    inclusion: Float[np.ndarray, "components types"]

    def compute_probabilities(
        self, supports: Bool[np.ndarray, "supports types"]
    ) -> Float[np.ndarray, " supports"]:
        """Compute the probability of each of `supports`."""
        log_probabilities = supports @ np.log(self.inclusion).T
        log_probabilities += ~supports @ np.log1p(-self.inclusion).T
        return np.exp(log_probabilities) @ self.weights

    def draw_supports(
        self, count: int, rng: np.random.Generator
    ) -> Bool[np.ndarray, "count types"]:
        """Draw `count` supports, with replacement."""
        inclusion = self.inclusion[rng.choice(len(self.weights), count, p=self.weights)]
        return rng.random(inclusion.shape) < inclusion


def list_supports(
    type_count: int,
    cell_type_correlation: Float[np.ndarray, "types types"] | None,
    probable_supports: Bool[np.ndarray, "draws types"] | None = None,
) -> tuple[Bool[np.ndarray, "supports types"], Float[np.ndarray, " supports"]]:
    """List non-empty supports with their prior probabilities, which sum to 1.

    With more than `MAX_ENUMERATED_TYPES` types, most supports are sampled. A sampled support's
    probability is divided by its probability of being listed (Horvitz and Thompson 1952), so that
    it also represents those that were omitted.

    Args:
        type_count: The number of cell types.
        cell_type_correlation: Defines the groups of related types. With None there are none.
        probable_supports: Draws from a pilot posterior. Most of the sample lies near them.
    """
    related = [] if cell_type_correlation is None else find_related_groups(cell_type_correlation)
    prior = _build_prior(type_count, related)
    if type_count <= MAX_ENUMERATED_TYPES:
        supports = np.array(list(product([False, True], repeat=type_count))[1:])
        listing_probabilities = np.ones(len(supports))
    else:
        proposal = prior if probable_supports is None else _build_proposal(prior, probable_supports)
        supports, listing_probabilities = _sample_supports(proposal, related)
    probabilities = prior.compute_probabilities(supports) / listing_probabilities
    return supports, probabilities / probabilities.sum()


def find_related_groups(correlation: Float[np.ndarray, "types types"]) -> list[np.ndarray]:
    """Return indicators of both sides of each internal edge of the average-linkage dendrogram."""
    type_count = len(correlation)
    if type_count < 3:
        return []
    distances = (1 - correlation[np.triu_indices(type_count, 1)]).clip(0)
    branches = list(np.eye(type_count))
    for left, right in linkage(distances, "average")[:, :2].astype(int):
        branches.append(branches[left] + branches[right])
    internal = [branch for branch in branches if 1 < branch.sum() < type_count]
    return internal + [1 - branch for branch in internal]


def _build_prior(type_count: int, related: list[np.ndarray]) -> BernoulliMixture:
    groups = sorted({tuple(group) for group in related if 1 < group.sum() < type_count - 1})
    typical = np.array([np.zeros(type_count), np.ones(type_count), *groups])
    group_weights = [_RELATED_WEIGHT / len(groups) for _ in groups]
    weights = np.array([_NO_TYPE_WEIGHT, _ALL_TYPES_WEIGHT, *group_weights])
    return BernoulliMixture(weights / weights.sum(), abs(typical - SWITCH_PROBABILITY))


def _build_proposal(prior: BernoulliMixture, probable_supports: np.ndarray) -> BernoulliMixture:
    draw_count, type_count = probable_supports.shape
    weights = np.full(draw_count, (1 - _DEFENSIVE_PROPORTION) / draw_count)
    inclusion = abs(probable_supports - _PROPOSAL_SWITCH_COUNT / type_count)
    return BernoulliMixture(
        np.append(weights, _DEFENSIVE_PROPORTION * prior.weights),
        np.vstack([inclusion, prior.inclusion]),
    )


def _sample_supports(
    proposal: BernoulliMixture, related: list[np.ndarray]
) -> tuple[Bool[np.ndarray, "supports types"], Float[np.ndarray, " supports"]]:
    """Return the supports and each one's probability of being listed.

    All types, single types, pairs and `related` groups are always listed.
    """
    type_count = proposal.inclusion.shape[1]
    singles = np.eye(type_count, dtype=bool)
    pairs = [first | second for first, second in combinations(singles, 2)]
    fixed = [singles.any(axis=0), *singles, *pairs, *(group > 0 for group in related)]
    supports = dict.fromkeys(map(tuple, fixed))
    fixed_count = len(supports)
    # The total does not depend on `related`, so that studies share their compiled programs.
    total_count = 1 + type_count + len(pairs) + _SAMPLED_SUPPORT_COUNT
    draw_count = 0
    for support in proposal.draw_supports(_MAX_DRAW_COUNT, np.random.default_rng(0)):
        if len(supports) >= total_count:
            break
        draw_count += 1
        if support.any():
            supports[tuple(support)] = None
    listed = np.array(list(supports))
    listing_probabilities = np.ones(len(listed))
    draw_probabilities = proposal.compute_probabilities(listed[fixed_count:])
    listing_probabilities[fixed_count:] = -np.expm1(draw_count * np.log1p(-draw_probabilities))
    return listed, listing_probabilities
