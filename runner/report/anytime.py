"""One schedule-free run against the end points of baselines that were tuned and decayed for each horizon.

A horizon is the number of steps that a run is planned to take.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from runner.report.figures.canvas import Axes, add_legend, format_count_axis, scale_loss_axis
from runner.report.figures.plot import Plot, draw_band, draw_range_bars
from runner.report.formats import Number, Table, TableRow, to_number
from runner.report.groups import Comparison, SeedGroup, Sweep
from runner.report.runs import LOSS
from runner.report.stats import INTERVALS, RANGES, Estimate, compute_mean_curve, estimate_mean
from runner.report.styles import get_display_name, get_line_style
from runner.report.tables import build_best_setting_cells, find_target, format_crossing
from runner.report.values import group_by

_SCHEDULE_STYLES: dict[str, dict[str, Any]] = {
    "linear": {"linestyle": "--", "fillstyle": "left"},
    "wsd": {"linestyle": "-.", "fillstyle": "bottom"},
}


@dataclass
class AnytimeSeries:
    """One optimizer under one schedule."""

    label: str
    sweeps: dict[int, Sweep]  # by horizon. An anytime series is also read at any horizon before its longest
    is_anytime: bool

    @property
    def longest(self) -> Sweep:
        return self.sweeps[max(self.sweeps)]

    def get_sweep(self, horizon: int) -> Sweep | None:
        return self.sweeps.get(horizon, self.longest if self.is_anytime and horizon <= max(self.sweeps) else None)

    def estimate_loss(self, horizon: int) -> Estimate | None:
        """Interpolated between evaluations. None before the first, and where no setting has a loss."""
        if not (sweep := self.get_sweep(horizon)) or not sweep.best:
            return None
        curves = [run.get_series(LOSS) for run in sweep.best.runs]
        if any(horizon < steps[0] for steps, _ in curves):
            return None
        return estimate_mean(float(np.interp(horizon, *curve)) for curve in curves)


def find_anytime_series(comparisons: Sequence[Comparison]) -> list[AnytimeSeries]:
    """From the comparisons of one workload and batch size. Empty unless both kinds of run have a result."""
    groups = sorted((group for comparison in comparisons for group in comparison.groups), key=lambda g: g.steps)
    anytime, scheduled = [], []
    for peers in group_by(groups, lambda group: (group.optimizer, group.values["schedule.name"])):
        optimizer, schedule = peers[0].optimizer, peers[0].values["schedule.name"]
        sweeps = {each[0].steps: Sweep(each) for each in group_by(peers, lambda group: group.steps)}
        if schedule != "constant":
            scheduled.append(AnytimeSeries(f"{optimizer}, {schedule}", sweeps, is_anytime=False))
        elif peers[0].runs[0].schedule_free:  # a shorter run may be the start of the longest, so it is no further seed
            anytime.append(AnytimeSeries(optimizer, {max(sweeps): sweeps[max(sweeps)]}, is_anytime=True))
    has_results = [any(sweep.best for each in kind for sweep in each.sweeps.values()) for kind in (anytime, scheduled)]
    return anytime + scheduled if all(has_results) else []


def list_horizons(all_series: Sequence[AnytimeSeries]) -> list[int]:
    return sorted({horizon for series in all_series for horizon in series.sweeps})


def plot_anytime(all_series: Sequence[AnytimeSeries]) -> Plot:
    """The left panel has the losses, and the right one their differences from the first series that has any."""
    horizons = list_horizons(all_series)
    losses = [{h: loss for h in horizons if (loss := series.estimate_loss(h))} for series in all_series]
    drawn = [(series, by_horizon) for series, by_horizon in zip(all_series, losses, strict=True) if by_horizon]
    baseline, baseline_losses = drawn[0] if drawn else (all_series[0], {})

    def draw_panels(loss_axes: Axes, gap_axes: Axes) -> None:
        entries = {}
        for series, by_horizon in drawn:
            optimizer, style = series.longest.optimizer, _get_series_style(series)
            if series.is_anytime and series.longest.best:
                curve = compute_mean_curve(series.longest.best.runs)
                draw_band(loss_axes, curve, optimizer).set(marker="" if len(curve.x) > 1 else ".", linestyle="-")
            else:
                draw_range_bars(loss_axes, list(by_horizon), list(by_horizon.values()), optimizer)
                loss_axes.plot(list(by_horizon), [loss.mean for loss in by_horizon.values()], **style)
            gaps = {h: loss.mean - baseline_losses[h].mean for h, loss in by_horizon.items() if h in baseline_losses}
            (entries[series.label],) = gap_axes.plot(list(gaps), list(gaps.values()), **style)
        loss_axes.set_ylabel("validation loss")
        gap_axes.set_ylabel(f"loss above {get_display_name(baseline.label)}'s")
        for axes in (loss_axes, gap_axes):
            axes.set(xlabel="step", xlim=(0, 1.04 * horizons[-1]))
            format_count_axis(axes.xaxis)
        if entries:
            scale_loss_axis(loss_axes)
            add_legend(loss_axes, entries)

    caption = (
        "A solid line is one setting of a method whose learning rate never decays, with no smoothing. A marker on a "
        f"broken line is the end of a run that was decayed for that horizon. Bands and bars are {RANGES}"
    )
    sweeps = [(series.label, h, sweep) for series in all_series for h, sweep in series.sweeps.items()]
    if diverged := [f"{label} at {horizon} steps" for label, horizon, sweep in sweeps if not sweep.best]:
        caption += f" Missing, as every setting had a diverged seed: {'; '.join(diverged)}."
    return Plot("anytime", "Anytime training", caption, draw_panels, panel_count=2, size=(4.2, 3.6))


def _get_series_style(series: AnytimeSeries) -> dict[str, Any]:
    style = get_line_style(series.longest.optimizer)
    if series.is_anytime:
        return style | {"linestyle": "-"}
    schedule = series.longest.groups[0].values["schedule.name"]
    return style | {"linewidth": 0.9} | _SCHEDULE_STYLES.get(schedule, {"linestyle": ":", "fillstyle": "none"})


def describe_untuned_series(all_series: Sequence[AnytimeSeries]) -> str:
    """A sentence for a caption, or an empty string."""
    labels = [series.label for series in all_series if any(len(each.groups) == 1 for each in series.sweeps.values())]
    return f" Untuned, with a single trial at some horizon: {'; '.join(labels)}." if labels else ""


def build_anytime_table(all_series: Sequence[AnytimeSeries]) -> Table:
    rows: list[TableRow] = [
        {
            "steps": horizon,
            "method": series.label,
            "val loss": to_number(series.estimate_loss(horizon)) if sweep.best else "diverged",
            "taken from": _describe_loss_source(sweep.best, horizon) if sweep.best else None,
            "seeds": len(sweep.best.runs) if sweep.best else None,
            "trials": len(sweep.groups),
            **build_best_setting_cells(sweep),
        }
        for horizon in list_horizons(all_series)
        for series in all_series
        if (sweep := series.get_sweep(horizon))
    ]
    caption = f"A schedule-free method keeps one setting; a baseline has its best for each horizon. ± gives {INTERVALS}"
    return Table("anytime-losses", "Loss at each horizon", caption, rows)


def build_steps_saved_table(
    all_series: Sequence[AnytimeSeries], pairs: Sequence[tuple[AnytimeSeries, AnytimeSeries]] = ()
) -> Table:
    """Each anytime series against each scheduled one, and then the first of each of `pairs` against the second."""
    pairs = [*((a, b) for a in all_series for b in all_series if a.is_anytime and not b.is_anytime), *pairs]
    rows: list[TableRow] = []
    for series, baseline in pairs:
        for horizon in list_horizons(all_series):
            if (group := series.longest.best) and (target := baseline.estimate_loss(horizon)):
                crossing = find_target(group, target.mean, "step")
                bound = "≥ " if crossing and crossing.is_upper_bound else ""
                rows.append(
                    {
                        "schedule-free": series.label,
                        "baseline": baseline.label,
                        "baseline steps": horizon,
                        "baseline loss": Number(target.mean),
                        "steps to match": format_crossing(crossing, "{:.0f}") if crossing else f"not in {group.steps}",
                        "steps saved": Number(1 - crossing.x / horizon, "{:.1%}", bound=bound) if crossing else None,
                    }
                )
    caption = (
        "Where the schedule-free mean curve first meets a baseline's mean final loss, interpolated linearly between "
        "evaluations. A negative saving means that it took more steps."
    )
    return Table("anytime-steps-saved", "Steps saved", caption, rows)


def _describe_loss_source(group: SeedGroup, step: int) -> str:
    evaluated_steps = [run.get_series(LOSS)[0] for run in group.runs]
    if any(step < steps[0] for steps in evaluated_steps):
        return "before the first evaluation"
    if step == group.steps:
        return "end of run"
    return "evaluation on the way" if all(step in steps for steps in evaluated_steps) else "linear interpolation"
