"""Looking up sites in Illumina manifests and other site tables."""

import pandas as pd
import pytest

from jaxtca import InputError
from jaxtca.data.site_annotations import read_site_annotations
from jaxtca.diagnostics import Diagnostics
from jaxtca.io.manifest_reader import strip_replicate_suffixes

MANIFEST = """Illumina, Inc.,,,,
[Heading],,,,,
Loci Count ,4,,,,
[Assay],,,,,
IlmnID,Name,AddressA_ID,CHR,MAPINFO,UCSC_RefGene_Name
cg00000001_TC21,cg00000001,111,chr17,7590000,TP53;WRAP53;TP53
cg00000001_BC11,cg00000001,112,chr17,7590001,TP53
cg00000002_TC21,cg00000002,113,chrX,155000000,
cg00000003_TC21,cg00000003,114,chr0,0,
[Controls],,,,,
21630339,STAINING,Red,DNP (High)
"""


def look_up_sites(source, sites):
    diagnostics = Diagnostics(quiet=True)
    table = read_site_annotations(source, pd.Index(sites, name="site"), diagnostics)
    return table.astype(object).where(table.notna(), None).to_numpy().tolist(), diagnostics


def test_only_the_replicate_suffix_is_stripped():
    names = pd.Index(["cg01_TC21", "cg01_BO110", "ch.1.5R_BC11", "chr1_100", "cg02", "a_TC21b"])
    assert list(strip_replicate_suffixes(names)) == [
        "cg01",
        "cg01",
        "ch.1.5R",
        "chr1_100",
        "cg02",
        "a_TC21b",
    ]


def test_real_manifest_gives_positions(data):
    rows, _ = look_up_sites(
        data / "formats/manifest_excerpt.csv", ["cg21776599_TC21", "cg00035864"]
    )
    assert rows == [["1", 1830693], ["Y", 8553009]]


@pytest.mark.parametrize("line_ending", ["\n", "\r\n"])
def test_epic_v2_manifest_matches_full_and_base_ids(tmp_path, line_ending):
    (tmp_path / "manifest.csv").write_text(MANIFEST, newline=line_ending)
    sites = ["cg00000001_BC11", "cg00000001", "cg00000002_BO11", "cg00000003", "cg00000004"]
    rows, diagnostics = look_up_sites(tmp_path / "manifest.csv", sites)
    assert rows == [
        ["chr17", 7590001, "TP53"],
        ["chr17", 7590000, "TP53;WRAP53"],
        ["chrX", 155000000, None],
        [None, None, None],
        [None, None, None],
    ]
    (diagnostic,) = diagnostics
    assert (diagnostic.code, diagnostic.item_count) == ("sites_not_in_site_table", 1)
    assert "'cg00000004'" in diagnostic


def test_every_table_format_gives_the_same_annotations(tmp_path):
    sites = ["cg00000001", "cg00000002"]
    table = pd.DataFrame({"Chr": [1.0, None], "pos": [5e7, None], "Gene": ["A", "B"]}, sites)
    table.to_parquet(tmp_path / "t.parquet")
    table.to_csv(tmp_path / "t.tsv.gz", sep="\t", na_rep="NA", float_format="%g", index_label=False)
    for source in (table, table.reset_index(names="probe"), *tmp_path.iterdir()):
        assert look_up_sites(source, sites)[0] == [["1", 50_000_000, "A"], [None, None, "B"]]


def test_rows_of_one_site_merge_their_genes():
    table = pd.DataFrame({"site": ["x", "y", "x"], "gene": ["A", "B", "C"]})
    assert look_up_sites(table, ["y", "x"])[0] == [["B"], ["A;C"]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"site": ["x"], "strand": ["F"]}, "needs a column"),
        ({"site": ["x"], "pos": [5]}, "needs a column"),
        ({"site": ["x"], "chr": ["1"], "pos": ["5 kb"]}, "not '5 kb'"),
        ({"site": ["x", "x"], "chr": ["1", "1"], "pos": [5, 6]}, "two positions for 'x'"),
    ],
)
def test_invalid_site_table_raises(columns, message):
    with pytest.raises(InputError, match=message):
        look_up_sites(pd.DataFrame(columns), ["x"])
