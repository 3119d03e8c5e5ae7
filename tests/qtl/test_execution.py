"""`meqtl` from the command line, after an interruption, on Dask, and on several devices."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import jaxtca
from jaxtca.cli import main
from jaxtca.engine.tiles import TileSource
from jaxtca.qtl import scanner, windows
from tests.qtl.small_study import WINDOW_BP, run_meqtl, write_plink


def assert_tables_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-3)


def test_command_writes_tables_and_report(study, result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # This name must be escaped in HTML, and must not be parsed as mathtext in a figure.
    markup_name = "<b>$x^{$</b>"
    variants = study.variants.rename(index={study.sites["causal_variant"].iloc[0]: markup_name})
    write_plink(Path("g.bed"), study.dosages, variants)
    for name in ("betas", "fractions", "samples", "sites"):
        getattr(study, name).to_csv(f"{name}.csv")
    command = (
        "meqtl betas.csv --genotypes g.bed --fractions fractions.csv --samples samples.csv "
        f"--site-table sites.csv --global-covariates age --window {WINDOW_BP} --permutations 256 "
        "--hidden-factors 0 --out out"
    )
    assert main(command.split()) == 0
    table = pd.read_parquet("out/meqtls.parquet").set_index("site")
    assert_tables_close(table.select_dtypes(float), result.table.select_dtypes(float))
    assert list(pd.read_csv("out/hits.csv")["site"]) == list(result.hits().index)
    assert set(pd.read_parquet("out/pairs.parquet")["site"]) >= set(study.betas.index[:12])
    report = Path("out/report.html").read_text("utf-8")
    assert result.hits().index[0] in report
    assert "&lt;b&gt;$x^{$" in report
    assert report.count("<img") >= 9
    assert main(command.split()) == 2


def test_interrupted_run_resumes(study, tmp_path, monkeypatch):
    """Interrupt the third tile of the scan, and then the third tile of the pairs file."""
    monkeypatch.setattr(windows, "_MAX_TILE_VALUES", 1)
    monkeypatch.setattr(scanner, "_PAIRS_PER_PART", 1)
    options = {"block_size": 1, "pairs_threshold": 0.02}
    expected = run_meqtl(study, pairs=tmp_path / "expected.parquet", **options)
    original_read = TileSource.read

    def run_resumable(interrupted_pass):
        """Return the result, and the tiles that each pass read."""
        rows_by_source = {}

        def read_or_interrupt(source, rows):
            # A source of single pairs has only one site and one variant in each row.
            if source.shape[1] > 2 * study.betas.shape[1]:
                rows_by_source.setdefault(source, []).append(rows[0])
                if len(rows_by_source) == interrupted_pass and rows[0] == 2:
                    raise KeyboardInterrupt
            return original_read(source, rows)

        monkeypatch.setattr(TileSource, "read", read_or_interrupt)
        with jaxtca.resumable(tmp_path / "checkpoints"):
            result = run_meqtl(study, pairs=tmp_path / "pairs.parquet", **options)
        return result, list(rows_by_source.values())

    for interrupted_pass in (1, 2):
        with pytest.raises(KeyboardInterrupt):
            run_resumable(interrupted_pass)
        assert not (tmp_path / "pairs.parquet").exists()
    actual, rows_by_pass = run_resumable(None)
    assert [min(rows) for rows in rows_by_pass] == [2]
    assert_tables_close(actual.table, expected.table)
    assert_tables_close(pd.read_parquet(actual.pairs), pd.read_parquet(expected.pairs))
    assert not (tmp_path / "checkpoints").exists()


def test_dask_cluster_gives_the_same_table(study, result, tmp_path):
    from distributed import Client

    write_plink(tmp_path / "g.bed", study.dosages, study.variants)
    from_file = study._replace(dosages=tmp_path / "g.bed", variants=None)
    with Client(
        processes=False,
        n_workers=2,
        protocol="inproc://",
        dashboard_address=None,
        set_as_default=False,
    ) as client:
        actual = run_meqtl(from_file, client=client)
    assert_tables_close(actual.table, result.table)


def test_two_devices_give_the_same_table(result, tmp_path):
    command = [sys.executable, "-m", "tests.qtl.small_study", tmp_path / "table.parquet"]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, check=True)
    actual = pd.read_parquet(tmp_path / "table.parquet")
    assert_tables_close(actual.select_dtypes(float), result.table.select_dtypes(float))
    assert list(actual["variant"]) == list(result.table["variant"])
