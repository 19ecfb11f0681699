"""Support for `parallel=fsdp`, under which each rank holds a slice of the rows of every parameter."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import init_device_mesh

from optimizers.engine import shards
from runner.data.pytree import map_tensors
from runner.errors import UserError
from runner.system.ranks import World
from runner.train.objective import Objective


def shard_objective(objective: Objective, device: torch.device, world: World) -> None:
    """Shard each block that has no tied parameter, moving it to `device`, and then the remaining parameters."""
    from torch.distributed import fsdp  # a top-level import would cost every run a second on Python 3.12

    world.wait_for_all_ranks()  # another node may still be preparing its data
    mesh = init_device_mesh(device.type, (world.size,))
    use_counts = Counter(p for _, p in objective.named_parameters(remove_duplicate=False))
    blocks = [block for block in _iter_blocks(objective.model) if all(use_counts[p] == 1 for p in block.parameters())]
    try:
        for module in [*blocks, objective]:
            fsdp.fully_shard(module, mesh=mesh, reshard_after_forward=True)
    except (ValueError, NotImplementedError) as error:
        raise UserError(f"parallel=fsdp cannot shard this model: {error}") from None
    fsdp.register_fsdp_forward_method(objective, "compute_metrics")


def _iter_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the outermost items of a `ModuleList` or `Sequential` that have a `forward` and submodules."""
    is_container = isinstance(module, nn.ModuleList | nn.Sequential)
    for child in module.children():
        if is_container and type(child).forward is not nn.Module.forward and any(child.children()):
            yield child
        else:
            yield from _iter_blocks(child)


@contextmanager
def check_used_params(params: list[Tensor], world: World) -> Iterator[None]:
    """Raise unless the enclosed forward and backward pass gives gradients to the same `params` on every rank.

    FSDP concatenates the gradients that exist on each rank, so it would otherwise sum those of different parameters.
    """
    accumulated_gradients = [p.grad for p in params]
    for p in params:
        p.grad = None
    yield
    if len(set(world.all_gather_objects(tuple(p.grad is None for p in params)))) > 1:
        raise UserError("the ranks used different parameters in one pass, which FSDP cannot average. Use parallel=ddp")
    for p, gradient in zip(params, accumulated_gradients, strict=True):
        if gradient is not None:
            p.grad = gradient if p.grad is None else gradient.add_(p.grad)


def gather_to_rank0(pytree: Any, world: World) -> Any:
    """Replace each DTensor with its full value on the CPU on rank 0, and with None on the other ranks.

    Every rank must call it. Tensors are gathered one at a time, to bound the device memory.
    """

    def gather_tensor(tensor: Tensor) -> Tensor | None:
        if not shards.is_sharded(tensor):
            return tensor
        full_tensor = shards.to_full_tensor(tensor.detach())
        return full_tensor.cpu() if world.is_main_process else None

    return map_tensors(gather_tensor, pytree)


def shard_like(value: Any, param: Any) -> Any:
    """Return a copy of the tensor `value`, sharded like `param` if that is a DTensor of the same shape."""
    if not isinstance(value, Tensor):
        return value
    if not shards.is_sharded(param) or value.shape != param.shape:
        return value.clone()
    return shards.from_local(shards.get_local_shard(value, param).to(param.device, copy=True), param.shape, param)
