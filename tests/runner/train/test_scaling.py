"""`scaling.base_width`: the coordinate check, and runs through the command line."""

import copy
from statistics import geometric_mean

import pytest
import torch
import torch.nn.functional as F

import runner as package
from runner.data.text.stdlib import load_stdlib
from runner.launch.compose import compose_config
from runner.models.gpt import GPT
from runner.runs.checkpoint import load_checkpoint
from runner.system.device import Hardware
from runner.system.ranks import World
from runner.train.experiment import build_experiment
from tests.conftest import IMAGE_RUN, PLUGINS, TEXT_RUN, assert_identical
from tests.runner.train.helpers import get_reference_run, interrupt_at_step

SCALED_RUN = [*TEXT_RUN, "scaling.base_width=4"]
PLUG_IN_RUN = ["--config-dir", str(PLUGINS), "model=wide", *SCALED_RUN]
FOAM = ["optimizer=foam", "optimizer.check_every=2"]
WORKLOADS = {
    "gpt": ["dataset.context=16", "model.layers=1"],
    "vit": ["dataset=blobs", "model=vit_tiny", "model.patch_size=2", "model.mlp_width=null", "model.layers=1"],
}


@pytest.fixture
def build_experiments(monkeypatch):
    monkeypatch.syspath_prepend(PLUGINS)

    def build_at_widths(overrides, widths):
        config, hardware = compose_config(overrides, PLUGINS), Hardware(torch.device("cpu"), "fp32")
        configs = [config.with_value("model.width", width) for width in widths]
        return [build_experiment(config, hardware, World(hardware.device)) for config in configs]

    return build_at_widths


def take_steps(experiment, step_count):
    experiment.optimizer_adapter.set_train_mode()
    for step in range(1, step_count + 1):
        experiment.optimizer.zero_grad()
        experiment.objective(experiment.data.train_batch(0, step, 16, range(16))).backward()
        experiment.optimizer.step()


def measure_coordinates(experiment):
    """Return the RMS of the residual stream, of the MLP's input projection and of the logits, and of their changes."""
    models = copy.deepcopy(experiment.model), experiment.model
    take_steps(experiment, 3)
    inputs, _ = experiment.data.train_batch(0, 9, 16, range(16))
    outputs = {"residual": [], "up": [], "logits": []}
    for model in models:
        for name, module in {"residual": model.blocks[0], "up": model.blocks[0].up, "logits": model}.items():
            module.register_forward_hook(lambda module, inputs, output, name=name: outputs[name].append(output))
        model(inputs)
    tensors = {name: after for name, (_, after) in outputs.items() if name != "logits"}
    tensors |= {f"{name} change": after - before for name, (before, after) in outputs.items()}
    return {name: tensor.square().mean().sqrt().item() for name, tensor in tensors.items()}


def compute_growth(build_experiments, overrides):
    overrides = [*overrides, "model.heads=2", "optimizer.lr=0.002", "train.warmup_steps=0"]
    narrow, wide = map(measure_coordinates, build_experiments(overrides, [16, 128]))
    return {name: wide[name] / narrow[name] for name in narrow}


@pytest.mark.parametrize("workload", WORKLOADS)
@pytest.mark.parametrize("optimizer", ["sf_normuon", "foam", "normuon", "muon", "adamw"])
def test_activations_and_their_updates_keep_their_size_at_8_times_the_width(build_experiments, workload, optimizer):
    overrides = [*WORKLOADS[workload], *(FOAM if optimizer == "foam" else [f"optimizer={optimizer}"])]
    growth = compute_growth(build_experiments, [*overrides, "scaling.base_width=16"])
    assert {name: ratio for name, ratio in growth.items() if not 0.7 < ratio < 1.4} == {}


@pytest.mark.parametrize("workload", WORKLOADS)
def test_coordinate_check_fails_without_the_rule(build_experiments, workload):
    growth = compute_growth(build_experiments, [*WORKLOADS[workload], "optimizer=adamw"])
    assert min(growth["residual change"], growth["logits change"]) > 3


def test_absolute_damping_follows_the_eigenvalues(build_experiments):
    relative_dampings = []
    for experiment in build_experiments([*WORKLOADS["gpt"], *FOAM, "scaling.base_width=16"], [16, 128]):
        take_steps(experiment, 6)
        mean_eigenvalue = geometric_mean(factor.mean_eigenvalue for factor in experiment.optimizer.factor_stats())
        group = experiment.optimizer.param_groups[0]
        relative_dampings.append([group["eps"] / mean_eigenvalue, group["max_eps"] / mean_eigenvalue])
    assert all(0.7 < wide / narrow < 1.4 for narrow, wide in zip(*relative_dampings, strict=True))


def test_fan_in_selects_the_scaled_matrices(build_experiments):
    """Width 20 is invalid with 3 heads, so the model is compared with another width."""
    overrides = [*WORKLOADS["vit"], "model.mlp_width=8", "scaling.base_width=20", *FOAM, "optimizer.damping=relative"]
    (experiment,) = build_experiments([*overrides, "optimizer.lr=0.6", "optimizer.fallback=['*.up']"], [60])
    groups = experiment.optimizer.param_groups
    lrs = {name.split(".")[-2]: group["lr"] for group in groups for name in group["param_names"] if "weight" in name}
    expected_lrs = dict.fromkeys(lrs, 0.6) | dict.fromkeys(["query", "key", "value", "output", "up"], 0.2)
    assert {"patches", "down", "head"} < lrs.keys() and lrs == pytest.approx(expected_lrs)
    assert {group["eps"] for group in groups} == {1e-4}


