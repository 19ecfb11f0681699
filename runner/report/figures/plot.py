"""A figure that is drawn when it is saved, and the marks that figures share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from runner.report.figures.canvas import PANEL_SIZE, Axes, create_panels
from runner.report.stats import Curve, Estimate
from runner.report.styles import get_line_style, get_marker_style

ZERO_LINE: dict[str, Any] = {"color": "#555555", "linewidth": 0.8}
DIVERGED, ABOVE_AXIS = "diverged", "above the axis"
_FLAG_MARKERS = {DIVERGED: "x", ABOVE_AXIS: "2"}


@dataclass
class Plot:
    name: str
    title: str
    caption: str
    draw: Callable[..., None]  # takes one Axes for each panel
    panel_count: int = 1
    size: tuple[float, float] = PANEL_SIZE  # of a panel, in inches
    detail_level: int = 0  # --max-figures drops the highest first. It must not decrease within a section.

    @property
    def filenames(self) -> list[str]:
        return [f"{self.name}.png", f"{self.name}.pdf"]

    def save(self, directory: Path) -> None:
        self.save_as([directory / name for name in self.filenames])

    def save_as(self, paths: Sequence[Path]) -> None:
        with create_panels(paths, self.panel_count, size=self.size) as axes:
            self.draw(*axes)


def draw_band(axes: Axes, curve: Curve, optimizer: str, phase: float = 0) -> Any:
    """Draw a mean with its range, and return the line. Equal curves both show if `phase` (0 to 1) differs."""
    style, last = get_line_style(optimizer), len(curve.x) - 1
    if curve.span is not None:
        axes.fill_between(curve.x, *curve.span, color=style["color"], alpha=0.18, linewidth=0)
    every = max(1, last // 5)
    marked = list(range(last - int(phase * every), -1, -every))
    return axes.plot(curve.x, curve.mean, markevery=marked, markersize=3.5, **style)[0]


def draw_branch_line(axes: Axes, x: float, is_data_change: bool) -> dict[str, Any]:
    """Mark where a run continues from its parent, and return the legend's entry."""
    label, line_style = ("branch point, data changed", "-") if is_data_change else ("branch point", ":")
    return {label: axes.axvline(x, linestyle=line_style, zorder=1, **ZERO_LINE)}


def draw_range_bars(axes: Axes, x: Sequence[float], losses: Sequence[Estimate | None], optimizer: str) -> None:
    for position, loss in zip(x, losses, strict=True):
        if loss:
            axes.vlines(
                position, loss.low, loss.high, color=get_marker_style(optimizer)["color"], linewidth=0.9, alpha=0.7
            )


def draw_flag(axes: Axes, x: float, flag: str, colour: Any, offset: float = 0) -> Any:
    """Mark a missing value near the top of `axes`, lower by `offset` (0 to 1). Return a handle for the legend."""
    style: dict[str, Any] = {"marker": _FLAG_MARKERS[flag], "markersize": 6, "linestyle": ""}
    axes.plot(x, 0.98 - 0.12 * offset, color=colour, transform=axes.get_xaxis_transform(), **style)
    return axes.plot([], [], color="#555555", **style)[0]


def draw_flagged_line(
    axes: Axes, x: Sequence[float], y: Sequence[float], max_y: float, offset: float, **style: Any
) -> tuple[Any, dict[str, Any]]:
    """Draw a line whose infinite values, and those above `max_y`, are flagged and left out.

    Return the line, and the legend entries of its flags.
    """
    (line,) = axes.plot(x, [value if value <= max_y and math.isfinite(value) else math.nan for value in y], **style)
    flags = {}
    for position, value in zip(x, y, strict=True):
        if value > max_y or math.isinf(value):
            flag = DIVERGED if math.isinf(value) else ABOVE_AXIS
            flags[flag] = draw_flag(axes, position, flag, style["color"], offset)
    return line, flags


def format_seed_count(count: int) -> str:
    return f"{count} seed" if count == 1 else f"{count} seeds"
