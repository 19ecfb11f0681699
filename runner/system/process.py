"""Every change that the runner makes to process-wide settings. docs/layout.md lists them for users."""

__lazy_modules__ = ["torch"]

import atexit
import ctypes
import gc
import importlib
import logging
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

import torch

FIRST_GPU_VARIABLE = "ANYTIME_RUNNER_FIRST_GPU"  # an environment variable, so that torchrun's ranks inherit it


def enable_hydra_exceptions() -> None:
    """Otherwise Hydra prints its errors itself, with its search path, and exits."""
    os.environ["HYDRA_FULL_ERROR"] = "1"


def disable_wandb_telemetry() -> None:
    """W&B's usage metrics and crash reports follow its process-wide settings, and not a run's mode."""
    os.environ["WANDB_ERROR_REPORTING"] = "false"


def add_import_path(directory: str) -> None:
    """Append `directory` to `sys.path`, so that a plug-in's module can be imported from its --config-dir."""
    if directory not in sys.path:
        sys.path.append(directory)


@cache
def import_and_freeze_gc(*modules: str) -> None:
    """Import `modules` and exclude them from garbage collection, which would take a fifth of the start-up time."""
    gc.disable()
    try:
        for name in modules:
            importlib.import_module(name)
    finally:
        gc.freeze()
        atexit.register(gc.unfreeze)  # or the modules are never freed, and triton reports them as leaks
        gc.enable()


def configure_allocator() -> None:
    """Make glibc keep freed memory. Otherwise page faults on temporary tensors cost a fifth of a small step."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, 2**30)
        libc.mallopt(mmap_threshold, 2**25)  # glibc's maximum
    # Larger tensors, such as a big vocabulary's logits, get huge pages. torch reads this at its first allocation.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def count_available_cores() -> int:
    """Return the number of cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def select_gpu(device: "torch.device") -> None:
    torch.cuda.set_device(device)
    torch.cuda.reset_peak_memory_stats(device)  # the jobs of a sweep share a process


def set_first_gpu(index: int) -> None:
    """Offset the GPU indices of this process and its children, so that concurrent commands use different GPUs."""
    os.environ[FIRST_GPU_VARIABLE] = str(index)


def set_thread_count(count: int) -> None:
    os.environ["OMP_NUM_THREADS"] = str(count)  # for the processes that this one starts
    torch.set_num_threads(count)


@contextmanager
def isolate_torch_settings(precision: str, is_compiled: bool) -> Iterator[None]:
    """Configure cuDNN for one job, and restore torch's global settings afterwards."""
    thread_count, dtype = torch.get_num_threads(), torch.get_default_dtype()
    matmul_precision = torch.get_float32_matmul_precision()
    try:
        with torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=precision in ("auto", "bf16")):
            yield
    finally:
        if torch.get_num_threads() != thread_count:
            torch.set_num_threads(thread_count)
        torch.set_default_dtype(dtype)
        torch.set_float32_matmul_precision(matmul_precision)
        if is_compiled:
            torch.compiler.reset()


@contextmanager
def override_hub_cache(directory: Path) -> Iterator[None]:
    """`datasets` fetches a repository's files into the Hub client's cache, whatever `cache_dir` it is given."""
    constants: Any = importlib.import_module("huggingface_hub.constants")
    previous_cache, constants.HF_HUB_CACHE = constants.HF_HUB_CACHE, str(directory)
    try:
        yield
    finally:
        constants.HF_HUB_CACHE = previous_cache


@contextmanager
def silence_logger(name: str) -> Iterator[None]:
    """Within the scope, the logger `name` emits only errors."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
