"""Batches from which a trainer's callback recomputes BatchNorm's statistics."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from optimizers.engine.batch_norm import EXAMPLE_COUNT


def sample_batches(loader: Any, batch_size: int | None = None) -> Iterator[Any]:
    """Yield the same training examples at every call. Uses a new loader, so the current epoch is not affected."""
    batch_size = batch_size or getattr(getattr(loader, "batch_sampler", None), "batch_size", None)
    if not batch_size or not hasattr(loader, "dataset"):
        raise ValueError(
            "AveragedWeights cannot draw batches for BatchNorm from this kind of training loader."
            " Give it some: AveragedWeights(batches=[...])"
        )
    is_stream = isinstance(loader.dataset, IterableDataset)
    statistics_loader = DataLoader(
        loader.dataset,
        batch_size,
        shuffle=not is_stream,
        collate_fn=loader.collate_fn,
        drop_last=not is_stream and len(loader.dataset) >= batch_size,  # BatchNorm cannot take a single row
        generator=torch.Generator().manual_seed(0),
    )
    yield from islice(statistics_loader, math.ceil(EXAMPLE_COUNT / batch_size))
