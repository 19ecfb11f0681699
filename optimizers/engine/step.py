"""One optimizer step, which runs both update rules over the stacks of blocks."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from optimizers.engine import stack_update
from optimizers.engine.executor import EAGER, Executor
from optimizers.engine.master_weights import ensure_master, get_state_dtype, needs_master, sync_masters, validate_dtype
from optimizers.engine.plan import ParamInfo, PartitionPlan
from optimizers.engine.rule import ParamState
from optimizers.engine.shards import to_local
from optimizers.engine.stacks import Progress, Stack, StackSlice
from optimizers.engine.updates import ScaledUpdate
from optimizers.numerics.torch_private import foreach_copy_


class Step:
    """The constructor advances the counters and computes the scalars on the host. `update_weights` does the rest."""

    def __init__(
        self, plan: PartitionPlan, stacks: list[Stack], states: dict[Tensor, ParamState], executor: Executor
    ) -> None:
        self.ranks, self.states, self.executor = plan.ranks, states, executor
        self.progress: dict[ParamInfo, Progress] = {}
        self.gradients: dict[ParamInfo, Tensor] = {}  # this rank's shards
        self.sequences: dict[ParamInfo, dict[str, Tensor]] = {}  # its shards of the weights and the iterate's sequences
        infos = [info for info in plan.param_infos if _has_valid_gradient(info)]
        self.masters = [  # bfloat16 weights and their float32 masters, for each device
            (
                [to_local(info.param) for info in group],
                [ensure_master(info.param, states[info.param]) for info in group],
            )
            for group in _group_by_device_and_dtype(infos, lambda info: info.param)
            if needs_master(group[0].param)
        ]
        for weights, masters in self.masters:
            executor.run_function(weights[0].device, sync_masters, weights, masters)
        for info in infos:
            self._advance_param(info)
        self.slices = [stack_slice for stack in stacks for stack_slice in stack.split_by_progress(self.progress)]
        if executor.traces:
            self._upload_scalars()

    def _advance_param(self, info: ParamInfo) -> None:
        state, hyperparameters = self.states[info.param], info.hyperparameters
        weights, gradient, iterate = info.param, info.param.grad, info.rule.iterate
        assert gradient is not None
        weights, self.gradients[info] = (
            (to_local(weights), to_local(gradient)) if info.is_sharded else (weights, gradient)
        )
        if needs_master(weights):
            weights = state["master"]
        if "step" not in state:
            state.update(info.rule.init_state(weights, hyperparameters) | state)
        state["step"] += 1
        self.progress[info] = Progress(state["step"], iterate.compute_scalars(weights, state, hyperparameters.iterate))
        self.sequences[info] = sequences = {"weights": weights}
        for name in iterate.sequence_names:
            if name in state:
                if info.layout.channels_last:
                    state[name] = state[name].contiguous(memory_format=torch.channels_last)
                sequences[name] = state[name]

    def _upload_scalars(self) -> None:
        slices_by_device = defaultdict(list)
        for stack_slice in self.slices:
            if not stack_slice.is_check:
                slices_by_device[stack_slice.stack.info.param.device].append(stack_slice)
        for device, slices in slices_by_device.items():
            uploaded = self.executor.upload_floats([stack_slice.scalars for stack_slice in slices], device)
            for stack_slice, scalars in zip(slices, uploaded, strict=True):
                stack_slice.scalars = scalars

    @property
    def is_check(self) -> bool:
        return any(stack_slice.is_check for stack_slice in self.slices)

    def update_weights(self) -> None:
        self._update_local_params([item for item in self.slices if not item.stack.info.is_gathered])
        gathered = [info for info in self.progress if info.is_gathered]
        for infos in _group_by_device_and_dtype(gathered, lambda info: info.param):
            self._update_gathered_params(infos)
        for weights, masters in self.masters:
            self.executor.run_function(weights[0].device, _round_masters, weights, masters)
        if self.executor.captures:  # a replay does not, and autograd and weight caches rely on the version counter
            increment_version([info.param for info in self.progress])

    def _run_on_slice(self, function: Callable[..., Any], stack_slice: StackSlice, *arguments: Any) -> Any:
        executor, info = EAGER if stack_slice.is_check else self.executor, stack_slice.stack.info
        return executor.run_function(
            info.param.device, function, info.rule, stack_slice.block_map, stack_slice.scalars, *arguments
        )

    def _materialize_update(self, stack_slice: StackSlice, gradients: dict[ParamInfo, Tensor]) -> Tensor:
        arguments = stack_slice.build_direction_arguments(gradients, self.states, self.executor.compiles)
        return self._run_on_slice(stack_update.materialize_update, stack_slice, arguments)

    def _get_sequences(self, stack_slice: StackSlice) -> dict[str, list[Tensor]]:
        sequences = [self.sequences[info] for info in stack_slice.infos]
        return {name: [tensors[name] for tensors in sequences] for name in sequences[0]}

    def _update_local_params(self, slices: list[StackSlice]) -> None:
        """Update the blocks whose gradients and weights are on this rank. Under DDP, the updates are all-gathered."""
        for stack_slice in slices:
            if stack_slice.owner is None:
                arguments = stack_slice.build_direction_arguments(self.gradients, self.states, self.executor.compiles)
                self._run_on_slice(stack_update.update_stack, stack_slice, arguments, self._get_sequences(stack_slice))
        owned_slices = [stack_slice for stack_slice in slices if stack_slice.owner is not None]
        for group in _group_by_device_and_dtype(owned_slices, lambda item: item.stack.info.param):
            for stack_slice, values in self.ranks.all_gather_updates(
                group,
                lambda item: self._materialize_update(item, self.gradients),
                like=self.sequences[group[0].infos[0]]["weights"],
            ):
                sequences = self._get_sequences(stack_slice)
                self._run_on_slice(stack_update.apply_update, stack_slice, ScaledUpdate(values), sequences)

    def _update_gathered_params(self, infos: list[ParamInfo]) -> None:
        """Under FSDP, gather each gradient to its owner, which overwrites it with the update and scatters that."""
        shards = [self.gradients[info].to(get_state_dtype(info.param)) for info in infos]
        owners = [info.blocks[0].owner or 0 for info in infos]
        full_tensors = self.ranks.gather_to_owners(shards, owners, [info.stored_shape for info in infos])
        gradients = {infos[index]: tensor for index, tensor in full_tensors.items()}
        for stack_slice in self.slices:
            if stack_slice.infos[0] in gradients:
                updates = self._materialize_update(stack_slice, gradients)
                tensors, block_map = [gradients[info] for info in stack_slice.infos], stack_slice.block_map
                matrices = block_map.to_matrices(tensors)
                foreach_copy_(block_map.get_blocks(matrices), updates.unbind())
                block_map.write_back(matrices, tensors)
        for info, values in zip(infos, self.ranks.scatter_from_owners(full_tensors, owners, shards), strict=True):
            blocks = {name: [tensor] for name, tensor in self.sequences[info].items()}
            scalars = self.progress[info].iterate_scalars
            info.rule.iterate.apply_update(ScaledUpdate(values[None]), blocks, scalars, info.hyperparameters.iterate)


def _round_masters(weights: list[Tensor], masters: list[Tensor]) -> None:
    foreach_copy_(weights, masters)


def _has_valid_gradient(info: ParamInfo) -> bool:
    """Return False if there is nothing to update. Raise ValueError for a sparse gradient or an unsupported dtype."""
    if (gradient := info.param.grad) is None or 0 in info.stored_shape:
        return False
    if gradient.is_sparse:
        raise ValueError("sparse gradients are not supported: create the embedding with sparse=False")
    validate_dtype(info.param)
    return True


def _group_by_device_and_dtype[T](items: Iterable[T], get_param: Callable[[T], Tensor]) -> Iterable[list[T]]:
    """The tensors of one collective must have the same device and dtype."""
    groups: dict[Any, list[T]] = defaultdict(list)
    for item in items:
        groups[get_param(item).device, get_param(item).dtype].append(item)
    return groups.values()
