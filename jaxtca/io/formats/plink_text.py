"""PLINK's tables of dosages: .traw, with a row per variant, and .raw, with a row per sample."""

from itertools import takewhile

import numpy as np
import pandas as pd

from jaxtca.io.detect.cell_values import match_pattern, parse_numbers
from jaxtca.io.detect.column_roles import ColumnRoles
from jaxtca.io.detect.coordinates import parse_positions
from jaxtca.io.detect.header import canonicalize_column_name
from jaxtca.io.detect.ids import build_id_index
from jaxtca.io.formats.delimited import DelimitedTable, spool_table_values
from jaxtca.io.formats.plink import build_sample_ids
from jaxtca.io.genotypes import Genotypes, build_variant_batch, build_variant_frame
from jaxtca.io.matrix import Matrix
from jaxtca.io.storage.spool import SpooledMatrix

# Canonical names of the leading columns.
_TRAW_COLUMNS = ("chr", "snp", "cm", "pos", "counted", "alt")
_RAW_COLUMNS = ("fid", "iid", "sid", "pat", "mat", "sex", "phenotype")


def is_traw_table(table: DelimitedTable) -> bool:
    """Return whether `table` starts with the columns of a .traw file."""
    return tuple(map(canonicalize_column_name, table.names[: len(_TRAW_COLUMNS)])) == _TRAW_COLUMNS


def is_raw_table(table: DelimitedTable) -> bool:
    """Return whether `table` starts with the columns of a .raw file."""
    return "iid" in _list_raw_columns(table)


def open_traw(table: DelimitedTable) -> Genotypes:
    """Parse a .traw file. The effect allele is COUNTED: A1 in PLINK 1.9, but REF in PLINK 2."""
    columns = _find_dosage_columns(table, len(_TRAW_COLUMNS))
    samples = build_id_index([table.names[index] for index in columns], "sample")
    roles = ColumnRoles(1, columns, samples, False, table.detect_decimal_mark(), ())
    spool, (ids, chromosomes, positions, counted, other) = spool_table_values(
        table, roles, [1, 0, 3, 4, 5]
    )
    batch = build_variant_batch(
        ids, chromosomes, np.nan_to_num(parse_positions(positions)), counted, other
    )
    variants = build_variant_frame([batch])
    dosages = SpooledMatrix(spool, pd.Index(variants["variant"]), samples, table.file.fingerprint())
    return Genotypes(dosages, variants, samples)


def open_raw(table: DelimitedTable) -> Matrix:
    """Parse a .raw file as variants × samples. Each variant's label ends in its counted allele."""
    leading_names = _list_raw_columns(table)
    columns = _find_dosage_columns(table, len(leading_names))
    # The columns ID_HET, from `--recode AD`, are the dominance terms.
    columns = columns[~match_pattern(table.names, "_HET$")[columns]]
    labels = build_id_index([table.names[index] for index in columns], "variant")
    id_column = leading_names.index("iid")
    roles = ColumnRoles(id_column, columns, labels, True, table.detect_decimal_mark(), ())
    spool, (individual_ids, family_ids) = spool_table_values(table, roles, [id_column, 0])
    samples = build_sample_ids(family_ids.to_pylist(), individual_ids.to_pylist())
    return SpooledMatrix(spool, labels, samples, table.file.fingerprint())


def _find_dosage_columns(table: DelimitedTable, start: int) -> np.ndarray:
    """Return the named columns from index `start`, except for text columns that a user added."""
    cells = [cell for row in table.preview_rows for cell in row]
    values, is_text = (array.reshape(-1, len(table.names)) for array in parse_numbers(cells, ","))
    is_dosage = match_pattern(table.names, ".") & (np.isfinite(values).any(0) | ~is_text.any(0))
    return start + np.flatnonzero(is_dosage[start:])


def _list_raw_columns(table: DelimitedTable) -> list[str]:
    return list(takewhile(_RAW_COLUMNS.__contains__, map(canonicalize_column_name, table.names)))
