"""The test of any effect: the Cauchy combination of p-values (Liu and Xie 2020).

The mean of cot(πp) over dependent tests has the tail of a single term, whatever their correlation.
"""

import numpy as np
from jaxtyping import Float

MIN_P_VALUE = 1e-300  # keeps cot(πp) finite
_RECALIBRATION_LEVELS = (0.005, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.95, 1)


def combine_p_values(bulk: np.ndarray, marginal: np.ndarray, joint: np.ndarray) -> np.ndarray:
    """Combine three tests into one p-value for each site.

    The bulk test has half of the weight, because fractions vary little, so that it detects most of
    any effect. The result is therefore at most about twice its p-value.

    Args:
        bulk: The p-values for an effect that is equal in all cell types.
        marginal: The p-values for an effect in a single cell type: one for each site, or sites ×
            cell types, in which case the types share the weight.
        joint: The p-values for effects of any pattern.
    """
    marginal_term = _transform_to_cauchy(marginal).reshape(len(bulk), -1).mean(axis=1)
    mean = _transform_to_cauchy(bulk) / 2 + marginal_term / 4 + _transform_to_cauchy(joint) / 4
    return np.arctan2(1, mean) / np.pi


def compute_recalibration_knots(null_p_values: np.ndarray) -> Float[np.ndarray, "2 knots"]:
    """Compute the logs of nominal levels, and of their actual levels, from null combinations."""
    nominal = np.quantile(null_p_values, _RECALIBRATION_LEVELS)
    return np.log(np.array([nominal, np.array(_RECALIBRATION_LEVELS)]))


def recalibrate_p_values(p_values: np.ndarray, knots: Float[np.ndarray, "2 knots"]) -> np.ndarray:
    """Correct combined p-values with the `knots` of `compute_recalibration_knots`.

    The combination is exact in the far tail, but up to 10% too small near 0.05.
    """
    log_nominal, log_actual = knots
    log_ratio = np.interp(np.log(p_values), log_nominal, log_actual - log_nominal)
    return np.minimum(p_values * np.exp(log_ratio), 1)


def _transform_to_cauchy(p_values: np.ndarray) -> np.ndarray:
    return 1 / np.tan(np.pi * np.maximum(np.asarray(p_values, float), MIN_P_VALUE))
