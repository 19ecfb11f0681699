"""Batches of token windows for next-token prediction."""

import hashlib
import mmap
from abc import abstractmethod
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from runner.data.base import Batch, Data, Split
from runner.data.order import get_example_indices
from runner.errors import UserError

Tokens = NDArray[np.integer]  # (tokens,)
DocumentIndex = NDArray[np.void]  # (documents,) of DOCUMENT_DTYPE, in the order in which they were read

# The first `train_length` of a document's `length` tokens are trained on, and the others are held out.
DOCUMENT_DTYPE = np.dtype([("hash", "<u8"), ("train_length", "<i8"), ("length", "<i8")])
BYTE_VOCAB_SIZE = 256
HASH_CHUNK_SIZE = 1 << 20
SPLIT_NAMES = {"train": "training", "val": "validation", "test": "test"}


class TokenData(Data):
    """Examples of `context` tokens, addressed by split and index.

    Validation scores at most `max_val_tokens`, in examples spaced evenly over its split.
    """

    kind = "text"
    tokenizer: str | None = None  # `dataset.tokenizer`, if known; checked against a pretrained model's tokenizer
    encoder: Any = None  # the `encoders.Encoder` of that name, if it has been loaded

    def __init__(
        self, example_counts: dict[str, int], vocab_size: int, context: int, max_val_tokens: int | None, content: Any
    ) -> None:
        """The `repr` of `content` must identify the tokens."""
        self.context = self.tokens_per_example = context
        self.model_arguments = {"vocab_size": vocab_size, "context": context}
        self.example_counts, self.sizes, self.train_size = example_counts, dict(example_counts), example_counts["train"]
        if max_val_tokens is not None:
            self.sizes["val"] = min(example_counts["val"], max(1, max_val_tokens // context))
        self.fingerprint = hashlib.sha256(repr((content, self.model_arguments, self.sizes)).encode()).hexdigest()[:16]

    def train_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Batch:
        return self.load_examples("train", get_example_indices(seed, step, batch_size, rows, self.train_size))

    def held_out_size(self, split: Split) -> int:
        return self.sizes.get(split, 0)

    def held_out_batch(self, split: Split, rows: range) -> Batch:
        indices = np.asarray(rows, dtype=np.int64) * self.example_counts[split] // self.sizes[split]
        return self.load_examples(split, indices)

    @abstractmethod
    def load_examples(self, split: str, indices: NDArray[np.int64]) -> Batch:
        """Return the examples of `split` at `indices`, which are below `example_counts[split]`."""


class TextData(TokenData):
    """Text as 1-D integer arrays, in memory or memory-mapped. A plug-in's `_target_` can return one.

    Example i predicts tokens i·context + 1 to (i + 1)·context, so no token is a target twice in an epoch.
    Validation scores at most `max_val_tokens`, in windows spaced evenly over `val_tokens`.
    If a `fingerprint` of the content is given, the arrays are not read to compute one.
    """

    documents: Mapping[str, DocumentIndex] = {}  # by the split that they were read from; only for a mixture's source

    def __init__(
        self,
        train_tokens: Tokens,
        val_tokens: Tokens,
        vocab_size: int,
        context: int,
        *,
        test_tokens: Tokens | None = None,
        max_val_tokens: int | None = None,
        fingerprint: str | None = None,
        name: str = "text",
    ) -> None:
        self.tokens = {"train": np.asanyarray(train_tokens), "val": np.asanyarray(val_tokens)}
        if test_tokens is not None:
            self.tokens["test"] = np.asanyarray(test_tokens)
        for split, tokens in self.tokens.items():
            if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
                raise UserError(
                    f"The {SPLIT_NAMES[split]} tokens of {name} must be 1-D integers,"
                    f" not {tokens.dtype} {tokens.shape}."
                )
        window_counts = count_windows({split: len(tokens) for split, tokens in self.tokens.items()}, context, name)
        content = fingerprint or [_hash_tokens(tokens, vocab_size, name) for tokens in self.tokens.values()]
        super().__init__(window_counts, vocab_size, context, max_val_tokens, content)
        self.name, self.description = name, describe_windows(self, name, len(self.tokens["train"]))

    def load_examples(self, split: str, indices: NDArray[np.int64]) -> Batch:
        return to_batch(self.tokens[split][indices[:, None] * self.context + np.arange(self.context + 1)])

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"tokens": {split: _to_file_reference(tokens) for split, tokens in self.tokens.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.tokens = {split: value() if callable(value) else value for split, value in state["tokens"].items()}


def _to_file_reference(tokens: Tokens) -> Tokens | partial[Tokens]:
    """Return a function that maps the file again, because NumPy would pickle the entire content of a memmap.

    A slice of a memmap is returned unchanged, because its `offset` is still its parent's.
    """
    if isinstance(tokens, np.memmap) and isinstance(tokens.base, mmap.mmap) and tokens.filename:
        return partial(np.memmap, tokens.filename, tokens.dtype, "r", tokens.offset, tokens.shape)
    return tokens


def count_windows(token_counts: dict[str, int], context: int, name: str) -> dict[str, int]:
    """Return the number of examples in each split, and raise `UserError` if a split has none."""
    for split, token_count in token_counts.items():
        if token_count <= context:
            advice = "more text, a larger dataset.val_fraction" if split == "val" else "more text"
            raise UserError(
                f"{name} is too short: its {SPLIT_NAMES[split]} split has {token_count:,} tokens, and one example needs"
                f" {context + 1:,}. Use {advice} or a smaller dataset.context."
            )
    return {split: (token_count - 1) // context for split, token_count in token_counts.items()}


def describe_windows(data: TokenData, name: str, train_token_count: int) -> str:
    return (
        f"{name}: {train_token_count:,} training and {data.sizes['val'] * data.context:,} validation tokens, "
        f"vocabulary {data.model_arguments['vocab_size']:,}, context {data.context:,}"
    )


def to_batch(windows: NDArray[np.integer]) -> Batch:
    """`windows` are (batch, context + 1) token ids."""
    return Batch(*(torch.from_numpy(np.array(part, np.int64)) for part in (windows[:, :-1], windows[:, 1:])))


def _hash_tokens(tokens: Tokens, vocab_size: int, name: str) -> str:
    """Hash the token ids independently of their dtype, and check that each is below `vocab_size`."""
    hasher = hashlib.sha256()
    smallest_dtype = np.min_scalar_type(vocab_size - 1)
    for start in range(0, len(tokens), HASH_CHUNK_SIZE):
        chunk = tokens[start : start + HASH_CHUNK_SIZE]
        for token in (int(chunk.min()), int(chunk.max())):
            if not 0 <= token < vocab_size:
                raise UserError(f"{name} has the token {token}, outside its vocabulary of {vocab_size:,}.")
        hasher.update(chunk.astype(smallest_dtype).tobytes())
    return hasher.hexdigest()
