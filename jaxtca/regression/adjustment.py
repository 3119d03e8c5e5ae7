"""The fits and tests of a phenotype, given its covariates and one selection of hidden factors."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.confounders.groupings import SampleClusters
from jaxtca.data.covariate_basis import CovariateBasis
from jaxtca.regression.block import RegressBlockResult
from jaxtca.regression.p_values import RegressPValues, compute_regress_p_values
from jaxtca.regression.passes import RegressPassRunner
from jaxtca.regression.phenotype import clip_outliers, estimate_phenotype_correlation, has_outliers
from jaxtca.stats.fdr import compute_q_values
from jaxtca.stats.status import SiteStatus


class AdjustedTest(NamedTuple):
    """The results for one selection of hidden factors.

    Attributes:
        result: The fits, and the statistics that gave the p-values.
        tests: The p-values.
        phenotype_sd: The standard deviation of the adjusted phenotype.
        is_clipped: Whether the p-values are those of the phenotype with its outliers clipped.
    """

    result: RegressBlockResult
    tests: RegressPValues
    phenotype_sd: float
    is_clipped: bool

    def compute_min_q_values(self) -> np.ndarray:
        """Compute each site's smallest q-value over the tests."""
        return np.min([compute_q_values(column) for column in self.tests.p_values.T], axis=0)


def run_adjusted_test(
    runner: RegressPassRunner,
    basis: CovariateBasis,
    phenotype_values: pd.Series,
    clusters: SampleClusters,
    model_status: pd.Series,
    two_step: bool,
) -> AdjustedTest:
    """Fit and test the phenotype at every site.

    Args:
        runner: Its `basis` spans the covariates alone.
        basis: The same columns, followed by the hidden factors.
        phenotype_values: The phenotype before adjustment.
        clusters: The groupings of dependent samples.
        model_status: The model's status labels. A site that the model did not fit keeps its status.
        two_step: Estimate the effects by least squares. The p-values do not depend on it.
    """
    factors = basis.vectors[:, runner.basis.shape[1] :]
    runner = replace(runner, basis=basis.vectors, factors=factors)
    y = basis.compute_residuals(phenotype_values.to_numpy() - phenotype_values.mean())
    phenotype_sd = float(y.std())
    correlation = estimate_phenotype_correlation(y, clusters)
    result = runner.run_fits(y, correlation, two_step)
    # An outlying phenotype in the same sample as a site's outlying value would give a false hit.
    if is_clipped := has_outliers(y, phenotype_values):
        y = clip_outliers(y, basis)
        correlation = estimate_phenotype_correlation(y, clusters)
        result = result._replace(statistics=runner.run_fits(y, correlation, True).statistics)
    # Factors that follow the clusters remove more, or less, of the phenotype's residual sum of
    # squares than one degree of freedom each, which biases its variance by this ratio.
    residual_df = len(y) - basis.vectors.shape[1]
    variance_ratio = max(residual_df - correlation.compute_excess_df(factors), 1) / residual_df
    statistics = result.statistics._replace(
        partial_r_squared=result.statistics.partial_r_squared * variance_ratio,
        design_effect=result.statistics.design_effect / variance_ratio,
    )
    result = result._replace(statistics=statistics, se=result.se / variance_ratio**0.5)
    for status in list(SiteStatus)[1:]:
        result.status[(model_status == status.name.lower()).to_numpy()] = status
    tests = compute_regress_p_values(runner, result, y, phenotype_values, correlation.efficiency)
    return AdjustedTest(result, tests, phenotype_sd, is_clipped)
