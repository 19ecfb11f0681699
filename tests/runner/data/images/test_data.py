"""`ImageData`: batches, augmentation, workers and input validation."""

import inspect
import pickle

import pytest
import torch
import torchvision
from hydra.utils import get_method
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import get_worker_info

from runner.data.augment import Augmentation
from runner.data.images import ImageData
from runner.data.images.containers import InMemoryImages
from runner.data.loader import RawBatchSource, load_train_batches
from runner.errors import UserError
from tests.runner.data.image_helpers import (
    generate_noise,
    is_same_batch,
    load_held_out_split,
    read_image_preset,
)

FULL_AUGMENTATION = Augmentation("resized", flip=True, randaugment_ops=2, randaugment_magnitude=15, mixup=0.8)


def make_in_memory_images(count=24):
    return InMemoryImages(torch.from_numpy(generate_noise(count, 3, 8, 8)), torch.arange(count))


def make_numbered_data(**options):
    """Each image has a distinct label, which identifies it in a batch."""
    return ImageData(make_in_memory_images(), classes=24, channels=3, image_size=8, val_size=4, **options)


@pytest.mark.parametrize("name", ["fashion_mnist", "cifar10", "cifar100", "imagenet", "image_folder"])
def test_presets_list_every_keyword(name):
    keywords = dict(read_image_preset(name))
    assert set(inspect.signature(get_method(keywords.pop("_target_"))).parameters) - {"output"} == set(keywords)


@pytest.mark.slow
@given(
    seed=st.integers(0, 2**40),
    step=st.integers(1, 10**6),
    size=st.integers(1, 7),
    augmentation=st.sampled_from(
        [Augmentation(), Augmentation(mixup=0.5), Augmentation("pad", flip=True), FULL_AUGMENTATION]
    ),
)
def test_a_row_is_independent_of_the_other_rows_and_of_pickling(seed, step, size, augmentation):
    data = make_numbered_data(augmentation=augmentation)
    state = torch.get_rng_state()
    full_batch = data.train_batch(seed, step, size, range(size))
    assert torch.equal(state, torch.get_rng_state())
    torch.rand(1)
    unpickled = pickle.loads(pickle.dumps(data))
    rows = [unpickled.train_batch(seed, step, size, range(row, row + 1)) for row in range(size)]
    assert is_same_batch(full_batch, map(torch.cat, zip(*rows, strict=True)))


@pytest.mark.parametrize("seed", [0, 1])
def test_an_epoch_has_each_training_image_once_and_no_validation_image(seed):
    data = make_numbered_data()
    labels = [data.train_batch(seed, step, 5, range(5)).targets for step in range(1, 5)]
    assert sorted(torch.cat([*labels, load_held_out_split(data, "val").targets]).tolist()) == list(range(24))
    assert (data.workers, data.held_out_size("test")) == (0, 0)


def test_augmentation_varies_by_row_step_and_seed_and_skips_validation():
    duplicates = [(generate_noise(16, 16, 3), 0)] * 4
    data = ImageData(duplicates, duplicates, classes=1, channels=3, image_size=16, augmentation=Augmentation("resized"))
    rows = torch.cat([data.train_batch(seed, step, 2, range(2)).inputs for seed, step in [(0, 1), (0, 2), (1, 1)]])
    assert len(rows.unique(dim=0)) == 6
    assert len(load_held_out_split(data, "val").inputs.unique(dim=0)) == 1


