"""Packed storage of symmetric matrices: the upper triangle, row by row.

Packed arrays have sites on the first axis, as results do. Full matrices have sites on the last
axis, as in `batched`. The functions accept NumPy and JAX arrays.
"""

import numpy as np
from jaxtyping import Float, Int

from jaxtca.linalg import Leaf


def get_pair_indices(size: int) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Return the row and the column of each packed element of a `size` × `size` matrix."""
    rows, columns = np.triu_indices(size)
    return rows, columns


def get_packed_indices(size: int) -> Int[np.ndarray, "size size"]:
    """Return the packed index of each element of a symmetric `size` × `size` matrix."""
    rows, columns = get_pair_indices(size)
    indices = np.empty((size, size), np.int32)
    indices[rows, columns] = np.arange(len(rows))
    indices[columns, rows] = np.arange(len(rows))
    return indices


def get_packed_diagonal_indices(size: int) -> Int[np.ndarray, " size"]:
    """Return the packed indices of the diagonal of a `size` × `size` matrix."""
    return get_packed_indices(size).diagonal()


def pack_symmetric(matrix: Float[Leaf, "m m sites"]) -> Float[Leaf, "sites pairs"]:
    """Extract the upper triangle of each site's matrix."""
    return matrix[get_pair_indices(len(matrix))].T


def unpack_symmetric(packed: Float[Leaf, "sites pairs"], size: int) -> Float[Leaf, "m m sites"]:
    """Rebuild each site's `size` × `size` matrix. This is the inverse of `pack_symmetric`."""
    return packed.T[get_packed_indices(size)]
