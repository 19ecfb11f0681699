"""Tokenising in chunks of bounded size."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.data.text import hold_out, tokenise
from runner.data.text.encoders import ByteEncoder
from runner.data.text.sources import load_text
from tests.runner.data.text_helpers import PROSE, write_file


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.text("ab \né", max_size=30), max_size=5))
def test_chunking_is_lossless_and_independent_of_the_read_size(parts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokenise, "MAX_CHUNK_CHARACTERS", 8)
        document = "x" + "".join(parts)
        chunks = list(tokenise._split_document(["x", *parts]))
        assert chunks == list(tokenise._split_document([document]))
    assert "".join(text for text, _ in chunks) == document
    assert max(len(text) for text, _ in chunks) <= 8
    assert [last for _, last in chunks] == [False] * (len(chunks) - 1) + [True]


def test_chunking_splits_no_word_and_adds_one_eos_token(tmp_path, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenise, "MAX_CHUNK_CHARACTERS", 32)
    path = write_file(tmp_path / "a.txt", "the cat <|endoftext|> sat on the mat\n" * 50)
    data = load_text(path, tokenizer=tokenizer, context=4)
    assert np.concatenate([data.tokens["train"], data.tokens["val"]]).tolist() == [1, 3, 0, 4, 5, 2, 6, 7] * 50 + [8]
    assert data.model_arguments == {"vocab_size": 9, "context": 4}


def test_reading_stops_at_max_tokens():
    documents = (["ten bytes"] for _ in iter(int, 1))
    assert sum(len(chunk.tokens) for chunk in tokenise.tokenise_documents(documents, ByteEncoder(), 95)) == 95


@pytest.mark.parametrize("held_out", [False, True])
def test_memory_is_bounded_for_one_huge_line(tmp_path, monkeypatch, held_out):
    monkeypatch.setattr(hold_out, "MAX_SMALL_CORPUS_TOKENS", 1 << 16)
    monkeypatch.setattr(tokenise, "MAX_BATCH_CHARACTERS", 1 << 16)
    path = write_file(tmp_path / "a.txt", "x" * 8_000_000)
    tracemalloc.start()
    try:
        data = load_text(path, val_path=write_file(tmp_path / "b.txt", PROSE) if held_out else None)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(data.tokens["train"]) == (8_000_001 if held_out else 7_600_000)
    assert peak < 2_000_000
