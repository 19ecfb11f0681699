"""Classification. Targets are (batch,) labels, or in training also (batch, classes) probabilities."""

from typing import Any

from torch import Tensor, nn

from runner.tasks.cross_entropy import (
    IGNORE_INDEX,
    CrossEntropyTask,
    compute_cross_entropy,
    compute_logits,
    unpack_batch,
)


class Classification(CrossEntropyTask):
    def metrics(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        inputs, targets = unpack_batch(batch)
        logits = compute_logits(model, inputs)
        correct_count = (logits.argmax(dim=-1).flatten() == targets.flatten()).double().sum()
        return {
            "loss": compute_cross_entropy(logits, targets),
            "accuracy": correct_count / (targets != IGNORE_INDEX).sum(),
        }
