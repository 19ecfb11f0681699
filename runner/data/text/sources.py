"""The `_target_`s for text in the user's files or on the Hub. conf/dataset/ describes their arguments.

A mixture sets `index_documents`, which fills `TextData.documents`.
"""

from functools import partial
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from runner.data.hub import BENCHMARK_REPOSITORIES
from runner.data.limits import Context, NonEmptyString, ValFraction
from runner.data.listing import DirectoryScanner
from runner.data.splits import resolve_split_paths
from runner.data.text import shared_passages
from runner.data.text.data import DOCUMENT_DTYPE, TextData
from runner.data.text.documents import compute_file_signature, read_documents
from runner.data.text.encoders import SpecialTokens, load_encoder
from runner.data.text.hub import HubTextReader
from runner.data.text.splits import select_files
from runner.data.text.token_cache import INDEX_SUFFIX, load_or_write_tokens
from runner.data.text.token_writer import TokenWriter
from runner.errors import UserError


def load_text(
    path: NonEmptyString,
    column: NonEmptyString | None = None,
    tokenizer: NonEmptyString = "bytes",
    context: Context = 128,
    val_fraction: ValFraction = 0.05,
    val_tokens: PositiveInt = 65536,
    max_tokens: PositiveInt | None = None,
    cache: str | None = None,
    val_path: NonEmptyString | None = None,
    test_path: NonEmptyString | None = None,
    named_splits: bool = True,
    output: str | None = None,
    special_tokens: SpecialTokens = "declared",
    index_documents: bool = False,
) -> TextData:
    """Read a file or a directory of plain text, CSV, JSON lines or Parquet. `output` is not read as data."""
    split_paths = resolve_split_paths(path, val_path, test_path)
    held_out_paths = [split_paths[split] for split in split_paths if split != "train"]
    scanner = DirectoryScanner(output, cache, excluded_paths=held_out_paths)
    files, details = select_files(split_paths, column, named_splits, scanner)
    source_key: list[Any] = [column, {split: list(map(compute_file_signature, files[split])) for split in files}]
    readers = {split: partial(read_documents, files[split], column) for split in files}
    if held_out_files := [file for split in files if split != "train" for file in files[split]]:
        readers["train"] = partial(shared_passages.read_training_documents, files["train"], held_out_files, column)
        source_key.append(shared_passages.WINDOW_LENGTH)  # invalidates cache entries written without this check
    encoder = load_encoder(tokenizer, special_tokens)
    writer = TokenWriter(readers, encoder, val_tokens, val_fraction, max_tokens, index_documents=index_documents)
    return build_text_data(writer, source_key, path, details, context, cache)


def load_hub_text(
    name: NonEmptyString,
    config: NonEmptyString | None = None,
    revision: NonEmptyString | None = None,
    path: NonEmptyString | None = None,
    column: NonEmptyString = "text",
    train_split: NonEmptyString = "train",
    val_split: NonEmptyString | None = None,
    test_split: NonEmptyString | None = None,
    tokenizer: NonEmptyString = "bytes",
    mark_ends: bool = True,
    context: Context = 128,
    val_fraction: ValFraction = 0.05,
    val_tokens: PositiveInt = 65536,
    max_tokens: PositiveInt | None = 100_000_000,
    cache: str | None = None,
    output: str | None = None,
    special_tokens: SpecialTokens = "declared",
    index_documents: bool = False,
) -> TextData:
    """Stream the data set `name` from the Hub, or from its local copy in the directory `path`."""
    location = path or name
    directory = Path(location).expanduser()
    if path and not directory.is_dir():
        raise UserError(f"There is no directory {path}. dataset.path must be a copy of {name} with the Hub's layout.")
    requested_splits = {"train": train_split, "val": val_split, "test": test_split}
    hub_splits = {split: hub_split for split, hub_split in requested_splits.items() if hub_split}
    if len(set(hub_splits.values())) < len(hub_splits):
        raise UserError("dataset.train_split, dataset.val_split and dataset.test_split must name different splits.")

    signatures = None
    if directory.is_dir():
        files = filter(Path.is_file, DirectoryScanner(output, cache).list_files(directory))
        signatures = {file.relative_to(directory).as_posix(): compute_file_signature(file) for file in files}
    source_key = [name, config, revision, column, hub_splits, signatures]
    readers = {
        split: HubTextReader(location, name, config, hub_split, revision, column)
        for split, hub_split in hub_splits.items()
    }
    details = {split: f"the split {hub_split!r}" for split, hub_split in hub_splits.items()}
    encoder, keep_duplicates = load_encoder(tokenizer, special_tokens), name in BENCHMARK_REPOSITORIES
    writer = TokenWriter(
        readers, encoder, val_tokens, val_fraction, max_tokens, mark_ends, keep_duplicates, index_documents
    )
    return build_text_data(writer, source_key, name, details, context, cache)


def build_text_data(
    writer: TokenWriter, source_key: Any, name: str, details: dict[str, str], context: int, cache: str | None
) -> TextData:
    """Run `writer`, or load its tokens from the cache. `details` are the header's lines, by label."""
    encoder, cache_key = writer.encoder, writer.get_cache_key(source_key)
    tokens, fingerprint, duplicate_count = load_or_write_tokens(cache, cache_key, encoder.dtype, writer.write_splits)
    if duplicate_count and not len(tokens["train"]):
        raise UserError(f"Every training document of {name} is a duplicate of a validation or test document.")
    if not len(tokens["train"]) and not len(tokens["val"]):
        raise UserError(f"{name} has no text: it is empty.")
    data = TextData(
        tokens["train"],
        tokens["val"],
        encoder.vocab_size,
        context,
        test_tokens=tokens.get("test"),
        max_val_tokens=writer.val_tokens,
        fingerprint=fingerprint,
        name=name,
    )
    data.details = {"train": "", "val": "held out of the training text"} | details
    if encoder.name != "bytes":
        data.details["tokens"] = f"by the tokenizer of {encoder.name}"
        if writer.mark_ends:
            data.details["tokens"] += f"; BOS {encoder.bos_token or 'none'}, EOS {encoder.eos_token or 'a newline'}"
    if writer.index_documents:
        data.documents = {split: tokens[split + INDEX_SUFFIX].view(DOCUMENT_DTYPE) for split in writer.readers}
    data.copies_left_out, data.tokenizer, data.encoder = duplicate_count, encoder.name, encoder
    return data
