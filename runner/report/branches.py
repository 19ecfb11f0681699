"""Runs that continue or extend others: a table of their parents, and their curves joined to those of the parents."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runner.report.figures.canvas import Axes, add_legend, format_count_axis, scale_loss_axis, wrap_text
from runner.report.figures.plot import Plot, draw_branch_line
from runner.report.formats import Table, TableRow
from runner.report.groups import Comparison, Sweep
from runner.report.page import Section
from runner.report.runs import LOSS, Run
from runner.report.stats import RANGES, compute_mean_curve
from runner.report.styles import get_marker_style
from runner.report.values import describe_metric, get_source_name, group_by
from runner.runs.ancestors import is_extension


def build_branch_sections(runs: Sequence[Run], comparisons: Sequence[Comparison]) -> list[Section]:
    """One section for all the runs whose first ancestors have the same model and data."""
    extended_runs = _find_extended_runs(runs)
    children = [run for run in runs if run.parent or run in extended_runs]
    best_children = [
        best.runs
        for comparison in comparisons
        for peers in group_by(comparison.groups, lambda group: (group.optimizer, group.values["schedule.name"]))
        if (best := Sweep([group for group in peers if group.runs[0].parent]).best)
    ]
    sections = []
    for index, members in enumerate(group_by(children, lambda run: run.root.workload), 1):
        rows = [_build_row(run, extended_runs.get(run)) for run in members]
        caption = "A run shares its parent's steps up to the branch step, and counts its own steps on from there."
        groups = [group for group in best_children if group[0].root.workload == members[0].root.workload]
        title = f"{members[0].root.title}: continued runs"
        plots = [plot_branches(groups)] if groups else []
        sections.append(Section(f"continued{index}", title, [Table("parents", "Parents", caption, rows)], plots))
    return sections


def plot_branches(children: Sequence[list[Run]]) -> Plot:
    """Each item of `children` has the seeds of one setting. A panel shows one source's loss, or else `val/loss`."""
    groups = _add_ancestors(children)
    descendants = [run for runs in reversed(groups) for run in runs]
    groups = [[_add_branch_rows(run, descendants) for run in runs] for runs in groups]
    source_metrics = [list(filter(get_source_name, runs[0].columns)) for runs in groups]
    metrics = list(dict.fromkeys(metric for names in source_metrics for metric in names or [LOSS]))
    parents = sorted({(run.parent.step, run.parent.is_data_change) for run, *_ in groups if run.parent})

    first_step = parents[0][0] // 2  # the steep start of training would flatten the branches

    def draw_panels(*panels: Axes) -> None:
        entries: dict[str, Any] = {}
        branch_entries: dict[str, Any] = {}
        for axes, metric in zip(panels, metrics, strict=True):
            for runs in groups:
                entries |= _draw_own_steps(axes, runs, metric, first_step)
            for step, is_data_change in parents:
                branch_entries |= draw_branch_line(axes, step, is_data_change)
            axes.set(xlabel="step", ylabel=wrap_text(describe_metric(metric), 40))
            format_count_axis(axes.xaxis)
            scale_loss_axis(axes)
        add_legend(panels[0], dict(sorted(entries.items())) | branch_entries)

    caption = (
        "The best continued setting of each optimizer, schedule and length, and the runs that it continues, from "
        "halfway to the first branch point, with no smoothing. A dashed line has a decaying schedule, and a marker is "
        f"the end of a run. Bands are {RANGES}"
    )
    if LOSS in metrics and any(is_data_change for _, is_data_change in parents):
        caption += " Where the data changed, so did the validation set: losses across that line are not comparable."
    size = (5.2, 3.3) if len(metrics) == 1 else (3.9, 3.3)
    return Plot("loss", "Continued runs, joined to their parents", caption, draw_panels, len(metrics), size)


def _add_ancestors(children: Sequence[list[Run]]) -> list[list[Run]]:
    """Return each group of seeds and those of its ancestors. A parent of several children occurs once."""
    groups = {}
    for runs in children:
        while runs:
            groups[frozenset(run.directory.resolve() for run in runs)] = runs
            parents = [run.parent.run for run in runs if run.parent and run.parent.run]
            runs = list({parent.directory.resolve(): parent for parent in parents}.values())
    return sorted(groups.values(), key=lambda runs: runs[0].parent.step if runs[0].parent else 0)


def _add_branch_rows(run: Run, descendants: list[Run]) -> Run:
    """Add each child's evaluation at its branch step, so that its line starts on that of `run`.

    `descendants` must be in descending order of branch step.
    """
    for child in descendants:
        parent = child.parent
        if parent and parent.run and not parent.is_data_change and parent.run.directory.samefile(run.directory):
            is_shared, is_later = child.columns["step"] <= parent.step, run.columns["step"] > parent.step
            metrics = [metric for metric in run.columns if metric in child.columns]
            columns = {key: np.append(child.columns[key][is_shared], run.columns[key][is_later]) for key in metrics}
            run = replace(run, columns=columns)
    return run


def _draw_own_steps(axes: Axes, runs: list[Run], metric: str, first_step: int) -> dict[str, Any]:
    """Draw from the branch step, or from `first_step` if there is no parent. Return the entry for the legend."""
    if any(metric not in run.columns for run in runs) or not (curve := compute_mean_curve(runs, metric)).x.size:
        return {}
    run, schedule = runs[0], runs[0].values["schedule.name"]
    start = max(int(np.searchsorted(curve.x, run.parent.step if run.parent else first_step, side="right")) - 1, 0)
    style = get_marker_style(run.optimizer)
    if schedule != "constant":
        style |= {"linestyle": "--", "linewidth": 1.1, "markerfacecolor": "white"}
    if curve.span is not None:
        low, high = (bound[start:] for bound in curve.span)
        axes.fill_between(curve.x[start:], low, high, color=style["color"], alpha=0.18, linewidth=0)
    (line,) = axes.plot(curve.x[start:], curve.mean[start:], markevery=[-1], **style)
    return {run.optimizer if schedule == "constant" else f"{run.optimizer}, {schedule}": line}


def _find_extended_runs(runs: Sequence[Run]) -> dict[Run, Run]:
    """Return the longest run that each extension began as a copy of."""
    extended_runs: dict[Run, Run] = {}
    for peers in group_by(sorted(runs, key=lambda run: run.step), lambda run: run.summary.get("lineage", run)):
        extended_runs |= {run: other for other in peers for run in peers if is_extension(run.summary, other.summary)}
    return extended_runs


def _build_row(run: Run, extended_run: Run | None) -> TableRow:
    row: TableRow = {"run": run.name, "optimizer": run.optimizer, "steps": run.steps}
    if extended_run:
        return row | {"parent": extended_run.name, "branch step": extended_run.step, "changed": "only the length"}
    assert run.parent
    changes = ", ".join(run.parent.changed_keys) or "nothing" if run.parent.run else "unknown: the parent is missing"
    return row | {"parent": run.parent.name, "branch step": run.parent.step, "changed": changes}
