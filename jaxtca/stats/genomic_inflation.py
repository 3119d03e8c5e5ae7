"""The inflation factor λ of genomic control (Devlin and Roeder 1999)."""

import numpy as np
from scipy.special import chdtri


def compute_genomic_inflation(p_values: np.ndarray, df: int = 1) -> float:
    """Compute λ: the median χ² statistic on `df` degrees of freedom, over its null value.

    NaN p-values are ignored. The result is NaN if there are no others.
    """
    tested = p_values[~np.isnan(p_values)]
    if not len(tested):
        return np.nan
    median = float(np.median(tested, overwrite_input=True))  # `tested` is a copy
    return float(chdtri(df, median) / chdtri(df, 0.5))
