"""`jaxtca regress`."""

from typing import Annotated, Literal

from cyclopts import Parameter

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.io.write.result_kinds import ResultKind


def run_regress(
    model: flags.ModelArgument,
    betas: flags.BetasArgument,
    /,
    *,
    phenotype: flags.ColumnFlag,
    reference_level: Annotated[flags.ReferenceLevelFlag, Parameter(alias="--reference")] = None,
    covariates: flags.FormulaFlag = None,
    samples: flags.OptionalTableFlag = None,
    test: flags.ChoiceFlag[
        Literal["joint", "marginal", "marginal_conditional", "single_effect", "custom"]
    ] = "joint",
    null: flags.CellTypesFlag = None,
    alternative: flags.CellTypesFlag = None,
    two_step: bool = False,
    sites: flags.SitesFlag = None,
    missing_codes: flags.MissingCodesFlag = None,
    clusters: flags.ClustersFlag = "auto",
    hidden_factors: flags.HiddenFactorsFlag = "auto",
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Test methylation for effects on a phenotype (Y given X).

    --out is the table of results by site.

    Args:
        phenotype: A column of the sample sheet.
        covariates: Covariates of the phenotype, in addition to the model's.
        samples: A table of columns that the model's sample sheet lacks.
        test: The hypothesis to test at each site.
        null: The cell types with an effect under the null hypothesis of --test custom.
        alternative: The cell types with an effect under its alternative hypothesis.
        two_step: Regress the phenotype on the estimated tensor.
        sites: Site IDs, or a file of them, to test. By default all sites.
    """
    from jaxtca.io.write.tables import validate_table_path, write_table

    with (
        reserve_output(output, ResultKind.REGRESS, [model, betas, samples, sites]) as path,
        open_engine(engine, path) as engine_options,
    ):
        validate_table_path(path, output.overwrite)
        table = jaxtca.regress(
            jaxtca.load(model),
            betas,
            phenotype,
            covariates=covariates,
            test=test,
            null=null,
            alternative=alternative,
            two_step=two_step,
            samples=samples,
            reference=reference_level,
            sites=flags.read_site_ids(sites),
            missing_codes=missing_codes,
            clusters=clusters,
            hidden_factors=hidden_factors,
            **engine_options,
        )
        write_table(table, path, overwrite=output.overwrite)
