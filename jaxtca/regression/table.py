"""The numeric columns of `regress`'s table."""

import numpy as np

from jaxtca.regression.block import RegressBlockResult
from jaxtca.regression.hypotheses import RegressHypotheses
from jaxtca.regression.p_values import RegressPValues
from jaxtca.stats.fdr import compute_q_values
from jaxtca.stats.status import SiteStatus


def build_result_columns(
    result: RegressBlockResult,
    tests: RegressPValues,
    hypotheses: RegressHypotheses,
    phenotype_sd: float,
) -> dict[str, np.ndarray]:
    """Build the columns in float64, given the standard deviation of the adjusted phenotype."""
    is_ok = result.status == SiteStatus.OK

    def mask_failed(values: np.ndarray) -> np.ndarray:
        return np.where(is_ok, values.astype(float), np.nan)

    columns = {}
    # There is either one test for each effect, or one for all of them.
    se_inflation = np.broadcast_to(tests.se_inflation, (len(is_ok), len(hypotheses.effects)))
    for index, (suffix, (fit, column)) in enumerate(hypotheses.effects.items()):
        se = result.se[:, fit, column] * se_inflation[:, index]
        columns[f"effect{suffix}"] = phenotype_sd * mask_failed(result.effect[:, fit, column])
        columns[f"se{suffix}"] = phenotype_sd * mask_failed(se)

    gains = hypotheses.subtract_null_fits(result.log_likelihood_gain)
    for index, suffix in enumerate(hypotheses.tests):
        columns[f"statistic{suffix}"] = 2 * mask_failed(gains[:, index]).clip(0)
        columns[f"p{suffix}"] = tests.p_values[:, index]
        columns[f"q{suffix}"] = compute_q_values(tests.p_values[:, index])

    n = mask_failed(result.observed_count)
    null_variance = phenotype_sd**2 * mask_failed(result.null_variance)
    columns["null_log_likelihood"] = -n / 2 * (np.log(2 * np.pi * null_variance) + 1)
    if all(test.alternative_index == 0 for test in hypotheses.tests.values()):
        gain = mask_failed(result.log_likelihood_gain[:, 0])
        columns["log_likelihood"] = columns["null_log_likelihood"] + gain
    return columns
