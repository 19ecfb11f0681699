"""The random draws of a training batch. Examples are shuffled for each seed and epoch, in constant memory."""

import itertools
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

FEISTEL_ROUNDS = 6
PAGE_SIZE = 1024  # consecutive positions in the order that are computed and cached together
EXAMPLE_STREAM, MIXUP_STREAM = 1, 2  # extra entropy that separates these draws from each other and from the shuffle


def get_example_indices(seed: int, step: int, batch_size: int, rows: range, count: int) -> NDArray[np.int64]:
    """Return the indices, below `count`, of the examples in `rows` of the global batch at `step` (from 1)."""
    start = (step - 1) * batch_size + rows.start
    first_page, last_page = start // PAGE_SIZE, (start + len(rows)) // PAGE_SIZE
    indices = np.concatenate([_compute_page(seed, page, count) for page in range(first_page, last_page + 1)])
    return indices[start - first_page * PAGE_SIZE :][: len(rows)]


def locate_batch(position: int, size: int) -> tuple[int, int, int]:
    """Return the step, batch size and first row at which `size` examples from `position` in the order are in one batch.

    After a change of batch size, `position` may not be a multiple of `size`. The batch is then the smallest that fits.
    """
    batch_size = next(candidate for candidate in itertools.count(size) if position % candidate + size <= candidate)
    return position // batch_size + 1, batch_size, position % batch_size


def generate_example_seeds(seed: int, step: int, batch_size: int) -> NDArray[np.unsignedinteger]:
    """Return a seed for the random transforms of each row of the global batch at `step`."""
    return np.random.SeedSequence([seed, step, 0, EXAMPLE_STREAM]).generate_state(batch_size)


def sample_mixup_weight(seed: int, step: int, alpha: float) -> float:
    return float(np.random.default_rng([seed, step, 0, MIXUP_STREAM]).beta(alpha, alpha))


@lru_cache(maxsize=8)
def _compute_page(seed: int, page: int, count: int) -> NDArray[np.int64]:
    epochs, indices = np.divmod(page * PAGE_SIZE + np.arange(PAGE_SIZE, dtype=np.int64), count)
    for epoch in np.unique(epochs):
        in_epoch = epochs == epoch
        round_keys = np.random.SeedSequence([seed, int(epoch)]).generate_state(FEISTEL_ROUNDS).astype(np.uint64)
        indices[in_epoch] = _permute_indices(indices[in_epoch].astype(np.uint64), count, round_keys)
    return indices


def _permute_indices(indices: NDArray[np.uint64], count: int, round_keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Apply a Feistel network over the next power of two, until each result is below `count` (cycle walking)."""
    bit_count = max(2, (count - 1).bit_length())
    pending = np.arange(len(indices))
    while len(pending):
        values, low_bits = indices[pending], bit_count // 2
        for key in round_keys:
            high_bits = bit_count - low_bits
            high, low = values >> low_bits, values & ((1 << low_bits) - 1)
            mixed = (low ^ key) * 0x9E3779B97F4A7C15
            mixed = (mixed ^ (mixed >> 32)) * 0xBF58476D1CE4E5B9
            values, low_bits = (low << high_bits) | (high ^ (mixed >> (64 - high_bits))), high_bits
        indices[pending] = values
        pending = pending[values >= count]
    return indices
