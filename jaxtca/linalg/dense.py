"""Orthonormal bases, projections and eigenpairs of dense matrices on the host."""

import numpy as np
import scipy.linalg
from jaxtyping import Float

from jaxtca.linalg import Leaf
from jaxtca.resources import limit_blas_threads

# Relative singular values below this are treated as zero. It is about the rounding error that a
# float32 fit accumulates.
_RANK_TOLERANCE = 1e-5


def orthonormalize_columns(columns: Float[np.ndarray, "*batch n p"]) -> np.ndarray:
    """Return Q of the QR decomposition of linearly independent `columns`.

    The first j columns of Q span the first j of `columns`. Where the rank is unknown, use
    `compute_orthonormal_basis`.
    """
    return np.linalg.qr(columns).Q


def orthonormalize_design(design: Float[np.ndarray, "n p"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the orthonormal Q and the triangular T for which `design @ T = Q`.

    Coordinates b on Q correspond to the coefficients T b of `design`, which must have full rank.
    The first j columns of Q span the first j of `design`.
    """
    q, r_factor = np.linalg.qr(design)
    return q, np.linalg.inv(r_factor)


def compute_orthonormal_basis(columns: Float[np.ndarray, "n p"]) -> Float[np.ndarray, "n rank"]:
    """Return a float64 orthonormal basis of the span of `columns`, which may be rank-deficient.

    The columns are normalised first, so the rank does not depend on their units.
    """
    with limit_blas_threads():
        return scipy.linalg.orth(normalize_rows(columns.T.astype(float)).T, rcond=_RANK_TOLERANCE)


def project_out(values: Float[np.ndarray, "n ..."], basis: Float[np.ndarray, "n p"]) -> np.ndarray:
    """Return the least-squares residuals of the columns of `values` on an orthonormal `basis`.

    The result is float32 if `values` is, even for a float64 `basis`.
    """
    if values.dtype == np.float32:
        basis = basis.astype(np.float32, copy=False)
    return values - basis @ (basis.T @ values)


def project_out_of_rows(rows: Float[Leaf, "m n"], basis: Float[Leaf, "n p"]) -> Float[Leaf, "m n"]:
    """Return the least-squares residuals of each of `rows` on an orthonormal `basis`.

    It accepts NumPy and JAX arrays, with their usual type promotion.
    """
    return rows - rows @ basis @ basis.T


def normalize_rows(rows: Float[np.ndarray, "*batch n"]) -> Float[np.ndarray, "*batch n"]:
    """Scale each row to a Euclidean norm of 1. A row of zeros is unchanged."""
    norms = np.sqrt(np.einsum("...j,...j->...", rows, rows))
    return rows / np.where(norms > 0, norms, 1)[..., None]


def compute_smaller_gram(rows: Float[np.ndarray, "m n"]) -> np.ndarray:
    """Return the smaller of R Rᵀ and Rᵀ R. They have the same non-zero eigenvalues."""
    return rows @ rows.T if len(rows) <= rows.shape[1] else rows.T @ rows


def compute_eigenpairs(
    matrix: Float[np.ndarray, "n n"], **subset: tuple[float, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Return eigenvalues, in ascending order, and eigenvectors of a symmetric `matrix`.

    `subset` is `subset_by_index` or `subset_by_value` of `scipy.linalg.eigh`. SciPy bundles its own
    BLAS, which is limited to one thread so that it does not contend with NumPy's.
    """
    with limit_blas_threads():
        return scipy.linalg.eigh(matrix, **subset)
