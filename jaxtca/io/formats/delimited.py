"""Delimited text, alone or as a section of a GEO or Illumina file."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from itertools import islice, takewhile
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from jaxtca.concurrency import map_on_io_threads
from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import (
    detect_decimal_mark,
    normalize_strings,
    parse_numbers,
    unescape_formulas,
)
from jaxtca.io.detect.column_roles import (
    ColumnRoles,
    MatrixHints,
    TablePreview,
    detect_column_roles,
    find_blank_rows,
)
from jaxtca.io.detect.encoding import open_text_file
from jaxtca.io.detect.header import (
    TextRows,
    find_header,
    find_implied_header,
    is_blank,
    merge_second_header,
)
from jaxtca.io.detect.table_index import set_id_index
from jaxtca.io.formats import geo, illumina
from jaxtca.io.matrix import Matrix
from jaxtca.io.source_file import SourceFile
from jaxtca.io.storage.spool import MatrixSpool, SpooledMatrix
from jaxtca.messages import format_name_list

if TYPE_CHECKING:
    from _csv import Reader

_METADATA_LINE = re.compile(r"##[\w.:-]+=")
_SEPARATORS = ["\t", ";", ",", "|", " "]
# The size of the preview from which the header and the column roles are detected.
_MAX_PREVIEW_LINES = 1000
_MAX_PREVIEW_CHARACTERS = 1 << 20
_MIN_PREVIEW_LINES = 4
# The parts of the preview from which the separator and the decimal mark are detected.
_SEPARATOR_PREVIEW_LINES = 60
_SEPARATOR_PREVIEW_LINE_LENGTH = 600
_DECIMAL_MARK_PREVIEW_COLUMNS = 1000
_TABLE_CHUNK_CHARACTERS = 1 << 23
_MATRIX_CHUNK_CHARACTERS = 1 << 21
_COLUMN_CHUNK_VALUES = 1 << 24
# A private-use character that is appended as the last line. It becomes part of another cell only
# after an unclosed quotation mark.
_SENTINEL = "\ue000"


class _Container(Enum):
    """The kind of file that a table is in."""

    PLAIN = auto()
    GEO = auto()
    ILLUMINA = auto()

    def find_table_end(self, text: str) -> int | None:
        """Return the offset in `text`, which has whole lines, at which the table ends, or None."""
        if self is _Container.GEO:
            return geo.find_table_end(text)
        return illumina.find_section_end(text) if self is _Container.ILLUMINA else None


@dataclass(frozen=True)
class DelimitedTable:
    """The location and dialect of a table in a text file.

    Attributes:
        names: The column names.
        preview_rows: The first data rows.
        line_offsets: For each of those, the number of lines that precede it in the file.
    """

    file: SourceFile
    container: _Container
    separator: str
    names: list[str]
    preview_rows: TextRows
    line_offsets: list[int]

    def read_chunks(self, chunk_characters: int) -> Iterator[str]:
        """Yield the data rows as text, in whole lines and about `chunk_characters` at a time."""
        with open_text_file(self.file) as stream:
            deque(islice(stream, self.line_offsets[0]), maxlen=0)
            while chunk := stream.read(chunk_characters):
                chunk += stream.readline()
                end = self.container.find_table_end(chunk)
                yield chunk[:end]
                if end is not None:
                    return
        if self.container is _Container.GEO:
            raise InputError(geo.TRUNCATED_TABLE_MESSAGE)

    def split_cells(self, chunk: str) -> pa.Array:
        """Split a chunk into its cells, in row-major order.

        Arrow's CSV reader has an overhead for each column of each chunk. Splitting the lines is
        1.7 times as fast with 1,000 columns, and 5 times with 5,000. Chunks with irregular lines
        fall back to the csv module.
        """
        unquoted = self._remove_quotes(chunk.encode())
        lines = pa.array([line for line in unquoted.splitlines() if line], pa.large_string())
        rows = pc.split_pattern(lines, self.separator)
        if pc.all(pc.equal(pc.list_value_length(rows), len(self.names))).as_py():
            return rows.flatten()
        cells = [cell for row in self._parse_irregular_rows(chunk) for cell in row]
        return pa.array(cells, pa.large_string())

    def detect_decimal_mark(self) -> str:
        """Return the decimal mark of the first rows."""
        rows = (row[:_DECIMAL_MARK_PREVIEW_COLUMNS] for row in self.preview_rows)
        return detect_decimal_mark([cell for row in rows for cell in row])

    def take_column(self, cells: pa.Array, column_index: int) -> pa.Array:
        """Return one column of the result of `split_cells`."""
        return cells.take(np.arange(column_index, len(cells), len(self.names)))

    def read_columns(self, column_indices: Sequence[int]) -> list[pa.ChunkedArray]:
        """Read the given columns as text. The others are in memory for only a chunk at a time."""

        def extract_columns(chunk: str) -> list[pa.Array]:
            cells = self.split_cells(chunk)
            return [self.take_column(cells, index) for index in column_indices]

        chunks = list(map_on_io_threads(extract_columns, self.read_chunks(_TABLE_CHUNK_CHARACTERS)))
        return [pa.chunked_array(column_chunks) for column_chunks in zip(*chunks, strict=True)]

    def _remove_quotes(self, chunk: bytes) -> bytes:
        """Remove quotes that escape nothing, as around R's IDs. Return b"" if any are needed."""
        if b'"' not in chunk:
            return chunk
        parts = chunk.split(b'"')
        is_balanced = len(parts) % 2 == 1
        has_doubled_quotes = not all(parts[2:-1:2])
        has_quoted_delimiter = re.search(f"[\r\n{self.separator}]".encode(), b"".join(parts[1::2]))
        is_removable = is_balanced and not (has_doubled_quotes or has_quoted_delimiter)
        return b"".join(parts) if is_removable else b""

    def _parse_irregular_rows(self, chunk: str) -> Iterator[list[str]]:
        """Parse a chunk that has quoted delimiters, blank lines or rows of varying length."""
        column_count = len(self.names)
        # A row may omit trailing unnamed columns.
        min_field_count = max(
            (number for number, name in enumerate(self.names, 1) if name), default=column_count
        )
        lines = io.StringIO(f"{chunk}\n{_SENTINEL}", newline="")
        for row in _create_csv_reader(lines, self.separator):
            if is_blank(row) or row == [_SENTINEL]:
                continue
            if row[-1].endswith(_SENTINEL):
                raise InputError(f"A quotation mark is not closed, in the row of {row[0][:40]!r}.")
            is_short = len(row) < min_field_count
            if is_short or not is_blank(row[column_count:]):
                cause = "The file may be truncated" if is_short else "A separator may be unquoted"
                raise InputError(
                    f"The row that starts with {format_name_list([cell[:40] for cell in row[:2]])} "
                    f"has {len(row):,} fields, but the table has {column_count:,} columns. {cause}."
                )
            yield _resize_row(row, column_count)


