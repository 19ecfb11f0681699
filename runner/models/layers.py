"""Attention, RMSNorm and dropout. Each uses its own implementation where torch's is slow on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# In bfloat16, torch's fused CPU kernel is several times slower than two matrix products, especially in the backward
# pass. Above this sequence length, its lower memory use matters more.
MAX_UNFUSED_POSITIONS = 512
RMS_NORM_EPS = 1e-6  # torch's default would change with the dtype
DROPOUT_LEVELS = 2**16


def compute_attention(query: Tensor, key: Tensor, value: Tensor, causal: bool) -> Tensor:
    """Map inputs of shape (batch, positions, heads, head width) to (batch, query positions, heads · head width)."""
    batch_size, position_count, head_count, head_width = key.shape
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if query.is_cpu and value.dtype == torch.bfloat16 and position_count <= MAX_UNFUSED_POSITIONS:
        mask = query.new_full((query.shape[2], position_count), -torch.inf if causal else 0).triu(1)
        scores = torch.baddbmm(mask, query.flatten(0, 1), key.flatten(0, 1).mT, alpha=head_width**-0.5)
        output = (scores.softmax(dim=-1) @ value.flatten(0, 1)).unflatten(0, (batch_size, head_count))
    else:
        output = F.scaled_dot_product_attention(query, key, value, is_causal=causal)
    return output.transpose(1, 2).flatten(2)


def apply_rms_norm(x: Tensor) -> Tensor:
    """Normalise `x` over its last dimension, without learned weights."""
    if x.is_cpu and not torch.compiler.is_compiling():
        return _TwoPassNorm.apply(x)
    with torch.autocast("cuda", enabled=False):  # autocast would cast to float32
        return F.rms_norm(x, x.shape[-1:], eps=RMS_NORM_EPS)


class _TwoPassNorm(torch.autograd.Function):
    """On a CPU, `F.rms_norm` is an unfused sequence of float32 operations, which takes twice as long with autograd."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        l2_norm = torch.linalg.vector_norm(x, dim=-1, keepdim=True).to(torch.promote_types(x.dtype, torch.float32))
        scale = (l2_norm.square() / x.shape[-1] + RMS_NORM_EPS).rsqrt().to(x.dtype)
        y = x * scale
        ctx.save_for_backward(y, scale)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        y, scale = ctx.saved_tensors
        dot_product = (gradient * y).sum(dim=-1, keepdim=True)
        return torch.addcmul(gradient, y, dot_product, value=-1 / y.shape[-1]).mul_(scale)


class Dropout(nn.Dropout):
    """On a CPU, torch calls the generator once for each element. Here one 64-bit draw gives four 16-bit values.

    `p` is therefore rounded to a multiple of 1 / `DROPOUT_LEVELS`.
    """

    def forward(self, x: Tensor) -> Tensor:
        dropped_levels = round(self.p * DROPOUT_LEVELS)
        if not (self.training and x.is_cpu and 0 < dropped_levels < DROPOUT_LEVELS) or torch.compiler.is_compiling():
            return super().forward(x)
        random_bits = x.new_empty((x.numel() + 3) // 4, dtype=torch.int64).random_(-(2**63), None)  # all 64 bits
        keep_mask = random_bits.view(torch.int16)[: x.numel()].view(x.shape) >= dropped_levels - DROPOUT_LEVELS // 2
        return x * keep_mask.to(x.dtype).mul_(DROPOUT_LEVELS / (DROPOUT_LEVELS - dropped_levels))
