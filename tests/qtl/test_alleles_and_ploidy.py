"""Dosages count the reported allele of the right sample, from 0 to 2 at any ploidy."""

import shutil

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine
from jaxtca.io.genotype_reader import open_genotypes
from jaxtca.qtl.inputs import _match_family_ids, validate_site_positions
from jaxtca.qtl.variants import select_variants
from tests.qtl.small_study import write_plink

SAMPLES = pd.Index(["a", "b", "c"])
COUNTS = [[0, 1, 2], [2, np.nan, 1]]
PVAR = (
    "##note=x\n" * 200 + "#CHROM POS ID REF ALT\n7 100 v1 A G\n7 200 v2 C T\n7 9 . A C\n7 8 . A C"
)


def write_table(path, text):
    path.write_text(text.replace(" ", "\t") + "\n")
    return path


def write_vcf(path, records, samples=SAMPLES, header=""):
    pytest.importorskip("cyvcf2")
    columns = "#CHROM POS ID REF ALT QUAL FILTER INFO FORMAT " + " ".join(samples)
    return write_table(path, "\n".join([f"##fileformat=VCFv4.2\n{header}{columns}", *records]))


def read_dosages(genotypes):
    return genotypes.dosages.read(np.arange(len(genotypes.variants)))


def select_all_variants(genotypes):
    """Return the result of `select_variants` for a site at each variant, and the notes' codes."""
    diagnostics = Diagnostics(quiet=True)
    sites = genotypes.variants[["chromosome", "position"]]
    selected = select_variants(genotypes, sites, 10, 0.05, Engine(progress=False), diagnostics)
    return selected, [note.code for note in diagnostics]


def open_array(dosages, chromosome="1"):
    variants = pd.DataFrame({"chr": chromosome, "pos": 10**7 + np.arange(len(dosages))})
    return open_genotypes(np.asarray(dosages, float), variants, SAMPLES)


TRAW = "CHR SNP (C)M POS COUNTED ALT a b c\n7 v1 0 100 A G 0 1 2\n7 v2 0.5 200 T C 2 NA 1"
RAW_ROWS = "f a 0 0 1 -9 0 2\nf b 0 0 2 -9 1 NA\nf c 0 0 1 -9 2 1"
RAW = f"FID IID PAT MAT SEX PHENOTYPE v1_A v2_T\n{RAW_ROWS}"


@pytest.mark.parametrize(
    ("text", "table_name", "table", "as_frame"),
    [
        (TRAW, None, None, False),
        (TRAW.replace("\n", " remark\n") + " checked", None, None, False),
        (TRAW, "v.pvar", PVAR, False),
        (TRAW, "v.pvar", PVAR, True),
        (TRAW, None, None, True),
        ("ID effect_allele a b c\nv1 A 0 1 2\nv2 T 2 NA 1", "v.pvar", PVAR, False),
        (RAW, "v.pvar", PVAR, False),
        (RAW, "v.bim", "7 v1 0 100 G A\n7 v2 0 200 T C", False),
        (
            RAW.replace("_A", "_A(/G)").replace("_T", "_T(/C)"),
            "v.map",
            "7 v1 0 100\n7 v2 0 200",
            False,
        ),
    ],
    ids=range(9),
)
def test_the_counted_allele_is_the_effect_allele(tmp_path, text, table_name, table, as_frame):
    source = write_table(tmp_path / "dosages.txt", text)
    variant_table = table and write_table(tmp_path / table_name, table)
    source = pd.read_csv(source, sep="\t") if as_frame else source
    genotypes = open_genotypes(source, variant_table, SAMPLES)
    assert list(genotypes.samples) == list(SAMPLES)
    expected = [["v1", "7", 100, "A", "G"], ["v2", "7", 200, "T", "C"]]
    assert genotypes.variants.to_numpy().tolist() == expected
    np.testing.assert_array_equal(read_dosages(genotypes), COUNTS)


def test_raw_file_with_locus_ids_and_dominance_terms(tmp_path):
    header = "FID IID PAT MAT SEX PHENOTYPE 7:100:A:G_A 7:100:A:G_HET"
    text = f"{header}\n1 1 0 0 1 -9 2 0\n2 1 0 0 1 -9 1 1"
    genotypes = open_genotypes(write_table(tmp_path / "g.raw", text), None, SAMPLES)
    assert list(genotypes.samples) == ["1_1", "2_1"]
    assert genotypes.variants.to_numpy().tolist() == [["7:100:A:G", "7", 100, "A", ""]]
    np.testing.assert_array_equal(read_dosages(genotypes), [[2, 1]])


