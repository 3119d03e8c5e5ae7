"""Each file format and in-memory type yields the matrix that was written."""

import gzip
import pickle
import shutil
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xarray as xr
import zarr
from scipy import sparse

from jaxtca import InputError, disk, open_matrix
from jaxtca.cli import main
from jaxtca.io.formats import delimited, feather, parquet
from jaxtca.io.matrix import MatrixView
from jaxtca.io.read_errors import FileReadError
from jaxtca.io.source_file import resolve_source_file, translate_read_errors
from jaxtca.io.storage import chunked_array, chunked_matrix, columnar, scratch, spool
from jaxtca.io.table_reader import read_table
from jaxtca.io.write import matrix_store
from jaxtca.messages import Parameter


@pytest.fixture(scope="module")
def betas():
    values = np.random.default_rng(0).random((230, 9)).round(6)
    values[[3, 200], [0, 8]] = np.nan
    samples = ["007", "NA", "1e5", "a b", "Zoë", "s-5", "s.6", "12", "s8"]
    return pd.DataFrame(values, [f"cg{i:08}" for i in range(230)], samples)


def add_annotations(betas):
    annotations = pd.DataFrame({"CHR": ["1", "X"] * 115, "address": range(9000, 9230)}, betas.index)
    detection = (betas * 0 + 0.001).add_suffix(" Detection Pval")
    return pd.concat([annotations, betas, detection], axis=1).rename_axis("ID_REF").reset_index()


def as_anndata(betas, array_type=np.asarray):
    anndata = pytest.importorskip("anndata")
    obs = pd.DataFrame({"age": range(9), "sex": pd.Categorical([*"MFMFMFMF", None])}, betas.columns)
    var = pd.DataFrame(index=betas.index)
    return anndata.AnnData(array_type(betas.T.to_numpy()), obs=obs, var=var)


def write_xarray_store(betas, path, chunks, **encoding):
    array = xr.DataArray(betas, dims=("a", "b")).to_dataset(name="values")
    array.to_zarr(path, consolidated=False, encoding={"values": {"chunks": chunks, **encoding}})


def write_anndata_store(betas, path):
    with warnings.catch_warnings(action="ignore"):  # anndata warns about Zarr format changes
        as_anndata(betas).write_zarr(path)


