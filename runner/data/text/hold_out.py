"""Splits a stream of tokenised documents into training and validation, in one pass and in bounded memory.

A short document is assigned to one split by the hash of its tokens. A long document contributes its end to validation.
Duplicates are assigned identically in both cases, so they cannot leak validation text into training.
"""

import hashlib
import math
import os
import shutil
import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import BinaryIO

import numpy as np

from runner.data.text.data import Tokens
from runner.data.text.tokenise import TokenChunk

MAX_SHORT_DOCUMENT_TOKENS = 1 << 14
# A corpus above either limit has long documents or hundreds of short ones, so hashing approximates `val_fraction`.
MAX_SMALL_CORPUS_TOKENS = 1 << 22
MAX_SMALL_CORPUS_CHUNKS = 20_000


@dataclass
class HoldOutWriter:
    train_file: BinaryIO  # must also be readable
    val_file: BinaryIO
    val_fraction: float
    val_token_limit: int | None  # a large corpus stops holding out documents at this many validation tokens
    held_out_hashes: set[bytes]  # of the documents in `val_file`; recorded only if `val_token_limit` bounds them
    index_file: BinaryIO | None = None  # receives a `DocumentIndex`

    def write_corpus(self, chunks: Iterator[TokenChunk]) -> None:
        """Buffer `chunks` until they end or exceed a small corpus, and then apply the matching method."""
        buffer, token_count = [], 0
        for chunk in chunks:
            buffer.append(chunk)
            token_count += len(chunk.tokens)
            if token_count > MAX_SMALL_CORPUS_TOKENS or len(buffer) > MAX_SMALL_CORPUS_CHUNKS:
                self.write_large_corpus(chain(buffer, chunks))
                return
        self._write_small_corpus(list(_join_documents(buffer)))

    def write_large_corpus(self, chunks: Iterable[TokenChunk]) -> None:
        """Write each document to `train_file`. When its length and hash are known, move its held-out part."""
        for document_hash, length, token_size in write_documents(chunks, self.train_file):
            val_length = self._move_held_out_part(document_hash, length, token_size)
            if self.index_file:
                self.index_file.write(pack_index_entry(document_hash, length - val_length, length))

    def _move_held_out_part(self, document_hash: bytes, length: int, token_size: int) -> int:
        """Return the number of tokens removed from the document, the last `length` tokens of `train_file`."""
        if length > MAX_SHORT_DOCUMENT_TOKENS:
            val_length = math.ceil(self.val_fraction * length)
        else:
            val_length = length if int.from_bytes(document_hash[:8]) < self.val_fraction * 2**64 else 0
        is_val_full = self.val_token_limit is not None and self.val_file.tell() >= self.val_token_limit * token_size
        # Once validation is full, a duplicate of a validation document is still removed from training.
        if val_length and (not is_val_full or document_hash in self.held_out_hashes):
            offset = self.train_file.seek(-val_length * token_size, os.SEEK_CUR)
            if not is_val_full:
                shutil.copyfileobj(self.train_file, self.val_file)
            self.train_file.truncate(offset)
            self.train_file.seek(offset)
            if self.val_token_limit is not None:
                self.held_out_hashes.add(document_hash)
            return val_length
        return 0

    def _write_small_corpus(self, documents: list[Tokens]) -> None:
        """Hold out short documents in order of hash up to `val_fraction`. A threshold could select all or none."""
        hashes = [hashlib.sha256(tokens.tobytes()).digest() for tokens in documents]
        token_counts: Counter[bytes] = Counter()  # summed over duplicates
        for document_hash, tokens in zip(hashes, documents, strict=True):
            token_counts[document_hash] += len(tokens)
        max_short_count = min(self.val_fraction * token_counts.total(), MAX_SHORT_DOCUMENT_TOKENS)
        short_hashes = {document_hash for document_hash, count in token_counts.items() if count <= max_short_count}

        remaining_count = self.val_fraction * sum(token_counts[document_hash] for document_hash in short_hashes)
        val_hashes = set()
        for document_hash in sorted(short_hashes):
            if remaining_count > 0:
                val_hashes.add(document_hash)
                remaining_count -= token_counts[document_hash]

        for document_hash, tokens in zip(hashes, documents, strict=True):
            if document_hash in short_hashes:
                train_length = 0 if document_hash in val_hashes else len(tokens)
            else:
                train_length = len(tokens) - math.ceil(self.val_fraction * len(tokens))
            self.train_file.write(tokens[:train_length].tobytes())
            self.val_file.write(tokens[train_length:].tobytes())
            if self.index_file:
                self.index_file.write(pack_index_entry(document_hash, train_length, len(tokens)))


def write_documents(chunks: Iterable[TokenChunk], file: BinaryIO) -> Iterator[tuple[bytes, int, int]]:
    """Write `chunks` to `file`. After each document, yield its hash, its length and the bytes in a token."""
    hasher, length = hashlib.sha256(), 0
    for tokens, ends_document in chunks:
        content = tokens.tobytes()
        file.write(content)
        hasher.update(content)
        length += len(tokens)
        if ends_document:
            yield hasher.digest(), length, tokens.itemsize
            hasher, length = hashlib.sha256(), 0


def pack_index_entry(document_hash: bytes, train_length: int, length: int) -> bytes:
    """Return one item of `DOCUMENT_DTYPE`."""
    return struct.pack("<8sqq", document_hash, train_length, length)


def _join_documents(chunks: Iterable[TokenChunk]) -> Iterator[Tokens]:
    parts = []
    for tokens, ends_document in chunks:
        parts.append(tokens)
        if ends_document:
            yield np.concatenate(parts)
            parts = []
