"""Open the matrix and the per-sample tables, and align them by sample ID."""

import os
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress

import numpy as np
import pandas as pd

from jaxtca.data.aliases import BetasLike, TableLike
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.detect.ids import build_id_index
from jaxtca.io.detect.table_index import set_id_index
from jaxtca.io.matrix import Matrix, MatrixView
from jaxtca.io.matrix_reader import open_matrix
from jaxtca.io.table_reader import open_table
from jaxtca.messages import SampleIds, format_name_list


class _TableSource:
    """A per-sample table as the user passed it: a path, a DataFrame, a Series or an array.

    Attributes:
        name: The table's name in messages, such as "sample sheet".
        is_file: Whether it is read from a path.
        is_labeled: False for an array, which is aligned by position.
    """

    def __init__(self, table: TableLike, name: str) -> None:
        self.name = name
        self.is_file = isinstance(table, str | os.PathLike)
        self.is_labeled = self.is_file or isinstance(table, pd.DataFrame | pd.Series)
        self._read: Callable[[pd.Index | None], object] = lambda _: table
        if isinstance(table, str | os.PathLike):
            self._read = open_table(table)

    def load_frame(self, sample_ids: pd.Index | None) -> pd.DataFrame:
        """Return the table with text labels. `sample_ids` help to identify its ID column."""
        table = self._read(sample_ids)
        try:
            frame = pd.DataFrame(np.asarray(table) if hasattr(table, "device") else table)
        except (ValueError, TypeError) as error:
            raise InputError(f"The {self.name} must be a table with one row per sample.") from error
        if self.is_labeled and _has_row_numbers(frame):
            frame = _index_by_id_column(frame, self.name, sample_ids)
        try:
            frame = frame.set_axis(build_id_index(frame.index, "sample"))
            return frame.set_axis(build_id_index(frame.columns, "column").rename(None), axis=1)
        except InputError as error:
            raise InputError(f"In the {self.name}: ", error.message) from None

    def align_frame(
        self, sample_ids: pd.Index, among: str, diagnostics: Diagnostics
    ) -> pd.DataFrame:
        """Return the table indexed by IDs in the spelling of `sample_ids`; see `align_table`."""
        frame = self.load_frame(sample_ids)
        if not self.is_labeled:
            _validate_row_count(len(frame), len(sample_ids), self.name)
            return frame.set_axis(sample_ids)
        frame = _respell_sample_ids(frame, sample_ids, self.name, diagnostics)
        _report_unmatched_samples(frame.index, sample_ids, self.name, among, diagnostics)
        return frame


def align_inputs(
    betas: BetasLike, tables: Mapping[str, TableLike], diagnostics: Diagnostics
) -> tuple[Matrix, dict[str, pd.DataFrame]]:
    """Return the matrix and the tables for the samples that all share, in the matrix's order.

    The keys of `tables` name the tables in messages.

    Raises:
        InputError: If an input cannot be read, or no sample is in all of them.
    """
    sources = [_TableSource(table, name) for name, table in tables.items()]
    matrix = _open_oriented_matrix(betas, sources, diagnostics)
    frames = {
        source.name: source.align_frame(matrix.samples, "the betas", diagnostics)
        for source in sources
    }
    is_shared = np.ones(len(matrix.samples), bool)
    for frame in frames.values():
        is_shared &= matrix.samples.isin(frame.index)
    if not is_shared.any():
        raise InputError(f"No sample is in all of: betas, {', '.join(frames)}.")
    matrix = select_matrix_samples(matrix, is_shared)
    return matrix, {name: frame.loc[matrix.samples] for name, frame in frames.items()}


def align_table(
    table: TableLike,
    samples: pd.Index,
    name: str,
    diagnostics: Diagnostics,
    *,
    among: str = "the analysis",
) -> pd.DataFrame:
    """Load a per-sample table, and index it by IDs in the spelling of `samples`.

    The result keeps the table's own rows and order, so it may have more or fewer than `samples`.

    Args:
        table: A path, DataFrame or Series, or an array in the order of `samples`.
        samples: The sample IDs being analysed.
        name: The table's name in messages.
        diagnostics: Receives the respelled IDs, and the samples that only one side has.
        among: The origin of `samples`, for messages.

    Raises:
        InputError: If no ID matches, or an array's length differs from that of `samples`.
    """
    return _TableSource(table, name).align_frame(samples, among, diagnostics)


def select_matrix_samples(matrix: Matrix, mask: np.ndarray) -> Matrix:
    """Return a view of the samples where `mask` is true."""
    return matrix if mask.all() else MatrixView(matrix, np.flatnonzero(mask))


