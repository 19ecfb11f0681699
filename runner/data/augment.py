"""Image augmentation settings and their transforms. torchvision is imported only when a transform is built."""

__lazy_modules__ = ["torchvision.transforms"]

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torchvision.transforms import v2

Crop = Literal["none", "pad", "resized", "inception"]
Transform = Callable[[Tensor], Tensor]  # (channels, any height, any width) -> (channels, size, size)

MIN_CROP_AREAS = {"resized": 0.08, "inception": 0.05}  # of a random resized crop, as a fraction of the image's area
CENTRE_CROP_FRACTION = 0.875  # of the shorter side, for held-out images under those crops: 224 of 256


@dataclass(frozen=True)
class Augmentation:
    crop: Crop = "none"  # pad: shift by up to an eighth of the side; for the others, see MIN_CROP_AREAS
    flip: bool = False
    randaugment_ops: int = 0
    randaugment_magnitude: int = 9
    mixup: float = 0.0  # α of Beta(α, α); `ImageData` applies it to a batch, after the per-image transform

    @property
    def has_per_image_transform(self) -> bool:
        return self.crop != "none" or self.flip or self.randaugment_ops > 0

    def build_training_transform(self, size: int) -> Transform:
        """The transform draws from torch's global generator."""
        min_area = MIN_CROP_AREAS.get(self.crop)
        transforms = [v2.RandomResizedCrop(size, (min_area, 1.0)) if min_area else self.build_held_out_transform(size)]
        if self.crop == "pad":
            transforms.append(v2.RandomCrop(size, padding=max(1, size // 8)))
        if self.flip:
            transforms.append(v2.RandomHorizontalFlip())
        if self.randaugment_ops:
            randaugment = v2.RandAugment(self.randaugment_ops, self.randaugment_magnitude)
            transforms.append(partial(_apply_with_pillow, randaugment))
        return v2.Compose(transforms)

    def build_held_out_transform(self, size: int) -> Transform:
        shorter_side = round(size / CENTRE_CROP_FRACTION) if self.crop in MIN_CROP_AREAS else size
        return v2.Compose([v2.Resize(shorter_side), v2.CenterCrop(size)])


def _apply_with_pillow(transform: Callable[[Any], Any], image: Tensor) -> Tensor:
    """Apply `transform` to a uint8 image through Pillow, which is twice as fast as torch's conversion to floats."""
    if image.dtype != torch.uint8 or len(image) not in (1, 3):
        return transform(image)
    return v2.functional.pil_to_tensor(transform(v2.functional.to_pil_image(image)))
