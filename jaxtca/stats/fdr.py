"""Control of the false discovery rate."""

import numpy as np

# The rate that defines a hit where an analysis has no parameter for it.
DEFAULT_FDR = 0.05


def compute_q_values(p_values: np.ndarray) -> np.ndarray:
    """Compute Benjamini–Hochberg q-values. A NaN does not count as a test, and stays NaN."""
    # Importing `scipy.stats.false_discovery_control` takes longer than adjusting a whole array.
    q_values = np.array(p_values, np.float64)
    tested = np.flatnonzero(~np.isnan(q_values))
    descending = tested[np.argsort(-q_values[tested])]
    ranks = np.arange(len(tested), 0, -1)
    adjusted = q_values[descending] * (len(tested) / ranks)
    q_values[descending] = np.minimum.accumulate(adjusted).clip(0, 1)
    return q_values
