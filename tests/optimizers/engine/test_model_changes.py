"""What a user's loop does to the model between steps: new parameters, in-place edits, BatchNorm and torch.compile."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from optimizers import AMUSE, SFFOAM, Muon, SFAdamW, SFNorMuon, route
from optimizers.engine.edits import CHECK_INTERVAL
from tests.optimizers.helpers import (
    MAIN_OPTIMIZERS,
    assert_equal,
    build_batch_norm_model,
    build_mlp,
    run_steps,
)


@pytest.mark.parametrize("optimizer_class", MAIN_OPTIMIZERS)
def test_a_replaced_head_raises_until_it_is_added_to_a_group(optimizer_class):
    run_steps(model := build_mlp(), optimizer := optimizer_class(model), steps=2)
    optimizer.zero_grad()
    model[3] = nn.Linear(12, 5)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"3\.weight \(and 1 more\) joined the module.*add_param_group"):
        run_steps(model, optimizer)
    assert_equal(model.state_dict(), before)
    optimizer.add_param_group({"params": model[3].parameters(), "matrix": False})
    assert not torch.equal(run_steps(model, optimizer)["3.weight"], before["3.weight"])


def test_frozen_additions_and_parameters_removed_from_a_group_are_allowed():
    optimizer = SFNorMuon(model := build_mlp())
    removed = optimizer.param_groups[0]["params"].pop(0)
    model.append(nn.Linear(2, 2).requires_grad_(False))
    model(torch.ones(6)).sum().backward()
    optimizer.step()
    assert removed is model[0].weight and torch.equal(removed, build_mlp()[0].weight)
    assert not torch.equal(model[2].weight, build_mlp()[2].weight)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("optimizer_class", [SFNorMuon, SFAdamW, SFFOAM, AMUSE])
def test_a_clamp_that_activates_late_raises(optimizer_class, dtype):
    """As CLIP clamps its logit scale."""
    scale = nn.Parameter(torch.tensor(3.0, dtype=dtype))
    optimizer = optimizer_class([("logit_scale", scale)], lr=0.3, warmup_steps=1)
    scale.grad, clamp_count = -torch.ones_like(scale), 0
    while clamp_count < 3:
        with optimizer.averaged():
            assert scale <= math.log(100)
        optimizer.step()
        clamp_count += bool(scale > math.log(100))
        scale.data.clamp_(max=math.log(100))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="logit_scale was repeatedly modified in place"), optimizer.averaged():
            pass
    assert optimizer.training


EDITS = {
    "clamp": lambda p: p.data.clamp_(-0.1, 0.1),
    "mask of the last row": lambda p: p.detach()[-1].zero_(),
    "rebinding": lambda p: setattr(p, "data", p.data.triu()),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
@pytest.mark.parametrize("first_edit_step", [1, 10])
def test_a_recurring_edit_stops_training_without_an_evaluation(edit, first_edit_step):
    optimizer = SFAdamW(model := nn.Linear(32, 32))
    run_steps(model, optimizer, steps=first_edit_step - 1)
    with pytest.raises(RuntimeError, match="weight was repeatedly modified"):
        run_steps(model, optimizer, steps=2 * CHECK_INTERVAL, after_step=lambda: edit(model.weight))


@pytest.mark.parametrize("period", [4, 100])
def test_an_infrequent_mask_of_the_last_rows_raises(period):
    optimizer = SFAdamW(model := nn.Linear(32, 32))
    for _ in range(3):
        run_steps(model, optimizer, steps=period)
        model.weight.data[16:] = 0
    with pytest.raises(RuntimeError, match="weight was repeatedly modified"):
        optimizer.eval()


def test_a_scheduled_optimizer_accepts_a_recurring_edit():
    optimizer = Muon(model := build_mlp())
    run_steps(model, optimizer, after_step=lambda: model[0].weight.data.clamp_(-0.125, 0.125))
    with optimizer.averaged():
        assert model[0].weight.abs().max() == 0.125


def test_occasional_loads_and_edits_that_change_nothing_are_allowed():
    def perturb_and_restore():
        model.weight.data.add_(0.05).sub_(0.05).clamp_(-100, 100)

    torch.manual_seed(0)
    optimizer = SFAdamW(model := nn.Linear(8, 8))
    for _ in range(2):
        run_steps(model, optimizer, steps=2 * CHECK_INTERVAL, after_step=perturb_and_restore)
        model.load_state_dict(loaded := nn.Linear(8, 8).state_dict())
    with optimizer.averaged():
        pass
    assert_equal(model.state_dict(), loaded)


def test_torch_prune_masks_the_averaged_weights():
    optimizer = SFNorMuon(model := build_mlp())
    for step in range(8):
        if step == 2:
            prune.l1_unstructured(model[2], "weight", amount=0.5)
        model(torch.randn(4, 6)).square().mean().backward()
        optimizer.step()
    with optimizer.averaged():
        model(torch.ones(6))
        assert (model[2].weight == 0).float().mean() == 0.5


@pytest.mark.parametrize("is_routed", [False, True])
@pytest.mark.parametrize("model_is_training", [True, False])
def test_batch_norm_requires_batches(model_is_training, is_routed):
    model = build_batch_norm_model()
    optimizer = SFNorMuon(route(model) if is_routed else model)
    with optimizer.averaged():  # before the first step x equals y
        pass
    y = copy.deepcopy(run_steps(model, optimizer))
    model.train(model_is_training)
    with pytest.raises(ValueError, match=r"layer '2'.*`batches`"), optimizer.averaged():
        pass
    with pytest.raises(ValueError, match="`batches`"):
        optimizer.eval()
    with pytest.raises(ValueError, match="no batches"):
        optimizer.eval([])
    assert optimizer.training and model[2].training == model_is_training
    assert_equal(model.state_dict(), y)
    optimizer.eval(keep_statistics=True)
    assert not torch.equal(model[0].weight, y["0.weight"])


@pytest.mark.parametrize(("optimizer_class", "norm_is_training"), [(SFNorMuon, False), (Muon, True)])
def test_frozen_batch_norm_and_scheduled_optimizers_need_no_batches(optimizer_class, norm_is_training):
    optimizer = optimizer_class(model := build_batch_norm_model())
    model[2].train(norm_is_training)
    run_steps(model, optimizer)
    model.eval()
    with optimizer.averaged():
        assert not optimizer.training


@pytest.mark.slow
@pytest.mark.parametrize("optimizer_class", MAIN_OPTIMIZERS)
def test_torch_compile_around_step_equals_eager(optimizer_class):
    optimizer = optimizer_class(model := build_mlp())
    optimizer.step = torch.compile(optimizer.step)
    assert_equal(run_steps(model, optimizer), run_steps(other_model := build_mlp(), optimizer_class(other_model)))