def write_converted_store(betas, path):
    betas.to_csv(path.with_suffix(".csv"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matrix_store, "CHUNK_VALUES", 450)
        assert main(["convert", str(path.with_suffix(".csv")), "--out", str(path)]) == 0


WRITERS = {
    "plain.csv": lambda table, path: table.to_csv(path),
    "tabs.tsv.gz": lambda table, path: table.to_csv(path, sep="\t", na_rep="NA"),
    "decimal-comma.csv": lambda table, path: table.to_csv(
        path, sep=";", decimal=",", encoding="utf-8-sig"
    ),
    "r.txt.xz": lambda table, path: table.to_csv(
        path, sep=" ", index_label=False, quoting=2, na_rep="NA"
    ),
    "mac.csv": lambda table, path: table.to_csv(path, lineterminator="\r", na_rep="#N/A"),
    "transposed.csv": lambda table, path: table.T.to_csv(path),
    "annotated.csv": lambda table, path: add_annotations(table).to_csv(path),
    "studio.txt": lambda table, path: table.add_suffix(".AVG_Beta").to_csv(path, sep="\t"),
    "one-group.parquet": lambda table, path: table.to_parquet(path),
    "groups.parquet": lambda table, path: table.astype("float32").to_parquet(
        path, row_group_size=40
    ),
    "annotated.parquet": lambda table, path: add_annotations(table).to_parquet(
        path, row_group_size=100
    ),
    "transposed.parquet": lambda table, path: table.T.to_parquet(path, row_group_size=4),
    "text.parquet": lambda table, path: table.astype({"s8": str}).to_parquet(path),
    "groups.feather": lambda table, path: add_annotations(table).to_feather(path, chunksize=50),
    "indexed.arrow": lambda table, path: table.to_feather(path),
    "transposed.feather": lambda table, path: table.T.to_feather(path, compression="uncompressed"),
    "unicode.txt": lambda table, path: table.to_csv(
        path, sep="\t", encoding="utf-16", lineterminator="\r\n"
    ),
    "windows.csv": lambda table, path: table.to_csv(path, encoding="cp1252"),
    "gzip-without-extension.txt": lambda table, path: table.to_csv(path, compression="gzip"),
    "by-site.zarr": lambda table, path: write_xarray_store(table, path, (16, 9)),
    "by-sample.zarr": lambda table, path: write_xarray_store(
        table.T, path, (2, 230), _FillValue=-1.0
    ),
    "converted.zarr": write_converted_store,
    "anndata.zarr": write_anndata_store,
    "dense.h5ad": lambda table, path: as_anndata(table).write_h5ad(path),
    "transposed.h5ad": lambda table, path: as_anndata(table).T.write_h5ad(path, compression="gzip"),
    "csr.h5ad": lambda table, path: as_anndata(table, sparse.csr_matrix).write_h5ad(path),
    "csc.h5ad": lambda table, path: as_anndata(table, sparse.csc_matrix).write_h5ad(path),
    "book.xlsx": lambda table, path: add_annotations(table).to_excel(path, startrow=2, index=False),
}


@pytest.fixture(scope="module")
def get_example_path(betas, tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")

    def write_once(name):
        if not (directory / name).exists():
            WRITERS[name](betas, directory / name)
        return directory / name

    return write_once


def shrink_limits(monkeypatch, max_row_chunk_values):
    """Lower the size thresholds, so that a small matrix takes the code paths of a large one."""
    for module, name, value in (
        (spool, "MAX_IN_MEMORY_VALUES", 500),
        (delimited, "_MATRIX_CHUNK_CHARACTERS", 1000),
        (delimited, "_COLUMN_CHUNK_VALUES", 600),
        (parquet, "_OPEN_COLUMN_COUNT", 8),
        (parquet, "_COLUMN_BLOCK_VALUES", 200),
        (feather, "_COLUMN_BLOCK_VALUES", 200),
        (columnar, "_VALUE_BATCH_ROWS", 33),
        (chunked_array, "_ROW_CHUNK_VALUES", 300),
        (chunked_array, "_COLUMN_BLOCK_VALUES", 500),
        (chunked_matrix, "_MAX_CACHE_BYTES", 1),
        (chunked_matrix, "_MAX_ROW_CHUNK_VALUES", max_row_chunk_values),
    ):
        monkeypatch.setattr(module, name, value)


def assert_matrix_equal(matrix, betas):
    assert (list(matrix.sites), list(matrix.samples)) == (list(betas.index), list(betas.columns))
    rng = np.random.default_rng(1)
    requests = [np.arange(230), np.arange(0), np.arange(37, 90), *rng.integers(230, size=(8, 25))]
    with ThreadPoolExecutor(3) as pool:
        for rows, values in zip(requests, pool.map(matrix.read, requests), strict=True):
            np.testing.assert_allclose(values, betas.to_numpy()[rows], rtol=1e-7)


@pytest.mark.parametrize("max_row_chunk_values", [None, 1000], ids=["small", "large"])
@pytest.mark.parametrize("name", WRITERS)
def test_file_round_trip(betas, get_example_path, monkeypatch, name, max_row_chunk_values):
    if max_row_chunk_values:
        shrink_limits(monkeypatch, max_row_chunk_values)
    matrix = open_matrix(get_example_path(name))
    assert_matrix_equal(matrix, betas)
    if matrix.portable:
        assert_matrix_equal(pickle.loads(pickle.dumps(MatrixView(matrix))), betas)
    view = MatrixView(matrix, np.array([0, 1, 2, 3, 6, 8]))
    assert_matrix_equal(view, betas.iloc[:, [0, 1, 2, 3, 6, 8]])
    assert_matrix_equal(MatrixView(view, np.array([5, 0])), betas.iloc[:, [8, 0]])


def test_only_files_with_small_row_chunks_are_portable(get_example_path, monkeypatch):
    shrink_limits(monkeypatch, 1000)
    names = "plain.csv", "one-group.parquet", "groups.parquet", "by-site.zarr"
    assert [open_matrix(get_example_path(name)).portable for name in names] == [
        False,
        False,
        True,
        True,
    ]


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: table.T,
        add_annotations,
        lambda table: table.astype(object),
        as_anndata,
        xr.DataArray,
    ],
)
def test_in_memory_object_round_trip(betas, convert):
    assert_matrix_equal(open_matrix(convert(betas)), betas)


