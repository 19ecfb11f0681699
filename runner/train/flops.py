"""Counts the model's floating-point operations with torch's counter, and knows the peak rate of some GPUs."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from runner.system.device import Hardware
from runner.system.seeds import use_seed
from runner.train.batches import move_batch
from runner.train.experiment import Experiment
from runner.train.objective import Objective
from runner.train.optimizer_adapter import preserve_tensors

MAX_EXAMPLE_COUNT = 2  # BatchNorm needs two
ATTENTION_KERNELS = ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")

# Dense bfloat16 TFLOP/s, by a substring of the device's name. The first match applies.
PEAK_TERAFLOPS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H200 NVL": 835,
    "H100": 989,
    "H200": 989,
    "NVIDIA B200": 2250,
    "A100-": 312,
    "A100 80GB": 312,
}


def get_peak_flops(hardware: Hardware) -> float | None:
    """Return one device's peak FLOP/s, or None unless it is an entire GPU of a known type that trains in bfloat16."""
    name = hardware.get_description()["name"]
    if not hardware.on_gpu or hardware.precision != "bf16" or "MIG" in name:
        return None
    return next((teraflops * 1e12 for pattern, teraflops in PEAK_TERAFLOPS.items() if pattern in name), None)


def count_flops_per_example(experiment: Experiment) -> int | None:
    """Count a forward and a backward pass over the first examples of seed 0. Every rank must call it.

    Return None if torch's counter finds no operation or cannot run the model.
    """
    hardware, example_count = experiment.hardware, min(MAX_EXAMPLE_COUNT, max(experiment.micro_batch_sizes))
    counter = FlopCounterMode(display=False, custom_mapping=_build_attention_formulas())
    try:
        with use_seed(0), _isolate_objective(experiment) as objective, torch.compiler.set_stance("force_eager"):
            with torch.no_grad():
                batch = move_batch(experiment.data.train_batch(0, 1, example_count, range(example_count)), hardware)
            with counter:
                with hardware.use_training_precision():
                    loss = objective(batch)
                counter.flop_registry = {op: _skip_recomputation(count) for op, count in counter.flop_registry.items()}
                loss.backward()
    except Exception:  # a plug-in may not support copying or dispatch modes; the first step reports any other error
        return None
    return counter.get_total_flops() // example_count or None


@contextmanager
def _isolate_objective(experiment: Experiment) -> Iterator[Objective]:
    """Yield a copy, since a forward pass may change any attribute. Frozen parameters are not copied.

    An FSDP module cannot be copied, so its buffers are restored instead.
    """
    objective = experiment.objective
    if not experiment.uses_fsdp:
        objective = copy.deepcopy(objective, {id(p): p for p in objective.parameters() if not p.requires_grad})
    try:
        with preserve_tensors(objective.buffers() if experiment.uses_fsdp else []):
            yield objective
    finally:
        objective.zero_grad()


def _build_attention_formulas() -> dict[Any, Callable[..., int]]:
    """Give every fused kernel the count of plain matrix products, so that it does not depend on the device.

    torch 2.11 counts nothing for the CPU's kernel, and torch includes the scores that a backward kernel recomputes.
    """

    def count_forward(query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> int:
        key, value = ((*query[:2], *shape[2:]) for shape in (key, value))  # query heads may share keys and values
        return sdpa_flop_count(query, key, value)

    def count_backward(output_gradient: Any, *args: Any, **kwargs: Any) -> int:
        return 2 * count_forward(*args)

    return {
        getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}{suffix}"): formula
        for kernel in ATTENTION_KERNELS
        for suffix, formula in (("", count_forward), ("_backward", count_backward))
    }


def _skip_recomputation(formula: Callable[..., int]) -> Callable[..., int]:
    """In a backward pass, gradients are enabled only while activation checkpointing repeats the forward pass."""
    return lambda *args, **kwargs: 0 if torch.is_grad_enabled() else formula(*args, **kwargs)
