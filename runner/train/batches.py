"""Operations on one batch that training and evaluation have in common."""

from typing import Any, NamedTuple

from torch import Tensor

from runner.data.pytree import to_device
from runner.system.device import Hardware
from runner.tasks.base import Task


class MicroBatch(NamedTuple):
    batch: Any
    loss_weight: float | Tensor  # its fraction of the global batch's weight; a tensor within a CUDA graph
    has_weight: bool  # whether `Task.weight(batch)` is positive


def get_batch_weight(task: Task, batch: Any, example_count: int) -> float:
    """Return the weight of `batch`, which must be on the CPU, in a mean. The default is its `example_count`."""
    weight = task.weight(batch)
    return example_count if weight is None else float(weight)


def move_batch(batch: Any, hardware: Hardware) -> Any:
    return to_device(batch, hardware.device, hardware.dtype)
