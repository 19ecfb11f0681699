"""Writes each split's tokens to a directory. A pass over a Hub data set saves its progress, and can be resumed."""

import json
import operator
import os
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from runner.data.text import hold_out
from runner.data.text.documents import Document
from runner.data.text.duplicates import DuplicateFilter
from runner.data.text.encoders import Encoder
from runner.data.text.hub import HubTextReader
from runner.data.text.token_cache import INDEX_SUFFIX, PROGRESS_FILE
from runner.data.text.tokenise import TokenChunk, tokenise_documents
from runner.system.files import write_text
from runner.system.locks import check_leases

Reader = Callable[[], Iterable[Document]]

SAVE_INTERVAL_SECONDS = 30


@dataclass
class TokenWriter:
    readers: Mapping[str, Reader]  # by split
    encoder: Encoder
    val_tokens: int
    val_fraction: float = 0  # of the training text; held out if there is no "val" reader
    max_tokens: int | None = None
    mark_ends: bool = True
    keep_duplicates: bool = False
    index_documents: bool = False  # also write a `DocumentIndex` for each reader, to SPLIT_documents.bin

    def __post_init__(self) -> None:
        # With `max_tokens`, validation is filled from the stream's start, so that a higher limit does not change it.
        self.val_token_limit = self.val_tokens + 1 if self.max_tokens else None
        self.tokenise = partial(tokenise_documents, encoder=self.encoder, mark_ends=self.mark_ends)
        self.duplicate_filter = DuplicateFilter()
        self.held_out_hashes: set[bytes] = set()  # of the documents that `HoldOutWriter` has moved to validation

    def get_cache_key(self, source_key: Any) -> list[Any]:
        """`source_key` must change whenever the documents of `readers` do."""
        hold_out_key = None if "val" in self.readers else [self.val_fraction, self.val_token_limit]
        key = [source_key, self.encoder.cache_key, self.mark_ends, self.max_tokens, hold_out_key]
        return [*key, INDEX_SUFFIX] if self.index_documents else key

    def write_splits(self, directory: Path) -> int:
        """Write each split's SPLIT.bin to `directory`, and return the number of duplicates removed from training."""
        # Held-out splits come first: the duplicate filter needs them, and a misspelt split name fails early.
        for split, reader in self.readers.items():
            if split != "train":
                documents = reader() if self.keep_duplicates else self.duplicate_filter.record_held_out(reader())
                with ExitStack() as stack:
                    files = [
                        stack.enter_context(_open_truncated(path, 0)) for path in self._get_paths(directory, split)
                    ]
                    self._write_split(self.tokenise(documents), files, is_held_out=True)

        reader, progress_path = self.readers["train"], directory / PROGRESS_FILE
        paths = self._get_paths(directory, "train")
        token_count, file_sizes = self._restore_progress(progress_path, reader, paths)
        with ExitStack() as stack:
            files = [stack.enter_context(_open_truncated(*pair)) for pair in zip(paths, file_sizes, strict=True)]
            self.last_save_time = time.monotonic()
            chunks = self.tokenise(
                reader() if self.keep_duplicates else self.duplicate_filter.remove_duplicates(reader()),
                max_tokens=self.max_tokens,
                token_count=token_count,
                on_document_boundary=partial(self._save_progress_if_due, progress_path, reader, files),
            )
            if "val" in self.readers:
                self._write_split(chunks, files, is_held_out=False)
            else:
                writer = hold_out.HoldOutWriter(
                    files[0], files[1], self.val_fraction, self.val_token_limit, self.held_out_hashes, *files[2:]
                )
                if token_count:  # only a large corpus saves progress
                    writer.write_large_corpus(chunks)
                else:
                    writer.write_corpus(chunks)
        return self.duplicate_filter.duplicate_count

    def _get_paths(self, directory: Path, split: str) -> list[Path]:
        """Return the files that the reader of `split` fills: its tokens, those held out of it, and its index."""
        names = ["train", "val"] if split == "train" and "val" not in self.readers else [split]
        if self.index_documents:
            names.append(split + INDEX_SUFFIX)
        return [directory / f"{name}.bin" for name in names]

    def _write_split(self, chunks: Iterable[TokenChunk], files: list[BinaryIO], is_held_out: bool) -> None:
        if self.index_documents:
            for document_hash, length, _ in hold_out.write_documents(chunks, files[0]):
                files[1].write(hold_out.pack_index_entry(document_hash, 0 if is_held_out else length, length))
        else:
            files[0].writelines(chunk.tokens.tobytes() for chunk in chunks)

    def _save_progress_if_due(self, path: Path, reader: Reader, files: list[BinaryIO], token_count: int) -> None:
        check_leases()
        is_on_disk = token_count > hold_out.MAX_SMALL_CORPUS_TOKENS  # a small corpus is still buffered in memory
        is_due = time.monotonic() - self.last_save_time >= SAVE_INTERVAL_SECONDS
        if is_on_disk and is_due and isinstance(reader, HubTextReader):
            for file in files:
                file.flush()
                os.fsync(file.fileno())
            progress = {
                "tokens": token_count,
                "sizes": [file.tell() for file in files],
                "place": reader.get_stream_state(),
                "held": [document_hash.hex() for document_hash in self.held_out_hashes],
                "copies": self.duplicate_filter.duplicate_count,
            }
            write_text(path, json.dumps(progress))
            self.last_save_time = time.monotonic()

    def _restore_progress(self, progress_path: Path, reader: Reader, paths: list[Path]) -> tuple[int, list[int]]:
        """Return the token count and the byte size of each of `paths` to resume from; zeros to start again."""
        if progress_path.exists() and isinstance(reader, HubTextReader):
            progress = json.loads(progress_path.read_bytes())
            sizes = [path.stat().st_size if path.exists() else 0 for path in paths]
            if all(map(operator.ge, sizes, progress["sizes"])) and reader.restore_stream_state(progress["place"]):
                self.held_out_hashes = set(map(bytes.fromhex, progress["held"]))
                self.duplicate_filter.duplicate_count = progress["copies"]
                return progress["tokens"], progress["sizes"]
            progress_path.unlink()
        return 0, [0] * len(paths)


def _open_truncated(path: Path, size: int) -> BinaryIO:
    """Open `path` for reading and writing, truncated to `size` bytes and positioned at its end."""
    file = path.open("r+b" if size else "w+b")
    file.seek(file.truncate(size))
    return file
