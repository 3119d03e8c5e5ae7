"""Every genotype format gives the same result, and invalid input an error that names the cause."""

import gzip
import pickle

import numpy as np
import pandas as pd
import pytest

from jaxtca import InputError
from jaxtca.io.genotype_reader import open_genotypes
from jaxtca.io.genotypes import NO_CONTIGS
from jaxtca.qtl.relatedness import validate_unrelated_samples
from jaxtca.qtl.windows import MISSING_LOCUS, encode_loci
from tests.qtl.small_study import run_meqtl, write_plink

VCF_HEADER = """##fileformat=VCFv4.2
##FORMAT=<ID=GT,Number=1,Type=String,Description="Genotype">
##FORMAT=<ID=DS,Number=A,Type=Float,Description="Dosage">
##contig=<ID=1>
##contig=<ID=X>
#CHROM\tPOS\tID\tREF\tALT\tQUAL\tFILTER\tINFO\tFORMAT\t"""


def format_vcf(dosages, variants):
    calls = dosages.map({0: "0/0", 1: "0|1", 2: "1/1"}.get).fillna("./.")
    records = [
        f"{row.chromosome}\t{row.position}\t{name}\tC\tT\t.\t.\t.\tGT\t"
        + "\t".join(calls.loc[name])
        for name, row in variants.iterrows()
    ]
    return VCF_HEADER + "\t".join(dosages.columns) + "\n" + "\n".join(records) + "\n"


def assert_open_fails(study, source, message):
    with pytest.raises(InputError, match=message):
        open_genotypes(source, None, study.betas.columns)


@pytest.fixture(scope="module")
def study_with_missing_calls(study):
    is_missing = np.random.default_rng(0).random(study.dosages.shape) < 0.03
    return study._replace(dosages=study.dosages.mask(is_missing))


@pytest.mark.parametrize(
    "file_format", ["bed", "prefix", "two beds", "vcf.gz", "csv", "transposed", "parquet"]
)
def test_each_format_gives_the_same_genotypes(study_with_missing_calls, file_format, tmp_path):
    dosages = study_with_missing_calls.dosages
    variants = study_with_missing_calls.variants
    variant_table = None
    source = tmp_path / f"g.{file_format}"
    if file_format in ("bed", "prefix"):
        write_plink(tmp_path / "g.1.bed", dosages, variants)
        source = tmp_path / ("g.1.bed" if file_format == "bed" else "g.1")
    elif file_format == "two beds":
        source = [tmp_path / "a.bed", tmp_path / "b.bed"]
        write_plink(source[0], dosages[:450], variants[:450])
        write_plink(source[1], dosages[450:], variants[450:])
    elif file_format == "vcf.gz":
        pytest.importorskip("cyvcf2")
        source.write_bytes(gzip.compress(format_vcf(dosages, variants).encode()))
    else:
        variant_table = tmp_path / "variants.tsv"
        renamed = variants.set_axis(["CHR", "BP", "A1", "A2"], axis=1).rename_axis("SNP")
        renamed[::-1].to_csv(variant_table, sep="\t")
        integer_dosages = dosages.astype("Int8")
        if file_format == "parquet":
            integer_dosages.to_parquet(source)
        else:
            (integer_dosages.T if file_format == "transposed" else integer_dosages).to_csv(source)

    genotypes = open_genotypes(source, variant_table, dosages.columns[5:])
    assert list(genotypes.samples) == list(dosages.columns)
    assert genotypes.variants.to_numpy().tolist() == variants.reset_index().to_numpy().tolist()
    rows = np.array([899, 3, 4, 450, 130])
    reader = genotypes.dosages
    if reader.portable:
        reader = pickle.loads(pickle.dumps(reader))
    np.testing.assert_array_equal(reader.read(rows), dosages.to_numpy()[rows])


def test_vcf_with_dosages_multiple_alleles_and_haploid_calls(tmp_path):
    pytest.importorskip("cyvcf2")
    records = [
        "1 10 . A C,G . . . GT 0/1 2/2 1|2 ./1",
        "1 20 rs2 A C . . . GT:DS 0/1:0.9 1/1:. ./.:0.25 ./.:.",
        "1 30 rs3 A C,G . . . DS 0.1,1.5 0,0 1,1 2,0",
        "1 40 rs4 A . . . . GT 0/0 0/0 0/0 0/0",
        "X 50 rs5 A C . . . GT 1 0/1 0 .",
        "X 60 rs6 A C . . . GT:DS 1:0.9 0:0.1 0:0 1:1",
    ]
    path = tmp_path / "g.vcf"
    path.write_text(VCF_HEADER + "a\tb\tc\td\n" + "\n".join(records).replace(" ", "\t") + "\n")
    genotypes = open_genotypes(path, None, pd.Index(["a"]))
    nan = np.nan
    expected = [
        [1, 0, 1, nan],
        [0, 2, 1, nan],
        [0.9, 2, 0.25, nan],
        [0.1, 0, 1, 2],
        [1.5, 0, 1, 0],
        [2, 1, 0, nan],
        [1.8, 0.2, 0, 2],
    ]
    np.testing.assert_allclose(genotypes.dosages.read(np.arange(7)), expected, rtol=1e-6)
    assert "".join(genotypes.variants["effect_allele"]) == "CGCCGCC"


