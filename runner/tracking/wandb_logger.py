"""Logs a run to Weights & Biases. The local files are the complete record, so no error here stops training."""

__lazy_modules__ = ["wandb", "runner.report"]

import heapq
import json
import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import groupby, islice
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import wandb

from runner.report import curves
from runner.runs import records
from runner.runs.ancestors import Stage, find_stages
from runner.runs.records import MetricsRecord, RunSummary, Settings
from runner.system import process
from runner.tracking.console import format_field
from runner.tracking.factor_table import build_layer_table
from runner.tracking.layer_series import LayerSeries
from runner.tracking.wandb_labels import RunLabels, build_run_labels

MAX_TABLE_ROWS = 10_000  # W&B truncates longer tables
TIMEOUT_SECONDS = 30
INITIAL_RETRY_SECONDS = 60  # doubles after each failure, since a retry blocks training
FATAL_UPLOAD_ERROR = b"filestream: fatal error"  # in wandb-core's log

BRANCH_STEP = "branch/step"  # in a child's history: the step from which the run that logged the row continued
BEST_LOSS, BEST_STEP = "best/val_loss", "best/step"
SUMMARY_KEYS = ("parameter_count", "parent")  # copied from summary.json

type Summarizer = Callable[[Sequence[Any]], dict[str, float]]
type Tables = Mapping[str, Sequence[Any]]  # the rows of each table, as dicts


class WandbLink(TypedDict):
    """Stored in the summary as "wandb", so that a later launch resumes the same W&B run."""

    id: str
    mode: str
    name: NotRequired[str]  # absent in released runs, as is "group"
    group: NotRequired[str | None]
    behind: NotRequired[bool]  # for an online run: True while the server may lack rows


def is_under_sweep_agent() -> bool:
    """Under a sweep agent, wandb ignores the `id` argument and uses the agent's WANDB_RUN_ID."""
    return bool(os.environ.get("WANDB_SWEEP_ID"))


