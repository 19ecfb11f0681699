"""The Vision Transformer: pre-norm blocks, a class token and learned positions."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from optimizers.scaling import add_saved_multipliers
from runner.errors import UserError
from runner.models.layers import Dropout, compute_attention
from runner.models.limits import LayerCount

ALL_TOKENS, CLASS_TOKEN = slice(None), slice(1)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        # Separate matrices, so that a matrix optimizer preconditions each independently.
        self.query = nn.Linear(width, width)
        self.key = nn.Linear(width, width)
        self.value = nn.Linear(width, width)
        self.output = nn.Linear(width, width)

    def forward(self, x: Tensor, output_tokens: slice) -> Tensor:
        query, key, value = (
            projected.unflatten(-1, (self.heads, -1))  # (batch, tokens, heads, width / heads)
            for projected in (self.query(x[:, output_tokens]), self.key(x), self.value(x))
        )
        return self.output(compute_attention(query, key, value, causal=False))


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_width: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads)
        self.mlp_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, mlp_width)
        self.down = nn.Linear(mlp_width, width)
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, output_tokens: slice = ALL_TOKENS) -> Tensor:
        """Compute the outputs of `output_tokens` only. All tokens serve as keys and values."""
        x = x[:, output_tokens] + self.dropout(self.attention(self.attention_norm(x), output_tokens))
        hidden = self.dropout(F.gelu(self.up(self.mlp_norm(x))))
        return x + self.dropout(self.down(hidden))


class ViT(nn.Module):
    """Maps (batch, channels, image_size, image_size) to (batch, classes). `patch_size=None` gives a 4×4 grid."""

    accepts = "image"
    uses_all_parameters = True
    # A null size resolves to a number, which the weight shapes identify. zero_head changes only initial weights.
    changeable_keys = ("dropout", "mlp_width", "patch_size", "zero_head")

    def __init__(
        self,
        *,
        classes: PositiveInt,
        channels: PositiveInt,
        image_size: PositiveInt,
        patch_size: PositiveInt | None,
        width: PositiveInt,
        layers: LayerCount,
        heads: PositiveInt,
        mlp_width: PositiveInt | None,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        zero_head: bool = False,
    ) -> None:
        super().__init__()
        if patch_size is None:
            if image_size % 4:
                raise UserError(f"model.patch_size=null needs an image size that is a multiple of 4, not {image_size}.")
            patch_size = image_size // 4
        if image_size % patch_size:
            raise UserError(f"The data's image size {image_size} is not a multiple of model.patch_size={patch_size}.")
        if width % heads:
            raise UserError(f"model.width={width} is not a multiple of model.heads={heads}.")

        self.class_token = nn.Parameter(torch.empty(1, 1, width))
        self.positions = nn.Parameter(torch.empty(1, 1 + (image_size // patch_size) ** 2, width))
        self.patches = nn.Conv2d(channels, width, patch_size, stride=patch_size)
        self.dropout = Dropout(dropout)
        self.blocks = nn.ModuleList(Block(width, heads, mlp_width or 4 * width, dropout) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, classes)

        nn.init.normal_(self.class_token, std=0.02)
        nn.init.normal_(self.positions, std=0.02)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                nn.init.zeros_(module.bias)
        if zero_head:
            nn.init.zeros_(self.head.weight)
        self.register_load_state_dict_pre_hook(add_saved_multipliers)

    def forward(self, images: Tensor) -> Tensor:
        # The patch convolution is computed as one matrix product, which is several times faster on a CPU.
        size = self.patches.stride[0]
        pixels = images.unfold(2, size, size).unfold(3, size, size).movedim(1, 3).flatten(3).flatten(1, 2)
        x = F.linear(pixels, self.patches.weight.flatten(1), self.patches.bias)  # (batch, patches, width)
        x = self.dropout(torch.cat([self.class_token.expand(x.shape[0], -1, -1), x], dim=1) + self.positions)
        *blocks, last_block = self.blocks
        for block in blocks:
            x = block(x)
        return self.head(self.norm(last_block(x, CLASS_TOKEN)[:, 0]))  # the head reads no other token
