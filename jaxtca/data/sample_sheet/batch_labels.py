"""Detect covariates that are written as integers or dates but are labels: plates, chips, runs.

One slope across such labels adjusts for almost nothing. The evidence is, in this order, the
values, the column's name and the methylation.
"""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.special import betainc

from jaxtca.data.covariate_basis import ZERO_NORM_TOLERANCE, CovariateBasis, build_covariate_basis
from jaxtca.errors import InputError

# Illumina's chip barcodes have 10 or 12 digits.
_BARCODE_RANGE = (1e9, 1e13)
_BATCH_NAME = re.compile(
    r"(?i)(?:.*(?:[\W_]|(?-i:(?<=[a-z])(?=[A-Z]))))?"
    r"(?:plate|batch|chip|slide|sentrix|barcode|array|run|scanner|cent(?:er|re)|site|lab|cohort"
    r"|study|family|patient|donor|subject|person|id)[\W_]*(?:id|no|nr|num|number|code|\d)?"
)
# Related samples share their age as well as their methylation, which would look like a batch.
_AGE_NAME = re.compile(r"(?i)(?<![a-z])age(?![a-z])")
# A chip has 12 positions. Beyond that many values, only a layout typical of batches counts.
_MAX_UNPATTERNED_LEVELS = 12
# A site rejects the slope at this p-value, and this proportion of sites must: 5,000 times the
# null rate, since sites are not independent.
_LACK_OF_FIT_ALPHA = 1e-6
_MIN_REJECTING_PROPORTION = 0.005


def is_barcode(column: pd.Series) -> bool:
    """Return whether the values are long integers, of which at least one in ten is a repeat."""
    if column.dtype.kind not in "iuf" or not _is_integer_valued(column):
        return False
    return bool(column.between(*_BARCODE_RANGE).all() and column.duplicated().mean() >= 0.1)


def explain_categorical(
    column: pd.Series,
    get_covariates: Callable[[], pd.DataFrame],
    get_site_values: Callable[[], np.ndarray],
) -> str | None:
    """Return the reason to treat a numeric column as categorical, or None if there is none.

    Args:
        column: A sheet column without missing values.
        get_covariates: Returns all covariates, with this column as one slope.
        get_site_values: Returns a subsample of sites × samples.
    """
    is_date = column.dtype.kind == "M"
    if not (is_date or (column.dtype.kind in "iuf" and _is_integer_valued(column))):
        return None
    counts = column.value_counts()
    if len(counts) < 3:
        return None  # two values give the same model either way
    name = str(column.name)
    has_repeats = 2 * len(counts) <= len(column)

    if is_barcode(column):
        return "its values are barcodes"
    if _BATCH_NAME.fullmatch(name):
        if not has_repeats:
            raise InputError(
                f"{name!r} is named like a batch, but has {len(counts):,} values in "
                f"{len(column):,} samples. Write C({name}) for a coefficient for each value, or "
                f"I({name}) for one slope."
            )
        return "it is named like a batch"
    if not has_repeats or _AGE_NAME.search(name):
        return None
    if not (is_date or len(counts) <= _MAX_UNPATTERNED_LEVELS or _has_batch_layout(counts)):
        return None
    covariates = get_covariates()
    slope_basis = build_covariate_basis(covariates)
    level_basis = build_covariate_basis(covariates, pd.get_dummies(column, dtype=float))
    is_rejected = _test_lack_of_fit(get_site_values(), slope_basis, level_basis)
    if is_rejected.mean() >= _MIN_REJECTING_PROPORTION:
        return f"one slope does not fit {is_rejected.sum():,} of {len(is_rejected):,} sites checked"
    return None


def _is_integer_valued(column: pd.Series) -> bool:
    return bool((column % 1 == 0).all())


def _has_batch_layout(counts: pd.Series) -> bool:
    """Return whether the values are consecutive from 0 or 1, or mostly equally frequent."""
    is_consecutive = counts.index.min() in (0, 1) and np.ptp(counts.index) + 1 == len(counts)
    modal_count = counts.mode().max()
    return bool(is_consecutive or (modal_count > 2 and (counts == modal_count).mean() > 0.5))


def _test_lack_of_fit(
    values: np.ndarray, slope_basis: CovariateBasis, level_basis: CovariateBasis
) -> np.ndarray:
    """Return by site whether the F test for lack of fit rejects, on both values and ranks.

    With residual sums of squares R₀ and R₁ for the two bases, of p₀ and p₁ columns, R₁ / R₀ is
    Beta((n − p₁) / 2, (p₁ − p₀) / 2) if one slope is right. The ranks guard against outliers.
    """
    sample_count, column_count = level_basis.vectors.shape
    added_count = column_count - slope_basis.vectors.shape[1]
    if added_count == 0 or column_count == sample_count:
        return np.zeros(len(values), bool)
    table = pd.DataFrame(np.where(np.isfinite(values), values, np.nan).T, dtype=float)
    is_rejected = np.ones(len(values), bool)
    for responses in (table, table.rank()):
        centered = (responses - responses.mean()).fillna(0).to_numpy()
        slope_rss = (slope_basis.compute_residuals(centered) ** 2).sum(axis=0)
        level_rss = (level_basis.compute_residuals(centered) ** 2).sum(axis=0)
        ratio = np.minimum((level_rss + ZERO_NORM_TOLERANCE) / (slope_rss + ZERO_NORM_TOLERANCE), 1)
        is_rejected &= (
            betainc((sample_count - column_count) / 2, added_count / 2, ratio) < _LACK_OF_FIT_ALPHA
        )
    return is_rejected