@pytest.mark.parametrize(
    ("header", "records", "expected"),
    [
        ("", ["G GT:DS ./.:0.9 0/0:0.1 1/1:."], [[0.9, 0.1, 2]]),
        (
            '##FORMAT=<ID=DS,Number=1,Type=Integer,Description="">\n',
            ["G DS 1 . 2"],
            [[1, np.nan, 2]],
        ),
        (
            '##FORMAT=<ID=DS,Number=1,Type=String,Description="">\n',
            ["G DS 0.5 . 2"],
            [[0.5, np.nan, 2]],
        ),
        ("", ["G DS 1.5,0.5 2,0 0,2"], [[0.5, 0, 2]]),
        ("", ["G GP 0.1,0.6,0.3 0.2,0.8 0,0,0"], [[1.2, 1.6, np.nan]]),
        ("", ["G GP 0,99,99 99,3,3 99,99,0"], [[0, 1.5, 2]]),
        ("", ["G,T GP 0,0,0,0,1,0 0,0,1,0,0,0 0,0,1"], [[1, 2, 0], [1, 0, 2]]),
        ("", ["G HDS 0.25,0.5 0.4 ."], [[0.75, 0.8, np.nan]]),
        ("", ["G GT 0/1/1/1 0/1 1"], [[1.5, 1, 2]]),
        # A missing call is no evidence of a sample's ploidy.
        (
            "",
            ["G GT:DS 0/1:1 1:0.9 0:0", "G GT:DS .:0.8 ./.:0.4 .:0.3"],
            [[1, 1.8, 0], [0.8, 0.8, 0.6]],
        ),
        # The writer has already doubled the haploid dosages.
        ("", ["G GT:DS 0/1:1 1:1.9 0:0", "G GT:DS 0/0:0 0:0.2 0:0"], [[1, 1.9, 0], [0, 0.2, 0]]),
    ],
    ids=range(11),
)
def test_vcf_fields_give_diploid_dosages(tmp_path, header, records, expected):
    lines = [f"X 10 . A {record.replace(' ', ' . . . ', 1)}" for record in records]
    genotypes = open_genotypes(write_vcf(tmp_path / "g.vcf", lines, header=header), None, SAMPLES)
    np.testing.assert_allclose(read_dosages(genotypes), expected, atol=1e-6)


def simulate_x_haplotypes(variant_count, founder_count, male_count, seed=0):
    """Return 2 × variants × 80 alleles, and a mask of the males."""
    rng = np.random.default_rng(seed)
    founders = rng.random((variant_count, founder_count)) < rng.uniform(
        0.2, 0.6, (variant_count, 1)
    )
    haplotypes = founders[:, rng.integers(founder_count, size=(2, 80))].swapaxes(0, 1)
    return haplotypes.astype(int), rng.permutation(80) < male_count


def open_ds_only_vcf(path, dosages, positions):
    records = [
        f"chrX {position} . A G . . . DS {' '.join(map(str, row))}"
        for position, row in zip(positions, dosages, strict=True)
    ]
    return open_genotypes(write_vcf(path, records, [f"p{j}" for j in range(80)]), None, SAMPLES)


@pytest.mark.parametrize("male_count", [0, 1, 40, 75, 80])
@pytest.mark.parametrize("male_scale", [1, 2])
def test_haploid_samples_are_inferred_from_ds(tmp_path, male_count, male_scale):
    (first, second), is_male = simulate_x_haplotypes(120, 1000, male_count)
    positions = np.r_[10**5 + np.arange(20), 10**7 + np.arange(100)]
    is_haploid = (positions > 3 * 10**6)[:, None] & is_male
    stored = np.where(is_haploid, male_scale * first, first + second)
    selected, notes = select_all_variants(open_ds_only_vcf(tmp_path / "g.vcf", stored, positions))
    expected = np.where(is_haploid, 2 * first, first + second)
    np.testing.assert_array_equal(read_dosages(selected.genotypes), expected)
    assert ("haploid_dosages_doubled" in notes) == (male_count > 0 and male_scale == 1)


@pytest.mark.parametrize("founder_count", [2, 3, 6])
def test_linkage_disequilibrium_does_not_make_samples_haploid(founder_count):
    for seed in range(10):
        dosages = simulate_x_haplotypes(60, founder_count, 0, seed)[0].sum(axis=0)
        selected, _ = select_all_variants(open_array(dosages, "X"))
        np.testing.assert_array_equal(read_dosages(selected.genotypes), dosages)


def test_undecidable_ploidy_is_rejected(tmp_path):
    (first, second), is_male = simulate_x_haplotypes(3, 1000, 40)
    stored = first + second * ~is_male
    with pytest.raises(InputError, match="which samples are haploid"):
        select_all_variants(open_ds_only_vcf(tmp_path / "g.vcf", stored, 10**7 + np.arange(3)))


def test_nearly_constant_dosages_are_excluded():
    calls = np.random.default_rng(0).binomial(2, 0.3, 200)
    # Imputation shrinks dosages towards their mean: here with r² of 1, 0.5 and 1e-4.
    dosages = [0.6 + shrinkage * (calls - 0.6) for shrinkage in (1, 0.7, 0.01)]
    selected, notes = select_all_variants(open_array(dosages))
    assert list(selected.variant_loci > 0) == [True, True, False]
    assert notes == ["variants_nearly_constant"]


