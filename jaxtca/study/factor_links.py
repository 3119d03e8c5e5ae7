"""The association of the latent factors with the phenotype and with recorded variables."""

import numpy as np
import pandas as pd

from jaxtca.confounders.groupings import SampleClusters, encode_groups
from jaxtca.data.covariate_basis import build_covariate_basis


def compute_factor_links(
    factors: pd.DataFrame,
    phenotype_name: str,
    phenotype: pd.DataFrame,
    sheet: pd.DataFrame,
    clusters: SampleClusters,
) -> pd.DataFrame:
    """Compute the proportion of each factor's variance that each variable explains.

    The proportion is the adjusted R², so that a variable gains nothing from having many levels.

    Returns:
        Variables × factors. The phenotype is first, followed by the columns of `sheet` and by the
        groupings in `clusters` that are not among them.
    """
    if factors.columns.empty:
        return pd.DataFrame(index=pd.Index([phenotype_name], name="variable"))
    scores = factors.to_numpy()
    r_squared = {phenotype_name: _compute_linear_r_squared(scores, phenotype)}
    for name, column in sheet.loc[factors.index].items():
        is_observed = column.notna().to_numpy()
        if name not in r_squared and column.nunique() > 1:
            r_squared[str(name)] = _compute_column_r_squared(
                scores[is_observed], column[is_observed]
            )
    for grouping in clusters.groupings:
        r_squared.setdefault(grouping.name, _compute_categorical_r_squared(scores, grouping.codes))
    table = pd.DataFrame.from_dict(r_squared, "index", columns=factors.columns)
    return table.dropna().clip(lower=0).rename_axis("variable")


def _compute_column_r_squared(scores: np.ndarray, column: pd.Series) -> np.ndarray:
    """Take the better of two fits for a number, which can be a measurement or a batch code."""
    categorical = _compute_categorical_r_squared(scores, encode_groups(column))
    if column.dtype.kind == "M":
        column = (column - column.min()).dt.days
    if column.dtype.kind not in "iuf" or not np.isfinite(column.astype(float)).all():
        return categorical
    return np.fmax(categorical, _compute_linear_r_squared(scores, column.to_frame()))


def _compute_linear_r_squared(scores: np.ndarray, regressors: pd.DataFrame) -> np.ndarray:
    basis = build_covariate_basis(regressors)
    residuals = basis.compute_residuals(scores)
    return _compute_adjusted_r_squared(scores, residuals, basis.vectors.shape[1])


def _compute_categorical_r_squared(scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
    group_means = pd.DataFrame(scores).groupby(codes).transform("mean").to_numpy()
    return _compute_adjusted_r_squared(scores, scores - group_means, codes.max() + 1)


def _compute_adjusted_r_squared(
    scores: np.ndarray, residuals: np.ndarray, coefficient_count: int
) -> np.ndarray:
    """Return NaN if there are fewer than two samples per coefficient, as for a column of IDs."""
    sample_count, factor_count = scores.shape
    if 2 * coefficient_count > sample_count:
        return np.full(factor_count, np.nan)
    residual_variance = np.square(residuals).sum(axis=0) / (sample_count - coefficient_count)
    return 1 - residual_variance / scores.var(axis=0, ddof=1)
