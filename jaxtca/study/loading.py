"""`load_study`: read the directory that `Study.save` or `jaxtca ewas` wrote."""

from dataclasses import replace
from pathlib import Path
from typing import Unpack

import pandas as pd

from jaxtca.data.aliases import BetasLike, PathLike
from jaxtca.data.dataset import MethylationDataset
from jaxtca.diagnostics import Diagnostics
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.io.input_files import Provenance, track_input_files
from jaxtca.io.matrix_reader import open_matrix
from jaxtca.io.source_file import resolve_source_file, translate_read_errors
from jaxtca.preprocessing.quality_control import QC_FILE, read_qc_table
from jaxtca.study import file_names
from jaxtca.study.design_file import read_design_file
from jaxtca.study.directory_migration import (
    migrate_study_directory,
    read_csv_table,
    update_saved_calls,
)
from jaxtca.study.matrix_check import compute_check_effects, get_bulk_column, validate_same_effects
from jaxtca.study.result import Studies, Study
from jaxtca.study.summary import StudySummary, open_summary, validate_single_phenotype
from jaxtca.tca.model import load


@track_input_files
def load_study(
    directory: PathLike, betas: BetasLike | None = None, **options: Unpack[EngineOptions]
) -> Study | Studies:
    """Read a study that `Study.save` or `jaxtca ewas` wrote, in this or an earlier release.

    The directory holds no betas. Without them, the study's tables, model and summary are available,
    but not its report or its regions.

    A directory of an earlier release has no `design` file. Its `clusters` and `association` are
    then available only with `betas`, from which they are estimated again.

    Args:
        directory: The output directory.
        betas: The matrix that `ewas` read.
        **options: The keywords of `jaxtca.engine.Engine`, for a directory without `design`.

    Returns:
        The study; for a directory of several phenotypes, `Studies`.

    Raises:
        InputError: If the directory is not that of a study, a file is damaged or has a newer format
            version, or `betas` do not reproduce the saved results.

    Example:
        >>> study.save("saved_study")
        >>> loaded = jaxtca.load_study("saved_study", cohort.betas)
        >>> loaded.hits().equals(study.hits())
        True
    """
    engine = Engine(**options)
    directory = Path(directory).expanduser()
    if not (directory / file_names.OVERVIEW_FILE).is_file():
        return read_study_directory(directory, betas, engine)

    overview = read_csv_table(directory / file_names.OVERVIEW_FILE, file_names.SUBDIRECTORY_COLUMN)
    subdirectories = [directory / name for name in overview[file_names.SUBDIRECTORY_COLUMN]]
    if betas is not None and subdirectories:
        model = load(subdirectories[0] / file_names.MODEL_FILE)
        betas = open_matrix(betas, samples=model.samples.index)
    studies = [read_study_directory(path, betas, engine) for path in subdirectories]
    return Studies({study.name: study for study in studies})


def read_study_directory(directory: Path, betas: BetasLike | None, engine: Engine) -> Study:
    """Read the directory of one phenotype. The arguments are those of `load_study`."""
    validate_study_directory(directory)
    summary = open_summary(directory)
    model = load(directory / file_names.MODEL_FILE)
    table = _read_associations(directory, summary)

    design_path = directory / file_names.DESIGN_FILE
    if not design_path.exists():
        study = migrate_study_directory(directory, table, summary, model, betas, engine)
    else:
        study, saved_effects = read_design_file(design_path, table, summary.read_effects(), model)
        alternatives = summary.read_alternatives(table.index)
        study = replace(study, _association=replace(study.association, alternatives=alternatives))
        study = update_saved_calls(study, summary.header, engine)
        if betas is not None:
            # The tested samples are known, so sample QC is not repeated.
            dataset, _ = model.cohort.open_dataset(
                betas, Diagnostics(quiet=True), table.index, keep_failed=True
            )
            study = attach_dataset(study, dataset)
            effects = compute_check_effects(study.dataset, study.association)
            validate_same_effects(effects, saved_effects, get_bulk_column(study.association, "se"))
    if (directory / QC_FILE).is_file():
        study = replace(study, qc=read_qc_table(directory / QC_FILE))
    # This comes last, so that the provenance carries every file that was read.
    table.attrs["provenance"] = Provenance(table.attrs["provenance"])
    return study


def _read_associations(directory: Path, summary: StudySummary) -> pd.DataFrame:
    file = resolve_source_file(directory / file_names.ASSOCIATIONS_FILE)
    with translate_read_errors(file):
        table = pd.read_parquet(file.path).set_index("site")
        site_ids = summary.read(["site"])["site"]
        if not table.index.equals(pd.Index(site_ids)) or "provenance" not in table.attrs:
            raise InputError(
                f"The file is not the table of {len(site_ids):,} sites that ewas wrote: its rows "
                "or its metadata have changed. Restore it, or run ewas again."
            )
    return table


def validate_study_directory(directory: Path) -> None:
    """Raise `InputError` unless this is the directory of one phenotype's study."""
    validate_single_phenotype(directory)
    if not (directory / file_names.MODEL_FILE).is_file():
        raise InputError(
            f"{directory} is not the whole directory that ewas wrote: it has no file "
            f"{file_names.MODEL_FILE!r}."
        )


def attach_dataset(study: Study, dataset: MethylationDataset) -> Study:
    """Return the study with a dataset that was opened for its cohort."""
    tested_ids = study.association.hypothesis.phenotype.index
    if not tested_ids.isin(dataset.samples).all():
        raise InputError("The betas lack some of the samples that the study tested.")
    return replace(study, _dataset=dataset)
