"""Adds to the runs of `synthetic_runs` a parent, or a trace of each layer."""

from runner.runs import records
from tests.synthetic_runs import write_run

ROLES = ["query", "key", "value", "output", "up", "down"]
STATISTICS = ["weight_rms", "gradient_rms", "update_rms", "update_spectral_norm", "update_stable_rank"]
STATISTICS += ["update_weight_cosine"]


def update_summary(directory, **fields):
    records.write_summary(directory, records.read_summary(directory) | fields)
    return directory


def write_child(directory, parent, step, optimizer="adamw", **options):
    """A run that continues `parent` from `step`. `options` are those of `write_run`."""
    write_run(directory, optimizer, **options)
    for name in (records.METRICS, records.FACTORS):
        first_step = step if name == records.METRICS else step + 1
        if rows := records.read_rows(directory / name):
            records.write_rows(directory / name, [row for row in rows if row["step"] >= first_step])
    first_row, *rows = records.read_rows(directory / records.METRICS)
    del first_row["train/loss"]  # the child has not trained yet
    records.write_rows(directory / records.METRICS, [first_row, *rows])
    digest = f"digest of {parent.name}"
    link = {"path": str(parent), "step": step, "checkpoint_digest": digest, "key": records.read_summary(parent)["key"]}
    settings = records.read_summary(directory)["settings"] | {"continue_from": digest}
    return update_summary(directory, parent=link, settings=settings)


def add_metrics(directory, **functions):
    """Add a metric to each row with a validation loss. Each of `functions` takes the step."""
    rows = records.read_rows(directory / records.METRICS)
    for row in (row for row in rows if "val/loss" in row):
        row |= {name: function(row["step"]) for name, function in functions.items()}
    records.write_rows(directory / records.METRICS, rows)
    return update_summary(directory, **rows[-1])


def build_layer_rows(step, layer_count, scale=1.0):
    """Every statistic is `scale * step * (100 * depth + role index + 1)`, and the embedding's is `scale * step`."""
    factors = {
        f"blocks.{depth}.{role}.weight": 100 * depth + index + 1
        for depth in range(layer_count)
        for index, role in enumerate(ROLES)
    }
    factors["embedding.weight"] = 1
    return [
        {"step": step, "name": name, **dict.fromkeys(STATISTICS, scale * step * factor)}
        for name, factor in factors.items()
    ]


def write_layers(directory, steps, layer_count, scale=1.0):
    rows = [row for step in steps for row in build_layer_rows(step, layer_count, scale)]
    records.write_rows(directory / records.LAYERS, rows)
    return directory
