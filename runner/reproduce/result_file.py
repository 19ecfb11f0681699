"""Reads a study's data.json, and migrates one of format 1."""

import json
import math
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.report.result import (
    FORMAT,
    RESULT_FILE,
    ArmResult,
    ComparisonResult,
    ResultFile,
    RunRecord,
    SearchResult,
    Trial,
)
from runner.report.values import group_by
from runner.runs import summaries
from runner.tuning.search import SearchDimension, summarize_search

# In validation loss. Format 1's search tried no diagonal neighbours, and left NorMuon about this far from its best on
# the language workload of results/rivals.
FORMAT1_UNCONVERGED_GAIN = 0.06

JsonObject = dict[str, Any]


def load_result_file(directory: Path) -> ResultFile:
    path = directory / RESULT_FILE
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        if not isinstance(data, dict) or data.get("format") not in range(1, FORMAT + 1):
            raise UserError(f"{path} is not a study's data of a format from 1 to {FORMAT}")
        return _migrate_file(data) if data["format"] == 1 else ResultFile.model_validate(data)
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{path} is damaged: {' '.join(str(error).split())[:200]}") from None


def _migrate_file(data: JsonObject) -> ResultFile:
    """Format 1 has flat lists of runs and searches, and an arm that was not tuned may have no search."""
    result = ResultFile(
        description=data["shows"], **{key: data[key] for key in ("study", "scale", "figures", "overrides")}
    )
    if "configurations" in data:
        result.proxy = {key: data[key] for key in ("samples", "median ratio", "configurations")}
    searches = {(s.get("part"), s["arm"], s.get("value"), s["steps"]): s for s in data.get("searches", [])}
    for part_runs in group_by(data.get("runs", []), lambda run: run.get("part")):
        comparison = ComparisonResult(part=part_runs[0].get("part"), arms=[])
        for runs in group_by(part_runs, _get_search_key):
            _, label, value, steps = key = _get_search_key(runs[0])
            search = searches.get(key, {})
            arm = ArmResult(label=label, value=value, horizons=search.get("horizons") or [steps])
            arm.metric, arm.divergence_threshold = search.get("metric", arm.metric), search.get("ceiling") or math.inf
            arm.search = _migrate_search(search) if search.get("trials") else SearchResult()
            for run in runs:
                record = RunRecord(run_name=run["name"], summary=run["summary"], curves=run["curves"])
                (arm.transfer_runs if run.get("kept") else arm.runs).append(record)
            comparison.arms.append(arm)
            comparison.across = search.get("across")
        result.comparisons.append(comparison)
    return result


def _get_search_key(run: JsonObject) -> tuple[str | None, str, str | None, int]:
    return run.get("part"), run["arm"], run.get("value"), summaries.get_total_steps(run["summary"])


def _migrate_search(search: JsonObject) -> SearchResult:
    """Format 1 holds no convergence. It follows from the trials, on a grid of the values that they tried."""
    trials, bracketing_trials = (
        [Trial(values=values, loss=loss) for values, loss, *_ in search.get(key, [])] for key in ("trials", "probes")
    )
    keys = [key for key in search["chosen"] if key != "max_eps" or "eps" not in search["chosen"]]  # they move together
    grids = {key: sorted({trial.values[key] for trial in trials}) for key in keys}
    space = [
        SearchDimension([{key: value} for value in grid], 0, has_lower_bound=key not in search["edges"])
        for key, grid in grids.items()
    ]
    scores = {tuple(grids[key].index(trial.values[key]) for key in keys): trial.loss for trial in trials}
    result = summarize_search(space, scores)
    result.trials, result.bracketing_trials, result.failure_count = trials, bracketing_trials, search.get("failures", 0)
    result.boundary_keys = [key for key in search["edges"] if key not in result.unsearched_keys]
    if not result.converged or result.unsearched_keys or result.boundary_keys:
        result.converged, result.remaining_gain = False, FORMAT1_UNCONVERGED_GAIN
    return result
