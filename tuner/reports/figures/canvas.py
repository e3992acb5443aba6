"""What all figures share: style, panel grid, legend and rendering."""

import io
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from tuner.core.run import Run
from tuner.reports.analysis.method import Method
from tuner.reports.figures.fonts import escape_missing_characters

# Okabe and Ito's palette, which is distinguishable with color blindness.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#D55E00", "#56B4E9", "#000000", "#F0E442")
BLUE, ORANGE, GREEN, _, RED = COLORS[:5]
GRAY = "#8a8a8a"
LINE_STYLES = ("-", "--", ":", "-.", (0, (6, 1, 1, 1, 1, 1)), (0, (8, 3)))
STYLE: dict[Any, Any] = {
    "font.size": 8.5,
    "axes.titlesize": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "legend.frameon": False,
    # Dollar signs in a user's name do not start math mode.
    "text.parse_math": False,
    "pdf.fonttype": 42,
}
LEGEND_ROW_INCHES = 0.18
DPI = 170
CSS_PIXELS_PER_INCH = 110


class Tooltip(NamedTuple):
    """Text for the page to show at a point in data coordinates. `diameter` is in points."""

    axes: Axes
    x: float
    y: float
    diameter: float
    lines: Sequence[str]
    run: Run


class Hotspot(NamedTuple):
    """A tooltip's center and width, in percent of the image's size, from its top left corner."""

    left: float
    top: float
    width: float
    lines: Sequence[str]
    run: Run


@dataclass(frozen=True)
class RenderedFigure:
    name: str
    title: str
    caption: str
    runs: Sequence[Run]
    # In CSS pixels, so that text has the same size in every figure.
    width: int
    png: bytes
    pdf: bytes
    hotspots: Sequence[Hotspot]


def render_figure(
    figure: Figure,
    name: str,
    title: str,
    caption: str,
    runs: Sequence[Run],
    tooltips: Sequence[Tooltip] = (),
) -> RenderedFigure:
    _add_legend(figure)
    # Layout is the slowest step. Left to `savefig`, it would run for each file, with an extra draw.
    figure.set_dpi(DPI)
    if layout_engine := figure.get_layout_engine():
        layout_engine.execute(figure)
    figure.set_layout_engine(None)
    png, pdf = io.BytesIO(), io.BytesIO()
    figure.savefig(png, format="png", dpi=DPI, pil_kwargs={"compress_level": 3})
    figure.savefig(pdf, format="pdf", dpi=DPI, metadata={"CreationDate": None})
    width = round(CSS_PIXELS_PER_INCH * figure.get_figwidth())
    hotspots = [_locate_tooltip(figure, tooltip) for tooltip in tooltips]
    return RenderedFigure(
        name, title, caption, runs, width, png.getvalue(), pdf.getvalue(), hotspots
    )


def create_panels(
    row_count: int, column_count: int, width: float = 2.5, height: float = 2.0, **sharing: Any
) -> tuple[Figure, np.ndarray]:
    """`width` and `height` are one panel's, in inches. `sharing` is passed to `subplots`."""
    size = max(5.0, width * column_count + 0.4), height * row_count + 0.7
    figure = Figure(size, layout="constrained")
    return figure, figure.subplots(row_count, column_count, squeeze=False, **sharing)


def get_color(index: int) -> str:
    return COLORS[index % len(COLORS)]


def get_line_style(index: int) -> dict[str, Any]:
    """Lines that share a color differ in their dashes."""
    line_style = LINE_STYLES[index // len(COLORS) % len(LINE_STYLES)]
    return {"color": get_color(index), "linestyle": line_style}


def format_legend_label(text: str) -> str:
    """Prefix a space, since Matplotlib hides a label that starts with an underscore."""
    return f" {escape_missing_characters(text)}"


def format_method_title(method: Method) -> str:
    title = escape_missing_characters(method.title)
    return f"{title} ‡" if method.is_below_floor else title


def format_panel_title(method: Method) -> str:
    """Like `format_method_title`, with a line for each changed parameter."""
    name, separator, variation = format_method_title(method).partition(" (")
    if not method.variation:
        return name + separator + variation
    return f"{name}\n(" + variation.replace(" ", "\n")


def _locate_tooltip(figure: Figure, tooltip: Tooltip) -> Hotspot:
    x, y = 100 * tooltip.axes.transData.transform((tooltip.x, tooltip.y)) / figure.bbox.size
    width = 100 * tooltip.diameter / (72 * figure.get_figwidth())
    return Hotspot(x, 100 - y, width, tooltip.lines, tooltip.run)


def _add_legend(figure: Figure) -> None:
    """Add one legend for all panels, below them."""
    entries = {
        label.removeprefix(" "): artist
        for axes in figure.axes
        for artist, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    if not entries:
        return
    entry_inches = 0.55 + 0.06 * max(map(len, entries))
    column_count = int(np.clip(figure.get_figwidth() // entry_inches, 1, len(entries)))
    # The figure grows with the legend's rows, so that the panels keep their size.
    row_count = math.ceil(len(entries) / column_count)
    figure.set_figheight(figure.get_figheight() + LEGEND_ROW_INCHES * (row_count - 1))
    figure.legend(entries.values(), list(entries), loc="outside lower center", ncols=column_count)
