"""Collectives between the ranks that own blocks. Without a process group, one rank owns every block."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from optimizers.engine.shards import get_shard_slice

MAX_GATHER_ELEMENTS = 2**25  # in one all-gather, over all ranks, unless a single stack is larger


class PendingUpdate(Protocol):
    """Describes a tensor that one rank computes."""

    @property
    def owner(self) -> Any: ...

    @property
    def shape(self) -> torch.Size: ...


class Ranks:
    def __init__(self, group: "dist.ProcessGroup | None") -> None:
        self.group = group
        self.rank = 0 if group is None else dist.get_rank(group)
        self.count = 1 if group is None else dist.get_world_size(group)

    def is_owner(self, owner: int | None) -> bool:
        return owner is None or owner == self.rank

    def all_gather_updates[T: PendingUpdate](
        self, items: list[T], compute_update: Callable[[T], Tensor], like: Tensor
    ) -> Iterator[tuple[T, Tensor]]:
        """Under DDP, yield each item with the tensor that its owner computes. All ranks must pass the same `items`."""
        queues = [[item for item in items if item.owner == rank] for rank in range(self.count)]
        while any(queues):
            buckets = [_pop_bucket(queue, MAX_GATHER_ELEMENTS // self.count) for queue in queues]
            local_buffer = like.new_empty(max(sum(item.shape.numel() for item in bucket) for bucket in buckets))
            for item, view in _split_buffer(buckets[self.rank], local_buffer):
                view.copy_(compute_update(item))
            buffers = local_buffer.new_empty(self.count, len(local_buffer))
            dist.all_gather(list(buffers), local_buffer, group=self.group)
            for bucket, buffer in zip(buckets, buffers, strict=True):
                yield from _split_buffer(bucket, buffer)

    def gather_to_owners(self, shards: list[Tensor], owners: list[int], shapes: list[torch.Size]) -> dict[int, Tensor]:
        """Under FSDP, return the full tensors that this rank owns, keyed by their indices in the lists."""
        tensors = {i: shards[i].new_empty(shapes[i]) for i, owner in enumerate(owners) if owner == self.rank}
        self._exchange_tensors(self._group_by_owner(shards, owners), self._split_by_rank(tensors), shards[0])
        return tensors

    def scatter_from_owners(self, tensors: dict[int, Tensor], owners: list[int], like: list[Tensor]) -> list[Tensor]:
        """The inverse of `gather_to_owners`: return this rank's shard of each tensor."""
        shards = [shard.new_empty(shard.shape) for shard in like]
        self._exchange_tensors(self._split_by_rank(tensors), self._group_by_owner(shards, owners), shards[0])
        return shards

    def _group_by_owner(self, shards: list[Tensor], owners: list[int]) -> list[list[Tensor]]:
        return [[s for s, owner in zip(shards, owners, strict=True) if owner == rank] for rank in range(self.count)]

    def _split_by_rank(self, tensors: dict[int, Tensor]) -> list[list[Tensor]]:
        return [[t[get_shard_slice(rank, self.count, len(t))] for t in tensors.values()] for rank in range(self.count)]

    def _exchange_tensors(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]], like: Tensor) -> None:
        """Send `outgoing[r]` to each rank r, and fill `incoming[r]` from it, in one collective."""
        send_sizes = [sum(map(Tensor.numel, tensors)) for tensors in outgoing]
        receive_sizes = [sum(map(Tensor.numel, tensors)) for tensors in incoming]
        send_buffer = torch.cat([like.new_empty(0), *(tensor.flatten() for tensors in outgoing for tensor in tensors)])
        receive_buffer = like.new_empty(sum(receive_sizes))
        dist.all_to_all_single(receive_buffer, send_buffer, receive_sizes, send_sizes, group=self.group)
        for target, view in _split_buffer([tensor for tensors in incoming for tensor in tensors], receive_buffer):
            target.copy_(view)

    def all_gather(self, value: Any) -> list[Any]:
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast_object(self, value: Any, source: int) -> Any:
        values = [value]
        dist.broadcast_object_list(values, group=self.group, group_src=source)
        return values[0]

    def gather_to_rank0(self, build_value: Callable[[], Any]) -> Iterator[Any]:
        """On rank 0, yield the other ranks' values one at a time, so that the device never holds them all."""
        if self.rank:
            dist.send_object_list([build_value()], group=self.group, group_dst=0)
            return
        for source in range(1, self.count):
            values = [None]
            dist.recv_object_list(values, group=self.group, group_src=source)
            yield values[0]


def _pop_bucket[T: PendingUpdate](queue: list[T], max_elements: int) -> list[T]:
    """Remove and return the leading items that fit in `max_elements`, and at least one if there is any."""
    bucket: list[T] = []
    while queue and (not bucket or queue[0].shape.numel() <= max_elements):
        max_elements -= queue[0].shape.numel()
        bucket.append(queue.pop(0))
    return bucket


def _split_buffer[T: PendingUpdate | Tensor](items: list[T], buffer: Tensor) -> Iterator[tuple[T, Tensor]]:
    """Yield each item with a view of its shape, from consecutive ranges of the 1-D `buffer`."""
    start = 0
    for item in items:
        yield item, buffer[start : start + item.shape.numel()].view(item.shape)
        start += item.shape.numel()
