"""Repeating a command: after a signal, a kill or damage, with more steps, or with other code."""

import resource
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import load_file

from runner.report.build import write_report
from tests.conftest import IMAGE_RUN, OPTIMIZER_OVERRIDES, PLUGINS, TEXT_RUN, assert_identical
from tests.runner.train.helpers import get_reference_run, interrupt_at_step, wait_for_files

parametrize_methods = pytest.mark.parametrize("method", OPTIMIZER_OVERRIDES.values(), ids=OPTIMIZER_OVERRIDES)


@pytest.mark.slow
@parametrize_methods
def test_three_interruptions_in_mid_epoch_equal_an_uninterrupted_run(runner, method):
    arguments = [*IMAGE_RUN, *method, "train.ema=0.8", "train.checkpoint_every=7"]
    for trip, status, step in [("SIGINT 3", 130, 3), ("SIGTERM 5", 143, 5)]:
        outcome = runner.run_forked(*arguments, env={"TRIP": trip}, status=status)
        assert (outcome.run.summary["status"], outcome.run.summary["step"]) == ("stopped", step)
        assert "Traceback" not in outcome.err
    killed = runner.run_forked(*arguments, env={"TRIP": "SIGKILL 11"}, status=-signal.SIGKILL).run
    with (killed.directory / "metrics.jsonl").open("a") as file:
        file.write('{"step": 11, "train/lo')

    outcome = runner(*arguments)
    assert "Resuming at step 7" in outcome.out
    assert_identical(outcome.run, runner(*arguments, output="uninterrupted").run)
    times = [row["time/train"] for row in outcome.run.read_records()]
    assert times == sorted(set(times))
    assert [segment["until_step"] for segment in outcome.run.summary["provenance"]["earlier"]] == [3, 5, 7]


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adamw", "soap", "their_sf"])
def test_other_optimizers_resume_exactly(runner, optimizer):
    interrupt_at_step(runner, 5, *IMAGE_RUN, f"optimizer={optimizer}")
    resumed = runner(*IMAGE_RUN, f"optimizer={optimizer}").run
    assert_identical(resumed, get_reference_run(runner, *IMAGE_RUN, f"optimizer={optimizer}"))


def test_a_finished_run_is_not_trained_again(runner):
    original_files = runner(*TEXT_RUN).run.read_files()
    repeated = runner(
        *TEXT_RUN, "train.checkpoint_every=3", "wandb.project=other", "train.max_minutes=9", "train.clip=1"
    )
    assert "already finished" in repeated.out and repeated.run.read_files() == original_files


@pytest.mark.slow
def test_different_settings_or_data_get_a_new_directory(runner):
    for name in ("a.txt", "b.txt"):
        (runner.directory / name).write_text("".join(f"{n} bottles\n" for n in range(400)))
    arguments = [*TEXT_RUN, "dataset=text"]
    assert len(runner(*arguments, "dataset.path=a.txt").runs) == 1
    assert len(runner(*arguments, "dataset.path=b.txt").runs) == 1
    assert len(runner(*arguments, "dataset.path=a.txt", "optimizer.eps=1e-7").runs) == 2
    (runner.directory / "a.txt").write_text("".join(f"{n} barrels\n" for n in range(400)))
    assert len(runner(*arguments, "dataset.path=a.txt").runs) == 3


@pytest.mark.slow
def test_changed_code_starts_a_new_run_unless_resume_is_always(runner):
    plugins = shutil.copytree(PLUGINS, runner.directory / "plugins")
    helper = plugins / "helper.py"
    helper.write_text("WIDTH = 1\n")
    with (plugins / "parts.py").open("a") as file:
        file.write("from helper import WIDTH\n")
    arguments = ["--config-dir", plugins, *IMAGE_RUN[2:]]
    old_run = runner.run_forked(*arguments, env={"TRIP": "SIGINT 5"}, status=130).run
    original_files = old_run.read_files()

    helper.write_text("WIDTH = 22\n")
    outcome = runner.run_forked(*arguments, env={"TRIP": "SIGINT 2"}, status=130)
    assert "code has changed" in outcome.out and len(outcome.runs) == 2 and old_run.read_files() == original_files
    assert "Resuming at step 5" in runner.run_forked(*arguments, "resume=always").out
    assert old_run.summary["status"] == "finished"
    assert old_run.summary["provenance"]["earlier"][0]["code"] != old_run.summary["provenance"]["fingerprints"]["code"]

    helper.write_text("WIDTH = 1\n")  # the directory named for this code now holds a result of mixed code
    original_files = old_run.read_files()
    assert len(runner.run_forked(*arguments).runs) == 3 and old_run.read_files() == original_files


