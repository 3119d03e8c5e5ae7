"""The posterior mode of each site's variances, under a prior that is estimated across sites.

The cell types of one person have the variances σ_h² and the correlation ρ. A site's k + 1
parameters θ are the log σ_h² and logit ρ, with the prior

    log σ_h² = mean_h + a + e_h,    a ~ N(0, between),    e_h ~ N(0, within),

and an independent normal logit ρ. The functions that take a `Leaf` accept NumPy or JAX arrays,
because `marginal_likelihood` evaluates the same model on the host.
"""

from typing import NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array, Float

from jaxtca.linalg import Leaf
from jaxtca.optimize import loop
from jaxtca.optimize.transformations import clip_by_max_norm, scale_by_fisher_scoring
from jaxtca.tca.mean_model import InitialFit, VarianceComponents
from jaxtca.tca.variance_bins import BinnedResiduals, VarianceBins

# A fixed count keeps the result a smooth function of the data, for any block size or precision.
SCORING_STEPS = 3
# In log variance. A scoring step overshoots where the variance is far too small.
MAX_SCORING_STEP = 1.5
# The minimum proportion of a site's variance that the start assigns to the cell types, even if τ²
# could explain all of it. Their logarithms need a positive start.
_MIN_SIGNAL_PROPORTION = 0.2
# The Newton decrement is the squared length of the step in standard errors, so this is about 1/3.
_MIN_DECREMENT = 0.1

_MODE_SOLVER = loop.Solver(optax.chain(scale_by_fisher_scoring(), optax.clip(MAX_SCORING_STEP)))
# The hyperparameters are logarithms, so a step changes none by more than a factor of e. The `aux`
# of their evaluations is the gradient.
HYPERPARAMETER_SOLVER = loop.Solver(
    optax.chain(scale_by_fisher_scoring(damping=0), clip_by_max_norm(1.0)),
    stop=lambda state: -(state.aux * state.update).sum(0) < _MIN_DECREMENT,
)


class VariancePrior(NamedTuple):
    """The mean and the precision matrix of θ, log τ², and each bin's log variance multiplier."""

    mean: Float[Leaf, " k+1"]
    precision: Float[Leaf, "k+1 k+1"]
    log_tau2: Float[Leaf, ""]
    log_multipliers: Float[Leaf, " bins"]


class VarianceLinearization(NamedTuple):
    """The variance v_b of each bin, and its derivatives in θ, in factored form.

    With A_b the bin's `variance_design`, a_b its `whitened_fractions`, and Σ = D + λλᵀ,

        ∂v_b / ∂ log σ_h² = A_bh D_h + a_bh λ_h u_b,    u_b = a_bᵀλ.

    Sums over bins are then matrix products with A and a, which all sites share.

    Attributes:
        bulk_common_sigma: u.
        correlation_derivative: ∂v_b / ∂ logit ρ.
    """

    bins: VarianceBins
    specific_variance: Float[Leaf, "k sites"]
    common_sigma: Float[Leaf, "k sites"]
    bulk_common_sigma: Float[Leaf, "bins sites"]
    correlation_derivative: Float[Leaf, "bins sites"]
    variance: Float[Leaf, "bins sites"]

    def sum_derivatives(self, weights: Float[Leaf, "bins #sites"]) -> Float[Leaf, "k+1 sites"]:
        """Compute Σ_b weight_b ∂v_b / ∂θ."""
        xp = weights.__array_namespace__()
        design, fractions = self.bins.variance_design[:, :-1], self.bins.whitened_fractions
        by_variance = self.specific_variance * (design.T @ weights)
        by_variance += self.common_sigma * (fractions.T @ (weights * self.bulk_common_sigma))
        by_correlation = xp.ones((1, len(design)), weights.dtype) @ (
            weights * self.correlation_derivative
        )
        return xp.concatenate([by_variance, by_correlation])

    def compute_information(self, df: Float[Leaf, "bins sites"]) -> Float[Leaf, "k+1 k+1 sites"]:
        """Compute ½ Σ_b df_b g_b g_bᵀ, where g_b = ∂ log v_b / ∂θ."""
        xp = df.__array_namespace__()
        design, fractions = self.bins.variance_design[:, :-1], self.bins.whitened_fractions
        d, common, u = self.specific_variance, self.common_sigma, self.bulk_common_sigma
        weights = df / (2 * self.variance**2)

        def sum_products(left: Leaf, right: Leaf, weights: Leaf) -> Leaf:
            products = (left.T[:, None] * right.T[None]).reshape(-1, len(weights))
            return (products @ weights).reshape(len(d), len(d), -1)

        by_variances = d[:, None] * d[None] * sum_products(design, design, weights)
        cross = d[:, None] * common[None] * sum_products(design, fractions, weights * u)
        by_variances += cross + cross.swapaxes(0, 1)
        by_variances += (
            common[:, None] * common[None] * sum_products(fractions, fractions, weights * u**2)
        )
        last_row = self.sum_derivatives(weights * self.correlation_derivative)
        rows = xp.concatenate([by_variances, last_row[:-1, None]], axis=1)
        return xp.concatenate([rows, last_row[None]])


