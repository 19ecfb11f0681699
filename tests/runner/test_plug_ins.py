import csv
import math
import re
import shlex

import pytest
import torch

from runner import load
from runner.components import ComponentFactory
from runner.report.build import write_report
from tests.conftest import IMAGE_RUN, PLUGINS, ROOT, TEXT_RUN, assert_close, assert_identical
from tests.runner.tracking.offline_runs import read_offline_run


@pytest.fixture
def guide_commands(runner):
    """Write the files that docs/plug-ins.md shows, and return the arguments of its commands."""
    text = (ROOT / "docs" / "plug-ins.md").read_text()
    for name, content in re.findall(r"^`(mine/\S+)`\n\n```\w+\n(.*?)```", text, re.DOTALL | re.MULTILINE):
        (runner.directory / name).parent.mkdir(parents=True, exist_ok=True)
        (runner.directory / name).write_text(content)
    return list(map(shlex.split, re.findall(r"^python -m runner (.*)", text, re.MULTILINE)))


@pytest.mark.slow
def test_the_guides_model_and_dataset_train(runner, guide_commands):
    assert runner.run_forked(*guide_commands[0]).run.summary["val/loss"] < 0.1


@pytest.mark.slow
def test_the_guides_optimizer_takes_the_routed_groups(runner, guide_commands):
    result = runner.run_forked(*guide_commands[1], *TEXT_RUN)
    assert re.search(r"matrices +12 tensors", result.out)
    assert re.search(r"others +1 tensor: tied_embedding", result.out)
    assert result.run.summary["val/loss"] < math.log(256) - 0.3


@pytest.mark.slow
def test_the_guides_task_reaches_the_console_the_records_wandb_and_the_report(runner, guide_commands):
    result = runner.run_forked(*guide_commands[2], env={"WANDB_MODE": "offline"})
    run, scores = result.run, [(row["step"], row["val/mae"]) for row in result.run.read_records() if "val/mae" in row]
    assert len((runner.directory / "mine" / "regression.py").read_text().splitlines()) < 30
    assert run.summary["val/mae"] == scores[-1][1] < 0.1 and f"val/mae {scores[-1][1]:.4f}" in result.out
    assert [(row["step"], row["val/mae"]) for row in read_offline_run(run.directory)[1] if "val/mae" in row] == scores
    page, _ = write_report(result.output)
    (row,) = csv.DictReader((page.parent / "500steps-results.csv").read_text().splitlines())
    assert float(row["val mae"]) == scores[-1][1] and (page.parent / "500steps-metric-mae.png").exists()


@pytest.mark.slow
def test_the_guides_optimizer_metrics_reach_the_records(runner, guide_commands):
    run = runner(*guide_commands[3], *TEXT_RUN).run
    state = torch.load(run.directory / "checkpoint.pt")["optimizer"]["state"]
    buffers = torch.cat([param_state["momentum_buffer"].flatten() for param_state in state.values()])
    assert run.read_records()[-1]["momentum/norm"] == pytest.approx(buffers.norm().item(), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["from_module", "from_groups"])
def test_an_optimizer_that_takes_the_model_or_its_groups_matches_the_built_in_one(runner, target):
    common = [*IMAGE_RUN, "precision=fp64", "optimizer.lr=0.01"]
    plug_in_run = runner(*common, "optimizer=any_torch", f"optimizer._target_=own_tasks.{target}").run
    assert_close(plug_in_run, runner(*common, output="built_in").run, 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Adafactor", "Adagrad", "ASGD", "LBFGS", "Muon", "NAdam", "RMSprop", "Rprop"])
def test_a_torch_optimizer_lowers_the_loss(runner, name):
    choice = ["optimizer=any_torch", f"optimizer._target_=torch.optim.{name}"]
    losses = [
        row["val/loss"] for row in runner(*IMAGE_RUN[:2], *TEXT_RUN, *choice).run.read_records() if "val/loss" in row
    ]
    assert losses[-1] < losses[0]


@pytest.mark.slow
def test_another_packages_schedule_free_optimizer_matches_the_built_in_one(runner):
    common = [*IMAGE_RUN, "precision=fp64", "optimizer.lr=0.01"]
    plug_in_run, built_in_run = (
        runner(*common, "optimizer=their_sf").run,
        runner(*common, "optimizer=sf_adamw", output="built_in").run,
    )
    for name in ("val/loss", "val/loss_y", "train/lr"):
        assert [row.get(name) for row in plug_in_run.read_records()] == pytest.approx(
            [row.get(name) for row in built_in_run.read_records()]
        )
    assert "schedule-free" in runner(*common, "optimizer=their_sf", "schedule=wsd", status=1).err


@pytest.mark.slow
def test_hydras_instantiation_options_do_not_change_a_run(runner):
    arguments = [*IMAGE_RUN, "optimizer=any_torch"]
    options = ["+optimizer._partial_=true", "+optimizer._convert_=none", "+dataset._convert_=all"]
    run = runner(*arguments, *options, "+model._partial_=true", "+model._convert_=partial").run
    assert_identical(run, runner(*arguments, output="expected").run)
    torch.testing.assert_close(dict(load(run.directory, PLUGINS).state_dict()), run.weights)


def test_a_nested_target_can_be_partial_or_left_as_a_dict():
    activation = {"_target_": "torch.nn.LeakyReLU", "_partial_": True, "negative_slope": 0.5}
    component = {"_target_": "argparse.Namespace", "activation": activation}
    assert ComponentFactory("model", component).build().activation()(torch.tensor(-2.0)) == -1
    assert vars(ComponentFactory("model", component | {"_recursive_": False}).build()) == {"activation": activation}
