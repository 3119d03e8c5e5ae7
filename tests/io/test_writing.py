"""Tables and tensors are written in formats that jaxtca, pandas, xarray and R can read."""

import csv
import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from jaxtca import InputError, disk
from jaxtca.engine.checkpoints import open_checkpoint, resumable
from jaxtca.io.table_reader import read_table
from jaxtca.io.write import tensor as tensor_writer
from jaxtca.io.write.tables import TABLE_EXTENSIONS, validate_table_path, write_table
from jaxtca.io.write.tensor import make_file_stems, write_tensor

IRREGULAR_IDS = [
    "007",
    "NA",
    "1e5",
    "=1+1",
    "'=2",
    "-x",
    "@a",
    "a,b",
    'say "hi"',
    "Zoë",
    "-1.5",
    "a;b",
]


@pytest.fixture
def result():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {
            "p": 10.0 ** -rng.uniform(0, 300, len(IRREGULAR_IDS)),
            "=effect": rng.normal(size=len(IRREGULAR_IDS)),
            "n": np.arange(len(IRREGULAR_IDS)),
            "status": ["ok", "+bad"] * (len(IRREGULAR_IDS) // 2),
        },
        index=pd.Index(IRREGULAR_IDS, name="sample"),
    )
    table.loc["NA", "p"] = np.nan
    table.attrs = {"provenance": {"function": "associate"}, "notes": ["one"]}
    return table


@pytest.mark.parametrize("extension", TABLE_EXTENSIONS)
def test_table_round_trip_is_exact(result, tmp_path, extension):
    path = tmp_path / f"result.{extension}"
    write_table(result, path, overwrite=False)
    pd.testing.assert_frame_equal(read_table(path), result, check_exact=True)
    if extension == "parquet":
        table = pd.read_parquet(path)
        assert (table.columns[0], table.attrs) == ("sample", result.attrs)
    else:
        assert json.loads((tmp_path / f"result.{extension}.json").read_text()) == result.attrs


def test_formulas_are_escaped(result, tmp_path):
    write_table(result, tmp_path / "result.csv", overwrite=False)
    with open(tmp_path / "result.csv", encoding="utf-8") as stream:
        formula_like_cells = [
            cell for row in csv.reader(stream) for cell in row if cell[0] in "=+-@"
        ]
    assert formula_like_cells
    assert np.isfinite(np.array(formula_like_cells, float)).all()


def test_booleans_and_missing_values_use_r_spelling(tmp_path):
    table = pd.DataFrame(
        {
            "hit": [True, False],
            "called": pd.array([None, True], "boolean"),
            "flag": [False, None],
            "position": pd.array([5, None], "Int64"),
            "gene": pd.Categorical([None, "=A"]),
        }
    )
    write_table(table.iloc[:1], tmp_path / "a.tsv", overwrite=False)
    write_table(table, tmp_path / "a.csv", overwrite=False)
    assert (tmp_path / "a.tsv").read_text().splitlines()[1] == "TRUE\tNA\tFALSE\t5\tNA"
    rows = list(csv.reader((tmp_path / "a.csv").read_text().splitlines()))
    assert rows[2] == ["FALSE", "TRUE", "NA", "NA", "'=A"]


def test_empty_table_keeps_header(result, tmp_path):
    write_table(result.iloc[:0], tmp_path / "hits.csv", overwrite=False)
    assert list(pd.read_csv(tmp_path / "hits.csv")) == ["sample", "p", "'=effect", "n", "status"]


def test_sidecar_replaces_only_previous_sidecar(result, tmp_path):
    (tmp_path / "a.csv.json").write_text("mine")
    write_table(result, tmp_path / "a.csv", overwrite=True)
    assert (tmp_path / "a.csv.json").read_text() == "mine"
    write_table(result, tmp_path / "b.csv", overwrite=True)
    result.attrs = {}
    write_table(result, tmp_path / "b.csv", overwrite=True)
    assert not (tmp_path / "b.csv.json").exists()


def test_unknown_extension_is_rejected_by_validation(tmp_path):
    with pytest.raises(InputError, match=r"must end in.*\.parquet"):
        validate_table_path(tmp_path / "result.xlsx", overwrite=False)


SITES = pd.Index([f"cg{i:08}" for i in range(23)])
SAMPLES = pd.Index(["007", "a b", "c"])
CELL_TYPES = pd.Index(["CD4+ T", "../NK"])


def write_example_tensor(path, format, stop=23, starts=None, **options):
    """Write `stop` sites in blocks that are not aligned with the chunks, and return the arrays."""
    arrays = dict(
        zip(("mean", "sd"), np.random.default_rng(1).random((2, 23, 3, 2), np.float32), strict=True)
    )
    arrays["mean"][5:10] = np.nan
    arrays["clipped"] = np.ones(23)

    def stream_blocks(start):
        (starts if starts is not None else []).append(start)
        for index in range(start, stop, 7):
            yield {name: values[index : min(index + 7, stop)] for name, values in arrays.items()}

    axes = {"site": SITES, "sample": SAMPLES, "cell_type": CELL_TYPES}
    metadata = {"notes": ["one"]}
    write_tensor(
        path, axes, stream_blocks, format=format, metadata=metadata, overwrite=True, **options
    )
    return arrays


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(tensor_writer, "CHUNK_VALUES", 30)
    monkeypatch.setattr(tensor_writer, "_CHUNKS_PER_STAGE", 2)
    monkeypatch.setattr(tensor_writer, "_ROW_GROUP_VALUES", 30)


