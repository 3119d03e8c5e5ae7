"""Site statuses, and the checks that assign them inside a block function.

The functions use the array namespace of their arguments, so that host code can import `SiteStatus`
without importing JAX.
"""

from enum import IntEnum
from typing import NamedTuple

from jaxtyping import Bool, Float, Int

from jaxtca.linalg import Leaf
from jaxtca.stats.beta_range import MAX_BETA, MIN_BETA

# A standard deviation below this proportion of the data's magnitude is rounding error: float32 has
# seven significant digits, and files often have six.
MIN_RELATIVE_STD = 1e-5
# The approximate range of a few hundred normal values, in standard deviations.
_RANGE_IN_SDS = 5
# Sums of squares of larger values could overflow float32, whose maximum is 3e38.
MAX_MAGNITUDE = 1e15


class SiteStatus(IntEnum):
    """Why a site has no result. Result tables show the names in lower case."""

    OK = 0
    OUT_OF_RANGE = 1
    TOO_FEW_SAMPLES = 2
    CONSTANT = 3
    COLLINEAR = 4
    NOT_CONVERGED = 5


class CheckedSites(NamedTuple):
    """A block of sites, validated and centred for fitting.

    Attributes:
        centered: The values minus the site's mean. Zero where a value is missing, and throughout a
            site whose status is not OK, so that it cannot delay the convergence of its block.
        observed: 1 for an observed value and 0 for a missing one. A single row, to be broadcast,
            if `allow_missing` was false.
        mean: The mean of the observed values.
        status: `SiteStatus` codes.
    """

    centered: Float[Leaf, "sites n"]
    observed: Float[Leaf, "#sites n"]
    mean: Float[Leaf, " sites"]
    status: Int[Leaf, " sites"]


def update_status(
    status: Int[Leaf, " sites"] | int, *failures: tuple[Bool[Leaf, " sites"], SiteStatus]
) -> Int[Leaf, " sites"]:
    """Assign the status of the first of `failures` whose mask is true, where `status` is OK."""
    xp = failures[0][0].__array_namespace__()
    for mask, failure in failures:
        status = xp.where((status == SiteStatus.OK.value) & mask, failure.value, status)
    return xp.asarray(status, dtype=xp.int8)


def check_sites(
    values: Float[Leaf, "sites n"],
    min_sample_count: int | Leaf,
    bounded: bool,
    allow_missing: bool = True,
) -> CheckedSites:
    """Centre each site, and assign it the status OK, OUT_OF_RANGE, TOO_FEW_SAMPLES or CONSTANT.

    Args:
        values: NaN where missing.
        min_sample_count: The number of observed values that a site needs.
        bounded: Whether the values must be betas.
        allow_missing: If false, the program compiles and runs faster, but a site with a missing
            value gets OUT_OF_RANGE and a NaN mean, and the caller must rerun it.
    """
    xp = values.__array_namespace__()
    is_observed = ~xp.isnan(values) if allow_missing else xp.ones((1, values.shape[1]), bool)
    observed = is_observed.astype(values.dtype)
    sample_count = observed.sum(1)
    mean = xp.where(is_observed, values, 0).sum(1) / xp.maximum(sample_count, 1)
    centered = xp.where(is_observed, values - mean[:, None], 0)
    min_deviation = centered.min(1)
    max_deviation = centered.max(1)
    if bounded:
        in_range = (mean + min_deviation >= MIN_BETA) & (mean + max_deviation <= MAX_BETA)
        min_std = MIN_RELATIVE_STD
    else:
        magnitude = xp.maximum(xp.abs(mean + min_deviation), xp.abs(mean + max_deviation))
        in_range = magnitude <= MAX_MAGNITUDE
        min_std = MIN_RELATIVE_STD * magnitude
    status = update_status(
        SiteStatus.OK.value,
        (~in_range, SiteStatus.OUT_OF_RANGE),
        (sample_count < min_sample_count, SiteStatus.TOO_FEW_SAMPLES),
        (max_deviation - min_deviation <= _RANGE_IN_SDS * min_std, SiteStatus.CONSTANT),
    )
    is_ok = (status == SiteStatus.OK.value)[:, None]
    return CheckedSites(xp.where(is_ok, centered, 0), observed, mean, status)
