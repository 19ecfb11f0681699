"""The scripts run and report what they measure. No test depends on a real duration."""

import platform
import shutil
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

import pytest
import torch

from optimizers import Shampoo
from scripts import benchmark, benchmark_run, benchmark_step, environment, profile_step
from scripts.measure import OperationProfiler
from scripts.plain_shampoo import PlainShampoo
from tests.conftest import TEXT_RUN
from tests.forked import run_module
from tests.optimizers.test_update_rules import Problem


@pytest.mark.slow
def test_the_gpu_check_runs_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_ADDOPTS", "tests/optimizers/test_update_rules.py")  # collecting them all is slow
    status, out, err = run_module("scripts.gpu_check", "--cpu", "--output", tmp_path / "check.md")
    assert status == 0, out + err
    text = (tmp_path / "check.md").read_text()
    assert text.count("| True |") == 6 and "deselected" in text and "torch.optim.Muon" in text and "Passed" in text


@pytest.mark.parametrize("version", ["3.11.7", platform.python_version()])
def test_a_venv_of_another_python_version_is_recreated(tmp_path, monkeypatch, version):
    venv, calls = tmp_path / ".venv", []
    (tmp_path / "pyproject.toml").write_text('requires-python = ">=3.12"')
    venv.mkdir()
    (venv / "pyvenv.cfg").write_text(f"version = {version}\n")
    shutil.copy(tmp_path / "pyproject.toml", venv / "installed")
    for name, value in {"ROOT": tmp_path, "VENV": venv, "PYTHON": Path(sys.executable)}.items():
        monkeypatch.setattr(environment, name, value)
    monkeypatch.setattr(environment, "_run_install_command", lambda *command: calls.append(command[2:4]))
    monkeypatch.setattr(environment.os, "execv", lambda python, command: calls.append(command[2]))
    environment.run_module(["runner"], for_tests=False)
    assert calls == ([("venv", "--clear"), "runner"] if version == "3.11.7" else ["runner"])


@pytest.mark.slow
def test_the_run_benchmark_reports_ratios_of_its_measured_times(monkeypatch, capsys):
    """The fake clock advances by one second each time it is read."""
    monkeypatch.setattr(time, "perf_counter", partial(next, map(float, count())))
    monkeypatch.setattr(benchmark_run, "time_start_up", lambda overrides: 7.0)
    monkeypatch.setattr(sys, "argv", ["benchmark", "--rounds=1", *TEXT_RUN, "optimizer=foam", "device=cpu"])
    benchmark_run.main()
    names, _, values = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[-3:])
    results = dict(zip(names, map(float, values), strict=True))
    # The run resumes after one of its 12 steps, and loads each other batch once.
    assert (results["loading s"], results["plain loop s"], results["start-up s"]) == (11, 1, 7)
    overhead = results["loading s"] + results["logging s"]
    assert results["speed-up"] == pytest.approx(1 / (results["bare steps s"] + overhead), abs=0.005)
    assert results["overhead %"] == pytest.approx(100 * overhead / results["bare steps s"], abs=0.005)


def test_the_plain_loop_does_the_same_work_as_shampoo():
    expected, actual = (Problem([(6, 4), (3, 1030)], steps=21) for _ in range(2))
    expected.train(Shampoo(expected.params))
    actual.train(PlainShampoo(actual.params))
    expected.assert_weights_close(actual.params, 1e-4)


def test_the_profiler_counts_products_and_peak_memory():
    a = torch.ones(10, 20)
    with OperationProfiler() as profiler:
        for _ in range(3):
            (a @ a.T).add_(1)
    assert profiler.flops == {torch.float32: 3 * 2 * 10 * 10 * 20} and profiler.peak_bytes == 4 * 10 * 10


@pytest.mark.slow
def test_the_profile_lists_the_optimizers_operations_separately():
    results, tables = profile_step.profile_training_step(
        [*TEXT_RUN[:3], "device=cpu", "optimizer=adamw"], window_count=1, max_operations=99
    )
    step_table, optimizer_table = tables.split("The optimizer's step")
    assert (
        "| aten::_fused_adamw_ | 1 |" in optimizer_table
        and "aten::mm" in step_table
        and "aten::mm" not in optimizer_table
    )
    assert 0 < float(results["optimizer ms"]) < float(results["step ms"])


def test_the_headline_benchmark_counts_a_few_calls_for_a_refreshed_stack_and_marks_the_gpu_rows(capsys):
    benchmark.main(["--only", "refresh", "gpt", "sweep", "--device", "cpu"])
    rows = capsys.readouterr().out.splitlines()[-4:]
    assert rows[0] == "| FOAM: a check that refreshes 16 factors of one stack | 2 `eigh` calls, 4 host reads |"
    assert all(row.endswith("| not measured: it needs a GPU |") for row in rows[2:])


@pytest.mark.parametrize("peer", ["torch.optim.SGD", "moun:torch.optim:SGD", "muon:absent:SGD", "muon:torch:Absent"])
def test_an_invalid_peer_is_an_error(peer):
    with pytest.raises(SystemExit, match=f"error: .*--peer {peer}"):
        benchmark_step.load_peers([peer])


def test_a_step_that_compiles_is_not_timed(monkeypatch):
    """The fake clock gives a step one second, or 100 for step 50, which compiles."""

    class CountingOptimizer:
        step_count = 0

        def step(self):
            self.step_count += 1
            return 100 if self.step_count == 50 else 1

    optimizer, gradients = CountingOptimizer(), iter(lambda: [torch.ones(2, 2)], None)
    monkeypatch.setattr(benchmark_step, "measure_seconds", lambda action, device: action())
    monkeypatch.setattr(benchmark_step, "count_compiled_graphs", lambda: int(optimizer.step_count >= 50))
    seconds, _ = benchmark_step.time_windows({"compiled": lambda params: optimizer}, gradients, window_count=1)
    assert seconds == {"compiled": [pytest.approx(1)]}
