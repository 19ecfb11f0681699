"""`dataset=image_folder`: layouts, labels and fingerprints."""

import os
import shutil

import pytest
from PIL import Image

from runner.errors import UserError
from tests.runner.data.image_helpers import (
    generate_noise,
    load_grey_images,
    load_held_out_split,
    load_image_preset,
    read_grey_levels,
    write_class_directories,
    write_grey_image,
)
from tests.runner.data.text_helpers import write_file


def write_noise_images(root, *names):
    for seed, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(generate_noise(9 + seed, 12, 3, seed=seed)).save(root / name)
    return root


def test_labels_follow_the_training_split_and_other_files_are_ignored(tmp_path):
    images = ["train/a/1.PNG", "train/b/1.JPG", "train/c/deep/1.webp", "Validation/c/1.png", "test/b/é.png"]
    root = write_noise_images(tmp_path / "set", *images, "train/.thumbnails/1.png", "train/a/.old/1.png")
    for name in ["train/a/._1.PNG", "train/a/notes.txt", "train/.DS_Store"]:
        (root / name).write_text("not an image")
    data = load_image_preset("image_folder", path=root, image_size=8)
    assert data.description == "set: 3 train, 1 val, 1 test; 3 classes, 3×8×8"
    assert [load_held_out_split(data, split).targets.tolist() for split in ("val", "test")] == [[2], [1]]
    assert data.train_batch(0, 1, 3, range(3)).inputs.shape == (3, 3, 8, 8)


def test_a_class_named_train_is_not_a_split(tmp_path):
    root = write_noise_images(tmp_path / "set", *(f"{name}/{n}.png" for name in ("car", "train") for n in range(10)))
    data = load_image_preset("image_folder", path=root, channels=1)
    assert data.details["classes"] == "car, train" and data.train_size + data.held_out_size("val") == 20


@pytest.mark.parametrize(
    ("extra", "overrides", "message"),
    [
        (["val/zebra/1.png"], {}, "'zebra', which the training split lacks"),
        (["test/1.png"], {}, "test has no class directories"),
        (["train/c/1.pcx"], {}, "c contains no images"),
        (["val/a/1.png", "valid/a/1.png"], {}, "Both"),
        (["val/a/1.png"], {"val_size": 1}, "val_size must be null"),
        ([], {"val_size": 1, "split_by": "content"}, "split_by=content.*val_size must be null"),
        ([], {}, "No class has two different images"),
    ],
)
def test_invalid_layouts_are_reported(tmp_path, extra, overrides, message):
    root = write_noise_images(tmp_path / "set", "train/a/1.png", "train/b/1.png", *extra)
    with pytest.raises(UserError, match=message):
        load_image_preset("image_folder", path=root, **overrides)


@pytest.mark.parametrize("file_size", [0, 100])
def test_an_unreadable_image_is_reported_before_training(tmp_path, file_size):
    root = write_noise_images(tmp_path / "set", "a/1.png", "b/broken.png")
    os.truncate(root / "b/broken.png", file_size)
    with pytest.raises(UserError, match=r"broken\.png"):
        load_image_preset("image_folder", path=root)


def test_the_fingerprint_depends_on_content_and_labels_and_is_cached(tmp_path, monkeypatch):
    def get_fingerprint(root):
        return load_image_preset("image_folder", path=root).fingerprint

    root = write_noise_images(tmp_path / "set", "a/1.bmp", "a/2.bmp", "b/3.bmp")
    first = get_fingerprint(root)
    copy = shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    assert get_fingerprint(copy) == first
    (copy / "a/2.bmp").rename(copy / "b/2.bmp")
    relabelled = get_fingerprint(copy)
    Image.new("RGB", (12, 9)).save(copy / "a/1.bmp")  # keeps the file size
    assert len({first, relabelled, get_fingerprint(copy)}) == 3
    monkeypatch.delattr("runner.data.images.directory.decode_image")
    assert get_fingerprint(root) == first


def find_source_directories(data):
    return {split: {level // 30 for level in levels} for split, levels in read_grey_levels(data).items()}


@pytest.mark.parametrize(
    ("directories", "expected"),
    [
        (["training_set", "test_set"], {"train": {0}, "val": {0}, "test": {1}}),
        (["train_images", "val", "test"], {"train": {0}, "val": {1}, "test": {2}}),
        (["train", "dev", "Testing"], {"train": {0}, "val": {1}, "test": {2}}),
        (["Train", "valid", "test", "test_hard", "train_masks"], {"train": {0}, "val": {1}, "test": {2}}),
    ],
)
def test_directory_names_identify_the_splits(tmp_path, directories, expected):
    data = load_grey_images(write_class_directories(tmp_path / "set", *directories))
    assert find_source_directories(data) == expected and data.classes == 3
    assert data.details["classes"] == "cat, dog, owl" and data.details["train"].endswith(directories[0])
    assert ("2 directory(ies) beside the splits (test_hard, train_masks)" in data.details["skipped"]) == (
        len(directories) > 3
    )


def test_the_path_keys_override_directory_names(tmp_path):
    root = write_class_directories(tmp_path / "set", "a", "b", "c")
    data = load_grey_images(root / "a", val_path=root / "b", test_path=root / "c")
    assert find_source_directories(data) == {"train": {0}, "val": {1}, "test": {2}}
    shutil.move(root / "b", root / "a" / "inside")
    assert find_source_directories(load_grey_images(root / "a", val_path=root / "a" / "inside")) == {
        "train": {0},
        "val": {1},
    }
    named = write_class_directories(tmp_path / "named", "train", "test")
    assert load_grey_images(named, named_splits=False).details["classes"] == "test, train"
    assert find_source_directories(load_grey_images(named, val_path=named / "test")) == {"train": {0}, "val": {1}}
    with pytest.raises(UserError, match=r"Check dataset\.test_path"):
        load_grey_images(named, test_path=named / "none")


def test_a_held_out_directory_without_labels_is_skipped(tmp_path):
    write_grey_image(write_class_directories(tmp_path / "contest", "train", "val") / "test_images" / "1.png", 99)
    assert "test_images" in load_grey_images(tmp_path / "contest").details["skipped"]


def test_unread_files_are_counted(tmp_path):
    root = write_class_directories(tmp_path / "set", ".")
    for name in ("cat/a.HEIC", "dog/b.heic", "loose.png"):
        write_file(root / name, "unread")
    assert (
        load_grey_images(root).details["skipped"].startswith("3 file(s)")
        and "2 .heic" in load_grey_images(root).details["skipped"]
    )
