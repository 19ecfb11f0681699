"""The optimizers against the plain reference and against other packages."""

from functools import partial

import numpy as np
import pytest
import schedulefree
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.optim import lr_scheduler

from optimizers import AMUSE, FOAM, KLSOAP, SFFOAM, SOAP, AdEMAMix, Muon, NorMuon, SFAdamW, SFNorMuon
from tests import reference

SHAPES = [(9, 4), (4, 9), (4, 9), (6, 6), (5, 3, 2, 2), (1, 4, 1, 3), (7,)]


class Problem:
    """Parameters with random initial values, and a fixed random gradient for each step."""

    def __init__(self, shapes=SHAPES, steps=14, seed=0, dtype=torch.float64, scale=1.0, device="cpu"):
        rng = np.random.default_rng(seed)
        self.initial_values = [rng.normal(size=shape) for shape in shapes]
        self.gradients = [scale * rng.normal(size=(steps, *shape)) for shape in shapes]
        self.params = [
            torch.nn.Parameter(torch.tensor(initial, dtype=dtype, device=device)) for initial in self.initial_values
        ]
        self.group = [{"params": self.params, "matrix": True}]
        self.steps = steps

    def train(self, optimizer, scheduler=None, has_gradient=lambda step, index: True):
        """Returns each step's lr and β1."""
        history = []
        for step in range(self.steps):
            for index, (p, gradients) in enumerate(zip(self.params, self.gradients, strict=True)):
                p.grad = torch.tensor(gradients[step]).to(p) if has_gradient(step, index) else None
            group = optimizer.param_groups[0]
            history.append((group["lr"], group.get("betas", [0])[0]))
            optimizer.step()
            if scheduler:
                scheduler.step()
        return [list(values) for values in zip(*history, strict=True)]

    def run_reference(self, rule, options, *args, has_gradient=lambda step, index: True):
        return [
            rule(
                reference.to_matrix(initial),
                [reference.to_matrix(g) for step, g in enumerate(gradients) if has_gradient(step, index)],
                options,
                *args,
            )
            for index, (initial, gradients) in enumerate(zip(self.initial_values, self.gradients, strict=True))
        ]

    def assert_weights_close(self, expected, tolerance=1e-8):
        for p, initial, matrix in zip(self.params, self.initial_values, expected, strict=True):
            matrix = matrix.detach().cpu().numpy() if torch.is_tensor(matrix) else matrix
            error = np.linalg.norm(p.detach().cpu().numpy().ravel() - matrix.ravel())
            assert error <= tolerance * np.linalg.norm(matrix.ravel() - initial.ravel()) + 1e-13

    def assert_x_and_y(self, optimizer, expected, tolerance=1e-8):
        self.assert_weights_close([y for _, y in expected], tolerance)
        with optimizer.averaged():
            self.assert_weights_close([x for x, _ in expected], tolerance)


@pytest.mark.slow
@given(
    options=st.fixed_dictionaries(
        {
            "betas": st.sampled_from([(0.9, 0.95), (0.5, 0.0), (0.0, 0.9), (1e-9, 0.9)]),
            "momentum": st.sampled_from([0.8, 0.0]),
            "warmup_steps": st.sampled_from([0, 5]),
            "warmup_decay": st.booleans(),
            "decay_at": st.sampled_from("zy"),
            "row_norm": st.booleans(),
            "polar": st.sampled_from(["paper", "svd"]),
        }
    ),
    seed=st.integers(0, 99),
)
def test_sf_normuon(options, seed):
    problem = Problem(seed=seed)
    optimizer = SFNorMuon(problem.group, weight_decay=0.5, **options)
    problem.train(optimizer)
    problem.assert_x_and_y(optimizer, problem.run_reference(reference.run_sf_normuon, optimizer.defaults))


@pytest.mark.parametrize(
    "make_scheduler",
    [
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=15),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=15, base_momentum=0.0),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: min(step, 14 - step) / 7),  # starts at 0
    ],
)
def test_sf_normuon_under_a_scheduler(make_scheduler):
    problem = Problem()
    optimizer = SFNorMuon(problem.group, polar="paper")
    lrs, beta1s = problem.train(optimizer, make_scheduler(optimizer))
    problem.assert_x_and_y(optimizer, problem.run_reference(reference.run_sf_normuon, optimizer.defaults, lrs, beta1s))


