"""Learning-rate schedules, as factors of the peak learning rate. Steps are numbered from 1."""

import math

from runner.config import ScheduleConfig


def compute_warmup_factor(step: int, warmup_steps: int) -> float:
    return min(1.0, step / warmup_steps) if warmup_steps else 1.0


def compute_decay_factor(schedule: ScheduleConfig, step: int, total_steps: int, warmup_steps: int) -> float:
    """Return 1 until the decay starts. The factor then falls, and would reach `schedule.final` at `total_steps` + 1."""
    stable_steps = total_steps - round(schedule.decay_share * total_steps) if schedule.name == "wsd" else 0
    decay_start = max(warmup_steps, stable_steps)
    if schedule.name == "constant" or step <= decay_start:
        return 1.0
    progress = (step - 1 - decay_start) / (total_steps - decay_start)
    remaining = (1 + math.cos(math.pi * progress)) / 2 if schedule.name == "cosine" else 1 - progress
    return schedule.final + (1 - schedule.final) * remaining
