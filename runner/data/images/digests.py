"""The fingerprint of an image data set and the hashes of its images, which identify duplicates; and their cache."""

import hashlib
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64_intdigest

from runner.data.images.containers import InMemoryImages, LabelledImages
from runner.errors import UserError
from runner.system.files import atomic_write, get_cache_directory
from runner.system.locks import lock_file
from runner.system.seeds import use_seed

ImageHashes = NDArray[np.uint64]  # one for each image; duplicates have equal hashes


class DatasetDigest(NamedTuple):
    fingerprint: str
    image_hashes: dict[str, ImageHashes]  # by split


def hash_image(pixels: bytes, shape: tuple[int, ...]) -> int:
    return xxh3_64_intdigest(pixels, seed=xxh3_64_intdigest(repr(shape).encode()))


def hash_chunks(chunks: Iterable[bytes]) -> bytes:
    """Return the SHA-256 of the concatenated `chunks`, as hexadecimal digits."""
    hasher = hashlib.sha256()
    for chunk in chunks:
        hasher.update(chunk)
    return hasher.hexdigest().encode()


def compute_pixel_digest(
    splits: dict[str, LabelledImages], read_example: Callable[[LabelledImages, int], tuple[Tensor, int]]
) -> DatasetDigest:
    """Hash every pixel and label of `splits`. `read_example` validates the examples that it returns."""
    hasher, image_hashes = hashlib.sha256(), {}
    for split, images in splits.items():
        hasher.update(f"{len(images)} images".encode())
        if isinstance(images, InMemoryImages):
            for extreme_index in (images.labels.argmin(), images.labels.argmax()):
                read_example(images, int(extreme_index))  # validates the shape and the range of the labels
            stacked = images.pixels.contiguous().numpy()
            hasher.update(stacked.data)
            hasher.update(images.labels.contiguous().numpy().data)
            image_hashes[split] = np.array([hash_image(image.tobytes(), image.shape) for image in stacked], np.uint64)
            continue
        image_hashes[split] = np.empty(len(images), np.uint64)
        for index in range(len(images)):
            with use_seed(index):
                image, label = read_example(images, index)
            pixels, shape = image.numpy().tobytes(), tuple(image.shape)
            hasher.update(f"{label} {shape}".encode() + pixels)
            image_hashes[split][index] = hash_image(pixels, shape)
    return DatasetDigest(hasher.hexdigest(), image_hashes)


def load_or_compute_digest(
    compute: Callable[[], DatasetDigest], files: Iterable[str], settings: str, cache: str | None
) -> DatasetDigest:
    """Return the cached result of `compute`, which runs again only if `settings` or a file's metadata has changed."""
    cache_key = hash_chunks([settings.encode(), hash_chunks(map(_read_file_metadata, files))]).decode()
    path = get_cache_directory(cache) / "images" / f"{cache_key[:32]}.npz"
    path.parent.mkdir(exist_ok=True)
    with lock_file(path.with_suffix(".lock")):  # one rank computes while the others wait
        if not path.exists():
            fingerprint, image_hashes = compute()
            with atomic_write(path) as temp_path, temp_path.open("wb") as file:
                np.savez(file, allow_pickle=False, fingerprint=fingerprint, **image_hashes)
    try:
        with np.load(path) as arrays:
            image_hashes = {split: arrays[split] for split in arrays if split != "fingerprint"}
            return DatasetDigest(str(arrays["fingerprint"]), image_hashes)
    except (ValueError, EOFError, BadZipFile) as error:
        raise UserError(f"The cache file {path} is damaged. Delete it.") from error


def _read_file_metadata(file: str) -> bytes:
    try:
        stat = os.stat(file)  # noqa: PTH116 (constructing a Path would take longer than the call)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    # ctime detects a replacement that keeps the size and the mtime.
    return repr((file, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode()
