"""Models, optimizers and assertions that several test modules use."""

import io
import re
from functools import partial
from types import SimpleNamespace

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from optimizers import (
    ADAMW_FALLBACK,
    AMUSE,
    FOAM,
    KLSOAP,
    SFFOAM,
    SOAP,
    AdEMAMix,
    MatrixOptimizer,
    Muon,
    NorMuon,
    SFAdamW,
    SFNorMuon,
    Shampoo,
    UpdateRule,
)
from tests.conftest import ROOT


def read_python_blocks(page_name):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page_name).read_text(encoding="utf-8"), re.DOTALL)


def load_guide_classes():
    """Run each example of docs/new-optimizer.md in an empty namespace, and return the classes that they define."""
    classes = {}
    for source in read_python_blocks("new-optimizer.md"):
        exec(source, namespace := {"__name__": __name__})
        classes |= {name: value for name, value in namespace.items() if isinstance(value, type)}
    return SimpleNamespace(**classes)


GUIDE = load_guide_classes()


class LookaheadColumnRMS(MatrixOptimizer):
    matrix_rule = UpdateRule(GUIDE.ColumnRMS(), GUIDE.Lookahead())
    fallback_rule = UpdateRule(ADAMW_FALLBACK.direction, GUIDE.Lookahead())


MAIN_OPTIMIZERS = [SFNorMuon, partial(FOAM, check_every=2)]
GUIDE_OPTIMIZERS = {
    "SFRowNorm": partial(GUIDE.SFRowNorm, lr=0.01, warmup_steps=2),
    "SignDescent": GUIDE.SignDescent,
    "LookaheadColumnRMS": partial(LookaheadColumnRMS, sync_every=2),
}
BUILT_IN_OPTIMIZERS = {
    "SFNorMuon": partial(SFNorMuon, warmup_steps=3, matmul_dtype=torch.float32),
    "stored x": partial(SFNorMuon, betas=(0.0, 0.9)),
    "SFAdamW": SFAdamW,
    "Muon": Muon,
    "NorMuon": NorMuon,
    "FOAM": partial(FOAM, check_every=2, block_size=8, eps=1e-2, max_eps=1.0),
    "Shampoo": partial(Shampoo, check_every=2, tolerance=0.3),
    "SOAP": partial(SOAP, check_every=2),
    "SFFOAM": partial(SFFOAM, check_every=2, block_size=8),
    "AMUSE": partial(AMUSE, warmup_steps=2),
    "KLSOAP": partial(KLSOAP, check_every=2),
    "AdEMAMix": partial(AdEMAMix, beta3_warmup=9, alpha_warmup=9),
}
ALL_OPTIMIZERS = BUILT_IN_OPTIMIZERS | GUIDE_OPTIMIZERS


def build_mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 12), nn.LayerNorm(12), nn.Linear(12, 12), nn.Linear(12, 2))


def build_batch_norm_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5), nn.BatchNorm1d(6), nn.Linear(6, 2))


def run_steps(model, optimizer, steps=5, after_step=lambda: None):
    """Step on random gradients that are seeded by the step's index, and return the model's `state_dict()`."""
    for step in range(steps):
        generator = torch.Generator().manual_seed(step)
        for p in model.parameters():
            p.grad = torch.randn(p.shape, generator=generator).to(p)
        optimizer.step()
        after_step()
    return model.state_dict()


def save_and_load(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def get_matrix_rule_names(optimizer):
    return {name for name, route in optimizer.routing().items() if route.matrices}


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class MetaOnlyMode(TorchDispatchMode):
    """Fails on any operation whose inputs or outputs are not on the meta device."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        devices = {leaf.device.type for leaf in tree_leaves((args, kwargs, result)) if torch.is_tensor(leaf)}
        assert devices <= {"meta"}, function
        return result
