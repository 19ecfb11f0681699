"""Tokenises documents in batches of bounded size."""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from tqdm import tqdm

from runner.data.text.chat_markers import ChatMarkers
from runner.data.text.data import Tokens
from runner.data.text.documents import Document
from runner.data.text.encoders import Encoder

MAX_CHUNK_CHARACTERS = 1 << 15
MAX_BATCH_CHARACTERS = 1 << 20
MAX_BATCH_CHUNKS = 4096
# Word-splitting tokenizers start a new token at a space that follows a word, so splitting there changes no token.
LAST_WORD_END = re.compile(r".*\S(?= )", re.DOTALL)


class TokenChunk(NamedTuple):
    tokens: Tokens
    ends_document: bool


def tokenise_documents(
    documents: Iterable[Document],
    encoder: Encoder,
    max_tokens: int | None = None,
    mark_ends: bool = True,
    token_count: int = 0,
    on_document_boundary: Callable[[int], None] = lambda token_count: None,
) -> Iterator[TokenChunk]:
    """Yield the tokens of the non-blank `documents` in order, until `token_count` reaches `max_tokens`.

    `token_count` starts above 0 when a pass is resumed. `on_document_boundary` receives the current count after each
    batch that ends a document, when every document that has been read has also been yielded.
    """
    with tqdm(
        desc="Tokenising", initial=token_count, total=max_tokens, unit=" tokens", unit_scale=True, delay=1, disable=None
    ) as progress_bar:
        starts_document = True
        for texts, end_flags in _group_into_batches(documents, encoder.chat):
            for text, tokens, ends_document in zip(texts, encoder.encode(texts), end_flags, strict=True):
                if mark_ends:
                    tokens = encoder.add_delimiters(tokens, text, starts_document, ends_document)
                starts_document = ends_document
                if max_tokens is not None and token_count + len(tokens) >= max_tokens:
                    yield TokenChunk(tokens[: max_tokens - token_count], True)
                    return
                token_count += len(tokens)
                yield TokenChunk(tokens, ends_document)
            progress_bar.update(token_count - progress_bar.n)
            if end_flags and end_flags[-1]:
                on_document_boundary(token_count)


def _group_into_batches(
    documents: Iterable[Document], chat: ChatMarkers | None
) -> Iterator[tuple[list[str], list[bool]]]:
    """Yield lists of text chunks, and for each chunk whether it ends its document."""
    texts, end_flags, character_count = [], [], 0
    for document in documents:
        for text, ends_document in _split_document(document, chat):
            texts.append(text)
            end_flags.append(ends_document)
            character_count += len(text)
            if character_count >= MAX_BATCH_CHARACTERS or len(texts) >= MAX_BATCH_CHUNKS:
                yield texts, end_flags
                texts, end_flags, character_count = [], [], 0
    yield texts, end_flags


def _split_document(document: Document, chat: ChatMarkers | None = None) -> Iterator[tuple[str, bool]]:
    """Yield each chunk of text and whether it is the last. The chunks do not depend on how `document` was read."""
    remainder, has_yielded = "", False
    for part in document:
        text, start = remainder + part, 0
        while len(text) - start > MAX_CHUNK_CHARACTERS:
            stop = _find_chunk_end(text, start, chat)
            yield text[start:stop], False
            start, has_yielded = stop, True
        remainder = text[start:]
    if has_yielded or remainder.strip():
        yield remainder, True


def _find_chunk_end(text: str, start: int, chat: ChatMarkers | None) -> int:
    """End a chunk before a chat's last turn marker, so that no marker is split, or else after the last word."""
    limit = start + MAX_CHUNK_CHARACTERS
    if chat and (markers := list(chat.pattern.finditer(text, start + 1, limit))):
        return markers[-1].start()
    word_end = LAST_WORD_END.match(text, start, limit)
    return word_end.end() if word_end else limit
