"""Validate and normalise the user's table of cell fractions."""

import numpy as np
import pandas as pd

from jaxtca.data.aliases import CellTypes
from jaxtca.data.cell_type_columns import find_statistic_columns, find_summing_columns
from jaxtca.data.lookup import resolve_cell_types
from jaxtca.data.sample_sheet.variables import find_complete_rows, is_missing
from jaxtca.diagnostics import Diagnostics
from jaxtca.errors import InputError
from jaxtca.messages import format_name_list

# The one cell type of a cohort whose fractions are not known.
WHOLE_TISSUE = "tissue"

MAX_CELL_TYPES = 64
# Estimated fractions deviate by rounding and by a poor fit. A larger deviation means that a type is
# missing, or that a column is not a cell type.
_MIN_FRACTION = -0.01
_SUM_RANGE = (0.7, 1.3)
_SUM_TOLERANCE = 1e-4


def clean_fractions(
    table: pd.DataFrame, merge: CellTypes | None, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Return non-negative rows that sum to 1, for the samples that have all fractions."""
    fractions = _select_cell_type_columns(table, merge or {}, diagnostics)
    fractions = fractions[find_complete_rows(fractions, "fractions", diagnostics)]
    _validate_sums(fractions, diagnostics)
    fractions = merge_fraction_columns(fractions.clip(lower=0), merge or {})
    type_count = fractions.shape[1]
    if type_count > MAX_CELL_TYPES:
        raise InputError(f"There are {type_count} cell types; the limit is {MAX_CELL_TYPES}.")
    return fractions.div(fractions.sum(axis=1), axis=0).rename_axis(columns="cell_type")


def _select_cell_type_columns(
    table: pd.DataFrame, merge: CellTypes, diagnostics: Diagnostics
) -> pd.DataFrame:
    """Return the columns that are cell types, as floats."""
    numbers = table.apply(pd.to_numeric, errors="coerce").astype(float)
    is_type = numbers.notna().any().to_numpy() & ~find_statistic_columns(table.columns)
    is_type[is_type] = find_summing_columns(numbers.loc[:, is_type])
    if not is_type.all():
        # The sums cannot tell an absent cell type from a count of zero, among other statistics.
        merged_types = [np.atleast_1d(names) for names in merge.values()]
        is_merged = table.columns.isin(np.concatenate([[], *merged_types]))
        is_type &= numbers.fillna(0).to_numpy().any(axis=0) | is_merged
    if not is_type.any():
        raise InputError(
            f"No column of the fractions holds fractions: {format_name_list(table.columns)}."
        )
    if not is_type.all():
        diagnostics.record_warning(
            "non_cell_type_columns",
            "Excluded columns of the fractions that are not cell types: "
            f"{format_name_list(table.columns[~is_type], 12)}.",
            item_count=int(np.count_nonzero(~is_type)),
        )
    for name in table.columns[is_type]:
        if len(text := table[name][numbers[name].isna() & ~is_missing(table[name])]):
            raise InputError(
                f"The fractions' column {name!r} holds text: {format_name_list(text.unique())}."
            )
    return numbers.loc[:, is_type]


def _validate_sums(fractions: pd.DataFrame, diagnostics: Diagnostics) -> None:
    """Reject values that are not fractions or percentages, and record the corrections."""
    sums = fractions.sum(axis=1)
    total = 100.0 if sums.median() > 10 else 1.0
    if len(invalid := sums.index[fractions.min(axis=1) < _MIN_FRACTION * total]):
        lowest = fractions.min(axis=None)
        raise InputError(
            f"Fractions cannot be negative, but reach {lowest:.3g}: see "
            f"{format_name_list(invalid)}."
        )
    if len(invalid := sums[~(sums / total).between(*_SUM_RANGE)]):
        raise InputError(
            "Each sample's fractions must sum to about 1 (or 100), but those of "
            f"{format_name_list(invalid.index)} sum to {invalid.min():.3g} to {invalid.max():.3g} "
            f"over {format_name_list(fractions.columns, 12)}."
        )
    if negative_count := int(np.count_nonzero(fractions < 0)):
        diagnostics.record_warning(
            "negative_fractions",
            f"Set {negative_count:,} slightly negative fractions to 0.",
            item_count=negative_count,
        )
    if (sums - 1).abs().max() > _SUM_TOLERANCE:
        diagnostics.record_warning(
            "rescaled_fractions",
            f"Rescaled fractions that summed to {sums.min():.4g}–{sums.max():.4g}, to 1.",
        )


def merge_fraction_columns(fractions: pd.DataFrame, merge: CellTypes) -> pd.DataFrame:
    """Replace each group of cell types in `merge` by the sum of its fractions."""
    for name, merged_types in merge.items():
        merged_types = resolve_cell_types(merged_types, fractions.columns)
        if name in fractions.columns.difference(merged_types):
            raise InputError(
                f"Cannot merge {format_name_list(merged_types)} into {name!r}: that type exists."
            )
        total = fractions[merged_types].sum(axis=1)
        fractions = fractions.drop(columns=merged_types)
        fractions[name] = total
    return fractions
