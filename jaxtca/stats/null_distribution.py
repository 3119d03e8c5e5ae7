"""Null distributions of test statistics: χ², and empirical ones that are mapped to χ²."""

from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc, chdtri, erfc

from jaxtca.linalg import Leaf
from jaxtca.stats.p_value_combination import MIN_P_VALUE

# The slope of the tail is fitted to this many draws, which gives a relative error of 1 / √500.
_TAIL_DRAW_COUNT = 500
_KNOT_COUNT = 24


class EmpiricalNull(NamedTuple):
    """A piecewise linear map from a statistic to the χ² with the same null tail probability.

    Beyond the last knot the map is a straight line. Since χ² has an exponential tail, that is the
    exponential fit to the largest draws that extreme-value theory suggests (Knijnenburg et al.
    2009).

    Attributes:
        quantiles: The statistic's null quantiles at the knots, in ascending order.
        chi_square_quantiles: The corresponding quantiles of χ².
        tail_slope: The slope beyond the last knot.
        df: The degrees of freedom of the χ² distribution.
    """

    quantiles: np.ndarray
    chi_square_quantiles: np.ndarray
    tail_slope: float
    df: int

    def calibrate_statistics(self, statistics: np.ndarray) -> np.ndarray:
        """Return the χ² values that have the same tail probabilities as `statistics`."""
        interpolated = np.interp(statistics, self.quantiles, self.chi_square_quantiles)
        return interpolated + self.tail_slope * np.maximum(statistics - self.quantiles[-1], 0)

    def compute_p_values(self, statistics: np.ndarray) -> np.ndarray:
        """Compute the upper tail probabilities of `statistics`."""
        return compute_chi_square_p_values(self.calibrate_statistics(statistics), self.df)


def compute_chi_square_p_values(statistics: np.ndarray, df: int) -> np.ndarray:
    """Compute upper tail probabilities in float64. They are positive, so their logs are finite."""
    statistics = np.maximum(statistics, 0, dtype=float)
    p_values = erfc(np.sqrt(statistics / 2)) if df == 1 else chdtrc(df, statistics)
    return np.maximum(p_values, MIN_P_VALUE)


def convert_to_chi_square(wald: Leaf, numerator_df: int, denominator_df: Leaf) -> Leaf:
    """Convert `wald`, which is `numerator_df` × F, to the χ² with about the same tail probability.

    This is Bartlett's transformation. It accepts NumPy and JAX arrays.
    """
    xp = wald.__array_namespace__()
    return (denominator_df + numerator_df / 2 - 1) * xp.log1p(wald / denominator_df)


def fit_empirical_null(draws: np.ndarray, df: int) -> EmpiricalNull:
    """Fit the map to χ² on `df` from null `draws` of a statistic. Non-finite draws are ignored."""
    descending = np.sort(draws[np.isfinite(draws)])[::-1].astype(float)
    draw_count = len(descending)
    tail_count = min(_TAIL_DRAW_COUNT, draw_count // 10)
    # The knots are evenly spaced in the log odds of p, from p = 0.99 to the start of the tail.
    odds = np.geomspace(99, tail_count / (draw_count - tail_count), _KNOT_COUNT)
    ranks = np.rint(draw_count * odds / (1 + odds)).astype(int).clip(max=draw_count - 1)
    quantiles = np.r_[0, descending[ranks]]
    chi_square_quantiles = np.r_[0, chdtri(df, (ranks + 0.5) / draw_count)]

    def fit_slope(top_count: int) -> float:
        """Fit the line through the last knot and the mean of the `top_count` largest draws."""
        expected = chdtri(df, (np.arange(top_count) + 0.5) / draw_count)
        expected_excess = expected.mean() - chi_square_quantiles[-1]
        return expected_excess / (descending[:top_count].mean() - quantiles[-1])

    # A mixture over heterogeneous sites gets heavier further out, which the largest draws show
    # first. So the most conservative of three fits is used: to the whole tail, 1/5 and 1/25 of it.
    tail_slope = min(fit_slope(max(tail_count // 5**j, 1)) for j in range(3))
    return EmpiricalNull(quantiles, chi_square_quantiles, tail_slope, df)
