"""Derives from the parameter groups each tensor's rule, its matrices, their blocks, and each block's owner rank."""

from collections.abc import Container
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch import Tensor

from optimizers.engine import shards
from optimizers.engine.groups import resolve_hyperparameters, uses_fallback
from optimizers.engine.layout import LAYOUT_DEFAULTS, Layout, is_matrix
from optimizers.engine.master_weights import get_state_dtype
from optimizers.engine.ranks import Ranks
from optimizers.engine.rule import BlockSpec, HostState, ParamGroup, RuleHyperparameters, Rules, UpdateRule

PARTITION_KEYS = ("matrix", "block_size", *LAYOUT_DEFAULTS)  # a change of one of these group keys requires a new plan

Owners = dict[Tensor, list[int | None]]  # by parameter, the owner of each block


@dataclass(eq=False)
class Block:
    """A matrix, or one rectangle of it."""

    info: "ParamInfo"
    index: int
    shape: tuple[int, int]
    slices: tuple[Any, ...] | None  # its index into the parameter's matrices; None if it is the only block
    owner: int | None = None  # the rank that stores its state and computes its update; None for every rank

    def get_view(self, matrices: Tensor) -> Tensor:
        return matrices if self.slices is None else matrices[self.slices]

    def init_state(self) -> dict[str, Tensor]:
        spec = self.info.build_block_spec(self.shape, self.info.param.device)
        return dict(self.info.rule.direction.init_state(spec, self.info.hyperparameters.direction))

    def init_host_state(self) -> HostState:
        spec = self.info.build_block_spec(self.shape, self.info.param.device)
        direction = self.info.rule.direction
        host_state = direction.init_host_state(spec, self.info.hyperparameters.direction)
        if host_state and direction.elementwise:  # its blocks depend on the number of ranks, so they are not saved
            raise ValueError(f"{direction.name} is elementwise, so its init_host_state must return an empty dict")
        return host_state


@dataclass(eq=False)
class ParamInfo:
    param: Tensor
    name: str
    group_index: int
    rule: UpdateRule
    is_fallback: bool
    layout: Layout
    blocks: list[Block] = field(default_factory=list)
    # Set by `PartitionPlan.read_groups`.
    hyperparameters: RuleHyperparameters = field(init=False)
    maximize: bool = field(init=False)

    def __post_init__(self) -> None:
        self.stored_shape, self.is_vector = self.param.shape, not is_matrix(self.param)
        self.is_sharded = shards.is_sharded(self.param)
        self.is_gathered = self.is_sharded and not self.rule.direction.elementwise  # to its owner, at every step
        visible_shape = self.param.shape if self.is_gathered else shards.to_local(self.param).shape
        self.matrix_shape = self.layout.get_matrix_shape(visible_shape)
        self.is_column_major = self.layout.transposed == 1 and (self.param.ndim == 2 or self.layout.stacked)
        self.needs_reshape = self.matrix_shape != visible_shape or self.layout.transposed > 0

    def build_block_spec(self, shape: tuple[int, int], device: torch.device) -> BlockSpec:
        return BlockSpec(*shape, self.is_vector, get_state_dtype(self.param), device)

    def get_state_shapes(self, shape: tuple[int, int]) -> dict[str, torch.Size]:
        """Return the shapes of the direction's state for a block of `shape`, without allocating it."""
        direction = self.rule.direction
        state = direction.init_state(self.build_block_spec(shape, torch.device("meta")), self.hyperparameters.direction)
        for name, tensor in state.items():
            if not isinstance(tensor, Tensor) or not tensor.ndim or (direction.elementwise and tensor.shape != shape):
                expected = "the block's shape" if direction.elementwise else "at least one dimension"
                raise ValueError(f"{name!r} from {direction.name}.init_state must be a tensor with {expected}")
        return {name: tensor.shape for name, tensor in state.items()}

    def partition_matrices(self, is_compiled: bool) -> None:
        """Fill `blocks`, matrix by matrix in row-major order, with the remainders last."""
        *counts, rows, columns = self.matrix_shape
        if not rows * columns:
            return
        max_shape = self.rule.direction.get_max_block_shape(rows, columns, self.hyperparameters.direction)
        if is_compiled and self.rule.direction.elementwise:  # one fused pass has no temporaries to keep in the cache
            max_shape = rows, columns
        ranges = [
            [slice(start, min(start + max_size, size)) for start in range(0, size, max_size)]
            for size, max_size in zip((rows, columns), max_shape, strict=True)
        ]
        all_slices: list[Any] = list(product(*map(range, counts), *ranges))
        for index, slices in enumerate(all_slices):
            shape = slices[-2].stop - slices[-2].start, slices[-1].stop - slices[-1].start
            self.blocks.append(Block(self, index, shape, slices if len(all_slices) > 1 else None))


