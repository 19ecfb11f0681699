"""Transfers hyperparameters from a narrow model to a wide one. With m = width / base width:

    hidden matrices whose fan-in grows with the width     lr × m^(−exponent), weight_decay × m^exponent
    all other tensors                                     unchanged
    logits                                                × 1/m

The exponent is the `width_exponent` of the direction or of the optimizer's class. docs/scaling.md has the evidence.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.engine.groups import PENDING_WIDTH_RATIO, PER_PARAM_DEFAULTS, WIDTH_FACTORS, apply_width_ratio
from optimizers.engine.heads import find_heads
from optimizers.engine.hyperparameters import PositiveFloat, is_number, validate_value
from optimizers.engine.optimizer import MatrixOptimizer
from optimizers.engine.routing import find_routed_module, route
from optimizers.engine.rule import ParamGroup

LOGIT_MULTIPLIER = "width_logit_multiplier"  # the name of a head's buffer


def scale_to_width(
    groups: Iterable[ParamGroup],
    optimizer_class: type[torch.optim.Optimizer],
    *,
    width_ratio: float,
    lr: float,
    weight_decay: float,
    fallback_lr: float | None = None,
    input_layers: Sequence[str] = (),
) -> list[ParamGroup]:
    """Return copies of `groups` with the "lr" and "weight_decay" for a model `width_ratio` times as wide as the base.

    The logits must also be divided by `width_ratio`, as `scale_logits` does. Give the optimizer any other
    hyperparameter at its base-width value: it scales those that need it, such as FOAM's absolute damping.

    Args:
        groups: the result of `route` for the wide model. A group's own "lr" or "weight_decay" takes precedence.
        optimizer_class: the optimizer that will receive the groups.
        lr, weight_decay, fallback_lr: the values at the base width. The groups override the optimizer's arguments.
        input_layers: names or globs of matrices whose fan-in does not grow with the width, such as a patch embedding.

    Example:
        >>> from optimizers import SFAdamW
        >>> model = nn.Sequential(nn.Embedding(10, 64), nn.Linear(64, 64, bias=False), nn.Linear(64, 10, bias=False))
        >>> groups = scale_to_width(route(model), SFAdamW, width_ratio=4, lr=0.01, weight_decay=0.1)
        >>> [(group["param_names"], group["lr"], group["weight_decay"]) for group in groups]
        [(['1.weight'], 0.0025, 0.4), (['0.weight', '2.weight'], 0.01, 0.1)]
    """
    validate_value("width_ratio", width_ratio, PositiveFloat)
    groups = list(groups)
    if not all(isinstance(group, dict) and {"matrix", "param_names"} <= group.keys() for group in groups):
        raise ValueError('each group needs the keys "matrix" and "param_names": pass the result of route(model)')
    matrices = {
        name: param
        for group in groups
        for name, param in zip(group["param_names"], group["params"], strict=True)
        if group["matrix"]
    }
    hidden_params = set(matrices.values())
    if all(group["matrix"] for group in groups) and matrices and (model := find_routed_module(groups[0]["params"][0])):
        # routing="all" also marks embeddings, heads and vectors as matrices.
        hidden_params &= {param for group in route(model) if group["matrix"] for param in group["params"]}
    for glob in [input_layers] if isinstance(input_layers, str) else input_layers:
        matches = {p for name, p in matrices.items() if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")}
        if not matches:
            raise ValueError(f"input_layers names {glob!r}, but the groups have no such matrix")
        hidden_params -= matches
    base_groups = [
        {"lr": lr if group["matrix"] or fallback_lr is None else fallback_lr, "weight_decay": weight_decay} | group
        for group in groups
    ]
    return _scale_groups(base_groups, optimizer_class, width_ratio, hidden_params)


def scale_optimizer(optimizer: torch.optim.Optimizer, width_ratio: float, hidden_params: Container[Tensor]) -> None:
    """Scale the groups of an optimizer that has taken no step."""
    groups = _scale_groups(optimizer.param_groups, type(optimizer), width_ratio, hidden_params)
    if isinstance(optimizer, MatrixOptimizer):
        for group in groups:
            apply_width_ratio(group, optimizer.matrix_rule.direction)
    optimizer.param_groups[:] = groups  # in place, since a wrapper may share the list with its inner optimizer


def _scale_groups(
    groups: list[ParamGroup], optimizer_class: type, width_ratio: float, hidden_params: Container[Tensor]
) -> list[ParamGroup]:
    """Move the `hidden_params` of each group to a scaled group before it. At `width_ratio` 1, return `groups`."""
    _get_width_exponent(optimizer_class, is_matrix_rule=True)  # the logit multiplier also requires a known update size
    scaled_groups = []
    for group in groups:
        if WIDTH_FACTORS in group:
            raise ValueError("these parameter groups have already been scaled to a width")
        is_hidden = [param in hidden_params for param in group["params"]]
        if any(is_hidden):
            is_matrix_rule = group.get("matrix", True)
            exponent = _get_width_exponent(optimizer_class, is_matrix_rule)
            factors = {"lr": width_ratio**-exponent, "weight_decay": width_ratio**exponent}
            values = {name: group[name] * factor for name, factor in factors.items() if name in group}
            if is_matrix_rule and issubclass(optimizer_class, MatrixOptimizer):
                values[PENDING_WIDTH_RATIO] = width_ratio
            scaled_groups.append(_select_params(group, is_hidden) | values | {WIDTH_FACTORS: factors})
        if not all(is_hidden):
            scaled_groups.append(_select_params(group, [not flag for flag in is_hidden]))
    return groups if width_ratio == 1 else scaled_groups


def get_lr_factor(group: ParamGroup) -> float:
    """Return the factor by which the width rule multiplied the group's learning rate."""
    return group.get(WIDTH_FACTORS, {}).get("lr", 1.0)


