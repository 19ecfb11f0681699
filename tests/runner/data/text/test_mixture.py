"""dataset=mixture: its order, its metrics, and the separation of its sources' splits."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.data.text import TextData, hold_out, stdlib
from runner.data.text.chat import load_chat
from runner.data.text.mixture import Mixture, load_mixture
from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.conftest import TEXT_RUN
from tests.runner.data.text_helpers import write_file, write_records


def build_numbered_mixture(weights):
    """The first input token of example i of source s is 1000 s + i. Source s has 70 + s examples."""
    names = [f"source{index}" for index in range(len(weights))]
    sources = {
        name: TextData(1000 * index + np.arange(71 + index), 1000 * index + np.arange(3), 10_000, context=1)
        for index, name in enumerate(names)
    }
    return Mixture(sources, dict(zip(names, weights, strict=True)))


def read_stream(data, seed, batch_size, step_count):
    batches = [data.train_batch(seed, step, batch_size, range(batch_size)) for step in range(1, step_count + 1)]
    return torch.cat([batch.inputs[:, 0] for batch in batches]).tolist()


def generate_text(seed, length):
    return "".join(map(chr, np.random.default_rng(seed).integers(97, 123, length)))


def write_rows(path, texts):
    return write_records(path, [{"text": text} for text in texts])


def read_split(mixture, name, split):
    return mixture.weighted_sources[name].data.tokens[split].tobytes().decode()


WEIGHTS = st.lists(st.sampled_from([0, 1e-9, 0.1, 1 / 3, 1, 7]), min_size=1, max_size=4).filter(any)


@given(WEIGHTS, st.integers(0, 5))
def test_sources_are_drawn_by_weight_and_without_repeats_in_an_epoch(weights, seed):
    stream = read_stream(build_numbered_mixture(weights), seed, batch_size=12, step_count=20)
    for index, weight in enumerate(weights):
        examples, size = [token % 1000 for token in stream if token // 1000 == index], 70 + index
        assert abs(len(examples) - 240 * weight / sum(weights)) <= (len(weights) - 1 if weight else 0) + 1e-9
        for start in range(0, len(examples), size):
            assert max(Counter(examples[start : start + size]).values()) == 1


@given(WEIGHTS, st.integers(0, 12), st.integers(1, 10**12))
def test_a_row_depends_only_on_the_seed_and_its_stream_position(weights, boundary, step):
    data = build_numbered_mixture(weights)
    assert read_stream(data, 0, 12, 5) == read_stream(data, 0, 5, 12) != read_stream(data, 1, 12, 5)
    parts = [data.train_batch(0, step, 12, rows).targets for rows in (range(boundary), range(boundary, 12))]
    assert torch.equal(torch.cat(parts), data.train_batch(0, step, 12, range(12)).targets)


def test_a_held_out_split_concatenates_the_sources():
    data = build_numbered_mixture([1, 0, 1])
    assert (data.held_out_size("val"), data.held_out_size("test")) == (6, 0)
    assert data.held_out_batch("val", range(1, 5)).inputs.flatten().tolist() == [1, 1000, 1001, 2000]


@pytest.mark.parametrize("is_large", [False, True])
@pytest.mark.parametrize("has_val_path", [False, True])
def test_held_out_documents_are_removed_from_other_sources(tmp_path, monkeypatch, is_large, has_val_path):
    if is_large:
        monkeypatch.setattr(hold_out, "MAX_SMALL_CORPUS_CHUNKS", 10)
    texts = [f"row {index}" for index in range(600)]
    sources = {
        "first": {"path": write_rows(tmp_path / "a.jsonl", texts[:400]), "val_fraction": 0.3},
        "second": {"path": write_rows(tmp_path / "b.jsonl", texts[200:])},
    }
    if has_val_path:
        sources["second"]["val_path"] = write_rows(tmp_path / "c.jsonl", texts[:20])
        sources["second"]["test_path"] = write_rows(tmp_path / "d.jsonl", texts[20:40])
    mixture = load_mixture(sources, context=4)
    separate = {name: load_text(**keys, context=4).tokens for name, keys in sources.items()}
    rows = {
        (name, split): tokens.tobytes().decode().splitlines()
        for name in sources
        for split, tokens in separate[name].items()
    }
    held_out = {row for (_, split), split_rows in rows.items() if split != "train" for row in split_rows}
    for name in sources:
        assert read_split(mixture, name, "val").splitlines() == rows[name, "val"]
        assert read_split(mixture, name, "train").splitlines() == [r for r in rows[name, "train"] if r not in held_out]
    assert mixture.copies_left_out == sum(row in held_out for name in sources for row in rows[name, "train"]) > 0


def test_the_held_out_end_of_a_document_is_removed_from_its_duplicate(tmp_path):
    text = generate_text(0, 999)
    path = write_file(tmp_path / "a.txt", text)
    mixture = load_mixture({"a": {"path": path, "val_fraction": 0.1}, "b": {"path": path}}, context=4)
    assert read_split(mixture, "a", "train") == read_split(mixture, "b", "train") == text[:900]


@pytest.mark.parametrize("length", [5000, 17_000])
def test_a_held_out_passage_is_removed_from_a_corpus_that_has_grown(tmp_path, length):
    old, new = generate_text(0, length), generate_text(1, 9000)
    sources = {
        "old": {"path": write_file(tmp_path / "old.txt", old), "weight": 0},
        "new": {"path": write_file(tmp_path / "new.txt", old + new)},
    }
    mixture = load_mixture(sources, context=4)
    held_out, train = read_split(mixture, "old", "val"), read_split(mixture, "new", "train")
    assert not any(held_out[start : start + 8] in train for start in range(len(held_out) - 8))
    assert train.startswith(old[: -len(held_out) - 50]) and new[50:7000] in train
    assert "tokens that other sources hold out" in mixture.details["source new"]


def test_a_source_that_loses_nothing_keeps_its_fingerprint(tmp_path):
    """`continue_from` finds a source's position in its order by that fingerprint."""
    sources, expected = {}, {}
    for seed, (name, load_data) in enumerate([("text", load_text), ("chat", load_chat)] * 2):
        texts = generate_text(seed, 2000).split("a")
        records = [{"text": f"{seed}{text}", "prompt": seed, "completion": text} for text in texts]
        sources[f"{name}{seed}"] = {"type": name, "path": (path := write_records(tmp_path / f"{seed}.jsonl", records))}
        expected[f"{name}{seed}"] = load_data(path, context=32).fingerprint
    mixture = load_mixture(sources, context=32)
    assert {name: source.data.fingerprint for name, source in mixture.weighted_sources.items()} == expected


