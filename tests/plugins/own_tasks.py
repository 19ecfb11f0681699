"""Plug-in tasks, data and optimizers. Released runs store the names here as `_target_`s."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from optimizers import SFNorMuon
from runner.data.examples import Examples
from runner.tasks.base import Task
from runner.tasks.classification import Classification
from runner.tasks.language import LanguageModelling


class MaskedRegression(Task):
    def compute_errors(self, model, batch):
        return (model(batch["x"]) - batch["target"]["y"])[batch["target"]["mask"]]

    def loss(self, model, batch):
        return self.compute_errors(model, batch).square().mean()

    def weight(self, batch):
        return batch["target"]["mask"].sum()

    def metrics(self, model, batch):
        return {"mae": self.compute_errors(model, batch).abs().mean()}

    def summarise(self, means):
        return means | {"rmse": means["loss"].sqrt()}


def masked():
    """Each example has 0 to 3 unmasked targets, and at least two in five have none."""
    generator = torch.Generator().manual_seed(0)

    def generate_split(count):
        x = torch.randn(count, 4, generator=generator)
        mask = (torch.rand(count, 3, generator=generator) < 0.7) & (torch.arange(count) % 5 > 1)[:, None]
        return {"x": x, "target": {"y": x[:, :3].sin(), "mask": mask}}

    return Examples(
        generate_split(40),
        generate_split(17),
        generate_split(14),
        task=MaskedRegression(),
        model_arguments={"inputs": 4},
    )


def masked_tokens():
    tokens = torch.randint(20, (30, 9), generator=torch.Generator().manual_seed(0))
    targets = tokens[:, 1:].masked_fill(torch.arange(8) < torch.arange(30)[:, None] % 9, -100)  # as after a prompt
    examples = list(zip(tokens[:, :-1], targets, strict=True))
    return Examples(examples[:20], examples[20:], task=LanguageModelling(), model_arguments={"vocab_size": 20})


def mlp(inputs, token=None):
    model = nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, 3))
    model.unused = nn.Parameter(torch.ones(3))
    return model


class Scaled(Task):
    def __init__(self, vocab_size, factor, reduction="mean"):
        self.vocab_size, self.factor, self.reduction = vocab_size, factor, reduction

    def loss(self, model, batch):
        logits = model(batch.inputs).view(-1, self.vocab_size)
        return self.factor * F.cross_entropy(logits, batch.targets.flatten(), reduction=self.reduction)


def from_module(model, lr, warmup_steps):
    return SFNorMuon(model, lr=lr, warmup_steps=warmup_steps)


def from_groups(groups, lr, warmup_steps):
    return SFNorMuon(groups, lr=lr, warmup_steps=warmup_steps)


class Denoising(Task):
    def loss(self, model, batch):
        return (model(batch["x"] + torch.randn_like(batch["x"])) - batch["x"][:, :3]).square().mean()


class Sometimes(Denoising):
    def metrics(self, model, batch):
        return {"rare": 1.0} if len(batch["x"]) > 1 else {}


class Caching(nn.Linear):
    """Caches a function of its weights in eval mode until the next `train()`, as LeViT does."""

    def __init__(self, inputs):
        super().__init__(inputs, 3)
        self.cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if self.training:
            return x @ self.weight.tanh().T
        if self.cache is None:
            self.cache = self.weight.tanh()
        return x @ self.cache.T


def labelled(token):
    x = torch.randn(40, 4)
    labels = x[:, :3].argmax(dim=1, keepdim=True)  # a column
    arguments = {"inputs": np.int64(4)} | ({"token": token} if token else {})
    return Examples((x, labels), (x[:9], labels[:9]), task=Classification(), model_arguments=arguments)
