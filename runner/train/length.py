"""Converts `train.tokens`, `train.tokens_per_parameter` or `train.epochs` to a number of steps."""

import math
from fractions import Fraction

from runner.config import MAX_STEPS, TrainConfig
from runner.data.base import Data
from runner.errors import UserError
from runner.runs.records import Progress

INITIAL_PROGRESS = Progress(step=0, examples=0, tokens=0, flops=0, seconds=0.0, positions={})


def compute_total_steps(
    train: TrainConfig, data: Data, parameter_count: int, origin: Progress = INITIAL_PROGRESS, position: int = 0
) -> int:
    """Round up to an integer. Exact fractions keep floating-point error from adding a step.

    Args:
        origin: the parent's counts, which are part of the length.
        position: the number of examples that the run's ancestors drew from `data`.
    """

    def convert_to_steps(key: str, unit_size: int, initial_count: int, count_per_step: int) -> int:
        length = getattr(train, key)
        step_count = origin["step"] + math.ceil((Fraction(str(length)) * unit_size - initial_count) / count_per_step)
        if step_count > MAX_STEPS:
            raise UserError(f"train.{key}={length:g} is too large: a run can have at most {MAX_STEPS:.1e} steps")
        return max(step_count, 0)

    for key, tokens_per_unit in (("tokens", 1), ("tokens_per_parameter", parameter_count)):
        if getattr(train, key) is not None:
            if not data.tokens_per_example:
                raise UserError(f"train.{key} needs data that is made of tokens. Use train.epochs or train.steps")
            return convert_to_steps(key, tokens_per_unit, origin["tokens"], train.batch_size * data.tokens_per_example)
    if train.epochs is not None:
        if not data.train_size:
            raise UserError("train.epochs needs the data's train_size, which it does not set. Use train.steps")
        return convert_to_steps("epochs", data.train_size, position, train.batch_size)
    return train.steps
