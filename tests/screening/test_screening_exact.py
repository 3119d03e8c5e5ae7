"""The samplers against the NumPyro model, and against enumeration of kernel memberships."""

import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.infer import MCMC
from numpyro.infer.util import log_density
from scipy import stats
from scipy.integrate import quad_vec
from scipy.special import expit, logit, logsumexp, softmax

import jaxtca
from jaxtca.screening.adjustment import build_location_scale_design
from jaxtca.screening.block import SiteRandomStreams, prepare_screen_block, screen_block
from jaxtca.screening.data import Data
from jaxtca.screening.design import ScreenDesign
from jaxtca.screening.design_effects import compute_cluster_overlap
from jaxtca.screening.mcmc import (
    CANDIDATE_COUNT,
    SharedKernelGibbs,
    draw_chain_uniforms,
    shared_kernel_model,
)
from jaxtca.screening.nuts import NutsSiteInputs, sample_nuts_block

STREAMS = SiteRandomStreams(np.arange(32, dtype=np.uint32).reshape(16, 2), np.zeros(16, np.int32))


def integrate_uniform_prior(log_bayes_factor):
    """Return each site's pr(H0), and the posterior mean of P0."""
    b = np.exp(log_bayes_factor)
    integrals, _ = quad_vec(
        lambda p: np.prod(p * b + 1 - p) * np.r_[1, p, p * b / (p * b + 1 - p)], 0, 1
    )
    return integrals[2:] / integrals[0], integrals[1] / integrals[0]


def average_weights(prob_equal, null_weights, group_weights):
    return prob_equal[:, None, None] * (null_weights - group_weights) + group_weights


def get_exact_weights(study, prob_equal):
    return average_weights(prob_equal, study.null_weights, study.group_weights)


def screen_study(study, **options):
    return jaxtca.screen(study.values, study.groups, kernels=study.kernels, **options)


@pytest.fixture(scope="module")
def nuts_result(small_study):
    return screen_study(small_study, method="nuts")


@pytest.fixture(scope="module")
def adjusted_inputs(small_study):
    """Return the block function's inputs, with every option that changes its program."""
    codes = small_study.groups.astype(np.int32)
    covariates = np.linalg.qr(np.vander(np.arange(8.0), 2, True))[0]
    adjustment = build_location_scale_design(codes, covariates)
    overlap = compute_cluster_overlap(np.array([0, 1, 1, 0, 2, 2, 3, 4]), adjustment.contrasts)
    design = ScreenDesign(None, codes, adjustment, None, (overlap,))
    return design.build_inputs(small_study.kernels)


def test_gibbs_errors_match_the_reported_monte_carlo_error(small_study):
    expected = expit(small_study.log_bayes_factor + logit(0.3))
    z_scores = []
    for seed in range(12):
        table = screen_study(small_study, prior_equal=0.3, seed=seed).table
        assert (table["mcse"] <= 0.015).all()
        z_scores.append((table["prob_equal"] - expected) / table["mcse"])
    assert np.abs(z_scores).max() < 4.5
    assert 0.75 < np.std(z_scores) < 1.25


def test_estimates_are_unbiased_at_a_small_tolerance(small_study):
    result = screen_study(small_study, tolerance=0.001)
    prob_equal, prior_equal = integrate_uniform_prior(small_study.log_bayes_factor)
    assert result.table["sweeps"].max() > 128
    error = (result.table["prob_equal"] - prob_equal).abs()
    assert (error < 4 * result.table["mcse"]).all() and error.max() < 0.01
    assert result.prior_equal == pytest.approx(prior_equal, abs=0.004)
    weights = result.weights.to_numpy().reshape(16, 2, 3)
    np.testing.assert_allclose(weights, get_exact_weights(small_study, prob_equal), atol=0.025)


