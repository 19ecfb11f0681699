"""Aggregates factors.jsonl by layer and step, into a table of bounded size."""

import json
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby
from math import exp, log
from pathlib import Path
from statistics import fmean
from typing import TypedDict

from runner.runs.records import FactorRecord


class LayerRecord(TypedDict):
    step: int
    layer: str
    damping: float  # the geometric mean over the layer's factors, which span orders of magnitude
    refreshes: int
    refresh_rate: float


def build_layer_table(factors_path: Path, max_rows: int) -> list[LayerRecord]:
    """Return the rows of evenly spaced checks and of the last check. Counts are cumulative, so none is lost."""
    sampled_checks: list[list[LayerRecord]] = []
    last_check: list[LayerRecord] = []
    stride = 1
    with factors_path.open(encoding="utf-8") as file:
        rows = (json.loads(line) for line in file if line.endswith("\n"))
        for index, (_, step_factors) in enumerate(groupby(rows, lambda row: row["step"])):
            last_check = aggregate_by_layer(step_factors)
            if index % stride == 0:
                sampled_checks.append(last_check)
            if (len(sampled_checks) + 1) * len(last_check) > max_rows:
                sampled_checks, stride = sampled_checks[::2], 2 * stride
    earlier_rows = [row for check in sampled_checks if check is not last_check for row in check]
    return (earlier_rows + last_check)[-max_rows:]


def aggregate_by_layer(step_factors: Iterable[FactorRecord]) -> list[LayerRecord]:
    factors_by_layer = defaultdict(list)
    for factor in step_factors:
        factors_by_layer[factor["name"]].append(factor)
    return list(map(_aggregate_factors, factors_by_layer.values()))


def _aggregate_factors(factors: list[FactorRecord]) -> LayerRecord:
    step, layer = factors[0]["step"], factors[0]["name"]
    checks = sum(factor["checks"] for factor in factors)
    refreshes = sum(factor["refreshes"] for factor in factors)
    dampings = [factor["damping"] for factor in factors]
    damping = exp(fmean(map(log, dampings))) if all(dampings) else 0.0
    return LayerRecord(step=step, layer=layer, damping=damping, refreshes=refreshes, refresh_rate=refreshes / checks)
