"""`scaling.base_width`: finds the tensors that grow with `model.width`, and scales the initial weights and the logits.

The model is compared with a probe, which is the same config built at another width. `optimizers.scaling` has the rule.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from optimizers import route
from optimizers.engine.groups import WIDTH_FACTORS
from optimizers.engine.heads import find_heads
from optimizers.engine.layout import Layout
from optimizers.scaling import LOGIT_MULTIPLIER, set_logit_multiplier
from runner.components import ComponentFactory
from runner.config import Config
from runner.data.base import Data
from runner.data.pytree import to_device
from runner.errors import UserError
from runner.tasks.base import Task

ModelBuilder = Callable[[ComponentFactory], nn.Module]


@dataclass(frozen=True)
class WidthScaling:
    """It holds parameter names, since FSDP replaces the tensors."""

    base_width: int
    width_ratio: float
    hidden_names: list[str]  # the matrices whose fan-in grows with the width
    rescaled_names: list[str]  # those of them whose initial values were divided by √width_ratio
    fixed_widths: dict[str, int]  # the model's keys, such as mlp_width, that do not follow model.width


def scale_model(
    config: Config, model: nn.Module, build_model: ModelBuilder, data: Data, task: Task
) -> WidthScaling | None:
    """Scale the newly built `model` in place. Weights from `init_from` then replace its logit multiplier too."""
    if (base_width := config.scaling.base_width) is None:
        return None
    try:
        width = _get_width(config)
        with torch.random.fork_rng(devices=[]):
            probe, probe_width = _build_probe(config, build_model, width, base_width)
            hidden_names = _find_hidden_names(model, probe)
            head_names = _find_wide_heads(model, probe)
            _validate_heads_are_called(probe, head_names, data, task)
    except UserError as error:
        raise UserError(f"scaling.base_width cannot scale model={config.names.model}: {error}") from None

    width_ratio, rescaled_names = width / base_width, []
    if width_ratio != 1:
        for name in head_names:
            set_logit_multiplier(model.get_submodule(name), 1 / width_ratio)
        for name in () if config.init_from else hidden_names:
            if _has_constant_init(model.get_parameter(name), probe.get_parameter(name), width / probe_width):
                model.get_parameter(name).detach().div_(math.sqrt(width_ratio))
                rescaled_names.append(name)
    base_model = config.with_value("model.width", base_width).model
    fixed_widths = {
        key: value
        for key, value in config.model.items()
        if width_ratio != 1 and key.endswith("_width") and isinstance(value, int) and value == base_model[key]
    }
    return WidthScaling(base_width, width_ratio, hidden_names, rescaled_names, fixed_widths)


def _get_width(config: Config) -> int:
    width = config.model.get("width")
    if not isinstance(width, int | float) or width != int(width):
        raise UserError("its config has no integer key model.width")
    return int(width)


def _build_probe(config: Config, build_model: ModelBuilder, width: int, base_width: int) -> tuple[nn.Module, int]:
    """Return the model at another width, and that width. `base_width` may be invalid with this number of heads."""
    errors = []
    for probe_width in (base_width, width // 2, 2 * width):
        if probe_width not in (0, width):
            try:
                factory = ComponentFactory("model", config.with_value("model.width", probe_width).model)
                return build_model(factory), probe_width
            except (UserError, AssertionError, RuntimeError, ValueError) as error:
                errors.append(f"building it with model.width={probe_width} failed: {error}")
    raise UserError(errors[0])


def _find_hidden_names(model: nn.Module, probe: nn.Module) -> list[str]:
    shapes, probe_shapes = ({name: p.shape for name, p in module.named_parameters()} for module in (model, probe))
    if unmatched_names := shapes.keys() ^ probe_shapes.keys():
        raise UserError(f"whether it has the parameter {min(unmatched_names)} depends on model.width")
    if shapes == probe_shapes:
        raise UserError("no parameter's shape depends on model.width")
    hidden_names = []
    for group in route(model):
        for index, name in enumerate(group["param_names"] if group["matrix"] else ()):
            layout = Layout.from_group(group, index, name)
            if layout.get_matrix_shape(shapes[name])[-1] != layout.get_matrix_shape(probe_shapes[name])[-1]:
                hidden_names.append(name)
    return hidden_names


def _find_wide_heads(model: nn.Module, probe: nn.Module) -> list[str]:
    """Return the names of the heads whose fan-in grows with the width. A head's output size must not grow."""
    heads = set(find_heads(model))
    shapes = {
        name: [max(head.parameters(), key=Tensor.dim).shape for head in (module, probe.get_submodule(name))]
        for name, module in model.named_modules()
        if module in heads
    }
    if not shapes or any(shape[0] != probe_shape[0] for shape, probe_shape in shapes.values()):
        raise UserError("no layer was found that computes its logits. Compute them with an nn.Linear named head")
    return [name for name, (shape, probe_shape) in shapes.items() if shape != probe_shape]


def _validate_heads_are_called(probe: nn.Module, head_names: list[str], data: Data, task: Task) -> None:
    """The logit multiplier is a forward hook, so it has no effect on a model that only reads its head's weight."""
    if not head_names:
        return
    calls: list[Any] = []
    for name in head_names:
        probe.get_submodule(name).register_forward_pre_hook(lambda head, inputs: calls.extend(inputs))
    weight = next(probe.parameters())
    task.loss(probe, to_device(data.train_batch(0, 1, 2, range(2)), weight.device, weight.dtype))
    if not calls:
        raise UserError(f"its loss does not call the layer {head_names[0]}, so the logits cannot be scaled")


@torch.no_grad()
def _has_constant_init(weight: Tensor, probe_weight: Tensor, size_ratio: float) -> bool:
    """Return True if the initial RMS is closer to constant in the width, as with std=0.02, than to 1/√width."""
    rms, probe_rms = (tensor.square().mean().sqrt().item() for tensor in (weight, probe_weight))
    return min(rms, probe_rms) > 0 and math.log(rms / probe_rms, size_ratio) > -0.25


def describe_scaling(
    scaling: WidthScaling | None,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    format_names: Callable[[list[str], set[str]], str],
) -> Iterator[tuple[str, str]]:
    """Yield the header's fields: a line for each factor, followed by the tensors that it applies to."""
    if scaling is not None:
        yield "scaling", f"{scaling.width_ratio:g} × base width {scaling.base_width}"
        for key, value in scaling.fixed_widths.items():
            yield "  warning", f"model.{key} does not follow model.width: tune at the base width with {key}={value} too"
        param_names = {p: name for name, p in model.named_parameters()}
        names_by_factors: dict[str, list[str]] = {}
        for group in optimizer.param_groups:
            factors = group.get(WIDTH_FACTORS, {"lr": 1, "weight_decay": 1})
            text = ", ".join(f"{key} × {factor:.3g}" for key, factor in factors.items() if key in group)
            names_by_factors.setdefault(text, []).extend(param_names[p] for p in group["params"] if p in param_names)
        if scaling.rescaled_names:
            names_by_factors[f"initial values × {scaling.width_ratio**-0.5:.3g}"] = scaling.rescaled_names
        for text, names in names_by_factors.items():
            yield "  factors", text
            yield "", format_names(names, set(param_names.values()))
    for name, module in model.named_modules():
        if hasattr(module, LOGIT_MULTIPLIER):
            yield "  logits", f"× {float(getattr(module, LOGIT_MULTIPLIER)):.3g}, at the input of {name}"
