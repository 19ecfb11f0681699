"""Batches of labelled images, from any map-style data sets of (image, label)."""

import os
from collections.abc import Generator, Iterable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from runner.data.augment import Augmentation, Transform
from runner.data.base import Batch, Data, Split
from runner.data.images.containers import InMemoryImages, LabelledImages, Labels
from runner.data.images.digests import ImageHashes, compute_pixel_digest, hash_chunks
from runner.data.images.pixels import check_float_range, to_pixel_tensor
from runner.data.images.splits import Partition, apply_partition, remove_leaked_images, split_by_content, split_by_index
from runner.data.loader import prefetch_batches
from runner.data.order import generate_example_seeds, get_example_indices, sample_mixup_weight
from runner.data.splits import SPLITS
from runner.errors import UserError
from runner.system.process import count_available_cores
from runner.system.seeds import use_seed

MAX_DEFAULT_WORKERS = 32  # each worker holds up to two batches in memory
MAX_CACHED_VALUES = 2**31  # a validation split with up to this many pixel values is decoded only once


class BatchKey(NamedTuple):
    """The arguments of `train_batch`. `rows` is stored as two integers, because pinning converts a range to a list."""

    seed: int
    step: int
    batch_size: int
    row_start: int
    row_stop: int


class RawBatch(NamedTuple):
    """A batch before normalisation and mixup, which run on the device. In uint8 it is a quarter of the size."""

    key: BatchKey
    pixels: Tensor  # (images, channels, height, width)
    labels: Tensor  # (images,)
    mixup_pairs: Tensor | None = None  # (2, rows): the indices of the two images that are mixed into each row
    mixup_weight: float = 1.0  # of the first image of a pair


