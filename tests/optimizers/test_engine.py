"""The optimizers in a user's training loop."""

import copy
import subprocess
import sys
from collections import Counter
from functools import partial, partialmethod

import pytest
import torch
from torch import nn

from optimizers import FOAM, SOAP, Muon, NorMuon, SFAdamW, SFNorMuon, Shampoo
from optimizers.numerics import linalg
from tests.optimizers.helpers import (
    MAIN_OPTIMIZERS,
    MetaOnlyMode,
    assert_equal,
    build_mlp,
    get_matrix_rule_names,
    run_steps,
)


class MixedModel(nn.Module):
    def __init__(self, tied):
        super().__init__()
        self.pos_embed, self.summary = nn.Parameter(torch.zeros(5, 8)), nn.Parameter(torch.zeros(1, 4, 8))
        self.w_compose, self.embedding_weight = nn.Parameter(torch.zeros(8, 8)), nn.Parameter(torch.zeros(8, 8))
        self.pos_embeds = nn.ParameterList([torch.zeros(5, 8)])
        self.embedding, self.conv = nn.Embedding(20, 8), nn.Conv2d(3, 8, 3)
        self.norm, self.head = nn.LayerNorm((5, 8)), nn.Linear(8, 20)
        self.attention = nn.MultiheadAttention(8, 2)
        if tied:
            self.head.weight = self.embedding.weight


def test_routing_by_role():
    hidden = {"w_compose", "conv.weight", "attention.in_proj_weight", "attention.out_proj.weight"}
    assert get_matrix_rule_names(SFNorMuon(MixedModel(tied=True))) == hidden
    assert get_matrix_rule_names(SFNorMuon(MixedModel(tied=False))) == hidden
    corrected = SFNorMuon(MixedModel(tied=False), fallback=["*.out_proj", "!head"])
    assert get_matrix_rule_names(corrected) == hidden ^ {"attention.out_proj.weight", "head.weight"}
    assert get_matrix_rule_names(FOAM(MixedModel(tied=True), fallback=["conv"])) == hidden - {"conv.weight"}
    assert (
        get_matrix_rule_names(FOAM(model := MixedModel(tied=True), routing="all"))
        == dict(model.named_parameters()).keys()
    )


def test_routing_by_shape():
    assert get_matrix_rule_names(Muon(build_mlp().named_parameters())) == {"0.weight", "2.weight", "3.weight"}


def test_a_tied_weight_is_updated_once():
    tied, untied = MixedModel(tied=True), nn.Embedding(20, 8)
    untied.load_state_dict(tied.embedding.state_dict())
    for model, weight in [(tied, tied.head.weight), (untied, untied.weight)]:
        weight.grad = torch.ones(20, 8)
        SFNorMuon(model).step()
    assert_equal(tied.head.weight, untied.weight)


def test_averaged_does_not_change_the_training_trajectory():
    def enter_averaged_twice():
        with optimizer.averaged(), optimizer.averaged():
            assert not optimizer.training

    optimizer = SFNorMuon(model := build_mlp())
    assert_equal(
        run_steps(model, optimizer, after_step=enter_averaged_twice),
        run_steps(other_optimizer := build_mlp(), SFNorMuon(other_optimizer)),
    )


def test_train_and_eval_modes():
    optimizer = SFNorMuon(model := build_mlp())
    y = copy.deepcopy(run_steps(model, optimizer))
    with pytest.raises(KeyError), optimizer.averaged():
        raise KeyError
    assert_equal(model.state_dict(), y)
    optimizer.eval()
    with optimizer.averaged():
        pass
    assert not torch.equal(model[0].weight, y["0.weight"])
    with pytest.raises(RuntimeError, match="eval mode"):
        optimizer.step()
    optimizer.train()
    assert_equal(model.state_dict(), y)


@pytest.mark.parametrize("build_optimizer", MAIN_OPTIMIZERS)
def test_closures_scalers_and_autocast_change_nothing(build_optimizer):
    def compute_loss(model):
        return model(torch.ones(3, 6)).square().sum()

    def run_closure():
        (value := compute_loss(models[1])).backward()
        return value

    models = [build_mlp() for _ in range(3)]
    optimizers, scaler = [build_optimizer(model) for model in models], torch.amp.GradScaler("cpu", init_scale=4)
    for _ in range(4):
        (expected := compute_loss(models[0])).backward()
        with torch.autocast("cpu"):
            optimizers[0].step()
        assert optimizers[1].step(run_closure) == expected
        for factor in (torch.inf, 1):  # the scaler skips the first
            scaler.scale(compute_loss(models[2]) * factor).backward()
            scaler.step(optimizers[2])
            scaler.update()
            for optimizer in optimizers:
                optimizer.zero_grad()
    assert_equal(models[0].state_dict(), models[1].state_dict())
    assert_equal(models[0].state_dict(), models[2].state_dict())