def locate_delimited_table(
    file: SourceFile, section_names: Sequence[str] = illumina.TABLE_SECTIONS
) -> DelimitedTable:
    """Detect the start, separator and header of the table in a text file.

    In an Illumina file, the table is the first section with one of the `section_names`.
    """
    if geo.is_series_matrix(file):
        container, start_line = _Container.GEO, geo.find_table_start(file)
    elif illumina.has_sections(file, section_names):
        container, start_line = (
            _Container.ILLUMINA,
            illumina.find_section_start(file, section_names),
        )
    else:
        container, start_line = _Container.PLAIN, _count_metadata_lines(file)
    lines = _read_preview_lines(file, container, start_line)
    if container is _Container.GEO and sum(bool(line.strip()) for line in lines) < 2:
        raise InputError(
            "The series matrix has no betas: GEO keeps them in a supplementary file. It can "
            "still serve as the sample sheet."
        )
    separator = _detect_separator(lines)
    reader = _create_csv_reader(lines, separator)
    rows = []
    line_offsets = [start_line]
    for row in reader:
        rows.append(row)
        line_offsets.append(start_line + reader.line_num)
    header_index, names = find_implied_header(rows, file.path.name) or find_header(rows)
    data_indices = [
        index for index in range(header_index + 1, len(rows)) if not is_blank(rows[index])
    ]
    return DelimitedTable(
        file=file,
        container=container,
        separator=separator,
        names=names,
        preview_rows=[_resize_row(rows[index], len(names)) for index in data_indices],
        line_offsets=[line_offsets[index] for index in data_indices],
    )


def read_delimited_table(file: SourceFile) -> pd.DataFrame:
    """Read all cells as unparsed text. For a GEO series matrix, read the sample sheet."""
    if (sample_sheet := geo.read_geo_sample_sheet(file)) is not None:
        return sample_sheet
    table = locate_delimited_table(file)
    columns = map(pd.arrays.ArrowExtensionArray, table.read_columns(range(len(table.names))))
    return pd.DataFrame(dict(enumerate(columns))).set_axis(table.names, axis=1)


def open_delimited_matrix(file: SourceFile, hints: MatrixHints) -> Matrix:
    """Parse the matrix in a text file once, into a spool."""
    file_fingerprint = file.fingerprint()
    table = locate_delimited_table(file, illumina.MATRIX_SECTIONS)
    if (names := merge_second_header(table.names, table.preview_rows)) is not None:
        table = replace(
            table,
            names=names,
            preview_rows=table.preview_rows[1:],
            line_offsets=table.line_offsets[1:],
        )
    roles = detect_column_roles(_build_preview(table), hints)
    if roles.id_column is None:
        raise InputError(
            "No column contains IDs: the first row is "
            f"{format_name_list(table.preview_rows[0], 3)}. Save the matrix with its row names."
        )
    spool, labels = spool_table_values(table, roles, roles.label_columns)
    sites, samples = roles.build_axes(roles.build_row_ids(labels))
    matrix = SpooledMatrix(spool, sites, samples, file_fingerprint)
    if (sample_sheet := geo.read_geo_sample_sheet(file)) is not None:
        matrix.sample_sheet = set_id_index(sample_sheet, samples, infer_types=True)
    return roles.attach_diagnostics(matrix)


