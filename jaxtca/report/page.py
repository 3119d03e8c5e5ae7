"""The sections and figures of a report, and their rendering as one HTML file."""

import base64
import io
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.resources import files
from typing import Any

import jinja2
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from jaxtca.io.write.atomic import write_atomically
from jaxtca.plot.style import escape_label

# In inches. Fixed margins render in half the time that a layout engine takes.
_COLUMN_WIDTH = 3.9
_DEFAULT_HEIGHT = 3.0
_DEFAULT_LEFT_MARGIN = 0.72
_RIGHT_MARGIN = 0.2
_BOTTOM_MARGIN = 0.55
_TOP_MARGIN = 0.32
_DPI = 130


@dataclass(frozen=True)
class ReportFigure:
    """A rendered figure. `column_span` is the number of the page's three columns that it takes."""

    png_base64: str
    alt_text: str
    column_span: int
    caption: str


@dataclass(frozen=True)
class ReportSection:
    """One section of a report. All text is plain, and the template escapes it.

    Attributes:
        facts: The entries of a definition list.
        table: Formatted cells. The index is shown as the first column.
        items: The entries of a bulleted list.
    """

    title: str
    text: str = ""
    facts: Mapping[str, str] = field(default_factory=dict)
    table: pd.DataFrame | None = None
    items: Sequence[str] = ()
    figures: Sequence[ReportFigure] = ()


def render_figure(
    draw: Callable[..., Any],
    *arguments: Any,
    alt_text: str,
    caption: str = "",
    column_span: int = 1,
    height: float = _DEFAULT_HEIGHT,
    left_margin: float = _DEFAULT_LEFT_MARGIN,
) -> ReportFigure:
    """Render `draw(*arguments, ax=ax)` as a PNG, on a figure that is not registered with pyplot."""
    width = _COLUMN_WIDTH * column_span
    figure = Figure((width, height), _DPI, facecolor="white")
    figure.set_layout_engine("none")
    axes_rectangle = (
        left_margin / width,
        _BOTTOM_MARGIN / height,
        1 - (left_margin + _RIGHT_MARGIN) / width,
        1 - (_BOTTOM_MARGIN + _TOP_MARGIN) / height,
    )
    draw(*arguments, ax=figure.add_axes(axes_rectangle))
    png = io.BytesIO()
    with warnings.catch_warnings():
        # A name in a script that matplotlib's font lacks still appears in the page's text.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        FigureCanvasAgg(figure).print_png(png, pil_kwargs={"compress_level": 3})
    return ReportFigure(base64.b64encode(png.getvalue()).decode(), alt_text, column_span, caption)


def compute_left_margin(tick_labels: Iterable[object]) -> float:
    """Return the margin, in inches, that these labels of the y axis need."""
    return 0.35 + 0.085 * max(len(escape_label(label)) for label in tick_labels)


def write_page(
    path: str | os.PathLike[str],
    *,
    overwrite: bool,
    title: str,
    summary: str,
    sections: Sequence[ReportSection | None],
    provenance: Mapping[str, Any],
) -> None:
    """Render the template `page.html`, without the sections that are None, to `path`."""
    source = files("jaxtca.report").joinpath("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page = template.render(
        title=title,
        summary=summary,
        sections=list(filter(None, sections)),
        versions=provenance["versions"],
    )
    with write_atomically(path, overwrite) as temporary_path:
        temporary_path.write_text(page, "utf-8", errors="replace")
