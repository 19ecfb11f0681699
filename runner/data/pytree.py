"""Operations on pytrees: tensors nested in tuples, lists, mappings and dataclasses.

`torch.utils._pytree` is not used, because it treats unregistered dataclasses and mappings as leaves. A user's batch
can contain both, such as transformers' `BatchEncoding`.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from runner.errors import UserError


def map_tensors(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor) -> Any:
    """Return a copy of `tree` with `function` applied to each tensor, or to each node that `is_leaf` selects.

    Containers keep their types, and all other values are unchanged.
    """
    if is_leaf(tree):
        return function(tree)
    if isinstance(tree, Mapping):
        mapping: Any = copy.copy(tree) if hasattr(tree, "__setitem__") else {}  # keeps a type such as BatchEncoding
        for key, value in list(tree.items()):
            mapping[key] = map_tensors(function, value, is_leaf)
        return mapping
    if isinstance(tree, tuple | list):
        items = [map_tensors(function, item, is_leaf) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        names = [field.name for field in dataclasses.fields(tree) if field.init]
        fields = {name: map_tensors(function, getattr(tree, name), is_leaf) for name in names}
        return dataclasses.replace(tree, **fields)
    return tree


def list_tensors(tree: Any, is_leaf: Callable[[Any], bool] = torch.is_tensor) -> list[Any]:
    """Return the tensors in `tree`, or the nodes that `is_leaf` selects, in depth-first order."""
    leaves = []

    def record_leaf(leaf: Any) -> Any:
        leaves.append(leaf)
        return leaf  # a dataclass can validate its fields when it is rebuilt

    map_tensors(record_leaf, tree, is_leaf)
    return leaves


def to_device(batch: Any, device: torch.device, dtype: torch.dtype) -> Any:
    """Move the tensors of `batch` to `device`, and cast the floating-point ones to `dtype`."""
    return map_tensors(lambda t: t.to(device, dtype if t.is_floating_point() else t.dtype, non_blocking=True), batch)


def slice_batch(batch: Any, rows: range, batch_size: int) -> Any:
    """Return the `rows` of each tensor in `batch`, which has `batch_size` examples."""

    def slice_tensor(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] != (batch_size,):
            raise UserError(
                f"train.micro_batch_size cannot split a batch of {batch_size} examples that contains a tensor of shape"
                f" {tuple(tensor.shape)}: the first dimension of each tensor must be {batch_size}"
            )
        return tensor[rows.start : rows.stop]

    return batch if len(rows) == batch_size else map_tensors(slice_tensor, batch)
