"""The `_target_` of dataset=image_folder: the user's images, in a directory for each class."""

import hashlib
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import PositiveInt
from tqdm import tqdm

from runner.data.augment import Augmentation, Crop
from runner.data.images.data import ImageData
from runner.data.images.digests import DatasetDigest, hash_image, load_or_compute_digest
from runner.data.images.directory_layout import ImageFiles, scan_layout
from runner.data.images.pixels import convert_image_mode, decode_image, is_high_bit_depth
from runner.data.limits import ImageSize, LabelSmoothing, Magnitude, Mean, Mixup, OperationCount, Std, WorkerCount
from runner.data.listing import DirectoryScanner
from runner.data.splits import resolve_split_paths
from runner.errors import UserError


def load_image_folder(
    *,
    path: str,
    val_path: str | None = None,
    test_path: str | None = None,
    named_splits: bool = True,
    image_size: ImageSize,
    channels: Literal[1, 3],
    val_size: PositiveInt | None,
    split_by: Literal["content", "index"] | None = None,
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
    output: str | None = None,
) -> ImageData:
    """conf/dataset/image_folder.yaml describes the arguments. `output`, the runs' directory, is not read as data."""
    held_out_paths = resolve_split_paths(path, val_path, test_path)
    root = held_out_paths.pop("train")
    if split_by == "content" and val_size is not None:
        raise UserError("dataset.split_by=content holds out about a tenth, so dataset.val_size must be null.")
    scanner = DirectoryScanner(output, cache, excluded_paths=held_out_paths.values())
    splits, class_names, details = scan_layout(root, held_out_paths, named_splits, scanner)
    if "val" in splits and val_size is not None:
        raise UserError(f"The validation set is given ({details['val']}), so dataset.val_size must be null.")
    paths = (files.get_path(index) for files in splits.values() for index in range(len(files)))
    settings = repr((list(splits), class_names, channels))
    fingerprint, image_hashes = load_or_compute_digest(partial(_hash_files, splits, channels), paths, settings, cache)
    data = ImageData(
        splits["train"],
        splits.get("val"),
        splits.get("test"),
        classes=len(class_names),
        channels=channels,
        image_size=image_size,
        name=root.name,
        val_size=val_size,
        mean=mean or [0.5],
        std=std or [0.5],
        augmentation=Augmentation(crop, flip, randaugment_ops, randaugment_magnitude, mixup),
        label_smoothing=label_smoothing,
        workers=workers,
        fingerprint=fingerprint,
        copy_keys=image_hashes,
        train_labels=splits["train"].labels,
        class_names=class_names,
        by_content=val_size is None and split_by != "index",
    )
    data.details = {"train": "", "val": "held out of the training images"} | details
    return data


def _hash_files(splits: dict[str, ImageFiles], channels: int) -> DatasetDigest:
    """Hash and decode every image, so that a damaged file is reported before training starts."""
    max_pixel_by_path: dict[str, int] = {}  # of the 16- and 32-bit images

    def hash_file(files: ImageFiles, index: int) -> tuple[bytes, int]:
        """Return the hash of the label and the file's content, and the hash of the decoded pixels."""
        path = files.get_path(index)
        try:
            content = Path(path).read_bytes()
        except OSError as error:
            raise UserError(f"Cannot read the image {path}: {error.strerror}.") from error
        image = decode_image(content, path)
        if is_high_bit_depth(image):
            max_pixel_by_path[path] = int(np.asarray(image).max())
        image_hash = hash_image(convert_image_mode(image, channels).tobytes(), image.size)
        return hashlib.sha256(b"%d " % files.labels[index] + content).digest(), image_hash

    hasher, image_hashes = hashlib.sha256(), {}
    with ThreadPool() as pool:  # Pillow and hashlib release the GIL
        for split, files in splits.items():
            hasher.update(split.encode())
            image_hashes[split] = np.empty(len(files), np.uint64)
            results = pool.imap(partial(hash_file, files), range(len(files)), chunksize=32)
            progress_bar = tqdm(results, f"Checking {split} images", len(files), unit="image", delay=2, disable=None)
            for index, (file_hash, image_hash) in enumerate(progress_bar):
                hasher.update(file_hash)
                image_hashes[split][index] = image_hash
    max_pixel = max(max_pixel_by_path.values(), default=0)
    if 0 < max_pixel < 256:
        raise UserError(
            f"{min(max_pixel_by_path)} and all other 16- or 32-bit images have pixels from 0 to {max_pixel} at most,"
            " and would be black, since such pixels are read from 0 to 65535. Save them with 8 bits."
        )
    return DatasetDigest(hasher.hexdigest(), image_hashes)
