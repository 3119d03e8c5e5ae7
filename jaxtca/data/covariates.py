"""Parse covariates against the sample sheet, and encode them as a `Design`."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxtca.data.aliases import CellTypes, CovariatesLike, MissingCodes
from jaxtca.data.alignment import align_table, select_matrix_samples
from jaxtca.data.design import Design
from jaxtca.data.lookup import find_column, resolve_cell_types
from jaxtca.data.sample_sheet.batch_labels import explain_categorical
from jaxtca.data.sample_sheet.formulas import CovariateFormula
from jaxtca.data.sample_sheet.missing_codes import matches_column_name
from jaxtca.data.sample_sheet.variables import (
    describe_variable,
    find_complete_rows,
    normalize_levels,
    read_variable,
)
from jaxtca.data.scale import read_random_sites
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.io.matrix import Matrix
from jaxtca.messages import Parameter, format_name_list

# A global covariate whose range is more standard deviations than this from zero is centred.
_MAX_STDS_FROM_ZERO = 8


class CompleteCases(NamedTuple):
    """The samples that have every covariate, in the matrix's order.

    Attributes:
        matrix: Sites × these samples.
        sheet: Their sample sheet, including the tables that were passed as covariates.
        formulas: One formula for each set of covariates.
    """

    matrix: Matrix
    sheet: pd.DataFrame
    formulas: list[CovariateFormula]

    def columns(self) -> pd.DataFrame:
        """Encode all covariates as numeric columns, without an intercept."""
        return pd.concat([formula.encode(self.sheet)[0] for formula in self.formulas], axis=1)

    @property
    def terms(self) -> list[str]:
        """The terms of all formulas."""
        return [term for formula in self.formulas for term in formula.terms]


def read_covariates(
    covariate_sets: Sequence[CovariatesLike],
    matrix: Matrix,
    sheet: pd.DataFrame,
    diagnostics: Diagnostics,
    *,
    missing_codes: MissingCodes = None,
    fractions: pd.DataFrame | None = None,
) -> CompleteCases:
    """Parse each set of covariates, and return the samples that have all of them.

    Args:
        covariate_sets: For example, the cell covariates and the global covariates.
        matrix: Sites × samples. Its values help to detect numeric batch labels.
        sheet: One row for each sample of `matrix`, and possibly more.
        diagnostics: Receives how each variable was parsed, and the excluded samples.
        missing_codes: As for `fit`.
        fractions: The cell fractions, with rows as for `sheet`, which that detection adjusts for.
    """
    term_sets = []
    for covariates in covariate_sets:
        terms, sheet = collect_covariate_terms(covariates, sheet, diagnostics)
        term_sets.append(terms)
    formulas = [CovariateFormula(terms, sheet) for terms in term_sets]
    variables = _list_variables(formulas)
    _report_unknown_columns(missing_codes, sheet, diagnostics)

    sheet = sheet.loc[matrix.samples].copy()
    for name in variables:
        is_categorical = _is_declared_categorical(name, formulas)
        sheet[name] = read_variable(
            sheet[name], missing_codes, is_declared_categorical=is_categorical
        )
    sheet = select_complete_cases(sheet, diagnostics, *formulas).copy()
    matrix = select_matrix_samples(matrix, matrix.samples.isin(sheet.index))

    cases = CompleteCases(matrix, sheet, formulas)
    batch_variables = _find_batch_variables(cases, fractions, diagnostics)
    formulas = [formula.with_categories(batch_variables, sheet) for formula in formulas]
    for name in variables:
        is_categorical = _is_declared_categorical(name, formulas)
        if is_categorical:
            sheet[name] = normalize_levels(sheet[name])
        diagnostics.log_info("Read ", describe_variable(sheet[name], is_categorical), ".")
    return CompleteCases(matrix, sheet, formulas)


def collect_covariate_terms(
    covariates: CovariatesLike, sheet: pd.DataFrame, diagnostics: Diagnostics
) -> tuple[list[str], pd.DataFrame]:
    """Return the covariates as formula terms, and the sheet with any tables' columns added."""
    terms: list[str] = []
    for item in covariates if isinstance(covariates, list | tuple | pd.Index) else [covariates]:
        if isinstance(item, str):
            terms.append(item)
        elif item is not None:
            table = align_table(item, sheet.index, "covariates", diagnostics).reindex(sheet.index)
            if not isinstance(item, pd.DataFrame | pd.Series):
                table.columns = [f"x{sheet.shape[1] + j + 1}" for j in range(table.shape[1])]
            shared_columns = table.columns.intersection(sheet.columns)
            if conflicts := [
                name for name in shared_columns if not table[name].equals(sheet[name])
            ]:
                raise InputError(
                    f"The covariates and the sheet differ in their {format_name_list(conflicts)}."
                )
            sheet = sheet.join(table.drop(columns=shared_columns))
            terms.extend(table.columns)
    return terms, sheet


