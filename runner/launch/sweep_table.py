"""The table of results that is printed at the end of a sweep."""

import math
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from runner.errors import UserError
from runner.runs import records, summaries
from runner.runs.records import RunSummary


class _TableRow(NamedTuple):
    label: str
    run_directory: Path
    note: str
    summary: RunSummary


def format_sweep_table(job_results: list[dict[str, str]]) -> str:
    """For each workload, list the finished runs by ascending loss and then the other runs. Errors come last."""
    rows_by_workload, error_lines = defaultdict(list), []
    for result in job_results:
        try:
            if "error" in result:
                raise UserError(result["error"])
            run_directory = Path(result["directory"])
            summary = records.read_summary(run_directory)
            row = _TableRow(result["label"], run_directory, result["note"], summary)
            rows_by_workload[summaries.get_workload_key(summary)].append(row)
        except UserError as error:
            error_lines.append(f"  {result['label']}: {str(error).splitlines()[0]}")

    lines = []
    if len(rows_by_workload) > 1:
        lines.append("\nThe jobs differ in model or data, so each workload is ranked separately.")
    for rows in rows_by_workload.values():
        lines += _format_ranking(rows)
    if error_lines:
        lines += ["\nfailed", *error_lines]
    return "\n".join(lines)


def _format_ranking(rows: list[_TableRow]) -> list[str]:
    names, width = rows[0].summary["settings"]["names"], max(len(row.label) for row in rows)
    lines = [f"\n{names['model']} on {names['dataset']}", f"  val/loss  status      step  {'job':{width}}  directory"]
    first_labels: dict[Path, str] = {}  # jobs have the same run if they differ only in keys outside its identity
    for label, run_directory, note, summary in sorted(rows, key=_get_sort_key):
        loss = "-" if summary.get("val/loss") is None else summaries.format_metric(summary["val/loss"])
        first_label = first_labels.setdefault(run_directory, label)
        location = run_directory.name if first_label == label else f"(the same run as {first_label})"
        line = f"  {loss:>8}  {summary['status']:8}  {summary['step']:6}  {label:{width}}  {location} {note}"
        lines.append(line.rstrip())
    return lines


def _get_sort_key(row: _TableRow) -> float:
    return row.summary["val/loss"] if row.summary["status"] == "finished" else math.inf
