"""Matches the classes of a trained classifier to those of a data set, by name."""

import re
import unicodedata
from collections import Counter

import torch
from torch import nn

from optimizers.engine.batch_norm import preserve_modes
from optimizers.engine.heads import find_heads
from runner.tasks.cross_entropy import compute_logits


def is_unlabelled(labels: list[str]) -> bool:
    """Return True if `labels` are transformers' placeholders."""
    return labels == [f"LABEL_{index}" for index in range(len(labels))]


def match_classes(model_names: list[str], data_names: list[str]) -> list[int] | None:
    """Return the index in `model_names` of each of `data_names`, or None if one is missing or ambiguous.

    Exact names take precedence. Otherwise letter case, Unicode form and word separators are ignored.
    """
    for normalise in (str, _normalise_name):
        model_keys, data_keys = list(map(normalise, model_names)), list(map(normalise, data_names))
        if model_keys == data_keys:
            return list(range(len(data_keys)))
        counts, indices = Counter(model_keys), {key: index for index, key in enumerate(model_keys)}
        if len(set(data_keys)) == len(data_keys) and all(counts[key] == 1 for key in data_keys):
            return [indices[key] for key in data_keys]
    return None


def find_class_layers(model: nn.Module, class_count: int) -> list[nn.Module]:
    return [head for head in dict.fromkeys(find_heads(model)) if {len(p) for p in head.parameters()} == {class_count}]


@torch.no_grad()
def select_classes(
    model: nn.Module, indices: list[int], class_count: int, channels: int | None, image_size: int | None
) -> bool:
    """Make output i of `model` its former output `indices[i]`, and return whether a forward pass confirms it."""
    if indices == list(range(class_count)):
        return True
    layers = find_class_layers(model, class_count)
    if not (layers and channels and image_size):
        return False
    weight = next(layers[0].parameters())
    images = torch.rand(2, channels, image_size, image_size, generator=torch.Generator().manual_seed(0)).to(weight)
    with preserve_modes(model):
        model.eval()
        expected = compute_logits(model, images)[..., indices]
        for layer in layers:
            for parameter in layer.parameters():
                parameter.data = parameter.data[indices]
            if isinstance(layer, nn.Linear):
                layer.out_features = len(indices)
        actual = compute_logits(model, images)
    return actual.shape == expected.shape and bool((actual - expected).abs().max() <= 1e-2 * expected.std())


def _normalise_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()
