"""The orthonormal basis Z of the columns whose effects are tested."""

import numpy as np
from jaxtyping import Float


def build_tested_basis(
    residual_columns: Float[np.ndarray, "*batch n m"], bulk_count: int
) -> Float[np.ndarray, "*batch n m"]:
    """Orthonormalise the first `bulk_count` columns, and then the contrasts given those.

    `residual_columns` must be orthogonal to the nuisance columns. Löwdin's basis X (XᵀX)^(−1/2) is
    the orthonormal basis closest to X, so each column still represents its contrast, and the result
    does not depend on the order of the cell types or the levels.
    """
    bulk = _orthonormalize_symmetrically(residual_columns[..., :bulk_count])
    contrasts = residual_columns[..., bulk_count:]
    contrasts = _orthonormalize_symmetrically(contrasts - bulk @ (bulk.mT @ contrasts))
    return np.concatenate([bulk, contrasts], axis=-1)


def _orthonormalize_symmetrically(columns: np.ndarray) -> np.ndarray:
    eigenvalues, eigenvectors = np.linalg.eigh(columns.mT @ columns)
    # A permutation may leave no case with a rare cell type. The floor drops that direction.
    floor = np.finfo(columns.dtype).eps * eigenvalues[..., -1:]
    scaled = eigenvectors / np.sqrt(np.maximum(eigenvalues, floor))[..., None, :]
    return columns @ (scaled @ eigenvectors.mT)
