"""Distinguish the betas from other measures of each sample: S1.AVG_Beta, S1.Signal, S1.Pval."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum

import numpy as np
import pandas as pd

from jaxtca.io.detect.cell_values import match_pattern
from jaxtca.io.detect.ids import match_known_ids

_BETA_SUFFIX_PATTERN = r"(?i)([ ._:-]+|(?<=\d))(avg[ ._]?)?beta([ ._-]?values?)?$"
# Before a separator, between a digit and a letter, or between lowercase and uppercase.
_TOKEN_BOUNDARY = re.compile(r"(?<=[^\W_])(?=[\W_])|(?<=\d)(?=[A-Za-z])|(?<=[a-z])(?=[A-Z])")
# Two samples of one tissue correlate far more over sites. Betas and their errors correlate less.
_MIN_SAMPLE_CORRELATION = 0.5


class ValueRange(IntEnum):
    """The class of a column's magnitude, ordered from the likeliest to contain methylation."""

    BETAS = 0
    WIDE = 1  # M-values, percentages, and counts of beads or reads
    SIGNALS = 2
    SMALL = 3  # p-values and standard errors
    EMPTY = 4


def compute_magnitudes(values: np.ndarray) -> np.ndarray:
    """Return the 90th percentile of each column's absolute values, or NaN if it has none."""
    sorted_values = np.sort(np.abs(values), axis=0)
    counts = np.count_nonzero(~np.isnan(sorted_values), axis=0)
    return sorted_values[np.ceil(0.9 * (counts - 1)).astype(int), np.arange(values.shape[1])]


def classify_magnitudes(magnitudes: np.ndarray) -> np.ndarray:
    """Return the `ValueRange` of each magnitude."""
    # A third of any sample's sites are methylated, so the magnitude of betas is far above 0.1.
    return np.select(
        [np.isnan(magnitudes), magnitudes < 0.1, magnitudes <= 1.5, magnitudes <= 100],
        [ValueRange.EMPTY, ValueRange.SMALL, ValueRange.BETAS, ValueRange.WIDE],
        ValueRange.SIGNALS,
    )


def has_beta_suffix(names: np.ndarray) -> np.ndarray:
    """Return a mask of the names such as S1.AVG_Beta: an ID, followed by a term for betas."""
    mask = match_pattern(names, "(?i)beta") & ~match_pattern(names, "(?i)^avg[ ._]beta$")
    mask[mask] = strip_beta_suffixes(names[mask]) != names[mask]
    return mask


def strip_beta_suffixes(names: np.ndarray) -> np.ndarray:
    """Reduce names such as S1.AVG_Beta to their IDs."""
    return np.array([re.sub(_BETA_SUFFIX_PATTERN, "", name) for name in names], object)


def beta_suffix_marks_samples(
    names: np.ndarray, values: np.ndarray, known_samples: pd.Index | None
) -> bool:
    """Return whether the samples are exactly the columns with a beta suffix.

    This is false for D1_alpha and D1_beta, which are cell types: their `values` correlate.
    """
    has_suffix = has_beta_suffix(names)
    if not has_suffix.any() or match_known_ids(names[has_suffix], known_samples).any():
        return False
    if match_known_ids(strip_beta_suffixes(names[has_suffix]), known_samples).any():
        return True
    value_ranges = classify_magnitudes(compute_magnitudes(values))
    is_alternative = ~has_suffix & (value_ranges == value_ranges[has_suffix].min())
    if match_known_ids(names[is_alternative], known_samples).any():
        return False
    mean_betas = pd.DataFrame(values[:, has_suffix]).mean(axis=1)
    with warnings.catch_warnings(action="ignore"):  # a constant column has a correlation of NaN
        correlations = pd.DataFrame(values[:, is_alternative]).corrwith(mean_betas)
    return not (correlations > _MIN_SAMPLE_CORRELATION).any()


def find_secondary_measures(names: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
    """Return a mask of the columns that repeat the primary columns' samples with another measure.

    The primary columns are those of the likeliest `ValueRange`. A secondary measure is a prefix or
    suffix that other columns share and the primary ones lack. It must occur for at least two
    samples and a quarter of the primary columns, so that a failed sample is not mistaken for one.
    """
    value_ranges = classify_magnitudes(magnitudes)
    is_primary = value_ranges == value_ranges.min(initial=ValueRange.EMPTY)
    is_secondary = np.zeros(len(names), bool)
    if is_primary.all():
        return is_secondary
    primary_splits = [split for name in names[is_primary] for split in _split_name(name)]
    sample_ids = {sample_id for sample_id, _ in primary_splits} | set(names[is_primary])
    columns_by_measure = defaultdict(list)
    for index in np.flatnonzero(~is_primary):
        for sample_id, measure in _split_name(names[index]):
            if sample_id in sample_ids:
                columns_by_measure[measure].append(index)
    for _, measure in primary_splits:
        columns_by_measure.pop(measure, None)
    # The primary columns can include two measures, such as methylated and unmethylated signals.
    min_column_count = max(is_primary.sum() / 4, 2)
    primary_magnitude = np.median(magnitudes[is_primary])
    for columns in columns_by_measure.values():
        if len(columns) >= min_column_count:
            # Similar magnitudes on both sides of a `ValueRange` threshold are the same measure.
            magnitude = np.median(magnitudes[columns])
            is_secondary[columns] |= not primary_magnitude / 2 < magnitude < 2 * primary_magnitude
    return is_secondary


def extract_sample_ids(names: np.ndarray, known_samples: pd.Index | None) -> np.ndarray | None:
    """Strip a measure that all `names` share, if that gives known samples. Else return None."""
    if known_samples is None or len(names) < 2 or match_known_ids(names, known_samples).any():
        return None
    ids_by_measure = [
        {measure: sample_id for sample_id, measure in _split_name(name)} for name in names
    ]
    for measure in sorted(ids_by_measure[0], key=len):
        if all(measure in ids for ids in ids_by_measure):
            sample_ids = np.array([ids[measure] for ids in ids_by_measure], object)
            # Integer IDs may be column numbers, which match numbered samples by chance.
            is_known = match_known_ids(sample_ids, known_samples)
            if (is_known & match_pattern(sample_ids, r"\D")).any():
                return sample_ids
    return None


def _split_name(name: str) -> Iterator[tuple[str, str]]:
    """Yield each split of `name` into a sample ID and a measure, with "*" marking the ID's side."""
    for boundary in _TOKEN_BOUNDARY.finditer(name):
        prefix = name[: boundary.start()]
        suffix = name[boundary.start() :]
        yield prefix, f"*{suffix}"
        yield suffix.lstrip(" ._:-"), f"{prefix}*"
