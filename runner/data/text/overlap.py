"""Removes from one source's training tokens what the other sources of a mixture hold out.

The held-out splits are never changed, so a source's validation loss is the one that it has outside a mixture.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from xxhash import xxh3_64_intdigest

from runner.data.text.data import DocumentIndex, TextData, Tokens
from runner.data.text.shared_passages import CHUNK_SIZE, INDEX_STRIDE, Hashes, PassageIndex, hash_windows
from runner.data.text.token_cache import load_or_write_tokens

PASSAGE_TOKENS = 200  # a shared passage is always removed from this length plus INDEX_STRIDE, and never below it


def remove_held_out_text(data: TextData, others: list[TextData], cache: str | None) -> TextData:
    """Return `data` without the documents and passages that `others` hold out, or `data` itself if it has none."""
    if not others:
        return data
    train_tokens = data.tokens["train"]
    key = [
        "overlap",
        PASSAGE_TOKENS,
        *([source.fingerprint, *map(xxh3_64_intdigest, source.documents.values())] for source in (data, *others)),
    ]
    write_tokens = partial(_write_remaining_tokens, data, others)
    tokens, fingerprint, document_count = load_or_write_tokens(cache, key, train_tokens.dtype, write_tokens)
    if not tokens:
        return data
    remaining = TextData(
        tokens["train"],
        data.tokens["val"],
        **data.model_arguments,
        test_tokens=data.tokens.get("test"),
        max_val_tokens=data.sizes["val"] * data.context,
        fingerprint=data.fingerprint + fingerprint,
        name=f"{data.name}, less {len(train_tokens) - len(tokens['train']):,} tokens that other sources hold out",
    )
    remaining.details, remaining.copies_left_out = data.details, data.copies_left_out + document_count
    return remaining


def _write_remaining_tokens(data: TextData, others: list[TextData], directory: Path) -> int:
    """Write train.bin only if any token is removed. Return the number of documents that lose tokens as duplicates."""
    tokens = data.tokens["train"]
    indexes = [index for other in others for index in other.documents.values()]
    document_ranges = _find_documents(data.documents["train"], indexes)
    held_out_tokens = [other.tokens[split] for other in others for split in other.tokens if split != "train"]
    if ranges := sorted(chain(document_ranges, _find_passages(tokens, held_out_tokens))):
        with (directory / "train.bin").open("wb") as file:
            position = 0
            for start, stop in [*ranges, (len(tokens), len(tokens))]:
                file.write(tokens[position : max(position, start)].data)
                position = max(position, stop)
    return len(document_ranges)


def _find_documents(documents: DocumentIndex, other_indexes: list[DocumentIndex]) -> list[tuple[int, int]]:
    """Return the token range that each of `documents` loses: it keeps no more than any other source trains on."""
    held_out = np.concatenate([index[index["train_length"] < index["length"]] for index in other_indexes])
    if not len(held_out):
        return []
    held_out = held_out[np.lexsort((held_out["train_length"], held_out["hash"]))]
    matches = held_out[np.searchsorted(held_out["hash"], documents["hash"]).clip(max=len(held_out) - 1)]
    excess = np.where(matches["hash"] == documents["hash"], documents["train_length"] - matches["train_length"], 0)
    stops = np.cumsum(documents["train_length"])[excess > 0]
    return list(zip((stops - excess[excess > 0]).tolist(), stops.tolist(), strict=True))


def _find_passages(tokens: Tokens, held_out_tokens: Iterable[Tokens]) -> Iterator[tuple[int, int]]:
    """Yield token ranges that cover each shared passage, and at most `INDEX_STRIDE` more tokens on either side."""
    index = PassageIndex(map(_hash_chunks, held_out_tokens))
    for chunk_index, hashes in enumerate(_hash_chunks(tokens)):
        for offset in (chunk_index * CHUNK_SIZE + index.find_matches(hashes)).tolist():
            yield max(0, offset - INDEX_STRIDE), offset + PASSAGE_TOKENS + INDEX_STRIDE


def _hash_chunks(tokens: Tokens) -> Iterator[Hashes]:
    """Yield the hashes of all windows of `tokens`, `CHUNK_SIZE` at a time."""
    for start in range(0, len(tokens) - PASSAGE_TOKENS + 1, CHUNK_SIZE):
        yield hash_windows(tokens[start : start + CHUNK_SIZE + PASSAGE_TOKENS - 1].astype(np.uint64), PASSAGE_TOKENS)
