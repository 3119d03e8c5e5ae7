"""Groupings of samples that the sample sheet or the sample IDs record."""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.confounders.groupings import (
    SampleGrouping,
    build_membership_matrix,
    compute_effective_count,
    encode_groups,
)
from jaxtca.data.lookup import find_column
from jaxtca.data.sample_sheet.variables import is_missing
from jaxtca.errors import InputError
from jaxtca.messages import Parameter

CHIP_GROUPING_NAME = "chip"
# With fewer than ten groups, their variance is estimated too imprecisely and fixed effects are
# recommended (Snijders and Bosker, Multilevel Analysis).
_MIN_GROUP_COUNT = 10
# An Illumina barcode has 10 digits (450K) or 12 (EPIC).
_BARCODE_PATTERN = r"(?<!\d)(\d{10,12})(?!\d)"
# A chip of any name precedes its row and column, as in "chip7_R01C02".
_POSITIONED_CHIP_PATTERN = r"(?i)([a-z\d]+)[-_. ]R\d\dC\d\d"
_MIN_BARCODE = 1e9
_ID_STEM_PATTERN = r"^(.+)[-_. ][^-_. ]+$"
_TREND_DEGREE = 3
_ABSORPTION_TOLERANCE = 1e-4


class CandidateGrouping(NamedTuple):
    """A grouping that is to be tested for residual correlation.

    Attributes:
        grouping: The groups of samples with equal values.
        trend_columns: For numbers and dates, which may be a measurement such as age: a cubic
            polynomial in their rank. The grouping is tested after adjusting for it.
    """

    grouping: SampleGrouping
    trend_columns: np.ndarray | None = None


def build_requested_groupings(
    sheet: pd.DataFrame, column_names: Sequence[str]
) -> list[SampleGrouping]:
    """Build a grouping from each of `column_names`, omitting those that repeat a partition.

    Raises:
        InputError: If a column is absent, or its values are all distinct or all equal.
    """
    groupings: dict[bytes, SampleGrouping] = {}
    for name in column_names:
        column = find_column(sheet, name, "cluster")
        grouping = SampleGrouping(str(column.name), encode_groups(parse_labels(column)), "given")
        if not grouping.pair_count or len(grouping.sizes) == 1:
            subject = "All samples" if grouping.pair_count else "No two samples"
            raise InputError(
                f"{subject} have the same {name!r}, so it cannot be used in ",
                Parameter("clusters"),
                ".",
            )
        groupings.setdefault(_get_partition_key(grouping), grouping)
    return list(groupings.values())


def find_candidate_groupings(
    sheet: pd.DataFrame, basis: np.ndarray, exclude: Collection[str]
) -> list[CandidateGrouping]:
    """Find the distinct groupings with many groups that the orthonormal `basis` does not absorb."""
    candidates: dict[bytes, CandidateGrouping] = {}
    for candidate in chain(_group_by_columns(sheet, exclude), group_by_ids(sheet.index)):
        if not has_many_groups(candidate.grouping) or _is_absorbed(candidate.grouping, basis):
            continue
        key = _get_partition_key(candidate.grouping)
        previous = candidates.setdefault(key, candidate)
        # For the same partition, a label is a better name than a measurement.
        if candidate.trend_columns is None and previous.trend_columns is not None:
            candidates[key] = candidate
    return list(candidates.values())


def has_many_groups(grouping: SampleGrouping) -> bool:
    """Test for at least 10 groups of two or more samples, or √n if that is smaller.

    A grouping with fewer belongs among the covariates.
    """
    sizes = grouping.non_singleton_sizes
    min_count = min(_MIN_GROUP_COUNT, np.sqrt(len(grouping.codes)))
    return bool(sizes.size) and round(compute_effective_count(sizes)) >= min_count


def _group_by_columns(sheet: pd.DataFrame, exclude: Collection[str]) -> Iterator[CandidateGrouping]:
    for name, column in sheet.items():
        if name in exclude:
            continue
        labels = parse_labels(column)
        grouping = SampleGrouping(str(name), encode_groups(labels), "sheet")
        is_barcode = labels.dtype.kind in "iuf" and (labels.dropna() >= _MIN_BARCODE).all()
        may_be_measurement = labels.dtype.kind in "iufmM" and not is_barcode
        yield CandidateGrouping(grouping, _build_rank_trend(labels) if may_be_measurement else None)


def group_by_ids(sample_ids: pd.Index) -> Iterator[CandidateGrouping]:
    """Group the samples by the chip in their IDs, and by the ID without its last part."""
    text = sample_ids.astype(str).to_series()
    barcodes = text.str.extract(_BARCODE_PATTERN, expand=False)
    chips = barcodes.fillna(text.str.extract(_POSITIONED_CHIP_PATTERN, expand=False))
    stems = text.str.extract(_ID_STEM_PATTERN, expand=False)
    for name, labels in ((CHIP_GROUPING_NAME, chips), ("ID without its suffix", stems)):
        yield CandidateGrouping(SampleGrouping(name, encode_groups(labels), "sample IDs"))


def parse_labels(column: pd.Series) -> pd.Series:
    """Return numbers and dates unchanged, numeric text as numbers, and other text stripped."""
    if column.dtype.kind in "iufmM":
        return column
    text = column.astype(str).str.strip().mask(is_missing(column))
    numbers = pd.to_numeric(text, errors="coerce")
    return numbers if numbers.nunique() == text.nunique() else text


def _build_rank_trend(values: pd.Series) -> np.ndarray:
    """Build the columns of a polynomial in the rank of `values`; 0 where a value is missing."""
    is_observed = values.notna().to_numpy()
    ranks = np.zeros(len(values))
    ranks[is_observed] = values[is_observed].rank().to_numpy(float) / len(values)
    return np.vander(ranks, _TREND_DEGREE + 1) * is_observed[:, None]


def _is_absorbed(grouping: SampleGrouping, basis: np.ndarray) -> bool:
    """Test whether the indicator of every group of two or more lies in the span of `basis`."""
    coordinates = build_membership_matrix(grouping.codes) @ basis
    r_squared = np.square(coordinates).sum(axis=1) / grouping.sizes
    return bool((r_squared[grouping.sizes > 1] > 1 - _ABSORPTION_TOLERANCE).all())


def _get_partition_key(grouping: SampleGrouping) -> bytes:
    """Return a key that is equal for groupings that differ only in their labels."""
    return encode_groups(grouping.codes).tobytes()
