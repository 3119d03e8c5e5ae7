"""Host processing of each chunk of block results, while the device computes the next."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxtca.association.association_block import BlockStatistics
from jaxtca.association.p_values import AssociationPValues, build_nan_mask, calibrate_tests
from jaxtca.association.permutation_null import NullDistributions
from jaxtca.engine import tree
from jaxtca.linalg.packed import get_pair_indices
from jaxtca.stats.status import SiteStatus

# Covariances are stored in float32, which halves their memory, unless the phenotype's units scale
# them by more than this many powers of ten.
_MAX_FLOAT32_LOG10_SCALE = 20


class EffectEstimates(NamedTuple):
    """Effects per unit of the phenotype, and their standard errors."""

    effect: Float[np.ndarray, "sites effects"]
    se: Float[np.ndarray, "sites effects"]


class SiteTestResults(NamedTuple):
    """The final results by site, NaN where the status is not OK. Table columns are contiguous.

    Attributes:
        p_values: The p-values of each test.
        by_type: The effects in each cell type.
        bulk: The effect that is common to all cell types.
        packed_covariance: The upper triangle of the covariance of `by_type`. It has no columns
            unless it was requested.
        observed_count: As in `BlockStatistics`.
        status: A `SiteStatus`.
    """

    p_values: AssociationPValues
    by_type: EffectEstimates
    bulk: EffectEstimates
    packed_covariance: Float[np.ndarray, "sites pairs"]
    observed_count: Int[np.ndarray, " sites"]
    status: Int[np.ndarray, " sites"]


def postprocess_statistics(
    block: BlockStatistics,
    nulls: NullDistributions,
    phenotype_std: Float[np.ndarray, " d"],
    keep_covariance: bool,
) -> SiteTestResults:
    """Compute the p-values, and convert the effects from per `phenotype_std` to per unit."""
    calibrated = calibrate_tests(block, nulls)
    nan_mask = build_nan_mask(block.status)[:, None]

    def convert_to_units(values: np.ndarray) -> np.ndarray:
        converted = np.divide(values, np.resize(phenotype_std, values.shape[1]), order="F")
        converted += nan_mask
        return converted

    se_ratio = calibrated.bulk_se_ratio[:, None]
    bulk_se = block.bulk_se * se_ratio
    # With one tested cell type, its effect is the bulk effect and has the same test.
    se = block.se * se_ratio if nulls.joint.df == nulls.bulk.df else block.se
    covariance = block.packed_covariance[:, :0]
    if keep_covariance:
        covariance = _convert_covariance(block, phenotype_std)
    return SiteTestResults(
        p_values=calibrated.p_values,
        by_type=EffectEstimates(convert_to_units(block.effect), convert_to_units(se)),
        bulk=EffectEstimates(convert_to_units(block.bulk_effect), convert_to_units(bulk_se)),
        packed_covariance=covariance,
        observed_count=block.observed_count.astype(int),
        status=block.status,
    )


def compute_permuted_p_values(
    block: BlockStatistics, nulls: NullDistributions
) -> AssociationPValues:
    """Compute the p-values of statistics whose leading axes are sites × permutations."""
    shape = block.status.shape
    flattened = tree.map(lambda array: array.reshape(-1, *array.shape[2:]), block)
    p_values = calibrate_tests(flattened, nulls).p_values
    return tree.map(lambda array: array.reshape(*shape, *array.shape[1:]), p_values)


def _convert_covariance(block: BlockStatistics, phenotype_std: np.ndarray) -> np.ndarray:
    std = np.resize(phenotype_std, block.effect.shape[1])
    rows, columns = get_pair_indices(len(std))
    scales = 1 / (std[rows] * std[columns])
    is_in_range = np.abs(np.log10(scales)).max() < _MAX_FLOAT32_LOG10_SCALE
    dtype = block.packed_covariance.dtype if is_in_range else float
    covariance = block.packed_covariance * scales.astype(dtype)
    covariance[block.status != SiteStatus.OK] = np.nan
    return covariance
