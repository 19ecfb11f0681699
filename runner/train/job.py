"""One launch of a run: acquire its directory, resume its checkpoint, and train until it ends or must stop."""

import math
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from runner.config import Config
from runner.launch.sweep import SweepJob
from runner.runs import records, summaries, weights
from runner.runs.records import RunSummary
from runner.runs.run_directories import RunDirectory, acquire_run_directory
from runner.system import signals
from runner.system.device import Hardware
from runner.system.process import isolate_torch_settings
from runner.system.ranks import World
from runner.tracking.console import Console
from runner.train import memory
from runner.train.continue_from import load_parent_state, validate_parent
from runner.train.experiment import Experiment
from runner.train.header import build_header
from runner.train.legacy_runs import build_resumable_experiment
from runner.train.loop import run_training_loop, save_if_finite
from runner.train.recorder import Recorder, sync_completed_run
from runner.train.resuming import restore_missing_export, resume_from_checkpoint
from runner.train.stopping import StopMonitor
from runner.train.trainer import Trainer


@dataclass(frozen=True)
class JobResult:
    run_directory: Path
    loss: float
    has_other_code: bool  # some steps were trained by code with another digest
    is_interrupted: bool
    signals: list[int]  # deferred during training; the caller must deliver them


def run_job(config: Config, sweep_job: SweepJob | None) -> JobResult:
    """Train the run that `config` describes, or reuse its result. `sweep_job` is None outside a sweep."""
    with isolate_torch_settings(config.precision, config.compile), ExitStack() as exit_stack:
        deadline = time.monotonic() + 60 * (config.train.max_minutes or math.inf)
        acquire_gpu = partial(sweep_job.acquire_gpu, exit_stack) if sweep_job else None
        hardware = Hardware.from_names(config.device, config.precision, acquire_gpu)
        world = World(hardware.device)
        experiment, identity, notices = build_resumable_experiment(config, hardware, world)
        validate_parent(experiment, identity.settings)
        exit_stack.enter_context(memory.guard_training(config, world.size))
        world.check_equal_across_ranks(identity.key, "config, code or data")

        directory = world.run_on_rank0_and_broadcast(
            lambda: acquire_run_directory(
                Path(config.output).expanduser(),
                identity,
                exit_stack,
                ignore_code=config.resume == "always",
                rank_count=world.size,
                wait=config.wait,
            )
        )
        if sweep_job:
            sweep_job.result["directory"] = str(directory.path)
        label = sweep_job.label if sweep_job else ""
        console = Console(world.is_main_process, label, show_progress_bar=not (sweep_job and sweep_job.is_parallel))
        console.print_lines(*notices, *directory.notices)
        monitor = StopMonitor(world, sweep_job, deadline)
        if (summary := directory.summary) and summary["status"] in records.FINAL_STATUSES:
            world.run_on_rank0_and_broadcast(lambda: sync_completed_run(directory.path, experiment.config, console))
            model_path = directory.path / records.MODEL
            if summary["status"] == "finished" and not world.run_on_rank0_and_broadcast(model_path.exists):
                console.print_lines(restore_missing_export(Trainer(experiment), directory, exit_stack))
            console.print_result(directory.path, summary, is_reused=True)
        else:
            summary = _train_run(experiment, directory, console, monitor, exit_stack)
            console.print_result(directory.path, summary, is_reused=False)
    return JobResult(
        directory.path,
        loss=summaries.get_final_loss(summary),
        has_other_code=summaries.get_code_digests(summary) != {identity.code_digest},
        is_interrupted=monitor.is_interrupted and summary["status"] == "stopped",
        signals=monitor.received_signals,
    )


def _train_run(
    experiment: Experiment, directory: RunDirectory, console: Console, monitor: StopMonitor, exit_stack: ExitStack
) -> RunSummary:
    config, world = experiment.config, experiment.world
    weights_fingerprint = weights.compute_fingerprint(dict(experiment.model.named_parameters()))
    recorder = Recorder(directory, experiment, weights_fingerprint, console) if world.is_main_process else None
    trainer = Trainer(experiment)
    exit_stack.enter_context(signals.defer_stop_signals(monitor.received_signals))
    console.print_header(build_header(experiment, directory))

    header_routing = experiment.optimizer_adapter.get_routing()
    segments = resume_from_checkpoint(trainer, directory)
    if experiment.parent:
        if not segments:
            load_parent_state(trainer, experiment.parent, directory.identity.settings)
            save_if_finite(trainer, recorder)  # from here on, the run resumes without its parent
        experiment.parent.state.clear()
    routing = experiment.optimizer_adapter.get_routing()
    if names := ", ".join(name for name, route in routing.items() if route != header_routing[name]):
        console.print_lines(f"Unlike the header, these keep the routing that the run began with: {names}.")
    if segments:
        console.print_lines(f"Resuming at step {trainer.step}.")
    elif directory.summary:
        console.print_lines(f"The earlier launch left no checkpoint, so this one starts at step {trainer.step}.")

    console.start_progress(trainer.step, config.train.steps)
    try:
        if recorder:
            recorder.start_run(trainer.step, segments, monitor.sweep_job)
        status = run_training_loop(trainer, directory.path, recorder, monitor)
        return world.run_on_rank0_and_broadcast(
            lambda: recorder.finish_run(status, monitor.is_preempted) if recorder else {}
        )
    except BaseException as error:
        if recorder:
            with suppress(OSError):  # a full disk must not mask `error`
                recorder.record_failure(error)
        raise