def _open_oriented_matrix(
    betas: BetasLike, sources: list[_TableSource], diagnostics: Diagnostics
) -> Matrix:
    """Open the matrix. The first labelled table identifies its sample axis, or labels an array."""
    first_labeled = next((source for source in sources if source.is_labeled), None)
    table_ids = None
    if first_labeled is not None:
        # A file whose ID column is ambiguous on its own is labelled later, with the matrix's IDs.
        with suppress(InputError) if first_labeled.is_file else nullcontext():
            table_ids = first_labeled.load_frame(None).index
    matrix = MatrixView(open_matrix(betas, samples=table_ids))
    diagnostics.extend(matrix.notes)
    if 0 in matrix.shape:
        raise InputError(f"The betas are empty: {matrix.shape[0]} × {matrix.shape[1]}.")
    if not matrix.labelled and first_labeled is not None and table_ids is not None:
        _validate_row_count(len(table_ids), len(matrix.samples), first_labeled.name)
        matrix.samples = table_ids
    return matrix


def _has_row_numbers(frame: pd.DataFrame) -> bool:
    return frame.index.name is None and frame.index.dtype.kind in "iu"


def _index_by_id_column(
    frame: pd.DataFrame, name: str, sample_ids: pd.Index | None
) -> pd.DataFrame:
    """Replace row numbers, as `pd.read_csv` leaves them, by the column that holds the IDs."""

    def count_matches(table: pd.DataFrame) -> int:
        return 0 if sample_ids is None else int(table.index.astype(str).isin(sample_ids).sum())

    with suppress(InputError):  # there is no ID column, so the row numbers remain
        labeled = set_id_index(frame.reset_index(drop=True), sample_ids)
        if not _has_row_numbers(labeled) and count_matches(labeled) >= count_matches(frame):
            return labeled
    # Row numbers from 0 match all but one of the IDs 1..n, each to the wrong sample.
    is_zero_based = sample_ids is not None and frame.index.min() == 0 and "0" not in sample_ids
    if sample_ids is not None and is_zero_based and count_matches(frame):
        raise InputError(
            f"The {name} have row numbers from 0 instead of sample IDs such as "
            f"{format_name_list(sample_ids, 3)}. Set the index to the IDs, or pass an array to "
            "align by position."
        )
    return frame


def _validate_row_count(row_count: int, sample_count: int, name: str) -> None:
    if row_count != sample_count:
        raise InputError(
            f"An array without IDs is aligned by position, but there are {sample_count:,} samples "
            f"in the analysis and {row_count:,} in the {name}."
        )


def _make_r_name(name: str) -> str:
    """Rewrite a column name as R's `read.csv` does."""
    return re.sub(r"[^\w.]", ".", name if re.match(r"[^\W\d_]|\.(?!\d)", name) else f"X{name}")


def _respell_sample_ids(
    table: pd.DataFrame, sample_ids: pd.Index, name: str, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Rename the table's IDs that differ from `sample_ids` only by R's renaming or letter case."""
    for difference, normalize in (("R's renaming", _make_r_name), ("letter case", str.casefold)):
        unmatched_ids = sample_ids.difference(table.index)
        unmatched_table_ids = table.index.difference(sample_ids)
        keys = unmatched_ids.map(normalize)
        table_keys = unmatched_table_ids.map(normalize)
        if not (len(keys) and len(table_keys) and keys.is_unique and table_keys.is_unique):
            continue
        indices = keys.get_indexer(table_keys)
        is_matched = indices >= 0
        pairs = zip(
            unmatched_table_ids[is_matched], unmatched_ids[indices[is_matched]], strict=True
        )
        if renamed := dict(pairs):
            table = table.rename(index=renamed)
            diagnostics.record_warning(
                "sample_ids_respelled",
                f"{len(renamed):,} sample IDs of the {name} match the betas' apart from "
                f"{difference}",
                SampleIds(next(iter(renamed.items()))),
                ".",
                item_count=len(renamed),
            )
    return table


def _report_unmatched_samples(
    table_ids: pd.Index, sample_ids: pd.Index, name: str, among: str, diagnostics: Diagnostics
) -> None:
    absent_ids = sample_ids[~sample_ids.isin(table_ids)]
    if len(absent_ids) == len(sample_ids):
        raise InputError(
            f"No sample ID of the {name} ({format_name_list(table_ids, 3)}) is among those being "
            f"analysed ({format_name_list(sample_ids, 3)})."
        )
    diagnostics.record_excluded_samples(
        "samples_not_in_table", absent_ids, f"that are not in the {name}"
    )
    if len(unused_ids := table_ids[~table_ids.isin(sample_ids)]):
        diagnostics.record_warning(
            "table_samples_unused",
            f"{len(unused_ids):,} samples of the {name} are not in {among}",
            SampleIds(unused_ids),
            ".",
            item_count=len(unused_ids),
        )
