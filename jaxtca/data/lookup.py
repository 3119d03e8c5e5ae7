"""Resolve the names that a user passes: columns of the sample sheet, site IDs and cell types."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from jaxtca.data.aliases import PathLike, SitesLike
from jaxtca.errors import InputError
from jaxtca.io.detect.encoding import open_text_file
from jaxtca.io.detect.ids import build_id_index
from jaxtca.io.source_file import resolve_source_file, translate_read_errors
from jaxtca.io.table_reader import read_table
from jaxtca.messages import format_name_list


def find_column(sheet: pd.DataFrame, name: str, role: str) -> pd.Series:
    """Return a column of the sample sheet, ignoring letter case if that is unambiguous.

    `role` is what the error message calls the column, such as "covariate".
    """
    if name in sheet.columns:
        return sheet[name]
    key = name.strip().casefold()
    matches = [column for column in sheet.columns if str(column).strip().casefold() == key]
    if len(matches) != 1:
        raise InputError(
            f"The {role} {name!r} is not a column of the sample sheet, "
            f"which has {format_name_list(sheet.columns, 20) or 'no columns'}."
        )
    return sheet[matches[0]]


def find_sites(requested: SitesLike, available: pd.Index, source_name: str) -> np.ndarray:
    """Return the indices of the `requested` site IDs in `available`.

    Raises:
        InputError: If none is requested or one is absent. The message names `source_name`.
    """
    if isinstance(requested, pd.Index) and requested.equals(available):
        return np.arange(len(available))
    site_ids = build_id_index(
        pd.Index([requested] if np.isscalar(requested) else list(requested)), "site"
    )
    if site_ids.empty:
        raise InputError("The list of sites is empty.")
    indices = available.get_indexer(site_ids)
    if len(absent_ids := site_ids[indices < 0]):
        raise InputError(f"Sites that are not in {source_name}: {format_name_list(absent_ids)}.")
    return indices


def read_ids(path: PathLike) -> list[str]:
    """Read IDs from a `.txt` file with one per line, or from the index of a table."""
    file = resolve_source_file(path)
    if file.path.suffix != ".txt":
        return list(read_table(path).index)
    with translate_read_errors(file), open_text_file(file) as stream:
        return stream.read().split()


def resolve_cell_types(names: str | Sequence[str], available: pd.Index) -> list[str]:
    """Return the named cell types without duplicates, or raise `InputError` for an unknown one."""
    names = [str(names)] if np.isscalar(names) else list(dict.fromkeys(map(str, names)))
    unknown_names = [name for name in names if name not in available]
    if unknown_names or not names:
        raise InputError(
            f"Unknown cell types {format_name_list(unknown_names)}; there are "
            f"{format_name_list(available, 20)}."
        )
    return names
