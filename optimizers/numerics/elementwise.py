"""Elementwise updates whose coefficient is a Python float in an eager step, and a 0-D tensor in a traced one.

torch's single-pass kernels take only floats. The forms for tensors make several passes unless they are compiled.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from optimizers.numerics import torch_private
from optimizers.numerics.linalg import stack_blocks

Scalar = float | Tensor


def add_scaled_(targets: Sequence[Tensor], sources: Sequence[Tensor], alpha: Scalar) -> None:
    """target = target + alpha·source"""
    if isinstance(alpha, Tensor):
        torch_private.foreach_add_(list(targets), torch_private.foreach_mul(list(sources), alpha.to(sources[0].dtype)))
    elif alpha:
        torch_private.foreach_add_(list(targets), list(sources), alpha=alpha)


def lerp_(targets: Sequence[Tensor], ends: Sequence[Tensor], weight: Scalar) -> None:
    """target = target + weight·(end − target)"""
    if isinstance(weight, Tensor):
        add_scaled_(targets, torch_private.foreach_sub(list(ends), list(targets)), weight)
    else:
        torch_private.foreach_lerp_(list(targets), list(ends), weight)


def lerp_stack_(stack: Tensor, blocks: Sequence[Tensor], weight: Scalar) -> None:
    """`lerp_` on each matrix of `stack`. Compiled code would copy the stack for each view that it writes to."""
    if isinstance(weight, Tensor):
        stack.lerp_(stack_blocks(blocks), weight)
    else:
        lerp_(stack.unbind(), blocks, weight)


def add_product_(target: Tensor, first: Tensor, second: Tensor, alpha: Scalar) -> Tensor:
    """target = target + alpha·first·second"""
    if isinstance(alpha, Tensor):
        return target.addcmul_(alpha * first, second)
    return target.addcmul_(first, second, value=alpha)


def scale_and_cast(stack: Tensor, scale: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `stack · scale` in new memory. The cast to `dtype` happens as it is written."""
    if torch.compiler.is_compiling():  # the compiler fuses the cast, and rejects an `out` that is not contiguous
        return (stack * scale).to(dtype)
    return torch.mul(stack, scale, out=torch.empty_like(stack, dtype=dtype))
