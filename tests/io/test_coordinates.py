"""Site tables give 1-based positions in a known build, and chromosomes match across inputs."""

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError
from jaxtca.data.site_annotations import find_site_annotations
from jaxtca.diagnostics import Diagnostics
from jaxtca.io.chromosomes import ChromosomeSet, match_chromosomes
from jaxtca.io.genome_builds import parse_build_name

SITES = ["cg00000001", "cg00000002"]
TWO_BUILDS = "IlmnID,Genome_Build,CHR,MAPINFO,CHR_hg38,Start_hg38,End_hg38\n" + "".join(
    f"{site},37,7,{position},chr7,{position + 399},{position + 401}\n"
    for site, position in zip(SITES, (1000, 2000), strict=True)
)


@pytest.fixture
def annotate(tmp_path):
    def read_table(text, name="sites.csv", sites=SITES, **options):
        (tmp_path / name).write_text(text.replace(" ", "\t"))
        diagnostics = Diagnostics(quiet=True)
        table = find_site_annotations(tmp_path / name, pd.Index(sites), diagnostics, **options)
        return table, [note.code for note in diagnostics]

    return read_table


def format_intervals(header, start_offset, end_offset, suffix=""):
    rows = [
        f"chr7 {position + start_offset} {position + end_offset} {site}{suffix}\n"
        for site, position in zip(SITES, (1000, 2000), strict=True)
    ]
    return header + "".join(rows)


@pytest.mark.parametrize(
    ("name", "header", "start_offset", "end_offset", "suffix"),
    [
        ("t.tsv", "CpG_chrm CpG_beg CpG_end Probe_ID\n", -1, 1, ""),
        ("t.bed", "#chr start end phenotype_id\n", -1, 0, ""),
        ("t.txt", "chrom chromStart chromEnd name\n", -1, 0, ""),
        ("t.tsv", "chr start end id\n", -1, 1, ""),
        ("t.bed", "", -1, 0, ""),
        ("t.bed", "track\n", -1, 1, " 0 +"),
        ("t.bed", "#chr start end gene length strand\n", -1, 0, " 2 -"),
        ("t.tsv", "chr start end id\n", 0, 0, ""),
        ("t.tsv", "seqnames start end name width\n", 0, 1, " 2"),
        ("t.tsv", "chr pos end id\n", 0, 1, ""),
    ],
)
def test_positions_count_from_one(annotate, name, header, start_offset, end_offset, suffix):
    table, notes = annotate(format_intervals(header, start_offset, end_offset, suffix), name)
    assert table.to_dict("list") == {"chromosome": ["chr7"] * 2, "position": [1000, 2000]}
    assert not notes


def test_ambiguous_intervals_are_read_as_bed_with_a_note(annotate):
    table, notes = annotate(format_intervals("chr start end id\n", -1, 0))
    assert (list(table["position"]), notes) == ([1000, 2000], ["start_read_as_zero_based"])


@pytest.mark.parametrize(
    ("options", "genome", "position", "notes"),
    [
        ({}, "hg19", 1000, ["genome_build_selected"]),
        ({"preferred_genome": "hg38"}, "hg38", 1400, ["genome_build_selected"]),
        ({"genome": "hg38"}, "hg38", 1400, []),
        ({"genome": "hg19", "preferred_genome": "hg38"}, "hg19", 1000, []),
    ],
)
def test_genome_selects_among_two_builds(annotate, options, genome, position, notes):
    table, actual_notes = annotate(TWO_BUILDS, **options)
    assert (table.attrs["genome"], table["position"].iloc[0]) == (genome, position)
    assert actual_notes == notes


@pytest.mark.parametrize(
    ("text", "evidence"),
    [
        ("site,chr,pos,Genome_Build\ncg00000001,1,5,GRCh37\n", "Genome_Build"),
        ("site,chr,pos_hg19\ncg00000001,1,5\n", "pos_hg19"),
        ("site,chr,pos\ncg00000001,1,5\ncg00000009,21,48000000\n", "21:48000000"),
    ],
)
def test_table_in_another_build_is_rejected(annotate, text, evidence):
    assert annotate(text)[0].attrs["genome"] == "hg19"
    with pytest.raises(InputError, match=f"are in hg19.*{evidence}"):
        annotate(text, genome="hg38")


