"""Quality flags for sites whose raw values should be inspected before the result is reported."""

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy.special import ndtri

from jaxtca.association.associate import AssociationResult
from jaxtca.cell_type_calls.findings import (
    find_matrix_rows,
    find_strongest_rows,
    get_bulk_values,
    get_call_columns,
)
from jaxtca.concurrency import map_on_io_threads
from jaxtca.io.matrix import Matrix
from jaxtca.linalg.packed import get_packed_diagonal_indices

MULTIMODAL_FLAG = "gap"
IMPOSSIBLE_EFFECT_FLAG = "impossible effect"
_BOTH_FLAGS = f"{MULTIMODAL_FLAG};{IMPOSSIBLE_EFFECT_FLAG}"
# Indexed by is_multimodal + 2 × has_impossible_effect.
_FLAG_VALUES = np.array([None, MULTIMODAL_FLAG, IMPOSSIBLE_EFFECT_FLAG, _BOTH_FLAGS])

# All hits are checked, and the next strongest sites up to this count. Checking a site costs a
# second read and a sort, so the remaining sites are skipped.
_MIN_CHECKED_SITES = 10_000
# The threshold of gaphunter (Andrews et al. 2016).
_MIN_MODE_SEPARATION = 0.05
# Fewer samples are outliers rather than a mode, and the association test is robust to outliers.
_MIN_MODE_SIZE = 5
_CHUNK_VALUE_COUNT = 1 << 21


def flag_sites(result: AssociationResult, matrix: Matrix, cell_types: list[str]) -> pd.Series:
    """Compute the `flag` column for the hits and the strongest other sites.

    Args:
        result: The tests, whose table already has the hits and the calls.
        matrix: The betas of the samples that were tested.
        cell_types: The names of the cell types.

    Returns:
        Each site's flags, separated by ";". The value is missing if there are none.
    """
    table = result.table
    rows = np.sort(find_strongest_rows(table, max(int(table["hit"].sum()), _MIN_CHECKED_SITES)))
    phenotype = result.hypothesis.phenotype.to_numpy()
    levels = list(map(str, result.hypothesis.phenotype.columns))
    bulk_effects = get_bulk_values(table, rows, "effect", levels)
    matrix_rows = find_matrix_rows(matrix, table, rows)

    def find_multimodal_sites(chunk: slice) -> np.ndarray:
        values = matrix.read(matrix_rows[chunk])
        mask = is_multimodal(values)
        # Modes that the phenotype's effect explains are a true association, not an artefact.
        mask[mask] = is_multimodal(values[mask] - bulk_effects[chunk][mask] @ phenotype.T)
        return mask

    chunk_size = max(_CHUNK_VALUE_COUNT // len(phenotype), 1)
    chunks = [slice(start, start + chunk_size) for start in range(0, len(rows), chunk_size)]
    chunk_masks = map_on_io_threads(find_multimodal_sites, chunks)
    multimodal_mask = np.concatenate([np.zeros(0, bool), *chunk_masks])

    estimates = result.effects.estimate[rows]
    diagonal = get_packed_diagonal_indices(len(cell_types) * len(levels))
    variances = result.effects.packed_covariance[rows][:, diagonal]
    impossible_mask = has_impossible_effect(
        estimates,
        np.sqrt(variances).reshape(estimates.shape),
        np.ptp(phenotype, axis=0),
        table[get_call_columns(cell_types)].to_numpy()[rows],
    )
    flags = pd.Series(_FLAG_VALUES[multimodal_mask + 2 * impossible_mask], rows, str)
    return flags.reindex(range(len(table))).set_axis(table.index)


def has_multimodal_flag(flags: pd.Series) -> pd.Series:
    """Return whether each value of a `flag` column includes `MULTIMODAL_FLAG`."""
    return flags.astype(str).str.startswith(MULTIMODAL_FLAG, na=False)


def is_multimodal(values: Float[np.ndarray, "sites n"]) -> Bool[np.ndarray, " sites"]:
    """Return whether each site's values form separate modes, as they do under a SNP.

    Two consecutive sorted values separate modes if they differ by at least 0.05, and by more than
    three times the range of the five values on either side. For uniformly scattered values, the
    probability of such a spacing is at most (1 + 3/2)⁻⁸, which is below 1 / 1,500.
    """
    ordered = np.sort(values, axis=1)  # NaN sorts last, and fails every comparison
    lag = _MIN_MODE_SIZE - 1
    ranges = ordered[:, lag:] - ordered[:, :-lag]
    spacings = ordered[:, _MIN_MODE_SIZE:-lag] - ordered[:, lag:-_MIN_MODE_SIZE]
    adjacent_ranges = np.maximum(ranges[:, :-_MIN_MODE_SIZE], ranges[:, _MIN_MODE_SIZE:])
    return ((spacings >= _MIN_MODE_SEPARATION) & (spacings > 3 * adjacent_ranges)).any(axis=1)


def has_impossible_effect(
    estimates: Float[np.ndarray, "sites types levels"],
    standard_errors: Float[np.ndarray, "sites types levels"],
    phenotype_range: Float[np.ndarray, " levels"],
    is_called: Bool[np.ndarray, "sites types"],
) -> Bool[np.ndarray, " sites"]:
    """Return whether an effect implies a change in beta above 1 over `phenotype_range`.

    The estimate for a rare cell type is often that large by chance. The effect must therefore also
    be called, or differ from zero at the 5% level, Bonferroni-corrected over the site's effects.
    """
    critical_z = -ndtri(0.025 / (estimates.shape[1] * estimates.shape[2]))
    is_significant = is_called[:, :, None] | (np.abs(estimates) > critical_z * standard_errors)
    return (is_significant & (np.abs(estimates) * phenotype_range > 1)).any(axis=(1, 2))
