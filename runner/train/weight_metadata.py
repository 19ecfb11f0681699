"""Settings that weights depend on but their shapes do not show. Exports store them as "facts", for `init_from`."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from runner.components import ComponentFactory
from runner.data.base import Data
from runner.data.images import ImageData
from runner.data.text.data import TokenData
from runner.data.text.encoders import Encoder, load_encoder
from runner.errors import UserError
from runner.models.classes import is_unlabelled
from runner.models.hf import ModelSource
from runner.runs import records, summaries, weights
from runner.runs.legacy_keys import get_legacy_values
from runner.runs.loading import read_config
from runner.runs.parents import Parent
from runner.runs.records import Settings
from runner.runs.redaction import SecretRedactor

IMAGE_DIRECTORY_TARGET = "runner.data.images.directory.load_image_folder"


@dataclass(frozen=True)
class WeightMetadata:
    """A field is None where it does not apply or is unknown."""

    model: Settings | None = None  # the config's `model` section, redacted
    architecture: dict[str, Any] | None = None  # a transformers model's config, which replaces `model`
    class_names: list[str] | None = None  # in the order of the outputs; a class without a name has its index
    normalisation: dict[str, list[float]] | None = None  # "mean" and "std", for each channel
    tokenizer: dict[str, str | None] | None = None  # see `describe_tokenizer`
    vocab_size: int | None = None  # of the data; a model may pad it, so its shapes do not show it

    def to_json(self) -> str:
        return json.dumps(asdict(self), default=str)


def collect_weight_metadata(
    redactor: SecretRedactor, model_factory: ComponentFactory, model: nn.Module, data: Data, encoder: Encoder | None
) -> WeightMetadata:
    """Return the metadata of this run's weights after a JSON round trip, so that it compares equal to its export."""
    source = getattr(model, "source", None)
    metadata = WeightMetadata(
        model=redactor.redact_config(model_factory.to_config(), "model"),
        architecture=source.architecture if isinstance(source, ModelSource) else None,
        class_names=_get_class_names(data.model_arguments),
        normalisation=_get_normalisation(data),
        tokenizer=describe_tokenizer(encoder, redactor.redact_text(encoder.name)) if encoder else None,
        vocab_size=data.model_arguments["vocab_size"] if isinstance(data, TokenData) else None,
    )
    return WeightMetadata(**json.loads(metadata.to_json()))


def describe_tokenizer(encoder: Encoder, name: str) -> dict[str, str | None]:
    return {"name": name, "vocabulary": encoder.vocabulary_digest, "bos": encoder.bos_token, "eos": encoder.eos_token}


def read_weight_metadata(path: Path, data: Data) -> WeightMetadata:
    """Return the metadata of the weights in `path`. `data` is the data of the run that loads them."""
    header = weights.read_export_header(path)
    if "facts" in header:
        return WeightMetadata(**json.loads(header["facts"]))
    if "step" in header:
        return _recover_legacy_metadata(path.parent, json.loads(header.get("arguments", "{}")), data)
    if path.name == records.MODEL and path.with_name("config.json").is_file():
        return _read_transformers_metadata(path.with_name("config.json"))
    return WeightMetadata()


def read_checkpoint_metadata(parent: Parent, data: Data) -> WeightMetadata:
    """A checkpoint of format 1 or 2 has none, and its run may have no export yet."""
    if "facts" in parent.state:
        return WeightMetadata(**json.loads(parent.state["facts"]))
    if (export_path := parent.directory / records.MODEL).exists():
        return read_weight_metadata(export_path, data)
    return _recover_legacy_metadata(parent.directory, {}, data)


def _get_class_names(model_arguments: dict[str, Any]) -> list[str] | None:
    names, class_count = model_arguments.get("class_names"), model_arguments.get("classes")
    if names is None and isinstance(class_count, int):
        names = range(class_count)
    return None if names is None else [str(name) for name in names]


def _get_normalisation(data: Data) -> dict[str, list[float]] | None:
    if not isinstance(data, ImageData):
        return None
    values = {"mean": data.mean, "std": data.std}
    return {key: [round(value, 6) for value in tensor.flatten().tolist()] for key, tensor in values.items()}


def _read_transformers_metadata(config_path: Path) -> WeightMetadata:
    """Read the config.json that `save_pretrained` wrote."""
    try:
        config = json.loads(config_path.read_bytes())
        id2label = config.get("id2label") or {}
        labels = config.get("label_names") or [id2label[index] for index in sorted(id2label, key=int)]
    except (OSError, ValueError, AttributeError) as error:
        raise UserError(f"{config_path} is not a transformers config: {error}") from None
    return WeightMetadata(architecture=config, class_names=None if is_unlabelled(labels) else labels)


def _recover_legacy_metadata(directory: Path, arguments: dict[str, Any], data: Data) -> WeightMetadata:
    """An export of format 1 or 2 has at most the model's `arguments`. Derive the rest from its run's files."""
    metadata = WeightMetadata(architecture=arguments.get("architecture"), class_names=arguments.get("class_names"))
    if not (directory / records.CONFIG).is_file():
        return metadata
    config = read_config(directory)
    dataset, fingerprint = config["dataset"], summaries.get_data_fingerprint(records.read_summary(directory))
    metadata = replace(metadata, model=config["model"])
    if not dataset["_target_"].startswith("runner."):
        return metadata

    default_values = [0.5] if dataset["_target_"] == IMAGE_DIRECTORY_TARGET else None
    normalisation = {key: dataset.get(key) or default_values for key in ("mean", "std")}
    metadata = replace(metadata, normalisation={key: values for key, values in normalisation.items() if values})
    if fingerprint == data.fingerprint:  # the same tokens, or the same label for each image
        return metadata
    if "context" in dataset:
        return replace(metadata, tokenizer=_recover_tokenizer(dataset.get("tokenizer") or "bytes"))
    if metadata.class_names is None:
        legacy_values = get_legacy_values(dataset, dataset)
        return replace(metadata, class_names=_recover_class_names(dataset | legacy_values, fingerprint))
    return metadata


def _recover_tokenizer(name: str) -> dict[str, str | None]:
    try:
        return describe_tokenizer(load_encoder(name, "guessed"), name)
    except UserError:
        raise UserError(f"its run recorded only dataset.tokenizer={name}, which can no longer be loaded") from None


def _recover_class_names(dataset: Settings, fingerprint: str) -> list[str] | None:
    """Read the class names from the data set, which must still have the run's data `fingerprint`."""
    arguments = {key: value for key, value in dataset.items() if not isinstance(value, dict)}  # no nested `_target_`
    try:
        data = ComponentFactory("dataset", arguments).build()
    except UserError:
        data = None
    if data is None or data.fingerprint != fingerprint:
        raise UserError(f"its run recorded no class names, and its dataset.path={dataset['path']} has changed or moved")
    return _get_class_names(data.model_arguments)
