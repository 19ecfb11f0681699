"""Images from local directories with the Hub's layout."""

import pickle
import shutil

import pytest
from PIL import Image

from runner.errors import UserError
from tests.runner.data.image_helpers import (
    encode_image,
    generate_noise,
    is_same_batch,
    load_held_out_split,
    load_image_preset,
)


@pytest.fixture
def hub_directory(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=["a", "b", "c"]))
    (tmp_path / "hub" / "data").mkdir(parents=True)
    for split, labels in [("train", [0, 1, 2] * 3), ("validation", [2, 0]), ("test", [-1])]:
        pil_images = [Image.fromarray(generate_noise(20, 24 + row, 3, seed=row)) for row in range(len(labels))]
        images = [{"bytes": encode_image(image, "JPEG"), "path": "x.JPEG"} for image in pil_images]
        images[0]["bytes"] = encode_image(pil_images[0].convert("L"), "JPEG")
        table = datasets.Dataset.from_dict({"image": images, "label": labels}, features)
        table.to_parquet(tmp_path / "hub" / "data" / f"{split}-00000-of-00001.parquet")
    return tmp_path / "hub"


@pytest.mark.slow
def test_imagenet_from_files_of_the_hubs_layout(hub_directory, tmp_path):
    data = load_image_preset("imagenet", path=hub_directory, image_size=16, val_size=3)
    assert (data.held_out_size("val"), load_held_out_split(data, "test").targets.tolist()) == (3, [2, 0])
    batch = data.train_batch(0, 1, 6, range(6))
    assert (batch.inputs.shape, batch.targets.shape, data.label_smoothing) == ((6, 3, 16, 16), (6, 3), 0.1)
    assert is_same_batch(batch, pickle.loads(pickle.dumps(data)).train_batch(0, 1, 6, range(6)))

    directory, cache = shutil.copytree(hub_directory, tmp_path / "moved"), tmp_path / "custom cache"
    moved = load_image_preset("imagenet", path=directory, image_size=16, val_size=None, cache=str(cache))
    assert list(cache.rglob("*.arrow"))
    assert moved.fingerprint == data.fingerprint
    assert is_same_batch(load_held_out_split(moved, "val"), load_held_out_split(data, "test"))
    assert moved.held_out_size("test") == 0


@pytest.mark.slow
def test_duplicates_of_held_out_images_are_removed_from_other_repositories(hub_directory):
    data = load_image_preset("imagenet", repository="someone/set", path=hub_directory, image_size=16, val_size=None)
    assert (len(data.train), data.copies_left_out) == (7, 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"image_column": "img"}, r"image_column=img.*image \(Image\), label \(ClassLabel\)"),
        ({"held_out_split": "test"}, "without labels"),
        ({"held_out_split": "train"}, "trains on"),
    ],
)
def test_invalid_columns_and_splits_are_reported(hub_directory, overrides, message):
    with pytest.raises(UserError, match=message):
        load_image_preset("imagenet", path=hub_directory, **overrides)
