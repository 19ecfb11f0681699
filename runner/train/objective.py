"""A model and its task's loss as one module, so that DDP, FSDP and the compiler wrap both."""

from typing import Any

import torch
from torch import Tensor, nn

from runner.tasks.base import Task


class Objective(nn.Module):
    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model, self.task = model, task

    def forward(self, batch: Any, has_weight: bool = True) -> Tensor:
        """`has_weight` is False for a batch whose `Task.weight` is 0."""
        loss = self.task.loss(self.model, batch)
        return loss if has_weight else self._build_zero_loss(loss)

    def compute_metrics(self, batch: Any) -> Any:
        return self.task.metrics(self.model, batch)

    def _build_zero_loss(self, loss: Tensor) -> Tensor:
        """Return a zero that depends on the same parameters as `loss`.

        An empty mean has NaN gradients, but the other DDP ranks still wait for this rank's gradients.
        """
        params = [p for p in self.model.parameters() if p.requires_grad]
        if loss.requires_grad:  # the gradient of an unused parameter must stay None
            gradients = torch.autograd.grad(loss, params, allow_unused=True)
            params = [p for p, gradient in zip(params, gradients, strict=True) if gradient is not None]
        return 0 * torch.stack([p.sum() for p in params]).sum()
