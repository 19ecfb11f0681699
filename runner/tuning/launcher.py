"""Runs the runner's commands, each in a process of its own, and finds the runs that they made."""

import json
import multiprocessing
import os
import re
import shlex
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from runner import cli
from runner.errors import JobExit, UserError
from runner.launch import sweep
from runner.launch.compose import compose_job
from runner.launch.overrides import get_override_key, quote_value
from runner.runs import records
from runner.system.process import add_import_path, set_first_gpu, set_thread_count
from runner.tuning.finished_runs import FinishedRuns, InputValidator

PRELOADED_MODULES = ["runner.tuning.preload"]
THREADS_PER_JOB = 8  # searches take turns for a slot, so that none is left to run alone at the end
NUMERICAL_EXCEPTIONS = {
    *("LinAlgError", "_LinAlgError"),  # NumPy's and torch's
    *("ArithmeticError", "FloatingPointError", "OverflowError", "ZeroDivisionError"),
    *("AssertionError", "ValueError"),  # an optimizer's own checks of its arguments and gradients
}
NON_FINITE_MESSAGE = re.compile(r"\b(nans?|infs?|non-?finite|not finite|without overflow)\b", re.IGNORECASE)


@dataclass(frozen=True)
class LaunchConfig:
    jobs: int | None  # commands at once; None chooses by the device
    threads: int | None  # of each command
    ranks: int  # of each command
    config_dir: Path | None = None

    @property
    def options(self) -> list[str]:
        return ["-m", *(["--config-dir", str(self.config_dir)] if self.config_dir else [])]

    @property
    def torchrun_arguments(self) -> list[str]:
        return ["--standalone", f"--nproc-per-node={self.ranks}", "-m", "runner"]

    def format_command(self, overrides: list[str]) -> str:
        """The command as a user would type it."""
        threads = f"OMP_NUM_THREADS={self.threads} " if self.threads else ""
        program = ["torchrun", *self.torchrun_arguments] if self.ranks > 1 else ["python", "-m", "runner"]
        return threads + shlex.join([*program, *self.options, *overrides])


Command = Callable[[list[str], LaunchConfig, Path], None]


class NumericalFailure(UserError):
    """A run raised an exception that its hyperparameters can cause, as an SVD does on non-finite gradients."""

    def __init__(self, message: str, directories: list[Path]) -> None:
        super().__init__(message)
        self.directories = directories  # of all the command's runs; empty if one failed before it had a directory


def is_numerical_failure(exception_name: str, message: str) -> bool:
    """False for any other exception, such as a CUDA error, since a search must not take that for a high loss."""
    return exception_name in NUMERICAL_EXCEPTIONS or bool(exception_name and NON_FINITE_MESSAGE.search(message))


def format_path_override(key: str, path: Path) -> str:
    return f"{key}={quote_value(str(path))}"


