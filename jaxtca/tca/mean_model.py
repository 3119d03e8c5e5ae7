"""The steps that both estimators share: the initial fit, the bounds on μ, and the results."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxtca.linalg import Leaf
from jaxtca.linalg.batched import (
    batched_inverse,
    batched_matvec,
    make_gram_operator,
    solve_box_qp,
    solve_conjugate_gradient,
)
from jaxtca.stats.status import MIN_RELATIVE_STD, SiteStatus, check_sites, update_status
from jaxtca.tca.alternating_step import ConjugateGradientLimits
from jaxtca.tca.likelihood import compute_log_likelihood

# Relative residuals that conjugate gradients can reach: about 20 and 5,000 machine epsilons.
_FLOAT32_TOLERANCE = 2e-6
FLOAT64_TOLERANCE = 1e-12
# A standard normal probe vector is recovered with an error of about 1 along a direction that is not
# estimable, and with only rounding error along any other.
_MAX_PROBE_ERROR = 0.01


class VarianceComponents(NamedTuple):
    """The terms of a bulk value's variance wᵀ(D + λλᵀ)w + τ², in units of `InitialFit.scale`.

    Attributes:
        variances: The diagonal of D, and then τ².
        common_sigma: λ, or None if the cell types are independent.
    """

    variances: Float[Array, "k+1 sites"]
    common_sigma: Float[Array, "k sites"] | None = None


class WhitenedBasis(eqx.Module):
    """The design after whitening. A site's whitened, centred mean is `q @ coordinates`.

    Attributes:
        q: Orthonormal columns.
        whitening: The factor 1 / ‖w_i‖ of each sample.
        whitened_fractions: The fractions times `whitening`.
        variance_design: The coefficients of `VarianceComponents.variances` in a sample's whitened
            variance.
        required_contrasts: Unit rows that map coordinates to the differences between the μ, and to
            γ. A site is collinear if its observed samples cannot estimate one of them.
        to_mu: Maps coordinates to μ.
        bounded: Whether the values must be betas.
        constrain_mu: Whether μ is constrained to [0, 1].
        allow_missing: Whether the program handles missing values; see `check_sites`.
    """

    q: Float[Leaf, "n p"]
    whitening: Float[Leaf, " n"]
    whitened_fractions: Float[Leaf, "n k"]
    variance_design: Float[Leaf, "n k+1"]
    required_contrasts: Float[Leaf, "contrasts p"]
    to_mu: Float[Leaf, "k p"]
    bounded: bool
    constrain_mu: bool
    allow_missing: bool

    @property
    def cell_type_count(self) -> int:
        return len(self.to_mu)

    def get_solver_limits(self, tolerance: float) -> ConjugateGradientLimits:
        """Allow for rounding, which can multiply the p steps that exact arithmetic needs."""
        return ConjugateGradientLimits(tolerance, 4 * self.q.shape[1] + 10)

    def compute_variance(self, components: VarianceComponents) -> Float[Array, "sites n"]:
        """Compute each sample's whitened variance from the variance `components`."""
        variance = components.variances.T @ self.variance_design.T
        if components.common_sigma is None:
            return variance
        return variance + (components.common_sigma.T @ self.whitened_fractions.T) ** 2


class InitialFit(eqx.Module):
    """The least-squares fit for equal σ and τ = 0.

    Attributes:
        mean: The mean of the site's observed values.
        coordinates: On `WhitenedBasis.q`.
        residuals: Whitened and divided by `scale`; zero where a value is missing.
        observed: 1 for an observed value, and 0 for a missing one.
        residual_df: The residual degrees of freedom.
        scale: The standard deviation of the whitened residuals.
        status: `SiteStatus` codes.
    """

    mean: Float[Leaf, " sites"]
    coordinates: Float[Leaf, "sites p"]
    residuals: Float[Leaf, "sites n"]
    observed: Float[Leaf, "#sites n"]
    residual_df: Float[Leaf, " sites"]
    scale: Float[Leaf, " sites"]
    status: Int[Leaf, " sites"]


class TcaBlockEstimates(eqx.Module):
    """The estimates for a block of sites, in the units of the data.

    Attributes:
        common_sigma: As in `SiteParameters`.
    """

    mean: Float[Leaf, " sites"]
    coordinates: Float[Leaf, "sites p"]
    sigma: Float[Leaf, "sites k"]
    common_sigma: Float[Leaf, "sites k"]
    scale: Float[Leaf, " sites"]
    log_likelihood: Float[Leaf, " sites"]
    status: Int[Leaf, " sites"]


class _MaskedSolution(NamedTuple):
    coordinates: Float[Array, "sites p"]
    is_collinear: Bool[Array, " sites"]