def test_xarray_opens_tensor(tmp_path):
    arrays = write_example_tensor(tmp_path / "tensor.zarr", "zarr")
    with xr.open_zarr(tmp_path / "tensor.zarr") as stored:
        assert stored["mean"].dims == ("site", "sample", "cell_type")
        assert stored.attrs == {"notes": ["one"], "clipped": 23}
        np.testing.assert_array_equal(stored["mean"], arrays["mean"])
        selected = stored["sd"].sel(site=SITES[20], sample="007", cell_type="../NK")
        assert selected == arrays["sd"][20, 0, 1]


@pytest.mark.parametrize("extension", TABLE_EXTENSIONS)
def test_pandas_reads_table_for_each_cell_type(tmp_path, extension):
    arrays = write_example_tensor(tmp_path / "tensor", extension)
    for name, file, index in (("mean", "CD4+_T", 0), ("sd", "_NK.sd", 1)):
        path = tmp_path / "tensor" / f"{file}.{extension}"
        if extension == "parquet":
            table = pd.read_parquet(path).set_index("site")
        else:
            table = pd.read_csv(path, sep="," if "csv" in extension else "\t", index_col="site")
        assert (list(table.index), list(table.columns)) == (list(SITES), list(SAMPLES))
        np.testing.assert_array_equal(table.to_numpy(np.float32), arrays[name][:, :, index])


@pytest.mark.parametrize("format", ["zarr", "csv"])
def test_array_by_cell_type_pair_is_written(tmp_path, format):
    pairs = np.random.default_rng(2).random((23, 3, 2, 2))
    block = {"mean": pairs[..., 0], "covariance": pairs, "clipped": np.zeros(23)}
    axes = {
        "site": SITES,
        "sample": SAMPLES,
        "cell_type": CELL_TYPES,
        "other_cell_type": CELL_TYPES,
    }
    output_path = tmp_path / "out"
    write_tensor(
        output_path, axes, lambda _: iter([block]), format=format, metadata={}, overwrite=False
    )
    if format == "zarr":
        with xr.open_zarr(output_path) as stored:
            assert stored["mean"].dims == ("site", "sample", "cell_type")
            np.testing.assert_array_equal(stored["covariance"], pairs)
    else:
        assert len(list(output_path.glob("*.covariance.*"))) == 3
        table = pd.read_csv(output_path / "CD4+_T.covariance._NK.csv", index_col=0)
        np.testing.assert_allclose(table, pairs[:, :, 0, 1])


def test_incomplete_tensor_leaves_no_files(tmp_path):
    with pytest.raises(ValueError, match="19 of 23"):
        write_example_tensor(tmp_path / "tensor.zarr", "zarr", stop=19)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("format", "is_truncated"),
    [("zarr", False), ("tsv", False), ("tsv", True), ("csv.gz", False), ("parquet", False)],
)
def test_resumed_tensor_equals_uninterrupted_one(tmp_path, format, is_truncated):
    with pytest.raises(ValueError, match="19 of 23"), resumable(tmp_path / "work"):
        write_example_tensor(
            tmp_path / "resumed", format, stop=19, checkpoint=open_checkpoint(list)
        )
    assert all(path.stat().st_mode & 0o077 == 0 for path in (tmp_path / "work").iterdir())
    for file in (tmp_path / "work").glob("*/tensor/*.?sv*"):
        file.write_bytes(b"cut" if is_truncated else file.read_bytes() + b"half a li")
    with resumable(tmp_path / "work"):
        write_example_tensor(
            tmp_path / "resumed", format, starts=(starts := []), checkpoint=open_checkpoint(list)
        )
    write_example_tensor(tmp_path / "uninterrupted", format)
    assert starts == [0 if format == "parquet" or is_truncated else 10]
    assert not (tmp_path / "work").exists()
    resumed, uninterrupted = (
        {
            path.relative_to(directory): path.read_bytes()
            for path in directory.rglob("*")
            if path.is_file()
        }
        for directory in (tmp_path / "resumed", tmp_path / "uninterrupted")
    )
    assert resumed == uninterrupted


def test_free_space_is_checked_before_writing(tmp_path, monkeypatch):
    usage = disk.shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match=r"The tensor needs about .* GB free"):
        write_example_tensor(tmp_path / "new" / "tensor", "tsv")
    assert not list(tmp_path.iterdir())


def test_file_stems_are_distinct_and_portable():
    assert make_file_stems(["a/b", "A b", "nul", "", "-B"]) == ["a_b", "A_b_", "nul_", "_", "B"]
