"""`continue_from`, against unbroken runs and against a plain training loop."""

import hashlib
import shutil
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from runner.data.base import Batch, Data
from runner.data.examples import Examples
from runner.data.loader import RawBatchSource, has_sequential_order
from runner.tasks.base import Task
from runner.train.trainer import Trainer
from tests.conftest import IMAGE_RUN, SHORT_RUN, TEXT_RUN, assert_close, assert_identical
from tests.runner.train.helpers import get_reference_run, interrupt_at_step

EXAMPLE_COUNT = 50
REGRESSION_RUN = [
    *("--config-dir", IMAGE_RUN[1], "dataset=masked_tokens", "model=mlp", *SHORT_RUN, "precision=fp64"),
    *(f"dataset._target_={__name__}.load_numbers", f"model._target_={__name__}.build_regressor"),
]
PARENT_RUN = [*TEXT_RUN, "model.layers=1", "train.steps=8", "train.checkpoint_at=[5]", "precision=fp64"]
CHILD_RUN = [*TEXT_RUN, "model.layers=1", "precision=fp64"]


class Regression(Task):
    def loss(self, model, batch):
        inputs = (batch[:, None] * torch.arange(1, 5) / 7).sin().double()
        return (model(inputs)[:, 0] - inputs.prod(dim=1)).square().mean()


def load_numbers(first=0):
    return Examples(torch.arange(EXAMPLE_COUNT) + first, torch.arange(-5, 0), task=Regression())


def build_regressor():
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 1))


