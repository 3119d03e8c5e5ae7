"""The screen's block function: adjusts, bins and samples a block of sites."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Key, UInt32

from jaxtca.screening.adjustment import LocationScaleDesign, adjust_values
from jaxtca.screening.bins import bin_values
from jaxtca.screening.data import Data, compute_normal_log_density, compute_scaled_densities
from jaxtca.screening.design_effects import (
    ClusterContrastOverlap,
    compute_cluster_design_effect,
    compute_confounding_design_effect,
)
from jaxtca.screening.marginal_likelihood import ImportanceSums, run_chains
from jaxtca.stats.status import SiteStatus, check_sites, update_status

# bench/screening/random_generators.py compares `jax.random`'s implementations. Philox is slightly
# faster, but JAX 0.11 cannot compile it for several devices. Unlike those of `rbg`, Threefry's
# draws depend neither on the device nor on the other keys under `vmap`.
KEY_IMPLEMENTATION = "threefry2x32"


class ScreenInputs(NamedTuple):
    """The inputs that all sites share. The first five are the attributes of `Kernels`.

    Attributes:
        bin_edges: The edges of the bins.
        group_codes: Each sample's group, numbered from 0.
        group_sizes: The number of samples in each group.
        labellings: `group_codes`, or permutations of it. Each site's key selects one.
        adjustment: The design for covariates and fractions, if there are any.
        cluster_overlaps: The clusterings whose design effects weight the likelihood.
        sweep_count: The length of each chain.
    """

    mean: Float[np.ndarray, " kernels"]
    sd: Float[np.ndarray, " kernels"]
    log_peak: Float[np.ndarray, " kernels"]
    alpha: Float[np.ndarray, " kernels"]
    bounded: bool
    bin_edges: Float[np.ndarray, " edges"]
    group_codes: Int[np.ndarray, " samples"]
    group_sizes: Int[np.ndarray, " groups"]
    labellings: Int[np.ndarray, "labellings samples"]
    adjustment: LocationScaleDesign | None
    cluster_overlaps: tuple[ClusterContrastOverlap, ...]
    sweep_count: Int[np.ndarray, ""]


class SiteRandomStreams(NamedTuple):
    """Each site's key data, from its ID, and an index that differs between its chains."""

    keys: UInt32[np.ndarray, "sites 2"]
    chain_index: Int[np.ndarray, " sites"]

    def derive_chain_keys(self) -> Key[Array, " sites"]:
        """Derive the JAX key of each site's chain."""
        site_keys = jax.random.wrap_key_data(jnp.asarray(self.keys), impl=KEY_IMPLEMENTATION)
        return jax.vmap(jax.random.fold_in)(site_keys, jnp.asarray(self.chain_index))


class SiteDescriptives(NamedTuple):
    """The status and descriptive statistics of the values that are screened."""

    status: Int[Array | np.ndarray, " sites"]
    observed_count: Int[Array, " sites"]
    mean: Float[Array, "sites groups"]
    sd: Float[Array, "sites groups"]
    design_effect: Float[Array, " sites"]


class PreparedScreenBlock(NamedTuple):
    """The sampler's input for a block, and the block's descriptive statistics."""

    data: Data
    descriptives: SiteDescriptives


class ScreenBlockResult(NamedTuple):
    """The sampler's sums for a block, and the block's descriptive statistics."""

    sums: ImportanceSums
    descriptives: SiteDescriptives


class _GroupMoments(NamedTuple):
    observed_count: Float[Array, "sites groups"]
    mean: Float[Array, "sites groups"]
    sd: Float[Array, "sites groups"]


def screen_block(
    values: Float[Array, "sites samples"], inputs: ScreenInputs, streams: SiteRandomStreams
) -> ScreenBlockResult:
    """Compute the sums for each site's marginal likelihoods, over `inputs.sweep_count` sweeps."""
    data, descriptives = prepare_screen_block(values, inputs, streams)
    keys = streams.derive_chain_keys()
    return ScreenBlockResult(run_chains(keys, data, jnp.asarray(inputs.sweep_count)), descriptives)


