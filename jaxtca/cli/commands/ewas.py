"""`jaxtca ewas`."""

from typing import Annotated

from cyclopts import Parameter

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.array_flags import KeepMaskedFlag, PlatformFlag
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.cli.converters import declare_flag, declare_list_flag, parse_list
from jaxtca.io.write.result_kinds import ResultKind


def run_ewas(
    betas: Annotated[
        str,
        Parameter(
            help="The matrix of sites × samples, a directory of IDAT files, or the directory that "
            "`jaxtca preprocess` wrote."
        ),
    ],
    /,
    *,
    phenotype: Annotated[list[str], declare_flag("COLUMN", parse_list)],
    fractions: Annotated[str | None, declare_flag("TABLE", group=flags.FRACTIONS_GROUP)] = None,
    reference: Annotated[str | None, declare_flag("PANEL", group=flags.FRACTIONS_GROUP)] = None,
    fractions_method: flags.DeconvolutionMethodFlag = "auto",
    allow_poor_fit: bool = False,
    samples: flags.OptionalTableFlag = None,
    scale: flags.ScaleFlag = "beta",
    reference_level: flags.ReferenceLevelFlag = None,
    missing_codes: flags.MissingCodesFlag = None,
    refactor_components: flags.IntegerFlag = 0,
    fdr: flags.FdrFlag = 0.05,
    site_table: flags.SiteTableFlag = None,
    genome: flags.GenomeFlag = None,
    keep_masked: KeepMaskedFlag = False,
    platform: PlatformFlag = "auto",
    format: flags.TextFormatFlag = None,
    sites: flags.SitesFlag = None,
    exclude_sites: flags.SitesFlag = None,
    exclude_chromosomes: Annotated[list[str] | None, declare_list_flag("NAME")] = None,
    subset: Annotated[str | None, declare_flag("CONDITION")] = None,
    model_flags: flags.ModelFlags = flags.DEFAULT_MODEL,
    clusters: flags.ClustersFlag = "auto",
    hidden_factors: flags.HiddenFactorsFlag = "auto",
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Run a whole study: fractions, fit, tests, cell-type calls, report.

    --out is a directory for the tables, the model and report.html. From IDAT files, it also gets
    betas.zarr and qc.csv.

    Args:
        phenotype: A column of the sample sheet, or an interaction such as disease:sex. Repeat the
            flag to test several.
        fractions: The cell fractions, samples × cell types; or none, for a single cell type.
        reference: Estimate the fractions from a table of markers × cell types, or from a named
            panel such as Salas or blood12.
        fractions_method: With --reference: robust regression, or constrained projection. auto is
            robust, unless that fails.
        allow_poor_fit: Continue even if most samples fit the --reference panel poorly.
        samples: The sample sheet, unless BETAS holds one.
        refactor_components: Add this many ReFACTor components to the global covariates.
        format: Also write the associations in this text format.
        sites: Site IDs, or a file of them, to test. By default all sites.
        exclude_sites: Site IDs, or a file of them, to exclude.
        exclude_chromosomes: Chromosomes to exclude, such as X Y. Requires --site-table.
        subset: The samples to analyse: "sex == 'F' and age >= 50", or a file of their IDs.
    """
    from jaxtca.study.array_input import CheckpointedPath

    phenotypes = list(dict.fromkeys(phenotype))
    inputs = betas, fractions, reference, samples, site_table, sites, exclude_sites, subset
    with (
        reserve_output(
            output, ResultKind.EWAS, [*inputs, platform, model_flags.refit_sites]
        ) as path,
        open_engine(engine, path) as engine_options,
    ):
        result = jaxtca.ewas(
            CheckpointedPath(betas),
            fractions,
            samples,
            phenotype=phenotypes if len(phenotypes) > 1 else phenotypes[0],
            reference=reference,
            fractions_method=fractions_method,
            allow_poor_fit=allow_poor_fit,
            refactor_components=refactor_components,
            reference_level=reference_level,
            clusters=clusters,
            hidden_factors=hidden_factors,
            fdr=fdr,
            site_table=site_table,
            genome=genome,
            keep_masked=keep_masked,
            platform=platform,
            sites=_resolve_sites(sites),
            exclude_sites=_resolve_sites(exclude_sites),
            exclude_chromosomes=exclude_chromosomes,
            subset=subset,
            scale=scale,
            missing_codes=missing_codes,
            **model_flags.build_keywords(),
            **engine_options,
        )
        result.save(path, overwrite=output.overwrite, format=format, **engine_options)
    report_directory = path / "*" if len(phenotypes) > 1 else path
    print(f"{result}\nOpen {report_directory / 'report.html'}")


def _resolve_sites(values: list[str] | None) -> str | list[str] | None:
    """Pass a single value on unchanged, so that `ewas` can report it as a missing file."""
    if values is not None and len(values) == 1 and "," not in values[0]:
        return values[0]
    return flags.read_site_ids(values)
