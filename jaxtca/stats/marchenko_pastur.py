"""The threshold that separates shared factors from noise in a principal component analysis."""

import numpy as np


def compute_marchenko_pastur_edge(residual_df: int, site_count: int) -> float:
    """Compute the largest eigenvalue that pure noise gives, relative to the mean eigenvalue.

    Let R hold independent noise at `site_count` sites, in `residual_df` dimensions of the sample
    space. The `residual_df` eigenvalues of RᵀR then have the mean ‖R‖² / residual_df, and the
    largest converges to (1 + √(residual_df / site_count))² times that mean. This is the upper edge
    of the Marchenko–Pastur law; see Dobriban and Owen (2019) for its use as a threshold.
    """
    return (1 + np.sqrt(residual_df / site_count)) ** 2
