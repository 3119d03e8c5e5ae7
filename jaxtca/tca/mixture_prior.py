"""A Gaussian mixture prior for a group of coefficients, estimated across sites.

Each site gives an estimate z ~ N(θ, error_variance · I) of its own θ. The mixture from which θ is
drawn is fitted by EM (extreme deconvolution; Bovy, Hogg and Roweis 2011), with a mean and a
covariance for each component. Variable sites tend to have larger effects, so the mixture weights
depend on the site's residual standard deviation, by interpolation between a few knots.
"""

from typing import NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Float

from jaxtca.linalg import Leaf

# The variances span about six orders of magnitude, from a tenth of the error variance to ten times
# the signal variance, with two components for each.
_COMPONENT_COUNT = 12
_KNOT_COUNT = 4
_EM_ITERATIONS = 25
# Components that start with the variance of the sites' means have less to learn, and further
# iterations do not reduce the tensor's error.
_EM_ITERATIONS_GIVEN_MEANS = 12
# Pseudo-observations that regularise each component towards its initial value, which therefore
# serves as the prior when there are few sites.
_PSEUDO_SITES = 2


class NoisyEstimates(NamedTuple):
    """The estimates z, the variance of their errors, and the site's residual standard deviation."""

    z: Float[Leaf, "d sites"]
    error_variance: Float[Leaf, " sites"]
    scale: Float[Leaf, " sites"]


class MixturePosterior(NamedTuple):
    """A mixture, conditioned on each site's estimates.

    Attributes:
        responsibilities: The posterior probability of each component.
        deviation: z minus the component's mean, along the component's eigenvectors.
        precision: 1 / (the component's eigenvalue + the error variance), along the same.
    """

    responsibilities: Float[Leaf, "c sites"]
    deviation: Float[Leaf, "c d sites"]
    precision: Float[Leaf, "c d sites"]


class MixturePrior(eqx.Module):
    """A mixture of c normal distributions in d dimensions.

    The methods accept NumPy or JAX arrays, because running EM on a site subsample in NumPy takes
    less time than compiling it.

    Attributes:
        weights: The mixture weights at each knot.
        knots: Evenly spaced values of the logarithm of a site's `scale`.
        means: The mean of each component.
        eigenvectors, eigenvalues: Component c has the covariance
            `eigenvectors[c].T @ diag(eigenvalues[c]) @ eigenvectors[c]`.
    """

    weights: Float[Leaf, "c knots"]
    knots: Float[Leaf, " knots"]
    means: Float[Leaf, "c d"]
    eigenvectors: Float[Leaf, "c d d"]
    eigenvalues: Float[Leaf, "c d"]

    @classmethod
    def from_covariances(
        cls, weights: np.ndarray, knots: np.ndarray, means: np.ndarray, covariances: np.ndarray
    ) -> Self:
        """Normalise `weights` at each knot, and diagonalise `covariances`."""
        eigenvalues, eigenvectors = np.linalg.eigh(covariances)
        weights = weights / weights.sum(0)
        return cls(weights, knots, means, eigenvectors.mT, np.maximum(eigenvalues, 0))

    @classmethod
    def with_equal_weights(cls, covariances: np.ndarray, knots: np.ndarray | None = None) -> Self:
        """Create components with mean zero, from one covariance or from one for each."""
        d = covariances.shape[-1]
        return cls.from_covariances(
            np.ones((_COMPONENT_COUNT, _KNOT_COUNT)),
            np.arange(_KNOT_COUNT, dtype=float) if knots is None else knots,
            np.zeros((_COMPONENT_COUNT, d)),
            np.broadcast_to(covariances, (_COMPONENT_COUNT, d, d)),
        )

    def compute_covariances(self) -> Float[Leaf, "c d d"]:
        return self.eigenvectors.mT @ (self.eigenvalues[:, :, None] * self.eigenvectors)

    def compute_knot_weights(self, scale: Float[Leaf, " sites"]) -> Float[Leaf, "knots sites"]:
        """Compute the weight of each knot in a linear interpolation at log `scale`."""
        xp = scale.__array_namespace__()
        log_scale = xp.clip(xp.log(scale), self.knots[0], self.knots[-1])
        spacing = self.knots[1] - self.knots[0]
        return xp.maximum(1 - abs(log_scale[None] - self.knots[:, None]) / spacing, 0)

    def compute_posterior(self, estimates: NoisyEstimates) -> MixturePosterior:
        z, error_variance, scale = estimates
        xp = z.__array_namespace__()
        deviation = self.eigenvectors @ z[None] - self.eigenvectors @ self.means[:, :, None]
        precision = 1 / (self.eigenvalues[:, :, None] + error_variance[None, None])
        log_density = (xp.log(precision) - deviation**2 * precision).sum(1) / 2
        density = xp.exp(log_density - log_density.max(0, keepdims=True))
        joint = (self.weights @ self.compute_knot_weights(scale)) * density
        return MixturePosterior(joint / joint.sum(0, keepdims=True), deviation, precision)

    def compute_shrinkage(self, estimates: NoisyEstimates) -> Float[Leaf, "d sites"]:
        """Compute the posterior mean of θ minus z.

        With s the error variance and r_c the responsibilities, it is
        −s Σ_c r_c (V_c + s I)⁻¹(z − m_c).
        """
        d, site_count = estimates.z.shape
        responsibilities, deviation, precision = self.compute_posterior(estimates)
        scores = (responsibilities[:, None] * deviation * precision).reshape(-1, site_count)
        return -estimates.error_variance[None] * (self.eigenvectors.reshape(-1, d).T @ scores)


