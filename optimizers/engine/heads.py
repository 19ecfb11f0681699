"""A model's heads: the layers whose output leaves it as logits or predictions. There may be none, or several.

The model is never run. Heads are found from its getter methods, then by name, and then by position and width.
"""

import re
from contextlib import suppress
from typing import NamedTuple

from torch import nn

from optimizers.engine.modules import EMBEDDINGS, get_modules_on_path, is_instance_named, list_named_parameters

HEAD_GETTERS = ("get_output_embeddings", "get_classifier")  # transformers' and timm's
HEAD_NAME = re.compile(
    r"(?!conv_head|pre_|.*(attn|attention|pool))(.*_)?"
    r"(heads?|classifier|cls|logits?|auxlogits|aux|scores?|pred|predictions?|predictor|qa_outputs|policy|actor|critic)(_.*|\d*)"
)
LAYERS = r"Linear|Conv1D|Conv(Transpose)?\dd"
CONTAINERS = "Sequential|ModuleList|ModuleDict"


class Layer(NamedTuple):
    path: str
    module: nn.Module
    input_size: int
    output_size: int
    is_convolution: bool


def find_heads(model: nn.Module) -> list[nn.Module]:
    layers = _list_layers(model)
    embeddings = {p for module in model.modules() if is_instance_named(module, EMBEDDINGS) for p in module.parameters()}
    heads = [layer for layer in layers if not embeddings.isdisjoint(layer.module.parameters())]

    head_modules = [head_module for module in model.modules() for head_module in _get_declared_heads(module)]
    head_modules += _find_heads_by_name(model)
    for head_module in head_modules:
        submodules = set(head_module.modules())
        heads += _find_terminal_layers([layer for layer in layers if layer.module in submodules])

    if type(model).__module__.partition(".")[0] not in ("transformers", "timm"):  # their models name every head
        heads += _find_heads_by_position(model, layers, heads)
    return [layer.module for layer in heads]


def _list_layers(model: nn.Module) -> list[Layer]:
    """The linear and convolutional layers, in the order in which they were registered."""
    layers = {}
    for p, name, module, path in list_named_parameters(model):
        if name.startswith("weight") and p.ndim > 1 and is_instance_named(module, LAYERS):
            output_size, input_size = p.shape[0], p.shape[1] * getattr(module, "groups", 1)
            if is_instance_named(module, r"Conv1D|ConvTranspose\dd"):
                output_size, input_size = input_size, output_size
            layers[path] = Layer(path, module, input_size, output_size, p.ndim > 2)
    return list(layers.values())


def _get_declared_heads(module: nn.Module) -> list[nn.Module]:
    heads: list[object] = []
    for getter_name in HEAD_GETTERS:
        with suppress(AttributeError, NotImplementedError):
            result = getattr(module, getter_name)()
            heads += result if isinstance(result, tuple | list) else [result]
    return [result for result in heads if isinstance(result, nn.Module)]


def _find_heads_by_name(module: nn.Module) -> list[nn.Module]:
    """Return the outermost submodules that match `HEAD_NAME`. Skips repeated blocks, which have attention heads."""
    heads = []
    for name, child in module.named_children():
        if HEAD_NAME.fullmatch(name.lower()):
            heads.append(child)
        elif not (_is_repeated_block(module, name, child) or is_instance_named(child, ".*Attention")):
            heads += _find_heads_by_name(child)
    return heads


def _is_repeated_block(parent: nn.Module, name: str, child: nn.Module) -> bool:
    if len(_list_layers(child)) < 2:  # a layer, perhaps in a wrapper
        return False
    if is_instance_named(parent, "ModuleList") and not is_instance_named(child, CONTAINERS):
        return True  # even if the list has only one block

    def get_signature(name: str, module: nn.Module) -> object:
        shapes = [p.shape for p in module.parameters()] if is_instance_named(module, CONTAINERS) else None
        return re.sub(r"\d+", "", name), getattr(module, "original_name", type(module).__name__), shapes

    return [get_signature(*sibling) for sibling in parent.named_children()].count(get_signature(name, child)) > 1


def _can_feed(layer: Layer, other: Layer) -> bool:
    is_flattened = layer.is_convolution and not other.is_convolution
    return other.input_size % layer.output_size == 0 if is_flattened else other.input_size == layer.output_size


def _find_terminal_layers(layers: list[Layer]) -> list[Layer]:
    """Return the layers whose output size fits the input of no later layer."""
    return [
        layer for index, layer in enumerate(layers) if not any(_can_feed(layer, later) for later in layers[index + 1 :])
    ]


def _find_heads_by_position(model: nn.Module, layers: list[Layer], known_heads: list[Layer]) -> list[Layer]:
    """Return the last layer, and the last layers of parallel branches on the same input, such as policy and value."""

    def is_unused(layer: Layer) -> bool:
        return not any(_can_feed(layer, other) for other in [*layers[1:], *known_heads] if other is not layer)

    if not layers or not _can_be_head(model, layers[-1]) or (known_heads and not is_unused(layers[-1])):
        return []
    # In a Sequential each layer feeds the next, so branches fork at the innermost ancestor that is not a Sequential.
    ancestors = get_modules_on_path(model, layers[-1].path)[:-1]
    forks = [module for module in ancestors if not is_instance_named(module, "Sequential")]
    branches = [
        [layer for layer in layers if layer.module in set(child.modules())]
        for fork in forks[-1:]
        for child in fork.children()
    ]
    *previous_branches, last = [branch for branch in branches if branch] or [layers[-1:]]
    heads = [layers[-1]]
    for branch in reversed(previous_branches):
        end, is_fused = branch[-1], branch[-1].output_size % branch[0].input_size == 0  # a fused QKV
        if branch[0].input_size != last[0].input_size or is_fused or not is_unused(end) or not _can_be_head(model, end):
            break
        heads.append(end)
    return heads


def _can_be_head(model: nn.Module, layer: Layer) -> bool:
    parent = module = model
    for name in filter(None, layer.path.split(".")):
        parent, module = module, getattr(module, name)
        if _is_repeated_block(parent, name, module) or is_instance_named(parent, ".*Attention") or "pooler" in name:
            return False
    if layer.is_convolution and (parent is not model or is_instance_named(parent, "Sequential")):
        # A later normalization or activation layer marks the end of a backbone.
        siblings = list(parent.children())
        later_siblings = siblings[siblings.index(module) + 1 :]
        return not any(is_instance_named(sibling, r".*Norm.*|.*LU\d?|Hardswish") for sibling in later_siblings)
    return True
