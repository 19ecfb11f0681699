"""Finds run directories and reads them."""

import json
import math
import os
from collections import Counter
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from runner.errors import UserError
from runner.report.values import Values, format_key, format_values
from runner.runs import records, summaries
from runner.runs.ancestors import find_stages, get_branch_step, has_same_validation
from runner.runs.records import MetricsRecord, RunSummary, Settings
from runner.system import batch_partition
from runner.system.files import compute_digest

LOSS = "val/loss"
TIME = "time/train"
PARENT_SEED = "parent_seed"  # a key of `Run.values`, for children that differ in their seed and share a parent

CURVE_METRICS = [
    *(LOSS, TIME, "step", "examples", "tokens", "flops", "train/loss", "val/loss_ema", "sf/z_rms", "sf/alignment"),
    *("foam/damping_left", "foam/damping_right", "foam/refresh_rate"),
]
# Keys of `train` that cannot change the weights. Under BatchNorm the last can, so `compare` uses `micro_batch_sizes`.
_INERT_TRAIN_KEYS = ["eval_every", "log_every", "export_at", "checkpoint_at", "ema", "micro_batch_size"]


class SkippedRun(NamedTuple):
    name: str
    reason: str


class Parent(NamedTuple):
    """What a run that `continue_from` started knows about the run that it continues."""

    name: str
    step: int  # of the branch
    run: "Run | None" = None  # None if it is deleted or damaged
    is_data_change: bool = False
    changed_keys: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Run:
    directory: Path
    name: str
    status: str
    step: int
    optimizer: str
    seed: int
    steps: int
    batch_size: int
    parameter_count: int | None  # released runs lack it
    workload: str
    title: str  # the names of the model and the data set
    values: Values  # all the other settings that determine the trajectory
    has_batch_norm: bool
    micro_batch_sizes: str  # the forward passes of a step and their examples, such as "2×8"
    weight_sketch: dict[str, Any] | None  # of the initial weights
    gaps: list[list[int]]  # the ranges of steps that its metrics lack
    schedule_free: bool
    code: str
    sources: set[tuple[str, str]]  # each module's name and digest
    hardware: str | None  # what its times were measured on; None if that changed at a resume
    mtime: float  # of its summary
    final_metrics: dict[str, float]
    columns: dict[str, np.ndarray]  # an entry for each logged step; NaN where there is no value
    summary: RunSummary
    parent: Parent | None = None

    @property
    def ancestors(self) -> list[Parent]:
        """Oldest first."""
        return [*(self.parent.run.ancestors if self.parent.run else []), self.parent] if self.parent else []

    @property
    def root(self) -> "Run":
        """The oldest ancestor that could be read, or else the run itself."""
        return next((parent.run for parent in self.ancestors if parent.run), self)

    @property
    def example_count(self) -> int:
        """At the last planned step. An ancestor may have had another batch size."""
        steps, examples = self.get_series("examples")
        return int(
            examples[-1] + (self.steps - steps[-1]) * self.batch_size if steps.size else self.steps * self.batch_size
        )

    def get_series(self, metric: str) -> tuple[np.ndarray, np.ndarray]:
        """The steps at which `metric` has a finite value, and those values."""
        is_finite = np.isfinite(self.columns[metric])
        return self.columns["step"][is_finite], self.columns[metric][is_finite]

    @property
    def loss(self) -> float:
        """The final validation loss; infinite if the run diverged."""
        if self.status == "diverged":
            return math.inf
        return self.final_metrics.get(LOSS, float(self.columns[LOSS][-1]))  # data.json rounds the columns

    def truncate_at(self, step: int) -> "Run":
        """The run as if it had been planned to end at `step`."""
        if step >= self.steps:
            return self
        columns = {metric: values[self.columns["step"] <= step] for metric, values in self.columns.items()}
        if step not in self.get_series(LOSS)[0]:  # it diverged earlier, or was not evaluated there
            return replace(self, steps=step, columns=columns, final_metrics={})
        metrics = {metric: float(values[-1]) for metric, values in columns.items() if np.isfinite(values[-1])}
        return replace(self, status="finished", step=step, steps=step, columns=columns, final_metrics=metrics)


def load_runs(root: Path) -> tuple[list[Run], list[SkippedRun]]:
    """Return the readable runs in or beneath `root`, and the damaged ones."""
    if not root.is_dir():
        raise UserError(f"{root} is not a directory")
    runs, skipped = [], []
    for directory in _find_run_directories(root):
        name = root.resolve().name if directory == root else directory.relative_to(root).as_posix()
        try:
            runs.append(load_run(directory, name))
        except UserError as error:
            skipped.append(SkippedRun(name, str(error).replace(f"{directory}{os.sep}", "")))
    return runs, skipped


