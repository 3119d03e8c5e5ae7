"""Look up the columns of a result table that plots and reports show."""

from collections.abc import Sequence
from typing import NamedTuple

import pandas as pd

from jaxtca.association.effect_columns import append_level_suffixes, get_effect_columns


class EffectColumnNames(NamedTuple):
    """The columns of one effect.

    Attributes:
        estimate: The column of the estimate.
        se: The column of its standard error.
        label: The cell type or "bulk", followed by `level_suffix`.
        level_suffix: `[level]` if the phenotype has several effects, and otherwise empty.
    """

    estimate: str
    se: str
    label: str
    level_suffix: str


def list_effects(
    term: str, levels: Sequence[str], is_posterior: bool = False
) -> list[EffectColumnNames]:
    """Return the columns of the effect of each of `levels` in `term`, a cell type or "bulk".

    With `is_posterior`, they are those of a cell type's posterior mean and standard deviation.
    """
    return list(
        map(
            EffectColumnNames,
            get_effect_columns("posterior_effect" if is_posterior else "effect", term, levels),
            get_effect_columns("posterior_sd" if is_posterior else "se", term, levels),
            append_level_suffixes(term, levels),
            append_level_suffixes("", levels),
        )
    )


def select_largest_effect(
    row: pd.Series, term: str, levels: Sequence[str], is_posterior: bool = False
) -> EffectColumnNames:
    """Return the columns of the level whose effect in `term` has the largest absolute value."""
    effects = list_effects(term, levels, is_posterior)
    return max(effects, key=lambda effect: abs(row[effect.estimate]))


def format_estimate(estimate: float, se: float) -> str:
    return f"{estimate:+#.3g} ± {se:#.2g}"


def format_largest_effect(
    row: pd.Series, term: str, levels: Sequence[str], is_posterior: bool = False
) -> str:
    """Format the effect in `term` with its standard error. Of several levels, name the largest."""
    columns = select_largest_effect(row, term, levels, is_posterior)
    estimate = format_estimate(row[columns.estimate], row[columns.se])
    return f"{estimate} {columns.level_suffix}".strip()


def infer_levels(table: pd.DataFrame, term: str) -> list[str]:
    """Return the `levels` of a plain table, which unlike a result object does not record them.

    `plot.volcano` and `plot.region` need this for tables read from files. A phenotype with one
    effect has no level in its column names, so its level is returned as "".
    """
    (column_stem,) = get_effect_columns("effect", term, [""])
    if column_stem in table:
        return [""]
    prefix = f"{column_stem}["
    return [name[len(prefix) : -1] for name in map(str, table.columns) if name.startswith(prefix)]


def has_positions(table: pd.DataFrame) -> bool:
    """Return whether any site of `table` has a genomic position."""
    return {"chromosome", "position"} <= set(table.columns) and table["position"].notna().any()
