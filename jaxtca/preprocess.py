"""`preprocess_idats`. It writes a report, so this module lies above that package."""

from dataclasses import replace
from typing import Unpack

from jaxtca.data.aliases import PathLike, TableLike
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.io.input_files import track_input_files
from jaxtca.io.write.atomic import validate_output_path, write_atomically
from jaxtca.io.write.result_kinds import ResultKind
from jaxtca.preprocessing.cohort import open_idat_cohort
from jaxtca.preprocessing.pipeline import (
    PreprocessingOptions,
    open_cohort_checkpoint,
    write_preprocessed,
)
from jaxtca.preprocessing.result import PreprocessedArrays, attach_sheet, read_preprocessed
from jaxtca.report.quality_control import write_preprocessing_report
from jaxtca.study.file_names import REPORT_FILE


@track_input_files
def preprocess_idats(
    directory: PathLike,
    output_directory: PathLike,
    *,
    samples: TableLike | None = None,
    platform: PathLike = "auto",
    min_detection_rate: float | None = None,
    keep_failed: bool = False,
    raw: bool = False,
    overwrite: bool = False,
    **options: Unpack[EngineOptions],
) -> PreprocessedArrays:
    """Compute betas and quality control from the IDAT files of Infinium methylation arrays.

    Each array is corrected on its own: the channel of type I probes, dye bias, masking of
    undetected probes (pOOBAH) and background (noob). Within `jaxtca.resumable`, a killed run
    continues from its last finished arrays. The platform's manifest is downloaded on first use.

    Args:
        directory: It is searched, with its subdirectories, for NAME_Grn.idat and NAME_Red.idat,
            gzipped or not. NAME is the sample's ID.
        output_directory: Receives `betas.zarr`, `qc.csv`, `controls.parquet` and `report.html`.
        samples: A sample sheet with `Sentrix_ID` and `Sentrix_Position`, `Basename`, GEO accessions
            or the IDs. Only its arrays are processed, and its sex is checked.
        platform: "auto" infers it from the bead addresses. Otherwise a name that
            `datasets.load_annotation` accepts, or the manifest file of another array.
        min_detection_rate: An array fails if a smaller proportion of its probes is detected. By
            default 0.9 times the cohort's median, and at least 0.5.
        keep_failed: Keep the arrays that fail quality control in the betas.
        raw: Write M / (M + U) without corrections or masking. Quality control is unchanged.
        overwrite: Whether an earlier result in `output_directory` may be replaced.
        **options: The keywords of `jaxtca.engine.Engine`. The work is always done on this machine.

    Returns:
        The open `betas`, the table `qc`, and the sample sheet with each array's chip and position.

    Raises:
        InputError: If a file is truncated, a channel is missing or swapped, the platform is unknown
            or mixed, every array fails, or `output_directory` may not be replaced.

    Example:
        >>> arrays = jaxtca.preprocess_idats("idats", "out", samples="sheet.csv")  # doctest: +SKIP
        >>> study = jaxtca.ewas(arrays, reference="Salas", phenotype="disease")  # doctest: +SKIP
    """
    engine = Engine(**options)
    settings = PreprocessingOptions(raw, min_detection_rate, keep_failed)
    diagnostics = Diagnostics()
    path = validate_output_path(output_directory, overwrite, ResultKind.PREPROCESS)
    cohort = open_idat_cohort(directory, samples, platform, diagnostics)
    checkpoint = open_cohort_checkpoint(cohort, bool(raw), engine)
    with write_atomically(path, overwrite) as temporary_path:
        qc = write_preprocessed(cohort, temporary_path, settings, engine, checkpoint, diagnostics)
        write_preprocessing_report(qc, diagnostics, temporary_path / REPORT_FILE)
    arrays = read_preprocessed(path.absolute(), is_input=False)
    return attach_sheet(replace(arrays, notes=list(diagnostics)), cohort.sheet)
