"""Encode a phenotype, given as a sheet column or a Series, as numeric columns."""

import re
from dataclasses import dataclass

import numpy as np
import pandas as pd

from jaxtca.data.aliases import MissingCodes, PhenotypeLike
from jaxtca.data.alignment import align_table
from jaxtca.data.lookup import find_column
from jaxtca.data.sample_sheet.batch_labels import is_barcode
from jaxtca.data.sample_sheet.variables import (
    describe_variable,
    normalize_levels,
    prepare_for_encoding,
    read_variable,
)
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import format_name_list

# Levels that are the reference by default.
_BASELINE_LEVELS = (
    "control",
    "controls",
    "ctrl",
    "healthy",
    "normal",
    "unaffected",
    "never",
    "none",
)


@dataclass(frozen=True)
class Phenotype:
    """An encoded phenotype.

    Attributes:
        name: The name used in results and messages.
        variable: Its column in the sheet, if it is one.
        columns: The samples that have it × one column, or one for each level but the reference.
        reference: The level that the others are compared with; None for a number.
        present: The mask of the sheet's samples that have it.
    """

    name: str
    variable: str | None
    columns: pd.DataFrame
    reference: str | None
    present: np.ndarray


def read_phenotype(
    phenotype: PhenotypeLike,
    sheet: pd.DataFrame,
    diagnostics: Diagnostics,
    *,
    reference: str | None = None,
    missing_codes: MissingCodes = None,
) -> Phenotype:
    """Encode a column's name, `C(name)`, a Series by sample, or an array in the betas' order."""
    column = read_values(phenotype, sheet, diagnostics, missing_codes=missing_codes)
    name = str(column.name)
    variable = name if isinstance(phenotype, str) else None
    present = sheet.index.isin(column.index)
    if column.nunique() < 2:
        raise InputError(f"The phenotype {name!r} does not vary among {len(column)} samples.")
    if not isinstance(column.dtype, pd.CategoricalDtype):
        if reference is not None:
            raise InputError(f"{name!r} is a number, so it has no reference level; try C({name}).")
        if len(invalid := column.index[~np.isfinite(column)]):
            raise InputError(
                f"The phenotype {name!r} is not finite for {format_name_list(invalid)}."
            )
        return Phenotype(name, variable, column.to_frame(name), None, present)

    dummies = pd.get_dummies(column, dtype=float)
    dummies.columns = list(map(str, dummies.columns))  # Parquet cannot restore a CategoricalIndex
    reference = _choose_reference_level(list(dummies.columns), reference, name)
    diagnostics.record_warning(
        "reference_level", f"Effects of {name!r} are relative to its level {reference!r}."
    )
    return Phenotype(name, variable, dummies.drop(columns=reference), reference, present)


def read_values(
    variable_input: PhenotypeLike,
    sheet: pd.DataFrame,
    diagnostics: Diagnostics,
    *,
    role: str = "phenotype",
    categorical: bool = False,
    missing_codes: MissingCodes = None,
) -> pd.Series:
    """Return one variable as floats or categories, for the sheet's samples that have it.

    Args:
        variable_input: As the `phenotype` of `read_phenotype`.
        sheet: The sample sheet.
        diagnostics: Receives how the variable was read, and the samples that lack it.
        role: The variable's role in messages, and its name if it has none.
        categorical: Treat numbers and dates as categories too, as for groups.
        missing_codes: As for `fit`.
    """
    categorical_match = None
    if isinstance(variable_input, str):
        if variable_input not in sheet.columns:
            categorical_match = re.fullmatch(r"C\(\s*`?(.+?)`?\s*\)", variable_input)
        column = find_column(
            sheet, categorical_match[1] if categorical_match else variable_input, role
        )
    else:
        table = align_table(variable_input, sheet.index, role, diagnostics)
        if table.shape[1] != 1:
            raise InputError(f"The {role} must be one column, not {table.shape[1]}.")
        column = (
            table.iloc[:, 0]
            .reindex(sheet.index)
            .rename(getattr(variable_input, "name", None) or role)
        )

    column = read_variable(column, missing_codes, is_declared_categorical=bool(categorical_match))
    diagnostics.record_excluded_samples(
        "samples_missing_variable", column.index[column.isna()], f"without {str(column.name)!r}"
    )
    column = column.dropna()
    categorical = categorical or bool(categorical_match) or is_barcode(column)
    if categorical:
        column = normalize_levels(column)
    diagnostics.log_info(f"Read {describe_variable(column, categorical)}.")
    return prepare_for_encoding(column, categorical)


def _choose_reference_level(levels: list[str], requested: str | None, name: str) -> str:
    if requested is None:
        return next((level for level in levels if level.casefold() in _BASELINE_LEVELS), levels[0])
    for spelling in (str(requested), str(requested).removesuffix(".0")):
        if spelling in levels:
            return spelling
    raise InputError(
        f"The reference {str(requested)!r} is not a level of {name!r}: {format_name_list(levels)}."
    )
