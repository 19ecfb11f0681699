"""A tuned comparison's figures: the verdicts, the sensitivity to the learning rate, and both across a key's values."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from runner.report.comparison_tables import compute_transfer_cost
from runner.report.figures.canvas import (
    Axes,
    add_legend,
    format_log_ticks,
    get_sequential_colours,
    set_log_y_axis,
    wrap_text,
)
from runner.report.figures.plot import DIVERGED, ZERO_LINE, Plot, draw_flag, draw_flagged_line
from runner.report.paired import UNSURE, Difference, compute_difference
from runner.report.result import ArmAtHorizon, SearchResult, Trial
from runner.report.styles import get_display_name, get_line_style, get_marker_style
from runner.report.values import group_by
from runner.report.verdicts import Verdict, describe_horizon

_LEARNING_RATE_SPAN = 20  # the x axis reaches this factor beyond the chosen learning rates
LEARNING_RATE_CAPTION = (
    "Tuning runs, at seed 0 and at the length that each optimizer was tuned for. Lines keep the other keys at their "
    "defaults, faint points change them too, and a star is the chosen trial."
)


def plot_verdicts(verdicts: Sequence[Verdict], across: str | None) -> Plot:
    needs_horizon = bool(across) or len({verdict.subject.steps for verdict in verdicts}) > 1

    def format_label(verdict: Verdict) -> str:
        pair = f"{get_display_name(verdict.subject.label)} − {get_display_name(verdict.baseline.label)}"
        return wrap_text(f"{pair}, {describe_horizon(verdict.subject, across)}" if needs_horizon else pair, 44)

    def draw_intervals(axes: Axes) -> None:
        axes.axvline(0, **ZERO_LINE)
        for row, verdict in enumerate(verdicts):
            difference, style = verdict.difference, get_marker_style(verdict.subject.label)
            if not math.isfinite(difference.mean):
                axes.annotate(DIVERGED, (0, row), (4, 0), textcoords="offset points", va="center")
                continue
            axes.barh(row, math.copysign(difference.margin, difference.mean), height=0.6, color="#dddddd")
            fill = "white" if verdict.label == UNSURE else style["color"]
            axes.errorbar(difference.mean, row, xerr=difference.ci_half_width, capsize=3, mfc=fill, ms=6, **style)
        rows = range(len(verdicts))
        axes.use_sticky_edges = False
        axes.set_yticks(rows, map(format_label, verdicts))
        axes.set(ylim=(len(verdicts) - 0.5, -0.5), xlabel="difference in validation loss")
        axes.grid(False, axis="y")
        right = axes.secondary_yaxis("right")
        right.set_yticks(rows, [verdict.label for verdict in verdicts])
        right.tick_params(length=0)
        right.spines["right"].set_visible(False)

    caption = (
        "Left of zero, the first of the two is better. Bars are 95% intervals over seeds, before Holm's correction. "
        "Grey is the margin that a difference must exceed, and an open marker means that we cannot tell."
    )
    return Plot("verdicts", "Differences in loss", caption, draw_intervals, size=(6.5, 0.9 + 0.38 * len(verdicts)))


def plot_learning_rates(arms: Sequence[ArmAtHorizon]) -> Plot:
    def draw_panel(axes: Axes) -> None:
        add_legend(
            axes,
            draw_learning_rate_searches(axes, {arm.label: (arm.arm.search, get_line_style(arm.label)) for arm in arms}),
        )

    return Plot("rates", "Sensitivity to the learning rate", LEARNING_RATE_CAPTION, draw_panel)


def plot_transfer(arms: Sequence[ArmAtHorizon], key: str) -> list[Plot]:
    """`arms` has each label once at each value of `key`. The first label is the baseline."""
    baseline, *others = all_series = group_by(arms, lambda arm: arm.label)
    tuned_series = [series for series in all_series if series[0].arm.search.learning_rate_key]
    values, baseline_name = [str(arm.arm.value) for arm in baseline], get_display_name(baseline[0].label)

    def draw_searches(*panels: Axes) -> None:
        entries: dict[str, Any] = {}
        styles = [{"color": colour, "marker": "o"} for colour in get_sequential_colours(len(values))]
        for axes, series in zip(panels, tuned_series, strict=True):
            pairs = zip(series, styles, strict=True)
            entries |= draw_learning_rate_searches(
                axes, {f"{key}={arm.arm.value}": (arm.arm.search, style) for arm, style in pairs}
            )
            axes.set_title(get_display_name(series[0].label))
        add_legend(panels[0], entries)

    def draw_best_learning_rates(axes: Axes) -> None:
        entries = {}
        for series in tuned_series:
            learning_rates = [_get_learning_rate(arm.arm.search, arm.arm.search.best_trial) for arm in series]
            (entries[series[0].label],) = axes.plot(learning_rates, **get_line_style(series[0].label))
        set_log_y_axis(axes)
        label_axes(axes, entries, "best learning rate")

    def draw_differences(by_label: dict[str, list[Difference]], y_label: str, axes: Axes) -> None:
        axes.axhline(0, **ZERO_LINE)
        entries, flags = {}, {}
        for index, (label, differences) in enumerate(by_label.items()):
            x = [position + 0.04 * (index - (len(by_label) - 1) / 2) for position in range(len(values))]
            y = [each.mean if math.isfinite(each.mean) else math.nan for each in differences]
            half_widths, style = [each.ci_half_width or 0 for each in differences], get_line_style(label)
            entries[label] = axes.errorbar(x, y, half_widths, capsize=2, **style)
            for position in (position for position, mean in zip(x, y, strict=True) if math.isnan(mean)):
                flags[DIVERGED] = draw_flag(axes, position, DIVERGED, style["color"])
        label_axes(axes, entries | flags, y_label)

    def label_axes(axes: Axes, entries: dict[str, Any], y_label: str) -> None:
        axes.set_xticks(range(len(values)), values)
        axes.set(xlabel=key, ylabel=y_label, xlim=(-0.3, len(values) - 0.7))
        add_legend(axes, entries)

    leads = {
        series[0].label: [
            compute_difference(a.group.losses, b.group.losses) for a, b in zip(baseline, series, strict=True)
        ]
        for series in others
    }
    costs = {series[0].label: list(map(compute_transfer_cost, series)) for series in all_series}
    draw_leads = partial(draw_differences, leads, f"lead over {baseline_name}")
    draw_costs = partial(draw_differences, costs, "loss added by not tuning again")
    bars = "Bars are 95% intervals over seeds."
    lead_caption = f"Above zero, the validation loss is lower than {baseline_name}'s. {bars}"
    plots = [
        Plot("lead", f"The lead over {baseline_name}", lead_caption, draw_leads),
        Plot(
            "cost", f"The cost of keeping the settings of {key}={values[0]}", f"In validation loss. {bars}", draw_costs
        ),
    ]
    if baseline[0].arm.tuned_at:  # the other figures need a search at every value
        return plots[:1]
    if not tuned_series:
        return plots
    title, best_caption = f"Loss against learning rate at each {key}", "Of those tried, which are factors of two apart."
    return [
        Plot("rates", title, LEARNING_RATE_CAPTION, draw_searches, len(tuned_series), (3.2, 2.9)),
        Plot("best-rate", "The best learning rate", best_caption, draw_best_learning_rates),
        *plots,
    ]


def _get_learning_rate(search: SearchResult, trial: Trial) -> float:
    return trial.values[str(search.learning_rate_key)]


def draw_learning_rate_searches(axes: Axes, searches: dict[str, tuple[SearchResult, dict[str, Any]]]) -> dict[str, Any]:
    """Draw each search in its style, and return the legend's entries."""
    best_points = [(_get_learning_rate(s, s.best_trial), s.best_trial.loss) for s, _ in searches.values()]
    min_x, max_x = min(best_points)[0] / _LEARNING_RATE_SPAN, max(best_points)[0] * _LEARNING_RATE_SPAN
    max_loss = _fit_loss_axis(axes, [search for search, _ in searches.values()])
    entries: dict[str, Any] = {}
    flags: dict[str, Any] = {}
    for index, (label, (search, style)) in enumerate(searches.items()):
        line_points, other_points = {}, []
        for trial in [*search.bracketing_trials, *search.trials]:
            learning_rate = _get_learning_rate(search, trial)
            has_defaults = trial.values == search.trials[0].values | {search.learning_rate_key: learning_rate}
            if has_defaults and min_x <= learning_rate <= max_x:
                line_points[learning_rate] = trial.loss
            elif trial.loss <= max_loss:
                other_points.append((learning_rate, trial.loss))
        x = sorted(line_points)
        y, offset = [line_points[value] for value in x], index / len(searches)
        entries[label], line_flags = draw_flagged_line(axes, x, y, max_loss, offset, markersize=3.5, **style)
        flags |= line_flags
        axes.plot([x for x, _ in other_points], [y for _, y in other_points], ".", color=style["color"], alpha=0.35)
        axes.plot(*best_points[index], "*", color=style["color"], markersize=10)
    axes.set(xscale="log", xlim=(min_x / 1.2, max_x * 1.2), xlabel="learning rate", ylabel="final validation loss")
    format_log_ticks(axes.xaxis)
    return entries | flags


def _fit_loss_axis(axes: Axes, searches: Sequence[SearchResult]) -> float:
    """Show each best loss and the trials within a factor of 4 of its learning rate. Return the highest loss shown."""
    losses = [
        trial.loss
        for search in searches
        for trial in [*search.bracketing_trials, *search.trials]
        if abs(math.log2(_get_learning_rate(search, trial) / _get_learning_rate(search, search.best_trial))) < 2.01
        and math.isfinite(trial.loss)
    ] or [0.0]
    highest_best = max(filter(math.isfinite, (search.best_trial.loss for search in searches)), default=0.0)
    low, high = min(losses), min(max(losses), highest_best + abs(highest_best))
    margin = 0.08 * (high - low) or 0.1
    axes.set_ylim(low - margin, high + 3 * margin)
    return high
