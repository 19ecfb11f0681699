"""`TextData`: windows, fingerprints and input validation."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.data.text import TextData
from runner.errors import UserError


def make_counting_data(train=1001, val=401, context=10, **options):
    return TextData(np.arange(train), np.arange(val), 5000, context, **options)


@pytest.mark.slow
@given(
    window_count=st.integers(1, 60), context=st.integers(1, 9), seed=st.integers(0, 99), split_index=st.integers(0, 60)
)
def test_an_epoch_predicts_each_token_once_for_any_partition_of_rows(window_count, context, seed, split_index):
    data, split_index = (
        make_counting_data(train=window_count * context + 1, context=context),
        min(split_index, window_count),
    )
    full_batch = data.train_batch(seed, 1, window_count, range(window_count))
    assert full_batch.inputs.dtype == full_batch.targets.dtype == torch.int64
    assert torch.equal(full_batch.inputs + 1, full_batch.targets)
    assert sorted(full_batch.targets.flatten().tolist()) == list(range(1, window_count * context + 1))
    parts = [
        data.train_batch(seed, 1, window_count, rows).inputs
        for rows in (range(split_index), range(split_index, window_count))
    ]
    assert torch.equal(torch.cat(parts), full_batch.inputs)


def test_capped_validation_is_spread_over_the_held_out_text():
    data = make_counting_data(max_val_tokens=45)
    assert (data.held_out_size("val"), data.held_out_size("test")) == (4, 0)
    assert data.held_out_batch("val", range(4)).inputs[:, 0].tolist() == [0, 100, 200, 300]


def test_the_fingerprint_follows_values_and_not_dtype():
    tokens = np.arange(200)
    fingerprint = TextData(tokens, tokens, 256, 8).fingerprint
    assert TextData(tokens.astype(np.uint8), tokens, 256, 8).fingerprint == fingerprint
    assert TextData(tokens[::-1], tokens, 256, 8).fingerprint != fingerprint
    assert TextData(tokens, tokens[::-1], 256, 8).fingerprint != fingerprint


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (np.arange(8), "too short"),
        (np.arange(300), "token 299, outside"),
        (np.arange(-1, 99), "token -1, outside"),
        (np.zeros(99), "1-D integers"),
        (np.zeros((9, 9), int), "1-D integers"),
    ],
)
def test_invalid_arrays_are_rejected(tokens, message):
    with pytest.raises(UserError, match=message):
        TextData(tokens, np.arange(99), 256, 8)


def test_a_memmap_is_pickled_by_reference_and_a_slice_keeps_its_offset(tmp_path):
    np.save(tmp_path / "tokens.npy", np.arange(100_000, dtype=np.uint32))
    mapped = np.load(tmp_path / "tokens.npy", mmap_mode="r")
    pickled = pickle.dumps(TextData(mapped, mapped[500:600], 100_000, 8))
    assert len(pickled) < 3000
    unpickled = pickle.loads(pickled)
    assert np.array_equal(unpickled.tokens["train"], mapped)
    assert unpickled.held_out_batch("val", range(1)).inputs[0, 0] == 500
