"""The tables of a report, and the cells that they have in common with those of a tuned comparison."""

from collections.abc import Mapping

from runner.report.formats import Number, Table, TableRow, TableValue, to_number
from runner.report.groups import Comparison, SeedGroup, Sweep, get_mean_loss
from runner.report.paired import UNSURE, compare_best_settings
from runner.report.runs import TIME
from runner.report.stats import INTERVALS, Crossing, compute_mean_curve, estimate_mean, find_crossing
from runner.report.values import format_key
from runner.runs.summaries import filter_task_metrics

DEFAULT_BASELINE = "adamw"
TARGET_CAPTION = (
    "Steps and seconds are where the mean curve over seeds first reaches the target, interpolated linearly between "
    "evaluations; ≤ means that the first evaluation had reached it. A run with a decaying schedule might get there "
    "sooner if it were planned to end sooner."
)


def results_table(comparison: Comparison) -> Table:
    differences, rows = compare_best_settings(comparison), []
    for index, sweep in enumerate(comparison.sweeps):
        difference = differences.get((sweep.optimizer, comparison.sweeps[0].optimizer))
        ties_with_best = index == 0 or (difference is not None and difference.verdict == UNSURE)
        row: TableRow = {"optimizer": sweep.optimizer}
        row |= _build_score_cells(sweep.best, ties_with_best) if sweep.best else {"val loss": "diverged"}
        row |= {"trials": len(sweep.groups), "diverged runs": sum(group.diverged_count for group in sweep.groups)}
        rows.append(row | build_best_setting_cells(sweep))
    caption = (
        f"Each optimizer's best setting at its last step. ± gives {INTERVALS} Trials are the settings tried. A setting "
        "with a diverged seed cannot be best. Settings are compared on the seeds that they share, and the seeds that "
        "chose one also score it, which flatters an optimizer with many trials. Bold marks the lowest loss, and those "
        "that a paired test cannot tell from it."
    )
    if len({len(sweep.groups) for sweep in comparison.sweeps}) > 1:
        caption += " The optimizers here had unequal numbers of trials."
    return Table("results", "Final loss", caption, rows)


def build_differences_table(comparison: Comparison) -> Table:
    rows: list[TableRow] = [
        {
            "optimizer": optimizer,
            "against": other_optimizer,
            "difference": difference.to_cell(),
            "seeds": difference.seed_count,
            "p": Number(difference.p, "{:.2g}"),
            "verdict": difference.verdict,
        }
        for (optimizer, other_optimizer), difference in compare_best_settings(comparison).items()
    ]
    caption = (
        "The difference in final validation loss between the best settings, seed by seed, with its 95% interval. p is "
        "from a paired t-test, after Holm's correction. The same seeds also chose the settings, and the optimizers may "
        "not have been tuned equally, so these verdicts are optimistic. runner.compare uses fresh seeds."
    )
    return Table("differences", "Differences", caption, rows)


def build_speed_table(comparison: Comparison, baseline: str | None = None, target: float | None = None) -> Table:
    """Steps and seconds to a target loss. `comparison` must have an optimizer that did not diverge."""
    best = {group.optimizer: group for group in comparison.best}
    worst = comparison.best[-1]
    baseline = baseline or (DEFAULT_BASELINE if DEFAULT_BASELINE in best else worst.optimizer)
    baseline_group = best.get(baseline)
    origin = "" if target is not None else f", the final loss of {(baseline_group or worst).optimizer}"
    target = get_mean_loss(baseline_group or worst) if target is None else target
    baseline_steps = find_target(baseline_group, target, "step") if baseline_group else None
    baseline_seconds = find_target(baseline_group, target, TIME) if baseline_group else None
    is_mixed = any(group.hardware is None or group.hardware != worst.hardware for group in best.values())
    rows: list[TableRow] = []
    for group in best.values():
        steps, seconds = find_target(group, target, "step"), find_target(group, target, TIME)
        is_comparable = baseline_group and group.hardware and group.hardware == baseline_group.hardware
        rows.append(
            {
                "optimizer": group.optimizer,
                "steps to target": format_crossing(steps, "{:.0f}"),
                "speed-up in steps": _compute_speed_up(baseline_steps, steps),
                "seconds to target": format_crossing(seconds, "{:.1f}") if group.hardware else None,
                "speed-up in time": _compute_speed_up(baseline_seconds, seconds) if is_comparable else None,
                "total seconds": to_number(group.estimate_metric(TIME), "{:.1f}") if group.hardware else None,
                "optimizer share": _compute_optimizer_fraction(group),
                "refresh rate": to_number(group.estimate_metric("foam/refresh_rate"), "{:.1%}"),
                "hardware": (group.hardware or "mixed, so not timed") if is_mixed else None,
            }
        )
    caption = f"The target is a validation loss of {target:.4f}{origin}. {TARGET_CAPTION} "
    if baseline_group is None:
        caption += f"There are no speed-ups, since {baseline} has no result here. "
    elif baseline_steps is None:
        caption += f"There are no speed-ups, since {baseline} does not reach the target. "
    else:
        caption += f"Speed-ups are over {baseline}. "
    caption += "Times compare only on the same hardware. " if is_mixed else f"Timed on {worst.hardware}. "
    return Table("speed", "Speed", f"{caption}± gives {INTERVALS}", rows)


