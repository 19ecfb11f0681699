"""Reads pre-tokenised files in place. conf/dataset/tokens.yaml describes the arguments of its `_target_`.

Each window is read on demand, with no memory map, so neither memory nor the number of open files grows
with the corpus. Each token is checked against the vocabulary when it is read.
"""

import bisect
import math
import os
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, Literal

import numpy as np
from numpy.lib import format as npy_format
from numpy.typing import NDArray
from pydantic import PositiveInt
from xxhash import xxh3_128

from runner.data.base import Batch
from runner.data.limits import Context, NonEmptyString, ValFraction
from runner.data.text.data import HASH_CHUNK_SIZE, TokenData, Tokens, count_windows, describe_windows, to_batch
from runner.data.text.documents import MAX_HASHED_FILE_SIZE, TOKEN_SUFFIXES, translate_read_errors
from runner.data.text.encoders import load_encoder
from runner.data.text.splits import select_files_by_suffix
from runner.errors import UserError
from runner.system.files import compute_digest

SHARD_HEADER_SIZE = 1024  # bytes: 256 int32, which start with the magic number, the version and the token count
SHARD_DTYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}  # by magic number and version, as in llm.c
LLM_C_MAGIC_NUMBERS = range(2024_0101, 2025_0101)  # dates; llm.c's weights, tokenizers and benchmarks have their own
SAMPLE_COUNT, SAMPLE_LENGTH = 8, 2048  # blocks of tokens that identify each file of a large corpus


