"""Posterior probabilities from Bayes factors, with P0 fixed, shared, or specific to each gene.

With the kernels fixed, the likelihood of site m is proportional to P0 B_m + 1 − P0. So P0 needs no
sampling: its posterior is a one-dimensional integral, which is computed here in float64.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import brentq, minimize
from scipy.special import betainc, expit, logit

# P0's posterior is integrated where it is within exp(−20) of its maximum. It is nearly normal, so
# that is 6.3 sd on each side, for which 32 nodes give eight digits.
_QUADRATURE_NODE_COUNT = 32
_LOG_DENSITY_CUTOFF = 20.0
# Bounds P0 away from 0 and 1, where a site with an infinite Bayes factor has zero likelihood.
_MIN_PROBABILITY = 1e-12
# Bins for a gene's P0: 0.07 wide in log odds at the centre, and extending to 1e-6 from either end.
_GENE_PRIOR_EDGES = np.concatenate([[0], expit(np.sinh(np.linspace(-3.3, 3.3, 95))), [1]])


class HypothesisPosterior(NamedTuple):
    """The posterior of the hypotheses and of P0. The sites of one stratum share a P0.

    Attributes:
        log_odds: Each site's posterior log odds of H0.
        prior_equal: The posterior mean of P0, or the mean of its distribution over genes.
        strata: Each site's stratum, numbered from 0.
        stratum_means: The posterior mean of each stratum's P0.
        stratum_variances: The posterior variance of each stratum's P0.
    """

    log_odds: np.ndarray
    prior_equal: float
    strata: np.ndarray
    stratum_means: np.ndarray
    stratum_variances: np.ndarray

    @classmethod
    def from_known_prior(cls, log_odds: np.ndarray, prior_equal: float) -> "HypothesisPosterior":
        """Build the posterior for a single P0 that has no uncertainty."""
        strata = np.zeros(len(log_odds), int)
        return cls(log_odds, prior_equal, strata, np.array([prior_equal]), np.zeros(1))

    def propagate_errors(self, bayes_factor_errors: np.ndarray) -> np.ndarray:
        """Return the Monte Carlo error of each log odds, including other sites' errors via P0."""
        variances = (expit(self.log_odds) * expit(-self.log_odds) * bayes_factor_errors) ** 2
        other_site_variance = np.bincount(self.strata, variances)[self.strata] - variances
        # Divided twice, because the square of a P0 near 0 underflows.
        bernoulli_variance = self.stratum_means * (1 - self.stratum_means)
        sensitivity = self.stratum_variances / bernoulli_variance / bernoulli_variance
        return np.sqrt(bayes_factor_errors**2 + sensitivity[self.strata] ** 2 * other_site_variance)


def apply_fixed_prior(log_bayes_factor: np.ndarray, prior_equal: float) -> HypothesisPosterior:
    """Compute the posterior for a given P0."""
    prior_equal = float(prior_equal)
    return HypothesisPosterior.from_known_prior(log_bayes_factor + logit(prior_equal), prior_equal)


def apply_shared_prior(log_bayes_factor: np.ndarray) -> HypothesisPosterior:
    """Compute the posterior for P0 ~ Uniform(0, 1), by Gauss–Legendre quadrature near its mode."""
    likelihoods = _HypothesisLikelihoods(log_bayes_factor)

    def compute_log_posterior(p: float) -> float:
        return np.log(likelihoods.compute_marginal(p)).sum()

    def compute_gradient(p: float) -> float:
        return (
            (likelihoods.null - likelihoods.alternative) / likelihoods.compute_marginal(p)
        ).sum()

    # The log posterior is concave, so it has one mode and decreases on each side of it.
    bounds = _MIN_PROBABILITY, 1 - _MIN_PROBABILITY
    if compute_gradient(bounds[0]) <= 0:
        mode = bounds[0]
    elif compute_gradient(bounds[1]) >= 0:
        mode = bounds[1]
    else:
        mode = brentq(compute_gradient, *bounds)
    cutoff = compute_log_posterior(mode) - _LOG_DENSITY_CUTOFF

    def compute_excess(p: float) -> float:
        return compute_log_posterior(p) - cutoff

    lower, upper = (
        bound if compute_excess(bound) > 0 else brentq(compute_excess, bound, mode)
        for bound in bounds
    )
    nodes, weights = np.polynomial.legendre.leggauss(_QUADRATURE_NODE_COUNT)
    nodes = lower + (upper - lower) * (nodes + 1) / 2
    weights = weights * np.exp([compute_excess(p) for p in nodes])
    strata = np.zeros(len(log_bayes_factor), int)
    posterior = likelihoods.integrate_prior(nodes, weights[:, None], strata)
    return posterior._replace(prior_equal=float(posterior.stratum_means[0]))


