"""The posterior of the patterns' proportions among a study's hits, by Gibbs sampling.

A hit belongs to a class, whose hits have one pattern, or it has a pattern of its own. The classes
follow a Dirichlet process, truncated to a fixed number (Ishwaran and Zarepour 2002):

    proportion of hits with their own pattern ~ Beta(0.1, 0.1)
    weights of the classes                    ~ Dirichlet(α / classes)
    pattern of a class, or of such a hit      ~ proportion of its family
                                                × proportion of its error level
                                                × its prior probability within the family

α and both sets of proportions are sampled too, so the data determine whether a study has one
pattern or many. Sampling a class's pattern reassigns all its hits at once. Sampling the patterns'
proportions directly would reassign one hit at a time, and mix slowly between similar patterns.

The arrays are small, so this uses NumPy: compiling it with JAX would take longer than running it.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from scipy.special import gammaln

from jaxtca.cell_type_calls.candidate_patterns import (
    FRACTION_ERROR_STDS,
    CandidatePatterns,
    PatternFamily,
)

# The unconstrained pattern is a safeguard for strong effects that fit no direction.
_UNCONSTRAINED_PROBABILITY = 0.025
# The probability of each of `FRACTION_ERROR_STDS`.
_ERROR_LEVEL_PRIOR = np.array([0.3, 0.3, 0.25, 0.15])
_ERROR_LEVEL_COUNT = len(FRACTION_ERROR_STDS)
# The values of α range from one pattern per study to about one per class.
_CONCENTRATIONS = 4.0 ** np.arange(-2, 3)
# One pattern cannot be told from a balanced mixture of its neighbours, so the prior must decide
# between them. It is proportional to 1 / α, and favours the simpler explanation.
_LOG_CONCENTRATION_PRIOR = -np.log(_CONCENTRATIONS)
_CLASS_COUNT = 16
# The Beta prior of the proportion of hits that are in no class. Most of it is near 0 or 1.
_UNCLASSIFIED_PRIOR_COUNT = 0.1
# The data create a missing class within a few sweeps, but redundant classes merge only by a random
# walk of their sizes. The chains therefore start with few.
_INITIAL_CLASS_COUNTS = (1, 2, 3, 6)
_SWEEP_COUNT = 400
_WARMUP_PROPORTION = 3 / 8
# With few hits the posterior is widest and a sweep is cheapest, so more chains are run.
_TARGET_HITS_TIMES_CHAINS = 2048
_MIN_CHAINS = 4
_MAX_CHAINS = 12
# Below this, products of float32 probabilities would be subnormal, and slow.
_MIN_RELATIVE_LOG = -40


class PatternPosterior(NamedTuple):
    """The result of the sampler. The last pattern is the unconstrained one.

    Attributes:
        responsibilities: The probability that each hit has each pattern.
        mean_proportions: Each pattern's posterior mean proportion, which is the prior for a site
            that was not among the hits.
        class_weights: The classes' proportions in each draw. The hits that are in no class are
            represented by as many further classes, of equal weight.
        class_patterns: The classes' patterns in each draw.
    """

    responsibilities: Float[np.ndarray, "hits patterns"]
    mean_proportions: Float[np.ndarray, " patterns"]
    class_weights: Float[np.ndarray, "draws classes"]
    class_patterns: Int[np.ndarray, "draws classes"]


class PatternBaseMeasure:
    """The distribution of a new pattern, given the proportions of families and error levels.

    A stratum consists of the patterns of one family at one error level.

    Attributes:
        family: The `PatternFamily` of each of the candidates, and of the unconstrained pattern.
        stratum: Each pattern's stratum.
        probability_in_stratum: Its prior probability, given the stratum.
    """

    def __init__(self, candidates: CandidatePatterns) -> None:
        self.family = np.append(candidates.family, PatternFamily.UNCONSTRAINED)
        # The unconstrained pattern does not depend on the error level, so it has an extra one.
        error_level = np.append(candidates.error_level, _ERROR_LEVEL_COUNT)
        probabilities = np.append(
            (1 - _UNCONSTRAINED_PROBABILITY) * candidates.probability, _UNCONSTRAINED_PROBABILITY
        )
        is_distinct_shape = np.isin(error_level, (0, _ERROR_LEVEL_COUNT))
        self._family_prior = np.bincount(self.family, probabilities * is_distinct_shape)
        self.probability_in_stratum = probabilities / self._family_prior[self.family]
        strata, self.stratum = np.unique([self.family, error_level], axis=1, return_inverse=True)
        self._stratum_families, self._stratum_levels = strata

    def compute_mean(self) -> Float[np.ndarray, " patterns"]:
        """Compute each pattern's prior probability."""
        strata = self._combine_weights(self._family_prior[None], _ERROR_LEVEL_PRIOR[None])
        return self.expand_strata(strata)[0]

    def expand_strata(
        self, stratum_weights: Float[np.ndarray, "count strata"]
    ) -> Float[np.ndarray, "count patterns"]:
        """Divide each stratum's weight among its patterns."""
        return stratum_weights[:, self.stratum] * self.probability_in_stratum

    def draw_strata(
        self, stratum_counts: Float[np.ndarray, "chains strata"], rng: np.random.Generator
    ) -> Float[np.ndarray, "chains strata"]:
        """Draw the strata's probabilities, given how many patterns were drawn from each.

        Each of the two Dirichlet priors has the weight of one pattern.
        """
        family_counts = stratum_counts @ np.eye(len(PatternFamily))[self._stratum_families]
        level_counts = stratum_counts @ np.eye(_ERROR_LEVEL_COUNT + 1)[self._stratum_levels, :-1]
        family_weights = rng.gamma(family_counts + self._family_prior)
        return self._combine_weights(family_weights, rng.gamma(level_counts + _ERROR_LEVEL_PRIOR))

    def _combine_weights(self, family_weights: np.ndarray, level_weights: np.ndarray) -> np.ndarray:
        families = family_weights / family_weights.sum(axis=1, keepdims=True)
        levels = level_weights / level_weights.sum(axis=1, keepdims=True)
        levels = np.column_stack([levels, np.ones(len(levels))])
        return families[:, self._stratum_families] * levels[:, self._stratum_levels]


