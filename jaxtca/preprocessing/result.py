"""`PreprocessedArrays`, and the reader of the directory that holds them."""

import os
import shutil
from contextvars import Context
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from jaxtca.data.aliases import TableLike
from jaxtca.diagnostics import Diagnostic, Diagnostics
from jaxtca.io.input_files import attach_input_files, get_input_files
from jaxtca.io.matrix import Matrix
from jaxtca.io.matrix_reader import open_matrix
from jaxtca.io.read_errors import translate_path_errors
from jaxtca.preprocessing.quality_control import (
    PROMINENT_NOTE_CODES,
    QC_FILE,
    compare_with_sheet,
    read_qc_table,
)
from jaxtca.preprocessing.sample_keys import (
    SAMPLE_SHEET,
    ArrayTable,
    SampleKeys,
    record_unmatched_samples,
)
from jaxtca.preprocessing.technical_columns import add_technical_columns

BETAS_STORE = "betas.zarr"
CONTROLS_FILE = "controls.parquet"


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class PreprocessedArrays:
    """The result of `preprocess_idats`. `ewas` accepts it, or its directory, in place of betas.

    Attributes:
        betas: Sites × the samples that passed, as `open_matrix` returns it. Undetected is NaN.
        qc: One row for each array, including those that failed.
        samples: The sample sheet of the betas, with the added columns `chip`, `position` and
            `control_probes_1` to `control_probes_4`, which are principal components.
        controls: Samples × the intensities of the control probes, in each channel.
        platform: The name of the array.
        notes: What was excluded, and what needs attention.
        directory: The directory that holds the files.

    Example:
        >>> arrays = jaxtca.preprocess_idats("idats", "preprocessed")  # doctest: +SKIP
        >>> arrays.qc.query("failed or sex_mismatch")  # doctest: +SKIP
    """

    betas: Matrix
    qc: pd.DataFrame
    samples: pd.DataFrame
    controls: pd.DataFrame
    platform: str
    notes: list[Diagnostic]
    directory: Path

    @property
    def provenance(self) -> dict[str, object]:
        """The versions and options that produced the result."""
        return self.qc.attrs["provenance"]

    def __post_init__(self) -> None:
        for table in (self.samples, self.controls):
            attach_input_files(table)

    def __repr__(self) -> str:
        site_count, sample_count = self.betas.shape
        lines = [
            f"{site_count:,} probes × {sample_count:,} of {len(self.qc):,} arrays",
            *(note for note in self.notes if note.code in PROMINENT_NOTE_CODES),
        ]
        summary = "\n  ".join(lines)
        return f"<Preprocessed {self.platform}: {summary}>"


def is_preprocessed_directory(directory: Path) -> bool:
    """Return whether `directory` has the files that `read_preprocessed` reads."""
    return all((directory / name).exists() for name in (BETAS_STORE, CONTROLS_FILE, QC_FILE))


def read_preprocessed(directory: Path, *, is_input: bool) -> PreprocessedArrays:
    """Read a directory, with the sample sheet that its store holds, and without notes.

    Args:
        directory: What `write_preprocessed` wrote.
        is_input: False if the current call wrote it. It then does not limit who may read outputs.
    """

    def read_files() -> tuple[Matrix, pd.DataFrame, pd.DataFrame]:
        with translate_path_errors(directory / CONTROLS_FILE):
            controls = pd.read_parquet(directory / CONTROLS_FILE).set_index("sample")
        return open_matrix(directory / BETAS_STORE), read_qc_table(directory / QC_FILE), controls

    betas, qc, controls = read_files() if is_input else Context().run(read_files)
    betas.input_files = qc.attrs["provenance"].input_files = get_input_files()
    return PreprocessedArrays(
        betas=betas,
        qc=qc,
        samples=pd.DataFrame(betas.sample_sheet).reindex(betas.samples),
        controls=controls,
        platform=qc.attrs["provenance"]["options"]["platform"],
        notes=[],
        directory=directory,
    )


def attach_sheet(arrays: PreprocessedArrays, sheet: pd.DataFrame) -> PreprocessedArrays:
    """Return the arrays with this sheet, by sample ID, and their sex compared with it."""
    qc = compare_with_sheet(arrays.qc, sheet)
    qc.attrs = arrays.qc.attrs
    sheet = add_technical_columns(
        sheet[sheet.index.isin(arrays.betas.samples)], qc, arrays.controls
    )
    return replace(arrays, qc=qc, samples=sheet)


def join_sheet(
    arrays: PreprocessedArrays, samples: TableLike, diagnostics: Diagnostics
) -> PreprocessedArrays:
    """Return the arrays with a sample sheet that identifies them as for `preprocess_idats`."""
    sheet, unused_ids = ArrayTable(samples, SAMPLE_SHEET).join_samples(list_sample_keys(arrays.qc))
    record_unmatched_samples(arrays.betas.samples, sheet.index, unused_ids, diagnostics)
    return attach_sheet(arrays, sheet)


def list_sample_keys(qc: pd.DataFrame) -> SampleKeys:
    """Return each array's barcode with its position, and its name in the sheet."""
    labels = [qc["chip"] + "_" + qc["position"], qc.get("name")]
    return {sample: list(row.dropna()) for sample, row in pd.concat(labels, axis=1).iterrows()}


def copy_preprocessed_data(source_directory: Path, output_directory: Path) -> None:
    """Copy the betas and the controls, as hard links where the file system allows it."""

    def link_or_copy(source: str | Path, destination: str | Path) -> None:
        try:
            os.link(source, destination)
        except OSError:
            shutil.copyfile(source, destination)

    store_paths = source_directory / BETAS_STORE, output_directory / BETAS_STORE
    shutil.copytree(*store_paths, copy_function=link_or_copy)
    link_or_copy(source_directory / CONTROLS_FILE, output_directory / CONTROLS_FILE)
