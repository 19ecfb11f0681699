"""The training loop: take a step, then save, evaluate and log if they are due at that step."""

import math
from pathlib import Path

from runner.data.loader import RawBatchSource, load_train_batches
from runner.data.pytree import list_tensors
from runner.runs import checkpoint, records
from runner.tracking.console import format_field
from runner.train.evaluation import evaluate_model
from runner.train.header import build_state_field
from runner.train.layer_trace import trace_layers
from runner.train.recorder import Recorder
from runner.train.stopping import StopMonitor
from runner.train.trainer import Trainer


def run_training_loop(trainer: Trainer, run_directory: Path, recorder: Recorder | None, monitor: StopMonitor) -> str:
    """Train from `trainer.step`, and return the run's status. `recorder` is None on all ranks but 0.

    A step is saved before it is logged, so that a resumed or extended run logs that step under its new settings.
    """
    experiment, train, start_step = trainer.experiment, trainer.config.train, trainer.step
    if start_step or experiment.has_pretrained_weights or not train.steps:
        if not _log_if_due(trainer, run_directory, recorder, is_last=start_step == train.steps):
            return "diverged"
    elif trainer.config.diagnostics.initial_loss:
        _log_if_due(trainer, run_directory, recorder, is_last=False)  # BatchNorm without statistics may overflow
    batch_source = RawBatchSource(
        experiment.data, trainer.config.seed, train.batch_size, trainer.example_indices, experiment.position_offset or 0
    )
    with load_train_batches(batch_source, range(start_step + 1, train.steps + 1), trainer.hardware.device) as batches:
        while trainer.step < train.steps:
            with trace_layers(trainer) as layer_rows:
                trainer.take_step(batches)
            if recorder and layer_rows:
                recorder.log_layers(trainer.step, layer_rows)
            if trainer.step == start_step + 1 and not trainer.optimizer_adapter.predicts_state_bytes:
                state_field = build_state_field(experiment)
                if recorder:
                    recorder.console.print_lines(format_field(*state_field))
            factor_stats = trainer.optimizer_adapter.get_factor_stats()
            if recorder and factor_stats is not None:
                recorder.log_factors(trainer.step, factor_stats)
            is_last = monitor.should_stop() or trainer.step == train.steps
            should_save = is_last or trainer.step % train.checkpoint_every == 0 or trainer.step in train.checkpoint_at
            is_finite = save_if_finite(trainer, recorder) if should_save else True
            if monitor.is_preempted and is_finite:
                metrics = trainer.get_metrics()
                if recorder:
                    recorder.log_metrics(metrics)
                return "stopped"
            if not _log_if_due(trainer, run_directory, recorder, is_last, is_finite):
                return "diverged"
            if is_last:
                break
    return "finished" if trainer.step == train.steps else "stopped"


def save_if_finite(trainer: Trainer, recorder: Recorder | None) -> bool:
    """Return False, and keep the previous checkpoint, if the state has a value that is not finite."""
    state = trainer.state_dict()
    is_finite = trainer.world.run_on_rank0_and_broadcast(lambda: checkpoint.is_finite(list_tensors(state)))
    if recorder and is_finite:
        recorder.save_checkpoint(state)
    return is_finite


def _log_if_due(
    trainer: Trainer, run_directory: Path, recorder: Recorder | None, is_last: bool, is_finite: bool = True
) -> bool:
    """Evaluate, export and log if they are due at this step. Return False if the run has diverged."""
    train, step = trainer.config.train, trainer.step
    export_paths = [run_directory / records.MODEL] if is_last else []
    if step in train.export_at:
        export_paths.append(run_directory / records.get_export_name(step))
    should_evaluate = bool(export_paths) or step % train.eval_every == 0 or step == trainer.experiment.origin["step"]
    if is_finite and not should_evaluate and step % train.log_every:
        return True
    metrics = trainer.get_metrics()
    is_finite = is_finite and math.isfinite(metrics.get("train/loss", 0))
    if is_finite and should_evaluate:
        with trainer.eval_timer.measure_scope():
            metrics |= evaluate_model(trainer, export_paths, include_test=step == train.steps)
        metrics["time/eval"] = trainer.eval_timer.get_total_seconds()
        is_finite = math.isfinite(metrics["val/loss"])
    if recorder:
        recorder.log_metrics(metrics)
    return is_finite
