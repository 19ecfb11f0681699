"""Reads and writes the text files of a run directory, and defines their types. Does not import torch."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from runner.errors import UserError
from runner.runs import migrations
from runner.system.files import append_text, write_text

FORMAT = 3

CONFIG = "config.yaml"
SUMMARY = "summary.json"
METRICS = "metrics.jsonl"
FACTORS = "factors.jsonl"
LAYERS = "layers.jsonl"
MODEL = "model.safetensors"
CHECKPOINT = "checkpoint.pt"
CURVES = "curves.png"

REPORT_MANIFEST = ".written"  # lists the files that a report wrote to its directory

RUN_NAME = re.compile(r"-seed\d+-\d+steps-[0-9a-f]{10}(-\d+)?$")

FINAL_STATUSES = ("finished", "diverged")  # a run with one of these statuses is never trained again


# The keys of these three depend on the config or on the task, so they are not TypedDicts.
type Settings = dict[str, Any]  # a resolved config, one section of it, or the part of it that identifies a run
type MetricsRecord = dict[str, Any]  # a line of metrics.jsonl: "step", and each metric by name
type RunSummary = dict[str, Any]  # summary.json: the last MetricsRecord, plus "status", "settings" and "provenance"


class FactorRecord(TypedDict):
    """A line of factors.jsonl: one Kronecker factor at one check. The counts are cumulative."""

    step: int
    name: str
    block: int
    side: str
    damping: float
    proxy: float | None
    checks: int
    refreshes: int
    failures: int
    mean_eigenvalue: NotRequired[float]  # absent in format 1


class LayerRecord(TypedDict):
    """A line of layers.jsonl: one weight matrix at one step. The weights are those from before the step."""

    step: int
    name: str
    weight_rms: float
    gradient_rms: float
    update_rms: float
    update_spectral_norm: float
    update_stable_rank: float  # this value and the following are None in the file if they are undefined
    update_weight_cosine: float
    alignment: NotRequired[float]  # only under a schedule-free matrix rule


class ParentRecord(TypedDict):
    """The checkpoint from which `continue_from` started a run. Its summary stores this as "parent"."""

    path: str  # the parent's run directory, absolute
    step: int
    checkpoint_digest: str
    key: str


class Progress(TypedDict):
    """The counts at one step, from the start of the run's first ancestor."""

    step: int
    examples: int
    tokens: int
    flops: int | None  # None if they were not counted
    seconds: float  # time/train
    positions: dict[str, int]  # the number of examples drawn in each order; see `parents.get_order_key`


class WeightSketch(TypedDict):
    """Random projections of a model's weights; see `identity.compute_sketch`."""

    tensors: int  # the number of tensors
    sketch: list[float]


class Segment(TypedDict):
    """The consecutive steps of a run that one launch trained. A checkpoint stores them as "stretches"."""

    until_step: NotRequired[int]  # absent for a summary's last segment
    hardware: dict[str, Any]
    code: str
    sources: NotRequired[dict[str, str] | None]  # absent or None in format 1


class Provenance(TypedDict):
    versions: dict[str, str | None]
    hardware: dict[str, Any]
    fingerprints: dict[str, str]  # of "code", "data" and the initial "weights"
    sources: NotRequired[dict[str, str]]  # absent in format 1
    start: NotRequired[WeightSketch]  # absent in format 1
    data_timestamps: NotRequired[str]  # only if the data's fingerprint samples its files
    earlier: list[Segment]


def get_export_name(step: int | str) -> str:
    return f"model-step{step}.safetensors"


def get_checkpoint_name(step: int | str) -> str:
    """Return the name of a checkpoint that `train.checkpoint_at` keeps."""
    return f"checkpoint-step{step}.pt"


def is_run_or_report(directory: Path) -> bool:
    """A run is recognised by its directory's name, since its files are written after the directory is created."""
    return bool(RUN_NAME.search(directory.name)) or (directory / REPORT_MANIFEST).exists()


def write_summary(directory: Path, summary: RunSummary) -> None:
    write_text(directory / SUMMARY, json.dumps(replace_non_finite({"format": FORMAT, **summary}), indent=2) + "\n")


def read_summary(directory: Path) -> RunSummary:
    path = directory / SUMMARY
    try:
        summary = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: {error}") from error
    if not isinstance(summary, dict) or not {"format", "status", "step", "settings", "provenance"} <= summary.keys():
        raise UserError(f"{path} is not the summary of a run")
    check_format(path, summary["format"])
    try:
        if summary["format"] == 1:
            summary = migrations.upgrade_format1_summary(summary, directory / MODEL)
        return summary | {"settings": migrations.rename_moved_targets(summary["settings"])}
    except (KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged: it lacks a field ({error})") from error


def check_format(path: Path, version: Any) -> None:
    if version not in range(1, FORMAT + 1):
        raise UserError(f"{path} has format {version}, and this release reads formats 1 to {FORMAT}")


def append_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    append_text(path, _format_json_lines(rows))


def write_rows(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, _format_json_lines(rows))


def read_rows(path: Path) -> list[MetricsRecord]:
    return list(iter_rows(path))


def iter_rows(path: Path) -> Iterator[MetricsRecord]:
    """Parse a JSON Lines file, which may be missing. An unterminated last line, which a kill can leave, is ignored.

    It needs constant memory, since the trace of a large model has millions of lines.
    """
    if not path.exists():
        return
    try:
        with path.open("rb") as file:
            for row in (json.loads(line.decode()) for line in file if line.endswith(b"\n")):
                if not isinstance(row, dict) or not isinstance(row.get("step"), int):
                    raise UserError(f"{path} is damaged: a line has no step")
                yield row
    except (OSError, ValueError) as error:
        raise UserError(f"{path} is damaged: it does not hold one JSON object a line") from error


def _format_json_lines(rows: Iterable[Mapping[str, Any]]) -> str:
    return "".join(json.dumps(replace_non_finite(row)) + "\n" for row in rows)


def replace_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None at any depth."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