@pytest.mark.slow
def test_a_hub_data_set_is_a_source(tmp_path):
    texts = [f"row {index}" for index in range(100)]
    write_rows(tmp_path / "hub" / "train.jsonl", texts)
    sources = {
        "hub": {"type": "hub_text", "name": str(tmp_path / "hub")},
        "file": {"path": write_rows(tmp_path / "a.jsonl", texts), "val_fraction": 0.5},
    }
    mixture = load_mixture(sources, context=4)
    assert read_split(mixture, "hub", "train") == read_split(mixture, "file", "train")


def test_the_built_in_corpus_is_a_source(tmp_path, monkeypatch):
    files = {f"m{index}.py": tmp_path / "library" / f"m{index}.py" for index in range(60)}
    for name, path in files.items():
        write_file(path, f"print('{name}')\n")
    monkeypatch.setattr(stdlib, "list_source_files", lambda: files)
    mixture = load_mixture({"a": {"type": "stdlib"}, "b": {"path": str(tmp_path / "library")}}, context=4)
    train, val = ({*(read_split(mixture, name, split) for name in "ab")} for split in ("train", "val"))
    assert set("".join(train).split()) == {f"print('{name}')" for name in files} - set("".join(val).split())


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ({}, "needs a source whose weight is above 0"),
        ({"a": {"path": "x", "weight": 0}}, "needs a source whose weight is above 0"),
        ({"a": {"path": "x", "weight": -1}}, r"dataset.sources.a.weight=-1"),
        ({"a": {"path": "x", "weight": math.nan}}, r"dataset.sources.a.weight=nan"),
        ({"a": "x"}, "dataset.sources.a='x' must have keys"),
        ({"a/b": {"path": "x"}}, "only letters"),
        ({"a": {"type": "cifar10"}}, "must be one of text"),
        ({"a": {"path": "x", "wieght": 1}}, "there is no key dataset.sources.a.wieght"),
        ({"a": {"path": "x", "context": 8}}, "all sources share dataset.context"),
        ({"a": {"weight": 1}}, "dataset.sources.a .* 'path'"),
        ({"a": {"path": "missing.txt"}}, "Check dataset.sources.a.path"),
    ],
)
def test_invalid_sources_are_named(sources, message):
    with pytest.raises(UserError, match=message):
        load_mixture(sources)


@pytest.mark.slow
def test_each_source_has_the_loss_of_its_own_run(runner):
    weights = {"b": 3, "a": 1, "watched": 0}
    for index, name in enumerate(weights):
        write_file(runner.directory / f"{name}.txt", generate_text(index, 2000 * (index + 1)))
    sources = [f"+dataset.sources.{name}={{path:{name}.txt,weight:{weight}}}" for name, weight in weights.items()]
    result = runner(*TEXT_RUN, "dataset=mixture", *sources, "+dataset.sources.a.test_path=watched.txt")
    summary = result.run.summary
    assert summary["val/loss"] == pytest.approx(0.75 * summary["val/b/loss"] + 0.25 * summary["val/a/loss"], rel=1e-12)
    assert summary["val/perplexity"] == pytest.approx(math.exp(summary["val/loss"]))
    assert "test/a/loss" in summary and "test/loss" not in summary
    for name in ("b", "watched"):
        data = ["dataset=text", f"dataset.path={name}.txt", f"init_from={result.run.directory}"]
        scored = runner(*TEXT_RUN, *data, "train.steps=0", output=name).run
        assert scored.summary["val/loss"] == summary[f"val/{name}/loss"]
    assert (
        "already finished"
        in runner(*TEXT_RUN, "dataset=mixture", *sources[::-1], "+dataset.sources.a.test_path=watched.txt").out
    )
