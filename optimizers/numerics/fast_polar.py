"""The polar factor in three Newton-Schulz steps, for each matrix on which that is as accurate as the paper's five.

A few large singular values make up most of a momentum's norm. Shrinking those leaves the polar factor as it is, and
what remains needs fewer steps. That fails on some spectra, such as many equal values over small ones, so a check
compares the two schemes, and each matrix stores its choice in its host state until the next check.
"""

from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from optimizers.numerics.linalg import compute_frobenius_norm, get_diagonal, select_matrices
from optimizers.numerics.polar import PAPER_STEPS, Quintic, normalize_stack, run_newton_schulz
from optimizers.numerics.variants import Variants, apply_variants

# Each is the minimax fit to 1 on the range that the step before leaves, with a 1.5% margin above it for rounding.
# Together they map singular values in [0.017, 1] to within 0.14 of 1.
FAST_STEPS: list[Quintic] = [(7.7156, -21.6011, 15.4327), (3.2996, -2.4063, 0.4779), (2.3077, -1.6407, 0.3981)]
# After the paper's steps, these map singular values in [0.1, 1.2] to within 0.01 of 1.
POLISHING_STEPS: list[Quintic] = [*FAST_STEPS[1:], (1.875, -1.25, 0.375)]
SHRINK_THRESHOLD = 0.05  # of the Frobenius norm
MIN_SIDE_TO_SHRINK = 160  # below this, shrinking costs about as much as the two steps that it saves
MIN_SIDE_FOR_GRAM_STEPS = 64  # below this, their rounding does not average out

CHECK_EVERY = 20  # steps. Only a check synchronizes with the device.
MAX_EXTRA_ERROR = 0.01  # relative, over the paper's steps
# A comparison costs three steps' products. It is made when the mean square of the three steps' singular values has
# moved by this much since the last, and in any case at every tenth check.
MAX_DRIFT = 0.05
COMPARE_EVERY = 10 * CHECK_EVERY
INITIAL_HOST_STATE = {"shrinks": False, "mean_square": -1.0}


class PolarCheck(NamedTuple):
    is_due: bool  # this step measures the three-step result of each matrix
    forces_comparison: bool  # it also compares both schemes, even if that measurement has not drifted

    @classmethod
    def from_step(cls, step: int) -> Self:
        """`step` counts from 1."""
        return cls(step % CHECK_EVERY == 1, step % COMPARE_EVERY == 1)


def is_polar_check(rows: int, columns: int, check: PolarCheck) -> bool:
    """Return True if `compute_fast_polar` reads from the device and changes the host states."""
    return min(rows, columns) >= MIN_SIDE_TO_SHRINK and check.is_due


def compute_fast_polar(
    stack: Tensor, dtype: torch.dtype, host_states: list[dict[str, Any]], shrinks: Variants, check: PolarCheck
) -> Tensor:
    """The result has `dtype`.

    A check needs `host_states`, a dict for each matrix that starts as `INITIAL_HOST_STATE`. Any other step needs
    `shrinks`, the matrices grouped by that key of their host states.
    """
    x = normalize_stack(stack, dtype)
    if min(x.shape[1:]) < MIN_SIDE_TO_SHRINK:
        return _run_five_steps(x)
    if x.is_meta:  # it has no values to check; benchmarks use it to count a step's FLOPs
        return _run_three_steps(x)
    if check.is_due:
        return _check_schemes(x, stack.dtype, host_states, check.forces_comparison)
    return apply_variants(shrinks, lambda shrink, part: _run_three_steps(part) if shrink else _run_five_steps(part), x)


def _check_schemes(
    x: Tensor, state_dtype: torch.dtype, host_states: list[dict[str, Any]], forces_comparison: bool
) -> Tensor:
    """Renew each matrix's choice of scheme, with at most two reads from the device, and return that scheme's result."""
    three_step = _run_three_steps(x.clone())
    mean_squares = (compute_frobenius_norm(three_step, state_dtype).square() / min(x.shape[1:])).flatten().tolist()
    compared = [
        index
        for index, host_state in enumerate(host_states)
        if forces_comparison or not abs(mean_squares[index] - host_state["mean_square"]) < MAX_DRIFT
    ]
    indices = [index for index, host_state in enumerate(host_states) if index in compared or not host_state["shrinks"]]
    if not indices:
        return three_step
    five_step = _run_five_steps(select_matrices(x, indices))
    if compared:
        compared_five_step = select_matrices(five_step, list(map(indices.index, compared)))
        is_accurate = _compare_accuracy(select_matrices(three_step, compared), compared_five_step)
        for index, shrinks in zip(compared, is_accurate, strict=True):
            host_states[index].update(shrinks=shrinks, mean_square=mean_squares[index])
    for index, matrix in zip(indices, five_step, strict=True):
        if not host_states[index]["shrinks"]:
            three_step[index] = matrix
    return three_step


