"""The schema of the files in conf/experiment/study/, and the comparisons that they specify. See docs/studies.md."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, ValidationError, model_validator

from runner.compare.specification import Arm, ComparisonSpec
from runner.compare.validation import RESERVED_KEYS, validate_spec
from runner.components import to_user_error
from runner.config import ConfigSection
from runner.errors import UserError
from runner.launch.compose import CONFIG_DIRECTORY, compose_config
from runner.launch.overrides import get_override_key, normalize_overrides
from runner.tuning.search import DEFAULT_MAX_TRIALS

STUDY_DIRECTORY = CONFIG_DIRECTORY / "experiment" / "study"
COLD_START_FIGURES = ("rivals", "horizons", "transfer")
TIMED_FIGURES = ("rivals", "horizons")  # they report times whatever `timed` says

Overrides = Annotated[list[str], BeforeValidator(lambda text: normalize_overrides(shlex.split(str(text))))]
Factor = Annotated[float, Field(gt=1)]


class StudyArm(ConfigSection):
    overrides: Overrides = Field(alias="use")
    horizons: list[PositiveInt] = []
    tune: dict[str, Factor | Annotated[list[PositiveFloat], Field(min_length=1)]] = {}
    sweep: Overrides = []


class Part(ConfigSection):
    """One comparison of a study."""

    overrides: Overrides = Field([], alias="use")
    horizons: list[PositiveInt] = []
    across: str | None = None


class Scale(ConfigSection):
    """Either `arms`, which start from their config, or `entries`, which are tuned from a cold start in each part."""

    cost: str = "an unstated time"
    overrides: Overrides = Field([], alias="use")
    data_sizes: dict[str, PositiveInt] = {}  # what the data will tell the model
    trials: PositiveInt = DEFAULT_MAX_TRIALS
    seeds: PositiveInt | Annotated[tuple[PositiveInt, ...], Field(min_length=1)] | None = None  # a count, or the seeds
    arms: dict[str, StudyArm] = {}
    entries: dict[str, Overrides] = {}
    tune: dict[str, Factor] = {}  # as --tune, for `entries`
    parts: dict[Annotated[str, Field(pattern=r"^\w+$")], Part] = {}

    @model_validator(mode="after")
    def validate_kind(self) -> Self:
        if bool(self.arms) == bool(self.entries and self.parts) or (
            self.arms and (self.entries or self.parts or self.tune)
        ):
            raise ValueError("give either arms, or entries and parts")
        return self

    @property
    def final_seeds(self) -> Sequence[int]:
        seeds = self.seeds or (5 if self.entries else 3)
        return range(1, seeds + 1) if isinstance(seeds, int) else seeds


class ProxyGrid(ConfigSection):
    """The grid of synthetic matrices that tests FOAM's proxy."""

    cost: str
    sizes: list[PositiveInt]
    roots: list[PositiveFloat]
    decays: list[PositiveFloat]
    drifts: list[PositiveFloat]
    trials: PositiveInt
    dampings: tuple[PositiveFloat, PositiveFloat, PositiveInt]  # the minimum, the maximum, and their count


class Claim(ConfigSection):
    """That `metric` is lower for `arm` than for `against`, or is higher by less than `margin`."""

    statement: str = Field(alias="says")
    paper: str | None = None  # what the paper reports, shown beside the test
    arm: str | float = Field(alias="of")  # as in "shampoo" or "shampoo; check_every=50", or a number
    against: str | float
    metric: str = "val/loss"
    margin: float = 0.0
    relative: bool = False  # the difference is taken as a fraction of `against`
    horizon_count: PositiveInt | None = Field(None, alias="shortest")  # it must hold at so many of the shortest
    part: str | None = None
    between: tuple[str, str] | None = None  # values of `across`: it is the difference at one, less that at the other


