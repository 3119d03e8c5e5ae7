"""Write a study's directory, for `Study.save` and `Studies.save`.

The directory includes the regions and the report, so this module lies above their packages.
`jaxtca.study.loading` reads it.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from itertools import islice
from pathlib import Path

import pandas as pd

from jaxtca import report
from jaxtca.data.aliases import PathLike
from jaxtca.engine import Engine, EngineOptions
from jaxtca.errors import InputError
from jaxtca.io.write.atomic import validate_output_path, write_atomically
from jaxtca.io.write.result_kinds import ResultKind
from jaxtca.io.write.tables import write_table
from jaxtca.messages import Parameter, format_name_list
from jaxtca.preprocessing.quality_control import QC_FILE
from jaxtca.preprocessing.result import copy_preprocessed_data
from jaxtca.region_search.output_files import write_regions
from jaxtca.region_search.regions import find_regions_if_annotated
from jaxtca.study import file_names
from jaxtca.study.design_file import write_design_file
from jaxtca.study.matrix_check import compute_check_effects
from jaxtca.study.result import Studies, Study
from jaxtca.study.summary import SUMMARY_FILE_NAME, build_summary_table

TEXT_FORMATS = ("csv", "csv.gz", "tsv", "tsv.gz")
_MAX_SUBDIRECTORY_NAME_LENGTH = 60


def write_study_directory(
    result: Study | Studies,
    output_directory: PathLike,
    overwrite: bool,
    text_format: str | None,
    engine_options: EngineOptions,
) -> None:
    """Write one study, or one subdirectory per study and their overview, atomically."""
    if text_format not in (None, *TEXT_FORMATS):
        raise InputError(
            Parameter("format"),
            f" must be one of {format_name_list(TEXT_FORMATS)}, not {text_format!r}.",
        )
    Engine(**engine_options)  # validates the options, even if no regions are searched
    path = validate_output_path(output_directory, overwrite, ResultKind.EWAS)
    with write_atomically(path, overwrite) as directory:
        if isinstance(result, Study):
            _write_study(result, directory, text_format, engine_options)
            _copy_temporary_betas(result, directory)
            return
        directory.mkdir()
        subdirectory_names = _make_subdirectory_names(list(result))
        for study, name in zip(result.values(), subdirectory_names, strict=True):
            _write_study(study, directory / name, text_format, engine_options)
        overview = result.overview().assign(**{file_names.SUBDIRECTORY_COLUMN: subdirectory_names})
        write_table(overview, directory / file_names.OVERVIEW_FILE, overwrite=False)
        for study in islice(result.values(), 1):  # the studies share their arrays
            _copy_temporary_betas(study, directory)


def _copy_temporary_betas(study: Study, directory: Path) -> None:
    """Keep the betas of IDAT files, in the layout that `preprocess_idats` writes."""
    if study.temporary_directory is not None and study.qc is not None:
        copy_preprocessed_data(study.temporary_directory, directory)
        write_table(study.qc, directory / QC_FILE, overwrite=True)


def _write_study(
    study: Study, directory: Path, text_format: str | None, engine_options: EngineOptions
) -> None:
    check_effects = compute_check_effects(study.dataset, study.association)
    tables = _collect_tables(study, text_format)
    model = study.model.trim_sheet(study.sheet_columns)
    directory.mkdir()
    write_design_file(study, check_effects, directory / file_names.DESIGN_FILE)

    def write_data_files() -> None:
        for name, table in tables.items():
            write_table(table, directory / name, overwrite=False)
        model.save(directory / file_names.MODEL_FILE)

    # Writing the tables and drawing the report each use one core, so they run concurrently.
    with ThreadPoolExecutor(1) as executor:
        writing = executor.submit(copy_context().run, write_data_files)
        regions = find_regions_if_annotated(study, **engine_options)
        if regions is not None:
            write_regions(regions, directory)
        report.ewas_report(study, directory / file_names.REPORT_FILE, regions=regions)
        writing.result()


def _collect_tables(study: Study, text_format: str | None) -> dict[str, pd.DataFrame]:
    """Return the tables to write, by file name."""
    # pandas does not guarantee that threads can share a DataFrame, and the report reads this one.
    associations = study.table.copy(deep=False)
    tables = {
        file_names.ASSOCIATIONS_FILE: associations,
        file_names.HITS_FILE: study.reported_sites(),
        file_names.PATTERNS_FILE: study.patterns,
        file_names.COMPOSITION_FILE: study.composition,
        SUMMARY_FILE_NAME: build_summary_table(study),
    }
    if study.qc is not None:
        tables[QC_FILE] = study.qc.copy()
    if text_format:
        tables[f"{file_names.ASSOCIATIONS_STEM}.{text_format}"] = associations
    if study.estimated is not None:
        tables[file_names.FRACTIONS_FILE] = study.estimated
        tables[file_names.FRACTION_FIT_FILE] = study.estimated.fit
    if len(study.factor_decisions):
        tables[file_names.FACTOR_DECISIONS_FILE] = study.factor_decisions
    if not study.factors.empty:
        tables[file_names.FACTORS_FILE] = study.factors
    return tables


def _make_subdirectory_names(phenotypes: list[str]) -> list[str]:
    """Return names that are valid on every file system, numbered if two would collide."""
    names = [re.sub(r"\W", "_", name)[:_MAX_SUBDIRECTORY_NAME_LENGTH] for name in phenotypes]
    if len({name.casefold() for name in names}) == len(names):
        return names
    return [f"{number}_{name}" for number, name in enumerate(names, 1)]
