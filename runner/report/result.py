"""The result of a tuned comparison, from which all its statistics, tables and figures follow. It is data.json."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, PlainSerializer

from runner.report.groups import SeedGroup
from runner.report.runs import CURVE_METRICS, LOSS, Run, parse_run
from runner.report.values import Values, group_by
from runner.runs import records, summaries
from runner.runs.ancestors import get_branch_step, iter_joined_rows
from runner.runs.records import MetricsRecord, RunSummary, Settings
from runner.system.files import write_text

RESULT_FILE = "data.json"
FORMAT = 2
FACTOR_SIDES = ("left", "right")
LEARNING_RATE_KEYS = ("lr", "learning_rate")
LENGTH_KEYS = ("train.steps", "train.tokens", "train.epochs", "train.tokens_per_parameter")

Loss = Annotated[float, BeforeValidator(lambda loss: math.inf if loss is None else loss)]  # null in JSON if infinite
CurveValue = Annotated[Any, PlainSerializer(lambda value: float(f"{value:.6g}") if isinstance(value, float) else value)]


def count_trained_steps(summary: RunSummary) -> int:
    """Without the steps of the run that it branched from."""
    return max(0, summary["step"] - get_branch_step(summary))


def _select_periodic_rows(rows: list[MetricsRecord], train: Settings) -> list[MetricsRecord]:
    """Keep the last row, the rows that `train` logs periodically, and the evaluations at its own interval."""
    return [
        row if is_evaluated else {name: value for name, value in row.items() if not name.startswith("val/")}
        for row in rows
        if (is_evaluated := row is rows[-1] or row["step"] % train["eval_every"] == 0)
        or row["step"] % train["log_every"] == 0
    ]


class Trial(BaseModel):
    values: Values
    loss: Loss


class SearchResult(BaseModel):
    """The defaults describe an arm that has nothing to tune."""

    trials: list[Trial] = []
    bracketing_trials: list[Trial] = []  # found the learning rate's order of magnitude; some are trials too
    failure_count: int = 0  # of runs that raised a numerical exception
    converged: bool = True  # every neighbour of the incumbent was tried, and it lies on no edge
    boundary_keys: list[str] = []  # their incumbent value is the lowest or the highest that was tried
    unsearched_keys: list[str] = []  # no trial varied them
    remaining_gain: float | None = None  # an estimate of how much lower further tuning could bring the loss

    @property
    def best_trial(self) -> Trial:
        return min(self.trials, key=lambda trial: trial.loss)

    @property
    def chosen(self) -> Values:
        return self.best_trial.values if self.trials else {}

    @property
    def learning_rate_key(self) -> str | None:
        return next((key for key in self.chosen if key in LEARNING_RATE_KEYS), None)


class RunRecord(BaseModel):
    run_name: str
    summary: RunSummary
    curves: dict[str, list[CurveValue]]
    directory: Path | None = Field(default=None, exclude=True)  # None once it has been read from data.json

    @property
    def steps(self) -> int:
        return summaries.get_total_steps(self.summary)

    @classmethod
    def from_directory(cls, directory: Path, periodic_only: bool = False) -> "RunRecord":
        """The summary also gains each factor side's refreshes over its checks. A failed run counts as diverged.

        Args:
            periodic_only: drop the evaluations that a trunk made for other horizons, so that its curves and those of
                its branches equal the curves of unbroken runs.
        """
        summary: RunSummary = records.read_summary(directory) | {"wandb": None}
        rows = list(iter_joined_rows(directory, summary, records.METRICS))
        if periodic_only:
            rows = _select_periodic_rows(rows, summary["settings"]["train"])
        if summary["status"] == "failed":
            summary["status"] = "diverged"
        metrics = [*CURVE_METRICS, *summaries.filter_plotted_metrics(summary)]
        factor_rows = iter_joined_rows(directory, summary, records.FACTORS)
        last_checks = {(f["name"], f["block"], f["side"]): f for f in factor_rows}
        for factors in group_by(last_checks.values(), lambda factor: factor["side"]):
            refresh_count, check_count = (sum(factor[key] for factor in factors) for key in ("refreshes", "checks"))
            summary[f"foam/refresh_rate_{factors[0]['side']}"] = refresh_count / check_count
        curves = {name: [row.get(name) for row in rows] for name in metrics if any(name in row for row in rows)}
        if summary.pop("origin", None):  # it and "parent" have paths that hold only on this machine
            summary["parent"] = {"step": get_branch_step(summary)}
        return cls(run_name=directory.name, summary=summary, curves=curves, directory=directory)

    def to_run(self) -> Run:
        rows = [dict(zip(self.curves, values, strict=True)) for values in zip(*self.curves.values(), strict=True)]
        return parse_run(Path(self.run_name), self.run_name, self.summary, rows, 0.0)


class ArmResult(BaseModel):
    """One search and its final runs: an arm at one value of `across`, tuned for one length."""

    label: str
    value: str | None = None
    horizons: list[int]  # at which it is judged. The runs end at the last
    metric: str = LOSS  # the loss by which it is tuned and judged
    divergence_threshold: Loss = math.inf  # a higher loss counts as diverged
    search: SearchResult = SearchResult()
    tuning_steps: int | None = None  # that its trials trained; released files lack it
    tuned_at: str | None = None  # the value of `across` that `search` ran at, if the arm was tuned at only one
    runs: list[RunRecord] = []  # for each seed, and each setting of a sweep
    transfer_runs: list[RunRecord] = []  # with the settings of the first value of `across`, if those differ

    @property
    def is_carried(self) -> bool:
        """Whether its runs keep the settings of a search at another value."""
        return self.tuned_at not in (None, self.value)

    def read_runs(self, steps: int, run_records: Sequence[RunRecord] | None = None) -> list[Run]:
        """The runs up to `steps`, under the arm's label and with its `metric` as their validation loss."""
        runs = []
        for record in run_records or self.runs:
            run = record.to_run()
            final_metrics = run.final_metrics | {LOSS: run.final_metrics.get(self.metric, math.inf)}
            columns = run.columns | {LOSS: run.columns[self.metric]}
            run = replace(run, optimizer=self.label, columns=columns, final_metrics=final_metrics).truncate_at(steps)
            runs.append(replace(run, status="diverged") if run.loss > self.divergence_threshold else run)
        return runs


