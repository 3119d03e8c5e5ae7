"""Detect which columns of a table of fractions, or of a reference panel, are cell types."""

import re

import numpy as np
import pandas as pd

# Statistics that deconvolution tools and reference panels put beside the cell types.
_STATISTIC_NAME = re.compile(
    r"(?i)(rmse|r?[\W_]*squared|r2|corr(elation)?|cetygo|error|resid(uals?)?|total|sum|weights?"
    r"|(abs(olute)?[\W_]*)?score.*|(adj\w*[\W_]*)?[pq][\W_]*val(ue)?s?|fdr|delta([\W_]*beta)?"
    r"|log[\W_]*fc|[ft][\W_]*stat(istic)?|n[\W_]*(cg\w*|markers))"
)
# A column is not a cell type if it multiplies the error of the row sums by more than this,
_MAX_ERROR_RATIO = 3
# unless it reduces their sd by this factor, as a term of a constant sum does.
_MAX_STD_RATIO = 0.8
# The precision of row sums in a file with rounded values.
_SUM_PRECISION = 1e-3


def find_statistic_columns(names: pd.Index) -> np.ndarray:
    """Return the mask of the names that denote a statistic, such as RMSE or a p-value."""
    return np.array([bool(_STATISTIC_NAME.fullmatch(str(name).strip())) for name in names], bool)


def find_summing_columns(table: pd.DataFrame) -> np.ndarray:
    """Return the mask of the columns that sum to 1 or 100; all of them, if that is unclear."""
    values = table.to_numpy(float)
    values = values[np.isfinite(values).all(axis=1)]
    all_columns = np.ones(table.shape[1], bool)
    if len(values) < 2 or not all_columns.any():
        return all_columns
    scaled_values = [values / total for total in (1, 100)]
    if min(_compute_sum_error(scaled) for scaled in scaled_values) <= _SUM_PRECISION:
        return all_columns
    candidates = [_select_unit_sum_columns(scaled) for scaled in scaled_values]
    errors = [
        _compute_sum_error(scaled[:, is_selected])
        for scaled, is_selected in zip(scaled_values, candidates, strict=True)
    ]
    best = candidates[np.argmin(errors)]
    return best if best.sum() >= 2 else all_columns


def _compute_sum_error(columns: np.ndarray) -> float:
    """Return the root mean squared difference between the row sums and 1."""
    return max(float(np.sqrt(np.mean((columns.sum(axis=1) - 1) ** 2))), _SUM_PRECISION)


def _compute_sum_std(columns: np.ndarray) -> float:
    return max(float(columns.sum(axis=1).std()), _SUM_PRECISION)


def _select_unit_sum_columns(values: np.ndarray) -> np.ndarray:
    """Select the columns whose coefficient is near 1 in the c ≥ 0 that minimises |X c − 1|².

    A rare type's coefficient is poorly determined, so each remaining column is then tried in turn.
    """
    from scipy.optimize import nnls  # slow to import

    is_varying = values.std(axis=0) > _SUM_PRECISION * np.abs(values).mean(axis=0)
    is_selected = np.zeros(values.shape[1], bool)
    if is_varying.any():
        is_selected[is_varying] = nnls(values[:, is_varying], np.ones(len(values)))[0] > 0.5
    for column in np.argsort(np.abs(values).mean(axis=0)):
        candidate = is_selected.copy()
        candidate[column] = True
        increases_error = _compute_sum_error(
            values[:, candidate]
        ) > _MAX_ERROR_RATIO * _compute_sum_error(values[:, is_selected])
        reduces_std = _compute_sum_std(values[:, candidate]) < _MAX_STD_RATIO * _compute_sum_std(
            values[:, is_selected]
        )
        if reduces_std or not increases_error:
            is_selected = candidate
    return is_selected
