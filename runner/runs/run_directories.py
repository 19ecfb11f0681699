"""Selects and locks the directory of a run, reusing or extending an existing run where that is valid."""

import shutil
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from filelock import Timeout

from runner.errors import UserError
from runner.runs import checkpoint, records, summaries
from runner.runs.identity import Identity
from runner.runs.legacy_keys import get_default_keys, get_legacy_values
from runner.runs.loading import read_config
from runner.runs.records import FINAL_STATUSES, RunSummary, Settings
from runner.system.batch_partition import get_micro_batch_sizes
from runner.system.files import atomic_write
from runner.system.locks import lock_file

LOCK_FILE = ".lock"


@dataclass(frozen=True)
class ExistingRun:
    """A run on disk with the requested settings and data. Its length, exports, code and initial weights may differ."""

    directory: Path
    summary: RunSummary

    @property
    def total_steps(self) -> int:
        return summaries.get_total_steps(self.summary)

    @property
    def rank_count(self) -> int:
        return self.summary["provenance"]["hardware"]["ranks"]

    @property
    def micro_batch_sizes(self) -> list[int]:
        return get_micro_batch_sizes(self.summary["settings"]["train"], self.rank_count)

    @property
    def has_result(self) -> bool:
        return self.summary["status"] in FINAL_STATUSES

    @property
    def can_resume(self) -> bool:
        return self.summary["status"] != "diverged" and (self.directory / records.CHECKPOINT).exists()

    def is_prefix_of(self, identity: Identity) -> bool:
        """Return True if this run is no longer than `identity`, and has the exports and checkpoints that it requires.

        An additional export also counts as a difference, since its step is evaluated and logged.
        """
        train = self.summary["settings"]["train"]
        differing_steps = set(train["export_at"]) ^ set(identity.export_steps)
        differing_steps |= set(identity.checkpoint_steps) - set(train.get("checkpoint_at", []))
        return self.total_steps <= identity.total_steps and all(step > self.total_steps for step in differing_steps)

    def has_same_code(self, identity: Identity) -> bool:
        return summaries.get_code_digests(self.summary) == {identity.code_digest}

    def has_same_initialization(self, identity: Identity) -> bool:
        return summaries.is_same_initialization(self.summary["provenance"].get("start"), identity.initial_sketch)


@dataclass(frozen=True)
class LegacyRun:
    directory: Path
    values: Settings  # of the keys in `LEGACY_KEYS`
    is_compatible: bool  # it has the same settings, and no more steps


@dataclass(frozen=True)
class RunDirectory:
    path: Path
    identity: Identity  # of this launch
    summary: RunSummary | None  # written by a previous launch
    config_hash: str  # stored in checkpoints as "lineage"; a resumed or extended run keeps its original value
    notices: list[str]  # for the console


def acquire_run_directory(
    output_directory: Path, identity: Identity, exit_stack: ExitStack, *, ignore_code: bool, rank_count: int, wait: bool
) -> RunDirectory:
    """Find or create the run's directory. Unless it already has a result, lock it until `exit_stack` closes."""
    existing_runs = _find_existing_runs(output_directory, identity)
    prefix_runs = [run for run in existing_runs if run.is_prefix_of(identity)]
    same_code = [run for run in prefix_runs if ignore_code or run.has_same_code(identity)]
    same_initialization = [run for run in same_code if run.has_same_initialization(identity)]
    usable_runs = [run for run in same_initialization if identity.micro_batch_sizes in (None, run.micro_batch_sizes)]

    def get_resume_priority(run: ExistingRun) -> tuple[bool, int, bool]:
        return run.has_result, 0 if run.has_result else run.summary["step"], run.has_same_code(identity)

    same_length = [run for run in usable_runs if run.total_steps == identity.total_steps]
    if same_length:
        match = max(same_length, key=get_resume_priority)
        directory, notices = match.directory, _get_change_notices(match, identity)
        if match.has_result:
            return RunDirectory(directory, identity, match.summary, match.summary["lineage"], notices)
    else:
        for run in same_initialization:
            if run.total_steps == identity.total_steps and not run.has_result and run.can_resume:
                _reject_micro_batch_change(run, rank_count)
        directory, notices = _choose_new_directory(output_directory, identity, existing_runs), []

    directory.mkdir(parents=True, exist_ok=True)
    lock_directory(directory, exit_stack, wait)
    if (directory / records.SUMMARY).exists():  # read it again, since it may have changed before the lock was taken
        summary = records.read_summary(directory)
        return RunDirectory(directory, identity, summary, summary["lineage"], notices)

    shorter_runs = [run for run in usable_runs if run.total_steps < identity.total_steps and run.can_resume]
    parent = max(shorter_runs, key=lambda run: (run.summary["step"], run.has_same_code(identity)), default=None)
    schedule = identity.settings["schedule"]["name"]
    if parent and schedule == "constant":
        _copy_run_files(parent.directory, directory)
        notices = [f"Extending {parent.directory}, which stays as it is.", *_get_change_notices(parent, identity)]
        return RunDirectory(directory, identity, None, parent.summary["lineage"], notices)
    if parent:
        notices = [
            f"Starting anew: the {schedule} schedule of {parent.directory} decays over {parent.total_steps} steps."
        ]
    elif rejected := [run.directory for run in same_initialization if run not in usable_runs]:
        notices = [f"Starting anew: BatchNorm had other micro-batch sizes in {rejected[-1]}."]
    elif rejected := [run.directory for run in same_code if run not in usable_runs]:
        notices = [f"Starting anew: {rejected[-1]} started from other weights."]
    elif rejected := [run.directory for run in prefix_runs if run not in usable_runs]:
        notices = [f"Starting anew: the code has changed since {rejected[-1]} was made. resume=always uses it."]
    elif other_runs := [r for r in existing_runs if r.total_steps <= identity.total_steps and r not in prefix_runs]:
        notices = [f"Starting anew: {other_runs[-1].directory} has another train.export_at or train.checkpoint_at."]
    return RunDirectory(directory, identity, None, identity.config_hash, notices)


