"""Validate a study's phenotypes and clusters before the expensive steps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.association.prepared_test import (
    ParsedPhenotype,
    assign_reference_levels,
    parse_phenotype,
)
from jaxtca.confounders.clusters import ClusterSpec
from jaxtca.data.aliases import MissingCodes, PhenotypeLike
from jaxtca.data.alignment import align_table
from jaxtca.data.lookup import find_column
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import Parameter
from jaxtca.study.disclosure import validate_phenotype_disclosure


class StudyPhenotype(NamedTuple):
    """One phenotype of a study.

    Attributes:
        source: A column name or a Series by sample ID, which stay valid when samples are excluded.
        parsed: Its encoding among the samples of the subset.
    """

    source: str | pd.Series
    parsed: ParsedPhenotype


def parse_study_phenotypes(
    phenotypes: Sequence[PhenotypeLike],
    sheet: pd.DataFrame,
    subset_mask: np.ndarray,
    reference_level: str | None,
    missing_codes: MissingCodes,
) -> list[StudyPhenotype]:
    """Parse the phenotypes in a subset of the sheet. An array is aligned with the whole sheet."""
    sources = [_label_phenotype(phenotype, sheet) for phenotype in phenotypes]
    sheet = sheet[subset_mask]
    levels = assign_reference_levels(sources, reference_level, sheet, missing_codes)
    quiet = Diagnostics(quiet=True)  # the test records the same diagnostics later
    study_phenotypes = [
        StudyPhenotype(
            source,
            parse_phenotype(source, sheet, quiet, reference=level, missing_codes=missing_codes),
        )
        for source, level in zip(sources, levels, strict=True)
    ]
    for phenotype in study_phenotypes:
        validate_phenotype_disclosure(phenotype.parsed)
    return study_phenotypes


def validate_cluster_columns(clusters: ClusterSpec, sheet: pd.DataFrame) -> None:
    """Raise `InputError` if `clusters` names a column that the sheet lacks."""
    if isinstance(clusters, list | tuple) or (isinstance(clusters, str) and clusters != "auto"):
        for name in [clusters] if isinstance(clusters, str) else clusters:
            find_column(sheet, str(name), "cluster")


def _label_phenotype(phenotype: PhenotypeLike, sheet: pd.DataFrame) -> str | pd.Series:
    if isinstance(phenotype, str) and sheet.columns.empty:
        raise InputError(
            f"The phenotype {phenotype!r} needs a sample sheet: pass ", Parameter("samples"), "."
        )
    if isinstance(phenotype, str | pd.Series):
        return phenotype
    table = align_table(phenotype, sheet.index, "phenotype", Diagnostics(quiet=True))
    if table.shape[1] != 1:
        raise InputError(
            f"The phenotype must be one column, not {table.shape[1]}. For several, pass a list."
        )
    return table.iloc[:, 0].rename("phenotype")
