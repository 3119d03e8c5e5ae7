"""Groups of coefficients that share a prior: the γ of each cell covariate, and μ.

The groups are shrunk in that order. After each, the remaining coefficients are refitted given it,
which in an orthonormal basis is one matrix product. δ is never shrunk.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from jaxtca.linalg import Leaf
from jaxtca.linalg.dense import project_out_of_rows
from jaxtca.tca.factor_bias import MAX_FACTORS, FactorBias, estimate_factor_bias
from jaxtca.tca.mean_model import WhitenedBasis
from jaxtca.tca.mixture_prior import MixturePrior, NoisyEstimates, fit_mixture_prior

# For γ: the initial ratio of the prior variance that is common to all cell types to the
# type-specific one. For μ, the common part is the site's mean, whose variance is observed.
_INITIAL_COMMON_VARIANCE_RATIO = 10


class UnshrunkEstimates(NamedTuple):
    """The sites' estimates before a group is shrunk.

    Attributes:
        coordinates: With the preceding groups already shrunk.
        mean: The mean of the site's values.
        scale: The standard deviation of its residuals.
        error_variance: The variance of the errors of the group's estimates.
        loadings: On the latent factors, in units of `scale`.
        residual_df: The residual degrees of freedom.
    """

    coordinates: Float[Leaf, "p sites"]
    mean: Float[Leaf, " sites"]
    scale: Float[Leaf, " sites"]
    error_variance: Float[Leaf, " sites"]
    loadings: Float[Leaf, "factors sites"]
    residual_df: Float[Leaf, " sites"]


class CoefficientGroup(eqx.Module):
    """Coefficients that share a prior. A group of fewer than k is padded with zeros.

    Attributes:
        to_estimates: Maps coordinates to the group's estimates, which are whitened so that their
            errors are independent with equal variance. The first is the least precise contrast.
        mean_slopes: The change in the estimates per unit of the site's mean minus `grand_mean`.
        grand_mean: The average of the sites' means.
        to_coordinates: Maps a change in the estimates back to coordinates.
        fixed_directions: The `to_coordinates` of the preceding groups, padded with zeros.
        factor_bias: The bias that the latent factors add to the estimates.
        prior: The distribution of the true values across sites.
    """

    to_estimates: Float[Leaf, "k p"]
    mean_slopes: Float[Leaf, "k 1"]
    grand_mean: Float[Leaf, ""]
    to_coordinates: Float[Leaf, "p k"]
    fixed_directions: Float[Leaf, "p fixed"]
    factor_bias: FactorBias
    prior: MixturePrior

    def compute_bias(self, sites: UnshrunkEstimates) -> Float[Leaf, "k sites"]:
        return sites.scale[None] * (self.factor_bias.slopes @ sites.loadings)

    def compute_debiased_estimates(self, sites: UnshrunkEstimates) -> NoisyEstimates:
        """Subtract the factor bias from the estimates, and reduce their error variance to match.

        A factor with the loading l accounts for the proportion l² / residual_df of that variance.
        Of that l², 1 is expected by chance and remains, and estimating l adds another 1.
        """
        z = self.to_estimates @ sites.coordinates
        z += self.mean_slopes * (sites.mean - self.grand_mean)[None]
        removed = self.factor_bias.removed_proportions @ (sites.loadings**2 - 2) / sites.residual_df
        return NoisyEstimates(
            z - self.compute_bias(sites), sites.error_variance * (1 - removed), sites.scale
        )

    def compute_update(self, sites: UnshrunkEstimates) -> Float[Leaf, "p sites"]:
        """Compute the change in the coordinates that sets this group to its posterior mean."""
        shrinkage = self.prior.compute_shrinkage(self.compute_debiased_estimates(sites))
        return self.to_coordinates @ (shrinkage - self.compute_bias(sites))


def build_coefficient_groups(
    group_maps: Sequence[np.ndarray], basis: WhitenedBasis
) -> list[CoefficientGroup]:
    """Create groups with default priors, from the matrices of `CoefficientMaps.groups`."""
    k, p = basis.to_mu.shape
    fixed_directions = np.zeros((p, k * len(group_maps)))
    no_bias = FactorBias(np.zeros((k, MAX_FACTORS)), np.zeros(MAX_FACTORS))
    groups = []
    for index, to_group in enumerate(group_maps):
        conditional_map = project_out_of_rows(to_group, fixed_directions)
        directions, standard_errors, _ = np.linalg.svd(conditional_map, full_matrices=False)
        size = len(standard_errors)
        whitening = np.pad((directions / standard_errors).T, ((0, k - size), (0, 0)))
        to_estimates = whitening @ to_group
        common_ratio = 0 if index == len(group_maps) - 1 else _INITIAL_COMMON_VARIANCE_RATIO
        covariance = whitening @ (np.eye(size) + common_ratio) @ whitening.T
        group = CoefficientGroup(
            to_estimates=to_estimates,
            mean_slopes=to_estimates @ basis.q.T @ basis.whitening[:, None],
            grand_mean=np.zeros(()),
            to_coordinates=(whitening @ conditional_map).T,
            fixed_directions=fixed_directions.copy(),
            factor_bias=no_bias,
            prior=MixturePrior.with_equal_weights(covariance),
        )
        groups.append(group)
        fixed_directions[:, k * index : k * (index + 1)] = group.to_coordinates
    return groups


def estimate_group_prior(
    group: CoefficientGroup, sites: UnshrunkEstimates, residual_df: int, is_mu: bool
) -> CoefficientGroup:
    """Estimate the group's factor bias and prior. `residual_df` is that of a complete site."""
    group = replace(group, grand_mean=np.asarray(sites.mean.mean()))
    z = group.compute_debiased_estimates(sites).z
    bias = estimate_factor_bias(z, sites.error_variance, sites.scale * sites.loadings, residual_df)
    group = replace(group, factor_bias=bias)
    base_covariance = group.prior.compute_covariances()[0]
    site_means = group.mean_slopes * (sites.mean - group.grand_mean) if is_mu else None
    prior = fit_mixture_prior(group.compute_debiased_estimates(sites), base_covariance, site_means)
    return replace(group, prior=prior)


def stack_groups(groups: Sequence[CoefficientGroup]) -> CoefficientGroup:
    """Stack the groups' arrays along a new first axis, for `jax.lax.scan`."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *groups)
