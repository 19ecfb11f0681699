"""Builds the data, task, model and optimizer that a config names, and checks that they are compatible."""

import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optimizers.numerics.torch_private import BatchNorm
from runner.components import TRANSFORMERS_MODEL, ComponentFactory
from runner.config import Config, ScheduleConfig
from runner.data.base import Data
from runner.data.loader import has_sequential_order
from runner.data.text.encoders import Encoder, load_encoder
from runner.errors import UserError
from runner.models.hf import ModelSource
from runner.models.hf_files import infer_dataset_values
from runner.runs.identity import Identity
from runner.runs.parents import Parent, get_order_key
from runner.runs.records import Progress, Settings
from runner.runs.redaction import SecretRedactor
from runner.runs.summaries import flatten_dict
from runner.system.batch_partition import get_micro_batch_sizes
from runner.system.device import Hardware
from runner.system.ranks import World
from runner.tasks.base import Task
from runner.tasks.classification import Classification
from runner.tasks.language import LanguageModelling
from runner.train import memory, sharding
from runner.train.init_from import load_initial_weights
from runner.train.length import INITIAL_PROGRESS, compute_total_steps
from runner.train.objective import Objective
from runner.train.optimizer import build_optimizer
from runner.train.optimizer_adapter import OptimizerAdapter, create_adapter
from runner.train.scaling import WidthScaling, scale_model
from runner.train.weight_metadata import WeightMetadata, collect_weight_metadata


@dataclass(frozen=True)
class Experiment:
    """The components of a run."""

    config: Config  # validated, with `train.steps` and schedule=auto resolved
    data: Data
    encoder: Encoder | None  # None unless the data is text with a known tokenizer
    task: Task
    model: nn.Module
    trainable_params: list[Tensor]
    objective: Objective  # under FSDP, the only way to run the model
    model_arguments: str | None  # the data-dependent constructor arguments, as JSON
    weight_metadata: WeightMetadata
    init_from_fingerprint: str | None
    parent: Parent | None
    origin: Progress  # the counts before the run's first step
    start_position: int  # of its first example, in the order of its data and seed
    width_scaling: WidthScaling | None
    optimizer: torch.optim.Optimizer
    optimizer_adapter: OptimizerAdapter
    hardware: Hardware
    world: World

    @property
    def uses_fsdp(self) -> bool:
        return is_fsdp_enabled(self.config, self.world.size)

    @property
    def micro_batch_size(self) -> int:
        """The maximum number of examples in a forward pass on this rank."""
        return self.config.train.micro_batch_size or len(self.world.get_rank_slice(self.config.train.batch_size))

    @property
    def micro_batch_sizes(self) -> list[int]:
        """The number of examples in each forward pass of a step, on all ranks."""
        return get_micro_batch_sizes(self.config.train.model_dump(), self.world.size)

    @property
    def has_pretrained_weights(self) -> bool:
        return self.init_from_fingerprint is not None or self.config.model.get("pretrained") is True

    @cached_property
    def position_offset(self) -> int | None:
        """See `RawBatchSource`. None if it would not be 0, and the data has no order that can be shifted."""
        offset = self.start_position - self.origin["step"] * self.config.train.batch_size
        return offset if not offset or has_sequential_order(self.data) else None

    def get_positions(self, example_count: int) -> dict[str, int]:
        """Return `Progress.positions` after this run's first `example_count` examples."""
        data, position = self.data, self.start_position + example_count
        counts = data.count_source_examples(position)
        positions = {key: count + data.source_offsets.get(key, 0) for key, count in counts.items()}
        positions[data.fingerprint] = position
        return self.origin["positions"] | {get_order_key(key, self.config.seed): n for key, n in positions.items()}

    def compute_identity(self) -> Identity:
        """Call it while the model still holds its initial weights."""
        config: Settings = self.config.model_dump(mode="json") | {"init_from": self.init_from_fingerprint}
        config["continue_from"] = self.parent.record["checkpoint_digest"] if self.parent else None
        if isinstance(source := getattr(self.model, "source", None), ModelSource):
            config["model"]["fingerprint"] = source.fingerprint
            config["model"].pop("head", None)  # the fingerprint covers the head that this key selects
        sizes = self.micro_batch_sizes if self.config.has_batch_norm else None
        identity = Identity.from_config(config, self.config.redactor, self.data.fingerprint, self.model, sizes)
        return replace(identity, data_timestamps=self.data.timestamp_digest)


