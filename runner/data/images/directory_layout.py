"""Finds the splits, classes and image files in a directory that has a subdirectory for each class."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from runner.data.images.containers import Labels
from runner.data.images.pixels import decode_image
from runner.data.listing import DirectoryScanner, describe_paths, format_first_items
from runner.data.splits import (
    AMBIGUOUS_SPLITS_ADVICE,
    SPLIT_BY_KEYWORD,
    SPLITS,
    check_training_names,
    infer_split,
    is_held_out_name,
)
from runner.errors import UserError

EXTENSIONS = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")


@dataclass(frozen=True)
class ImageFiles:
    # An array, because updating the reference counts of Python strings would copy their pages into every forked worker.
    paths: NDArray[np.bytes_]
    labels: Labels

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        path = self.get_path(index)
        return decode_image(Path(path), path), int(self.labels[index])

    def get_path(self, index: int) -> str:
        return os.fsdecode(self.paths[index])


def scan_layout(
    root: Path, held_out_paths: dict[str, Path], named_splits: bool, scanner: DirectoryScanner
) -> tuple[dict[str, ImageFiles], list[str], dict[str, str]]:
    """Return the splits, the class names, and the header's details: each split's origin and the skipped paths.

    `root` is `dataset.path`, and `held_out_paths` are `dataset.val_path` and `dataset.test_path`, by split.
    """
    directories = _find_split_directories(root, scanner, held_out_paths) if named_splits else {"train": root}
    directories |= held_out_paths
    class_names = [directory.name for directory in scanner.list_subdirectories(directories["train"])]
    if len(class_names) < 2:
        raise UserError(
            f"{directories['train']} needs a directory for each of two or more classes, but has {len(class_names)}."
        )
    skipped_paths = []
    if root not in directories.values():
        skipped_paths = [path for path in map(Path, scanner.list_entries(root)) if path not in directories.values()]
    splits = {
        split: _list_images(directories[split], class_names, scanner, skipped_paths)
        for split in SPLITS
        if split in directories
    }
    origins = {split: str(directories[split]) for split in splits}
    if named_splits:
        if directories["train"] == root:
            inner_splits = _split_within_classes(splits["train"], root, held_out_paths)
            splits |= inner_splits
            splits = {split: splits[split] for split in SPLITS if split in splits}
            origins |= dict.fromkeys(inner_splits, f"named inside each class of {root}")
        check_training_names(_find_held_out_names(splits, directories["train"], class_names), directories)
    details = origins | {"classes": format_first_items(class_names, 10), "skipped": _describe_skipped(skipped_paths)}
    return splits, class_names, details


def _find_split_directories(root: Path, scanner: DirectoryScanner, held_out_paths: dict[str, Path]) -> dict[str, Path]:
    """`root` contains splits if a subdirectory with a training keyword contains class directories, else classes."""
    subdirectories = scanner.list_subdirectories(root)
    candidates = {split: [path for path in subdirectories if infer_split(path.name) == split] for split in SPLITS}
    candidates["train"] = list(filter(scanner.list_subdirectories, candidates["train"]))
    if not candidates["train"]:  # a train/ without subdirectories is a class named "train"
        return {"train": root}
    directories = {}
    for split, paths in candidates.items():
        if split not in held_out_paths:
            # test/ takes precedence over test_hard/. A test_images/ without class directories has no labels.
            exact_matches = [path for path in paths if path.name.lower() in SPLIT_BY_KEYWORD]
            matches = exact_matches or list(filter(scanner.list_subdirectories, paths))
            if len(matches) > 1:
                raise UserError(f"Both {matches[0]} and {matches[1]} name the {split} split. {AMBIGUOUS_SPLITS_ADVICE}")
            if matches:
                directories[split] = matches[0]
    return directories


def _split_within_classes(files: ImageFiles, root: Path, held_out_paths: dict[str, Path]) -> dict[str, ImageFiles]:
    """Return the splits of a layout such as CLASS/train and CLASS/test, or {} if `files` have another layout.

    Every image must name a split below its class directory, and every class must have training images.
    """
    image_splits = []
    for index in range(len(files)):
        _, *parts = _split_path(files.get_path(index), root)
        split = next(filter(None, map(infer_split, parts)), None)
        if split is None or split in held_out_paths or (split == "train" and any(map(is_held_out_name, parts))):
            return {}
        image_splits.append(split)
    masks = {split: np.array(image_splits) == split for split in SPLITS if split in image_splits}
    if "train" not in masks or len(masks) == 1 or len(np.setdiff1d(files.labels, files.labels[masks["train"]])):
        return {}
    return {split: ImageFiles(files.paths[mask], files.labels[mask]) for split, mask in masks.items()}


def _find_held_out_names(splits: dict[str, ImageFiles], directory: Path, class_names: list[str]) -> Iterator[Path]:
    """Yield, for each training image, the first path below `directory` with a held-out name.

    A name such as "test tube" is exempt, in the class directory and below it, if a held-out split has that class too.
    """
    held_out_labels = {label for split in splits if split != "train" for label in splits[split].labels.tolist()}
    exempt_classes = set(filter(is_held_out_name, (class_names[label] for label in held_out_labels)))
    for index in range(len(splits["train"])):
        parts = names = _split_path(splits["train"].get_path(index), directory)
        if parts[0] in exempt_classes:
            class_pattern = r"[\W_]*".join(re.findall(r"[^\W_]+", parts[0]))
            names = [re.sub(class_pattern, "", part, flags=re.IGNORECASE) for part in parts]
        for depth, name in enumerate([*names[:-1], _drop_identifiers(names[-1])], 1):
            if is_held_out_name(name):
                yield directory.joinpath(*parts[:depth])
                break


def _drop_identifiers(file_name: str) -> str:
    """Keep only delimited words, because a random name such as hMC1J4Val1a.jpg can contain a keyword by chance."""
    return " ".join(token for token in re.split(r"[\W_]+", file_name.lower()) if token.strip("0123456789").isalpha())


def _split_path(path: str, directory: Path) -> list[str]:
    """Return the components of `path` below `directory`. String operations are many times faster than pathlib's."""
    return path.removeprefix(str(directory)).lstrip(os.sep).split(os.sep)  # noqa: PTH206


