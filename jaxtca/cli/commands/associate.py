"""`jaxtca associate`."""

from typing import TYPE_CHECKING, Annotated, Literal

from cyclopts import Parameter

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.io.write.result_kinds import ResultKind

if TYPE_CHECKING:
    from jaxtca.association.associate import AssociationResult


def run_associate(
    model: flags.ModelArgument,
    betas: flags.BetasArgument,
    /,
    *,
    phenotype: flags.ColumnFlag,
    reference_level: Annotated[flags.ReferenceLevelFlag, Parameter(alias="--reference")] = None,
    samples: flags.OptionalTableFlag = None,
    scope: flags.ChoiceFlag[Literal["cell", "global"]] = "cell",
    cell_types: flags.CellTypesFlag = None,
    sites: flags.SitesFlag = None,
    missing_codes: flags.MissingCodesFlag = None,
    permutations: flags.IntegerFlag = 0,
    seed: flags.SeedFlag = 0,
    clusters: flags.ClustersFlag = "auto",
    hidden_factors: flags.HiddenFactorsFlag = "auto",
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Test a phenotype for effects on methylation (X given Y).

    --out is the table of results by site.

    Args:
        phenotype: A column of the sample sheet, or an interaction such as disease:sex.
        samples: A table of columns that the model's sample sheet lacks.
        scope: Test an effect in each cell type, or one effect on the bulk value.
        cell_types: Allow an effect only in these cell types.
        sites: Site IDs, or a file of them, to report. By default all sites.
        permutations: Also test this many permutations of the phenotype.
    """
    from jaxtca.association.associate import compute_associations
    from jaxtca.io.write.tables import validate_table_path, write_table

    with (
        reserve_output(output, ResultKind.ASSOCIATE, [model, betas, samples, sites]) as path,
        open_engine(engine, path) as engine_options,
    ):
        validate_table_path(path, output.overwrite)
        (result,) = compute_associations(
            jaxtca.load(model),
            betas,
            [phenotype],
            scope=scope,
            cell_types=cell_types,
            reference=reference_level,
            samples=samples,
            sites=flags.read_site_ids(sites),
            clusters=clusters,
            hidden_factors=hidden_factors,
            missing_codes=missing_codes,
            permutations=permutations,
            seed=seed,
            **engine_options,
        )
        write_table(result.table, path, overwrite=output.overwrite)
    _print_summary(result, has_permutations=permutations > 0)


def _print_summary(result: "AssociationResult", has_permutations: bool) -> None:
    import pandas as pd

    from jaxtca.confounders.factor_dependence import format_dependence_counts
    from jaxtca.stats.fdr import DEFAULT_FDR

    table = result.table
    summary = pd.DataFrame({"inflation": table.attrs["inflation"]}).drop("differ", errors="ignore")
    summary.insert(0, "q < 0.05", [(table[f"q_{test}"] < 0.05).sum() for test in summary.index])
    summary = summary.join(pd.DataFrame(table.attrs["cell_types"]).T)
    print(summary.to_string(float_format="{:.3g}".format, na_rep=""))
    print(f"Clusters: {result.clusters}\nHidden factors: {result.factors.shape[1]}")
    if table["factor_dependent"].any():
        is_hit = table.get("q_any", table["q_joint"]) <= DEFAULT_FDR
        counts = format_dependence_counts(table["factor_dependent"], is_hit)
        print(f"Factor-dependent sites: {counts}")
    if has_permutations:
        print("\nFalse positive rate with the phenotype permuted, divided by the nominal rate:")
        print(pd.DataFrame(table.attrs["calibration"]).T.to_string(float_format="{:.2f}".format))
