"""A Markov prior on the hypotheses along the genome.

A site copies the hypothesis of the preceding site, d bases away, with the probability

    c = persistence × exp(−d / reach),

and otherwise draws its own, H0 with probability P0. Given the Bayes factors this is a hidden Markov
model with two states. It is reversible, so one forward filter serves both directions.

Many sites of a differing region differ too little for H1, whose groups have independent weights:
there the Bayes factor B favours H0. So half of the differing sites are assumed to follow the
normalised geometric mean of the hypotheses, √(p(X | H0) p(X | H1)) / Z. The likelihood of a
difference, over that of H0, is then

    ½ / B + ½ / (Z √B),    with Z = E[1 / √B | H0],

which has mean 1 under H0, as a likelihood ratio must. Z is estimated with permuted labels.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression, minimize
from scipy.special import expit, logit

from jaxtca.screening.prior import HypothesisPosterior, apply_shared_prior

# In bases: from adjacent CpGs to longer than any chromosome, where distance has no effect.
_REACH_RANGE_BP = (2.0, 1e9)
# The optimiser's starting value: about the length of a CpG island.
_INITIAL_REACH_BP = 1000.0
# Beyond these log odds, a probability is 0 or 1 to about float64's precision.
_MAX_LOG_ODDS = 30.0


class MarkovParameters(NamedTuple):
    """The parameters of the spatial prior.

    Attributes:
        prior_equal: P0, for a site that does not copy its neighbour.
        persistence: The probability of copying a neighbour at distance zero.
        reach: The decay length of that probability, in bases.
    """

    prior_equal: float
    persistence: float
    reach: float

    def compute_copy_probability(self, distances_bp: np.ndarray) -> np.ndarray:
        """Compute the probability of copying a neighbour at each distance."""
        return self.persistence * np.exp(-distances_bp / self.reach)


class GenomicOrder(NamedTuple):
    """The indices that sort sites by position, and each sorted site's distance from the previous.

    The distance is infinite at the start of a chromosome, and at a site without a position.
    """

    order: np.ndarray
    distances_bp: np.ndarray


class GeometricMeanNormalizer(NamedTuple):
    """Z as a function of a site's complexity. It is 1 at an uninformative site."""

    complexity: np.ndarray
    normalizer: np.ndarray

    def compute_log_ratio(self, log_bayes_factor: np.ndarray, complexity: np.ndarray) -> np.ndarray:
        """Compute the log likelihood ratio of H0 over the mixture of both alternatives."""
        log_normalizer = np.log(np.interp(complexity, self.complexity, self.normalizer))
        return np.log(2) - np.logaddexp(-log_bayes_factor, -log_bayes_factor / 2 - log_normalizer)


def estimate_normalizer(
    permuted_log_bayes_factor: np.ndarray, complexity: np.ndarray
) -> GeometricMeanNormalizer:
    """Estimate Z by isotonic regression on the complexity.

    An underestimate would produce false runs, so Z is at least its overall mean. A pseudo-site of
    zero complexity contributes the maximum, Z = 1.
    """
    order = np.argsort(complexity, kind="stable")
    # A site that differs under every labelling would overflow.
    clipped = np.maximum(permuted_log_bayes_factor[order], -_MAX_LOG_ODDS)
    terms = np.append(1, np.exp(-clipped / 2))
    fitted = isotonic_regression(terms, increasing=False).x
    normalizer = np.maximum(fitted, terms.mean()).clip(max=1)
    return GeometricMeanNormalizer(np.append(0, complexity[order]), normalizer)


@dataclass
class SpatialPrior:
    """The sites' genomic coordinates, and the latest estimate of the Markov parameters.

    Attributes:
        chromosome_codes: Each site's chromosome, numbered in any order.
        positions: Each site's position, or NaN if it is unknown.
        id_ranks: The rank of each site's ID. It breaks ties independently of the row order.
        prior_equal: P0, if it is fixed.
        normalizer: Z.
        markov: The latest estimate, from which the next one starts.
    """

    chromosome_codes: np.ndarray
    positions: np.ndarray
    id_ranks: np.ndarray
    prior_equal: float | None
    normalizer: GeometricMeanNormalizer
    markov: MarkovParameters | None = None

    def sort_sites(self, rows: np.ndarray) -> GenomicOrder:
        """Sort the sites in `rows` along the genome. The returned order indexes `rows`."""
        chromosomes, positions = self.chromosome_codes[rows], self.positions[rows]
        order = np.lexsort((self.id_ranks[rows], positions, chromosomes))
        distances_bp = np.diff(positions[order], prepend=np.nan)
        has_no_previous = (np.diff(chromosomes[order], prepend=-1) != 0) | np.isnan(distances_bp)
        return GenomicOrder(order, np.where(has_no_previous, np.inf, distances_bp))

    def compute_posterior(
        self, log_bayes_factor: np.ndarray, complexity: np.ndarray, rows: np.ndarray
    ) -> HypothesisPosterior:
        """Update `markov` from the Bayes factors of the sites in `rows`, and smooth them."""
        order, distances_bp = self.sort_sites(rows)
        log_ratio = self.normalizer.compute_log_ratio(log_bayes_factor, complexity)[order]
        if self.markov is None:
            initial_prior = apply_shared_prior(log_ratio).prior_equal
            self.markov = MarkovParameters(initial_prior, 0.5, _INITIAL_REACH_BP)
        self.markov = estimate_markov_parameters(
            log_ratio, distances_bp, self.markov, self.prior_equal
        )
        log_odds = np.empty(len(order))
        log_odds[order] = smooth_log_odds(log_ratio, distances_bp, self.markov)
        return HypothesisPosterior.from_known_prior(log_odds, self.markov.prior_equal)


