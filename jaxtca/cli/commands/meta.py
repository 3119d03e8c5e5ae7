"""`jaxtca meta`."""

from typing import Annotated, Literal

from cyclopts import Parameter

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.array_flags import KeepMaskedFlag
from jaxtca.cli.contexts import reserve_output
from jaxtca.cli.converters import declare_flag, parse_list, parse_recodings, parse_units
from jaxtca.io.write.result_kinds import ResultKind


def run_meta(
    studies: Annotated[list[str], Parameter(name="STUDY", converter=parse_list)],
    /,
    *,
    fdr: flags.FdrFlag = 0.05,
    site_table: flags.SiteTableFlag = None,
    genome: flags.GenomeFlag = None,
    keep_masked: KeepMaskedFlag = False,
    format: flags.TextFormatFlag = None,
    merge_cell_types: flags.CellTypeMapFlag = None,
    phenotype: Annotated[str | None, declare_flag("NAME")] = None,
    reference_level: flags.ReferenceLevelFlag = None,
    recode: Annotated[
        dict[str, dict[str, str]] | None, declare_flag("COHORT:OLD=NEW,OLD=NEW", parse_recodings)
    ] = None,
    units: Annotated[dict[str, float] | None, declare_flag("COHORT=NUMBER", parse_units)] = None,
    random_effects: bool = False,
    overlap: flags.ChoiceFlag[Literal["auto", "allow", "none"]] = "auto",
    output: flags.OutputFlags,
) -> None:
    """Pool the studies of several cohorts in a meta-analysis.

    --out is a directory for the tests, cell-type calls, heterogeneity and report.html.

    Args:
        studies: Output directories of `jaxtca ewas`, their summary.parquet files, or other
            studies' tables of site, effect, se and n.
        format: Also write the associations in this text format.
        merge_cell_types: One name for cell types that the cohorts name or subdivide differently.
        phenotype: One name for phenotypes that the cohorts name differently.
        recode: Rename a cohort's levels or its two numeric codes: leeds:0=control,1=case.
        units: A cohort's unit in pooled units: leeds=1/12 for months, if the others use years.
            For a table, 100 for percentages, or -1 to reverse its sign.
        random_effects: Let the cohorts' bulk effects differ, and define hits by their mean.
        overlap: For cohorts that share samples: correct a small overlap and reject a large one
            (auto), correct any (allow), or assume that there is none.
    """
    from jaxtca.io.write.atomic import write_atomically
    from jaxtca.io.write.tables import write_table

    with reserve_output(output, ResultKind.META, [studies, site_table]) as path:
        result = jaxtca.meta(
            studies,
            fdr=fdr,
            merge_cell_types=merge_cell_types or {},
            phenotype=phenotype,
            reference_level=reference_level,
            recode=recode or {},
            units=units or {},
            random_effects=random_effects,
            overlap=overlap,
            site_table=site_table,
            genome=genome,
            keep_masked=keep_masked,
        )
        tables = {
            "associations.parquet": result.table,
            "hits.csv": result.reported_sites(),
            "patterns.csv": result.patterns,
            "composition.csv": result.composition,
            "cohorts.csv": result.cohorts,
        }
        if format:
            tables[f"associations.{format}"] = result.table
        with write_atomically(path, output.overwrite) as directory:
            directory.mkdir()
            for file_name, table in tables.items():
                write_table(table, directory / file_name, overwrite=False)
            jaxtca.report.meta_report(result, directory / "report.html")
    print(f"{result}\nOpen {path / 'report.html'}")