def compute_initial_fit(values: Float[Array, "sites n"], basis: WhitenedBasis) -> InitialFit:
    """Check each site, and solve equations 24–27 on its observed samples."""
    n, p = basis.q.shape
    variance_count = basis.cell_type_count + 1
    checked = check_sites(values, p + variance_count, basis.bounded, basis.allow_missing)
    whitened = checked.centered * basis.whitening[None]
    solution = _MaskedSolution(whitened @ basis.q, is_collinear=jnp.zeros(len(values), bool))
    if basis.allow_missing:
        weights = jnp.where((checked.status == SiteStatus.OK.value)[:, None], checked.observed, 1)
        solution = jax.lax.cond(
            (weights == 1).all(),
            lambda: solution,
            lambda: _solve_with_missing(solution.coordinates, weights, basis),
        )
    coordinates = solution.coordinates
    residuals = checked.observed * (whitened - coordinates @ basis.q.T)
    residual_df = jnp.maximum(checked.observed.sum(1) - p, 1)
    scale = jnp.sqrt((residuals**2).sum(1) / residual_df)
    magnitude = (
        1 if basis.bounded else jnp.abs(checked.mean) + jnp.sqrt((coordinates**2).sum(1) / n)
    )
    status = update_status(
        checked.status,
        (solution.is_collinear, SiteStatus.COLLINEAR),
        (~(scale > MIN_RELATIVE_STD * magnitude), SiteStatus.CONSTANT),
    )

    # A failed site continues with placeholder data, so that it cannot delay its block's loops.
    is_ok = status == SiteStatus.OK.value
    scale = jnp.where(is_ok, scale, 1)
    placeholder = np.resize(np.array([1, -1], values.dtype), (1, n))
    observed = checked.observed
    return InitialFit(
        mean=checked.mean,
        coordinates=coordinates,
        residuals=jnp.where(is_ok[:, None], residuals * (1 / scale)[:, None], placeholder),
        observed=jnp.where(is_ok[:, None], observed, 1) if basis.allow_missing else observed,
        residual_df=jnp.where(is_ok, residual_df, n - p),
        scale=scale,
        status=status,
    )


def _solve_with_missing(
    projection: Float[Array, "sites p"], observed: Float[Array, "sites n"], basis: WhitenedBasis
) -> _MaskedSolution:
    """Solve least squares on the observed samples, and test that the contrasts are estimable.

    The normal equations are also solved for a known probe vector. The solver returns the
    minimum-norm solution, so the probe's component along a non-estimable direction is lost.
    """
    probe = np.random.default_rng(0).normal(size=(1, basis.q.shape[1])).astype(observed.dtype)
    probe_image = observed @ (basis.q * (basis.q @ probe.T))
    solutions = solve_conjugate_gradient(
        make_gram_operator(jnp.tile(observed, (2, 1)), basis.q),
        jnp.concatenate([projection, probe_image]),
        *basis.get_solver_limits(_FLOAT32_TOLERANCE),
    )
    coordinates, recovered_probe = jnp.split(solutions, 2)
    probe_errors = jnp.abs((recovered_probe - probe) @ basis.required_contrasts.T)
    return _MaskedSolution(coordinates, (probe_errors > _MAX_PROBE_ERROR).any(1))


def project_mu_to_bounds(
    shift: Float[Array, "sites p"],
    weights: Float[Array, "sites n"],
    initial: InitialFit,
    basis: WhitenedBasis,
) -> Float[Array, "sites p"]:
    """Find the nearest `shift`, in weighted least squares, whose μ lies in [0, 1] (equation 19).

    With the other coefficients profiled out, changing μ by d costs dᵀV⁻¹d, where V is the
    covariance of μ. That leaves a box-constrained problem in k dimensions. It requires float64.
    """

    def solve_normal_equations(row: Float[Array, " p"]) -> Float[Array, "sites p"]:
        right_hand_side = jnp.broadcast_to(row, shift.shape)
        operator = make_gram_operator(weights, basis.q)
        limits = basis.get_solver_limits(FLOAT64_TOLERANCE)
        return solve_conjugate_gradient(operator, right_hand_side, *limits)

    coordinates = initial.coordinates + initial.scale[:, None] * shift
    mu = initial.mean[None] + basis.to_mu @ coordinates.T
    cross_covariance = jax.lax.map(solve_normal_equations, basis.to_mu)
    precision = batched_inverse(jnp.einsum("hp,lsp->hls", basis.to_mu, cross_covariance))
    scale = initial.scale[None]
    mu_change = solve_box_qp(precision, jnp.zeros_like(mu), -mu / scale, (1 - mu) / scale)
    multipliers = batched_matvec(precision, mu_change)
    return shift + jnp.einsum("hsp,hs->sp", cross_covariance, multipliers)


def build_block_estimates(
    initial: InitialFit,
    shift: Float[Array, "sites p"],
    components: VarianceComponents,
    basis: WhitenedBasis,
) -> TcaBlockEstimates:
    """Convert a fit to the units of the data, and compute its log-likelihood.

    `shift` is the change from `initial.coordinates`. It is in units of `initial.scale`.
    """
    observed = initial.observed
    residuals = initial.residuals - shift @ basis.q.T
    log_likelihood = compute_log_likelihood(residuals, basis.compute_variance(components), observed)
    # Add the Jacobians of whitening and scaling, and remove the offset of `compute_log_likelihood`.
    log_likelihood += observed @ jnp.log(basis.whitening)
    log_likelihood -= observed.sum(1) * (jnp.log(initial.scale) + (jnp.log(2 * jnp.pi) + 1) / 2)
    scale = initial.scale[:, None]
    specific_variance, common_sigma = components.variances[:-1], components.common_sigma
    if common_sigma is None:
        common_sigma = jnp.zeros_like(specific_variance)
    return TcaBlockEstimates(
        mean=initial.mean,
        coordinates=initial.coordinates + scale * shift,
        sigma=scale * jnp.sqrt(specific_variance + common_sigma**2).T,
        common_sigma=scale * common_sigma.T,
        scale=initial.scale,
        log_likelihood=log_likelihood,
        status=update_status(
            initial.status, (~jnp.isfinite(log_likelihood), SiteStatus.NOT_CONVERGED)
        ),
    )
