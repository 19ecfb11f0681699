"""The section on loss against FLOPs, for a tuned comparison across sizes and for a report on any runs."""

import json
import math
from collections.abc import Mapping, Sequence
from fractions import Fraction

from runner.report.compute_multipliers import (
    GROWS,
    MIN_TREND_SIZES,
    SHRINKS,
    Multiplier,
    ScalePoint,
    ScalingComparison,
    ScalingCurve,
    Trend,
    compare_scaling,
)
from runner.report.figures.compute import FLOPS_CAPTION, plot_loss_against_flops, plot_multipliers
from runner.report.formats import Number, Table, TableRow, TableValue, to_number
from runner.report.groups import Comparison, SeedGroup, get_mean_loss
from runner.report.page import Section
from runner.report.paired import ALPHA, UNSURE
from runner.report.result import LENGTH_KEYS, ArmAtHorizon
from runner.report.runs import Run, flatten_scalars
from runner.report.stats import INTERVALS, estimate_mean
from runner.report.styles import get_display_name
from runner.report.tables import DEFAULT_BASELINE
from runner.report.values import format_value, group_by

OUT_OF_RANGE = "outside the range"
MAX_LOG_FACTOR = 100  # a nearly flat curve can give a margin whose exponential overflows


def build_across_sections(arms: Sequence[ArmAtHorizon], key: str) -> list[Section]:
    """For `arms` that have each label once at each value of `key`. Empty unless `key` sets the model or the length."""
    by_value = group_by(arms, lambda arm: arm.arm.value)
    is_size_key = key.partition(".")[0] == "model" or key in LENGTH_KEYS
    if not is_size_key or len({_get_data_key(arm.group.runs[0]) for arm in arms}) > 1:
        return []
    groups_by_size = {f"{key}={peers[0].arm.value}": [arm.group for arm in peers] for peers in by_value}
    remaining_gains = {arm.group: arm.arm.search.remaining_gain or 0.0 for arm in arms}
    curves = _build_curves(groups_by_size, remaining_gains)
    return _build_sections("compute", f"Compute across {key}", curves, arms[0].label)


def build_model_size_sections(comparisons: Sequence[Comparison], baseline: str | None) -> list[Section]:
    """A section for each series of sizes of one model on the same data, with each optimizer's best settings."""
    counted = [c for c in comparisons if c.first_run.steps and _count_parameters(c)]
    families = group_by(counted, lambda c: (_get_data_key(c.first_run), _get_model(c).get("_target_")))
    all_series = [series for family in families for series in _group_by_length_rule(family)]
    sections = []
    for index, series in enumerate(all_series, 1):
        groups = [[sweep.best or sweep.groups[0] for sweep in comparison.sweeps] for comparison in series]
        curves = _build_curves(dict(zip(_label_sizes(series), groups, strict=True)), {})
        ranked = [group.optimizer for group in sorted(groups[-1], key=get_mean_loss)]
        names = [curve.optimizer for curve in curves]
        baseline_name = next((name for name in (baseline, DEFAULT_BASELINE, *ranked[::-1]) if name in names), None)
        steps = ", ".join(dict.fromkeys(str(comparison.first_run.steps) for comparison in series))
        title = f"{series[0].first_run.title}: loss against FLOPs, at {steps} steps"
        sections += _build_sections(f"compute{index}", title, curves, baseline_name)
    for section in sections:
        section.notes.append(
            "Each point is an optimizer's best setting at that size, scored on the seeds that chose it. The tuning may "
            "have been unequal, and the intervals do not allow for that. runner.compare --across tunes equally."
        )
    return sections


def _get_data_key(run: Run) -> str:
    """The workload without the model, and so equal for runs whose losses compare across sizes."""
    data, sections, *_ = json.loads(run.workload)
    return json.dumps([data, sections | {"model": None}], sort_keys=True)


def _get_model(comparison: Comparison) -> dict:
    return flatten_scalars(json.loads(comparison.first_run.workload)[1]["model"])


def _count_parameters(comparison: Comparison) -> int:
    """0 if all the runs are of a release that did not record it."""
    return max(run.parameter_count or 0 for group in comparison.groups for run in group.runs)