def test_backed_anndata_is_read_from_its_file(betas, get_example_path):
    data = pytest.importorskip("anndata").read_h5ad(get_example_path("dense.h5ad"), backed="r")
    data.obs = data.obs.assign(batch=1)
    matrix = open_matrix(data)
    assert_matrix_equal(matrix, betas)
    assert matrix.portable
    assert "batch" in matrix.sample_sheet
    assert_matrix_equal(open_matrix(data[2:5]), betas.iloc[:, 2:5])
    data.file.close()


def test_unlabelled_zarr_array_gets_positional_ids(betas, tmp_path):
    zarr.create_array(tmp_path / "a", data=betas.to_numpy(), chunks=(50, 4))
    matrix = open_matrix(tmp_path / "a")
    assert not matrix.labelled
    np.testing.assert_array_equal(matrix.read(np.arange(230)), betas)


def test_data_frame_is_not_copied(betas):
    assert np.shares_memory(open_matrix(betas).read(np.arange(5)), betas.to_numpy())


def test_known_sample_ids_determine_orientation(betas, tmp_path):
    betas = betas.set_axis([f"region{i}" for i in range(230)])
    betas.T.to_csv(tmp_path / "transposed.csv")
    betas.T.to_parquet(tmp_path / "transposed.parquet")
    for source in (betas, betas.T, *tmp_path.iterdir(), as_anndata(betas).T):
        assert_matrix_equal(open_matrix(source, samples=["S.5", "other"]), betas)


def test_row_numbers_are_not_matched_as_sample_ids(betas):
    matrix = open_matrix(betas.reset_index(drop=True).add_prefix("s"), samples=["0", "1", "2"])
    assert matrix.shape == betas.shape


def test_first_sample_column_is_not_detected_as_ids(betas, tmp_path):
    unlabelled = betas.reset_index(drop=True).add_prefix("sample_")
    for table in (unlabelled, unlabelled.iloc[:2].round(), (unlabelled * 1e6).round()):
        assert open_matrix(table).shape == table.shape
    unlabelled.to_csv(tmp_path / "a.csv", index=False)
    with pytest.raises(InputError, match="No column contains IDs"):
        open_matrix(tmp_path / "a.csv")


def test_embedded_sample_sheet_is_read(get_example_path, tmp_path):
    main(["convert", str(get_example_path("dense.h5ad")), "--out", str(tmp_path / "store")])
    for path in (
        get_example_path("dense.h5ad"),
        get_example_path("transposed.h5ad"),
        tmp_path / "store",
    ):
        for sheet in (open_matrix(path).sample_sheet, read_table(path)):
            assert (sheet.loc["NA", "age"], sheet.loc["NA", "sex"]) == (1, "F")
            assert pd.isna(sheet.loc["s8", "sex"])


def test_anndata_layer_is_selected_by_name(betas, tmp_path):
    data = as_anndata(betas / 2)
    data.layers["raw"] = betas.T.to_numpy()
    data.write_h5ad(tmp_path / "a.h5ad")
    assert_matrix_equal(open_matrix(f"{tmp_path / 'a.h5ad'}::raw"), betas)
    assert_matrix_equal(open_matrix(tmp_path / "a.h5ad"), betas / 2)


def test_xarray_opens_converted_store(betas, get_example_path):
    with xr.open_zarr(get_example_path("converted.zarr")) as store:
        assert store["betas"].sel(site="cg00000007", sample="007") == np.float32(betas.iloc[7, 0])