def spool_table_values(
    table: DelimitedTable, roles: ColumnRoles, label_columns: Sequence[int]
) -> tuple[MatrixSpool, list[pa.Array]]:
    """Parse the value columns into a sites × samples spool, and return the `label_columns` as text.

    The first label column names the rows in errors.
    """
    label_chunks: list[list[pa.Array]] = []

    def stream_values() -> Iterator[np.ndarray]:
        parse_chunk = partial(_parse_matrix_chunk, table, roles, label_columns)
        chunks = table.read_chunks(_MATRIX_CHUNK_CHARACTERS)
        for labels, values in map_on_io_threads(parse_chunk, chunks):
            label_chunks.append(labels)
            yield values

    row_bytes = sum(map(len, table.preview_rows[-1])) + len(table.names)
    expected_value_count = table.file.path.stat().st_size // row_bytes * len(roles.value_columns)
    column_chunks = _transpose_blocks(stream_values()) if roles.is_transposed else [stream_values()]
    spool = MatrixSpool(column_chunks, expected_value_count)
    return spool, [pa.concat_arrays(chunks) for chunks in zip(*label_chunks, strict=True)]


def _count_metadata_lines(file: SourceFile) -> int:
    """Count the leading "##" lines, of which a .pvar file can have thousands."""
    with open_text_file(file) as stream:
        return sum(1 for _ in takewhile(_METADATA_LINE.match, stream))


def _read_preview_lines(file: SourceFile, container: _Container, start_line: int) -> list[str]:
    lines = []
    non_blank_count = 0
    character_count = 0
    with open_text_file(file) as stream:
        for line in islice(stream, start_line, None):
            if container.find_table_end(line) is not None:
                break
            lines.append(line)
            non_blank_count += bool(line.strip())
            character_count += len(line)
            is_large = character_count > _MAX_PREVIEW_CHARACTERS
            if non_blank_count >= (_MIN_PREVIEW_LINES if is_large else _MAX_PREVIEW_LINES):
                break
    return lines


def _detect_separator(lines: list[str]) -> str:
    from clevercsv import Detector

    line_starts = [
        line.strip("\r\n")[:_SEPARATOR_PREVIEW_LINE_LENGTH] for line in lines if line.strip()
    ]
    preview = "\n".join(line_starts[:_SEPARATOR_PREVIEW_LINES]).replace("\0", "")
    dialect = Detector().detect(preview, _SEPARATORS, method="consistency", skip=True)
    return (dialect and dialect.delimiter) or ","  # a single column has no separator


def _create_csv_reader(lines: Iterable[str], separator: str) -> "Reader":
    if separator == " ":
        lines = (line.strip() for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True)


def _resize_row(row: list[str], column_count: int) -> list[str]:
    return row[:column_count] + [""] * (column_count - len(row))


def _build_preview(table: DelimitedTable) -> TablePreview:
    cells = np.array(table.preview_rows, object)
    decimal_mark = table.detect_decimal_mark()
    parsed = parse_numbers(cells.ravel(), decimal_mark, allow_percent=True)
    return TablePreview(
        names=table.names,
        values=parsed.values.reshape(cells.shape),
        is_non_numeric=parsed.is_non_numeric.reshape(cells.shape),
        get_column=lambda index: cells[:, index],
        decimal_mark=decimal_mark,
        file_name=table.file.path.name,
    )


def _parse_matrix_chunk(
    table: DelimitedTable, roles: ColumnRoles, label_columns: Sequence[int], chunk: str
) -> tuple[list[pa.Array], np.ndarray]:
    """Return the label columns and the values of a chunk of text."""
    cells = table.split_cells(chunk)
    labels = [
        unescape_formulas(normalize_strings(table.take_column(cells, index)))
        for index in label_columns
    ]
    is_value = np.zeros((len(labels[0]), len(table.names)), bool)
    is_value[:, roles.value_columns] = True
    values = roles.parse_values(cells.filter(is_value.ravel()), labels[0])
    if (is_blank_row := find_blank_rows(labels[0], values)).any():
        return [column.filter(~is_blank_row) for column in labels], values[~is_blank_row]
    return labels, values


def _transpose_blocks(blocks: Iterable[np.ndarray]) -> Iterator[list[np.ndarray]]:
    """Merge samples × sites blocks into sites × samples column chunks, wide enough to read fast."""
    pending_blocks: list[np.ndarray] = []
    for block in blocks:
        pending_blocks.append(block)
        if sum(pending.size for pending in pending_blocks) >= _COLUMN_CHUNK_VALUES:
            column_chunk = np.vstack(pending_blocks).T
            pending_blocks.clear()
            yield [column_chunk]
    if pending_blocks:
        yield [np.vstack(pending_blocks).T]
