"""Iterates over batches in order, optionally prefetched by worker processes."""

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from runner.data.base import Data
from runner.data.order import locate_batch
from runner.data.pytree import list_tensors
from runner.errors import UserError
from runner.system.signals import STOP_SIGNALS

# A forked worker inherits the data set. Under Python's default, forkserver, each worker would import torch again and
# receive a pickled copy, which fails for a lambda or an open database. Forking is safe only on Linux.
START_METHOD = "fork" if sys.platform == "linux" else "spawn"


@dataclass
class RawBatchSource:
    """Maps a step to this rank's `rows` of its global batch, before `Data.postprocess_batch`."""

    data: Data
    seed: int
    batch_size: int
    rows: range
    position_offset: int = 0  # from (step − 1)·batch_size, in the order of the examples

    def __getitem__(self, step: int) -> Any:
        position = (step - 1) * self.batch_size + self.position_offset
        step, batch_size, first_row = locate_batch(position, self.batch_size)
        rows = range(first_row + self.rows.start, first_row + self.rows.stop)
        return self.data.load_raw_batch(self.seed, step, batch_size, rows)


def has_sequential_order(data: Data) -> bool:
    """Return True if a row's example depends only on its position (step − 1)·batch_size + row, in every epoch.

    That holds for every built-in `train_batch`. Any other is probed at one position with two batch sizes.
    """
    if type(data).train_batch.__module__.startswith("runner."):
        return True

    def load_example(batch_size: int) -> list[torch.Tensor]:
        step, row = divmod(2 * data.train_size + 8, batch_size)
        return list_tensors(data.train_batch(0, step + 1, batch_size, range(row, row + 1)))

    try:
        return all(map(torch.equal, load_example(1), load_example(7)))
    except Exception:  # it supports only some batch sizes or steps
        return False


@dataclass
class FunctionDataset(Dataset[Any]):
    function: Callable[[Any], Any]

    def __getitem__(self, key: Any) -> Any:
        try:
            return self.function(key)
        except UserError as error:
            return error  # if a worker raised it, DataLoader would add a traceback to its message


@contextmanager
def load_train_batches(source: RawBatchSource, steps: range, device: torch.device) -> Iterator[Iterator[Any]]:
    """Yield an iterator over the training batches of `steps`.

    Lazy imports and the workers' start-up complete on entry, so that they are not counted as training time.
    """
    is_cuda = device.type == "cuda"
    worker_count = max(source.data.workers, 1) if is_cuda else source.data.workers
    with prefetch_batches(source.__getitem__, steps, worker_count, pin_memory=is_cuda) as raw_batches:
        yield (source.data.postprocess_batch(batch, device) for batch in raw_batches)


@contextmanager
def prefetch_batches[K](
    load_batch: Callable[[K], Any], keys: Sequence[K], worker_count: int, pin_memory: bool = False
) -> Iterator[Iterator[Any]]:
    """Yield the equivalent of `map(load_batch, keys)`, computed in advance by `worker_count` processes."""
    dataset, worker_count = FunctionDataset(load_batch), min(worker_count, len(keys[1:]))
    # Load the first batch here, to trigger the lazy imports. In a forked worker, W&B's import hooks would raise.
    initial_batches = [dataset[key] for key in keys[:1]]
    if not worker_count:
        yield map(_raise_if_error, chain(initial_batches, map(load_batch, keys[1:])))
        return
    iterator: Any = iter(
        DataLoader(
            dataset,
            batch_size=None,
            collate_fn=_identity_collate,
            sampler=keys[1:],
            num_workers=worker_count,
            prefetch_factor=2 if worker_count < 8 else 1,  # each queued batch occupies shared memory
            pin_memory=pin_memory,
            worker_init_fn=_ignore_stop_signals,
            multiprocessing_context=START_METHOD,
            generator=torch.Generator(),  # otherwise DataLoader advances the global generator
        )
    )
    try:
        initial_batches += islice(iterator, worker_count)  # waits for one batch from each worker
        yield map(_raise_if_error, chain(_drain_list(initial_batches), iterator))
    finally:
        iterator._shutdown_workers()  # a traceback keeps `iterator` alive, and at exit the workers would ignore SIGTERM


def _drain_list(batches: list[Any]) -> Iterator[Any]:
    """Remove each batch as it is yielded, so that its memory can be freed."""
    while batches:
        yield batches.pop(0)


def _raise_if_error(batch: Any) -> Any:
    if isinstance(batch, UserError):
        raise batch
    return batch


def _identity_collate(batch: Any) -> Any:
    return batch


def _ignore_stop_signals(worker_id: int) -> None:
    """A stop signal reaches the entire process group, but the trainer needs its workers until it has saved."""
    for signal_number in STOP_SIGNALS:
        signal.signal(signal_number, signal.SIG_IGN)