def fit_mixture_prior(
    estimates: NoisyEstimates, base_covariance: np.ndarray, site_means: np.ndarray | None = None
) -> MixturePrior:
    """Run EM from multiples of `base_covariance`, from below the errors to above the signal.

    Args:
        estimates: Those of the site subsample.
        base_covariance: The shape of the initial components.
        site_means: For μ, d × sites: the part of z that is due to the sites' means. It varies as
            much where the cell types agree as where they differ, so every component starts with
            its covariance.
    """
    z, error_variance, scale = estimates
    iteration_count = _EM_ITERATIONS if site_means is None else _EM_ITERATIONS_GIVEN_MEANS
    site_means = np.zeros_like(z) if site_means is None else site_means
    min_multiple = 0.1 * np.quantile(error_variance, 0.1) / np.linalg.eigvalsh(base_covariance)[-1]
    signal_variance = np.quantile(((z - site_means) ** 2).sum(0) + error_variance, 0.99)
    max_multiple = 10 * signal_variance / np.trace(base_covariance)
    multiples = np.geomspace(min_multiple, max_multiple, _COMPONENT_COUNT)
    initial_covariances = multiples[:, None, None] * base_covariance
    initial_covariances += site_means @ site_means.T / len(scale)
    # The knots span at least a factor of 2, since scales that differ by less are equivalent.
    low, high = np.quantile(np.log(scale), [0.05, 0.95])
    knots = np.linspace(low, max(high, low + np.log(2)), _KNOT_COUNT)
    mixture = MixturePrior.with_equal_weights(initial_covariances, knots)
    for _ in range(iteration_count):
        mixture = _apply_em_step(mixture, estimates, initial_covariances)
    return mixture


def _apply_em_step(
    mixture: MixturePrior, estimates: NoisyEstimates, initial_covariances: np.ndarray
) -> MixturePrior:
    """Run one EM iteration. The pseudo-observations have mean zero and `initial_covariances`."""
    z, error_variance, scale = estimates
    responsibilities, deviation, precision = mixture.compute_posterior(estimates)
    # Along a component's eigenvectors, the posterior of θ − mean is
    # N(reliability · deviation, reliability · error_variance).
    reliability = mixture.eigenvalues[:, :, None] * precision
    posterior_offset = reliability * deviation
    weighted_offset = responsibilities[:, None] * posterior_offset
    scatter = weighted_offset @ posterior_offset.mT
    scatter += np.eye(len(z)) * (reliability @ (responsibilities * error_variance)[:, :, None])

    from_eigenbasis = mixture.eigenvectors.mT
    means = mixture.means
    offset_sum = (from_eigenbasis @ weighted_offset.sum(2, keepdims=True))[:, :, 0]
    offset_sum -= _PSEUDO_SITES * means
    scatter = from_eigenbasis @ scatter @ mixture.eigenvectors
    scatter += _PSEUDO_SITES * (initial_covariances + means[:, :, None] * means[:, None])
    counts = responsibilities.sum(1) + _PSEUDO_SITES
    mean_update = offset_sum / counts[:, None]
    covariances = scatter / counts[:, None, None] - mean_update[:, :, None] * mean_update[:, None]

    # Each responsibility is divided among the knots, in proportion to their part in its weight.
    knot_weights = mixture.compute_knot_weights(scale)
    site_weights = mixture.weights @ knot_weights
    knot_counts = mixture.weights * ((responsibilities / site_weights) @ knot_weights.T)
    return MixturePrior.from_covariances(
        knot_counts + _PSEUDO_SITES / _KNOT_COUNT, mixture.knots, means + mean_update, covariances
    )
