"""The trace in layers.jsonl, and the optimizers' own metrics, with the optimizers side by side."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.errors import UserError
from runner.report.figures.canvas import (
    Axes,
    add_colour_bar,
    add_legend,
    count_columns,
    format_count_axis,
    set_log_y_axis,
    wrap_text,
)
from runner.report.figures.plot import Plot, draw_band
from runner.report.stats import Curve
from runner.report.styles import get_display_name
from runner.report.values import group_by, is_number
from runner.runs import records
from runner.runs.ancestors import iter_joined_rows
from runner.runs.matrix_names import LAYER_STATISTICS, parse_matrix_name, sort_naturally
from runner.runs.records import MetricsRecord

MAX_METRIC_PANELS = 12
_MAX_ROW_LABELS = 32
_MAX_LABEL_LENGTH = 40
_SIGNED_STATISTIC = "update_weight_cosine"  # the others are not negative, and get logarithmic scales
_RUNNER_METRICS = ("step", "examples", "tokens", "flops", "train", "val", "test", "time", "memory")  # or their prefixes
_RUNS_CAPTION = "One run of each optimizer: its best setting, at the lowest seed."


class LayerTrace(NamedTuple):
    names: list[str]
    steps: np.ndarray
    statistics: dict[str, np.ndarray]  # each has a row for each name, a column for each step, and NaN for no value


type TraceLoader = Callable[[], dict[str, LayerTrace]]


def plot_diagnostics(directories: Mapping[str, Path], last_step: int) -> list[Plot]:
    """`directories` has one run for each optimizer's label. Rows beyond `last_step` are left out."""
    traced = {label: path for label, path in directories.items() if _has_trace(path, last_step)}
    # The traces are large, so they are read only if a figure is drawn, and then once.
    load_traces = cache(lambda: {label: read_layer_trace(path, last_step) for label, path in traced.items()})
    layer_plots = [_plot_overview(load_traces)] if traced else []
    layer_plots += [_plot_map(load_traces, len(traced), statistic) for statistic in LAYER_STATISTICS if traced]
    note = " A built-in schedule-free method's update is the change of z."
    if untraced := [get_display_name(label) for label in directories if label not in traced]:
        note += f" No trace was recorded for {', '.join(untraced)}."
    for plot in layer_plots:
        plot.caption += note
    overviews = layer_plots[:1] + _plot_optimizer_metrics(directories, last_step)
    return [
        replace(plot, detail_level=level) for level, plots in ((1, overviews), (2, layer_plots[1:])) for plot in plots
    ]


def read_layer_trace(directory: Path, last_step: int) -> LayerTrace:
    indices: dict[str, int] = {}
    columns = {}
    try:
        for step, step_rows in groupby(_iter_rows(directory, records.LAYERS, last_step), lambda row: row["step"]):
            rows = list(step_rows)
            values = np.array([[row[statistic] for row in rows] for statistic in LAYER_STATISTICS], dtype=float)
            columns[step] = [indices.setdefault(str(row["name"]), len(indices)) for row in rows], values
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{records.LAYERS} of {directory.name} is damaged ({error})") from error
    table = np.full((len(LAYER_STATISTICS), len(indices), len(columns)), np.nan)
    for column, (row_indices, values) in enumerate(columns.values()):
        table[:, row_indices, column] = values
    return LayerTrace(list(indices), np.array(list(columns)), dict(zip(LAYER_STATISTICS, table, strict=True)))


def _iter_rows(directory: Path, file_name: str, last_step: int) -> Iterator[MetricsRecord]:
    rows = iter_joined_rows(directory, records.read_summary(directory), file_name)
    return takewhile(lambda row: row["step"] <= last_step, rows)


def _has_trace(directory: Path, last_step: int) -> bool:
    try:
        return any(_iter_rows(directory, records.LAYERS, last_step))
    except UserError:  # drawing reports the damage, and the rest of the page is still written
        return True


def _mask_undrawable(values: np.ndarray, statistic: str) -> np.ma.MaskedArray:
    """A logarithmic scale cannot show 0, which an update is at a learning rate of 0."""
    return np.ma.masked_invalid(values if statistic == _SIGNED_STATISTIC else np.where(values > 0, values, np.nan))


