"""Plots of the cell types in which the effects lie."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from jaxtca.cell_type_calls.findings import Findings
from jaxtca.errors import InputError
from jaxtca.plot.result_columns import format_largest_effect
from jaxtca.plot.style import BLUE, DARK_GRAY, LIGHT_GRAY, RED, escape_label, prepare_axes


def patterns(study: Findings, *, ax: Axes | None = None) -> Axes:
    """Plot each cell-type pattern's proportion of the true hits, with its 95% interval.

    A red line marks the pattern's proportion under the prior alone.

    Args:
        study: The result of `ewas`, `meta` or `meqtl`.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `study` is not such a result.

    Example:
        >>> ax = jaxtca.plot.patterns(study)
    """
    _validate_findings(study)
    return draw_patterns(study.patterns, ax)


def draw_patterns(table: pd.DataFrame, ax: Axes | None) -> Axes:
    """Draw the plot of `patterns`, for any rows of `Findings.patterns`."""
    ax = prepare_axes(ax, "Proportion of the hits", "")
    y = np.arange(len(table))
    ax.barh(y, table["share"], height=0.6, color=BLUE, alpha=0.55)
    ax.hlines(y, table["low"], table["high"], color=DARK_GRAY, linewidth=1.5)
    if "prior" in table:
        ax.vlines(table["prior"], y - 0.4, y + 0.4, color=RED, linewidth=1.5)
    ax.set_yticks(y, list(map(escape_label, table.index)))
    ax.set(xlim=(0, 1), ylim=(len(table) - 0.5, -0.5))
    ax.xaxis.set_major_formatter("{x:.0%}")
    return ax


def calls(study: Findings, site: str, *, ax: Axes | None = None) -> Axes:
    """Plot one site's probability of an effect in each cell type.

    Called types are red, and are labelled with their posterior effect ± its standard deviation.

    Args:
        study: The result of `ewas`, `meta` or `meqtl`.
        site: The site's ID.
        ax: The axes to draw on. By default, those of a new figure.

    Returns:
        The axes.

    Raises:
        InputError: If `study` is not such a result, or lacks the site.

    Example:
        >>> ax = jaxtca.plot.calls(study, study.table["p_any"].idxmin())
    """
    _validate_findings(study)
    if site not in study.table.index:
        raise InputError(f"The site {site!r} is not in the study.")
    row = study.table.loc[site]
    cell_types = study.cell_types
    ax = prepare_axes(ax, "Probability of an effect", "", escape_label(site))
    y = np.arange(len(cell_types))
    colors = [RED if row[f"called_{name}"] else LIGHT_GRAY for name in cell_types]
    ax.barh(y, [row[f"prob_{name}"] for name in cell_types], height=0.8, color=colors)
    font_size = "medium" if len(cell_types) <= 10 else "x-small"
    for index, name in enumerate(cell_types):
        if row[f"called_{name}"]:
            effect = format_largest_effect(row, name, study.levels, is_posterior=True)
            label_size = "small" if len(cell_types) <= 7 else "xx-small"
            ax.text(
                0.02,
                index,
                escape_label(effect),
                color="white",
                fontsize=label_size,
                va="center_baseline",
            )
    ax.set_yticks(y, list(map(escape_label, cell_types)), fontsize=font_size)
    ax.set(xlim=(0, 1), ylim=(len(cell_types) - 0.5, -0.5))
    return ax


def _validate_findings(study: object) -> None:
    if not isinstance(study, Findings):
        raise InputError(
            f"study must come from ewas, meta or meqtl, not be a {type(study).__name__}."
        )
