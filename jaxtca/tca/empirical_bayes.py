"""The passes that estimate the default estimator's priors from a subsample of sites."""

from collections.abc import Sequence

import numpy as np

from jaxtca.engine import Engine, take_sites
from jaxtca.linalg.dense import project_out_of_rows
from jaxtca.optimize import loop
from jaxtca.tca.coefficient_groups import (
    CoefficientGroup,
    UnshrunkEstimates,
    build_coefficient_groups,
    estimate_group_prior,
    stack_groups,
)
from jaxtca.tca.factor_bias import MAX_FACTORS, estimate_residual_factors
from jaxtca.tca.marginal_likelihood import MAX_SCORED_SITES, MarginalPosterior
from jaxtca.tca.mean_model import TcaBlockEstimates, WhitenedBasis
from jaxtca.tca.passes import FitPassRunner, require_fitted_sites
from jaxtca.tca.shrinkage_block import ShrinkageFit, ShrinkageInputs, fit_shrinkage_block
from jaxtca.tca.variance_bins import VarianceBins, build_variance_bins
from jaxtca.tca.variance_hyperparameters import (
    build_hyperprior,
    estimate_sample_dispersion,
    make_diffuse_prior,
)
from jaxtca.tca.variance_prior import HYPERPARAMETER_SOLVER, VariancePrior

# About seven iterations are typical.
_MAX_ITERATIONS = 12


def estimate_priors(
    runner: FitPassRunner,
    basis: WhitenedBasis,
    group_maps: Sequence[np.ndarray],
    tau: float | None,
) -> ShrinkageInputs:
    """Estimate the latent factors, the variance prior, τ if it is None, and each group's prior."""
    n, p = basis.q.shape
    bins = build_variance_bins(basis.q, basis.variance_design, basis.whitened_fractions)
    groups = build_coefficient_groups(group_maps, basis)
    default_priors = ShrinkageInputs(
        basis=basis,
        bins=bins,
        variance_prior=make_diffuse_prior(bins),
        factors=np.zeros((n, MAX_FACTORS)),
        groups=stack_groups(groups),
        skip_shrinkage=np.asarray(True),
    )
    # The first pass gives the sites' statuses, scales and residuals, which do not need the priors.
    estimates = runner.run_pass(fit_shrinkage_block, runner.subsample, default_priors).estimates
    rows = np.flatnonzero(require_fitted_sites(estimates.status))
    estimates = take_sites(estimates, rows)
    values = runner.subsample.read(rows)
    observed = ~np.isnan(values)
    residuals = _compute_scaled_residuals(values, observed, estimates, basis)
    factors = estimate_residual_factors(residuals, n - p)
    loadings = residuals @ factors

    variance_prior = _estimate_variance_prior(
        runner.engine, residuals, observed, estimates.scale, basis, bins, tau
    )
    priors = default_priors._replace(variance_prior=variance_prior)
    fit = runner.run_pass(fit_shrinkage_block, runner.subsample, priors, rows)
    groups = _estimate_group_priors(groups, fit, loadings.T, observed.sum(1) - p, n - p)
    return priors._replace(
        factors=factors, groups=stack_groups(groups), skip_shrinkage=np.asarray(False)
    )


def _estimate_variance_prior(
    engine: Engine,
    residuals: np.ndarray,
    observed: np.ndarray,
    scales: np.ndarray,
    basis: WhitenedBasis,
    bins: VarianceBins,
    tau: float | None,
) -> VariancePrior:
    """Maximise the marginal posterior of the hyperparameters, given the `InitialFit.residuals`."""
    scales = scales.astype(float)
    squares = residuals[:MAX_SCORED_SITES].astype(float) ** 2
    observed = observed[:MAX_SCORED_SITES].astype(float)
    dispersion = estimate_sample_dispersion(squares, observed, bins, basis.variance_design)
    hyperprior = build_hyperprior(scales, bins, dispersion, tau)
    binned = bins.sum_residuals(squares, observed, observed.sum(1) - basis.q.shape[1])
    posterior = MarginalPosterior(
        binned, scales[:MAX_SCORED_SITES], bins, hyperprior, fix_tau=tau is not None
    )
    center = hyperprior.center
    start = center.to_vector()[:, None]
    state = loop.minimize_on_host(
        HYPERPARAMETER_SOLVER,
        lambda state: posterior.evaluate_loss(center.with_vector(state.parameters[:, 0])),
        loop.init_state(HYPERPARAMETER_SOLVER, start, aux=np.zeros_like(start)),
        _MAX_ITERATIONS,
        engine.call,
    )
    return center.with_vector(state.parameters[:, 0]).select_independence().to_prior()


def _compute_scaled_residuals(
    values: np.ndarray, observed: np.ndarray, estimates: TcaBlockEstimates, basis: WhitenedBasis
) -> np.ndarray:
    """Approximate `InitialFit.residuals` by projecting the design out of the weighted fit's."""
    dtype = estimates.coordinates.dtype
    q = basis.q.astype(dtype)
    centered = (values - estimates.mean[:, None]).astype(dtype, copy=False)
    residuals = centered * basis.whitening.astype(dtype)
    residuals -= estimates.coordinates @ q.T
    residuals[~observed] = 0
    residuals = project_out_of_rows(residuals, q)
    residuals *= observed / estimates.scale[:, None]
    return residuals


def _estimate_group_priors(
    groups: list[CoefficientGroup],
    fit: ShrinkageFit,
    loadings: np.ndarray,
    site_df: np.ndarray,
    complete_df: int,
) -> list[CoefficientGroup]:
    """Estimate each group's prior, after shrinking the groups that precede it."""
    coordinates = fit.estimates.coordinates.T.astype(float)
    fitted_groups = []
    for group, error_variance in zip(groups, fit.error_variance.T.astype(float), strict=True):
        sites = UnshrunkEstimates(
            coordinates=coordinates,
            mean=fit.estimates.mean.astype(float),
            scale=fit.estimates.scale.astype(float),
            error_variance=error_variance,
            loadings=loadings,
            residual_df=site_df,
        )
        fitted_groups.append(
            estimate_group_prior(group, sites, complete_df, is_mu=group is groups[-1])
        )
        coordinates = coordinates + fitted_groups[-1].compute_update(sites)
    return fitted_groups
