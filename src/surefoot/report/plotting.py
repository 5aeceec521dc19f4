"""Defines the Matplotlib style, panel layouts and tick formats that all figures share."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

INK = "#1d2733"  # The color of text.
DARK_GRAY = "#66727f"
GRAY = "#9aa5b1"
LIGHT_GRAY = "#e4e8ec"
BLUE = "#2b6cb0"
ORANGE = "#dd7a1e"
TEAL = "#1f8a80"
RED = "#c53d3d"
PURPLE = "#7b5cb8"
PALETTE = (BLUE, ORANGE, TEAL, PURPLE, RED, GRAY)

FIGURE_WIDTH = 10.0  # In inches. A figure spans the page.
RIGHT_MARGIN = 0.2  # In inches, for the last tick label of the last panel.
MAX_LAYER_NAME_LENGTH = 16

_STYLE: Any = {
    "svg.fonttype": "none",  # Write text elements, so that they use the page's font.
    "text.parse_math": False,  # A label such as "$5 to $10" is not a formula.
    "font.size": 9.5,
    "text.color": INK,
    "axes.titlesize": 10,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "axes.titley": 1.0,  # Automatic placement measures every label of the panel, which is slow.
    "axes.labelcolor": DARK_GRAY,
    "axes.edgecolor": GRAY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.prop_cycle": f"cycler(color={list(PALETTE)})",
    "grid.color": LIGHT_GRAY,
    "xtick.color": DARK_GRAY,
    "ytick.color": DARK_GRAY,
    "legend.frameon": False,
    "lines.linewidth": 1.7,
}


@contextmanager
def use_plot_style() -> Iterator[None]:
    """Apply the report's style. Figures must be both created and saved inside this context."""
    with matplotlib.rc_context(_STYLE):
        yield


def create_panels(
    column_count: int, height: float = 3.1, row_count: int = 1, **options: Any
) -> tuple[Figure, Any]:
    """Create a grid of panels whose margins are fitted to their labels.

    Fitting the margins takes three times as long as drawing. Use `create_fixed_panels` if the
    size of the labels is known.

    Args:
        column_count: The number of panels per row.
        height: The figure's height in inches.
        row_count: The number of rows of panels.
        **options: Passed to `Figure.subplots`.

    Returns:
        The figure and a flat array of its axes.
    """
    figure = Figure((FIGURE_WIDTH, height), layout="constrained")
    panels = figure.subplots(row_count, column_count, squeeze=False, **options)
    return figure, panels.ravel()


def create_fixed_panels(
    column_count: int,
    height: float,
    row_count: int = 1,
    left: float = 0.7,
    top: float = 0.3,
    bottom: float = 0.5,
    **options: Any,
) -> tuple[Figure, Any]:
    """Create a grid of panels with fixed margins.

    Args:
        column_count: The number of panels per row.
        height: The figure's height in inches.
        row_count: The number of rows of panels.
        left: Each panel's left margin in inches.
        top: Each panel's top margin in inches.
        bottom: Each panel's bottom margin in inches.
        **options: Passed to `Figure.subplots`.

    Returns:
        The figure and a flat array of its axes.
    """
    cell_width = (FIGURE_WIDTH - RIGHT_MARGIN) / column_count
    cell_height = height / row_count
    left = min(left, cell_width / 2)  # With a panel per layer, a deep network has narrow cells.
    grid = {
        "left": left / FIGURE_WIDTH,
        "right": 1 - RIGHT_MARGIN / FIGURE_WIDTH,
        "bottom": bottom / height,
        "top": 1 - top / height,
        "wspace": left / (cell_width - left),
        "hspace": (top + bottom) / (cell_height - top - bottom),
    }
    figure = Figure((FIGURE_WIDTH, height))
    panels = figure.subplots(row_count, column_count, squeeze=False, gridspec_kw=grid, **options)
    return figure, panels.ravel()


def set_percent_format(axis: Axis) -> None:
    """Label the ticks as percentages.

    Args:
        axis: An axis whose values are fractions.
    """
    axis.set_major_formatter(FuncFormatter(lambda fraction, _: f"{round(100 * fraction, 6):g}%"))


def set_decimal_format(axis: Axis) -> None:
    """Label the ticks in full, without a common factor or offset that is easy to overlook.

    Args:
        axis: A linear axis.
    """
    axis.set_major_locator(MaxNLocator(6))
    # Adding 0 turns -0.0 into 0.0.
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value + 0:,.10g}"))


def set_compact_format(axis: Axis) -> None:
    """Label the ticks with SI prefixes from 10,000 upward: 0.5, 1500, 25k, 1.5M.

    Args:
        axis: An axis with little space for its tick labels.
    """
    format_with_prefix = EngFormatter(sep="")
    axis.set_major_formatter(
        lambda value, _: format_with_prefix(value) if abs(value) >= 1e4 else f"{value:g}"
    )


def set_log_scale(axis: Axis) -> None:
    """Use a logarithmic scale whose ticks are labeled as decimal numbers.

    Args:
        axis: An axis whose data is already plotted, since its range sets the tick density.
    """
    axis.axes.set(**{f"{axis.axis_name}scale": "log"})  # type: ignore[attr-defined]
    lower, upper = axis.get_view_interval()
    multiples: tuple[float, ...]  # The ticks in each decade: fewer if the range is wider.
    if upper > 300 * lower:
        multiples = (1,)
    elif upper > 5 * lower:
        multiples = (1, 2, 5)
    else:
        multiples = (1, 1.5, 2, 3, 4, 5, 7)
    axis.set_major_locator(LogLocator(subs=multiples))
    set_compact_format(axis)
    axis.set_minor_formatter(NullFormatter())


def to_svg(figure: Figure) -> str:
    """Render a figure for embedding in HTML.

    Args:
        figure: The figure to render.

    Returns:
        The `<svg>` element, without the XML prolog and metadata.
    """
    buffer = io.StringIO()
    empty_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
    figure.savefig(buffer, format="svg", metadata=empty_metadata)
    document = buffer.getvalue()
    return document[document.index("<svg") :]


def truncate_layer_name(name: str) -> str:
    """Shorten a layer's name for a panel title.

    Args:
        name: The layer's qualified name.

    Returns:
        The name, or the end of a long one, since adjacent layers differ in their suffixes.
    """
    if len(name) <= MAX_LAYER_NAME_LENGTH:
        return name
    return f"…{name[-(MAX_LAYER_NAME_LENGTH - 1) :]}"
