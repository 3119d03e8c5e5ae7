"""The p-values of `regress`: the F test, and its corrections for a phenotype that is not normal."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import betainc, chdtri

from jaxtca.regression.block import RegressBlockResult
from jaxtca.regression.passes import RegressPassRunner
from jaxtca.regression.phenotype_distribution import (
    compute_excess_kurtosis,
    fit_binary_distribution,
    fit_numeric_distribution,
    requires_saddlepoint,
)
from jaxtca.regression.site_terms import MIN_UNEXPLAINED_PROPORTION
from jaxtca.stats.p_value_combination import MIN_P_VALUE
from jaxtca.stats.status import SiteStatus

# The saddlepoint correction only raises a p-value, so larger ones are left as they are.
_MAX_CORRECTED_P_VALUE = 0.05


class RegressPValues(NamedTuple):
    """The results of the tests, which are NaN at a failed site.

    Attributes:
        p_values: The p-values.
        se_inflation: The factor by which the standard errors must grow to give those p-values, in
            place of the F test's.
    """

    p_values: Float[np.ndarray, "sites tests"]
    se_inflation: Float[np.ndarray, "sites tests"]


def compute_regress_p_values(
    runner: RegressPassRunner,
    result: RegressBlockResult,
    y: np.ndarray,
    phenotype_values: pd.Series,
    efficiency: float,
) -> RegressPValues:
    """Compute the p-values, with a second pass over the smallest if the F test is not valid.

    Args:
        runner: The runner that gave `result`.
        result: The statistics of `y`, and the sites' final statuses.
        y: The adjusted phenotype.
        phenotype_values: The phenotype before adjustment.
        efficiency: The ratio of effective to actual samples, as in `PhenotypeCorrelation`.
    """
    hypotheses, basis, statistics = runner.hypotheses, runner.basis, result.statistics
    is_binary = phenotype_values.nunique() == 2
    is_corrected = requires_saddlepoint(y, basis, is_binary)
    excess_kurtosis = compute_excess_kurtosis(y) if runner.needs_leverages else 0.0
    tested_count = hypotheses.tested_effect_count
    n = np.where(result.status == SiteStatus.OK, result.observed_count, np.nan)[:, None]
    unadjusted_df = n - (hypotheses.effect_matrices.shape[2] - tested_count)
    f_p_values = compute_beta_p_values(
        statistics.partial_r_squared.astype(float),
        tested_count,
        unadjusted_df - basis.shape[1],
        efficiency,
        statistics.leverage_sum_squares.astype(float),
        # The saddlepoint accounts for heavy tails, at less cost in power.
        min(excess_kurtosis, 0) if is_corrected else excess_kurtosis,
    )
    se_inflation = np.ones_like(f_p_values)
    is_small = f_p_values < _MAX_CORRECTED_P_VALUE
    if not (is_corrected and is_small.any()):
        return RegressPValues(f_p_values, se_inflation)

    fraction_count = np.linalg.matrix_rank(runner.samples.fractions)
    if is_binary:
        is_case = (phenotype_values == phenotype_values.max()).to_numpy()
        distribution = fit_binary_distribution(is_case, basis, fraction_count)
    else:
        distribution = fit_numeric_distribution(y, basis, fraction_count)
    rows = np.flatnonzero(is_small.any(axis=1))
    ratios = hypotheses.subtract_null_fits(runner.run_saddlepoint(y, distribution, rows))
    # For a normal phenotype the ratio is −n log(1 − R²), so this gives the F test exactly.
    r_squared = -np.expm1(-ratios.clip(0) / n[rows]) / statistics.design_effect[rows]
    p_values = f_p_values.copy()
    p_values[rows] = compute_beta_p_values(
        r_squared, tested_count, unadjusted_df[rows] - distribution.fitted_df, efficiency
    )
    p_values = np.where(is_small, np.fmax(p_values, f_p_values), f_p_values)
    f_chi_square, chi_square = (
        chdtri(tested_count, np.maximum(p[is_small], MIN_P_VALUE)) for p in (f_p_values, p_values)
    )
    # χ² is not taken below its mean, where it would make the standard errors arbitrarily large.
    se_inflation[is_small] = np.sqrt(f_chi_square / np.maximum(chi_square, tested_count))
    return RegressPValues(p_values, se_inflation)


def compute_beta_p_values(
    partial_r_squared: np.ndarray,
    d: int,
    df: np.ndarray,
    efficiency: float,
    leverage_sum_squares: np.ndarray | float = 0.0,
    excess_kurtosis: float = 0.0,
) -> np.ndarray:
    """Compute p-values from `TwoStepStatistics`, for `d` effects and the null fit's residual `df`.

    For a normal phenotype and independent samples, the partial R² is Beta(d / 2, (df − d) / 2),
    which is the F test. With clusters, the effective degrees of freedom replace df. The phenotype's
    excess kurtosis κ and the site's leverages h multiply the statistic's variance by
    1 + κ (Σ h² − d (d + 2) / df) / (2 d), and both parameters are divided by that (Box and Watson
    1962).
    """
    effective_df = np.maximum(df * efficiency, d + 1)
    unexplained = np.clip(1 - partial_r_squared * df / effective_df, MIN_UNEXPLAINED_PROPORTION, 1)
    # Σ h² ≤ Σ h = d, because no leverage exceeds 1.
    leverage_excess = np.maximum(np.minimum(leverage_sum_squares, d) - d * (d + 2) / df, 0)
    variance_ratio = 1 + excess_kurtosis * leverage_excess / (2 * d)
    return betainc((effective_df - d) / 2 / variance_ratio, d / 2 / variance_ratio, unexplained)