def test_genome_overrides_the_file_name(annotate):
    text = "site,chr,pos\ncg00000001,1,5\n"
    assert annotate(text)[0].attrs["genome"] is None
    assert annotate(text, "sites.GRCh37.csv")[0].attrs["genome"] == "hg19"
    assert annotate(text, "sites.GRCh37.csv", genome="hg38")[0].attrs["genome"] == "hg38"
    assert parse_build_name("hg19_to_hg38.csv") is None
    with pytest.raises(InputError, match="not 'hg17'"):
        annotate(text, genome="hg17")


@pytest.mark.parametrize(
    ("name", "genome", "position"),
    [
        ("HM27.hg19.manifest.gencode.v26lift37.tsv.gz", "hg19", 28890100),
        ("HM27.hg38.manifest.gencode.v36.tsv.gz", "hg38", 28878779),
    ],
)
def test_build_of_a_real_manifest_follows_from_its_positions(data, name, genome, position):
    manifest = pd.read_csv(data / "annotation" / name, sep="\t", usecols=range(5))
    table = find_site_annotations(manifest, pd.Index(["cg00000292"]), Diagnostics())
    assert (table.attrs["genome"], table["position"].item()) == (genome, position)


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1e+06", 1_000_000),
        ("1.2e+07", 12_000_000),
        ("1.23457891E+08", 123_457_891),
        ("123457891.0", 123_457_891),
        ('"123,457,891"', 123_457_891),
        ("1.23458E+08", None),
        ("1.23458e+08", None),
        ("1.23E+08", None),
        ('"1,23458E+08"', None),
    ],
)
def test_only_exact_positions_are_accepted(annotate, cell, expected):
    text = f"site,chr,pos\ncg00000001,1,{cell}\ncg00000002,1,77\n"
    if expected is None:
        with pytest.raises(InputError, match="were rounded"):
            annotate(text)
    else:
        assert list(annotate(text)[0]["position"]) == [expected, 77]


def test_positions_that_were_rounded_before_loading_are_rejected():
    positions = np.random.default_rng(0).integers(1, 2 * 10**8, 40)
    rounded = np.where(positions >= 10**8, positions.round(-3), positions)
    sites = pd.Index([f"cg{index:08d}" for index in range(40)])
    for values in (rounded, positions.astype(np.float32)):
        table = pd.DataFrame({"chr": "1", "pos": values}, sites)
        with pytest.raises(InputError, match="rounded"):
            find_site_annotations(table, sites, Diagnostics())


@pytest.mark.parametrize(
    "site",
    ["chr22:1000", "22:1000", "chr22.1000", "chr22_1000_+", "chr22:1000-1001", "chr22_999_1001"],
)
def test_locus_ids_need_no_site_table(site):
    table = find_site_annotations(None, pd.Index([site]), Diagnostics())
    assert table["chromosome"].item().removeprefix("chr") == "22"
    assert table["position"].item() == 1000


@pytest.mark.parametrize("site", ["cg00000001", "ch.1.2345R", "12", "1.5", "3_12"])
def test_other_ids_have_no_positions(site):
    assert find_site_annotations(None, pd.Index([site]), Diagnostics()) is None


def test_locus_ids_are_looked_up_in_a_table_without_ids(annotate):
    text = "chrom start end gene\n7 999 1000 TP53\n7 1999 2000 EGFR\n"
    table, _ = annotate(text, sites=["chr7:2000", "chr7:1000"])
    assert list(table["gene"]) == ["EGFR", "TP53"]


@pytest.mark.parametrize(
    ("sites", "variants", "is_literal", "is_human", "expected_shared"),
    [
        ("chr1 chrX chrM", "01 23 26", False, False, "1 M X"),
        ("chrX", "XY", False, False, "X"),
        ("23", "chrX", True, False, "X"),
        ("23", "25", False, False, ""),
        ("23", "25", False, True, "X"),
        ("X", "25", True, False, ""),
        ("22 X", "23", True, False, "X"),
        ("22 X", "23 29", False, False, ""),
        ("23 X", "23 25", False, False, "23"),
        ("23", "X 29", True, False, ""),
    ],
)
def test_plink_codes_apply_only_to_humans(sites, variants, is_literal, is_human, expected_shared):
    site_names, variant_names = match_chromosomes(
        ChromosomeSet(sites.split()), ChromosomeSet(variants.split(), is_literal), is_human=is_human
    )
    assert sorted(set(site_names) & set(variant_names)) == expected_shared.split()
