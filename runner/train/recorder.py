"""Writes the files of a run directory, and forwards the metrics to the console and W&B. It runs on rank 0 only."""

__lazy_modules__ = ["runner.report"]  # matplotlib is slow to import

import math
import platform
import statistics
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import yaml

from runner.config import Config
from runner.launch.sweep import SweepJob
from runner.report import curves
from runner.runs import checkpoint, records, summaries, weights
from runner.runs.records import LayerRecord, MetricsRecord, Provenance, RunSummary, Segment, Settings
from runner.runs.run_directories import RunDirectory
from runner.system.files import flush_to_disk, remove_file, write_text
from runner.tracking.console import Console
from runner.tracking.wandb_logger import WandbLogger, is_under_sweep_agent
from runner.train.capture import find_capture_obstacle
from runner.train.experiment import Experiment, count_parameters

VERSIONED_PACKAGES = (
    *("anytime-runner", "torch", "torchvision", "numpy", "hydra-core", "datasets", "tokenizers", "wandb"),
    *("transformers", "timm"),
)


class Recorder:
    def __init__(
        self, directory: RunDirectory, experiment: Experiment, weights_fingerprint: str, console: Console
    ) -> None:
        """`weights_fingerprint` is that of the initial weights."""
        self.directory, self.config_hash = directory.path, directory.config_hash
        self.identity = identity = directory.identity
        self.experiment, self.config, self.console = experiment, experiment.config, console
        self.wandb_logger = WandbLogger(directory.path, console.print_lines)
        self.previous_wandb_link = (directory.summary or {}).get("wandb")
        self.has_printed_advice = False
        self.missing_steps: list[list[int]] = []
        self.last_row: MetricsRecord = {"step": 0}
        self.last_layer_rows: Sequence[Mapping[str, Any]] = []
        python_version: dict[str, str | None] = {"python": platform.python_version()}
        self.provenance = Provenance(
            versions=python_version | {name: _get_version(name) for name in VERSIONED_PACKAGES},
            hardware=experiment.hardware.get_description()
            | {"ranks": experiment.world.size, "compile": self.config.compile}
            | ({"cuda_graph": True} if self.config.cuda_graph and not find_capture_obstacle(experiment) else {}),
            fingerprints=dict(code=identity.code_digest, data=identity.data_fingerprint, weights=weights_fingerprint),
            sources=identity.source_digests,
            start=identity.initial_sketch,
            earlier=[],
        )
        if identity.data_timestamps:
            self.provenance["data_timestamps"] = identity.data_timestamps

    def start_run(self, step: int, segments: list[Segment], sweep_job: SweepJob | None) -> None:
        """Truncate the records to `step`, which `segments` trained. The loop logs that step's metrics again."""
        self.provenance["earlier"] = segments
        rows = self._truncate_records(records.METRICS, end_step=step)
        self._truncate_records(records.FACTORS, end_step=step + 1 if step else 0)
        self.last_layer_rows = [
            row for row in self._truncate_records(records.LAYERS, step + 1 if step else 0) if row["step"] == step
        ]
        self.missing_steps = summaries.find_missing_steps(
            rows, self.identity.settings["train"], before=step, after=self.experiment.origin["step"]
        )
        config = _get_redacted_config(self.config)
        write_text(self.directory / records.CONFIG, yaml.safe_dump(config, sort_keys=False, allow_unicode=True))
        # The curves are stale until `finish_run` redraws them. Exports stay until newer ones replace them.
        remove_file(self.directory / records.CURVES)
        if not step:
            remove_file(self.directory / records.CHECKPOINT)
        self.last_row = {"step": step}
        summary = self._build_summary("running") | {"wandb": self.previous_wandb_link}
        self.wandb_logger.open_run(config, summary, *((sweep_job.group, sweep_job.label) if sweep_job else ()))
        self._write_summary("running")

    def log_metrics(self, row: MetricsRecord) -> None:
        alignments = [layer.get("alignment") for layer in self.last_layer_rows if layer["step"] == row["step"]]
        if alignments := [value for value in alignments if value is not None and math.isfinite(value)]:
            row = row | {"sf/alignment": statistics.fmean(alignments)}
        self.last_row = row
        records.append_rows(self.directory / records.METRICS, [row])
        if "val/loss" in row:
            self._write_summary("running")
        self.wandb_logger.log_row(row)
        self.console.update_progress(row)

    def log_layers(self, step: int, rows: list[LayerRecord]) -> None:
        self.last_layer_rows = rows
        records.append_rows(self.directory / records.LAYERS, rows)
        self.wandb_logger.log_layers(step, rows)

    def log_factors(self, step: int, factor_stats: list[Any]) -> None:
        rows = [{"step": step, **vars(factor)} for factor in factor_stats if factor.checks]
        records.append_rows(self.directory / records.FACTORS, rows)
        self.wandb_logger.log_factors(step, rows)
        adapter = self.experiment.optimizer_adapter
        if not self.has_printed_advice and (advice := adapter.get_damping_advice(factor_stats)):
            self.has_printed_advice = True
            self.console.print_lines(advice)

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        for path in self.directory.glob("*.jsonl"):  # after a power failure, the records must reach the checkpoint
            flush_to_disk(path)
        segment = Segment(
            until_step=state["step"],
            hardware=self.provenance["hardware"],
            code=self.identity.code_digest,
            sources=self.identity.source_digests,
        )
        segments = [*self.provenance["earlier"], segment]
        history = {"lineage": self.config_hash, "start": self.identity.initial_sketch, "stretches": segments}
        history["facts"] = self.experiment.weight_metadata.to_json()
        if state["step"] in self.config.train.checkpoint_at:  # first, so that a run killed between the two repeats it
            checkpoint.save_checkpoint(self.directory / records.get_checkpoint_name(state["step"]), state | history)
        checkpoint.save_checkpoint(self.directory / records.CHECKPOINT, state | history)

    def finish_run(self, status: str, is_preempted: bool) -> RunSummary:
        """Finish W&B before writing `status`, so that a run killed between the two is resumed and uploaded in full."""
        self.console.close_progress()
        self.wandb_logger.finish_run(status, self.last_row, is_preempted)
        self._write_summary(status)
        if not is_preempted:
            _ensure_curves(self.directory, self.config)
        return records.read_summary(self.directory)

    def record_failure(self, error: BaseException) -> None:
        status = "stopped" if isinstance(error, KeyboardInterrupt) else "failed"
        self.console.close_progress()
        self.wandb_logger.finish_run(status, self.last_row)
        self._write_summary(status, error=self.config.redactor.redact_text(f"{type(error).__name__}: {error}"))

    def _truncate_records(self, file_name: str, end_step: int) -> list[MetricsRecord]:
        """Keep and return the rows whose step is below `end_step`."""
        path = self.directory / file_name
        rows = [row for row in records.read_rows(path) if row["step"] < end_step] if end_step else []
        if path.exists():
            records.write_rows(path, rows)
        return rows

    def _write_summary(self, status: str, **extra_fields: Any) -> None:
        records.write_summary(self.directory, self._build_summary(status) | extra_fields)

    def _build_summary(self, status: str) -> RunSummary:
        model_step = weights.read_export_header(self.directory / records.MODEL).get("step")
        return {
            "status": status,
            **self.last_row,
            "key": self.identity.key,
            "lineage": self.config_hash,
            "parameter_count": count_parameters(self.experiment.model),
            **(self.experiment.parent.to_summary_fields() if self.experiment.parent else {}),
            "schedule_free": self.experiment.optimizer_adapter.is_schedule_free,
            "batch_norm": self.identity.micro_batch_sizes is not None,
            "model_step": None if model_step is None else int(model_step),
            "missing_steps": self.missing_steps,
            "copies_left_out": self.experiment.data.copies_left_out,
            "settings": self.identity.settings,
            "provenance": self.provenance,
            "wandb": self.wandb_logger.link,
        }


def sync_completed_run(run_directory: Path, config: Config, console: Console) -> None:
    """Draw missing curves. Upload the metrics if W&B may lack rows, or if a sweep agent awaits the result."""
    _ensure_curves(run_directory, config)
    summary = records.read_summary(run_directory)
    link = None if is_under_sweep_agent() else summary.get("wandb")
    if is_under_sweep_agent() or (link and link.get("behind")):
        rows = records.read_rows(run_directory / records.METRICS)
        logger = WandbLogger(run_directory, console.print_lines)
        logger.open_run(_get_redacted_config(config), summary | {"wandb": link})
        logger.finish_run(summary["status"], rows[-1] if rows else {})
        if link:
            records.write_summary(run_directory, summary | {"wandb": logger.link})


def _get_redacted_config(config: Config) -> Settings:
    return config.redactor.redact_config(config.model_dump(mode="json"))


def _ensure_curves(run_directory: Path, config: Config) -> None:
    if config.curves and not (run_directory / records.CURVES).exists():
        curves.draw_curves(run_directory)


@cache
def _get_version(package: str) -> str | None:
    try:
        return version(package)
    except PackageNotFoundError:  # an optional package, or this project in a clone that was never installed
        return None
