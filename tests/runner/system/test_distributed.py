"""Several gloo ranks on the CPU against one."""

import re
from pathlib import Path

import pytest
import torch

from tests.conftest import IMAGE_RUN, OPTIMIZER_OVERRIDES, TEXT_RUN, assert_close
from tests.forked import run_torchrun

pytestmark = pytest.mark.slow
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")

# Two matrices, and a tensor that is never used.
UNREGULARIZED_RUN = [*IMAGE_RUN, "model.regularised=false", "precision=fp64"]


def test_three_ranks_match_one(runner):
    arguments = [
        "-m",
        *(argument for argument in UNREGULARIZED_RUN if not argument.startswith(("train.steps", "train.eval"))),
    ]
    arguments += ["curves=false", "optimizer=sf_normuon,foam,adamw"]
    arguments += ["train.steps=44", "train.eval_every=22", "train.micro_batch_size=2"]
    arguments.append("train.batch_size=7")  # which three does not divide
    three_ranks, one_rank = runner.run_forked(*arguments, ranks=3), runner(*arguments, output="one")
    assert [run.directory.name for run in three_ranks.runs] == [run.directory.name for run in one_rank.runs] and len(
        one_rank.runs
    ) == 3
    assert three_ranks.out.count("finished at step 44") == 3
    for run, expected in zip(three_ranks.runs, one_rank.runs, strict=True):
        assert run.summary["provenance"]["hardware"]["ranks"] == 3
        assert_close(run, expected)


@pytest.mark.parametrize("method", OPTIMIZER_OVERRIDES.values(), ids=OPTIMIZER_OVERRIDES)
def test_a_run_moves_between_one_rank_and_two_and_one_ranks_signal_stops_both(runner, monkeypatch, method):
    arguments = [*UNREGULARIZED_RUN, *method]
    with monkeypatch.context() as patch:
        patch.setenv("TRIP", "SIGINT 3")
        runner(*arguments, status=130)
    fault_env = {"TRIP": "SIGTERM 7", "TRIP_RANK": "1", "WANDB_MODE": "offline"}
    run = runner.run_forked(*arguments, ranks=2, env=fault_env, status=1).run
    assert (run.summary["status"], run.summary["step"]) == ("stopped", 7)
    assert len(list(run.directory.glob("wandb/offline-run-*"))) == 1
    assert_close(runner(*arguments).run, runner(*arguments, output="uninterrupted").run)


def parse_megabytes(out, field):
    return [float(size) for size in re.findall(rf"^{field} .*?([\d.]+) MB(?:,| on|$)", out, re.M)]


def test_fsdp_matches_one_rank_also_after_a_kill(runner):
    """The second rank runs one more forward pass than the first, in training and in evaluation."""
    sweep = ["-m", *IMAGE_RUN, "precision=fp64", "model.regularised=false", "curves=false", "train.checkpoint_every=4"]
    sweep += ["train.batch_size=5", "train.micro_batch_size=2", "train.ema=0.9", "optimizer=sf_normuon,foam"]
    one_rank = runner(*sweep, output="one")
    runner.run_forked(*sweep, "parallel=fsdp", ranks=2, env={"TRIP": "SIGKILL 7", "TRIP_RANK": "1"}, status=1)
    two_ranks = runner.run_forked(*sweep, "parallel=fsdp", ranks=2)
    assert "Resuming at step 4" in two_ranks.out and len(two_ranks.runs) == 2
    for run, expected in zip(two_ranks.runs, one_rank.runs, strict=True):
        assert_close(run, expected)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, needs_two_gpus])])
def test_a_checkpoint_moves_into_fsdp_and_out_of_it_and_the_memory_halves(runner, device):
    sweep = [
        "-m",
        *TEXT_RUN,
        "precision=fp64",
        "curves=false",
        "optimizer=sf_normuon,foam,adamw",
        "train.max_minutes=1e-9",
    ]
    one_rank = runner(*sweep)
    two_ranks = runner.run_forked(*sweep, "parallel=fsdp", f"device={device}", ranks=2)
    assert [run.summary["step"] for run in two_ranks.runs] == [2] * 3
    for field in ("memory", "state"):
        assert parse_megabytes(two_ranks.out, field) == pytest.approx(
            [size / 2 for size in parse_megabytes(one_rank.out, field)], rel=0.15
        )
    for run, expected in zip(runner(*sweep[:-1]).runs, runner(*sweep[:-1], output="uninterrupted").runs, strict=True):
        torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=1e-6)


def test_fsdp_refuses_to_average_the_gradients_of_different_experts(runner):
    (runner.directory / "experts.py").write_text(
        "import os, torch\n"
        "class Experts(torch.nn.ModuleList):\n"
        "    def __init__(self, classes, regularised):\n"
        "        super().__init__(torch.nn.Linear(36, classes) for _ in range(2))\n"
        "    def forward(self, x):\n"
        "        return self[int(os.environ['RANK'])](x.flatten(1))\n"
    )
    result = runner.run_forked(*UNREGULARIZED_RUN, "model._target_=experts.Experts", "parallel=fsdp", ranks=2, status=1)
    assert "the ranks used different parameters" in result.err


@pytest.mark.gpu
@needs_two_gpus
def test_two_gpus_under_ddp_match_one_cpu(runner):
    arguments = [*UNREGULARIZED_RUN, *OPTIMIZER_OVERRIDES["foam"]]
    assert_close(runner.run_subprocess(*arguments, "device=cuda", ranks=2).run, runner(*arguments, output="one").run)


@pytest.mark.parametrize(("fault", "status", "run_status"), [("nan 3", 0, "diverged"), ("raise 3", 1, "failed")])
def test_a_failure_on_one_rank_ends_all_ranks(runner, fault, status, run_status):
    result = runner.run_forked(
        *IMAGE_RUN, *OPTIMIZER_OVERRIDES["foam"], ranks=2, env={"TRIP": fault, "TRIP_RANK": "1"}, status=status
    )
    assert result.run.summary["status"] == run_status


def test_no_gloo_thread_outlives_the_interpreter(runner):
    (runner.directory / "sitecustomize.py").write_text(
        "import atexit, pathlib\n"
        "threads = lambda: [path.read_text() for path in pathlib.Path('/proc/self/task').glob('*/comm')]\n"
        "atexit.register(lambda: print('threads at exit', threads()))\n"
    )
    runner.monkeypatch.setenv("PYTHONPATH", str(runner.directory), prepend=":")
    out = runner.run_subprocess(*TEXT_RUN, *OPTIMIZER_OVERRIDES["foam"], "curves=false", ranks=2).out
    assert out.count("threads at exit") == 3 and "pt_gloo" not in out


def test_ranks_wait_beyond_the_collective_timeout_for_one_that_prepares_its_data(runner):
    """Under FSDP, whose first collective on tensors is the earliest."""
    arguments = runner.build_arguments(
        [*TEXT_RUN, "train.steps=1", "parallel=fsdp", "curves=false"], runner.directory / "runs"
    )
    status, out, err = run_torchrun(2, Path(__file__).with_name("slow_rank.py"), *arguments)
    assert status == 0 and "finished at step 1" in out, err
