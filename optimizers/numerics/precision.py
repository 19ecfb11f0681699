"""Chooses the precision of matrix products on each device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from optimizers.numerics.torch_private import cache_as_constant, has_onednn_bfloat16


@cache_as_constant
def has_fast_bfloat16(device: torch.device) -> bool:
    """Return True if `device` has native bfloat16 products. Emulation is about fifty times slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if device.type == "cpu" and torch.backends.mkldnn.is_available():
        # Both are needed: oneDNN also reports emulated support, and the CPU's flags ignore ONEDNN_MAX_CPU_ISA.
        flags = torch.cpu.get_capabilities()
        is_native = any(flags.get(flag) for flag in ("avx512_bf16", "amx_bf16", "bf16"))
        return is_native and has_onednn_bfloat16()
    return False


def choose_product_dtype(operand: Tensor, matmul_dtype: torch.dtype | None) -> torch.dtype:
    """Return the dtype for products that tolerate rounding."""
    if operand.dtype == torch.float64:
        return torch.float64
    return matmul_dtype or (torch.bfloat16 if has_fast_bfloat16(operand.device) else torch.float32)


@cache
def _is_onednn_bf16_mode_exact() -> bool:
    """Return True if `mkldnn.matmul.fp32_precision = "bf16"` still gives exact float32 results on this CPU.

    That setting dispatches to oneDNN, which on AMD is twice as fast as MKL.
    """
    if not has_fast_bfloat16(torch.device("cpu")):
        return False
    probe = torch.full((2, 256, 256), 1 + 2**-12, dtype=torch.float32, device="cpu")  # 1 in bfloat16 and in TF32
    with use_float32_products(rounded_operands=True):
        return bool((probe @ probe).min() > 256.1)


@contextmanager
def use_float32_products(rounded_operands: bool) -> Iterator[None]:
    """Within the scope, float32 products are exact, or may round their operands and keep a float32 result."""
    backends: Any = torch.backends
    cpu, cuda = backends.mkldnn.matmul, backends.cuda.matmul
    previous = cpu.fp32_precision, cuda.fp32_precision
    cpu.fp32_precision = "bf16" if rounded_operands or _is_onednn_bf16_mode_exact() else "ieee"
    cuda.fp32_precision = "tf32" if rounded_operands else "ieee"
    try:
        yield
    finally:
        for backend, precision in zip((cpu, cuda), previous, strict=True):
            backend.fp32_precision = "none"  # reading gives the inherited value, which must not be pinned
            if backend.fp32_precision != precision:
                backend.fp32_precision = precision


def accumulate_gram_(statistic: Tensor, operand: Tensor, decay: float | Tensor, rounded_operands: bool) -> None:
    """statistic = decay·statistic + (1 − decay)·operand·operandᵀ, for stacks of matrices."""
    if isinstance(decay, Tensor):
        statistic.lerp_(_compute_rounded_gram(operand) if rounded_operands else operand.bmm(operand.mT), 1 - decay)
        return
    with use_float32_products(rounded_operands):
        statistic.baddbmm_(operand, operand.mT, beta=decay, alpha=1 - decay)


@torch.library.custom_op("optimizers::rounded_gram", mutates_args=())
def _compute_rounded_gram(operand: Tensor) -> Tensor:
    """An operator, because the compiler cannot trace a change of torch's global settings."""
    with use_float32_products(rounded_operands=True):
        return operand.bmm(operand.mT)


_compute_rounded_gram.register_fake(lambda operand: operand.new_empty((*operand.shape[:2], operand.shape[1])))


@contextmanager
def use_exact_arithmetic() -> Iterator[None]:
    """Within the scope, disable the caller's autocast and TF32 settings."""
    with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False), use_float32_products(False):
        yield
