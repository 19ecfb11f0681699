"""The SF-NorMuon authors' GPT: rotary positions, QK-norm, squared ReLU, and no biases or norm weights."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from optimizers.scaling import add_saved_multipliers
from runner.errors import UserError
from runner.models.layers import apply_rms_norm, compute_attention
from runner.models.limits import LayerCount
from runner.tasks.cross_entropy import IGNORE_INDEX, compute_cross_entropy

ROTARY_BASE = 10_000
VOCABULARY_MULTIPLE = 128  # pads GPT-2's 50,257 tokens to 50,304


def compute_rotary_tables(position_count: int, head_width: int, like: Tensor) -> tuple[Tensor, Tensor]:
    """Return cosines and signed sines of shape (positions, 1, head_width), with the device and dtype of `like`."""
    even_indices = torch.arange(0, head_width, 2, device=like.device, dtype=like.dtype)
    position_indices = torch.arange(position_count, device=like.device, dtype=like.dtype)
    angles = position_indices[:, None, None] * ROTARY_BASE ** (-even_indices / head_width)
    return angles.cos().repeat(1, 1, 2), torch.cat([angles.sin(), -angles.sin()], dim=-1)


def apply_rotary_embedding(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each coordinate pair (i, i + head_width / 2). `roll` is three times faster than `split` and `cat`."""
    return torch.addcmul(x * cos.to(x.dtype), x.roll(x.shape[-1] // 2, dims=-1), sin.to(x.dtype))


class SquaredReLU(torch.autograd.Function):
    """`relu(x).square()` makes four passes over memory in backward, and squares in float32 under CUDA autocast."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(positive := x.relu())
        return positive * positive

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return (gradient * ctx.saved_tensors[0]).mul_(2)


class Block(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        # Separate matrices, so that a matrix optimizer updates each independently.
        self.query, self.key, self.value, self.output = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.up = nn.Linear(width, 4 * width, bias=False)
        self.down = nn.Linear(4 * width, width, bias=False)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.down.weight)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        weight = torch.cat([self.query.weight, self.key.weight, self.value.weight])  # fused into one matrix product
        qkv = F.linear(apply_rms_norm(x), weight).unflatten(-1, (3 * self.heads, -1))
        qk, v = qkv.split([2 * self.heads, self.heads], dim=2)  # v: (batch, positions, heads, head width)
        q, k = apply_rotary_embedding(apply_rms_norm(qk), cos, sin).chunk(2, dim=2)
        x = x + self.output(compute_attention(q, k, v, causal=True))
        return x + self.down(SquaredReLU.apply(self.up(apply_rms_norm(x))))


class GPT(nn.Module):
    """Maps (batch, positions) token ids to (batch, positions, padded vocabulary) logits."""

    accepts = "text"
    uses_all_parameters = True
    changeable_keys = ("checkpoint_activations", "loss_chunk")

    def __init__(
        self,
        *,
        vocab_size: PositiveInt,
        width: PositiveInt,
        layers: LayerCount,
        heads: PositiveInt,
        checkpoint_activations: bool = False,
        loss_chunk: PositiveInt | None = None,
    ) -> None:
        super().__init__()
        if width % (2 * heads):
            raise UserError(f"model.width={width} must be a multiple of twice model.heads={heads}")
        self.head_width = width // heads
        self.checkpoint_activations = checkpoint_activations
        self.loss_chunk = loss_chunk
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(layers))
        padded_vocab_size = math.ceil(vocab_size / VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE
        self.tied_embedding = nn.Linear(width, padded_vocab_size, bias=False)  # both the head and the embedding table
        nn.init.normal_(self.tied_embedding.weight, std=0.02)
        self.register_load_state_dict_pre_hook(add_saved_multipliers)

    def compute_features(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.tied_embedding.weight)
        cos, sin = compute_rotary_tables(tokens.shape[1], self.head_width, x)
        for block in self.blocks:
            if self.checkpoint_activations:
                x = checkpoint(block, x, cos, sin, use_reentrant=False, preserve_rng_state=False)
            else:
                x = block(x, cos, sin)
        return apply_rms_norm(x)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.tied_embedding(self.compute_features(tokens))

    def mean_loss(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """With `loss_chunk`, logits are materialised for that many tokens at a time, and recomputed in backward."""
        features = self.compute_features(tokens)
        if self.loss_chunk is None:
            return self._compute_head_loss(features, targets)
        chunks = zip(
            features.flatten(0, 1).split(self.loss_chunk), targets.flatten().split(self.loss_chunk), strict=True
        )
        loss_sums = [
            checkpoint(self._compute_head_loss, x, y, "sum", use_reentrant=False, preserve_rng_state=False)
            for x, y in chunks
        ]
        return torch.stack(loss_sums).sum() / (targets != IGNORE_INDEX).sum()

    def _compute_head_loss(self, features: Tensor, targets: Tensor, reduction: str = "mean") -> Tensor:
        return compute_cross_entropy(self.tied_embedding(features), targets, reduction=reduction)
