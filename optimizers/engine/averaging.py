"""Switches a schedule-free optimizer's parameters between the training weights y and the averaged weights x."""

import math
from itertools import compress

import torch
from torch import Tensor

from optimizers.engine.iterates import compute_average, has_average
from optimizers.engine.master_weights import ensure_master, needs_master, sync_masters, validate_dtype
from optimizers.engine.plan import PartitionPlan
from optimizers.engine.rule import ParamState
from optimizers.engine.shards import to_local

# Another device may round x differently, so weights count as replaced only if they differ by this fraction of max|x|.
RELATIVE_TOLERANCE = 1e-5


@torch.inference_mode(False)  # y must stay writable
@torch.no_grad()
def swap_in_averaged_weights(states: dict[Tensor, ParamState]) -> None:
    """Saves y in `state["y"]`, because deriving it from x and z would round it."""
    for param, state in states.items():
        if has_average(state) and state["y"] is None:
            validate_dtype(param)
            weights = to_local(param)
            if needs_master(param):
                y = ensure_master(param, state)
                sync_masters([weights], [y])
            else:
                y = weights.clone(memory_format=torch.contiguous_format)
            state["y"] = y
            weights.copy_(compute_average(y, state))


@torch.no_grad()
def restore_training_weights(states: dict[Tensor, ParamState]) -> None:
    for param, state in states.items():
        if state.get("y") is not None:
            to_local(param).copy_(state["y"])
            if needs_master(param) or "master" in state:
                state["master"] = state["y"]
            state["y"] = None


@torch.no_grad()
def reset_replaced_weights(plan: PartitionPlan, states: dict[Tensor, ParamState]) -> bool:
    """In eval mode, set x, y and z to the value of each parameter that no longer holds x. Return True if any is set."""
    swapped = [(to_local(param), state) for param, state in states.items() if state.get("y") is not None]
    replaced = [weights.numel() > 0 and _is_replaced(weights, state) for weights, state in swapped]
    if plan.is_sharded:  # one rank's shard may be unchanged
        replaced = [any(flags) for flags in zip(*plan.ranks.all_gather(replaced), strict=True)]
    for weights, state in compress(swapped, replaced):
        for name in {"x", "y", "z"} & state.keys():
            state[name].copy_(weights)
    return any(replaced)


def _is_replaced(weights: Tensor, state: ParamState) -> bool:
    """Weights that equal x rounded to 16 bits, as in a bfloat16 model or after a cast for an export, still hold x."""
    x = compute_average(state["y"], state)
    tolerance = RELATIVE_TOLERANCE * x.abs().max()

    def is_rounded_x(dtype: torch.dtype) -> bool:
        # The tolerance applies before the cast, since a value near a rounding boundary may round either way.
        return bool(((x - tolerance).to(dtype) <= weights).logical_and_(weights <= (x + tolerance).to(dtype)).all())

    return not weights.is_meta and not any(map(is_rounded_x, (x.dtype, torch.bfloat16, torch.float16)))


def compute_metrics(plan: PartitionPlan, states: dict[Tensor, ParamState]) -> dict[str, float]:
    """Return the RMS of z and the averaging weight c, over the matrix rule's tensors or, if it has none, over all."""
    infos = [info for info in plan.param_infos if has_average(states.get(info.param, {}))]
    infos = [info for info in infos if not info.is_fallback] or infos
    if not infos:
        return {}
    replicated = [states[info.param]["z"] for info in infos if not info.is_sharded]
    norms = [torch.nn.utils.get_total_norm(replicated).item()]
    if plan.is_sharded:
        shards = [states[info.param]["z"] for info in infos if info.is_sharded]
        norms += plan.ranks.all_gather(torch.nn.utils.get_total_norm(shards).item())
    element_count = sum(info.param.numel() for info in infos)
    return {"sf/z_rms": math.hypot(*norms) / math.sqrt(element_count), "sf/c": states[infos[0].param]["c"]}
