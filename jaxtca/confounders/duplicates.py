"""Detection of one sample that appears under two IDs."""

import numpy as np
from jaxtyping import Float, Int

from jaxtca.confounders.relatedness import SampleCorrelations

# Two samples are near-identical if they share most of their residual variance, and their distance
# is less than half of that to a neighbour. The second condition excludes tumours of one subtype.
_MIN_CORRELATION = 0.5
_MAX_SQUARED_DISTANCE_RATIO = 0.5**2
# Nearer neighbours may be further copies, such as a control that is repeated on each plate.
_NEIGHBOUR_RANK = 10


def find_near_identical_pairs(
    values: Float[np.ndarray, "sites n"], correlations: SampleCorrelations
) -> Int[np.ndarray, "pairs 2"]:
    """Return the indices of the pairs of samples that are near-identical."""
    pairs = correlations.find_significant_pairs(_MIN_CORRELATION)
    if not pairs.size:
        return pairs
    first_samples, row_of_pair = np.unique(pairs[:, 0], return_inverse=True)
    distances = _compute_squared_distances(values, first_samples)
    rank = min(_NEIGHBOUR_RANK, values.shape[1] // 2)
    neighbour_distances = np.partition(distances, rank, axis=1)[:, rank]
    limits = _MAX_SQUARED_DISTANCE_RATIO * neighbour_distances[row_of_pair]
    return pairs[distances[row_of_pair, pairs[:, 1]] < limits]


def _compute_squared_distances(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Compute the mean (x − y)² of each sample in `rows` with all samples, over observed sites."""
    masked = np.ma.masked_invalid(values.T)
    centered = (masked - masked.mean(axis=0)).filled(0).astype(np.float32)
    observed = np.isfinite(values.T).astype(np.float32)
    squares = np.square(centered)
    sums = squares[rows] @ observed.T + observed[rows] @ squares.T - 2 * centered[rows] @ centered.T
    site_counts = observed[rows] @ observed.T
    return np.where(site_counts > 0, sums / np.maximum(site_counts, 1), np.inf)
