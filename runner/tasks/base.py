"""The interface between a task and the trainer."""

from abc import ABC, abstractmethod
from typing import Any

from torch import Tensor, nn


class Task(ABC):
    """A loss and its metrics. A batch is whatever the data set returns: a tensor, or any pytree of tensors."""

    @abstractmethod
    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """Return the mean training loss of `batch`, which is on the model's device."""

    def weight(self, batch: Any) -> float | None:
        """Return the denominator of the mean loss and metrics, such as the number of unmasked tokens.

        Micro-batches and ranks are weighted by it. The batch is still on the CPU. None counts each example once.
        """
        return None

    def metrics(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        """Return the metrics' means over a held-out batch. Without a "loss" entry, the method `loss` provides it."""
        return {}

    def summarise(self, means: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return the metrics to report, from their means over a split. Apply any root, ratio or exponential here."""
        return means
