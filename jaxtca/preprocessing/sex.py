"""Predict each sample's sex from its sex chromosomes, and compare it with the sample sheet."""

import re

import numpy as np
import pandas as pd

from jaxtca.data.sample_sheet.variables import is_missing

# Aryee et al. (2014) call a sample female if log2(Y / X) is below this.
_DEFAULT_LOG_RATIO_THRESHOLD = -2
# Two clusters are the sexes if they differ at least as X alone makes them, by a factor of two,
# and by this many standard deviations. Splitting one normal cluster gives 2.7.
_MIN_LOG_RATIO_DIFFERENCE = 1
_MIN_STANDARDIZED_DIFFERENCE = 6
# With fewer samples, a single cluster splits that widely by chance.
_MIN_CLUSTERED_SAMPLES = 8
# In descending priority. GEO appends the channel, as in "gender:ch1".
_COLUMN_PATTERNS = (
    r"(sex|gender)([\W_]*ch1)?",
    r"(?!.*pred).*(?<![a-z])(sex|gender)(?![a-z]).*",
    r"(is[\W_]*)?(fe)?male",
)
_UNKNOWN_PATTERN = r"-.*|9+(\.0)?|u|unknown|other|\?"
_SEX_BY_LABEL = {
    **dict.fromkeys(("f", "female", "w", "woman", "girl", "xx"), "F"),
    **dict.fromkeys(("m", "male", "man", "boy", "xy"), "M"),
}


def predict_sex(x_intensity: pd.Series, y_intensity: pd.Series) -> pd.Series:
    """Return "F" or "M" by sample, or NaN where an intensity is missing."""
    log_ratios = np.log2(y_intensity / x_intensity).dropna()
    is_male = log_ratios > _choose_threshold(np.sort(log_ratios))
    return is_male.map({False: "F", True: "M"}).reindex(x_intensity.index)


def read_reported_sex(sheet: pd.DataFrame, predicted_sex: pd.Series) -> pd.Series:
    """Return "F" or "M" for the samples of `predicted_sex`, or NaN where the sheet has neither.

    Codes such as 1 and 2 are given the meaning under which most samples agree with the prediction.
    """
    columns = (
        column
        for pattern in _COLUMN_PATTERNS
        for name, column in sheet.items()
        if re.fullmatch(pattern, str(name).strip().casefold())
    )
    column = next(columns, pd.Series(dtype=object)).reindex(predicted_sex.index)
    labels = column[~is_missing(column)].astype(str).str.strip().str.casefold()
    labels = labels[~labels.str.fullmatch(_UNKNOWN_PATTERN)]
    sexes = _SEX_BY_LABEL
    # Beside "h", for hombre or homme, "m" is female in Spanish.
    if labels.nunique() > 1 and (labels.eq("h").any() or not labels.isin(list(sexes)).any()):
        first, second = labels.value_counts().index[:2]
        candidates = ({first: "F", second: "M"}, {first: "M", second: "F"})
        sexes = max(candidates, key=lambda item: labels.map(item).eq(predicted_sex).sum())
    return labels.map(sexes).reindex(predicted_sex.index).astype(object)


def _choose_threshold(sorted_values: np.ndarray) -> float:
    """Return the midpoint between the sexes' clusters or, without two clusters, the default."""
    count = len(sorted_values)
    if count < _MIN_CLUSTERED_SAMPLES:
        return _DEFAULT_LOG_RATIO_THRESHOLD
    lower_counts = np.arange(1, count)
    lower_sums = np.cumsum(sorted_values)[:-1]
    lower_means = lower_sums / lower_counts
    upper_means = (sorted_values.sum() - lower_sums) / (count - lower_counts)
    between = (upper_means - lower_means) ** 2 * lower_counts * (count - lower_counts) / count
    split = between.argmax()
    within_std = np.sqrt(max(count * sorted_values.var() - between[split], 0) / (count - 2))
    difference = upper_means[split] - lower_means[split]
    min_difference = max(_MIN_LOG_RATIO_DIFFERENCE, _MIN_STANDARDIZED_DIFFERENCE * within_std)
    # In a cohort of females, the background can form two clusters.
    if difference < min_difference or upper_means[split] <= _DEFAULT_LOG_RATIO_THRESHOLD:
        return _DEFAULT_LOG_RATIO_THRESHOLD
    return float(lower_means[split] + difference / 2)
