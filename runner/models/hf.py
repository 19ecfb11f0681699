"""A transformers model by Hub name or directory: a causal language model for text, or a classifier for images."""

from dataclasses import dataclass
from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import nn

from optimizers.engine.heads import find_heads
from runner.data.limits import NonEmptyString
from runner.data.listing import format_first_items
from runner.data.text.encoders import Encoder
from runner.errors import UserError
from runner.models.classes import find_class_layers, is_unlabelled, match_classes, select_classes
from runner.models.hf_checks import check_causal_attention, check_image_shape, check_text_config
from runner.models.hf_files import PretrainedFiles, import_transformers, translate_load_errors
from runner.runs import weights
from runner.system.files import compute_digest

# A config can name a kernel on the Hub under these keys, and that is remote code.
KERNEL_KEYS = ("attn_implementation", "experts_implementation")

HEAD_ADVICE = "model.head=new trains a new head, and model.head=by_index keeps this one in its own order"

HeadMode = Literal["by_name", "by_index", "new"]


@dataclass(frozen=True)
class ModelSource:
    """The provenance that a run records for its model, in the model's attribute `source`."""

    fingerprint: str  # of config.json and the pretrained weights, which can change under the same name
    architecture: dict[str, Any]  # the model's config, after all overrides
    generation: dict[str, Any] | None  # the generation config of a language model
    description: str


def transformers_model(
    *,
    name: NonEmptyString,
    pretrained: bool = True,
    head: HeadMode = "by_name",
    revision: NonEmptyString | None = None,
    trust_remote_code: bool = False,
    config: dict[str, Any] | None = None,
    architecture: dict[str, Any] | None = None,
    generation: dict[str, Any] | None = None,
    vocab_size: PositiveInt | None = None,
    context: PositiveInt | None = None,
    data_encoder: Encoder | None = None,
    stop_token_ids: list[int] | None = None,
    classes: PositiveInt | None = None,
    class_names: list[str] | None = None,
    channels: PositiveInt | None = None,
    image_size: PositiveInt | None = None,
) -> nn.Module:
    """conf/model/hf.yaml describes `name` to `config`. The data set provides `vocab_size` to `image_size`.

    `architecture` and `generation` come from a saved run. With them, no weights are loaded and nothing is checked.
    """
    files, for_text = PretrainedFiles(name, revision, trust_remote_code), classes is None
    if architecture is not None and not trust_remote_code:
        model = _build_from_config(_restore_config(architecture), for_text, files)
        return _restore_generation(model, generation, pretrained, files)
    if for_text and vocab_size is None:
        raise UserError("model=hf needs text or images, or other data whose model_arguments have vocab_size or classes")
    model_config = files.load_config(dict.fromkeys(KERNEL_KEYS) | (config or {}))
    class_indices = None
    if classes is not None:
        class_count = model_config.num_labels
        if class_names and pretrained and head == "by_name" and architecture is None:
            class_indices = _match_labels(model_config, class_names, name)
        if class_indices is None and (class_names or classes != class_count or head == "new"):
            _set_class_names(model_config, class_names or [str(index) for index in range(classes)])
    if not pretrained:
        for key, value in {"image_size": image_size, "num_channels": channels}.items():
            if value and hasattr(model_config, key):
                setattr(model_config, key, value)
    if architecture is not None:
        return _restore_generation(_build_from_config(model_config, for_text, files), generation, pretrained, files)

    if vocab_size is not None:
        check_text_config(model_config, vocab_size, context or 0, data_encoder if pretrained else None, files)
    if pretrained:
        model, new_keys = _load_pretrained(model_config, for_text, files)
    else:
        model, new_keys = _build_from_config(model_config, for_text, files), []
    model.eval()
    if for_text:
        check_causal_attention(model, name)
    elif channels and image_size:
        check_image_shape(model, channels, image_size, name)
    if class_names and class_indices is not None:
        if not select_classes(model, class_indices, class_count, channels, image_size):
            raise UserError(f"cannot reorder the head of {name} to match the data's classes. {HEAD_ADVICE}")
        _set_class_names(model.config, class_names)
    elif classes is not None and pretrained and head == "new":
        new_keys = sorted({*new_keys, *_reset_head(model, classes)})
    if stop_token_ids and model.can_generate():
        _add_stop_tokens(model.generation_config, stop_token_ids)
    model.source = _describe_source(model, files, pretrained, new_keys, has_matched_classes=class_indices is not None)
    if hasattr(model.config.get_text_config(), "use_cache"):  # only generation reads it
        model.config.get_text_config().use_cache = False
    return model