def select_complete_cases(
    sheet: pd.DataFrame, diagnostics: Diagnostics, *formulas: CovariateFormula
) -> pd.DataFrame:
    """Return the rows of the sheet that have every variable of the formulas."""
    columns = {name: find_column(sheet, name, "covariate") for name in _list_variables(formulas)}
    return sheet[find_complete_rows(pd.DataFrame(columns, sheet.index), "covariates", diagnostics)]


def build_design(
    fractions: pd.DataFrame,
    sheet: pd.DataFrame,
    cell_formula: CovariateFormula,
    global_formula: CovariateFormula,
    limit_to: CellTypes | None,
    diagnostics: Diagnostics,
) -> Design:
    """Encode the design for the samples of `sheet`. Redundant columns are not yet removed."""
    cell_columns, cell_variables = cell_formula.encode(sheet)
    global_columns, global_variables = global_formula.encode(sheet)
    variables = cell_variables | global_variables
    encoded_variables = {name for names in variables.values() for name in names}
    requested_variables = cell_formula.variables + global_formula.variables
    if constant := [name for name in requested_variables if name not in encoded_variables]:
        diagnostics.record_warning(
            "covariates_constant",
            f"Dropped covariates that have only one level: {format_name_list(constant)}.",
            item_count=len(constant),
        )
    _center_distant_covariates(global_columns, diagnostics)

    acts_in = pd.DataFrame(True, cell_columns.columns, fractions.columns)
    for name, cell_types in (limit_to or {}).items():
        columns = [column for column, names in cell_variables.items() if name in (column, *names)]
        if not columns:
            raise InputError(
                f"Cannot limit {name!r}: the cell covariates are "
                f"{format_name_list(cell_columns.columns)}."
            )
        is_allowed = fractions.columns.isin(resolve_cell_types(cell_types, fractions.columns))
        acts_in.loc[columns, ~is_allowed] = False
    return Design(fractions.loc[sheet.index], cell_columns, global_columns, acts_in, variables)


def _center_distant_covariates(columns: pd.DataFrame, diagnostics: Diagnostics) -> None:
    """Centre, in place, the columns that lie far from zero.

    The tensor is evaluated at global covariates of zero, which for a year or a date would be an
    extreme extrapolation.
    """
    distances = np.maximum(columns.min(), -columns.max())
    is_distant = (distances > _MAX_STDS_FROM_ZERO * columns.std()) & (columns.max() > columns.min())
    if len(names := columns.columns[is_distant]):
        columns[names] -= columns[names].mean()
        diagnostics.record_warning(
            "covariates_centered",
            f"Centred global covariates that lie far from zero: {format_name_list(names)}.",
            item_count=len(names),
        )


def _list_variables(formulas: Sequence[CovariateFormula]) -> list[str]:
    return list(dict.fromkeys(name for formula in formulas for name in formula.variables))


def _is_declared_categorical(name: str, formulas: list[CovariateFormula]) -> bool:
    return any(name in formula.categorical for formula in formulas)


def _report_unknown_columns(
    missing_codes: MissingCodes, sheet: pd.DataFrame, diagnostics: Diagnostics
) -> None:
    for key in missing_codes if isinstance(missing_codes, Mapping) else ():
        if not any(matches_column_name(key, name) for name in sheet.columns):
            diagnostics.record_warning(
                "missing_codes_unknown_column",
                Parameter("missing_codes"),
                f" names {key!r}, which is not a column of the sheet.",
            )


def _find_batch_variables(
    cases: CompleteCases, fractions: pd.DataFrame | None, diagnostics: Diagnostics
) -> list[str]:
    """Return the numeric variables that are batch labels, unless a formula transforms them."""

    @cache
    def build_adjustment_columns() -> pd.DataFrame:
        fraction_columns = [] if fractions is None else [fractions.loc[cases.sheet.index]]
        return pd.concat([*fraction_columns, cases.columns()], axis=1)

    read_values = cache(lambda: read_random_sites(cases.matrix))
    batch_variables = []
    for name in _list_variables(cases.formulas):
        if any(name in formula.transformed for formula in cases.formulas):
            continue
        column = cases.sheet[name]
        if reason := explain_categorical(column, build_adjustment_columns, read_values):
            diagnostics.record_warning(
                "covariate_treated_as_categorical",
                f"Treated {name!r} as {column.nunique():,} categories, as C({name}), since ",
                reason,
                f". For one slope, write I({name}).",
            )
            batch_variables.append(name)
    return batch_variables
