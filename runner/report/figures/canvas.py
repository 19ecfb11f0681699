"""The style and layout of every figure. This is the only module that imports matplotlib."""

import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, FuncFormatter, LogLocator, MaxNLocator, NullFormatter

from runner.report.styles import get_display_name
from runner.system.files import atomic_write

__all__ = ["Axes"]

PANEL_SIZE = (5.2, 3.3)  # in inches. A figure.figsize in the user's style replaces it, and scales other sizes alike
FONT_SIZE = 9

# Each applies unless the user's style has changed that key.
_DEFAULT_STYLE: dict[Any, Any] = {
    "font.size": FONT_SIZE,
    "axes.titlesize": "medium",
    "figure.titlesize": "large",
    "legend.fontsize": "small",
    "legend.frameon": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8e8e8",
    "grid.linewidth": 0.6,
    "lines.linewidth": 1.4,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # publishers refuse Type 3 fonts
}
# A name with dollar signs must stay text.
_REQUIRED_STYLE: dict[Any, Any] = {"text.parse_math": False, "text.usetex": False}
_UNDATED = {".pdf": {"CreationDate": None}}  # so that the same runs give the same bytes


@contextmanager
def create_panels(
    paths: Sequence[Path], count: int = 1, size: tuple[float, float] = PANEL_SIZE, dpi: int = 200
) -> Iterator[list[Axes]]:
    """Yield `count` axes of `size` inches each, at most three in a row, and then save their figure to every path."""
    rows, columns = math.ceil(count / 3), count_columns(count)
    width, height = size[0] * columns, size[1] * rows
    if _is_customised("figure.figsize"):
        user_width, user_height = matplotlib.rcParams["figure.figsize"]
        width, height = width * user_width / PANEL_SIZE[0], height * user_height / PANEL_SIZE[1]
    style = {key: value for key, value in _DEFAULT_STYLE.items() if not _is_customised(key)}
    with matplotlib.rc_context(style | _REQUIRED_STYLE):
        figure = Figure(figsize=(width, height), layout="constrained")
        yield [figure.add_subplot(rows, columns, index + 1) for index in range(count)]
        for path in paths:
            with atomic_write(path) as temp_path:
                figure.savefig(temp_path, format=path.suffix[1:], dpi=dpi, metadata=_UNDATED.get(path.suffix))
            figure.set_layout_engine("none")  # the layout is the slow part, and once is enough


def count_columns(panel_count: int) -> int:
    return math.ceil(panel_count / math.ceil(panel_count / 3))  # four panels are two rows of two


def _is_customised(key: Any) -> bool:
    return matplotlib.rcParams[key] != matplotlib.rcParamsDefault[key]


def add_legend(axes: Axes, entries: dict[str, Any]) -> None:
    """Add a legend beneath the panels, where it hides no data. The figure grows to make room."""
    figure = axes.get_figure(root=True)
    assert figure is not None
    (width, height), font_scale = figure.get_size_inches(), matplotlib.rcParams["font.size"] / FONT_SIZE
    names = [re.sub(r"^\w+(, \w+)?", lambda name: get_display_name(name[0]), label) for label in entries]
    labels = [wrap_text(name, int(12 * width / font_scale)) for name in names]
    max_length = max(len(line) for label in labels for line in label.split("\n"))
    column_count = max(1, min(len(labels), int(width / font_scale / (0.65 + 0.065 * max_length))))
    line_count = sum(label.count("\n") + 1 for label in labels)
    figure.set_size_inches(width, height + 0.18 * font_scale * math.ceil(line_count / column_count))
    figure.legend(list(entries.values()), labels, loc="outside lower center", ncols=column_count, handlelength=2.6)


def add_colour_bar(panels: Sequence[Axes], mesh: Any, label: str, extend: Any) -> None:
    """Add one colour bar beside all `panels`, whose meshes must share the scale of `mesh`."""
    colour_bar = panels[0].figure.colorbar(mesh, ax=panels, label=label, extend=extend, aspect=30, pad=0.02)
    if colour_bar.ax.get_yscale() == "log":
        format_log_ticks(colour_bar.ax.yaxis)


def format_count_axis(axis: Axis, max_ticks: int = 6) -> None:
    """Ticks for steps or tokens: 500, 20k, 1.5M."""
    axis.set_major_locator(MaxNLocator(max_ticks, integer=True, steps=[1, 2, 2.5, 5, 10]))
    axis.set_major_formatter(EngFormatter(sep=""))


def set_log_y_axis(axes: Axes) -> None:
    """A logarithmic y axis with plain labels. Call it once the data are drawn."""
    low, high = axes.dataLim.intervaly
    if axes.get_autoscaley_on() and math.isclose(low, high):  # a flat line, whose limits could round to one value
        axes.set_ylim(low / 1.5, high * 1.5)
    axes.set_yscale("log")
    format_log_ticks(axes.yaxis)


def scale_loss_axis(axes: Axes) -> None:
    """Use a logarithmic y axis if the drawn losses span a wide range, so that the later part stays legible."""
    low, high = axes.dataLim.intervaly
    if 0 < 2 * low < high:
        set_log_y_axis(axes)


def format_log_ticks(axis: Axis) -> None:
    """Plain labels, at 1, 2 and 5 if the axis spans a factor under 200."""
    low, high = axis.get_view_interval()
    if high / low < 5:
        axis.set_major_locator(MaxNLocator(5))
    elif high / low < 200:
        axis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:.4g}"))
    axis.set_minor_formatter(NullFormatter())


def get_sequential_colours(count: int) -> list[Any]:
    """For values in order. They also differ in lightness, so they stay distinct without colour vision."""
    return [matplotlib.colormaps["viridis"](0.85 * index / max(1, count - 1)) for index in range(count)]


def wrap_text(text: str, width: int) -> str:
    return textwrap.fill(text, width) or " "
