"""Axes, colours, label escaping and point thinning, shared by all plots."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

# Okabe and Ito's palette, which colour-blind readers can distinguish.
_PALETTE = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#F0E442")
BLUE = _PALETTE[0]
RED = "#D7261E"
DARK_GRAY = "#667080"
LIGHT_GRAY = "#B4BCC8"
# The half-width of a 95% normal interval, in standard errors.
Z95 = 1.959964

_MAX_LABEL_LENGTH = 32
# About one cell for each pixel of a wide figure.
_THINNING_GRID_SHAPE = 1200, 400


def get_group_color(index: int) -> str:
    return _PALETTE[index % len(_PALETTE)]


def escape_label(name: object) -> str:
    """Return a user-supplied name as one short line that matplotlib does not parse as mathtext."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    text = text if len(text) <= _MAX_LABEL_LENGTH else f"{text[: _MAX_LABEL_LENGTH - 1]}…"
    return text.replace("$", r"\$")


def prepare_axes(ax: Axes | None, x_label: str, y_label: str, title: str = "") -> Axes:
    """Label and style `ax`, or the axes of a new pyplot figure if it is None."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    ax.set(xlabel=x_label, ylabel=y_label)
    # An explicit `y` skips matplotlib's slow automatic positioning of the title.
    ax.set_title(title, loc="left", y=1, fontsize="medium", fontweight="bold")
    ax.spines[["top", "right"]].set_visible(False)
    ax.locator_params(nbins=5)
    return ax


def add_legend(ax: Axes, handles: Sequence[Any], names: Sequence[object], **options: Any) -> None:
    options |= {"fontsize": "small", "title_fontsize": "small", "edgecolor": "none"}
    ax.legend(handles, list(map(escape_label, names)), handlelength=1.2, framealpha=0.7, **options)


def draw_thinned_points(
    ax: Axes, x: np.ndarray, y: np.ndarray, color: str, marker_size: float = 3
) -> None:
    """Draw one point for each occupied grid cell, which bounds the time for any number of sites."""
    is_finite = np.isfinite(x) & np.isfinite(y)
    x = x[is_finite]
    y = y[is_finite]
    if len(x) > _THINNING_GRID_SHAPE[0]:
        cell_indices = tuple(
            ((values - values.min()) / (np.ptp(values) or 1) * (cell_count - 1)).astype(np.int32)
            for values, cell_count in zip((x, y), _THINNING_GRID_SHAPE, strict=True)
        )
        point_by_cell = np.full(_THINNING_GRID_SHAPE, -1)
        point_by_cell[cell_indices] = np.arange(len(x))
        kept_points = point_by_cell[point_by_cell >= 0]
        x = x[kept_points]
        y = y[kept_points]
        marker_size = 2.5
    ax.plot(x, y, "o", color=color, markersize=marker_size, markeredgewidth=0, rasterized=True)
