"""Sorts runs into comparisons, and leaves out those that would be counted twice."""

from collections.abc import Sequence
from dataclasses import replace

from runner.report.groups import Comparison, SeedGroup
from runner.report.runs import LOSS, PARENT_SEED, Run, SkippedRun
from runner.report.values import group_by
from runner.runs.records import FINAL_STATUSES
from runner.runs.summaries import is_same_initialization


def compare(runs: Sequence[Run], pool_code: bool = False) -> tuple[list[Comparison], list[SkippedRun]]:
    """Return the comparisons, each workload's longest first, and the runs that are in none, each with its reason."""
    ended = [run for run in runs if run.status in FINAL_STATUSES]
    skipped = [
        SkippedRun(run.name, f"unfinished: {run.status} at step {run.step} of {run.steps}")
        for run in runs
        if run.status not in FINAL_STATUSES
    ]
    comparisons = []
    ended.sort(key=lambda run: (run.title, run.workload, run.batch_size, -run.steps, run.name))
    for peers in group_by(ended, lambda run: (run.workload, run.batch_size, run.steps)):
        groups = []
        if any(run.has_batch_norm for run in peers):  # unknown for a format 1 run that exported nothing
            peers = [replace(run, values=run.values | {"forward_rows": run.micro_batch_sizes}) for run in peers]
        peers = _mark_shared_parents(peers)
        for repeats in group_by(peers, lambda run: (run.optimizer, frozenset(run.values.items()))):
            selected = repeats if pool_code else _select_code_version(repeats, skipped)
            groups.append(SeedGroup(_deduplicate_seeds(selected, skipped)))
        comparisons.append(Comparison(groups))
    return comparisons, skipped


def _mark_shared_parents(runs: list[Run]) -> list[Run]:
    """Seeds that continue one parent are averaged with each other, and never with the children of another parent."""
    seeds = [tuple(parent.run.seed for parent in run.ancestors if parent.run) for run in runs]
    shared = {
        ancestor_seeds for run, ancestor_seeds in zip(runs, seeds, strict=True) if set(ancestor_seeds) - {run.seed}
    }
    return [
        replace(run, values=run.values | {PARENT_SEED: ", ".join(map(str, ancestor_seeds))})
        if ancestor_seeds in shared
        else run
        for run, ancestor_seeds in zip(runs, seeds, strict=True)
    ]


def _select_code_version(runs: list[Run], skipped: list[SkippedRun]) -> list[Run]:
    """Keep the version with the most seeds, and then the newest. Append the other runs to `skipped`."""
    versions = group_by(runs, lambda run: run.code)
    selected = max(versions, key=lambda runs: (len({run.seed for run in runs}), max(run.mtime for run in runs)))
    for run in runs:
        if run.code != selected[0].code:
            reason = f"other code: made by {run.code}, while its setting is reported from {selected[0].code}"
            skipped.append(SkippedRun(run.name, reason))
    return selected


def _deduplicate_seeds(runs: list[Run], skipped: list[SkippedRun]) -> list[Run]:
    """Prefer the newest initial weights, and then a diverged run, so that a rerun cannot hide a divergence."""
    selected = []
    for duplicates in group_by(sorted(runs, key=lambda run: run.seed), lambda run: run.seed):
        newest_sketch = max(duplicates, key=lambda run: run.mtime).weight_sketch
        duplicates.sort(key=lambda run: (run.status != "diverged", -len(run.get_series(LOSS)[0])))
        first, *others = sorted(
            duplicates, key=lambda run: not is_same_initialization(run.weight_sketch, newest_sketch)
        )
        selected.append(first)
        for run in others:
            kind = (
                "repeat" if is_same_initialization(run.weight_sketch, first.weight_sketch) else "other starting weights"
            )
            skipped.append(SkippedRun(run.name, f"{kind}: the same setting and seed as {first.name}"))
    return selected
