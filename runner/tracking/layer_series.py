"""Turns one step's rows of layers.jsonl or factors.jsonl into a bounded number of scalar series."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import batched
from statistics import median
from typing import Any

from runner.runs.matrix_names import LAYER_STATISTICS, pad_indices, parse_matrix_name, sort_naturally
from runner.tracking.factor_table import aggregate_by_layer

MAX_SERIES = 30  # for each statistic, apart from OTHER_SERIES
OTHER_SERIES = "other"
FACTOR_STATISTICS = ("damping", "refreshes")


class LayerSeries:
    """A key is "layer_STATISTIC/SERIES". It has one slash, so W&B makes a section for each statistic."""

    def __init__(self) -> None:
        self.series_names: dict[str, dict[str, list[str]]] = {}  # by statistic, and then by matrix

    def summarize_layers(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
        return self._summarize_matrices({row["name"]: row for row in rows}, LAYER_STATISTICS)

    def summarize_factors(self, rows: Sequence[Any]) -> dict[str, float]:
        return self._summarize_matrices({row["layer"]: row for row in aggregate_by_layer(rows)}, FACTOR_STATISTICS)

    def _summarize_matrices(self, rows: Mapping[str, Mapping[str, Any]], statistics: Iterable[str]) -> dict[str, float]:
        """The first rows fix the series, so that matrices that are traced only later cannot exceed the limit."""
        samples = defaultdict(list)
        for statistic in statistics if rows else ():
            if statistic not in self.series_names:
                self.series_names[statistic] = assign_series(list(rows))
            for name, row in rows.items():
                if (value := row.get(statistic)) is not None and math.isfinite(value):
                    for series in self.series_names[statistic].get(name, [OTHER_SERIES]):
                        samples[f"layer_{statistic}/{series}"].append(value)
        return {key: median(values) for key, values in samples.items()}


def assign_series(names: Sequence[str]) -> dict[str, list[str]]:
    """Return the series that each matrix counts in: its own, or beyond MAX_SERIES, its role's and its depth's."""
    matrices = {name: parse_matrix_name(name) for name in names}
    blocks = sort_naturally({matrix.block for matrix in matrices.values() if matrix.block})
    width = max((len(block.rpartition(".")[2]) for block in blocks), default=0)  # W&B sorts panels alphabetically
    if len(names) <= MAX_SERIES:
        return {name: [pad_indices(matrix.label, width)] for name, matrix in matrices.items()}
    roles = list(dict.fromkeys(matrix.role for matrix in matrices.values()))[: MAX_SERIES // 2]
    depth_series = {
        block: [_format_block_range(pad_indices(batch[0], width), pad_indices(batch[-1], width))]
        for batch in batched(blocks, math.ceil(len(blocks) / (MAX_SERIES // 2)) or 1)
        for block in batch
    }
    return {
        name: [matrix.role if matrix.role in roles else OTHER_SERIES, *depth_series.get(matrix.block or "", [])]
        for name, matrix in matrices.items()
    }


def _format_block_range(first: str, last: str) -> str:
    """Return "blocks.03-05" for "blocks.03" and "blocks.05"."""
    return first if first == last else f"{first}-{last.removeprefix(first.rpartition('.')[0] + '.')}"
