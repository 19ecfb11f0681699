"""The figures and tables of FOAM's training studies."""

from typing import Any

from runner.report.figures.canvas import Axes, add_legend
from runner.report.figures.foam import plot_damping
from runner.report.figures.plot import Plot, draw_band
from runner.report.formats import Table
from runner.report.groups import SeedGroup, Sweep
from runner.report.losses import loss_plot
from runner.report.result import FACTOR_SIDES, ComparisonResult
from runner.report.runs import LOSS, TIME
from runner.report.stats import RANGES, Curve, compute_mean_curve
from runner.report.styles import get_marker_style
from runner.report.values import format_values
from runner.reproduce.study_tables import build_study_table, list_sweeps, sort_settings

_AXES = {LOSS: "final validation loss", "test/accuracy": "test accuracy"}
_FEATURES = {"marker": list("os^Dv"), "fillstyle": ["full", "left", "none"]}


def build_method_figures(result: ComparisonResult) -> list[Plot | Table]:
    sweeps = list_sweeps(result)
    groups = [sweep.best for sweep in sweeps if sweep.best]
    checked = [group for group in groups if group.estimate_metric("foam/refresh_rate")]
    damped = [group for group in checked if not group.values.get("optimizer.tolerance")]
    traces = (
        [_plot_loss_and_decompositions(checked[:2]), plot_damping(damped), _plot_decompositions(checked)]
        if damped
        else []
    )
    return [build_study_table(sweeps, timed=True), loss_plot("loss-time", groups, TIME), *traces]


def build_grid_figures(result: ComparisonResult) -> list[Plot | Table]:
    sweeps = list_sweeps(result)
    return [_plot_time_against_quality(sweeps), build_study_table(sweeps, timed=True)]


def build_trade_off_figures(result: ComparisonResult) -> list[Plot | Table]:
    groups = [sweep.best for sweep in list_sweeps(result) if sweep.best]
    return [*build_grid_figures(result), loss_plot("loss-time", groups, TIME)]


def _plot_loss_and_decompositions(groups: list[SeedGroup]) -> Plot:
    def draw_panels(loss_axes: Axes, count_axes: Axes) -> None:
        entries, curves = {}, [compute_mean_curve(group.runs, LOSS) for group in groups]
        for index, (group, curve) in enumerate(zip(groups, curves, strict=True)):
            entries[group.optimizer] = draw_band(loss_axes, curve, group.optimizer, phase=index / 2)
            steps, fraction, span = compute_mean_curve(group.runs, "foam/refresh_rate")
            checks = steps // group.values["optimizer.check_every"]
            draw_band(
                count_axes,
                Curve(steps, fraction * checks, span and (span[0] * checks, span[1] * checks)),
                group.optimizer,
            )
        loss_axes.set(xlabel="step", ylabel="validation loss")
        count_axes.set(xlabel="step", ylabel="decompositions of a factor so far", ylim=(0, None))
        add_legend(loss_axes, entries)

    caption = f"Decompositions are the mean over the factors. Bands are {RANGES}"
    return Plot("loss-decompositions", "Loss and decompositions", caption, draw_panels, panel_count=2, size=(3.4, 2.9))


def _plot_decompositions(groups: list[SeedGroup]) -> Plot:
    def draw_panels(axes: Axes) -> None:
        entries, width = {}, 0.8 / len(groups)
        for index, group in enumerate(groups):
            fractions = [group.estimate_metric(f"foam/refresh_rate_{side}") for side in FACTOR_SIDES]
            positions = [side + width * (index + 0.5) - 0.4 for side in range(len(FACTOR_SIDES))]
            heights = [fraction.mean if fraction else 0 for fraction in fractions]
            entries[group.optimizer] = axes.bar(
                positions, heights, 0.9 * width, color=get_marker_style(group.optimizer)["color"]
            )
            axes.bar_label(entries[group.optimizer], fmt="{:.0%}", padding=3)
        axes.set_xticks(range(len(FACTOR_SIDES)), [f"{side} factors" for side in FACTOR_SIDES])
        axes.set(ylabel="decompositions, as a fraction of Shampoo's", ylim=(0, 1.1))
        axes.yaxis.set_major_formatter("{x:.0%}")
        axes.grid(False, axis="x")
        add_legend(axes, entries)

    caption = "Over the whole run; the mean over seeds. Shampoo decomposes every factor at every check."
    return Plot("decompositions", "Eigendecompositions", caption, draw_panels)


def _plot_time_against_quality(sweeps: list[Sweep]) -> Plot:
    """A sweep's last key picks the marker, and the one before it picks the fill."""
    groups = [(sweep, group) for sweep in sweeps for group in sort_settings(sweep) if group.loss and group.hardware]
    metrics = [metric for metric in _AXES if all(group.estimate_metric(metric) for _, group in groups)]

    def draw_panels(*panels: Axes) -> None:
        entries: dict[str, Any] = {}
        for axes, metric in zip(panels, metrics, strict=True):
            for sweep, group in groups:
                seconds, quality = group.estimate_metric(TIME), group.estimate_metric(metric)
                assert seconds and quality
                style = get_marker_style(sweep.optimizer)
                for key, (feature, choices) in zip(reversed(sweep.swept_values), _FEATURES.items(), strict=False):
                    style[feature] = choices[sweep.swept_values[key].index(group.values[key]) % len(choices)]
                axes.vlines(seconds.mean, quality.low, quality.high, color=style["color"], linewidth=0.7, alpha=0.45)
                axes.hlines(quality.mean, seconds.low, seconds.high, color=style["color"], linewidth=0.7, alpha=0.45)
                label = ", ".join(filter(None, [sweep.optimizer, format_values(sweep.get_swept_values(group))]))
                (entries[label],) = axes.plot(seconds.mean, quality.mean, linestyle="", markersize=6, **style)
            axes.set(xlabel="training time (s)", ylabel=_AXES[metric])
        add_legend(panels[0], entries)

    caption = f"A point is the mean over seeds at the end of training. Bars are {RANGES}"
    return Plot("time-quality", "Time against quality", caption, draw_panels, panel_count=len(metrics), size=(4.6, 3.8))