@pytest.mark.parametrize(
    ("row", "advice"), [([1, 2, 3], "subtract 1"), ([-1, 0, 1], "add 1"), ([0, 1, 9], "with NA")]
)
def test_other_genotype_codes_get_the_right_advice(row, advice):
    with pytest.raises(InputError, match=f"{advice}.$"):
        select_all_variants(open_array([row]))


@pytest.mark.parametrize(
    ("sample_count", "line_change"), [(120, -1), (119, -2), (118, -1), (118, 1)]
)
def test_fam_with_the_wrong_line_count_is_rejected(study, tmp_path, sample_count, line_change):
    write_plink(tmp_path / "g.bed", study.dosages.iloc[:, :sample_count], study.variants)
    assert len(open_genotypes(tmp_path / "g", None, SAMPLES).samples) == sample_count
    lines = (tmp_path / "g.fam").read_text().splitlines()
    lines = ["0 extra 0 0 0 0", *lines] if line_change > 0 else lines[-line_change:]
    (tmp_path / "g.fam").write_text("\n".join(lines))
    with pytest.raises(InputError, match="fewer samples" if line_change > 0 else "more samples"):
        open_genotypes(tmp_path / "g", None, SAMPLES)


def test_plink_text_files_may_vary_in_their_columns(study, tmp_path):
    write_plink(tmp_path / "g.bed", study.dosages.iloc[:2, :3], study.variants[:2])
    (tmp_path / "g.fam").write_text("".join(f"0 {name} 0 0 0 -9 1.5\n" for name in SAMPLES))
    (tmp_path / "g.bim").write_text("7 v1 1e+06 G A\n7 v2 200 T C\n")
    genotypes = open_genotypes(tmp_path / "g.bed", None, SAMPLES)
    assert list(genotypes.samples) == list(SAMPLES)
    assert list(genotypes.variants["position"]) == [10**6, 200]
    (tmp_path / "g.bim").write_text("7 v1 0 1.23458E+08 G A\n7 v2 0 200 T C\n")
    with pytest.raises(InputError, match=r"1\.23458E"):
        open_genotypes(tmp_path / "g.bed", None, SAMPLES)


def test_variants_in_several_files_count_once(study, tmp_path):
    write_plink(tmp_path / "a.bed", study.dosages[:300], study.variants[:300])
    write_plink(tmp_path / "b.bed", study.dosages[250:], study.variants[250:])
    genotypes = open_genotypes([tmp_path / "a", tmp_path / "b"], None, SAMPLES)
    np.testing.assert_array_equal(read_dosages(genotypes), study.dosages)
    assert [note.item_count for note in genotypes.notes] == [50]
    (tmp_path / "link").symlink_to(tmp_path)
    for extension in (".bed", ".bim", ".fam"):
        shutil.copy(tmp_path / f"a{extension}", tmp_path / f"copy{extension}")
    for other in ("link/a.bed", "copy.bed"):
        with pytest.raises(InputError, match="twice"):
            open_genotypes([tmp_path / "a.bed", tmp_path / other], None, SAMPLES)


@pytest.mark.parametrize(
    ("header", "position"),
    [
        ("##contig=<ID=chr17,length=83257441>\n##reference=hg19.fa\n", 5),
        ("##reference=file:///ref/GRCh38_full_analysis_set.fa\n", 5),
        ("", 83_000_000),
    ],
)
def test_genotypes_in_another_build_are_rejected(tmp_path, header, position):
    path = write_vcf(tmp_path / "g.vcf", [f"chr17 {position} . A G . . . GT 0 1 0"], header=header)
    sites = pd.DataFrame({"chromosome": ["17"], "position": 5})
    sites.attrs["genome"] = "hg19"
    with pytest.raises(InputError, match="are in hg19, but the genotypes' are in hg38"):
        validate_site_positions(sites, open_genotypes(path, None, SAMPLES))
    with pytest.raises(InputError, match="genome='hg19' was given"):
        open_genotypes(path, None, SAMPLES, "hg19")


@pytest.mark.parametrize(
    ("genotype_ids", "sample_ids", "expected"),
    [
        ("a_a 0_b fam1_c_1", "a b c_1", "a b c_1"),
        ("a b", "a_a 0_b", "a_a 0_b"),
        ("x_1 y_1", "1 2", "x_1 y_1"),
        ("a x_b", "a b", "a x_b"),
    ],
)
def test_family_prefixes_are_removed_only_if_unambiguous(genotype_ids, sample_ids, expected):
    indices = pd.Index(genotype_ids.split()), pd.Index(sample_ids.split())
    assert list(_match_family_ids(*indices, Diagnostics(quiet=True))) == expected.split()
