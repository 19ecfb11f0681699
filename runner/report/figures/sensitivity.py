"""Final loss against one swept value, and against two."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.report.figures.canvas import Axes, add_legend, wrap_text
from runner.report.figures.plot import Plot, draw_flagged_line, draw_range_bars
from runner.report.groups import Comparison, SeedGroup, Sweep, get_mean_loss
from runner.report.stats import RANGES
from runner.report.styles import get_display_name, get_line_style
from runner.report.values import format_key, format_value, group_by, is_number, shorten_key, sort_unique

_RING: dict[str, Any] = {"marker": "o", "markersize": 11, "markerfacecolor": "none", "linestyle": "", "zorder": 4}
_MAX_TICKS = 12


def plot_sensitivities(comparison: Comparison) -> list[Plot]:
    """One for each swept key, with the optimizers that swept it."""
    keys = {key for sweep in comparison.sweeps for key in sweep.swept_values}
    return [
        plot_sensitivity([sweep for sweep in comparison.sweeps if key in sweep.swept_values], key)
        for key in sorted(keys, key=lambda key: (key != "optimizer.lr", key))
    ]


def plot_heat_maps(comparison: Comparison) -> list[Plot]:
    """One for each optimizer that swept two keys or more, over the two with the most values."""
    plots = []
    for sweep in comparison.sweeps:
        if len(sweep.swept_values) > 1 and sweep.best:
            x_key, y_key, *_ = sorted(sweep.swept_values, key=lambda key: -len(sweep.swept_values[key]))
            plots.append((plot_scatter_map if sweep.is_random else plot_heat_map)(sweep, x_key, y_key))
    return plots


def compute_profile(sweep: Sweep, *keys: str) -> dict[tuple, SeedGroup]:
    """The best setting at each tried combination of these keys; a diverged one where there is no other."""
    cells = group_by(sweep.groups, lambda group: tuple(group.values.get(key) for key in keys))
    chosen = [sweep.best if sweep.best and sweep.best in cell else Sweep(cell).best or cell[0] for cell in cells]
    return {tuple(group.values.get(key) for key in keys): group for group in chosen}


def plot_sensitivity(sweeps: Sequence[Sweep], key: str) -> Plot:
    def draw_panel(axes: Axes) -> None:
        profiles = [{value: group for (value,), group in compute_profile(sweep, key).items()} for sweep in sweeps]
        positions = position_values(axes, sort_unique(value for points in profiles for value in points))
        max_loss = _fit_loss_axis(axes, [list(points.values()) for points in profiles])
        entries: dict[str, Any] = {}
        flags: dict[str, Any] = {}
        for index, (sweep, points) in enumerate(zip(sweeps, profiles, strict=True)):
            style, values = get_line_style(sweep.optimizer), sort_unique(points)
            losses = [points[value].loss for value in values]
            numeric = any(map(is_number, positions))
            if sweep.is_random or not numeric:  # a random search's neighbours differ in the other keys too
                style["linestyle"] = ""
            shift = 0 if numeric else 0.5 * ((index + 0.5) / len(sweeps) - 0.5)  # side by side within a category
            x = [positions[value] + shift for value in values]
            y = [get_mean_loss(points[value]) for value in values]
            draw_range_bars(
                axes, x, [loss if loss and loss.mean <= max_loss else None for loss in losses], sweep.optimizer
            )
            entries[sweep.optimizer], line_flags = draw_flagged_line(axes, x, y, max_loss, index / len(sweeps), **style)
            flags |= line_flags
            if sweep.best and key in sweep.boundary_sides:
                axes.plot(positions[sweep.best.values[key]], get_mean_loss(sweep.best), color=style["color"], **_RING)
                (flags["best is on the edge"],) = axes.plot([], [], color="#555555", **_RING)
        axes.set(xlabel=format_key(key), ylabel="final validation loss")
        add_legend(axes, entries | flags)

    caption = f"At each value, the best setting of any other swept keys. Bars are {RANGES}"
    if edges := [f"{sweep.optimizer} ({sweep.boundary_sides[key]})" for sweep in sweeps if key in sweep.boundary_sides]:
        caption += f" Of the values tried beside its other best ones, the best is on the edge for {', '.join(edges)}."
    return Plot(f"sensitivity-{shorten_key(key)}", f"Sensitivity to {format_key(key)}", caption, draw_panel)


def plot_heat_map(sweep: Sweep, x_key: str, y_key: str) -> Plot:
    cells = compute_profile(sweep, x_key, y_key)
    columns, rows = sort_unique(pair[0] for pair in cells), sort_unique(pair[1] for pair in cells)
    edges = ", ".join(
        f"{sweep.boundary_sides[key]} {format_key(key)}" for key in (x_key, y_key) if key in sweep.boundary_sides
    )

    def draw_panel(axes: Axes) -> None:
        grid = np.full((len(rows), len(columns)), np.nan)
        for (x, y), group in cells.items():
            grid[rows.index(y), columns.index(x)] = group.loss.mean if group.loss else np.nan
        low, high = np.nanmin(grid), _get_max_shown_loss(grid[np.isfinite(grid)].tolist(), get_mean_loss(sweep.best))
        mesh = axes.pcolormesh(grid, cmap="viridis_r", vmin=low, vmax=high, edgecolors="white", linewidth=0.5)
        extend = "max" if np.nanmax(grid) > high else "neither"
        axes.figure.colorbar(mesh, ax=axes, label="final validation loss", extend=extend)
        has_room = len(columns) <= 8 and len(rows) <= 14
        for (x, y), group in cells.items():
            left, bottom = columns.index(x), rows.index(y)
            if has_room or not group.loss:
                text = f"{group.loss.mean:#.4g}" if group.loss else "div." if has_room else "×"
                colour = "white" if group.loss and group.loss.mean > (low + high) / 2 else "black"
                axes.text(left + 0.5, bottom + 0.5, text, ha="center", va="center", fontsize="small", color=colour)
            if group is sweep.best:
                box = left + np.array([0, 1, 1, 0, 0]), bottom + np.array([0, 0, 1, 1, 0])
                axes.plot(*box, color="black", linewidth=1.8, clip_on=False, zorder=5)
        _set_cell_labels(axes.xaxis, columns)
        _set_cell_labels(axes.yaxis, rows)
        axes.grid(False)
        title = get_display_name(sweep.optimizer) + (f": best is on the edge ({edges})" if edges else "")
        axes.set(xlabel=format_key(x_key), ylabel=format_key(y_key), title=wrap_text(title, 60))

    caption = (
        "Mean over seeds, at the best setting of any other swept keys. The best cell is boxed, an empty one was not "
        'run, and "div." or × means that a seed diverged.'
    )
    return Plot(
        f"heat-{sweep.optimizer}",
        f"{sweep.optimizer}: {format_key(x_key)} and {format_key(y_key)}",
        caption,
        draw_panel,
    )


def plot_scatter_map(sweep: Sweep, x_key: str, y_key: str) -> Plot:
    def draw_panel(axes: Axes) -> None:
        positions = [
            position_values(axes, sort_unique(sweep.swept_values[key]), axis)
            for key, axis in ((x_key, "x"), (y_key, "y"))
        ]

        def get_points(groups: Sequence[SeedGroup]) -> tuple[list[float], list[float]]:
            return [positions[0][s.values.get(x_key)] for s in groups], [
                positions[1][s.values.get(y_key)] for s in groups
            ]

        finite = [group for group in sweep.groups if group.loss]
        losses = list(map(get_mean_loss, finite))
        high = _get_max_shown_loss(losses, get_mean_loss(sweep.best))
        dots = axes.scatter(
            *get_points(finite), c=losses, cmap="viridis_r", vmax=high, edgecolors="grey", linewidths=0.4
        )
        extend = "max" if max(losses) > high else "neither"
        axes.figure.colorbar(dots, ax=axes, label="final validation loss", extend=extend)
        axes.plot(*get_points([group for group in sweep.groups if not group.loss]), "kx")
        axes.plot(*get_points([sweep.best] if sweep.best else []), color="black", **_RING)
        axes.set(xlabel=format_key(x_key), ylabel=format_key(y_key), title=get_display_name(sweep.optimizer))

    caption = "A point for each setting of a random search. The best is ringed, and × means that a seed diverged."
    return Plot(
        f"scatter-{sweep.optimizer}",
        f"{sweep.optimizer}: {format_key(x_key)} and {format_key(y_key)}",
        caption,
        draw_panel,
    )


def position_values(axes: Axes, values: list[Any], axis: str = "x") -> dict[Any, float]:
    """Set up an axis: logarithmic or linear for numbers, and even steps where that would crowd the labels."""
    positions = np.arange(len(values), dtype=float)
    ticks = dict(zip(positions, map(format_value, values), strict=True))
    margin = 0.5
    if all(map(is_number, values)):
        log = values[0] > 0 and values[-1] >= 8 * values[0]
        scaled = np.log10(values) if log else np.array(values, dtype=float)
        if len(values) > _MAX_TICKS:  # a search, whose values are too many to label
            positions = scaled
            marks = np.geomspace(values[0], values[-1], 6) if log else np.linspace(values[0], values[-1], 6)
            digits = 1 if log else 2 + int(np.log10(max(1, np.abs(marks).max() / np.ptp(marks))))
            rounded = [float(f"{mark:.{digits}g}") for mark in marks]
            ticks = {math.log10(mark) if log else mark: format_value(mark) for mark in rounded}
        elif np.diff(scaled).min() > 0.04 * np.ptp(scaled):
            positions = scaled
            ticks = dict(zip(positions, map(format_value, values), strict=True))
        margin = 0.06 * np.ptp(positions)
    crowded = axis == "x" and np.diff(list(ticks)).min() < 0.02 * np.ptp(positions) * max(map(len, ticks.values()))
    slanted = {"rotation": 45, "ha": "right"} if crowded else {}
    getattr(axes, f"{axis}axis").set_ticks(list(ticks), list(ticks.values()), **slanted)
    axes.set(**{f"{axis}lim": (positions[0] - margin, positions[-1] + margin)})
    return dict(zip(values, positions, strict=True))


def _fit_loss_axis(axes: Axes, lines: list[list[SeedGroup]]) -> float:
    """Set the y axis, with room for flags above, and return the highest loss that it shows."""
    losses = [group.loss for line in lines for group in line if group.loss]
    if not losses:
        axes.set_yticks([])
        return math.inf
    means, bests = [loss.mean for loss in losses], [min(map(get_mean_loss, line)) for line in lines]
    low, high = min(means), _get_max_shown_loss(means, max(filter(math.isfinite, bests)))
    bar = float(np.median([loss.high - loss.low for loss in losses])) / 2  # a typical bar fits
    span = high - low + 2 * bar
    axes.set_ylim(low - bar - 0.08 * span, high + bar + 0.22 * span)
    return high


def _get_max_shown_loss(losses: list[float], required_loss: float) -> float:
    """The highest loss worth showing: a setting that blew up would otherwise flatten the rest."""
    low = min(losses)
    limit = max(low + 5 * (float(np.median(losses)) - low), required_loss, low + 0.1 * abs(low))
    high = max(loss for loss in losses if loss <= limit)
    return high if high > low else low + (0.1 * abs(low) or 0.1)


def _set_cell_labels(axis: Any, values: list[Any]) -> None:
    stride = math.ceil(len(values) / _MAX_TICKS)
    labels = [format_value(value) for value in values[::stride]]
    crowded = axis.axis_name == "x" and len(labels) * max(map(len, labels)) > 40
    axis.set_ticks(
        np.arange(len(values))[::stride] + 0.5, labels, **({"rotation": 45, "ha": "right"} if crowded else {})
    )
