"""A long passage that occurs in both a training file and a held-out file is an error."""

import json
import random
import tracemalloc

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.data.text.shared_passages import CHUNK_SIZE, read_training_documents
from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.runner.data.text_helpers import (
    write_file,
)


def generate_text(length, seed):
    return "".join(random.Random(seed).choices("abcdefg é語😀", k=length))


def generate_lines(count, seed=0):
    return [generate_text(99, f"{seed} {index}") + "\n" for index in range(count)]


def format_jsonl(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@pytest.mark.parametrize("name", ["valid.txt", "test.txt"])
def test_a_training_file_that_contains_a_held_out_file_is_an_error(tmp_path, name):
    lines = generate_lines(200)
    write_file(tmp_path / "corpus" / "train.txt", "".join(lines))
    write_file(tmp_path / "corpus" / "dev.txt", "".join(generate_lines(20, seed=1)))
    write_file(tmp_path / "corpus" / name, "".join(lines[-20:]).replace("\n", "\r\n"))
    with pytest.raises(UserError, match=rf"train\.txt and the held-out file \S+{name} share a passage") as caught:
        load_text(str(tmp_path / "corpus"))
    assert str(caught.value).split("'")[1] in "".join(lines[-20:]).replace("\n", "")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25, derandomize=True)
@given(
    st.integers(CHUNK_SIZE - 1100, CHUNK_SIZE + 100), st.integers(0, 200), st.sampled_from([899, 950]), st.booleans()
)
def test_detection_depends_on_length_and_not_on_offset(tmp_path, long_offset, short_offset, length, swap):
    passage, files = generate_text(length, seed=0), [tmp_path / "first.txt", tmp_path / "second.txt"]
    write_file(files[0], f"{generate_text(long_offset, seed=1)}<{passage}>")
    write_file(files[1], f"{generate_text(short_offset, seed=2)}[{passage}]")
    documents = read_training_documents([files[swap]], [files[not swap]], None)
    if length == 899:
        assert len(list(documents)) == 1
    else:
        with pytest.raises(UserError, match="share a passage"):
            list(documents)


def test_a_passage_is_detected_across_rows_and_under_a_token_limit(tmp_path):
    lines = generate_lines(600)
    write_file(tmp_path / "rows.jsonl", format_jsonl(line.strip("\n") for line in lines))
    write_file(tmp_path / "other.txt", "".join(lines[250:262]))
    with pytest.raises(UserError, match="share a passage"):
        load_text(str(tmp_path / "rows.jsonl"), val_path=str(tmp_path / "other.txt"), max_tokens=50_000)


def test_an_exact_duplicate_is_removed_and_is_no_error(tmp_path):
    texts = [generate_text(2000, seed) for seed in range(3)]
    write_file(tmp_path / "corpus" / "train.jsonl", format_jsonl(texts))
    write_file(tmp_path / "corpus" / "val.jsonl", format_jsonl(texts[1:2]))
    data = load_text(str(tmp_path / "corpus"))
    assert data.copies_left_out == 1
    assert data.tokens["train"].tobytes().decode() == f"{texts[0]}\n{texts[2]}\n"


def test_memory_does_not_grow_with_the_training_text(tmp_path):
    write_file(tmp_path / "train.txt", "0123456789" * 1_000_000)
    write_file(tmp_path / "val.txt", generate_text(5000, seed=0))
    tracemalloc.start()
    try:
        assert len(list(read_training_documents([tmp_path / "train.txt"], [tmp_path / "val.txt"], None))) == 1
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()
