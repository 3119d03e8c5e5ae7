"""Find the matrices and data frames in the nested lists and S4 objects of an R file."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.formats.r_conversion import RValue, build_data_frame, convert_to_floats, read_r_file
from jaxtca.io.source_file import SourceFile

_MAX_NESTING_DEPTH = 12

# The names of the list elements and slots that lead to an object.
type _ObjectPath = tuple[str, ...]


@dataclass(frozen=True)
class RTable:
    """A matrix or data frame and, if it is an assay of a Bioconductor object, the sample sheet."""

    table: pd.DataFrame
    sample_sheet: pd.DataFrame | None = None


def load_r_tables(file: SourceFile) -> dict[str, RTable]:
    """Load every non-empty matrix and data frame in `file`, keyed by its slash-separated path."""
    entries = _find_tables(read_r_file(file.path), (), set())
    return {"/".join(path) or file.path.stem: entry for path, entry in entries if entry.table.size}


def _find_tables(
    node: RValue, path: _ObjectPath, visited_ids: set[int]
) -> Iterator[tuple[_ObjectPath, RTable]]:
    if isinstance(node, pd.DataFrame):
        yield path, RTable(node)
    elif getattr(node, "ndim", 0) == 2 and node.dtype.kind in "fiu":
        yield path, RTable(_convert_matrix(node))
    elif id(node) in visited_ids or len(path) > _MAX_NESTING_DEPTH:
        return
    elif hasattr(node, "colData") and hasattr(node, "assays"):
        yield from _find_experiment_assays(node, path)
    elif hasattr(node, "phenoData") and hasattr(node, "assayData"):  # a Biobase eSet
        for assay_path, assay in _find_tables(node.assayData, path, visited_ids):
            yield assay_path, RTable(assay.table, node.phenoData.data)
    elif hasattr(node, "listData") and hasattr(node, "nrows"):
        yield path, RTable(_convert_s4_frame(node))
    else:
        visited_ids.add(id(node))
        for key, child in _get_children(node).items():
            yield from _find_tables(child, (*path, str(key)), visited_ids)


def _get_children(node: RValue) -> Mapping[str, RValue]:
    if isinstance(node, SimpleNamespace):
        return vars(node)
    if isinstance(node, Mapping):
        return {**(getattr(node, "frame", None) or {}), **node}
    if isinstance(node, list):
        return {str(number): item for number, item in enumerate(node, 1)}
    return {}


def _find_experiment_assays(
    experiment: RValue, path: _ObjectPath
) -> Iterator[tuple[_ObjectPath, RTable]]:
    """Yield the assays of a SummarizedExperiment, with the labels that it stores separately."""
    sample_sheet = _convert_s4_frame(experiment.colData)
    ranges = getattr(getattr(experiment, "rowRanges", None), "ranges", None)
    row_names = _get_string_slot(ranges, "NAMES") or _get_string_slot(experiment, "NAMES")
    assays = list(_find_tables(experiment.assays, (), set()))
    if not assays:
        raise InputError(
            "The object's assays are not plain matrices (they may be stored in an HDF5 file). Save "
            "as.matrix(assay(x))."
        )
    for assay_path, assay in assays:
        table = assay.table if row_names is None else assay.table.set_axis(row_names)
        if not isinstance(sample_sheet.index, pd.RangeIndex):
            table = table.set_axis(sample_sheet.index, axis=1)
        yield (*path, assay_path[-1]), RTable(table, sample_sheet)


def _get_string_slot(node: RValue, slot_name: str) -> list[str] | None:
    """Return the strings in a slot of an S4 object, or None if the slot is absent or NULL."""
    strings = getattr(node, slot_name, None)
    return strings.tolist() if isinstance(strings, np.ndarray) else None


def _convert_matrix(node: RValue) -> pd.DataFrame:
    if isinstance(node, np.ndarray):
        return pd.DataFrame(convert_to_floats(node), copy=False)
    labels = (node.indexes.get(dimension) for dimension in node.dims)
    return pd.DataFrame(convert_to_floats(node.to_numpy()), *labels, copy=False)


def _convert_s4_frame(node: RValue) -> pd.DataFrame:
    columns = node.listData or {}
    row_names = _get_string_slot(node, "rownames")
    index = pd.RangeIndex(node.nrows[0]) if row_names is None else pd.Index(row_names)
    return build_data_frame(list(columns), list(columns.values()), index)
