"""How a tensor is viewed as matrices whose rows are output neurons."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from optimizers.engine.rule import ParamGroup

# The group keys that hold one value, or a list with one value for each parameter.
LAYOUT_DEFAULTS = {"stacked": None, "transposed": False, "split": 1}
MAX_KERNEL_SIZE = 32  # a tensor whose last two sizes are larger may be a stack of matrices


def squeeze_shape(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def is_matrix(tensor: Tensor) -> bool:
    return len(squeeze_shape(tensor.shape)) > 1


@dataclass(frozen=True)
class Layout:
    stacked: bool = False  # the last two dimensions are a matrix, and the others count them
    transposed: int = 0  # 1 if inputs come before outputs; for a transposed convolution, its number of groups
    split: int = 1  # each matrix is this many equal matrices, concatenated along the rows
    channels_last: bool = False  # under an elementwise rule, a kernel's elements are taken in that memory order

    @classmethod
    def from_group(cls, group: ParamGroup, index: int, name: str) -> Self:
        """Return the layout of `group["params"][index]` under the matrix rule. `name` is for error messages."""
        tensor = group["params"][index]
        stacked, transposed, split = (
            group[key][index] if isinstance(group[key], list) else group[key] for key in LAYOUT_DEFAULTS
        )
        sizes = squeeze_shape(tensor.shape)
        if stacked is None and len(sizes) == 3 and min(sizes[1:]) > MAX_KERNEL_SIZE:
            raise ValueError(
                f"{name}, of shape {tuple(tensor.shape)}, could be a stack of matrices or a convolution's kernel."
                ' Pass the module, or set "stacked" to True or False in its parameter group'
            )
        if len(sizes) < 2:
            return cls()
        layout = cls(bool(stacked) and tensor.ndim > 2, int(transposed), split)
        if (rows := layout._get_unsplit_shape(tensor.shape)[1]) % layout.split:
            raise ValueError(f"{name} has {rows} rows, which cannot be split into {layout.split} equal matrices")
        return layout

    def get_matrix_shape(self, stored_shape: Sequence[int]) -> tuple[int, ...]:
        """Return (rows, columns), or for several matrices (count, rows, columns). A vector is a column."""
        count, rows, columns = self._get_unsplit_shape(stored_shape)
        return (rows, columns) if count * self.split == 1 else (count * self.split, rows // self.split, columns)

    def _get_unsplit_shape(self, stored_shape: Sequence[int]) -> tuple[int, int, int]:
        if self.stacked:
            *counts, first, second = stored_shape
            return (math.prod(counts), second, first) if self.transposed else (math.prod(counts), first, second)
        if self.transposed:
            inputs, outputs, *kernel = stored_shape
            stored_shape = [outputs * self.transposed, inputs // self.transposed, *kernel]
        rows, *rest = squeeze_shape(stored_shape) or [1]
        return 1, rows, math.prod(rest)

    def reorder_dimensions(self, tensor: Tensor) -> Tensor:
        """Return a view whose elements are in the row-major order of the matrices."""
        if self.channels_last:
            return tensor.movedim(1, -1)
        if not self.transposed:
            return tensor
        return tensor.mT if self.stacked else tensor.unflatten(0, (self.transposed, -1)).transpose(1, 2)

    def to_matrices(self, tensor: Tensor, matrix_shape: tuple[int, ...]) -> Tensor:
        """Return a view if one exists, and otherwise a copy, as for a channels-last kernel. See `write_back`."""
        return self.reorder_dimensions(tensor).reshape(matrix_shape)

    def write_back(self, matrices: Tensor, tensor: Tensor) -> None:
        """Copy `matrices` into `tensor`, if `to_matrices` returned a copy. The compiler removes a needless copy."""
        target = self.reorder_dimensions(tensor)
        if target.is_contiguous():
            return
        if torch.compiler.is_compiling() or matrices.untyped_storage() is not tensor.untyped_storage():
            target.copy_(matrices.view(target.shape))