def _plot_overview(load_traces: TraceLoader) -> Plot:
    def draw_panels(*panels: Axes) -> None:
        entries = {}
        for axes, (statistic, description) in zip(panels, LAYER_STATISTICS.items(), strict=True):
            for index, (label, trace) in enumerate(load_traces().items()):
                values = _mask_undrawable(trace.statistics[statistic], statistic)
                if (has_value := values.count(axis=0) > 0).any():
                    low, middle, high = np.nanpercentile(values.filled(np.nan)[:, has_value], [25, 50, 75], axis=0)
                    curve = Curve(trace.steps[has_value], middle, (low, high))
                    entries[label] = draw_band(axes, curve, label, phase=index / len(load_traces()))
            if axes.lines and statistic != _SIGNED_STATISTIC:
                set_log_y_axis(axes)
            _label_panel(axes, description)
        if entries:
            add_legend(panels[0], entries)

    caption = f"{_RUNS_CAPTION} Lines are medians over the weight matrices, and bands span the middle half of them."
    return Plot("layers", "Weights, gradients and updates", caption, draw_panels, len(LAYER_STATISTICS), (2.6, 2.1))


def _plot_map(load_traces: TraceLoader, panel_count: int, statistic: str) -> Plot:
    description, column_count = LAYER_STATISTICS[statistic], count_columns(panel_count)

    def draw_panels(*panels: Axes) -> None:
        traces = load_traces()
        roles = _group_by_role([name for trace in traces.values() for name in trace.names])
        row_by_name = {name: row for row, name in enumerate(name for names in roles for name in names)}
        grids = [np.full((len(row_by_name), len(trace.steps)), np.nan) for trace in traces.values()]
        for grid, trace in zip(grids, traces.values(), strict=True):
            grid[[row_by_name[name] for name in trace.names]] = trace.statistics[statistic]
        masked_grids = [_mask_undrawable(grid, statistic) for grid in grids]
        scale, extend = _choose_colour_scale(np.concatenate([grid.compressed() for grid in masked_grids]), statistic)
        for index, (axes, grid, (label, trace)) in enumerate(zip(panels, masked_grids, traces.items(), strict=True)):
            mesh = axes.pcolormesh([0, *trace.steps], _compute_row_edges(roles), grid, rasterized=True, **scale)
            axes.set(title=wrap_text(get_display_name(label), 26), facecolor="#dddddd")
            axes.set(xlabel="step", xlim=(0, max(each.steps[-1] for each in traces.values()) or 1))
            axes.grid(False)
            format_count_axis(axes.xaxis, max_ticks=4)
            _label_rows(axes, roles, shows_labels=index % column_count == 0)
        add_colour_bar(panels, mesh, description, extend)

    caption = (
        f"{_RUNS_CAPTION} A row for each weight matrix, grouped by role, with depth increasing downwards within a "
        "group. A column ends at the step that it shows. Grey means no value, or 0 on a logarithmic scale."
    )
    title = f"{description[0].upper()}{description[1:]} by layer"
    return Plot(f"layers-{statistic}", title, caption, draw_panels, panel_count, (1.9 + 2.0 / column_count, 3.6))


def _group_by_role(names: list[str]) -> list[list[str]]:
    """The roles are in the model's order, and each one's matrices in order of depth."""
    return [sort_naturally(group) for group in group_by(dict.fromkeys(names), lambda n: parse_matrix_name(n).role)]


def _compute_row_edges(roles: list[list[str]]) -> np.ndarray:
    """A role with few matrices, such as the embedding of a deep model, gets taller rows, so that it stays visible."""
    min_role_height = sum(map(len, roles)) / _MAX_ROW_LABELS
    return np.cumsum([0, *(max(1, min_role_height / len(names)) for names in roles for _ in names)])