def load_run(directory: Path, name: str) -> Run:
    """Read a run, and join it to its ancestors. A damaged ancestor counts as a deleted one."""
    if not (directory / records.SUMMARY).exists():
        raise UserError(f"half-written: it has no {records.SUMMARY}")
    summary, parent = records.read_summary(directory), None
    for stage in find_stages(directory, summary)[:-1]:
        try:
            parent = _join_parent(_read_run(stage.directory, stage.directory.name, stage.summary), parent)
        except UserError:
            parent = None
    return _join_parent(_read_run(directory, name, summary), parent)


def _join_parent(run: Run, parent: Run | None) -> Run:
    """A child is ranked only with runs that saw the same data, and averaged only with those of the same history."""
    if not (step := get_branch_step(run.summary)):
        return run
    link = run.summary["parent"]
    if parent is None:
        workload = _add_history(run.workload, [link["key"], step])
        title = f"{run.title}, after {step} steps of a missing run"
        return replace(run, workload=workload, title=title, parent=Parent(Path(link["path"]).name, step))

    is_data_change = not has_same_validation(run.summary, parent.summary)
    workload_changes = {
        "data": is_data_change,
        "model": run.summary["settings"]["model"] != parent.summary["settings"]["model"],
        "batch size": run.batch_size != parent.batch_size,
    }
    workload, title = parent.workload, parent.title
    if any(workload_changes.values()):
        workload = _add_history(run.workload, [parent.workload, parent.batch_size, step])
        title = f"{run.title}, after {step} steps" + (" on other data" if is_data_change else "")
        title += f" at batch size {parent.batch_size}" if workload_changes["batch size"] else ""

    # A schedule's other keys exist only for some schedule.name, which is listed if it differs.
    keys = [key for key in parent.values | run.values if key in parent.values or not key.startswith("schedule.")]
    parent_values = {key: parent.values.get(key) for key in keys if parent.values.get(key) != run.values.get(key)}
    changed_keys = [key for key, is_changed in workload_changes.items() if is_changed]
    changed_keys += [format_key(key) for key in parent_values if key != "parent"]
    changed_keys += ["seed"] if run.seed != parent.seed else []
    if parent.values["schedule.name"] != "constant":
        parent_values["steps"] = parent.steps
    return replace(
        run,
        workload=workload,
        title=title,
        values=run.values
        | {"parent": f"step {step}" + (f" ({format_values(parent_values)})" if parent_values else "")},
        columns=run.columns if is_data_change else _join_columns(parent.columns, run.columns, step),
        gaps=[[first, min(last, step)] for first, last in parent.gaps if first <= step] + run.gaps,
        weight_sketch=parent.weight_sketch,
        sources=parent.sources | run.sources,
        code="+".join(dict.fromkeys(f"{parent.code}+{run.code}".split("+"))),
        hardware=run.hardware if run.hardware == parent.hardware else None,
        parent=Parent(parent.name, step, parent, is_data_change, tuple(changed_keys)),
    )


def _add_history(workload: str, history: Any) -> str:
    data, sections, secret_digests = json.loads(workload)
    return json.dumps([data, sections | {"history": compute_digest(history)[:6]}, secret_digests], sort_keys=True)


def _join_columns(parent: dict[str, np.ndarray], child: dict[str, np.ndarray], step: int) -> dict[str, np.ndarray]:
    """Prepend the parent's rows up to `step`. Where both have a value at that step, the child's counts."""
    steps = np.union1d(parent["step"][parent["step"] <= step], child["step"])
    columns = {metric: np.full(len(steps), np.nan) for metric in child}
    for source, last_step in ((parent, step), (child, math.inf)):
        for metric in columns.keys() & source.keys():
            is_used = (source["step"] <= last_step) & ~np.isnan(source[metric])
            columns[metric][np.searchsorted(steps, source["step"][is_used])] = source[metric][is_used]
    return columns


def _read_run(directory: Path, name: str, summary: RunSummary) -> Run:
    rows = records.read_rows(directory / records.METRICS)
    try:
        return parse_run(directory, name, summary, rows, (directory / records.SUMMARY).stat().st_mtime)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise UserError(f"damaged: its records lack a field or hold a wrong value ({error})") from error


def flatten_scalars(settings: Settings) -> Values:
    return {key: leaf for key, leaf in summaries.flatten_dict(settings).items() if not isinstance(leaf, dict | list)}


def _find_run_directories(root: Path) -> list[Path]:
    directories, visited = [], set()
    run_files = {records.SUMMARY, records.METRICS, records.CONFIG, records.CHECKPOINT}
    for path, subdirectories, files in os.walk(root, followlinks=True):
        is_new = (real_path := Path(path).resolve()) not in visited
        is_searched = is_new and not (Path(path).name == "wandb" and "latest-run" in subdirectories)  # has config.yaml
        subdirectories[:] = sorted(name for name in subdirectories if is_searched and not name.startswith("."))
        if is_new and run_files & set(files):
            directories.append(Path(path))
        visited.add(real_path)
    return directories