@dataclass(eq=False)
class ArmAtHorizon:
    arm: ArmResult
    steps: int

    @property
    def label(self) -> str:
        return self.arm.label

    @cached_property
    def group(self) -> SeedGroup:
        return SeedGroup(self.arm.read_runs(self.steps))

    @cached_property
    def transfer_group(self) -> SeedGroup:
        return SeedGroup(self.arm.read_runs(self.steps, self.arm.transfer_runs))


class ComparisonResult(BaseModel):
    part: str | None = None  # its name in a study that has several comparisons
    across: str | None = None  # the key at each of whose values the comparison is repeated
    arms: list[ArmResult]

    def group_by_horizon(self) -> list[list[ArmAtHorizon]]:
        """For each value and then each horizon, the arms in the order in which they were named."""
        return [
            peers
            for arms in group_by(self.arms, lambda arm: arm.value)
            for peers in group_by(
                sorted((ArmAtHorizon(arm, steps) for arm in arms for steps in arm.horizons), key=lambda a: a.steps),
                lambda arm_at_horizon: arm_at_horizon.steps,
            )
        ]


class ResultFile(BaseModel):
    format: int = FORMAT
    study: str = ""
    description: str = ""
    scale: str = ""
    figures: str = ""
    overrides: list[str] = []  # by which the runs depart from the study
    comparisons: list[ComparisonResult] = []
    proxy: dict[str, Any] | None = None  # the measurements of the one study that trains no model

    def save(self, directory: Path) -> None:
        """Each run starts a line, so that a change shows in a diff."""
        text = json.dumps(records.replace_non_finite(self.model_dump()), separators=(",", ":"))
        for start in ('{"label":', '{"run_name":', '{"size":'):  # inside a JSON string, a quotation mark is escaped
            text = text.replace(start, f"\n{start}")
        directory.mkdir(parents=True, exist_ok=True)
        write_text(directory / RESULT_FILE, text + "\n")
