"""Let `ewas` start from IDAT files, or from the result of `preprocess_idats`."""

import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.data.aliases import PathLike, TableLike
from jaxtca.data.site_annotations import resolve_site_table
from jaxtca.datasets.platforms import find_platform
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine
from jaxtca.io.file_format import is_zarr_store
from jaxtca.io.genome_builds import Genome
from jaxtca.io.matrix import Matrix
from jaxtca.io.storage.scratch import find_scratch_directory
from jaxtca.io.write.atomic import write_atomically
from jaxtca.preprocessing.array_source import ArraySource
from jaxtca.preprocessing.cohort import IdatCohort, open_idat_cohort
from jaxtca.preprocessing.idat_files import has_idat_files
from jaxtca.preprocessing.pipeline import (
    DEFAULT_OPTIONS,
    open_cohort_checkpoint,
    write_preprocessed,
)
from jaxtca.preprocessing.quality_control import record_qc_findings
from jaxtca.preprocessing.result import (
    PreprocessedArrays,
    attach_sheet,
    is_preprocessed_directory,
    join_sheet,
    list_sample_keys,
    read_preprocessed,
)
from jaxtca.preprocessing.sample_keys import ArrayTable
from jaxtca.preprocessing.technical_columns import TECHNICAL_COLUMNS

_DIRECTORY_NAME = "preprocessed"


@dataclass(frozen=True)
class CheckpointedPath:
    """The betas of a caller that saves the study before it leaves its `resumable` block.

    If they are IDAT files, their betas can then stay in the checkpoint, and survive a kill.
    """

    path: str

    def __fspath__(self) -> str:
        return self.path


class ArrayInput(NamedTuple):
    """What `ewas` takes from arrays.

    Attributes:
        arrays: Their betas, sample sheet and quality control.
        site_table: The user's, or else the platform's annotation.
        is_temporary: Whether `arrays.directory` is deleted later, so that a saved study needs a
            copy.
    """

    arrays: PreprocessedArrays
    site_table: pd.DataFrame | PathLike | None
    is_temporary: bool


class _TemporaryMatrix(Matrix):
    """A store in a temporary directory, with a fingerprint that does not depend on its path."""

    def __init__(self, base: Matrix, fingerprint: str) -> None:
        self.sites = base.sites
        self.samples = base.samples
        self.input_files = base.input_files
        self._base = base
        self._fingerprint = fingerprint

    def read(self, rows: np.ndarray) -> np.ndarray:
        return self._base.read(rows)

    def _fingerprint_values(self) -> str:
        return self._fingerprint


def open_array_input(
    source: object,
    *,
    samples: TableLike | None,
    platform: PathLike,
    site_table: pd.DataFrame | PathLike | None,
    genome: Genome | None,
    validate_options: Callable[[pd.DataFrame], None],
    engine: Engine,
    diagnostics: Diagnostics,
) -> ArrayInput | None:
    """Open arrays, preprocessing them if necessary. Return None if `source` is a matrix.

    Before the slow preprocessing, `validate_options` is called with the sample sheet, and the
    annotation is loaded.
    """

    def load_site_table(platform_name: str) -> pd.DataFrame | PathLike | None:
        if site_table is None and find_platform(platform_name) is None:
            return None
        return resolve_site_table(platform_name if site_table is None else site_table, genome)

    if isinstance(source, str | os.PathLike):
        directory = Path(source).expanduser().absolute()
        if not directory.is_dir() or is_zarr_store(directory):
            return None
        if is_preprocessed_directory(directory):
            source = read_preprocessed(directory, is_input=True)
        elif has_idat_files(directory):
            cohort = open_idat_cohort(directory, samples, platform, diagnostics)
            validate_options(cohort.sheet if samples is None else _add_placeholders(cohort.sheet))
            loaded_table = load_site_table(cohort.manifest.name)
            is_checkpointed = isinstance(source, CheckpointedPath)
            arrays = _preprocess_cohort(cohort, is_checkpointed, engine, diagnostics)
            record_qc_findings(arrays.qc, arrays.betas.samples, diagnostics)
            return ArrayInput(arrays, loaded_table, is_temporary=True)
    if not isinstance(source, PreprocessedArrays):
        return None
    arrays = source if samples is None else join_sheet(source, samples, diagnostics)
    record_qc_findings(arrays.qc, arrays.betas.samples, diagnostics)
    return ArrayInput(arrays, load_site_table(arrays.platform), is_temporary=False)


def join_fractions(fractions: TableLike, arrays: PreprocessedArrays) -> TableLike:
    """Index the fractions by sample ID, if they identify the arrays as a sample sheet may."""
    if not isinstance(fractions, str | os.PathLike | pd.DataFrame):
        return fractions
    table, _ = ArrayTable(fractions, "fractions").join_samples(list_sample_keys(arrays.qc))
    return table[table.index.isin(arrays.betas.samples)]


def _add_placeholders(sheet: pd.DataFrame) -> pd.DataFrame:
    """Add the columns that preprocessing will add, so that options may name them."""
    existing_names = {str(name).casefold() for name in sheet}
    names = [name for name in TECHNICAL_COLUMNS if name not in existing_names]
    return sheet.assign(**dict.fromkeys(names, np.arange(len(sheet))))


def _preprocess_cohort(
    cohort: IdatCohort, is_checkpointed: bool, engine: Engine, diagnostics: Diagnostics
) -> PreprocessedArrays:
    """Preprocess into the checkpoint, or into a directory that lives as long as the matrix."""
    checkpoint = open_cohort_checkpoint(cohort, False, engine)

    def write_and_read(directory: Path) -> PreprocessedArrays:
        if not directory.exists():
            with write_atomically(directory, overwrite=False) as path:
                write_preprocessed(cohort, path, DEFAULT_OPTIONS, engine, checkpoint, diagnostics)
        return attach_sheet(read_preprocessed(directory, is_input=False), cohort.sheet)

    if checkpoint is not None and is_checkpointed:
        return write_and_read(checkpoint.get_private_directory() / _DIRECTORY_NAME)
    parent = tempfile.mkdtemp(prefix="jaxtca-", dir=find_scratch_directory())
    try:
        arrays = write_and_read(Path(parent) / _DIRECTORY_NAME)
    except BaseException:
        shutil.rmtree(parent, ignore_errors=True)
        raise
    matrix = _TemporaryMatrix(
        arrays.betas, ArraySource(cohort.pairs, cohort.manifest).fingerprint()
    )
    weakref.finalize(matrix, shutil.rmtree, parent, ignore_errors=True)
    return replace(arrays, betas=matrix)
