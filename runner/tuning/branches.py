"""Trains the constant phase of a warm-up-stable-decay (WSD) schedule once for all horizons with the same settings.

The run for the longest horizon, the trunk, keeps a checkpoint where each shorter horizon starts to decay. The run for
a shorter horizon then continues from that checkpoint, and equals an unbroken run bit for bit.
"""

import math
import shutil
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from runner.errors import UserError
from runner.launch.overrides import deduplicate_overrides
from runner.report.values import Values, group_by
from runner.runs import records
from runner.system.files import write_text
from runner.tuning.job import TuningJob
from runner.tuning.launcher import Launcher, NumericalFailure, format_path_override

type BranchKey = tuple[TuningJob, str, int]  # a branch's job, settings and seed
type LaunchFunction = Callable[[list[str]], list[Path]]  # takes additional overrides, and returns run directories

# Limits on the checkpoints that trials keep. A disk quota does not show in the free space, so one is absolute.
MAX_KEPT_BYTES = 10 * 2**30
MAX_KEPT_FRACTION = 0.1  # of the free space
# The only keys in which a trunk and its branches may differ. A warm-up that interpolates train.steps prevents sharing.
HORIZON_KEYS = ("train.steps", "train.eval_every", "diagnostics.every")


def link_chains(jobs: Sequence[TuningJob]) -> list[list[TuningJob]]:
    """Return chains of the jobs that can share trunks, longest horizon first, and set each job's `shorter_jobs`.

    Any other job is alone in its chain. The jobs of a chain must run in order.
    """

    def get_chain_key(job: TuningJob) -> object:
        values = job.config_values
        keeps_files = "train.export_at.0" in values or "train.checkpoint_at.0" in values  # a branch would lack them
        if values["schedule.name"] != "wsd" or job.sweep or keeps_files:
            return job
        return job.label, job.value, repr(values | dict.fromkeys(HORIZON_KEYS))

    chains = [sorted(chain, key=lambda job: job.horizons, reverse=True) for chain in group_by(jobs, get_chain_key)]
    for chain in chains:
        for index, job in enumerate(chain):
            job.shorter_jobs = chain[index + 1 :]
    return chains


class BranchingLauncher:
    """Launches a job's run as a branch if there is a trunk for it, and otherwise as the trunk of shorter jobs."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher, self.lock = launcher, threading.Lock()
        self.checkpoints: dict[BranchKey, Path] = {}

    def run_job(
        self,
        job: TuningJob,
        values: Values,
        overrides: list[str],
        wandb_group: str | None,
        *,
        seed: int = 0,
        is_timed: bool = False,
        curve_jobs: Sequence[TuningJob] | None = None,
    ) -> list[Path]:
        """Return the run directories of `overrides`, which hold the tuned `values` and `seed`.

        Args:
            curve_jobs: in place of `job.shorter_jobs`. The trunk is then also evaluated wherever their runs would be.
        """

        def launch_command(added: list[str]) -> list[Path]:
            command = deduplicate_overrides([*overrides, *added])
            timed_seed = seed if is_timed else None
            return self.launcher.run_command(command, wandb_group, job.input_digest, timed_seed, job.run_label)

        if checkpoint := self.checkpoints.get(key := (job, repr(values), seed)):
            try:
                directories = _launch_branch(launch_command, checkpoint, job.horizons[-1])
            except NumericalFailure:
                self._release_checkpoint(key)
                raise
            self._release_checkpoint(key)
            if directories:
                return directories
        shorter_jobs = job.shorter_jobs if curve_jobs is None else curve_jobs
        shorter_jobs = [other for other in shorter_jobs if (other, repr(values), seed) not in self.checkpoints]
        branch_steps = {other: step for other in shorter_jobs if (step := _get_branch_step(other, values))}
        if not branch_steps:
            return launch_command([])
        evaluation_steps = _list_evaluation_steps(job, branch_steps) if curve_jobs else []
        directory = _launch_trunk(launch_command, list(branch_steps.values()), evaluation_steps)
        max_bytes = math.inf  # the branches of a final run start at once, whereas those of a trial wait for its search
        if curve_jobs is None:
            max_bytes = min(MAX_KEPT_BYTES, MAX_KEPT_FRACTION * shutil.disk_usage(directory).free)
        for other, step in branch_steps.items():
            self._add_checkpoint((other, repr(values), seed), directory / records.get_checkpoint_name(step), max_bytes)
        return [directory]

    def delete_unused_checkpoints(self, job: TuningJob | None = None) -> None:
        """Delete those that were kept for `job`, or for any job if it is None."""
        for key in list(self.checkpoints):
            if job in (None, key[0]):
                self._release_checkpoint(key)

    def _add_checkpoint(self, key: BranchKey, path: Path, max_bytes: float) -> None:
        """`key` is added even if `path` is deleted, so that a repeated comparison launches the same commands."""
        with self.lock:
            paths = set(self.checkpoints.values())
            if path not in paths and sum(kept.stat().st_size for kept in {path, *paths} if kept.exists()) > max_bytes:
                path.unlink(missing_ok=True)
            self.checkpoints[key] = path

    def _release_checkpoint(self, key: BranchKey) -> None:
        with self.lock:
            if (path := self.checkpoints.pop(key)) not in self.checkpoints.values():  # two arms may share a trunk
                path.unlink(missing_ok=True)


def _get_branch_step(job: TuningJob, values: Values) -> int:
    """The last step of the constant phase, or 0 if the decay takes all of the run's steps or none."""
    steps = job.horizons[-1]
    return (steps - round((job.config_values | values)["schedule.decay_share"] * steps)) % steps


def _list_evaluation_steps(trunk: TuningJob, branch_steps: dict[TuningJob, int]) -> list[int]:
    """The steps up to each branch step at which that job would be evaluated, and `trunk` would not."""
    intervals = {job: job.config_values["train.eval_every"] for job in (trunk, *branch_steps)}
    steps = (step for job, last in branch_steps.items() for step in range(intervals[job], last + 1, intervals[job]))
    return [step for step in steps if step % intervals[trunk]]


def _launch_trunk(launch_command: LaunchFunction, branch_steps: list[int], evaluation_steps: list[int]) -> Path:
    """`train.export_at` forces the evaluations at `evaluation_steps`, and its exports are deleted."""
    steps_by_key = {"train.checkpoint_at": branch_steps, "train.export_at": evaluation_steps}
    overrides = [f"{key}={sorted(set(steps))}".replace(" ", "") for key, steps in steps_by_key.items()]
    try:
        (directory,) = launch_command(overrides)
    except NumericalFailure as failure:
        _delete_files(failure.directories, records.get_export_name("*"), records.get_checkpoint_name("*"))
        raise
    _delete_files([directory], records.get_export_name("*"))
    return directory


def _delete_files(directories: list[Path], *patterns: str) -> None:
    for path in [path for directory in directories for pattern in patterns for path in directory.glob(pattern)]:
        path.unlink(missing_ok=True)


def _launch_branch(launch_command: LaunchFunction, checkpoint: Path, horizon: int) -> list[Path]:
    """Empty if the branch has not run before and `checkpoint` is missing, as it is if the trunk diverged earlier."""
    marker = checkpoint.with_name(f".branch-{horizon}steps")  # holds the name of the finished branch's directory
    has_run = marker.exists() and checkpoint.parent.with_name(marker.read_text(encoding="utf-8")).exists()
    if not has_run and not checkpoint.exists():
        return []
    (directory,) = launch_command([format_path_override("continue_from", checkpoint)])
    with suppress(UserError):  # two arms with one command may write at the same time
        write_text(marker, directory.name)
    return [directory]
