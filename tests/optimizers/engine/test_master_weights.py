"""bfloat16 weights. The reference is the same optimizer on float32 weights, given the same gradients."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

from optimizers import Muon, SFAdamW, SFNorMuon
from runner.data.pytree import list_tensors
from tests.optimizers.helpers import (
    ALL_OPTIMIZERS,
    assert_equal,
    build_mlp,
    save_and_load,
)

every_optimizer = pytest.mark.parametrize("optimizer_class", ALL_OPTIMIZERS.values(), ids=ALL_OPTIMIZERS)
both_iterates = pytest.mark.parametrize("optimizer_class", [SFNorMuon, Muon])


def build_model(dtype=torch.bfloat16):
    """Has a channels-last kernel, a transposed kernel, and one layer that stays float32."""
    linear_layers = build_mlp()
    kernels = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last), nn.ConvTranspose1d(4, 3, 2)
    model = nn.Sequential(*kernels, *linear_layers).bfloat16().to(dtype)
    model[3].float()
    return model


def run_bfloat16_steps(model, optimizer, steps):
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for p in model.parameters():
            p.grad = torch.randn(p.shape, generator=generator).bfloat16().to(p)
        optimizer.step()


def assert_equal_after_rounding(model, reference):
    for p, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_equal(p, expected.to(p.dtype))


@every_optimizer
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_training_evaluation_and_resume_equal_float32(optimizer_class, mode):
    reference_optimizer = optimizer_class(reference := build_model(torch.float32))
    optimizer = optimizer_class(model := build_model())
    for steps in (range(3), range(3, 5)):
        run_bfloat16_steps(reference, reference_optimizer, steps)
        run_bfloat16_steps(model, optimizer, steps)
        with optimizer.averaged(), reference_optimizer.averaged():
            assert_equal_after_rounding(model, reference)
        assert sum(tensor.nbytes for tensor in list_tensors(dict(optimizer.state))) == optimizer.state_bytes()

        getattr(optimizer, mode)()
        weights, state = save_and_load([model.state_dict(), optimizer.state_dict()])
        optimizer = optimizer_class(model := build_model())
        optimizer.load_state_dict(state)
        model.load_state_dict(weights)
        optimizer.train()
        assert_equal_after_rounding(model, reference)
    for p, expected in zip(model.parameters(), reference.parameters(), strict=True):
        assert_equal(optimizer.state[p].get("master", p), expected)


@both_iterates
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_distributed_checkpoint_keeps_the_master(tmp_path, optimizer_class, mode):
    optimizer, resumed_optimizer = optimizer_class(model := build_model()), optimizer_class(resumed := build_model())
    run_bfloat16_steps(model[1:], optimizer, range(3))  # the first layer has no state yet
    getattr(optimizer, mode)()
    dcp.save(dict(enumerate(get_state_dict(model, optimizer))), checkpoint_id=tmp_path)
    state = dict(zip("01", get_state_dict(resumed, resumed_optimizer), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(resumed, resumed_optimizer, model_state_dict=state["0"], optim_state_dict=state["1"])
    for each_model, each_optimizer in [(model, optimizer), (resumed, resumed_optimizer)]:
        each_optimizer.train()
        run_bfloat16_steps(each_model, each_optimizer, range(3, 6))
    assert_equal(resumed_optimizer.state_dict()["state"], optimizer.state_dict()["state"])


def test_updates_below_the_bfloat16_resolution_accumulate():
    optimizer = Muon([weight := nn.Parameter(torch.ones(3, dtype=torch.bfloat16))], lr=1e-3, weight_decay=0)
    weight.grad = torch.ones_like(weight)
    for _ in range(125):  # the spacing below 1 is 3.9e-3
        optimizer.step()
    assert weight.tolist() == [0.875] * 3


@both_iterates
@pytest.mark.parametrize("evaluate_first", [False, True])
def test_edited_elements_replace_the_master_and_the_others_keep_their_precision(optimizer_class, evaluate_first):
    models = build_model(), build_model(torch.float32)
    for model in models:
        run_bfloat16_steps(model, optimizer := optimizer_class(model), range(3))
        model[4].weight.data[2, 3] = 5.0
        model[2].load_state_dict({name: torch.full_like(p, 2.0) for name, p in model[2].named_parameters()})
        if evaluate_first:
            optimizer.eval(), optimizer.train()
        run_bfloat16_steps(model, optimizer, range(3, 6))
    assert_equal_after_rounding(*models)


@both_iterates
def test_weights_loaded_in_eval_mode_replace_the_master(optimizer_class):
    models = build_model(), build_model(torch.float32)
    for model in models:
        run_bfloat16_steps(model, optimizer := optimizer_class(model), range(3))
        optimizer.eval()
        model.load_state_dict({name: value + 1 for name, value in build_model().bfloat16().state_dict().items()})
        optimizer.train()
        run_bfloat16_steps(model, optimizer, range(3, 6))
    assert_equal_after_rounding(*models)


def test_x_rounded_the_other_way_on_another_device_is_no_rollback():
    optimizer = SFAdamW([weight := nn.Parameter(torch.ones(2, dtype=torch.bfloat16))])
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    optimizer.eval()
    midpoint = 1 + 2**-8  # rounds down to 1
    optimizer.state[weight]["y"].fill_(midpoint), optimizer.state[weight]["z"].fill_(midpoint)
    weight.data.fill_(1 + 2**-7)
    optimizer.train()
    assert optimizer.state[weight]["z"].tolist() == [midpoint] * 2


@both_iterates
def test_a_cast_between_steps_leaves_no_stale_master(optimizer_class):
    run_bfloat16_steps(model := build_model(), optimizer := optimizer_class(model), range(3))
    loaded = optimizer_class(other_model := copy.deepcopy(model).float())
    loaded.load_state_dict(optimizer.state_dict())
    for dtype in (torch.float32, torch.bfloat16):
        run_bfloat16_steps(model.to(dtype), optimizer, range(3))
        run_bfloat16_steps(other_model.to(dtype), loaded, range(3))
        assert_equal(optimizer.state_dict()["state"], loaded.state_dict()["state"])
        assert ("master" in optimizer.state[model[0].weight]) == (dtype == torch.bfloat16)