def sample_pattern_posterior(
    log_likelihood: Float[np.ndarray, "hits patterns"],
    base_measure: PatternBaseMeasure,
    likelihood_power: float = 1.0,
    sweep_count: int = _SWEEP_COUNT,
) -> PatternPosterior:
    """Run the sampler.

    Args:
        log_likelihood: The likelihood of each pattern at each hit, up to a constant for each hit.
        base_measure: The prior of a new pattern.
        likelihood_power: The weight of a hit, relative to an independent one, when the classes'
            patterns and weights are sampled.
        sweep_count: The number of sweeps of each chain, including the warm-up.
    """
    rng = np.random.default_rng(0)
    hit_count, pattern_count = log_likelihood.shape
    chain_count = int(np.clip(_TARGET_HITS_TIMES_CHAINS // hit_count, _MIN_CHAINS, _MAX_CHAINS))
    log_likelihood = _subtract_maximum(log_likelihood).astype(np.float32)
    likelihood = np.exp(log_likelihood.T, order="C")
    stratum_count = int(base_measure.stratum.max()) + 1
    stratum_likelihood = base_measure.expand_strata(np.eye(stratum_count)) @ likelihood
    stratum_likelihood = stratum_likelihood.astype(np.float32)

    # A hit's state is a class or, after those, the stratum of its own pattern.
    state_count = _CLASS_COUNT + stratum_count
    initial_class_counts = np.resize(_INITIAL_CLASS_COUNTS, (chain_count, 1))
    hit_states = rng.integers(initial_class_counts, size=(chain_count, hit_count))
    state_counts = _count_codes(hit_states, state_count, 1.0)
    stratum_prior = base_measure.draw_strata(state_counts[:, _CLASS_COUNT:], rng)
    responsibility_sums = np.zeros((hit_count, pattern_count), np.float32)
    state_sums = np.zeros((hit_count, state_count))
    proportion_sums = np.zeros(pattern_count)
    weight_draws = []
    pattern_draws = []
    for sweep in range(sweep_count):
        # Most classes have no hit. Their patterns are drawn from the prior, which costs far less.
        class_counts = state_counts[:, :_CLASS_COUNT]
        chains, classes = class_counts.nonzero()
        membership = (hit_states[chains] == classes[:, None]).astype(np.float32)
        pattern_prior = base_measure.expand_strata(stratum_prior)
        log_prior = np.log(pattern_prior.clip(np.finfo(float).tiny)).astype(np.float32)
        log_posterior = likelihood_power * (membership @ log_likelihood) + log_prior[chains]
        pattern_probabilities = np.exp(_subtract_maximum(log_posterior))
        pattern_probabilities /= pattern_probabilities.sum(axis=1, keepdims=True)
        class_patterns = _draw_prior_patterns(pattern_prior, rng)
        class_patterns[chains, classes] = _draw_categorical(pattern_probabilities, rng)
        class_weights, unclassified = _draw_weights(likelihood_power * state_counts, rng)

        if sweep >= _WARMUP_PROPORTION * sweep_count:
            responsibility_sums += membership.T @ pattern_probabilities
            state_sums += _count_codes(hit_states.T, state_count, 1.0)
            occupied_weights = class_weights[chains, classes].astype(np.float32)
            proportion_sums += occupied_weights @ pattern_probabilities
            prior_weights = (class_weights * (class_counts == 0)).sum(axis=1) + unclassified[:, 0]
            proportion_sums += prior_weights @ pattern_prior
            equal_weights = np.repeat(unclassified / _CLASS_COUNT, _CLASS_COUNT, axis=1)
            weight_draws.append(np.hstack([class_weights, equal_weights]))
            own_patterns = _draw_prior_patterns(pattern_prior, rng)
            pattern_draws.append(np.hstack([class_patterns, own_patterns]))

        weights = np.hstack([class_weights, unclassified * stratum_prior])
        weights = np.where(weights > np.exp(_MIN_RELATIVE_LOG), weights, 0).astype(np.float32)
        by_stratum = np.broadcast_to(stratum_likelihood, (chain_count, *stratum_likelihood.shape))
        joint = np.hstack([likelihood[class_patterns], by_stratum]) * weights[:, :, None]
        hit_states = _draw_hit_states(joint, rng)
        state_counts = _count_codes(hit_states, state_count, 1.0)
        is_occupied = state_counts[:, :_CLASS_COUNT] > 0
        class_strata = base_measure.stratum[class_patterns]
        drawn_counts = _count_codes(class_strata, stratum_count, is_occupied)
        drawn_counts += likelihood_power * state_counts[:, _CLASS_COUNT:]
        stratum_prior = base_measure.draw_strata(drawn_counts, rng)
    draw_count = chain_count * len(weight_draws)
    stratum_ratios = state_sums[:, _CLASS_COUNT:] / stratum_likelihood.T
    sampled = responsibility_sums + base_measure.expand_strata(stratum_ratios) * likelihood.T
    # The sampled responsibilities use only `likelihood_power` of a hit's likelihood. Those under
    # the mean proportions use all of it, but that part twice. The first is exact at a power of 1
    # and the second at 0, so the result interpolates between them.
    plug_in = likelihood.T * proportion_sums
    plug_in /= plug_in.sum(axis=1, keepdims=True)
    return PatternPosterior(
        responsibilities=likelihood_power * sampled / draw_count + (1 - likelihood_power) * plug_in,
        mean_proportions=proportion_sums / draw_count,
        class_weights=np.vstack(weight_draws),
        class_patterns=np.vstack(pattern_draws),
    )


def _draw_weights(
    state_sizes: Float[np.ndarray, "chains states"], rng: np.random.Generator
) -> tuple[Float[np.ndarray, "chains classes"], Float[np.ndarray, "chains 1"]]:
    """Draw the proportions of the hits that are in each class, and in none."""
    class_sizes = state_sizes[:, :_CLASS_COUNT]
    unclassified = rng.beta(
        state_sizes[:, _CLASS_COUNT:].sum(axis=1, keepdims=True) + _UNCLASSIFIED_PRIOR_COUNT,
        class_sizes.sum(axis=1, keepdims=True) + _UNCLASSIFIED_PRIOR_COUNT,
    )
    concentration = _draw_concentration(class_sizes, rng)
    # Without any hit in a class, all draws can underflow to 0.
    weights = rng.gamma(class_sizes + concentration[:, None] / _CLASS_COUNT) + np.finfo(float).tiny
    return (1 - unclassified) * weights / weights.sum(axis=1, keepdims=True), unclassified


def _draw_prior_patterns(
    pattern_prior: Float[np.ndarray, "chains patterns"], rng: np.random.Generator
) -> Int[np.ndarray, "chains classes"]:
    """Draw a pattern for every class from its chain's `pattern_prior`."""
    cumulative = pattern_prior.cumsum(axis=1)
    uniform = rng.random((len(cumulative), _CLASS_COUNT)) * cumulative[:, -1:]
    return np.array([np.searchsorted(*pair) for pair in zip(cumulative, uniform, strict=True)])


def _draw_hit_states(
    weights: Float[np.ndarray, "chains states hits"], rng: np.random.Generator
) -> Int[np.ndarray, "chains hits"]:
    """Draw each hit's state. A triangular matrix product is the fastest sum over this axis."""
    cumulative = np.tri(weights.shape[1], dtype=np.float32) @ weights
    thresholds = rng.random(cumulative[:, -1:].shape, np.float32) * cumulative[:, -1:]
    return (cumulative[:, :-1] < thresholds).sum(axis=1, dtype=np.int8)


def _draw_concentration(
    class_sizes: Float[np.ndarray, "chains classes"], rng: np.random.Generator
) -> Float[np.ndarray, " chains"]:
    """Draw α for each chain, from the Dirichlet-multinomial likelihood of `class_sizes`."""
    alpha = _CONCENTRATIONS
    class_alpha = alpha / _CLASS_COUNT
    class_terms = gammaln(class_sizes[:, :, None] + class_alpha) - gammaln(class_alpha)
    normalization = gammaln(alpha) - gammaln(alpha + class_sizes.sum(axis=1, keepdims=True))
    log_posterior = _LOG_CONCENTRATION_PRIOR + normalization + class_terms.sum(axis=1)
    return alpha[_draw_categorical(np.exp(_subtract_maximum(log_posterior)), rng)]


def _subtract_maximum(logs: np.ndarray) -> np.ndarray:
    """Subtract the maximum of the last axis, and clip the result at `_MIN_RELATIVE_LOG`."""
    return np.maximum(logs - logs.max(axis=-1, keepdims=True), _MIN_RELATIVE_LOG)


def _draw_categorical(weights: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draw an index of the last axis, with a probability proportional to `weights`."""
    cumulative = weights.cumsum(axis=-1)
    uniform = rng.random(cumulative.shape[:-1], np.float32)
    return (cumulative < (uniform * cumulative[..., -1])[..., None]).sum(axis=-1)


def _count_codes(codes: np.ndarray, code_count: int, weights: np.ndarray | float) -> np.ndarray:
    """Sum the `weights` of each code in each row of `codes`."""
    bins = codes + code_count * np.arange(len(codes))[:, None]
    flat_weights = np.broadcast_to(weights, codes.shape).ravel()
    return np.bincount(bins.ravel(), flat_weights, code_count * len(codes)).reshape(-1, code_count)
