"""The plot of a region's site effects."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxtca.association.effect_columns import BULK_TERM
from jaxtca.errors import InputError
from jaxtca.plot.result_columns import has_positions, infer_levels, select_largest_effect
from jaxtca.plot.style import DARK_GRAY, LIGHT_GRAY, RED, Z95, escape_label, prepare_axes

_FLANK_BP = 1000


def region(table: pd.DataFrame, row: pd.Series, *, ax: Axes | None = None) -> Axes:
    """Plot the bulk effects of a region's sites and their neighbours, with 95% intervals.

    The band is the 95% interval of the region's own effect.

    Args:
        table: The study's table, with positions.
        row: One row of the result of `regions`. Of several levels, its largest effect is drawn.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `table` has no positions, or `row` is not a region.

    Example:
        >>> regions = jaxtca.regions(study, site_table=site_table)
        >>> for _, row in regions.head(1).iterrows():
        ...     ax = jaxtca.plot.region(study.table.join(site_table), row)
    """
    if not (isinstance(table, pd.DataFrame) and has_positions(table)):
        raise InputError("table must be study.table, with the columns chromosome and position.")
    if not (isinstance(row, pd.Series) and "sites" in row):
        raise InputError("row must be one row from jaxtca.regions, such as regions.iloc[0].")
    columns = select_largest_effect(row, BULK_TERM, infer_levels(table, BULK_TERM))
    start, end = row["start"], row["end"]
    positions = table["position"].to_numpy(float, na_value=np.nan)
    is_nearby = (positions >= start - _FLANK_BP) & (positions <= end + _FLANK_BP)
    sites = table.loc[is_nearby, ["chromosome", "position", columns.estimate, columns.se]]
    sites = sites[sites["chromosome"].astype(str) == row["chromosome"]]

    y_label = f"Effect: {escape_label(columns.label)}"
    ax = prepare_axes(ax, "Base pairs from the start", y_label, escape_label(row.name))
    ax.axhline(0, color=LIGHT_GRAY, linewidth=0.8, zorder=0)
    lower, upper = row[columns.estimate] + Z95 * row[columns.se] * np.array([-1, 1])
    ax.fill_between([0, end - start], lower, upper, color=RED, alpha=0.15, linewidth=0)
    is_inside = sites["position"].between(start, end).to_numpy(bool)
    for subset, color in ((sites[~is_inside], DARK_GRAY), (sites[is_inside], RED)):
        ax.errorbar(
            subset["position"].to_numpy(float) - start,
            subset[columns.estimate].to_numpy(float),
            Z95 * subset[columns.se].to_numpy(float),
            fmt="o",
            color=color,
            markersize=3.5,
            linewidth=0.8,
        )
    return ax