class CountingDescent(torch.optim.Optimizer):
    """Its groups hold state, and hold the argument `offset` under another name."""

    def __init__(self, params, lr, offset=0.0):
        super().__init__(params, {"lr": lr, "shift": offset, "count": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["count"] += 1
        for p in group["params"]:
            p.add_(group["shift"] * group["count"])


class SampledNumbers(Data):
    """Draws each batch from the seed and the step, so it has no order."""

    fingerprint, description, model_arguments, task = "sampled", "numbers", {}, Regression()

    def train_batch(self, seed, step, batch_size, rows):
        return torch.from_numpy(np.random.default_rng([seed, step]).integers(10**6, size=batch_size)[rows])

    def held_out_size(self, split):
        return 3 * (split == "val")

    def held_out_batch(self, split, rows):
        return torch.tensor(rows)


class SampledExamples(Examples):
    train_batch = SampledNumbers.train_batch


class CyclicNumbers(SampledNumbers):
    def train_batch(self, seed, step, batch_size, rows):
        return (torch.arange(batch_size)[rows] + (step - 1) * batch_size) % EXAMPLE_COUNT


@pytest.fixture
def trained_examples(monkeypatch):
    """The examples of every step that is taken, in order. Text is represented by its first token."""
    examples = []

    def split_and_record(trainer, batch, split_batch=Trainer._split_batch):
        examples.extend((batch.inputs[:, 0] if isinstance(batch, Batch) else batch).tolist())
        return split_batch(trainer, batch)

    monkeypatch.setattr(Trainer, "_split_batch", split_and_record)
    return examples


def read_checkpoint(run):
    return torch.load(run.directory / "checkpoint.pt", weights_only=True)


def assert_continues(child, unbroken, step):
    assert [row for row in child.curve if row["step"] > step] == [row for row in unbroken.curve if row["step"] > step]
    for name in ("layers.jsonl", "factors.jsonl"):
        assert child.read_records(name) == [row for row in unbroken.read_records(name) if row["step"] > step]
    torch.testing.assert_close(child.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("workload", "optimizer"),
    [
        (TEXT_RUN, "optimizer=normuon"),
        (REGRESSION_RUN, "optimizer=foam optimizer.check_every=2"),
        (IMAGE_RUN, "optimizer=adamw"),
    ],
    ids=["text", "foam", "batch-norm"],
)
def test_a_decay_branch_equals_the_unbroken_wsd_run(runner, workload, optimizer):
    common = [*workload, *optimizer.split(), "train.ema=0.9", "diagnostics.every=2", "train.eval_every=10"]
    decay = ["schedule=wsd", "schedule.decay_share=0.3", "train.steps=10"]
    parent = runner(*common, "schedule=constant", "train.steps=9", "train.checkpoint_at=[7]", output="parent").run
    parent_files, kept_path = parent.read_files(), parent.directory / "checkpoint-step7.pt"
    outcome = runner(*common, *decay, f"continue_from={kept_path}")
    assert_continues(outcome.run, runner(*common, *decay, output="unbroken").run, step=7)
    assert outcome.run.summary["parent"] == {
        "path": str(parent.directory),
        "step": 7,
        "checkpoint_digest": hashlib.sha256(kept_path.read_bytes()).hexdigest()[:16],
        "key": parent.summary["key"],
    }
    assert outcome.run.curve[0]["step"] == 7 and "val/loss" in outcome.run.curve[0]
    assert not outcome.run.summary["missing_steps"] and "jumps" not in outcome.out
    assert parent.read_files() == parent_files


def test_an_interrupted_child_resumes_and_extends_after_its_parent_is_deleted(runner):
    original = get_reference_run(runner, *PARENT_RUN)
    parent = Path(shutil.copytree(original.directory, runner.directory / "parent"))
    arguments = [*CHILD_RUN, "continue_from=parent", "train.batch_size=5", "optimizer.momentum=0.5", "train.ema=0.5"]
    expected = runner(*arguments, "train.steps=14", output="unbroken").run
    with runner.monkeypatch.context() as patch:  # a failure before the first periodic checkpoint
        patch.setattr(Trainer, "take_step", lambda trainer, batches: 1 / 0)
        runner(*arguments, status=1)
    shutil.rmtree(parent)
    assert "Resuming at step 8" in interrupt_at_step(runner, 10, *arguments).out
    assert "Resuming at step 10" in runner(*arguments).out
    assert "already finished at step 12" in runner(*arguments).out
    assert_identical(runner(*arguments, "train.steps=14").runs[-1], expected)
    assert "there is no run" in runner(*arguments, "optimizer.lr=0.5", status=1).err
    assert len(list((runner.directory / "runs").iterdir())) == 2


def test_the_checkpoint_identifies_a_child_and_its_path_does_not(runner):
    parent = get_reference_run(runner, *PARENT_RUN).directory
    runner(*CHILD_RUN, f"continue_from={parent}")
    shutil.copytree(parent, runner.directory / "moved")
    assert "already finished" in runner(*CHILD_RUN, "continue_from=moved/checkpoint.pt").out
    assert len(runner(*CHILD_RUN, "continue_from=moved/checkpoint-step5.pt").runs) == 2


def test_counts_and_lengths_start_with_the_first_ancestor(runner):
    parent = get_reference_run(runner, *PARENT_RUN)
    arguments = [argument for argument in CHILD_RUN if not argument.startswith("train.steps")]
    arguments += ["train.batch_size=4", "dataset.context=8", f"continue_from={parent.directory}"]
    child = runner(*arguments, f"train.tokens={8 * 6 * 16 + 3 * 4 * 8}").run
    assert [child.summary[key] for key in ("step", "examples", "tokens")] == [11, 8 * 6 + 3 * 4, 8 * 6 * 16 + 3 * 4 * 8]
    flops_per_token = 6 * parent.summary["parameter_count"] + 12 * 16 * 8
    assert child.summary["flops"] == parent.summary["flops"] + 3 * 4 * 8 * flops_per_token
    grandchild = runner(*CHILD_RUN, f"continue_from={child.directory}", output="grandchild").run
    assert grandchild.summary["tokens"] == child.summary["tokens"] + 6 * 16
    assert grandchild.summary["time/train"] > child.summary["time/train"] > parent.summary["time/train"]


@pytest.mark.parametrize("target", ["load_numbers", "CyclicNumbers"])
def test_no_example_repeats_or_is_skipped_across_batch_sizes(runner, trained_examples, target):
    arguments, origin = [*REGRESSION_RUN, f"dataset._target_={__name__}.{target}"], []
    for batch_size, steps in ((6, 3), (7, 9), (4, 19)):  # 18 + 42 + 40 examples
        overrides = [f"train.batch_size={batch_size}", f"train.steps={steps}"]
        run = runner(*arguments, *overrides, *origin, output=f"runs{steps}").run
        origin = [f"continue_from={run.directory}"]
    assert sorted(trained_examples[:50]) == sorted(trained_examples[50:]) == list(range(EXAMPLE_COUNT))


def test_new_data_starts_its_first_epoch_and_earlier_data_continues(runner, trained_examples):
    arguments = [argument for argument in REGRESSION_RUN if not str(argument).startswith("train.steps")]
    arguments.append("train.batch_size=10")
    first = runner(*arguments, "train.steps=2", output="first").run
    second = runner(*arguments, "+dataset.first=50", "train.epochs=1", f"continue_from={first.directory}").run
    third = runner(*arguments, "train.epochs=1", f"continue_from={second.directory}", output="third").run
    assert third.summary["step"] == 10 and Counter(trained_examples) == Counter(range(100))


def test_data_without_an_order_continues_by_step(runner, trained_examples):
    arguments = [*REGRESSION_RUN, f"dataset._target_={__name__}.SampledNumbers"]
    parent = runner(*arguments, "train.steps=4", output="parent").run
    assert "no fixed order" in runner(*arguments, "train.batch_size=12", f"continue_from={parent.directory}").out
    assert len(set(trained_examples)) == len(trained_examples) == 4 * 6 + 8 * 12


def test_a_subclass_that_overrides_train_batch_is_probed():
    assert not has_sequential_order(SampledExamples(torch.arange(9), torch.arange(3)))


def test_each_source_continues_its_order_through_mixtures(runner, trained_examples):
    for name, first_token in (("a", 0), ("b", 100)):
        np.save(f"{name}.npy", np.arange(100) + first_token)
    common = [*CHILD_RUN, "dataset.context=2", "optimizer=sgd"]
    single = ["dataset=tokens", "dataset.path=a.npy", "dataset.vocab_size=200"]
    sources = ",".join(f"{name}:{{type:tokens,path:{name}.npy,vocab_size:200}}" for name in "ab")
    mixture = ["dataset=mixture", f"+dataset.sources={{{sources}}}"]
    reweighted = [*mixture, "+dataset.sources.a.weight=3"]
    origin = []
    for steps, data in enumerate(
        [single, mixture, reweighted, [*reweighted, "train.batch_size=5"], mixture, single], 1
    ):
        outcome = runner(*common, *data, *origin, f"train.steps={steps}", output=f"runs{steps}")
        origin = [f"continue_from={outcome.run.directory}"]
        assert data is not reweighted or "a continues after 9 examples; b continues after 3 examples" in outcome.out
    assert len(set(trained_examples)) == len(trained_examples) == 35
    examples_of_a = [token for token in trained_examples if token < 100]
    runner(*common, *single, "train.steps=1", f"train.batch_size={len(examples_of_a)}")
    assert trained_examples[35:] == examples_of_a


@given(position=st.integers(0, 10**9), batch_size=st.integers(1, 40), split=st.integers(0, 40))
def test_a_shifted_batch_holds_the_next_positions_on_any_ranks(position, batch_size, split):
    data, rows = load_numbers(), range(batch_size)
    sources = [RawBatchSource(data, 3, batch_size, part, position) for part in (rows[:split], rows[split:]) if part]
    expected = [data.train_batch(3, position + row + 1, 1, range(1)).item() for row in rows]
    assert torch.cat([source[1] for source in sources]).tolist() == expected and has_sequential_order(data)


def test_changed_hyperparameters_match_a_plain_loop(runner, trained_examples):
    common = [*REGRESSION_RUN, "optimizer=adamw", "schedule=constant", "train.warmup_steps=0", "train.clip=null"]
    common += ["train.decay_gains=true", "train.log_every=4"]
    stages = [
        {"lr": 0.01, "betas": [0.9, 0.95], "weight_decay": 0.1},
        {"lr": 0.03, "betas": [0.5, 0.9], "weight_decay": 2.0},
    ]
    first, second = ([f"optimizer.{key}={value}" for key, value in stage.items()] for stage in stages)
    parent = runner(*common, *first, "train.steps=3", output="parent").run
    changes = ["train.steps=5", "train.ema=0.5", "train.log_every=5"]
    child = runner(*common, *second, *changes, f"continue_from={parent.directory}").run

    torch.manual_seed(0)
    model, losses, history = build_regressor().double(), [], []
    optimizer = torch.optim.AdamW(model.parameters())
    for step, batch in enumerate(torch.tensor(trained_examples).split(6)):
        optimizer.param_groups[0].update(stages[step >= 3])
        optimizer.zero_grad()
        losses.append(Regression().loss(model, batch))
        losses[-1].backward()
        optimizer.step()
        history.append(nn.utils.parameters_to_vector(model.parameters()).detach())
    torch.testing.assert_close(child.weights, dict(model.state_dict()), rtol=0, atol=1e-12)
    assert child.summary["train/loss"] == pytest.approx((losses[3] + losses[4]).item() / 2)
    ema = nn.utils.parameters_to_vector(read_checkpoint(child)["ema"])
    torch.testing.assert_close(ema, (history[3] + 2 * history[4]) / 3)


@pytest.mark.parametrize(
    "overrides",
    [
        "optimizer=sf_normuon optimizer.betas=[0.05,0.9] optimizer.fallback_lr=0.002 train.decay_gains=true",
        "optimizer=foam optimizer.tau=0.3 optimizer.eps=1e-8 optimizer.check_every=2 optimizer.weight_decay=0.3",
        "optimizer=shampoo optimizer.tolerance=0.1 optimizer.check_every=2",
        "optimizer=sgd optimizer.momentum=0.5 optimizer.weight_decay=0.01",
    ],
)
def test_a_child_has_the_groups_of_a_new_run_with_its_settings(runner, overrides):
    choice, *changes = overrides.split()
    common = [*REGRESSION_RUN, choice, "schedule=constant", "train.steps=6"]
    parent = runner(*common, "train.steps=3", output="parent").run
    child = runner(*common, *changes, f"continue_from={parent.directory}").run
    groups = [
        read_checkpoint(run)["optimizer"]["param_groups"]
        for run in (child, runner(*common, *changes, output="new").run)
    ]
    assert child.summary["status"] == "finished" and groups[0] == groups[1]


def test_a_plug_in_gets_a_renamed_argument_and_keeps_the_state_in_its_groups(runner):
    common = [*REGRESSION_RUN, "optimizer=any_torch", f"optimizer._target_={__name__}.CountingDescent"]
    parent = runner(*common, "train.steps=2", output="parent").run
    child = runner(*common, "train.steps=4", "+optimizer.offset=0.5", f"continue_from={parent.directory}").run
    torch.testing.assert_close(child.weights, {name: value + 0.5 * (3 + 4) for name, value in parent.weights.items()})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("optimizer=adamw", "optimizer=sf_normuon (optimizer._target_=optimizers.SFNorMuon)"),
        ("model=vit_tiny", "model=gpt_tiny"),
        ("model.width=32", "model.width=16"),
        ("model.heads=1", "model.heads="),
        ("scaling.base_width=8", "scaling.base_width=null"),
        ("optimizer.decay_at=y", "optimizer.decay_at=z"),
        ("optimizer.fallback=[blocks.0.up.weight]", "optimizer.fallback=[]"),
        ("init_from={parent}", "would have no effect, since continue_from"),
        ("train.steps=8", "is at step 8, and this run would end at step 8"),
        ("continue_from={parent}/checkpoint-step6.pt", "but it has checkpoint-step5.pt, checkpoint.pt"),
        ("continue_from={parent}/model.safetensors", "init_from starts from a file of weights"),
    ],
)
def test_an_incompatible_child_is_rejected_before_it_has_a_directory(runner, overrides, message):
    parent = get_reference_run(runner, *PARENT_RUN).directory
    outcome = runner(*CHILD_RUN, f"continue_from={parent}", overrides.format(parent=parent), status=1)
    assert message in outcome.err and not outcome.output.exists()