@pytest.mark.slow
@given(
    options=st.fixed_dictionaries(
        {
            "check_every": st.sampled_from([1, 3]),
            "root": st.sampled_from([2, 4]),
            "block_size": st.sampled_from([4, 5, 1024]),
            "grafting": st.booleans(),
            "bias_correction": st.booleans(),
            "refresh": st.booleans(),
            "damping": st.sampled_from(["absolute", "relative"]),
            "max_eps": st.sampled_from([1e-3, 1e-2, 1.0]),
        }
    ),
    seed=st.integers(0, 99),
)
def test_foam(options, seed):
    problem = Problem(seed=seed)
    optimizer = FOAM(problem.group, betas=(0.8, 0.9), eps=1e-3, tau=0.2, weight_decay=0.1, **options)
    lrs, _ = problem.train(optimizer, lr_scheduler.CosineAnnealingLR(optimizer, 20))
    expected = problem.run_reference(reference.run_foam, optimizer.defaults, lrs)
    problem.assert_weights_close([weights for weights, _ in expected])
    factors = [factor for _, param_factors in expected for factor in param_factors]
    assert [f.refreshes for f in optimizer.factor_stats()] == [f.refreshes for f in factors]
    assert [f.damping for f in optimizer.factor_stats()] == pytest.approx([f.damping for f in factors])


@pytest.mark.parametrize("options", [{}, {"momentum": 0.5, "damping": "absolute", "eps": 1e-3, "max_eps": 1.0}])
def test_sf_foam(options):
    problem = Problem()
    optimizer = SFFOAM(problem.group, weight_decay=0.5, warmup_steps=4, check_every=3, block_size=5, **options)
    problem.train(optimizer)
    problem.assert_x_and_y(optimizer, problem.run_reference(reference.run_sf_foam, optimizer.defaults))


@pytest.mark.parametrize("options", [{"warmup_steps": 4}, {"warmup_steps": 1}, {"warmup_steps": 3, "rho": 0.0}])
def test_amuse(options):
    problem = Problem()
    optimizer = AMUSE(problem.group, weight_decay=0.5, **options)
    problem.train(optimizer)
    problem.assert_x_and_y(optimizer, problem.run_reference(reference.run_amuse, optimizer.defaults))


def test_ademamix():
    problem = Problem()
    optimizer = AdEMAMix(problem.params, beta3=0.99, alpha=5.0, beta3_warmup=10, alpha_warmup=7, weight_decay=0.5)
    problem.train(optimizer)
    problem.assert_weights_close(problem.run_reference(reference.run_ademamix, optimizer.defaults), 1e-6)


@pytest.mark.parametrize("scale", [1.0, 1e-2], ids=["above the lower bound", "at the lower bound"])
def test_kl_soap(scale):
    problem = Problem([(6, 6), (11, 12), (12, 11)], scale=scale)  # near square, so the first bases are unique
    optimizer = KLSOAP(problem.params, betas=(0.8, 0.7), weight_decay=0.5, check_every=3)
    problem.train(optimizer)
    problem.assert_weights_close(problem.run_reference(reference.run_kl_soap, optimizer.defaults))