def _describe_source(
    model: Any, files: PretrainedFiles, pretrained: bool, new_keys: list[str], has_matched_classes: bool
) -> ModelSource:
    """`new_keys` name the tensors of a pretrained model that were initialised randomly."""
    loaded_tensors = {key: tensor for key, tensor in model.state_dict().items() if pretrained and key not in new_keys}
    fingerprint = compute_digest([files.read_config_dict(), weights.compute_fingerprint(loaded_tensors)])
    generation = _remove_private_keys(model.generation_config.to_diff_dict()) if model.can_generate() else None
    description = f"{files.name}, {'pretrained' if pretrained else 'not pretrained'}"
    if new_keys:
        description += f"; new: {format_first_items(new_keys, 4)}"
    if has_matched_classes:
        description += "; classes matched by name"
    return ModelSource(fingerprint, _remove_private_keys(model.config.to_dict()), generation, description)


def _add_stop_tokens(generation_config: Any, token_ids: list[int]) -> None:
    """A base model's generation config lacks the token with which a chat template ends a response."""
    eos_ids = generation_config.eos_token_id
    eos_ids = [eos_ids] if isinstance(eos_ids, int) else list(eos_ids or [])
    if missing_ids := [token_id for token_id in token_ids if token_id not in eos_ids]:
        generation_config.eos_token_id = eos_ids + missing_ids


def _match_labels(model_config: Any, class_names: list[str], name: str) -> list[int] | None:
    """Return each class's index in the pretrained head, or None if the head is unlabelled or must be resized."""
    labels = [str(model_config.id2label[index]) for index in sorted(model_config.id2label)]
    if is_unlabelled(labels):
        return None
    indices = match_classes(labels, class_names)
    if indices is None and len(labels) == len(class_names):
        raise UserError(
            f"{name} has the classes {format_first_items(labels, 5)},"
            f" and the data has {format_first_items(class_names, 5)}. {HEAD_ADVICE}"
        )
    return indices


def _reset_head(model: nn.Module, class_count: int) -> list[str]:
    """Return the names of the reinitialised tensors."""
    layers: list[Any] = find_class_layers(model, class_count)
    for layer in layers:
        layer.reset_parameters()
    parameters = {p for layer in layers for p in layer.parameters()}
    return [name for name, p in model.named_parameters() if p in parameters]


def _restore_generation(model: Any, generation: dict[str, Any] | None, pretrained: bool, files: PretrainedFiles) -> Any:
    if generation is not None:
        with translate_load_errors("the run's generation config"):
            model.generation_config = model.generation_config.from_dict(generation)
    elif pretrained and model.can_generate():  # a released run did not record it
        model.generation_config = files.read_local_generation_config() or model.generation_config
    return model


def _set_class_names(model_config: Any, names: list[str]) -> None:
    model_config.id2label = dict(enumerate(names))
    model_config.label2id = {name: index for index, name in enumerate(names)}
    if hasattr(model_config, "label_names"):  # timm's config saves this instead of id2label and label2id
        model_config.label_names = names


def _build_from_config(model_config: Any, for_text: bool, files: PretrainedFiles) -> Any:
    auto_class = files.get_auto_class(model_config, for_text)
    with translate_load_errors(files.name):
        return auto_class.from_config(model_config, dtype=torch.float32, trust_remote_code=files.trust_remote_code)


def _load_pretrained(model_config: Any, for_text: bool, files: PretrainedFiles) -> tuple[Any, list[str]]:
    """Return the model and the names of its randomly initialised tensors, which are missing or mismatched."""
    if getattr(model_config, "quantization_config", None):
        raise UserError(f"{files.name} is quantised, and training needs its float weights")
    auto_class = files.get_auto_class(model_config, for_text)
    options = files.load_options | {"ignore_mismatched_sizes": True, "output_loading_info": True}
    with translate_load_errors(files.name):
        model, loading_info = auto_class.from_pretrained(
            files.location, config=model_config, dtype=torch.float32, **options
        )
    new_keys = sorted({*loading_info["missing_keys"], *(name for name, *_ in loading_info["mismatched_keys"])})
    head_parameters = {p for head in find_heads(model) for p in head.parameters()}
    required_keys = {
        name for name, p in model.named_parameters() if for_text or (p.ndim > 1 and p not in head_parameters)
    }
    if missing_keys := sorted(required_keys.intersection(new_keys)):
        raise UserError(
            f"{files.name} has no weights that fit {format_first_items(missing_keys, 4)} of {type(model).__name__}."
            " model.pretrained=false takes only its architecture"
        )
    return model, new_keys


def _remove_private_keys(value: Any) -> Any:
    """Return a config without the keys that name code, or that start with an underscore and can contain local paths."""
    if not isinstance(value, dict):
        return value
    keys = [key for key in value if not str(key).startswith("_") and key not in (*KERNEL_KEYS, "auto_map")]
    return {key: _remove_private_keys(value[key]) for key in keys}


def _restore_config(architecture: dict[str, Any]) -> Any:
    with translate_load_errors("the run's model"):
        config_class = import_transformers().CONFIG_MAPPING[architecture["model_type"]]
        return config_class.from_dict(_remove_private_keys(architecture))