def _compare_accuracy(three_step: Tensor, five_step: Tensor) -> list[bool]:
    """Return for each matrix whether three steps are as accurate as five. It is False for NaN."""
    reference = run_newton_schulz(five_step, POLISHING_STEPS, _choose_gram_steps(five_step))
    three_step, five_step, reference = (x.float() for x in (three_step, five_step, reference))
    reference = reference / compute_frobenius_norm(reference)

    def compute_error(x: Tensor) -> Tensor:
        return compute_frobenius_norm(x / compute_frobenius_norm(x) - reference)

    return (compute_error(three_step) <= compute_error(five_step) + MAX_EXTRA_ERROR).flatten().tolist()


def _run_five_steps(x: Tensor) -> Tensor:
    return run_newton_schulz(x, PAPER_STEPS, _choose_gram_steps(x))


def _run_three_steps(x: Tensor) -> Tensor:
    """Overwrites `x`. `min_bound` prevents the rescaling from amplifying rounding errors."""
    return run_newton_schulz(_shrink_largest_values(x), FAST_STEPS, _choose_gram_steps(x), min_bound=SHRINK_THRESHOLD)


def _choose_gram_steps(x: Tensor) -> int:
    """Steps on the Gram matrix save FLOPs only if it is much smaller than X.

    Rounding gives it negative eigenvalues, which each step amplifies, so it is recomputed after three steps.
    """
    short, long = sorted(x.shape[1:])
    return 3 if long > 1.5 * short and short >= MIN_SIDE_FOR_GRAM_STEPS else 1


def _shrink_largest_values(x: Tensor) -> Tensor:
    """In place, reduce the largest singular values σ, one in eight and at most 64, to about σ / (1 + σ²/τ²).

    That is (I + XXᵀ/τ²)⁻¹·X, with τ = SHRINK_THRESHOLD, and XXᵀ truncated to YYᵀ by one power iteration.
    """
    count, rows, columns = x.shape
    get_sketch = _copy_sketch if torch.compiler.is_compiling() else _get_sketch
    sketch = get_sketch(columns, min(64, rows // 8, columns // 8), x.dtype, x.device)
    leading = x.bmm(sketch.expand(count, -1, -1)).mT.bmm(x)  # (count, rank, columns)
    y = _whiten_rows(leading, 0.0).bmm(x.mT)  # Yᵀ: (count, rank, rows)
    y = _whiten_rows(y, SHRINK_THRESHOLD**2)  # by Woodbury's identity, the inverse is now I − YYᵀ
    return x.baddbmm_(y.mT, y.bmm(x), alpha=-0.97)  # at −1, rounding could flip the largest value's sign


def _whiten_rows(rows: Tensor, ridge: float) -> Tensor:
    """L⁻¹·R, where LLᵀ = RRᵀ + ridge·I. Unlike QR and eigh, these calls are batched and never synchronize."""
    promoted = rows.to(torch.promote_types(rows.dtype, torch.float32))
    gram = promoted.bmm(promoted.mT)
    # Also add 1e-6 of the trace, so that a rank-deficient Gram matrix has a Cholesky factor.
    get_diagonal(gram).add_(get_diagonal(gram).sum(dim=1, keepdim=True).add_(ridge * 1e6 + 1e-24), alpha=1e-6)
    lower, failed = torch.linalg.cholesky_ex(gram)
    identity = torch.eye(rows.shape[1], dtype=gram.dtype, device=gram.device)
    inverse = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse.where(failed.view(-1, 1, 1) == 0, 0).bmm(promoted).to(rows.dtype)


@cache  # no entry may be evicted, because a CUDA graph reads it
def _get_sketch(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Fixed pseudo-random numbers, cubes modulo a prime: equal on every device, and use no generator."""
    prime = 2**31 - 1
    index = torch.arange(1, rows * columns + 1, device=device) * 48271 % prime
    return (index * index % prime * index % prime).float().div(prime).sub(0.5).view(rows, columns).to(dtype)


@torch.library.custom_op("optimizers::copy_sketch", mutates_args=())
def _copy_sketch(rows: int, columns: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """An operator, because torch 2.11 would compile `_get_sketch` to int32 arithmetic on a GPU, which overflows."""
    return _get_sketch(rows, columns, dtype, device).clone()


_copy_sketch.register_fake(lambda rows, columns, dtype, device: torch.empty(rows, columns, dtype=dtype, device=device))
