"""torchvision's ResNet-18, with a stem that depends on the image size."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, ResNet

MAX_SMALL_STEM_IMAGE_SIZE = 64


class ResNet18(ResNet):
    """The standard stem downsamples by 4. The small stem is a 3×3 convolution that keeps the image size."""

    accepts = "image"
    uses_all_parameters = True
    changeable_keys = ("small_stem",)  # null resolves to either value, and the weight shapes identify the stem

    def __init__(
        self, *, classes: PositiveInt, channels: PositiveInt, image_size: PositiveInt, small_stem: bool | None = None
    ) -> None:
        super().__init__(BasicBlock, [2, 2, 2, 2], num_classes=classes)
        if small_stem is None:
            small_stem = image_size <= MAX_SMALL_STEM_IMAGE_SIZE
        kernel, stride = (3, 1) if small_stem else (7, 2)
        self.conv1 = nn.Conv2d(channels, 64, kernel, stride=stride, padding=kernel // 2, bias=False)
        nn.init.kaiming_normal_(self.conv1.weight, mode="fan_out", nonlinearity="relu")  # as the other convolutions
        if small_stem:
            self.maxpool = nn.Identity()
        self.conv1.register_forward_hook(_to_channels_last)


def _to_channels_last(stem: nn.Module, inputs: Any, x: Tensor) -> Tensor:
    """Later activations inherit this format, which speeds up float32 convolutions on a CPU. Weights are unchanged."""
    return x.contiguous(memory_format=torch.channels_last) if x.is_cpu and x.dtype == torch.float32 else x
