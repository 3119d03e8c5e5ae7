import numpy as np
import pytest
from scipy.special import expit
from scipy.stats import beta

from jaxtca.screening.prior import apply_gene_prior, apply_shared_prior, compute_bayesian_q_values


def simulate_log_bayes_factors(equal, rng):
    """Simulate log Bayes factors of N(0, 1) against N(3, 1), from one value at each site."""
    return 4.5 - 3 * rng.normal(3.0 * ~equal)


@pytest.mark.parametrize(
    ("null_count", "site_count"), [(0, 1), (3, 10), (700, 1000), (10**5, 10**5)]
)
def test_extreme_bayes_factors_give_the_beta_posterior(null_count, site_count):
    posterior = apply_shared_prior(np.where(np.arange(site_count) < null_count, 900.0, -900.0))
    assert 1 - posterior.prior_equal == pytest.approx(
        1 - (1 + null_count) / (2 + site_count), rel=1e-6
    )
    assert np.isfinite(posterior.log_odds).all()


@pytest.mark.parametrize("null_proportion", [0, 0.6, 1])
def test_shared_prior_matches_a_fine_grid(null_proportion):
    rng = np.random.default_rng(0)
    log_factors = simulate_log_bayes_factors(rng.random(100) < null_proportion, rng)
    p = (np.arange(40_000)[:, None] + 0.5) / 40_000
    likelihood = p * np.exp(log_factors) + 1 - p
    weights = np.exp(np.log(likelihood).sum(1))
    expected = weights @ (p * np.exp(log_factors) / likelihood) / weights.sum()
    np.testing.assert_allclose(expit(apply_shared_prior(log_factors).log_odds), expected, atol=1e-5)


def test_gene_priors_match_the_true_hierarchy():
    rng = np.random.default_rng(0)
    genes = rng.integers(0, 1500, 12_000)
    equal = rng.random(len(genes)) < rng.beta(2, 0.5, 1500)[genes]
    log_factors = simulate_log_bayes_factors(equal, rng)
    posterior = apply_gene_prior(log_factors, genes, 1500)
    assert posterior.prior_equal == pytest.approx(0.8, abs=0.02)
    p = beta.ppf((np.arange(2000)[:, None] + 0.5) / 2000, 2, 0.5)
    for gene in range(30):
        b = np.exp(log_factors[genes == gene])
        weights = (p * b + 1 - p).prod(1)
        weights /= weights.sum()
        assert posterior.stratum_means[gene] == pytest.approx((weights @ p).item(), abs=0.02)
        expected = weights @ (p * b / (p * b + 1 - p))
        np.testing.assert_allclose(expit(posterior.log_odds[genes == gene]), expected, atol=0.03)


def test_homogeneous_genes_give_the_shared_prior():
    rng = np.random.default_rng(1)
    log_factors = simulate_log_bayes_factors(rng.random(6000) < 0.95, rng)
    gene_posterior = apply_gene_prior(log_factors, np.arange(6000) // 3, 2000)
    assert (
        np.abs(
            expit(gene_posterior.log_odds) - expit(apply_shared_prior(log_factors).log_odds)
        ).mean()
        < 0.005
    )


def test_errors_of_other_sites_propagate_through_p0():
    rng = np.random.default_rng(2)
    log_factors, errors = rng.normal(0, 0.5, 16), np.r_[0, np.full(15, 0.1)]
    noisy_log_odds = [
        apply_shared_prior(rng.normal(log_factors, errors)).log_odds for _ in range(300)
    ]
    np.testing.assert_allclose(
        apply_shared_prior(log_factors).propagate_errors(errors),
        np.std(noisy_log_odds, 0),
        rtol=0.2,
    )


def test_q_values_average_the_stronger_sites_and_respect_ties():
    q_values = compute_bayesian_q_values(np.array([0.9, 0.1, 0.0, 0.1]))
    np.testing.assert_allclose(q_values, [1.1 / 4, 0.2 / 3, 0, 0.2 / 3])
