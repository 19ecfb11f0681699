"""Groups blocks of the same shape into stacks, for batched matrix products."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import batched, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from optimizers.engine.master_weights import get_state_dtype
from optimizers.engine.plan import Block, ParamInfo
from optimizers.engine.rule import ParamState
from optimizers.engine.shards import to_local
from optimizers.engine.stack_update import BlockMap, DirectionArguments, StackScalars
from optimizers.numerics.variants import Variants, group_variants

# These limits bound a step's temporary memory. On a CPU, a stack that fits in the cache is also the fastest.
CPU_STACK_ELEMENTS = 2**21
ACCELERATOR_STACK_ELEMENTS = 2**25

BlockState = dict[str, Any]  # `state["tiles"][block.index]`: the host state, and views of the stack's tensors


class Progress(NamedTuple):
    """Blocks are updated in one call only if their parameters have equal progress."""

    step: int
    iterate_scalars: tuple[Any, ...]


@dataclass(eq=False)
class Stack:
    """Blocks with the same shape, rule, group and owner. Their state is allocated at the first gradient."""

    blocks: list[Block]
    tensors: dict[str, Tensor] = field(default_factory=dict)
    # Each block's state as `_allocate_state` left it, with its view of the first tensor, if the direction has one.
    linked_states: list[tuple[BlockState, Tensor | None]] = field(default_factory=list)
    # The last results of `get_variants` and `get_block_map`, with their arguments.
    variants: tuple[list[Hashable], Variants] = ([], {})
    block_maps: dict[tuple[int, int], tuple[list[ParamInfo], BlockMap]] = field(default_factory=dict)

    @property
    def info(self) -> ParamInfo:
        """The first block's parameter, for the attributes that are equal across the stack."""
        return self.blocks[0].info

    def get_block_states(self, states: dict[Tensor, ParamState]) -> list[BlockState]:
        """Allocates `tensors` at the first step, and after the optimizer's state was loaded, cleared or replaced."""
        block_states = [
            states[block.info.param].setdefault("tiles", {}).setdefault(block.index, {}) for block in self.blocks
        ]
        first_name = next(iter(self.tensors), "")
        if not self.linked_states or any(
            state is not linked_state or state.get(first_name) is not view
            for state, (linked_state, view) in zip(block_states, self.linked_states, strict=True)
        ):
            self._allocate_state(block_states)
        return block_states

    def _allocate_state(self, block_states: list[BlockState]) -> None:
        """Copy each block's existing or initial tensors into new stacked tensors, and replace them by views."""
        weights, shapes = to_local(self.info.param), self.info.get_state_shapes(self.blocks[0].shape)
        dtype = get_state_dtype(weights)
        tensors = {name: weights.new_empty((len(self.blocks), *shape), dtype=dtype) for name, shape in shapes.items()}
        if self.info.rule.direction.accepts_strided_state and self.info.is_column_major:
            # An elementwise pass over operands in different memory orders is several times slower.
            tensors |= {
                name: tensor.view(len(tensor), *self.blocks[0].shape[::-1]).mT
                for name, tensor in tensors.items()
                if shapes[name] == self.blocks[0].shape
            }
        for index, (block, state) in enumerate(zip(self.blocks, block_states, strict=True)):
            values = state if shapes.keys() <= state.keys() else block.init_state() | state
            for name, shape in shapes.items():
                if values[name].shape != shape:
                    raise ValueError(
                        f"the state {name!r} of {block.info.name} has the shape {tuple(values[name].shape)}, but"
                        f" {tuple(shape)} is expected. Clear that parameter's state"
                    )
                state[name] = tensors[name][index].copy_(values[name])
            state.update(block.init_host_state() | state)
        self.tensors = tensors
        self.linked_states = [(state, state.get(next(iter(tensors), ""))) for state in block_states]

    def get_variants(self, host_states: list[BlockState], for_compiler: bool) -> Variants:
        """The index tensors are uploaded only when a block's variant has changed."""
        variants = list(map(self.info.rule.direction.get_variant, host_states))
        if variants != self.variants[0]:
            self.variants = variants, group_variants(variants, self.info.param.device, for_compiler)
        return self.variants[1]

    def get_block_map(self, start: int, stop: int) -> tuple[list[ParamInfo], BlockMap]:
        """Return the parameters of `blocks[start:stop]`, and the locations of those blocks within them."""
        if (start, stop) not in self.block_maps:
            blocks = self.blocks[start:stop]
            indices = {info: index for index, info in enumerate(dict.fromkeys(block.info for block in blocks))}
            layouts = tuple((info.layout, info.matrix_shape) if info.needs_reshape else None for info in indices)
            block_map = BlockMap(layouts, tuple((indices[block.info], block.slices) for block in blocks))
            self.block_maps = {(start, stop): (list(indices), block_map)}
        return self.block_maps[start, stop]

    def split_by_progress(self, progress: dict[ParamInfo, Progress]) -> Iterator["StackSlice"]:
        """Yield the runs of adjacent blocks that have a gradient and equal progress: usually the entire stack."""
        info, start = self.info, 0
        direction, hyperparameters = info.rule.direction, info.hyperparameters
        block_spec = info.build_block_spec(self.blocks[0].shape, info.param.device)
        for run_progress, run in groupby(progress.get(block.info) for block in self.blocks):
            stop = start + len(list(run))
            if run_progress is not None:
                direction_scalars = direction.compute_scalars(run_progress.step, hyperparameters.direction)
                is_check = direction.is_check_step(block_spec, direction_scalars, hyperparameters.direction)
                scalars = StackScalars(direction_scalars, run_progress.iterate_scalars, hyperparameters)
                yield StackSlice(self, slice(start, stop), *self.get_block_map(start, stop), scalars, is_check)
            start = stop


