"""Batch sizes beside each other, at an equal number of examples."""

from collections.abc import Sequence
from typing import Any

from runner.report.figures.canvas import Axes, add_legend
from runner.report.figures.plot import Plot, draw_range_bars
from runner.report.formats import Table, TableRow, to_number
from runner.report.groups import Comparison
from runner.report.runs import TIME
from runner.report.stats import INTERVALS, RANGES
from runner.report.styles import get_marker_style
from runner.report.tables import build_best_setting_cells
from runner.report.values import group_by

MAX_ROUNDING = 0.1  # the largest fraction of a budget that rounding up may add


def group_by_budget(comparisons: Sequence[Comparison]) -> list[list[Comparison]]:
    """Of one workload: the sets of batch sizes whose lengths are one budget, each rounded up to a whole step."""
    budgets: list[list[Comparison]] = []
    for budget in sorted({_count_examples(comparison) for comparison in comparisons}):
        members = [
            c
            for c in comparisons
            if 0 <= _count_examples(c) - budget < min(c.first_run.batch_size, MAX_ROUNDING * budget)
        ]
        if len(members) > 1 and not any(set(members) <= set(previous) for previous in budgets):
            budgets.append(sorted(members, key=lambda comparison: comparison.first_run.batch_size))
    return budgets


def describe_budget(comparisons: Sequence[Comparison]) -> str:
    shortest = min(comparisons, key=_count_examples)
    ended = [run for group in shortest.best for run in group.runs if run.get_series("tokens")[0].size]
    return f"{ended[0].get_series('tokens')[1][-1]:,.0f} tokens" if ended else f"{_count_examples(shortest):,} examples"


def build_batch_size_table(comparisons: Sequence[Comparison]) -> Table:
    rows: list[TableRow] = [
        {
            "optimizer": sweep.optimizer,
            "batch size": comparison.first_run.batch_size,
            "steps": comparison.first_run.steps,
            "examples": _count_examples(comparison),
            "val loss": to_number(best.loss) if best else "diverged",
            "seconds": to_number(best.estimate_metric(TIME), "{:.1f}") if best and best.hardware else None,
            "seeds": len(best.runs) if best else None,
            "trials": len(sweep.groups),
            **build_best_setting_cells(sweep),
        }
        for comparison in comparisons
        for sweep in comparison.sweeps
        for best in [sweep.best]
    ]
    if len({group.hardware for comparison in comparisons for group in comparison.best}) > 1:
        rows = [row | {"seconds": None} for row in rows]
    rows.sort(key=lambda row: str(row["optimizer"]))
    caption = (
        "Each optimizer's best setting at each batch size. The lengths differ only by rounding up to a whole step. "
        f"± gives {INTERVALS}"
    )
    return Table("losses", "Final loss by batch size", caption, rows)


def plot_batch_sizes(comparisons: Sequence[Comparison]) -> Plot:
    def draw_losses(axes: Axes) -> None:
        entries: dict[str, Any] = {}
        for groups in group_by((s for c in comparisons for s in c.best), lambda group: group.optimizer):
            name, sizes = groups[0].optimizer, [group.runs[0].batch_size for group in groups]
            losses = [group.loss for group in groups if group.loss]
            draw_range_bars(axes, sizes, losses, name)
            (entries[name],) = axes.plot(sizes, [loss.mean for loss in losses], **get_marker_style(name))
        sizes = [comparison.first_run.batch_size for comparison in comparisons]
        axes.set(xscale="log", xlabel="batch size", ylabel="final validation loss")
        axes.set_xticks(sizes, map(str, sizes))
        axes.minorticks_off()
        add_legend(axes, entries)

    caption = f"Each optimizer's best setting at each batch size, where one did not diverge. Bars are {RANGES}"
    return Plot("loss", f"Final loss after {describe_budget(comparisons)}", caption, draw_losses)


def _count_examples(comparison: Comparison) -> int:
    return comparison.first_run.example_count
