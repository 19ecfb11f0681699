"""The base class of language modelling and classification, whose batches are (inputs, targets)."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from runner.errors import UserError
from runner.tasks.base import Task

IGNORE_INDEX = -100  # a target that is excluded from the loss, as in torch and transformers


def compute_cross_entropy(
    logits: Tensor, targets: Tensor, label_smoothing: float = 0.0, reduction: str = "mean"
) -> Tensor:
    """`targets` are class indices, or probabilities with the shape of `logits`."""
    logits = logits.flatten(0, -2).to(torch.promote_types(logits.dtype, torch.float32))
    targets = targets if targets.is_floating_point() else targets.flatten()
    return F.cross_entropy(
        logits, targets, ignore_index=IGNORE_INDEX, reduction=reduction, label_smoothing=label_smoothing
    )


def unpack_batch(batch: Any) -> tuple[Any, Tensor]:
    if not isinstance(batch, tuple | list) or len(batch) != 2:
        raise UserError("the built-in tasks need batches of (inputs, targets). For any other form, write a Task")
    return batch[0], batch[1]


def compute_logits(model: nn.Module, inputs: Tensor) -> Tensor:
    output = model(inputs)
    return getattr(output, "logits", output)  # transformers' models return a ModelOutput


class CrossEntropyTask(Task):
    def __init__(self, label_smoothing: float = 0.0) -> None:
        self.label_smoothing = label_smoothing  # in the training loss only

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        return self.compute_loss(model, batch, self.label_smoothing)

    def compute_loss(self, model: nn.Module, batch: Any, label_smoothing: float) -> Tensor:
        inputs, targets = unpack_batch(batch)
        if mean_loss := getattr(model, "mean_loss", None):  # lets a model avoid materialising all logits
            return mean_loss(inputs, targets)
        return compute_cross_entropy(compute_logits(model, inputs), targets, label_smoothing)

    def weight(self, batch: Any) -> float:
        """Return the number of targets that are not ignored, divided by the number of targets in one example."""
        _, targets = unpack_batch(batch)
        return int((targets != IGNORE_INDEX).sum()) / targets[0].numel()
