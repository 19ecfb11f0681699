"""Values that are derived from a run's summary, settings and metrics. Does not import torch."""

import json
import math
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any

from runner.runs.records import MetricsRecord, Provenance, RunSummary, Segment, Settings

BUILT_IN_PACKAGES = {"optimizers", "runner", "torch", "torchvision"}  # a `_target_` in any other package is a plug-in
SKETCH_TOLERANCE = 1e-5  # relative to each tensor's norm; rounding to float32 causes less than 1e-7


def get_total_steps(summary: RunSummary) -> int:
    """The run's planned length, which a run that stopped or diverged has not reached."""
    return summary["settings"]["train"]["steps"]


def get_final_loss(summary: RunSummary, metric: str = "val/loss") -> float:
    """Return `metric`, or infinity if the run diverged or stopped without evaluation. Sweepers reject NaN."""
    loss = None if summary["status"] == "diverged" else summary.get(metric)
    return math.inf if loss is None else loss


def get_data_wait_fraction(row: MetricsRecord) -> float | None:
    """Return `time/data` as a fraction of `time/train` if it exceeds both 10% and 2 seconds, and otherwise None."""
    wait_seconds = row.get("time/data") or 0
    return wait_seconds / row["time/train"] if wait_seconds > 2 and wait_seconds > row["time/train"] / 10 else None


def get_number_format(value: float) -> str:
    """Return the format string for a metric. Small values get an exponent, since four decimals would hide them."""
    return "{:.3e}" if 0 < abs(value) < 0.01 or abs(value) >= 1e6 else "{:.4f}"


def format_metric(value: float) -> str:
    return get_number_format(value).format(value)


def filter_task_metrics(names: Iterable[str]) -> list[str]:
    """Return the validation and test metrics among `names`, without the losses."""
    split_metrics = dict.fromkeys(name for name in names if name.startswith(("val/", "test/")))
    return [name for name in split_metrics if name.partition("/")[2] not in ("loss", "loss_y", "loss_ema")]


def filter_plotted_metrics(names: Iterable[str]) -> list[str]:
    """Return the task's validation metrics among `names`, except perplexity, whose curve would repeat the loss."""
    return [name for name in filter_task_metrics(names) if name.startswith("val/") and name != "val/perplexity"]


def get_data_fingerprint(summary: RunSummary) -> str:
    return summary["provenance"]["fingerprints"]["data"]


def get_workload_key(summary: RunSummary) -> str:
    """Return a key that is equal for runs with comparable losses: same data, dataset, model, task and `init_from`."""
    settings = summary["settings"]
    sections = {name: settings[name] for name in ("dataset", "model", "task", "init_from") if name in settings}
    secret_digests = {
        key: value for key, value in settings.get("environment", {}).items() if not key.startswith("optimizer.")
    }
    return json.dumps([get_data_fingerprint(summary), sections, secret_digests], sort_keys=True)


def get_segments(summary: RunSummary) -> list[Segment]:
    """Return the hardware and code of each launch that trained the run, in order."""
    provenance: Provenance = summary["provenance"]
    code_digest, source_digests = provenance["fingerprints"]["code"], provenance.get("sources")
    return [*provenance["earlier"], Segment(code=code_digest, hardware=provenance["hardware"], sources=source_digests)]


def get_code_digests(summary: RunSummary) -> set[str]:
    return {segment["code"] for segment in get_segments(summary)}


def describe_precision(summary: RunSummary) -> str:
    """Return the precisions that the run was trained in. Under precision=auto they depend on the hardware."""
    return " and ".join(sorted({segment["hardware"]["precision"] for segment in get_segments(summary)}))


def flatten_dict(value: Any, prefix: str = "") -> dict[str, Any]:
    """Flatten nested dicts and lists to dotted keys. A list item gets its index, as in `optimizer.betas.0`."""
    if not isinstance(value, dict | list) or not value:
        return {prefix.removeprefix("."): value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {key: leaf for name, item in items for key, leaf in flatten_dict(item, f"{prefix}.{name}").items()}


def find_plug_in_targets(settings: Settings) -> list[str]:
    targets = {str(value) for key, value in flatten_dict(settings).items() if key.endswith("._target_")}
    return sorted(target for target in targets if target.partition(".")[0] not in BUILT_IN_PACKAGES)


def is_same_initialization(first: Mapping[str, Any] | None, second: Mapping[str, Any] | None) -> bool:
    """Compare two `WeightSketch`es within `SKETCH_TOLERANCE`. None, as in format 1, matches any sketch."""
    if first is None or second is None:
        return True
    distance = math.dist(first["sketch"], second["sketch"]) / math.sqrt(len(first["sketch"]))
    return distance <= SKETCH_TOLERANCE * math.sqrt(first["tensors"])


def find_missing_steps(rows: list[MetricsRecord], train: Settings, before: int, after: int = 0) -> list[list[int]]:
    """Return [first, last] for each range of steps in (`after`, `before`) that is due and not in `rows`."""
    logged_steps = [after, *(row["step"] for row in rows if row["step"] < before), before]
    missing_ranges = []
    for start, end in pairwise(logged_steps):
        candidates = list(train["export_at"])
        for interval in (train["log_every"], train["eval_every"]):
            candidates += [(start // interval + 1) * interval, (end - 1) // interval * interval]
        if missing_steps := [step for step in candidates if start < step < end]:
            missing_ranges.append([min(missing_steps), max(missing_steps)])
    return missing_ranges


def describe_missing_steps(missing_ranges: list[list[int]]) -> str:
    return "steps " + " and ".join(f"{first} to {last}" for first, last in missing_ranges)
