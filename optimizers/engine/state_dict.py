"""Converts the optimizer's state to and from `state_dict()` format 3, and validates a state that is loaded.

`torch.distributed.checkpoint` loads into the keys of a new optimizer's state. So a parameter's keys are the same after
every step and in either mode, and its values are only tensors, numbers, and dicts with string keys:

    "step"
    the iterate's state             if schedule-free: "z", "y" (in train mode, a copy of the weights), rarely "x"
    "master"                        the float32 weights of a bfloat16 parameter; all that format 3 adds to format 2
    "tiles": {"0": {…}, "1": {…}}   each block's tensors and host state
    "tiles": {"whole": {…}}         or, under an elementwise rule, tensors of the parameter's shape
"""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from optimizers.engine import shards
from optimizers.engine.iterates import MIN_INTERPOLATION_TO_DERIVE_X, ScheduleFree
from optimizers.engine.master_weights import WEIGHT_DTYPES, copy_to_state_dtype, get_state_dtype, needs_master
from optimizers.engine.plan import ParamInfo, PartitionPlan
from optimizers.engine.ranks import Ranks
from optimizers.engine.rule import ParamGroup, ParamState

FORMAT = 3
ELEMENTWISE_KEY = "whole"
WRAPPER_PREFIX = re.compile(r"(?<![^.])(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


@torch.no_grad()
def pack_state(
    torch_state_dict: dict[str, Any], plan: PartitionPlan, states: dict[Tensor, ParamState]
) -> dict[str, Any]:
    """Return `torch_state_dict`, the result of torch's own `state_dict()`, with "state" replaced."""
    groups = torch_state_dict["param_groups"]
    keys = [key for group in groups for key in group["params"]]
    has_started = any("step" in state for state in states.values())
    packed = {}
    for key, info in zip(keys, plan.param_infos, strict=True):
        param = info.param
        state = states.get(param, {})
        if "step" not in state and has_started and param.requires_grad and param.numel():  # it has had no gradient yet
            state = info.rule.init_state(shards.to_local(param).to(get_state_dtype(param)), info.hyperparameters)
        if "step" in state:
            packed[key] = _pack_param_state(info, state, plan.ranks)
            # torch.distributed.checkpoint drops the state of frozen tensors. The group names one, to detect that loss.
            if not param.requires_grad and info.rule.iterate.sequence_names:
                groups[info.group_index]["frozen"] = info.name

    def copy_blocks_to_cpu() -> Any:
        blocks = {key: state["tiles"] for key, state in packed.items() if ELEMENTWISE_KEY not in state["tiles"]}
        return map_tensors(blocks, _copy_to_cpu)

    if not plan.is_sharded:
        for rank_blocks in plan.ranks.gather_to_rank0(copy_blocks_to_cpu):
            for key, blocks in rank_blocks.items():
                packed[key]["tiles"] |= blocks
    return torch_state_dict | {"state": packed}


def _get_param_shaped_keys(info: ParamInfo) -> tuple[str, ...]:
    return (*info.rule.iterate.sequence_names, "y", "master")


def _pack_param_state(info: ParamInfo, state: ParamState, ranks: Ranks) -> ParamState:
    param, weights = info.param, shards.to_local(info.param)
    packed = map_tensors(state, Tensor.detach)
    if needs_master(param) and "master" not in packed:  # it has taken no step as bfloat16
        packed["master"] = copy_to_state_dtype(weights, param) if packed.get("y") is None else packed["y"]
    if "y" in packed and packed["y"] is None:  # never an alias of the weights, since a loader may write into it
        packed["y"] = packed["master"] if needs_master(param) else copy_to_state_dtype(weights, param)
    for name in packed.keys() & _get_param_shaped_keys(info):
        packed[name] = shards.from_local(packed[name], param.shape, param)

    blocks = {}
    for block in info.blocks:
        if ranks.is_owner(block.owner):
            tensors = {} if block.index in packed["tiles"] else block.init_state()
            initial_state = tensors | block.init_host_state()
            blocks[str(block.index)] = initial_state | packed["tiles"].get(block.index, {})
    if info.rule.direction.elementwise:
        tensors = {}
        for name in info.get_state_shapes((1, 1)):
            strips = [block[name] for block in blocks.values()] or [weights.new_empty(0, dtype=get_state_dtype(param))]
            local_tensor = torch.cat(strips) if len(strips) > 1 else strips[0]
            local_tensor = local_tensor.view(info.layout.reorder_dimensions(weights).shape)
            if info.layout.channels_last:
                local_tensor = local_tensor.movedim(-1, 1)
            tensors[name] = shards.from_local(local_tensor, param.shape, param)
        blocks = {ELEMENTWISE_KEY: tensors}
    elif info.is_gathered:  # shard the owner's state, so that every rank saves the same keys and a similar size

        def shard_tensor(tensor: Tensor) -> Tensor:
            return shards.from_local(
                copy_to_state_dtype(shards.get_local_shard(tensor, param), param), tensor.shape, param
            )

        blocks = ranks.broadcast_object(map_tensors(blocks, _copy_to_cpu), info.blocks[0].owner or 0)
        blocks = map_tensors(blocks, shard_tensor)
    return packed | {"tiles": blocks}


def match_groups(saved_groups: list[ParamGroup], groups: list[ParamGroup], match_by_name: bool) -> list[ParamGroup]:
    """Return `saved_groups` with the parameters of the optimizer's `groups`.

    With `match_by_name`, parameters may change groups, so that a state keeps the routing that it was saved with.
    """
    if (version := saved_groups[0]["format"]) not in (2, FORMAT):
        raise ValueError(f"this state has format {version}, and this release reads formats 1 to {FORMAT}")
    params = [param for group in groups for param in group["params"]]
    full_names = [name for group in groups for name in group["param_names"]]
    names = [WRAPPER_PREFIX.sub("", name) for name in full_names]
    # torch.distributed.checkpoint has already matched the tensors, and has replaced the integer keys by names.
    saved_names = [
        WRAPPER_PREFIX.sub("", name) if isinstance(key, int) else ""
        for group in saved_groups
        for key, name in zip(group["params"], group["param_names"], strict=False)
    ]
    if match_by_name and len(set(names)) == len(names) and sorted(names) == sorted(saved_names):
        index_by_name = {name: index for index, name in enumerate(names)}
        order = [index_by_name[name] for name in saved_names]
    else:
        _validate_names_and_sizes(saved_groups, saved_names, groups, names)
        order = list(range(len(params)))
    matched = []
    for group in saved_groups:
        indices, order = order[: len(group["params"])], order[len(group["params"]) :]
        matched.append(
            group | {"params": [params[i] for i in indices], "param_names": [full_names[i] for i in indices]}
        )
    return matched


def _validate_names_and_sizes(
    saved_groups: list[ParamGroup], saved_names: list[str], groups: list[ParamGroup], names: list[str]
) -> None:
    """Two names match if either is empty or is a dotted suffix of the other."""
    for name, saved in zip(names, saved_names, strict=False):
        if name and saved and not (f".{name}".endswith(f".{saved}") or f".{saved}".endswith(f".{name}")):
            raise ValueError(f"this state does not fit: it has {saved} where the optimizer has {name}")
    saved_sizes, sizes = ([len(group["params"]) for group in side] for side in (saved_groups, groups))
    if saved_sizes != sizes:
        message = f"this state does not fit: its groups have {saved_sizes} tensors, and the optimizer's have {sizes}"
        if all(names) and all(saved_names) and (unmatched := set(names) ^ set(saved_names)):
            message += f". Only one of them has {min(unmatched)}"
        raise ValueError(message)


@torch.no_grad()
def unpack_state(saved: dict[str, Any], groups: list[ParamGroup], plan: PartitionPlan) -> dict[Tensor, ParamState]:
    """Return copies of the state that this rank stores. Every rank must call it, if `saved` holds DTensors."""
    keys = [key for group in saved["param_groups"] for key in group["params"]]
    states = {}
    for key, info in zip(keys, plan.param_infos, strict=True):
        group, saved_state = groups[info.group_index], saved["state"].get(key, {})
        if saved_state.get("step"):
            blocks = _unpack_blocks(info, saved_state.get("tiles", {}), plan.ranks)
            states[info.param] = _unpack_iterate_state(info, saved_state, group["train_mode"]) | {"tiles": blocks}
        elif info.name == group["frozen"]:
            raise ValueError(
                f"this state lacks {info.name}, which was trained and then frozen. torch.distributed.checkpoint drops"
                " such tensors: let them require gradients while the state is loaded, and freeze them afterwards"
            )
    for group in groups:
        group.update(frozen="", format=FORMAT)
    return states


def _unpack_iterate_state(info: ParamInfo, saved: ParamState, train_mode: bool) -> ParamState:
    state = {name: value for name, value in saved.items() if name not in (*_get_param_shaped_keys(info), "tiles")}
    names = list(info.rule.iterate.sequence_names)
    if isinstance(info.rule.iterate, ScheduleFree):
        if "x" not in saved and saved.get("interpolation", 1) >= MIN_INTERPOLATION_TO_DERIVE_X:
            names.remove("x")
        state["y"] = None if train_mode else _copy_local_shard(info, saved, "y")
    if needs_master(info.param) and "master" in saved:
        names.append("master")
    return state | {name: _copy_local_shard(info, saved, name) for name in names}


def _unpack_blocks(info: ParamInfo, saved_blocks: dict[str, Any], ranks: Ranks) -> dict[int, dict[str, Any]]:
    if info.rule.direction.elementwise:
        saved = saved_blocks.get(ELEMENTWISE_KEY, {})
        names = info.get_state_shapes((1, 1))
        tensors = {
            name: info.layout.to_matrices(_copy_local_shard(info, saved, name), info.matrix_shape) for name in names
        }
        return {block.index: {name: block.get_view(tensors[name]) for name in names} for block in info.blocks}
    if not saved_blocks.keys() <= {str(block.index) for block in info.blocks}:
        raise _build_mismatch_error(info, "it was saved for a larger tensor, or under another rule")
    blocks = {}
    for block in info.blocks:
        shapes = info.get_state_shapes(block.shape)
        if (saved := saved_blocks.get(str(block.index))) is not None:
            tensors = {
                name: shards.to_full_tensor(_get_tensor(info, saved, name, shape)) for name, shape in shapes.items()
            }
            if ranks.is_owner(block.owner):
                blocks[block.index] = map_tensors(saved | tensors, lambda t: copy_to_state_dtype(t, info.param))
        elif ranks.is_owner(block.owner) and (shapes or block.init_host_state()):
            raise _build_mismatch_error(
                info,
                f"it has no block {block.index} of {len(info.blocks)}. It was saved for a smaller tensor, or on a rank"
                " other than 0; load rank 0's state_dict",
            )
    return blocks


def _get_tensor(info: ParamInfo, saved: dict[str, Any], name: str, shape: torch.Size) -> Tensor:
    if not isinstance(saved.get(name), Tensor):
        raise _build_mismatch_error(info, f"it has no {name}")
    if saved[name].shape != shape:
        raise _build_mismatch_error(info, f"its {name} has the shape {tuple(saved[name].shape)}, not {tuple(shape)}")
    return saved[name].detach()


def _copy_local_shard(info: ParamInfo, saved: dict[str, Any], name: str) -> Tensor:
    return copy_to_state_dtype(
        shards.get_local_shard(_get_tensor(info, saved, name, info.param.shape), info.param), info.param
    )


def _build_mismatch_error(info: ParamInfo, reason: str) -> ValueError:
    return ValueError(f"this state does not fit {info.name}, of shape {tuple(info.param.shape)}: {reason}")


def move_state_to_param(state: ParamState, param: Tensor) -> None:
    """Move `state` to the device and state dtype of `param`. If its dtype is unsupported, the state's is unchanged."""
    dtype = get_state_dtype(param) if param.dtype in WEIGHT_DTYPES else None
    if dtype == param.dtype:
        state.pop("master", None)
    state.update(map_tensors(state, lambda tensor: tensor.to(param.device, dtype)))


def map_tensors(value: Any, function: Callable[[Tensor], Tensor]) -> Any:
    """Return a copy of nested dicts, with `function` applied to each tensor."""
    if isinstance(value, dict):
        return {key: map_tensors(item, function) for key, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)  # pickling a view would include its entire stack
