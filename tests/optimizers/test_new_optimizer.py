"""The public API for new methods, and the examples in docs/new-optimizer.md.

`helpers.GUIDE_OPTIMIZERS` also takes those examples through the tests of DDP, FSDP, torch.distributed.checkpoint and
bfloat16 weights.
"""

import copy
import csv
import json
import math
import re
import shlex
from typing import Annotated, Literal

import pytest
import torch
from torch import nn

import optimizers
from optimizers import (
    ADAMW_FALLBACK,
    FOAM,
    SF_ADAMW_FALLBACK,
    Beta,
    Check,
    Descent,
    Direction,
    Hyperparameters,
    MatrixOptimizer,
    PositiveFloat,
    ScheduleFree,
    SFNorMuon,
    UpdateRule,
)
from tests import forked
from tests.conftest import ROOT, TEXT_RUN
from tests.optimizers.helpers import (
    GUIDE,
    GUIDE_OPTIMIZERS,
    LookaheadColumnRMS,
    assert_equal,
    build_mlp,
    read_python_blocks,
    run_steps,
    save_and_load,
)

GUIDE_TEXT = (ROOT / "docs" / "new-optimizer.md").read_text(encoding="utf-8")


def define_optimizer(direction, iterate=None):
    """Return an optimizer class that uses one rule for every tensor."""
    rule = UpdateRule(direction, iterate or Descent())
    return type("Custom", (MatrixOptimizer,), {"matrix_rule": rule, "fallback_rule": rule})


def define_subclass(base, **attributes):
    return type("Custom", (base,), attributes)


def run_on_matrices(build_optimizer, step_count=7):
    """Return the optimizer, its two parameters as one stack, their initial values, and each step's gradients."""
    generator = torch.Generator().manual_seed(0)
    initial, *gradients = torch.randn(1 + step_count, 2, 5, 3, generator=generator, dtype=torch.float64)
    weights = initial.clone()
    params = [nn.Parameter(matrix) for matrix in weights]
    optimizer = build_optimizer(params)
    for gradient in gradients:
        params[0].grad, params[1].grad = gradient.clone()
        optimizer.step()
        assert_equal(torch.stack([param.grad for param in params]), gradient)
    return optimizer, weights, initial, gradients


def test_the_first_example_is_short_and_imports_only_optimizers():
    source = read_python_blocks("new-optimizer.md")[0]
    assert len(source.splitlines()) <= 30
    assert [line for line in source.splitlines() if "import" in line] == ["import optimizers"]


def test_the_api_reference_lists_every_export():
    text = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in optimizers.__all__ if not re.search(rf"`{name}[`(]", text)] == []


def test_the_example_is_routed_like_a_built_in_method():
    model = nn.Sequential(nn.Embedding(9, 4), nn.ConvTranspose1d(4, 6, 2), nn.Linear(6, 12), nn.Linear(12, 2))
    routing, expected = (cls(model, split={"2": 3}).routing() for cls in (GUIDE.SFRowNorm, SFNorMuon))
    assert [name for name, route in routing.items() if route.rule == "RowNorm"] == ["1.weight", "2.weight"]
    assert {route.rule for route in routing.values()} == {"RowNorm", "SF-AdamW"}
    assert [route[1:] for route in routing.values()] == [route[1:] for route in expected.values()]


def test_the_example_follows_the_schedule_free_equations():
    options = dict(lr=0.1, weight_decay=0.5, warmup_steps=3, momentum=0.6, damping=0.25)
    optimizer, weights, z, gradients = run_on_matrices(lambda params: GUIDE.SFRowNorm(params, **options))
    x, momentum, weight_sum = z, 0, 0
    for step, gradient in enumerate(gradients, 1):
        momentum = 0.6 * momentum + 0.4 * gradient
        r = 0.1 * min(1, step / 3)
        z = z - 0.1 * 0.5 * z - r * 0.2 * momentum / (momentum.norm(dim=2, keepdim=True) / math.sqrt(3) + 0.25)
        weight_sum += r**2
        x = x + r**2 / weight_sum * (z - x)
    torch.testing.assert_close(weights, 0.1 * z + 0.9 * x, rtol=0, atol=1e-12)
    with optimizer.averaged():
        torch.testing.assert_close(weights, x, rtol=0, atol=1e-12)


