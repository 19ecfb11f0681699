"""What every optimizer in conf/optimizer/ must do."""

import copy
import inspect
import io

import pytest
import torch
from torch import nn

from optimizers import MatrixOptimizer
from runner.components import ComponentFactory
from runner.data.pytree import list_tensors
from runner.launch.compose import CONFIG_DIRECTORY, compose_config
from runner.train.experiment import build_optimizer

NAMES = sorted(path.stem for path in (CONFIG_DIRECTORY / "optimizer").glob("*.yaml"))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.conv = nn.Conv1d(2, 4, 3)
        self.first, self.second, self.frozen, self.unused = (nn.Linear(8, 8) for _ in range(4))
        self.frozen.requires_grad_(False)
        self.head = nn.Linear(8, 2)

    def forward(self, x):
        return self.head(self.frozen(self.second(self.first(self.conv(x).flatten(1)).tanh())))


@pytest.fixture(params=NAMES, scope="module")
def config(request):
    config = compose_config([f"optimizer={request.param}", "train.warmup_steps=2", "model=gpt_small"])
    changes = {"check_every": min(3, config.optimizer["check_every"])} if "check_every" in config.optimizer else {}
    return config.model_copy(update={"optimizer": config.optimizer | changes})


def build_model_and_optimizer(config):
    model = Model()
    return model, build_optimizer(ComponentFactory("optimizer", config.optimizer), config, model, group=None)


def run_steps(model, optimizer, steps):
    losses = []
    for step in steps:
        x = torch.randn(32, 2, 4, generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        losses.append((model(x) - x[:, :, 0] - 1).square().mean())
        losses[-1].backward()
        optimizer.step()
    return torch.stack(losses)


def assert_equal_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_the_loss_falls(config):
    losses = run_steps(*build_model_and_optimizer(config), range(200))
    assert losses[-10:].mean() < 0.8 * losses[:10].mean()


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["train", "eval"])
def test_state_survives_two_saves_exactly(config, mode):
    uninterrupted, optimizer = build_model_and_optimizer(config)
    run_steps(uninterrupted, optimizer, range(15))
    model, optimizer = build_model_and_optimizer(config)
    for steps in (range(4), range(4, 11)):
        run_steps(model, optimizer, steps)
        getattr(optimizer, mode, int)()
        torch.save([model.state_dict(), optimizer.state_dict()], file := io.BytesIO())
        model, optimizer = build_model_and_optimizer(config)
        for target, state in zip(
            (model, optimizer), torch.load(io.BytesIO(file.getvalue()), weights_only=True), strict=True
        ):
            target.load_state_dict(state)
        getattr(optimizer, "train", int)()
    run_steps(model, optimizer, range(11, 15))
    assert_equal_weights(model, uninterrupted)


@pytest.mark.slow
def test_a_deep_copy_continues_identically_and_independently(config):
    model, optimizer = build_model_and_optimizer(config)
    run_steps(model, optimizer, range(4))
    copies = copy.deepcopy((model, optimizer))
    run_steps(model, optimizer, range(4, 9))
    run_steps(*copies, range(4, 9))
    assert_equal_weights(model, copies[0])


@pytest.mark.slow
def test_frozen_and_unused_tensors_neither_move_nor_decay(config):
    model, optimizer = build_model_and_optimizer(config)
    run_steps(model, optimizer, range(7))
    getattr(optimizer, "eval", int)()
    assert_equal_weights(model.frozen, Model().frozen)
    assert_equal_weights(model.unused, Model().unused)


@pytest.mark.slow
@pytest.mark.parametrize(
    "gradient",
    [torch.zeros_like, torch.ones_like, lambda p: (p == p.max()).float(), lambda p: torch.full_like(p, 1e-25)],
    ids=["zero", "rank one", "one entry", "tiny"],
)
def test_degenerate_gradients_give_finite_updates(config, gradient):
    model, optimizer = build_model_and_optimizer(config)
    for _ in range(11):
        for p in model.parameters():
            p.grad = gradient(p.detach()) if p.requires_grad else None
        optimizer.step()
    assert all(p.isfinite().all() for p in model.parameters())


def test_one_gradient_changes_no_other_update_and_none_is_changed(config):
    models = []
    for scale in (1.0, -1e3):
        model, optimizer = build_model_and_optimizer(config)
        for _ in range(8):
            for p in model.parameters():
                p.grad = torch.randn_like(p) if p.requires_grad else None
            model.first.weight.grad[0] *= scale
            before = [p.grad.clone() for p in model.second.parameters()]
            optimizer.step()
            assert all(map(torch.equal, before, [p.grad for p in model.second.parameters()]))
        models.append(model)
    assert_equal_weights(models[0].second, models[1].second)
    assert not torch.equal(models[0].first.weight, models[1].first.weight)


def test_gains_and_biases_are_exempt_from_decay(config):
    for group in build_model_and_optimizer(config)[1].param_groups:
        for p in group["params"]:
            assert group["weight_decay"] == (config.optimizer["weight_decay"] if p.ndim > 1 else 0)


def test_every_argument_is_a_config_key_and_state_bytes_is_exact(config):
    model, optimizer = build_model_and_optimizer(config)
    assert optimizer.defaults["lr"] == config.optimizer["lr"]
    if isinstance(optimizer, MatrixOptimizer):
        assert set(inspect.signature(type(optimizer)).parameters) - {"params", "options"} <= config.optimizer.keys()
        model.unused.requires_grad_(False)
        predicted_bytes = optimizer.state_bytes()
        run_steps(model, optimizer, range(2))
        assert sum(tensor.nbytes for tensor in list_tensors(dict(optimizer.state))) == predicted_bytes