def _has_batch_norm(model: nn.Module) -> bool:
    """True if a layer normalises with batch statistics. A TorchScript layer is recognised by `original_name`."""
    return any(
        (isinstance(layer, BatchNorm) or "BatchNorm" in getattr(layer, "original_name", ""))
        and (layer.training or getattr(layer, "running_mean", None) is None)
        for layer in model.modules()
    )


def count_parameters(model: nn.Module) -> int:
    """Count frozen parameters too, and a tied parameter once."""
    return sum(p.numel() for p in model.parameters())


def is_fsdp_enabled(config: Config, rank_count: int) -> bool:
    return config.parallel == "fsdp" and rank_count > 1


def build_experiment(config: Config, hardware: Hardware, world: World, parent: Parent | None = None) -> Experiment:
    if config.train.batch_size < world.size:
        raise UserError(f"train.batch_size={config.train.batch_size} cannot be shared among {world.size} ranks")
    ComponentFactory("optimizer", config.optimizer)  # validate its keys before the data is read, which may take long
    data, dataset_factory = build_data(config, ComponentFactory("model", config.model), hardware)
    origin = parent.progress if parent else INITIAL_PROGRESS
    start_position = _restore_order(data, config.seed, origin["positions"])
    if config.train.tokens_per_parameter is None:  # the model and the task may then refer to train.steps
        config = _resolve_total_steps(config, data, origin, start_position)
    sections = [section for section in ("model", "task") if getattr(config, section) is not None]
    factories = {section: ComponentFactory(section, getattr(config, section)) for section in sections}
    factories["dataset"] = dataset_factory

    task = build_task(factories.get("task"), data)
    memory.check_batch_memory(config, world.size, data.model_arguments)
    encoder, model_factory, uses_fsdp = _get_encoder(data), factories["model"], is_fsdp_enabled(config, world.size)
    with memory.guard_model_construction(config, hardware.on_gpu):
        model = build_model(model_factory, config, data, encoder, hardware)
        if not uses_fsdp:
            model.to(hardware.device)
    if config.train.tokens_per_parameter is not None:
        config = _resolve_total_steps(config, data, origin, start_position, model)
    width_scaling = scale_model(config, model, lambda f: build_model(f, config, data, encoder, hardware), data, task)
    weight_metadata = collect_weight_metadata(config.redactor, model_factory, model, data, encoder)
    init_from_fingerprint = None
    if config.init_from:
        init_from_fingerprint = load_initial_weights(config.init_from, model, model_factory, data, weight_metadata)
    objective = Objective(model, task)
    memory.check_activation_memory(config, objective, data, hardware, world.size)
    if uses_fsdp:
        sharding.shard_objective(objective, hardware.device, world)
    if _has_batch_norm(model):
        config = config.with_value("has_batch_norm", True)
    factories["optimizer"] = ComponentFactory("optimizer", config.optimizer)
    if "warmup_steps" in factories["optimizer"].parameters:  # the optimizer then warms up, in place of the trainer
        factories["optimizer"].arguments.setdefault("warmup_steps", config.train.warmup_steps)
    optimizer = build_optimizer(factories["optimizer"], config, model, world.group, width_scaling)
    adapter = create_adapter(optimizer, model, uses_fsdp)

    validated_sections: dict[str, Any] = {section: factory.to_config() for section, factory in factories.items()}
    validated_sections["schedule"] = _resolve_schedule(config, adapter.is_schedule_free)
    return Experiment(
        config=config.model_copy(update=validated_sections),
        data=data,
        encoder=encoder,
        task=task,
        model=model,
        trainable_params=[p for p in model.parameters() if p.requires_grad],
        objective=objective,
        model_arguments=_serialize_arguments(model_factory.filter_kwargs(data.model_arguments), model, config.redactor),
        weight_metadata=weight_metadata,
        init_from_fingerprint=init_from_fingerprint,
        parent=parent,
        origin=origin,
        start_position=start_position,
        width_scaling=width_scaling,
        optimizer=optimizer,
        optimizer_adapter=adapter,
        hardware=hardware,
        world=world,
    )


def build_data(config: Config, model_factory: ComponentFactory, hardware: Hardware) -> tuple[Data, ComponentFactory]:
    """Return the data and its factory. Under model=hf, dataset keys that are `auto` get the model's input settings."""
    dataset = dict(config.dataset)
    if model_factory.path == TRANSFORMERS_MODEL:
        auto_keys = {key for key, value in dataset.items() if value == "auto"}
        dataset |= infer_dataset_values(auto_keys, **model_factory.arguments)
        if "tokenizer" in auto_keys:
            config.redactor.copy_reference("model.name", "dataset.tokenizer")
    factory = ComponentFactory("dataset", dataset)
    hardware.seed_generators(0)  # a plug-in's data must not depend on `seed` or on the previous job
    # A built-in data set that scans directories takes `output`, so that it can skip the runs there.
    takes_output = factory.path.startswith("runner.") and "output" in factory.parameters
    data = factory.build(output=config.output) if takes_output else factory.build()
    if not isinstance(data, Data):
        raise UserError(f"{factory.path} must return a TextData, an ImageData, Examples or another runner Data")
    return data, factory


