"""Multirun sweeps, through Hydra's launchers."""

import contextlib
import math
import os
import signal
import sys

import pytest
from hydra._internal.core_plugins.basic_launcher import BasicLauncher

from tests.conftest import IMAGE_RUN, OPTIMIZER_OVERRIDES, Run, assert_identical
from tests.forked import run_module
from tests.runner.train.helpers import wait_for_files

pytestmark = pytest.mark.slow

JOBLIB = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]


def get_runs_by_name(result):
    return {run.directory.name: run for run in result.runs}


def test_a_sweep_killed_halfway_and_repeated_equals_an_uninterrupted_one(runner):
    swept = ["seed=0,1", "optimizer=sf_normuon,foam,adamw", "optimizer.lr=3e-3,1e-2"]
    sweep = ["-m", *IMAGE_RUN, "train.steps=14", "train.eval_every=7", "train.checkpoint_every=5", *swept]
    sweep.append("curves=false")
    killed = runner.run_forked(*sweep, env={"TRIP": "SIGKILL 13", "TRIP_SEED": "1"}, status=-signal.SIGKILL)
    assert len(killed.runs) == 7
    repeated, uninterrupted = runner(*sweep), runner(*sweep, output="uninterrupted")
    assert repeated.out.count("already finished") == 6 and "Resuming at step 10" in repeated.out
    assert len(repeated.runs) == 12 and get_runs_by_name(repeated).keys() == get_runs_by_name(uninterrupted).keys()
    for name, run in get_runs_by_name(repeated).items():
        assert_identical(run, get_runs_by_name(uninterrupted)[name])

    losses = [float(line.split()[0]) for line in repeated.out.splitlines() if " finished  " in line]
    assert losses == sorted(round(run.summary["val/loss"], 4) for run in repeated.runs)
    command = repeated.out.splitlines()[-1].removeprefix("Report: python -m ").split()
    status, _, err = run_module(*command, "--max-figures=1")
    assert status == 0, err
    assert "sf_normuon" in (repeated.output / "report" / "index.html").read_text()


def test_an_error_is_printed_immediately_and_the_other_jobs_finish(runner, monkeypatch):
    monkeypatch.setenv("TRIP", "raise 3")
    monkeypatch.setenv("TRIP_SEED", "0")
    result = runner("-m", *IMAGE_RUN, "optimizer.lr=-1,0.01", "seed=0,1", status=1)
    assert result.err.count("lr must be") == 2 and result.err.count("ZeroDivisionError: tripped") == 1
    assert [run.summary["status"] for run in result.runs] == ["failed", "finished"]
    assert "optimizer.lr=0.01 seed=0: tripped" in result.out


def test_a_sweeper_gets_the_loss_or_infinity(runner, monkeypatch):
    def record_job_returns(*args, **kwargs):
        job_returns.extend(launch(*args, **kwargs))
        return job_returns

    job_returns, launch = [], BasicLauncher.launch
    monkeypatch.setattr(sys.modules[BasicLauncher.__module__].BasicLauncher, "launch", record_job_returns)
    monkeypatch.setenv("TRIP", "nan 3")
    monkeypatch.setenv("TRIP_SEED", "0")
    result = runner("-m", *IMAGE_RUN, "seed=0,1")
    assert [job.return_value for job in job_returns] == [math.inf, result.runs[1].summary["val/loss"]]


def test_the_table_ranks_models_separately_and_shows_one_run_once(runner):
    out = runner("-m", *IMAGE_RUN, "model.regularised=true,false", "train.checkpoint_every=3,4").out
    assert out.count("convnet on blobs") == 2 and out.count("(the same run as") == 2


def test_parallel_jobs_stop_when_their_launcher_is_killed(runner):
    process = runner.start_process("-m", *IMAGE_RUN, "seed=0,1", *JOBLIB, env={"TRIP": "wait 5"})
    wait_for_files(runner.directory / "waiting-0", runner.directory / "waiting-1")
    process.kill()
    process.wait()
    (runner.directory / "go").touch()
    run_directories = list((runner.directory / "runs").glob("sf_normuon*"))
    wait_for_files(*(directory / "curves.png" for directory in run_directories))
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # joblib's idle workers linger
    assert [(run.summary["status"], run.summary["step"]) for run in map(Run, run_directories)] == [("stopped", 5)] * 2


def test_ctrl_c_stops_the_entire_sweep(runner):
    result = runner.run_forked("-m", *IMAGE_RUN, "seed=0,1,2", env={"TRIP": "SIGINT 3", "TRIP_SEED": "1"}, status=130)
    assert [run.summary["status"] for run in result.runs] == ["finished", "stopped"]
    assert "Traceback" not in result.err


@pytest.mark.parametrize(("send_signal", "number"), [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM)])
def test_parallel_jobs_save_on_a_signal_and_equal_single_runs(runner, send_signal, number):
    sweep = ["-m", *IMAGE_RUN, *OPTIMIZER_OVERRIDES["foam"], "seed=0,1,2", "curves=false", *JOBLIB]
    process = runner.start_process(*sweep, env={"TRIP": "wait 5"})
    wait_for_files(runner.directory / "waiting-0", runner.directory / "waiting-1")
    send_signal(process.pid, number)
    assert "Stopping the sweep" in process.stderr.readline()
    (runner.directory / "go").touch()
    stopped = runner.wait_for_process(process, status=128 + number)
    assert [(run.summary["status"], run.summary["step"]) for run in stopped.runs] == [("stopped", 5)] * 2

    finished = runner(*sweep[:-2])
    assert_identical(finished.runs[1], runner(*IMAGE_RUN, *OPTIMIZER_OVERRIDES["foam"], "seed=1", output="single").run)


def test_a_pre_empted_job_is_requeued_and_resumes(runner):
    """Slurm sends SIGTERM, which submitit ignores, and SIGUSR2, on which it requeues."""
    method = OPTIMIZER_OVERRIDES["foam"]
    fault_env = {"TRIP": "SIGTERM+SIGUSR2 5", "TRIP_ONCE": str(runner.directory / "tripped")}
    run = runner.run_forked("-m", *IMAGE_RUN, *method, "hydra/launcher=submitit_local", env=fault_env).run
    assert [segment["until_step"] for segment in run.summary["provenance"]["earlier"]] == [5]
    assert any(
        "stopped at step 5" in (log := path.read_text()) and "step 5/12: val" not in log
        for path in runner.directory.rglob("*_log.out")
    )
    assert any("this job is preempted" in path.read_text() for path in runner.directory.rglob("*_log.out"))
    assert_identical(run, runner(*IMAGE_RUN, *method, output="uninterrupted").run)


def test_a_cancelled_job_saves_and_ends(runner, monkeypatch):
    """scancel sends SIGTERM alone."""
    monkeypatch.setenv("TRIP", "SIGTERM 5")
    monkeypatch.setattr("submitit.Job._results_timeout_s", 0.1)  # the wait for a result that is never written
    (runner.directory / "short_timeout.py").write_text(
        "from runner.system import signals\n"
        "from tests.plugins.parts import ConvNet\n"
        "signals.REQUEUE_WAIT_SECONDS['local'] = 0.1\n"
    )
    arguments = ["-m", *IMAGE_RUN, "model._target_=short_timeout.ConvNet", "hydra/launcher=submitit_local"]
    result = runner(*arguments, "curves=false", status=1)
    assert (result.run.summary["status"], result.run.summary["step"]) == ("stopped", 5)
    assert "Traceback" not in result.err and "Repeat the command" in result.out + result.err
