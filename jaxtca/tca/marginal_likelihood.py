"""The gradient of the marginal likelihood of the variance hyperparameters and τ.

By Fisher's identity, a site's score is the posterior mean of the score given its parameters θ. That
mean is computed by importance sampling, from the normal approximation at the posterior mode. The
approximation alone (Laplace's) overestimates τ: the data fix a sum of variances, so the posterior
of their logarithms lies along a curved ridge.
"""

from itertools import pairwise
from typing import NamedTuple

import jax
import numpy as np
from scipy.special import softmax

from jaxtca.optimize.loop import LossEvaluation
from jaxtca.tca.variance_bins import BinnedResiduals, VarianceBins
from jaxtca.tca.variance_hyperparameters import VarianceHyperparameters, VarianceHyperprior
from jaxtca.tca.variance_prior import (
    MAX_SCORING_STEP,
    SCORING_STEPS,
    VarianceLinearization,
    VariancePosterior,
    build_variance_posterior,
)

# Real sites follow the normal prior only roughly, and more of them would let its misfit outweigh
# the hyperprior in directions that the data barely determine.
_MAX_EFFECTIVE_SITES = 400
# Over twice `_MAX_EFFECTIVE_SITES`, so that sampling adds less than half to the posterior variance.
MAX_SCORED_SITES = 1024
# Antithetic pairs of draws for each site. Half as many underestimate τ by about 5%.
_DRAW_PAIR_COUNT = 16
# A site whose variance is far below τ² has a score of n / 2, and would outweigh hundreds of others.
# A score of this size is already several standard deviations.
_MAX_SCORE = 10
# A BFGS update is skipped if it would reduce the curvature along its step below this proportion,
# which is the bound of Powell's damping (Nocedal and Wright, Numerical Optimization, section 18.3).
_MIN_CURVATURE_RATIO = 0.2


class _PosteriorDraws(NamedTuple):
    """Draws of θ and their `VariancePosterior.compute_signal_variance`, with draws on axis 1."""

    theta: np.ndarray
    signal_variance: np.ndarray


class _Iterate(NamedTuple):
    parameters: np.ndarray
    gradient: np.ndarray


class MarginalPosterior:
    """The posterior of the hyperparameters, with each site's θ integrated out.

    Each evaluation moves the sites' modes by one scoring step, and reuses the same normal draws, so
    that the gradient is a smooth function of the data.

    Args:
        residuals: Those of up to `MAX_SCORED_SITES` sites.
        scales: The sites' `InitialFit.scale`.
        bins: The bins of samples.
        hyperprior: The prior, whose centre is also the start of the search.
        fix_tau: Whether τ keeps its value.
    """

    def __init__(
        self,
        residuals: BinnedResiduals,
        scales: np.ndarray,
        bins: VarianceBins,
        hyperprior: VarianceHyperprior,
        fix_tau: bool,
    ) -> None:
        self.residuals, self.scales, self.bins = residuals, scales, bins
        self.hyperprior, self.fix_tau = hyperprior, fix_tau
        site_posterior = self._build_site_posterior(hyperprior.center)
        self.modes = site_posterior.compute_start()
        for _ in range(SCORING_STEPS - 1):
            self._update_modes(site_posterior)
        shape = len(scales), len(self.modes), _DRAW_PAIR_COUNT
        normal_draws = np.random.default_rng(0).standard_normal(shape, np.float32)
        # Draws are assigned by the rank of the scale, so that the order of the sites is irrelevant.
        self.normal_draws = normal_draws[scales.argsort().argsort()]
        self.iterates: list[_Iterate] = []

    def evaluate_loss(self, current: VarianceHyperparameters) -> LossEvaluation:
        """Compute the gradient of the negative log posterior at `current`.

        The curvature is the hyperprior's precision plus the covariance of the sites' scores,
        corrected by the changes in the gradient between the evaluations so far.
        """
        scores = self.compute_site_scores(current)
        prior_scores = scores[:, : -len(current.log_multipliers)]
        scores /= np.maximum(np.abs(prior_scores).max(1, keepdims=True) / _MAX_SCORE, 1)
        site_weight = min(_MAX_EFFECTIVE_SITES / len(scores), 1)
        precision = self.hyperprior.compute_precision(current)
        deviation = current.to_vector() - self.hyperprior.center.to_vector()
        gradient = precision @ deviation - site_weight * scores.sum(0)
        self.iterates.append(_Iterate(current.to_vector(), gradient))
        scores -= scores.mean(0)
        curvature = _apply_bfgs_updates(precision + site_weight * scores.T @ scores, self.iterates)
        return LossEvaluation(gradient[:, None], curvature[:, :, None], aux=gradient[:, None])

    def compute_site_scores(self, current: VarianceHyperparameters) -> np.ndarray:
        """Compute the gradient of each site's log marginal likelihood, as sites × parameters."""
        posterior = self._build_site_posterior(current)
        self._update_modes(posterior)
        sum_of_squares, df = posterior.residuals
        linearization = posterior.linearize(self.modes)
        information = linearization.compute_information(df).T + posterior.prior_precision
        root = np.linalg.inv(np.linalg.cholesky(information.astype(float))).mT.astype(np.float32)
        offsets = np.ascontiguousarray((root @ self.normal_draws).transpose(1, 2, 0))
        draws = _draw_along_ridge(posterior, self.modes, linearization, offsets)

        # The axes are bins or parameters, draws, and sites.
        noise_variance = posterior.compute_noise_variance()
        precision = 1 / (draws.signal_variance + noise_variance[:, None])
        deviations = draws.theta - posterior.prior_mean[:, None]
        mean_scores = np.tensordot(posterior.prior_precision, deviations, 1)
        log_ratios = np.einsum("bs,bds->ds", df, np.log(precision))
        log_ratios -= np.einsum("bs,bds->ds", sum_of_squares, precision)
        log_ratios -= np.einsum("hds,hds->ds", deviations, mean_scores)
        log_ratios += np.tile((self.normal_draws**2).sum(1).T, (2, 1))
        weights = _compute_importance_weights(log_ratios / 2)

        # With u the `mean_scores`, the prior covariance has the score ½ (u uᵀ − P). The draws'
        # second moment has a known expectation, which serves as a control variate.
        def compute_covariance_score(factor: np.ndarray) -> np.ndarray:
            """Compute the score of log c, where the prior covariance has the term c · FᵀF."""
            to_scores = factor @ posterior.prior_precision
            score = (weights * (np.tensordot(factor, mean_scores, 1) ** 2).sum(0)).sum(0)
            score -= (np.tensordot(to_scores, offsets, 1) ** 2).sum(0).mean(0)
            score += ((to_scores @ root) ** 2).sum((1, 2)) - (to_scores * factor).sum()
            return score / 2

        variance_rows = np.eye(len(self.modes), dtype=np.float32)[:-1]
        mean_precision = np.einsum("bds,ds->bs", precision, weights)
        mean_squared_precision = np.einsum("bds,bds,ds->bs", precision, precision, weights)
        noise_scores = sum_of_squares * mean_squared_precision - df * mean_precision
        scores = [
            np.einsum("hds,ds->hs", mean_scores, weights),
            np.exp(current.log_within) * compute_covariance_score(variance_rows),
            np.exp(current.log_between) * compute_covariance_score(variance_rows.sum(0)[None]),
            (noise_variance * noise_scores).sum(0) / 2 * (not self.fix_tau),
            (sum_of_squares * mean_precision - df) / 2,
        ]
        return np.vstack(scores, dtype=float).T

    def _build_site_posterior(self, current: VarianceHyperparameters) -> VariancePosterior:
        posterior = build_variance_posterior(
            self.residuals, self.scales, self.bins, current.to_prior()
        )
        return jax.tree.map(lambda leaf: leaf.astype(np.float32), posterior)

    def _update_modes(self, posterior: VariancePosterior) -> None:
        """Take one step of `fit_variances` in NumPy, which is faster than compiling it."""
        gradient, curvature, *_ = posterior.compute_derivatives(self.modes)
        step = np.linalg.solve(curvature.T, gradient.T[:, :, None])[:, :, 0].T
        self.modes -= np.clip(step, -MAX_SCORING_STEP, MAX_SCORING_STEP)