class Launcher:
    def __init__(self, output: Path, config: LaunchConfig, input_validator: InputValidator | None = None) -> None:
        self.sweeps_directory, self.config, self.job_count = output / ".sweeps", config, config.jobs or 1
        self.finished_runs = FinishedRuns(self.sweeps_directory / "finished", config.config_dir)
        self.input_validator = input_validator or InputValidator()
        self.context = multiprocessing.get_context("forkserver")
        self.context.set_forkserver_preload(PRELOADED_MODULES)
        self.lock = threading.Lock()
        self.free_slots: SimpleQueue[int] = SimpleQueue()  # each has its own GPUs
        for slot in range(self.job_count):
            self.free_slots.put(slot)
        self.processes: set[Any] = set()
        self.is_stopping = False

    def run_command(
        self,
        overrides: list[str],
        wandb_group: str | None,
        input_digest: str | None = None,
        timed_seed: int | None = None,
        label: str = "",
    ) -> list[Path]:
        """Return the directories of the command's runs, each of which has finished or diverged.

        Args:
            wandb_group: of a single run. None lets Hydra sweep `overrides`, and name the group.
            input_digest: of all that the runs depend on beside `overrides`. With it, a command that has ended before
                starts no process.
            timed_seed: for a command that runs while no other does. Its GPUs then follow from the seed, so that all
                the optimizers of a seed share them, and a faster GPU favours none.
            label: of a single run: the overrides that start its name in W&B.
        """
        key = json.dumps([overrides, input_digest, self.config.ranks])
        if input_digest and (directories := self.finished_runs.find_directories(key)):
            return directories
        command: Command = _run_sweep
        if (
            wandb_group
            and self.config.ranks == 1
            and not any(get_override_key(text).startswith("hydra") for text in overrides)
        ):
            command = partial(_run_single, wandb_group, label)
        jobs = self._run_process(command, overrides, timed_seed)
        for job in jobs:
            summary = records.read_summary(Path(job["directory"]))
            if summary["status"] not in records.FINAL_STATUSES:
                raise UserError(f"{job['directory']} stopped before its last step. Repeat the command to resume it")
            if not job["note"]:  # otherwise resume=always has taken up a run that other code made
                self.input_validator.validate_run(
                    summary, [*overrides, job["label"]] if command is _run_sweep else overrides
                )
        directories = [Path(job["directory"]) for job in jobs]
        if input_digest:
            self.finished_runs.add_directories(key, directories)
        return directories

    def _run_process(self, command: Command, overrides: list[str], timed_seed: int | None) -> list[dict[str, str]]:
        """Return the record of each job of the command."""
        self.sweeps_directory.mkdir(parents=True, exist_ok=True)
        directory = Path(tempfile.mkdtemp(prefix="study-", dir=self.sweeps_directory)).resolve()
        slot = self.free_slots.get()
        try:
            gpu_slot = slot if timed_seed is None else timed_seed % self.job_count
            arguments = command, [*overrides, "wait=true"], self.config, directory, gpu_slot
            process = self.context.Process(target=_run_child, args=arguments)
            with self.lock:
                if self.is_stopping:
                    raise JobExit(1)
                process.start()
                self.processes.add(process)
            wait([process.sentinel])
            with self.lock:  # `start` polls every child, and a second read of an exit status gives 255
                process.join()
                self.processes.remove(process)
        finally:
            self.free_slots.put(slot)
        jobs = sweep.read_job_results(directory)
        if process.exitcode:  # the process has printed its error
            message = f"this command ended with status {process.exitcode}: {self.config.format_command(overrides)}"
            failed_jobs = [job for job in jobs if "error" in job]
            if not failed_jobs or not all(is_numerical_failure(job["crash"], job["error"]) for job in failed_jobs):
                raise UserError(message)
            has_directories = all("directory" in job for job in jobs)
            raise NumericalFailure(message, [Path(job["directory"]) for job in jobs if has_directories])
        return jobs

    def map_jobs[Item, Result](
        self, function: Callable[[Item], Result], items: Iterable[Item], sequential: bool = False
    ) -> list[Result]:
        """`function` may call `run_command`. An error or a signal makes running commands save, and starts no more."""
        with ThreadPoolExecutor(1 if sequential else THREADS_PER_JOB * self.job_count) as pool:
            try:
                futures = [pool.submit(function, item) for item in items]
                for future in as_completed(futures):
                    future.result()
            except BaseException:
                with self.lock:
                    self.is_stopping = True
                    for process in self.processes:
                        process.terminate()
                raise
        return [future.result() for future in futures]


def _run_child(command: Command, overrides: list[str], config: LaunchConfig, directory: Path, gpu_slot: int) -> None:
    set_first_gpu(gpu_slot * config.ranks)
    with (directory / "output.txt").open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
    if config.threads:
        set_thread_count(config.threads)
    threading.Thread(target=_stop_when_orphaned, daemon=True).start()
    command(overrides, config, directory)


def _run_sweep(overrides: list[str], config: LaunchConfig, directory: Path) -> None:
    arguments = [*config.options, *overrides, format_path_override("hydra.sweep.dir", directory)]
    if config.ranks > 1:
        os.execv(
            sys.executable, [sys.executable, "-m", "torch.distributed.run", *config.torchrun_arguments, *arguments]
        )
    sys.argv = ["runner", *arguments]
    cli.main()


def _run_single(wandb_group: str, label: str, overrides: list[str], config: LaunchConfig, directory: Path) -> None:
    """Bypasses Hydra's sweeper, which would compose the config several times."""
    if config.config_dir:
        add_import_path(str(config.config_dir.resolve()))
    job = sweep.SweepJob(directory, directory, label, wandb_group, True, None)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # before the run can save, Ctrl-C ends it with no traceback
    try:
        cli.run_composed_job(*compose_job(overrides, config.config_dir), job)
    except JobExit as stop:
        sys.exit(stop.args[0])


def _stop_when_orphaned() -> None:
    """If the launcher is killed, the run saves and stops, as it does when the launcher is asked to stop."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
