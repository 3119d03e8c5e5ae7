from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import gammaln, logsumexp
from scipy.stats import truncnorm

from jaxtca import Kernels


def enumerate_memberships(values, kernels):
    """Return log p(x) and the posterior mean weights, summed over all kernel memberships."""
    x = values[~np.isnan(values)]
    mean, sd, alpha = kernels.mean, kernels.sd, kernels.alpha
    log_densities = truncnorm.logpdf(x[:, None], -mean / sd, (1 - mean) / sd, mean, sd)
    memberships = np.array(list(product(range(len(kernels)), repeat=len(x))), int)
    concentration = alpha + (memberships[..., None] == np.arange(len(kernels))).sum(1)
    log_terms = log_densities[np.arange(len(x)), memberships].sum(1)
    log_terms += gammaln(concentration).sum(1) - gammaln(concentration.sum(1))
    log_sum = logsumexp(log_terms)
    weights = np.exp(log_terms - log_sum) @ (concentration / concentration.sum(1, keepdims=True))
    return log_sum - gammaln(alpha).sum() + gammaln(alpha.sum()), weights


@pytest.fixture(scope="session")
def compute_exact_posterior():
    """Return a function for each site's log Bayes factor and its weights under H0 and H1."""

    def compute_posterior(values, groups, kernels):
        masks = [groups >= 0, *(groups == group for group in range(groups.max() + 1))]
        results = [[enumerate_memberships(x[mask], kernels) for mask in masks] for x in values]
        log_marginals = np.array([[log_marginal for log_marginal, _ in site] for site in results])
        weights = np.array([[row_weights for _, row_weights in site] for site in results])
        return log_marginals[:, 0] - log_marginals[:, 1:].sum(1), weights[:, :1], weights[:, 1:]

    return compute_posterior


@pytest.fixture(scope="session")
def small_study(compute_exact_posterior):
    """Return 16 sites × (3 + 5) samples with boundary and missing values, and their posterior."""
    kernels = Kernels([0.05, 0.45, 0.8], [0.2, 0.15, 0.25], [0.3, 1.0, 2.0])
    values, groups = np.random.default_rng(0).random((16, 8)), np.array([0, 1, 1, 0, 1, 1, 0, 1])
    values[0] = groups
    values[1] = 0
    values[2, [0, 4]] = np.nan
    values[3:6] = 0.4 * values[3:6] + 0.6 * groups
    log_bayes_factor, null_weights, group_weights = compute_exact_posterior(values, groups, kernels)
    return SimpleNamespace(
        kernels=kernels,
        values=values,
        groups=groups,
        log_bayes_factor=log_bayes_factor,
        null_weights=null_weights,
        group_weights=group_weights,
    )
