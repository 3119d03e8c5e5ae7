"""The association of each cell type's fraction with the phenotype."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy.special import fdtrc

from jaxtca.association.effect_columns import get_effect_columns
from jaxtca.confounders.groupings import (
    SampleClusters,
    build_membership_matrix,
    compute_effective_count,
)
from jaxtca.data.covariate_basis import build_covariate_basis
from jaxtca.stats.fdr import compute_q_values


class _WaldTestResult(NamedTuple):
    se: Float[np.ndarray, "types levels"]
    p_values: Float[np.ndarray, " types"]


def compute_composition_effects(
    fractions: pd.DataFrame,
    phenotype: pd.DataFrame,
    covariates: pd.DataFrame,
    groups: pd.Series,
    clusters: SampleClusters,
) -> pd.DataFrame:
    """Regress each cell type's fraction on the phenotype and the covariates, by least squares.

    The covariance is a sandwich estimate over samples (HC3), or over the groups of one of the
    `clusters`. The largest standard error and the largest p-value of these are reported.

    Args:
        fractions: Samples × cell types.
        phenotype: Samples × the phenotype's design columns.
        covariates: Samples × the columns to adjust for.
        groups: Each sample's phenotype group, for the means.
        clusters: The groupings of correlated samples.

    Returns:
        One row per cell type: its mean fraction in each group, the effect and standard error for
        each design column, and the `p` and `q` of their joint test.
    """
    basis = build_covariate_basis(covariates)
    y = basis.compute_residuals(phenotype.to_numpy())
    w = basis.compute_residuals(fractions.to_numpy())
    sample_count, level_count = y.shape
    pseudoinverse = np.linalg.pinv(y)
    effects = pseudoinverse @ w
    leverage = np.square(basis.vectors).sum(axis=1) + (y * pseudoinverse.T).sum(axis=1)
    one_minus_leverage = np.maximum(1 - leverage, np.finfo(np.float32).eps)
    deleted_residuals = (w - y @ effects) / one_minus_leverage[:, None]
    # The change in each effect when a sample is deleted: samples × types × levels.
    influence = deleted_residuals[:, :, None] * pseudoinverse.T[:, None, :]

    residual_df = sample_count - basis.vectors.shape[1] - level_count
    test = _compute_wald_test(effects.T, influence, residual_df)
    for grouping in clusters.groupings:
        group_count = compute_effective_count(grouping.sizes)
        if group_count - 1 < level_count:
            continue  # the covariance would be singular
        group_sums = build_membership_matrix(grouping.codes) @ influence.reshape(sample_count, -1)
        correction = np.sqrt(group_count / (group_count - 1))
        group_influence = group_sums.reshape(-1, *influence.shape[1:]) * correction
        cluster_df = min(group_count - 1, residual_df)
        cluster_test = _compute_wald_test(effects.T, group_influence, cluster_df)
        test = _WaldTestResult(*map(np.maximum, test, cluster_test))

    table = fractions.groupby(groups, observed=True).mean().T.rename(columns="mean_{}".format)
    table.columns = list(table.columns)
    levels = list(map(str, phenotype.columns))
    effect_columns = get_effect_columns("effect", None, levels)
    se_columns = get_effect_columns("se", None, levels)
    for index in range(level_count):
        table[effect_columns[index]] = effects[index]
        table[se_columns[index]] = test.se[:, index]
    # The residuals of a constant fraction, such as a whole tissue's, are only rounding error.
    table["p"] = np.where(fractions.max() > fractions.min(), test.p_values, np.nan)
    table["q"] = compute_q_values(table["p"].to_numpy())
    return table.rename_axis("cell_type")


def _compute_wald_test(
    effects: Float[np.ndarray, "types levels"],
    influence: Float[np.ndarray, "units types levels"],
    df: float,
) -> _WaldTestResult:
    """F-test each cell type's effects, whose covariance sums the outer products of `influence`."""
    level_count = effects.shape[1]
    covariance = np.einsum("nhi,nhj->hij", influence, influence)
    statistic = np.einsum("hi,hij,hj->h", effects, np.linalg.pinv(covariance), effects)
    se = np.sqrt(np.einsum("hii->hi", covariance))
    return _WaldTestResult(se, fdtrc(level_count, df, statistic / level_count))