def _label_rows(axes: Axes, roles: list[list[str]], shows_labels: bool) -> None:
    """Label each matrix, or if they are too many, each role."""
    row_edges = _compute_row_edges(roles)
    edges = row_edges[np.cumsum([0, *map(len, roles)])]
    if len(roles) <= _MAX_ROW_LABELS:
        axes.hlines(edges[1:-1], 0, 1, transform=axes.get_yaxis_transform(), color="white", linewidth=0.6)
    if len(row_edges) - 1 <= _MAX_ROW_LABELS:
        edges, roles = row_edges, [[name] for names in roles for name in names]
    labels = []
    for names in roles:
        matrix = parse_matrix_name(names[0])
        label = f"{matrix.role} ({len(names)})" if len(names) > 1 else matrix.label
        labels.append(label if len(label) <= _MAX_LABEL_LENGTH else f"…{label[1 - _MAX_LABEL_LENGTH :]}")
    stride = math.ceil(len(labels) / _MAX_ROW_LABELS)
    axes.set_yticks(((edges[:-1] + edges[1:]) / 2)[::stride], labels[::stride], fontsize="x-small")
    axes.set_ylim(edges[-1], 0)
    axes.tick_params(axis="y", length=0, labelleft=shows_labels)


def _choose_colour_scale(values: np.ndarray, statistic: str) -> tuple[dict[str, Any], str]:
    """Return arguments of `pcolormesh` that span all but the extreme values, and the colour bar's `extend`."""
    values = values if values.size else np.ones(1)
    low, high = np.percentile(values, 1, method="lower"), np.percentile(values, 99, method="higher")
    if statistic == _SIGNED_STATISTIC:
        high = max(-low, high) or 1.0
        scale = {"cmap": "RdBu_r", "vmin": -high, "vmax": high}
    else:
        low = max(low, np.percentile(values, 25) / 10)  # the updates at the end of a decay would use up the scale
        margin = 1.1 if high < 1.01 * low else 1  # a constant still needs a range
        scale = {"cmap": "viridis", "norm": "log", "vmin": low / margin, "vmax": high * margin}
    is_below, is_above = values.min() < scale["vmin"], values.max() > scale["vmax"]
    return scale, ("both" if is_above else "min") if is_below else ("max" if is_above else "neither")


def _plot_optimizer_metrics(directories: Mapping[str, Path], last_step: int) -> list[Plot]:
    points: dict[str, dict[str, list[tuple[int, float]]]] = {}  # by metric, and then by label
    for label, directory in directories.items():
        for row in _iter_rows(directory, records.METRICS, last_step):
            for name, value in row.items():
                if is_number(value) and name.partition("/")[0] not in _RUNNER_METRICS:
                    points.setdefault(name, {}).setdefault(label, []).append((row["step"], value))
    # A plug-in's metrics come first, since no other figure has them.
    names = sorted(points, key=lambda name: name.startswith(("sf/", "foam/")))
    shown = {name: points[name] for name in names[:MAX_METRIC_PANELS]}
    caption = f"{_RUNS_CAPTION} The values are those in metrics.jsonl, with no smoothing."
    if omitted := names[MAX_METRIC_PANELS:]:
        caption += f" Not drawn: {', '.join(omitted)}."
    size = (2.6, 2.1) if len(shown) > 1 else (4.0, 2.8)
    plot = Plot(
        "optimizer-metrics", "The optimizers' own metrics", caption, partial(_draw_metrics, shown), len(shown), size
    )
    return [plot] if shown else []


def _draw_metrics(points: dict[str, dict[str, list[tuple[int, float]]]], *panels: Axes) -> None:
    entries = {}
    for axes, (name, points_by_label) in zip(panels, points.items(), strict=True):
        for index, (label, pairs) in enumerate(points_by_label.items()):
            steps, values = np.array(pairs, dtype=float).T
            entries[label] = draw_band(axes, Curve(steps, values, None), label, phase=index / len(points_by_label))
        low, high = axes.dataLim.intervaly
        if low > 0 and (high > 20 * low or math.log10(high) < -3):
            set_log_y_axis(axes)
        _label_panel(axes, name)
    add_legend(panels[0], entries)


def _label_panel(axes: Axes, title: str) -> None:
    axes.set(xlabel="step", title=wrap_text(title, 32))
    axes.set_xlim(left=0)
    format_count_axis(axes.xaxis, max_ticks=4)
