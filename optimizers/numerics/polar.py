"""The polar factor UVᵀ of each matrix in a stack of shape (count, rows, columns), in new memory. No state.

A zero row stays zero. Products use `bmm`: for a stack of one, `@` copies a transposed operand.
"""

import torch
from torch import Tensor

from optimizers.numerics.elementwise import scale_and_cast
from optimizers.numerics.linalg import compute_frobenius_norm, get_diagonal

Quintic = tuple[float, float, float]  # (a, b, c) of the step X → (a + b·A + c·A²)·X, with A = XXᵀ

PAPER_STEPS: list[Quintic] = [(3.4445, -4.7750, 2.0315)] * 5


def compute_exact_polar(stack: Tensor) -> Tensor:
    # svd raises on NaN. Here NaN passes through the last product, as it does through Newton-Schulz.
    u, sigma, vh = torch.linalg.svd(stack.nan_to_num(0.0, 0.0, 0.0), full_matrices=False)
    is_nonzero = sigma > max(stack.shape[1:]) * torch.finfo(stack.dtype).eps * sigma[:, :1]
    return (u * is_nonzero.unsqueeze(1)) @ vh * stack.abs().amax(dim=2, keepdim=True).sign() + 0 * stack


def compute_paper_polar(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """Five equal Newton-Schulz steps, in `dtype`."""
    return run_newton_schulz(normalize_stack(stack, dtype), PAPER_STEPS)


def normalize_stack(stack: Tensor, dtype: torch.dtype) -> Tensor:
    """X = M / (‖M‖_F + 1e-7)"""
    return scale_and_cast(stack, compute_frobenius_norm(stack).add_(1e-7).reciprocal_(), dtype)


def run_newton_schulz(x: Tensor, steps: list[Quintic], gram_steps: int = 1, min_bound: float | None = None) -> Tensor:
    """A step X → ZX takes the Gram matrix A to ZAZ, so X is multiplied only once for every `gram_steps` steps.

    With `min_bound`, X is first divided by the larger of `min_bound` and an upper bound on its spectral norm.
    """
    if x.mT.is_contiguous() and not x.is_contiguous():  # keep that memory order in the result
        return run_newton_schulz(x.mT, steps, gram_steps, min_bound).mT
    is_tall = x.shape[1] > x.shape[2]
    for start in range(0, len(steps), gram_steps):
        gram = x.mT.bmm(x) if is_tall else x.bmm(x.mT)
        if min_bound and not start:
            product = multiplier = _compute_bounded_multiplier(gram, steps[0], min_bound)
        else:
            product = multiplier = _compute_multiplier(gram, steps[start])
        for step in steps[start + 1 : start + gram_steps]:
            gram = multiplier.bmm(gram).bmm(multiplier)
            multiplier = _compute_multiplier(gram, step)
            product = multiplier.bmm(product)
        x = x.bmm(product.mT) if is_tall else product.bmm(x)
    return x


def _compute_multiplier(gram: Tensor, step: Quintic) -> Tensor:
    a, b, c = step
    multiplier = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
    get_diagonal(multiplier).add_(a)
    return multiplier


def _compute_bounded_multiplier(gram: Tensor, step: Quintic, min_bound: float) -> Tensor:
    """Return Z / s, where Z is the multiplier for X / s and s = max(‖A²‖_F^(1/4), `min_bound`)."""
    a, b, c = step
    multiplier = gram.bmm(gram)
    inverse_bound = compute_frobenius_norm(multiplier).float().clamp_min_(min_bound**4).pow_(-1 / 4)  # (count, 1, 1)
    multiplier.mul_(inverse_bound.pow(5).mul_(c).to(gram.dtype)).addcmul_(
        gram, inverse_bound.pow(3).mul_(b).to(gram.dtype)
    )
    get_diagonal(multiplier).add_(inverse_bound[:, 0], alpha=a)
    return multiplier
