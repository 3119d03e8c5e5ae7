"""`jaxtca tensor`."""

from typing import Literal

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.io.write.result_kinds import ResultKind


def run_tensor(
    model: flags.ModelArgument,
    betas: flags.BetasArgument,
    /,
    *,
    format: flags.ChoiceFlag[
        Literal["zarr", "tsv", "csv", "tsv.gz", "csv.gz", "parquet"] | None
    ] = None,
    sites: flags.SitesFlag = None,
    sd: bool = False,
    covariance: bool = False,
    no_clip: bool = False,
    no_covariate_effects: bool = False,
    fractions: flags.OptionalTableFlag = None,
    samples: flags.OptionalTableFlag = None,
    missing_codes: flags.MissingCodesFlag = None,
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Estimate each sample's methylation in each cell type.

    --out is a Zarr store, or a directory with one table for each cell type.

    Args:
        format: By default zarr if --out ends in .zarr, and otherwise tsv.
        sites: Site IDs, or a file of them. By default all sites.
        sd: Also write the posterior standard deviation.
        covariance: Also write the posterior covariance between cell types.
        no_clip: Do not clip the estimates to [0, 1].
        no_covariate_effects: Subtract the effects of the cell covariates.
        fractions: The cell fractions of samples that the model was not fitted to.
        samples: The sample sheet of those samples.
    """
    with (
        reserve_output(
            output, ResultKind.TENSOR, [model, betas, sites, fractions, samples]
        ) as path,
        open_engine(engine, path) as engine_options,
    ):
        jaxtca.tensor(
            jaxtca.load(model),
            betas,
            sites=flags.read_site_ids(sites),
            clip=not no_clip,
            covariate_effects=not no_covariate_effects,
            sd=sd,
            covariance=covariance,
            fractions=fractions,
            samples=samples,
            missing_codes=missing_codes,
            out=output.out,
            format=format or ("zarr" if path.suffix == ".zarr" else "tsv"),
            overwrite=output.overwrite,
            **engine_options,
        )
    print(f"Written to {output.out}")
