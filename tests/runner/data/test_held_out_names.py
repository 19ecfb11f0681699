"""A file or directory with a held-out name is read as that split, or the error names the keys to set."""

import re
import shlex

import pytest

from runner.data.splits import is_held_out_name
from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.runner.data.image_helpers import (
    load_grey_images,
    read_grey_levels,
    write_grey_image,
)
from tests.runner.data.text_helpers import (
    load_letter_files,
)


def write_numbered_images(root, names):
    """Image n has the grey level n."""
    for level, name in enumerate(names.split()):
        write_grey_image(root / f"{name}.png", level)
    return root


def parse_suggested_keys(error):
    overrides = shlex.split(str(error).partition("To train on it, set ")[2])
    keys = dict(override.removeprefix("dataset.").split("=") for override in overrides)
    return keys | {"named_splits": {"false": False}[keys["named_splits"]]}


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        (True, "test|val2017|wiki.valid.raw|TestImages|val_test|devtest|testdata|holdout|Held-Out.txt|HoldOutSet"),
        (False, "train|train_val|TrainTest|latest|contest|interval|valley|devices|tests|threshold_out|household"),
    ],
)
def test_held_out_names(expected, names):
    assert [name for name in names.split("|") if is_held_out_name(name) != expected] == []


@pytest.mark.parametrize(
    ("names", "held_out_path"),
    [
        ("corpus.txt validation.txt test.txt", "test.txt"),
        ("books/1.txt books/2024/holdout/2.txt", "books/2024/holdout"),
        ("part-0.jsonl devtest.jsonl", "devtest.jsonl"),
        ("train/1.txt train/test.txt val/1.txt", "train/test.txt"),
        ("val.txt test.txt", "test.txt"),
    ],
)
def test_held_out_text_is_trained_on_only_with_the_suggested_keys(tmp_path, names, held_out_path):
    root = tmp_path / "my corpus"
    with pytest.raises(UserError, match=rf"^{re.escape(str(root / held_out_path))} .*dataset\.val_path") as caught:
        load_letter_files(root, names.split())
    tokens = load_text(**parse_suggested_keys(caught.value), context=4).tokens["train"]
    expected = {chr(97 + index) for index, name in enumerate(names.split()) if not name.startswith("val/")}
    assert set(tokens.tobytes().decode()) - {"\n"} == expected


def test_the_path_keys_hold_out_files_beside_an_unnamed_corpus(tmp_path):
    names = ["corpus.txt", "validation.txt", "test.txt"]
    splits = load_letter_files(tmp_path / "set", names, val_path="validation.txt", test_path="test.txt")
    assert splits == {"train": "a", "val": "b", "test": "c"}
    with pytest.raises(UserError, match=r"test\.txt is named as held-out data"):
        load_letter_files(tmp_path / "set", names, val_path="validation.txt")


def test_the_name_of_dataset_path_itself_is_not_checked(tmp_path):
    assert load_letter_files(tmp_path / "test", ["1.txt"])["train"] == "a"
    assert load_text(str((tmp_path / "test" / "1.txt").rename(tmp_path / "test.txt")), context=4).train_size
    assert load_grey_images(write_numbered_images(tmp_path / "val", "cat/1 cat/2 dog/1")).train_size == 2


@pytest.mark.parametrize(
    "names",
    [
        "cat/train/1 dog/train/1 cat/val/1 cat/test/1 dog/test/1",
        "cat/2024/Training/1 dog/train/a/1 cat/2024/dev/1 cat/test/1 dog/Testing/train_1",
        "cat/train_1 dog/train_1 cat/val_1 cat/test_1 dog/test_1",
    ],
)
def test_splits_inside_the_class_directories_are_read_as_splits(tmp_path, names):
    data = load_grey_images(write_numbered_images(tmp_path / "set", names))
    assert read_grey_levels(data) == {"train": [0, 1], "val": [2], "test": [3, 4]}
    assert data.details["classes"] == "cat, dog" and data.held_out["test"].labels.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("names", "held_out_path"),
    [
        ("cat/1 cat/2 dog/1 test/1", "test"),
        ("train/1 train/2 test/1", "test"),
        ("images/cat/1 images/dog/1 test/cat/1", "test"),
        ("train_images/1 train_images/2 test_images/1 sample/1", "test_images"),
        ("cat/1 cat/2024/holdout/1 dog/1", "cat/2024/holdout"),
        ("cat/1 cat/test_2 dog/1", "cat/test_2.png"),
        ("cat/train/1 cat/test/1 dog/1", "cat/test"),
        ("cat/train/1 cat/train/2 dog/test/1", "dog/test"),
        ("train/cat/1 train/cat/test/1 train/dog/1 val/cat/1", "train/cat/test"),
        ("train/cat/1 train/dog/1 train/val/1 train/val/2", "train/val"),
    ],
)
def test_held_out_images_are_trained_on_only_with_the_suggested_keys(tmp_path, names, held_out_path):
    root = write_numbered_images(tmp_path / "my photos", names)
    with pytest.raises(UserError, match=rf"^{re.escape(str(root / held_out_path))} .*dataset\.val_path") as caught:
        load_grey_images(root)
    keys = parse_suggested_keys(caught.value)
    splits = read_grey_levels(load_grey_images(keys.pop("path"), **keys))
    assert sorted(splits["train"] + splits["val"]) == list(range(len(names.split())))
    assert "val_path" not in keys or splits["val"] == [3]


def test_a_random_image_name_that_contains_a_held_out_word_is_no_split(tmp_path):
    splits = read_grey_levels(
        load_grey_images(write_numbered_images(tmp_path / "set", "cat/o2F3uOYValI cat/hMC1J4Val1a dog/1"))
    )
    assert sorted(splits["train"] + splits["val"]) == [0, 1, 2]


def test_a_class_that_the_held_out_split_has_too_is_a_class(tmp_path):
    root = write_numbered_images(tmp_path / "set", "train/test-tube/TestTube_1 train/flask/1 val/test-tube/1")
    assert read_grey_levels(load_grey_images(root)) == {"train": [0, 1], "val": [2]}
    write_grey_image(root / "train" / "test-tube" / "val" / "1.png", 9)
    with pytest.raises(UserError, match="test-tube/val is named as held-out data"):
        load_grey_images(root)