class WandbLogger:
    """An online run keeps its id across launches and outages, until it is deleted in W&B."""

    def __init__(self, run_directory: Path, print_line: Callable[[str], None]) -> None:
        self.run_directory, self.print_line = run_directory, print_line
        self.run: Any = None
        self.link: WandbLink | None = None
        self.stages: list[Stage] = []  # the run's ancestors, and then the run
        self.draws_figures = False
        self.layer_series = LayerSeries()
        self.queued_row: MetricsRecord = {}
        self.best_loss: MetricsRecord = {}  # over the run's own rows, since an ancestor may have had other data
        self.uploaded_position = _get_position({})
        self.log_offset = 0  # the bytes of wandb-core's log that `_check_upload` has read
        self.reconnect: Callable[[], None] | None = None  # None unless this launch logs online
        self.retry_seconds = INITIAL_RETRY_SECONDS
        self.next_retry_time = math.inf  # on the monotonic clock

    @property
    def _has_online_run(self) -> bool:
        return self.link is not None and self.link["mode"] == "online"

    @property
    def _is_retry_scheduled(self) -> bool:
        return self.next_retry_time < math.inf

    def open_run(
        self, config: Settings, summary: RunSummary, sweep_group: str | None = None, sweep_label: str = ""
    ) -> None:
        """Send the ancestors' records, and those of previous launches, since a kill loses the rows in W&B's queue."""
        self.link = summary.get("wandb")
        self._set_sync_pending(True)  # until `finish_run`
        self.draws_figures = config["curves"]
        if _get_mode(config) != "disabled":
            with self._suppress_errors():
                self.stages = find_stages(self.run_directory, summary)
                self._connect(config, build_run_labels(config, self.stages, sweep_group, sweep_label))
                self._send_history()

    def log_layers(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        """`rows` must already be in layers.jsonl. Call it before `log_row` for the same `step`."""
        self._log_series(step, self.layer_series.summarize_layers, rows)

    def log_factors(self, step: int, rows: Sequence[Mapping[str, Any]]) -> None:
        """`rows` must already be in factors.jsonl. Call it before `log_row` for the same `step`."""
        self._log_series(step, self.layer_series.summarize_factors, rows)

    def log_row(self, row: MetricsRecord) -> None:
        """`row` must already be in metrics.jsonl, from which a retry reads it."""
        if time.monotonic() >= self.next_retry_time:
            self._retry_upload()
        elif self.run is not None:
            with self._suppress_errors():
                self._check_upload()
                self._queue_values(self.stages[-1], row)
                self._send_queued_row()
                if "val/loss" in row:
                    self.run.summary.update(self.best_loss)

    def finish_run(self, status: str, last_row: MetricsRecord, is_preempted: bool = False) -> None:
        """With `is_preempted`, skip the final retry, the factor tables and the figures, which take time."""
        if self._is_retry_scheduled and not is_preempted:
            self._retry_upload()
        with self._suppress_errors():
            if self.run is not None:
                if not is_preempted:
                    self._log_factor_tables()
                    self._log_figures({**last_row, "status": status})
                self.run.summary.update({**last_row, "status": status})
                self._close_run(exit_code=int(status == "failed"))
        self.run = None
        if self._is_retry_scheduled:
            self.print_line("W&B lacks this run's last rows. Repeat the command to send them.")

    def log_summary_run(self, config: Settings, labels: RunLabels, tables: Tables, images: Mapping[str, Path]) -> None:
        """Log a complete run that has no history."""
        if _get_mode(config) != "disabled":
            self._connect(config, labels)
        if self.run is not None:
            with self._suppress_errors():
                self._log_media(tables, images)
                self._close_run(exit_code=0)

    def _connect(self, config: Settings, labels: RunLabels) -> None:
        process.disable_wandb_telemetry()
        if (mode := _get_mode(config)) not in ("offline", "dryrun"):
            self.reconnect = partial(self._start_online_run, config, labels, is_explicit=mode != "auto")
            with self._suppress_errors("W&B could not go online, so the run is kept offline"):
                self.reconnect()
        if self.run is None and not self._is_retry_scheduled:
            self.reconnect = None
            with self._suppress_errors():
                self._start_offline_run(config, labels)

    def _close_run(self, exit_code: int) -> None:
        self.run.finish(exit_code=exit_code)
        self._check_upload()
        self._set_sync_pending(self.reconnect is None)

    def _start_online_run(self, config: Settings, labels: RunLabels, is_explicit: bool) -> None:
        """`is_explicit` means that the user requested online mode, which overrides the command `wandb offline`."""
        is_allowed = is_explicit or wandb.setup().settings.mode == "online"
        if not is_allowed or not wandb.login(prompt=False, verify=False):
            if is_explicit:
                self.print_line("W&B has no login, so the run is kept offline.")
            return
        if self.link and self._has_online_run:
            # For a deleted run, resume="must" raises UsageError at once; "allow" retries HTTP 409 until init_timeout.
            with suppress(wandb.errors.UsageError):
                self._init_run(config, labels, "online", id=self.link["id"], resume="must")
        if self.run is None:
            self._init_run(config, labels, "online", id=secrets.token_hex(8), resume="allow")
        self.uploaded_position = _get_position(self.run.summary)
        self.print_line(format_field("W&B", self.run.url))

    def _start_offline_run(self, config: Settings, labels: RunLabels) -> None:
        # Offline runs cannot be merged, so each launch logs all rows and replaces the previous offline run.
        previous_directories = list(self.run_directory.glob("wandb/offline-run-*"))
        self._init_run(config, labels, "offline", id=secrets.token_hex(8))
        for directory in previous_directories:
            shutil.rmtree(directory)
        sync_command = f"wandb sync {self.run_directory / 'wandb' / 'latest-run'}"
        self.print_line(format_field("W&B", f"offline; to upload it later: {sync_command}"))

    def _init_run(self, config: Settings, labels: RunLabels, mode: Any, **init_kwargs: Any) -> None:
        settings = wandb.Settings(
            save_code=False,
            disable_code=True,
            disable_git=True,
            console="off",
            silent=True,
            init_timeout=TIMEOUT_SECONDS,
            finish_timeout=TIMEOUT_SECONDS,
            finish_timeout_raises=True,  # otherwise rows that were never uploaded would count as sent
        )
        self.run = wandb.init(
            project=config["wandb"]["project"],
            entity=config["wandb"]["entity"],
            dir=self.run_directory,
            config=config,
            mode=mode,
            settings=settings,
            # A resumed run keeps the name, tags and notes that it has on the server, where they may have been edited.
            **(init_kwargs if init_kwargs.get("resume") == "must" else init_kwargs | labels),
        )
        self.log_offset = 0
        if mode == "online" or not self._has_online_run:
            self.link = WandbLink(id=self.run.id, mode=mode, name=labels["name"], group=labels["group"])
            self._set_sync_pending(True)
        self.run.define_metric("step")
        self.run.define_metric("*", step_metric="step", step_sync=False)  # W&B's internal step cannot decrease

    def _set_sync_pending(self, sync_pending: bool) -> None:
        if self.link and self._has_online_run:
            self.link = {**self.link, "behind": sync_pending}

    def _retry_upload(self) -> None:
        self.next_retry_time = math.inf
        with self._suppress_errors():
            if self.reconnect:
                self.reconnect()
                self._send_history()

    def _log_series(self, step: int, summarize: Summarizer, rows: Sequence[Mapping[str, Any]]) -> None:
        if self.run is not None:
            with self._suppress_errors():
                self._queue_values(self.stages[-1], {"step": step, **summarize(rows)})

    def _send_history(self) -> None:
        """Send the rows of every stage that the server lacks, in the order in which they were logged."""
        if self.run is None:
            return
        self.queued_row = {}
        for stage in self.stages:
            streams = [
                _iter_series(stage.iter_rows(records.FACTORS), self.layer_series.summarize_factors),
                _iter_series(stage.iter_rows(records.LAYERS), self.layer_series.summarize_layers),
                ((row, True) for row in stage.iter_rows(records.METRICS)),
            ]
            for values, completes_step in heapq.merge(*streams, key=lambda item: item[0]["step"]):
                self._queue_values(stage, values)
                if completes_step:
                    self._send_queued_row()
        summary = self.stages[-1].summary
        self.run.summary.update(self.best_loss | {key: summary[key] for key in SUMMARY_KEYS if summary.get(key)})

    def _queue_values(self, stage: Stage, values: MetricsRecord) -> None:
        """All of a step's values go into one row, so that the server never has only a part of a step."""
        if self.stages[-1].first_step:
            values = values | {BRANCH_STEP: stage.first_step}
        if stage is not self.stages[-1]:  # W&B would show an ancestor's test scores in this run's summary
            values = {name: value for name, value in values.items() if not name.startswith("test/")}
        elif (loss := values.get("val/loss")) is not None and loss < self.best_loss.get(BEST_LOSS, math.inf):
            self.best_loss = {BEST_LOSS: loss, BEST_STEP: values["step"]}
        if _get_position(values) != _get_position(self.queued_row):
            self._send_queued_row()
        self.queued_row |= values

    def _send_queued_row(self) -> None:
        row, self.queued_row = self.queued_row, {}
        if _get_position(row) > self.uploaded_position:
            self.run.log({name: value for name, value in row.items() if value is not None})

    def _check_upload(self) -> None:
        """Raise if wandb-core has stopped uploading rows, as it does after an HTTP status such as 401 or 404.

        `Run.log` and `Run.finish` then still return normally, and no API reports the failure, so this reads the log.
        """
        with Path(self.run.settings.log_internal).open("rb") as file:
            file.seek(self.log_offset)
            for line in file:
                self.log_offset += len(line) if line.endswith(b"\n") else 0
                if FATAL_UPLOAD_ERROR in line:
                    raise ConnectionError(json.loads(line)["msg"])

    def _log_factor_tables(self) -> None:
        if not (factors_path := self.run_directory / records.FACTORS).exists():
            return
        tables: dict[str, list[Any]] = {"foam/layers": build_layer_table(factors_path, MAX_TABLE_ROWS)}
        with factors_path.open("rb") as file:
            if not any(islice(file, MAX_TABLE_ROWS, None)):
                tables["foam/factors"] = records.read_rows(factors_path)
        self._log_media(tables, {})

    def _log_figures(self, final_fields: RunSummary) -> None:
        """`final_fields` are not yet in summary.json. curves.png stays in the run's directory, so it is drawn once."""
        if not self.draws_figures or final_fields["status"] == "failed":
            return
        summary = records.read_summary(self.run_directory) | final_fields
        images = {"figures/curves": self.run_directory / records.CURVES}
        curves.save_curves(self.run_directory, summary)
        with tempfile.TemporaryDirectory() as temp_directory:
            if curves.save_refresh_map(self.run_directory, summary, path := Path(temp_directory, "refreshes.png")):
                images["figures/refresh_map"] = path
            self._log_media({}, images)

    def _log_media(self, tables: Tables, images: Mapping[str, Path]) -> None:
        if images:
            self.run.log({name: wandb.Image(str(path)) for name, path in images.items()})
        for name, rows in tables.items():
            if rows:
                columns = list(rows[-1])  # earlier rows may be of format 1, which lacks mean_eigenvalue
                self.run.log({name: wandb.Table(columns=columns, data=[list(map(row.get, columns)) for row in rows])})

    @contextmanager
    def _suppress_errors(self, message: str = "W&B failed, so this run goes on without it") -> Iterator[None]:
        """On any exception, print `message`, close the W&B run, and schedule a retry if the run has been online."""
        try:
            yield
        except Exception as error:
            if self.reconnect and self._has_online_run:
                message = "W&B cannot be reached, and will get this run's rows later"
                self.next_retry_time = time.monotonic() + self.retry_seconds
                self.retry_seconds *= 2
            cause = str(error).strip().partition("\n")[0]
            self.print_line(f"{message} ({type(error).__name__}: {cause})")
            run, self.run = self.run, None
            if run is not None:
                with suppress(Exception):  # an open run would receive the next job's rows
                    run.finish(exit_code=1)


def _get_mode(config: Settings) -> str:
    mode = config["wandb"]["mode"]
    return os.environ.get("WANDB_MODE", "auto") if mode == "auto" else mode


def _get_position(row: Mapping[str, Any]) -> tuple[int, int]:
    """Orders the rows of a history, in which a parent and its child may both have logged the branch step."""
    return row.get(BRANCH_STEP, 0), row.get("step", -1)


def _iter_series(rows: Iterable[MetricsRecord], summarize: Summarizer) -> Iterator[tuple[MetricsRecord, bool]]:
    for step, step_rows in groupby(rows, lambda row: row["step"]):
        yield {"step": step, **summarize(list(step_rows))}, False
