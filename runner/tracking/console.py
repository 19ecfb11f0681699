"""The terminal output of a run: its header, progress and result."""

import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from runner.runs import records, summaries
from runner.runs.records import MetricsRecord, RunSummary

type Field = tuple[str, str]  # a label and its text

LABEL_WIDTH = 10
BAR_FORMAT = "{percentage:3.0f}% |{bar}| step {n}/{total}{postfix}, {remaining} left"
SLOW_DATA_ADVICE = "More cores, or more dataset.workers, may help."


class Console:
    """Prints nothing unless `is_enabled`. `label` identifies the job within a sweep, and is empty otherwise."""

    def __init__(self, is_enabled: bool, label: str, show_progress_bar: bool) -> None:
        self.is_enabled, self.label = is_enabled, label
        self.prefix = f"[{label}] " if label else ""
        self.show_progress_bar = is_enabled and show_progress_bar and sys.stdout.isatty()
        self.progress_bar: Any = None
        self.total_steps = 0
        self.start_row: MetricsRecord = {"step": 0, "time/train": 0.0}
        self.has_reported_slow_data = False

    def print_lines(self, *lines: str) -> None:
        if self.is_enabled and lines:
            tqdm.write("\n".join(lines) + "\n", end="")  # one write, so that parallel jobs do not interleave
            sys.stdout.flush()

    def print_header(self, fields: list[Field]) -> None:
        title = [f"\n[{self.label}]"] if self.label else []
        self.print_lines(*title, *(format_field(*field) for field in fields))

    def start_progress(self, step: int, total_steps: int) -> None:
        self.total_steps = total_steps
        if self.show_progress_bar and total_steps:
            self.progress_bar = tqdm(
                total=total_steps, initial=step, file=sys.stdout, bar_format=BAR_FORMAT, leave=False
            )

    def update_progress(self, row: MetricsRecord) -> None:
        step = row["step"]
        line = f"step {step}/{self.total_steps}: {_format_metrics(row, 'val/')}"
        if "train/loss" not in row:  # the run has taken no step yet
            self.start_row = row
            if self.total_steps:  # otherwise `print_result` follows at once, with the same values
                self.print_lines(self.prefix + line)
            return
        unit = "tokens" if "train/tokens_per_second" in row else "examples"
        training = f"loss {_format_value(row['train/loss'])}, {row[f'train/{unit}_per_second']:,.0f} {unit}/s"
        if self.progress_bar is not None:
            self.progress_bar.set_postfix_str(training, refresh=False)
            self.progress_bar.update(step - self.progress_bar.n)
        if not self.has_reported_slow_data and (fraction := summaries.get_data_wait_fraction(row)):
            self.has_reported_slow_data = True
            self.print_lines(
                f"{self.prefix}{fraction:.0%} of the training time goes to waiting for data. {SLOW_DATA_ADVICE}"
            )
        if "val/loss" in row:
            if self.progress_bar is None:
                step_seconds = (row["time/train"] - self.start_row["time/train"]) / (step - self.start_row["step"])
                remaining_time = tqdm.format_interval(step_seconds * (self.total_steps - step))
                line = f"{self.prefix}{line}, train {training}, {remaining_time} left"
            self.print_lines(line)

    def close_progress(self) -> None:
        if self.progress_bar is not None:
            self.progress_bar.close()

    def print_result(self, run_directory: Path, summary: RunSummary, is_reused: bool) -> None:
        """`is_reused` means that a previous launch produced the result."""
        lines = [self.prefix + ("already " if is_reused else "") + _describe_outcome(summary)]
        if missing_ranges := summary.get("missing_steps"):
            missing_steps = summaries.describe_missing_steps(missing_ranges)
            lines.append(f"{records.METRICS} lacks {missing_steps}, so the curves have a gap.")
        if (model_step := summary.get("model_step")) and model_step != summary["step"]:
            lines.append(f"{records.MODEL} holds the weights of step {model_step}.")
        if summary["status"] == "stopped":
            lines.append("Repeat the command to go on.")
        lines.append(format_field("folder", str(run_directory)))
        if (curves_path := run_directory / records.CURVES).exists():
            lines.append(format_field("curves", str(curves_path)))
        self.print_lines(*lines)


def format_field(label: str, text: str) -> str:
    return f"{label:{LABEL_WIDTH}} {text}"


def _describe_outcome(summary: RunSummary) -> str:
    status, step = summary["status"], summary["step"]
    if status == "finished" and not step:
        outcome = "scored, with no training"
    else:
        seconds, precision = summary["time/train"], summaries.describe_precision(summary)
        outcome = f"{status} at step {step}, after {seconds:.1f} s of training in {precision}"
    if status == "diverged":
        return f"{outcome}: the loss or the weights are not finite"
    metrics = _format_metrics(summary, "val/", "test/", "foam/refresh_rate")
    return f"{outcome}: {metrics}" if metrics else outcome


def _format_metrics(row: MetricsRecord, *prefixes: str) -> str:
    """Format the metrics that start with each of `prefixes`, losses first."""
    names = sorted(row, key=lambda name: (not name.endswith("/loss"), "/loss_" not in name))
    selected = [name for prefix in prefixes for name in names if name.startswith(prefix)]
    return ", ".join(f"{name} {_format_value(row[name])}" for name in selected)


def _format_value(value: float | None) -> str:
    return "nan" if value is None else summaries.format_metric(value)
