"""The global random generators that a model or a transform may use."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_cpu_generators(seed: int) -> None:
    """`torch.manual_seed` would also seed the GPUs."""
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    np.random.seed(seed % 2**32)


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the CPU generators for a dataset's transforms, then restore torch's, which dropout also uses."""
    state = torch.get_rng_state()
    seed_cpu_generators(seed)
    try:
        yield
    finally:
        torch.set_rng_state(state)
