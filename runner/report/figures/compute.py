"""Final loss against FLOPs, and the compute multipliers that follow from it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from runner.report.compute_multipliers import ScalingComparison, ScalingCurve, interpolate_losses
from runner.report.figures.canvas import Axes, add_legend, scale_loss_axis, set_log_y_axis
from runner.report.figures.plot import DIVERGED, ZERO_LINE, Plot, draw_flag, draw_range_bars
from runner.report.stats import RANGES, estimate_mean
from runner.report.styles import get_display_name, get_line_style, get_marker_style

FLOPS_CAPTION = "FLOPs count the model's forward and backward passes, and leave out the optimizer's own work."


def plot_loss_against_flops(curves: Sequence[ScalingCurve]) -> Plot:
    def draw_curves(axes: Axes) -> None:
        entries: dict[str, Any] = {}
        flags: dict[str, Any] = {}
        for index, curve in enumerate(curves):
            points, style = curve.finite_points, get_line_style(curve.optimizer)
            flops, losses = [point.flops for point in points], [point.mean_loss for point in points]
            if len(points) > 1:
                log_flops, interpolated = interpolate_losses(flops, np.array(losses))
                axes.plot(np.exp(log_flops), interpolated, markevery=[], **style)
            axes.plot(flops, losses, linestyle="", **get_marker_style(curve.optimizer))
            draw_range_bars(axes, flops, [estimate_mean(point.losses.values()) for point in points], curve.optimizer)
            (entries[curve.optimizer],) = axes.plot([], [], **style)
            for point in (point for point in curve.points if point not in points):
                flags[DIVERGED] = draw_flag(axes, point.flops, DIVERGED, style["color"], index / len(curves))
        _label_flops_axis(axes, curves)
        axes.set_ylabel("final validation loss")
        scale_loss_axis(axes)
        add_legend(axes, entries | flags)

    caption = f"Each marker is the end of a run at one size, and lines interpolate. Bars are {RANGES} {FLOPS_CAPTION}"
    return Plot("loss-flops", "Loss against FLOPs", caption, draw_curves)


def plot_multipliers(comparisons: Sequence[ScalingComparison]) -> Plot:
    """At least one of `comparisons` must have a multiplier."""
    baseline = comparisons[0].baseline
    baseline_name = get_display_name(baseline.optimizer)
    multipliers = [multiplier for comparison in comparisons for multiplier in comparison.multipliers.values()]
    values = [
        value for each in multipliers for value in (1, each.value, *(each.interval or ())) if 0 < value < math.inf
    ]
    min_y, max_y = min(values) / 1.2, max(values) * 1.2

    def draw_multipliers(axes: Axes) -> None:
        axes.axhline(1, **ZERO_LINE)
        entries = {}
        for index, comparison in enumerate(comparisons):
            name, shift = comparison.subject.optimizer, 1.06 ** (index - (len(comparisons) - 1) / 2)
            style = get_marker_style(name)
            pairs = [
                (shift * point.flops, comparison.multipliers.get(point.size)) for point in comparison.subject.points
            ]
            y = [multiplier.value if multiplier else math.nan for _, multiplier in pairs]
            (entries[name],) = axes.plot([x for x, _ in pairs], y, **get_line_style(name))
            for x, multiplier in pairs:
                if multiplier and multiplier.interval:
                    axes.vlines(x, *np.clip(multiplier.interval, min_y, max_y), color=style["color"], linewidth=0.9)
                if multiplier and multiplier.is_baseline_loss:
                    axes.plot(x, multiplier.value, markerfacecolor="white", zorder=3, **style)
        _label_flops_axis(axes, [baseline, *(comparison.subject for comparison in comparisons)])
        axes.set(ylabel=f"compute multiplier over {baseline_name}", ylim=(min_y, max_y))
        set_log_y_axis(axes)
        add_legend(axes, entries)

    caption = (
        f"Above 1, {baseline_name} needs more FLOPs for the same loss. A filled marker is taken at the optimizer's own "
        f"loss at that size, and an open one at {baseline_name}'s. Bars are 95% intervals, and one that reaches the "
        "edge of the figure ends outside the measured range."
    )
    return Plot("multipliers", "Compute multipliers", caption, draw_multipliers)


def _label_flops_axis(axes: Axes, curves: Sequence[ScalingCurve]) -> None:
    """FLOPs are below, and the sizes above."""
    flops_by_size = {point.size: point.flops for curve in curves for point in curve.points}
    flops = list(flops_by_size.values())
    axes.set(xscale="log", xlabel="training FLOPs", xlim=(min(flops) / 1.3, max(flops) * 1.3))
    # matplotlib's own labels for a logarithmic axis are mathtext, which our figures turn off.
    axes.xaxis.set_major_formatter(lambda value, _: f"{value:.0e}".replace("+", ""))
    spans_two_decades = max(flops) > 30 * min(flops)
    axes.xaxis.set_minor_formatter(lambda value, _: "" if spans_two_decades else _format_minor_tick(value))
    keys, _, values = zip(*(size.rpartition("=") for size in flops_by_size), strict=True)
    top = axes.secondary_xaxis("top")
    top.set_xticks(flops, values)
    top.set_xlabel(keys[0])
    top.minorticks_off()


def _format_minor_tick(value: float) -> str:
    text = f"{value:.1e}".replace("+", "").replace(".0", "")
    return text if text.startswith(("2e", "5e")) or "." in text else ""