@dataclass
class StackSlice:
    """The blocks of a stack that are updated together in this step."""

    stack: Stack
    span: slice
    infos: list[ParamInfo]  # the parameters that they belong to
    block_map: BlockMap
    scalars: StackScalars
    is_check: bool

    @property
    def owner(self) -> int | None:
        return self.stack.blocks[0].owner

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.span.stop - self.span.start, *self.stack.blocks[0].shape))

    def build_direction_arguments(
        self, gradients: dict[ParamInfo, Tensor], states: dict[Tensor, ParamState], for_compiler: bool
    ) -> DirectionArguments:
        stack = self.stack
        host_states, state = stack.get_block_states(states)[self.span], stack.tensors
        if len(host_states) < len(stack.blocks):
            state = {name: tensor[self.span] for name, tensor in state.items()}
        return DirectionArguments(
            [gradients[info] for info in self.infos],
            stack.info.maximize,
            dict(state),
            host_states if self.is_check else [],
            {} if self.is_check else stack.get_variants(host_states, for_compiler),
        )


@cache
def _raise_mmap_threshold() -> None:
    """Allocate and free 31 MiB, which raises glibc's dynamic mmap threshold (at most 32 MiB) to that size.

    Otherwise every step has page faults for all its temporary tensors. The memory is never touched.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8, device="cpu")


def build_stacks(param_infos: list[ParamInfo]) -> list[Stack]:
    _raise_mmap_threshold()
    blocks_by_key: dict[tuple[Any, ...], list[Block]] = defaultdict(list)
    for info in param_infos:
        p = info.param
        key = info.group_index, info.is_fallback, info.is_vector, info.is_gathered, p.dtype, p.device, p.requires_grad
        for block in info.blocks:
            blocks_by_key[block.shape, block.owner, info.is_column_major, key].append(block)
    stacks = []
    for ((rows, columns), *_), blocks in blocks_by_key.items():
        max_elements = CPU_STACK_ELEMENTS if blocks[0].info.param.is_cpu else ACCELERATOR_STACK_ELEMENTS
        # The count is even, because a CPU's batched product assigns entire matrices to its threads.
        max_count = max(1, max_elements // (rows * columns) // 2 * 2)
        stacks += [Stack(list(batch)) for batch in batched(blocks, max_count)]
    return stacks
