"""Upgrades a state that release 0.1.0 saved to format 2. It keeps the routing that it was saved with."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from optimizers.engine.factors import NO_PROXY, SIDES
from optimizers.engine.groups import normalize_group
from optimizers.engine.layout import Layout, is_matrix
from optimizers.engine.rule import ParamGroup, ParamState
from optimizers.engine.state_dict import ELEMENTWISE_KEY, map_tensors

EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
NORMS = (nn.LayerNorm, nn.RMSNorm)  # their weights may have several dimensions
NO_DECAY_NAME = re.compile(r"(?<![a-z])(bias|gain|gamma|scale)(?![a-z])")
EMBEDDING_TABLE_NAME = re.compile(
    r"embed|(?<![a-z])(pos|posemb|position[a-z]*|embs?|tokens?|cls|wpe|wte|table|bias)(?![a-z])"
)


def upgrade_state_dict(
    saved: dict[str, Any], groups: list[ParamGroup], model: nn.Module | None, fallback: Any, routing: Any
) -> dict[str, Any]:
    """`groups` are the optimizer's groups. If it was given a module, `fallback` and `routing` are its arguments."""
    names = {p: name for group in groups for p, name in zip(group["params"], group["param_names"], strict=True)}
    order = [group["params"] for group in groups]
    if model is not None:
        model_params = set(model.parameters())
        added_groups = [params for params in order if model_params.isdisjoint(params)]
        order = _route_format1(model, fallback, routing) + added_groups
    if [len(params) for params in order] != (sizes := [len(group["params"]) for group in saved["param_groups"]]):
        raise ValueError(
            f"this state does not fit: its groups have {sizes} tensors. It has format 1, which holds no names, so"
            " make the optimizer from the same module or groups, and with the same `fallback`, as when it was saved"
        )
    upgraded_groups, states = [], {}
    for group, params in zip(saved["param_groups"], order, strict=True):
        added = {"stacked": False, "transposed": False, "split": 1, "maximize": False, "format": 2, "frozen": ""}
        upgraded_groups.append({"param_names": [names.get(p, "") for p in params]} | group | added)
        normalize_group(upgraded_groups[-1])
        for key, p in zip(group["params"], params, strict=True):
            if "step" in saved["state"].get(key, {}):
                states[key] = _upgrade_param_state(saved["state"][key], p)
    return saved | {"state": states, "param_groups": upgraded_groups}


def _upgrade_param_state(saved: ParamState, param: Tensor) -> ParamState:
    state = map_tensors(saved, Tensor.detach)
    if "beta1" in state:
        state["interpolation"] = state.pop("beta1")
    blocks = [block for _, block in sorted(state.get("tiles", {}).items())]
    if blocks and "second_moment" in blocks[0] and "left_basis" not in blocks[0]:  # Adam's, in strips of rows
        tensors = {name: torch.cat([block[name] for block in blocks]) for name in blocks[0]}
        has_param_shape = tensors["second_moment"].shape == Layout().get_matrix_shape(param.shape)
        if has_param_shape:
            tensors = {name: tensor.view(param.shape) for name, tensor in tensors.items()}
        return state | {"tiles": {ELEMENTWISE_KEY: tensors}}
    for host_state in (block[side] for block in blocks for side in SIDES if side in block):
        host_state["proxy"] = NO_PROXY if host_state["proxy"] is None else host_state["proxy"]
    return state | {"tiles": {str(index): block for index, block in state.get("tiles", {}).items()}}


def _route_format1(model: nn.Module, fallback: Sequence[str], routing: str) -> list[list[nn.Parameter]]:
    """Format 1's routing, which must never change: its states hold no names, and this gives their order."""
    matrices = set(model.parameters()) if routing == "all" else _find_hidden_weights(model)
    for pattern in [fallback] if isinstance(fallback, str) else fallback:
        matches = _match_parameters(model, pattern.removeprefix("!"))
        matrices = matrices | set(filter(is_matrix, matches)) if pattern.startswith("!") else matrices - matches
    no_decay_params = _find_no_decay_params(model)
    groups = [
        [p for p in model.parameters() if (p in matrices, p in no_decay_params) == (matrix, is_no_decay)]
        for matrix in (True, False)
        for is_no_decay in (False, True)
    ]
    return [params for params in groups if params]


def _find_no_decay_params(model: nn.Module) -> set[nn.Parameter]:
    return {
        p
        for module, name, p in _iter_named_parameters(model)
        if p.ndim <= 1 or isinstance(module, NORMS) or (NO_DECAY_NAME.search(name) and not is_matrix(p))
    }


def _find_hidden_weights(model: nn.Module) -> set[nn.Parameter]:
    embeddings = {p for module in model.modules() if isinstance(module, EMBEDDINGS) for p in module.parameters()}
    linears = [set(module.parameters()) for module in model.modules() if isinstance(module, nn.Linear)]
    heads = [linear for linear in linears if linear & embeddings] or linears[-1:]
    # A bare table is detected by its name, or by a first dimension that broadcasts over the batch.
    tables = {
        p
        for _, name, p in _iter_named_parameters(model)
        if EMBEDDING_TABLE_NAME.search(name) or (p.shape[:1] == (1,) and name != "weight")
    }
    matrices = set(filter(is_matrix, model.parameters()))
    return matrices.difference(embeddings, tables, _find_no_decay_params(model), *heads)


def _iter_named_parameters(model: nn.Module) -> Iterator[tuple[nn.Module, str, nn.Parameter]]:
    """Each parameter with its module and its lower-case name, which in a list or dict includes the container's."""
    for path, module in model.named_modules():
        prefix = path.rpartition(".")[2] if isinstance(module, nn.ParameterList | nn.ParameterDict) else ""
        for name, p in module.named_parameters(prefix, recurse=False):
            yield module, name.lower(), p


def _match_parameters(model: nn.Module, pattern: str) -> set[nn.Parameter]:
    names = model.named_parameters(remove_duplicate=False)
    return {p for name, p in names if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")}
