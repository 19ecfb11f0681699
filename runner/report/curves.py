"""The figures of a single run: the one in its own directory, and those that W&B gets."""

from collections.abc import Sequence
from itertools import cycle, pairwise
from pathlib import Path
from typing import Any

from runner.report.figures.canvas import (
    Axes,
    add_legend,
    count_columns,
    create_panels,
    format_count_axis,
    set_log_y_axis,
    wrap_text,
)
from runner.report.figures.foam import plot_refresh_map
from runner.report.figures.plot import draw_branch_line
from runner.report.values import describe_metric, get_source_name
from runner.runs import records, summaries
from runner.runs.ancestors import find_stages, has_same_validation
from runner.runs.records import MetricsRecord, RunSummary

type MetricStyles = dict[str, tuple[str, str, str]]  # metric: label, colour, line style

_LOSSES = {
    "train/loss": ("training", "#aaaaaa", "-"),
    "val/loss": ("validation", "#0072b2", "-"),
    "val/loss_y": ("validation at y", "#e69f00", "--"),
    "val/loss_ema": ("validation, moving average", "#009e73", ":"),
}
_DAMPINGS = {
    "foam/damping_left": ("left factors", "#d55e00", "-"),
    "foam/damping_right": ("right factors", "#cc79a7", "--"),
}
_REFRESHES = {"foam/refreshes": ("refreshes", "#000000", "-")}
_SOURCE_STYLES = [
    (colour, line_style)
    for line_style in ("-", "--", ":")
    for colour in ("#332288", "#cc6677", "#44aa99", "#999933", "#882255", "#88ccee")
]


def draw_curves(directory: Path) -> None:
    """Write `curves.png` from the records in a run's directory, and in those of its ancestors."""
    save_curves(directory, records.read_summary(directory))


def save_curves(directory: Path, summary: RunSummary) -> None:
    stages = find_stages(directory, summary)
    # One line joins the rows of a segment. A new one starts where the validation data changed, and after step 0,
    # since the loss falls far faster than a straight line to the first evaluation.
    first_rows = list(stages[0].iter_rows(records.METRICS))
    segments = [[row for row in first_rows if not row["step"]], [row for row in first_rows if row["step"]]]
    branches = {}
    if stages[0].first_step:
        branches[stages[0].first_step] = False
    for parent, child in pairwise(stages):
        branches[child.first_step] = not has_same_validation(child.summary, parent.summary)
        if branches[child.first_step]:
            segments.append([])
        segments[-1] += child.iter_rows(records.METRICS)
    logged_metrics = [name for rows in segments for row in rows for name in row if row[name] is not None]
    plots = _select_panels(list(dict.fromkeys(logged_metrics)), bool(summary.get("schedule_free")))

    size = (6.4, 4.0) if len(plots) == 1 else (3.8, 3.4)
    with create_panels([directory / records.CURVES], len(plots), size=size, dpi=120) as axes:
        entries: dict[str, Any] = {}
        branch_entries: dict[str, Any] = {}
        for panel, (label, metrics) in zip(axes, plots.items(), strict=True):
            entries |= _draw_metrics(panel, segments, metrics)
            for step, is_data_change in branches.items():
                branch_entries |= draw_branch_line(panel, step, is_data_change)
            panel.set(xlabel="step", ylabel=label)
            panel.set_xlim(0 if summary["step"] else -1, None if summary["step"] else 1)
            format_count_axis(panel.xaxis)
        if entries:
            add_legend(axes[0], entries | branch_entries)
        else:
            axes[0].text(0.5, 0.5, "no finite loss was recorded", ha="center", transform=axes[0].transAxes)
        title = f"{directory.resolve().name}: {summary['status']} at step {summary['step']}"
        if gaps := summary.get("missing_steps"):
            title += f"; no record of {summaries.describe_missing_steps(gaps)}"
        if stages[0].first_step:
            title += f"; the run that trained the first {stages[0].first_step} steps is missing"
        axes[0].figure.suptitle(wrap_text(title, int(10 * size[0] * count_columns(len(plots)))))


def save_refresh_map(directory: Path, summary: RunSummary, path: Path) -> bool:
    """Return False, and write nothing, if the run's optimizer has checked no Kronecker factor."""
    if summary.get("foam/refresh_rate") is None:
        return False
    settings = summary["settings"]
    plot_refresh_map(directory, directory.name, settings["names"]["optimizer"], settings["seed"]).save_as([path])
    return True


def _select_panels(logged_metrics: list[str], is_schedule_free: bool) -> dict[str, MetricStyles]:
    """Return the metrics of each panel, by the label of its y axis."""
    losses = dict(_LOSSES)
    if is_schedule_free:
        losses["val/loss"] = ("validation at x", *_LOSSES["val/loss"][1:])
    plots, source_styles = {"loss": losses}, cycle(_SOURCE_STYLES)
    for metric in summaries.filter_plotted_metrics(logged_metrics):
        if source := get_source_name(metric):
            plots.setdefault("validation loss by source", {})[metric] = (f"on {source}", *next(source_styles))
        else:
            plots[describe_metric(metric)] = {metric: losses["val/loss"]}
    for label, metrics in {"damping": _DAMPINGS, "refreshes": _REFRESHES}.items():
        if metrics.keys() & logged_metrics:
            plots[label] = metrics
    return plots


def _draw_metrics(axes: Axes, segments: Sequence[list[MetricsRecord]], metrics: MetricStyles) -> dict[str, Any]:
    entries, drawn_values = {}, []
    for metric, (label, colour, line_style) in metrics.items():
        logged_segments = [[row for row in rows if row.get(metric) is not None] for rows in segments]
        for rows in filter(None, logged_segments):
            values = [row[metric] for row in rows]
            marker = "." if len(rows) == 1 or sum(map(len, logged_segments)) <= 25 else ""
            (entries[label],) = axes.plot(
                [row["step"] for row in rows], values, line_style, color=colour, marker=marker
            )
            entries[label].set_clip_on(False)  # step 0 lies on the axis
            drawn_values += values
    if metrics is _REFRESHES:
        format_count_axis(axes.yaxis)
    # A blow-up, or a damping that climbs by decades, would flatten the rest on a linear axis.
    needs_log_axis = metrics is _DAMPINGS or (
        metrics is not _REFRESHES and drawn_values and max(drawn_values) > 10 * min(drawn_values)
    )
    if needs_log_axis and min(drawn_values) > 0:
        set_log_y_axis(axes)
    return entries