@pytest.mark.parametrize("build_optimizer", MAIN_OPTIMIZERS)
def test_a_tensor_added_or_unfrozen_later_starts_at_step_1(build_optimizer):
    expected = run_steps(fresh := build_mlp()[0], build_optimizer(fresh.parameters()))
    added, unfrozen, model = build_mlp()[0], build_mlp()[0].requires_grad_(False), build_mlp()
    optimizer = build_optimizer([*model.parameters(), *unfrozen.parameters()])
    run_steps(model, optimizer, steps=3)
    optimizer.zero_grad()
    optimizer.add_param_group({"params": added.parameters()})
    assert_equal(run_steps(added, optimizer), expected)
    optimizer.zero_grad()
    assert_equal(run_steps(unfrozen.requires_grad_(), optimizer), expected)


@pytest.mark.parametrize("build_optimizer", [SFNorMuon, lambda model: FOAM(model, check_every=2, block_size=5)])
@pytest.mark.parametrize("outputs", [1, 6])
def test_channels_last_kernels(build_optimizer, outputs):
    contiguous = nn.Conv2d(3, outputs, 2)
    channels_last = copy.deepcopy(contiguous).to(memory_format=torch.channels_last)
    assert_equal(
        run_steps(channels_last, build_optimizer(channels_last.parameters())),
        run_steps(contiguous, build_optimizer(contiguous.parameters())),
    )


@pytest.mark.parametrize("build_optimizer", MAIN_OPTIMIZERS)
def test_a_loaded_state_does_not_alias_its_source(build_optimizer):
    optimizer = build_optimizer(model := build_mlp())
    run_steps(model, optimizer)
    other_optimizer = build_optimizer(other_model := copy.deepcopy(model))
    for _ in range(2):
        other_optimizer.load_state_dict(optimizer.state_dict())
    assert_equal(run_steps(model, optimizer), run_steps(other_model, other_optimizer))


def test_an_open_autocast_scope_sees_the_switch_to_x():
    run_steps(model := build_mlp(), optimizer := SFNorMuon(model, lr=0.3))
    with torch.no_grad(), torch.autocast("cpu"):
        at_y = model(torch.ones(6))
        with optimizer.averaged():
            assert not torch.equal(model(torch.ones(6)), at_y)
        assert torch.equal(model(torch.ones(6)), at_y)


@pytest.mark.parametrize("build_optimizer", MAIN_OPTIMIZERS)
def test_externally_replaced_or_cleared_state_takes_effect(build_optimizer):
    def replace_state_by_copy():
        for p, state in offloaded.state.items():
            offloaded.state[p] = copy.deepcopy(state)

    offloaded, reference = build_optimizer(model := build_mlp()), build_optimizer(other_model := build_mlp())
    assert_equal(run_steps(model, offloaded, after_step=replace_state_by_copy), run_steps(other_model, reference))
    assert_equal(
        *(
            optimizer.state[module[0].weight]["tiles"][0]["momentum"]
            for optimizer, module in [(offloaded, model), (reference, other_model)]
        )
    )
    offloaded.state.clear()
    assert_equal(run_steps(model, offloaded), run_steps(other_model, build_optimizer(other_model)))


def test_state_sizes():
    model = nn.Sequential(nn.Embedding(50_000, 64), nn.Linear(64, 256), nn.Linear(256, 10)).to("meta")
    weights = 4 * sum(p.numel() for p in model.parameters())
    assert SFNorMuon(model).state_bytes() == 2 * weights + 4 * 256
    assert FOAM(model).state_bytes() < 3 * weights
    assert FOAM(model, routing="all").state_bytes() < 4 * 3 * 50_000 * 1024 * 1.1  # blocks, not a 50,000² factor


@pytest.mark.parametrize(
    ("build_optimizer", "message"),
    [
        (lambda model: SFNorMuon(model.half()), r"not torch.float16: .*model\.bfloat16\(\)"),
        (lambda model: Muon([torch.ones(2, 2, dtype=torch.cfloat, requires_grad=True)]), "complex weights are not"),
        (lambda model: SFNorMuon(model, lr=-1), "lr must be"),
        (lambda model: SFNorMuon(model, betas=(1.0, 0.9)), "betas must be"),
        (lambda model: SFNorMuon(model, polar="quick"), "polar must be one of"),
        (lambda model: SFNorMuon(model, fallback=["heda"]), "heda"),
        (lambda model: SFNorMuon([{"params": model.parameters(), "momentum": 2}]), "momentum must be"),
        (lambda model: FOAM(model, eps=1e-6, max_eps=1e-7), "max_eps"),
        (lambda model: FOAM(model, check_every=0), "check_every must be"),
        (lambda model: FOAM(model, routing="some"), "routing must be"),
        (lambda model: FOAM(model).load_state_dict(Shampoo(model).state_dict()), "not saved by FOAM"),
        (lambda model: NorMuon(model).load_state_dict(SFNorMuon(model).state_dict()), "not saved by NorMuon"),
    ],
)
def test_invalid_arguments_raise(build_optimizer, message):
    with pytest.raises(ValueError, match=message):
        build_optimizer(build_mlp())


