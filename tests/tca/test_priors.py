"""The components of the estimators, against NumPy, SciPy and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import expit, logsumexp
from scipy.stats import multivariate_normal

from jaxtca.engine import Engine
from jaxtca.optimize.transformations import scale_by_fisher_scoring
from jaxtca.tca.factor_bias import estimate_factor_bias, estimate_residual_factors
from jaxtca.tca.likelihood import compute_log_likelihood, compute_variance_derivatives
from jaxtca.tca.marginal_likelihood import MarginalPosterior
from jaxtca.tca.mixture_prior import MixturePrior, NoisyEstimates, fit_mixture_prior
from jaxtca.tca.variance_bins import BinnedResiduals, build_variance_bins
from jaxtca.tca.variance_hyperparameters import build_hyperprior, estimate_sample_dispersion
from jaxtca.tca.variance_prior import VariancePosterior

call = Engine(precision="float64").call


def test_fisher_scoring_and_lbfgs_find_the_same_variances():
    rng = np.random.default_rng(1)
    design = rng.dirichlet([2, 2, 2], 400) ** 2
    residuals = rng.normal(size=(1, 400)) * np.sqrt(design @ [2, 0, 1] + 0.3)
    lbfgs, scoring = optax.lbfgs(), scale_by_fisher_scoring(lower=0.0)

    def run_both_optimizers(design, residuals):
        ones = jnp.ones_like(residuals)

        def compute_loss(sigma):
            return -compute_log_likelihood(residuals, (design @ sigma**2)[None] + 0.3, ones)[0]

        def apply_lbfgs_step(_, carry):
            sigma, state = carry
            value, gradient = jax.value_and_grad(compute_loss)(sigma)
            step, state = lbfgs.update(
                gradient, state, sigma, value=value, grad=gradient, value_fn=compute_loss
            )
            return sigma + step, state

        def apply_scoring_step(_, sigma2):
            gradient, information = compute_variance_derivatives(
                residuals**2, sigma2.T @ design.T + 0.3, ones, design
            )
            return sigma2 + scoring.update(gradient, None, sigma2, curvature=information)[0]

        start = jnp.ones(3)
        sigma, _ = jax.lax.fori_loop(0, 40, apply_lbfgs_step, (start, lbfgs.init(start)))
        return sigma**2, jax.lax.fori_loop(0, 15, apply_scoring_step, start[:, None])[:, 0]

    np.testing.assert_allclose(*call(run_both_optimizers, design, residuals), atol=1e-5)


def test_mixture_posterior_mean_matches_the_dense_formula():
    rng = np.random.default_rng(2)
    roots, means, weights = rng.normal(size=(3, 4, 4)), rng.normal(size=(3, 4)), rng.random(3)
    covariances, z, error_variance = roots @ roots.mT, rng.normal(size=4), 0.7
    marginal_covariances = covariances + error_variance * np.eye(4)
    joint_densities = weights * [
        multivariate_normal(mean, covariance).pdf(z)
        for mean, covariance in zip(means, marginal_covariances, strict=True)
    ]
    scores = np.linalg.solve(marginal_covariances, (z - means)[..., None])
    component_means = means + (covariances @ scores)[..., 0]
    expected = joint_densities @ component_means / joint_densities.sum()

    # The site is midway between two knots, whose weights average to `weights`.
    knot_weights = weights[:, None] + np.array([[1, -1], [-1, 1], [0, 0]]) * weights.min() / 2
    mixture = MixturePrior.from_covariances(knot_weights, np.array([-1.0, 1]), means, covariances)
    estimates = NoisyEstimates(z[:, None], np.array([error_variance]), np.ones(1))
    np.testing.assert_allclose(z + mixture.compute_shrinkage(estimates)[:, 0], expected)


def test_fitted_mixture_approaches_the_error_of_the_true_prior():
    rng = np.random.default_rng(3)
    direction, error_variance = np.array([2.0, 2, -3]), rng.uniform(0.5, 2, 2000)
    theta = np.outer(direction, rng.normal(size=2000) * (rng.random(2000) < 0.2))
    z = theta + np.sqrt(error_variance) * rng.normal(size=theta.shape)
    true_prior = MixturePrior.from_covariances(
        np.array([[4.0, 4], [1, 1]]),
        np.arange(2.0),
        np.zeros((2, 3)),
        np.multiply.outer([0, 1], np.outer(direction, direction)),
    )
    estimates = NoisyEstimates(z, error_variance, np.sqrt(error_variance))
    oracle_error, fitted_error = (
        np.mean((z + prior.compute_shrinkage(estimates) - theta) ** 2)
        for prior in (true_prior, fit_mixture_prior(estimates, np.eye(3)))
    )
    assert fitted_error < 1.15 * oracle_error < 0.25 * error_variance.mean()


@pytest.mark.parametrize(("true_slope", "expected_bias"), [(0, 0.2), (5, 0)])
def test_only_a_slope_that_chance_explains_is_removed(true_slope, expected_bias):
    """With 25 degrees of freedom, chance gives slopes of about 0.2."""
    rng = np.random.default_rng(5)
    loadings = 3 * rng.normal(size=(1, 2000))
    contrast = (0.2 + true_slope) * loadings + rng.normal(size=(1, 2000))
    z = np.vstack([contrast, 30 * rng.normal(size=2000)])  # the second row is a mean, as for μ
    bias = estimate_factor_bias(z, np.ones(2000), loadings, 25)
    assert bias.slopes[0, 0] == pytest.approx(expected_bias, abs=0.04)


@pytest.mark.parametrize("factor_count", [0, 2])
def test_the_number_of_factors_is_recovered(factor_count):
    rng = np.random.default_rng(6)
    true_factors = np.linalg.qr(rng.normal(size=(60, 2))).Q[:, :factor_count]
    residuals = rng.normal(size=(2000, 60))
    residuals += 2 * rng.normal(size=(2000, factor_count)) @ true_factors.T
    factors = estimate_residual_factors(residuals, 60)
    assert factors.any(axis=0).sum() == factor_count
    assert (np.linalg.norm(true_factors.T @ factors, axis=1) > 0.98).all()


def build_random_bins(rng):
    """Return whitened fractions of 300 samples and three cell types, and their bins."""
    fractions = rng.dirichlet([2, 2, 2], 300)
    whitening = 1 / np.linalg.norm(fractions, axis=1, keepdims=True)
    whitened = fractions * whitening
    q = np.linalg.qr(rng.normal(size=(300, 5))).Q
    return whitened, build_variance_bins(q, np.hstack([whitened, whitening]) ** 2, whitened)


def test_bins_preserve_the_expected_sums_of_squares():
    whitened, bins = build_random_bins(np.random.default_rng(7))
    design = whitened**2
    assert (bins.membership.sum(1) == 1).all()
    expected = bins.membership.T @ (bins.one_minus_leverage[:, None] * design)
    bin_df = bins.one_minus_leverage @ bins.membership
    np.testing.assert_allclose(bin_df[:, None] * bins.variance_design[:, :3], expected)
    assert (bins.membership @ bins.variance_design[:, :3] - design).var() < 0.05 * design.var()
    for common_sigma, tolerance in (([1, 1, 1], 1e-10), ([1, 2, 1.5], 0.01)):
        expected = bins.one_minus_leverage * (whitened @ common_sigma) ** 2 @ bins.membership
        sums = bin_df * (bins.whitened_fractions @ common_sigma) ** 2
        np.testing.assert_allclose(sums, expected, rtol=tolerance)


def compute_dense_bin_variances(bins, theta, tau2):
    """Compute v_b, as draws × bins, from the rows of `theta`."""
    sigma, rho = np.exp(theta[:, :-1] / 2), expit(theta[:, -1:])
    variance = (1 - rho) * (sigma**2 @ bins.variance_design[:, :-1].T)
    return (
        variance
        + rho * (sigma @ bins.whitened_fractions.T) ** 2
        + tau2 * bins.variance_design[:, -1]
    )


def test_variance_derivatives_match_finite_differences():
    rng = np.random.default_rng(8)
    _, bins = build_random_bins(rng)
    theta, df = rng.normal(size=(1, 4)), rng.uniform(1, 9, (32, 1))
    posterior = VariancePosterior(
        bins, BinnedResiduals(df, df), theta.T, np.eye(4), np.array([0.3])
    )
    upper, lower = (
        np.log(compute_dense_bin_variances(bins, theta + step * np.eye(4), 0.3))
        for step in (1e-6, -1e-6)
    )
    log_jacobian = (upper - lower) / 2e-6
    linearization = posterior.linearize(theta.T)
    np.testing.assert_allclose(
        linearization.sum_derivatives(df / linearization.variance), log_jacobian @ df, rtol=1e-6
    )
    expected = log_jacobian @ (df * log_jacobian.T) / 2
    np.testing.assert_allclose(linearization.compute_information(df)[..., 0], expected, rtol=1e-6)


def test_marginal_scores_match_integration_over_the_prior():
    """Copies of one site average out the Monte Carlo error of its score."""
    rng = np.random.default_rng(9)
    _, bins = build_random_bins(rng)
    hyperprior = build_hyperprior(np.array([0.5, 1, 2]), bins, 0.01, 0.4)
    center, df = hyperprior.center, np.ones(32)
    sums = rng.chisquare(1, 32)
    normal_draws = rng.normal(size=(100_000, 4))

    def compute_log_marginal(vector):
        prior = center.with_vector(vector).to_prior()
        theta = prior.mean + normal_draws @ np.linalg.cholesky(np.linalg.inv(prior.precision)).T
        variance = compute_dense_bin_variances(bins, theta, np.exp(prior.log_tau2))
        variance *= np.exp(prior.log_multipliers)
        return logsumexp(-(np.log(variance) @ df + (1 / variance) @ sums) / 2)

    start = center.to_vector()
    at_start = compute_log_marginal(start)
    steps = 1e-5 * np.eye(len(start))[:8]  # up to the first multiplier
    expected = [(compute_log_marginal(start + step) - at_start) / 1e-5 for step in steps]
    residuals = BinnedResiduals(*(np.tile(values[:, None], 1000) for values in (sums, df)))
    posterior = MarginalPosterior(residuals, np.ones(1000), bins, hyperprior, fix_tau=False)
    np.testing.assert_allclose(
        posterior.compute_site_scores(center).mean(0)[:8], expected, atol=0.03
    )


@pytest.mark.parametrize("true_dispersion", [0, 0.04])
def test_sample_dispersion_is_recovered(true_dispersion):
    rng = np.random.default_rng(10)
    whitened, bins = build_random_bins(rng)
    variances = (whitened**2 @ [1.3, 0.8, 0.9]) * rng.lognormal(0, np.sqrt(true_dispersion), 300)
    squares = rng.chisquare(1, (1000, 300)) * variances * bins.one_minus_leverage
    estimate = estimate_sample_dispersion(squares, np.ones_like(squares), bins, whitened**2)
    assert estimate == pytest.approx(true_dispersion, rel=0.25, abs=0.001)
