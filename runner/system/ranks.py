"""The processes that torchrun started. A run without torchrun is one rank, for which each call here is trivial."""

import atexit
import gc
import importlib
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from runner.errors import UserError
from runner.system import batch_partition

# The default group carries a step's tensors, so a long wait there is a deadlock. Ranks wait in the host group for work
# of unbounded length: another node's downloads and tokenization, or the run directory's lock under `wait=true`.
DEFAULT_GROUP_TIMEOUT = timedelta(minutes=30)
HOST_GROUP_TIMEOUT = timedelta(days=7)


class World:
    def __init__(self, device: torch.device) -> None:
        self.size = int(os.environ.get("WORLD_SIZE", 1))
        self.rank = int(os.environ["RANK"]) if self.size > 1 else 0
        self.is_main_process = self.rank == 0
        self.host_group = _init_process_groups(device) if self.size > 1 else None
        self.group = dist.group.WORLD if self.size > 1 else None

    def get_rank_slice(self, count: int) -> range:
        """Return this rank's slice of `range(count)`."""
        return batch_partition.get_rank_slice(count, self.rank, self.size)

    def all_reduce_tensor(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over all ranks, without modifying it."""
        if self.size > 1:
            dist.all_reduce(tensor := tensor.clone())
        return tensor

    def all_reduce_max(self, *numbers: int) -> list[int]:
        """Return the maximum of each number over all ranks, without a GPU synchronization."""
        if self.size == 1:
            return list(numbers)
        dist.all_reduce(tensor := torch.tensor(numbers), dist.ReduceOp.MAX, self.host_group)
        return tensor.tolist()

    def all_gather_objects[T](self, value: T) -> list[T]:
        """Return every rank's `value`, in rank order, without a GPU synchronization."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def all_reduce_sum(self, numbers: dict[str, float]) -> dict[str, float]:
        """Sum each value over all ranks, without a GPU synchronization. A key that a rank lacks counts as 0."""
        per_rank = self.all_gather_objects(numbers)
        return {name: sum(values.get(name, 0.0) for values in per_rank) for name in dict.fromkeys(chain(*per_rank))}

    def broadcast_from_rank0(self, tensors: list[Tensor]) -> None:
        if self.size > 1:
            for tensor in tensors:
                dist.broadcast(tensor, 0)

    def run_on_rank0_and_broadcast[T](self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0. Return its result, or raise its `UserError`, on every rank."""
        try:
            objects: list[Any] = [function() if self.is_main_process else None]
        except UserError as error:
            objects = [error]
        if self.size > 1:
            dist.broadcast_object_list(objects, 0, self.host_group)
        if isinstance(objects[0], UserError):
            raise objects[0]
        return objects[0]

    def wait_for_all_ranks(self) -> None:
        """A barrier in the host group. Call it between work of unbounded length and a collective on tensors."""
        if self.size > 1:
            dist.barrier(self.host_group)

    def check_equal_across_ranks(self, value: Any, description: str) -> None:
        """Raise `UserError` if `value` differs from rank 0's. Also acts as a barrier in the host group."""
        if self.all_gather_objects(value)[0] != value:
            raise UserError(f"this rank's {description} differs from rank 0's")


@cache  # once for all the jobs of a sweep
def _init_process_groups(device: torch.device) -> Any:
    """Initialize the default group, and return the host group."""
    # torch imports this module later anyway, and its default arguments would then keep the group from being freed.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=DEFAULT_GROUP_TIMEOUT)
    atexit.register(_destroy_process_groups)
    return dist.new_group(backend="gloo", timeout=HOST_GROUP_TIMEOUT)


def _destroy_process_groups() -> None:
    """gloo's threads end only when their group is freed. One that outlives the interpreter can abort it."""
    if dist.is_initialized():
        dist.destroy_process_group()
    _init_process_groups.cache_clear()
    gc.collect()
