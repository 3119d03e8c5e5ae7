"""The passes of `method="ml"`: τ from a subsample of sites, then the maximum of every site."""

import numpy as np

from jaxtca.engine import put_sites, take_sites
from jaxtca.io.matrix import Matrix
from jaxtca.optimize import loop
from jaxtca.stats.status import SiteStatus
from jaxtca.tca.mean_model import TcaBlockEstimates, WhitenedBasis
from jaxtca.tca.ml_block import TAU_SOLVER, LocalMaximum, MaximumLikelihoodInputs, fit_ml_block
from jaxtca.tca.passes import FitPassRunner, require_fitted_sites

# Most sites converge in a few iterations. Unconverged sites are rerun together with the next limit,
# so that each does not delay a whole block.
_ITERATION_LIMITS = (11, 40, 1000)
# A restart that improves the log-likelihood by less has found the same maximum.
_MIN_LOG_LIKELIHOOD_GAIN = 1e-3
# A restart assigns this proportion of the variance as equal σ would, and the rest to one cell type.
_RESTART_EQUAL_WEIGHT = 0.1
_MAX_TAU_STEPS = 60


def estimate_tau(runner: FitPassRunner, basis: WhitenedBasis) -> float:
    """Maximise the subsample's profile likelihood over τ ≥ 0, by finding a root of its score."""
    rows = np.arange(runner.subsample.shape[0])
    proportions = _get_equal_sigma_proportions(basis)

    def fit_subsample(tau: float) -> LocalMaximum:
        maximum = _find_local_maximum(runner, runner.subsample, basis, tau, proportions, rows)
        return take_sites(maximum, require_fitted_sites(maximum.estimates.status))

    def evaluate_loss(state: loop.SolverState) -> loop.LossEvaluation:
        score = fit_subsample(state.parameters.item()).noise_score.mean(dtype=float)
        return loop.LossEvaluation(gradient=np.full((1, 1), -score))

    noiseless = fit_subsample(0.0)
    if noiseless.noise_score.mean(dtype=float) <= 0:
        return 0.0
    # τ cannot be much above the total standard deviation of the least variable sites.
    initial_tau = np.full((1, 1), np.quantile(noiseless.estimates.scale, 0.1), float)
    state = loop.init_state(TAU_SOLVER, initial_tau)
    state = loop.minimize_on_host(
        TAU_SOLVER, evaluate_loss, state, _MAX_TAU_STEPS, runner.engine.call
    )
    return state.parameters.item()


def maximize_likelihood(
    runner: FitPassRunner, basis: WhitenedBasis, tau: float
) -> TcaBlockEstimates:
    """Fit all sites from equal σ, and restart flagged sites with each cell type dominant."""
    equal = _get_equal_sigma_proportions(basis)
    all_rows = np.arange(runner.matrix.shape[0])
    best, _, needs_restart = _find_local_maximum(runner, runner.matrix, basis, tau, equal, all_rows)
    rows = np.flatnonzero(needs_restart)
    if not len(rows):
        return best
    for indicator in np.eye(len(equal)):
        proportions = _RESTART_EQUAL_WEIGHT * equal + (1 - _RESTART_EQUAL_WEIGHT) * indicator
        candidate = _find_local_maximum(
            runner, runner.matrix, basis, tau, proportions, rows
        ).estimates
        is_higher = candidate.log_likelihood > best.log_likelihood[rows] + _MIN_LOG_LIKELIHOOD_GAIN
        has_failed = best.status[rows] != SiteStatus.OK
        is_better = (candidate.status == SiteStatus.OK) & (is_higher | has_failed)
        put_sites(best, rows[is_better], take_sites(candidate, is_better))
    return best


def _get_equal_sigma_proportions(basis: WhitenedBasis) -> np.ndarray:
    """Return each cell type's proportion of the variance when all have the same σ."""
    return basis.variance_design[:, : basis.cell_type_count].mean(0)


def _find_local_maximum(
    runner: FitPassRunner,
    source: Matrix,
    basis: WhitenedBasis,
    tau: float,
    initial_proportions: np.ndarray,
    rows: np.ndarray,
) -> LocalMaximum:
    """Fit `rows` of `source` from one start, raising the iteration limit for unconverged sites."""

    def fit_rows(rows: np.ndarray, max_iterations: int) -> LocalMaximum:
        inputs = MaximumLikelihoodInputs(
            basis, np.asarray(tau, float), initial_proportions, np.asarray(max_iterations, np.int32)
        )
        return runner.run_pass(fit_ml_block, source, inputs, rows, variable_iterations=True)

    maximum = fit_rows(rows, _ITERATION_LIMITS[0])
    for max_iterations in _ITERATION_LIMITS[1:]:
        unconverged = np.flatnonzero(maximum.estimates.status == SiteStatus.NOT_CONVERGED)
        if len(unconverged):
            rerun = fit_rows(rows[unconverged], max_iterations)
            put_sites(maximum, unconverged, rerun)
    return maximum