@pytest.mark.parametrize("elementwise", [False, True])
def test_a_stateless_direction(elementwise):
    optimizer_class = define_optimizer(define_subclass(GUIDE.Sign, elementwise=elementwise)())
    optimizer, weights, initial, gradients = run_on_matrices(lambda params: optimizer_class(params, lr=0.5))
    torch.testing.assert_close(weights, initial - 0.1 * sum(gradient.sign() for gradient in gradients))
    optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
    assert optimizer.state_bytes() == 0 and [state["step"] for state in optimizer.state.values()] == [7, 7]


def test_an_iterate_with_a_sequence_and_a_direction_with_scalars():
    options = dict(lr=0.1, weight_decay=0.5, beta2=0.7, sync_every=3, slow_lr=0.25)
    optimizer, weights, fast, gradients = run_on_matrices(lambda params: LookaheadColumnRMS(params, **options))
    slow, moment = fast, 0
    for step, gradient in enumerate(gradients, 1):
        moment = 0.7 * moment + 0.3 * gradient.square().mean(dim=1, keepdim=True)
        fast = fast - 0.1 * (0.2 * gradient / ((moment / (1 - 0.7**step)).sqrt() + 1e-8) + 0.5 * fast)
        if step % 3 == 0:
            fast = slow = slow + 0.25 * (fast - slow)
    torch.testing.assert_close(weights, fast, rtol=0, atol=1e-12)
    torch.testing.assert_close(torch.stack([state["slow"] for state in optimizer.state.values()]), slow)


def test_a_sequence_named_z_is_not_treated_as_schedule_free():
    iterate = define_subclass(Descent, sequence_names=("z", "x"))()
    optimizer = define_optimizer(GUIDE.Sign(), iterate)(model := build_mlp())
    weights = copy.deepcopy(run_steps(model, optimizer))
    optimizer.load_state_dict(optimizer.state_dict())
    with optimizer.averaged():
        assert_equal(model.state_dict(), weights)
    assert_equal(optimizer.state[model[0].weight]["x"], build_mlp()[0].weight)
    assert not optimizer.schedule_free and optimizer.metrics() == {}


@pytest.mark.parametrize("mode", ["train", "eval"])
@pytest.mark.parametrize("build_optimizer", GUIDE_OPTIMIZERS.values(), ids=GUIDE_OPTIMIZERS)
def test_a_checkpoint_resumes_exactly(build_optimizer, mode):
    optimizer, resumed_optimizer = build_optimizer(model := build_mlp()), build_optimizer(resumed := build_mlp())
    run_steps(model, optimizer)
    getattr(optimizer, mode)()
    weights, state = save_and_load([model.state_dict(), optimizer.state_dict()])
    resumed.load_state_dict(weights)
    resumed_optimizer.load_state_dict(state)
    optimizer.train(), resumed_optimizer.train()
    assert_equal(run_steps(resumed, resumed_optimizer), run_steps(model, optimizer))


def test_state_may_start_nonzero_and_be_returned_and_host_state_survives_a_clear():
    class Constant(Direction):
        def init_state(self, block, hyperparameters):
            return {"value": block.new_zeros() + 2}

        def compute_update(self, inputs, hyperparameters):
            return inputs.state["value"]

    class CountedGradient(Direction):
        def init_host_state(self, block, hyperparameters):
            return {"call_count": 0}

        def compute_update(self, inputs, hyperparameters):
            for host_state in inputs.host_states:
                host_state["call_count"] += 1
            return inputs.gradient

    _, weights, initial, _ = run_on_matrices(
        lambda params: define_optimizer(Constant())(params, lr=0.1, weight_decay=0.5)
    )
    torch.testing.assert_close(weights, 0.95**7 * (initial + 4) - 4)

    # With one block in each stack, `inputs.gradient` aliases the parameter's gradient.
    optimizer = define_optimizer(CountedGradient())(layer := nn.Linear(3, 2), weight_decay=0.5)
    run_steps(layer, optimizer)
    optimizer.state.clear()
    gradient = layer.weight.grad.clone()
    optimizer.step()
    assert optimizer.state[layer.weight]["tiles"] == {0: {"call_count": 1}}
    assert_equal(layer.weight.grad, gradient)


