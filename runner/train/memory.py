"""Rejects a run that cannot fit in memory before it starts, and names the keys to lower when an allocation fails."""

import math
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.modules.module import register_module_parameter_registration_hook

from runner.config import Config
from runner.data.base import Data
from runner.errors import UserError
from runner.system.batch_partition import get_micro_batch_sizes
from runner.system.device import Hardware
from runner.train.batches import move_batch
from runner.train.optimizer_adapter import preserve_tensors

MIN_MEASURED_INPUT_SIZE = 2**22  # of a forward pass, in pixel values; a token counts as 64
HOST_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf


def check_batch_memory(config: Config, rank_count: int, model_arguments: dict[str, int]) -> None:
    """Each rank loads its full slice of a batch, whatever `train.micro_batch_size` is, and copies it once."""
    token_count, pixel_count = _get_example_size(model_arguments)
    required_bytes = 2 * config.train.batch_size / rank_count * (16 * token_count + 4 * pixel_count)
    if required_bytes > HOST_MEMORY_BYTES:
        keys = [f"train.batch_size={config.train.batch_size}", *_format_example_keys(config)]
        raise UserError(
            f"loading a batch would take {required_bytes / 1e9:,.0f} GB,"
            f" and this machine has {HOST_MEMORY_BYTES / 1e9:,.0f}. Lower {' or '.join(keys)}"
        )


def check_activation_memory(
    config: Config, objective: nn.Module, data: Data, hardware: Hardware, rank_count: int
) -> None:
    """For a large forward pass on a CPU, extrapolate from the tensors that autograd saves for one example.

    The result is a lower bound. Without the check, the OS would overcommit memory and kill the process with no message.
    """
    micro_batch_size = max(get_micro_batch_sizes(config.train.model_dump(), rank_count))
    token_count, pixel_count = _get_example_size(data.model_arguments)
    if hardware.on_gpu or micro_batch_size * (64 * token_count + pixel_count) < MIN_MEASURED_INPUT_SIZE:
        return

    def measure_saved_bytes(batch_size: int) -> int:
        saved: dict[int, torch.Tensor] = {}  # by storage address
        hooks = saved_tensors_hooks(lambda t: saved.setdefault(t.untyped_storage().data_ptr(), t.detach()), lambda t: t)
        with hooks, hardware.use_training_precision():
            objective(move_batch(data.train_batch(0, 1, batch_size, range(batch_size)), hardware))
        return sum(tensor.untyped_storage().nbytes() for tensor in saved.values())

    with guard_training(config, rank_count), preserve_tensors(objective.buffers()):
        if micro_batch_size * (measure_saved_bytes(3) - measure_saved_bytes(2)) > HOST_MEMORY_BYTES:
            raise MemoryError


@contextmanager
def guard_model_construction(config: Config, on_gpu: bool) -> Iterator[None]:
    """Abort a built-in model once its parameters exceed host memory. A plug-in may drop, tie or freeze some."""
    available_bytes = HOST_MEMORY_BYTES / (1 if on_gpu else 3)  # a CPU also holds the gradients and optimizer state

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        nonlocal available_bytes
        if config.model["_target_"].startswith("runner."):
            available_bytes -= parameter.nbytes
            if available_bytes < 0:
                raise MemoryError

    model_keys = [f"model.{key}={value}" for key, value in config.model.items() if type(value) is int]
    keys = " or ".join([*model_keys, *_format_example_keys(config)]) or "its size"
    message = f"model={config.names.model} does not fit in memory. Lower {keys}"
    with _translate_memory_errors(message), register_module_parameter_registration_hook(count_parameter):
        yield


def guard_training(config: Config, rank_count: int) -> AbstractContextManager[None]:
    """Within the context, a failed allocation raises a `UserError` that names the keys to lower."""
    remedies = [*_format_example_keys(config), "the model's size"]
    if (size := max(get_micro_batch_sizes(config.train.model_dump(), rank_count))) > 1:
        batch_size = config.train.batch_size
        remedies.insert(0, f"train.micro_batch_size below {size}, which keeps train.batch_size={batch_size}")
    return _translate_memory_errors(f"out of memory. Lower {', or '.join(remedies)}")


@contextmanager
def _translate_memory_errors(message: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise UserError(message) from None
        raise


def _get_example_size(model_arguments: dict[str, int]) -> tuple[int, int]:
    """Return the tokens and the pixel values in one example. A size that the data does not declare counts as 1."""
    token_count, channels, image_size = (model_arguments.get(key, 1) for key in ("context", "channels", "image_size"))
    return token_count, channels * image_size**2


def _format_example_keys(config: Config) -> list[str]:
    return [f"dataset.{key}={config.dataset[key]}" for key in ("context", "image_size") if key in config.dataset]
