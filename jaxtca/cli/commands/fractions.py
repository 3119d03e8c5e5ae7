"""`jaxtca fractions`."""

from typing import Annotated

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.contexts import open_engine, reserve_output, validate_table_outputs
from jaxtca.cli.converters import declare_flag
from jaxtca.io.write.result_kinds import ResultKind


def run_fractions(
    betas: flags.BetasArgument,
    /,
    *,
    reference: Annotated[str, declare_flag("PANEL")],
    method: flags.DeconvolutionMethodFlag = "auto",
    scale: flags.ScaleFlag = "beta",
    allow_poor_fit: bool = False,
    fit: flags.OptionalTableFlag = None,
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Estimate each sample's cell fractions from a reference panel.

    --out is the table of samples × cell types.

    Args:
        reference: A table of markers × cell types, or a panel's name such as Salas or blood12.
        method: Robust regression, or constrained projection. auto is robust, unless that fails.
        allow_poor_fit: Continue even if most samples fit the panel poorly.
        fit: Also write each sample's goodness of fit to this file.
    """
    import pandas as pd

    from jaxtca.io.write.tables import write_table

    with (
        reserve_output(output, ResultKind.FRACTIONS, [betas, reference], fit) as path,
        open_engine(engine, path) as engine_options,
    ):
        validate_table_outputs(output, "--fit", fit)
        fractions = jaxtca.estimate_fractions(
            betas,
            reference,
            method=method,
            scale=scale,
            allow_poor_fit=allow_poor_fit,
            **engine_options,
        )
        write_table(fractions, path, overwrite=output.overwrite)
        if fit:
            fractions.fit.attrs = fractions.attrs
            write_table(fractions.fit, fit, overwrite=output.overwrite)
    summary = pd.concat([fractions, fractions.fit.drop(columns="status")], axis=1)
    print(summary.agg(["min", "median", "max"]).round(3).to_string())