def test_a_child_keeps_the_logit_multiplier_that_init_from_gave_its_parent(runner):
    common = [*CHILD_RUN, "optimizer=adamw", "schedule=constant"]
    scaled = runner(*common, "scaling.base_width=8", "train.steps=1", output="scaled").run
    parent = runner(*common, f"init_from={scaled.directory}", "train.steps=2", output="parent").run
    arguments = [*common, f"continue_from={parent.directory}", "train.steps=4"]
    child = interrupt_at_step(runner, 3, *arguments).run
    assert child.curve[0]["val/loss"] == parent.summary["val/loss"]
    shutil.rmtree(parent.directory)
    assert "Resuming at step 3" in runner(*arguments).out


def test_another_tokenizer_is_rejected(runner):
    from tokenizers import Tokenizer, models

    Tokenizer(models.BPE({chr(code): code for code in range(256)}, [])).save("tokenizer.json")
    Path("notes.txt").write_text(" ".join(str(number**2) for number in range(2000)))
    parent = get_reference_run(runner, *PARENT_RUN).directory
    data = ["dataset=text", "dataset.path=notes.txt", "dataset.tokenizer=tokenizer.json"]
    assert "dataset.tokenizer=bytes" in runner(*CHILD_RUN, *data, f"continue_from={parent}", status=1).err
    np.save("tokens.npy", np.arange(2000) % 200)  # the model pads 200 tokens to the parent's 256
    data = ["dataset=tokens", "dataset.path=tokens.npy", "dataset.vocab_size=200"]
    assert "dataset.vocab_size=256" in runner(*CHILD_RUN, *data, f"continue_from={parent}", status=1).err


