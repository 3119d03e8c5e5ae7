"""Reference panels and the example cohort are downloaded, verified and parsed."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest

from bench.fractions.panels import compute_mixture_errors
from jaxtca import InputError, datasets, estimate_fractions
from jaxtca.data.platform_hint import infer_platform_from_ids
from jaxtca.data.site_annotations import read_site_annotations
from jaxtca.datasets.download import fetch_file
from jaxtca.datasets.platforms import PLATFORMS, find_platform
from jaxtca.diagnostics import Diagnostics

SALAS_URL_PATH = "/hhhh5/ewastools/8e92bc59fb20039ac7a468f1ce37122f717427c9/data/Salas.txt"


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    """Serve `mirror.files`, keyed by URL path, on loopback, and log paths in `mirror.requests`."""

    class MirrorHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests.append(self.path)
            body = server.files.get(self.path, b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer(("127.0.0.1", 0), MirrorHandler) as server:
        server.files, server.requests = {}, []
        monkeypatch.setenv("JAXTCA_DATA", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_panel_is_downloaded_once_from_pinned_url(mirror, data):
    mirror.files[SALAS_URL_PATH] = (data / "panels" / "Salas.txt").read_bytes()
    first, second = datasets.panel("Salas"), datasets.panel("salas")
    assert mirror.requests == [SALAS_URL_PATH]
    assert first.equals(second)
    assert first.loc["cg05398700", "GR"] == pytest.approx(0.0761309293240366)
    assert "Salas LA" in first.attrs["credit"]


def test_failed_or_modified_download_is_rejected_and_not_cached(mirror, tmp_path):
    with pytest.raises(InputError, match=r"HTTPError.*JAXTCA_DATA"):
        datasets.panel("Salas")
    mirror.files[SALAS_URL_PATH] = b'"A" "B"\n"cg1" 0.1 0.9\n'
    with pytest.raises(InputError, match="wrong checksum"):
        datasets.panel("Salas")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_local_directory_is_verified(monkeypatch, tmp_path):
    monkeypatch.setenv("JAXTCA_DATA", str(tmp_path))
    with pytest.raises(InputError, match=r"lacks Lin\.txt"):
        datasets.panel("Lin")
    (tmp_path / "Lin.txt").write_text("something else")
    with pytest.raises(InputError, match="wrong checksum"):
        datasets.panel("Lin")


@pytest.mark.parametrize("name", datasets.PANELS)
def test_every_panel_contains_betas(offline, name):
    panel = datasets.panel(name)
    assert len(panel) >= 100 and panel.shape[1] >= 2
    assert panel.index.str.match(r"c[gh]").all()
    assert ((panel >= 0) & (panel <= 1)).all(axis=None)


@pytest.mark.parametrize("name", ["blood12", "UniLIFE", "placenta-third", "brain-IDOL-5"])
def test_panel_recovers_simulated_mixtures(offline, name):
    # The mean error of least squares is 0.8 of its standard error.
    profiles = datasets.panel(name).to_numpy()
    centered = profiles - profiles.mean(axis=0)
    standard_errors = 0.02 * np.sqrt(np.diag(np.linalg.inv(centered.T @ centered)))
    assert compute_mixture_errors(name)["robust"] < standard_errors.mean()


def test_panel_credit_and_license_are_logged(offline, data, caplog):
    caplog.set_level("INFO", "jaxtca")
    result = estimate_fractions(data / "cortex" / "pfcdata.rda", "brain-anova-4")
    assert "Hannon E et al." in caplog.text and "CETYGO (Artistic-2.0)" in caplog.text
    assert (result.fit["status"] == "ok").all()
    assert "Projection fits this reference better" in caplog.text


def test_arthritis_cohort_equals_text_copy(offline, cohort):
    result = datasets.arthritis()
    for table, expected in zip(result, cohort("blood-658"), strict=True):
        np.testing.assert_allclose(table.loc[expected.index, expected.columns], expected, atol=1e-6)
    assert "500 sites × 658 samples" in repr(result) and "GSE42861" in repr(result)


def test_file_is_verified_by_its_git_blob_hash(mirror):
    checksum = "ce013625030ba8dba906f756967f9e9ca394464a"  # echo hello | git hash-object --stdin
    mirror.files["/a/b.txt"] = b"hullo\n"
    with pytest.raises(InputError, match="wrong checksum"):
        fetch_file("a/b.txt", checksum)
    mirror.files["/a/b.txt"] = b"hello\n"
    fetch_file("a/b.txt", checksum).write_bytes(b"damaged in the cache")
    assert fetch_file("a/b.txt", checksum).read_bytes() == b"hello\n"


def test_platform_files_are_the_pinned_sources(data):
    sources = pd.read_csv(data / "annotation/sources.tsv", sep="\t")
    urls = sources["repository"] + "/" + sources["commit"] + "/" + sources["path"]
    expected = dict(zip(urls, sources["sha256"].fillna(sources["git_blob_sha1"]), strict=True))
    for platform in PLATFORMS:
        files = [platform.addresses, platform.coordinates, platform.mask, *platform.genes.values()]
        for file in filter(None, files):
            assert f"/{platform.name}." in file.url_path
            assert file.checksum == expected[file.url_path]


@pytest.mark.parametrize(("genome", "position"), [("hg19", 28_890_100), (None, 28_878_779)])
def test_annotation_has_positions_genes_islands_and_mask(offline, genome, position):
    table = datasets.load_annotation("27k", genome=genome)
    row = table.loc["cg00000292"]
    assert list(row.drop("gene")) == ["chr16", position, "N_Shore", False]
    assert "ATP2A1" in row["gene"].split(";")
    assert (len(table), table["masked"].sum(), table["island"].eq("OpenSea").sum()) == (
        27_578,
        2263,
        6888,
    )
    assert table.attrs["genome"] == (genome or "hg38")


def test_annotation_without_genes_follows_the_manifest_rows(offline):
    table = datasets.load_annotation("Mammal40")
    assert list(table.loc["cg00001209"]) == ["chr5", 61_924_202, False]
    assert table["masked"].equals(table.index.to_series().str.startswith("rs"))


def test_mask_that_lists_only_faulty_probes_is_applied(offline, monkeypatch):
    # The genes are those of HM27, because the file of EPIC v2 is not in the data.
    platform = find_platform("EPICv2")._replace(genes=find_platform("HM27").genes)
    monkeypatch.setattr("jaxtca.datasets.annotation.find_platform", lambda _: platform)
    table = datasets.load_annotation("EPICv2")
    assert table["masked"].sum() == 32_896
    assert table.index[table["masked"]].str.contains("_").all()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["EPICv3"], "The platforms are EPICv2"),
        (["mouse", "hg38"], "only for mm10"),
        (["EPIC v2"], r"lacks EPICv2\.hg38\.manifest.*Download https"),
    ],
)
def test_unavailable_annotation_is_explained(offline, arguments, message):
    with pytest.raises(InputError, match=message):
        datasets.load_annotation(*arguments)


def test_site_table_may_be_a_name_or_a_saved_annotation(offline, tmp_path):
    expected = datasets.load_annotation("HM27", "hg19")
    expected.to_csv(tmp_path / "annotation.csv")
    sites = expected.index[::-50] + "_TC21"
    for site_table in ("27K", expected, tmp_path / "annotation.csv"):
        actual = read_site_annotations(site_table, sites, Diagnostics(), "hg19")
        for name in ("position", "masked"):
            assert actual[name].equals(expected[name][::-50].set_axis(sites))


def test_platform_is_suggested_by_site_ids(data, cohort):
    def read_ids(path, **options):
        return pd.read_csv(data / path, usecols=[0], index_col=0, **options).index

    for name, file_name in (
        ("HM27", "ordering"),
        ("Mammal40", "ordering"),
        ("EPICv2", "hg38.mask"),
    ):
        sites = read_ids(f"annotation/{name}.{file_name}.tsv.gz", sep="\t")
        assert infer_platform_from_ids(sites) == name
    assert infer_platform_from_ids(read_ids("formats/sesame_suffixed_probes.csv")) == "MM285"
    assert infer_platform_from_ids(cohort("blood-658")[0].index) is None
    assert infer_platform_from_ids(pd.Index(["chr1:100", "chr1:200"])) is None
