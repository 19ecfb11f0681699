"""Every use of torch's private API. torch 2.11 has no public equivalents."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import cache, wraps
from typing import Any

import torch
from torch import Tensor, nn

# One kernel for a list of tensors.
foreach_add_ = torch._foreach_add_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul = torch._foreach_mul
foreach_sub = torch._foreach_sub
fused_adamw_ = torch._fused_adamw_
foreach_norm = torch._foreach_norm

BatchNorm = nn.modules.batchnorm._BatchNorm


def has_onednn_bfloat16() -> bool:
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def set_recompile_limit(limit: int) -> AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=limit, accumulated_recompile_limit=limit)


def mark_length_dynamic(tensor: Tensor) -> None:
    """Let one compiled graph serve every size of the first dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, 0)


def cache_as_constant[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`functools.cache` with `torch.compiler.assume_constant_result`, which would import torch._dynamo."""
    cached: Any = cache(function)

    @wraps(function)
    def get_result(*args: P.args, **kwargs: P.kwargs) -> R:
        return cached(*args, **kwargs)

    get_result._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return get_result


def disable_compile[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """`torch.compiler.disable`, except that torch._dynamo is imported at the first call and not at decoration."""
    return torch._disable_dynamo(function)


def list_modules_and_parameters(model: nn.Module) -> tuple[list[nn.Module], list[Tensor]]:
    """`model.modules()` and `model.parameters()` without building their names, which is too slow for every step."""
    modules, visited = [model], {model}
    for module in modules:
        for child in module._modules.values():
            if child is not None and child not in visited:
                visited.add(child)
                modules.append(child)
    return modules, [p for module in modules for _, p in module._parameters.items() if p is not None]


def unwrap_compiled(model: nn.Module) -> nn.Module:
    """Return the module inside torch.compile's wrapper, which would prefix every parameter name."""
    return getattr(model, "_orig_mod", model)


def list_fully_sharded_modules() -> list[Any]:
    """Return every live module that `fully_shard` was applied to. A parameter has no reference to its module."""
    registry = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
    return [module for module in list(registry) if hasattr(module, "reshard")]
