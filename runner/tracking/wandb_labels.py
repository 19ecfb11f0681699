"""The name, group, job type, tags and notes by which a run is found in W&B."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import yaml

from runner.errors import UserError
from runner.runs import records
from runner.runs.ancestors import Stage, has_same_validation, is_extension
from runner.runs.records import RunSummary, Settings
from runner.runs.summaries import flatten_dict, get_total_steps

MAX_TAG_LENGTH = 64  # W&B rejects longer tags
MAX_NAME_LENGTH = 128
KEYS_IN_DIRECTORY_NAME = ("optimizer", "model", "dataset", "optimizer.lr", "seed", "train.steps")


class RunLabels(TypedDict):
    """Arguments of `wandb.init`."""

    name: str
    group: str | None
    job_type: str
    tags: list[str]
    notes: str | None


def build_run_labels(config: Settings, stages: list[Stage], sweep_group: str | None, sweep_label: str) -> RunLabels:
    """`stages` ends with the run itself. The name and group of a previous launch are kept."""
    run = stages[-1]
    link, settings = run.summary.get("wandb") or {}, run.summary["settings"]
    tags = [*settings["names"].values(), settings["schedule"]["name"], *([sweep_group] if sweep_group else [])]
    job_type, notes, parents = "train" if get_total_steps(run.summary) else "evaluate", None, stages[:-1]
    if parent := run.summary.get("parent"):
        job_type, notes = "continue", f"Continues {Path(parent['path']).name} from step {parent['step']}."
        if parents and not has_same_validation(run.summary, parents[-1].summary):
            tags.append("data-changed")
            notes += " The data changed there, so val/loss before and after that step is not comparable."
    if shorter := _find_extended_run(run):
        job_type, parents = "extend", [*parents, shorter]
        notes = f"{notes or ''} Extends {shorter.directory.name} from step {shorter.summary['step']}.".lstrip()
    groups = [
        config["wandb"]["group"],
        os.environ.get("WANDB_RUN_GROUP"),
        link.get("group"),
        *((stage.summary.get("wandb") or {}).get("group") for stage in reversed(parents)),
        sweep_group,
        _get_default_group(stages[0]),
    ]
    return RunLabels(
        name=link.get("name") or _build_name(run.directory.name, config, sweep_label),
        group=next(filter(None, groups)),
        job_type=os.environ.get("WANDB_JOB_TYPE") or job_type,
        tags=build_tags(tags),
        notes=os.environ.get("WANDB_NOTES") or notes,
    )


def build_tags(tags: list[str]) -> list[str]:
    """Add those of WANDB_TAGS, which `wandb.init(tags=...)` would replace."""
    all_tags = [*os.environ.get("WANDB_TAGS", "").split(","), *tags]
    return list(dict.fromkeys(tag[:MAX_TAG_LENGTH] for tag in all_tags if tag))


def _build_name(directory_name: str, config: Settings, sweep_label: str) -> str:
    """The swept values come first, since W&B's sidebar truncates a name. An absolute path is cut to its name."""
    swept_overrides = re.split(r" (?=~|\+*[\w./@]+=)", sweep_label) if "=" in sweep_label else []
    overrides = [override.lstrip("+") for override in swept_overrides] + _list_agent_overrides(config)
    if all(override.partition("=")[0] in KEYS_IN_DIRECTORY_NAME for override in overrides):
        return directory_name
    swept = " ".join(re.sub("=/.*/", "=", override.removeprefix("optimizer.")) for override in overrides)
    return f"{swept[: max(MAX_NAME_LENGTH - len(directory_name) - 1, 0)]} {directory_name}".lstrip()


def _list_agent_overrides(config: Settings) -> list[str]:
    """Return the keys that `wandb agent` sampled, with their values in the redacted `config`."""
    path = Path(os.environ.get("WANDB_SWEEP_PARAM_PATH", ""))
    keys = yaml.safe_load(path.read_text(encoding="utf-8")) if path.is_file() else {}
    values = {key: value for key, value in flatten_dict(config).items() if key in keys}
    return [f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}" for key, value in values.items()]


def _find_extended_run(run: Stage) -> Stage | None:
    """Return the longest run in the same output directory that `run` extends."""
    if not run.summary["provenance"]["earlier"]:
        return None
    candidates = []
    for directory in run.directory.parent.glob(f"{_get_directory_prefix(run.directory)}-*"):
        with suppress(UserError):
            summary: RunSummary = records.read_summary(directory)
            if is_extension(run.summary, summary):
                candidates.append(Stage(directory, summary))
    return max(candidates, key=lambda stage: stage.summary["step"], default=None)


def _get_default_group(root: Stage) -> str:
    """A run outside a sweep starts a group, which its children and extensions join."""
    return f"{_get_directory_prefix(root.directory)}-{root.summary['lineage'][:6]}"[-MAX_NAME_LENGTH:]


def _get_directory_prefix(directory: Path) -> str:
    """Return the name without its length and hash."""
    return records.RUN_NAME.sub(lambda suffix: "-" + suffix[0].split("-")[1], directory.name)