def _select_params(group: ParamGroup, mask: list[bool]) -> ParamGroup:
    keys = [key for key in ("params", *PER_PARAM_DEFAULTS) if isinstance(group.get(key), list)]
    return group | {key: [value for value, flag in zip(group[key], mask, strict=True) if flag] for key in keys}


def _get_width_exponent(optimizer_class: type, is_matrix_rule: bool) -> float:
    owner = optimizer_class
    if issubclass(optimizer_class, MatrixOptimizer):
        owner = type((optimizer_class.matrix_rule if is_matrix_rule else optimizer_class.fallback_rule).direction)
    exponent: Any = getattr(owner, "width_exponent", 1.0 if issubclass(owner, torch.optim.AdamW) else None)
    if not is_number(exponent):
        raise ValueError(
            f"{optimizer_class.__name__} has no width rule: {owner.__name__} declares no numeric width_exponent."
            " That class attribute is the e for which the best lr is proportional to width^(−e), as 1 for Adam"
        )
    return exponent


def scale_logits(model: nn.Module, width_ratio: float) -> None:
    """Divide the input of each of the model's heads by `width_ratio`, so that a bias or a tied embedding is unaffected.

    The factor is a buffer of the head, so `state_dict()` includes it. At `width_ratio` 1 the model is unchanged.
    """
    validate_value("width_ratio", width_ratio, PositiveFloat)
    if not (heads := find_heads(model)):
        raise ValueError(f"{type(model).__name__} has no head layer: divide its logits by width_ratio in forward")
    if width_ratio != 1:
        for head in heads:
            set_logit_multiplier(head, 1 / width_ratio)


def set_logit_multiplier(head: nn.Module, multiplier: float) -> None:
    if not hasattr(head, LOGIT_MULTIPLIER):
        head.register_forward_pre_hook(_multiply_input)
    head.register_buffer(LOGIT_MULTIPLIER, next(head.parameters()).new_full((), multiplier))


def add_saved_multipliers(model: nn.Module, state: Mapping[str, Any], prefix: str = "", *_: Any) -> None:
    """Give `model` the logit multipliers that `state` holds. The signature is that of a `load_state_dict` pre-hook."""
    for path, module in model.named_modules(prefix=prefix.removesuffix(".")):
        if (key := f"{path}.{LOGIT_MULTIPLIER}") in state and not hasattr(module, LOGIT_MULTIPLIER):
            set_logit_multiplier(module, float(state[key]))


def _multiply_input(head: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0] * getattr(head, LOGIT_MULTIPLIER), *inputs[1:]
