"""The series by layer, the figures and the labels of real runs, read back from the real client's offline files."""

import csv
from statistics import geometric_mean, median

import pytest
from PIL import Image

from runner.report.build import write_sections
from runner.report.figures.plot import Plot
from runner.report.page import Section
from runner.tracking.wandb_comparison import log_comparison
from tests.conftest import OPTIMIZER_OVERRIDES, TEXT_RUN
from tests.runner.tracking.offline_runs import read_offline_run, read_tables
from tests.runner.train.helpers import interrupt_at_step
from tests.synthetic_branches import STATISTICS

pytestmark = pytest.mark.slow

OFFLINE_RUN = [*TEXT_RUN, "wandb.mode=offline", "diagnostics.every=3"]
FOAM_RUN = [*OFFLINE_RUN, *OPTIMIZER_OVERRIDES["foam"]]


def select_series(records, key):
    return [(row["step"], row[key]) for row in records["history"] if key in row]


def read_summary(records):
    return {key: value for record in records["summary"] for key, value in record["update"].items()}


def test_resumed_run_has_each_matrixs_series_and_its_figures(runner):
    interrupt_at_step(runner, 6, *FOAM_RUN, "curves=false")
    run = runner(*FOAM_RUN).run
    records, rows, files = read_offline_run(run.directory)
    layers, factors = run.read_records("layers.jsonl"), run.read_records("factors.jsonl")
    assert rows == run.read_records()
    for name in {row["name"] for row in layers}:
        for statistic in STATISTICS:
            expected = [(row["step"], row[statistic]) for row in layers if row["name"] == name]
            assert select_series(records, f"layer_{statistic}/{name.removesuffix('.weight')}") == [
                point for point in expected if point[1] is not None
            ]
    checks = {s: [f for f in factors if (f["step"], f["name"]) == (s, "blocks.1.up.weight")] for s in range(2, 13, 2)}
    assert select_series(records, "layer_refreshes/blocks.1.up")[-6:] == [
        (step, sum(factor["refreshes"] for factor in check)) for step, check in checks.items()
    ]
    expected_damping = geometric_mean(factor["damping"] for factor in checks[12])
    assert select_series(records, "layer_damping/blocks.1.up")[-1] == (12, pytest.approx(expected_damping, abs=0))

    images = {path.name.split("_")[0]: path for path in files.glob("media/images/figures/*.png")}
    assert images["curves"].read_bytes() == (run.directory / "curves.png").read_bytes()
    assert Image.open(images["refresh"]).width > 1000
    best_loss, best_step = min((row["val/loss"], row["step"]) for row in rows if "val/loss" in row)
    summary = read_summary(records)
    assert (summary["best/val_loss"], summary["best/step"]) == (best_loss, best_step)
    assert summary["parameter_count"] == run.summary["parameter_count"]
    assert (records["run"][0]["job_type"], records["run"][0]["tags"]) == (
        "train",
        ["foam", "gpt_tiny", "stdlib", "cosine"],
    )


def test_model_of_36_layers_stays_within_the_key_limit(runner):
    run = runner(*FOAM_RUN, "model.layers=36", "model.width=8", "train.steps=4", "curves=false").run
    records, _, _ = read_offline_run(run.directory)
    keys = {key for row in records["history"] for key in row if key.startswith("layer_")}
    assert len(keys) <= 248 and len({key.partition("/")[0] for key in keys}) == 8
    layers = [row for row in run.read_records("layers.jsonl") if row["step"] == 3]
    for series, pattern in {"blocks.all.up": (".up.",), "blocks.09-11": (".9.", ".10.", ".11.")}.items():
        expected = median(row["update_rms"] for row in layers if any(part in row["name"] for part in pattern))
        assert (3, expected) in select_series(records, f"layer_update_rms/{series}")


def test_sweeps_runs_are_named_for_its_swept_keys(runner):
    outcome = runner("-m", *FOAM_RUN, "curves=false", "train.steps=4", "optimizer.tau=0.25,0.5")
    for run in outcome.runs:
        name = read_offline_run(run.directory)[0]["run"][0]["display_name"]
        assert name == f"tau={run.summary['settings']['optimizer']['tau']} {run.directory.name}"


def test_child_and_extension_have_the_parents_history_and_group(runner):
    arguments = [*OFFLINE_RUN, "curves=false"]
    parent = runner(*arguments, "train.steps=8").run
    (extension,) = [run for run in runner(*arguments).runs if run != parent]
    child = runner(*arguments, f"continue_from={parent.directory}", "dataset.val_tokens=256", output="children").run
    offline_runs = [read_offline_run(run.directory)[0] for run in (parent, extension, child)]
    assert len({records["run"][0]["run_group"] for records in offline_runs}) == 1
    assert [records["run"][0]["job_type"] for records in offline_runs] == ["train", "extend", "continue"]

    records = offline_runs[-1]
    assert [(row["branch/step"], row["step"], row["val/loss"]) for row in records["history"] if "val/loss" in row] == [
        (branch_step, row["step"], row["val/loss"])
        for branch_step, run in [(0, parent), (8, child)]
        for row in run.read_records()
        if "val/loss" in row
    ]
    assert [step for step, _ in select_series(records, "layer_update_rms/blocks.0.up")][-4:] == [3, 6, 9, 12]
    assert "data-changed" in records["run"][0]["tags"]


def test_comparison_is_one_run_with_its_verdicts_and_figures(tmp_path, capsys):
    plot = Plot("loss-steps", "Loss", "", lambda axes: axes.plot([2, 1]))
    write_sections(tmp_path, "title", "command", [Section("100steps", "Section", [], [plot])])
    verdict = {"optimizer": "muon", "steps": 100, "difference": -0.25, "p": None, "verdict": "better"}
    with (tmp_path / "verdicts.csv").open("w", newline="") as file:
        csv.writer(file).writerows([verdict, verdict.values()])
    wandb_config = {"mode": "offline", "project": "project", "entity": None, "group": None}
    log_comparison(tmp_path, ["adamw", "muon"], "python -m runner.compare adamw muon", wandb_config)
    assert "wandb sync" in capsys.readouterr().out
    records, _, files = read_offline_run(tmp_path)
    assert (records["run"][0]["display_name"], records["run"][0]["job_type"]) == ("compare adamw vs muon", "compare")
    assert read_tables(files) == {"table": [verdict]}
    (image,) = files.glob("media/images/100steps/loss-steps*.png")
    assert image.read_bytes() == (tmp_path / "100steps-loss-steps.png").read_bytes()
