"""`jaxtca regions`."""

from jaxtca.cli import flags
from jaxtca.cli.array_flags import KeepMaskedFlag
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.io.write.result_kinds import ResultKind


def run_regions(
    study: str,
    betas: flags.BetasArgument,
    /,
    *,
    max_gap: flags.IntegerFlag = 500,
    fwer: flags.NumberFlag = 0.05,
    site_table: flags.SiteTableFlag = None,
    genome: flags.GenomeFlag = None,
    keep_masked: KeepMaskedFlag = False,
    seed: flags.SeedFlag = 0,
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Find runs of neighbouring sites that change with the phenotype.

    --out is a directory for regions.csv, regions.bed and report.html.

    Args:
        study: An output directory of `jaxtca ewas`.
        max_gap: The maximum distance between neighbouring sites of a region, in base pairs.
        fwer: The family-wise error rate.
    """
    from jaxtca.engine import Engine
    from jaxtca.io.write.atomic import write_atomically
    from jaxtca.region_search.output_files import write_regions
    from jaxtca.region_search.regions import (
        RegionSearchOptions,
        find_regions,
        prepare_region_inputs,
    )
    from jaxtca.report.regions import summarize_regions, write_regions_report

    with (
        reserve_output(output, ResultKind.REGIONS, [study, betas, site_table]) as path,
        open_engine(engine, path) as engine_options,
    ):
        search_options = RegionSearchOptions(max_gap, fwer, seed)
        search_inputs = prepare_region_inputs(
            study, betas, site_table, genome, keep_masked, **engine_options
        )
        regions = find_regions(search_inputs, search_options, Engine(**engine_options))
        with write_atomically(path, output.overwrite) as directory:
            directory.mkdir()
            write_regions(regions, directory)
            write_regions_report(search_inputs.table, regions, directory / "report.html")
    print(f"{summarize_regions(regions)}\nOpen {path / 'report.html'}")
