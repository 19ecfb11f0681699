import pytest
import torch
import torch.nn.functional as F

from optimizers import SFNorMuon
from runner.components import ComponentFactory
from runner.launch.compose import compose_config
from runner.models.gpt import GPT, apply_rotary_embedding, compute_rotary_tables
from runner.models.layers import apply_rms_norm, compute_attention


@pytest.mark.parametrize(("name", "count"), [("gpt_125m", 123_568_128), ("gpt_772m", 772_177_920)])
def test_parameter_counts_match_the_paper(name, count):
    with torch.device("meta"):
        model = ComponentFactory("model", compose_config([f"model={name}"]).model).build(vocab_size=50257)
    assert sum(p.numel() for p in model.parameters()) == count
    (fallback,) = [group["params"] for group in SFNorMuon(model).param_groups if not group["matrix"]]
    assert [len(p) for p in fallback] == [50304]


@pytest.mark.parametrize("autocast", [False, True])
def test_no_position_attends_to_a_later_one(autocast):
    model = GPT(vocab_size=256, width=16, layers=2, heads=2)
    for p in model.parameters():
        torch.nn.init.normal_(p, std=0.3)
    tokens = torch.randint(255, (2, 10))
    with torch.autocast("cpu", enabled=autocast):
        before, after = model(tokens), model(tokens + (torch.arange(10) == 6))
    assert torch.equal(before[:, :6], after[:, :6])
    assert not torch.equal(before[:, 7:], after[:, 7:])


@pytest.mark.parametrize("causal", [False, True])
def test_unfused_attention_matches_torch(causal):
    q, k, v = torch.randn(3, 2, 9, 4, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    expected = F.scaled_dot_product_attention(*(t.float().transpose(1, 2) for t in (q, k, v)), is_causal=causal)
    torch.testing.assert_close(
        compute_attention(q, k, v, causal).float(), expected.transpose(1, 2).flatten(2), atol=0.03, rtol=0
    )
    torch.testing.assert_close(compute_attention(q[:, :1], k, v, causal), compute_attention(q, k, v, causal)[:, :1])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("scale", [0, 1e-3, 1, 1e3])
def test_rms_norm_and_its_gradient_match_torch(dtype, tolerance, scale):
    x, gradient = torch.randn(2, 5, 3, 64, generator=torch.Generator().manual_seed(0)).to(dtype)
    x = (scale * x).requires_grad_()
    actual, expected = apply_rms_norm(x), F.rms_norm(x.double(), (64,), eps=1e-6)
    assert (actual - expected).norm() <= tolerance * expected.norm()
    (actual,), (expected,) = (torch.autograd.grad(y, x, gradient.to(y.dtype)) for y in (actual, expected))
    assert (actual - expected).norm() <= tolerance * expected.norm()


def test_rotation_is_multiplication_by_a_complex_phase():
    x = torch.randn(2, 7, 3, 8, dtype=torch.float64)
    angles = torch.arange(7.0).double()[:, None, None] / 10_000 ** (torch.arange(4.0).double() / 4)
    rotated = torch.complex(x[..., :4], x[..., 4:]) * torch.exp(-1j * angles)
    torch.testing.assert_close(
        apply_rotary_embedding(x, *compute_rotary_tables(7, 8, x)), torch.cat([rotated.real, rotated.imag], dim=-1)
    )