class Study[ScaleType: (Scale, ProxyGrid)](ConfigSection):
    description: str = Field(alias="shows")
    figures: Literal[
        "anytime", "decay", "z_level", "ablation", "methods", "grid", "trade_off", "proxy",
        "rivals", "horizons", "transfer",
    ]  # fmt: skip
    claims: list[Claim] = []
    timed: bool = False
    small: ScaleType | None = None
    paper: ScaleType | None = None

    @model_validator(mode="after")
    def validate_figures(self) -> Self:
        needs_entries = self.figures in COLD_START_FIGURES
        if any(isinstance(scale, Scale) and bool(scale.entries) != needs_entries for scale in (self.small, self.paper)):
            raise ValueError(f"figures: {self.figures} needs {'entries and parts' if needs_entries else 'arms'}")
        return self


def list_study_names() -> list[str]:
    return sorted(path.stem for path in STUDY_DIRECTORY.glob("*.yaml"))


def load_study(name: str) -> Study:
    """By name, or by the path of its file."""
    path = STUDY_DIRECTORY / f"{name}.yaml" if name in list_study_names() else Path(name)
    if not path.is_file():
        raise UserError(f"there is no study {name!r}. Choose from: {', '.join(list_study_names())}")
    try:
        values = yaml.safe_load(path.read_bytes())
        is_proxy = isinstance(values, dict) and values.get("figures") == "proxy"
        return (Study[ProxyGrid] if is_proxy else Study[Scale]).model_validate(values)
    except yaml.YAMLError as error:
        raise UserError(f"{name} is not YAML: {error}") from None
    except ValidationError as error:
        raise UserError(f"{name}: {to_user_error(error)}") from None


def build_specs(
    study: Study,
    name: str,
    scale: Scale,
    overrides: list[str],
    added: Sequence[str],
    output: Path,
    config_dir: Path | None,
) -> dict[str | None, ComparisonSpec]:
    """By part. Timed final runs get a directory that no untimed run is written to."""
    timed = study.timed or study.figures in TIMED_FIGURES
    common: dict[str, Any] = dict(seeds=scale.final_seeds, max_trials=scale.trials, config_dir=config_dir, timed=timed)
    if scale.arms:
        _validate_overrides(scale, overrides)
        spec = ComparisonSpec(
            arms=[Arm(label, arm.overrides, arm.horizons, arm.tune, arm.sweep) for label, arm in scale.arms.items()],
            overrides=[*scale.overrides, *overrides],
            trial_directory=output,
            final_directory=output / f"timed-{name}" if timed else output,
            cold_start=False,
            **common,
        )
        for arm in spec.arms:  # a bad key or search space is an error before any process starts
            spec.build_jobs(arm, None)
        return {None: spec}
    specs: dict[str | None, ComparisonSpec] = {}
    for part_name, part in scale.parts.items():
        workload = [*scale.overrides, *part.overrides]
        has_path = "path" in compose_config(workload, config_dir).dataset  # one part's data may be built in
        specs[part_name] = ComparisonSpec(
            arms=[*(Arm(*entry) for entry in scale.entries.items()), *map(Arm.from_optimizer, added)],
            overrides=[
                *workload,
                *(text for text in overrides if has_path or get_override_key(text) != "dataset.path"),
            ],
            trial_directory=output / "compare" / "trials",
            final_directory=output / "compare" / ("final" if timed else "untimed"),
            horizons=part.horizons,
            across=part.across,
            added_keys=scale.tune,
            **common,
        )
        validate_spec(specs[part_name])
    return specs


def _validate_overrides(scale: Scale, overrides: list[str]) -> None:
    """A user's override reaches every arm, so it must not undo what distinguishes the arms."""
    reserved_keys = {"optimizer", *RESERVED_KEYS}
    for arm in scale.arms.values():
        reserved_keys.update(
            map(get_override_key, [*arm.overrides, *arm.sweep]), ["train.steps"] if arm.horizons else []
        )
    for override in OverridesParser.create().parse_overrides(overrides):
        if override.key_or_group in reserved_keys or override.is_sweep_override():
            raise UserError(f"the study decides what is compared, so it cannot take {override.input_line}")
