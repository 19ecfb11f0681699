"""Results in float64 from each method's authors' code, and for SF-NorMuon from a direct transcription."""

import json

import pytest
import torch

from optimizers import AMUSE, FOAM, KLSOAP, AdEMAMix, SFNorMuon, Shampoo
from tests.conftest import ROOT

VECTORS = ROOT / "tests" / "vectors"


def load_case(path, optimizer_class):
    case = json.loads(path.read_text())
    tensors = {k: torch.tensor(v, dtype=torch.float64) for k, v in case.items() if k != "settings"}
    weight = torch.nn.Parameter(tensors["weights"].clone())
    return (
        case,
        tensors,
        weight,
        optimizer_class([{"params": [weight], "matrix": "fallback" not in path.stem}], **case["settings"]),
    )


def assert_same_displacement(actual, expected, start):
    assert (actual - expected).norm() <= 1e-6 * (expected - start).norm()


@pytest.mark.parametrize("path", sorted([*VECTORS.glob("sf_normuon*"), *VECTORS.glob("amuse*")]), ids=lambda p: p.stem)
def test_sf_normuon_and_amuse(path):
    _, tensors, weight, optimizer = load_case(path, AMUSE if path.stem.startswith("amuse") else SFNorMuon)
    for weight.grad in tensors["gradients"]:
        optimizer.step()
    assert_same_displacement(weight, tensors["final_y"], tensors["weights"])
    with optimizer.averaged():
        assert_same_displacement(weight, tensors["final_x"], tensors["weights"])


@pytest.mark.parametrize("path", sorted([*VECTORS.glob("foam*"), *VECTORS.glob("shampoo*")]), ids=lambda p: p.stem)
def test_foam_and_shampoo(path):
    case, tensors, weight, optimizer = load_case(path, FOAM if path.stem.startswith("foam") else Shampoo)
    damping = []
    for weight.grad in tensors["gradients"]:
        optimizer.step()
        if optimizer.just_checked:
            damping.append([factor.damping for factor in optimizer.factor_stats()])
    assert_same_displacement(weight, tensors["final_weights"], tensors["weights"])
    assert [factor.refreshes for factor in optimizer.factor_stats()] == case["refreshes"]
    torch.testing.assert_close(torch.tensor(damping, dtype=torch.float64), tensors["damping"], rtol=2e-6, atol=0)


@pytest.mark.parametrize("path", sorted([*VECTORS.glob("kl_soap*"), *VECTORS.glob("ademamix*")]), ids=lambda p: p.stem)
def test_kl_soap_and_ademamix(path):
    _, tensors, weight, optimizer = load_case(path, KLSOAP if path.stem.startswith("kl_soap") else AdEMAMix)
    for weight.grad in tensors["gradients"]:
        optimizer.step()
    assert_same_displacement(weight, tensors["final_weights"], tensors["weights"])