def prepare_screen_block(
    values: Float[Array, "sites samples"], inputs: ScreenInputs, streams: SiteRandomStreams
) -> PreparedScreenBlock:
    """Validate, adjust, summarise and bin the values."""
    # A constant site is valid here: its Bayes factor is well defined.
    out_of_range = check_sites(values, 0, inputs.bounded).status == SiteStatus.OUT_OF_RANGE.value
    observed_count = (~jnp.isnan(values)).sum(1, dtype=jnp.int32)
    values = jnp.where(out_of_range[:, None], jnp.nan, values)
    values = jnp.clip(values, 0, 1) if inputs.bounded else values
    group_count = len(inputs.group_sizes)
    mean_shift = jnp.zeros((len(values), group_count))
    groups = jnp.asarray(inputs.group_codes)
    if inputs.adjustment is not None:
        values, regression_means = adjust_values(values, groups, inputs.adjustment)
        screened_means = _compute_group_moments(values, groups[None], group_count).mean
        mean_shift = regression_means - screened_means

    labelling_index = streams.keys[:, 0] % len(inputs.labellings)
    labels = jnp.asarray(inputs.labellings, jnp.int32)[labelling_index]
    moments = _compute_group_moments(values, labels, group_count)
    residuals = values - jnp.take_along_axis(moments.mean, labels, axis=1)
    design_effect = compute_cluster_design_effect(residuals, inputs.cluster_overlaps)
    if inputs.adjustment is not None:
        log_density = _compute_log_densities(values, inputs)
        best_kernel = jnp.where(jnp.isnan(values), -1, log_density.argmax(0))
        is_in_kernel = jax.nn.one_hot(best_kernel, len(inputs.alpha), axis=1, dtype=bool)
        design_effect *= compute_confounding_design_effect(is_in_kernel, inputs.adjustment)
    status = update_status(
        SiteStatus.OK.value,
        (out_of_range, SiteStatus.OUT_OF_RANGE),
        ((moments.observed_count > 0).sum(1) < 2, SiteStatus.TOO_FEW_SAMPLES),
    )
    # The regression's means apply only to the unpermuted labels.
    is_unpermuted = (labels == groups[None]).all(1, keepdims=True)
    mean = moments.mean + jnp.where(is_unpermuted, mean_shift, 0)

    binned = bin_values(values, labels, group_count, jnp.asarray(inputs.bin_edges))
    likelihood = compute_scaled_densities(_compute_log_densities(binned.nodes, inputs))
    data = Data(likelihood, binned.counts / design_effect[None, None], jnp.asarray(inputs.alpha))
    descriptives = SiteDescriptives(status, observed_count, mean, moments.sd, design_effect)
    return PreparedScreenBlock(data, descriptives)


def _compute_log_densities(x: Array, inputs: ScreenInputs) -> Float[Array, "kernels ..."]:
    return jax.vmap(compute_normal_log_density, (None, 0, 0, 0))(
        x, *map(jnp.asarray, (inputs.mean, inputs.sd, inputs.log_peak))
    )


def _compute_group_moments(
    values: Array, labels: Int[Array, "#sites samples"], group_count: int
) -> _GroupMoments:
    """Compute each group's size, mean and sd. They are NaN for a group with too few values."""
    observed = ~jnp.isnan(values)[:, None]
    is_member = jax.nn.one_hot(labels, group_count, axis=1, dtype=bool) & observed
    count = is_member.sum(2).astype(values.dtype)
    mean = jnp.where(is_member, values[:, None], 0).sum(2) / count
    sum_squares = jnp.where(is_member, (values[:, None] - mean[:, :, None]) ** 2, 0).sum(2)
    return _GroupMoments(count, mean, jnp.sqrt(sum_squares / jnp.maximum(count - 1, 0)))
