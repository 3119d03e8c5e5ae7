"""The block function of `regress`: all fits and tests of a phenotype, for a block of sites."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import batched_matvec, batched_solve
from jaxtca.optimize.loop import select_per_problem
from jaxtca.regression.likelihood import maximize_phenotype_likelihood
from jaxtca.regression.site_terms import (
    MIN_UNEXPLAINED_PROPORTION,
    EffectParameterization,
    RegressSiteTerms,
    StandardizedFit,
    compute_site_terms,
    parameterize_effects,
)
from jaxtca.regression.two_step import (
    IntraclassCorrelation,
    TwoStepStatistics,
    compute_design_effects,
    compute_tensor_moments,
    compute_test_statistics,
    fit_two_step,
)
from jaxtca.stats.status import SiteStatus, check_sites, update_status
from jaxtca.tca.posterior import SampleDesignArrays, SiteParameters


class RegressInputs(eqx.Module):
    """The inputs that all sites share.

    Attributes:
        samples: The model's fractions and covariates.
        phenotype: The phenotype, orthogonal to `basis` and with a mean square of 1.
        basis: Orthonormal columns that span the phenotype's covariates.
        factors: The trailing columns of `basis` that span the hidden factors.
        correlations: The terms of the phenotype's correlation between samples.
        effect_matrices: For each fit, 0/1 columns that mark the cell types sharing each effect.
        alternative_indices: For each test, the index of its alternative fit.
        tested_masks: For each test, a 1 for each tested effect of that fit.
        reported_fit_count: The number of leading fits whose effects are returned.
        min_sample_count: The number of observed samples that a site needs.
        bounded: Whether the values are betas.
        two_step: Fit by least squares on the estimated tensor, not by maximum likelihood.
        needs_leverages: Whether the tests use leverages. If not, T is never materialised.
    """

    samples: SampleDesignArrays
    phenotype: Float[Leaf, " n"]
    basis: Float[Leaf, "n p"]
    factors: Float[Leaf, "n factors"]
    correlations: tuple[IntraclassCorrelation, ...]
    effect_matrices: Float[Leaf, "fits k d"]
    alternative_indices: Int[Leaf, " tests"]
    tested_masks: Float[Leaf, "tests d"]
    reported_fit_count: int
    min_sample_count: int
    bounded: bool
    two_step: bool
    needs_leverages: bool


class RegressBlockResult(NamedTuple):
    """The results of a block of sites.

    Attributes:
        log_likelihood_gain: Each fit's log-likelihood minus that without an effect.
        effect: The effects of the reported fits.
        se: Their standard errors.
        statistics: The test statistics, as sites × tests.
        null_variance: The phenotype's variance without an effect.
        is_two_step: Whether the estimates are two-step ones, as where the likelihood is unbounded.
        observed_count: The number of observed samples.
        status: The `SiteStatus` code.
    """

    log_likelihood_gain: Float[Leaf, "sites fits"]
    effect: Float[Leaf, "sites reported d"]
    se: Float[Leaf, "sites reported d"]
    statistics: TwoStepStatistics
    null_variance: Float[Leaf, " sites"]
    is_two_step: Bool[Leaf, " sites"]
    observed_count: Int[Leaf, " sites"]
    status: Int[Leaf, " sites"]


class _PhenotypeEffects(NamedTuple):
    """The estimates of one fit, in the phenotype's units."""

    log_likelihood_gain: Float[Array, " sites"]
    effect: Float[Array, "d sites"]
    se: Float[Array, "d sites"]


class _HypothesisFits(NamedTuple):
    maximum_likelihood: _PhenotypeEffects
    two_step: _PhenotypeEffects
    converged: Bool[Array, " sites"]


