"""The device that a run trains on, and the precision of its weights, training passes and evaluation."""

import os
import platform
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from optimizers.numerics.precision import has_fast_bfloat16, use_float32_products
from runner.errors import UserError
from runner.system import process
from runner.system.seeds import seed_cpu_generators


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    precision: str  # bf16, fp32 or fp64

    @classmethod
    def from_names(cls, name: str, precision: str, acquire_gpu: Callable[[int], int] | None = None) -> Self:
        """Select and initialize the device `name`.

        `acquire_gpu(gpu_count)` gives the GPU's index if `name` has none and torchrun has not set `LOCAL_RANK`.
        """
        gpu_count = torch.cuda.device_count()
        if name == "auto":
            name = "cuda" if gpu_count else "cpu"
        device = torch.device(name)
        if device.type == "cuda":
            if not gpu_count:
                raise UserError(f"device={name}, but torch finds no GPU. Use device=cpu or device=auto")
            _init_cuda(gpu_count)
            if device.index is None:
                index = int(os.environ.get("LOCAL_RANK") or (acquire_gpu(gpu_count) if acquire_gpu else 0))
                offset = int(os.environ.get(process.FIRST_GPU_VARIABLE, 0))
                device = torch.device("cuda", (offset + index) % gpu_count if index < gpu_count else index)
            if device.index >= gpu_count:
                raise UserError(f"this process needs {device}, but torch finds only {gpu_count} GPU(s)")
            process.select_gpu(device)
        else:
            process.configure_allocator()
        if precision == "auto":
            precision = "bf16" if has_fast_bfloat16(device) else "fp32"
        return cls(device, precision)

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights."""
        return torch.float64 if self.precision == "fp64" else torch.float32

    def use_training_precision(self) -> AbstractContextManager[Any]:
        return torch.autocast("cuda" if self.on_gpu else "cpu", torch.bfloat16, enabled=self.precision == "bf16")

    def use_evaluation_precision(self) -> AbstractContextManager[None]:
        """No autocast, so that the exported file gives the logged loss. A GPU that trains in bfloat16 may use TF32."""
        return use_float32_products(self.on_gpu and self.precision == "bf16")

    def seed_generators(self, seed: int) -> None:
        seed_cpu_generators(seed)
        if self.on_gpu:
            torch.cuda.manual_seed(seed)

    def is_generator_used_by(self, action: Callable[[], object]) -> bool:
        """Return True if `action` consumes numbers from a global random generator. Reseeds those generators."""

        def sample_after(function: Callable[[], object]) -> list[float]:
            self.seed_generators(0)
            function()
            return [random.random(), np.random.random(), torch.rand(1).item(), torch.rand(1, device=self.device).item()]

        return sample_after(action) != sample_after(lambda: None)

    def get_peak_memory(self) -> dict[str, float]:
        return {"memory/peak_mb": torch.cuda.max_memory_allocated(self.device) / 1e6} if self.on_gpu else {}

    def get_description(self) -> dict[str, Any]:
        processor = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
        return {
            "device": self.device.type,
            "name": torch.cuda.get_device_name(self.device) if self.on_gpu else processor,
            "threads": torch.get_num_threads(),
            "precision": self.precision,
        }


def _init_cuda(gpu_count: int) -> None:
    """`torch.cuda.device_count` does not initialize CUDA, so it also counts GPUs that torch cannot use."""
    try:
        torch.cuda.init()
    except RuntimeError as error:
        raise UserError(
            f"this machine has {gpu_count} GPU(s), but torch, built for CUDA {torch.version.cuda}, cannot use them:"
            f" {str(error).partition('. ')[0]}. Update the driver, install a matching build of torch, or set device=cpu"
        ) from None
