"""What a report holds, in order."""

import json
from collections.abc import Sequence

from runner.report.anytime import (
    build_anytime_table,
    build_steps_saved_table,
    describe_untuned_series,
    find_anytime_series,
    plot_anytime,
)
from runner.report.batch_sizes import build_batch_size_table, describe_budget, group_by_budget, plot_batch_sizes
from runner.report.caveats import list_caveats
from runner.report.compute_sections import build_model_size_sections
from runner.report.figures.diagnostics import plot_diagnostics
from runner.report.figures.foam import plot_foam_traces
from runner.report.figures.sensitivity import plot_heat_maps, plot_sensitivities
from runner.report.formats import Table, TableRow, to_number
from runner.report.groups import Comparison
from runner.report.losses import plot_losses, plot_task_metrics, plot_unfinished_runs
from runner.report.page import Section
from runner.report.runs import LOSS, Run, SkippedRun, flatten_scalars
from runner.report.stats import estimate_mean
from runner.report.tables import build_differences_table, build_settings_table, build_speed_table, results_table
from runner.report.values import format_value, group_by


def build_result_sections(
    comparisons: Sequence[Comparison], baseline: str | None, target: float | None
) -> list[Section]:
    sections = build_model_size_sections(comparisons, baseline)
    titles = _build_workload_titles([comparison.first_run for comparison in comparisons])
    trained = [comparison for comparison in comparisons if comparison.first_run.steps]
    workloads = group_by(trained, lambda comparison: comparison.first_run.workload)
    for index, members in enumerate((budget for workload in workloads for budget in group_by_budget(workload)), 1):
        title = f"{titles[members[0].first_run.workload]}: batch sizes at {describe_budget(members)}"
        plots = [plot_batch_sizes(members)] if any(comparison.best for comparison in members) else []
        sections.append(
            Section(f"batch-sizes{index}", title, [build_batch_size_table(members)], plots, list_caveats(members))
        )
    families = group_by(
        comparisons, lambda comparison: (comparison.first_run.workload, comparison.first_run.batch_size)
    )
    for index, family in enumerate(families, 1):
        title = f"{titles[family[0].first_run.workload]}, batch size {family[0].first_run.batch_size}"
        prefix = f"group{index}-" if len(families) > 1 else ""
        if anytime := find_anytime_series([comparison for comparison in family if comparison in trained]):
            tables = [build_anytime_table(anytime), build_steps_saved_table(anytime)]
            plots = [plot_anytime(anytime)]
            plots[0].caption += describe_untuned_series(anytime)
            sections.append(Section(f"{prefix}horizons", f"{title}: anytime", tables, plots, list_caveats(family)))
        for comparison in family:
            steps = comparison.first_run.steps
            speed = [build_speed_table(comparison, baseline, target)] if comparison.best and steps else []
            paired = [table for table in [build_differences_table(comparison)] if table.rows]
            tables = [results_table(comparison), *paired, *speed, build_settings_table(comparison)]
            plot_functions = (
                (plot_losses, plot_task_metrics, plot_sensitivities, plot_foam_traces, plot_heat_maps) if steps else ()
            )
            plots = [plot for plot_function in plot_functions for plot in plot_function(comparison)]
            plots += plot_diagnostics({group.optimizer: group.runs[0].directory for group in comparison.best}, steps)
            notes = list_caveats([comparison])
            sections.append(Section(f"{prefix}{steps}steps", f"{title}: {steps} steps", tables, plots, notes))
    return sections


def build_unfinished_sections(runs: Sequence[Run]) -> list[Section]:
    """Runs that are still going, or were stopped, and have been scored at least once."""
    scored = [run for run in runs if run.status in ("running", "stopped") and run.get_series(LOSS)[0].size]
    sections, titles = [], _build_workload_titles(scored)
    for index, members in enumerate(group_by(scored, lambda run: run.workload), 1):
        rows: list[TableRow] = [
            {
                "run": run.name,
                "optimizer": run.optimizer,
                "status": run.status,
                "step": int(run.get_series(LOSS)[0][-1]),
                "of": run.steps,
                "val loss so far": to_number(estimate_mean(run.get_series(LOSS)[1][-1:].tolist())),
            }
            for run in members
        ]
        caption = "These runs are unfinished, and are not ranked. One that was killed still counts as running."
        table = Table("progress", "Not finished", caption, rows)
        title = f"{titles[members[0].workload]}: runs that are not finished"
        sections.append(Section(f"unfinished{index}", title, [table], [plot_unfinished_runs(members)]))
    return sections


def build_problem_sections(diverged: Sequence[Run], skipped: Sequence[SkippedRun]) -> list[Section]:
    tables = []
    if diverged:
        rows: list[TableRow] = [
            {"run": run.name, "optimizer": run.optimizer, "seed": run.seed, "step": run.step} for run in diverged
        ]
        tables.append(Table("diverged", "Diverged", "The settings of these runs have no loss and no rank.", rows))
    if skipped:
        rows = [{"run": name, "reason": reason} for name, reason in skipped]
        tables.append(Table("left-out", "Left out", "These runs are in no result and no ranking.", rows))
    return [Section("runs", "Runs without a result", tables)] if tables else []


def _build_workload_titles(runs: Sequence[Run]) -> dict[str, str]:
    """The names of the model and the data, with whatever tells apart the workloads that share them."""
    titles = {}
    for same_title_runs in group_by(runs, lambda run: run.title):
        details = {}
        for run in same_title_runs:
            data, parts, secret_digests = json.loads(run.workload)
            details[run.workload] = flatten_scalars({"data": str(data)[:12], **parts}) | secret_digests
        keys = sorted({key for values in details.values() for key in values})
        differing = [key for key in keys if len({values.get(key) for values in details.values()}) > 1]
        for workload, values in details.items():
            detail = ", ".join(f"{key}={format_value(values.get(key))}" for key in differing)
            titles[workload] = same_title_runs[0].title + (f" ({detail})" if detail else "")
    return titles
