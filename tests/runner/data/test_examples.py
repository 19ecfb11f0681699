"""`Examples`: batches, fingerprints and validation."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.data.examples import Examples
from runner.data.pytree import slice_batch
from runner.errors import UserError


class NoisyDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 11

    def __getitem__(self, index):
        return {"index": index, "noise": torch.rand(())}


@given(seed=st.integers(0, 99), step=st.integers(1, 9), start=st.integers(0, 5))
def test_an_examples_row_is_the_same_alone_and_in_a_batch(seed, step, start):
    data = Examples(NoisyDataset(), NoisyDataset())
    full_batch, micro_batch = (data.train_batch(seed, step, 6, rows) for rows in (range(6), range(start, 6)))
    torch.testing.assert_close(micro_batch, slice_batch(full_batch, range(start, 6), 6), rtol=0, atol=0)
    assert len(set(full_batch["noise"].tolist())) == 6


def test_the_fingerprint_of_examples_follows_their_content():
    x = torch.arange(600.0)
    fingerprints = [Examples((train, train), x[:2]).fingerprint for train in (x, x.clone(), x.flip(0), x.double())]
    assert fingerprints[0] == fingerprints[1] and len(set(fingerprints)) == 3


@pytest.mark.parametrize(
    ("train", "message"),
    [((torch.ones(3), torch.ones(4)), r"\[3, 4\]"), ({"x": torch.ones(2), "y": [0, 1]}, "list"), ([], "above zero")],
)
def test_inconsistent_examples_are_rejected(train, message):
    with pytest.raises(UserError, match=message):
        Examples(train, torch.ones(2))
