"""dataset=tokens, on files in the formats of llm.c, modded-nanogpt, nanoGPT and NumPy."""

import gzip
import os
import struct
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.data.text import TextData, token_files
from runner.data.text.chat import load_chat
from runner.data.text.sources import load_text
from runner.data.text.token_files import load_tokens
from runner.errors import UserError
from tests.conftest import TEXT_RUN
from tests.runner.data.text_helpers import PROSE, format_shard, write_file
from tests.runner.data.tokenizer_helpers import FAMILIES, save_tokenizer
from tests.runner.train.helpers import interrupt_at_step

TOKENS = np.random.default_rng(0).integers(0, 50257, 300)
WRITERS = {
    "shard.bin": lambda path, tokens: write_file(path, format_shard(tokens)),
    "llama3.bin": lambda path, tokens: write_file(path, format_shard(tokens, 20240801, 7, "I")),
    "nanogpt.bin": lambda path, tokens: tokens.astype(np.uint16).tofile(path),
    "uint16.npy": lambda path, tokens: np.save(path, tokens.astype(np.uint16)),
    "big_endian.npy": lambda path, tokens: np.save(path, tokens.astype(">i8")),
}


def assert_same_batches(data, expected):
    assert data.sizes == expected.sizes
    rows, val_rows = range(2 * data.train_size), range(data.sizes["val"])
    assert all(map(torch.equal, data.train_batch(3, 1, len(rows), rows), expected.train_batch(3, 1, len(rows), rows)))
    assert all(map(torch.equal, data.held_out_batch("val", val_rows), expected.held_out_batch("val", val_rows)))


def test_every_format_gives_the_same_batches_and_fingerprint(tmp_path):
    fingerprints = set()
    for name, write_tokens in WRITERS.items():
        write_file(tmp_path / name / "meta.pkl", b"\x80\x04")
        write_tokens(tmp_path / name / f"train_{name}", TOKENS[:250])
        write_tokens(tmp_path / name / f"val_{name}", TOKENS[250:])
        data = load_tokens(str(tmp_path / name), 50257, context=4, val_tokens=20)
        assert_same_batches(data, TextData(TOKENS[:250], TOKENS[250:], 50257, 4, max_val_tokens=20))
        fingerprints.add(data.fingerprint)
    assert len(fingerprints) == 1


