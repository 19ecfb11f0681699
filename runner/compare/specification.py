"""What a comparison trains: each arm, at each value of `across`, for each horizon."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser

from runner.errors import UserError
from runner.launch.overrides import deduplicate_overrides, get_override_key, normalize_overrides
from runner.report.runs import LOSS
from runner.report.values import Values
from runner.tuning.job import TuningJob
from runner.tuning.search import DEFAULT_MAX_TRIALS, SearchDimension
from runner.tuning.search_space import build_listed_space, build_search_space, compose_values

WIDTH_KEY, BASE_WIDTH_KEY = "model.width", "scaling.base_width"
# A final run is evaluated and traced ten times, whatever its length.
COLD_START_DEFAULTS = ["curves=false", "train.eval_every=${steps_over:10}", "diagnostics.every=${steps_over:10}"]


@dataclass(frozen=True)
class Arm:
    """An optimizer, or a labelled variant of one."""

    label: str
    overrides: list[str]
    horizons: list[int] = field(default_factory=list)  # in place of the comparison's
    tuned_keys: dict[str, float | list[float]] | None = None  # see `build_listed_space`; None follows from its keys
    sweep: list[str] = field(default_factory=list)  # overrides that its final runs sweep

    @classmethod
    def from_optimizer(cls, name: str) -> "Arm":
        return cls(name, [f"optimizer={name}"])

    @classmethod
    def from_command_line(cls, label: str, overrides: str) -> "Arm":
        return cls(label, normalize_overrides(shlex.split(overrides)))


@dataclass(frozen=True, kw_only=True)
class ComparisonSpec:
    arms: list[Arm]
    overrides: list[str]  # for all arms
    seeds: Sequence[int]  # of the final runs; trials have seed 0
    trial_directory: Path
    final_directory: Path
    max_trials: int = DEFAULT_MAX_TRIALS
    horizons: list[int] = field(default_factory=list)
    across: str | None = None  # as KEY=A,B
    tune_at: str | None = None  # the only value of `across` that is tuned; the others keep its settings
    added_keys: dict[str, float] = field(default_factory=dict)  # by --tune
    fixed_keys: Sequence[str] = ()  # by --fix
    config_dir: Path | None = None
    # Ignore conf/tuned/, bracket the learning rate, and default to linear decay. Otherwise start from the config.
    cold_start: bool = True
    timed: bool = True  # the final runs then go one at a time

    @property
    def across_key(self) -> str | None:
        return get_override_key(self.across) if self.across else None

    @property
    def values(self) -> list[str | None]:
        if not self.across:
            return [None]
        (override,) = OverridesParser.create().parse_overrides([self.across])
        if not override.is_choice_sweep() and not override.is_range_sweep():
            raise UserError(f"--across needs a key and two or more values, as in model.width=64,128, not {self.across}")
        return list(dict.fromkeys(override.sweep_string_iterator()))

    @cached_property
    def tuned_value(self) -> str | None:
        """`tune_at` as `values` spells it, such as 0.001 for 1e-3."""
        if self.tune_at is None or "=" in self.tune_at:  # `validate_spec` rejects KEY=VALUE
            return self.tune_at
        (override,) = OverridesParser.create().parse_overrides([f"key={self.tune_at}"])
        return self.tune_at if override.is_sweep_override() else override.get_value_element_as_str()

    @property
    def applies_width_rule(self) -> bool:
        """Whether `tune_at` is the base width of every arm that does not set its own."""
        is_given = BASE_WIDTH_KEY in map(get_override_key, self.overrides)
        return self.tune_at is not None and self.across_key == WIDTH_KEY and not is_given

    def build_overrides(self, arm: Arm, value: str | None, schedule_free: bool) -> list[str]:
        """After a cold start, a schedule that is given for all arms applies to those that need one."""
        overrides = self.overrides
        if self.cold_start:
            overrides = ["tuned=none", "schedule=linear", *overrides]
            overrides = [
                text
                for text in overrides
                if not schedule_free or get_override_key(text).partition(".")[0] != "schedule"
            ]
        varied = [f"{self.across.partition('=')[0]}={value}"] if self.across else []
        overrides = deduplicate_overrides([*overrides, *arm.overrides, *varied])
        if self.applies_width_rule and not self._sets_base_width(overrides):
            overrides.append(f"{BASE_WIDTH_KEY}={self.tuned_value}")
        return overrides

    def build_jobs(self, arm: Arm, value: str | None, schedule_free: bool = False) -> list[TuningJob]:
        defaults = COLD_START_DEFAULTS if self.cold_start else []
        overrides = deduplicate_overrides([*defaults, *self.build_overrides(arm, value, schedule_free)])
        values = compose_values(overrides, self.config_dir)
        is_anytime = not arm.horizons and (schedule_free or values["schedule.name"] == "constant")
        horizons = arm.horizons or self.horizons
        judges_average = self.cold_start and "train.ema" in map(get_override_key, arm.overrides) and values["train.ema"]
        labelled_keys = {self.across_key, *map(get_override_key, arm.overrides)} - {"optimizer"}
        jobs = []
        for job_horizons in [horizons] if is_anytime or not horizons else [[steps] for steps in horizons]:
            job_overrides = deduplicate_overrides(
                [*overrides, *(f"train.steps={steps}" for steps in job_horizons[-1:])]
            )
            config_values = compose_values(job_overrides, self.config_dir) if job_horizons else values
            job = TuningJob(
                label=arm.label,
                overrides=job_overrides,
                space=self._build_space(arm, overrides, config_values),
                config_values=config_values,
                value=value,
                horizons=job_horizons,
                sweep=arm.sweep,
                run_label=" ".join(text for text in overrides if get_override_key(text) in labelled_keys),
                metric="val/loss_ema" if judges_average else LOSS,
            )
            jobs.append(job)
        return jobs

    def is_tuned(self, job: TuningJob) -> bool:
        return self.tune_at is None or job.value == self.tuned_value

    def _sets_base_width(self, overrides: list[str]) -> bool:
        """In `overrides`, even to null, or in a YAML file."""
        is_given = BASE_WIDTH_KEY in map(get_override_key, overrides)
        return is_given or compose_values(overrides, self.config_dir).get(BASE_WIDTH_KEY) is not None

    def _build_space(self, arm: Arm, overrides: list[str], values: Values) -> list[SearchDimension]:
        if arm.tuned_keys is not None:
            return build_listed_space(arm.tuned_keys, values)
        # A key that the user sets is not searched.
        given_keys = [get_override_key(text).removeprefix("optimizer.") for text in overrides]
        return build_search_space(values, self.added_keys, [*self.fixed_keys, *given_keys])
