"""Loss over training, for each optimizer's best setting."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.errors import UserError
from runner.report.figures.canvas import Axes, add_legend, format_count_axis, scale_loss_axis
from runner.report.figures.plot import ABOVE_AXIS, Plot, draw_band, draw_branch_line, format_seed_count
from runner.report.groups import Comparison, SeedGroup
from runner.report.runs import LOSS, TIME, Run
from runner.report.stats import RANGES, Curve, compute_mean_curve
from runner.report.styles import get_line_style
from runner.report.values import describe_metric, group_by
from runner.runs.summaries import filter_plotted_metrics

_AXES = {"step": "step", "tokens": "tokens", "examples": "examples", TIME: "training time (s)"}
_METRICS = {LOSS: "validation loss", "train/loss": "training loss"}


def plot_losses(comparison: Comparison) -> list[Plot]:
    """Against steps, against tokens (examples for images), and against time on each kind of hardware."""
    best = comparison.best
    if not best:
        return []
    unit = "tokens" if best[0].runs[0].get_series("tokens")[0].size else "examples"
    plots = [loss_plot("loss-steps", best, "step"), loss_plot(f"loss-{unit}", best, unit)]
    by_hardware = group_by((group for group in best if group.hardware), lambda group: group.hardware)
    for index, groups in enumerate(by_hardware, 1):
        plot = loss_plot("loss-time" if len(by_hardware) == 1 else f"loss-time-{index}", groups, TIME)
        plot.caption += f" Time leaves out evaluation, saving and compiling. Measured on {groups[0].hardware}."
        if absent := [group.optimizer for group in best if group not in groups]:
            plot.caption += f" Left out, as timed on other or mixed hardware: {', '.join(absent)}."
        plots.append(plot)
    return plots


def plot_task_metrics(comparison: Comparison) -> list[Plot]:
    """Each of the task's metrics against steps, for the settings with the lowest loss."""
    metrics = [
        name
        for name in comparison.first_run.columns
        if all(name in group.runs[0].final_metrics for group in comparison.best)
    ]
    return [_plot_metric(comparison.best, name) for name in filter_plotted_metrics(metrics) if comparison.best]


def _plot_metric(groups: Sequence[SeedGroup], metric: str) -> Plot:
    name, label = metric.removeprefix("val/").replace("/", "-"), describe_metric(metric)

    def draw_curves(axes: Axes) -> None:
        entries = {
            f"{group.optimizer} ({format_seed_count(len(runs))})": draw_band(
                axes, compute_mean_curve(runs, metric), group.optimizer
            )
            for group in groups
            if (runs := [run for run in group.runs if metric in run.final_metrics])
        }
        axes.set(xlabel="step", ylabel=label)
        axes.set_xlim(left=_get_left_limit(groups))
        format_count_axis(axes.xaxis)
        add_legend(axes, entries | _draw_branch_lines(axes, groups))

    caption = f"Each optimizer's setting with the lowest final loss, with no smoothing. Bands are {RANGES}"
    return Plot(f"metric-{name}", f"{label[0].upper()}{label[1:]} against step", caption, draw_curves)


def loss_plot(name: str, settings: Sequence[SeedGroup], against: str, metric: str = LOSS) -> Plot:
    """A curve for each of `settings`. Against time, they must have the same `hardware`."""
    if against == TIME and any(group.hardware is None or group.hardware != settings[0].hardware for group in settings):
        raise UserError("these runs were timed on different hardware, so they cannot share a time axis")

    def draw_losses(axes: Axes) -> None:
        curves = [compute_mean_curve(group.runs, metric, against) for group in settings]
        threshold, entries = _get_outlier_threshold(curves), {}
        for group, curve in zip(settings, curves, strict=True):
            label = f"{group.optimizer} ({format_seed_count(len(group.runs))}"
            if curve.mean.min() > threshold:
                (entries[f"{label}, {ABOVE_AXIS})"],) = axes.plot([], [], **get_line_style(group.optimizer))
            else:
                entries[f"{label})"] = draw_band(axes, curve, group.optimizer)
        axes.set(xlabel=_AXES[against], ylabel=_METRICS[metric])
        axes.set_xlim(_get_left_limit(settings), 1.03 * max(curve.x[-1] for curve in curves) or 1)
        scale_loss_axis(axes)
        if against != TIME:
            format_count_axis(axes.xaxis)
        add_legend(axes, entries | (_draw_branch_lines(axes, settings) if against == "step" else {}))

    caption = f"Each optimizer's best setting. Lines join the logged values, with no smoothing. Bands are {RANGES}"
    return Plot(name, f"{_METRICS[metric].capitalize()} against {_AXES[against]}", caption, draw_losses)


def _get_left_limit(groups: Sequence[SeedGroup]) -> float | None:
    """None fits the axis to the curves, which start at the branch point if the data changed there."""
    return None if any(parent.is_data_change for parent in groups[0].runs[0].ancestors) else 0


def _draw_branch_lines(axes: Axes, groups: Sequence[SeedGroup]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for branch in sorted({(parent.step, parent.is_data_change) for g in groups for parent in g.runs[0].ancestors}):
        entries |= draw_branch_line(axes, *branch)
    return entries


def _get_outlier_threshold(curves: Sequence[Curve]) -> float:
    """A curve that stays above this loss is not drawn, since it would flatten the others."""
    min_loss = min(curve.mean.min() for curve in curves)
    typical_range = float(np.median([curve.mean.max() for curve in curves])) - min_loss
    return min_loss + 4 * typical_range if typical_range else math.inf


def plot_unfinished_runs(runs: Sequence[Run]) -> Plot:
    def draw_curves(axes: Axes) -> None:
        entries = {}
        for run in runs:
            (steps, losses), style = run.get_series(LOSS), get_line_style(run.optimizer)
            (entries[f"{run.optimizer} (not finished)"],) = axes.plot(
                steps, losses, markevery=[-1], mfc="none", **style
            )
        axes.set(xlabel="step", ylabel="validation loss so far", xlim=(0, 1.03 * max(run.steps for run in runs) or 1))
        format_count_axis(axes.xaxis)
        add_legend(axes, entries)

    return Plot("loss", "Not finished", "A line for each run. The open marker is its latest evaluation.", draw_curves)