@given(st.lists(st.integers(0, 300), max_size=6), st.integers(1, 20))
def test_shards_are_one_stream_whose_end_is_held_out(boundaries, context):
    with tempfile.TemporaryDirectory() as directory:
        for index, (start, stop) in enumerate(pairwise([0, *sorted(boundaries), 300])):
            write_file(Path(directory, f"fineweb_train_{index:06d}.bin"), format_shard(TOKENS[start:stop]))
        data = load_tokens(directory, 50257, context=context, val_fraction=0.25)
        assert_same_batches(data, TextData(TOKENS[:225], TOKENS[225:], 50257, context))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("train_2.bin", format_shard(TOKENS)[:-2], "train_2.bin is truncated"),
        ("train_2.bin", format_shard(TOKENS)[:100], "train_2.bin is truncated"),
        ("train_2.bin", format_shard(TOKENS) + b"ab", "train_2.bin is damaged"),
        ("train_2.bin", b"", "train_2.bin is empty"),
        ("train_2.bin", format_shard([*TOKENS, *[0] * 3000]), "train_2.bin is incomplete"),
        ("train_2.bin", format_shard([1, 50257]), "train_2.bin has the token 50257"),
        ("val_1.bin", format_shard(TOKENS, 20240522), "val_1.bin is not a token shard"),
        ("train_2.bin", format_shard(TOKENS, version=2), "train_2.bin is not a token shard"),
        ("train_2.bin", format_shard(TOKENS)[1024:], "train_2.bin .* different formats"),
        ("train_2.bin", format_shard(TOKENS)[1024:-1], "train_2.bin is truncated"),
        ("train_2.bin", struct.pack("<300I", *TOKENS), "train_2.bin has no header.* set dataset.dtype"),
        ("train_2.bin.gz", gzip.compress(format_shard(TOKENS), mtime=0), "train_2.bin.gz is an archive"),
        ("train_2.npy", b"\x93NUMPY\1\0", "train_2.npy is truncated or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, name, content, message):
    write_file(tmp_path / "train_1.bin", format_shard(TOKENS))
    write_file(tmp_path / name, content)
    with pytest.raises(UserError, match=message):
        load_tokens(str(tmp_path), 50257, context=4)


@pytest.mark.parametrize(
    ("array", "message"), [(TOKENS.reshape(3, -1), "1-D"), (TOKENS / 2, "1-D integers"), (-TOKENS, "the token -")]
)
def test_an_invalid_array_is_named(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UserError, match=f"a.npy .*{message}"):
        load_tokens(str(tmp_path), 50257, context=4)


def test_a_large_vocabulary_needs_the_dtype_of_a_headerless_file(tmp_path):
    path = write_file(tmp_path / "a.bin", struct.pack("<300I", *2 * TOKENS))
    with pytest.raises(UserError, match="does not fit in uint16"):
        load_tokens(path, 128_256, context=4)
    data = load_tokens(path, 128_256, dtype="uint32", context=4)
    assert_same_batches(data, TextData(2 * TOKENS[:285], 2 * TOKENS[285:], 128_256, 4))


def test_the_vocabulary_comes_from_its_key_or_the_tokenizer(tmp_path):
    path = write_file(tmp_path / "a.bin", format_shard(TOKENS % 200))
    tokenizer = save_tokenizer(tmp_path / "tokenizer", **FAMILIES["gpt2"])
    assert load_tokens(path, tokenizer=tokenizer, context=4).model_arguments["vocab_size"] == 257
    with pytest.raises(UserError, match=r"Set dataset\.vocab_size"):
        load_tokens(path)
    with pytest.raises(UserError, match="another tokenizer"):
        load_tokens(path, 200, tokenizer)


def test_a_large_corpus_is_sampled_at_the_start_and_checked_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "MAX_HASHED_FILE_SIZE", 0)
    tokens = np.ones(100_000, np.uint16)
    tokens[5000] = 9
    tokens.tofile(tmp_path / "a.bin")
    data = load_tokens(str(tmp_path), 9, context=1000)
    with pytest.raises(UserError, match=r"a\.bin has the token 9"):
        data.train_batch(0, 1, data.train_size, range(data.train_size))
    tokens[-1] = 2
    tokens.tofile(tmp_path / "a.bin")
    assert load_tokens(str(tmp_path), 9, context=1000).fingerprint != data.fingerprint
    write_file(tmp_path / "a.bin", b"ab")
    with pytest.raises(UserError, match=r"a\.bin has been truncated"):
        data.held_out_batch("val", range(1))


@pytest.mark.slow
def test_resuming_on_a_modified_large_corpus_gives_a_warning(runner, monkeypatch):
    monkeypatch.setattr(token_files, "MAX_HASHED_FILE_SIZE", 0)
    path = write_file(runner.directory / "a.bin", format_shard(TOKENS % 200))
    source = f"+dataset.sources.a={{type:tokens,path:{path},vocab_size:200,val_fraction:0.2}}"
    arguments = [*TEXT_RUN, "dataset=mixture", source, "train.steps=3"]
    interrupt_at_step(runner, 1, *arguments)
    os.utime(path, (0, 0))
    output = runner(*arguments).out
    assert "Resuming at step 1" in output and "other modification times" in output
    assert "other modification times" not in runner(*arguments).out


@pytest.mark.parametrize("name", WRITERS)
def test_dataset_text_names_dataset_tokens(tmp_path, name):
    write_file(tmp_path / "prepare.py", PROSE)
    WRITERS[name](tmp_path / f"train_{name}", TOKENS | 0x8181)  # a headerless file then has no null byte
    for path in (tmp_path / f"train_{name}", tmp_path):
        with pytest.raises(UserError, match="use dataset=tokens"):
            load_text(str(path))
        with pytest.raises(UserError, match="dataset=tokens for"):
            load_chat(str(path))


def test_dataset_text_reads_the_text_beside_token_files(tmp_path):
    write_file(tmp_path / "input.txt", PROSE)
    write_file(tmp_path / "train.bin", format_shard(TOKENS))
    assert load_text(str(tmp_path)).details["skipped"] == "1 file(s) for dataset=tokens (train.bin)"
