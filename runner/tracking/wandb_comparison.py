"""Logs the verdicts and figures of a finished comparison as one W&B run."""

import csv
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from runner.report.comparison_page import VERDICTS_FILE
from runner.runs.records import REPORT_MANIFEST, Settings
from runner.tracking.wandb_labels import MAX_NAME_LENGTH, RunLabels, build_tags
from runner.tracking.wandb_logger import WandbLogger


def log_comparison(directory: Path, labels: Sequence[str], command: str, wandb_config: Settings) -> None:
    """Log the files that `write_comparison_page` wrote to `directory`. `wandb_config` is a config's `wandb` section."""
    with (directory / VERDICTS_FILE).open(encoding="utf-8", newline="") as file:
        verdicts = [{column: _parse_cell(text) for column, text in row.items()} for row in csv.DictReader(file)]
    paths = [directory / name for name in (directory / REPORT_MANIFEST).read_text(encoding="utf-8").splitlines()]
    # A file is named SECTION-FIGURE.png, and each section of the page becomes one in W&B.
    images = {path.stem.replace("-", "/", 1): path for path in paths if path.suffix == ".png" and path.exists()}
    run_labels = RunLabels(
        name=f"compare {' vs '.join(labels)}"[:MAX_NAME_LENGTH],
        group=wandb_config.get("group"),
        job_type="compare",
        tags=build_tags(list(labels)),
        notes=command,
    )
    config = {"arms": list(labels), "command": command, "wandb": wandb_config}
    WandbLogger(directory, print).log_summary_run(config, run_labels, {"verdict/table": verdicts}, images)


def _parse_cell(text: str) -> str | float | None:
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(text)
    return text or None