def build_task(factory: ComponentFactory | None, data: Data) -> Task:
    """Return the config's task if there is one, then `data.task`, and otherwise the default for `data.kind`."""
    if factory:
        task = factory.build(**factory.filter_kwargs(data.model_arguments | {"label_smoothing": data.label_smoothing}))
    elif isinstance(data.task, Task | type) or data.kind is None:
        task = data.task
    else:
        task = {"text": LanguageModelling, "image": Classification}[data.kind](data.label_smoothing)
    if not isinstance(task, Task):
        requirement = f"{factory.path} must return" if factory else "the data needs a task, which is"
        raise UserError(f"{requirement} an instance of a subclass of runner.tasks.base.Task")
    return task


def build_model(
    factory: ComponentFactory, config: Config, data: Data, encoder: Encoder | None, hardware: Hardware
) -> nn.Module:
    accepted_kind = getattr(factory.target, "accepts", data.kind)
    if data.kind and accepted_kind != data.kind:
        raise UserError(
            f"model={config.names.model} takes {accepted_kind} data,"
            f" but dataset={config.names.dataset} is {data.kind} data"
        )
    # Initialise on the CPU in float32, so that a seed gives the same weights on any device.
    hardware.seed_generators(config.seed)
    model = factory.build(**factory.filter_kwargs(data.model_arguments | {"data_encoder": encoder}))
    if not isinstance(model, nn.Module):
        raise UserError(f"{factory.path} must return a torch.nn.Module")
    model.to(hardware.dtype).train()
    return model


def _restore_order(data: Data, seed: int, positions: dict[str, int]) -> int:
    """Return the position of `data` in `positions`, and set `data.source_offsets` so that its sources have theirs."""
    position = positions.get(get_order_key(data.fingerprint, seed), 0)
    if counts := data.count_source_examples(position):
        data.source_offsets = {key: positions.get(get_order_key(key, seed), n) - n for key, n in counts.items()}
    return position


def _resolve_total_steps(
    config: Config, data: Data, origin: Progress, position: int, model: nn.Module | None = None
) -> Config:
    """`model` is None if it has not been built yet."""
    parameter_count = 0 if model is None else count_parameters(model)
    total_steps = compute_total_steps(config.train, data, parameter_count, origin, position)
    if total_steps == config.train.steps:
        return config
    resolved = config.with_value("train.steps", total_steps)
    for section in ("dataset",) if model is None else ("dataset", "model", "task"):
        if getattr(resolved, section) != getattr(config, section):
            raise UserError(f"a key under {section} refers to train.steps, so the length must be given as train.steps")
    return resolved


def _resolve_schedule(config: Config, is_schedule_free: bool) -> ScheduleConfig:
    if config.schedule.name == "auto":
        return config.schedule.model_copy(update={"name": "constant" if is_schedule_free else "cosine"})
    if is_schedule_free and config.schedule.name != "constant":
        raise UserError(
            f"optimizer={config.names.optimizer} is schedule-free, and schedule={config.schedule.name} decays."
            " Omit the schedule: the default, schedule=auto, selects one that suits the optimizer"
        )
    return config.schedule


def _get_encoder(data: Data) -> Encoder | None:
    name = getattr(data, "tokenizer", None)
    return getattr(data, "encoder", None) or (load_encoder(name) if name else None)


def _serialize_arguments(arguments: dict[str, Any], model: nn.Module, redactor: SecretRedactor) -> str | None:
    """Return None if a value is not JSON or may contain a secret. `runner.load` then gets them from the data."""
    if isinstance(source := getattr(model, "source", None), ModelSource):
        return json.dumps(arguments | {"architecture": source.architecture, "generation": source.generation})
    arguments = {key: value.item() if isinstance(value, np.generic) else value for key, value in arguments.items()}
    for value in flatten_dict(arguments).values():
        is_secret = isinstance(value, str) and redactor.redact_text(value) != value
        if is_secret or not isinstance(value, str | float | int | None):
            return None
    return json.dumps(arguments)