def test_each_method_validates_damping_by_its_declaration():
    assert GUIDE.SFRowNorm(build_mlp(), damping=0.5).param_groups[0]["damping"] == 0.5
    with pytest.raises(ValueError, match="damping must be a number above 0, not 'relative'"):
        GUIDE.SFRowNorm(build_mlp(), damping="relative")
    with pytest.raises(ValueError, match=r"damping must be one of 'absolute', 'relative', not 0\.5"):
        FOAM(build_mlp(), damping=0.5)


def test_the_defaults_are_those_that_the_direction_and_the_iterate_declare():
    expected = dict(momentum=0.9, damping=1e-8, lr=1e-3, weight_decay=0, interpolation=0.9, warmup_steps=0)
    defaults = GUIDE.SFRowNorm(build_mlp()).defaults
    assert (expected | dict(warmup_decay=False, decay_at="z")).items() <= defaults.items()
    assert "beta2" not in defaults  # the fallback fixes it


def test_betas_set_beta2_and_the_iterates_first_beta():
    optimizer_class = define_optimizer(GUIDE.ColumnRMS(), ScheduleFree())
    expected = run_steps(model := build_mlp(), optimizer_class(model, interpolation=0.5, beta2=0.7))
    assert_equal(run_steps(model := build_mlp(), optimizer_class(model, betas=(0.5, 0.7))), expected)
    with pytest.raises(TypeError, match="both betas and beta2"):
        optimizer_class(model, betas=(0.5, 0.7), beta2=0.7)


def test_a_method_may_declare_betas_itself():
    class ThreeBetas(Hyperparameters):
        betas: tuple[float, float, float] = (0.1, 0.2, 0.3)

    class SFThreeBetas(MatrixOptimizer):
        matrix_rule = UpdateRule(define_subclass(GUIDE.Sign, hyperparameter_class=ThreeBetas)(), ScheduleFree())
        fallback_rule = SF_ADAMW_FALLBACK

    run_steps(model := build_mlp(), optimizer := SFThreeBetas(model))
    assert optimizer.defaults["betas"] == (0.1, 0.2, 0.3) and optimizer.state[model[0].weight]["interpolation"] == 0.9


class VariedHyperparameters(Hyperparameters):
    rank: int
    beta: Beta = 0.5
    power: Annotated[float, Check(lambda value: value > 1, "above 1")] = 2.0
    limit: PositiveFloat | None = None
    mode: Literal["a", "b"] = "a"
    is_enabled: bool = True

    def validate(self):
        super().validate()
        if self.limit is not None and self.limit < self.beta:
            raise ValueError("limit must not be below beta")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 1.5}, "rank must be an integer"),
        ({"beta": 1}, "beta must be a number from 0 to below 1"),
        ({"power": 1}, "power must be above 1"),
        ({"power": math.inf}, "power must be"),
        ({"power": "2"}, "power must be"),
        ({"limit": 0}, "limit must be a number above 0, or None"),
        ({"limit": 0.1}, "limit must not be below beta"),
        ({"mode": "c"}, "mode must be one of 'a', 'b'"),
        ({"is_enabled": "yes"}, "is_enabled must be True or False"),
    ],
)
def test_annotations_are_checked_in_arguments_and_in_groups(options, message):
    optimizer_class = define_optimizer(define_subclass(GUIDE.Sign, hyperparameter_class=VariedHyperparameters)())
    with pytest.raises(ValueError, match=message):
        optimizer_class(build_mlp(), **{"rank": 1} | options)
    with pytest.raises(ValueError, match=message):
        optimizer_class([{"params": build_mlp().parameters()} | options], rank=1)


class ReservedHyperparameters(Hyperparameters):
    split: int = 2


def define_sign_optimizer(**attributes):
    return define_optimizer(define_subclass(GUIDE.Sign, **attributes)())