def test_corrupt_plink_files_are_rejected(study, tmp_path):
    bed = tmp_path / "g.bed"
    write_plink(bed, study.dosages, study.variants)
    assert_open_fails(study, [bed, bed.with_suffix(".bim")], "twice")
    bed.write_bytes(bed.read_bytes()[:-7])
    assert_open_fails(study, bed, "truncated")
    bed.write_text("chr1\t100\t200\n")
    assert_open_fails(study, bed, "not a .bed file")
    bed.with_suffix(".bim").write_text("1 rs1 0 100 A\n")
    assert_open_fails(study, bed, "6 fields")
    bed.with_suffix(".fam").unlink()
    assert_open_fails(study, bed, "g.fam does not exist")


def test_unsupported_sources_are_rejected(study, tmp_path):
    assert_open_fails(study, tmp_path / "g.pgen", "PLINK 2")
    assert_open_fails(study, study.dosages, "variant_table")


def test_truncated_vcf_is_rejected(study, tmp_path):
    pytest.importorskip("cyvcf2")
    content = format_vcf(study.dosages, study.variants).encode()
    (tmp_path / "g.vcf").write_bytes(content[:-50])
    assert_open_fails(study, tmp_path / "g.vcf", "truncated")
    (tmp_path / "g.vcf.gz").write_bytes(gzip.compress(content)[:-2000])
    assert_open_fails(study, tmp_path / "g.vcf.gz", "truncated")


@pytest.mark.parametrize(("file_name", "mode"), [("g.bcf", "wb"), ("g.vcf.gz", "wz")])
def test_htslib_output_is_read_unless_truncated(study, file_name, mode, tmp_path):
    cyvcf2 = pytest.importorskip("cyvcf2")
    (tmp_path / "g.vcf").write_text(format_vcf(study.dosages[:200], study.variants[:200]))
    records = cyvcf2.VCF(str(tmp_path / "g.vcf"))
    path = tmp_path / file_name
    writer = cyvcf2.Writer(str(path), records, mode=mode)
    for record in records:
        writer.write_record(record)
    writer.close()
    genotypes = open_genotypes(path, None, study.betas.columns)
    np.testing.assert_array_equal(genotypes.dosages.read(np.arange(200)), study.dosages[:200])
    path.write_bytes(path.read_bytes()[:-28])  # the BGZF end-of-file marker
    assert_open_fails(study, path, "truncated")


def test_chromosome_spellings_are_equivalent():
    sites = pd.DataFrame({"chromosome": ["chr1", "chrX", "chrM", "chr10", None], "position": 5})
    variants = pd.DataFrame({"chromosome": ["01", "23", "MT", "10", "0"], "position": 5})
    site_loci, variant_loci = encode_loci(sites, variants, NO_CONTIGS, is_human=False)
    np.testing.assert_array_equal(site_loci, variant_loci)
    assert len(set(site_loci)) == 5
    assert site_loci[-1] == MISSING_LOCUS


def test_result_is_invariant_to_order_and_to_excluded_samples_and_variants(study, result):
    rng = np.random.default_rng(0)
    dosages = study.dosages.assign(no_betas=1).iloc[rng.permutation(900), rng.permutation(121)]
    dosages.loc["rs1"] = (np.arange(121) < 5).astype(int)
    dosages.loc["rs2"] = 1
    dosages.loc["no_position"] = dosages.iloc[0]
    variants = study.variants.copy()
    variants.loc["rs1"] = variants.loc["rs2"] = variants.iloc[0]
    betas = study.betas.iloc[::-1, rng.permutation(120)].assign(no_genotypes=study.betas["p0"])
    modified = study._replace(
        betas=betas,
        dosages=dosages,
        variants=variants,
        fractions=pd.concat([study.fractions, study.fractions[:1].set_axis(["no_genotypes"])]),
        samples=pd.concat([study.samples, study.samples[:1].set_axis(["no_genotypes"])]),
    )
    actual = run_meqtl(modified)
    pd.testing.assert_frame_equal(actual.table[::-1], result.table, rtol=0.02, atol=0.02)

    excluded_ids = {name for note in actual.notes for name in note.sample_ids}
    assert excluded_ids == {"no_betas", "no_genotypes"}
    counts = {note.code: note.item_count for note in actual.notes}
    assert counts["variants_without_position"] == 1
    assert counts["variants_below_min_maf"] == 2
    assert not [name for name in excluded_ids if name in str(actual.table.attrs)]


