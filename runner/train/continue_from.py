"""Validates a run against the parent that `continue_from` names, and loads its state under the new settings."""

from collections.abc import Iterator
from typing import Any

import torch

from optimizers.engine.hyperparameters import is_number
from runner.components import ComponentFactory
from runner.config import Config
from runner.data.listing import format_first_items
from runner.errors import UserError
from runner.runs import summaries, weights
from runner.runs.identity import IMPLIED_OPTIMIZER_SETTINGS
from runner.runs.parents import Parent, build_missing_error
from runner.runs.records import Settings
from runner.train.experiment import Experiment
from runner.train.init_from import compare_metadata, format_override
from runner.train.trainer import Trainer
from runner.train.weight_metadata import read_checkpoint_metadata

FIXED_HYPERPARAMETERS = ("block_size", "root")  # numbers that determine the shape or the meaning of the state
SHAPE_KEYS = ("vocab_size", "context", "image_size", "channels")  # under `dataset`
UNLISTED_KEYS = (
    *("names", "environment", "continue_from", "init_from"),
    *("train.steps", "train.export_at", "train.checkpoint_at"),
)


def validate_choices(config: Config, parent: Parent) -> None:
    """Call it before anything is built, since another optimizer or model causes less specific errors there."""
    if not parent.summary:
        return
    settings = parent.summary["settings"]
    for section in ("model", "optimizer"):
        name, target = settings["names"][section], settings[section]["_target_"]
        if target != getattr(config, section)["_target_"]:
            _reject_differences(config, [f"{section}={name} ({section}._target_={target})"])
    if (base_width := settings.get("scaling", {}).get("base_width")) != config.scaling.base_width:
        _reject_differences(config, [format_override(["scaling", "base_width"], base_width)])


def validate_parent(experiment: Experiment, settings: Settings) -> None:
    """Raise unless the parent's state is valid for this run, whose identity has `settings`."""
    config, parent = experiment.config, experiment.parent
    if not (parent and parent.summary):
        return
    parent_settings = parent.summary["settings"]
    if settings.get("init_from") not in (None, parent_settings.get("init_from")):
        raise UserError(
            f"init_from={config.init_from} would have no effect, since continue_from={config.continue_from} gives the"
            " weights. Omit one of the two"
        )
    saved, current = read_checkpoint_metadata(parent, experiment.data), experiment.weight_metadata
    differences = list(_compare_settings(parent_settings, settings, config))
    differences += compare_metadata(saved, current, ComponentFactory("model", config.model), experiment.model)
    if saved.class_names and current.class_names and saved.class_names != current.class_names:
        differences.append(f"a dataset whose classes are {format_first_items(saved.class_names, 5)}, in that order")
    has_both_tokenizers = saved.tokenizer and current.tokenizer  # `compare_metadata` has then compared them
    if not has_both_tokenizers and saved.vocab_size and current.vocab_size not in (None, saved.vocab_size):
        differences.append(f"dataset.vocab_size={saved.vocab_size}")
    _reject_differences(config, differences)
    try:
        weights.match_tensors(experiment.model, parent.state["model"], parent.checkpoint_path)
    except UserError as error:
        changes = _find_changes(parent_settings["dataset"], settings["dataset"])
        _reject_differences(config, [f"dataset.{key}={changes[key][0]}" for key in SHAPE_KEYS if key in changes], error)
        raise
    if config.train.steps <= parent.record["step"]:
        raise UserError(
            f"continue_from={config.continue_from} is at step {parent.record['step']}, and this run would end at step"
            f" {config.train.steps}. Raise train.steps or train.tokens, which count from the start of the parent"
        )


def load_parent_state(trainer: Trainer, parent: Parent, settings: Settings) -> None:
    """Give `trainer` the parent's state, and this run's hyperparameters. Every rank must call it."""
    if not parent.summary:
        raise UserError(f"{build_missing_error(parent.checkpoint_path)}. resume=always resumes one of other code")
    state, parent_settings = dict(parent.state), parent.summary["settings"]
    changes = _find_changes(parent_settings, settings)
    has_same_data = summaries.get_data_fingerprint(parent.summary) == trainer.experiment.data.fingerprint
    if "train.log_every" in changes or not has_same_data:  # train/loss then averages only this run's steps
        state |= {"loss_sum": torch.zeros(()), "loss_start_step": state["step"]}
    if not (trainer.ema and state["ema"]):
        params = trainer.model.named_parameters()
        ema = [state["model"][name] for name, p in params if p.requires_grad and trainer.ema]
        state |= {"ema": ema, "ema_start_step": state["step"]}
    changed_keys = {key.split(".")[1] for key in changes if key.startswith("optimizer.")}
    if "train.decay_gains" in changes:
        changed_keys.add("weight_decay")
    try:
        trainer.load_state_dict(state)
        trainer.optimizer_adapter.restore_hyperparameters(changed_keys, state.get("initial_hyperparameters"))
    except (RuntimeError, ValueError) as error:
        raise UserError(f"{parent.checkpoint_path} does not fit this run's model or optimizer: {error}") from None


def describe_changes(parent_settings: Settings, settings: Settings) -> list[str]:
    """Return `key old → new` for each setting that the child changes."""
    unlisted_keys = list(UNLISTED_KEYS)
    descriptions = []
    if parent_settings["dataset"]["_target_"] != settings["dataset"]["_target_"]:
        descriptions.append(f"dataset {parent_settings['names']['dataset']} → {settings['names']['dataset']}")
        unlisted_keys.append("dataset")
    for key, (old, new) in _find_changes(parent_settings, settings).items():
        if not any(f"{key}.".startswith(f"{unlisted}.") for unlisted in unlisted_keys):
            descriptions.append(f"{key} {'null' if old is None else old} → {'null' if new is None else new}")
    return descriptions


def _compare_settings(parent_settings: Settings, settings: Settings, config: Config) -> Iterator[str]:
    """Yield `key=the parent's value` for each change that is not allowed, and that `WeightMetadata` does not cover."""
    changes = _find_changes(parent_settings, settings)
    if "model.fingerprint" in changes and "model.name" in changes:
        yield format_override(["model.name"], changes["model.name"][0])
    parameters = ComponentFactory("optimizer", config.optimizer).parameters
    defaults = {name: value.default for name, value in parameters.items() if value.default is not value.empty}
    defaults = {name: list(value) if isinstance(value, tuple) else value for name, value in defaults.items()}
    defaults |= IMPLIED_OPTIMIZER_SETTINGS.get(config.optimizer["_target_"], {})
    old, new = defaults | parent_settings["optimizer"], defaults | settings["optimizer"]
    for key, values in _find_changes(old, new).items():
        if key in FIXED_HYPERPARAMETERS or not all(value is None or is_number(value) for value in values):
            name = key.partition(".")[0]
            yield format_override(["optimizer", name], old.get(name))


def _find_changes(old: Settings, new: Settings) -> dict[str, tuple[Any, Any]]:
    """Return both values of each dotted key that differs. A missing key has the value None."""
    old, new = summaries.flatten_dict(old), summaries.flatten_dict(new)
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _reject_differences(config: Config, differences: list[str], cause: UserError | None = None) -> None:
    if differences:
        raise UserError(
            f"continue_from={config.continue_from} was trained with"
            f" {format_first_items(list(dict.fromkeys(differences)), 5)}, which a continued run must keep"
            + (f": {cause}" if cause else "")
        )
