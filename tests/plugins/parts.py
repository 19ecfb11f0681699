"""A tiny dataset and models, with fault injection. Released runs store the names here as `_target_`s."""

import os
import random
import signal
import time
from pathlib import Path

import torch
from torch import nn

from runner.data.base import Batch
from runner.data.images import ImageData

_batch_norm_batches = {}


class Blobs(ImageData):
    """Injects the fault that the environment variable TRIP names, as "ACTION STEP".

    TRIP="SIGTERM 5" sends that signal to this process in step 5. The other actions are "raise", "nan", "wait" and
    "oom". TRIP_SEED and TRIP_RANK restrict the fault to one seed or rank. If TRIP_ONCE is a path, the fault occurs only
    while that file does not exist, and creates it.
    """

    def train_batch(self, seed, step, batch_size, rows):
        if not torch.is_grad_enabled():
            return self._get_batch_norm_batch(seed, step, batch_size, rows)
        inputs, targets = super().train_batch(seed, step, batch_size, rows)
        action = _get_fault_action(seed, step)
        if action == "raise":
            raise ZeroDivisionError("tripped")
        if action == "oom":
            raise torch.OutOfMemoryError("CUDA out of memory")
        if action == "wait":
            Path(f"waiting-{seed}").touch()
            while not Path("go").exists():
                time.sleep(0.02)
        if action.startswith("SIG"):
            for name in action.split("+"):
                os.kill(os.getpid(), getattr(signal, name))
        return Batch(inputs * torch.nan if action == "nan" else inputs, targets)

    def _get_batch_norm_batch(self, seed, step, batch_size, rows):
        """Every evaluation loads the same 1,024 examples, which would take half of a short run.

        The first batch is always loaded, so that any side effect on the global generators still occurs.
        """
        key = seed, step, batch_size, rows
        if step == 1 or key not in _batch_norm_batches:
            _batch_norm_batches[key] = super().train_batch(*key)
        return _batch_norm_batches[key]


def _get_fault_action(seed, step):
    """Return "" if no fault is due."""
    action, _, fault_step = os.environ.get("TRIP", "").partition(" ")
    seed_matches = os.environ.get("TRIP_SEED", str(seed)) == str(seed)
    rank_matches = os.environ.get("TRIP_RANK") in (None, os.environ.get("RANK"))
    if fault_step != str(step) or not seed_matches or not rank_matches:
        return ""
    if marker := os.environ.get("TRIP_ONCE"):
        if Path(marker).exists():
            return ""
        Path(marker).touch()
    return action


class Noisy:
    """Augments with the global random generators, as torchvision's transforms do."""

    def __init__(self, images, labels):
        self.images, self.labels = images, labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.images[index] * (0.8 + 0.1 * torch.rand(()) + 0.1 * random.random()), int(self.labels[index])


def blobs(workers=0):
    from runner.data.augment import Augmentation

    generator = torch.Generator().manual_seed(0)
    labels = torch.arange(69) % 3
    images = (torch.rand(3, 1, 6, 6, generator=generator)[labels] + torch.rand(69, 1, 6, 6, generator=generator)) / 2
    splits = [Noisy(images[part], labels[part]) for part in (slice(39), slice(39, 56), slice(56, 69))]
    data = Blobs(*splits, classes=3, channels=1, image_size=6, augmentation=Augmentation(mixup=0.2), workers=workers)
    # This avoids importing torchvision in each process. A lambda cannot be pickled, and workers must still run it.
    data._training_transform = data._held_out_transform = lambda image: image
    return data


class ConvNet(nn.Module):
    def __init__(self, classes, regularised=True):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(1, 4, 3, bias=False),
            nn.BatchNorm2d(4) if regularised else nn.Identity(),
            nn.Tanh(),
            nn.Flatten(),
            nn.Dropout(0.2 * regularised),
            nn.Linear(64, 8),
        )
        self.unused = nn.Parameter(torch.ones(3))
        self.head = nn.Linear(8, classes)

    def forward(self, images):
        return self.head(self.body(images).tanh())


class FrozenNorm(ConvNet):
    def train(self, mode=True):
        super().train(mode)
        self.body[1].eval()
        return self


def from_file(classes, file, token=None, options=None):
    """Starts from given weights, as a pretrained model does."""
    if os.environ.get("TRIP") == "refuse":
        raise ValueError(f"the token {token.split()[-1]} was refused")
    model = ConvNet(classes, regularised=False)
    model.load_state_dict(torch.load(file))
    return model
