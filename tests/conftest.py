import json
import os
import re
import signal
import subprocess
import sys
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import settings
from safetensors.torch import load_file

from runner import cli
from runner.system.signals import STOP_SIGNALS
from tests.forked import TORCHRUN, run_module, run_torchrun

ROOT = Path(__file__).parents[1]
PLUGINS = Path(__file__).parent / "plugins"

SHORT_RUN = ["train.steps=12", "train.warmup_steps=3", "train.log_every=2", "train.eval_every=4", "train.batch_size=6"]
TEXT_RUN = ["model.width=16", "dataset.context=16", "dataset.val_tokens=512", *SHORT_RUN]
# Dropout, BatchNorm and augmentation, in epochs of six and a half steps.
IMAGE_RUN = ["--config-dir", str(PLUGINS), "dataset=blobs", *SHORT_RUN]
OPTIMIZER_OVERRIDES = {"sf_normuon": ["optimizer=sf_normuon"], "foam": ["optimizer=foam", "optimizer.check_every=2"]}

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # as in the tests' subprocesses, so that results agree to the last bit


def pytest_ignore_collect(collection_path, config):
    """Importing transformers and Lightning, only to deselect their tests, would take a third of the quick run."""
    if config.option.markexpr == "not slow" and collection_path.match("test_*.py"):
        return "\npytestmark = pytest.mark.slow\n" in collection_path.read_text(encoding="utf-8") or None


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No login, no network and none of the user's caches."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            patch.delenv(name)
        for name in ("WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "NETRC", "MPLCONFIGDIR"):
            patch.setenv(name, str(home / name))
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # otherwise every subprocess compiles our source
        patch.setenv("PYTHONPATH", str(ROOT))
        yield


@dataclass
class Run:
    directory: Path

    @property
    def summary(self):
        return json.loads((self.directory / "summary.json").read_text())

    def read_records(self, name="metrics.jsonl"):
        def reject_constant(constant):
            raise AssertionError(f"{constant} is not JSON")

        lines = (self.directory / name).read_text().splitlines() if (self.directory / name).exists() else []
        return [json.loads(line, parse_constant=reject_constant) for line in lines]

    @property
    def curve(self):
        """The records of metrics.jsonl without the metrics that are not deterministic."""
        excluded = re.compile(r"time/.*|.*_per_second|train/mfu|memory/peak_mb")
        return [
            {key: value for key, value in row.items() if not excluded.fullmatch(key)} for row in self.read_records()
        ]

    @property
    def weights(self):
        return load_file(self.directory / "model.safetensors")

    def read_files(self):
        return {path: path.read_bytes() for path in self.directory.iterdir() if path.is_file()}


@dataclass
class CommandResult:
    status: int
    out: str
    err: str
    output: Path

    @property
    def runs(self):
        return [Run(path.parent) for path in sorted(self.output.glob("*/summary.json"))]

    @property
    def run(self):
        (run,) = self.runs
        return run


class Command:
    """`python -m runner`, on the CPU, with its runs in a temporary directory."""

    def __init__(self, directory, capsys, monkeypatch):
        self.directory, self.capsys, self.monkeypatch = directory, capsys, monkeypatch

    def build_arguments(self, arguments, output):
        default_device = [] if "device=" in str(arguments) else ["device=cpu"]
        return [*map(str, arguments), *default_device, f"output={output}"]

    def __call__(self, *arguments, output="runs", status=0):
        """Run in this process, which avoids importing torch again. Assert the exit `status`, unless it is None."""
        self.monkeypatch.setattr(sys, "argv", ["runner", *self.build_arguments(arguments, self.directory / output)])
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        for number, handler in handlers.items():
            signal.signal(number, handler)
        return self._check_status(
            CommandResult(exit_info.value.code, *self.capsys.readouterr(), self.directory / output), status
        )

    def start_process(self, *arguments, output="runs", ranks=1, env=None):
        launcher = [*TORCHRUN, f"--nproc-per-node={ranks}", "-m"] if ranks > 1 else []
        return subprocess.Popen(
            [sys.executable, "-m", *launcher, "runner", *self.build_arguments(arguments, self.directory / output)],
            cwd=self.directory,
            env=os.environ | (env or {}),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def wait_for_process(self, process, output="runs", status=0):
        try:
            out, err = process.communicate(timeout=300)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
        return self._check_status(CommandResult(process.returncode, out, err, self.directory / output), status)

    def run_subprocess(self, *arguments, output="runs", status=0, **options):
        return self.wait_for_process(self.start_process(*arguments, output=output, **options), output, status)

    def run_forked(self, *arguments, output="runs", status=0, ranks=1, env=None):
        """Run in a forked process, which starts several seconds sooner than a new interpreter. Draw no curves."""
        arguments = [*arguments, "curves=false"]
        run_command = (
            partial(run_torchrun, ranks, ROOT / "runner/__main__.py") if ranks > 1 else partial(run_module, "runner")
        )
        status_and_output = run_command(*self.build_arguments(arguments, self.directory / output), env=env)
        return self._check_status(CommandResult(*status_and_output, self.directory / output), status)

    def _check_status(self, result, expected_status):
        assert expected_status is None or result.status == expected_status, result.out + result.err
        return result


@pytest.fixture
def runner(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # slow, and only a power loss would show its effect
    return Command(tmp_path, capsys, monkeypatch)


@pytest.fixture(autouse=True)
def no_curves(request, monkeypatch):
    """Drawing takes longer than these tests' training. Runs in a new interpreter still draw."""
    if "runner" in request.fixturenames:
        monkeypatch.setattr("runner.report.curves.draw_curves", lambda run_directory: None)


def assert_identical(run, expected):
    assert run.curve == expected.curve
    assert run.read_records("factors.jsonl") == expected.read_records("factors.jsonl")
    assert run.read_records("layers.jsonl") == expected.read_records("layers.jsonl")
    torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=0)


def assert_close(run, expected, tolerance=1e-6):
    torch.testing.assert_close(run.weights, expected.weights, rtol=0, atol=tolerance)
    assert run.curve == [pytest.approx(row, rel=tolerance) for row in expected.curve]
    counts = [
        [(row["name"], row["block"], row["refreshes"]) for row in r.read_records("factors.jsonl")]
        for r in (run, expected)
    ]
    assert counts[0] == counts[1]
