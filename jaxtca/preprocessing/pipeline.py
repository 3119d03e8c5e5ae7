"""Process a cohort's arrays, and write their betas, control intensities and quality control."""

import shutil
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path

import numpy as np
import pandas as pd

from jaxtca.data.result_metadata import build_result_metadata, redact_metadata
from jaxtca.datasets.download import FileUnavailableError
from jaxtca.diagnostics import Diagnostics
from jaxtca.disk import check_free_space
from jaxtca.engine import Engine
from jaxtca.engine.checkpoints import Checkpoint
from jaxtca.errors import InputError
from jaxtca.io.write.matrix_store import write_matrix_store
from jaxtca.io.write.resumable_files import ResumableFiles
from jaxtca.io.write.tables import write_table
from jaxtca.messages import Parameter
from jaxtca.preprocessing.array_metrics import MetricProbes
from jaxtca.preprocessing.array_source import ArraySource
from jaxtca.preprocessing.cohort import IdatCohort
from jaxtca.preprocessing.correction import correct_arrays
from jaxtca.preprocessing.manifest import ArrayManifest
from jaxtca.preprocessing.quality_control import (
    QC_FILE,
    build_qc_table,
    compare_with_sheet,
    record_qc_findings,
)
from jaxtca.preprocessing.result import BETAS_STORE, CONTROLS_FILE
from jaxtca.preprocessing.stages import StagedMatrix, build_metrics_table, write_stages
from jaxtca.preprocessing.technical_columns import add_technical_columns

_STAGE_DIRECTORY = ".jaxtca-stages"


@dataclass(frozen=True)
class PreprocessingOptions:
    """The keywords of `preprocess_idats` that change its result."""

    raw: bool = False
    min_detection_rate: float | None = None
    keep_failed: bool = False

    def __post_init__(self) -> None:
        rate = self.min_detection_rate
        if rate is not None and not (isinstance(rate, Real) and 0 <= rate <= 1):
            raise InputError(
                Parameter("min_detection_rate"), f" must be between 0 and 1, not {rate!r}."
            )


DEFAULT_OPTIONS = PreprocessingOptions()


def open_cohort_checkpoint(cohort: IdatCohort, is_raw: bool, engine: Engine) -> Checkpoint | None:
    """Return the checkpoint of the pass over these arrays; None outside `resumable`."""
    return engine.open_checkpoint(
        correct_arrays, ArraySource(cohort.pairs, cohort.manifest), is_raw
    )


def write_preprocessed(
    cohort: IdatCohort,
    directory: Path,
    options: PreprocessingOptions,
    engine: Engine,
    checkpoint: Checkpoint | None,
    diagnostics: Diagnostics,
) -> pd.DataFrame:
    """Create `directory`, which `read_preprocessed` reads, and return its table `qc.csv`.

    Without a `checkpoint`, the stages lie beside `directory` meanwhile, as in `write_atomically`.

    Raises:
        InputError: If a file is damaged, every array fails, or the disk is too small.
    """
    manifest = cohort.manifest
    samples = cohort.sheet.index
    stage_parent = checkpoint.get_private_directory() if checkpoint else directory.parent
    files = ResumableFiles(stage_parent / _STAGE_DIRECTORY, checkpoint)
    check_free_space(
        directory,
        4 * len(manifest.sites) * (2 * len(samples) - files.site_count),
        "Preprocessing, with its temporary copy of the betas,",
        "Choose another disk.",
    )
    probes = MetricProbes(manifest, _load_chromosomes(manifest, diagnostics))
    source = ArraySource(cohort.pairs, manifest)
    summaries = write_stages(source, probes, bool(options.raw), files, engine)
    metrics = build_metrics_table(summaries, samples)
    qc = build_qc_table(metrics, summaries.snp_betas, options.min_detection_rate)
    qc = compare_with_sheet(qc, cohort.sheet)
    is_kept = ~qc["failed"].to_numpy() | options.keep_failed
    if not is_kept.any():
        raise InputError(
            f"Every array failed quality control as {manifest.name}; {cohort.pairs[0].green} by "
            f"its {qc['failure'].iloc[0].replace(';', ' and ')}. Check ",
            Parameter("platform"),
            ", or inspect them with ",
            Parameter("keep_failed", True),
            " in `preprocess`.",
        )
    record_qc_findings(qc, samples[is_kept], diagnostics)
    metadata = redact_metadata(
        build_result_metadata(
            "preprocess_idats", diagnostics, engine, platform=manifest.name, **asdict(options)
        )
    )
    directory.mkdir()
    qc.attrs = dict(metadata)
    write_table(qc, directory / QC_FILE, overwrite=False)
    controls = _build_control_table(summaries.controls, manifest, samples)[is_kept]
    write_table(controls, directory / CONTROLS_FILE, overwrite=False)
    matrix = StagedMatrix(files.directory, manifest.sites, samples, is_kept)
    matrix.sample_sheet = add_technical_columns(cohort.sheet, qc, controls)
    write_matrix_store(matrix, directory / BETAS_STORE, overwrite=False, metadata=metadata)
    shutil.rmtree(files.directory)
    return qc


def _load_chromosomes(manifest: ArrayManifest, diagnostics: Diagnostics) -> np.ndarray:
    try:
        return manifest.load_chromosomes()
    except FileUnavailableError as error:
        diagnostics.record_warning("sex_not_predicted", "Sex is not predicted. ", error.message)
        return np.full(len(manifest.sites), "", object)


def _build_control_table(
    intensities: np.ndarray, manifest: ArrayManifest, samples: pd.Index
) -> pd.DataFrame:
    """Return samples × `green_ADDRESS` and `red_ADDRESS`, for the controls that the arrays have."""
    addresses = manifest.control_addresses
    names = [f"{channel}_{address}" for channel in ("green", "red") for address in addresses]
    table = pd.DataFrame(intensities.reshape(len(samples), -1), samples, names)
    return table.loc[:, table.any()]
