"""Read the files that r/make.R generated with R."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError, open_matrix
from jaxtca.io.table_reader import read_table

R_DIRECTORY = Path(__file__).parent / "r"


@pytest.mark.parametrize(
    "name", ["matrix.rds", "frame.rds", "transposed.rds", "workspace.RData", "experiment.rds"]
)
def test_betas_are_read(name):
    expected = np.arange(1, 13).reshape(3, 4).T / 16
    expected[1, 2] = np.nan
    matrix = open_matrix(R_DIRECTORY / name)
    assert (matrix.sites[3], list(matrix.samples)) == ("cg00000004", ["007", "b", "c"])
    np.testing.assert_array_equal(matrix.read(np.arange(4)), expected)


@pytest.mark.parametrize("name", ["workspace.RData", "workspace.RData::sheet", "experiment.rds"])
def test_sample_sheet_is_read(name):
    sheet = read_table(R_DIRECTORY / name)
    assert sheet.loc["007"].tolist() == [41, "M", True, "2024-02-01", "é"]
    assert sheet.isna().sum().tolist() == [1] * 5
    assert list(sheet["sex"].cat.categories) == ["M", "F"]


def test_raw_signals_and_truncated_file_are_rejected(tmp_path):
    with pytest.raises(InputError, match="raw signals"):
        open_matrix(R_DIRECTORY / "signals.rds")
    (tmp_path / "truncated.rds").write_bytes((R_DIRECTORY / "frame.rds").read_bytes()[:-30])
    with pytest.raises(InputError, match="truncated"):
        open_matrix(tmp_path / "truncated.rds")


def test_altrep_and_classed_columns_match_r_output():
    table = read_table(R_DIRECTORY / "compact.rds")
    string_dtypes = dict.fromkeys(("from_reals", "from_integers"), str)
    expected = pd.read_csv(R_DIRECTORY / "compact.csv", index_col="id", dtype=string_dtypes)
    assert table.isna().equals(expected.isna())
    assert table.dropna().to_dict() == expected.dropna().to_dict()


def test_workspace_objects_are_validated_separately():
    assert open_matrix(R_DIRECTORY / "invalid_objects.Robj").shape == (4, 3)
    with pytest.raises(InputError, match="Duplicated sample IDs: 'a'"):
        open_matrix(f"{R_DIRECTORY / 'invalid_objects.Robj'}::twice")
    with pytest.raises(InputError, match="No column contains IDs"):
        open_matrix(f"{R_DIRECTORY / 'invalid_objects.Robj'}::unnamed")


def test_real_altrep_and_integer64_columns(data):
    def read_first_column(name):
        return read_table(data / "awkward" / "from-r" / name).iloc[:, 0]

    assert read_first_column("desc.rds").tolist() == [6, 5, 4, 3, 2, 1]
    assert set(read_first_column("deferred_real.rds").dropna()) == {"0", "1"}
    barcodes = read_first_column("fread.rds")
    assert (barcodes.min(), barcodes.nunique(), barcodes.isna().sum()) == (200144450018, 12, 1)
