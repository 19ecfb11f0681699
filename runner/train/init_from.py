"""Loads the weights that `init_from` names, and validates the model and the data against their `WeightMetadata`."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import nn

from runner.components import ComponentFactory
from runner.data.base import Data
from runner.data.listing import format_first_items
from runner.errors import UserError
from runner.models.classes import match_classes, select_classes
from runner.runs import weights
from runner.train.weight_metadata import WeightMetadata, read_weight_metadata

# Keys of a transformers config that do not change the logits in eval mode. Labels and pixels are checked separately.
CHANGEABLE_CONFIG_KEY = re.compile(
    r"drop|label|token_id|initializer|^_|_implementation$"
    r"|^(architectures|auto_map|(torch_)?dtype|num_classes|pretrained_cfg|problem_type|transformers_version|use_cache)$"
)


def load_initial_weights(
    init_from: str, model: nn.Module, factory: ComponentFactory, data: Data, current: WeightMetadata
) -> str:
    """`current` is the metadata of this run. Return the fingerprint of the loaded weights."""
    path = weights.resolve_weights_path(init_from)
    try:
        weights.load_into_model(model, weights.read_tensors(path), path)
    except UserError as error:  # transformers renames some tensors as it saves them
        if path.with_name("config.json").exists():
            raise UserError(f"{error}. Try model=hf model.name={path.parent}") from None
        raise
    try:
        saved = read_weight_metadata(path, data)
        if overrides := compare_metadata(saved, current, factory, model):
            raise UserError(f"its weights were trained with {format_first_items(overrides, 5)}, and this run differs")
        _reorder_classes(saved, current, model, data)
    except UserError as error:
        raise UserError(
            f"init_from={init_from}: {error}. If that is intended, give a state dict that torch.save wrote"
        ) from None
    return weights.compute_fingerprint(model.state_dict())


def compare_metadata(
    saved: WeightMetadata, current: WeightMetadata, factory: ComponentFactory, model: nn.Module
) -> list[str]:
    """Describe each setting of the model and of its inputs that `saved` requires and `current` lacks."""
    return [*_compare_model(saved, current, factory, model), *_compare_inputs(saved, current)]


def _compare_model(
    saved: WeightMetadata, current: WeightMetadata, factory: ComponentFactory, model: nn.Module
) -> Iterator[str]:
    """Yield `key=saved value` for each difference."""
    if saved.architecture and current.architecture:
        for keys, value in _find_differences(saved.architecture, current.architecture):
            if not any(map(CHANGEABLE_CONFIG_KEY.search, keys)):
                yield format_override(["model", "config", *keys], value)
    elif saved.model and current.model:
        defaults = {key: parameter.default for key, parameter in factory.parameters.items()}
        defaults = {key: value for key, value in defaults.items() if isinstance(value, str | float | int | None)}
        saved_defaults = defaults if saved.model["_target_"] == factory.path else {}
        for keys, value in _find_differences(saved_defaults | saved.model, defaults | current.model):
            if keys[0] not in ("_target_", *getattr(model, "changeable_keys", ())):
                yield format_override(["model", *keys], value)


def _compare_inputs(saved: WeightMetadata, current: WeightMetadata) -> Iterator[str]:
    if saved.normalisation and current.normalisation:
        for key, values in saved.normalisation.items():
            if not np.allclose(values, current.normalisation[key], rtol=0, atol=1e-5):
                yield format_override(["dataset", key], values)
    if saved.tokenizer and current.tokenizer:
        bos, eos, name = (saved.tokenizer[key] for key in ("bos", "eos", "name"))
        if saved.tokenizer["vocabulary"] != current.tokenizer["vocabulary"]:
            yield f"the vocabulary that dataset.tokenizer={name} had"
        elif (bos, eos) != (current.tokenizer["bos"], current.tokenizer["eos"]):
            yield f"BOS {bos} and EOS {eos}, which dataset.tokenizer and dataset.special_tokens select"


def _reorder_classes(saved: WeightMetadata, current: WeightMetadata, model: nn.Module, data: Data) -> None:
    """Reorder the head of `model` to the order of the data's classes."""
    if saved.class_names is None or current.class_names is None:
        return
    indices = match_classes(saved.class_names, current.class_names)
    shape = data.model_arguments.get("channels"), data.model_arguments.get("image_size")
    if indices is None or not select_classes(model, indices, len(saved.class_names), *shape):
        saved_names = format_first_items(saved.class_names, 5)
        current_names = format_first_items(current.class_names, 5)
        problem = f"its classes are {saved_names}, and those of dataset are {current_names}"
        raise UserError(problem if indices is None else f"{problem}, but the model's head cannot be reordered")


def _find_differences(saved: dict[str, Any], current: dict[str, Any]) -> Iterator[tuple[list[str], Any]]:
    """Yield the key path and the saved value of each key that has different values in `saved` and `current`."""
    for key, value in saved.items():
        if isinstance(value, dict) and isinstance(current.get(key), dict):
            yield from (([key, *keys], leaf) for keys, leaf in _find_differences(value, current[key]))
        elif key in current and value != current[key]:
            yield [key], value


def format_override(keys: list[str], value: Any) -> str:
    return f"{'.'.join(keys)}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
