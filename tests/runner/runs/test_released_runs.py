"""Runs that the releases wrote, in formats 1 and 2. Never regenerate them.

tests/formatN holds two runs of plug-ins, and tests/formatN/built_in holds eight of built-in models: at seed 0 they were
stopped at step 5, and at seed 1 they finished. Both formats were trained on tests/format1/built_in/data.
"""

import shutil

import pytest
import torch

from runner.report.__main__ import main as report
from runner.report.compare import compare
from runner.report.runs import load_runs
from tests.conftest import IMAGE_RUN, OPTIMIZER_OVERRIDES, ROOT, SHORT_RUN, Run
from tests.runner.train.helpers import get_reference_run

DATA = ROOT / "tests" / "format1" / "built_in" / "data"
FINAL_LOSSES = {"format1": [3.3087, 5.1915, 0.6935, 0.6944], "format2": [3.3100, 5.1915, 0.6935, 0.6942]}
SMALL = [*SHORT_RUN, "model.width=8", "model.layers=1", "model.heads=2", "resume=always"]
WORKLOADS = {
    "text": ["dataset=text", f"dataset.path={DATA / 'notes'}", "dataset.context=8"],
    "image_folder": [
        *("dataset=image_folder", f"dataset.path={DATA / 'stripes'}"),
        *("dataset.image_size=8", "dataset.channels=1", "model.mlp_width=8"),
    ],
}


@pytest.fixture(params=FINAL_LOSSES)
def format_directory(request):
    return ROOT / "tests" / request.param


@pytest.fixture(params=[(method, data) for method in OPTIMIZER_OVERRIDES for data in WORKLOADS], ids="-".join)
def released_runs(request, runner, format_directory):
    """The arguments of a command, and copies of its stopped and its finished run."""
    method, data = request.param
    directories = sorted((format_directory / "built_in" / "runs").glob(f"{method}-*-{data}-*"))
    stopped, finished = (
        Run(shutil.copytree(directory, runner.directory / "runs" / directory.name)) for directory in directories
    )
    return [*WORKLOADS[data], *OPTIMIZER_OVERRIDES[method], *SMALL], stopped, finished