def regress_block(
    values: Float[Array, "sites n"], inputs: RegressInputs, parameters: SiteParameters
) -> RegressBlockResult:
    """Compute every fit and test that `inputs` specifies, for a block of sites."""
    w = jnp.asarray(inputs.samples.fractions)
    basis = jnp.asarray(inputs.basis)
    phenotype = jnp.asarray(inputs.phenotype)
    effect_matrices = jnp.asarray(inputs.effect_matrices)
    checked = check_sites(values, inputs.min_sample_count, inputs.bounded)
    terms = compute_site_terms(
        values, checked.observed, inputs.samples, parameters, phenotype, basis, inputs.factors
    )
    moments = compute_tensor_moments(terms, w, basis, inputs.correlations)

    def fit_hypothesis(effect_matrix: Float[Array, "k d"]) -> _HypothesisFits:
        effects = parameterize_effects(effect_matrix, terms)
        residual_df = terms.observed_count - basis.shape[1] - effect_matrix.max(0).sum()
        variance_inflation = (terms.observed_count / residual_df)[None]
        if inputs.correlations:
            variance_inflation *= compute_design_effects(moments, effects)
        two_step = _convert_to_phenotype_units(
            fit_two_step(terms, moments, effects), terms, effects, variance_inflation
        )
        if inputs.two_step:
            return _HypothesisFits(two_step, two_step, jnp.zeros(len(values), bool))
        fit, converged = maximize_phenotype_likelihood(
            terms, effects, w, basis, phenotype, moments.explained_gram
        )
        maximum_likelihood = _convert_to_phenotype_units(fit, terms, effects, variance_inflation)
        return _HypothesisFits(maximum_likelihood, two_step, converged)

    def compute_test(index_and_mask: tuple[Array, Array]) -> TwoStepStatistics:
        alternative_index, tested_mask = index_and_mask
        effects = parameterize_effects(effect_matrices[alternative_index], terms)
        return compute_test_statistics(terms, moments, effects, tested_mask)

    fits = jax.lax.map(fit_hypothesis, effect_matrices)
    statistics = jax.lax.map(compute_test, (inputs.alternative_indices, inputs.tested_masks))
    partial_r_squared = statistics.partial_r_squared
    if not inputs.needs_leverages:
        statistics = statistics._replace(leverage_sum_squares=jnp.zeros_like(partial_r_squared))
    converged = fits.converged.all(0)
    selected = select_per_problem(converged, fits.maximum_likelihood, fits.two_step)
    effect = selected.effect[: inputs.reported_fit_count]
    se = selected.se[: inputs.reported_fit_count]

    # The sum is finite only if all of its terms are.
    checksum = fits.two_step.log_likelihood_gain.sum(0) + se.sum((0, 1)) + partial_r_squared.sum(0)
    is_collinear = ~(terms.null_variance > MIN_UNEXPLAINED_PROPORTION) | ~jnp.isfinite(checksum)
    return RegressBlockResult(
        log_likelihood_gain=selected.log_likelihood_gain.T,
        effect=effect.transpose(2, 0, 1),
        se=se.transpose(2, 0, 1),
        statistics=jax.tree.map(jnp.transpose, statistics),
        null_variance=terms.null_variance,
        is_two_step=~converged,
        observed_count=terms.observed_count.astype(jnp.int32),
        status=update_status(checked.status, (is_collinear, SiteStatus.COLLINEAR)),
    )


def _convert_to_phenotype_units(
    fit: StandardizedFit,
    terms: RegressSiteTerms,
    effects: EffectParameterization,
    variance_inflation: Array,
) -> _PhenotypeEffects:
    """Compute b = R u, whose variances are diag(R I⁻¹ Rᵀ) × `variance_inflation`."""
    transposed = effects.to_effects.swapaxes(0, 1)
    variances = (transposed * batched_solve(fit.information, transposed)).sum(0)
    null_sd = jnp.sqrt(terms.null_variance)[None]
    effect = batched_matvec(effects.to_effects, fit.effect) * null_sd
    se = jnp.sqrt(variances * variance_inflation) * null_sd
    return _PhenotypeEffects(fit.log_likelihood_gain, effect, se)
