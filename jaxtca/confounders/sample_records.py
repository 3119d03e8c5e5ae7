"""What the sample sheet and the sample IDs record about each sample, as partitions.

They are the evidence on which a latent factor that correlates with the phenotype is decided.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.confounders.candidate_groupings import CHIP_GROUPING_NAME, group_by_ids, parse_labels
from jaxtca.data.sample_sheet.batch_labels import is_barcode
from jaxtca.data.sample_sheet.dates import parse_dates
from jaxtca.errors import InputError

# These are matched against the lower-case words of a column's name, joined by spaces.
_BATCH_NAME = re.compile(
    r"batch|chip|sentrix|barcode|\b(?:(?:amp|sample)?plate|slide|run|lot)s?(?:id|no|num)?\b"
    r"|\b(?:extract|scan|bisul|hybridi)"
)
# A batch does not lie within one position, or within a range of a control probe's intensity.
_NON_BATCH_TECHNICAL_NAME = re.compile(
    r"position|\b(?:pos|row|col|column|well|array|control probes?)\b"
)
# The date of one of these describes the donor.
_CLINICAL_NAME = re.compile(r"birth|\bdob\b|diagnos|onset|death|being")
# A technical record is known for most samples. One that only the cases have is clinical.
_MAX_TECHNICAL_MISSING_PROPORTION = 0.25
_ID_POSITION_PATTERNS = {"row on the chip": r"(?i)R(\d\d)C\d\d", "position": r"(?i)(R\d\dC\d\d)"}
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class SampleRecord(NamedTuple):
    """A partition of the samples by one recorded variable.

    Attributes:
        name: The column of the sample sheet, or a description of the part of the IDs.
        codes: Each sample's stratum, as consecutive integers from 0. Missing values form a stratum.
        is_technical: Whether it describes the processing of a sample, not its donor.
        is_batch: Whether the samples of a stratum were processed together, as on a chip or a plate.
    """

    name: str
    codes: np.ndarray
    is_technical: bool
    is_batch: bool


def find_sample_records(sheet: pd.DataFrame) -> list[SampleRecord]:
    """Find the records in the IDs that index `sheet`, and in its columns.

    A record has at least two strata, and on average at least two samples in each.
    """
    records = [*_read_id_records(sheet.index)]
    for name, column in sheet.items():
        records += _read_column_records(str(name), column)
    return [record for record in records if 1 < record.codes.max() + 1 <= len(sheet) / 2]


def _read_id_records(sample_ids: pd.Index) -> Iterator[SampleRecord]:
    for grouping, _ in group_by_ids(sample_ids):
        is_chip = grouping.name == CHIP_GROUPING_NAME
        yield SampleRecord(grouping.name, grouping.codes, is_chip, is_chip)
    for name, pattern in _ID_POSITION_PATTERNS.items():
        labels = sample_ids.astype(str).str.extract(pattern, expand=False)
        yield SampleRecord(name, _encode_strata(labels), is_technical=True, is_batch=False)


def _read_column_records(name: str, column: pd.Series) -> Iterator[SampleRecord]:
    """Yield the strata of equal values and, for many ordered values, those of similar values."""
    labels = parse_labels(column)
    if labels.dtype.kind not in "iufmM":
        # Dates whose order of day and month is ambiguous are still valid labels.
        with suppress(InputError):
            dates = parse_dates(labels)
            labels = labels if dates is None else dates
    words = " ".join(_WORD.findall(name)).lower()
    is_non_batch = bool(_NON_BATCH_TECHNICAL_NAME.search(words))
    has_batch_name = bool(_BATCH_NAME.search(words))
    is_batch = is_barcode(labels.dropna()) or (has_batch_name and not is_non_batch)
    is_technical = is_batch or is_non_batch or labels.dtype.kind == "M"
    if _CLINICAL_NAME.search(words) or labels.isna().mean() > _MAX_TECHNICAL_MISSING_PROPORTION:
        is_technical = is_batch = False
    yield SampleRecord(name, _encode_strata(labels), is_technical, is_batch)
    # √n quantile bins leave about 1 / n of a linear trend's variance, at a cost of √n of the n
    # degrees of freedom. Equal values stay in one bin.
    bin_count = round(np.sqrt(len(labels)))
    if labels.dtype.kind in "iufmM" and labels.nunique() > 2 * bin_count:
        bins = np.ceil(labels.rank(pct=True) * bin_count)
        yield SampleRecord(name, _encode_strata(bins), is_technical, is_batch=False)


def _encode_strata(labels: pd.Series | pd.Index) -> np.ndarray:
    return pd.factorize(labels, use_na_sentinel=False)[0]
