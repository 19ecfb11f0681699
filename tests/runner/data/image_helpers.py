"""Image data for the tests, from the presets, from noise or from uniform grey images."""

import gzip
import io
import struct
from functools import cache
from pathlib import Path

import numpy as np
import torch
from hydra import compose, initialize_config_dir
from hydra.utils import get_method
from omegaconf import OmegaConf
from PIL import Image
from pydantic import validate_call

from tests.conftest import ROOT


@cache
def read_image_preset(name):
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        return OmegaConf.to_container(compose(overrides=["+model=vit_tiny", f"+dataset={name}"]).dataset, resolve=True)


def load_image_preset(name, **overrides):
    keywords = read_image_preset(name) | {
        key: str(value) if isinstance(value, Path) else value for key, value in overrides.items()
    }
    return validate_call(get_method(keywords.pop("_target_")))(**keywords)


def generate_noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def load_held_out_split(data, split):
    return data.held_out_batch(split, range(data.held_out_size(split)))


def is_same_batch(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def write_fashion_mnist(directory, suffix=".gz", shift=0):
    directory.mkdir(parents=True, exist_ok=True)
    for split, count in [("train", 30), ("t10k", 7)]:
        labels = (np.arange(count, dtype=np.uint8) + shift) % 10
        for kind, values in [("images-idx3", generate_noise(count, 28, 28, seed=count)), ("labels-idx1", labels)]:
            content = struct.pack(f">{1 + values.ndim}I", 0x800 + values.ndim, *values.shape) + values.tobytes()
            (directory / f"{split}-{kind}-ubyte{suffix}").write_bytes(gzip.compress(content) if suffix else content)
    return directory


def encode_image(image, image_format, **options):
    file = io.BytesIO()
    image.save(file, image_format, **options)
    return file.getvalue()


CLASSES = ("cat", "dog", "owl")


def write_grey_image(path, level):
    """The uniform grey `level` identifies the image in a batch."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", (4, 4), level).save(path)


def write_class_directories(root, *directories):
    """Directory n has the 12 grey levels from 30·n, four in each class."""
    for directory_index, directory in enumerate(directories):
        for index in range(12):
            write_grey_image(root / directory / CLASSES[index % 3] / f"{index}.png", 30 * directory_index + index)
    return root


def load_grey_images(root, **overrides):
    return load_image_preset("image_folder", path=root, image_size=4, channels=1, **overrides)


def read_grey_levels(data):
    """Return the sorted grey levels of a training epoch and of each held-out split."""
    batches = {"train": data.train_batch(0, 1, len(data.train), range(len(data.train)))}
    batches |= {split: load_held_out_split(data, split) for split in data.held_out}
    return {
        split: sorted((batch.inputs[:, 0, 0, 0] * 127.5 + 127.5).round().int().tolist())
        for split, batch in batches.items()
    }