def _list_images(
    directory: Path, class_names: list[str], scanner: DirectoryScanner, skipped_paths: list[Path]
) -> ImageFiles:
    """Return one split's images, labelled by index in `class_names`. Append all other files to `skipped_paths`."""
    paths: list[bytes] = []
    labels: list[int] = []
    for entry in scanner.list_entries(directory):
        if not entry.is_dir():
            skipped_paths.append(Path(entry))
            continue
        if entry.name not in class_names:
            raise UserError(f"{entry.path} contains the class {entry.name!r}, which the training split lacks.")
        class_paths = []
        for file in scanner.walk_files(Path(entry), follow_symlinks=True):
            if file.name.lower().endswith(EXTENSIONS):
                class_paths.append(os.fsencode(file.path))
            else:
                skipped_paths.append(Path(file))
        if not class_paths:
            raise UserError(f"{entry.path} contains no images. The supported extensions are {' '.join(EXTENSIONS)}")
        paths += class_paths
        labels += [class_names.index(entry.name)] * len(class_paths)
    if not paths:
        raise UserError(
            f"{directory} has no class directories, so its images have no labels."
            " To exclude it, give the other splits' directories as dataset.path and dataset.val_path."
        )
    return ImageFiles(np.array(paths), np.array(labels))


def _describe_skipped(paths: list[Path]) -> str:
    phrases = describe_paths({"directory(ies) beside the splits": [path for path in paths if path.is_dir()]})
    if suffix_counts := Counter(path.suffix.lower() or path.name for path in paths if not path.is_dir()):
        summary = format_first_items([f"{count:,} {suffix}" for suffix, count in suffix_counts.most_common()], 5)
        phrases.append(f"{suffix_counts.total():,} file(s) of other types or outside the class directories ({summary})")
    return "; ".join(phrases)