def test_untested_sites_have_a_status_and_probe_artifacts_are_flagged(study):
    betas = study.betas.copy()
    betas.iloc[20] = 0.5
    betas.iloc[21, 8:] = np.nan
    sites = study.sites.drop(index=betas.index[22])
    sites.loc[betas.index[23], "chromosome"] = "chr7"
    sites.loc[betas.index[0], "position"] -= 401  # its variant is now at the G
    table = run_meqtl(study._replace(betas=betas, sites=sites)).table
    untested = table[table["status"] != "ok"]
    assert list(untested["status"]) == ["constant", "too_few_samples", "no_position", "no_variants"]
    assert untested[["variant", "p_any", "effect_B", "pattern"]].isna().all(axis=None)
    assert not untested[["hit", "called_B", "variants"]].any(axis=None)
    assert list(table.index[table["probe_artefact"]]) == [betas.index[0]]


def test_repeated_people_are_rejected(study):
    dosages = study.dosages.assign(p1=study.dosages["p0"])
    with pytest.raises(InputError, match="'p0 = p1'") as caught:
        run_meqtl(study._replace(dosages=dosages))
    assert caught.value.message.sample_ids == ("p0", "p1")


def test_relatives_are_rejected_but_batches_are_not(study):
    # Siblings share half of their variants, and a component of their methylation.
    rng = np.random.default_rng(0)
    dosages = study.dosages.copy()
    dosages.iloc[::2, 1::2] = dosages.iloc[::2, ::2].to_numpy()
    family_effects = np.repeat(rng.normal(0, 0.03, (48, 60)), 2, axis=1)
    siblings = study._replace(betas=study.betas + family_effects, dosages=dosages)
    with pytest.raises(InputError) as caught:
        run_meqtl(siblings)
    assert caught.value.message.parameter_names == ("clusters", "global_covariates")
    assert run_meqtl(siblings, clusters=None).table["hit"].any()
    # Samples on one chip share a component of their methylation, but no genotypes.
    assert run_meqtl(siblings._replace(dosages=study.dosages)).table["hit"].any()


def test_identical_genotypes_in_one_short_region_are_accepted(study):
    rng = np.random.default_rng(0)
    haplotypes = rng.integers(2, size=(200, 12))
    dosages = haplotypes[:, rng.integers(12, size=(2, 120))].sum(axis=1).astype(float)
    assert len(np.unique(dosages, axis=1).T) < 120
    covariates = study.fractions.to_numpy()
    validate_unrelated_samples(study.betas.to_numpy(), dosages, covariates, study.samples, "auto")


def test_unlabeled_dosages_are_aligned_by_index(study, result):
    unlabeled = study._replace(dosages=study.dosages.to_numpy())
    pd.testing.assert_frame_equal(run_meqtl(unlabeled).table, result.table)
    without_ids = unlabeled._replace(variants=study.variants.reset_index(drop=True))
    assert run_meqtl(without_ids).table["variant_position"].equals(result.table["variant_position"])


@pytest.mark.parametrize(
    ("field", "modify", "message"),
    [
        ("dosages", lambda table: table.replace(1, -9), "between 0 and 2.*-9"),
        ("dosages", lambda table: table.add_prefix("x_"), "No sample ID of the genotypes"),
        ("dosages", lambda table: table * 0, "All 900 variants"),
        ("dosages", lambda table: table.iloc[:, :10], "Too few samples"),
        ("sites", lambda table: table.assign(chromosome="7"), "No variant is within"),
        ("variants", lambda table: table.iloc[:, 2:], "variant table"),
        ("fractions", lambda table: table.rename(columns={"B": "joint"}), "cell type 'joint'"),
    ],
)
def test_invalid_inputs_are_rejected(study, field, modify, message):
    with pytest.raises(InputError, match=message):
        run_meqtl(study._replace(**{field: modify(getattr(study, field))}))


@pytest.mark.parametrize(
    ("name", "value"), [("window", -1), ("min_maf", 5), ("permutations", 3), ("pairs", "pairs.csv")]
)
def test_invalid_options_are_rejected(study, name, value):
    with pytest.raises(InputError, match=str(value)) as caught:
        run_meqtl(study, **{name: value})
    assert caught.value.message.parameter_names == (name,)