def test_fingerprint_changes_only_with_content(betas, tmp_path):
    changed = betas.copy()
    changed.iloc[100, 4] += 0.25
    matrix = open_matrix(betas)
    fingerprints = [
        source.fingerprint()
        for source in (
            matrix,
            open_matrix(changed),
            open_matrix(betas.rename(columns={"s8": "s9"})),
            MatrixView(matrix, np.array([0, 1])),
            MatrixView(matrix, np.array([0, 1]), np.sqrt),
        )
    ]
    for table in (betas, changed.iloc[:, :8].assign(s8=0.5)):
        table.to_csv(tmp_path / "a.csv")
        fingerprints.append(open_matrix(tmp_path / "a.csv").fingerprint())
    assert len(set(fingerprints)) == len(fingerprints)
    assert open_matrix(betas.copy()).fingerprint() == fingerprints[0]
    assert open_matrix(tmp_path / "a.csv").fingerprint() == fingerprints[-1]


@pytest.mark.parametrize("name", ["plain.csv", "tabs.tsv.gz", "groups.parquet", "dense.h5ad"])
def test_truncated_file_is_rejected(get_example_path, tmp_path, name):
    (tmp_path / name).write_bytes(get_example_path(name).read_bytes()[:-40])
    with pytest.raises(InputError, match="truncated"):
        open_matrix(tmp_path / name)


def test_missing_chunk_is_detected_in_every_zarr_layout(betas, tmp_path):
    write_xarray_store(betas, tmp_path / "filled", (50, 9))
    zarr.create_array(tmp_path / "sharded", data=betas.to_numpy(), chunks=(10, 9), shards=(200, 9))
    with warnings.catch_warnings(action="ignore"):
        as_anndata(betas, sparse.csr_matrix).write_zarr(tmp_path / "sparse")
    assert_matrix_equal(open_matrix(tmp_path / "sparse"), betas)
    for store, directory in (
        ("filled", "values/c/2"),
        ("sharded", "c/1"),
        ("sparse", "X/data"),
        ("sparse", "X/indices"),
    ):
        copy = shutil.copytree(tmp_path / store, tmp_path / "copy", dirs_exist_ok=True)
        next(chunk for chunk in (copy / directory).rglob("0") if chunk.is_file()).unlink()
        with pytest.raises(InputError, match=r"truncated.*write_empty_chunks"):
            open_matrix(copy)
        shutil.rmtree(copy)


def test_hdf5_file_locked_by_another_process_is_read(betas, get_example_path):
    script = "import h5py, sys; file = h5py.File(sys.argv[1], 'r+'); print(flush=True); input()"
    command = [sys.executable, "-c", script, get_example_path("dense.h5ad")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer_process:
        writer_process.stdout.readline()
        try:
            assert_matrix_equal(open_matrix(get_example_path("dense.h5ad")), betas)
        finally:
            writer_process.kill()


def test_parquet_metadata_may_exceed_thrift_defaults(betas, tmp_path):
    table = pa.Table.from_pandas(betas.T)
    with pq.ParquetWriter(tmp_path / "a.parquet", table.schema) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({"as for 485,000 columns": b"x" * 100_000_001})
    assert open_matrix(tmp_path / "a.parquet").shape == betas.shape


@pytest.mark.parametrize("extension", ["parquet", "feather", "xlsx"])
def test_file_without_site_ids_is_rejected(betas, tmp_path, extension):
    unlabelled = betas.reset_index(drop=True).iloc[:5]
    path = tmp_path / f"a.{extension}"
    unlabelled.to_excel(path, index=False) if extension == "xlsx" else getattr(
        unlabelled, f"to_{extension}"
    )(path)
    with pytest.raises(InputError, match="No column contains IDs"):
        open_matrix(path)


def test_converted_store_with_missing_chunk_is_rejected(get_example_path, tmp_path):
    shutil.copytree(get_example_path("converted.zarr"), tmp_path / "a.zarr")
    (tmp_path / "a.zarr" / "betas" / "0.0").unlink()
    with pytest.raises(InputError, match="4 of its 5 chunks"):
        open_matrix(tmp_path / "a.zarr")


@pytest.mark.parametrize("name", ["a.pkl", "a.csv", "a.rds", "a.csv.gz"])
def test_pickle_is_rejected_with_any_extension(betas, tmp_path, name):
    compress = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name).write_bytes(compress(pickle.dumps(betas)))
    with pytest.raises(InputError, match="is a pickle"):
        open_matrix(tmp_path / name)


