"""Site annotations are read from manifests and other site tables."""

import pandas as pd

from jaxtca.io.manifest_reader import read_manifest

SITES = pd.Index(["cg00000001", "cg00000002", "cg00000003", "cg00000004"], name="site")


def convert_to_lists(table):
    return table.astype(object).where(table.notna(), None).to_dict("list")


def test_illumina_island_and_region_columns_are_read(tmp_path):
    (tmp_path / "manifest.csv").write_text(
        "[Assay]\n"
        "IlmnID,CHR,MAPINFO,UCSC_RefGene_Name,UCSC_RefGene_Group,Relation_to_UCSC_CpG_Island\n"
        "cg00000001,17,100,TP53;TP53;WRAP53,Body;Body;TSS200,N_Shore\n"
        "cg00000002,X,200,,,\n"
        "cg00000003,chr0,0,,,\n"
    )
    table, missing_sites, _ = read_manifest(tmp_path / "manifest.csv", SITES)
    assert list(table.columns) == ["chromosome", "position", "gene", "island", "region"]
    assert convert_to_lists(table)["island"] == ["N_Shore", "OpenSea", None, None]
    assert convert_to_lists(table)["region"] == ["Body;TSS200", None, None, None]
    assert list(missing_sites) == ["cg00000004"]


def test_rows_of_same_site_are_merged():
    source = pd.DataFrame(
        {"gene": ["A", "B"], "feature": ["Body", "3'UTR"], "Relation_to_Island": "Island"},
        index=["cg00000001"] * 2,
    )
    table = read_manifest(source, SITES[:1]).table
    assert convert_to_lists(table) == {
        "gene": ["A;B"],
        "island": ["Island"],
        "region": ["Body;3'UTR"],
    }
