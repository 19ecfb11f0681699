"""Follows a run that `continue_from` started back to its ancestors, and joins their records. Does not import torch."""

import math
import operator
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import groupby, takewhile
from pathlib import Path

from runner.errors import UserError
from runner.runs import records, summaries
from runner.runs.records import MetricsRecord, RunSummary


@dataclass(frozen=True)
class Stage:
    """The steps that one run contributes to itself or to a descendant."""

    directory: Path
    summary: RunSummary
    last_step: float = math.inf  # an ancestor's later steps are not part of the descendant

    @property
    def first_step(self) -> int:
        return get_branch_step(self.summary)

    def iter_rows(self, file_name: str) -> Iterator[MetricsRecord]:
        return takewhile(lambda row: row["step"] <= self.last_step, records.iter_rows(self.directory / file_name))


def get_branch_step(summary: RunSummary) -> int:
    """Return the parent's step from which the run continued, or 0 if it has no parent."""
    return (summary.get("parent") or {}).get("step", 0)


def find_stages(directory: Path, summary: RunSummary) -> list[Stage]:
    """Return the run's ancestors, oldest first, and then the run. If one is deleted, the first `first_step` is > 0."""
    stages = [Stage(directory, summary)]
    while parent := _find_parent(stages[0]):
        stages.insert(0, parent)
    return stages


def iter_joined_rows(directory: Path, summary: RunSummary, file_name: str) -> Iterator[MetricsRecord]:
    """Yield the rows of `file_name` in every stage.

    In metrics.jsonl, a parent and its child both log the branch step. They give one row, and the child's values win.
    """
    rows = (row for stage in find_stages(directory, summary) for row in stage.iter_rows(file_name))
    if file_name != records.METRICS:
        return rows
    return (reduce(operator.or_, step_rows) for _, step_rows in groupby(rows, lambda row: row["step"]))


def has_same_validation(summary: RunSummary, other: RunSummary) -> bool:
    """Return True if both runs have the same data and task, so that their `val/loss` is the same quantity."""
    return summaries.get_data_fingerprint(summary) == summaries.get_data_fingerprint(other) and all(
        summary["settings"].get(key) == other["settings"].get(key) for key in ("dataset", "task")
    )


def is_extension(summary: RunSummary, shorter: RunSummary) -> bool:
    """Return True if the run began as a copy of `shorter`, because its command differed only in `train.steps`."""
    return (
        summary.get("lineage") == shorter.get("lineage")
        and summary["settings"]["schedule"]["name"] == "constant"
        and summaries.get_total_steps(summary) > summaries.get_total_steps(shorter)
        and any(segment.get("until_step") == shorter["step"] for segment in summary["provenance"]["earlier"])
    )


def _find_parent(child: Stage) -> Stage | None:
    """Look at the recorded path, and then beside the child, since their output directory may have been moved."""
    if not (parent := child.summary.get("parent")):
        return None
    path = Path(parent["path"])
    for directory in (path, child.directory.resolve().with_name(path.name)):
        with suppress(UserError):
            summary = records.read_summary(directory)
            # resume=always under other code changes a run's key, and keeps the old one in the directory's name.
            if summary.get("key") == parent["key"] or f"steps-{parent['key'][:10]}" in directory.name:
                records.read_rows(directory / records.METRICS)  # a damaged parent counts as a deleted one
                return Stage(directory, summary, min(parent["step"], child.last_step))
    return None
