"""Evaluates and exports the model at one step, without any effect on subsequent training."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from optimizers.engine import batch_norm
from optimizers.engine.shards import to_local
from optimizers.numerics.torch_private import foreach_copy_
from runner.data.text.encoders import TokenizerEncoder
from runner.data.text.tokenizer_files import TOKENIZER
from runner.runs import weights
from runner.runs.records import MetricsRecord
from runner.train.batches import move_batch
from runner.train.experiment import Experiment
from runner.train.optimizer_adapter import preserve_tensors
from runner.train.scoring import score_split
from runner.train.sharding import gather_to_rank0
from runner.train.trainer import Trainer

MAX_BATCH_NORM_BATCH_SIZE = 256  # every rank processes the full batch


@torch.no_grad()
def evaluate_model(trainer: Trainer, export_paths: list[Path], *, include_test: bool) -> MetricsRecord:
    """Return the held-out metrics, and write the evaluated weights to `export_paths`. Every rank must call it.

    At step 0, the weights and BatchNorm statistics are evaluated as they were given.
    """
    experiment, step, ema = trainer.experiment, trainer.step, trainer.ema
    model, objective, data, world = experiment.model, experiment.objective, experiment.data, experiment.world
    adapter, params = experiment.optimizer_adapter, experiment.trainable_params
    metrics: MetricsRecord = {}
    with experiment.hardware.use_evaluation_precision(), preserve_tensors(model.buffers()):
        world.broadcast_from_rank0(list(model.buffers()))
        if adapter.is_schedule_free and step:
            metrics["val/loss_y"] = score_split(experiment, "val")["val/loss"]
        with adapter.use_eval_weights(_iter_batch_norm_batches(experiment), objective) if step else nullcontext():
            metrics |= score_split(experiment, "val")
            if include_test and data.held_out_size("test"):
                metrics |= score_split(experiment, "test")
            if export_paths and math.isfinite(metrics["val/loss"]):
                _export_model(experiment, export_paths, step)
        if ema and step:
            with preserve_tensors(params):
                foreach_copy_([*map(to_local, params)], [*map(to_local, ema)])
                batch_norm.recompute_statistics(model, _iter_batch_norm_batches(experiment), objective)
                metrics["val/loss_ema"] = score_split(experiment, "val")["val/loss"]
    return metrics


def _export_model(experiment: Experiment, paths: list[Path], step: int) -> None:
    state = gather_to_rank0(experiment.model.state_dict(), experiment.world)
    if not experiment.world.is_main_process:
        return
    for path in paths:
        tokenizer_directory = path.with_name(weights.TOKENIZER_DIRECTORY)
        if isinstance(experiment.encoder, TokenizerEncoder) and not (tokenizer_directory / TOKENIZER).exists():
            experiment.encoder.save_files(tokenizer_directory)
        weights.export_weights(path, state, step, experiment.model_arguments, experiment.weight_metadata.to_json())


def _iter_batch_norm_batches(experiment: Experiment) -> Iterator[Any]:
    """Yield training batches for BatchNorm's statistics. It is lazy, so a model without BatchNorm loads none."""
    size = min(max(experiment.micro_batch_sizes), MAX_BATCH_NORM_BATCH_SIZE)
    for step in range(1, math.ceil(batch_norm.EXAMPLE_COUNT / size) + 1):
        batch = experiment.data.train_batch(experiment.config.seed, step, size, range(size))
        yield move_batch(batch, experiment.hardware)
