"""R's .rds and .RData files: select the betas or a table from the objects that they contain."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.column_roles import MatrixHints
from jaxtca.io.detect.ids import is_probe_like, match_known_ids
from jaxtca.io.detect.table_index import build_sample_sheet
from jaxtca.io.formats.in_memory import wrap_frame
from jaxtca.io.matrix import Matrix
from jaxtca.io.source_file import SourceFile, get_leaf_name, select_part
from jaxtca.messages import format_name_list

if TYPE_CHECKING:
    from jaxtca.io.formats.r_objects import RTable

_SIGNAL_ASSAYS = {"Green", "Red", "Meth", "Unmeth", "methylated", "unmethylated"}
# minfi's copy numbers and detection p-values.
_AUXILIARY_ASSAYS = {"CN", "detP"}


def open_r_matrix(file: SourceFile, hints: MatrixHints) -> Matrix:
    """Load the object `file.part`, or else the only object that can contain the betas."""
    objects = _load_tables(file)
    names = list(objects)
    if file.part is None:
        names = [name for name in names if get_leaf_name(name) not in _SIGNAL_ASSAYS]
        has_other_assay = any(objects[name].sample_sheet is not None for name in names)
        if len(names) < len(objects) and not has_other_assay:
            raise InputError(
                f"The object contains raw signals ({format_name_list(objects)}), not betas. Save "
                "the result of minfi's getBeta()."
            )
        names = _prefer_names(names, lambda name: _has_probe_ids(objects[name].table))
        names = _prefer_names(names, lambda name: _count_float_columns(objects[name].table) > 1)
        names = _prefer_names(names, lambda name: get_leaf_name(name) not in _AUXILIARY_ASSAYS)
    selected = objects[select_part(names, file.part)]
    matrix = wrap_frame(selected.table, hints, require_ids=True)
    if selected.sample_sheet is not None:
        samples = selected.table.columns.astype(str)
        matrix.sample_sheet = build_sample_sheet(selected.sample_sheet, samples)
    return matrix


def read_r_table(file: SourceFile, known_ids: pd.Index | None) -> pd.DataFrame:
    """Load the table `file.part`, a Bioconductor object's sample sheet, or the only candidate."""
    objects = _load_tables(file)
    names = list(objects)
    if file.part is None:
        sheets = [
            entry.sample_sheet for entry in objects.values() if entry.sample_sheet is not None
        ]
        # The assays of one Bioconductor object share a sample sheet.
        if len(set(map(id, sheets))) == 1:
            return sheets[0]
        if known_ids is None or not is_probe_like(known_ids):
            names = _prefer_names(names, lambda name: not _has_probe_ids(objects[name].table))
        names = _prefer_names(names, lambda name: _has_known_ids(objects[name].table, known_ids))
    selected = objects[select_part(names, file.part)]
    return selected.table if selected.sample_sheet is None else selected.sample_sheet


def _load_tables(file: SourceFile) -> dict[str, "RTable"]:
    # rdata imports xarray, which is slow.
    from jaxtca.io.formats.r_objects import load_r_tables

    return load_r_tables(file)


def _prefer_names(names: list[str], predicate: Callable[[str], bool]) -> list[str]:
    """Return the `names` that satisfy `predicate`, or all of them if none does."""
    return list(filter(predicate, names)) or names


def _count_float_columns(table: pd.DataFrame) -> int:
    return table.select_dtypes("float").shape[1]


def _has_probe_ids(table: pd.DataFrame) -> bool:
    return any(map(is_probe_like, (table.index, table.columns, table.iloc[:, 0].array)))


def _has_known_ids(table: pd.DataFrame, known_ids: pd.Index | None) -> bool:
    non_float_columns = (column for _, column in table.select_dtypes(exclude="floating").items())
    candidates = (table.index, table.columns, *non_float_columns)
    return any(match_known_ids(labels, known_ids).any() for labels in candidates)
