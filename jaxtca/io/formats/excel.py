"""Excel and OpenDocument workbooks, whose worksheets are read as tables of text."""

import logging
from typing import TYPE_CHECKING

import pandas as pd

from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import to_strings
from jaxtca.io.detect.column_roles import MatrixHints
from jaxtca.io.detect.header import find_header, is_blank
from jaxtca.io.detect.ids import match_known_ids
from jaxtca.io.formats.in_memory import wrap_frame
from jaxtca.io.matrix import Matrix
from jaxtca.io.source_file import SourceFile
from jaxtca.messages import format_name_list

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

logger = logging.getLogger("jaxtca")


def open_excel_matrix(file: SourceFile, hints: MatrixHints) -> Matrix:
    """Load the matrix in a workbook into memory."""
    return wrap_frame(read_excel_table(file, hints.samples), hints, require_ids=True)


def read_excel_table(file: SourceFile, known_ids: pd.Index | None) -> pd.DataFrame:
    """Read the worksheet `file.part`, else the first with any of `known_ids`, else the largest."""
    from python_calamine import CalamineWorkbook

    with file.open() as stream, CalamineWorkbook.from_filelike(stream) as workbook:
        if file.part is not None and file.part not in workbook.sheet_names:
            raise InputError(
                f"No worksheet is named {file.part!r}. The worksheets are "
                f"{format_name_list(workbook.sheet_names, 20)}."
            )
        names = workbook.sheet_names if file.part is None else [file.part]
        worksheets = {name: _read_worksheet_rows(workbook, name, file) for name in names}
    cells = {name: [cell for row in rows for cell in row] for name, rows in worksheets.items()}
    matching_names = [name for name in names if match_known_ids(cells[name], known_ids).any()]
    selected = (
        matching_names[0] if matching_names else max(names, key=lambda name: len(cells[name]))
    )
    if len(matching_names) > 1:
        logger.warning(
            f"Reading worksheet {selected!r} of {file.path.name}. To read another, append ::NAME "
            "to the path."
        )
    rows = [to_strings(row).to_pylist() for row in worksheets[selected]]
    # In an Illumina sample sheet that was saved as a workbook, the table follows "[Data]".
    start = next((number for number, row in enumerate(rows, 1) if row[:1] == ["[Data]"]), 0)
    header_index, column_names = find_header(rows[start:])
    data_rows = [row for row in rows[start + header_index + 1 :] if not is_blank(row)]
    return pd.DataFrame(data_rows, columns=column_names, dtype=object)


def _read_worksheet_rows(
    workbook: "CalamineWorkbook", name: str, file: SourceFile
) -> list[list[object]]:
    """Read a worksheet's cells, repeating a vertically merged cell's value in each of its rows."""
    supports_merged_cells = file.path.suffix.lower() != ".ods"
    worksheet = workbook.get_sheet_by_name(name, load_merged_cells=supports_merged_cells)
    rows = worksheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, right) in worksheet.merged_cell_ranges or ():
        for row in rows[top : bottom + 1] if left == right else ():
            row[left : left + 1] = rows[top][left : left + 1]
    first_column = worksheet.start[1] if worksheet.start else 0
    return [list(row[first_column:]) for row in rows]
