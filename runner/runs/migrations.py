"""Converts the files of earlier releases to the current format as they are read. Does not import torch.

A format 1 checkpoint needs no conversion: it lacks only "start" and each segment's "sources", which are optional.
Nor does a format 2 run: what format 3 adds to an export, a checkpoint, the summary and the records is optional too.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from runner.system.files import compute_digest

# Each `dataset._target_` of formats 1 and 2, with its current name.
MOVED_TARGETS = {
    "runner.data.corpora.load_text": "runner.data.text.sources.load_text",
    "runner.data.corpora.load_hub_text": "runner.data.text.sources.load_hub_text",
    "runner.data.stdlib.load_stdlib": "runner.data.text.stdlib.load_stdlib",
    "runner.data.image_folder.image_folder": "runner.data.images.directory.load_image_folder",
    "runner.data.hub_images.hub_images": "runner.data.images.hub.load_hub_images",
    "runner.data.small_images.small_images": "runner.data.images.torchvision_datasets.load_torchvision_images",
}


def rename_moved_targets(config: dict[str, Any]) -> dict[str, Any]:
    """`config` is a run's config.yaml, or the `settings` of its summary."""
    target = config["dataset"].get("_target_")
    if target not in MOVED_TARGETS:
        return config
    return config | {"dataset": config["dataset"] | {"_target_": MOVED_TARGETS[target]}}


def upgrade_format1_summary(summary: dict[str, Any], model_path: Path) -> dict[str, Any]:
    settings, data_fingerprint = summary["settings"], summary["provenance"]["fingerprints"]["data"]
    train = {**settings["train"], "steps": None, "export_at": None}
    config_hash = compute_digest([{**settings, "train": train}, data_fingerprint])  # the value in its checkpoint
    return summary | {"lineage": config_hash, "batch_norm": _has_running_statistics(model_path)}


def infer_format1_model_arguments(shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Infer a built-in model's data-dependent arguments, which a format 1 export lacks, from its tensors' `shapes`."""
    if "tied_embedding.weight" in shapes:
        return {"vocab_size": shapes["tied_embedding.weight"][0]}
    if "patches.weight" in shapes:
        _, channels, patch, _ = shapes["patches.weight"]
        size = patch * math.isqrt(shapes["positions"][1] - 1)
        return {"classes": shapes["head.weight"][0], "channels": channels, "image_size": size}
    if "conv1.weight" in shapes:
        _, channels, kernel, _ = shapes["conv1.weight"]  # image_size only selects the stem
        return {"classes": shapes["fc.weight"][0], "channels": channels, "image_size": 32 if kernel == 3 else 224}
    return {}


def _has_running_statistics(model_path: Path) -> bool:
    try:
        with safe_open(model_path, "numpy") as file:
            return any(name.endswith("running_mean") for name in file.keys())  # noqa: SIM118 (not a dict)
    except (OSError, SafetensorError):
        return False
