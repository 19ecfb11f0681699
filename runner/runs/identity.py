"""Everything that determines a run's result: its settings, data, initial weights and training code."""

import math
import re
from collections.abc import Container
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import nn

from optimizers.engine.shards import to_full_tensor
from runner.runs import source_code, summaries
from runner.runs.legacy_keys import LEGACY_KEYS
from runner.runs.records import RunSummary, Settings, WeightSketch
from runner.runs.redaction import SecretRedactor
from runner.system.files import compute_digest

# Config keys that are not part of the identity.
EXCLUDED_KEYS = {
    "device",
    "compile",
    "cuda_graph",
    "parallel",
    "output",
    "resume",
    "wait",
    "curves",
    "wandb",
    "diagnostics",
}
# `steps` covers the last three.
EXCLUDED_TRAIN_KEYS = {"checkpoint_every", "max_minutes", "tokens", "tokens_per_parameter", "epochs"}
EXCLUDED_DATASET_KEYS = {"path", "cache", "workers"}  # the data fingerprint covers them
# Only for built-in data sets: a plug-in may give these names another meaning.
EXCLUDED_BUILT_IN_DATASET_KEYS = {"val_path", "test_path", "named_splits", *EXCLUDED_DATASET_KEYS, *LEGACY_KEYS}

# Keys that format 1 lacks. They are excluded while they are unset, or have the value that format 1 implied.
UNSET_VALUES: tuple[object, ...] = (None, [], {"base_width": None})
OPTIONAL_KEYS = {"task", "init_from", "continue_from", "scaling"}
OPTIONAL_TRAIN_KEYS = {"checkpoint_at"}
OPTIONAL_BUILT_IN_DATASET_KEYS = {"tokenizer", "image_size", "channels", "mean", "std"}
IMPLIED_OPTIMIZER_SETTINGS = {"optimizers.FOAM": {"damping": "absolute"}}

SKETCH_SIZE = 8
SKETCH_COLUMNS = 1024
SKETCH_CHUNK_ROWS = 512


@dataclass(frozen=True)
class Identity:
    settings: Settings  # redacted; "environment" holds the digest of each redacted string
    data_fingerprint: str
    source_digests: dict[str, str]
    initial_sketch: WeightSketch
    micro_batch_sizes: list[int] | None  # of all forward passes in a step; None unless the model has BatchNorm
    data_timestamps: str | None = None  # `Data.timestamp_digest`; not hashed, since copying the data changes it

    @classmethod
    def from_config(
        cls,
        config: Settings,
        redactor: SecretRedactor,
        data_fingerprint: str,
        model: nn.Module,
        micro_batch_sizes: list[int] | None,
    ) -> Self:
        """`model` must still hold its initial weights."""
        resolved = _select_identifying_settings(config)
        settings = redactor.redact_config(resolved)
        redacted = summaries.flatten_dict(settings)
        strings = {key: value for key, value in summaries.flatten_dict(resolved).items() if isinstance(value, str)}
        if secret_digests := {key: compute_digest(value) for key, value in strings.items() if value != redacted[key]}:
            settings["environment"] = secret_digests
        source_digests = source_code.compute_source_digests(resolved)
        return cls(settings, data_fingerprint, source_digests, compute_sketch(model), micro_batch_sizes)

    @property
    def total_steps(self) -> int:
        return self.settings["train"]["steps"]

    @property
    def export_steps(self) -> list[int]:
        return self.settings["train"]["export_at"]

    @property
    def checkpoint_steps(self) -> list[int]:
        return self.settings["train"].get("checkpoint_at", [])

    @property
    def code_digest(self) -> str:
        return compute_digest(self.source_digests)

    @property
    def config_hash(self) -> str:
        """Equal for runs that differ only in length, kept files, code or initial weights. Stored as "lineage"."""
        return compute_digest([self._hash_settings(self.settings), self.data_fingerprint, self.micro_batch_sizes])

    @property
    def key(self) -> str:
        parts = [self.config_hash, self.total_steps, self.export_steps, self.code_digest, *self.checkpoint_steps]
        return compute_digest(parts)

    @property
    def directory_prefix(self) -> str:
        """The start of `directory_name`, which is common to all runs with this `config_hash`."""
        names, lr = self.settings["names"], self.settings["optimizer"].get("lr")
        parts = [*names.values(), *([f"lr{lr}"] if lr is not None else []), f"seed{self.settings['seed']}"]
        return re.sub(r"[^\w.-]", "_", "-".join(parts))

    @property
    def directory_name(self) -> str:
        return f"{self.directory_prefix}-{self.total_steps}steps-{self.key[:10]}"

    def has_same_data(self, summary: RunSummary) -> bool:
        return summaries.get_data_fingerprint(summary) == self.data_fingerprint

    def has_same_settings(self, summary: RunSummary) -> bool:
        """Compare all settings but the length, the kept files and, with BatchNorm, `train.micro_batch_size`."""
        return self._hash_settings(summary["settings"]) == self._hash_settings(self.settings)

    def _hash_settings(self, settings: Settings) -> dict[str, str]:
        """Return a digest for each dotted key, so that a redacted value compares equal to the same literal value."""
        ignored_keys = ["steps", "export_at", *(["micro_batch_size"] if self.micro_batch_sizes else [])]
        train = _drop_keys(settings["train"], {"checkpoint_at"}) | dict.fromkeys(ignored_keys)
        values = summaries.flatten_dict({**settings, "train": train, "environment": None})
        return {key: compute_digest(value) for key, value in values.items()} | settings.get("environment", {})