@pytest.mark.parametrize(
    ("build_optimizer", "message"),
    [
        (lambda model: GUIDE.SFRowNorm(model, dampng=1), "unexpected keyword argument 'dampng'.* damping, "),
        (lambda model: GUIDE.SFRowNorm(model, betas=(0.9, 0.9)), "unexpected keyword argument 'betas'"),
        (define_sign_optimizer(hyperparameter_class=VariedHyperparameters), "missing .* 'rank'"),
        (define_sign_optimizer(hyperparameter_class=ReservedHyperparameters), "'split', a reserved name"),
        (lambda model: UpdateRule(ADAMW_FALLBACK.direction, Descent(), fixed={"tau": 1}), "fixed contains 'tau'"),
        (lambda model: define_subclass(Descent, sequence_names=("y",)), "'y', which is a reserved state key"),
        (define_sign_optimizer(compute_update=lambda *_: None), r"must return a tensor of shape \(1, 12, 6\)"),
        (define_sign_optimizer(compute_update=lambda _, inputs, __: inputs.gradient[0]), r"6\), not \(12, 6\)"),
        (define_sign_optimizer(elementwise=True, init_host_state=lambda *_: {"count": 0}), "must return an empty dict"),
        (define_sign_optimizer(init_state=lambda *_: {"count": 0}), "'count' .* at least one dimension"),
        (
            define_sign_optimizer(elementwise=True, init_state=lambda _, block, __: {"v": block.new_zeros(1)}),
            "'v' .* the block's shape",
        ),
        (
            define_optimizer(GUIDE.Sign(), define_subclass(Descent, init_state=lambda _, w, __: {"slow": w.clone()})()),
            "'slow' .* listed in sequence_names",
        ),
    ],
)
def test_an_incorrect_definition_raises_an_error_that_names_it(build_optimizer, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_steps(model := build_mlp(), build_optimizer(model), steps=1)


@pytest.fixture
def guide_arguments(runner, tmp_path):
    """Writes the guide's files into the current directory, and returns its commands' arguments by module."""
    for name, content in re.findall(r"^`(mine/\S+)`\n\n```\w+\n(.*?)```", GUIDE_TEXT, re.DOTALL | re.MULTILINE):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    commands = re.findall(r"^python -m (\S+) (.*)", GUIDE_TEXT, re.MULTILINE)
    return {module: shlex.split(arguments) for module, arguments in commands}


def read_summaries(directory):
    return [json.loads(path.read_text()) for path in sorted(directory.glob("*/summary.json"))]


@pytest.mark.slow
def test_the_example_trains_as_a_plug_in(guide_arguments, tmp_path):
    overrides = [*TEXT_RUN, "device=cpu", "curves=false", "output=runs"]
    status, out, err = forked.run_module("runner", *guide_arguments["runner"], *overrides)
    assert status == 0, out + err
    assert re.search(r"RowNorm +12 tensors", out) and re.search(r"SF-AdamW +1 tensor", out)
    (summary,) = read_summaries(tmp_path / "runs")
    assert summary["schedule_free"] and summary["settings"]["optimizer"]["warmup_steps"] == 3
    assert summary["val/loss"] < math.log(256) - 0.3


@pytest.mark.slow
def test_the_example_is_tuned_and_compared(guide_arguments, tmp_path):
    arguments = [argument for argument in guide_arguments["runner.compare"] if "=" not in argument]
    overrides = [*TEXT_RUN, "model.layers=1", "device=cpu", "precision=fp32"]
    options = [
        "--trials=3",
        "--seeds=2",
        "--fix=lr",
        "--fix=weight_decay",
        "--fix=betas",
        "--fix=momentum",
        "--output=out",
    ]
    status, out, err = forked.run_module("runner.compare", *arguments, *overrides, *options)
    assert status == 0, out + err
    (verdict,) = csv.DictReader((tmp_path / "out" / "verdicts.csv").read_text().splitlines())
    assert (verdict["optimizer"], verdict["against"]) == ("row_norm", "adamw")
    assert math.isfinite(float(verdict["difference"]))
    trials = [summary["settings"]["optimizer"] for summary in read_summaries(tmp_path / "out" / "trials")]
    assert len({trial["damping"] for trial in trials if "damping" in trial}) > 1