@pytest.mark.parametrize("observed_count", [2, 6])
def test_chains_mix_with_a_small_alpha(small_study, compute_exact_posterior, observed_count):
    kernels = jaxtca.Kernels([0.15, 0.5, 0.85], 0.15, 0.02)
    values = np.where(np.arange(8) < observed_count, small_study.values[:, ::-1], np.nan)
    groups = small_study.groups
    log_bayes_factor, *weights_by_hypothesis = compute_exact_posterior(values, groups, kernels)
    prob_equal = expit(log_bayes_factor)
    weights = average_weights(prob_equal, *weights_by_hypothesis)
    for seed in range(6):
        result = jaxtca.screen(values, groups, kernels=kernels, prior_equal=0.5, seed=seed)
        np.testing.assert_allclose(result.table["prob_equal"], prob_equal, atol=0.07)
        assert np.abs(result.weights.to_numpy().reshape(16, 2, 3) - weights).mean() < 0.025


def test_three_groups_match_enumeration(small_study, compute_exact_posterior):
    values, kernels = small_study.values, small_study.kernels
    groups = np.array([0, 1, 2, 0, 1, 1, 0, 2])
    table = jaxtca.screen(values, groups, kernels=kernels, tolerance=0.003).table
    error = table["log_bayes_factor"] - compute_exact_posterior(values, groups, kernels)[0]
    assert (error.abs() < 4 * table["mcse_log_bayes_factor"]).all()
    assert error.abs().mean() < 0.03


def test_nuts_draws_follow_the_posterior(small_study, nuts_result):
    prob_equal, _ = integrate_uniform_prior(small_study.log_bayes_factor)
    draws = nuts_result.posterior
    assert draws["weights"].dims == ("chain", "draw", "site", "group", "kernel")
    means = draws.mean(["chain", "draw"])
    np.testing.assert_allclose(means["equal"], prob_equal, atol=0.08)
    np.testing.assert_allclose(
        means["weights"], get_exact_weights(small_study, prob_equal), atol=0.045
    )
    assert means["diverging"].mean() < 0.01


@pytest.mark.filterwarnings("ignore::FutureWarning:arviz")
def test_arviz_reads_the_draws(nuts_result):
    arviz = pytest.importorskip("arviz")
    assert arviz.rhat(nuts_result.posterior[["weights"]])["weights"].max() < 1.05


@pytest.mark.parametrize(("prior_equal", "chain_count"), [(None, 2), (0.3, 1)])
def test_mcmc_kernel_samples_the_joint_posterior(small_study, prior_equal, chain_count):
    kernels = small_study.kernels
    data = Data.of(kernels.log_density(small_study.values), small_study.groups, kernels.alpha)
    mcmc = MCMC(
        SharedKernelGibbs(data, prior_equal),
        num_warmup=100,
        num_samples=10_000 // chain_count,
        num_chains=chain_count,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0) if prior_equal else jax.random.PRNGKey(0))
    means = {name: np.mean(np.float64(draws), 0) for name, draws in mcmc.get_samples().items()}
    if prior_equal is None:
        prob_equal, prior_mean = integrate_uniform_prior(small_study.log_bayes_factor)
    else:
        prob_equal = expit(small_study.log_bayes_factor + logit(prior_equal))
        prior_mean = prior_equal
    np.testing.assert_allclose(means["prob_equal"], prob_equal, atol=0.015)
    np.testing.assert_allclose(means["equal"], prob_equal, atol=0.02)
    np.testing.assert_allclose(
        means["weights"], get_exact_weights(small_study, prob_equal), atol=0.01
    )
    assert means["prior_equal"] == pytest.approx(prior_mean, abs=0.012)


def test_numpyro_model_has_the_mixture_likelihood(small_study):
    kernels, groups = small_study.kernels, small_study.groups
    data = Data.of(kernels.log_density(small_study.values), groups, kernels.alpha)
    weights = np.random.default_rng(1).dirichlet(np.ones(3), (16, 3))
    densities = kernels.density(small_study.values)
    densities /= densities.max(2, keepdims=True)
    mixtures = (densities * weights[:, :1]).sum(2) * (densities * weights[:, 1 + groups]).sum(2)
    log_prior = stats.dirichlet.logpdf(weights.reshape(-1, 3).T, kernels.alpha).sum()
    actual = jax.jit(lambda w: log_density(shared_kernel_model, (data,), {}, {"weights": w})[0])
    assert actual(weights) == pytest.approx(log_prior + np.nansum(np.log(mixtures)), rel=1e-5)


