"""Compatibility with torch's checkpointing, hooks and schedulers, and with common usage of its optimizers."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from omegaconf import OmegaConf
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict

import optimizers
from optimizers import (
    FOAM,
    ScheduleFree,
    SFNorMuon,
    UpdateRule,
)
from tests.conftest import ROOT
from tests.optimizers.engine import rerouted
from tests.optimizers.helpers import (
    ALL_OPTIMIZERS,
    BUILT_IN_OPTIMIZERS,
    MAIN_OPTIMIZERS,
    assert_equal,
    build_batch_norm_model,
    build_mlp,
    run_steps,
    save_and_load,
)

main_optimizers = pytest.mark.parametrize("build_optimizer", MAIN_OPTIMIZERS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("option", [None, "flatten_optimizer_state_dict", "full_state_dict"])
@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("build_optimizer", ALL_OPTIMIZERS.values(), ids=ALL_OPTIMIZERS)
def test_distributed_checkpoint_resumes_exactly(tmp_path, build_optimizer, mode, option):
    options = StateDictOptions(**{option: True} if option else {})
    model, resumed = build_mlp(), build_mlp()
    for module in (model, resumed):
        module.unused = nn.Linear(3, 3)
    first, second = build_optimizer(model), build_optimizer(resumed)
    run_steps(model[:4], first)
    getattr(first, mode)()
    dcp.save(dict(enumerate(get_state_dict(model, first, options=options))), checkpoint_id=tmp_path)
    state = dict(zip("01", get_state_dict(resumed, second, options=options), strict=True))
    dcp.load(state, checkpoint_id=tmp_path)
    set_state_dict(resumed, second, model_state_dict=state["0"], optim_state_dict=state["1"], options=options)

    assert second.training == (mode == "train") and second.metrics() == first.metrics()
    first.train(), second.train()
    assert_equal(run_steps(resumed, second), run_steps(model, first))
    assert second.metrics() == first.metrics()


@main_optimizers
@pytest.mark.parametrize("change", ["appended", "swapped", "resized in place"])
def test_a_new_parameter_starts_at_step_1(build_optimizer, change):
    optimizer = build_optimizer((model := build_mlp()).parameters())
    run_steps(model, optimizer, steps=3)
    optimizer.zero_grad()
    new, params = nn.ParameterList([torch.ones(5, 7)]), optimizer.param_groups[0]["params"]
    expected = run_steps(fresh := copy.deepcopy(new), build_optimizer(fresh.parameters()))
    if change == "resized in place":
        params[0].data = new[0].data
        new[0] = params[0]
    else:
        params[0 : int(change == "swapped")] = [new[0]]
    assert_equal(run_steps(new, optimizer), expected)
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    assert len(optimizer.state) == len(params)


@main_optimizers
def test_appending_a_parameter_preserves_existing_state(build_optimizer):
    optimizer, other_optimizer = build_optimizer(model := build_mlp()), build_optimizer(other_model := build_mlp())
    run_steps(model, optimizer), run_steps(other_model, other_optimizer)
    optimizer.param_groups[0]["params"].append(nn.Parameter(torch.ones(12, 12)))
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(3))]})  # with no name, beside groups with names
    assert_equal(run_steps(model, optimizer), run_steps(other_model, other_optimizer))


@pytest.mark.parametrize("betas", [(0.9, 0.95), (0.0, 0.95)])
def test_weights_that_are_loaded_in_eval_mode_are_kept(betas):
    optimizer = SFNorMuon(model := build_mlp(), betas=betas)
    best = copy.deepcopy(run_steps(model, optimizer))
    run_steps(model, optimizer)
    optimizer.eval()
    model.load_state_dict(best)
    optimizer.train()
    assert_equal(model.state_dict(), best)
    with optimizer.averaged():
        assert_equal(model.state_dict(), best)
        model.load_state_dict(build_mlp().state_dict())  # `averaged` always restores y
    assert_equal(model.state_dict(), best)


@pytest.mark.parametrize("build_optimizer", BUILT_IN_OPTIMIZERS.values(), ids=BUILT_IN_OPTIMIZERS)
@pytest.mark.parametrize("shape", [(1, 6), (12, 1), (6, 12), (12, 16), (8, 6)])
def test_a_mismatched_state_raises_and_changes_nothing(build_optimizer, shape):
    def build_trained_optimizer(shape):
        model = nn.ParameterDict({"weight": torch.ones(shape)})
        run_steps(model, optimizer := build_optimizer([{"params": model.named_parameters(), "matrix": True}]))
        return optimizer

    optimizer = build_trained_optimizer((12, 6))
    before = copy.deepcopy(optimizer.state_dict())
    with pytest.raises(ValueError, match=r"does not fit weight, of shape \(12, 6\)"):
        optimizer.load_state_dict(build_trained_optimizer(shape).state_dict())
    assert_equal(optimizer.state_dict()["state"], before["state"])


@main_optimizers
def test_names_are_validated_and_a_modules_tensors_are_matched_by_name(build_optimizer):
    def build_model(names):
        return nn.ModuleDict({name: build_mlp()[2] for name in names})

    first = build_optimizer(source := build_model(["a", "b", "head"]))
    run_steps(source, first)
    state = first.state_dict()
    with pytest.raises(ValueError, match=r"it has b\.weight where the optimizer has c\.weight"):
        build_optimizer(build_model(["a", "c", "head"])).load_state_dict(state)
    with pytest.raises(ValueError, match=r"it has a\.weight where the optimizer has b\.weight"):
        build_optimizer(optimizers.route(build_model(["b", "a", "head"]))).load_state_dict(state)
    second = build_optimizer(wrapped := nn.ModuleDict({"module": build_model(["b", "a", "head"])}))  # as under DDP
    second.load_state_dict(state)
    assert_equal(*(o.state[m.a.weight]["tiles"][0]["momentum"] for o, m in [(first, source), (second, wrapped.module)]))


@pytest.mark.parametrize("build_optimizer", ALL_OPTIMIZERS.values(), ids=ALL_OPTIMIZERS)
def test_maximize_negates_the_gradient(build_optimizer):
    optimizer = build_optimizer([{"params": (model := build_mlp()).parameters(), "maximize": True}])
    other_optimizer = build_optimizer((other_model := build_mlp()).parameters())
    other_optimizer.register_step_pre_hook(lambda *_: [p.grad.neg_() for p in other_model.parameters()] and None)
    assert_equal(run_steps(model, optimizer), run_steps(other_model, other_optimizer))


@main_optimizers
def test_betas_may_be_hydras_list(build_optimizer):
    optimizer = build_optimizer(model := build_mlp(), betas=OmegaConf.create([0.8, 0.9]))
    assert_equal(
        run_steps(model, optimizer),
        run_steps(other_model := build_mlp(), build_optimizer(other_model, betas=(0.8, 0.9))),
    )
    assert save_and_load(optimizer.state_dict())["param_groups"][0]["betas"] == (0.8, 0.9)


@main_optimizers
def test_hooks_see_the_full_state(build_optimizer):
    def set_step_to_3(optimizer, state):
        return state | {"state": {key: param_state | {"step": 3} for key, param_state in state["state"].items()}}

    run_steps(model := build_mlp(), first := build_optimizer(model))
    second, hook_results = build_optimizer(build_mlp()), []
    first.register_state_dict_post_hook(lambda _, state: hook_results.append(list(state["state"][0]["tiles"])))
    second.register_load_state_dict_pre_hook(set_step_to_3)
    second.register_load_state_dict_post_hook(
        lambda o: hook_results.append([state["step"] for state in o.state.values()])
    )
    second.load_state_dict(first.state_dict())
    assert hook_results == [["0"], [3] * 8]


@main_optimizers
def test_the_state_is_cast_with_the_model_to_float64(build_optimizer):
    run_steps(model := build_mlp(), optimizer := build_optimizer(model))
    loaded = build_optimizer(other_model := copy.deepcopy(model).double())
    loaded.load_state_dict(optimizer.state_dict())
    assert_equal(run_steps(model.double(), optimizer), run_steps(other_model, loaded))


def test_any_direction_can_be_schedule_free():
    """With `interpolation` 0, y equals z, which equals the weights of FOAM with the same `momentum`."""

    class AveragedFOAM(FOAM):
        matrix_rule = UpdateRule(FOAM.matrix_rule.direction, ScheduleFree(), fixed={"momentum": 0.7})

    models = build_mlp()[0].double(), build_mlp()[0].double()
    common = {"check_every": 2, "routing": "all"}
    expected = run_steps(models[0], FOAM(models[0], betas=(0.7, 0.9), **common))
    torch.testing.assert_close(run_steps(models[1], AveragedFOAM(models[1], betas=(0.0, 0.9), **common)), expected)


@pytest.mark.parametrize("name", rerouted.FORMAT1_OPTIONS)
def test_a_format1_state_resumes_under_its_saved_routing(name):
    """The file holds what release 0.1.0 saved after step 3, and the weights that it reached. Never regenerate it."""
    saved = torch.load(ROOT / "tests" / "format1" / "states" / f"{name}.pt", weights_only=True)
    for steps in (range(4, 7), range(7, 10)):  # the second time, it has been saved again in the current format
        optimizer = getattr(optimizers, name)(model := rerouted.ReroutedModel(), **rerouted.FORMAT1_OPTIONS[name])
        fresh, scheduler = optimizer.routing(), torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        assert len(optimizer.param_groups) == len(scheduler.lr_lambdas)
        optimizer.train()
        rerouted.run_steps(model, optimizer, steps)
        saved |= save_and_load({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
    optimizer.eval()
    torch.testing.assert_close(model.state_dict(), saved["after_step_9"], rtol=0, atol=1e-6)
    changed = {name for name, route in optimizer.routing().items() if route != fresh[name]}
    assert changed == (set() if name == "SFAdamW" else {"experts", "up.weight", "lm_head.weight"})


@pytest.mark.parametrize("name", rerouted.FORMAT2_OPTIONS)
def test_a_format2_state_resumes(name):
    """The file holds the state that commit 27b4e40 saved after step 3, and its later weights. Never regenerate it."""
    saved = torch.load(ROOT / "tests" / "format2" / "states" / f"{name}.pt", weights_only=True)
    optimizer = getattr(optimizers, name)(model := rerouted.ReroutedModel(), **rerouted.FORMAT2_OPTIONS[name])
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    rerouted.run_steps(model, optimizer, range(4, 10))
    optimizer.eval()
    torch.testing.assert_close(model.state_dict(), saved["after_step_9"], rtol=0, atol=1e-6)


def test_a_layout_stays_with_its_tensor_when_another_joins_the_group():
    optimizer = SFNorMuon(rerouted.ReroutedModel())
    before = optimizer.routing()
    optimizer.param_groups[0]["params"].insert(0, nn.Parameter(torch.ones(2, 4, 3)))
    assert optimizer.routing() == before | {"param0": ("NorMuon", (2, 4, 3), (1, 2, 12), False)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_export_in_16_bits_is_no_rollback(dtype):
    optimizer = SFNorMuon(model := build_mlp())
    y = copy.deepcopy(run_steps(model, optimizer))
    with torch.inference_mode():
        optimizer.eval()
    model.to(dtype).float()
    optimizer.train()
    assert_equal(model.state_dict(), y)


def test_a_checkpoint_loaders_dummy_step_does_not_initialize_z():
    optimizer = SFNorMuon(model := build_mlp())
    get_state_dict(model, optimizer)
    model.load_state_dict(loaded := copy.deepcopy(run_steps(source := build_mlp(), SFNorMuon(source, lr=0.3))))
    with optimizer.averaged():
        assert_equal(model.state_dict(), loaded)
    torch.testing.assert_close(run_steps(model, optimizer, steps=1), loaded, rtol=0, atol=0.05)


def test_a_frozen_tensors_missing_state_raises():
    run_steps(model := build_mlp(), optimizer := SFNorMuon(model))
    model[0].requires_grad_(False)
    weights, state = copy.deepcopy(get_state_dict(model, optimizer))
    resumed = SFNorMuon(other_model := build_mlp())
    other_model[0].requires_grad_(False)
    with pytest.raises(ValueError, match=r"lacks 0\.weight, which was trained and then frozen"):
        set_state_dict(other_model, resumed, model_state_dict=weights, optim_state_dict=state)
    set_state_dict(other_model.requires_grad_(), resumed, model_state_dict=weights, optim_state_dict=state)
    optimizer.eval(), resumed.eval()
    assert_equal(other_model.state_dict(), model.state_dict())


@pytest.mark.parametrize("in_eval_mode", [False, True])
def test_averaged_recomputes_and_restores_batch_norm(in_eval_mode):
    optimizer = SFNorMuon(model := build_batch_norm_model(), lr=0.3)
    model(inputs := torch.randn(64, 4) + 1)
    y, rng_state = copy.deepcopy(run_steps(model, optimizer)), torch.get_rng_state()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(inputs, inputs), 16, shuffle=True)
    with optimizer.averaged(loader):
        model.train(not in_eval_mode)
        torch.testing.assert_close(model[2].running_mean, model[0](inputs).mean(dim=0))
    with optimizer.averaged(loader):
        torch.testing.assert_close(model[2].running_mean, model[0](inputs).mean(dim=0))
    with pytest.raises(ValueError, match="no batches"), optimizer.averaged([]):
        pass
    assert_equal(model.state_dict(), y)
    assert model[1].training == (not in_eval_mode) and torch.equal(rng_state, torch.get_rng_state())
    with pytest.raises(ValueError, match="model="), SFNorMuon(build_batch_norm_model().parameters()).averaged(loader):
        pass
