"""A data set of arbitrary examples, for a user-defined task."""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from runner.data.base import Data, Split
from runner.data.order import generate_example_seeds, get_example_indices
from runner.data.pytree import list_tensors, map_tensors
from runner.errors import UserError
from runner.system.seeds import use_seed
from runner.tasks.base import Task

HASH_CHUNK_SIZE = 256  # examples


class Examples(Data):
    """For example `Examples({"x": x, "y": y}, {"x": val_x, "y": val_y}, task=Regression())`.

    A split is a tensor, or a dict or tuple of tensors, whose first dimension indexes the examples. Or it is a list or a
    map-style `Dataset`, whose examples `collate` joins into a batch. Without a `fingerprint` of the content, every
    example is read once to compute it. The model receives the `model_arguments` that its signature names.
    """

    def __init__(
        self,
        train: Any,
        val: Any,
        test: Any = None,
        *,
        task: Task | None = None,
        collate: Callable[[list[Any]], Any] = default_collate,
        model_arguments: dict[str, Any] | None = None,
        tokens_per_example: int = 0,
        workers: int = 0,
        fingerprint: str | None = None,
    ) -> None:
        self.splits = {"train": train, "val": val} | ({} if test is None else {"test": test})
        self.sizes = {split: _count_examples(split, examples) for split, examples in self.splits.items()}
        self.task, self.collate, self.model_arguments = task, collate, model_arguments or {}
        self.train_size, self.tokens_per_example, self.workers = self.sizes["train"], tokens_per_example, workers
        self.description = ", ".join(f"{size:,} {split}" for split, size in self.sizes.items()) + " examples"
        self.fingerprint = fingerprint or self._compute_fingerprint()

    def train_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Any:
        indices = get_example_indices(seed, step, batch_size, rows, self.train_size)
        seeds = generate_example_seeds(seed, step, batch_size)[rows.start : rows.stop]
        return self._load_batch("train", indices, seeds)

    def held_out_size(self, split: Split) -> int:
        return self.sizes.get(split, 0)

    def held_out_batch(self, split: Split, rows: range) -> Any:
        return self._load_batch(split, np.asarray(rows), seeds=rows)

    def _load_batch(self, split: str, indices: np.ndarray, seeds: Iterable[int]) -> Any:
        if _is_tensor_tree(self.splits[split]):
            return map_tensors(lambda tensor: tensor[torch.from_numpy(indices)], self.splits[split])
        examples = []
        for index, seed in zip(indices.tolist(), map(int, seeds), strict=True):
            with use_seed(seed):
                examples.append(self.splits[split][index])
        with use_seed(seed + 1):
            return self.collate(examples)

    def _compute_fingerprint(self) -> str:
        hasher = hashlib.sha256(repr((self.sizes, self.model_arguments)).encode())

        def hash_tensor(tensor: Tensor) -> str:
            """Add the values to `hasher`, and return the dtype and shape, which are hashed with the batch's form."""
            hasher.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
            return f"{tensor.dtype} {tuple(tensor.shape)}"

        for split, size in self.sizes.items():
            for start in range(0, size, HASH_CHUNK_SIZE):
                rows = range(start, min(size, start + HASH_CHUNK_SIZE))
                batch = self._load_batch(split, np.asarray(rows), seeds=rows)
                if not list_tensors(batch):
                    raise UserError(f"a batch must be a tensor or a container of tensors, not {type(batch).__name__}")
                hasher.update(repr(map_tensors(hash_tensor, batch)).encode())
        return hasher.hexdigest()[:16]


def _is_tensor_tree(examples: Any) -> bool:
    """Return True for a split that is indexed tensor by tensor, and False for a list or a `Dataset`."""
    return isinstance(examples, Tensor | Mapping | tuple)


def _count_examples(split: str, examples: Any) -> int:
    if _is_tensor_tree(examples):
        leaves = list_tensors(examples, is_leaf=lambda node: not isinstance(node, Mapping | tuple))
        for leaf in leaves:
            if not isinstance(leaf, Tensor):  # an array or a list of labels would reach every batch unindexed
                raise UserError(f"the {split} split must contain only tensors, but contains a {type(leaf).__name__}")
        sizes = {len(tensor) if tensor.ndim else 0 for tensor in leaves}
    else:
        sizes = {len(examples)}
    if len(sizes) != 1 or 0 in sizes:
        raise UserError(f"the {split} split must have one length, above zero, but has the lengths {sorted(sizes)}")
    return sizes.pop()
