"""Least-squares regressions of selected pairs, solved in float64 from their cross products."""

from typing import NamedTuple

import numpy as np
from scipy import special

from jaxtca.association.effect_columns import get_effect_columns
from jaxtca.association.effects import CellTypeEffects
from jaxtca.linalg.packed import get_packed_diagonal_indices, get_packed_indices, get_pair_indices
from jaxtca.qtl.cross_products import PairCrossProducts
from jaxtca.qtl.tile_scan import RIDGE_EPSILONS, QTLNullModel

# The tested variable has one design column, so each cell type has one effect.
DOSAGE_LEVELS = ["dosage"]
# The unpacked matrices of all sites would take gigabytes, so pairs are solved in chunks.
_CHUNK_SIZE = 1 << 14


class PairRegressions(NamedTuple):
    """Each pair's estimates and F tests.

    If a variant has too few carriers to identify the cell types' effects, those effects, `p_joint`
    and `p_differ` are NaN.
    """

    effects: CellTypeEffects
    effect_bulk: np.ndarray
    se_bulk: np.ndarray
    p_bulk: np.ndarray
    p_joint: np.ndarray
    p_differ: np.ndarray

    def build_columns(self, cell_types: list[str]) -> dict[str, np.ndarray]:
        """Return the least-squares columns of the site table and of the pairs file."""
        columns = {
            "effect_bulk": self.effect_bulk,
            "se_bulk": self.se_bulk,
            "p_bulk": self.p_bulk,
            "p_joint": self.p_joint,
            "p_differ": self.p_differ,
        }
        effect_columns = get_effect_columns("effect", cell_types, DOSAGE_LEVELS)
        se_columns = get_effect_columns("se", cell_types, DOSAGE_LEVELS)
        for index, packed_index in enumerate(get_packed_diagonal_indices(len(cell_types))):
            columns[effect_columns[index]] = self.effects.estimate[:, index, 0]
            columns[se_columns[index]] = np.sqrt(self.effects.packed_covariance[:, packed_index])
        return columns


def solve_pair_regressions(
    cross_products: PairCrossProducts, null_model: QTLNullModel
) -> PairRegressions:
    """Regress each site on its variant's dosage, and on the dosage times each fraction."""
    chunks = []
    for start in range(0, max(len(cross_products.sample_counts), 1), _CHUNK_SIZE):
        fields = (field[start : start + _CHUNK_SIZE] for field in cross_products)
        chunks.append(_solve_chunk(PairCrossProducts(*fields), null_model))
    effect_chunks, *other_fields = zip(*chunks, strict=True)
    effects = CellTypeEffects(*map(np.concatenate, zip(*effect_chunks, strict=True)))
    return PairRegressions(effects, *map(np.concatenate, other_fields))


@np.errstate(divide="ignore", invalid="ignore")
def _solve_chunk(cross_products: PairCrossProducts, null_model: QTLNullModel) -> PairRegressions:
    """Solve each pair's regression: with A = ZᵀZ and s = Zᵀy, b = A⁻¹s has covariance σ²A⁻¹."""
    r_factor = null_model.fraction_r_factor
    k = len(r_factor)
    products = np.asarray(cross_products.products, float)[:, get_packed_indices(k + 1)]
    total_ss = products[:, 0, 0]
    s = products[:, 0, 1:]
    information = products[:, 1:, 1:]
    df = np.asarray(cross_products.sample_counts, float) - null_model.basis.shape[1]
    epsilon = np.finfo(cross_products.products.dtype).eps
    tolerance = RIDGE_EPSILONS * epsilon * np.asarray(cross_products.unadjusted_trace, float) / k

    bulk_direction = r_factor.sum(1)
    bulk_information = np.einsum("a,pab,b->p", bulk_direction, information, bulk_direction)
    bulk_information[bulk_information <= tolerance * (bulk_direction @ bulk_direction)] = np.nan
    bulk_effect = s @ bulk_direction / bulk_information
    bulk_ss = bulk_effect**2 * bulk_information
    bulk_variance = np.maximum(total_ss - bulk_ss, 0) / (df - 1)

    eigenvalues, eigenvectors = np.linalg.eigh(information)
    eigenvalues[eigenvalues[:, 0] <= tolerance] = np.nan
    to_cell_types = np.linalg.inv(r_factor) @ eigenvectors
    coordinates = np.einsum("pab,pa->pb", eigenvectors, s)
    joint_ss = (coordinates**2 / eigenvalues).sum(1)
    variance = np.maximum(total_ss - joint_ss, 0) / (df - k)
    estimates = np.einsum("pab,pb->pa", to_cell_types, coordinates / eigenvalues)
    covariance = variance[:, None, None] * (to_cell_types / eigenvalues[:, None]) @ to_cell_types.mT
    differ_ss = np.maximum(joint_ss - bulk_ss, 0)

    return PairRegressions(
        effects=CellTypeEffects(estimates[:, :, None], covariance[:, *get_pair_indices(k)]),
        effect_bulk=bulk_effect,
        se_bulk=np.sqrt(bulk_variance / bulk_information),
        p_bulk=special.fdtrc(1, df - 1, bulk_ss / bulk_variance),
        p_joint=special.fdtrc(k, df - k, joint_ss / k / variance),
        p_differ=special.fdtrc(k - 1, df - k, differ_ss / (k - 1) / variance),
    )
