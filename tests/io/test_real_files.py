"""Read files that other tools wrote."""

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError, open_matrix
from jaxtca.io.table_reader import read_table


def convert_to_frame(matrix):
    return pd.DataFrame(matrix.read(np.arange(matrix.shape[0])), matrix.sites, matrix.samples)


@pytest.mark.parametrize("series", ["GSE41169", "GSE158089"])
def test_geo_betas_match_pandas(data, series):
    path = data / "formats" / f"{series}_series_matrix.txt"
    expected = pd.read_csv(path, sep="\t", comment="!", index_col=0)
    pd.testing.assert_frame_equal(convert_to_frame(open_matrix(path)), expected, check_names=False)


def test_geo_characteristics_become_sample_sheet(data, tmp_path):
    path = data / "formats" / "GSE41169_series_matrix.txt"
    text = path.read_text("utf-8")
    (tmp_path / "sheet.txt").write_text(text[: text.index('"cg0')], "utf-8")
    for sheet in (open_matrix(path).sample_sheet, read_table(tmp_path / "sheet.txt")):
        assert sheet["age"].tolist() == [32, 24, 65, 25, 32]
        assert sheet["cancer type (icd-10)"].notna().tolist() == [False, False, True, False, True]
    assert read_table(path, ids=["5773467014_R01C02"]).index[0] == "5773467014_R01C02"
    with pytest.raises(InputError, match="supplementary"):
        open_matrix(tmp_path / "sheet.txt")
    (tmp_path / "truncated.txt").write_text(text[: text.index('"cg00001593')], "utf-8")
    with pytest.raises(InputError, match="truncated"):
        open_matrix(tmp_path / "truncated.txt")


def test_detection_p_values_are_excluded(data):
    path = data / "formats" / "betas_with_detection_p.csv"
    expected = pd.read_csv(path, index_col="ID_REF").filter(regex=r"C\d\d$")
    for source in (path, pd.read_csv(path)):
        pd.testing.assert_frame_equal(
            convert_to_frame(open_matrix(source)), expected, check_names=False
        )


def test_raw_signals_are_rejected(data):
    with pytest.raises(InputError, match="raw signals"):
        open_matrix(data / "formats" / "raw_signals.txt")


def test_illumina_sample_sheet_and_manifest_are_read(data):
    path = data / "formats" / "SampleSheet.csv"
    assert read_table(path).index[0] == "NA12878.1"
    assert read_table(path, ids=["X200144450019_R07C01"]).index[1] == "200144450019_R07C01"
    assert read_table(path)["Sentrix_ID"].iloc[0] == 200144450018
    manifest = read_table(data / "formats" / "manifest_excerpt.csv")
    assert len(manifest) == 18
    assert manifest.loc["cg00035864", ["CHR", "MAPINFO"]].tolist() == ["Y", 8553009]


def test_reference_panels_match_pandas(data):
    for path in (data / "panels").iterdir():
        expected = pd.read_csv(path, sep=" ")
        pd.testing.assert_frame_equal(read_table(path), expected, check_names=False)


def test_r_list_elements_are_selected(data, cohort):
    betas, fractions, _ = cohort("blood-658")
    path = data / "blood-658" / "GSE42861small.RData"
    pd.testing.assert_frame_equal(
        convert_to_frame(open_matrix(path)), betas, atol=1e-6, check_names=False
    )
    pd.testing.assert_frame_equal(read_table(f"{path}::W"), fractions)
    with pytest.raises(InputError, match=r"Specify which of .*/W"):
        read_table(path)


def test_bioconductor_object_includes_sample_sheet(data):
    matrix = open_matrix(data / "formats" / "genomic_ratio_set_m_values.rds")
    assert matrix.shape == (5000, 37)
    assert matrix.sample_sheet.loc["201868500150_R03C01", "Sample_Name"] == "NKpan2510"
