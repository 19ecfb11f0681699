"""A mixture of named text sources. conf/dataset/mixture.yaml describes the arguments of its `_target_`."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, PositiveInt

from runner.components import ComponentFactory
from runner.data.base import Batch, Data, Source, Split
from runner.data.limits import Context, NonEmptyString, ValFraction
from runner.data.text.chat import ChatData
from runner.data.text.data import TextData, TokenData
from runner.data.text.encoders import SpecialTokens
from runner.data.text.overlap import remove_held_out_text
from runner.errors import UserError
from runner.system.files import compute_digest

SOURCE_TARGETS = {
    "text": "runner.data.text.sources.load_text",
    "hub_text": "runner.data.text.sources.load_hub_text",
    "stdlib": "runner.data.text.stdlib.load_stdlib",
    "tokens": "runner.data.text.token_files.load_tokens",
    "chat": "runner.data.text.chat.load_chat",
}
SHARED_KEYS = ("tokenizer", "special_tokens", "context", "cache", "output", "index_documents")  # equal for all sources
SOURCE_KEY_PREFIX = re.compile(r"\bdataset\.(?=(\w*path|column|named_splits|\w+_split|vocab_size|dtype)\b)")
EXAMPLE_OVERRIDES = "+dataset.sources.notes.path=notes.txt +dataset.sources.notes.weight=0.8"


class Mixture(Data):
    """The sources take turns in proportion to their weights, and each continues its own shuffled stream."""

    kind = "text"
    tokenizer: str | None = None  # as in `TokenData`
    encoder: Any = None

    def __init__(self, sources: dict[str, TokenData], weights: dict[str, float]) -> None:
        exact_weights = {name: Fraction(str(weights[name])) for name in sources}
        total_weight = remaining_weight = sum(exact_weights.values())
        self.weighted_sources = {
            name: Source(data, float(exact_weights[name] / total_weight)) for name, data in sources.items()
        }
        self.stages: list[tuple[Data, Fraction]] = []  # each takes its fraction of what the earlier stages leave
        for name, exact_weight in exact_weights.items():
            if exact_weight:
                self.stages.append((sources[name], exact_weight / remaining_weight))
                remaining_weight -= exact_weight

        self.model_arguments = {key: value for data in sources.values() for key, value in data.model_arguments.items()}
        self.context = context = self.model_arguments["context"]
        self.tokens_per_example = round(
            sum(weight * data.tokens_per_example for data, weight in self.weighted_sources.values())
        )
        self.copies_left_out = sum(data.copies_left_out for data in sources.values())
        self.fingerprint = compute_digest(
            {name: [data.fingerprint, weight] for name, (data, weight) in self.weighted_sources.items()}
        )
        if timestamp_digests := [data.timestamp_digest for data in sources.values() if data.timestamp_digest]:
            self.timestamp_digest = compute_digest(timestamp_digests)
        vocab_size = self.model_arguments["vocab_size"]
        self.description = f"{len(sources)} sources, vocabulary {vocab_size:,}, context {context:,}"
        self.details = {}
        for name, (data, weight) in self.weighted_sources.items():
            usage = "only scored"
            if weight:
                usage = f"{100 * weight:.3g}%, so its epoch lasts {data.train_size / weight:,.0f} mixture examples"
            self.details[f"source {name}"] = f"{usage}; {data.description.partition(', vocabulary ')[0]}"
            self.details |= {f"{name} {label}": text for label, text in data.details.items()}

    def train_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Batch:
        # `start` is the position of the first of `pending_rows` in the stream that reaches the current stage.
        start, pending_rows = (step - 1) * batch_size + rows.start, list(range(len(rows)))
        inputs, targets = (torch.empty(len(rows), self.context, dtype=torch.int64) for _ in range(2))
        for data, fraction in self.stages:
            numerator, denominator = fraction.as_integer_ratio()
            counts = [position * numerator // denominator for position in range(start, start + len(pending_rows) + 1)]
            source_rows = [row for index, row in enumerate(pending_rows) if counts[index + 1] > counts[index]]
            pending_rows = [row for index, row in enumerate(pending_rows) if counts[index + 1] == counts[index]]
            if source_rows:
                offset = self.source_offsets.get(data.fingerprint, 0)
                positions = range(counts[0] + offset, counts[-1] + offset)
                inputs[source_rows], targets[source_rows] = data.train_batch(seed, 1, positions.stop, positions)
            start -= counts[0]
        return Batch(inputs, targets)

    def count_source_examples(self, example_count: int) -> dict[str, int]:
        counts = {}
        for data, fraction in self.stages:
            counts[data.fingerprint] = math.floor(example_count * fraction)
            example_count -= counts[data.fingerprint]
        return counts

    def held_out_size(self, split: Split) -> int:
        return sum(data.held_out_size(split) for data, _ in self.weighted_sources.values())

    def held_out_batch(self, split: Split, rows: range) -> Batch:
        """A split is the concatenation of the sources' splits."""
        batches, offset = [], 0
        for data, _ in self.weighted_sources.values():
            size = data.held_out_size(split)
            if source_rows := range(max(rows.start - offset, 0), min(rows.stop - offset, size)):
                batches.append(data.held_out_batch(split, source_rows))
            offset += size
        return Batch(*map(torch.cat, zip(*batches, strict=True)))