def get_resumable_step(output_directory: Path, identity: Identity) -> int:
    """Return the highest step among the runs that resume=always could reuse, resume or extend, or -1 if none exists."""
    runs = [run for run in _find_existing_runs(output_directory, identity) if run.is_prefix_of(identity)]
    return max((run.summary["step"] for run in runs if run.has_same_initialization(identity)), default=-1)


def find_legacy_runs(output_directory: Path, identity: Identity, dataset: Settings) -> list[LegacyRun]:
    """Return the runs with `identity`'s directory prefix whose data differ and were read with legacy values."""
    if not get_default_keys(dataset):
        return []
    runs = []
    for directory in _list_directories(output_directory, identity):
        with suppress(UserError, KeyError):  # a damaged run is not a candidate
            summary = records.read_summary(directory)
            if identity.has_same_data(summary):
                continue
            if values := get_legacy_values(read_config(directory)["dataset"], dataset):
                is_longer = summaries.get_total_steps(summary) > identity.total_steps
                runs.append(LegacyRun(directory, values, identity.has_same_settings(summary) and not is_longer))
    return runs


def lock_directory(directory: Path, exit_stack: ExitStack, wait: bool = False) -> None:
    try:
        exit_stack.enter_context(lock_file(directory / LOCK_FILE, wait))
    except Timeout:
        raise UserError(f"another process is training this run, in {directory}") from None


def _reject_micro_batch_change(run: ExistingRun, rank_count: int) -> None:
    """Raise for `run`, which is unfinished and differs only in its micro-batch sizes, unless it is still training."""
    with suppress(Timeout), lock_file(run.directory / LOCK_FILE, wait=False):
        size = max(run.micro_batch_sizes)
        train = run.summary["settings"]["train"] | {"micro_batch_size": size}
        fits_rank_count = get_micro_batch_sizes(train, rank_count) == run.micro_batch_sizes
        ranks = "" if fits_rank_count else f" on {run.rank_count} rank(s)"
        raise UserError(
            f"{run.directory} is unfinished. This launch would use other micro-batch sizes, which changes the result"
            f" with BatchNorm. To resume it, set train.micro_batch_size={size}{ranks}."
            " To start another run, set another output"
        )


def _list_directories(output_directory: Path, identity: Identity) -> list[Path]:
    return sorted(output_directory.glob(f"{identity.directory_prefix}-*"))


def _find_existing_runs(output_directory: Path, identity: Identity) -> list[ExistingRun]:
    runs = []
    for directory in _list_directories(output_directory, identity):
        with suppress(UserError, KeyError):  # `acquire_run_directory` reports damage in the directory that it selects
            summary = records.read_summary(directory)
            if identity.has_same_data(summary) and identity.has_same_settings(summary):
                runs.append(ExistingRun(directory, summary))
    return runs


def _choose_new_directory(output_directory: Path, identity: Identity, existing_runs: list[ExistingRun]) -> Path:
    """Append -2, -3, ... if the name is used by a run with other initial weights, or one resumed under other code."""
    used_directories = {run.directory for run in existing_runs}
    suffixes = (f"-{number}" if number > 1 else "" for number in count(1))
    candidates = (output_directory / (identity.directory_name + suffix) for suffix in suffixes)
    return next(directory for directory in candidates if directory not in used_directories)


def _get_change_notices(run: ExistingRun, identity: Identity) -> list[str]:
    notices = [] if run.has_same_code(identity) else ["resume=always: using a run that other code made."]
    if run.summary["provenance"].get("data_timestamps") != identity.data_timestamps:
        notices.append(
            f"Warning: the token files have other modification times than when {run.directory} was trained, and only"
            " samples of them were compared. If they were edited, and not just copied, set another output directory."
        )
    return notices


def _copy_run_files(source_directory: Path, target_directory: Path) -> None:
    checkpoint.load_checkpoint(source_directory / records.CHECKPOINT)  # so that an error names the damaged original
    # Copy the checkpoint first. If the source is still training, the copied records then reach the checkpoint's step.
    kept_files = records.get_export_name("*"), records.get_checkpoint_name("*")
    for pattern in (records.CHECKPOINT, records.METRICS, records.FACTORS, records.LAYERS, *kept_files):
        for source in source_directory.glob(pattern):
            with atomic_write(target_directory / source.name) as temp_path:
                shutil.copyfile(source, temp_path)