def _group_by_length_rule(family: Sequence[Comparison]) -> list[list[Comparison]]:
    """Series of two or more sizes, each once: all of `family`, or else those of equal steps or steps per parameter."""
    family = sorted(family, key=_count_parameters)
    candidates = [family]
    for peers in group_by(family, lambda comparison: comparison.first_run.batch_size):
        candidates += group_by(peers, lambda comparison: comparison.first_run.steps)
        for ratio in sorted(Fraction(c.first_run.steps, _count_parameters(c)) for c in peers):
            candidates.append([c for c in peers if c.first_run.steps == math.ceil(ratio * _count_parameters(c))])
    valid = [series for series in candidates if 1 < len(series) == len(set(map(_count_parameters, series)))]
    maximal = [series for series in valid if not any(set(series) < set(other) for other in valid)]
    return [duplicates[0] for duplicates in group_by(maximal, frozenset)]


def _label_sizes(series: Sequence[Comparison]) -> list[str]:
    """By the model's key that differs, if there is exactly one."""
    models = list(map(_get_model, series))
    keys = [key for key in models[0] if len({model.get(key) for model in models}) > 1]
    if len(keys) == 1 and len({model.get(keys[0]) for model in models}) == len(models):
        return [f"model.{keys[0]}={format_value(model.get(keys[0]))}" for model in models]
    return [f"parameters={_count_parameters(comparison):,}" for comparison in series]


def _build_curves(
    groups_by_size: Mapping[str, Sequence[SeedGroup]], remaining_gains: Mapping[SeedGroup, float]
) -> list[ScalingCurve]:
    """One for each optimizer that has two or more sizes, all with different FLOPs."""
    points: dict[str, list[ScalePoint]] = {}
    for size, groups in groups_by_size.items():
        for group in groups:
            if flops := _get_planned_flops(group) or max(map(_get_planned_flops, groups)):
                losses = {run.seed: run.loss for run in group.runs}
                point = ScalePoint(size, flops, losses, remaining_gains.get(group, 0.0))
                points.setdefault(group.optimizer, []).append(point)
    return [
        ScalingCurve(optimizer, sorted(series, key=lambda point: point.flops))
        for optimizer, series in points.items()
        if 1 < len(series) == len({point.flops for point in series})
    ]


def _get_planned_flops(group: SeedGroup) -> float:
    """At the last step, which a diverged run has not reached. 0 if no run recorded FLOPs."""
    records = [
        (step, flops) for run in group.runs for step, flops in zip(*run.get_series("flops"), strict=True) if step
    ]
    step, flops = max(records, default=(1, 0))
    return float(flops * (group.steps / step))


def _build_sections(name: str, title: str, curves: Sequence[ScalingCurve], baseline_name: str | None) -> list[Section]:
    if not curves:
        return []
    section = Section(name, title, [_build_loss_table(curves)], [plot_loss_against_flops(curves)])
    baseline = next((curve for curve in curves if curve.optimizer == baseline_name), None)
    if baseline and (comparisons := compare_scaling([curve for curve in curves if curve is not baseline], baseline)):
        section.tables[:0] = [_build_multiplier_table(comparisons), _build_trend_table(comparisons)]
        section.findings = list(map(format_trend_sentence, comparisons))
        if any(comparison.multipliers for comparison in comparisons):
            section.plots.append(plot_multipliers(comparisons))
        if any(len(curve.finite_points) == 2 for curve in curves):
            section.notes.append(
                "A curve of two sizes is interpolated by a straight line, whose error is not in the intervals. That "
                "overstates the FLOPs that such a curve needs between its sizes. Add a third size."
            )
    return [section]


def format_trend_sentence(comparison: ScalingComparison) -> str:
    subject, baseline = (get_display_name(curve.optimizer) for curve in (comparison.subject, comparison.baseline))
    claim = f"{subject} against {baseline}: we {UNSURE} whether the lead grows or shrinks with size"
    if not (trend := comparison.trend):
        return f"{claim}. {_explain_missing_trend(comparison)}"
    if comparison.verdict != UNSURE:
        claim = f"{subject}'s lead over {baseline} {comparison.verdict} with size"
        if max(trend.first.value, trend.last.value) < 1:
            claim = f"{baseline}'s lead over {subject} {SHRINKS if comparison.verdict == GROWS else GROWS} with size"
    first, last = (f"{each.value:.2f} at {each.size}" for each in (trend.first, trend.last))
    return f"{claim} ({subject}'s compute multiplier is {first} and {last}; p = {trend.difference.p:.2g})."


def _explain_missing_trend(comparison: ScalingComparison) -> str:
    curves = comparison.subject, comparison.baseline
    if remarks := [_describe_dominated_point(curve, point) for curve in curves for point in curve.dominated_points]:
        return " ".join(remarks)
    if len(comparison.seeds) < 2:
        return "That needs two or more seeds that both optimizers have at every size."
    if min(len(curve.points) for curve in curves) < MIN_TREND_SIZES:
        return f"That needs {MIN_TREND_SIZES} or more sizes."
    return "Fewer than two sizes have a multiplier whose interval lies within the measured range. Add sizes or seeds."


