"""Kronecker factors: their running statistics, their eigenbases, and the counters of their checks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import torch
from torch import Tensor

from optimizers.engine.hyperparameters import Beta, Hyperparameters, PositiveFloat, PositiveInt
from optimizers.engine.plan import PartitionPlan
from optimizers.engine.rule import BlockSpec, Direction, DirectionInputs, HostState, ParamState
from optimizers.numerics.linalg import eigh, get_diagonal, rotate_to_basis, select_matrices
from optimizers.numerics.precision import accumulate_gram_, choose_product_dtype
from optimizers.numerics.torch_private import foreach_copy_

SIDES = ("left", "right")
NO_PROXY = -1.0  # until a check has had a previous basis; a flattened checkpoint cannot hold None


class FactorHyperparameters(Hyperparameters):
    momentum: Beta = 0.95
    beta2: Beta = 0.95
    eps: PositiveFloat = 1e-8
    check_every: PositiveInt = 10
    block_size: PositiveInt = 1024
    matmul_dtype: torch.dtype | None = None

    @property
    def has_relative_damping(self) -> bool:
        return False


class KroneckerState(TypedDict, total=False):
    """A vector has no right factor. Only FOAM and Shampoo have roots, and without grafting no second moment."""

    left_statistic: Tensor  # L: (rows, rows)
    left_basis: Tensor  # Q: (rows, rows)
    left_eigenvalues: Tensor  # d: (rows,)
    left_root: Tensor  # (rows, rows)
    right_statistic: Tensor  # R: (columns, columns)
    right_basis: Tensor
    right_eigenvalues: Tensor
    right_root: Tensor
    momentum: Tensor  # M: (rows, columns)
    second_moment: Tensor  # V: (rows, columns)


class FactorHostState(TypedDict):
    damping: float
    proxy: float
    checks: int
    refreshes: int
    failures: int


@dataclass(frozen=True)
class FactorStats:
    name: str
    block: int
    side: str
    damping: float
    proxy: float | None  # None until a check has had a previous basis to compare with
    checks: int
    refreshes: int
    failures: int  # refreshes at which `eigh` failed and the previous basis was kept
    mean_eigenvalue: float  # at the last refresh: the scale that absolute damping must match


class KroneckerDirection(Direction):
    """A direction that keeps a left and a right factor for each block of at most `block_size` a side."""

    def init_state(self, block: BlockSpec, hyperparameters: Any) -> KroneckerState:
        return init_kronecker_state(block, with_roots=False, with_second_moment=True)

    def init_host_state(self, block: BlockSpec, hyperparameters: FactorHyperparameters) -> HostState:
        return {
            side: FactorHostState(damping=hyperparameters.eps, proxy=NO_PROXY, checks=0, refreshes=0, failures=0)
            for side in _get_factor_sizes(block)
        }

    def get_max_block_shape(self, rows: int, columns: int, hyperparameters: FactorHyperparameters) -> tuple[int, int]:
        return hyperparameters.block_size, hyperparameters.block_size

    def estimate_cost(self, rows: int, columns: int) -> int:
        return rows * columns * (rows + columns) + (rows**3 + columns**3) // 4  # each step's products, and the checks


def _get_factor_sizes(block: BlockSpec) -> dict[str, int]:
    return {"left": block.rows} if block.is_vector else {"left": block.rows, "right": block.columns}


def init_kronecker_state(block: BlockSpec, with_roots: bool, with_second_moment: bool) -> KroneckerState:
    state: Any = {}
    for side, size in _get_factor_sizes(block).items():
        state[f"{side}_statistic"] = block.new_zeros(size, size)
        state[f"{side}_basis"] = block.new_zeros(size, size)
        state[f"{side}_eigenvalues"] = block.new_zeros(size)
        if with_roots:
            state[f"{side}_root"] = block.new_zeros(size, size)
    state["momentum"] = block.new_zeros()
    if with_second_moment:
        state["second_moment"] = block.new_zeros()
    return state


def collect_factor_stats(plan: PartitionPlan, states: dict[Tensor, ParamState]) -> list[FactorStats]:
    """Return the statistics of the matrix rule's factors on all ranks. Every rank must call it."""
    infos = [info for info in plan.param_infos if not info.is_fallback and info.param.requires_grad]
    blocks = [block for info in infos for block in info.blocks]
    local_stats, means = {}, {}  # by block index and side
    for index, block in enumerate(blocks):
        if plan.ranks.is_owner(block.owner):
            state = states.get(block.info.param, {}).get("tiles", {}).get(block.index)
            state = state or block.init_host_state()
            for side in filter(state.__contains__, SIDES):
                proxy = None if state[side]["proxy"] < 0 else state[side]["proxy"]
                local_stats[index, side] = state[side] | {"proxy": proxy, "mean_eigenvalue": 0.0}
                if f"{side}_eigenvalues" in state:
                    means[index, side] = state[f"{side}_eigenvalues"].mean().to(infos[0].param.device)
    if means:  # one transfer, since each transfer synchronizes with the device
        for key, mean in zip(means, torch.stack([*means.values()]).tolist(), strict=True):
            local_stats[key]["mean_eigenvalue"] = mean
    stats = {key: values for rank_stats in plan.ranks.all_gather(local_stats) for key, values in rank_stats.items()}
    return [
        FactorStats(blocks[index].info.name, blocks[index].index, side, **stats[index, side])
        for index, side in sorted(stats)
    ]