def estimate_markov_parameters(
    log_bayes_factor: np.ndarray,
    distances_bp: np.ndarray,
    initial: MarkovParameters,
    prior_equal: float | None,
) -> MarkovParameters:
    """Find the posterior mode in log odds, with uniform priors on P0, persistence and log reach."""
    likelihood = _compute_likelihoods(log_bayes_factor)

    def constrain_parameters(unconstrained: np.ndarray) -> MarkovParameters:
        return MarkovParameters(
            prior_equal=float(expit(unconstrained[0])) if prior_equal is None else prior_equal,
            persistence=float(expit(unconstrained[1])),
            reach=float(np.exp(unconstrained[2])),
        )

    def compute_loss(unconstrained: np.ndarray) -> float:
        markov = constrain_parameters(unconstrained)
        predicted = _predict_hypotheses(likelihood, distances_bp, markov)
        log_hyperprior = np.log(expit(unconstrained[:2]) * expit(-unconstrained[:2])).sum()
        return -np.log((predicted * likelihood).sum(0)).sum() - log_hyperprior

    log_odds_range = (-_MAX_LOG_ODDS, _MAX_LOG_ODDS)
    optimum = minimize(
        compute_loss,
        [logit(initial.prior_equal), logit(initial.persistence), np.log(initial.reach)],
        method="L-BFGS-B",
        bounds=[log_odds_range, log_odds_range, np.log(_REACH_RANGE_BP)],
        # The finite-difference step must exceed the rounding error of a sum over a million sites.
        options={"eps": 1e-6},
    )
    return constrain_parameters(optimum.x)


def smooth_log_odds(
    log_bayes_factor: np.ndarray, distances_bp: np.ndarray, markov: MarkovParameters
) -> np.ndarray:
    """Compute the log odds of H0: Bayes factor × forward odds × backward odds / prior odds."""
    likelihood = _compute_likelihoods(log_bayes_factor)
    reversed_distances = np.roll(distances_bp, -1)[::-1]
    forward = _predict_hypotheses(likelihood, distances_bp, markov)
    backward = _predict_hypotheses(likelihood[:, ::-1], reversed_distances, markov)[:, ::-1]
    neighbour_log_odds = np.log(forward[0] / forward[1]) + np.log(backward[0] / backward[1])
    return log_bayes_factor + neighbour_log_odds - logit(markov.prior_equal)


def _compute_likelihoods(log_bayes_factor: np.ndarray) -> np.ndarray:
    """Return the likelihoods as (H0, H1) × sites, scaled to sum to 1."""
    return expit(np.stack([log_bayes_factor, -log_bayes_factor]))


def _predict_hypotheses(
    likelihood: np.ndarray, distances_bp: np.ndarray, markov: MarkovParameters
) -> np.ndarray:
    """Compute pr(hypothesis | earlier sites), as (H0, H1) × sites. The first distance must be ∞."""
    prior = np.array([markov.prior_equal, 1 - markov.prior_equal])[:, None]
    copy_probability = markov.compute_copy_probability(distances_bp)
    transition = copy_probability * np.eye(2)[:, :, None] + (1 - copy_probability) * prior[None]
    # The rows of the first transition matrix are equal, and so are those of every product.
    filtered = _compute_cumulative_products(transition * likelihood[None])[0]
    previous = np.roll(filtered / filtered.sum(0), 1, axis=1)
    return copy_probability * previous + (1 - copy_probability) * prior


def _compute_cumulative_products(matrices: np.ndarray) -> np.ndarray:
    """Compute M₁, M₁M₂, … of 2 × 2 × n matrices up to scale, by a prefix scan of depth log n."""

    def multiply_normalized(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        product = left[:, :1] * right[None, 0] + left[:, 1:] * right[None, 1]
        return product / product.sum((0, 1))

    products = matrices.copy()
    matrix_count = matrices.shape[-1]
    if matrix_count > 1:
        pair_products = multiply_normalized(matrices[..., :-1:2], matrices[..., 1::2])
        products[..., 1::2] = _compute_cumulative_products(pair_products)
        preceding = products[..., 1 : matrix_count - 1 : 2]
        products[..., 2::2] = multiply_normalized(preceding, matrices[..., 2::2])
    return products