def _describe_dominated_point(curve: ScalingCurve, point: ScalePoint) -> str:
    problem = "diverged" if math.isinf(point.mean_loss) else "is no better than at a smaller size"
    return f"At {point.size}, {get_display_name(curve.optimizer)} {problem}."


def _build_loss_table(curves: Sequence[ScalingCurve]) -> Table:
    rows: list[TableRow] = [
        {
            "optimizer": curve.optimizer,
            "size": point.size,
            "FLOPs": Number(point.flops, "{:.3g}"),
            "val loss": to_number(estimate_mean(point.losses.values())) if point in curve.finite_points else "diverged",
            "seeds": len(point.losses),
        }
        for curve in curves
        for point in curve.points
    ]
    return Table("losses", "Final loss at each size", f"{FLOPS_CAPTION} ± gives {INTERVALS}", rows)


def _build_multiplier_table(comparisons: Sequence[ScalingComparison]) -> Table:
    rows: list[TableRow] = []
    for comparison in comparisons:
        subject, baseline = comparison.subject, comparison.baseline
        for point in subject.points:
            row: TableRow = {"optimizer": subject.optimizer, "against": baseline.optimizer, "size": point.size}
            if multiplier := comparison.multipliers.get(point.size):
                row |= _build_multiplier_cells(multiplier, comparison)
            elif point in subject.dominated_points:
                row |= {"multiplier": "none", "remark": _describe_dominated_point(subject, point)}
            else:
                row |= {"multiplier": OUT_OF_RANGE, "remark": "Neither loss at this size is on the other's curve."}
            rows.append(row)
    caption = (
        "The multiplier is the FLOPs that the baseline needs for a loss, over those that the optimizer needs, so above "
        "1 is better. That loss is the optimizer's own at each size, or the baseline's where the baseline's curve does "
        "not cover it or its interval. The other curve is interpolated between sizes, and never extrapolated. Where "
        "both have two or more seeds in common at every size, only those count, and they give the 95% interval. It is "
        f"widened by the difference from linear interpolation. {FLOPS_CAPTION}"
    )
    return Table("multiplier-values", "Compute multiplier at each size", caption, rows)


def _build_multiplier_cells(multiplier: Multiplier, comparison: ScalingComparison) -> TableRow:
    low, high = map(_format_factor, multiplier.interval) if multiplier.interval else (None, None)
    anchors = comparison.baseline if multiplier.is_baseline_loss else comparison.subject
    return {
        "multiplier": _format_factor(multiplier.value),
        "ci95 low": low,
        "ci95 high": high,
        "at val loss": Number(multiplier.loss),
        "loss of": get_display_name(anchors.optimizer),
        "FLOPs": Number(multiplier.baseline_flops / multiplier.value, "{:.3g}"),
        "baseline's FLOPs": Number(multiplier.baseline_flops, "{:.3g}"),
    }


def _build_trend_table(comparisons: Sequence[ScalingComparison]) -> Table:
    rows: list[TableRow] = [
        {
            "optimizer": comparison.subject.optimizer,
            "against": comparison.baseline.optimizer,
            "verdict": comparison.verdict,
            **(_build_trend_cells(trend) if trend else {"remark": _explain_missing_trend(comparison)}),
        }
        for comparison in comparisons
        for trend in [comparison.trend]
    ]
    caption = (
        "The factor by which the multiplier changes from the highest loss to the lowest, of those whose interval lies "
        "within the measured range. It must exceed the margin, upwards or downwards, which allows for interpolation, "
        "for more tuning where that is known, and for the noise of a seed. p is from a paired t-test, after Holm's "
        f"correction over this table, and a verdict needs p below {ALPHA}."
    )
    return Table("trend", "Does the multiplier grow with size?", caption, rows)


def _build_trend_cells(trend: Trend) -> TableRow:
    margin = trend.difference.margin
    return {
        "from": trend.first.size,
        "to": trend.last.size,
        "factor": _format_factor(trend.last.value / trend.first.value),
        "margin": _format_factor(math.exp(margin) if margin < MAX_LOG_FACTOR else math.inf),
        "p": Number(trend.difference.p, "{:.2g}"),
    }


def _format_factor(value: float) -> TableValue:
    return Number(value, "{:.2f}") if 0 < value < math.inf else OUT_OF_RANGE
