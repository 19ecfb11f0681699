"""The width rule in a user's own loop."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import optimizers
from optimizers import FOAM, SFAdamW, route, scale_logits, scale_to_width

BASE_VALUES = {"lr": 0.08, "weight_decay": 0.1}


def build_model(width=8):
    layers = [nn.Embedding(5, 3), nn.Linear(3, width), nn.Linear(width, 2 * width), nn.Linear(2 * width, 5)]
    return nn.Sequential(*layers)


def get_values(groups, key):
    return {name: group[key] for group in groups for name in group["param_names"]}


@pytest.mark.parametrize(
    ("optimizer_class", "lr_factor"),
    [
        *((getattr(optimizers, name), 1 / 2) for name in ["Muon", "AMUSE"]),
        *((getattr(optimizers, name), 4**-0.75) for name in ["SFNorMuon", "NorMuon"]),
        *((getattr(optimizers, name), 1 / 4) for name in ["FOAM", "SFFOAM", "Shampoo"]),
        *((getattr(optimizers, name), 1 / 4) for name in ["SOAP", "KLSOAP", "SFAdamW", "AdEMAMix"]),
        (torch.optim.AdamW, 1 / 4),
    ],
)
def test_only_hidden_matrices_are_scaled(optimizer_class, lr_factor):
    groups = route(build_model())
    scaled = scale_to_width(groups, optimizer_class, width_ratio=4, **BASE_VALUES, fallback_lr=0.02, input_layers=["1"])
    param_groups = optimizer_class(scaled).param_groups
    expected_lrs = dict.fromkeys(get_values(groups, "matrix"), 0.02) | {"1.weight": 0.08, "2.weight": 0.08 * lr_factor}
    assert get_values(param_groups, "lr") == expected_lrs
    assert get_values(param_groups, "weight_decay") == dict.fromkeys(expected_lrs, 0.1) | {
        "2.weight": pytest.approx(0.1 / lr_factor)
    }
    assert not any("lr" in group for group in groups)


@pytest.mark.parametrize(
    ("optimizer_class", "arguments", "factor"),
    [
        (FOAM, {}, 1 / 4),
        (FOAM, {"eps": 1e-6, "max_eps": 1e-3}, 1 / 4),
        (FOAM, {"damping": "relative"}, 1),
        (optimizers.SFFOAM, {}, 1),
        (optimizers.SFFOAM, {"damping": "absolute"}, 1 / 4),
        (optimizers.Shampoo, {}, 1 / 4),
        (optimizers.SOAP, {}, 1),
    ],
)
def test_optimizer_scales_its_absolute_damping_once(optimizer_class, arguments, factor):
    model = build_model()
    base_group = optimizer_class(model, **arguments).param_groups[0]
    groups = scale_to_width(route(model), optimizer_class, width_ratio=4, **BASE_VALUES, input_layers=["1"])
    for _ in range(2):
        param_groups = optimizer_class(groups, **arguments).param_groups
        for key in base_group.keys() & {"eps", "max_eps"}:
            values = get_values(param_groups, key)
            assert (values["1.weight"], values["2.weight"]) == (base_group[key], base_group[key] * factor)


@given(width_ratio=st.floats(0.1, 100), routing=st.sampled_from(["hidden", "all"]))
def test_every_tensor_keeps_its_decay_per_step(width_ratio, routing):
    model = build_model()
    groups = scale_to_width(route(model, routing=routing), FOAM, width_ratio=width_ratio, **BASE_VALUES)
    pairs = [pair for group in groups for pair in zip(group["param_names"], map(id, group["params"]), strict=True)]
    assert sorted(pairs) == sorted((name, id(param)) for name, param in model.named_parameters())
    assert [group["lr"] * group["weight_decay"] for group in groups] == pytest.approx([0.008] * len(groups))
    hidden_lrs = dict.fromkeys(["1.weight", "2.weight"], 0.08 / width_ratio)
    assert get_values(groups, "lr") == pytest.approx(dict.fromkeys(dict(pairs), 0.08) | hidden_lrs)


def test_new_direction_declares_its_exponent_in_one_line():
    class Sign(optimizers.Direction):
        def compute_update(self, inputs, hyperparameters):
            return inputs.gradient.sign()

    class SignDescent(optimizers.MatrixOptimizer):
        matrix_rule = optimizers.UpdateRule(Sign(), optimizers.Descent())
        fallback_rule = optimizers.ADAMW_FALLBACK

    with pytest.raises(ValueError, match="SignDescent has no width rule: Sign declares no numeric width_exponent"):
        scale_to_width(route(build_model()), SignDescent, width_ratio=16, **BASE_VALUES)
    Sign.width_exponent = 0.75
    assert scale_to_width(route(build_model()), SignDescent, width_ratio=16, **BASE_VALUES)[0]["lr"] == 0.01


def test_invalid_arguments_are_rejected():
    model = build_model()
    scaled = scale_to_width(route(model), SFAdamW, width_ratio=2, **BASE_VALUES)
    for groups, arguments, message in [
        (route(model), {"width_ratio": 0}, "width_ratio must be a number above 0"),
        (route(model), {"width_ratio": 2, "input_layers": ["patches"]}, "input_layers names 'patches'"),
        (model.parameters(), {"width_ratio": 2}, r"route\(model\)"),
        (scaled, {"width_ratio": 2}, "already been scaled"),
    ]:
        with pytest.raises(ValueError, match=message):
            scale_to_width(groups, SFAdamW, **arguments, **BASE_VALUES)
    with pytest.raises(ValueError, match="requires grafting=true"):
        FOAM(scale_to_width(route(model), FOAM, width_ratio=2, **BASE_VALUES), grafting=False)
    with pytest.raises(ValueError, match="has no head layer"):
        scale_logits(nn.Embedding(5, 3), 2)


def test_scale_logits_leaves_the_bias_and_a_tied_embedding_unchanged():
    model = nn.Sequential(nn.Embedding(5, 8), nn.Linear(8, 5))
    model[1].weight = model[0].weight
    bare_model, tokens = copy.deepcopy(model), torch.arange(5)
    scale_logits(model, 1)
    assert model.state_dict().keys() == bare_model.state_dict().keys()
    for _ in range(2):  # a second call replaces the multiplier
        scale_logits(model, 4)
    expected = model[0].weight @ model[0].weight.T / 4 + model[1].bias
    torch.testing.assert_close(copy.deepcopy(model)(tokens), expected)
    with pytest.raises(RuntimeError, match="width_logit_multiplier"):
        bare_model.load_state_dict(model.state_dict())
