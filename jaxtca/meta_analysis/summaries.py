"""Name the cohorts that are passed to `meta`, and open their summaries."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

import pandas as pd

from jaxtca.cell_type_calls.findings import Findings
from jaxtca.data.aliases import PathLike
from jaxtca.errors import InputError
from jaxtca.messages import format_name_list
from jaxtca.meta_analysis.effect_table import open_effect_table
from jaxtca.study.result import Study
from jaxtca.study.summary import (
    SUMMARY_FILE_NAME,
    StudySummary,
    build_summary_table,
    is_summary_path,
    open_summary,
    wrap_summary_table,
)

type StudyLike = Study | pd.DataFrame | PathLike
type StudiesLike = Sequence[StudyLike] | Mapping[str, StudyLike]

_TABLE_EXTENSION = re.compile(r"(?i)\.(parquet|feather|rds|xlsx?|(csv|tsv|txt)(\.(gz|bz2|xz))?)$")


def open_summaries(studies: StudiesLike) -> dict[str, StudySummary]:
    """Return each study's summary by cohort name.

    Raises:
        InputError: If `studies` is not a non-empty collection of studies, tables and paths, two
            cohorts have the same name, or only some cohorts analysed betas.
    """
    if isinstance(studies, str | os.PathLike | Findings | pd.DataFrame) or not len(studies):
        raise InputError("Pass a list of studies, or of the directories that ewas wrote.")
    sources = list(studies.values() if isinstance(studies, Mapping) else studies)
    for source in sources:
        if not isinstance(source, Study | pd.DataFrame | str | os.PathLike):
            raise InputError(
                "A study must be a result of ewas, its output directory or a table, not a "
                f"{type(source).__name__}."
            )
    is_named = isinstance(studies, Mapping)
    names = list(map(str, studies)) if is_named else _derive_cohort_names(sources)
    if duplicates := sorted({name for name in names if names.count(name) > 1}):
        raise InputError(f"The cohort {format_name_list(duplicates)} is given twice.")

    summaries = dict(zip(names, map(_open_source, sources, names), strict=True))
    unbounded = [name for name, summary in summaries.items() if not summary.header.bounded]
    if 0 < len(unbounded) < sum(not summary.header.is_external for summary in summaries.values()):
        raise InputError(
            f"{format_name_list(unbounded)} analysed unbounded values, and the other cohorts "
            "betas. Effects on different scales cannot be pooled."
        )
    return summaries


def _open_source(source: StudyLike, cohort: str) -> StudySummary:
    if isinstance(source, Study):
        return wrap_summary_table(build_summary_table(source))
    if not isinstance(source, pd.DataFrame) and is_summary_path(source):
        return open_summary(source)
    return open_effect_table(source, cohort)


def _derive_cohort_names(sources: list[StudyLike]) -> list[str]:
    """Return the base names of the paths, or the full paths if the base names are not unique."""
    full_names = []
    base_names = []
    for number, source in enumerate(sources, 1):
        path = Path(f"cohort {number}" if isinstance(source, Study | pd.DataFrame) else source)
        path = path.parent if path.name == SUMMARY_FILE_NAME else path
        full_names.append(str(path))
        base_names.append(_TABLE_EXTENSION.sub("", path.absolute().name))
    return base_names if len(set(base_names)) == len(base_names) else full_names
