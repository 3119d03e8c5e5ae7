"""The table layouts of other tools yield the samples' betas, or an error that names the cause."""

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError, open_matrix
from jaxtca.io.table_reader import read_table

RNG = np.random.default_rng(0)
SAMPLES = ["S1", "S2", "ctrl_b", "TCGA-11-01A"]
SITES = pd.Index([f"cg{i:08}" for i in range(40)], name="TargetID")
BETAS = pd.DataFrame(
    RNG.uniform(0.05, 0.85, (40, 1)) + RNG.uniform(0, 0.1, (40, 4)), SITES, SAMPLES
)
BETAS = BETAS.round(4)
MEASURES = {
    "beta": BETAS,
    "signal": (BETAS * 8000).round().astype(int),
    "normalised signal": BETAS * 8000.1,
    "beads": (BETAS * 0 + RNG.integers(3, 30, BETAS.shape)).astype(int),
    "p": BETAS * 0 + RNG.exponential(0.002, BETAS.shape),
    "error": BETAS * 0 + RNG.uniform(0.01, 0.05, BETAS.shape),
    "quality": BETAS * 0 + RNG.uniform(0.5, 1, BETAS.shape),
    "m": np.log2(BETAS / (1 - BETAS)),
}


def build_measure_table(layout):
    """Build a column for each sample and each item of `layout`: a name template and a measure."""
    columns = {
        pattern.format(sample): MEASURES[measure][sample]
        for sample in SAMPLES
        for pattern, measure in layout.items()
    }
    return pd.DataFrame(columns)


def assert_matrix_equal(matrix, expected=BETAS):
    assert list(matrix.samples) == list(expected.columns)
    assert list(matrix.sites) == list(expected.index)
    np.testing.assert_allclose(matrix.read(np.arange(len(expected))), expected)


@pytest.mark.parametrize("known_samples", [None, SAMPLES[:2]], ids=["without IDs", "with IDs"])
@pytest.mark.parametrize(
    "layout",
    [
        {"{}.AVG_Beta": "beta", "{}.BEAD_STDERR_A": "normalised signal", "{}.NBEADS": "beads"},
        {"{} Quality": "quality", "{} Beta value": "beta", "{} Mvalue": "m", "{} Signal": "signal"},
        {"{}": "beta", "{}.DetP": "p", "{}_SE": "error", "{}_cov": "beads"},
        {"{}": "beta", "{} Dection": "p", "M_{}": "m", "{}.A": "signal", "{}.B": "signal"},
    ],
)
def test_secondary_measures_and_annotations_are_excluded(tmp_path, layout, known_samples):
    table = build_measure_table(layout).assign(
        ProbeID_A=range(9000, 9040), ProbeID_B=range(40), sd=0.25
    )
    table.to_csv(tmp_path / "a.txt", sep="\t")
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, *tmp_path.iterdir()):
        assert_matrix_equal(open_matrix(source, samples=known_samples))


def test_known_ids_are_extracted_from_column_names():
    matrix = open_matrix(build_measure_table({"Beta_{}": "beta", "Pval_{}": "p"}), samples=SAMPLES)
    assert_matrix_equal(matrix)
    assert matrix.notes[0].code == "sample_ids_extracted"
    assert "S1" not in matrix.notes[0].redact_sample_ids()


@pytest.mark.parametrize("signal", ["signal", "normalised signal"])
@pytest.mark.parametrize("names", [("Methylated", "Unmethylated", "DectionPvalue"), "ABP"])
def test_raw_signals_with_auxiliary_columns_are_rejected(names, signal):
    layout = dict(zip((f"{{}}_{name}" for name in names), (signal, signal, "p"), strict=True))
    with pytest.raises(InputError, match="raw signals"):
        open_matrix(build_measure_table(layout))
    with pytest.raises(InputError, match="raw signals"):
        open_matrix(build_measure_table({**layout, "{}_n": "beads"}))


@pytest.mark.parametrize(
    "suffixes",
    [("_alpha", "_beta"), ("_tumour", "_normal"), ("", "_rep"), ("_grp_train", "_grp_val")],
)
def test_samples_with_shared_suffixes_are_kept(suffixes):
    table = build_measure_table({f"{{}}{suffix}": "beta" for suffix in suffixes})
    table.iloc[:, 3] = 0.0
    table.iloc[:, 4] *= 100
    assert_matrix_equal(open_matrix(table), table)


def test_samples_with_low_preview_values_are_kept():
    names = [f"2001444500{chip}_R0{row}C01" for chip in range(10, 13) for row in range(1, 9)]
    table = pd.DataFrame(RNG.uniform(0.02, 0.09, (40, 24)), SITES, names)
    table.iloc[:, [0, 8]] += 0.03
    assert_matrix_equal(open_matrix(table), table)


def test_covariates_in_transposed_matrix_are_excluded():
    assert_matrix_equal(
        open_matrix(BETAS.T.assign(bmi=[20.5, 31.2, 25.0, 22.1], age=[40, 50, 60, 70]))
    )


def test_integer_genotype_columns_are_samples():
    dosages = (BETAS * 2).assign(S1=[0, 1, 2, 2] * 10, S2=0)
    assert_matrix_equal(open_matrix(dosages, whole_numbers=True), dosages)


