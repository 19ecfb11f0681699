"""Which of a module's tensors get the matrix rule, and how each is stored."""

import re
import weakref
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from itertools import groupby
from typing import Any, Literal

import torch
from torch import nn
from torch.utils.weak import WeakTensorKeyDictionary

from optimizers.engine.heads import find_heads
from optimizers.engine.hyperparameters import validate_value
from optimizers.engine.layout import LAYOUT_DEFAULTS, MAX_KERNEL_SIZE, Layout, is_matrix
from optimizers.engine.modules import (
    EMBEDDINGS,
    NamedParameter,
    get_modules_on_path,
    is_instance_named,
    list_named_parameters,
)
from optimizers.numerics.torch_private import unwrap_compiled

NO_DECAY_NAME = re.compile(r"(?<![a-z])(bias|gain|gamma|scale)(?![a-z])")
EMBEDDING_TABLE_NAME = re.compile(
    r"embed|(?<![a-z])(pos|posemb|position[a-z]*|embs?|tokens?|cls|wpe|wte|table|bias|latents|codebook|a_log)(?![a-z])"
    r"|^b\d*$"
)
# For a stack of experts with no flag: the attributes that give its input's width, and those that give the model's.
INPUT_WIDTHS = ("in_features", "input_size", "in_dim", "input_dim")
MODEL_WIDTHS = ("d_model", "embed_dim", "n_embd", "dim", "hidden_size")  # last, as it may be the inner width
OUTPUT_PROJECTION_NAME = re.compile(r"down|out|wo$|c_proj|2$")


# Groups are saved with an optimizer's state, so they cannot hold the module that they came from.
_ROUTED_MODULES = WeakTensorKeyDictionary()


def find_routed_module(param: torch.Tensor) -> nn.Module | None:
    """Return the module with which `route` last saw `param`, if it still exists."""
    reference = _ROUTED_MODULES.get(param)
    return reference() if reference else None


def route(
    model: nn.Module,
    *,
    fallback: Sequence[str] = (),
    transposed: Sequence[str] = (),
    split: Mapping[str, int] | None = None,
    routing: str = "hidden",
) -> list[dict[str, Any]]:
    """Return a module's parameters in groups, for any optimizer. Norm weights and biases get separate groups.

    A group has "params" and "param_names". "matrix" is True for hidden weights, and False for embedding tables,
    heads, norm weights and biases. "stacked", "transposed" and "split" describe its tensors' layout.

    Args:
        fallback: names or globs of more tensors or submodules that are not hidden weights. "!name" excludes one.
        transposed: the same, of more weights whose inputs come before their outputs.
        split: for such names, the number of equal matrices that each holds, as 3 for a fused query, key and value.
        routing: "all" counts every tensor as a matrix.
    """
    validate_routing(routing)
    model = unwrap_compiled(model)
    _ROUTED_MODULES.update((p, weakref.ref(model)) for p in model.parameters())
    tensors, no_decay_params = list_named_parameters(model), get_no_decay_params(model)
    tables = {tensor.param for tensor in tensors if _is_embedding_table(tensor)}
    matrices = set(model.parameters())
    if routing == "hidden":
        heads = {p for head in find_heads(model) for p in head.parameters()}
        matrices = set(filter(is_matrix, matrices)) - tables - no_decay_params - heads
    for p, is_selected in _match_parameters(model, "fallback", fallback):
        matrices = matrices - {p} if is_selected else matrices | set(filter(is_matrix, [p]))

    weights = matrices - tables - no_decay_params
    layouts = {tensor.param: _infer_layout(tensor, model) for tensor in reversed(tensors) if tensor.param in weights}
    transposed_overrides = dict(_match_parameters(model, "transposed", transposed))
    split_counts = {p: n for name, n in (split or {}).items() for p, _ in _match_parameters(model, "split", [name])}
    members: dict[tuple[Any, ...], dict[str, nn.Parameter]] = {}
    for name, p in model.named_parameters():
        layout = Layout()
        if p in matrices and is_matrix(p):
            inferred = layouts.get(p, layout)
            is_transposed = transposed_overrides.get(p, inferred.transposed)
            layout = Layout(
                inferred.stacked, max(inferred.transposed, 1) if is_transposed else 0, split_counts.get(p, 1)
            )
        key = p not in matrices, p in no_decay_params, layout.stacked, layout.transposed, layout.split
        members.setdefault(key, {})[name] = p
    return [
        {
            "params": list(params.values()),
            "param_names": list(params),
            "matrix": not is_fallback,
            "stacked": stacked,
            "transposed": transposed_groups if transposed_groups > 1 else bool(transposed_groups),
            "split": split_count,
        }
        for (is_fallback, _, stacked, transposed_groups, split_count), params in sorted(members.items())
    ]


