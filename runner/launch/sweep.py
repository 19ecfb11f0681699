"""A multirun sweep. Its jobs may be on other machines, so they communicate through files in the sweep directory."""

__lazy_modules__ = ["torch"]

import hashlib
import json
import os
import platform
import shlex
import signal
import sys
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from runner.launch.overrides import get_override_key, quote_value
from runner.launch.sweep_table import format_sweep_table
from runner.system.files import write_text
from runner.tracking.wandb_logger import is_under_sweep_agent

METADATA_FILE = "grid.json"  # written by the launching process: the W&B group, the swept keys and its process id
STOP_FILE = "stop"  # if it exists, it holds the exit status of a stopped sweep
RESULT_FILE = "cell.json"  # in each job's directory
MAX_TIMEOUT_REQUEUES = 20  # submitit's default, 0, loses a job that reaches its time limit
# A sweep that differs only in these keys, or in the values of its swept keys, has the same W&B group.
KEYS_OUTSIDE_GROUP = (
    *("seed", "resume", "device", "compile", "cuda_graph", "parallel"),
    *("train.max_minutes", "train.checkpoint_every"),
)

_launched_sweeps: list[tuple[Path, str]] = []  # at most one: its directory, and the config's `output`


class SweepCallback(Callback):
    """Hydra calls this in the launching process, before the first job."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            _prepare_sweep(config)
        except OSError as error:  # Hydra would turn it into a warning and start the jobs
            sys.exit(f"error: {error}")


def _prepare_sweep(config: DictConfig) -> None:
    if config.output in ("", None):
        sys.exit("error: output needs a value: the parent of the run directories")
    if is_under_sweep_agent():
        sys.exit(
            "error: WANDB_SWEEP_ID is set, so W&B would put every job of this sweep into one run."
            " Under wandb agent, give one setting and no -m. Otherwise, unset that variable"
        )
    directory = Path(config.hydra.sweep.dir).expanduser().resolve()
    if rank := int(os.environ.get("RANK", 0)):  # every rank launches the sweep, and a file must have one writer
        directory = directory.with_name(f"{directory.name}-rank{rank}")
    directory.mkdir(parents=True, exist_ok=True)
    config.hydra.sweep.dir = str(directory)
    config.hydra.overrides.hydra.append(f"hydra.sweep.dir={quote_value(str(directory))}")  # for each job's config
    _launched_sweeps.append((directory, str(config.output)))
    _set_launcher_defaults(config)

    sweeper_params = _get_unresolved(config.hydra.sweeper.get("params"), {})
    override_texts = [f"{key}={value}" for key, value in sweeper_params.items()]
    override_texts += _get_unresolved(config.hydra.overrides.task, [])
    overrides = OverridesParser.create().parse_overrides(override_texts)
    swept_keys = sorted({override.key_or_group for override in overrides if override.is_sweep_override()})
    metadata = {"group": _build_group_name(overrides, swept_keys), "swept": swept_keys, "launcher": os.getpid()}
    write_text(directory / METADATA_FILE, json.dumps(metadata))

    def handle_stop_signal(number: int, frame: Any) -> None:
        _write_stop_file(directory, 128 + number)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print("Stopping the sweep once its runs have saved. Ctrl-C again quits at once.", file=sys.stderr)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handle_stop_signal)


def _build_group_name(overrides: list[Override], swept_keys: list[str]) -> str:
    """Return the name of the W&B group: the swept keys, and a digest of the fixed overrides."""
    ignored_keys = {*swept_keys, *KEYS_OUTSIDE_GROUP}
    fixed = sorted(override.input_line or "" for override in overrides if override.key_or_group not in ignored_keys)
    digest = hashlib.sha256(repr(fixed).encode()).hexdigest()[:6]
    return "-".join(["grid", *(key for key in swept_keys if key != "seed"), digest])[-120:]


def _get_unresolved(node: Any, default: Any) -> Any:
    """Return `node` as a container with its interpolations intact. Resolving them would put secrets in labels."""
    return OmegaConf.to_container(node) if node else default


def _set_launcher_defaults(config: DictConfig) -> None:
    launcher, hydra_overrides = config.hydra.launcher, " ".join(config.hydra.overrides.hydra)
    if launcher.get("max_num_timeout") == 0 and "max_num_timeout" not in hydra_overrides:
        launcher.max_num_timeout = MAX_TIMEOUT_REQUEUES
    if launcher.get("n_jobs") == -1 and config.device != "cpu":  # joblib: one job for each GPU, or else each core
        launcher.n_jobs = torch.cuda.device_count() or -1
    if "batch_size" in launcher and launcher.batch_size == "auto":
        launcher.batch_size = 1  # otherwise, after finished runs return quickly, joblib queues many on one worker


@dataclass(frozen=True)
class SweepJob:
    """One job of a sweep."""

    sweep_directory: Path
    job_directory: Path
    label: str  # the job's overrides of the swept keys
    group: str  # in W&B
    is_parallel: bool
    launcher_pid: int | None  # the launcher's process id, if this job runs in a child of that process
    result: dict[str, str] = field(default_factory=dict)  # what is known before the job ends, for `write_result`

    @classmethod
    def from_hydra_config(cls, hydra_config: Any) -> "SweepJob | None":
        """Return None for a single run."""
        if hydra_config.mode != RunMode.MULTIRUN:
            return None
        sweep_directory, job_directory = Path(hydra_config.sweep.dir), Path(hydra_config.runtime.output_dir)
        metadata = json.loads((sweep_directory / METADATA_FILE).read_text(encoding="utf-8"))
        overrides = _get_unresolved(hydra_config.overrides.task, [])
        swept_overrides = [override for override in overrides if get_override_key(override) in metadata["swept"]]
        label = " ".join(swept_overrides) or f"job {hydra_config.job.num}"
        launcher_class = hydra_config.launcher._target_
        is_parallel = not launcher_class.endswith("BasicLauncher")
        is_child = launcher_class.endswith("JoblibLauncher") and os.getpid() != metadata["launcher"]
        launcher_pid = metadata["launcher"] if is_child else None
        return cls(sweep_directory, job_directory, label, metadata["group"], is_parallel, launcher_pid)

    def write_result(self, **result: str) -> None:
        write_text(self.job_directory / RESULT_FILE, json.dumps({"label": self.label, **self.result, **result}))

    def stop_sweep(self, status: int) -> None:
        _write_stop_file(self.sweep_directory, status)

    def get_stop_status(self) -> int:
        """Return the exit status with which this job must stop, or 0."""
        if status := _read_stop_status(self.sweep_directory):
            return status
        is_orphan = self.launcher_pid not in (None, os.getppid())  # its lock would block a repeat of the command
        return 128 + signal.SIGTERM if is_orphan else 0

    def acquire_gpu(self, exit_stack: ExitStack, gpu_count: int) -> int:
        """Lock the first slot that no other job on this machine holds, and return the index of its GPU."""
        for slot in count():
            lock_path = self.sweep_directory / f"{platform.node()}-slot{slot}.lock"
            with suppress(Timeout):
                exit_stack.enter_context(FileLock(lock_path, timeout=0))
                break
        return slot % gpu_count


def _write_stop_file(sweep_directory: Path, status: int) -> None:
    with suppress(FileExistsError), (sweep_directory / STOP_FILE).open("x") as file:
        file.write(str(status))


def _read_stop_status(sweep_directory: Path) -> int:
    """Return the exit status that the sweep was stopped with, or 0."""
    path = sweep_directory / STOP_FILE
    return int(path.read_text() or 0) if path.exists() else 0


def read_job_results(sweep_directory: Path) -> list[dict[str, str]]:
    """Return the result of each job that has written one, in order of job number."""
    paths = sorted(sweep_directory.rglob(RESULT_FILE), key=lambda path: (len(path.parent.name), path.parent.name))
    return [json.loads(path.read_text(encoding="utf-8")) for path in paths]


def finish_sweep() -> int:
    """Print the table of the sweep that this process launched, if any. Return the status it was stopped with, or 0."""
    if not _launched_sweeps:
        return 0
    directory, output = _launched_sweeps.pop()
    if os.environ.get("RANK", "0") == "0" and (job_results := read_job_results(directory)):
        print(format_sweep_table(job_results))
        print(f"\nReport: python -m runner.report {shlex.quote(output)}")
    if status := _read_stop_status(directory):
        print("The sweep was stopped. Repeat the command to resume it.")
    return status
