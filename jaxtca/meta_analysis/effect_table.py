"""Read another study's table of site, effect, standard error and n as a summary of one tissue."""

import re

import numpy as np
import pandas as pd
from scipy.special import stdtr

from jaxtca.data.aliases import PathLike
from jaxtca.data.fraction_table import WHOLE_TISSUE
from jaxtca.errors import InputError
from jaxtca.io.detect.cell_values import parse_numbers
from jaxtca.io.detect.header import canonicalize_column_name
from jaxtca.io.detect.table_index import set_id_index
from jaxtca.io.table_reader import read_table
from jaxtca.messages import format_name_list
from jaxtca.stats.genomic_inflation import compute_genomic_inflation
from jaxtca.study.summary import (
    EXPECTED_PATH_ADVICE,
    MULTIMODAL_COLUMN,
    PhenotypeCoding,
    StudySummary,
    SummaryHeader,
    wrap_summary_columns,
)

# Canonical names, as R's `lm`, broom, limma, CpGassoc, METAL and the EWAS Catalog write them.
_COLUMN_ALIASES = {
    "effect": (
        *("effectbulk", "effectsize", "beta", "b", "estimate", "coef", "coefficient", "logfc"),
    ),
    "se": ("sebulk", "stderr", "stderror", "standarderror", "sebeta", "betase", "coefse"),
    "n": ("samples", "samplesize", "totalsamplesize", "nsamples", "nobs", "ntotal", "totaln"),
}
# Only the tables of `associate`, `ewas` and `meta` have these, as does a damaged summary.
_OWN_COLUMNS = ("p_differ", "cov_1_1")
# The intercept and the phenotype. A table does not state its number of covariates.
_COEFFICIENT_COUNT = 2
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)[,.'’\s](?=\d{3}\b)")


def open_effect_table(source: pd.DataFrame | PathLike, cohort: str) -> StudySummary:
    """Convert the table of the cohort named `cohort`. Its p-values are those of Student's t.

    A row is not pooled if it has a missing value, or a standard error of 0.

    Raises:
        InputError: If the table lacks a column, has invalid values, or is a result of jaxtca.
    """
    table = set_id_index(source, None) if isinstance(source, pd.DataFrame) else read_table(source)
    if table.columns.isin(_OWN_COLUMNS).any():
        raise InputError(
            f"The cohort {cohort!r} is a table of jaxtca, but not a summary. {EXPECTED_PATH_ADVICE}"
        )
    effects, se, counts = (_read_numbers(table, name, cohort) for name in _COLUMN_ALIASES)
    if isinstance(table.index, pd.RangeIndex):
        raise InputError(f"The table of {cohort!r} has no column of site IDs. Name it 'site'.")
    violations = {
        "se is negative": se < 0,
        "n is not a whole number": np.modf(counts)[0] > 0,
        "n is less than 3": counts <= _COEFFICIENT_COUNT,
    }
    for description, is_invalid in violations.items():
        if is_invalid.any():
            sites = format_name_list(table.index[is_invalid], 3)
            raise InputError(f"In the table of {cohort!r}, {description} at {sites}.")
    is_tested = np.isfinite(effects + se + counts) & (se > 0)
    if not is_tested.any():
        raise InputError(f"No row of the table of {cohort!r} has an effect, a positive se and n.")

    se = np.where(is_tested, se, np.nan)
    p_values = 2 * stdtr(counts - _COEFFICIENT_COUNT, -np.abs(effects / se))
    sample_count = int(counts[is_tested].max())
    header = SummaryHeader(
        coding=PhenotypeCoding("phenotype", None, ["phenotype"]),
        cell_types=[WHOLE_TISSUE],
        sample_count=sample_count,
        residual_df=float(counts[is_tested].max() - _COEFFICIENT_COUNT),
        bounded=True,
        adjusted_for=[],
        inflation=compute_genomic_inflation(p_values[is_tested]),
        design_effect=1.0,
        cell_type_correlation=[[1.0]],
        fraction_effects=[[np.nan]],
        fraction_errors=[[np.nan]],
        is_external=True,
    )
    columns = {
        "status": np.where(is_tested, "ok", "too_few_samples"),
        "n": np.where(is_tested, counts, 0),
        "effect_bulk": effects,
        "se_bulk": se,
        "p_bulk": p_values,
        "p_differ": np.nan,
        MULTIMODAL_COLUMN: False,
        header.effect_columns[0]: effects,
        header.covariance_columns[0]: se**2,
    }
    return wrap_summary_columns(header, pd.DataFrame(columns, table.index.rename("site")))


def _read_numbers(table: pd.DataFrame, name: str, cohort: str) -> np.ndarray:
    """Read the column called `name`, or else the only one that has an alias of it."""
    keys = table.columns.map(canonicalize_column_name)
    labels = table.columns[keys.isin([name] if name in keys else _COLUMN_ALIASES[name])]
    if labels.empty:
        raise InputError(
            f"The table of {cohort!r} has no column {name!r}: it has "
            f"{format_name_list(table.columns, 10)}. Another study's table needs 'site', 'effect', "
            f"'se' and 'n'. Otherwise: {EXPECTED_PATH_ADVICE}"
        )
    if len(labels) > 1:
        raise InputError(
            f"In the table of {cohort!r}, any of {format_name_list(labels)} could be {name!r}. "
            "Give only the intended column that name."
        )
    column = table[labels[0]]
    if pd.api.types.is_numeric_dtype(column):
        return column.to_numpy(float, na_value=np.nan)
    if name == "n":  # a count has no decimal mark, so its separators are unambiguous
        column = column.astype(str).str.replace(_THOUSANDS_SEPARATOR, "", regex=True)
    values, is_non_numeric = parse_numbers(column)
    if is_non_numeric.any():
        raise InputError(
            f"In the table of {cohort!r}, {labels[0]!r} has values that are not numbers: "
            f"{format_name_list(column[is_non_numeric], 3)}."
        )
    return values
