"""Damping and refreshes of FOAM and the Shampoos."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from runner.errors import UserError
from runner.report.figures.canvas import Axes, add_legend, format_count_axis, set_log_y_axis
from runner.report.figures.plot import Plot, draw_band, format_seed_count
from runner.report.groups import Comparison, SeedGroup
from runner.report.stats import RANGES, compute_mean_curve
from runner.report.styles import get_display_name
from runner.runs import records
from runner.runs.ancestors import iter_joined_rows

_REFRESH_RATE = "foam/refresh_rate"
_MAX_LABELS = 36
_MAX_COLUMNS = 200


def plot_foam_traces(comparison: Comparison) -> list[Plot]:
    groups = [group for group in comparison.best if compute_mean_curve(group.runs, _REFRESH_RATE).x.size]
    if not groups:
        return []
    # Plain Shampoo refreshes at every check, so its map would be one colour.
    runs = [group.runs[0] for group in groups if group.optimizer != "shampoo"]
    maps = [plot_refresh_map(run.directory, run.name, run.optimizer, run.seed) for run in runs]
    return [plot_damping(groups), plot_refresh_rate(groups), *maps]


def plot_damping(groups: Sequence[SeedGroup]) -> Plot:
    def draw_panels(left: Axes, right: Axes) -> None:
        dampings = []
        for side, axes in {"left": left, "right": right}.items():
            entries = _draw_bands(axes, groups, f"foam/damping_{side}")
            dampings += [value for line in entries.values() for value in line.get_ydata() if value > 0]
            axes.set(xlabel="step", title=f"{side} factors")
            format_count_axis(axes.xaxis)
        for axes in (left, right) if dampings else ():
            axes.set_ylim(min(dampings) / 2, max(dampings) * 2)
            set_log_y_axis(axes)
        left.set_ylabel("damping")
        add_legend(left, entries)

    caption = f"The mean over the factors, for each optimizer's best setting, with no smoothing. Bands are {RANGES}"
    return Plot("damping", "Damping", caption, draw_panels, panel_count=2, size=(3.2, 2.9))


def plot_refresh_rate(groups: Sequence[SeedGroup]) -> Plot:
    def draw_panels(axes: Axes) -> None:
        entries = _draw_bands(axes, groups, _REFRESH_RATE)
        axes.set(xlabel="step", ylabel="refreshes / checks so far", ylim=(0, 1.05))
        format_count_axis(axes.xaxis)
        add_legend(axes, entries)

    caption = f"The fraction of all checks so far that ended in an eigendecomposition. Bands are {RANGES}"
    return Plot("refresh-rate", "Refresh rate", caption, draw_panels)


def plot_refresh_map(directory: Path, name: str, optimizer: str, seed: int) -> Plot:
    def draw_panels(axes: Axes) -> None:
        labels, edges, fractions = compute_refresh_fractions(directory, name)
        mesh = axes.pcolormesh(
            edges, np.arange(len(labels) + 1), fractions, cmap="Blues", vmin=0, vmax=1, rasterized=True
        )
        axes.figure.colorbar(mesh, ax=axes, label="refreshes / checks", aspect=30)
        stride = math.ceil(len(labels) / _MAX_LABELS) | 1  # odd, so that both sides get labels
        axes.set_yticks(np.arange(len(labels))[::stride] + 0.5, labels[::stride], fontsize="x-small")
        axes.set(xlabel="step", title=f"{get_display_name(optimizer)}, seed {seed}", facecolor="#dddddd")
        axes.invert_yaxis()
        axes.grid(False)
        format_count_axis(axes.xaxis)

    caption = (
        f"A row for each factor of {name}, and a column for each check, ending at its step. Beyond "
        f"{_MAX_COLUMNS} checks, neighbours are pooled. Grey means no check."
    )
    return Plot(f"refreshes-{optimizer}", f"{optimizer}: refreshes by factor", caption, draw_panels, size=(6.4, 4.8))


def compute_refresh_fractions(directory: Path, run_name: str) -> tuple[list[str], np.ndarray, np.ndarray]:
    """The factors' names, the steps that bound the columns, and each factor's refreshes over checks in each column."""
    iter_rows = partial(iter_joined_rows, directory, records.read_summary(directory), records.FACTORS)
    steps = sorted({row["step"] for row in iter_rows()})
    if not steps:
        raise UserError(f"{run_name} has no {records.FACTORS}")
    ends = steps[::-1][:: math.ceil(len(steps) / _MAX_COLUMNS)][::-1]
    totals: dict[tuple, np.ndarray] = {}
    try:
        for row in iter_rows():
            factor = row["name"].removesuffix(".weight"), row["block"], row["side"]
            if factor not in totals:
                totals[factor] = np.zeros((2, len(ends) + 1))
            if row["step"] <= ends[-1]:  # a run that is still training has appended rows since the first pass
                totals[factor][:, bisect_left(ends, row["step"]) + 1] = int(row["refreshes"]), int(row["checks"])
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"{records.FACTORS} of {run_name} is damaged ({error})") from error
    # The counts are cumulative, so a column without a line keeps the one before.
    refreshes, checks = np.diff(np.maximum.accumulate(np.stack(list(totals.values()), 1), axis=2))
    blocked_names = {name for name, block, _ in totals if block}
    labels = [f"{name}[{block}] {side}" if name in blocked_names else f"{name} {side}" for name, block, side in totals]
    return labels, np.array([0, *ends]), refreshes / np.where(checks > 0, checks, np.nan)


def _draw_bands(axes: Axes, groups: Sequence[SeedGroup], metric: str) -> dict[str, Any]:
    entries = {}
    for index, group in enumerate(groups):
        line = draw_band(axes, compute_mean_curve(group.runs, metric), group.optimizer, phase=index / len(groups))
        entries[f"{group.optimizer} ({format_seed_count(len(group.runs))})"] = line
    return entries
