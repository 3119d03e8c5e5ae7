"""`jaxtca fit`."""

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.io.write.result_kinds import ResultKind
from jaxtca.messages import format_name_list


def run_fit(
    betas: flags.BetasArgument,
    /,
    *,
    fractions: flags.TableFlag,
    samples: flags.OptionalTableFlag = None,
    scale: flags.ScaleFlag = "beta",
    missing_codes: flags.MissingCodesFlag = None,
    model_flags: flags.ModelFlags = flags.DEFAULT_MODEL,
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Fit the TCA model at every site, and save it.

    --out is the model file. It also holds the fractions and the sample sheet.

    Args:
        fractions: The cell fractions, samples × cell types.
        samples: The sample sheet, unless BETAS holds one.
    """
    inputs = betas, fractions, samples, model_flags.refit_sites
    with (
        reserve_output(output, ResultKind.MODEL, inputs) as path,
        open_engine(engine, path) as engine_options,
    ):
        model = jaxtca.fit(
            betas,
            fractions,
            samples,
            scale=scale,
            missing_codes=missing_codes,
            **model_flags.build_keywords(),
            **engine_options,
        )
        model.save(path, overwrite=output.overwrite)
    print(model)
    contents = "each sample's ID and fractions"
    if len(columns := model.samples.columns):
        contents += f" and the whole sample sheet ({format_name_list(columns, 12)})"
    print(f"Saved to {output.out}, with {contents}. Share it only as you would share those data.")
