"""Feather files (the Arrow IPC format)."""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.ipc

from jaxtca.io.detect.column_roles import MatrixHints
from jaxtca.io.matrix import Matrix
from jaxtca.io.source_file import SourceFile
from jaxtca.io.storage.columnar import open_columnar_matrix

# All rows of a record batch are decoded together. Most writers store 65,536 rows in one, but some
# store the whole table, so the number of columns that are decoded together is limited.
_COLUMN_BLOCK_VALUES = 1 << 23


def open_feather_matrix(file: SourceFile, hints: MatrixHints) -> Matrix:
    """Open the matrix in a Feather file."""
    return open_columnar_matrix(file, _FeatherReader(file.path), hints)


def read_feather_table(file: SourceFile) -> pd.DataFrame:
    """Read a whole Feather file."""
    with pa.OSFile(str(file.path)) as stream:
        return pyarrow.ipc.open_file(stream).read_pandas()


class _FeatherReader:
    """A `ColumnarReader` whose row groups are the file's record batches."""

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        with pa.OSFile(self._path) as stream:
            reader = pyarrow.ipc.open_file(stream)
            self.schema = reader.schema
        self._column_indices = {name: index for index, name in enumerate(self.schema.names)}
        all_groups = range(reader.num_record_batches)
        self.row_group_sizes = list(map(len, self._read_row_groups([0], all_groups)))
        self.chunk_columns = max(_COLUMN_BLOCK_VALUES // max([*self.row_group_sizes, 1]), 1)

    def read_batches(
        self, names: list[str], row_groups: range, batch_rows: int
    ) -> Iterator[pa.RecordBatch]:
        column_indices = [self._column_indices[name] for name in names]
        for row_group in self._read_row_groups(column_indices, row_groups):
            # Arrow returns the columns in file order.
            row_group = row_group.select(names)
            for start in range(0, len(row_group), batch_rows):
                yield row_group.slice(start, batch_rows)

    def _read_row_groups(
        self, column_indices: list[int], row_groups: range
    ) -> Iterator[pa.RecordBatch]:
        options = pyarrow.ipc.IpcReadOptions(included_fields=column_indices, use_threads=False)
        with pa.OSFile(self._path) as stream:
            yield from map(pyarrow.ipc.open_file(stream, options=options).get_batch, row_groups)
