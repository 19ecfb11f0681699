"""Compiled runs, and runs on a GPU where there is one."""

import multiprocessing
import os
import shutil
import time
from unittest.mock import Mock

import pytest
import torch
from torch._dynamo.utils import counters

from optimizers.numerics.precision import use_exact_arithmetic
from runner.data.loader import RawBatchSource, load_train_batches
from runner.data.text import TextData
from runner.launch.compose import compose_config
from runner.report.caveats import list_caveats
from runner.report.compare import compare
from runner.report.runs import load_runs
from runner.system import process
from runner.system.device import Hardware
from runner.system.ranks import World
from runner.train.experiment import build_experiment
from runner.train.trainer import Trainer
from runner.tuning.launcher import LaunchConfig, Launcher
from tests.conftest import IMAGE_RUN, OPTIMIZER_OVERRIDES, TEXT_RUN, assert_close
from tests.optimizers.helpers import MetaOnlyMode
from tests.runner.train.helpers import interrupt_at_step

each_optimizer = pytest.mark.parametrize("method", OPTIMIZER_OVERRIDES.values(), ids=OPTIMIZER_OVERRIDES)
each_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
UNREGULARIZED_RUN = [*IMAGE_RUN, "model.regularised=false", "precision=fp64"]


def make_trainer(device, *overrides):
    config = compose_config([*TEXT_RUN, *overrides])
    hardware = Hardware(torch.device(device), "fp32" if device == "meta" else "bf16")
    experiment = build_experiment(config, hardware, World(hardware.device))
    with load_train_batches(RawBatchSource(experiment.data, 0, 6, range(6)), range(1, 13), hardware.device) as batches:
        return Trainer(experiment), iter(list(batches))


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="torch.compile needs a C++ compiler")
@each_device
@each_optimizer
def test_a_compiled_run_matches_an_eager_one_compiles_once_and_resumes_its_checkpoints(
    runner, monkeypatch, device, method
):
    def count_graphs(trainer, batches):
        take_step(trainer, batches)
        graphs[trainer.step] = counters["stats"]["unique_graphs"]

    graphs, take_step, arguments = {}, Trainer.take_step, [*UNREGULARIZED_RUN, *method, f"device={device}"]
    monkeypatch.setattr(Trainer, "take_step", count_graphs)
    interrupt_at_step(runner, 2, *arguments)
    interrupt_at_step(runner, 10, *arguments, "compile=true")
    assert graphs[2] + 2 <= graphs[3] == graphs[4]  # the model's graph, and the optimizer's
    assert graphs[4] + 1 == graphs[5] == graphs[10]  # the evaluation at step 4 compiles one more
    assert_close(runner(*arguments).run, runner(*arguments, output="eager").run)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", OPTIMIZER_OVERRIDES)
def test_a_training_step_reads_nothing_from_the_device(optimizer):
    trainer, batches = make_trainer("meta", f"optimizer={optimizer}", "train.ema=0.9", "train.micro_batch_size=4")
    on_device = iter([trainer._split_batch(batch) for batch in batches])  # computes their loss weights on the CPU
    trainer._split_batch = lambda parts: parts
    with use_exact_arithmetic(), MetaOnlyMode():  # the first such scope tries one product on the CPU
        for _ in range(3):
            trainer.take_step(on_device)
    assert trainer.step == 3


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", [*OPTIMIZER_OVERRIDES, "adamw"])
def test_a_gpu_step_between_checks_never_synchronizes(optimizer):
    check_interval = ["optimizer.check_every=5"] if optimizer == "foam" else []
    trainer, batches = make_trainer("cuda", f"optimizer={optimizer}", *check_interval)
    for step in range(1, 10):
        torch.cuda.set_sync_debug_mode("error" if step > 5 else "default")
        try:
            trainer.take_step(batches)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert trainer.get_metrics()["memory/peak_mb"] > 0


@pytest.mark.gpu
@each_optimizer
def test_a_checkpoint_moves_between_cpu_and_gpu(runner, method):
    interrupt_at_step(runner, 3, *UNREGULARIZED_RUN, *method, "device=cpu")
    interrupt_at_step(runner, 8, *UNREGULARIZED_RUN, *method, "device=cuda")
    assert_close(runner(*UNREGULARIZED_RUN, *method).run, runner(*UNREGULARIZED_RUN, *method, output="cpu").run)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", OPTIMIZER_OVERRIDES)
def test_a_short_real_run_on_the_gpu(runner, optimizer):
    summary = runner(f"optimizer={optimizer}", "device=auto", "train.steps=200").run.summary
    assert summary["provenance"]["hardware"]["device"] == "cuda" and summary["val/loss"] < 2.2


def test_a_gpu_that_cannot_be_initialized_is_an_error(runner, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "init", Mock(side_effect=RuntimeError("The NVIDIA driver is too old. Please")))
    result = runner(*TEXT_RUN, "device=auto", status=1)
    assert "cannot use them: The NVIDIA driver is too old. Update" in result.err and not result.runs


def record_selected_gpu(overrides, machine, directory):
    """Simulates a command on a machine with eight GPUs. It waits until all four have started."""
    torch.cuda.device_count, torch.cuda.init, process.select_gpu = lambda: 8, dict, lambda device: None
    torch.cuda.is_bf16_supported = lambda **options: True
    os.environ["LOCAL_RANK"] = "1"
    (directory.parent / f"gpu{Hardware.from_names('auto', 'auto').device.index}").touch()
    deadline = time.monotonic() + 30
    while len(list(directory.parent.glob("gpu*"))) < machine.jobs and time.monotonic() < deadline:
        time.sleep(0.02)


@pytest.mark.slow
def test_concurrent_commands_get_different_gpus(tmp_path):
    launcher = Launcher(tmp_path, LaunchConfig(jobs=4, threads=1, ranks=2))
    launcher.context = multiprocessing.get_context("fork")
    launcher.map_jobs(lambda _: launcher._run_process(record_selected_gpu, [], None), range(4))
    assert sorted(path.name for path in launcher.sweeps_directory.glob("gpu*")) == ["gpu1", "gpu3", "gpu5", "gpu7"]


def test_a_long_wait_for_data_is_logged_and_reported(runner, monkeypatch):
    """Each batch advances the clock by one second."""
    loaded_batches, now, train_batch = [], time.perf_counter, TextData.train_batch
    monkeypatch.setattr(time, "perf_counter", lambda: now() + len(loaded_batches))
    monkeypatch.setattr(TextData, "train_batch", lambda *arguments: loaded_batches.append(1) or train_batch(*arguments))
    result = runner(*TEXT_RUN)
    assert 11 < result.run.summary["time/data"] < result.run.summary["time/train"]
    assert result.out.count("goes to waiting for data") == 1
    assert "waited for data" in list_caveats(compare(load_runs(result.run.directory.parent)[0])[0])[0]


@pytest.mark.slow
def test_a_module_that_shadows_the_optimizers_package_is_an_error(runner):
    (runner.directory / "optimizers.py").write_text("")
    error = runner.run_subprocess(*TEXT_RUN, status=1).err
    assert error.startswith(f"error: {runner.directory / 'optimizers.py'} shadows") and "Traceback" not in error
