"""The interface between a data set and the trainer."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Mapping
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from runner.tasks.base import Task

Split = Literal["val", "test"]


class Batch(NamedTuple):
    """A batch of text or images. The batches of other data sets may be any pytree of tensors."""

    inputs: Tensor  # text: (batch, context) token ids; images: (batch, channels, height, width) floats
    targets: Tensor  # text: (batch, context) token ids; images: (batch,) labels, or (batch, classes) after mixup


class Source(NamedTuple):
    """A named part of a data set, which is scored separately."""

    data: "Data"
    weight: float  # its fraction of the training examples, and of the data set's held-out metrics


class Data(ABC):
    """Batches as a pure function of seed and step, so that they do not depend on resuming or on the rank count."""

    kind: Literal["text", "image"] | None = None
    fingerprint: str  # a hash of the content, independent of the files' paths
    timestamp_digest: str | None = None  # of the files' modification times, if `fingerprint` only samples their content
    description: str  # one line for a run's header
    details: Mapping[str, str] = {}  # further header lines by label, such as each split's origin and the skipped files
    copies_left_out: int = 0  # training images or documents that were removed as duplicates of held-out ones
    model_arguments: dict[str, Any]  # available to the model: vocab_size and context, or classes, channels, image_size
    task: Task | None = None  # None is language modelling for text, and classification for images
    train_size: int = 0  # examples in an epoch; 0 if unknown
    tokens_per_example: int = 0
    label_smoothing: float = 0.0  # in the training loss only
    workers: int = 0  # processes that load training batches; 0 loads them in the training process
    weighted_sources: Mapping[str, Source] = {}  # by name; if there are any, their held-out splits are scored instead
    source_offsets: Mapping[str, int] = {}  # by fingerprint: added to a source's positions under `continue_from`

    @abstractmethod
    def train_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Any:
        """Return the `rows` of the global batch at `step` (from 1). A row must not depend on the rest of `rows`."""

    def load_raw_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Any:
        """Run the part of `train_batch` that belongs in a worker process. `postprocess_batch` runs the rest."""
        return self.train_batch(seed, step, batch_size, rows)

    def postprocess_batch(self, batch: Any, device: torch.device) -> Any:
        """Convert a worker's result to the training batch, in the training process. Its tensors may be on `device`."""
        return batch

    def count_source_examples(self, example_count: int) -> dict[str, int]:
        """Return how many of the first `example_count` training examples each source gives, by its fingerprint."""
        return {}

    @abstractmethod
    def held_out_size(self, split: Split) -> int:
        """Return the number of examples in the validation or test split, or 0 if there is no such split."""

    @abstractmethod
    def held_out_batch(self, split: Split, rows: range) -> Any:
        """Return the `rows` of `split`, which do not depend on the seed."""

    def iterate_held_out_batches(self, split: Split, row_ranges: list[range]) -> Generator[Any]:
        """Yield `held_out_batch` for each of `row_ranges`. A subclass that is slow to read can prefetch them."""
        return (self.held_out_batch(split, rows) for rows in row_ranges)
