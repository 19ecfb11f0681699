"""What a weight matrix's name says about its position in a model, and the statistics that layers.jsonl has for it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

LAYER_STATISTICS = {
    "weight_rms": "weight RMS",
    "gradient_rms": "gradient RMS",
    "update_rms": "update RMS",
    "update_spectral_norm": "update spectral norm",
    "update_stable_rank": "update stable rank",
    "update_weight_cosine": "cosine of update and weights",
}

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")  # a component of a dotted name that is a number


class MatrixName(NamedTuple):
    """The examples are for "blocks.3.query.weight"."""

    label: str  # "blocks.3.query"
    role: str  # "blocks.all.query", which the same matrix of every block shares
    block: str | None  # "blocks.3"; None for a matrix whose name has no index


def parse_matrix_name(name: str) -> MatrixName:
    label = name.removesuffix(".weight")
    index = _INDEX.search(label)
    return MatrixName(label, _INDEX.sub("all", label), label[: index.end()] if index else None)


def sort_naturally(names: Iterable[str]) -> list[str]:
    """Sort "blocks.2" before "blocks.10"."""
    return sorted(names, key=lambda name: pad_indices(name, 9))


def pad_indices(name: str, width: int) -> str:
    return _INDEX.sub(lambda index: index[0].zfill(width), name)
