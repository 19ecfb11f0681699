"""The tensor work for one stack, from its gradients to its new weights. The same code runs eagerly and traced.

These functions take whole tensors and make their own views, because the compiler handles inputs that alias each other
badly. They take no object that belongs to one stack, so that stacks of the same shape share their compiled code.
"""

from typing import Any, NamedTuple

from torch import Tensor

from optimizers.engine.layout import Layout
from optimizers.engine.master_weights import get_state_dtype, needs_master
from optimizers.engine.rule import DirectionInputs, HostState, RuleHyperparameters, UpdateRule
from optimizers.engine.updates import ScaledUpdate, Update
from optimizers.numerics.variants import Variants


class BlockMap(NamedTuple):
    """Locates a stack's blocks in a list that has one tensor for each of its parameters."""

    layouts: tuple[tuple[Layout, tuple[int, ...]] | None, ...]  # with the matrices' shape; None for a plain matrix
    blocks: tuple[tuple[int, tuple[Any, ...] | None], ...]  # an index into the list, and `Block.slices`

    def to_matrices(self, tensors: list[Tensor]) -> list[Tensor]:
        return [
            tensor if layout is None else layout[0].to_matrices(tensor, layout[1])
            for tensor, layout in zip(tensors, self.layouts, strict=True)
        ]

    def get_blocks(self, matrices: list[Tensor]) -> list[Tensor]:
        return [matrices[index] if slices is None else matrices[index][slices] for index, slices in self.blocks]

    def write_back(self, matrices: list[Tensor], tensors: list[Tensor]) -> None:
        for source, tensor, layout in zip(matrices, tensors, self.layouts, strict=True):
            if layout is not None:
                layout[0].write_back(source, tensor)


class StackScalars(NamedTuple):
    direction: Any
    iterate: Any
    hyperparameters: RuleHyperparameters


class DirectionArguments(NamedTuple):
    gradients: list[Tensor]  # one for each parameter
    maximize: bool
    state: dict[str, Tensor]
    host_states: list[HostState]
    variants: Variants


def compute_update(
    rule: UpdateRule, block_map: BlockMap, scalars: StackScalars, arguments: DirectionArguments
) -> Update:
    gradients = block_map.get_blocks(block_map.to_matrices(arguments.gradients))
    if needs_master(gradients[0]):  # cast one stack at a time, to bound the temporary memory
        gradients = [gradient.float() for gradient in gradients]
    if arguments.maximize:
        gradients = [-gradient for gradient in gradients]
    inputs = DirectionInputs(gradients, arguments.state, arguments.host_states, scalars.direction, arguments.variants)
    update = rule.direction.compute_update(inputs, scalars.hyperparameters.direction)
    if update is not None and not isinstance(update, Tensor):
        return update
    shape = (len(gradients), *gradients[0].shape)
    if update is None or update.shape != shape:
        raise ValueError(
            f"{rule.direction.name}.compute_update must return a tensor of shape {shape},"
            f" not {None if update is None else tuple(update.shape)}"
        )
    # With a scale, `ScaledUpdate` never overwrites the tensor, which may be a gradient or a state tensor.
    return ScaledUpdate(update, update.new_ones((1, 1, 1), dtype=get_state_dtype(gradients[0])))


def apply_update(
    rule: UpdateRule, block_map: BlockMap, scalars: StackScalars, update: Update, sequences: dict[str, list[Tensor]]
) -> None:
    """`sequences` has the weights and each of the iterate's sequences, as one tensor for each parameter."""
    matrices = {name: block_map.to_matrices(tensors) for name, tensors in sequences.items()}
    blocks = {name: block_map.get_blocks(tensors) for name, tensors in matrices.items()}
    rule.iterate.apply_update(update, blocks, scalars.iterate, scalars.hyperparameters.iterate)
    for name, tensors in sequences.items():
        block_map.write_back(matrices[name], tensors)


def update_stack(
    rule: UpdateRule,
    block_map: BlockMap,
    scalars: StackScalars,
    arguments: DirectionArguments,
    sequences: dict[str, list[Tensor]],
) -> None:
    apply_update(rule, block_map, scalars, compute_update(rule, block_map, scalars, arguments), sequences)


def materialize_update(
    rule: UpdateRule, block_map: BlockMap, scalars: StackScalars, arguments: DirectionArguments
) -> Tensor:
    """The first half of `update_stack`, for a stack whose update is sent to other ranks."""
    return compute_update(rule, block_map, scalars, arguments).materialize()
