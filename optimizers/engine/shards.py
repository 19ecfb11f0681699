"""Helpers for DTensors that FSDP2's `fully_shard` has sharded along dimension 0. Plain tensors pass through.

A DTensor is detected by its attributes, since importing its class takes a second.
"""

import math
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def validate_placements(param: Any, name: str) -> None:
    if is_sharded(param) and [repr(placement) for placement in param.placements] != ["Shard(dim=0)"]:
        raise ValueError(
            f"{name} is a DTensor with the placements {param.placements}. Only (Shard(dim=0),) is supported,"
            " which fully_shard gives on a mesh of one dimension"
        )


def get_process_group(params: list[Any]) -> Any:
    if any(p.device_mesh != params[0].device_mesh for p in params):
        raise ValueError("the sharded parameters are on different device meshes: use one optimizer for each mesh")
    return params[0].device_mesh.get_group()


def to_local(tensor: Any) -> Tensor:
    """Return this rank's shard, which aliases the tensor's memory."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        return tensor.to_local()


def to_full_tensor(tensor: Any) -> Tensor:
    """Return the unsharded tensor. Every rank must call it."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def get_shard_slice(rank: int, rank_count: int, row_count: int) -> slice:
    """Return the rows that `torch.chunk` gives to `rank`. The last ranks may have none."""
    chunk_size = math.ceil(row_count / rank_count)
    return slice(min(rank * chunk_size, row_count), min((rank + 1) * chunk_size, row_count))


def get_local_shard(tensor: Tensor, param: Any) -> Tensor:
    """Return this rank's part of a full or sharded `tensor`, when it is sharded like `param`."""
    if not is_sharded(param):
        return to_full_tensor(tensor)
    mesh = param.device_mesh
    return (
        to_local(tensor)
        if is_sharded(tensor)
        else tensor[get_shard_slice(mesh.get_local_rank(), mesh.size(), len(tensor))]
    )


def from_local(shard: Tensor, shape: torch.Size, param: Any) -> Tensor:
    """Return the tensor of the global `shape`, sharded like `param`, whose local part is `shard`."""
    if not is_sharded(param):
        return shard
    stride = torch.empty(shape, device="meta").stride()
    return type(param).from_local(shard, param.device_mesh, param.placements, shape=shape, stride=stride)