@dataclass(frozen=True)
class TokenFile:
    path: Path
    format_name: str
    dtype: np.dtype
    offset: int  # bytes before the first token
    length: int  # tokens
    vocab_size: int

    def read_tokens(self, start: int, count: int) -> Tokens:
        with translate_read_errors(self.path), self.path.open("rb") as stream:
            stream.seek(self.offset + start * self.dtype.itemsize)
            content = stream.read(count * self.dtype.itemsize)
        if len(content) < count * self.dtype.itemsize:
            raise UserError(f"{self.path} has been truncated since the run started.")
        tokens = np.frombuffer(content, self.dtype)
        for token in (int(tokens.min()), int(tokens.max())):
            if not 0 <= token < self.vocab_size:
                raise UserError(
                    f"{self.path} has the token {token} ({self.format_name}, {self.dtype.name}), outside the vocabulary"
                    f" of {self.vocab_size:,}. Check dataset.vocab_size, dataset.tokenizer and dataset.dtype."
                )
        return tokens

    def compute_digest(self, reads_all: bool) -> str:
        """Hash the length and the token ids, or unless `reads_all`, blocks of them from the first to the last."""
        if reads_all or self.length <= SAMPLE_COUNT * SAMPLE_LENGTH:
            starts, count = list(range(0, self.length, HASH_CHUNK_SIZE)), HASH_CHUNK_SIZE
        else:
            count = SAMPLE_LENGTH
            starts = [index * (self.length - count) // (SAMPLE_COUNT - 1) for index in range(SAMPLE_COUNT)]
        hasher = xxh3_128(str(self.length).encode())
        for start in starts:
            hasher.update(self.read_tokens(start, min(count, self.length - start)).astype("<u4").data)
        return hasher.hexdigest()

    def slice_tokens(self, start: int, stop: int) -> "TokenFile":
        """Return the part of this file that is within `start` to `stop`, which may be out of range."""
        start, stop = (min(max(index, 0), self.length) for index in (start, stop))
        return replace(self, offset=self.offset + start * self.dtype.itemsize, length=stop - start)


class TokenFileData(TokenData):
    """Each split is the concatenation of its files, with the same examples as `TextData` over those tokens."""

    def __init__(self, files: dict[str, list[TokenFile]], context: int, max_val_tokens: int, name: str) -> None:
        self.files = {split: [file for file in files[split] if file.length] for split in files}
        self.starts = {split: [0, *accumulate(file.length for file in self.files[split])] for split in files}
        window_counts = count_windows({split: starts[-1] for split, starts in self.starts.items()}, context, name)
        reads_all = 2 * sum(starts[-1] for starts in self.starts.values()) <= MAX_HASHED_FILE_SIZE
        digests = {split: [file.compute_digest(reads_all) for file in self.files[split]] for split in files}
        super().__init__(window_counts, files["train"][0].vocab_size, context, max_val_tokens, digests)
        if not reads_all:
            paths = [file.path for split in files for file in self.files[split]]
            self.timestamp_digest = compute_digest([int(path.stat().st_mtime) for path in paths])
        self.description = describe_windows(self, name, self.starts["train"][-1])

    def load_examples(self, split: str, indices: NDArray[np.int64]) -> Batch:
        windows = np.empty((len(indices), self.context + 1), np.int64)
        for window, position in zip(windows, (indices * self.context).tolist(), strict=True):
            filled_count = 0
            while filled_count < len(window):
                file_index = bisect.bisect(self.starts[split], position + filled_count) - 1
                file, start = self.files[split][file_index], position + filled_count - self.starts[split][file_index]
                count = min(len(window) - filled_count, file.length - start)
                window[filled_count : filled_count + count] = file.read_tokens(start, count)
                filled_count += count
        return to_batch(windows)


def load_tokens(
    path: NonEmptyString,
    vocab_size: PositiveInt | None = None,
    tokenizer: NonEmptyString | None = None,
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None,
    context: Context = 128,
    val_fraction: ValFraction = 0.05,
    val_tokens: PositiveInt = 65536,
    val_path: NonEmptyString | None = None,
    test_path: NonEmptyString | None = None,
    named_splits: bool = True,
    output: str | None = None,
    cache: str | None = None,
) -> TokenFileData:
    """Read llm.c's and modded-nanogpt's shards, nanoGPT's headerless files, or .npy files.

    `output`, and the `cache` of a mixture's other sources, are not read as data.
    """
    paths, details = select_files_by_suffix(TOKEN_SUFFIXES, path, val_path, test_path, named_splits, output, cache)
    encoder = load_encoder(tokenizer) if tokenizer else None
    if not (vocab_size := vocab_size or (encoder.vocab_size if encoder else None)):
        raise UserError(
            "Token files do not record their vocabulary. Set dataset.vocab_size, such as 50257 for GPT-2's."
        )
    if encoder and vocab_size < encoder.vocab_size:
        raise UserError(
            f"dataset.vocab_size={vocab_size} is below the {encoder.vocab_size:,} tokens of dataset.tokenizer="
            f"{tokenizer}, so the files were written with another tokenizer."
        )
    files = {split: [_open_token_file(file, dtype, vocab_size) for file in paths[split]] for split in paths}
    first_file = files["train"][0]
    for file in (file for split_files in files.values() for file in split_files):
        if (file.format_name, file.dtype) != (first_file.format_name, first_file.dtype):
            raise UserError(
                f"{file.path} ({file.format_name}, {file.dtype.name}) and {first_file.path} ({first_file.format_name},"
                f" {first_file.dtype.name}) have different formats. One is damaged, or belongs to another corpus."
            )
    if encoder and encoder.vocab_size - 1 > np.iinfo(first_file.dtype).max:
        raise UserError(
            f"{first_file.path} has {first_file.dtype.name} tokens, which cannot hold the {encoder.vocab_size:,} tokens"
            f" of dataset.tokenizer={tokenizer}, so it was written with another tokenizer."
        )
    if "val" not in files:
        files |= _hold_out_end(files["train"], val_fraction)
    data = TokenFileData(files, context, val_tokens, path)
    data.details = {"train": "", "val": "the end of the training files"} | details
    data.details["tokens"] = f"{first_file.format_name}, {first_file.dtype.name}"
    data.tokenizer, data.encoder = tokenizer, encoder
    return data


def _hold_out_end(files: list[TokenFile], val_fraction: float) -> dict[str, list[TokenFile]]:
    *starts, token_count = [0, *accumulate(file.length for file in files)]
    boundaries = [token_count - math.ceil(val_fraction * token_count) - start for start in starts]
    return {
        "train": [file.slice_tokens(0, boundary) for file, boundary in zip(files, boundaries, strict=True)],
        "val": [file.slice_tokens(boundary, file.length) for file, boundary in zip(files, boundaries, strict=True)],
    }


def _open_token_file(path: Path, dtype: str | None, vocab_size: int) -> TokenFile:
    """Identify the format from the file's first bytes, and check the file's size against its header."""
    with translate_read_errors(path), path.open("rb") as stream:
        size, head = os.fstat(stream.fileno()).st_size, stream.read(SHARD_HEADER_SIZE)
        magic, version, length = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
        if not size:
            raise UserError(f"{path} is empty.")
        if head.startswith(npy_format.MAGIC_PREFIX):
            file_dtype, length = _read_npy_header(stream, path)
            file = TokenFile(path, "NumPy array", file_dtype, stream.tell(), length, vocab_size)
        elif shard_dtype := SHARD_DTYPES.get((magic, version)):
            file = TokenFile(path, "llm.c shard", np.dtype(shard_dtype), SHARD_HEADER_SIZE, length, vocab_size)
        elif head.startswith(b"PK\3\4") or path.suffix.lower() == ".gz":
            raise UserError(f"{path} is an archive, as from gzip or torch.save. Save the tokens with numpy.save.")
        elif magic in LLM_C_MAGIC_NUMBERS:
            raise UserError(f"{path} is not a token shard: its header has the magic number {magic}, version {version}.")
        else:
            file_dtype = np.dtype(dtype or _infer_dtype(path, head, vocab_size))
            file = TokenFile(path, "no header", file_dtype, 0, math.ceil(size / file_dtype.itemsize), vocab_size)
    if size != (expected_size := file.offset + file.length * file.dtype.itemsize):
        raise UserError(
            f"{path} is {'truncated' if size < expected_size else 'damaged'}: it has {size:,} bytes, and"
            f" {file.length:,} tokens ({file.format_name}, {file.dtype.name}) need {expected_size:,}."
        )
    # nanoGPT's prepare.py, and some downloaders, allocate the whole file before they fill it.
    if file.length > SAMPLE_LENGTH and not file.read_tokens(file.length - SAMPLE_LENGTH, SAMPLE_LENGTH).any():
        raise UserError(
            f"{path} is incomplete: its last {SAMPLE_LENGTH:,} tokens are all 0. Write or download it again."
        )
    return file


def _read_npy_header(stream: BinaryIO, path: Path) -> tuple[np.dtype, int]:
    stream.seek(0)
    try:
        is_version1 = npy_format.read_magic(stream) == (1, 0)
        shape, _, dtype = (npy_format.read_array_header_1_0 if is_version1 else npy_format.read_array_header_2_0)(
            stream
        )
    except ValueError as error:
        raise UserError(f"{path} is truncated or damaged: {error}") from error
    if len(shape) != 1 or dtype.kind not in "iu":
        raise UserError(f"{path} must hold 1-D integers, without padding, and not {dtype} of shape {shape}.")
    return dtype, shape[0]


def _infer_dtype(path: Path, head: bytes, vocab_size: int) -> str:
    """Return nanoGPT's uint16, unless there is evidence against it. Wider tokens would read as plausible uint16."""
    if path.suffix.lower() == ".npy":
        reason = "although its name ends in .npy"
    elif vocab_size > 1 << 16:
        reason = f"and a vocabulary of {vocab_size:,} does not fit in uint16"
    elif not any(head[2::4]) and not any(head[3::4]):
        reason = "and as uint16, every second token at its start would be 0"
    else:
        return "<u2"
    raise UserError(f"{path} has no header, {reason}. Unless it is damaged, set dataset.dtype, such as to uint32.")
