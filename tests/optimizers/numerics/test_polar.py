"""The fast polar factor may be at most 0.02 less accurate than the paper's five steps."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim._muon import _zeropower_via_newtonschulz

from optimizers import FOAM, SFNorMuon
from optimizers.numerics.fast_polar import INITIAL_HOST_STATE, PolarCheck, compute_fast_polar
from optimizers.numerics.polar import compute_exact_polar, compute_paper_polar
from optimizers.numerics.precision import has_fast_bfloat16, use_exact_arithmetic
from runner.data.text.stdlib import load_stdlib
from runner.models.gpt import GPT
from tests import reference

DTYPES = [torch.float32, torch.bfloat16] if has_fast_bfloat16(torch.device("cpu")) else [torch.float32]


def compute_polar(stack, method, dtype):
    with use_exact_arithmetic():
        if method == "fast":
            return compute_fast_polar(
                stack, dtype, [dict(INITIAL_HOST_STATE) for _ in stack], {}, PolarCheck.from_step(1)
            ).float()
        return compute_paper_polar(stack, dtype).float() if method == "paper" else compute_exact_polar(stack)


def build_matrix(shape, values):
    rng = np.random.default_rng(0)
    u, v = (np.linalg.qr(rng.normal(size=(size, min(shape))))[0] for size in shape)
    return u * values @ v.T


def build_plateau_matrix(shape, k, low):
    return build_matrix(shape, np.where(np.arange(min(shape)) < k, 1.0, low))


def assert_as_accurate_as_the_paper(matrix):
    exact = reference.compute_polar(matrix, "svd")

    def compute_error(x):
        return np.linalg.norm(x * np.linalg.norm(exact) / np.linalg.norm(x) - exact) / np.linalg.norm(exact)

    for dtype in DTYPES:
        fast = compute_polar(torch.tensor(matrix).float()[None], "fast", dtype)[0].double().numpy()
        paper = reference.compute_polar(matrix, "paper")
        if dtype == torch.bfloat16:  # rounding adds up to 0.04 to the error of the paper's steps too
            paper = _zeropower_via_newtonschulz(torch.tensor(matrix), (3.4445, -4.775, 2.0315), 5, 1e-7).float().numpy()
        assert compute_error(fast) <= compute_error(paper) + 0.02


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(48, 200), (160, 160), (512, 128), (320, 320), (330, 900), (520, 520)])
def test_power_law_spectra(shape):
    for r in (0.3, 0.6, 1.0, 1.5):
        assert_as_accurate_as_the_paper(build_matrix(shape, np.arange(1.0, min(shape) + 1) ** -r))
    assert_as_accurate_as_the_paper(np.eye(*shape) / np.arange(1, shape[1] + 1))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(160, 160), (448, 448), (160, 640)])
def test_many_equal_singular_values_over_small_ones(shape):
    n = min(shape)
    for k, low in [(1, 0.003), (n // 8, 0.01), (80, 0.003), (80, 0.03), (n // 2, 0.01), (n - 4, 0.01), (n, 1.0)]:
        assert_as_accurate_as_the_paper(build_plateau_matrix(shape, k, low))


def get_shrink_choices(optimizer):
    return [optimizer.state[p]["tiles"][0]["shrinks"] for p in optimizer.param_groups[0]["params"]]


def run_steps(gradients, steps, saved=None):
    """Step without momentum on constant `gradients`, resuming from the optimizer `saved` if it is given."""
    weights = saved.param_groups[0]["params"] if saved else [torch.zeros(160, 160) for _ in gradients]
    params = [w.detach().clone().requires_grad_() for w in weights]
    optimizer = SFNorMuon(params, momentum=0.0, matmul_dtype=torch.float32)
    if saved:
        optimizer.load_state_dict(saved.state_dict())
    for p, gradient in zip(params, gradients, strict=True):
        p.grad = torch.tensor(gradient).float()
    for _ in range(steps):
        optimizer.step()
    return optimizer


def test_the_scheme_is_chosen_per_matrix_and_again_when_its_spectrum_changes():
    power_law, plateau = build_matrix((160, 160), 1 / np.arange(1.0, 161)), build_plateau_matrix((160, 160), 70, 0.01)
    stacked, single = run_steps([power_law, plateau, power_law], steps=3), run_steps([plateau], steps=3)
    assert get_shrink_choices(stacked) == [True, False, True]
    torch.testing.assert_close(stacked.param_groups[0]["params"][1], single.param_groups[0]["params"][0])
    assert get_shrink_choices(run_steps([plateau, power_law, power_law], steps=18, saved=stacked)) == [
        False,
        True,
        True,
    ]


def test_the_choice_survives_a_resume():
    gradients = [build_matrix((160, 160), 1 / np.arange(1.0, 161)), build_plateau_matrix((160, 160), 70, 0.01)]
    resumed, uninterrupted = (
        run_steps(gradients, steps=3, saved=run_steps(gradients, steps=2)),
        run_steps(gradients, steps=5),
    )
    assert all(map(torch.equal, resumed.param_groups[0]["params"], uninterrupted.param_groups[0]["params"]))


@pytest.mark.slow
@pytest.mark.parametrize(("width", "orthogonal"), [(128, False), (160, False), (192, True)])
def test_momentum_from_real_training(width, orthogonal):
    torch.manual_seed(0)
    model, data = GPT(vocab_size=256, width=width, layers=1, heads=2), load_stdlib()
    for p in model.blocks.parameters() if orthogonal else ():
        torch.nn.init.orthogonal_(p)
    optimizer = SFNorMuon(model, warmup_steps=10)
    for step in range(1, 21):
        optimizer.zero_grad()
        model.mean_loss(*data.train_batch(0, step, 4, range(4))).backward()
        optimizer.step()
    for p in model.blocks.parameters():
        assert_as_accurate_as_the_paper(optimizer.state[p]["tiles"][0]["momentum"].double().numpy())


@pytest.mark.slow
@given(
    shape=st.sampled_from([(5, 9), (70, 130), (320, 320), (520, 330)]),
    rank=st.sampled_from([0, 1, 3, 40]),
    scale=st.sampled_from([1e-30, 1e-8, 1.0, 1e12]),
    method=st.sampled_from(["fast", "paper", "svd"]),
    dtype=st.sampled_from(DTYPES),
)
def test_degenerate_matrices_stay_bounded_and_zero_rows_stay_zero(shape, rank, scale, method, dtype):
    generator = torch.Generator().manual_seed(rank)
    matrix = scale * torch.randn(shape[0], rank, generator=generator) @ torch.randn(rank, shape[1], generator=generator)
    matrix[::3] = 0
    factor = compute_polar(torch.stack([matrix, torch.full(shape, scale)]), method, dtype)
    assert (torch.linalg.matrix_norm(factor, 2) < 1.4).all() and not factor[0, ::3].any()


def test_exact_products_are_exact():
    a = torch.randn(3, 300, 300, generator=torch.Generator().manual_seed(0))
    with use_exact_arithmetic():
        torch.testing.assert_close(a.bmm(a.mT).double(), a.double() @ a.double().mT, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("optimizer_class", [SFNorMuon, FOAM])
def test_products_may_be_wider_than_the_weights(optimizer_class):
    results = []
    for dtype in (torch.float32, torch.float64):
        weight = torch.zeros(160, 160, dtype=dtype, requires_grad=True)
        optimizer = optimizer_class([{"params": [weight], "check_every": 1}], matmul_dtype=torch.float64)
        weight.grad = torch.tensor(build_matrix((160, 160), np.linspace(1, 2, 160)), dtype=dtype)
        optimizer.step()
        results.append(weight.detach().float())
    torch.testing.assert_close(*results)
