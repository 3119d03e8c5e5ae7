"""`jaxtca meqtl`."""

from typing import Annotated

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.array_flags import KeepMaskedFlag
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.cli.converters import declare_list_flag
from jaxtca.io.write.result_kinds import ResultKind


def run_meqtl(
    betas: flags.BetasArgument,
    /,
    *,
    genotypes: Annotated[list[str], declare_list_flag("FILE")],
    fractions: flags.TableFlag,
    site_table: flags.SiteTableFlag = None,
    genome: flags.GenomeFlag = None,
    keep_masked: KeepMaskedFlag = False,
    samples: flags.OptionalTableFlag = None,
    variant_table: flags.OptionalTableFlag = None,
    scale: flags.ScaleFlag = "beta",
    window: flags.IntegerFlag = 1_000_000,
    min_maf: flags.NumberFlag = 0.05,
    fdr: flags.FdrFlag = 0.05,
    permutations: flags.OptionalIntegerFlag = None,
    pairs_threshold: flags.NumberFlag = 1e-5,
    missing_codes: flags.MissingCodesFlag = None,
    seed: flags.SeedFlag = 0,
    design: flags.DesignFlags = flags.DEFAULT_DESIGN,
    clusters: flags.ClustersFlag = "auto",
    hidden_factors: flags.HiddenFactorsFlag = "auto",
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Find variants that affect nearby methylation, by cell type.

    --out is a directory for the tables and report.html.

    Args:
        genotypes: A PLINK .bed, .traw or .raw, a VCF or BCF, or a dosage matrix; or one file per
            chromosome.
        fractions: The cell fractions, samples × cell types. none treats the tissue as one type.
        samples: The sample sheet, unless BETAS holds one.
        variant_table: The positions and alleles of the variants of a dosage matrix or a .raw file.
        window: The maximum distance between a site and a variant, in base pairs.
        min_maf: The minimum minor allele frequency.
        permutations: The number of permutations. By default 64 to 1024.
        pairs_threshold: Write every site-variant pair whose p_nominal is at most this.
    """
    from jaxtca.io.write.atomic import write_atomically
    from jaxtca.io.write.tables import write_table

    inputs = betas, genotypes, fractions, site_table, samples, variant_table
    with (
        reserve_output(output, ResultKind.MEQTL, inputs) as path,
        open_engine(engine, path) as engine_options,
        write_atomically(path, output.overwrite) as directory,
    ):
        directory.mkdir()
        result = jaxtca.meqtl(
            betas,
            genotypes,
            fractions,
            samples,
            site_table=site_table,
            genome=genome,
            keep_masked=keep_masked,
            variant_table=variant_table,
            window=window,
            min_maf=min_maf,
            fdr=fdr,
            permutations=permutations,
            pairs=directory / "pairs.parquet",
            pairs_threshold=pairs_threshold,
            scale=scale,
            seed=seed,
            clusters=clusters,
            hidden_factors=hidden_factors,
            missing_codes=missing_codes,
            **design.build_keywords(),
            **engine_options,
        )
        write_table(result.table, directory / "meqtls.parquet", overwrite=False)
        write_table(result.hits(), directory / "hits.csv", overwrite=False)
        write_table(result.patterns, directory / "patterns.csv", overwrite=False)
        jaxtca.report.meqtl_report(result, directory / "report.html")
    print(f"{result}\nOpen {path / 'report.html'}")
