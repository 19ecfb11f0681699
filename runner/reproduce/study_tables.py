"""The sweeps and the results table of a study whose arms may sweep settings."""

from runner.errors import UserError
from runner.report.compare import compare
from runner.report.formats import Table, TableRow, to_number
from runner.report.groups import Comparison, SeedGroup, Sweep
from runner.report.result import ComparisonResult
from runner.report.runs import TIME
from runner.report.stats import INTERVALS, estimate_mean
from runner.report.tables import format_final_loss
from runner.report.values import format_values

_TIMED_COLUMNS = {
    "train loss": ("train/loss", "{:.3f}"),
    "val perplexity": ("val/perplexity", "{:.3f}"),
    "test accuracy": ("test/accuracy", "{:.2%}"),
    "seconds": (TIME, "{:.1f}"),
    "in the optimizer": ("time/optimizer", "{:.1f}"),
    "refreshed left": ("foam/refresh_rate_left", "{:.1%}"),
    "refreshed right": ("foam/refresh_rate_right", "{:.1%}"),
}


def group_by_length(result: ComparisonResult) -> list[Comparison]:
    """Longest first."""
    runs = [run for arm in result.arms for run in arm.read_runs(arm.horizons[-1])]
    comparisons, skipped = compare(runs, pool_code=True)
    if skipped:
        raise UserError(f"cannot use the run {skipped[0].name}: {skipped[0].reason}")
    return comparisons


def list_sweeps(result: ComparisonResult) -> list[Sweep]:
    """One for each arm, in the study's order. All the arms must have one length."""
    (comparison,), labels = group_by_length(result), [arm.label for arm in result.arms]
    return sorted(comparison.sweeps, key=lambda sweep: labels.index(sweep.optimizer))


def sort_settings(sweep: Sweep) -> list[SeedGroup]:
    return sorted(sweep.groups, key=lambda group: list(sweep.get_swept_values(group).values()))


def build_study_table(sweeps: list[Sweep], timed: bool) -> Table:
    baseline, columns = sort_settings(sweeps[0])[0], _TIMED_COLUMNS if timed else {}
    baseline_losses = {run.seed: run.loss for run in baseline.runs}
    rows: list[TableRow] = []
    for sweep in sweeps:
        for group in sort_settings(sweep):
            has_gap = group is not baseline and group.loss and baseline.loss
            gap = estimate_mean(run.loss - baseline_losses[run.seed] for run in group.runs) if has_gap else None
            row: TableRow = {"method": sweep.optimizer, "setting": format_values(sweep.get_swept_values(group)) or None}
            row |= {"val loss": format_final_loss(group), "above the first row": to_number(gap)}
            rows.append(
                row | {name: to_number(group.estimate_metric(m), template) for name, (m, template) in columns.items()}
            )
    caption = (
        f"At step {baseline.steps}, over {len(baseline.runs)} seeds. ± gives {INTERVALS} The difference in validation "
        "loss is taken seed by seed."
    )
    if timed:
        hardware = {group.hardware or "mixed hardware" for sweep in sweeps for group in sweep.groups}
        caption += (
            " Train loss is the mean over the last logged steps. Refreshed is the fraction of checks that ended in a "
            f"decomposition. Timed on {'; '.join(sorted(hardware))}."
        )
    return Table("results", "Results", caption, rows)
