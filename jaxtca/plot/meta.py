"""Forest plots of a meta-analysis."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxtca.association.effect_columns import BULK_TERM
from jaxtca.errors import InputError
from jaxtca.messages import format_name_list
from jaxtca.meta_analysis.result import MetaAnalysisResult
from jaxtca.plot.result_columns import EffectColumnNames, list_effects, select_largest_effect
from jaxtca.plot.style import BLUE, LIGHT_GRAY, RED, Z95, escape_label, prepare_axes


def forest(
    result: MetaAnalysisResult, site: str, effect: str = "bulk", *, ax: Axes | None = None
) -> Axes:
    """Plot each cohort's effect at a site and the pooled effect, with 95% intervals.

    Args:
        result: The result of `meta`.
        site: The site's ID.
        effect: "bulk" or a cell type. Of several levels, the one with the largest pooled effect is
            drawn, unless one is named, as in "bulk[severe]".
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `result` is not from `meta`, or has no such site or effect.

    Example:
        >>> pooled = jaxtca.meta(["cohort_a", "cohort_b"])  # doctest: +SKIP
        >>> ax = jaxtca.plot.forest(pooled, pooled.hits().index[0])  # doctest: +SKIP
    """
    if not isinstance(result, MetaAnalysisResult):
        raise InputError(f"result must come from jaxtca.meta, not be a {type(result).__name__}.")
    terms = [BULK_TERM, *result.cell_types]
    columns_by_label = {
        columns.label: columns for term in terms for columns in list_effects(term, result.levels)
    }
    if effect not in terms and effect not in columns_by_label:
        raise InputError(f"There is no effect {effect!r}. Use {format_name_list(terms, 20)}.")
    cohort_rows = result.by_cohort([site]).droplevel("site")
    pooled_row = result.table.loc[site]
    columns = columns_by_label.get(effect) or select_largest_effect(
        pooled_row, effect, result.levels
    )
    return draw_forest(cohort_rows, pooled_row, columns, ax)


def draw_forest(
    cohort_rows: pd.DataFrame, pooled_row: pd.Series, columns: EffectColumnNames, ax: Axes | None
) -> Axes:
    """Draw `forest` from a site's rows of `by_cohort` and its row of the pooled table."""
    x_label = f"Effect: {escape_label(columns.label)}"
    ax = prepare_axes(ax, x_label, "", escape_label(pooled_row.name))
    ax.axvline(0, color=LIGHT_GRAY, linewidth=0.8, zorder=0)
    cohort_count = len(cohort_rows)
    y = np.arange(cohort_count)
    estimates = cohort_rows[columns.estimate]
    se = cohort_rows[columns.se].to_numpy(float)
    ax.errorbar(estimates, y, xerr=Z95 * se, fmt="none", color=BLUE, linewidth=1)
    relative_weights = se**-2 / np.nanmax(se**-2, initial=np.finfo(float).tiny)
    ax.scatter(estimates, y, s=8 + 40 * relative_weights, marker="s", color=BLUE)

    half_width = Z95 * pooled_row[columns.se]
    diamond_x = pooled_row[columns.estimate] + half_width * np.array([-1, 0, 1, 0])
    diamond_y = cohort_count + np.array([0, 0.3, 0, -0.3])
    ax.fill(diamond_x, diamond_y, color=RED)
    tick_labels = [*map(escape_label, cohort_rows.index), "Pooled"]
    ax.set_yticks(range(cohort_count + 1), tick_labels, fontsize="small")
    ax.set_ylim(cohort_count + 0.7, -0.7)
    ax.locator_params("x", nbins=4)
    return ax
