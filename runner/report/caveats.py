"""What a reader should know before comparing some runs. Each statement is derived from their records."""

from collections.abc import Sequence

from runner.report.groups import Comparison
from runner.report.runs import PARENT_SEED, Run
from runner.report.values import group_by
from runner.runs.records import METRICS
from runner.runs.summaries import describe_missing_steps, get_data_wait_fraction, is_same_initialization

NEVER_AVERAGED = {"precision": "precision", "forward_rows": "the rows that BatchNorm sees at once (passes × rows)"}


def list_caveats(comparisons: Sequence[Comparison]) -> list[str]:
    groups = [group for comparison in comparisons for group in comparison.groups]
    runs = [run for group in groups for run in group.runs]
    notes = _describe_parents(runs)
    versions = group_by(sorted({source for run in runs for source in run.sources}), lambda source: source[0])
    if changed := [
        f"{version[0][0]}: {', '.join(code[:12] for _, code in version)}" for version in versions if len(version) > 1
    ]:
        notes.append(f"These runs were made by different code ({'; '.join(changed).removeprefix('runner: ')}).")
        if any(len({run.code for run in group.runs}) > 1 for group in groups):
            notes[-1] += " Seeds made by different code are averaged."
    for key, description in NEVER_AVERAGED.items():
        if len(values := sorted({run.values[key] for run in runs if key in run.values})) > 1:
            notes.append(
                f"These runs differ in {description}: {', '.join(values)}. Runs that differ so are not averaged."
            )
    for first, *rest in group_by((run for run in runs if run.weight_sketch), lambda run: (run.workload, run.seed)):
        if other := next(
            (run for run in rest if not is_same_initialization(run.weight_sketch, first.weight_sketch)), None
        ):
            notes.append(f"{first.name} and {other.name} share a seed, but started from different weights.")
    if wait_fractions := [fraction for run in runs if (fraction := get_data_wait_fraction(run.final_metrics))]:
        notes.append(
            f"{len(wait_fractions)} of these runs waited for data, for up to {max(wait_fractions):.0%} of their"
            " training time. That hides differences between the optimizers' times."
        )
    return notes + [
        f"The {METRICS} of {run.name} lacks {describe_missing_steps(run.gaps)}. Curves, and steps or seconds"
        " to a target, are interpolated across that gap."
        for run in runs
        if run.gaps
    ]


def _describe_parents(runs: Sequence[Run]) -> list[str]:
    notes = []
    if children := [run for run in runs if run.parent]:
        notes.append(f"Continued runs ({len(children)} here) count steps, tokens and time from their parents' start.")
    if data_changes := {parent.step for run in children for parent in run.ancestors if parent.is_data_change}:
        notes.append(
            f"The data changed at step {' and '.join(map(str, sorted(data_changes)))}, and with it the validation set."
            " The losses here are on the new one. The section on continued runs also has the earlier ones."
        )
    if missing := sorted({parent.name for run in children if (parent := run.root.parent)}):
        notes.append(f"{', '.join(missing)} is deleted or damaged, so its children are compared only with each other.")
    if any(PARENT_SEED in run.values for run in children):
        notes.append("Some seeds continue the same parent, so their interval lacks the variation of its training.")
    return notes