class ImageData(Data):
    """For example `ImageData(train, classes=10, channels=3, image_size=32)`.

    An image is a PIL image, a (height, width, channels) array or a (channels, height, width) tensor, of any size,
    in uint8 or in floats from 0 to 1. A label is an integer from 0. Without `val`, `val_size` images of `train` are
    held out. Without a `fingerprint` of the content, every image is read once, to compute it and to find exact
    duplicates. With one, duplicates are found only from `copy_keys`, the images' hashes by split. No duplicate of a
    held-out image is trained on, unless `keep_copies` is set or `val` is `train` itself.

    `train_labels` avoids reading the labels from `train`, and a pretrained head is matched to `class_names`.
    `by_content` selects the validation images with `split_by_content` instead of `split_by_index`.

    Every batch reaches the trainer through `train_batch` or `held_out_batch`, called in the training process, so a
    subclass can override them. Workers only prefetch the images that those methods return.
    """

    kind = "image"

    def __init__(
        self,
        train: LabelledImages,
        val: LabelledImages | None = None,
        test: LabelledImages | None = None,
        *,
        classes: int,
        channels: int,
        image_size: int,
        name: str = "images",
        val_size: int | None = None,
        mean: Sequence[float] = (0.5,),
        std: Sequence[float] = (0.5,),
        augmentation: Augmentation | None = None,
        label_smoothing: float = 0.0,
        workers: int | None = None,
        fingerprint: str | None = None,
        copy_keys: dict[str, ImageHashes] | None = None,
        keep_copies: bool = False,
        train_labels: Labels | None = None,
        class_names: Sequence[str] | None = None,
        by_content: bool = False,
    ) -> None:
        self.name, self.classes, self.channels, self.image_size = name, classes, channels, image_size
        self._train_labels, self._class_names = train_labels, class_names or range(classes)
        splits = {split: images for split, images in zip(SPLITS, (train, val, test), strict=True) if images is not None}
        if not len(train) or not len(splits.get("val", train)):
            raise UserError(f"The training split or the validation split of {name} is empty.")
        for images in splits.values():
            if isinstance(images, InMemoryImages) and len(images):  # its batches bypass `_read_example`
                check_float_range(images.pixels)
        splits = self._build_splits(splits, val_size, fingerprint, copy_keys, keep_copies or val is train, by_content)
        self.train = splits.pop("train")
        self.held_out, self.train_size = splits, len(self.train)

        if not {len(mean), len(std)} <= {1, channels}:
            raise UserError(f"dataset.mean and dataset.std need one value, or one for each of {channels} channel(s).")
        self.mean, self.std = torch.tensor(mean).view(-1, 1, 1), torch.tensor(std).view(-1, 1, 1)
        self.augmentation = augmentation or Augmentation()
        self.label_smoothing = label_smoothing
        self._prefetched_batches: dict[BatchKey, Batch] = {}
        self._decoded_batches: dict[tuple[Split, range], Batch] = {}
        self._is_train_indexable = self._is_indexable(self.train) and not self.augmentation.has_per_image_transform
        if workers is None:
            workers = 0 if self._is_train_indexable else _choose_worker_count()
        self.workers = workers

        self.model_arguments = {"classes": classes, "channels": channels, "image_size": image_size}
        if class_names:
            self.model_arguments["class_names"] = list(class_names)
        sizes = ", ".join(f"{len(images):,} {split}" for split, images in self.held_out.items())
        self.description = (
            f"{name}: {self.train_size:,} train, {sizes}; {classes} classes, {channels}×{image_size}×{image_size}"
        )

    def _build_splits(
        self,
        source_splits: dict[str, LabelledImages],
        val_size: int | None,
        fingerprint: str | None,
        hashes: dict[str, ImageHashes] | None,
        keep_duplicates: bool,
        by_content: bool,
    ) -> dict[str, LabelledImages]:
        """Return the final splits, and set `fingerprint` and `copies_left_out`.

        The default partition is by index and ignores duplicates. Any other partition is hashed into the fingerprint.
        """
        train_count = len(source_splits["train"])
        default_partition: Partition = {"train": np.arange(train_count)}
        if "val" not in source_splits:
            default_partition = split_by_index(np.arange(train_count, dtype=np.uint64), val_size)
        default_splits = apply_partition(source_splits, default_partition)
        if fingerprint is None:
            fingerprint, hashes = compute_pixel_digest(default_splits, self._read_example)
            source_order = np.argsort(np.concatenate(list(default_partition.values())))
            hashes["train"] = np.concatenate([hashes.pop(split) for split in default_partition])[source_order]
        self.fingerprint = fingerprint
        if keep_duplicates or hashes is None:
            return default_splits

        partition = self._partition_by_hash(source_splits, hashes, val_size, by_content)
        if all(np.array_equal(partition[split], default_partition[split]) for split in partition):
            return default_splits
        partition_hashes = [hash_chunks([indices.tobytes()]) for indices in partition.values()]
        self.fingerprint = hash_chunks([fingerprint.encode(), *partition_hashes]).decode()
        self.copies_left_out = train_count - sum(map(len, partition.values()))
        return apply_partition(source_splits, partition)

    def _partition_by_hash(
        self, splits: dict[str, LabelledImages], hashes: dict[str, ImageHashes], val_size: int | None, by_content: bool
    ) -> Partition:
        """Remove the duplicates of held-out images, and select a validation split if `splits` has none."""
        read_labels = partial(self._read_labels, splits["train"])
        remaining = remove_leaked_images(hashes, read_labels, self._class_names, self.name)
        if "val" in splits:
            return {"train": remaining}
        if by_content:
            partition = split_by_content(hashes["train"][remaining], read_labels()[remaining])
        else:
            partition = split_by_index(hashes["train"][remaining], val_size)
        return {split: remaining[indices] for split, indices in partition.items()}

    def _read_labels(self, train: LabelledImages) -> Labels:
        if self._train_labels is None:
            self._train_labels = np.array([int(train[index][1]) for index in range(len(train))])
        return self._train_labels

    def train_batch(self, seed: int, step: int, batch_size: int, rows: range) -> Batch:
        if prefetched := self._prefetched_batches.pop(BatchKey(seed, step, batch_size, rows.start, rows.stop), None):
            return prefetched
        return self._normalise_and_mix(self.load_raw_batch(seed, step, batch_size, rows), torch.device("cpu"))

    def load_raw_batch(self, seed: int, step: int, batch_size: int, rows: range) -> RawBatch:
        key, row_indices = BatchKey(seed, step, batch_size, rows.start, rows.stop), np.asarray(rows)
        if not self.augmentation.mixup:
            return RawBatch(key, *self._load_training_rows(seed, step, batch_size, row_indices))
        # As in torchvision's MixUp, a step has one weight, and each row is mixed with the previous row. That row is in
        # the global batch, so a rank loads one image more than it returns.
        loaded_rows, pairs = np.unique(np.stack([row_indices, (row_indices - 1) % batch_size]), return_inverse=True)
        pixels, labels = self._load_training_rows(seed, step, batch_size, loaded_rows)
        weight = sample_mixup_weight(seed, step, self.augmentation.mixup)
        return RawBatch(key, pixels, labels, torch.from_numpy(pairs), weight)

    def postprocess_batch(self, batch: RawBatch, device: torch.device) -> Batch:
        key = batch.key
        self._prefetched_batches = {key: self._normalise_and_mix(batch, device)}
        return self.train_batch(key.seed, key.step, key.batch_size, range(key.row_start, key.row_stop))

    def held_out_size(self, split: Split) -> int:
        return len(self.held_out.get(split, ()))

    def held_out_batch(self, split: Split, rows: range) -> Batch:
        images = self.held_out[split]
        if self._is_indexable(images):
            batch = _index_images(images, np.asarray(rows))
        else:
            cached_batch = self._decoded_batches.pop((split, rows), None)
            batch = cached_batch or self._decode_held_out(split, rows)
            if split == "val" and len(images) * self.channels * self.image_size**2 <= MAX_CACHED_VALUES:
                self._decoded_batches[split, rows] = batch
        return Batch(self._normalise_pixels(batch.inputs), batch.targets)

    def iterate_held_out_batches(self, split: Split, row_ranges: list[range]) -> Generator[Batch]:
        uncached: dict[range, None] = {}  # an ordered set
        if row_ranges and not self._is_indexable(self.held_out[split]):
            uncached = dict.fromkeys(rows for rows in row_ranges if (split, rows) not in self._decoded_batches)
        with prefetch_batches(partial(self._decode_held_out, split), list(uncached), self.workers) as batches:
            for rows in row_ranges:
                if rows in uncached:  # cloned out of shared memory, where each tensor holds a file descriptor
                    self._decoded_batches[split, rows] = Batch(*map(Tensor.clone, next(batches)))
                yield self.held_out_batch(split, rows)

    def _is_indexable(self, images: LabelledImages) -> bool:
        """Return True if `images` is one tensor that already has the shape of a batch."""
        shape = (self.channels, self.image_size, self.image_size)
        return isinstance(images, InMemoryImages) and images.pixels.shape[1:] == shape

    def _load_training_rows(self, seed: int, step: int, batch_size: int, rows: np.ndarray) -> Batch:
        indices = get_example_indices(seed, step, batch_size, range(batch_size), len(self.train))[rows]
        if self._is_train_indexable:
            return _index_images(self.train, indices)
        seeds = generate_example_seeds(seed, step, batch_size)[rows]
        transform = self.augmentation.build_training_transform(self.image_size)
        return self._load_images(self.train, indices, seeds, transform)

    def _decode_held_out(self, split: Split, rows: range) -> Batch:
        transform = self.augmentation.build_held_out_transform(self.image_size)
        return self._load_images(self.held_out[split], rows, seeds=rows, transform=transform)

    def _load_images(
        self, images: LabelledImages, indices: Iterable[int], seeds: Iterable[int], transform: Transform
    ) -> Batch:
        pixels, labels = [], []
        for index, seed in zip(indices, seeds, strict=True):
            with use_seed(int(seed)):
                image, label = self._read_example(images, int(index))
                pixels.append(transform(image))
            labels.append(label)
        return Batch(torch.stack(pixels), torch.tensor(labels))

    def _read_example(self, images: LabelledImages, index: int) -> tuple[Tensor, int]:
        """Return the validated pixels and label of `images[index]`."""
        image, label = images[index]
        if isinstance(label, str) or label != int(label) or not 0 <= label < self.classes:
            raise UserError(f"{self.name} has the label {label!r}, but its classes are 0 to {self.classes - 1}.")
        return to_pixel_tensor(image, self.channels), int(label)

    def _normalise_and_mix(self, batch: RawBatch, device: torch.device) -> Batch:
        inputs = self._normalise_pixels(batch.pixels.to(device, non_blocking=True))
        if batch.mixup_pairs is None:
            return Batch(inputs, batch.labels)
        targets = F.one_hot(batch.labels, self.classes).float()
        return Batch(*(_mix_pairs(values, batch.mixup_pairs, batch.mixup_weight) for values in (inputs, targets)))

    def _normalise_pixels(self, pixels: Tensor) -> Tensor:
        white_level = 255 if pixels.dtype == torch.uint8 else 1
        mean, std = (values.to(pixels.device, non_blocking=True) for values in (self.mean, self.std))
        return pixels.to(torch.float32, copy=True).div_(white_level).sub_(mean).div_(std)


def _mix_pairs(values: Tensor, pairs: Tensor, weight: float) -> Tensor:
    first, second = (values.index_select(0, indices) for indices in pairs.to(values.device, non_blocking=True))
    return first.mul_(weight).add_(second.mul_(1 - weight))


def _index_images(images: LabelledImages, indices: np.ndarray) -> Batch:
    assert isinstance(images, InMemoryImages)
    index_tensor = torch.from_numpy(indices)
    return Batch(images.pixels.index_select(0, index_tensor), images.labels[index_tensor].long())


def _choose_worker_count() -> int:
    """Use all but one of this rank's cores if the machine has a GPU, and half of them if the CPU also trains."""
    core_count = count_available_cores() // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return min(MAX_DEFAULT_WORKERS, max(0, core_count - 1) if torch.cuda.device_count() else core_count // 2)