def parse_run(directory: Path, name: str, summary: RunSummary, rows: list[MetricsRecord], mtime: float) -> Run:
    settings, provenance = summary["settings"], summary["provenance"]
    if settings["train"]["steps"] and not (settings.get("init_from") or settings["model"].get("pretrained") is True):
        # The loss of random weights would flatten every figure, and falsify interpolation up to the first evaluation.
        rows = [row for row in rows if row["step"]]
    metrics = [*CURVE_METRICS, *summaries.filter_task_metrics(chain(summary, *rows))]
    columns = {metric: np.array([row.get(metric) for row in rows], dtype=float) for metric in metrics}
    if (np.diff(columns["step"]) <= 0).any():
        raise UserError(f"damaged: {records.METRICS} repeats a step or goes back")
    status = str(summary["status"])
    if status == "finished":
        if not rows or rows[-1]["step"] != settings["train"]["steps"] or LOSS not in rows[-1]:
            raise UserError(f"half-written: {records.METRICS} does not end with the last step's validation loss")
        if not np.isfinite(columns[LOSS][-1]):
            status = "diverged"
        elif not np.isfinite(columns[TIME] + columns["examples"]).all():
            raise UserError(f"damaged: a line of {records.METRICS} lacks its time or its examples")

    segments, train = summaries.get_segments(summary), settings["train"]
    # Format 1 has one digest for the runner and its plug-ins, which compares only between runs of the same plug-ins.
    joint_name = " and ".join(["runner", *summaries.find_plug_in_targets(settings)])
    sources = [segment.get("sources") or {joint_name: segment["code"]} for segment in segments]
    size_counts = Counter(batch_partition.get_micro_batch_sizes(train, provenance["hardware"]["ranks"]))
    hardware = {_describe_hardware(segment["hardware"], train.get("micro_batch_size")) for segment in segments}
    gaps = summaries.find_missing_steps(rows, train, rows[-1]["step"] if rows else 0)
    branch_step = get_branch_step(summary)
    return Run(
        directory=directory,
        name=name,
        status=status,
        step=int(summary["step"]),
        optimizer=str(settings["names"]["optimizer"]),
        seed=int(settings["seed"]),
        steps=int(train["steps"]),
        batch_size=int(train["batch_size"]),
        parameter_count=summary.get("parameter_count"),
        workload=summaries.get_workload_key(summary),
        title=f"{settings['names']['model']} on {settings['names']['dataset']}",
        values=_extract_values(settings) | {"precision": summaries.describe_precision(summary)},
        has_batch_norm=bool(summary.get("batch_norm")),
        micro_batch_sizes=" + ".join(f"{count}×{size}" for size, count in size_counts.items()),
        weight_sketch=provenance.get("start"),
        gaps=[[max(first, branch_step + 1), last] for first, last in gaps if last > branch_step],
        sources={item for digests in sources for item in digests.items()},
        schedule_free=bool(summary["schedule_free"]),
        code="+".join(dict.fromkeys(segment["code"][:12] for segment in segments)),
        hardware=hardware.pop() if len(hardware) == 1 else None,
        mtime=mtime,
        final_metrics={key: float(value) for key, value in summary.items() if "/" in key and value is not None},
        columns=columns,
        summary=summary,
    )


def _extract_values(settings: Settings) -> Values:
    excluded_sections = ("names", "seed", "model", "dataset", "continue_from")  # the last differs between seeds
    sections = {key: value for key, value in settings.items() if key not in excluded_sections}
    excluded_keys = [*_INERT_TRAIN_KEYS, "steps", "batch_size"]  # the last two are fields of `Run`
    sections["train"] = {key: value for key, value in settings["train"].items() if key not in excluded_keys}
    secret_digests = sections.pop("environment", {})
    values = flatten_scalars(sections)
    values |= {key: f"{values[key]} ({digest[:6]})" for key, digest in secret_digests.items() if key in values}
    if values.get("optimizer.warmup_steps") == values.get("train.warmup_steps"):
        values.pop("optimizer.warmup_steps", None)
    if values["schedule.name"] != "wsd":
        values.pop("schedule.decay_share", None)
    if values["schedule.name"] == "constant":
        values.pop("schedule.final", None)
    return values


def _describe_hardware(hardware: dict[str, Any], micro_batch_size: int | None) -> str:
    parts = [str(hardware["name"]), *(f"{key}={hardware[key]}" for key in ("threads", "ranks", "precision"))]
    if hardware["compile"]:
        parts.append("compiled")
    if hardware.get("cuda_graph"):
        parts.append("CUDA graphs")
    if micro_batch_size:
        parts.append(f"micro_batch_size={micro_batch_size}")
    return ", ".join(parts)