@pytest.mark.slow
def test_resumed_run_matches_an_uninterrupted_run(runner, released_runs):
    arguments, stopped, _ = released_runs
    outcome = runner(*arguments, "precision=fp64")
    assert "Resuming at step 5" in outcome.out and len(outcome.runs) == 2
    assert [row["step"] for row in stopped.read_records()] == [2, 4, 6, 8, 10, 12]
    # Another processor may round the initial weights differently.
    legacy_split = ["dataset.split_by=index"] if "dataset=image_folder" in arguments else []
    reference = get_reference_run(runner, *arguments, *legacy_split, "precision=fp64")
    torch.testing.assert_close(stopped.weights, reference.weights, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_finished_run_is_reused_and_extended(runner, released_runs):
    arguments, _, finished = released_runs
    original_files = finished.read_files()
    out = runner(*arguments, "seed=1").out
    assert "already finished" in out and f"val/loss {finished.summary['val/loss']:.4f}" in out

    outcome = runner(*arguments, "seed=1", "train.steps=16")
    (longer,) = [run for run in outcome.runs if run.summary["step"] == 16]
    if finished.summary["schedule_free"]:
        assert "Resuming at step 12" in outcome.out and longer.curve[:5] == finished.curve[:5]
    else:
        assert "Starting anew: the cosine schedule" in outcome.out
    assert {
        path: content for path, content in finished.read_files().items() if path in original_files
    } == original_files


def get_data_fingerprint(run):
    return run.summary["provenance"]["fingerprints"]["data"]


@pytest.mark.slow
def test_only_resume_always_continues_a_run_on_its_legacy_split(runner):
    (source,) = (ROOT / "tests" / "format2" / "built_in" / "runs").glob("sf_normuon-*-image_folder-*-seed0-*")
    legacy_run = Run(shutil.copytree(source, runner.directory / "runs" / source.name))
    fingerprint = get_data_fingerprint(legacy_run)
    arguments = [*WORKLOADS["image_folder"], *OPTIMIZER_OVERRIDES["sf_normuon"], *SMALL, "precision=fp64"]

    outcome = runner(*arguments, "resume=auto", "train.max_minutes=1e-9")
    assert f"{source.name} was made with dataset.split_by=index. resume=always uses it" in outcome.out
    (new_run,) = [run for run in outcome.runs if run != legacy_run]
    assert get_data_fingerprint(new_run) != fingerprint and new_run.summary["step"] < 5

    assert "reading the data with dataset.split_by=index" in runner(*arguments).out
    assert legacy_run.summary["status"] == "finished" and get_data_fingerprint(legacy_run) == fingerprint
    assert "already finished" in runner(*arguments).out and new_run.summary["status"] == "stopped"

    runner(*arguments, "dataset.split_by=content")
    assert new_run.summary["status"] == "finished"
    outcome = runner(*arguments, "train.steps=14")
    assert f"Extending {new_run.directory.relative_to(runner.directory)}" in outcome.out.replace(
        f"{runner.directory}/", ""
    )


@pytest.mark.slow
def test_changed_images_get_the_content_split_beside_a_legacy_run(runner):
    (source,) = (ROOT / "tests" / "format2" / "built_in" / "runs").glob("sf_normuon-*-image_folder-*-seed0-*")
    legacy_run = Run(shutil.copytree(source, runner.directory / "runs" / source.name))
    (shutil.copytree(DATA / "stripes", runner.directory / "stripes") / "down" / "0.png").unlink()
    arguments = [
        *WORKLOADS["image_folder"],
        *OPTIMIZER_OVERRIDES["sf_normuon"],
        *SMALL,
        "precision=fp64",
        "dataset.path=stripes",
    ]
    (new_run,) = [run for run in runner(*arguments).runs if run != legacy_run]
    assert get_data_fingerprint(new_run) == get_data_fingerprint(runner(*arguments, output="separate").run)
    assert legacy_run.summary["step"] == 5


@pytest.mark.slow
def test_init_from_scores_a_released_run_on_its_original_split(runner, format_directory):
    (source,) = (format_directory / "built_in" / "runs").glob("sf_normuon-*-image_folder-*-seed1-*")
    arguments = [*WORKLOADS["image_folder"], *SMALL, "resume=auto", f"init_from={source}", "train.steps=0"]
    scored = runner(*arguments).run
    assert get_data_fingerprint(scored) == get_data_fingerprint(Run(source))
    assert scored.summary["val/loss"] == pytest.approx(Run(source).summary["val/loss"], abs=1e-6)


@pytest.mark.slow
def test_init_from_rejects_an_index_split_whose_images_changed(runner):
    images = shutil.copytree(DATA / "stripes", runner.directory / "stripes")
    arguments = [*WORKLOADS["image_folder"], *SMALL, "dataset.path=stripes", "train.steps=0"]
    parent = runner(*arguments, "dataset.split_by=index", output="parent").run
    (images / "down" / "0.png").unlink()
    assert "Give dataset.val_path" in runner(*arguments, f"init_from={parent.directory}", status=1).err
    runner(*arguments, f"init_from={parent.directory}", "dataset.split_by=content")


def test_released_runs_are_reported(tmp_path, format_directory):
    directory = shutil.copytree(format_directory / "built_in" / "runs", tmp_path / "runs")
    runs, damaged = load_runs(directory)
    comparisons, excluded = compare(runs)
    assert not damaged and [reason for _, reason in excluded] == ["unfinished: stopped at step 5 of 12"] * 4
    losses = [setting.loss.mean for comparison in comparisons for setting in comparison.best]
    expected = FINAL_LOSSES[format_directory.name]
    assert losses == pytest.approx(expected, abs=1e-4)
    report([str(directory), "--max-figures=0"])
    assert f"{expected[0]:.4f}" in (directory / "report" / "index.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("method", OPTIMIZER_OVERRIDES)
def test_plug_in_run_is_resumed(runner, method, format_directory):
    (source,) = format_directory.glob(f"{method}-*")
    legacy_run = Run(shutil.copytree(source, runner.directory / "runs" / source.name))
    arguments = [*IMAGE_RUN, *OPTIMIZER_OVERRIDES[method], "precision=fp64"]
    outcome = runner(*arguments, "resume=always")
    assert "Resuming at step 5" in outcome.out and outcome.run == legacy_run
    torch.testing.assert_close(legacy_run.weights, get_reference_run(runner, *arguments).weights, rtol=0, atol=1e-3)
    assert [row["step"] for row in legacy_run.read_records()] == [2, 4, 6, 8, 10, 12]


@pytest.mark.slow
def test_a_child_of_a_released_run_equals_its_resumption(runner, released_runs):
    arguments, parent, finished = released_runs
    arguments = [*arguments, "precision=fp64"]
    child = runner(*arguments, f"continue_from={parent.directory}", output="child").run
    runner(*arguments)
    torch.testing.assert_close(child.weights, parent.weights, rtol=0, atol=0)
    assert child.curve[-1] == parent.curve[-1]
    changes = ["seed=1", "train.steps=13", "optimizer.betas=[0.5,0.6]"]
    changed = runner(*arguments, f"continue_from={finished.directory}", *changes, output="changed").run
    groups = torch.load(changed.directory / "checkpoint.pt")["optimizer"]["param_groups"]
    assert {tuple(group["betas"]) for group in groups} == {(0.5, 0.6)}
    shutil.rmtree(parent.directory)
    assert "already finished" in runner(*arguments, f"continue_from={parent.directory}", output="child").out
