"""`jaxtca preprocess`."""

from typing import Annotated

from cyclopts import Parameter

import jaxtca
from jaxtca.cli import flags
from jaxtca.cli.array_flags import PlatformFlag
from jaxtca.cli.contexts import open_engine, reserve_output
from jaxtca.cli.converters import declare_flag
from jaxtca.io.write.result_kinds import ResultKind


def run_preprocess(
    idat_directory: Annotated[
        str,
        Parameter(help="The directory tree of NAME_Grn.idat and NAME_Red.idat, gzipped or not."),
    ],
    /,
    *,
    samples: flags.OptionalTableFlag = None,
    platform: PlatformFlag = "auto",
    min_detection_rate: Annotated[float | None, declare_flag("RATE")] = None,
    keep_failed: bool = False,
    raw: bool = False,
    output: flags.OutputFlags,
    engine: flags.EngineFlags = flags.DEFAULT_ENGINE,
) -> None:
    """Compute betas and quality control from IDAT files.

    --out is a directory for betas.zarr, qc.csv and report.html. `jaxtca ewas` accepts it in place
    of betas.

    Args:
        samples: A sample sheet with barcodes, Basename or GEO accessions. Only its arrays are
            processed, and its sex is checked.
        min_detection_rate: An array fails if a smaller proportion of its probes is detected. By
            default 0.9 times the cohort's median, and at least 0.5.
        keep_failed: Keep the arrays that fail quality control in the betas.
        raw: Write betas without corrections or masking.
    """
    with (
        reserve_output(output, ResultKind.PREPROCESS, [idat_directory, samples, platform]) as path,
        open_engine(engine, path) as engine_options,
    ):
        result = jaxtca.preprocess_idats(
            idat_directory,
            path,
            samples=samples,
            platform=platform,
            min_detection_rate=min_detection_rate,
            keep_failed=keep_failed,
            raw=raw,
            overwrite=output.overwrite,
            **engine_options,
        )
    print(f"{result}\nOpen {path / 'report.html'}")
