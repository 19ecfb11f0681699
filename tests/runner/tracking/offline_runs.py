"""Reads back the files that the real client would upload."""

import json
import os
import subprocess

from wandb.util import get_core_path


def select_metric_rows(history):
    """The rows of `history` as metrics.jsonl has them: without W&B's own keys, the series by layer, and media."""
    rows = [{key: value for key, value in row.items() if not key.startswith(("_", "layer_"))} for row in history]
    return [row for row in rows if "step" in row and len(row) > 1]


def read_offline_run(directory):
    """Return the records by type, the metric rows, and the directory of the run's files.

    It runs the binary behind `wandb leet inspect`, whose Python wrapper takes seconds to start.
    """
    (file,) = directory.glob("wandb/offline-run-*/*.wandb")
    command = [get_core_path(), "leet", "inspect", "--no-observability", "--json", "--run-file", file, file.parents[1]]
    environment = os.environ | {"WANDB_ERROR_REPORTING": "false"}
    lines = subprocess.run(command, capture_output=True, text=True, check=True, env=environment).stdout.splitlines()
    records = {}
    for record in map(json.loads, lines):
        records.setdefault(record["type"], []).append(record.get(record["type"]))
    records["history"] = [entry["item"] for entry in records.get("history", [])]
    return records, select_metric_rows(records["history"]), file.parent / "files"


def read_tables(files):
    tables_by_name = {path.name.partition("_")[0]: json.loads(path.read_text()) for path in files.rglob("*.table.json")}
    return {
        name: [dict(zip(t["columns"], row, strict=True)) for row in t["data"]] for name, t in tables_by_name.items()
    }
