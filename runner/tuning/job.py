"""What is tuned: one arm on one workload."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from runner.launch.overrides import deduplicate_overrides
from runner.report.runs import LOSS
from runner.report.values import Values
from runner.tuning.launcher import format_path_override
from runner.tuning.search import SearchDimension
from runner.tuning.search_space import format_overrides

TRIAL_OVERRIDES = [
    *("seed=0", "train.eval_every=${train.steps}", "curves=false"),
    *("diagnostics.every=0", "diagnostics.initial_loss=false"),
]


@dataclass(eq=False, kw_only=True)
class TuningJob:
    """One arm on one workload. It serves every horizon if its learning rate never decays, and otherwise one."""

    label: str
    overrides: list[str]
    space: list[SearchDimension]
    config_values: Values  # as composed before its first run
    value: str | None = None  # of the key that the comparison is repeated across
    horizons: list[int]  # empty if the config gives the length
    sweep: list[str]  # overrides that its final runs sweep
    run_label: str = ""  # the overrides that tell its runs from those of the same optimizer in other jobs
    metric: str = LOSS
    divergence_threshold: float = math.inf
    input_digest: str | None = None  # of its config, code, data and initial weights, once they are known
    shorter_jobs: Sequence["TuningJob"] = ()  # whose runs can branch from its own, where the settings are equal
    trained_steps: int = 0  # by its trials so far

    def build_trial_overrides(self, values: Values, output: Path) -> list[str]:
        overrides = [*self.overrides, *format_overrides(values), *TRIAL_OVERRIDES]
        return deduplicate_overrides(["wandb.mode=disabled", *overrides, format_path_override("output", output)])
