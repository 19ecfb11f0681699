"""Read-only summaries of a partition plan: the routing table, the size of the state and the decay of z."""

from typing import NamedTuple

import torch
from torch import Tensor

from optimizers.engine.iterates import ScheduleFreeHyperparameters
from optimizers.engine.master_weights import get_state_dtype, needs_master
from optimizers.engine.plan import PartitionPlan
from optimizers.engine.rule import ParamState
from optimizers.engine.shards import to_local


class Route(NamedTuple):
    rule: str  # the direction's name
    shape: tuple[int, ...]  # of the parameter
    matrices: tuple[int, int, int] | None  # count, rows and columns; None under an elementwise rule
    transposed: bool


class Routing(dict[str, Route]):
    """Maps parameter names to routes, and prints as a table."""

    def __str__(self) -> str:
        lines, width = [], max(map(len, self), default=0)
        for name, (rule, shape, matrices, transposed) in self.items():
            view = "as {} of {}×{}{}".format(*matrices, ", transposed" if transposed else "") if matrices else ""
            lines.append(f"{name:{width}}  {rule:8}  {'×'.join(map(str, shape)):16}  {view}".rstrip())
        return "\n".join(lines)


def build_routing(plan: PartitionPlan) -> Routing:
    routing = Routing()
    for info in plan.param_infos:
        direction, (count, rows, columns) = info.rule.direction, (1, *info.matrix_shape)[-3:]
        matrices = None if direction.elementwise else (count, rows, columns)
        routing[info.name] = Route(direction.name, tuple(info.stored_shape), matrices, info.layout.transposed > 0)
    return routing


def count_state_bytes(plan: PartitionPlan, include_matrix_state: bool) -> int:
    """Return the size of this rank's state. The matrix state is that of the directions that are not elementwise."""
    byte_count = 0
    for info in plan.param_infos:
        if not info.param.requires_grad:
            continue
        weights = to_local(info.param)
        iterate_state = info.rule.init_state(torch.empty(weights.shape, device="meta"), info.hyperparameters)
        copy_count = sum(isinstance(value, Tensor) for value in iterate_state.values()) + needs_master(weights)
        element_count = copy_count * weights.numel()
        if include_matrix_state or info.rule.direction.elementwise:
            for block in info.blocks:
                if plan.ranks.is_owner(block.owner):
                    element_count += sum(map(torch.Size.numel, info.get_state_shapes(block.shape).values()))
        byte_count += element_count * get_state_dtype(weights).itemsize
    return byte_count


def compute_z_decays(plan: PartitionPlan, states: dict[Tensor, ParamState]) -> dict[Tensor, float]:
    """Return the fraction of z that weight decay removed in the last step, for the matrix rule's parameters.

    A parameter is omitted unless its iterate is schedule-free, and decays at z or not at all.
    """
    decays = {}
    for info in plan.param_infos:
        values, step = info.hyperparameters.iterate, states.get(info.param, {}).get("step")
        if info.is_fallback or not step or not isinstance(values, ScheduleFreeHyperparameters):
            continue
        if values.decay_at == "z" or not values.weight_decay:
            warmup_factor = step / max(step, values.warmup_steps) if values.warmup_decay else 1.0
            decays[info.param] = values.lr * values.weight_decay * warmup_factor
    return decays