def test_a_diverged_parent_continues_from_its_last_finite_checkpoint(runner, monkeypatch):
    arguments = [*IMAGE_RUN, "optimizer=adamw", "train.checkpoint_every=2", "train.steps=6"]
    monkeypatch.setenv("TRIP", "nan 3")
    parent = runner(*arguments, output="parent").run
    monkeypatch.delenv("TRIP")
    outcome = runner(*arguments, "schedule=constant", f"continue_from={parent.directory}")
    assert "it diverged at step 4" in outcome.out and outcome.run.summary["status"] == "finished"
    assert outcome.run.summary["parent"]["step"] == 2


def test_a_run_is_reused_only_if_it_kept_the_requested_checkpoints(runner):
    common = [*REGRESSION_RUN, "train.steps=4"]
    runner(*common, "train.checkpoint_at=[2,3]")
    assert "already finished" in runner(*common, "train.checkpoint_at=[3]").out
    outcome = runner(*common, "train.checkpoint_at=[1]")
    assert len(outcome.runs) == 2 and "has another train.export_at or train.checkpoint_at" in outcome.out
    outcome = runner(*common, "train.steps=6", "train.checkpoint_at=[2,5]")
    assert "Extending" in outcome.out
    assert all((outcome.runs[-1].directory / f"checkpoint-step{step}.pt").exists() for step in (2, 5))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_with_micro_batches_continue_as_one_rank_does(runner, parallel):
    parent = get_reference_run(runner, *PARENT_RUN).directory
    arguments = [*CHILD_RUN, f"continue_from={parent}", "train.batch_size=5", "optimizer.momentum=0.5", "train.ema=0.5"]
    run = runner.run_forked(*arguments, "train.micro_batch_size=2", f"parallel={parallel}", ranks=2).run
    assert_close(run, get_reference_run(runner, *arguments), 1e-9)
