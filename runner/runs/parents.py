"""Reads the checkpoint that `continue_from` names or, once that is deleted, what its children recorded about it."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.runs import checkpoint, records, summaries
from runner.runs.records import ParentRecord, Progress, RunSummary


@dataclass(frozen=True)
class Parent:
    checkpoint_path: Path  # absolute
    record: ParentRecord
    progress: Progress
    directory: Path  # the parent's run directory or, if the checkpoint is deleted, that of a child
    summary: RunSummary | None = None  # None if the checkpoint is deleted
    state: dict[str, Any] = field(default_factory=dict)  # cleared once it has been loaded or is not needed

    def to_summary_fields(self) -> dict[str, Any]:
        return {"parent": self.record, "origin": {"checkpoint": str(self.checkpoint_path), "progress": self.progress}}


def get_order_key(data_fingerprint: str, seed: int) -> str:
    """Return the key of `Progress.positions`, which identifies one order of the training examples."""
    return f"{data_fingerprint}-seed{seed}"


def find_parents(continue_from: str, output_directory: Path, mmap: bool) -> list[Parent]:
    """Return the one parent if its checkpoint exists. Otherwise return each that a run in `output_directory` records.

    There can be several, since a run's checkpoint.pt changes while it trains.
    """
    path = Path(continue_from).expanduser().resolve()
    if path.is_dir() or (not path.exists() and path.suffix != ".pt"):
        path /= records.CHECKPOINT
    if path.exists():
        return [_read_parent(path, mmap)]
    parents = {}
    for summary_path in sorted(output_directory.glob(f"*/{records.SUMMARY}")):
        with suppress(UserError, KeyError):  # a damaged run, or one without a parent
            summary = records.read_summary(summary_path.parent)
            if _is_same_checkpoint(Path(summary["origin"]["checkpoint"]), path):
                record, progress = summary["parent"], summary["origin"]["progress"]
                key = record["step"], record["checkpoint_digest"], summaries.get_data_fingerprint(summary)
                parents[key] = Parent(path, record, progress, summary_path.parent)
    if not parents:
        raise build_missing_error(path)
    return [parents[key] for key in sorted(parents, reverse=True)]


def build_missing_error(checkpoint_path: Path) -> UserError:
    directory = checkpoint_path.parent
    if not directory.is_dir():
        problem = f"there is no run {directory}"
    elif names := ", ".join(sorted(path.name for path in directory.glob("checkpoint*.pt"))):
        problem = f"{directory} has no {checkpoint_path.name}, but it has {names}"
    else:
        problem = f"{directory} has no {checkpoint_path.name}"
    return UserError(f"continue_from: {problem}, and output holds no run of this command to resume")


def _is_same_checkpoint(recorded: Path, requested: Path) -> bool:
    """A run's generated name identifies it, even if the output directory has been moved."""
    has_run_name = bool(records.RUN_NAME.search(recorded.parent.name))
    return recorded == requested or (has_run_name and recorded.parts[-2:] == requested.parts[-2:])


def _read_parent(path: Path, mmap: bool) -> Parent:
    directory = path.parent
    if path.suffix != ".pt" or not (directory / records.SUMMARY).is_file():
        raise UserError(
            f"continue_from needs a run directory, or a checkpoint beside its run's {records.SUMMARY}, and {path} is"
            " neither. init_from starts from a file of weights"
        )
    summary = records.read_summary(directory)
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
        state = checkpoint.load_checkpoint(path, mmap)
        if not os.path.samestat(os.fstat(file.fileno()), path.stat()):
            raise UserError(f"continue_from: {path} was replaced while it was read. Repeat the command")
    if state.get("lineage") != summary["lineage"]:
        raise UserError(f"continue_from: {path} was not written by the run in {directory}")
    record = ParentRecord(path=str(directory), step=state["step"], checkpoint_digest=digest, key=summary["key"])
    progress = state.get("progress") or _recover_progress(state, summary, directory)
    return Parent(path, record, progress, directory, summary, state)


def _recover_progress(state: dict[str, Any], summary: RunSummary, directory: Path) -> Progress:
    """A checkpoint of format 1 or 2 has only its step, but its run had one batch size and one data set."""
    settings = summary["settings"]
    example_count = state["step"] * settings["train"]["batch_size"]
    rows = [summary] if summary.get("examples") else records.read_rows(directory / records.METRICS)
    tokens_per_example = next((row["tokens"] // row["examples"] for row in rows if row.get("tokens")), 0)
    return Progress(
        step=state["step"],
        examples=example_count,
        tokens=example_count * tokens_per_example,
        flops=None,
        seconds=state["seconds"][0],
        positions={get_order_key(summaries.get_data_fingerprint(summary), settings["seed"]): example_count},
    )
