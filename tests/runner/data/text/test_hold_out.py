"""Splitting a stream of documents into training and validation."""

import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.data.text import hold_out
from runner.data.text.tokenise import TokenChunk


def split_documents(lengths, order, fraction=0.1, val_token_limit=None):
    """Document i has `lengths[i]` tokens that no other has, and is split into two chunks."""
    documents = np.split(np.arange(sum(lengths), dtype=np.uint32), np.cumsum(lengths)[:-1])
    chunks = (
        chunk for i in order for chunk in (TokenChunk(documents[i][:3], False), TokenChunk(documents[i][3:], True))
    )
    train, val = io.BytesIO(), io.BytesIO()
    hold_out.HoldOutWriter(train, val, fraction, val_token_limit, set()).write_corpus(chunks)
    return [np.frombuffer(file.getvalue(), np.uint32).tolist() for file in (train, val)]


@pytest.mark.slow
@given(
    lengths=st.lists(st.integers(1, 80), min_size=1, max_size=40),
    repeat_count=st.integers(1, 3),
    small_corpus_limit=st.sampled_from([0, 10**6]),
    val_token_limit=st.sampled_from([None, 20]),
)
def test_no_duplicate_of_held_out_text_is_trained_on(lengths, repeat_count, small_corpus_limit, val_token_limit):
    with mock.patch.multiple(hold_out, MAX_SMALL_CORPUS_TOKENS=small_corpus_limit, MAX_SHORT_DOCUMENT_TOKENS=50):
        train, val = split_documents(lengths, list(range(len(lengths))) * repeat_count, 0.3, val_token_limit)
    assert not set(train) & set(val)
    assert set(train) | set(val) == set(range(sum(lengths)))
    if val_token_limit is None:
        assert len(train) + len(val) == repeat_count * sum(lengths)


@pytest.mark.slow
@pytest.mark.parametrize(
    "lengths",
    [[1000], [1000] * 3, [100] * 30, [10] * 15_000, [5_000_000] + [100] * 20],
    ids=["one", "three", "thirty", "many", "one huge among small"],
)
def test_the_held_out_fraction_is_close_to_val_fraction(lengths):
    _, val = split_documents(lengths, range(len(lengths)))
    assert len(val) / sum(lengths) == pytest.approx(0.1, abs=0.01)


def test_long_documents_contribute_their_ends_to_validation():
    assert split_documents([20, 20], [0, 1])[1] == [18, 19, 38, 39]


def test_more_documents_do_not_change_a_full_validation_set(monkeypatch):
    monkeypatch.setattr(hold_out, "MAX_SMALL_CORPUS_TOKENS", 0)
    (train, val), (more_train, same_val) = (
        split_documents([10] * 900, range(count), val_token_limit=100) for count in (400, 900)
    )
    assert val == same_val and len(val) == 100
    assert more_train[: len(train)] == train
