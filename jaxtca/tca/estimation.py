"""The two stages of a fit: estimate the shared parameters from a subsample, then fit every site."""

from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from jaxtca.data.design import Design
from jaxtca.engine import Engine, map_with_missing_rerun
from jaxtca.io.matrix import Matrix
from jaxtca.resources import limit_blas_threads
from jaxtca.stats.status import SiteStatus
from jaxtca.tca.empirical_bayes import estimate_priors
from jaxtca.tca.mean_model import TcaBlockEstimates
from jaxtca.tca.ml_passes import estimate_tau, maximize_likelihood
from jaxtca.tca.passes import FitPassRunner, read_variable_subsample, require_fitted_sites
from jaxtca.tca.shrinkage_block import ShrinkageInputs, fit_shrinkage_block
from jaxtca.tca.whitening import CoefficientMaps, build_whitened_basis

FitMethod = Literal["shrunk", "ml"]


class SiteParameterArrays(NamedTuple):
    """The fields of `Model` with one row per site, in float64. NaN where the status is not OK.

    Attributes:
        has_missing: Whether the site has missing values that its program did not allow for; see
            `check_sites`.
    """

    mu: np.ndarray
    sigma: np.ndarray
    common_sigma: np.ndarray
    gamma: np.ndarray
    delta: np.ndarray
    log_likelihood: np.ndarray
    status: np.ndarray
    has_missing: np.ndarray


class TcaEstimates(NamedTuple):
    """The parameters of each site, and the τ that all sites share."""

    by_site: SiteParameterArrays
    tau: float


@limit_blas_threads()
def estimate_parameters(
    engine: Engine,
    matrix: Matrix,
    design: Design,
    *,
    method: FitMethod,
    tau: float | None = None,
    bounded: bool = True,
    constrain_mu: bool = False,
    seed: int = 0,
) -> TcaEstimates:
    """Fit every site of `matrix`, whose samples are those of the full-rank `design`.

    `bounded` says whether the values are betas. The other keywords are those of `jaxtca.fit`.

    Raises:
        InputError: If no site can be fitted.
    """
    subsample = read_variable_subsample(matrix, seed)
    # Many matrices have no missing values, and get a faster program. Maximum likelihood would gain
    # little from it.
    allow_missing = method == "ml" or bool(np.isnan(subsample.values).any())
    basis, maps = build_whitened_basis(design, bounded, constrain_mu, allow_missing)
    n, p = basis.q.shape
    k = basis.cell_type_count
    bytes_per_site = 4 * (7 * n + 8 * k * k + 4 * k * p * constrain_mu)
    runner = FitPassRunner(engine, matrix, subsample, bytes_per_site)
    if method == "ml":
        tau = estimate_tau(runner, basis) if tau is None else tau
        parameters = _convert_to_coefficients(maximize_likelihood(runner, basis, tau), maps)
    else:
        priors = estimate_priors(runner, basis, maps.groups, tau)
        tau = np.exp(priors.variance_prior.log_tau2 / 2) if tau is None else tau
        parameters = _fit_with_shrinkage(runner, priors, maps)

    require_fitted_sites(parameters.status)
    if constrain_mu:
        np.clip(parameters.mu, 0, 1, out=parameters.mu)  # removes only rounding error
    if k == 1:
        parameters.common_sigma[:] *= 0  # there is no pair of cell types; NaN stays NaN
    return TcaEstimates(parameters, float(tau))


def _fit_with_shrinkage(
    runner: FitPassRunner, priors: ShrinkageInputs, maps: CoefficientMaps
) -> SiteParameterArrays:
    """Fit all sites, and rerun any with missing values if the subsample had none."""

    def fit_sites(allow_missing: bool, rows: slice | np.ndarray) -> SiteParameterArrays:
        return runner.run_pass(
            fit_shrinkage_block,
            runner.matrix,
            priors._replace(basis=replace(priors.basis, allow_missing=allow_missing)),
            rows=None if isinstance(rows, slice) else rows,
            postprocess_block=lambda fit: _convert_to_coefficients(fit.estimates, maps),
        )

    return map_with_missing_rerun(
        fit_sites, lambda parameters: parameters.has_missing, priors.basis.allow_missing
    )


def _convert_to_coefficients(
    estimates: TcaBlockEstimates, maps: CoefficientMaps
) -> SiteParameterArrays:
    """Map coordinates to μ, γ and δ in the covariates' original units, and mask failed sites."""
    # Adding this also promotes the estimates to float64.
    nan_if_failed = np.where(estimates.status == SiteStatus.OK, 0, np.nan)
    coordinates = estimates.coordinates + nan_if_failed[:, None]
    return SiteParameterArrays(
        mu=coordinates @ maps.mu.T + estimates.mean[:, None],
        sigma=estimates.sigma + nan_if_failed[:, None],
        common_sigma=estimates.common_sigma + nan_if_failed[:, None],
        gamma=coordinates @ maps.gamma.T,
        delta=coordinates @ maps.delta.T,
        log_likelihood=estimates.log_likelihood + nan_if_failed,
        status=estimates.status,
        has_missing=np.isnan(estimates.mean),
    )