def test_default_sampler_targets_the_density_of_the_numpyro_model(small_study, adjusted_inputs):
    """The importance weight times the proposal density is the model's density, constant included.

    The proposal is a triangular map from uniforms to log g, so its density is the inverse of the
    product of the Jacobian's diagonal, which automatic differentiation gives independently.
    """
    kernel_count, row_count, site_count = 3, 3, 16

    @jax.jit
    def run_first_sweep(values):
        data = prepare_screen_block(values, adjusted_inputs, STREAMS).data
        sampler = SharedKernelGibbs(data, fixed_hypotheses=True)
        keys = jax.random.split(jax.random.key(0), row_count * site_count)
        state = sampler.sample(sampler.init(keys, 0, None, (), {}), (), {})
        _, uniforms = draw_chain_uniforms(keys, kernel_count * CANDIDATE_COUNT + 1)
        uniforms = uniforms[:-1].reshape(kernel_count, CANDIDATE_COUNT, -1)

        def draw_shifted(shifts):
            candidates = sampler.proposal.draw_candidates(uniforms + shifts[:, None, None])
            return candidates.log_g, candidates

        jacobian, candidates = jax.jacfwd(draw_shifted, has_aux=True)(jnp.zeros(kernel_count))
        log_proposal = -jnp.log(jnp.diagonal(jacobian, axis1=0, axis2=-1)).sum(-1)
        log_target = sampler.proposal.log_scale[None] + candidates.log_weight + log_proposal
        return data, candidates, log_target, state.statistics.log_sum

    def compute_model_log_density(likelihood, counts, weights):
        site = Data(likelihood[..., None], counts[..., None], jnp.asarray(adjusted_inputs.alpha))
        return log_density(shared_kernel_model, (site,), {}, {"weights": weights[None]})[0]

    with jax.enable_x64(True):
        outputs = run_first_sweep(small_study.values)
        data, candidates, log_target, log_sum = jax.tree.map(np.asarray, outputs)
        # Candidates × sites × rows × kernels.
        log_g = candidates.log_g.reshape(kernel_count, -1, row_count, site_count)
        log_g = log_g.transpose(1, 3, 2, 0)
        by_candidate = jax.vmap(jax.vmap(compute_model_log_density, (-1, -1, 0)), (None, None, 0))
        log_model = jax.jit(by_candidate)(data.likelihood, data.counts, softmax(log_g, axis=-1))

    # The sweep used these candidates, and design effects weight the likelihood of some sites.
    np.testing.assert_allclose(log_sum, logsumexp(candidates.log_weight, axis=0), atol=1e-9)
    assert (data.counts[:, 0].sum(0) < 5.9).any()

    # The sampler's variable is log g, where g = S π and S ~ Gamma(Σα + N) independently of π.
    log_total = logsumexp(log_g, axis=-1)
    concentration = data.alpha.sum() + data.counts.sum(0).T
    log_total_density = stats.gamma.logpdf(np.exp(log_total), concentration)
    log_jacobian = log_g.sum(-1) - (kernel_count - 1) * log_total
    expected = np.asarray(log_model) + (log_total_density + log_jacobian).sum(-1)
    actual = log_target.reshape(-1, row_count, site_count).sum(1)
    np.testing.assert_allclose(actual, expected, atol=1e-4, rtol=0, equal_nan=False)


@pytest.mark.parametrize(
    ("block_function", "site_inputs"),
    [(screen_block, STREAMS), (sample_nuts_block, NutsSiteInputs(STREAMS, np.ones((16, 3, 3))))],
    ids=["gibbs", "nuts"],
)
def test_block_lowers_for_cuda_in_float32(
    small_study, adjusted_inputs, block_function, site_inputs
):
    arrays, static = eqx.partition(adjusted_inputs, eqx.is_array)

    @jax.jit
    def run_block(values, arrays, site_inputs):
        return block_function(values, eqx.combine(arrays, static), site_inputs)

    export = jax.export.export(run_block, platforms=["cuda"])
    module = export(small_study.values, arrays, site_inputs).mlir_module()
    assert not re.search("callback|xf64", module)
