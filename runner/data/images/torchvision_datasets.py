"""Fashion-MNIST, CIFAR-10 and CIFAR-100, held in memory."""

__lazy_modules__ = ["torchvision"]

import gzip
import socket
import struct
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import PositiveInt
from torch import Tensor
from torchvision import datasets

from runner.data.augment import Augmentation, Crop
from runner.data.images.containers import InMemoryImages
from runner.data.images.data import ImageData
from runner.data.limits import ImageSize, LabelSmoothing, Magnitude, Mean, Mixup, OperationCount, Std, WorkerCount
from runner.errors import UserError
from runner.system.files import get_cache_directory
from runner.system.locks import lock_file

DatasetName = Literal["FashionMNIST", "CIFAR10", "CIFAR100"]  # class names in torchvision.datasets

FASHION_CLASS_NAMES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
MEAN = {"FashionMNIST": (0.286,), "CIFAR10": (0.491, 0.482, 0.447), "CIFAR100": (0.507, 0.487, 0.441)}
STD = {"FashionMNIST": (0.353,), "CIFAR10": (0.247, 0.243, 0.262), "CIFAR100": (0.267, 0.256, 0.276)}
FASHION_FILES = [f"{split}-{part}-ubyte" for split in ("train", "t10k") for part in ("images-idx3", "labels-idx1")]
TIMEOUT_SECONDS = 15


def load_torchvision_images(
    *,
    source: DatasetName,
    path: str | None,
    val_size: PositiveInt,
    crop: Crop,
    flip: bool,
    randaugment_ops: OperationCount,
    randaugment_magnitude: Magnitude,
    mixup: Mixup,
    label_smoothing: LabelSmoothing,
    workers: WorkerCount | None,
    cache: str | None,
    image_size: ImageSize | None = None,
    channels: Literal[1, 3] | None = None,
    mean: Mean = None,
    std: Std = None,
) -> ImageData:
    """conf/dataset/cifar10.yaml and conf/dataset/shared/images.yaml describe the arguments."""
    root = _download_dataset(source, get_cache_directory(cache)) if path is None else Path(path).expanduser()
    if not root.is_dir():
        raise UserError(f"dataset.path={path} is not a directory.")
    (train, test), class_names = _read_fashion_mnist(root) if source == "FashionMNIST" else _read_cifar(source, root)
    if channels == 1 and source != "FashionMNIST":
        raise UserError(f"{source} is in colour, so dataset.channels must be 3.")
    if channels == 3:  # repeats the channel of a greyscale image
        train, test = (InMemoryImages(split.pixels.expand(-1, 3, -1, -1), split.labels) for split in (train, test))
    return ImageData(
        train,
        test=test,
        classes=len(class_names),
        channels=train.pixels.shape[1],
        image_size=image_size or train.pixels.shape[2],
        name=source,
        val_size=val_size,
        mean=mean or MEAN[source],
        std=std or STD[source],
        augmentation=Augmentation(crop, flip, randaugment_ops, randaugment_magnitude, mixup),
        label_smoothing=label_smoothing,
        workers=workers,
        keep_copies=True,  # keeps the published splits
        class_names=class_names,
    )


def _download_dataset(source: DatasetName, root: Path) -> Path:
    fashion_directory = root / "FashionMNIST" / "raw"
    with lock_file(root / f"{source}.lock"):  # one rank downloads while the others wait
        if source == "FashionMNIST" and all((fashion_directory / name).exists() for name in FASHION_FILES):
            return root  # avoids importing torchvision, which takes seconds

        dataset_class = getattr(datasets, source)
        previous_timeout = socket.getdefaulttimeout()
        socket.setdefaulttimeout(TIMEOUT_SECONDS)  # torchvision sets no timeout
        try:
            dataset_class(root, download=True)
        except (OSError, RuntimeError, HTTPException) as error:
            if source == "FashionMNIST":
                advice = f"Put {', '.join(f'{name}.gz' for name in FASHION_FILES)} in {fashion_directory}"
            else:
                advice = f"Put {dataset_class.url} in {root}"
            raise UserError(
                f"Cannot download {source}: {' '.join(str(error).split())}\n{advice}, or set dataset.path to a copy."
            ) from error
        finally:
            socket.setdefaulttimeout(previous_timeout)
    return root


def _read_fashion_mnist(root: Path) -> tuple[list[InMemoryImages], list[str]]:
    """Return the splits and the class names. torchvision's reader needs one fixed layout, and writes into `root`."""
    files = [_find_idx_file(root, name) for name in FASHION_FILES]
    splits = []
    for image_file, label_file in (files[:2], files[2:]):
        pixels, labels = _read_idx(image_file, dimensions=3), _read_idx(label_file, dimensions=1)
        if len(pixels) != len(labels):
            raise UserError(f"{image_file} has {len(pixels)} images, but {label_file} has {len(labels)} labels.")
        splits.append(InMemoryImages(pixels[:, None], labels.long()))
    return splits, FASHION_CLASS_NAMES.split(",")


def _find_idx_file(root: Path, name: str) -> Path:
    for directory in (root, root / "raw", root / "FashionMNIST" / "raw"):
        for file in (directory / name, directory / f"{name}.gz"):
            if file.is_file():
                return file
    raise UserError(f"Neither {root} nor its FashionMNIST/raw contains {name} or {name}.gz. Check dataset.path.")


def _read_idx(file: Path, dimensions: int) -> Tensor:
    """An IDX file has a 4-byte type code, a big-endian uint32 length for each dimension, and then the values."""
    try:
        content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
        shape = struct.unpack_from(f">{dimensions}I", content, offset=4)
        return torch.tensor(np.frombuffer(content, np.uint8, offset=4 + 4 * dimensions).reshape(shape))
    except (OSError, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"Cannot read {file}: {error}. Replace it with a complete copy.") from error


def _read_cifar(source: DatasetName, root: Path) -> tuple[list[InMemoryImages], list[str]]:
    dataset_class = getattr(datasets, source)
    if root.name == dataset_class.base_folder:
        root = root.parent
    try:
        splits = [dataset_class(root, train=train) for train in (True, False)]  # verifies checksums, then unpickles
    except (OSError, RuntimeError) as error:
        directory, archive = root / dataset_class.base_folder, dataset_class.filename
        raise UserError(f"{directory} is missing, incomplete or damaged. Extract {archive} in {root}.") from error
    images = [
        InMemoryImages(torch.from_numpy(split.data).permute(0, 3, 1, 2), torch.tensor(split.targets))
        for split in splits
    ]
    return images, splits[0].classes
