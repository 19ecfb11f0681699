"""ImageNet, or any set of labelled images, from the Hugging Face Hub or a local directory of the same layout."""

import hashlib
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from pydantic import PositiveInt
from tqdm import tqdm

from runner.data.augment import Augmentation, Crop
from runner.data.hub import BENCHMARK_REPOSITORIES, load_split
from runner.data.images.data import ImageData
from runner.data.images.digests import DatasetDigest, hash_image, load_or_compute_digest
from runner.data.images.pixels import decode_image
from runner.data.limits import ImageSize, LabelSmoothing, Magnitude, Mean, Mixup, OperationCount, Std, WorkerCount
from runner.errors import UserError

IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class HubImages:
    name: str
    dataset: Any  # a `datasets.Dataset` of the image column in Arrow format, which leaves the images encoded
    labels: np.ndarray
    class_names: list[str]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return decode_image(self.read_encoded(index), f"in row {index} of {self.name}"), int(self.labels[index])

    def read_encoded(self, index: int) -> bytes:
        cell = self.dataset[index].column(0)[0].as_py()
        if not cell or not cell["bytes"]:
            raise UserError(f"Row {index} of {self.name} contains no image. For image files, use dataset=image_folder.")
        return cell["bytes"]


def load_hub_images(
    *,
    repository: str,
    path: str | None,
    config: str | None,
    revision: str | None,
    image_column: str,
    label_column: str,
    held_out_split: str,
    image_size: ImageSize,
    val_size: PositiveInt | None,
    crop: Crop,
    flip: bool,
    randaugment_ops: OperationCount,
    randaugment_magnitude: Magnitude,
    mixup: Mixup,
    label_smoothing: LabelSmoothing,
    workers: WorkerCount | None,
    cache: str | None,
    mean: Mean = None,
    std: Std = None,
) -> ImageData:
    """conf/dataset/imagenet.yaml describes the arguments."""
    if path is not None and not Path(path).expanduser().is_dir():
        raise UserError(f"dataset.path={path} is not a directory.")
    if held_out_split == "train":
        raise UserError("dataset.held_out_split=train would score the model on images that it trains on.")
    name = repository if path is None else path
    load_hub_split = partial(load_split, name, config, revision=revision, cache=cache)
    train, held_out = (
        _wrap_split(load_hub_split(split), f"{name} ({split})", image_column, label_column)
        for split in ("train", held_out_split)
    )
    if held_out.class_names != train.class_names:
        raise UserError(f"{held_out.name} and {train.name} name or number their classes differently.")
    files = [file["filename"] for images in (train, held_out) for file in images.dataset.cache_files]
    settings = repr((name, held_out_split, image_column, label_column))
    fingerprint, image_hashes = load_or_compute_digest(
        lambda: _hash_encoded_images(train, held_out), files, settings, cache
    )
    return ImageData(
        train,
        val=held_out if val_size is None else None,
        test=None if val_size is None else held_out,
        classes=len(train.class_names),
        channels=3,
        image_size=image_size,
        name=repository,
        train_labels=train.labels,
        # ImageNet's class order is fixed, but the spelling of its class names varies between models.
        class_names=None if repository in BENCHMARK_REPOSITORIES else train.class_names,
        val_size=val_size,
        mean=mean or IMAGENET_MEAN,
        std=std or IMAGENET_STD,
        augmentation=Augmentation(crop, flip, randaugment_ops, randaugment_magnitude, mixup),
        label_smoothing=label_smoothing,
        workers=workers,
        fingerprint=fingerprint,
        copy_keys={"train": image_hashes["train"], "val" if val_size is None else "test": image_hashes["held_out"]},
        keep_copies=repository in BENCHMARK_REPOSITORIES,
    )


def _wrap_split(split: Any, name: str, image_column: str, label_column: str) -> HubImages:
    """Validate the columns and labels of `split`, a `datasets.Dataset`."""
    for key, column, feature in (("image_column", image_column, "Image"), ("label_column", label_column, "ClassLabel")):
        if type(split.features.get(column)).__name__ != feature:
            columns = ", ".join(f"{field} ({type(value).__name__})" for field, value in split.features.items())
            raise UserError(f"dataset.{key}={column} names no {feature} column of {name}, which has: {columns}.")
    split = split.with_format("arrow")
    labels = split.select_columns(label_column)[:].column(0).fill_null(-1).to_numpy()
    if (labels < 0).any():
        raise UserError(f"{name} has images without labels, first in row {np.argmax(labels < 0)}.")
    return HubImages(name, split.select_columns(image_column), labels, split.features[label_column].names)


def _hash_encoded_images(train: HubImages, held_out: HubImages) -> DatasetDigest:
    """Hash the images without decoding them, which would take hours for ImageNet."""
    hasher, image_hashes = hashlib.sha256(), {}
    for split, images in {"train": train, "held_out": held_out}.items():
        hasher.update(images.labels.tobytes())
        image_hashes[split] = np.empty(len(images), np.uint64)
        for index in tqdm(range(len(images)), f"Fingerprinting {images.name}", unit="image", delay=2, disable=None):
            hasher.update(encoded := images.read_encoded(index))
            image_hashes[split][index] = hash_image(encoded, ())
    return DatasetDigest(hasher.hexdigest(), image_hashes)
