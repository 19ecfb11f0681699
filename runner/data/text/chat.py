"""Conversations, one in each example. conf/dataset/chat.yaml describes the arguments of its `_target_`."""

import json
from collections.abc import Iterator
from functools import partial
from itertools import batched
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import PositiveInt
from tqdm import tqdm
from xxhash import xxh3_64_intdigest

from runner.data.base import Batch
from runner.data.limits import Context, NonEmptyString, ValFraction
from runner.data.splits import SPLITS
from runner.data.text.chat_template import DEFAULT_TEMPLATE, ChatTemplate, MaskedTokens, Span
from runner.data.text.conversations import RECORD_FORMATS, parse_conversation
from runner.data.text.data import SPLIT_NAMES, TokenData
from runner.data.text.documents import compute_file_signature, read_records
from runner.data.text.encoders import load_encoder
from runner.data.text.splits import select_files_by_suffix
from runner.data.text.table_files import TABLE_SUFFIXES
from runner.data.text.token_cache import load_or_write_tokens
from runner.errors import UserError
from runner.system.files import compute_digest
from runner.system.locks import check_leases
from runner.tasks.cross_entropy import IGNORE_INDEX

Records = NDArray[np.void]  # (records,) of RECORD_DTYPE

# `hash` identifies the conversation. Its tokens are `length` from `start`, and the first response begins at
# `response_start` among them. `split` is an index into SPLITS.
RECORD_DTYPE = np.dtype([("hash", "<u8"), *((name, "<i8") for name in ("start", "length", "response_start", "split"))])
ENCODING_BATCH_SIZE = 256  # records


class ChatData(TokenData):
    """An example is a conversation, padded or truncated to `context`. Only its responses' tokens are targets.

    `tokens_per_example` is the mean length of a training example without its padding.
    """

    def __init__(
        self,
        tokens: MaskedTokens,
        records: dict[str, Records],
        vocab_size: int,
        context: int,
        max_val_tokens: int,
        fingerprint: str,
        name: str,
    ) -> None:
        self.tokens, self.name = tokens, name
        self.held_out_hashes = np.concatenate([records[split]["hash"] for split in records if split != "train"])
        self.records = {split: items[items["response_start"] <= context] for split, items in records.items()}
        for split, items in self.records.items():
            if not len(items):
                raise UserError(
                    f"No {SPLIT_NAMES[split]} record of {name} has a response within dataset.context={context}."
                    f" The earliest starts after {records[split]['response_start'].min():,} tokens."
                )
        lengths = np.concatenate([items["length"] for items in records.values()]) - 1  # the last token is no input
        truncated_count = sum((items["length"] - 1 > context).sum() for items in self.records.values())
        omitted_count = len(lengths) - sum(map(len, self.records.values()))
        self.details = {
            "records": f"{lengths.mean():,.0f} tokens on average, and at most {lengths.max():,};"
            f" padding is {1 - lengths.clip(max=context).mean() / context:.0%} of a batch",
            "too long": f"{truncated_count:,} truncated to dataset.context={context},"
            f" and {omitted_count:,} left out because no response starts within it",
        }
        counts = {split: len(items) for split, items in self.records.items()}
        selection = [xxh3_64_intdigest(items.tobytes()) for items in self.records.values()]
        super().__init__(counts, vocab_size, context, max_val_tokens, [fingerprint, selection])
        self.remove_records(self.held_out_hashes)

    def remove_records(self, held_out_hashes: NDArray[np.uint64]) -> None:
        """Remove the training records that have one of `held_out_hashes`, and count them."""
        is_duplicate = np.isin(self.records["train"]["hash"], held_out_hashes)
        if is_duplicate.all():
            raise UserError(f"Every training record of {self.name} is a duplicate of a validation or test record.")
        self.records["train"] = self.records["train"][~is_duplicate]
        self.train_size = self.sizes["train"] = self.example_counts["train"] = len(self.records["train"])
        self.tokens_per_example = round(float((self.records["train"]["length"] - 1).clip(max=self.context).mean()))
        self.copies_left_out += int(is_duplicate.sum())
        if is_duplicate.any():
            self.fingerprint = compute_digest([self.fingerprint, np.flatnonzero(is_duplicate).tolist()])
        self.description = (
            f"{self.name}: {self.train_size:,} training and {self.sizes['val']:,} validation records,"
            f" vocabulary {self.model_arguments['vocab_size']:,}, context {self.context:,}"
        )

    def load_examples(self, split: str, indices: NDArray[np.int64]) -> Batch:
        """Padding follows the conversation, so a causal model needs no attention mask."""
        windows = np.full((len(indices), self.context + 1), ~0, np.int64)
        for window, (start, length) in zip(
            windows, self.records[split][indices][["start", "length"]].tolist(), strict=True
        ):
            window[:length] = self.tokens[start : start + min(length, len(window))]
        inputs, targets = windows[:, :-1], windows[:, 1:]
        return Batch(
            torch.from_numpy(np.where(inputs < 0, ~inputs, inputs)),
            torch.from_numpy(np.where(targets < 0, IGNORE_INDEX, targets)),
        )


