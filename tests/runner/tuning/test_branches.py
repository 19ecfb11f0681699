"""Which runs branch from which, with a launcher that only writes the files that a run would keep."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.compare.specification import Arm, ComparisonSpec
from runner.config import ScheduleConfig
from runner.runs import records
from runner.system.files import compute_digest
from runner.train.schedules import compute_decay_factor
from runner.tuning import branches
from runner.tuning.branches import BranchingLauncher, link_chains
from runner.tuning.job import TuningJob
from runner.tuning.launcher import NumericalFailure


class FakeLauncher:
    def __init__(self, output):
        self.output, self.commands, self.last_finite_step, self.should_fail = output, [], 1000, False

    def run_command(self, overrides, *_):
        self.commands.append(command := dict(text.split("=", 1) for text in overrides))
        directory = self.output / compute_digest(overrides)
        if not directory.exists():
            directory.mkdir()
            for step in json.loads(command.get("train.checkpoint_at", "[]")):
                if step <= self.last_finite_step:
                    (directory / records.get_checkpoint_name(step)).write_text("state")
        if self.should_fail:
            raise NumericalFailure("SVD did not converge", [directory])
        return [directory]


def build_job(steps, eval_every=5):
    values = {"schedule.name": "wsd", "schedule.decay_share": 0.2, "train.steps": steps, "train.eval_every": eval_every}
    return TuningJob(label="wsd", overrides=[], space=[], config_values=values, horizons=[steps], sweep=[])


def run_trials(launcher, trials):
    """For each (steps, lr), return the steps whose checkpoints its run keeps, and the checkpoint that it continues."""
    jobs, branching_launcher = {steps: build_job(steps) for steps in (10, 20, 40)}, BranchingLauncher(launcher)
    link_chains(list(jobs.values()))
    for steps, lr in trials:
        branching_launcher.run_job(jobs[steps], {"lr": lr}, [f"train.steps={steps}", f"lr={lr}"], None)
    branching_launcher.delete_unused_checkpoints()
    assert not list(launcher.output.glob("*/*.pt"))
    return [
        (command.get("train.checkpoint_at"), command.get("continue_from", "").rpartition("/")[2] or None)
        for command in launcher.commands[-len(trials) :]
    ]


def test_only_equal_settings_share_and_a_repeat_gives_the_same_commands(tmp_path):
    launcher, trials = FakeLauncher(tmp_path), [(40, 1), (40, 4), (20, 1), (20, 2), (10, 1), (10, 2), (10, 3)]
    step8, step16 = (None, "checkpoint-step8.pt"), (None, "checkpoint-step16.pt")
    expected = [("[8,16]", None), ("[8,16]", None), step16, ("[8]", None), step8, step8, (None, None)]
    assert run_trials(launcher, trials) == expected
    run_trials(launcher, trials)
    assert launcher.commands[: len(trials)] == launcher.commands[len(trials) :]
    assert run_trials(launcher, [(40, 4), (10, 4)])[1] == (None, None)  # its checkpoint has been deleted


def test_a_horizon_beyond_the_divergence_of_its_trunk_is_trained_unbroken(tmp_path):
    launcher = FakeLauncher(tmp_path)
    launcher.last_finite_step = 12
    assert run_trials(launcher, [(40, 1), (20, 1), (10, 1)])[1:] == [(None, None), (None, "checkpoint-step8.pt")]


@pytest.mark.parametrize(("max_bytes", "free_bytes"), [(12, 10**6), (10**6, 120)])
def test_checkpoints_beyond_the_limit_are_not_kept(tmp_path, monkeypatch, max_bytes, free_bytes):
    monkeypatch.setattr(branches, "MAX_KEPT_BYTES", max_bytes)  # a trunk writes two checkpoints of 5 bytes
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=free_bytes))
    commands = run_trials(FakeLauncher(tmp_path), [(40, 1), (40, 2), (10, 1), (10, 2)])
    assert commands[2:] == [(None, "checkpoint-step8.pt"), (None, None)]


@pytest.mark.parametrize(("eval_every", "expected"), [(4, "[]"), (8, "[4,12]")])
def test_a_final_trunk_ignores_the_limit_and_adds_only_missing_evaluations(tmp_path, monkeypatch, eval_every, expected):
    monkeypatch.setattr(branches, "MAX_KEPT_BYTES", 0)
    launcher = FakeLauncher(tmp_path)
    trunk, branch = build_job(40, eval_every), build_job(20, 4)
    (directory,) = BranchingLauncher(launcher).run_job(trunk, {}, [], None, curve_jobs=[branch])
    assert launcher.commands[0]["train.export_at"] == expected and (directory / "checkpoint-step16.pt").exists()


def test_a_failed_trunk_keeps_no_checkpoint(tmp_path):
    launcher = FakeLauncher(tmp_path)
    launcher.should_fail = True
    with pytest.raises(NumericalFailure):
        run_trials(launcher, [(40, 1)])
    assert not list(tmp_path.glob("*/*.pt"))


def test_a_checkpoint_is_deleted_once_no_arm_needs_it(tmp_path):
    launcher, branch_jobs = BranchingLauncher(FakeLauncher(tmp_path)), [build_job(10), build_job(10)]
    for job in branch_jobs:
        launcher.run_job(build_job(40), {}, [], None, curve_jobs=[job])
    for job, expected_count in zip(branch_jobs, (1, 0), strict=True):
        launcher.delete_unused_checkpoints(job)
        assert len(list(tmp_path.glob("*/*.pt"))) == expected_count


@given(st.integers(1, 60), st.integers(1, 60), st.floats(0.001, 1), st.integers(0, 70))
def test_no_schedule_has_decayed_by_the_branch_step(steps, added_steps, decay_share, warmup_steps):
    branch_step = branches._get_branch_step(build_job(steps), {"schedule.decay_share": decay_share})
    schedule = ScheduleConfig(name="wsd", decay_share=decay_share)
    assert 0 <= branch_step < steps
    for total_steps in (steps, steps + added_steps):
        assert compute_decay_factor(schedule, branch_step, total_steps, warmup_steps) == 1


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("train.warmup_steps=2", [[20, 10]]),
        ("train.warmup_steps=${steps_over:10}", [[10], [20]]),
        ("train.export_at=[5]", [[10], [20]]),
        ("schedule=linear", [[10], [20]]),
    ],
)
def test_horizons_are_chained_only_if_their_constant_phase_is_the_same(tmp_path, override, expected):
    arm = Arm("wsd", ["optimizer=adamw", "schedule=wsd", override])
    directories = {"trial_directory": tmp_path, "final_directory": tmp_path}
    jobs = ComparisonSpec(arms=[arm], overrides=[], seeds=[1], horizons=[10, 20], **directories).build_jobs(arm, None)
    assert [[job.horizons[0] for job in chain] for chain in link_chains(jobs)] == expected
