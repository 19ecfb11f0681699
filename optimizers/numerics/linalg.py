"""Matrix functions on stacks of shape (count, rows, columns). No state."""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor


def stack_blocks(blocks: Sequence[Tensor]) -> Tensor:
    """A single contiguous block is not copied."""
    return torch.stack(list(blocks)) if len(blocks) > 1 else blocks[0].contiguous().unsqueeze(0)


def compute_frobenius_norm(stack: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor of shape (count, 1, 1)."""
    return compute_norms(stack, (1, 2), dtype or stack.dtype)


def compute_norms(stack: Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Accumulates in the wider of `stack.dtype` and `dtype`."""
    accumulation_dtype = torch.promote_types(stack.dtype, dtype)
    return torch.linalg.vector_norm(stack, dim=dims, keepdim=True, dtype=accumulation_dtype).to(dtype)


def get_diagonal(stack: Tensor) -> Tensor:
    """A view of shape (count, n)."""
    return stack.diagonal(dim1=1, dim2=2)


def eigh(stack: Tensor) -> tuple[Tensor, Tensor, list[bool]]:
    """Return the eigenvalues and eigenvectors of symmetric matrices, and whether each decomposition succeeded.

    That takes one batched call and one read from the device. A finite matrix on which it fails is retried alone in
    float64. A matrix that is not finite fails without reaching the solver.
    """
    is_finite = stack.isfinite().all(dim=(1, 2))
    try:
        values, vectors = torch.linalg.eigh(stack.where(is_finite.view(-1, 1, 1), 0))
    except torch.linalg.LinAlgError:
        if len(stack) > 1:  # the error discards the results of all the matrices
            all_values, all_vectors, flags = zip(*map(eigh, stack.split(1)), strict=True)
            return torch.cat(all_values), torch.cat(all_vectors), [flag for (flag,) in flags]
        values, vectors = torch.full_like(stack[:, 0], torch.nan), torch.empty_like(stack)
    is_solved = is_finite & (values.sum(dim=1) + vectors.sum(dim=(1, 2))).isfinite()
    succeeded, needs_retry = torch.stack([is_solved, is_finite & ~is_solved]).tolist()
    for index in compress(range(len(stack)), needs_retry) if stack.dtype != torch.float64 else ():
        (values[index],), (vectors[index],), (succeeded[index],) = eigh(stack[index : index + 1].double())
    return values, vectors, succeeded


def select_matrices(stack: Tensor, indices: Sequence[int]) -> Tensor:
    """`indices` must ascend. Selecting all of them returns `stack` itself."""
    return stack if len(indices) == len(stack) else stack_blocks([stack[index] for index in indices])


def rotate_to_basis(stack: Tensor, basis: Tensor) -> Tensor:
    """QᵀAQ"""
    return basis.mT.bmm(stack).bmm(basis)
