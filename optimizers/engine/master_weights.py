"""float32 master weights for bfloat16 parameters, whose 8 significant bits would round small updates away.

The update rules read and write `state["master"]`, and the parameter holds its rounded value.
"""

import torch
from torch import Tensor

from optimizers.engine.rule import ParamState
from optimizers.engine.shards import to_local

WEIGHT_DTYPES = (torch.bfloat16, torch.float32, torch.float64)


def validate_dtype(param: Tensor) -> None:
    if param.dtype in WEIGHT_DTYPES:
        return
    message = f"parameters must be bfloat16, float32 or float64, not {param.dtype}"
    if param.is_complex():
        message += ": complex weights are not supported. Store them as real tensors, with torch.view_as_real"
    elif param.dtype == torch.float16:
        message += ": float16 gradients underflow, and GradScaler cannot unscale them."
        message += " Call model.bfloat16(), or model.float() and use torch.autocast"
    raise ValueError(message)


def needs_master(weights: Tensor) -> bool:
    return weights.dtype == torch.bfloat16


def get_state_dtype(weights: Tensor) -> torch.dtype:
    return torch.float64 if weights.dtype == torch.float64 else torch.float32


def copy_to_state_dtype(tensor: Tensor, weights: Tensor) -> Tensor:
    """Return a contiguous copy of `tensor` with the device and dtype of the state of `weights`."""
    return tensor.detach().to(
        weights.device, get_state_dtype(weights), copy=True, memory_format=torch.contiguous_format
    )


def ensure_master(param: Tensor, state: ParamState) -> Tensor:
    """Return the master of this rank's shard of the bfloat16 `param`, which is created if `state` has none."""
    if state.get("master") is None:
        state["master"] = copy_to_state_dtype(to_local(param), param)
    return state["master"]


def sync_masters(weights: list[Tensor], masters: list[Tensor]) -> None:
    """Copy into each master the elements of its weights that were loaded or edited.

    Elements are compared on the device, because a write through `.data` leaves the version counter unchanged.
    """
    for rounded, master in zip(weights, masters, strict=True):
        # Compare the bits, because compiled code skips a cast to bfloat16 whose result is not stored.
        is_unchanged = master.to(rounded.dtype).view(torch.int16) == rounded.view(torch.int16)
        torch.where(is_unchanged, master, rounded, out=master)