def _draw_along_ridge(
    posterior: VariancePosterior,
    modes: np.ndarray,
    linearization: VarianceLinearization,
    offsets: np.ndarray,
) -> _PosteriorDraws:
    """Add and subtract the `offsets`, parameters × pairs × sites, and follow the posterior's ridge.

    All variances of a draw are divided by one factor, so that the logarithm of their total is
    linear in the offset. The factor depends only on the ratios between the variances and on ρ, so
    the map has the Jacobian 1, and leaves the draws' density unchanged.
    """
    offsets = np.concatenate([offsets, -offsets], axis=1)
    theta = modes[:, None] + offsets
    signal_variance = posterior.compute_signal_variance(theta.reshape(len(theta), -1))
    proportions = posterior.bins.compute_df_proportions()
    total_at_mode = proportions @ posterior.compute_signal_variance(modes)
    total_gradient = linearization.sum_derivatives(proportions[:, None])
    totals = (proportions @ signal_variance).reshape(offsets.shape[1:])
    log_factors = np.log(totals / total_at_mode)
    log_factors -= np.einsum("hds,hs->ds", offsets, total_gradient / total_at_mode)
    theta[:-1] -= log_factors
    signal_variance = signal_variance.reshape(-1, *log_factors.shape)
    signal_variance *= np.exp(-log_factors)
    return _PosteriorDraws(theta, signal_variance)


def _compute_importance_weights(log_ratios: np.ndarray) -> np.ndarray:
    """Normalise the density ratios, draws × sites, and remove the bias that this causes.

    The bias is inversely proportional to the number of draws, so twice the estimate from all pairs,
    minus the mean of those from the even and the odd pairs, lacks it (Quenouille's jackknife).
    """
    half_weights = softmax(log_ratios.reshape(-1, 2, log_ratios.shape[1]), axis=0)
    return 2 * softmax(log_ratios, axis=0) - half_weights.reshape(log_ratios.shape) / 2


def _apply_bfgs_updates(curvature: np.ndarray, iterates: list[_Iterate]) -> np.ndarray:
    """Make `curvature` agree with the change in the gradient along each step."""
    for previous, following in pairwise(iterates):
        step = following.parameters - previous.parameters
        change, predicted = following.gradient - previous.gradient, curvature @ step
        if step @ change > _MIN_CURVATURE_RATIO * (step @ predicted):
            curvature = curvature + np.outer(change, change) / (step @ change)
            curvature -= np.outer(predicted, predicted) / (step @ predicted)
    return curvature