def build_settings_table(comparison: Comparison) -> Table:
    rows: list[TableRow] = [
        {
            "optimizer": sweep.optimizer,
            "setting": sweep.describe_setting(group),
            **_build_score_cells(group),
            "diverged runs": group.diverged_count,
            "code": ", ".join(sorted({run.code for run in group.runs})),
            "runs": ", ".join(run.name for run in group.runs),
        }
        for sweep in comparison.sweeps
        for group in sorted(sweep.groups, key=get_mean_loss)
    ]
    return Table("settings", "All settings", f"Every setting at its last step. ± gives {INTERVALS}", rows)


def format_final_loss(group: SeedGroup, bold: bool = False) -> TableValue:
    if group.loss is None:
        return f"{group.diverged_count} of {len(group.runs)} seeds diverged"
    return Number(group.loss.mean, None, group.loss.ci_half_width, bold=bold)


def build_loss_row(label: str, groups: Mapping[str, SeedGroup]) -> TableRow:
    """A row with a final loss in each column that `groups` names."""
    return {"method": label, **{column: format_final_loss(group) for column, group in groups.items()}}


def build_best_setting_cells(sweep: Sweep) -> TableRow:
    boundaries = ", ".join(f"{side} {format_key(key)}" for key, side in sweep.boundary_sides.items())
    setting = sweep.describe_setting(sweep.best) if sweep.best else None
    return {"best setting": setting, "on grid edge": boundaries or None}


def find_target(group: SeedGroup, target: float, against: str) -> Crossing | None:
    """The steps or seconds to a target loss. Every table takes them from the mean curve."""
    return None if group.diverged_count else find_crossing(compute_mean_curve(group.runs, against=against), target)


def format_crossing(crossing: Crossing | None, template: str) -> TableValue:
    return Number(crossing.x, template, bound="≤ " if crossing.is_upper_bound else "") if crossing else "not reached"


def _build_score_cells(group: SeedGroup, bold: bool = False) -> TableRow:
    added = filter_task_metrics(group.runs[0].final_metrics)
    metrics = sorted(["test/loss", *added], key=lambda metric: metric.startswith("test/"))
    scores = {
        metric.replace("/", " ", 1): to_number(group.estimate_metric(metric), get_metric_template(metric))
        for metric in metrics
    }
    return {"val loss": format_final_loss(group, bold), **scores, "seeds": len(group.runs)}


def get_metric_template(metric: str) -> str | None:
    return "{:.2%}" if metric.endswith("/accuracy") else None


def _compute_speed_up(baseline: Crossing | None, crossing: Crossing | None) -> TableValue:
    if not baseline or not crossing or (baseline.is_upper_bound and crossing.is_upper_bound) or not crossing.x:
        return None
    bound = "≤ " if baseline.is_upper_bound else "≥ " if crossing.is_upper_bound else ""
    return Number(baseline.x / crossing.x, "{:.2f}×", bound=bound)


def _compute_optimizer_fraction(group: SeedGroup) -> TableValue:
    metrics = [run.final_metrics for run in group.runs]
    if not group.hardware or not all(each.get(TIME) and "time/optimizer" in each for each in metrics):
        return None
    return to_number(estimate_mean(each["time/optimizer"] / each[TIME] for each in metrics), "{:.1%}")