@pytest.mark.parametrize(
    "build_optimizer", [partial(FOAM, damping="relative", weight_decay=0), partial(SFFOAM, weight_decay=0)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_under_relative_damping_the_gradients_scale_changes_no_refresh_and_no_direction(build_optimizer, dtype):
    results = []
    for scale in (1.0, 2.0**10):
        problem = Problem(steps=40, scale=scale, dtype=dtype)
        optimizer = build_optimizer(problem.group, check_every=2)
        problem.train(optimizer)
        results.append((problem, optimizer.factor_stats()))
    (small, first), (large, second) = results
    large.assert_weights_close(small.params, 1e-3 if dtype == torch.float32 else 1e-7)
    assert [f.refreshes for f in first] == [f.refreshes for f in second] and any(f.refreshes < f.checks for f in first)
    assert [f.mean_eigenvalue * 2**20 for f in first] == pytest.approx([f.mean_eigenvalue for f in second], rel=1e-4)


def test_a_factor_with_zero_scale_has_the_identity_as_its_root_and_refreshes_next():
    weight = torch.zeros(4, 6, requires_grad=True)
    optimizer = FOAM([weight], damping="relative", check_every=1, refresh=False)
    for weight.grad, refreshes in [(torch.zeros(4, 6), 1), (torch.eye(4, 6), 2), (torch.ones(4, 6), 2)]:
        optimizer.step()
        assert [factor.refreshes for factor in optimizer.factor_stats()] == [refreshes] * 2
        assert refreshes > 1 or torch.equal(optimizer.state[weight]["tiles"][0]["left_root"], torch.eye(4))


def test_negative_eigenvalues_shift_the_spectrum(monkeypatch):
    original_eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", lambda a: (original_eigh(a)[0] - 0.01, original_eigh(a)[1]))
    problem = Problem([(6, 2)], steps=1)
    optimizer = FOAM(problem.group, check_every=1)
    problem.train(optimizer)
    g = problem.gradients[0][0]
    eigenvalues = optimizer.state[problem.params[0]]["tiles"][0]["left_eigenvalues"]
    np.testing.assert_allclose(eigenvalues, np.linalg.eigvalsh(g @ g.T), atol=1e-12)


@pytest.mark.slow
@given(pattern=st.lists(st.lists(st.booleans(), min_size=4, max_size=4), min_size=14, max_size=14))
def test_a_step_without_a_gradient_does_not_count(pattern):
    def has_gradient(step, index):
        return pattern[step][index]

    problem = Problem([(4, 6)] * 4)
    optimizer = SFNorMuon(problem.params, warmup_steps=4, polar="paper")
    problem.train(optimizer, has_gradient=has_gradient)
    problem.assert_x_and_y(
        optimizer, problem.run_reference(reference.run_sf_normuon, optimizer.defaults, has_gradient=has_gradient)
    )

    problem = Problem([(4, 6)] * 4)
    optimizer = FOAM(problem.params, check_every=3, eps=1e-3, max_eps=1e-2)
    problem.train(optimizer, has_gradient=has_gradient)
    problem.assert_weights_close(
        [
            weights
            for weights, _ in problem.run_reference(reference.run_foam, optimizer.defaults, has_gradient=has_gradient)
        ]
    )


@pytest.mark.parametrize("nesterov", [False, True])
def test_normuon(nesterov):
    problem = Problem()
    optimizer = NorMuon(problem.group, nesterov=nesterov, polar="paper")
    problem.train(optimizer)
    problem.assert_weights_close(problem.run_reference(reference.run_normuon, optimizer.defaults))


def test_soap():
    problem = Problem([(5, 5), (6, 5), (4, 5), (4, 1, 2, 2)])  # near square, or the first basis is not unique
    optimizer = SOAP(problem.params, check_every=3)
    problem.train(optimizer)
    problem.assert_weights_close(problem.run_reference(reference.run_soap, optimizer.defaults), 1e-7)


def test_muon_matches_torch():
    problem, reference_problem = (Problem([(48, 16), (16, 48), (32, 32)], dtype=torch.float32) for _ in range(2))
    problem.train(Muon(problem.params))
    reference_problem.train(torch.optim.Muon(reference_problem.params, adjust_lr_fn="match_rms_adamw"))
    problem.assert_weights_close(reference_problem.params, 0.05)  # torch iterates in bfloat16


@pytest.mark.parametrize(
    ("build_optimizer", "reference_options"),
    [
        (SFAdamW, {}),
        (lambda p: SFAdamW(p, warmup_steps=5, weight_decay=0.3), {"warmup_steps": 5, "weight_decay": 0.3}),
        (
            lambda p: SFNorMuon([{"params": p, "matrix": False}], warmup_steps=5, fallback_lr=0.02),
            {"lr": 0.02, "warmup_steps": 5, "weight_decay": 0.05, "betas": (0.95, 0.99)},
        ),
    ],
)
def test_sf_adamw_matches_the_schedulefree_package(build_optimizer, reference_options):
    problem, reference_problem = Problem(), Problem()
    optimizer, reference_optimizer = (
        build_optimizer(problem.params),
        schedulefree.AdamWScheduleFree(reference_problem.params, **reference_options),
    )
    reference_optimizer.train()
    for each_problem, each_optimizer in [(problem, optimizer), (reference_problem, reference_optimizer)]:
        each_problem.train(each_optimizer, lr_scheduler.StepLR(each_optimizer, 8))
    problem.assert_weights_close(reference_problem.params)
    optimizer.eval()
    reference_optimizer.eval()
    problem.assert_weights_close(reference_problem.params)


@pytest.mark.slow
def test_a_large_embedding_updated_in_strips_matches_adamw():
    problem, reference_problem = (Problem([(20_000, 60)], steps=3) for _ in range(2))
    problem.train(optimizer := Muon([{"params": problem.params, "matrix": False}]))
    reference_problem.train(torch.optim.AdamW(reference_problem.params, betas=(0.9, 0.95), weight_decay=0.1))
    problem.assert_weights_close(reference_problem.params)
    assert len(optimizer.state[problem.params[0]]["tiles"]) == 3


@pytest.mark.parametrize("optimizer_class", [FOAM, Muon, NorMuon, SOAP])
def test_the_fallback_is_adamw_and_keeps_its_rate_in_a_mixed_group(optimizer_class):
    problem, reference_problem = Problem([(7,), (3, 3)]), Problem([(7,), (3, 3)])
    optimizer = optimizer_class(problem.params, fallback_lr=0.03, weight_decay=0.2)
    reference_optimizer = torch.optim.AdamW(reference_problem.params, 0.03, betas=(0.9, 0.95), weight_decay=0.2)
    problem.train(optimizer, lr_scheduler.StepLR(optimizer, 8))
    reference_problem.train(reference_optimizer, lr_scheduler.StepLR(reference_optimizer, 8))
    torch.testing.assert_close(problem.params[0], reference_problem.params[0], rtol=0, atol=1e-12)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 0.05)])
