"""Allocation of sweeps to the sites whose Monte Carlo error exceeds the tolerance.

Every site gets a short chain. Sites whose pr(H0) is still too uncertain are gathered into new
blocks for further chains, which are pooled with the earlier ones. So no block runs longer for the
sake of a single site.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from jaxtca.engine import Engine, tree
from jaxtca.io.matrix import Matrix
from jaxtca.screening.block import (
    ScreenBlockResult,
    ScreenInputs,
    SiteDescriptives,
    SiteRandomStreams,
    screen_block,
)
from jaxtca.screening.marginal_likelihood import SWEEPS_PER_BATCH, ImportanceSums
from jaxtca.screening.mcmc import CANDIDATE_COUNT
from jaxtca.screening.prior import HypothesisPosterior
from jaxtca.stats.status import SiteStatus

INITIAL_SWEEPS = SWEEPS_PER_BATCH
DEFAULT_MAX_SWEEPS = 4096

# The sample variance of importance weights understates their error when a few dominate. A site
# continues until each row has this effective sample size, (Σw)² / Σw².
_MIN_EFFECTIVE_SAMPLE_SIZE = 25
# The error of pr(H0) is averaged over ± this many standard errors of the log odds, because the
# logistic function is far from linear near 0 and 1.
_ERROR_INTERVAL_IN_SES = 2.0
# A site is `not_converged` if its error ends above this multiple of the tolerance.
_MAX_ERROR_RATIO = 2.0
# A short chain cannot predict the required length beyond this multiple of its own.
_MAX_GROWTH_FACTOR = 8
# Longer runs are split into parallel chains, so that a few unconverged sites still fill a block.
_MAX_CHAIN_LENGTH = 64
# Block sizes for unconverged sites grow by this factor, so that few programs are compiled.
_BLOCK_SIZE_FACTOR = 8
_MIN_BLOCK_SIZE = 64
# Every sweep reads the whole block, so it must fit a core's private cache, not the shared one.
_CACHE_FACTOR = 16


class BayesFactorEstimates(NamedTuple):
    """Each site's estimates from its `ImportanceSums`.

    Attributes:
        log_bayes_factor: The log Bayes factor of H0 over H1.
        standard_error: Its Monte Carlo standard error.
        effective_sample_size: The smallest effective number of candidates among the rows.
        weights: The posterior mean weights under H0, then those of each group under H1.
        complexity: Σ_k log(1 + n π_k) under H0: about twice the Occam penalty of a second group.
    """

    log_bayes_factor: np.ndarray
    standard_error: np.ndarray
    effective_sample_size: np.ndarray
    weights: np.ndarray
    complexity: np.ndarray


class ScreenEstimates(NamedTuple):
    """The estimates of all sites. `posterior` covers only the sites in `usable_rows`."""

    bayes_factors: BayesFactorEstimates
    descriptives: SiteDescriptives
    sweep_counts: np.ndarray
    usable_rows: np.ndarray
    posterior: HypothesisPosterior


@dataclass(frozen=True)
class AdaptiveSampler:
    """Runs the block function on the engine until each site meets the tolerance."""

    engine: Engine
    matrix: Matrix
    inputs: ScreenInputs
    site_keys: np.ndarray
    tolerance: float
    max_sweeps: int

    def sample_to_tolerance(
        self, compute_posterior: Callable[[BayesFactorEstimates, np.ndarray], HypothesisPosterior]
    ) -> ScreenEstimates:
        """Estimate every site's Bayes factor and posterior probability.

        `compute_posterior(bayes_factors, usable_rows)` applies the prior. The error of pr(H0), and
        so the number of sweeps that a site needs, depends on it.
        """
        site_count = len(self.site_keys)
        sums, descriptives = self._run_sweeps(np.arange(site_count), 0, INITIAL_SWEEPS)
        sweep_counts = np.full(site_count, INITIAL_SWEEPS)
        estimates = _estimate_bayes_factors(sums, sweep_counts, descriptives)
        status = np.array(descriptives.status)
        is_finite = np.isfinite(estimates.log_bayes_factor + estimates.standard_error)
        status[(status == SiteStatus.OK) & ~is_finite] = SiteStatus.NOT_CONVERGED
        usable_rows = np.flatnonzero(status == SiteStatus.OK)
        posterior = compute_posterior(estimates, usable_rows)

        target_count = INITIAL_SWEEPS
        while (target_count := 2 * target_count) <= self.max_sweeps:
            error_ratio = self._compute_error_ratio(estimates, posterior, usable_rows)
            growth_factor = np.minimum(error_ratio**2, _MAX_GROWTH_FACTOR)
            is_sufficient = sweep_counts[usable_rows] * growth_factor <= target_count
            is_last_pass = 2 * target_count > self.max_sweeps
            extended_rows = usable_rows[(error_ratio > 1) & (is_sufficient | is_last_pass)]
            if not len(extended_rows):
                continue
            for completed_count in np.unique(sweep_counts[extended_rows]):
                rows = extended_rows[sweep_counts[extended_rows] == completed_count]
                result = self._run_sweeps(rows, completed_count, target_count - completed_count)
                _accumulate_sums(sums, rows, result.sums)
            sweep_counts[extended_rows] = target_count
            estimates = _estimate_bayes_factors(sums, sweep_counts, descriptives)
            posterior = compute_posterior(estimates, usable_rows)

        error_ratio = self._compute_error_ratio(estimates, posterior, usable_rows)
        status[usable_rows[error_ratio > _MAX_ERROR_RATIO]] = SiteStatus.NOT_CONVERGED
        descriptives = descriptives._replace(status=status)
        return ScreenEstimates(estimates, descriptives, sweep_counts, usable_rows, posterior)

    def run_pilot(self, rows: np.ndarray) -> BayesFactorEstimates:
        """Estimate the Bayes factors of the usable sites in `rows` from `INITIAL_SWEEPS` sweeps."""
        sums, descriptives = self._run_sweeps(rows, 0, INITIAL_SWEEPS)
        estimates = _estimate_bayes_factors(sums, np.full(len(rows), INITIAL_SWEEPS), descriptives)
        is_usable = (descriptives.status == SiteStatus.OK) & np.isfinite(estimates.log_bayes_factor)
        return BayesFactorEstimates._make(column[is_usable] for column in estimates)

    @property
    def bytes_per_site(self) -> int:
        """The memory of the likelihood, at two nodes per bin, and of the candidates."""
        inputs = self.inputs
        floats_per_row = (2 * len(inputs.bin_edges) + 2 * CANDIDATE_COUNT) * len(inputs.alpha)
        row_count = 1 + len(inputs.group_sizes)
        return 4 * _CACHE_FACTOR * (floats_per_row * row_count + self.matrix.shape[1])

    def _compute_error_ratio(
        self, estimates: BayesFactorEstimates, posterior: HypothesisPosterior, rows: np.ndarray
    ) -> np.ndarray:
        """Compute each site's Monte Carlo error over its target. Above 1 it needs more sweeps."""
        error = compute_probability_error(posterior.log_odds, estimates.standard_error[rows])
        size_ratio = _MIN_EFFECTIVE_SAMPLE_SIZE / estimates.effective_sample_size[rows]
        return np.maximum(error / self.tolerance, np.sqrt(size_ratio))

    def _run_sweeps(
        self, rows: np.ndarray, completed_count: int, sweep_count: int
    ) -> ScreenBlockResult:
        """Run `sweep_count` more sweeps at the sites in `rows`, and pool their sums in float64."""
        chain_count = max(sweep_count // _MAX_CHAIN_LENGTH, 1)
        while sweep_count % (chain_count * SWEEPS_PER_BATCH):
            chain_count -= 1
        repeated_rows = rows.repeat(chain_count)
        chain_indices = np.arange(completed_count, completed_count + chain_count, dtype=np.int32)
        result: ScreenBlockResult = self.engine.map(
            screen_block,
            self.matrix,
            self.inputs._replace(sweep_count=np.array(sweep_count // chain_count, np.int32)),
            SiteRandomStreams(self.site_keys[repeated_rows], np.tile(chain_indices, len(rows))),
            rows=repeated_rows,
            bytes_per_site=self.bytes_per_site,
            label=f"Screening, {completed_count + sweep_count:,} sweeps",
            max_site_count=min(choose_block_size(len(repeated_rows)), len(self.site_keys)),
            full_optimization=True,
        )
        chain_sums = tree.map(
            lambda array: array.reshape(len(rows), chain_count, *array.shape[1:]), result.sums
        )
        log_scale = chain_sums.log_scale.astype(float)
        pooled_sums = ImportanceSums(
            log_scale=np.zeros_like(log_scale[:, 0]),
            log_sum=_logsumexp_chains(log_scale + chain_sums.log_sum),
            log_sum_squares=_logsumexp_chains(2 * log_scale + chain_sums.log_sum_squares),
            weights=chain_sums.weights.sum(1),
        )
        descriptives = tree.map(lambda array: array[::chain_count], result.descriptives)
        return ScreenBlockResult(pooled_sums, descriptives)


def choose_block_size(site_count: int) -> int:
    """Return the smallest of 64, 512, 4096, … that is at least `site_count`."""
    block_size = _MIN_BLOCK_SIZE
    while block_size < site_count:
        block_size *= _BLOCK_SIZE_FACTOR
    return block_size


def compute_probability_error(log_odds: np.ndarray, log_odds_error: np.ndarray) -> np.ndarray:
    """Convert the Monte Carlo error of the log odds to that of pr(H0)."""
    # The error is symmetric in the log odds, and `expit` is precise in its lower tail.
    center = -np.abs(log_odds)
    half_width = _ERROR_INTERVAL_IN_SES * log_odds_error
    return (expit(center + half_width) - expit(center - half_width)) / (2 * _ERROR_INTERVAL_IN_SES)


def _estimate_bayes_factors(
    sums: ImportanceSums, sweep_counts: np.ndarray, descriptives: SiteDescriptives
) -> BayesFactorEstimates:
    """Convert sums to estimates. The log mean of n weights has variance Σw² / (Σw)² − 1 / n."""
    n = CANDIDATE_COUNT * sweep_counts[:, None]
    log_marginal = np.asarray(sums.log_scale + sums.log_sum) - np.log(n)
    effective_sample_size = np.exp(2 * sums.log_sum - sums.log_sum_squares)
    # A region that no candidate has visited may hold about 1 / n of the mass.
    variance = np.maximum(1 / effective_sample_size - 1 / n, 0) + 1 / n**2
    weights = np.asarray(sums.weights) / sweep_counts[:, None, None].astype(np.float32)
    observed_count = np.asarray(descriptives.observed_count)
    return BayesFactorEstimates(
        log_bayes_factor=log_marginal[:, 0] - log_marginal[:, 1:].sum(1),
        standard_error=np.sqrt(variance.sum(1)),
        effective_sample_size=effective_sample_size.min(1),
        weights=weights,
        complexity=np.log1p(observed_count[:, None] * weights[:, 0]).sum(1),
    )


def _logsumexp_chains(by_chain: np.ndarray) -> np.ndarray:
    # A site that cannot be screened may have NaN.
    with np.errstate(invalid="ignore"):
        return np.logaddexp.reduce(by_chain, axis=1)


def _accumulate_sums(total: ImportanceSums, rows: np.ndarray, update: ImportanceSums) -> None:
    """Add `update` to the `rows` of `total`, in place."""
    total.log_sum[rows] = np.logaddexp(total.log_sum[rows], update.log_sum)
    total.log_sum_squares[rows] = np.logaddexp(total.log_sum_squares[rows], update.log_sum_squares)
    total.weights[rows] += update.weights
