"""The statistic that combines a pair's three tests: bulk, best single cell type, and joint.

Each test explains a proportion R² of the variance of a site's scores, whose null distribution is
Beta(m/2, (df − m)/2) for m tested columns. A test with p-value p and weight w has the cumulative
hazard −log(1 − p) / w. A pair's hazard H is the minimum over its tests, its p-value is 1 − exp(−H)
(the weighted Šidák correction), and its statistic is −log H. The maximum of that statistic over
independent pairs has exactly a Gumbel distribution.
"""

import numpy as np
from jaxtyping import Float
from scipy import special

# The bulk test has half of the weight, so the other tests at most double its p-value.
TEST_WEIGHTS = {"bulk": 1 / 2, "marginal": 1 / 4, "joint": 1 / 4}
# The statistic is tabulated against √(−log(1 − R²)), in which it is nearly quadratic. At the last
# knot, R² is indistinguishable from 1 in float32.
KNOT_COUNT = 8192
MAX_KNOT = 4.0


def tabulate_statistics(df: int, type_count: int) -> Float[np.ndarray, "3 knots"]:
    """Compute each test's statistic at the knots, for a null model with `df` residual df."""
    knots = np.linspace(0, MAX_KNOT, KNOT_COUNT)
    knots[0] = knots[1] / 2  # the statistic is −∞ at zero
    one_minus_r_squared = np.exp(-(knots**2))
    single_log_hazard = _compute_log_hazard(one_minus_r_squared, (df - 1) / 2, 1 / 2)
    joint_log_hazard = _compute_log_hazard(
        one_minus_r_squared, (df - type_count) / 2, type_count / 2
    )
    return np.stack(
        [
            np.log(TEST_WEIGHTS["bulk"]) - single_log_hazard,
            np.log(TEST_WEIGHTS["marginal"] / type_count) - single_log_hazard,
            np.log(TEST_WEIGHTS["joint"]) - joint_log_hazard,
        ]
    )


def compute_p_value(statistic: np.ndarray) -> np.ndarray:
    """Convert a pair's statistic to its nominal p-value, in float64."""
    return -np.expm1(-np.exp(-statistic.astype(float)))


def compute_critical_statistic(p_value: float) -> float:
    """Invert `compute_p_value`."""
    return -np.log(-np.log1p(-p_value)) if p_value < 1 else -np.inf


def compute_r_squared_thresholds(
    statistic_table: Float[np.ndarray, "3 knots"], p_value: float
) -> Float[np.ndarray, " 3"]:
    """Return, for each test, an R² slightly below that at which a pair reaches `p_value`.

    A threshold that every pair must exceed is −0.5, which is above the −1 of a masked pair.
    """
    knots_below = (statistic_table < compute_critical_statistic(p_value)).sum(axis=1)
    knot = (knots_below - 2) * MAX_KNOT / (KNOT_COUNT - 1)
    return np.where(knot > 0, -np.expm1(-(knot**2)), -0.5)


def _compute_log_hazard(x: np.ndarray, a: float, b: float) -> np.ndarray:
    """Compute log(−log(1 − p)) for p = Iₓ(a, b), including where p underflows.

    There, the series Iₓ = xᵃ(1 − x)ᵇ / (a B(a, b)) · Σ (a + b)ⱼ / (a + 1)ⱼ xʲ is nearly geometric.
    """
    p = special.betainc(a, b, x)
    tiny = np.finfo(float).tiny
    with np.errstate(divide="ignore", invalid="ignore"):
        hazard = np.where(p < 0.5, -np.log1p(-p), -np.log(special.betaincc(a, b, x)))
        log_first_term = a * np.log(x) + b * np.log1p(-x) - np.log(a) - special.betaln(a, b)
        log_series = log_first_term - np.log1p(-x * (a + b) / (a + 1))
        return np.where(p > tiny, np.log(np.minimum(hazard, -np.log(tiny))), log_series)
