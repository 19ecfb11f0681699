"""Detect a passage that occurs in both the training files and the held-out files.

The held-out text is indexed by the rolling hash of one window in every `INDEX_STRIDE`, and every window of the training
text is looked up in that index. A shared passage is therefore always found from `WINDOW_LENGTH + INDEX_STRIDE`
characters, and never below `WINDOW_LENGTH`. Line breaks and document boundaries are ignored.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from runner.data.text.documents import Document, read_documents
from runner.data.text.duplicates import DuplicateFilter
from runner.errors import UserError

Hashes = NDArray[np.uint64]

WINDOW_LENGTH = 900
INDEX_STRIDE = 50
CHUNK_SIZE = 1 << 14
DOCUMENT_BATCH_SIZE = 256
HASH_BASE = 0x9E3779B97F4A7C15  # odd, so it has an inverse modulo 2**64
INVERSE_HASH_BASE = pow(HASH_BASE, -1, 2**64)


def read_training_documents(files: list[Path], held_out_files: list[Path], column: str | None) -> Iterator[Document]:
    """Yield the documents of `files`, and raise `UserError` at one that shares a passage with `held_out_files`.

    An exact duplicate of a held-out document is yielded unchecked, because `TokenWriter` removes and counts it.
    """
    duplicate_filter, hasher, held_out_hasher = DuplicateFilter(), RollingHasher(), RollingHasher()
    held_out = (duplicate_filter.record_held_out(read_documents([file], column)) for file in held_out_files)
    index = PassageIndex((hashes for _, hashes in held_out_hasher.hash_documents(documents)) for documents in held_out)
    for file in files:
        reader = read_documents([file], column)
        while documents := list(islice(reader, DOCUMENT_BATCH_SIZE)):
            for text, hashes in hasher.hash_documents(duplicate_filter.remove_duplicates(documents)):
                if len(offsets := index.find_matches(hashes)):
                    offset, file_index = offsets[0], index.find_file_index(hashes[offsets[0]])
                    raise UserError(
                        f"The training file {file} and the held-out file {held_out_files[file_index]} share a passage"
                        f" of {WINDOW_LENGTH} characters or more, which contains {text[offset : offset + 60]!r}."
                        " Remove the shared text from one of them, or give only the training text as dataset.path,"
                        " so that dataset.val_fraction of it is held out."
                    )
            yield from documents


def hash_windows(values: NDArray[np.unsignedinteger], window_length: int) -> Hashes:
    """Return the polynomial hash, modulo 2**64, of each window of at most `CHUNK_SIZE + WINDOW_LENGTH` values."""
    sums = np.zeros(len(values) + 1, np.uint64)
    np.cumsum(values * _compute_powers(HASH_BASE)[: len(values)], out=sums[1:])
    hashes = sums[window_length:] - sums[:-window_length]
    return hashes * _compute_powers(INVERSE_HASH_BASE)[: len(hashes)]


class RollingHasher:
    """Hashes all windows of a text that is passed over several calls."""

    def __init__(self) -> None:
        self.tail = ""  # the characters at which no complete window starts yet

    def hash_documents(self, documents: Iterable[Document]) -> Iterator[tuple[str, Hashes]]:
        """Yield chunks of text, each with the hash of the window at each of its offsets."""
        for chunk in _split_into_chunks(documents):
            text = self.tail + chunk.replace("\n", "")
            self.tail = text[1 - WINDOW_LENGTH :]
            if len(text) >= WINDOW_LENGTH:
                yield text, hash_windows(np.frombuffer(text.encode("utf-32-le"), "<u4"), WINDOW_LENGTH)


class PassageIndex:
    """Sampled window hashes of the held-out files, in memory proportional to their length."""

    def __init__(self, hashes_by_file: Iterable[Iterable[Hashes]]) -> None:
        samples, sample_count, window_count, self.file_ends = [np.empty(0, np.uint64)], 0, 0, []
        for file_hashes in hashes_by_file:
            for hashes in file_hashes:
                samples.append(hashes[-window_count % INDEX_STRIDE :: INDEX_STRIDE].copy())
                window_count += len(hashes)
                sample_count += len(samples[-1])
            self.file_ends.append(sample_count)
        self.hashes, self.sample_indices = np.unique(np.concatenate(samples), return_index=True)
        # A table of the hashes' high bits rejects most windows without a binary search.
        bit_count = max(16, len(self.hashes).bit_length() + 4)
        self.shift, self.has_prefix = np.uint64(64 - bit_count), np.zeros(1 << bit_count, bool)
        self.has_prefix[self.hashes >> self.shift] = True

    def find_matches(self, hashes: Hashes) -> NDArray[np.intp]:
        """Return the offsets of the indexed hashes in `hashes`."""
        offsets = np.flatnonzero(self.has_prefix[(hashes >> self.shift).view(np.int64)])
        indices = np.searchsorted(self.hashes, hashes[offsets]).clip(max=len(self.hashes) - 1)
        return offsets[self.hashes[indices] == hashes[offsets]]

    def find_file_index(self, indexed_hash: np.uint64) -> int:
        sample_index = self.sample_indices[np.searchsorted(self.hashes, indexed_hash)]
        return int(np.searchsorted(self.file_ends, sample_index, side="right"))


def _split_into_chunks(documents: Iterable[Document]) -> Iterator[str]:
    """Yield the concatenated documents in chunks of `CHUNK_SIZE` characters; the last may be shorter."""
    buffer = ""
    for part in chain.from_iterable(documents):
        buffer += part
        end = len(buffer) - len(buffer) % CHUNK_SIZE
        yield from (buffer[start : start + CHUNK_SIZE] for start in range(0, end, CHUNK_SIZE))
        buffer = buffer[end:]
    yield buffer


@cache
def _compute_powers(base: int) -> Hashes:
    return np.cumprod(np.full(CHUNK_SIZE + WINDOW_LENGTH, base, np.uint64), dtype=np.uint64)
