"""Irregularly formatted sample sheets yield the same table, or an error that names the cause."""

import csv
import datetime
import io
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError
from jaxtca.io import table_reader
from jaxtca.io.detect.cell_values import validate_unmixed_column
from jaxtca.io.table_reader import open_table, read_table

CLEAN_TEXT = "sample,age,bmi,sex\n007,41,20.5,F\nNA,52,NA,M\n1e5,63,31.25,F\n"
IDS = ["007", "NA", "1e5"]
EXPECTED = pd.DataFrame(
    {"age": [41, 52, 63], "bmi": [20.5, np.nan, 31.25], "sex": ["F", "M", "F"]},
    index=pd.Index(IDS, name="sample"),
)


@pytest.fixture
def read_text_table(tmp_path):
    def write_and_read(text, ids=None):
        (tmp_path / "sheet.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return read_table(tmp_path / "sheet.csv", ids=ids)

    return write_and_read


EQUIVALENT_TEXTS = {
    "clean": CLEAN_TEXT,
    "windows": "\ufeff" + CLEAN_TEXT.replace("\n", "\r\n"),
    "decimal commas": CLEAN_TEXT.replace(",", ";").replace(".", ","),
    "separator line": "sep=;\n" + CLEAN_TEXT.replace(",", ";"),
    "spaces": CLEAN_TEXT.replace(",", " , "),
    "title": "Cohort sheet,,,\nExported,2024,,\n,,,\n" + CLEAN_TEXT,
    "group names": "who,measures,,other\n" + CLEAN_TEXT,
    "units": CLEAN_TEXT.replace("sex\n", "sex\n,years,kg/m2,\n"),
    "empty rows": CLEAN_TEXT.replace("\nNA", "\n\n,,,\nNA") + ",,,\n  \n",
    "trailing separators": CLEAN_TEXT.replace("\n", ",\n"),
    "trailing separators in rows": CLEAN_TEXT.replace("F\n", "F,\n").replace("M\n", "M,\n"),
    "spreadsheet error": CLEAN_TEXT.replace("52,NA", "52,#DIV/0!"),
    "dash": CLEAN_TEXT.replace("52,NA", "52,-"),
    "write.table": '"age" "bmi" "sex"\n"007" 41 20.5 "F"\n"NA" 52 NA "M"\n"1e5" 63 31.25 "F"\n',
    "write.csv": '"",'
    + "".join(f"{i or ''}{',' * bool(i)}{line}\n" for i, line in enumerate(CLEAN_TEXT.split())),
    "ids last": "age,bmi,sex,sample\n41,20.5,F,007\n52,,M,NA\n63,31.25,F,1e5",
    "illumina": "[Header],,,\nDate,5-Oct-15,,\n[Data],,,\n" + CLEAN_TEXT + "[Controls],,,\n1,2\n",
}


@pytest.mark.parametrize("ids", [None, IDS], ids=["without IDs", "with IDs"])
@pytest.mark.parametrize("name", EQUIVALENT_TEXTS)
def test_equivalent_text_gives_same_table(read_text_table, name, ids):
    pd.testing.assert_frame_equal(read_text_table(EQUIVALENT_TEXTS[name], ids), EXPECTED)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("", "is empty"),
        ("sample,age\n", "no rows below the header"),
        (bytes(range(256)) * 9, "neither text nor"),
        (CLEAN_TEXT + "007,1,2,F\n", "Duplicated sample IDs: '007'"),
        (CLEAN_TEXT.replace("bmi", "age"), "Duplicated column IDs: 'age'"),
        (CLEAN_TEXT[:-6], "'1e5'.*has 3 fields"),
        (CLEAN_TEXT.replace("20.5", "20,5"), "'007'.*has 5 fields"),
        ("sample,bmi\na,20,5\nb,31,2\n", "decimal commas"),
        (CLEAN_TEXT.replace(",M", ',"M'), "quotation mark"),
        ("a,0.1,0.9\nb,0.2,0.8\n", "header is missing"),
        ("NK,B\n0.1,0.9\n0.2,0.8\n", "No column contains IDs"),
        ("Sentrix_ID,Sentrix_Position\n2.00144E+11,R01C01\n", "rounded the chip barcodes"),
    ],
)
def test_invalid_table_is_rejected(read_text_table, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        read_text_table(text, IDS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"])
def test_windows_encodings_are_detected(read_text_table, encoding):
    text = "sample\tcity\r\nZoë\tMálaga – 5 €\r\nÅsa\tKöln\r\n"
    table = read_text_table(("\ufeff" * (encoding == "utf-16-be") + text).encode(encoding))
    assert table["city"].to_dict() == {"Zoë": "Málaga – 5 €", "Åsa": "Köln"}


def test_booleans_with_missing_values_stay_boolean(read_text_table):
    case = read_text_table("id,case\na,TRUE\nb,\nc,FALSE\n")["case"]
    assert case.dropna().to_dict() == {"a": True, "c": False}


def test_column_with_known_ids_becomes_index(read_text_table):
    text = ",patient,age,array\n1,a,3,3\n2,a,3,1\n3,b,2,2\n"
    assert read_text_table(text, ["1", "2", "3"])["patient"].to_dict() == {
        "3": "a",
        "1": "a",
        "2": "b",
    }


def test_opened_table_is_parsed_once_for_different_ids(tmp_path, monkeypatch):
    parser = Mock(wraps=table_reader.read_delimited_table)
    monkeypatch.setattr(table_reader, "read_delimited_table", parser)
    (tmp_path / "sheet.csv").write_text("sample,array\na,x\nb,y\n")
    read_indexed_table = open_table(tmp_path / "sheet.csv")
    assert list(read_indexed_table(None).index) == ["a", "b"]
    assert list(read_indexed_table(["y"]).index) == ["x", "y"]
    assert parser.call_count == 1


@pytest.mark.parametrize("header", ["sex,age", ",sex,age"])
def test_first_data_row_of_text_is_not_detected_as_header(read_text_table, header):
    assert list(read_text_table(f"{header}\na,F,n/k\nb,M,41\n").columns) == ["sex", "age"]


def test_table_with_samples_as_columns_is_transposed(read_text_table):
    table = read_text_table("type,s1,s2\nNK,0.25,0.5\nB,0.75,0.5\n", ["s1", "s2"])
    assert table.loc["s1"].to_dict() == {"NK": 0.25, "B": 0.75}


def test_numeric_missing_tokens_are_kept_in_text_columns(read_text_table):
    table = read_text_table(
        "id,drug,ER,share,case\na,none,-,5%,TRUE\nb,mtx,+,12.5%,FALSE\nc,N/A,-,,TRUE\n"
    )
    assert table.loc["a"].to_dict() == {"drug": "none", "ER": "-", "share": 0.05, "case": True}
    assert table.loc["c"].isna().tolist() == [True, False, True, False]


@pytest.mark.parametrize(
    ("cells", "invalid_cell"),
    [
        ("41;about 50;63", "about 50"),
        ("1.234;987;5.678", "1.234"),
        ("1 234;987;5 678", "1 234"),
    ],
)
def test_numeric_column_with_unparsed_cells_is_rejected(read_text_table, cells, invalid_cell):
    rows = "".join(f"s{i};{cell};0,5;1.5.202{i}\n" for i, cell in enumerate(cells.split(";")))
    table = read_text_table(f"id;count;share;date\n{rows}")
    validate_unmixed_column(table["share"])
    validate_unmixed_column(table["date"])
    with pytest.raises(InputError, match=f"'count'.*'{invalid_cell}'"):
        validate_unmixed_column(table["count"])


def test_ambiguous_comma_is_decimal_only_beside_decimal_commas(read_text_table):
    assert read_text_table("id;x;y\na;1,234;0,5\nb;987;1\n")["x"].tolist() == [1.234, 987]
    with pytest.raises(InputError, match="1,234"):
        validate_unmixed_column(read_text_table("id;x;y\na;1,234;5\nb;987;1\n")["x"])


def test_workbook_with_title_and_merged_cells(tmp_path):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(["Read me"])
    worksheet = workbook.create_sheet("data")
    day = datetime.datetime(2024, 2, 1)
    for row in (["Title"], [], ["id", "plate", "day"], [1001.0, "P1", day], ["007", None, day]):
        worksheet.append([None, *row])
    worksheet.merge_cells("C4:C5")
    workbook.save(tmp_path / "a.xlsx")
    for path in (tmp_path / "a.xlsx", f"{tmp_path / 'a.xlsx'}::data"):
        row = {"plate": "P1", "day": "2024-02-01"}
        assert read_table(path).to_dict("index") == {"1001": row, "007": row}


@pytest.mark.parametrize("seed", range(40))
def test_random_csv_module_output_round_trip(read_text_table, seed):
    rng = np.random.default_rng(seed)
    characters = list(rng.choice(list("ab é,;\t|\"'\n"), 4))
    rows = [
        [f"s{i}", *(f"x{''.join(rng.choice(characters, 3))}y" for _ in "ab"), i] for i in range(9)
    ]
    text = io.StringIO()
    options = {"delimiter": ",;\t"[seed % 3], "quoting": seed // 3 % 3}
    csv.writer(text, **options).writerows([["sample", "a", "b", "n"], *rows])
    assert read_text_table(text.getvalue()).reset_index().to_numpy().tolist() == rows
