"""GEO series matrices: metadata lines that start with "!", followed by a table of betas."""

import csv
import re
from itertools import takewhile

import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.encoding import open_text_file
from jaxtca.io.source_file import SourceFile

_TABLE_BEGIN = "!series_matrix_table_begin"
_TABLE_END = "!series_matrix_table_end"
_SAMPLE_SHEET_FIELDS = ("title", "source_name", "description", "characteristics")

TRUNCATED_TABLE_MESSAGE = f"The file is truncated: {_TABLE_END} is missing."


def is_series_matrix(file: SourceFile) -> bool:
    """Return whether a text file is a GEO series matrix."""
    with open_text_file(file) as stream:
        return stream.read(1000).lstrip().startswith(("!Series_", "!Sample_", _TABLE_BEGIN))


def find_table_start(file: SourceFile) -> int:
    """Return the number of lines that precede the table of a series matrix."""
    with open_text_file(file) as stream:
        for line_number, line in enumerate(stream, 1):
            if line.startswith(_TABLE_BEGIN):
                return line_number
    raise InputError(f"The file is truncated: {_TABLE_BEGIN} is missing.")


def find_table_end(text: str) -> int | None:
    """Return the offset in `text` at which the table ends, or None if it continues."""
    offset = text.find(_TABLE_END)
    return None if offset < 0 else offset


def read_geo_sample_sheet(file: SourceFile) -> pd.DataFrame | None:
    """Read the samples' metadata as unparsed text, with the accessions in the first column.

    Returns None if the text file is not a series matrix or lists no samples.
    """
    rows = _read_sample_rows(file) if is_series_matrix(file) else []
    accessions = next((row[1:] for row in rows if row[0] == "!Sample_geo_accession"), None)
    if accessions is None:
        return None
    records = [{"sample": accession} for accession in accessions]
    for label, *cells in rows:
        if len(cells) != len(records):
            raise InputError(
                f"{label} has {len(cells):,} values for {len(records):,} samples. The file may be "
                "truncated."
            )
        field_name = label.removeprefix("!Sample_").removesuffix("_ch1")
        if field_name in _SAMPLE_SHEET_FIELDS:
            for record, cell in zip(records, cells, strict=True):
                _add_field(record, field_name, cell)
    return pd.DataFrame(records, dtype=object)


def _read_sample_rows(file: SourceFile) -> list[list[str]]:
    with open_text_file(file) as stream:
        metadata = "".join(takewhile(lambda line: not line.startswith(_TABLE_BEGIN), stream))
    # Submitted text can contain line breaks, so only a "!" starts a new entry.
    entries = re.split(r"[\r\n](?=!)", metadata)
    lines = (re.sub(r"[\r\n]+", " ", entry.rstrip("\r\n")) for entry in entries)
    return list(csv.reader((line for line in lines if line.startswith("!Sample_")), "excel-tab"))


def _add_field(record: dict[str, str], field_name: str, cell: str) -> None:
    key = field_name
    value = cell
    # One line can have a different characteristic for each sample, so each cell includes its key.
    if field_name == "characteristics" and ":" in cell:
        key, value = cell.split(": " if ": " in cell else ":", 1)
        key = "sample.1" if key.strip() == "sample" else key.strip()
    if value.strip():
        record[key] = f"{record[key]}; {value}" if key in record else value
