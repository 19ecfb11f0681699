"""User-defined tasks, with nested batches and examples of unequal weight."""

import pytest
import torch
import torch.nn.functional as F

import runner as package
from runner.report.compare import compare
from runner.report.runs import load_runs
from tests.conftest import PLUGINS, SHORT_RUN, TEXT_RUN, assert_close
from tests.plugins import own_tasks

PLUGIN_ARGUMENTS = ["--config-dir", str(PLUGINS), "precision=fp64", *SHORT_RUN]
MASKED = [
    *PLUGIN_ARGUMENTS,
    "dataset=masked",
    "optimizer=adamw",
    "optimizer.lr=0.02",
    "schedule=constant",
    "train.warmup_steps=0",
]


def compute_mse_and_mae(model, batch):
    mask, errors = batch["target"]["mask"], model(batch["x"].double()) - batch["target"]["y"].double()
    return (errors.square() * mask).sum() / mask.sum(), (errors.abs() * mask).sum() / mask.sum()


@pytest.mark.parametrize("size", ["null", 4, 1])
def test_masked_examples_are_weighted_as_in_a_plain_loop_over_full_batches(runner, size):
    outcome = runner(*MASKED, f"train.micro_batch_size={size}", "train.clip=null", "train.decay_gains=true")
    torch.manual_seed(0)
    data, model, losses = own_tasks.masked(), own_tasks.mlp(4).double(), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.02, (0.9, 0.95), weight_decay=0.1)
    for step in range(1, 13):
        optimizer.zero_grad()
        losses.append(compute_mse_and_mae(model, data.train_batch(0, step, 6, range(6)))[0])
        losses[-1].backward()
        optimizer.step()
    expected = {"train/loss": sum(losses[-2:]) / 2}
    for split in ("val", "test"):
        loss, mae = compute_mse_and_mae(model, data.splits[split])
        expected |= {f"{split}/loss": loss, f"{split}/mae": mae, f"{split}/rmse": loss.sqrt()}
    summary = outcome.run.summary
    assert {name: summary[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()})
    torch.testing.assert_close(outcome.run.weights, model.state_dict())  # the unused tensor has not decayed
    assert f"val/mae {summary['val/mae']:.4f}" in outcome.out and f"test/rmse {summary['test/rmse']:.4f}" in outcome.out


@pytest.mark.slow
def test_ranks_are_weighted_even_if_one_has_zero_weight(runner):
    arguments = [*MASKED, "train.batch_size=5", "train.steps=8", "curves=false"]
    rank_batches = [own_tasks.masked().train_batch(0, step, 5, range(2)) for step in range(1, 9)]
    assert any(not batch["target"]["mask"].any() for batch in rank_batches)
    assert_close(runner.run_forked(*arguments, ranks=2).run, runner(*arguments, output="one").run, 1e-9)


@pytest.mark.slow
def test_language_modelling_ignores_masked_tokens(runner):
    arguments = [*PLUGIN_ARGUMENTS, "dataset=masked_tokens", "model.width=16"]
    reference = runner(*arguments).run
    assert_close(runner(*arguments, "train.micro_batch_size=1", "model.loss_chunk=3", output="split").run, reference)
    inputs, targets = own_tasks.masked_tokens().held_out_batch("val", range(10))
    logits, is_target = package.load(reference.directory)(inputs), targets >= 0
    assert reference.summary["val/loss"] == pytest.approx(F.cross_entropy(logits[is_target], targets[is_target]).item())


def test_a_custom_task_gives_a_separate_run_that_is_not_ranked_with_the_default(runner):
    arguments = [*PLUGIN_ARGUMENTS, *TEXT_RUN, "train.steps=0"]
    default_run = runner(*arguments).run
    outcome = runner(*arguments, "task=scaled")
    (scaled,) = [run for run in outcome.runs if run != default_run]
    assert scaled.summary["val/loss"] == pytest.approx(2 * default_run.summary["val/loss"])
    assert "val/perplexity" not in scaled.summary and "own_tasks" in scaled.summary["provenance"]["sources"]
    assert len(compare(load_runs(outcome.output)[0])[0]) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([*TEXT_RUN, "task=scaled", "+task.reduction=none"], "loss must be one number"),
        ([*TEXT_RUN, "task=scaled", "task._target_=torch.nn.Identity"], "subclass of runner.tasks.base.Task"),
        (["dataset=masked", "train.batch_size=1"], "nothing to train on"),
        (["dataset=masked", "task=denoising", "task._target_=own_tasks.Sometimes"], "rare for some batches only"),
        (["dataset=masked", "task=denoising", "task._target_=runner.tasks.language.LanguageModelling"], "(inputs, "),
    ],
)
def test_an_invalid_task_is_reported(runner, arguments, message):
    error = runner(*PLUGIN_ARGUMENTS, *arguments, status=1).err
    assert message in error and "Traceback" not in error


@pytest.mark.slow
def test_a_tasks_noise_in_evaluation_does_not_depend_on_the_batch_size(runner):
    runs = runner(
        "-m", *PLUGIN_ARGUMENTS, "dataset=masked", "task=denoising", "train.steps=0", "train.micro_batch_size=1,5"
    ).runs
    assert runs[0].summary["val/loss"] == runs[1].summary["val/loss"]


def test_a_tasks_noise_in_evaluation_does_not_depend_on_compilation(runner, monkeypatch):
    def compile_with_other_noise(function, **options):
        """As under inductor, the same seed gives other random numbers."""
        return lambda *arguments: (torch.rand(1), function(*arguments))[1]

    monkeypatch.setattr(torch, "compile", compile_with_other_noise)
    arguments = [*PLUGIN_ARGUMENTS, "dataset=masked", "task=denoising", "train.steps=0"]
    compiled, eager = runner(*arguments, "compile=true").run, runner(*arguments, output="eager").run
    assert compiled.summary["val/loss"] == eager.summary["val/loss"]


def test_a_model_that_caches_in_eval_mode_is_scored_with_its_present_weights(runner):
    run = runner(*PLUGIN_ARGUMENTS, "dataset=masked", "model._target_=own_tasks.Caching").run
    loss, _ = compute_mse_and_mae(package.load(run.directory, PLUGINS), own_tasks.masked().splits["val"])
    assert run.summary["val/loss"] == pytest.approx(loss.item())


@pytest.mark.slow
@pytest.mark.parametrize("token", ["null", "${oc.env:TOKEN}"])
def test_labels_in_a_column_and_model_arguments_from_numpy_or_the_environment(runner, monkeypatch, token):
    monkeypatch.setenv("TOKEN", "hunter22")
    run = runner(
        *PLUGIN_ARGUMENTS, "dataset=masked", "dataset._target_=own_tasks.labelled", f"+dataset.token={token}"
    ).run
    torch.manual_seed(0)
    x, labels = own_tasks.labelled(None).splits["val"]
    correct = package.load(run.directory, PLUGINS)(x.double()).argmax(dim=1) == labels[:, 0]
    assert run.summary["val/accuracy"] == pytest.approx(correct.double().mean().item())
    assert not any(b"hunter22" in content for content in run.read_files().values())
