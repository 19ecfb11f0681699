"""Map-style data sets of (image, label)."""

from array import array
from dataclasses import dataclass
from typing import Any, Protocol, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Subset

Indices = NDArray[np.int64]
Labels = NDArray[np.int64]


class LabelledImages(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[Any, Any]: ...


@dataclass(frozen=True)
class InMemoryImages:
    """Images of one size in one tensor, so that a batch is a single indexing operation."""

    pixels: Tensor  # (count, channels, size, size), uint8 or floats from 0 to 1
    labels: Tensor  # (count,)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        return self.pixels[index], self.labels[index]


def select_images(images: LabelledImages, indices: Indices) -> LabelledImages:
    if isinstance(images, InMemoryImages):
        index_tensor = torch.from_numpy(indices)
        return InMemoryImages(images.pixels[index_tensor], images.labels[index_tensor])
    # Python's array gives `images` plain integers. A list would too, but each forked worker would copy its pages.
    return Subset(cast(Dataset[Any], images), array("q", indices))