class PartitionPlan:
    def __init__(
        self,
        groups: list[ParamGroup],
        rules: Rules,
        ranks: Ranks,
        existing_owners: Owners,
        channels_last_params: Container[Tensor],
        is_compiled: bool,
    ) -> None:
        """A parameter in `existing_owners` keeps its owners, which already store its state."""
        self.signature = compute_signature(groups)
        self.param_infos: list[ParamInfo] = []
        for group_index, group in enumerate(groups):
            for index, (param, name) in enumerate(zip(group["params"], group["param_names"], strict=True)):
                name = name or f"param{len(self.param_infos)}"
                shards.validate_placements(param, name)
                is_fallback = uses_fallback(param, group)
                rule = rules.fallback if is_fallback else rules.matrix
                if rule.direction.elementwise:
                    layout = Layout(channels_last=param in channels_last_params and param.ndim == 4)
                else:
                    layout = Layout.from_group(group, index, name)
                self.param_infos.append(ParamInfo(param, name, group_index, rule, is_fallback, layout))
        self.read_groups(groups)
        for info in self.param_infos:
            info.partition_matrices(is_compiled)
        sharded_params = [info.param for info in self.param_infos if info.is_sharded]
        self.is_sharded = bool(sharded_params)
        self.ranks = Ranks(shards.get_process_group(sharded_params)) if self.is_sharded else ranks
        if self.ranks.count > 1:
            self._assign_owner_ranks(existing_owners)

    def read_groups(self, groups: list[ParamGroup]) -> None:
        """Give each parameter the current values of its group, which a scheduler may change between steps."""
        resolved = {}
        for info in self.param_infos:
            group, key = groups[info.group_index], (info.group_index, info.is_fallback)
            if key not in resolved:
                resolved[key] = resolve_hyperparameters(group, info.rule, info.is_fallback)
            info.hyperparameters, info.maximize = resolved[key], group["maximize"]

    def _assign_owner_ranks(self, existing_owners: Owners) -> None:
        """Assign blocks to ranks greedily, in descending order of `Direction.estimate_cost`.

        Elementwise updates are replicated, because computing them is cheaper than an all-gather.
        """
        loads, unassigned = [0] * self.ranks.count, []
        for info in self.param_infos:
            if info.rule.direction.elementwise or info.is_sharded != self.is_sharded:
                continue
            if len(existing_owners.get(info.param, ())) != len(info.blocks):
                unassigned += [info.blocks] if info.is_gathered else [[block] for block in info.blocks]
                continue
            for block, owner in zip(info.blocks, existing_owners[info.param], strict=True):
                block.owner = owner
                loads[owner or 0] += _estimate_cost([block])
        # Frozen tensors come last, so that they do not affect the balance of the trainable ones.
        unassigned.sort(key=lambda blocks: (not blocks[0].info.param.requires_grad, -_estimate_cost(blocks)))
        for blocks in unassigned:
            owner = loads.index(min(loads))
            loads[owner] += _estimate_cost(blocks)
            for block in blocks:
                block.owner = owner


def compute_signature(groups: list[ParamGroup]) -> list[Any]:
    """Return a value that changes when parameters are appended, swapped, resized, moved or frozen between steps."""
    tensors = [[(id(p), p.shape, p.dtype, p.device, p.requires_grad) for p in group["params"]] for group in groups]
    return [tensors, [list(map(group.get, PARTITION_KEYS)) for group in groups]]


def _estimate_cost(blocks: list[Block]) -> int:
    return sum(block.info.rule.direction.estimate_cost(*block.shape) for block in blocks)
