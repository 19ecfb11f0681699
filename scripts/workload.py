"""The runner's experiment and batches, for the benchmarks that train a model."""

from collections.abc import Iterator
from itertools import count
from typing import Any

from runner.config import Config
from runner.system.device import Hardware
from runner.system.ranks import World
from runner.train.experiment import Experiment, build_experiment


def build_single_rank_experiment(config: Config) -> Experiment:
    hardware = Hardware.from_names(config.device, config.precision)
    return build_experiment(config, hardware, World(hardware.device))


def iter_batches(experiment: Experiment) -> Iterator[Any]:
    size = experiment.config.train.batch_size
    return (experiment.data.train_batch(0, step, size, range(size)) for step in count(1))
