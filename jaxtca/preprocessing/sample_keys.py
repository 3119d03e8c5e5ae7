"""Join a table to arrays by file name, barcode, `Basename` or GEO accession."""

import os
import re
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd

from jaxtca.data.aliases import TableLike
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.detect.header import canonicalize_column_name
from jaxtca.io.detect.table_index import set_id_index
from jaxtca.io.table_reader import open_table
from jaxtca.messages import SampleIds, format_name_list
from jaxtca.preprocessing.idat_files import parse_chip_and_position

# For each sample ID, the further labels by which a table may refer to its array.
type SampleKeys = Mapping[str, Iterable[str]]

SAMPLE_SHEET = "sample sheet"
_GEO_ACCESSION = re.compile(r"(?i)GSM\d+")


class ArrayTable:
    """A table with a row for each array, as the user passed it.

    Args:
        table: A path, a DataFrame or a Series.
        name: The table's name in messages.
    """

    def __init__(self, table: TableLike, name: str) -> None:
        self._name = name
        if isinstance(table, str | os.PathLike):
            self._index_by_ids = open_table(table)
        elif isinstance(table, pd.DataFrame | pd.Series):
            self._index_by_ids = lambda ids: set_id_index(pd.DataFrame(table), ids)
        else:
            raise InputError(f"The {name} of IDAT files must be a path or a DataFrame, with IDs.")

    def join_samples(self, keys: SampleKeys) -> tuple[pd.DataFrame, pd.Index]:
        """Return the rows that refer to an array, by sample ID, and the IDs of the other rows.

        Raises:
            InputError: If no row refers to an array, or rows and arrays do not match one to one.
        """
        samples_by_key: dict[str, list[str]] = {}
        for sample, further_keys in keys.items():
            for key in {key.casefold() for key in (*_derive_keys(sample), *further_keys)}:
                samples_by_key.setdefault(key, []).append(sample)
        # A file's own name takes precedence over a barcode or accession in another's.
        samples_by_key |= {sample.casefold(): [sample] for sample in keys}
        table = self._index_by_ids(pd.Index([*keys, *samples_by_key]).unique())
        matches = [samples_by_key.get(str(key).casefold(), []) for key in table.index]
        for key, samples in zip(table.index, matches, strict=True):
            if len(samples) > 1:
                raise InputError(
                    f"{key!r} in the {self._name} refers to several arrays: "
                    f"{format_name_list(samples)}. Add a column Basename with the file names."
                )
        is_matched = np.array([bool(samples) for samples in matches], bool)
        if not is_matched.any():
            raise InputError(
                f"No row of the {self._name} ({format_name_list(table.index, 3)}) refers to an "
                f"IDAT file ({format_name_list(keys, 3)}). It needs Sentrix_ID and "
                "Sentrix_Position, Basename, or GEO accessions."
            )
        sample_ids = pd.Index([samples[0] for samples in matches if samples], name="sample")
        if not sample_ids.is_unique:
            repeated_ids = format_name_list(sample_ids[sample_ids.duplicated()])
            raise InputError(f"The {self._name} has several rows for {repeated_ids}.")
        joined = table[is_matched].set_axis(sample_ids)
        return joined.loc[[name for name in keys if name in sample_ids]], table.index[~is_matched]


def record_unmatched_samples(
    all_samples: pd.Index, joined_samples: pd.Index, unused_ids: pd.Index, diagnostics: Diagnostics
) -> None:
    """Record the arrays that the sample sheet lacks, and its rows that have no array."""
    diagnostics.record_excluded_samples(
        "samples_not_in_table",
        all_samples[~all_samples.isin(joined_samples)],
        f"that are not in the {SAMPLE_SHEET}",
    )
    if len(unused_ids):
        diagnostics.record_warning(
            "table_samples_unused",
            f"{len(unused_ids):,} samples of the {SAMPLE_SHEET} have no IDAT files",
            SampleIds(unused_ids),
            ".",
            item_count=len(unused_ids),
        )


def find_sample_names(sheet: pd.DataFrame) -> pd.Series | None:
    """Return the sheet's own names of its samples, such as Illumina's `Sample_Name`."""
    columns = {canonicalize_column_name(name): column for name, column in sheet.items()}
    aliases = ("samplename", "sampleid", "sample", "id", "name", "title")
    return next((columns[alias] for alias in aliases if alias in columns), None)


def _derive_keys(sample: str) -> list[str]:
    keys = _GEO_ACCESSION.findall(sample)
    if (chip_and_position := parse_chip_and_position(sample)) is not None:
        keys.append("_".join(chip_and_position))
    return keys