def load_chat(
    path: NonEmptyString,
    tokenizer: NonEmptyString = "bytes",
    context: Context = 512,
    val_fraction: ValFraction = 0.05,
    val_tokens: PositiveInt = 65536,
    cache: str | None = None,
    val_path: NonEmptyString | None = None,
    test_path: NonEmptyString | None = None,
    named_splits: bool = True,
    output: str | None = None,
) -> ChatData:
    """Read a file or a directory of chat records. `output` and `cache` are not read as data."""
    files, details = select_files_by_suffix(TABLE_SUFFIXES, path, val_path, test_path, named_splits, output, cache)
    encoder = load_encoder(tokenizer)
    try:
        template = ChatTemplate(encoder)
        stop_tokens = template.find_stop_tokens()
    except Exception as error:  # a template can raise any exception
        raise UserError(f"Cannot render a simple conversation with dataset.tokenizer={tokenizer}: {error}") from error
    signatures = {split: list(map(compute_file_signature, files[split])) for split in files}
    key = ["chat", signatures, encoder.cache_key, template.source, template.variables]
    write_records = partial(_write_records, files, template)
    arrays, fingerprint, empty_count = load_or_write_tokens(cache, key, np.dtype(np.int32), write_records)
    all_records = arrays["records"].view(RECORD_DTYPE)
    records = {split: np.array(all_records[all_records["split"] == SPLITS.index(split)]) for split in files}
    for split, items in records.items():
        if not len(items):
            raise UserError(f"{details[split]} has no record with a response: an assistant message that is not empty.")
    if "val" not in records:
        records |= _hold_out_records(records["train"], val_fraction, path)

    data = ChatData(arrays["tokens"], records, encoder.vocab_size, context, val_tokens, fingerprint, path)
    template_origin = "built in" if template.source == DEFAULT_TEMPLATE else f"from {encoder.name}"
    data.details = {
        **{"train": "", "val": "held out of the training records"} | details,
        "template": f"{template_origin}; a response ends with {' or '.join(map(repr, stop_tokens))}",
        **data.details,
        "empty": f"{empty_count:,} left out, because they have no response" if empty_count else "",
    }
    data.tokenizer, data.encoder = encoder.name, encoder
    data.model_arguments["stop_token_ids"] = list(stop_tokens.values())
    return data


def _hold_out_records(records: Records, val_fraction: float, name: str) -> dict[str, Records]:
    """Select by hash, so that duplicates share a split, and a record keeps its split when the file grows."""
    hashes = records["hash"]
    is_held_out = (hashes < val_fraction * 2**64) | (hashes == hashes.min())
    is_held_out &= hashes != hashes.max()
    if not is_held_out.any():
        raise UserError(f"{name} needs at least two different records, so that one can be held out.")
    return {"train": records[~is_held_out], "val": records[is_held_out]}


def _write_records(files: dict[str, list[Path]], template: ChatTemplate, directory: Path) -> int:
    """Write tokens.bin and records.bin, and return the number of records that have no response."""
    token_count = empty_count = 0
    with (directory / "tokens.bin").open("wb") as token_file, (directory / "records.bin").open("wb") as record_file:
        for split, paths in files.items():
            progress_bar = tqdm(_render_records(paths, template), "Tokenising", unit=" records", delay=1, disable=None)
            for batch in batched(progress_bar, ENCODING_BATCH_SIZE):
                check_leases()
                items = list(filter(None, batch))
                empty_count += len(batch) - len(items)
                encoded = template.encode_conversations([rendered for _, rendered in items])
                for (record_hash, _), tokens in zip(items, encoded, strict=True):
                    response_start = 1 + np.argmax(tokens[1:] >= 0)  # the first token is never a target
                    record = (record_hash, token_count, len(tokens), response_start, SPLITS.index(split))
                    record_file.write(np.array(record, RECORD_DTYPE).tobytes())
                    token_file.write(tokens.tobytes())
                    token_count += len(tokens)
    return empty_count


def _render_records(files: list[Path], template: ChatTemplate) -> Iterator[tuple[int, tuple[str, list[Span]]] | None]:
    """Yield each record's hash and rendered conversation, or None if it has no response."""
    for file in files:
        for location, record in read_records(file, [record_format[0] for record_format in RECORD_FORMATS]):
            conversation = parse_conversation(record, location)
            if not conversation.messages:
                yield None
                continue
            try:
                turns = [[m["role"], m["content"], m.get("tool_calls")] for m in conversation.messages]
                record_hash = xxh3_64_intdigest(json.dumps(turns, ensure_ascii=False, sort_keys=True).encode())
                rendered = template.render_conversation(conversation)
            except UnicodeEncodeError as error:
                raise UserError(f"{location} has half of a Unicode surrogate pair.") from error
            except Exception as error:  # a template can raise any exception
                raise UserError(f"{location} does not fit the chat template: {error}") from error
            yield record_hash, rendered