def test_default_precision_stays_near_the_reference(device, dtype, tolerance):
    shapes = [(96, 32), (32, 96), (48, 48)]
    problem = Problem(shapes, dtype=dtype, device=device)
    optimizer = SFNorMuon(problem.params, polar="paper")
    problem.train(optimizer)
    problem.assert_x_and_y(optimizer, problem.run_reference(reference.run_sf_normuon, optimizer.defaults), tolerance)

    problem = Problem(shapes, dtype=dtype, device=device, scale=1e-3)
    optimizer = FOAM(problem.params, check_every=5)
    problem.train(optimizer)
    problem.assert_weights_close(
        [weights for weights, _ in problem.run_reference(reference.run_foam, optimizer.defaults)], tolerance
    )


def test_ill_conditioned_roots_are_not_applied_in_low_precision(monkeypatch):
    monkeypatch.setattr("optimizers.numerics.precision.has_fast_bfloat16", lambda device: True)
    left, right = (np.linalg.qr(np.random.default_rng(seed).normal(size=(24, 24)))[0] for seed in (1, 2))
    spectrum = np.logspace(0, -2.2, 24)

    def run_foam(matmul_dtype):
        problem = Problem([(24, 24)] * 2, steps=30, dtype=torch.float32)
        problem.gradients[0] = (left * spectrum) @ problem.gradients[0] @ (right * spectrum).T
        optimizer = FOAM(problem.params, check_every=4, matmul_dtype=matmul_dtype)
        problem.train(optimizer)
        return (
            problem,
            [weights for weights, _ in problem.run_reference(reference.run_foam, optimizer.defaults)],
            optimizer,
        )

    problem, expected, optimizer = run_foam(None)
    problem.assert_weights_close(expected, 0.03)
    assert [optimizer.state[p]["tiles"][0]["rounded_products"] < 2 for p in problem.params] == [True, False]
    problem, expected, _ = run_foam(torch.bfloat16)
    with pytest.raises(AssertionError):
        problem.assert_weights_close(expected, 0.1)