def build_two_header_rows(measure_names, has_merged_cells):
    sample_row = ["Hybridization REF"]
    for sample in SAMPLES:
        sample_row += [sample] + ["" if has_merged_cells else sample] * (len(measure_names) - 1)
    rows = [sample_row, ["Composite Element REF", *measure_names * 4]]
    for site, betas in BETAS.iterrows():
        cells = [[beta, "TP53", 17, 7590000][: len(measure_names)] for beta in betas]
        rows.append([site, *(cell for group in cells for cell in group)])
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("measure_names", "has_merged_cells"),
    [
        (["Beta_Value"], False),
        (["tumour"], False),
        (["Beta_value", "Gene_Symbol", "Chromosome", "Genomic_Coordinate"], False),
        (["Beta", "Gene"], True),
    ],
)
def test_second_header_row_is_detected(tmp_path, measure_names, has_merged_cells):
    rows = build_two_header_rows(measure_names, has_merged_cells)
    rows.to_csv(tmp_path / "a.txt", sep="\t", header=False, index=False)
    rows.to_excel(tmp_path / "a.xlsx", header=False, index=False)
    frames = [] if has_merged_cells else [pd.read_csv(tmp_path / "a.txt", sep="\t", index_col=0)]
    for source in (*tmp_path.iterdir(), *frames):
        assert_matrix_equal(open_matrix(source))


def test_row_without_id_or_values_is_skipped(tmp_path):
    table = pd.concat([pd.DataFrame("-", [""], SAMPLES), BETAS]).rename_axis("site")
    table.to_csv(tmp_path / "a.csv")
    table.to_excel(tmp_path / "a.xlsx")
    for path in tmp_path.iterdir():
        assert_matrix_equal(open_matrix(path))


def test_genomestudio_report_with_several_sections(tmp_path):
    sheet = pd.DataFrame({"Sample ID": SAMPLES, "Sample Group": list("aabb")}, range(1, 5))
    sections = {
        "Group Methylation Profile": build_measure_table({"group {}.AVG_Beta": "quality"}),
        "Sample Methylation Profile": build_measure_table({"{}.AVG_Beta": "beta"}),
        "Control Probe Profile": build_measure_table(
            {"{}.Signal_Grn": "signal", "{}.Red": "signal"}
        ),
        "Samples Table": sheet.rename_axis("Index"),
    }
    text = "[Header]\nGSGX Version\t1.9.0\nProject\tmine\n"
    text += "".join(f"[{name}]\n" + table.to_csv(sep="\t") for name, table in sections.items())
    (tmp_path / "report.txt").write_text(text, newline="\r\n")
    assert_matrix_equal(open_matrix(tmp_path / "report.txt"))
    assert read_table(tmp_path / "report.txt", ids=SAMPLES).loc["ctrl_b", "Sample Group"] == "b"


@pytest.mark.parametrize("text_value", ["one\rtwo", "one\r\ntwo", "5 µg"])
@pytest.mark.parametrize("field_name", ["summary", "protocol"])
def test_series_matrix_with_line_breaks_or_latin1_metadata(tmp_path, field_name, text_value):
    texts = {"summary": "plain", "protocol": "plain", field_name: text_value}
    lines = {
        "!Series_summary": [texts["summary"]],
        "!Sample_geo_accession": SAMPLES,
        "!Sample_extract_protocol_ch1": [texts["protocol"]] * 4,
        "!Sample_characteristics_ch1": [f"age: {age}" for age in range(4)],
    }
    text = "".join(key + '\t"' + '"\t"'.join(cells) + '"\n' for key, cells in lines.items())
    text += "!series_matrix_table_begin\n" + BETAS.to_csv(sep="\t") + "!series_matrix_table_end\n"
    (tmp_path / "a.txt").write_bytes(text.encode("latin-1"))
    assert_matrix_equal(open_matrix(tmp_path / "a.txt"))
    assert read_table(tmp_path / "a.txt")["age"].to_dict() == dict(
        zip(SAMPLES, range(4), strict=True)
    )


def test_replicate_probes_with_same_name_are_averaged(tmp_path):
    duplicate_rows = BETAS.iloc[[7, 2, 7]] + [[0.02], [-0.04], [0.04]] * np.ones(4)
    duplicate_rows.iloc[1, 0] = np.nan
    table = pd.concat([BETAS, duplicate_rows])
    table.to_csv(tmp_path / "a.csv")
    table.to_parquet(tmp_path / "a.parquet")
    for source in (table, table.T, *tmp_path.iterdir()):
        matrix = open_matrix(source)
        assert_matrix_equal(matrix, table.groupby(level=0).mean())
        assert (matrix.notes[0].code, matrix.notes[0].item_count) == (
            "replicate_probes_averaged",
            2,
        )
    assert len(read_table(tmp_path / "a.csv", allow_replicates=True)) == 43


@pytest.mark.parametrize("duplicate_rows", [BETAS.iloc[:9], (1 - BETAS.iloc[:9]) ** 3])
def test_identical_or_unrelated_rows_with_same_name_are_rejected(duplicate_rows):
    with pytest.raises(InputError, match="Duplicated site IDs: 'cg00000000'"):
        open_matrix(pd.concat([BETAS, duplicate_rows]))


@pytest.mark.parametrize(
    "name",
    [
        "genomestudio-bead-stderr/export.txt",
        "tcga-two-header-rows/betas.txt",
        "r-file-other-ending/betas.Robj",
    ],
)
def test_irregular_real_file_gives_expected_betas(data, name):
    expected = pd.read_csv(data / "awkward/phenotype-minus-nine/betas.csv", index_col=0)
    assert_matrix_equal(open_matrix(data / "awkward" / name), expected)


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("pvalues-read-as-betas/signals.csv", "raw signals"),
        ("from-r/dupdt.rds", "Duplicated sample IDs"),
        ("from-r/dt_noid.rds", "No column contains IDs"),
    ],
)
def test_invalid_real_file_is_rejected(data, name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        open_matrix(data / "awkward" / name)
