"""Recomputes BatchNorm's running statistics, which match the training weights, for other weights such as x."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Forward = Callable[[Any], object]  # runs the model on one batch
SavedBuffers = Sequence[tuple[Tensor, Tensor]]  # each buffer with a copy of its previous value
EXAMPLE_COUNT = 1024  # the number of examples from which the runner and the callbacks recompute the statistics


def find_tracking_layers(model: nn.Module) -> list[Any]:
    """Return the layers that keep running statistics."""
    return [layer for layer in model.modules() if getattr(layer, "track_running_stats", False)]


@contextmanager
def preserve_modes(model: nn.Module) -> Iterator[None]:
    """On exit, restore each submodule's train or eval mode."""
    modes = [(module, module.training) for module in model.modules()]
    try:
        yield
    finally:
        model.train(modes[0][1])  # a model such as LeViT clears its weight caches in `train`
        for module, training in modes:
            module.training = training


def find_training_layers(model: nn.Module) -> list[Any]:
    """Return the layers that update their running statistics during training."""
    if model.training or not find_tracking_layers(model):
        return [layer for layer in find_tracking_layers(model) if layer.training]
    with preserve_modes(model):
        model.train()  # an override may keep some layers in eval mode
        return [layer for layer in find_tracking_layers(model) if layer.training]


@torch.no_grad()
def recompute_statistics(model: nn.Module, batches: Iterable[Any], forward: Forward | None = None) -> SavedBuffers:
    """Set the statistics to their mean over `batches`, with dropout off. Return the previous values.

    A layer that is in eval mode during training is unchanged, and so is the state of the random generators.
    """
    with preserve_modes(model):
        if not (norms := find_training_layers(model)):
            return []
        saved_buffers = [(buffer, buffer.clone()) for norm in norms for buffer in norm.buffers(recurse=False)]
        momenta, device, batch_count = [norm.momentum for norm in norms], norms[0].running_mean.device, 0
        model.eval()
        try:
            with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
                for batch_count, batch in enumerate(batches, 1):
                    for norm in norms:
                        norm.train().momentum = 1 / batch_count  # an unweighted mean over the batches
                    (forward or partial(_call_model, model, device))(batch)
            if not batch_count:
                raise ValueError("there are no batches to recompute BatchNorm's statistics from")
        except BaseException:
            restore_buffers(saved_buffers)
            raise
        finally:
            for norm, momentum in zip(norms, momenta, strict=True):
                norm.momentum = momentum
    restore_buffers(
        [(buffer, value) for buffer, value in saved_buffers if not buffer.is_floating_point()]
    )  # batch counts
    return saved_buffers


@torch.no_grad()
def restore_buffers(saved_buffers: SavedBuffers) -> None:
    for buffer, value in saved_buffers:
        buffer.copy_(value)


def _call_model(model: nn.Module, device: torch.device, batch: Any) -> object:
    """A batch is the input, a sequence that starts with it, or a mapping of keyword arguments."""

    def to_device(value: Any) -> Any:
        return value.to(device) if isinstance(value, Tensor) else value

    if isinstance(batch, Mapping):
        return model(**{name: to_device(value) for name, value in batch.items()})
    return model(to_device(batch[0] if isinstance(batch, list | tuple) else batch))