def validate_routing(routing: str) -> None:
    validate_value("routing", routing, Literal["hidden", "all"])


def merge_groups_by_role(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    """Merge the groups from `route` that differ only in layout, so that a scheduler sees at most four."""
    no_decay_params, merged = get_no_decay_params(model), []
    for (matrix, _), role_groups in groupby(
        groups, lambda group: (group["matrix"], group["params"][0] in no_decay_params)
    ):
        group_by_param = {p: group for group in role_groups for p in group["params"]}
        members = [(name, p) for name, p in model.named_parameters() if p in group_by_param]
        lists = {key: [group_by_param[p][key] for _, p in members] for key in LAYOUT_DEFAULTS}
        layouts = {key: values if len(set(values)) > 1 else values[0] for key, values in lists.items()}
        merged.append({"params": members, "matrix": matrix} | layouts)
    return merged


def get_no_decay_params(model: nn.Module) -> set[nn.Parameter]:
    """Return the biases and the normalization layers' weights, which may have several dimensions."""
    return {
        p
        for p, name, module, _ in list_named_parameters(model)
        if p.ndim <= 1
        or is_instance_named(module, r".*(Layer|RMS)Norm")
        or (NO_DECAY_NAME.search(name) and (not is_matrix(p) or name.endswith("proj_bias")))
    }


def _is_embedding_table(tensor: NamedParameter) -> bool:
    """Outside an embedding, a table is detected by its name, or by a first dimension that broadcasts over the batch."""
    p, name, module, _ = tensor
    broadcasts = p.shape[:1] == (1,) and not name.startswith("weight")
    return is_instance_named(module, EMBEDDINGS) or bool(EMBEDDING_TABLE_NAME.search(name)) or broadcasts


def _infer_layout(tensor: NamedParameter, model: nn.Module) -> Layout:
    p, _, module, _ = tensor
    if is_instance_named(module, r"ConvTranspose\dd"):
        return Layout(transposed=getattr(module, "groups", 1))
    if is_instance_named(module, "Conv1D") and p.ndim == 2:  # transformers' Linear for GPT-2
        return Layout(transposed=1)
    is_stack = p.ndim == 3 or (p.ndim > 3 and min(p.shape[-2:]) > MAX_KERNEL_SIZE)
    is_convolution = is_instance_named(module, r".*Conv.*") or hasattr(module, "kernel_size")
    if not is_stack or min(p.shape[-2:]) == 1 or is_convolution or is_instance_named(module, "Bilinear"):
        return Layout()
    if p.shape[0] >= 16 and p.shape[0] >= p.shape[1] > p.shape[2] and p.shape[2] < 10:  # a bare kernel for F.conv1d
        return Layout()
    width = _find_model_width(tensor.path, model)
    if p.shape[0] == width not in p.shape[1:]:  # width × heads × head width, as in XLNet: one matrix
        return Layout()
    return Layout(stacked=True, transposed=int(_has_inputs_first(module, width)))


def _find_model_width(path: str, model: nn.Module) -> int | None:
    """Return the width that the module at `path` declares, or else its nearest ancestor."""
    ancestors = reversed(get_modules_on_path(model, path))
    return _find_size_attribute(
        [holder for module in ancestors for holder in (module, getattr(module, "config", None))], MODEL_WIDTHS
    )


def _has_inputs_first(module: nn.Module, width: int | None) -> bool:
    """Return True if the module's stacks are E × in × out, according to its flag or else to a non-square stack."""
    if isinstance(flag := getattr(module, "is_transposed", None), bool):
        return flag
    inputs = _find_size_attribute([module], INPUT_WIDTHS)
    for name, p in module.named_parameters(recurse=False):
        if p.ndim > 2 and p.shape[-2] != p.shape[-1] and (inputs or width) in p.shape[-2:] and "bias" not in name:
            is_output = not inputs and bool(OUTPUT_PROJECTION_NAME.search(name))
            return p.shape[-1 if is_output else -2] == (inputs or width)
    return False


def _find_size_attribute(objects: list[Any], names: Sequence[str]) -> int | None:
    values = (getattr(holder, name, None) for holder in objects for name in names)
    return next((value for value in values if isinstance(value, int) and value > 1), None)


def _match_parameters(model: nn.Module, argument: str, patterns: Sequence[str]) -> list[tuple[nn.Parameter, bool]]:
    """Return the parameters that each pattern matches, in order, each with False if the pattern starts with "!"."""
    selections = []
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        glob = pattern.removeprefix("!")
        names = model.named_parameters(remove_duplicate=False)
        matches = [p for name, p in names if fnmatchcase(name, glob) or fnmatchcase(name, f"{glob}.*")]
        if not matches:
            raise ValueError(f"{argument} names {glob!r}, but the model has no such parameter or module")
        selections += [(p, glob == pattern) for p in matches]
    return selections
