"""Reports show their result, escape user-supplied names and make no requests."""

import base64
import io
import json
import os
import shutil
import subprocess
from dataclasses import replace
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from PIL import Image

import jaxtca
from jaxtca.report import ewas_report, result_sections, screen_report
from jaxtca.report.ewas_methods import build_methods_section
from jaxtca.report.methods import MethodsParagraph, Publication

ALLOWED_TAGS = (
    "html head meta link title style body h1 h2 p nav a section dl dt dd div table thead tbody tr "
    "th td ul li figure img figcaption footer"
)


class ReportParser(HTMLParser):
    """Collects a report's text and images, and asserts that it has no script or external link."""

    def __init__(self, path):
        super().__init__()
        self.text, self.images = "", {}
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        assert tag in ALLOWED_TAGS.split()
        assert not any(name.startswith("on") for name in attributes)
        assert attributes.get("href", "#").startswith(("#", "data:"))
        if tag == "img":
            png = base64.b64decode(attributes["src"].removeprefix("data:image/png;base64,"))
            self.images[attributes["alt"]] = Image.open(io.BytesIO(png))

    def handle_data(self, data):
        self.text += f" {data}"


def test_ewas_report_shows_the_study(study, tmp_path):
    settings, figures = repr(matplotlib.rcParams), pyplot.get_fignums()
    ewas_report(study, tmp_path / "report.html")
    assert (repr(matplotlib.rcParams), pyplot.get_fignums()) == (settings, figures)
    page, hits = ReportParser(tmp_path / "report.html"), study.hits()
    for phrase in (
        f"{len(hits)} of 248 sites are associated with disease",
        "the same value in every sample",
        *study.notes,
        "5 sites without a position",
        f"{study.table.attrs['inflation']['Neu']:.2f}",
        hits["gene"].iloc[0],
        "Nature Communications 10:3417",
    ):
        assert phrase in page.text
    assert "Sparse PCA" not in page.text
    assert next(iter(page.images)) == f"Raw values at {hits.index[0]}"
    top_hit = study.table.loc[hits.index[0]]
    cell_type = hits["cell_types"].iloc[0].split(";")[0]
    assert f"{top_hit[f'posterior_effect_{cell_type}']:+#.3g} ± " in page.text
    site_alt_texts = [
        name
        for site in hits.index[:9]
        for name in (f"Adjusted values at {site}", f"Raw values at {site}")
    ]
    expected = {
        "QQ plot: any",
        "Volcano plot: Neu",
        "Manhattan plot",
        *site_alt_texts,
    }
    assert expected < set(page.images)
    with pytest.raises(jaxtca.InputError, match="overwrite"):
        ewas_report(study, tmp_path / "report.html")


def test_names_are_escaped_with_many_levels_and_no_hits(simulated, tmp_path):
    cell_types = ["<script>alert(1)</script>", r'"$\x{$" onload="x', "中性粒细胞"]
    levels = np.random.default_rng(0).choice(["<b>", "_a", "{{ 7 * 7 }}"], 300)
    study = jaxtca.ewas(
        simulated.betas.add_prefix("<i>", axis=0),
        simulated.fractions.set_axis(cell_types, axis=1),
        simulated.samples.assign(**{"</title>&": levels}),
        phenotype="</title>&",
        cell_covariates="age",
        global_covariates="sex + plate + smoking",
        fdr=0.001,
    )
    ewas_report(study, tmp_path / "report.html")
    text = ReportParser(tmp_path / "report.html").text
    for phrase in (
        *cell_types,
        *levels,
        "</title>&",
        "<i>cg",
        "0 of 250 sites",
        "None of these is a hit",
    ):
        assert phrase in text
    assert study.hits().empty


def test_report_of_900_000_sites_is_under_3_mb(study, tmp_path):
    rng, row_count = np.random.default_rng(0), 900_000
    null_rows = study.table.iloc[rng.integers(2, 250, row_count)].reset_index(drop=True)
    for name in null_rows.columns[null_rows.columns.str.match("p_|effect_")]:
        null_rows[name] = rng.random(row_count)
    null_rows["position"] = rng.integers(1, 2 * 10**8, row_count)
    table = pd.concat([study.table.assign(p_any=study.table["p_any"] * 1e-9), null_rows])
    table.attrs = study.table.attrs
    ewas_report(
        replace(study, table=table), tmp_path / "report.html", regions=jaxtca.regions(study)
    )
    assert (tmp_path / "report.html").stat().st_size < 3e6


def test_screen_report_shows_the_screen(betas_and_screen, tmp_path):
    betas, result = betas_and_screen
    site_table = pd.DataFrame(
        {"chr": "7", "pos": np.arange(30) + 1000, "gene": "<EGFR>"}, betas.index
    )
    screen_report(result, betas, tmp_path / "report.html", site_table=site_table)
    page = ReportParser(tmp_path / "report.html")
    for phrase in ("of 30 sites differ", "a (40), b (40)", "7:1,002", "<EGFR>", "labels permuted"):
        assert phrase in page.text
    assert {f"Histograms at {site}" for site in betas.index[:4]} < set(page.images)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_browser_shows_no_error_and_makes_no_request(study, tmp_path):
    ewas_report(study, page := tmp_path / "report.html")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking "
    flags += "disable-component-update disable-sync enable-logging=stderr dump-dom"
    flags += " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    path_flags = f"--user-data-dir={tmp_path / 'profile'}", f"--log-net-log={tmp_path / 'net.json'}"
    block_dns_flag = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [
        "chromium",
        *(f"--{flag}" for flag in flags.split()),
        *path_flags,
        block_dns_flag,
        page.as_uri(),
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert "Top hits" in process.stdout
    assert ":CONSOLE" not in process.stderr
    events = json.loads((tmp_path / "net.json").read_text())["events"]
    # The browser's own requests have no page as their initiator.
    assert {e.get("params", {}).get("initiator") for e in events} <= {None, "not an origin"}


def test_only_informative_patterns_are_shown(study):
    is_informative = np.arange(len(study.patterns)) % 3 == 0
    informative = replace(study, patterns=study.patterns.assign(informative=is_informative))
    section = result_sections.build_pattern_section(informative)
    assert list(section.table.index) == list(study.patterns.index[is_informative])
    assert [figure.alt_text for figure in section.figures] == ["Proportions of the patterns"]
    assert f"“{study.patterns.index[0]}”" in result_sections.summarize_findings(informative)
    uninformative = replace(study, patterns=study.patterns.assign(informative=False))
    assert result_sections.build_pattern_section(uninformative) is None
    assert "pattern" not in result_sections.summarize_findings(uninformative)


def test_methods_cite_each_method_and_list_its_reference(study):
    section = build_methods_section(study, None)
    cited = [work for work in Publication if f"({work.value[0]})" in section.text]
    assert sorted(work.value[1] for work in cited) == section.items
    assert set(cited) >= {
        Publication.TCA,
        Publication.ROBUST_REGRESSION,
        Publication.CAUCHY_COMBINATION,
        Publication.FALSE_DISCOVERY_RATE,
        Publication.DIRICHLET_PROCESS,
        Publication.POSTERIOR_FDR,
    }
    assert Publication.NOOB not in cited


def test_references_do_not_depend_on_the_text():
    paragraph = MethodsParagraph()
    paragraph.add_text("A phenotype may be named (Lock and Dunson 2015).")
    paragraph.describe_hits(0.05)
    assert paragraph.build_section().items == [Publication.FALSE_DISCOVERY_RATE.value[1]]