def test_mixup_uses_the_same_weights_for_images_and_labels():
    inputs, targets = make_numbered_data(augmentation=Augmentation(mixup=2.0)).train_batch(0, 1, 6, range(6))
    assert (targets > 0).sum(1).tolist() == [2] * 6
    torch.testing.assert_close(
        inputs, torch.einsum("ri,ichw->rchw", targets, make_in_memory_images().pixels / 127.5 - 1)
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_workers_return_uint8_and_the_device_normalises_it(device):
    data = make_numbered_data(augmentation=FULL_AUGMENTATION, workers=1)
    assert data.load_raw_batch(0, 1, 6, range(2, 5)).pixels.dtype == torch.uint8
    with load_train_batches(RawBatchSource(data, 0, 6, range(2, 5)), range(1, 4), torch.device(device)) as batches:
        for step, batch in enumerate(batches, 1):
            assert batch.inputs.device.type == device
            torch.testing.assert_close(batch, data.train_batch(0, step, 6, range(2, 5)), check_device=False)


class WorkerLabelledImages:
    """The label is 1 if a worker process read the image."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((3, 8, 8), index, dtype=torch.uint8), int(get_worker_info() is not None)


def test_held_out_images_are_decoded_by_the_workers_and_only_once():
    images, row_ranges = WorkerLabelledImages(), [range(start, start + 3) for start in range(0, 12, 3)]
    data = ImageData(images, images, classes=2, channels=3, image_size=8, workers=2)
    for batches in (
        data.iterate_held_out_batches("val", row_ranges),
        (data.held_out_batch("val", rows) for rows in row_ranges),
    ):
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        torch.testing.assert_close(inputs[:, 0, 0, 0], torch.arange(12) / 127.5 - 1)
        assert labels.tolist() == [0] * 3 + [1] * 9


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x / 255, lambda x: x.permute(1, 2, 0).numpy(), torchvision.transforms.ToPILImage()],
)
def test_every_image_type_gives_the_same_batches_as_the_in_memory_path(convert):
    pairs = [(convert(image), label) for image, label in make_in_memory_images()]
    data = ImageData(pairs, classes=24, channels=3, image_size=8, val_size=4)
    assert is_same_batch(data.train_batch(1, 2, 6, range(6)), make_numbered_data().train_batch(1, 2, 6, range(6)))
    for _ in range(2):  # the second call reads the cache
        assert is_same_batch(load_held_out_split(data, "val"), load_held_out_split(make_numbered_data(), "val"))


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ((generate_noise(8, 8, 3), 2), "label 2.*0 to 1"),
        ((generate_noise(8, 8, 3), "cat"), "label 'cat'"),
        ((generate_noise(8, 8), 0), "shape"),
    ],
)
def test_an_invalid_example_is_rejected_at_construction(example, message):
    with pytest.raises(UserError, match=message):
        ImageData([example] * 3, classes=2, channels=3, image_size=8)


@pytest.mark.parametrize("fingerprint", [None, "given"])
@pytest.mark.parametrize("container", ["arrays", "tensors", "in_memory"])
def test_float_pixels_from_0_to_255_are_an_error(container, fingerprint):
    pixels, labels = make_in_memory_images().pixels.float(), torch.arange(24)
    images = {
        "arrays": [(image.permute(1, 2, 0).numpy(), 0) for image in pixels],
        "tensors": torch.utils.data.TensorDataset(pixels, labels),
        "in_memory": InMemoryImages(pixels, labels),
    }[container]
    with pytest.raises(UserError, match=r"Expected float pixels from 0 to 1, not from \d+ to 2\d\d\. Divide"):
        ImageData(images, classes=24, channels=3, image_size=8, fingerprint=fingerprint).train_batch(0, 1, 2, range(2))


def test_float_pixels_that_noise_moves_outside_0_to_1_are_kept():
    pixels = torch.linspace(-0.5, 1.5, 192).view(3, 8, 8)
    images = [(pixels, 0)]
    data = ImageData(images, images, classes=1, channels=3, image_size=8, mean=[0.0], std=[1.0])
    torch.testing.assert_close(load_held_out_split(data, "val").inputs[0], pixels)


def test_a_plug_ins_class_that_has_only_duplicates_is_an_error():
    train = [(generate_noise(8, 8, 3, seed=seed), seed % 3) for seed in range(6)]
    assert ImageData(train, train[1:2], classes=3, channels=3, image_size=8).copies_left_out == 1
    with pytest.raises(UserError, match="Every training image of the class 1 in images is a duplicate"):
        ImageData(train, train[1::3], classes=3, channels=3, image_size=8)


class NegatedImageData(ImageData):
    def train_batch(self, seed, step, batch_size, rows):
        inputs, targets = super().train_batch(seed, step, batch_size, rows)
        return -inputs, targets

    def held_out_batch(self, split, rows):
        inputs, targets = super().held_out_batch(split, rows)
        return -inputs, targets


@pytest.mark.parametrize("workers", [0, 1])
def test_overridden_batch_methods_receive_the_prefetched_images(workers):
    images, row_ranges = WorkerLabelledImages(), [range(6), range(6, 12)]
    options = {"classes": 2, "channels": 3, "image_size": 8, "workers": workers}
    reference, data = ImageData(images, images, **options), NegatedImageData(images, images, **options)
    with load_train_batches(RawBatchSource(data, 0, 4, range(1, 3)), range(1, 4), torch.device("cpu")) as batches:
        for step, (inputs, labels) in enumerate(batches, 1):
            assert torch.equal(inputs, -reference.train_batch(0, step, 4, range(1, 3)).inputs)
            assert labels.tolist() == [workers if step > 1 else 0] * 2
    inputs, labels = map(torch.cat, zip(*data.iterate_held_out_batches("val", row_ranges), strict=True))
    assert torch.equal(inputs, -load_held_out_split(reference, "val").inputs)
    assert labels.tolist() == [0] * 6 + [workers] * 6
