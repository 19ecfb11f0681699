"""Time a loader worker on ImageNet-sized JPEGs, against torchvision's reference pipeline with the same augmentation.

python -m scripts.benchmark_images [DIRECTORY OF JPEGS]
"""

import argparse
from dataclasses import dataclass
from functools import partial
from io import BytesIO
from pathlib import Path
from statistics import median

import torch
from PIL import Image
from torch.utils.data import default_collate
from torchvision.transforms import v2

from runner.data.augment import Augmentation
from runner.data.images import ImageData
from runner.data.images.pixels import decode_image
from scripts.measure import describe_device, format_table, measure_seconds

CLASS_COUNT, IMAGE_SIZE, BATCH_SIZE = 1000, 224, 64
IMAGENET_AUGMENTATION = Augmentation("resized", flip=True, randaugment_ops=2, randaugment_magnitude=15, mixup=0.2)


@dataclass
class JpegDataset:
    files: list[bytes]

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Image.Image, int]:
        return decode_image(self.files[index], str(index)), index % CLASS_COUNT


def generate_jpeg() -> bytes:
    """Return a synthetic JPEG of 500 × 375 pixels and about 100 kB, as is usual in ImageNet."""
    pixels = v2.functional.resize(torch.rand(3, 12, 16), [375, 500]) + 0.06 * torch.randn(375, 500)
    v2.functional.to_pil_image(pixels.clamp(0, 1)).save(file := BytesIO(), "JPEG", quality=92)
    return file.getvalue()


def load_reference_batch(files: list[bytes]) -> None:
    """Follows torchvision's classification recipe, with its defaults: PIL images, and mixup while collating."""
    transform = v2.Compose(
        [
            v2.RandomResizedCrop(IMAGE_SIZE),
            v2.RandomHorizontalFlip(),
            v2.RandAugment(IMAGENET_AUGMENTATION.randaugment_ops, IMAGENET_AUGMENTATION.randaugment_magnitude),
            v2.PILToTensor(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.5] * 3, [0.5] * 3),
        ]
    )
    images = (Image.open(BytesIO(files[index % len(files)])).convert("RGB") for index in range(BATCH_SIZE))
    examples = [(transform(image), label) for label, image in enumerate(images)]
    v2.MixUp(alpha=IMAGENET_AUGMENTATION.mixup, num_classes=CLASS_COUNT)(*default_collate(examples))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", nargs="?", type=Path, help="the default is synthetic images")
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)  # as in a worker
    torch.manual_seed(0)
    if options.directory:
        paths = sorted(options.directory.rglob("*.jp*g", case_sensitive=False))[:BATCH_SIZE]
        files = [path.read_bytes() for path in paths]
    else:
        files = [generate_jpeg() for _ in range(BATCH_SIZE)]
    images, cpu = JpegDataset(files), torch.device("cpu")
    data = ImageData(
        images, images, classes=CLASS_COUNT, channels=3, image_size=IMAGE_SIZE, augmentation=IMAGENET_AUGMENTATION
    )
    times: dict[str, list[float]] = {"ours": [], "reference": [], "decoding only": []}
    for step in range(1, options.rounds + 1):
        times["ours"].append(measure_seconds(partial(data.load_raw_batch, 0, step, BATCH_SIZE, range(BATCH_SIZE)), cpu))
        times["reference"].append(measure_seconds(partial(load_reference_batch, files), cpu))
        times["decoding only"].append(
            measure_seconds(lambda: [images[index % len(files)] for index in range(BATCH_SIZE)], cpu)
        )
    results = {f"{name}, ms per image": 1e3 * median(values) / BATCH_SIZE for name, values in times.items()}
    results["ours / reference"] = median(times["ours"]) / median(times["reference"])
    print(f"{describe_device(cpu)}.\n\n{format_table([{name: f'{value:.2f}' for name, value in results.items()}])}")


if __name__ == "__main__":
    main()