class VariancePosterior(NamedTuple):
    """The posterior of each site's θ. All variances are in units of `InitialFit.scale` squared.

    Its negative logarithm is ½ Σ_b (f_b log v_b + S_b / v_b) + ½ (θ − mean)ᵀP(θ − mean), where P is
    the prior precision, and v_b is the bin's variance.

    Attributes:
        residuals: S_b, divided by the bin's variance multiplier, and f_b.
    """

    bins: VarianceBins
    residuals: BinnedResiduals
    prior_mean: Float[Leaf, "k+1 sites"]
    prior_precision: Float[Leaf, "k+1 k+1"]
    tau2: Float[Leaf, " sites"]

    def compute_noise_variance(self) -> Float[Leaf, "bins sites"]:
        """Compute the part of v_b that is due to τ²."""
        return self.bins.variance_design[:, -1:] * self.tau2[None]

    def compute_signal_variance(self, theta: Float[Leaf, "k+1 m"]) -> Float[Leaf, "bins m"]:
        """Compute the part of v_b that is due to the cell types, for each column of `theta`."""
        specific_variance, common_sigma = _split_variances(theta)
        variance = self.bins.variance_design[:, :-1] @ specific_variance
        return variance + (self.bins.whitened_fractions @ common_sigma) ** 2

    def compute_start(self) -> Float[Leaf, "k+1 sites"]:
        """Scale the prior mean's variances to each site's total variance."""
        xp = self.tau2.__array_namespace__()
        proportions = self.bins.compute_df_proportions()
        is_variance = (xp.arange(len(self.prior_mean)) < len(self.prior_mean) - 1)[:, None]
        theta = xp.where(is_variance, self.prior_mean - self.prior_mean[:1], self.prior_mean)
        signal = xp.maximum(1 - proportions @ self.compute_noise_variance(), _MIN_SIGNAL_PROPORTION)
        ratio = signal / (proportions @ self.compute_signal_variance(theta))
        return xp.where(is_variance, theta + xp.log(ratio)[None], theta)

    def linearize(self, theta: Float[Leaf, "k+1 sites"]) -> VarianceLinearization:
        """Compute the bins' variances at `theta`, and their derivatives."""
        xp = theta.__array_namespace__()
        specific_variance, common_sigma = _split_variances(theta)
        correlation = 1 / (1 + xp.exp(-theta[-1:]))
        specific_part = self.bins.variance_design[:, :-1] @ specific_variance
        bulk_common_sigma = self.bins.whitened_fractions @ common_sigma
        common_part = bulk_common_sigma**2
        return VarianceLinearization(
            bins=self.bins,
            specific_variance=specific_variance,
            common_sigma=common_sigma,
            bulk_common_sigma=bulk_common_sigma,
            correlation_derivative=(1 - correlation) * common_part - correlation * specific_part,
            variance=specific_part + common_part + self.compute_noise_variance(),
        )

    def compute_derivatives(self, theta: Float[Leaf, "k+1 sites"]) -> loop.LossEvaluation:
        """Compute the gradient and a positive definite curvature of the negative log posterior.

        The likelihood has the gradient ½ Σ_b (f_b − S_b / v_b) g_b. Its curvature is the average
        information ½ Σ_b (S_b / v_b) g_b g_bᵀ, as in `compute_variance_derivatives`.
        """
        xp = theta.__array_namespace__()
        linearization = self.linearize(theta)
        standardized = self.residuals.sum_of_squares / linearization.variance
        bin_gradient = (self.residuals.df - standardized) / (2 * linearization.variance)
        gradient = linearization.sum_derivatives(bin_gradient)
        information = linearization.compute_information(standardized)
        # The second-order term of the chain rule, from a variance to its logarithm, is kept only
        # where it is positive.
        identity = xp.eye(len(theta), dtype=theta.dtype)[:, :, None]
        information += identity * xp.maximum(gradient[None], 0)
        return loop.LossEvaluation(
            gradient=gradient + self.prior_precision @ (theta - self.prior_mean),
            curvature=information + self.prior_precision[:, :, None],
        )


def build_variance_posterior(
    residuals: BinnedResiduals,
    scale: Float[Leaf, " sites"],
    bins: VarianceBins,
    prior: VariancePrior,
) -> VariancePosterior:
    """Express the `prior` in the units of each site's `scale`, and apply its multipliers."""
    xp = scale.__array_namespace__()
    log_unit = 2 * xp.log(scale)
    correlation_mean = xp.broadcast_to(prior.mean[-1], (1, len(scale)))
    sum_of_squares = residuals.sum_of_squares * xp.exp(-prior.log_multipliers)[:, None]
    return VariancePosterior(
        bins=bins,
        residuals=residuals._replace(sum_of_squares=sum_of_squares),
        prior_mean=xp.concatenate([prior.mean[:-1, None] - log_unit[None], correlation_mean]),
        prior_precision=prior.precision,
        tau2=xp.exp(prior.log_tau2 - log_unit),
    )


def fit_variances(
    initial: InitialFit, bins: VarianceBins, prior: VariancePrior
) -> VarianceComponents:
    """Find each site's posterior mode, in units of `initial.scale`."""
    residuals = bins.sum_residuals(initial.residuals**2, initial.observed, initial.residual_df)
    posterior = build_variance_posterior(residuals, initial.scale, bins, prior)
    state = loop.minimize_loss(
        _MODE_SOLVER,
        lambda state: posterior.compute_derivatives(state.parameters),
        loop.init_state(_MODE_SOLVER, posterior.compute_start()),
        SCORING_STEPS,
    )
    specific_variance, common_sigma = _split_variances(state.parameters)
    variances = jnp.concatenate([specific_variance, posterior.tau2[None]])
    return VarianceComponents(variances, common_sigma)


def _split_variances(theta: Float[Leaf, "k+1 m"]) -> tuple[Array, Array]:
    """Return the diagonal D = (1 − ρ) σ², and λ = √ρ σ, of Σ = D + λλᵀ."""
    xp = theta.__array_namespace__()
    odds = xp.exp(theta[-1:])
    specific_variance = xp.exp(theta[:-1]) / (1 + odds)
    return specific_variance, xp.sqrt(odds * specific_variance)