@pytest.mark.slow
def test_resume_auto_never_reuses_or_extends_a_run_of_other_code(runner, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("runner.runs.source_code.PROJECT_CODE_DIGEST", "older")
        runner(*TEXT_RUN)
    assert "(other code)" in runner("-m", *TEXT_RUN, "resume=always").out
    with monkeypatch.context() as patch:  # fails between copying the checkpoint and writing a summary
        patch.setattr("runner.train.job.Trainer", None)
        runner(*TEXT_RUN, "train.steps=14", "resume=always", status=1)
    assert "Resuming" not in runner(*TEXT_RUN, "train.steps=14").out
    runner(*TEXT_RUN)
    assert "other code" not in runner("-m", *TEXT_RUN, "resume=always").out


def test_damaged_parent_checkpoint_is_named_by_its_original_path(runner):
    path = runner(*TEXT_RUN, "train.steps=3").run.directory / "checkpoint.pt"
    path.write_bytes(b"")
    assert f"{path} is damaged" in runner(*TEXT_RUN, status=1).err


@pytest.mark.slow
@pytest.mark.parametrize("checkpoint", ["kept", "deleted"])
def test_an_export_stays_until_a_newer_one_replaces_it(runner, monkeypatch, checkpoint):
    arguments = [*IMAGE_RUN, "train.export_at=[5]"]
    run = interrupt_at_step(runner, 6, *arguments).run
    exports = {path: path.read_bytes() for path in run.directory.glob("*.safetensors")}
    if checkpoint == "deleted":
        (run.directory / "checkpoint.pt").unlink()
    monkeypatch.setenv("TRIP", "nan 7" if checkpoint == "kept" else "nan 2")
    assert "model.safetensors holds the weights of step 6" in runner(*arguments).out
    assert (run.summary["status"], run.summary["model_step"]) == ("diverged", 6)
    assert len(exports) == 2 and all(path.read_bytes() == content for path, content in exports.items())


@pytest.mark.slow
@parametrize_methods
def test_missing_model_of_a_finished_run_is_exported_again(runner, method):
    run = runner(*IMAGE_RUN, *method).run
    original_files = run.read_files()
    (run.directory / "model.safetensors").unlink()
    assert "written again" in runner(*IMAGE_RUN, *method).out and run.read_files() == original_files
    for name in ("model.safetensors", "checkpoint.pt"):
        (run.directory / name).unlink()
    assert "and so is the last checkpoint" in runner(*IMAGE_RUN, *method).out


@pytest.mark.slow
def test_truncated_metrics_file_is_reported(runner):
    run = interrupt_at_step(runner, 9, *IMAGE_RUN).run
    record = run.directory / "metrics.jsonl"
    record.write_text("".join(record.read_text().splitlines(keepends=True)[:2]) + '{"step": 4, "exa')
    for _ in range(2):
        assert "metrics.jsonl lacks steps 4 to 8" in runner(*IMAGE_RUN).out
    assert run.summary["missing_steps"] == [[4, 8]]
    assert "lacks steps 4 to 8" in write_report(run.directory, max_figures=0)[0].read_text()
    assert runner(*IMAGE_RUN, "train.eval_every=5", output="complete").run.summary["missing_steps"] == []


@pytest.mark.slow
def test_two_launches_cannot_lock_the_same_directory(runner):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(runner.run_forked, *IMAGE_RUN, env={"TRIP": "wait 3"})
        wait_for_files(runner.directory / "waiting-0")
        second = runner(*IMAGE_RUN, status=None)
        (runner.directory / "go").touch()
    assert second.status == 1 and "another process is training this run" in second.err
    assert [row["step"] for row in first.result().run.read_records()] == [0, 2, 4, 6, 8, 10, 12]


def clear_byte_range(content):
    offset = len(content) // 3
    return content[:offset] + bytes(200) + content[offset + 200 :]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("checkpoint.pt", lambda content: content[:2000]),
        ("checkpoint.pt", clear_byte_range),
        ("summary.json", lambda content: content[:50]),
    ],
)
def test_damaged_file_is_named_and_nothing_is_overwritten(runner, name, damage):
    run = interrupt_at_step(runner, 5, *IMAGE_RUN).run
    (run.directory / name).write_bytes(damage((run.directory / name).read_bytes()))
    original_files = run.read_files()
    assert f"{run.directory / name} is damaged" in runner(*IMAGE_RUN, status=1).err
    assert run.read_files() == original_files


@pytest.mark.slow
def test_a_full_disk_leaves_the_last_checkpoint_usable(runner):
    run = interrupt_at_step(runner, 5, *IMAGE_RUN).run
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, ((run.directory / "checkpoint.pt").stat().st_size // 2, limits[1]))
    try:
        outcome = runner(*IMAGE_RUN, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "could not write" in outcome.err and "Traceback" not in outcome.err
    assert_identical(runner(*IMAGE_RUN).run, get_reference_run(runner, *IMAGE_RUN))


@pytest.mark.slow
def test_more_steps_extend_a_schedule_free_run(runner):
    arguments = [*IMAGE_RUN, "train.export_at=[3,9]"]
    short = runner(*IMAGE_RUN, "train.export_at=[3]", "train.steps=7").run
    original_files = short.read_files()
    outcome = runner(*arguments)
    assert f"Extending {short.directory}" in outcome.out and short.read_files() == original_files
    (longer,) = [run for run in outcome.runs if run != short]
    assert_identical(longer, runner(*arguments, output="uninterrupted").run)
    three_steps = runner(*IMAGE_RUN, "train.steps=3", output="three").run.weights
    torch.testing.assert_close(load_file(longer.directory / "model-step3.safetensors"), three_steps, rtol=0, atol=0)


def test_decaying_schedule_is_not_extended(runner):
    runner(*TEXT_RUN, "optimizer=adamw", "train.steps=7")
    out = runner(*TEXT_RUN, "optimizer=adamw").out
    assert "Starting anew: the cosine schedule" in out and "Resuming" not in out


@pytest.mark.slow
def test_a_time_limit_leaves_a_usable_model(runner):
    run = runner(*TEXT_RUN, "train.max_minutes=1e-9").run
    assert (run.summary["status"], run.summary["step"]) == ("stopped", 1) and run.summary["val/loss"] > 0
    torch.testing.assert_close(
        run.weights, get_reference_run(runner, *TEXT_RUN, "train.steps=1").weights, rtol=0, atol=0
    )
    assert_identical(runner(*TEXT_RUN).run, get_reference_run(runner, *TEXT_RUN))