def apply_gene_prior(
    log_bayes_factor: np.ndarray, gene_codes: np.ndarray, gene_count: int
) -> HypothesisPosterior:
    """Compute the posterior for P0_g ~ Beta, with hyperparameters at their posterior mode.

    A uniform prior for each gene would shrink the many genes with few sites towards 1/2.
    """
    likelihoods = _HypothesisLikelihoods(log_bayes_factor)
    nodes = (_GENE_PRIOR_EDGES[1:] + _GENE_PRIOR_EDGES[:-1]) / 2
    log_likelihood = np.array(
        [
            np.bincount(gene_codes, np.log(likelihoods.compute_marginal(p)), gene_count)
            for p in nodes
        ]
    )
    gene_likelihood = np.exp(log_likelihood - log_likelihood.max(0))

    def compute_prior_masses(unconstrained: np.ndarray) -> np.ndarray:
        mean = expit(unconstrained[0])
        concentration = np.exp(unconstrained[1])
        cdf = betainc(mean * concentration, (1 - mean) * concentration, _GENE_PRIOR_EDGES)
        return np.diff(cdf).clip(1e-300)

    def compute_loss(unconstrained: np.ndarray) -> float:
        # Uniform priors on the mean, and on the within-gene correlation 1 / (1 + concentration).
        log_hyperprior = np.log(expit(unconstrained) * expit(-unconstrained)).sum()
        return -np.log(compute_prior_masses(unconstrained) @ gene_likelihood).sum() - log_hyperprior

    initial = np.array([logit(apply_shared_prior(log_bayes_factor).prior_equal), 1.0])
    tolerances = {"xatol": 1e-6, "fatol": 1e-6}
    mode = minimize(compute_loss, initial, method="Nelder-Mead", options=tolerances).x
    weights = compute_prior_masses(mode)[:, None] * gene_likelihood
    posterior = likelihoods.integrate_prior(nodes, weights, gene_codes)
    return posterior._replace(prior_equal=float(expit(mode[0])))


def compute_bayesian_q_values(prob_equal: np.ndarray) -> np.ndarray:
    """Compute each site's expected false discovery proportion among sites at least as strong."""
    ascending = np.sort(prob_equal)
    running_mean = np.cumsum(ascending) / np.arange(1, len(ascending) + 1)
    return running_mean[np.searchsorted(ascending, prob_equal, side="right") - 1]


class _HypothesisLikelihoods:
    """Each site's likelihood under H0 and under H1, scaled to sum to 1."""

    def __init__(self, log_bayes_factor: np.ndarray) -> None:
        self.log_bayes_factor = log_bayes_factor
        self.null = expit(log_bayes_factor)
        self.alternative = expit(-log_bayes_factor)

    def compute_marginal(self, prior_equal: float) -> np.ndarray:
        return prior_equal * self.null + (1 - prior_equal) * self.alternative

    def integrate_prior(
        self, nodes: np.ndarray, weights: np.ndarray, strata: np.ndarray
    ) -> HypothesisPosterior:
        """Integrate out each stratum's P0, whose posterior `weights` are nodes × strata.

        A site's odds are its Bayes factor times the odds of P0's mean given all other sites.
        """
        weights = weights / weights.sum(0)
        null_mass, alternative_mass = np.zeros((2, len(strata)))
        for p, node_weights in zip(nodes, weights, strict=True):
            leave_one_out_weights = node_weights[strata] / self.compute_marginal(p)
            null_mass += p * leave_one_out_weights
            alternative_mass += (1 - p) * leave_one_out_weights
        log_odds = self.log_bayes_factor + np.log(null_mass / alternative_mass)
        means = nodes @ weights
        return HypothesisPosterior(log_odds, np.nan, strata, means, nodes**2 @ weights - means**2)
