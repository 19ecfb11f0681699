"""CUDA graphs for a training step: which runs can be captured, and the forward and backward passes as one graph."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimizers.numerics import cuda_graphs
from runner.data.pytree import list_tensors, map_tensors
from runner.train.batches import MicroBatch
from runner.train.experiment import Experiment

MAX_GRAPHS = 4  # one for each shape of batch; each holds a copy of the gradients
BUILT_IN_MODULES = ("optimizers.", "runner.models.gpt", "runner.models.vit", "runner.models.resnet", "runner.tasks.")
FUSED_TARGETS = ("torch.optim.AdamW", "torch.optim.SGD")  # only their fused kernels take the learning rate as a tensor

Passes = Callable[[list[MicroBatch]], tuple[Tensor, Tensor]]  # returns the loss and the gradient's norm


def find_capture_obstacle(experiment: Experiment) -> str | None:
    """Return why the steps of this run cannot be replayed, or None if they can."""
    if not cuda_graphs.can_capture(experiment.hardware.device):
        return "the device is not a GPU"
    if experiment.world.size > 1:
        return "there are several ranks"
    if experiment.optimizer_adapter.needs_closure:
        return "the optimizer takes a closure"
    for section in ("model", "task", "optimizer"):
        part, component = getattr(experiment, section), getattr(experiment.config, section)
        # The target decides, and not the class: a plug-in function may return a built-in class with its own hooks.
        target = component["_target_"] if component else f"{type(part).__module__}.{type(part).__name__}"
        is_built_in = target.startswith(BUILT_IN_MODULES) or (target in FUSED_TARGETS and part.defaults["fused"])
        # A subclass may override any method, so it does not inherit the declaration.
        if not is_built_in and vars(type(part)).get("capturable") is not True:
            return f"{target} does not declare capturable = True"
    return None


class CapturedPasses:
    """Replays `passes`, with its inputs copied to fixed addresses, and leaves the graph's gradients in `params`."""

    def __init__(self, passes: Passes, params: list[Tensor], dtype: torch.dtype) -> None:
        self.passes, self.params, self.dtype = passes, params, dtype
        self.graph_cache = cuda_graphs.GraphCache(params[0].device, MAX_GRAPHS)
        self.buffers: dict[tuple[int, torch.Size, torch.dtype], Tensor] = {}  # by index among the inputs

    def __call__(self, micro_batches: list[MicroBatch]) -> tuple[Tensor, Tensor]:
        loss_weights = torch.empty(len(micro_batches), dtype=self.dtype, device=self.params[0].device)
        cuda_graphs.upload_numbers([float(item.loss_weight) for item in micro_batches], loss_weights)
        inputs = [item._replace(loss_weight=weight) for item, weight in zip(micro_batches, loss_weights, strict=True)]
        buffers = (self._copy_to_buffer(index, tensor) for index, tensor in enumerate(list_tensors(inputs)))
        result, gradients = self.graph_cache.run_function(
            self._run_passes, map_tensors(lambda _: next(buffers), inputs)
        )
        for param, gradient in zip(self.params, gradients, strict=True):
            param.grad = gradient
        return result

    def _copy_to_buffer(self, index: int, tensor: Tensor) -> Tensor:
        if (key := (index, tensor.shape, tensor.dtype)) not in self.buffers:
            self.buffers[key] = torch.empty_like(tensor)
        return self.buffers[key].copy_(tensor)

    def _run_passes(self, micro_batches: list[MicroBatch]) -> tuple[Any, list[Tensor | None]]:
        return self.passes(micro_batches), [param.grad for param in self.params]
