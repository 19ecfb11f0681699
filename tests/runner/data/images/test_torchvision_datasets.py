"""Fashion-MNIST and CIFAR, from local files and mocked downloads."""

import hashlib
import pickle
import socket
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import torch
import torchvision

from runner.errors import UserError
from tests.runner.data.image_helpers import (
    generate_noise,
    is_same_batch,
    load_held_out_split,
    load_image_preset,
    write_fashion_mnist,
)


def test_fashion_mnist_reads_both_layouts_as_torchvision_does(tmp_path):
    debian = write_fashion_mnist(tmp_path / "debian")
    write_fashion_mnist(tmp_path / "root" / "FashionMNIST" / "raw", suffix="")
    data = load_image_preset("fashion_mnist", path=debian, val_size=5)
    assert len(list(debian.iterdir())) == 4
    class_names = torchvision.datasets.FashionMNIST.classes
    assert data.model_arguments == {"classes": 10, "channels": 1, "image_size": 28, "class_names": class_names}
    reference = torchvision.datasets.FashionMNIST(tmp_path / "root", train=False)
    assert is_same_batch(
        load_held_out_split(data, "test"), [(reference.data[:, None] / 255 - 0.286) / 0.353, reference.targets]
    )
    assert load_image_preset("fashion_mnist", path=tmp_path / "root", val_size=5).fingerprint == data.fingerprint
    assert (
        load_image_preset("fashion_mnist", path=write_fashion_mnist(debian, shift=1), val_size=5).fingerprint
        != data.fingerprint
    )


def test_fashion_mnist_takes_the_size_and_colours_that_a_pretrained_model_needs(tmp_path):
    directory = write_fashion_mnist(tmp_path / "fashion")
    grey = load_image_preset("fashion_mnist", path=directory, val_size=4, mean=[0], std=[1], image_size=12)
    colour = load_image_preset(
        "fashion_mnist", path=directory, val_size=4, mean=[0, 0, 1], std=[1, 2, 1], image_size=12, channels=3
    )
    pixels = load_held_out_split(grey, "val").inputs
    assert pixels.shape == (4, 1, 12, 12)
    torch.testing.assert_close(
        load_held_out_split(colour, "val").inputs, torch.cat([pixels, pixels / 2, pixels - 1], dim=1)
    )


def test_fashion_mnist_reports_a_damaged_file_and_an_excessive_val_size(tmp_path):
    file = write_fashion_mnist(tmp_path) / "t10k-images-idx3-ubyte.gz"
    with pytest.raises(UserError, match=r"val_size=2000.* 30 "):
        load_image_preset("fashion_mnist", path=tmp_path)
    file.write_bytes(file.read_bytes()[:100])
    with pytest.raises(UserError, match=file.name):
        load_image_preset("fashion_mnist", path=tmp_path)


@pytest.fixture
def request_timeouts(monkeypatch):
    """Make every request fail, and record the socket timeout in effect for each."""
    timeouts = []

    def raise_url_error(*_):
        timeouts.append(socket.getdefaulttimeout())
        raise URLError("no route")

    monkeypatch.setattr("urllib.request.urlopen", raise_url_error)
    return timeouts


@pytest.mark.parametrize("name", ["fashion_mnist", "cifar10", "cifar100"])
def test_a_failed_download_reports_where_to_put_the_files(name, tmp_path, request_timeouts):
    before = socket.getdefaulttimeout()
    with pytest.raises(UserError, match=r"no route.*\nPut .*\.gz in ") as caught:
        load_image_preset(name)
    assert str(tmp_path / "cache" / "anytime-runner") in str(caught.value)
    assert (request_timeouts, socket.getdefaulttimeout()) == ([15], before)


@pytest.mark.parametrize("name", ["fashion_mnist", "cifar10", "image_folder"])
@pytest.mark.parametrize("directory", ["absent", "empty"])
def test_a_wrong_path_is_an_error_and_no_download(name, directory, tmp_path, request_timeouts):
    (tmp_path / "empty").mkdir()
    with pytest.raises(UserError, match=directory):
        load_image_preset(name, path=tmp_path / directory)
    assert not request_timeouts


def test_a_download_happens_once(monkeypatch):
    calls = []

    def write_files(dataset):
        calls.append(write_fashion_mnist(Path(dataset.raw_folder), suffix=""))

    monkeypatch.setattr(torchvision.datasets.FashionMNIST, "download", write_files)
    assert [load_image_preset("fashion_mnist", val_size=5).held_out_size("test") for _ in range(2)] == [7, 7]
    assert len(calls) == 1


@pytest.mark.parametrize("classes", [10, 100])
def test_cifar(classes, tmp_path, monkeypatch):
    dataset_class = getattr(torchvision.datasets, f"CIFAR{classes}")
    directory = tmp_path / dataset_class.base_folder
    directory.mkdir()

    def write_pickle(name, content):
        (directory / name).write_bytes(pickle.dumps(content))
        return hashlib.md5((directory / name).read_bytes()).hexdigest()

    batch = {
        "data": generate_noise(6, 3072),
        "labels" if classes == 10 else "fine_labels": [0, 1, 2, 3, 4, classes - 1],
    }
    for files in ["train_list", "test_list"]:
        monkeypatch.setattr(
            dataset_class, files, [[name, write_pickle(name, batch)] for name, _ in getattr(dataset_class, files)]
        )
    class_names = [f"class {index}" for index in range(classes)]
    monkeypatch.setitem(
        dataset_class.meta,
        "md5",
        write_pickle(dataset_class.meta["filename"], {dataset_class.meta["key"]: class_names}),
    )

    data = load_image_preset(f"cifar{classes}", path=tmp_path, val_size=2)
    inputs, targets = load_held_out_split(data, "test")
    assert np.array_equal(((inputs * data.std + data.mean) * 255).round().flatten(1), batch["data"])
    assert targets[-1] + 1 == data.model_arguments["classes"] == classes
    assert data.model_arguments["class_names"] == class_names
    assert data.train_batch(0, 1, 3, range(3)).inputs.shape == (3, 3, 32, 32)
    assert load_image_preset(f"cifar{classes}", path=directory, val_size=2).fingerprint == data.fingerprint
