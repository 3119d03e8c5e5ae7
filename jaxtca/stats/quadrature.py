"""A discrete distribution with few support points that has the moments of a sample."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from numpy.polynomial.legendre import legvander


class Quadrature(NamedTuple):
    """Ascending support points, and their probabilities."""

    nodes: Float[np.ndarray, " nodes"]
    weights: Float[np.ndarray, " nodes"]


def compute_lobatto_quadrature(values: Float[np.ndarray, " n"], node_count: int) -> Quadrature:
    """Compute the Gauss–Lobatto rule of the empirical distribution of non-constant `values`.

    The outer nodes are the minimum and the maximum, and the first 2 `node_count` − 3 moments are
    exact. On [−1, 1], the inner nodes are the Gauss nodes for the weight 1 − x²: the eigenvalues
    of multiplication by x in a basis of orthonormal polynomials (Golub 1973).
    """
    low, half_range = values.min(), np.ptp(values) / 2
    x = (values - low) / half_range - 1
    root_weights = np.sqrt(np.maximum(1 - x**2, 0))
    polynomials = np.linalg.qr(root_weights[:, None] * legvander(x, node_count - 3))[0]
    nodes = np.r_[-1, np.linalg.eigvalsh((polynomials.T * x) @ polynomials), 1]
    moments = legvander(x, node_count - 1).mean(axis=0)
    # Nodes can coincide if there are fewer distinct values than nodes.
    weights = np.linalg.lstsq(legvander(nodes, node_count - 1).T, moments)[0]
    return Quadrature(low + half_range * (nodes + 1), np.maximum(weights, 0))
