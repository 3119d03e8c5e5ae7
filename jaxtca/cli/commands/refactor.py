"""`jaxtca refactor`."""

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.contexts import open_engine, reserve_output, validate_table_outputs
from jaxtca.io.write.result_kinds import ResultKind


def run_refactor(
    betas: flags.BetasArgument,
    /,
    *,
    n_components: flags.IntegerFlag,
    samples: flags.OptionalTableFlag = None,
    covariates: flags.FormulaFlag = None,
    remove_covariates: bool = False,
    rank: flags.OptionalIntegerFlag = None,
    n_sites: flags.IntegerFlag = 500,
    min_sd: flags.NumberFlag = 0.02,
    scale: flags.ScaleFlag = "beta",
    missing_codes: flags.MissingCodesFlag = None,
    ranking: flags.OptionalTableFlag = None,
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Estimate components of cell composition without a reference.

    The method is ReFACTor. --out is the table of samples × components.

    Args:
        n_components: The number of components.
        samples: The sample sheet, unless BETAS holds one.
        covariates: Covariates to regress out before the sites are ranked.
        remove_covariates: Also regress them out of the components.
        rank: The rank of the approximation that ranks the sites. By default --n-components.
        n_sites: The number of top-ranked sites from which the components are computed.
        min_sd: Exclude sites with a smaller standard deviation.
        ranking: Also write the ranked sites to this file.
    """
    from jaxtca.data.result_metadata import redact_metadata
    from jaxtca.io.write.tables import write_table

    with (
        reserve_output(output, ResultKind.REFACTOR, [betas, samples], ranking) as path,
        open_engine(engine, path) as engine_options,
    ):
        validate_table_outputs(output, "--ranking", ranking)
        components = jaxtca.refactor(
            betas,
            n_components,
            samples=samples,
            covariates=covariates,
            remove_covariates=remove_covariates,
            rank=rank,
            n_sites=n_sites,
            min_sd=min_sd,
            scale=scale,
            missing_codes=missing_codes,
            **engine_options,
        )
        write_table(components, path, overwrite=output.overwrite)
        if ranking:
            distances = components.distances.to_frame()
            distances.attrs |= redact_metadata(components.attrs)
            write_table(distances, ranking, overwrite=output.overwrite)