@pytest.mark.parametrize(
    ("mlp_width", "base_width", "has_warning"),
    [("8", 6, True), ("8", 12, False), ("null", 6, False), ("${model.width}", 6, False)],
)
def test_header_warns_of_an_mlp_that_does_not_follow_the_width(runner, mlp_width, base_width, has_warning):
    overrides = [*WORKLOADS["vit"][:3], "model.width=12", f"model.mlp_width={mlp_width}", "train.steps=0"]
    outcome = runner("--config-dir", str(PLUGINS), *overrides, f"scaling.base_width={base_width}", "curves=false")
    assert ("model.mlp_width does not follow model.width" in outcome.out) == has_warning


@pytest.mark.parametrize("overrides", [FOAM, ["optimizer=adamw"]])
def test_run_at_the_base_width_is_unchanged(runner, overrides):
    run = runner(*TEXT_RUN, *overrides, "scaling.base_width=16").run
    assert_identical(run, get_reference_run(runner, *TEXT_RUN, *overrides))


@pytest.mark.parametrize("overrides", [["optimizer.fallback_lr=0.01"], FOAM, ["optimizer=adamw"]])
def test_scaled_values_survive_a_resume(runner, overrides):
    interrupt_at_step(runner, 5, *SCALED_RUN, *overrides)
    assert_identical(runner(*SCALED_RUN, *overrides).run, get_reference_run(runner, *SCALED_RUN, *overrides))


def test_continued_run_scales_its_new_hyperparameters(runner):
    parent = get_reference_run(runner, *SCALED_RUN, *FOAM)
    changes = ["optimizer.lr=0.02", "optimizer.weight_decay=0.5", "optimizer.eps=1e-7", "schedule=constant"]
    child = runner(*SCALED_RUN, *FOAM, *changes, f"continue_from={parent.directory}", "train.steps=14").run
    state = load_checkpoint(child.directory / "checkpoint.pt", mmap=False)
    values = [[group[key] for key in ("lr", "weight_decay", "eps")] for group in state["optimizer"]["param_groups"]]
    assert values == [[0.02 / 4, 0.5 * 4, 1e-7 / 4], [0.02, 0.5, 1e-7]]
    assert child.weights["tied_embedding.width_logit_multiplier"] == 0.25


def compute_val_loss(model):
    data = load_stdlib(context=16, val_tokens=512)
    inputs, targets = data.held_out_batch("val", range(data.held_out_size("val")))
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).item()


def test_export_gives_the_logged_loss(runner):
    run = get_reference_run(runner, *SCALED_RUN, *FOAM)
    bare_model = GPT(vocab_size=256, width=16, layers=2, heads=2)
    bare_model.load_state_dict(run.weights)
    losses = [compute_val_loss(bare_model), compute_val_loss(package.load(run.directory))]
    for output, base_width in [("unscaled", "null"), ("rescaled", 8)]:
        arguments = [*TEXT_RUN, f"init_from={run.directory}", "train.steps=0", f"scaling.base_width={base_width}"]
        outcome = runner(*arguments, output=output)
        assert "× 0.25, at the input of tied_embedding" in outcome.out
        losses.append(outcome.run.curve[-1]["val/loss"])
    assert losses == pytest.approx([run.curve[-1]["val/loss"]] * 4, rel=1e-6)
    unscaled_run = get_reference_run(runner, *TEXT_RUN, *FOAM)
    assert (
        "width_logit_multiplier is missing" in runner(*SCALED_RUN, f"init_from={unscaled_run.directory}", status=1).err
    )


@pytest.mark.parametrize("head", ["tied", "untied"])
def test_plug_in_model_and_optimizer_are_scaled(runner, head):
    optimizer = ["optimizer=any_torch", "optimizer._target_=wide_parts.ScalableRMSprop"]
    outcome = runner(*PLUG_IN_RUN, f"model.head={head}", *optimizer)
    header = " ".join(outcome.out.split())
    assert "any_torch, lr 0.01," in header
    assert "4 × base width 4 factors lr × 0.5, weight_decay × 2 2 tensors: up.weight, down.weight factors" in header
    assert "initial values × 0.5 1 tensor: up.weight logits × 0.25, at the input of head" in header
    model = package.load(outcome.run.directory, config_dir=PLUGINS)
    assert compute_val_loss(model) == pytest.approx(outcome.run.curve[-1]["val/loss"], rel=1e-6)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*IMAGE_RUN, "scaling.base_width=4"], "model=convnet: its config has no integer key model.width"),
        ([*PLUG_IN_RUN, "model.head=missing"], "no layer was found that computes its logits"),
        ([*PLUG_IN_RUN, "model.head=bypassed"], "its loss does not call the layer head"),
        ([*TEXT_RUN, "scaling.base_width=16", "optimizer=sgd"], "optimizer=sgd: SGD has no width rule"),
        ([*SCALED_RUN, "optimizer=foam_plain"], "requires grafting=true"),
    ],
)
def test_unsupported_model_or_optimizer_is_rejected(runner, arguments, message):
    outcome = runner(*arguments, status=1)
    assert message in outcome.err and "Traceback" not in outcome.err and not outcome.runs
