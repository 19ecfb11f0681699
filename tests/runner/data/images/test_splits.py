"""The selection of validation images, and the removal of duplicates."""

import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.data.images import ImageData
from runner.data.images.splits import split_by_content, split_by_index
from runner.errors import UserError
from tests.runner.data.image_helpers import (
    generate_noise,
    load_grey_images,
    read_grey_levels,
    write_class_directories,
    write_grey_image,
)


@given(count=st.integers(2, 200), fraction=st.floats(0, 1))
def test_split_by_index_partitions_the_images(count, fraction):
    size = 1 + int(fraction * (count - 2))
    train, val = split_by_index(np.arange(count, dtype=np.uint64), size).values()
    assert len(val) == size
    assert sorted([*train, *val]) == list(range(count))


def generate_hashes(count, seed=0):
    return np.random.default_rng(seed).integers(2**64, size=count, dtype=np.uint64)


def test_an_added_photo_moves_no_other_image(tmp_path):
    root = tmp_path / "set"
    for level in range(200):
        write_grey_image(root / ("cat", "dog")[level % 2] / f"{level}.png", level)
    before, before_by_index = (
        read_grey_levels(load_grey_images(root)),
        read_grey_levels(load_grey_images(root, split_by="index")),
    )
    assert 10 <= len(before["val"]) <= 30 and len(before_by_index["val"]) == 20

    write_grey_image(root / "cat" / "0 new.png", 250)
    (root / "dog" / "1.png").rename(root / "dog" / "renamed.png")
    after = read_grey_levels(load_grey_images(root))
    assert {split: [level for level in after[split] if level != 250] for split in after} == before
    assert set(read_grey_levels(load_grey_images(root, split_by="index"))["val"]) & set(before_by_index["train"])


@settings(derandomize=True, max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 40), st.integers(0, 3)), max_size=60), st.integers(0, 100))
def test_each_class_trains_and_duplicates_are_in_the_same_split(examples, seed):
    hash_indices, labels = np.array([(41, 4), (42, 4), *examples]).T
    hashes = generate_hashes(43, seed)[hash_indices]
    partition = split_by_content(hashes, labels)
    assert len(partition["val"]) and set(labels[partition["train"]]) == set(labels)
    assert sorted([*partition["train"], *partition["val"]]) == list(range(len(hashes)))
    assert set(hashes[partition["train"]]).isdisjoint(hashes[partition["val"]])


@pytest.mark.parametrize("seed", range(5))
def test_growth_moves_only_the_sole_training_image_of_a_class_into_validation(seed):
    hashes, labels = generate_hashes(150, seed), np.arange(150) % 3
    for count in range(4, 150):
        before, after = (split_by_content(hashes[:size], labels[:size]) for size in (count, count + 1))
        for index in np.intersect1d(before["train"], after["val"]):
            assert np.count_nonzero(labels[before["train"]] == labels[index]) == 1


def test_a_tenth_is_held_out_up_to_5000_and_growth_past_that_leaks_nothing():
    hashes, labels = generate_hashes(120_000), np.arange(120_000) % 10
    small, large, larger = (split_by_content(hashes[:size], labels[:size]) for size in (20_000, 60_000, 120_000))
    assert len(small["val"]) == pytest.approx(2000, rel=0.06)
    assert len(large["val"]) == len(larger["val"]) == 5000
    assert not np.isin(small["train"], large["val"]).any() and not np.isin(large["train"], larger["val"]).any()


def test_a_class_whose_training_images_are_all_duplicates_is_an_error(tmp_path):
    root = write_class_directories(tmp_path / "set", "train", "test")
    shutil.copytree(root / "train" / "dog", root / "test" / "dog" / "more")
    with pytest.raises(UserError, match="Every training image of the class 'dog' in set is a duplicate"):
        load_grey_images(root)


def test_duplicates_change_the_fingerprint_only_if_they_change_the_splits():
    def build_data(examples, **options):
        return ImageData(examples, classes=2, channels=3, image_size=8, val_size=2, **options)

    examples = [(generate_noise(8, 8, 3, seed=seed), seed % 2) for seed in range(12)]
    first = build_data(examples)
    val_indices, train_indices = first.held_out["val"].indices, first.train.indices
    for original, changes_splits in [(train_indices[1], False), (val_indices[0], True)]:
        examples[train_indices[0]] = examples[original]
        deduplicated, as_released = build_data(examples), build_data(examples, keep_copies=True)
        assert np.array_equal(as_released.held_out["val"].indices, val_indices)
        assert np.array_equal(deduplicated.held_out["val"].indices, val_indices) != changes_splits
        assert (deduplicated.fingerprint != as_released.fingerprint) == changes_splits
    assert {train_indices[0], val_indices[0]} <= set(deduplicated.train.indices) or {
        train_indices[0],
        val_indices[0],
    } == set(deduplicated.held_out["val"].indices)