class Factors:
    """The left or the right factors of a stack of blocks. Its tensors are views of the stack's state."""

    def __init__(self, side: str, inputs: DirectionInputs[Any, Any], hyperparameters: FactorHyperparameters) -> None:
        self.side, self.hyperparameters = side, hyperparameters
        self.state: Mapping[str, Tensor] = inputs.state
        self.statistic = self.state[f"{side}_statistic"]  # L or R: (count, n, n)
        self.basis = self.state[f"{side}_basis"]  # Q: (count, n, n)
        self.eigenvalues = self.state[f"{side}_eigenvalues"]  # d: (count, n)
        self.host_states: list[FactorHostState] = [host_state[side] for host_state in inputs.host_states]

    @property
    def inverse_root(self) -> Tensor:
        return self.state[f"{self.side}_root"]

    def accumulate_gradient(self, gradient: Tensor) -> None:
        """L = β2·L + (1 − β2)·GGᵀ, or R with GᵀG. A result rounded to bfloat16 would not be semidefinite."""
        operand = gradient if self.side == "left" else gradient.mT
        rounded_operands = choose_product_dtype(operand, self.hyperparameters.matmul_dtype) == torch.bfloat16
        accumulate_gram_(self.statistic, operand, self.hyperparameters.beta2, rounded_operands)

    def compute_damped_eigenvalues(self) -> Tensor:
        """w = d + ε, or under relative damping w = d + ε·mean(d). Where that mean is zero, w is 1."""
        damping = self.eigenvalues.new_tensor([[host_state["damping"]] for host_state in self.host_states])
        if not self.hyperparameters.has_relative_damping:
            return self.eigenvalues + damping
        damped = self.eigenvalues + damping * self.eigenvalues.mean(1, keepdim=True)
        return torch.where(self.has_zero_scale(), 1, damped)

    def has_zero_scale(self) -> Tensor:
        """Return a mask of shape (count, 1) that is True where the relative damping eps·mean(d) would underflow."""
        min_damping = self.eigenvalues.mean(1, keepdim=True) * self.hyperparameters.eps
        return min_damping < torch.finfo(self.eigenvalues.dtype).tiny

    def refresh_bases(self, indices: Sequence[int], statistic: Tensor) -> None:
        """For the factors at `indices` of `statistic`:  (d, Q) = eigh(A);  d = d − min(0, min d);  ε = eps"""
        values, vectors, succeeded = eigh(select_matrices(statistic, indices))
        values = values - values.amin(dim=1, keepdim=True).clamp_max(0)
        targets, results = [], []
        for position, index in enumerate(indices):
            if succeeded[position]:
                targets += [self.eigenvalues[index], self.basis[index]]
                results += [values[position], vectors[position]]
            else:
                self._keep_basis(index, statistic[index])
            self.host_states[index]["damping"] = self.hyperparameters.eps
            self.host_states[index]["refreshes"] += 1
        if targets:
            foreach_copy_(targets, results)

    def _keep_basis(self, index: int, statistic: Tensor) -> None:
        """After a failed decomposition, d holds the Rayleigh quotients of the previous basis, or of the identity."""
        basis = self.basis[index : index + 1]
        if not self.host_states[index]["refreshes"]:
            get_diagonal(basis).fill_(1)
        if statistic.isfinite().all():
            self.eigenvalues[index] = get_diagonal(rotate_to_basis(statistic[None], basis))[0].clamp_min(0)
        self.host_states[index]["failures"] += 1

    def rebuild_inverse_root(self, root: float) -> None:
        """Q·diag(w^(−1/root))·Qᵀ"""
        root_eigenvalues = self.compute_damped_eigenvalues().pow(-1 / root)
        self.inverse_root.copy_((self.basis * root_eigenvalues.unsqueeze(1)).bmm(self.basis.mT))


def get_factors(inputs: DirectionInputs[Any, Any], hyperparameters: FactorHyperparameters) -> list[Factors]:
    """Return the left factors, and unless the blocks are vectors, the right factors."""
    return [Factors(side, inputs, hyperparameters) for side in SIDES if f"{side}_basis" in inputs.state]


def apply_kronecker_factors(
    stack: Tensor, matrices: Sequence[Tensor], first_dtype: torch.dtype, second_dtype: torch.dtype
) -> Tensor:
    """Return left·X·right, or left·X for vectors. The cheaper product is computed first, in `first_dtype`."""
    if len(matrices) == 1:
        return matrices[0].to(first_dtype).bmm(stack.to(first_dtype))
    left, right = matrices
    if stack.shape[1] <= stack.shape[2]:
        return left.to(first_dtype).bmm(stack.to(first_dtype)).to(second_dtype).bmm(right.to(second_dtype))
    return left.to(second_dtype).bmm(stack.to(first_dtype).bmm(right.to(first_dtype)).to(second_dtype))
