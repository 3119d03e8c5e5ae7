"""`meqtl` on files as other tools write them gives the result of the plainest form."""

import numpy as np
import pandas as pd
import pytest

import jaxtca
from jaxtca import InputError

pytest.importorskip("cyvcf2")
pytest.importorskip("bed_reader")


@pytest.fixture
def run_case(data, monkeypatch):
    def run_meqtl(case, genotypes="genotypes.vcf", betas="betas.csv", **options):
        monkeypatch.chdir(data / "awkward" / case)
        options = {"fractions": "fractions.csv", "site_table": "sites.csv"} | options
        return jaxtca.meqtl(betas, genotypes, permutations=64, **options)

    return run_meqtl


@pytest.mark.parametrize("site_table", ["zhou_style.tsv", "bed_style.bed"])
def test_zero_based_site_tables(run_case, site_table):
    actual = run_case("zero-based-sites", site_table=site_table).table
    expected = run_case("zero-based-sites").table
    pd.testing.assert_frame_equal(actual.iloc[:, 1:], expected.iloc[:, 1:])
    assert list(actual["probe_artefact"].iloc[[1, 2, 4, 5]]) == [True, True, False, True]


@pytest.mark.parametrize(("genome", "distance"), [(None, 0), ("hg38", 0), ("hg19", 40_000)])
def test_manifest_with_two_builds(run_case, genome, distance):
    result = run_case("manifest-two-builds", "hg38.vcf", site_table="manifest.csv", genome=genome)
    assert set(result.hits()["distance"]) == {distance}
    assert set(result.hits()["probe_artefact"]) == {distance == 0}
    assert result.table.attrs["provenance"]["options"]["genome"] == (genome or "hg38")


def test_autosomes_23_and_25_differ(run_case):
    with pytest.raises(InputError, match="No variant is within"):
        run_case("autosomes-23-25")


@pytest.mark.parametrize(
    ("case", "options", "effect_per_allele"),
    [
        ("fid-iid-names", {}, 1),
        ("ds-undeclared", {}, 1 / 0.9),
        ("gp-only", {}, 1 / 0.85),
        ("traw-counts-ref", {"genotypes": "genotypes.traw", "variant_table": "genotypes.pvar"}, -1),
        ("plink-text-columns", {"genotypes": "fam7.bed"}, 1),
        ("plink-text-columns", {"genotypes": "bim5.bed"}, 1),
        ("plink-text-columns", {"genotypes": "bimsci.bed"}, 1),
        ("qtltools-bed", {"betas": "phenotypes.bed", "site_table": "phenotypes.bed"}, 1),
    ],
)
def test_formats_give_the_same_six_hits(run_case, case, options, effect_per_allele):
    expected = run_case("zero-based-sites").table["effect_bulk"].iloc[:6]
    result = run_case(case, **options)
    hits = result.hits().sort_index()
    assert list(hits.index) == list(expected.index)
    np.testing.assert_allclose(hits["effect_bulk"], effect_per_allele * expected, rtol=1e-3)
    assert set(hits["effect_allele"]) == {"G" if effect_per_allele > 0 else "A"}
    assert "genotype_calls_imputed" not in [note.code for note in result.notes]


def test_haploid_dosages_without_calls(run_case):
    actual = run_case("haploid-ds-only", "ds_only.vcf")
    expected = run_case("haploid-ds-only", "gt_ds.vcf")
    pd.testing.assert_frame_equal(actual.table, expected.table)
    assert actual.hits()["effect_bulk"].mean() == pytest.approx(0.048, abs=0.001)


def test_locus_ids_in_percent_without_fractions(run_case, data):
    betas = pd.read_csv(data / "awkward/chrom-start-matrix/betas.bed", sep="\t")
    betas.iloc[:, 3:] *= 100
    options = {"site_table": None, "fractions": "none", "scale": "percent"}
    actual = run_case("zero-based-sites", betas=betas, **options).table
    expected = run_case("zero-based-sites", fractions=None).table
    assert actual.index[0] == "chr7:1000000"
    for name in ("distance", "effect_bulk"):
        np.testing.assert_allclose(actual[name].astype(float), expected[name].astype(float), 1e-3)