@pytest.mark.parametrize("failing_dtypes", [[torch.float32], [torch.float32, torch.float64]])
def test_a_failed_eigh_is_retried_then_counted(monkeypatch, failing_dtypes):
    def simulate_eigh_failure(matrix):
        if matrix.dtype in failing_dtypes:
            raise torch.linalg.LinAlgError
        return original_eigh(matrix)

    original_eigh = torch.linalg.eigh
    optimizer = Shampoo(model := build_mlp(), check_every=2)
    run_steps(model, optimizer, steps=2)
    basis = optimizer.state[model[0].weight]["tiles"][0]["left_basis"]
    before = basis.clone()
    monkeypatch.setattr(torch.linalg, "eigh", simulate_eigh_failure)
    assert all(weight.isfinite().all() for weight in run_steps(model, optimizer, steps=2).values())
    assert optimizer.metrics()["foam/eigh_failures"] == (4 if len(failing_dtypes) == 2 else 0)
    assert torch.equal(basis, before) == (len(failing_dtypes) == 2)


@pytest.mark.parametrize("fault", ["error", "NaN result"])
def test_a_failure_in_a_batch_affects_only_its_matrix(monkeypatch, fault):
    def fail_on_large_float32(stack):
        assert stack.isfinite().all()
        is_failing = (stack.abs().amax(dim=(1, 2)) > 100) & (stack.dtype == torch.float32)
        if fault == "error" and is_failing.any():
            raise torch.linalg.LinAlgError
        values, vectors = original_eigh(stack)
        return values.masked_fill(is_failing[:, None], torch.nan), vectors

    original_eigh = torch.linalg.eigh
    monkeypatch.setattr(torch.linalg, "eigh", fail_on_large_float32)
    matrix = torch.tensor([[2.0, 1.0], [1.0, 2.0]])
    stack = torch.stack([matrix, 1000 * matrix, torch.nan * matrix, 2 * matrix])
    values, vectors, succeeded = linalg.eigh(stack)
    assert succeeded == [True, True, False, True]
    torch.testing.assert_close(values[succeeded], torch.tensor([[1.0, 3.0], [1000.0, 3000.0], [2.0, 6.0]]))
    torch.testing.assert_close((vectors * values[:, None] @ vectors.mT)[succeeded], stack[succeeded])


@pytest.mark.parametrize(
    ("optimizer_class", "size", "expected_eigh_calls"),
    [(partial(FOAM, check_every=1, tau=1e-6), 8, 4), (SOAP, 8, 2), (SFNorMuon, 160, 0)],
    ids=["FOAM", "SOAP", "SFNorMuon"],
)
def test_decompositions_and_device_reads_do_not_grow_with_a_stack(
    monkeypatch, optimizer_class, size, expected_eigh_calls
):
    def count_calls(matrix_count):
        def record_call(function, *arguments):
            counts[function.__name__] += 1
            return function(*arguments)

        counts = Counter()
        model = torch.nn.ParameterList(torch.zeros(size, size) for _ in range(matrix_count))
        optimizer = optimizer_class(list(model))
        with monkeypatch.context() as patch:
            patch.setattr(torch.linalg, "eigh", partial(record_call, torch.linalg.eigh))
            for name in ("tolist", "item", "__bool__", "__float__"):
                patch.setattr(torch.Tensor, name, partialmethod(partial(record_call, getattr(torch.Tensor, name))))
            run_steps(model, optimizer, steps=2)
        return counts

    counts = count_calls(6)
    assert counts == count_calls(1) and counts["linalg_eigh"] == expected_eigh_calls and counts["tolist"]


def test_the_callers_precision_settings_are_kept():
    backends = torch.backends.mkldnn.matmul, torch.backends.cuda.matmul
    before = [backend.fp32_precision for backend in backends]
    run_steps(model := build_mlp(), FOAM(model, check_every=2))
    assert [backend.fp32_precision for backend in backends] == before
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_class", [SFNorMuon, SFAdamW, Muon, FOAM, Shampoo, SOAP])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_step_between_checks_does_not_synchronize_or_leave_its_device(optimizer_class, dtype):
    """A meta tensor has no values, so reading one raises."""
    run_steps(model := build_mlp(), optimizer := optimizer_class(model), steps=21)  # past the first check
    meta_optimizer = optimizer_class(other_model := build_mlp().to("meta", dtype))
    meta_optimizer.load_state_dict(optimizer.state_dict())
    for p in other_model.parameters():
        p.grad = torch.empty_like(p)
    with MetaOnlyMode():
        meta_optimizer.step()
        meta_optimizer.step()
    assert meta_optimizer.state[other_model[0].weight]["step"] == 23


@pytest.mark.slow
def test_the_package_imports_only_torch():
    program = "import sys, torch; before = set(sys.modules); import optimizers; print(*set(sys.modules) - before)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout.split()
    assert {name.split(".")[0] for name in loaded} - sys.stdlib_module_names <= {"optimizers", "torch"}
