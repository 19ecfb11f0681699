"""Equal tuning: every job gets the same search and the same cap on its trials, each run to its end at seed 0."""

import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from runner.report.result import LEARNING_RATE_KEYS, SearchResult, Trial, count_trained_steps
from runner.report.values import Values
from runner.runs import records, summaries
from runner.runs.records import RunSummary
from runner.tuning.branches import BranchingLauncher
from runner.tuning.job import TuningJob
from runner.tuning.launcher import NumericalFailure
from runner.tuning.search import (
    Point,
    Scores,
    SearchDimension,
    bracket_learning_rate,
    find_best_point,
    get_start_point,
    get_values,
    run_search,
    summarize_search,
)
from runner.tuning.search_space import format_overrides


def run_trial(
    job: TuningJob,
    values: Values,
    launcher: BranchingLauncher,
    output: Path,
    report: Callable[[str, RunSummary | None], None],
) -> float | None:
    """Return the loss, which is infinite if the run diverged, or None if it raised a numerical exception."""
    description = " ".join(format_overrides(values))
    try:
        (directory,) = launcher.run_job(job, values, job.build_trial_overrides(values, output), "trials")
    except NumericalFailure as failure:
        job.trained_steps += sum(count_trained_steps(records.read_summary(path)) for path in failure.directories)
        report(description, None)
        return None
    delete_weights(directory)
    summary = records.read_summary(directory)
    job.trained_steps += count_trained_steps(summary)
    report(description, summary)
    loss = summaries.get_final_loss(summary, job.metric)
    return loss if loss <= job.divergence_threshold else math.inf


def delete_weights(directory: Path) -> None:
    """Only such a run's loss is used again, and a large model's trials would fill the disk."""
    for path in [directory / records.CHECKPOINT, *directory.glob("*.safetensors")]:
        path.unlink(missing_ok=True)


def tune_space(
    space: list[SearchDimension], run: Callable[[Values], float | None], max_trials: int, bracket: bool
) -> SearchResult:
    """With `bracket`, the learning rate's order of magnitude is found first, in runs that do not count as trials."""
    if not space:
        return SearchResult()
    losses: dict[Point, float | None] = {}

    def evaluate_point(point: Point) -> float:
        if point not in losses:
            losses[point] = run(get_values(space, point))
        loss = losses[point]
        return math.inf if loss is None else loss

    bracketing_scores: Scores = {}
    if bracket and space[0].key in LEARNING_RATE_KEYS:
        others = get_start_point(space)[1:]
        by_index = bracket_learning_rate(space[0], lambda index: evaluate_point((index, *others)))
        bracketing_scores = {(index, *others): by_index[index] for index in sorted(by_index)}
        space = [replace(space[0], start_index=find_best_point(bracketing_scores)[0]), *space[1:]]
    result = summarize_search(space, run_search(space, evaluate_point, max_trials))
    result.bracketing_trials = [Trial(values=get_values(space, p), loss=loss) for p, loss in bracketing_scores.items()]
    result.failure_count = list(losses.values()).count(None)
    return result
