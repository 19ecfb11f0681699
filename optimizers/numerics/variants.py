"""Computes each matrix of a stack by one of a few schemes, with no trace that depends on which matrix has which."""

from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from optimizers.numerics.cuda_graphs import upload_numbers
from optimizers.numerics.torch_private import mark_length_dynamic

Variants = dict[Any, Tensor | None]  # the indices of the matrices that have each variant; None if all of them have it


def group_variants(variants: Sequence[Hashable], device: torch.device, for_compiler: bool = False) -> Variants:
    """`variants` has one value for each matrix."""
    if len(set(variants)) == 1:
        return {variants[0]: None}
    groups: Variants = {}
    for variant in sorted(set(variants), key=repr):
        indices = [index for index, other in enumerate(variants) if other == variant]
        if for_compiler and len(indices) == 1:  # the compiler would specialize on a length of 1
            indices *= 2
        groups[variant] = tensor = upload_numbers(indices, torch.empty(len(indices), dtype=torch.int64, device=device))
        if for_compiler:
            mark_length_dynamic(tensor)
    return groups


def apply_variants(variants: Variants, function: Callable[..., Tensor], *stacks: Tensor) -> Tensor:
    """Call `function(variant, *substacks)` once for each variant, and stack the results in the matrices' order."""
    results = []
    for variant, indices in variants.items():
        if indices is None:
            return function(variant, *stacks)
        results.append((indices, function(variant, *(stack.index_select(0, indices) for stack in stacks))))
    dtype = reduce(torch.promote_types, [result.dtype for _, result in results])
    merged = stacks[0].new_empty((len(stacks[0]), *results[0][1].shape[1:]), dtype=dtype)
    for indices, result in results:
        merged.index_copy_(0, indices, result.to(dtype))
    return merged
