"""Image data sets: from a directory, torchvision or the Hub, to `ImageData`."""

from runner.data.images.data import ImageData

__all__ = ["ImageData"]
