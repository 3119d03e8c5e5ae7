"""`jaxtca screen`."""

from typing import Annotated, Literal

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.array_flags import KeepMaskedFlag
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.cli.converters import (
    declare_flag,
)
from jaxtca.io.write.result_kinds import ResultKind


def run_screen(
    betas: flags.BetasArgument,
    /,
    *,
    groups: flags.ColumnFlag,
    samples: flags.OptionalTableFlag = None,
    site_table: flags.SiteTableFlag = None,
    genome: flags.GenomeFlag = None,
    keep_masked: KeepMaskedFlag = False,
    scale: flags.ChoiceFlag[Literal["beta", "m", "percent", "unbounded"] | None] = None,
    covariates: flags.FormulaFlag = None,
    fractions: flags.OptionalTableFlag = None,
    kernels: Annotated[str | None, declare_flag("PATH")] = None,
    prior_equal: flags.OptionalNumberFlag = None,
    genes: flags.OptionalTableFlag = None,
    spatial: bool = False,
    method: flags.ChoiceFlag[Literal["gibbs", "nuts"]] = "gibbs",
    permutation_check: bool = False,
    tolerance: flags.NumberFlag = 0.015,
    max_sweeps: flags.OptionalIntegerFlag = None,
    missing_codes: flags.MissingCodesFlag = None,
    seed: flags.SeedFlag = 0,
    clusters: flags.ClustersFlag = "auto",
    hidden_factors: flags.HiddenFactorsFlag = "auto",
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Find the sites at which groups of samples differ in distribution.

    --out is a directory for the tables, the kernels and report.html.

    Args:
        groups: The column of the sample sheet that holds the group labels.
        samples: The sample sheet, unless BETAS holds one.
        scale: The values of BETAS: betas, M-values or percentages to convert, or unbounded data.
            By default betas, unless saved --kernels are unbounded.
        covariates: Covariates to adjust for, such as "age + sex".
        fractions: Cell fractions to adjust for.
        kernels: Saved kernels, or a table of them. By default they are fitted.
        prior_equal: P0, the prior probability of no difference. By default it is estimated.
        genes: The gene of each site, to estimate a P0 for each gene.
        spatial: Use a Markov prior over the neighbouring sites of --site-table.
        method: The MCMC sampler.
        permutation_check: Also screen with the group labels permuted.
        tolerance: The Monte Carlo standard error at which a site's sampling stops.
        max_sweeps: The maximum number of sweeps at a site.
    """
    from jaxtca.io.table_reader import read_table
    from jaxtca.io.write.atomic import write_atomically
    from jaxtca.io.write.tables import write_table

    inputs = betas, samples, site_table, fractions, kernels, genes
    with (
        reserve_output(output, ResultKind.SCREEN, inputs) as path,
        open_engine(engine, path) as engine_options,
    ):
        # Opened here, so that the screen and its report share one parse of a text file.
        sample_ids = None if samples is None else read_table(samples).index
        matrix = jaxtca.open_matrix(betas, samples=sample_ids)
        result = jaxtca.screen(
            matrix,
            groups,
            samples=samples,
            covariates=covariates,
            fractions=fractions,
            kernels=kernels,
            prior_equal=prior_equal,
            genes=genes,
            site_table=site_table,
            genome=genome,
            keep_masked=keep_masked,
            spatial=spatial,
            method=method,
            permutation_check=permutation_check,
            tolerance=tolerance,
            max_sweeps=max_sweeps,
            scale=scale,
            seed=seed,
            clusters=clusters,
            hidden_factors=hidden_factors,
            missing_codes=missing_codes,
            **engine_options,
        )
        weight_columns = [f"{group}_{kernel}" for group, kernel in result.weights.columns]
        tables = {
            "screen.parquet": result.table,
            "hits.csv": result.reported_sites(),
            "factor_decisions.csv": result.factor_decisions
            if len(result.factor_decisions)
            else None,
            "weights.parquet": result.weights.set_axis(weight_columns, axis=1),
            "genes.csv": result.genes,
            "runs.csv": result.runs,
            "permuted.parquet": None if result.permuted is None else result.permuted.table,
        }
        with write_atomically(path, output.overwrite) as directory:
            directory.mkdir()
            for file_name, table in tables.items():
                if table is not None:
                    write_table(table, directory / file_name, overwrite=False)
            result.kernels.save(directory / "kernels")
            jaxtca.report.screen_report(result, matrix, directory / "report.html")
    print(result)
