"""A subsample of sites on the host, from which parameters common to all sites are estimated."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxtca.concurrency import map_on_cores
from jaxtca.engine import tree
from jaxtca.linalg.dense import project_out_of_rows
from jaxtca.stats.null_distribution import convert_to_chi_square
from jaxtca.stats.robust_regression import RobustFit, RobustProblem, RobustSolution, solve_on_host
from jaxtca.stats.status import MIN_RELATIVE_STD

# One megabyte of float32 values, which fits in a core's cache.
CHUNK_VALUE_COUNT = 1 << 18
# Each iteration multiplies the imputation error by about the site's proportion of missing values.
_IMPUTATION_ITERATIONS = 8
# Prevents a division by zero for a sample that has its own column, and so a leverage of 1.
_MIN_ONE_MINUS_LEVERAGE = 1e-6


class SiteSubsample(NamedTuple):
    """Sites × samples, in float32.

    Attributes:
        values: The values. A missing one is replaced by the fit of the covariates.
        observed: 1 for an observed value and 0 for a missing one.
    """

    values: Float[np.ndarray, "sites n"]
    observed: Float[np.ndarray, "sites n"]

    def apply_weights(self, sample_weights: Float[np.ndarray, " n"]) -> "SiteSubsample":
        """Return a copy in which each sample's values are multiplied by its weight."""
        return self._replace(values=self.values * sample_weights.astype(np.float32))


class EffectAdjustedSubsample(NamedTuple):
    """A subsample from which the phenotype's significant effects have been subtracted.

    Attributes:
        subsample: The adjusted values.
        removed_z_scores: The subtracted effects over their standard errors; 0 at other sites.
        original: The values before the subtraction.
    """

    subsample: SiteSubsample
    removed_z_scores: Float[np.ndarray, "sites m"]
    original: SiteSubsample

    def apply_weights(self, sample_weights: Float[np.ndarray, " n"]) -> "EffectAdjustedSubsample":
        """Return a copy in which each sample's values are multiplied by its weight."""
        return self._replace(
            subsample=self.subsample.apply_weights(sample_weights),
            original=self.original.apply_weights(sample_weights),
        )


def prepare_subsample(
    values: Float[np.ndarray, "sites n"], basis: Float[np.ndarray, "n p"]
) -> SiteSubsample:
    """Centre and scale each site, and impute its non-finite values from the orthonormal `basis`.

    Sites with too few values, or without residual variation given `basis`, are dropped.
    """
    observed = np.isfinite(values)
    has_enough_values = observed.sum(axis=1) > basis.shape[1] + 1
    observed = observed[has_enough_values]
    values = np.where(observed, values[has_enough_values], 0)
    mean = values.sum(axis=1, dtype=float) / observed.sum(axis=1)
    magnitude = np.maximum(np.abs(values).max(axis=1), np.finfo(values.dtype).tiny)
    scaled = np.where(observed, (values - mean[:, None]) / magnitude[:, None], 0).astype(np.float32)

    basis = basis.astype(np.float32)
    imputed = _impute_missing(scaled, observed, basis)
    is_variable = project_out_of_rows(imputed, basis).std(axis=1) > MIN_RELATIVE_STD
    return SiteSubsample(imputed[is_variable], observed[is_variable].astype(np.float32))


def fit_subsample(subsample: SiteSubsample, basis: Float[np.ndarray, "n p"]) -> RobustFit:
    """Fit each site on the orthonormal `basis` by robust regression."""
    leverage_factor = compute_leverage_factor(basis)[None].astype(np.float32)
    basis = basis.astype(np.float32)
    observed = subsample.observed
    observed_count = observed.sum(axis=1, keepdims=True)
    df = np.maximum(observed_count - basis.shape[1], 1)
    values = _impute_missing(subsample.values, observed > 0, basis)
    coordinates = values @ basis
    residuals = observed * (values - coordinates @ basis.T)

    def build_problem(rows: slice) -> RobustProblem:
        return RobustProblem(
            residuals[rows], basis, leverage_factor, observed[rows], observed_count[rows], df[rows]
        )

    row_count = max(CHUNK_VALUE_COUNT // len(basis), 1)
    starts = range(0, len(values), row_count)
    chunks = [build_problem(slice(start, start + row_count)) for start in starts]
    solution: RobustSolution = tree.map(
        lambda *arrays: np.concatenate(arrays), *map_on_cores(solve_on_host, chunks)
    )
    # A site that the basis fits exactly has scores of 0, which later steps divide by this.
    mean_square = np.maximum(solution.scores.mean_square, np.finfo(np.float32).tiny)
    scores = solution.scores._replace(mean_square=mean_square)
    return RobustFit(build_problem(slice(None)), scores, solution.offsets, coordinates)


def remove_significant_effects(
    subsample: SiteSubsample,
    nuisance_basis: Float[np.ndarray, "n p"],
    tested_basis: Float[np.ndarray, "n m"],
) -> EffectAdjustedSubsample:
    """Subtract the fit of `tested_basis` at sites where an effect has |z| > √(2 log effect count).

    Noise rarely exceeds this universal threshold (Donoho and Johnstone 1994), so a subsample
    without effects is normally unchanged.
    """
    fit = fit_subsample(subsample, np.hstack([nuisance_basis, tested_basis]))
    effects = fit.coordinates[:, nuisance_basis.shape[1] :]
    std = np.sqrt(fit.scores.mean_square) * fit.scores.inverse_curvature
    z_scores = effects / np.where(std > 0, std, np.inf)
    chi_squares = convert_to_chi_square(z_scores**2, 1, fit.problem.df)
    is_significant = chi_squares.max(axis=1, keepdims=True) > 2 * np.log(effects.size)
    values = subsample.values - (effects * is_significant) @ tested_basis.T.astype(np.float32)
    return EffectAdjustedSubsample(
        subsample._replace(values=values), z_scores * is_significant, subsample
    )


def compute_leverage_factor(basis: Float[np.ndarray, "n p"]) -> Float[np.ndarray, " n"]:
    """Compute each sample's √(1 − leverage) in an orthonormal `basis`."""
    return np.sqrt(np.maximum(1 - np.square(basis).sum(axis=1), _MIN_ONE_MINUS_LEVERAGE))


def _impute_missing(values: np.ndarray, observed: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Replace missing values with the least-squares fit of the observed ones, by EM."""
    incomplete_rows = np.flatnonzero(~observed.all(axis=1))
    if not len(incomplete_rows):
        return values
    incomplete = values[incomplete_rows]
    missing = (~observed[incomplete_rows]).astype(values.dtype)
    for _ in range(_IMPUTATION_ITERATIONS):
        incomplete += missing * ((incomplete @ basis) @ basis.T - incomplete)
    imputed = values.copy()
    imputed[incomplete_rows] = incomplete
    return imputed