@pytest.mark.parametrize("row", [0, 229])
def test_non_numeric_cell_is_reported_with_its_location(betas, tmp_path, row):
    invalid_betas = betas.astype({"007": str})
    invalid_betas.iloc[row, 0] = "failed"
    invalid_betas.to_csv(tmp_path / "a.csv")
    invalid_betas.to_parquet(tmp_path / "a.parquet")
    for source in (invalid_betas, *tmp_path.iterdir()):
        with pytest.raises(InputError, match=f"'failed' is not a number.*{row:08}.*'007'"):
            open_matrix(source).read(np.arange(3))


def test_excluded_columns_are_reported(betas):
    (diagnostic,) = open_matrix(add_annotations(betas)).notes
    assert (diagnostic.code, diagnostic.item_count) == ("non_sample_columns_excluded", 11)
    assert "'CHR', 'address', '007 Detection Pval'" in diagnostic
    assert "007" not in diagnostic.redact_sample_ids()


def test_nested_read_error_is_attributed_to_file_once(tmp_path):
    (tmp_path / "a.csv").write_text("site,a\ncg00000001,0.5\n")
    file = resolve_source_file(tmp_path / "a.csv")
    error = InputError(f"Set a value for {file.path}: ", Parameter("scale"))
    with (
        pytest.raises(FileReadError) as raised,
        translate_read_errors(file),
        translate_read_errors(file),
    ):
        raise error
    assert str(raised.value) == f"In {file.path}: {error}"
    assert raised.value.message.parameter_names == ("scale",)


def test_sample_with_only_missing_values_is_kept(betas):
    assert open_matrix(betas.assign(s8=np.nan)).shape == betas.shape


def test_free_space_is_checked_before_spooling(get_example_path, monkeypatch, tmp_path):
    shrink_limits(monkeypatch, 1000)
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(disk.shutil, "disk_usage", lambda _: usage)
    with pytest.raises(InputError, match="TMPDIR"):
        open_matrix(get_example_path("plain.csv"))


def test_scratch_directory_avoids_tmpfs(tmp_path, monkeypatch):
    (job_directory := tmp_path / "ram" / "job-7").mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(job_directory))
    monkeypatch.setattr(scratch.tempfile, "tempdir", None)
    mounts = [SimpleNamespace(mountpoint="/", fstype="ext4")]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    assert scratch.find_scratch_directory() == job_directory
    mounts.append(SimpleNamespace(mountpoint=str(job_directory.parent), fstype="tmpfs"))
    assert job_directory.parent not in scratch.find_scratch_directory().parents


def test_large_file_is_spooled_once_for_several_analyses(betas, tmp_path, monkeypatch, caplog):
    shrink_limits(monkeypatch, 1000)
    caplog.set_level("INFO", "jaxtca")
    for table in (betas, betas.round(2)):
        table.to_parquet(tmp_path / "a.parquet")
        for _ in range(2):
            assert_matrix_equal(open_matrix(tmp_path / "a.parquet"), table)
    assert caplog.text.count("into a temporary file") == 2


@pytest.mark.parametrize("order", "CF")
def test_selected_samples_are_row_major(order):
    values = np.random.default_rng(0).random((5, 200)).copy(order)
    for columns in (np.delete(np.arange(200), [0, 77]), np.arange(200)[::-3]):
        selected = MatrixView(open_matrix(values), columns).read(np.arange(1, 4))
        np.testing.assert_array_equal(selected, values[1:4, columns])
        assert selected.flags.c_contiguous
