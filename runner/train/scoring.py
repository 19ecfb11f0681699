"""Computes the loss and the task's metrics of a model's current weights on a held-out split."""

from collections import defaultdict
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from optimizers.engine import batch_norm
from runner.data.base import Data, Split
from runner.errors import UserError
from runner.runs.records import MetricsRecord
from runner.system.batch_partition import split_micro_batches
from runner.train.batches import get_batch_weight, move_batch
from runner.train.experiment import Experiment
from runner.train.objective import Objective

STOCHASTIC_TASK_BATCH_SIZE = 8


def score_split(experiment: Experiment, split: Split) -> MetricsRecord:
    """Return each metric as "SPLIT/NAME", and each source's loss as "SPLIT/SOURCE/loss". Every rank must call it.

    The metrics of a data set with sources are their weighted means, and are omitted if a weighted source lacks `split`.
    """
    if not (sources := experiment.data.weighted_sources):
        return _summarise_means(experiment, split, _compute_means(experiment, experiment.data, split))
    means = {
        name: _compute_means(experiment, source.data, split)
        for name, source in sources.items()
        if source.data.held_out_size(split)
    }
    source_losses: MetricsRecord = {f"{split}/{name}/loss": means[name]["loss"] for name in means}
    weights = {name: source.weight for name, source in sources.items() if source.weight}
    if weights.keys() - means.keys():
        return source_losses
    metric_names = next(iter(means.values()))
    total = {metric: sum(weights[name] * means[name][metric] for name in weights) for metric in metric_names}
    return _summarise_means(experiment, split, total) | source_losses


def _summarise_means(experiment: Experiment, split: Split, means: dict[str, float]) -> MetricsRecord:
    tensors = {name: torch.tensor(mean, dtype=torch.float64) for name, mean in means.items()}
    metrics = {"loss": tensors["loss"]} | experiment.task.summarise(tensors)
    return {f"{split}/{name}": float(value) for name, value in metrics.items()}


def _compute_means(experiment: Experiment, data: Data, split: Split) -> dict[str, float]:
    with batch_norm.preserve_modes(experiment.model), torch.random.fork_rng(devices=[]):
        experiment.model.eval()
        sums, weights = map(experiment.world.all_reduce_sum, _accumulate_metrics(experiment, data, split))
    if not weights:
        raise UserError(f"the {split} split has nothing to score: it is empty, or Task.weight is 0 for every batch")
    if partial_names := [name for name in weights if weights[name] != weights["loss"]]:
        raise UserError(f"the task's metrics gives {partial_names[0]} for some batches only, so it has no mean")
    return {name: total / weights[name] for name, total in sums.items()}


def _accumulate_metrics(experiment: Experiment, data: Data, split: Split) -> tuple[dict[str, float], dict[str, float]]:
    """Return each metric's weighted sum and total weight over this rank's batches."""
    objective, hardware = experiment.objective, experiment.hardware
    if not (example_count := data.held_out_size(split)):
        return {}, {}
    sums = defaultdict[str, Any](float)  # tensors, which stay on the device until the end
    weights = defaultdict[str, float](float)
    probe_batch = move_batch(data.held_out_batch(split, range(min(example_count, 2))), hardware)
    is_stochastic = hardware.is_generator_used_by(lambda: _compute_batch_metrics(objective, probe_batch))
    index_ranges = _partition_examples(experiment, example_count, is_stochastic)
    padding_count = experiment.world.all_reduce_max(len(index_ranges))[0] - len(index_ranges)
    compute_compiled = _compute_batch_metrics
    if experiment.config.compile and not is_stochastic:  # compiled code draws other numbers from the same seed
        compute_compiled = torch.compile(_compute_batch_metrics, dynamic=False)
    with closing(data.iterate_held_out_batches(split, index_ranges)) as batches:
        for batch, indices in zip(batches, index_ranges, strict=True):
            if weight := get_batch_weight(experiment.task, batch, len(indices)):
                hardware.seed_generators(indices.start)
                is_full = len(indices) == len(index_ranges[0])  # a shorter last batch is not worth another graph
                compute_metrics = compute_compiled if is_full else _compute_batch_metrics
                for name, mean in compute_metrics(objective, move_batch(batch, hardware)).items():
                    sums[name] = sums[name] + mean * weight
                    weights[name] += weight
            else:
                padding_count += 1
    if experiment.uses_fsdp:  # every rank must run the same number of forward passes
        for _ in range(padding_count):
            _compute_batch_metrics(objective, probe_batch)
    return {name: float(total) for name, total in sums.items()}, dict(weights)


def _partition_examples(experiment: Experiment, example_count: int, is_stochastic: bool) -> list[range]:
    """Return the example indices of each of this rank's batches.

    A task that draws random numbers, as diffusion does, gets fixed batches, each seeded by its first index. Its
    metrics are then independent of the micro-batch size and of the number of ranks.
    """
    world = experiment.world
    if is_stochastic:
        return split_micro_batches(range(example_count), STOCHASTIC_TASK_BATCH_SIZE)[world.rank :: world.size]
    return split_micro_batches(world.get_rank_slice(example_count), experiment.micro_batch_size)


def _compute_batch_metrics(objective: Objective, batch: Any) -> dict[str, Tensor]:
    means = objective.compute_metrics(batch)
    if not isinstance(means, dict):
        raise UserError(f"the task's metrics must return a dict of means, and not {type(means).__name__}")
    if "loss" not in means:
        means = {"loss": objective(batch), **means}
    means = {name: torch.as_tensor(mean, dtype=torch.float64) for name, mean in means.items()}
    if non_scalar_names := [name for name, mean in means.items() if mean.ndim]:
        raise UserError(f"the task's {non_scalar_names[0]} must be one number, the batch's mean")
    return means
