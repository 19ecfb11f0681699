"""Builds the optimizer that a config names, and passes it the model in the form that its signature expects."""

import inspect
from typing import Any

import torch
from torch import nn

from optimizers import route
from optimizers.engine.optimizer import MatrixOptimizer
from optimizers.engine.routing import get_no_decay_params
from optimizers.scaling import scale_optimizer
from runner.components import ComponentFactory
from runner.config import Config
from runner.errors import UserError
from runner.train.scaling import WidthScaling

FUSED_OPTIMIZERS = (torch.optim.AdamW, torch.optim.SGD)


def build_optimizer(
    factory: ComponentFactory, config: Config, model: nn.Module, group: Any, scaling: WidthScaling | None = None
) -> torch.optim.Optimizer:
    """`group` is the process group, or None with one rank."""
    no_decay_params = get_no_decay_params(model)
    try:
        if inspect.isclass(factory.target) and issubclass(factory.target, MatrixOptimizer):
            optimizer = factory.build(model, process_group=group, compile=config.compile)
        else:
            fused = {"fused": True} if factory.target in FUSED_OPTIMIZERS else {}
            optimizer = factory.build(_build_params_argument(factory, model, no_decay_params), **fused)
    except (TypeError, ValueError) as error:
        raise UserError(f"optimizer={config.names.optimizer}: {error}") from None
    if not hasattr(optimizer, "param_groups"):
        raise UserError(f"{factory.path} must return one torch.optim.Optimizer")
    if not config.train.decay_gains:
        for param_group in optimizer.param_groups:
            if "weight_decay" in param_group and no_decay_params.issuperset(param_group["params"]):
                param_group["weight_decay"] = 0.0
    if scaling:
        hidden_params = set(map(model.get_parameter, scaling.hidden_names))
        try:
            scale_optimizer(optimizer, scaling.width_ratio, hidden_params)
        except ValueError as error:
            raise UserError(f"scaling.base_width cannot scale optimizer={config.names.optimizer}: {error}") from None
    return optimizer


def _build_params_argument(factory: ComponentFactory, model: nn.Module, no_decay_params: set[nn.Parameter]) -> Any:
    """Return the model, its routed groups or its parameters, according to the name of the target's first argument."""
    name = next(iter(factory.parameters), None)
    if name == "model":
        return model
    if name == "groups":
        return [group for group in map(_drop_frozen_params, route(model)) if group["params"]]
    params = [p for p in model.parameters() if p.requires_grad]
    if "weight_decay" not in factory.parameters:
        return params
    groups = [p for p in params if p not in no_decay_params], [p for p in params if p in no_decay_params]
    return [{"params": group} for group in groups if group]


def _drop_frozen_params(group: dict[str, Any]) -> dict[str, Any]:
    indices = [index for index, p in enumerate(group["params"]) if p.requires_grad]
    return group | {key: [group[key][index] for index in indices] for key in ("params", "param_names")}