def _normalise_sources(sources: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Validate each source's keys and add the defaults of `type` and `weight`. Sorting makes their order irrelevant."""
    normalised = {}
    for name, keys in sorted(sources.items()):
        section = f"dataset.sources.{name}"
        if not re.fullmatch(r"[\w-]+", name):
            raise UserError(f"{section}: a source's name may have only letters, digits, hyphens and underscores")
        if not isinstance(keys, dict):
            raise UserError(f"{section}={keys!r} must have keys, as in {EXAMPLE_OVERRIDES}")
        arguments = dict(keys)
        source_type, weight = arguments.pop("type", "text"), arguments.pop("weight", 1)
        if str(source_type) not in SOURCE_TARGETS:
            raise UserError(f"{section}.type={source_type!r}: it must be one of {', '.join(SOURCE_TARGETS)}")
        if not isinstance(weight, int | float) or not 0 <= weight < math.inf:
            raise UserError(f"{section}.weight={weight!r}: it must be a number, 0 or greater")
        factory = ComponentFactory(section, arguments | {"_target_": SOURCE_TARGETS[source_type]})
        for key in arguments:
            if key not in factory.parameters or key in SHARED_KEYS:
                reason = f"all sources share dataset.{key}" if key in SHARED_KEYS else f"its type is {source_type}"
                raise UserError(f"there is no key {section}.{key}: {reason}")
        normalised[name] = {"type": source_type, "weight": float(weight), **factory.arguments}
    if not any(keys["weight"] for keys in normalised.values()):
        raise UserError(f"dataset=mixture needs a source whose weight is above 0, as in {EXAMPLE_OVERRIDES}")
    return normalised


def load_mixture(
    sources: Annotated[dict[str, Any], AfterValidator(_normalise_sources)],
    tokenizer: NonEmptyString | None = None,
    special_tokens: SpecialTokens = "declared",
    context: Context = 128,
    val_fraction: ValFraction = 0.05,
    val_tokens: PositiveInt = 65536,
    cache: str | None = None,
    output: str | None = None,
) -> Mixture:
    defaults: dict[str, Any] = {"tokenizer": tokenizer} if tokenizer else {}
    defaults |= dict(special_tokens=special_tokens, context=context, val_fraction=val_fraction, val_tokens=val_tokens)
    defaults |= dict(cache=cache, output=output, index_documents=True)
    loaded: dict[str, TokenData] = {}
    weights = {}
    for name, keys in _normalise_sources(sources).items():
        weights[name], target = keys.pop("weight"), SOURCE_TARGETS[keys.pop("type")]
        factory = ComponentFactory(f"dataset.sources.{name}", keys | {"_target_": target})
        with _name_source_in_errors(name):
            loaded[name] = factory.build(**factory.filter_kwargs(defaults))
    vocab_sizes = {name: data.model_arguments["vocab_size"] for name, data in loaded.items()}
    if len(set(vocab_sizes.values())) > 1:
        raise UserError(
            f"the sources have different vocabulary sizes ({', '.join(f'{n}: {s:,}' for n, s in vocab_sizes.items())})."
            " Set dataset.tokenizer to the tokenizer that wrote the token files, and omit their vocab_size"
        )

    filtered = dict(loaded)
    for name, data in loaded.items():
        others = [other for other in loaded.values() if other is not data]
        with _name_source_in_errors(name):
            if weights[name] and isinstance(data, TextData):
                text_sources = [other for other in others if isinstance(other, TextData)]
                filtered[name] = remove_held_out_text(data, text_sources, cache)
            elif weights[name] and isinstance(data, ChatData):
                for other in others:
                    if isinstance(other, ChatData):
                        data.remove_records(other.held_out_hashes)
    mixture = Mixture(filtered, weights)
    mixture.tokenizer = next((data.tokenizer for data in loaded.values() if data.tokenizer), None)
    chat_first = sorted(loaded.values(), key=lambda data: not isinstance(data, ChatData))  # it has the template in use
    mixture.encoder = next((data.encoder for data in chat_first if data.encoder), None)
    return mixture


@contextmanager
def _name_source_in_errors(name: str) -> Iterator[None]:
    """A source's messages name the keys under `dataset`, where a mixture has them under the source."""
    try:
        yield
    except UserError as error:
        message = SOURCE_KEY_PREFIX.sub(f"dataset.sources.{name}.", str(error)).replace(" dataset=", " type=")
        raise UserError(f"source {name}: {message}") from error
