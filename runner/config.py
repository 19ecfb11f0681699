"""The typed schema of a job's config. conf/config.yaml holds the defaults and says what each key means."""

import copy
import math
from typing import Annotated, Any, Literal

from omegaconf import DictConfig, OmegaConf
from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    InstanceOf,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from runner.components import TRANSFORMERS_MODEL, Component, to_user_error
from runner.errors import UserError
from runner.runs.redaction import SecretRedactor

MAX_STEPS = 2**63 - 1  # the largest length of a `range`
LENGTH_KEYS = ("tokens", "tokens_per_parameter", "epochs")  # under `train`; each replaces `train.steps`


class ConfigSection(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, frozen=True)


class TrainConfig(ConfigSection):
    steps: Annotated[int, Field(ge=0, le=MAX_STEPS)]
    tokens: NonNegativeFloat | None
    tokens_per_parameter: NonNegativeFloat | None = None
    epochs: NonNegativeFloat | None
    batch_size: PositiveInt
    micro_batch_size: PositiveInt | None
    warmup_steps: Annotated[int, Field(ge=0, le=MAX_STEPS)]
    clip: NonNegativeFloat | None
    decay_gains: bool
    ema: Annotated[float, Field(gt=0, lt=1)] | None
    log_every: PositiveInt
    eval_every: PositiveInt
    export_at: list[PositiveInt]
    checkpoint_every: PositiveInt
    checkpoint_at: list[PositiveInt] = []
    max_minutes: PositiveFloat | None


class ScheduleConfig(ConfigSection):
    name: Literal["auto", "constant", "cosine", "linear", "wsd"]
    final: Annotated[float, Field(ge=0, le=1)] = 0.0
    decay_share: Annotated[float, Field(gt=0, le=1)] = 0.2


class ScalingConfig(ConfigSection):
    base_width: PositiveInt | None = None


class DiagnosticsConfig(ConfigSection):
    every: NonNegativeInt = 100
    initial_loss: bool = True


class WandbConfig(ConfigSection):
    mode: Literal["auto", "online", "offline", "disabled"]
    project: str
    entity: str | None
    group: str | None


class ChoiceNames(ConfigSection):
    """The selected option of each config group."""

    optimizer: str
    model: str
    dataset: str


class Config(ConfigSection):
    names: ChoiceNames
    optimizer: Component
    model: Component
    dataset: Component
    task: Component | None = None
    init_from: Annotated[str, Field(min_length=1)] | None
    continue_from: Annotated[str, Field(min_length=1)] | None = None
    schedule: ScheduleConfig
    train: TrainConfig
    scaling: ScalingConfig = ScalingConfig()
    diagnostics: DiagnosticsConfig = DiagnosticsConfig()
    seed: Annotated[int, Field(ge=0, lt=2**63)]
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")]
    precision: Literal["auto", "bf16", "fp32", "fp64"]
    compile: bool
    cuda_graph: bool = False
    parallel: Literal["ddp", "fsdp"] = "ddp"
    output: Annotated[str, Field(min_length=1)]
    resume: Literal["auto", "always"]
    wait: bool
    curves: bool
    wandb: WandbConfig
    # Read by `${if_batch_norm:A,B}`. It is False until the model has been built.
    has_batch_norm: Annotated[bool, Field(exclude=True)] = False
    redactor: Annotated[InstanceOf[SecretRedactor], Field(exclude=True)]
    composed: Annotated[InstanceOf[DictConfig], Field(exclude=True, repr=False)]

    def with_value(self, key: str, value: Any) -> "Config":
        """Return a copy with `value` merged into `key`. Interpolations are resolved again, as they may refer to it."""
        composed = copy.deepcopy(self.composed)
        OmegaConf.update(composed, key, value, force_add=True)
        return _validate(composed, self.names.model_dump(), self.redactor)


def parse_config(composed: DictConfig, hydra: Any, redactor: SecretRedactor) -> Config:
    """`hydra` is Hydra's own config for the job."""
    names = {group: hydra.runtime.choices.get(group) for group in ChoiceNames.model_fields}
    config = _validate(composed, names, redactor)
    overrides: Any = OmegaConf.to_container(hydra.overrides.task)
    length_keys = [f"train.{key}" for key in LENGTH_KEYS if getattr(config.train, key) is not None]
    if any(override.lstrip("+").startswith("train.steps=") for override in overrides):
        length_keys.insert(0, "train.steps")
    if len(length_keys) > 1:
        raise UserError(f"{' and '.join(length_keys)} each give the run's length. Give only one")
    return config


def _validate(composed: DictConfig, names: dict[str, Any], redactor: SecretRedactor) -> Config:
    values: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    try:
        return Config.model_validate({**values, "names": names, "redactor": redactor, "composed": composed})
    except ValidationError as error:
        raise to_user_error(error) from None


def _register_conditional(name: str, key: str, expected: Any) -> None:
    """Register `${name:A,B}`, which resolves to A if the config's `key` equals `expected`, and otherwise to B."""

    def resolve_conditional(then: Any, otherwise: Any, *, _root_: Any) -> Any:
        return then if OmegaConf.select(_root_, key) == expected else otherwise

    OmegaConf.register_new_resolver(name, resolve_conditional, replace=True)


def _count_steps(example_count: int, *, _root_: Any) -> int:
    return math.ceil(example_count / OmegaConf.select(_root_, "train.batch_size"))


def _divide_steps(divisor: int, *, _root_: Any) -> int:
    return max(1, OmegaConf.select(_root_, "train.steps") // divisor)


OmegaConf.register_new_resolver("steps_for", _count_steps, replace=True)
OmegaConf.register_new_resolver("steps_over", _divide_steps, replace=True)
_register_conditional("if_hf", "model._target_", TRANSFORMERS_MODEL)
_register_conditional("if_pretrained", "model.pretrained", True)
_register_conditional("if_batch_norm", "has_batch_norm", True)
_register_conditional("if_relative", "optimizer.damping", "relative")
