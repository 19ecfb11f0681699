"""The partition of a batch among ranks and micro-batches. Needs no torch."""

from typing import Any


def get_rank_slice(count: int, rank: int, world_size: int) -> range:
    """Return the slice of `range(count)` that belongs to `rank`."""
    return range(count * rank // world_size, count * (rank + 1) // world_size)


def split_micro_batches(indices: range, micro_batch_size: int) -> list[range]:
    return [indices[start : start + micro_batch_size] for start in range(0, len(indices), micro_batch_size)]


def get_micro_batch_sizes(train_settings: dict[str, Any], world_size: int) -> list[int]:
    """Return the size of each micro-batch of a step, in rank order. BatchNorm computes its statistics over each."""
    sizes: list[int] = []
    for rank in range(world_size):
        indices = get_rank_slice(train_settings["batch_size"], rank, world_size)
        sizes += map(len, split_micro_batches(indices, train_settings.get("micro_batch_size") or len(indices)))
    return sizes