def _select_identifying_settings(config: Settings) -> Settings:
    if config["dataset"]["_target_"].startswith("runner."):
        dataset = _drop_keys(config["dataset"], EXCLUDED_BUILT_IN_DATASET_KEYS, OPTIONAL_BUILT_IN_DATASET_KEYS)
        if sources := dataset.get("sources"):  # of a mixture
            dataset["sources"] = {
                name: _drop_keys(source, EXCLUDED_BUILT_IN_DATASET_KEYS) for name, source in sources.items()
            }
    else:
        dataset = _drop_keys(config["dataset"], EXCLUDED_DATASET_KEYS)
    implied_items = IMPLIED_OPTIMIZER_SETTINGS.get(config["optimizer"]["_target_"], {}).items()
    return _drop_keys(config, EXCLUDED_KEYS, OPTIONAL_KEYS) | {
        "optimizer": {key: value for key, value in config["optimizer"].items() if (key, value) not in implied_items},
        "train": _drop_keys(config["train"], EXCLUDED_TRAIN_KEYS, OPTIONAL_TRAIN_KEYS),
        "dataset": dataset,
    }


def _drop_keys(settings: Settings, excluded_keys: Container[str], optional_keys: Container[str] = ()) -> Settings:
    """Return `settings` without `excluded_keys`, and without those `optional_keys` that are unset."""
    return {
        key: value
        for key, value in settings.items()
        if key not in excluded_keys and not (key in optional_keys and value in UNSET_VALUES)
    }


def compute_sketch(model: nn.Module) -> WeightSketch:
    """Return random projections of the weights, which unlike a hash can be compared with a tolerance.

    Each projection sums uᵀWv / ‖W‖ ± log ‖W‖ over the tensors W, where u and v hold random signs and W is reshaped to
    `SKETCH_COLUMNS` columns. It therefore changes by about as much as the tensors do, relative to their norms.
    """
    generator = np.random.RandomState(0)  # unlike Generator, its stream is the same in every NumPy version

    def draw_signs(row_count: int) -> torch.Tensor:
        return torch.from_numpy(generator.choice([-1.0, 1.0], (row_count, SKETCH_SIZE)))

    tensors = [value for value in model.state_dict().values() if isinstance(value, torch.Tensor)]
    total, v = torch.zeros(SKETCH_SIZE, dtype=torch.float64), draw_signs(SKETCH_COLUMNS)
    for tensor in tensors:
        projection, squared_norm = torch.zeros_like(total), 0.0
        for chunk in to_full_tensor(tensor).to_dense().flatten().split(SKETCH_CHUNK_ROWS * SKETCH_COLUMNS):
            values = chunk.to("cpu", torch.float64).nan_to_num(0.0, 1.0, -1.0)  # a mask may hold infinities
            rows = nn.functional.pad(values, (0, -len(values) % SKETCH_COLUMNS)).view(-1, SKETCH_COLUMNS)
            projection += (rows @ v * draw_signs(len(rows))).sum(dim=0)
            squared_norm += values.dot(values).item()
        norm = math.sqrt(squared_norm) or 1.0
        total += projection / norm + draw_signs(1)[0] * math.log(norm)
    return {"tensors": len(tensors), "sketch": [round(value, 8) for value in total.tolist()]}
