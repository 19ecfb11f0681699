"""Final loss against the learning rate, from a study's tuning trials: the SF-NorMuon paper's figures 5 and 6."""

from collections.abc import Iterable, Sequence
from typing import Any

from runner.report.figures.canvas import Axes, add_legend, format_log_ticks, get_sequential_colours
from runner.report.figures.comparison import LEARNING_RATE_CAPTION, draw_learning_rate_searches
from runner.report.figures.plot import Plot
from runner.report.result import ArmAtHorizon, ComparisonResult, SearchResult
from runner.report.styles import get_display_name, get_line_style
from runner.report.values import format_values, group_by


def plot_learning_rate_sweeps(result: ComparisonResult) -> list[Plot]:
    """One plot for the arms whose learning rate never decays, and one for those that are tuned for each horizon."""
    arms = [ArmAtHorizon(arm, arm.horizons[-1]) for arm in result.arms if arm.search.learning_rate_key]
    anytime_arms = [arm for arm in arms if arm.group.values["schedule.name"] == "constant"]
    scheduled_arms = [arm for arm in arms if arm not in anytime_arms]
    return [plot(each) for plot, each in ((_plot_by_arm, anytime_arms), (_plot_by_horizon, scheduled_arms)) if each]


def _plot_by_arm(arms: Sequence[ArmAtHorizon]) -> Plot:
    def draw_panel(axes: Axes) -> None:
        add_legend(axes, _draw_sweeps(axes, {arm.label: (arm.arm.search, get_line_style(arm.label)) for arm in arms}))

    return Plot("rates", "Loss against learning rate for the anytime methods", _build_caption(arms), draw_panel)


def _plot_by_horizon(arms: Sequence[ArmAtHorizon]) -> Plot:
    all_series, horizons = group_by(arms, lambda arm: arm.label), sorted({arm.steps for arm in arms})

    def draw_panels(*panels: Axes) -> None:
        entries: dict[str, Any] = {}
        colours = dict(zip(horizons, get_sequential_colours(len(horizons)), strict=True))
        for axes, series in zip(panels, all_series, strict=True):
            searches = {
                f"{arm.steps} steps": (arm.arm.search, {"color": colours[arm.steps], "marker": "o"}) for arm in series
            }
            entries |= _draw_sweeps(axes, searches)
            axes.set_title(get_display_name(series[0].label))
        add_legend(panels[0], entries)

    title = "Loss against learning rate at each horizon"
    return Plot("rates-by-horizon", title, _build_caption(arms), draw_panels, len(all_series), (4.0, 2.9))


def _draw_sweeps(axes: Axes, searches: dict[str, tuple[SearchResult, dict[str, Any]]]) -> dict[str, Any]:
    """Fit the x axis to the trials, since the paper's grids span a factor of only 3 to 5."""
    entries = draw_learning_rate_searches(axes, searches)
    axes.autoscale(axis="x")
    format_log_ticks(axes.xaxis)
    return entries


def _build_caption(arms: Iterable[ArmAtHorizon]) -> str:
    """A line joins the trials that differ from a search's first only in their learning rate."""
    descriptions = []
    for arm in arms:
        search = arm.arm.search
        if fixed := {key: value for key, value in search.trials[0].values.items() if key != search.learning_rate_key}:
            descriptions.append(f"{format_values(fixed)} for {get_display_name(arm.label)}")
    fixed_values = f" The lines have {'; '.join(dict.fromkeys(descriptions))}." if descriptions else ""
    return LEARNING_RATE_CAPTION + fixed_values
