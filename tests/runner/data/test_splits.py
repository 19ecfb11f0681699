"""For text and images alike: split keywords, and that no held-out example or its duplicate is trained on."""

import json
import shutil
import tempfile
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.data.splits import infer_split
from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.conftest import SHORT_RUN, TEXT_RUN
from tests.runner.data.image_helpers import (
    CLASSES,
    load_grey_images,
    read_grey_levels,
    write_class_directories,
    write_grey_image,
)
from tests.runner.data.text_helpers import (
    write_file,
)

FIXTURE_SETTINGS = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=60)


@pytest.mark.parametrize(
    ("split", "names"),
    [
        ("train", "training_set|TRAIN|train-00000-of-00002.parquet|seg_train|TrainImages|trainset|wiki.train.raw"),
        ("val", "wiki.valid.raw|dev|Validation.txt|val2017"),
        ("test", "Test Data|Testing|eval.jsonl|test_set"),
        (None, "contest|strain.txt|valley|tests|devices|train_test|évaluation|set"),
    ],
)
def test_a_keyword_identifies_a_split(split, names):
    assert {infer_split(name) for name in names.split("|")} == {split}


def test_identical_training_and_validation_splits_are_an_error(tmp_path):
    root = write_class_directories(tmp_path / "set", "train")
    shutil.copytree(root / "train", root / "val")
    with pytest.raises(UserError, match=r"Every training image .* is a duplicate"):
        load_grey_images(root)
    for split in ("train", "val"):
        write_file(tmp_path / "text" / f"{split}.txt", "some words " * 50)
    with pytest.raises(UserError, match=r"Every training document .* is a duplicate"):
        load_text(str(tmp_path / "text"))


@st.composite
def draw_layout(draw):
    """Return each split's directory name and examples. Examples are small integers, so many are duplicates."""
    names = {
        "train": draw(st.sampled_from(["", "train", "Training Data", "x_train"])),
        "val": draw(st.sampled_from([None, "val", "wiki.valid", "DEV"])),
        "test": draw(st.sampled_from([None, "test", "Testing", "eval-2"])),
    }
    examples = {"train": [*draw(st.lists(st.integers(0, 20), min_size=8, max_size=30)), *range(30, 36)]}
    for split in ("val", "test"):
        if names["train"] and names[split]:
            examples[split] = draw(st.lists(st.integers(0, 25), min_size=1, max_size=8))
    return names, examples


def assert_splits_are_disjoint(actual, examples, duplicate_count):
    held_out = {example for split in actual if split != "train" for example in actual[split]}
    assert actual["train"] and held_out.isdisjoint(actual["train"])
    explicit = {example for split in examples if split != "train" for example in examples[split]}
    expected = sorted(example for example in examples["train"] if example not in explicit)
    assert sorted(actual["train"] if "val" in examples else actual["train"] + actual["val"]) == expected
    assert duplicate_count == len(examples["train"]) - len(expected)
    assert all(actual[split] == sorted(examples[split]) for split in examples if split != "train")


@pytest.mark.slow
@FIXTURE_SETTINGS
@given(draw_layout(), st.randoms(use_true_random=False))
def test_no_held_out_image_is_in_any_training_batch(tmp_path, layout, random):
    (names, examples), root = layout, Path(tempfile.mkdtemp(dir=tmp_path))
    for split, values in examples.items():
        for index, level in enumerate(values):  # a duplicate may differ in label and file type
            write_grey_image(
                root / names[split] / CLASSES[index % 3] / f"{index}.{random.choice(['png', 'bmp'])}", level
            )
    data = load_grey_images(root)
    assert_splits_are_disjoint(read_grey_levels(data), examples, data.copies_left_out)


@pytest.mark.slow
@FIXTURE_SETTINGS
@given(draw_layout(), st.booleans())
def test_no_held_out_document_is_in_any_training_batch(tmp_path, layout, as_table):
    (names, examples), root = layout, Path(tempfile.mkdtemp(dir=tmp_path))
    for split, values in examples.items():
        texts = [bytes(get_document_bytes(value)).decode() for value in values]
        if as_table:
            write_file(
                root / f"{names[split] or 'all'}.jsonl", "".join(json.dumps({"text": text}) + "\n" for text in texts)
            )
        else:
            for index, text in enumerate(texts):
                write_file(root / names[split] / f"{index}.txt", text)
    data = load_text(str(root), context=1, val_fraction=0.3)
    actual = {split: sorted(tokens[tokens != ord("\n")].tolist()) for split, tokens in data.tokens.items()}
    in_bytes = {
        split: [byte for value in values for byte in get_document_bytes(value)] for split, values in examples.items()
    }
    assert_splits_are_disjoint(actual, in_bytes, 2 * data.copies_left_out)
    epoch = data.train_batch(0, 1, data.train_size, range(data.train_size))
    assert set(torch.cat(epoch).flatten().tolist()) - {ord("\n")} == set(actual["train"])


def get_document_bytes(value):
    """The test compares bytes, because a frequent duplicate can contribute only its end to validation."""
    return [40 + 2 * value, 41 + 2 * value]


@pytest.mark.slow
def test_the_header_and_the_summary_count_the_duplicates(runner):
    root = write_class_directories(runner.directory / "set", "Training", "Testing")
    write_grey_image(root / "Training" / "cat" / "copy.png", 31)
    outcome = runner("dataset=image_folder", "dataset.path=set", "dataset.image_size=4", *SHORT_RUN)
    for line in (f"test     {root / 'Testing'}", "classes  cat, dog, owl", "copies   1 left out of training"):
        assert line in outcome.out
    assert outcome.run.summary["copies_left_out"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("output", ["set/results/runs", "set"])
@pytest.mark.parametrize("dataset", ["text", "image_folder"])
def test_a_run_does_not_read_the_output_directory_as_data(runner, dataset, output):
    if dataset == "text":
        write_file(runner.directory / "set" / "a.txt", "".join(f"{n} bottles\n" for n in range(400)))
    else:
        write_class_directories(runner.directory / "set", ".")
    overrides = TEXT_RUN if dataset == "text" else [*SHORT_RUN, "dataset.image_size=4"]
    arguments = [f"dataset={dataset}", "dataset.path=set", "dataset.cache=set/cache", *overrides]
    first = runner(*arguments, output=output).run
    write_file(runner.directory / output / "report" / ".written", "index.html")
    write_file(runner.directory / output / "report" / "index.html", "a page")
    assert "already finished" in runner(*arguments, output=output).out
    other_run = runner(*arguments, output="set/other").run
    torch.testing.assert_close(other_run.weights, first.weights)
