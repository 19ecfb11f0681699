"""Selects the training and validation images, so that no duplicate of a held-out image is trained on."""

from collections.abc import Callable, Sequence

import numpy as np

from runner.data.images.containers import Indices, LabelledImages, Labels, select_images
from runner.data.images.digests import ImageHashes
from runner.data.listing import format_first_items
from runner.data.order import get_example_indices
from runner.data.splits import SPLITS
from runner.errors import UserError

Partition = dict[str, Indices]  # indices into the training images, for "train", and for "val" if that is held out

MAX_DEFAULT_VAL_SIZE = 5000
VAL_HASH_THRESHOLD = 2**64 // 10


def split_by_index(hashes: ImageHashes, val_size: int | None) -> Partition:
    """Hold out `val_size` images in a fixed pseudorandom order of their indices, each with all its duplicates.

    If `val_size` is None, hold out a tenth of the images, up to `MAX_DEFAULT_VAL_SIZE`.
    """
    count = len(hashes)
    if val_size is None:
        val_size = min(max(1, count // 10), MAX_DEFAULT_VAL_SIZE)
    if val_size >= count:
        raise UserError(f"dataset.val_size={val_size} leaves none of the {count} training images to train on.")
    _, groups, group_sizes = np.unique(hashes, return_inverse=True, return_counts=True)
    if len(group_sizes) == 1:
        raise UserError(f"All {count:,} training images have the same pixels, so none can be held out.")
    is_held_out, remaining = np.zeros(len(group_sizes), bool), val_size
    for group in groups[get_example_indices(seed=0, step=1, batch_size=count, rows=range(count), count=count)]:
        if not is_held_out[group] and group_sizes[group] <= remaining:
            is_held_out[group] = True
            remaining -= group_sizes[group]
        if not remaining:
            break
    if not is_held_out.any():  # every group of duplicates is larger than `val_size`
        is_held_out[group_sizes.argmin()] = True
    return {"train": np.flatnonzero(~is_held_out[groups]), "val": np.flatnonzero(is_held_out[groups])}


def split_by_content(hashes: ImageHashes, labels: Labels) -> Partition:
    """Hold out the images whose hash lies in the lowest tenth of its range.

    The held-out hashes are a prefix of the sorted hashes. It has at least one hash, and at most `MAX_DEFAULT_VAL_SIZE`
    images. Added images can only shorten it, so they move no training image into validation. The exception is the
    highest hash of each class, which always trains: it can be held out once its class has gained a higher hash.
    """
    highest_hashes = np.zeros(labels.max() + 1, np.uint64)
    np.maximum.at(highest_hashes, labels, hashes)
    candidates, counts = np.unique(hashes[~np.isin(hashes, highest_hashes)], return_counts=True)
    if not len(candidates):
        raise UserError("No class has two different images, so none can be held out. Add images or dataset.val_path.")
    is_selected = (candidates < VAL_HASH_THRESHOLD) & (counts.cumsum() <= MAX_DEFAULT_VAL_SIZE)
    is_selected[0] = True
    is_held_out = np.isin(hashes, candidates[is_selected])
    return {"train": np.flatnonzero(~is_held_out), "val": np.flatnonzero(is_held_out)}


def apply_partition(splits: dict[str, LabelledImages], partition: Partition) -> dict[str, LabelledImages]:
    """Return `splits`, in the order of `SPLITS`, with the training images divided as in `partition`."""
    train = splits["train"]
    subsets = {
        split: select_images(train, indices) for split, indices in partition.items() if len(indices) < len(train)
    }
    splits = splits | subsets
    return {split: splits[split] for split in SPLITS if split in splits}


def remove_leaked_images(
    hashes: dict[str, ImageHashes], read_labels: Callable[[], Labels], class_names: Sequence[object], name: str
) -> Indices:
    """Return the indices of the training images that have no duplicate in another split. Each class must keep one."""
    held_out = [values for split, values in hashes.items() if split != "train"]
    is_leaked = np.isin(hashes["train"], np.concatenate([np.empty(0, np.uint64), *held_out]))
    if is_leaked.all():
        raise UserError(f"Every training image of {name} is a duplicate of a validation or test image.")
    if is_leaked.any():
        labels = read_labels()
        if empty_classes := [repr(class_names[label]) for label in np.setdiff1d(labels, labels[~is_leaked]).tolist()]:
            raise UserError(
                f"Every training image of the class {format_first_items(empty_classes)} in {name} is a duplicate of a"
                " validation or test image. Remove those duplicates from the held-out split, or add training images."
            )
    return np.flatnonzero(~is_leaked)
