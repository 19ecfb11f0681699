"""One run, through the command line."""

import math
import multiprocessing

import pytest
import torch
import torch.nn.functional as F
import yaml
from hypothesis import given
from hypothesis import strategies as st

from optimizers import SFNorMuon
from runner.config import ScheduleConfig
from runner.data.order import get_example_indices
from runner.data.text.stdlib import load_stdlib
from runner.models.gpt import GPT
from runner.train.schedules import compute_decay_factor
from tests.conftest import IMAGE_RUN, OPTIMIZER_OVERRIDES, ROOT, TEXT_RUN, assert_close, assert_identical
from tests.plugins.parts import ConvNet, blobs
from tests.runner.train.helpers import get_reference_run

parametrize_methods = pytest.mark.parametrize("method", OPTIMIZER_OVERRIDES.values(), ids=OPTIMIZER_OVERRIDES)


@pytest.mark.slow
def test_run_prints_its_header_and_writes_its_files(runner):
    outcome = runner.run_subprocess(*TEXT_RUN, *OPTIMIZER_OVERRIDES["foam"])
    run = outcome.run
    for text in ("cpu", "parameters", "FOAM", "blocks.*.up.weight", "AdamW", "as the paper ran it", " MB", "tokens/s"):
        assert text in outcome.out
    assert f"val/loss {run.summary['val/loss']:.4f}" in outcome.out and str(run.directory / "curves.png") in outcome.out
    assert "\r" not in outcome.out and outcome.err == ""
    assert (run.directory / "curves.png").read_bytes().startswith(b"\x89PNG")
    assert (run.summary["format"], run.summary["status"], run.summary["step"]) == (3, "finished", 12)
    assert yaml.safe_load((run.directory / "config.yaml").read_text())["schedule"]["name"] == "cosine"
    assert [row["step"] for row in run.read_records() if "val/loss" in row] == [0, 4, 8, 12]
    assert run.read_records()[-1]["tokens"] == 12 * 6 * 16
    assert 0 < run.summary["time/optimizer"] < run.summary["time/train"]
    last_check = [row for row in run.read_records("factors.jsonl") if row["step"] == 12]
    assert len(last_check) == 24
    assert run.summary["foam/refresh_rate"] == sum(row["refreshes"] for row in last_check) / (24 * 6)
    assert {path.name for path in runner.directory.iterdir()} <= {"runs", "cache"}


def test_the_run_equals_a_plain_loop(runner):
    run = runner(*TEXT_RUN, "precision=fp64", "train.clip=0.5", "train.ema=0.5", "seed=3").run
    data, options = load_stdlib(16, 512), run.summary["settings"]["optimizer"]
    torch.manual_seed(3)
    model = GPT(vocab_size=256, width=16, layers=2, heads=2).double()
    optimizer = SFNorMuon(model, **{key: value for key, value in options.items() if key != "_target_"})

    def compute_loss(batch):
        return F.cross_entropy(model(batch.inputs).flatten(0, 1), batch.targets.flatten())

    losses, history = [], []
    for step in range(1, 13):
        optimizer.zero_grad()
        losses.append(compute_loss(data.train_batch(3, step, 6, range(6))))
        losses[-1].backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        history.append(torch.nn.utils.parameters_to_vector(model.parameters()))
    validation = data.held_out_batch("val", range(32))
    expected = {"train/loss": sum(losses[-2:]) / 2, "train/grad_norm": norm, "val/loss_y": compute_loss(validation)}
    with optimizer.averaged():
        expected |= {"val/loss": compute_loss(validation), "val/perplexity": compute_loss(validation).exp()}
        torch.testing.assert_close(run.weights, model.state_dict())
    ema_weights = 0.5 ** torch.arange(12.0, 0, -1).double()
    torch.nn.utils.vector_to_parameters(ema_weights @ torch.stack(history) / ema_weights.sum(), model.parameters())
    expected["val/loss_ema"] = compute_loss(validation)
    assert {name: run.summary[name] for name in expected} == pytest.approx({k: v.item() for k, v in expected.items()})
    assert [row["train/lr"] for row in run.read_records()[1:3]] == pytest.approx([options["lr"] * 2 / 3, options["lr"]])


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sf_normuon", "foam", "their_sf"])
def test_the_exported_file_gives_the_logged_scores(runner, optimizer):
    run = get_reference_run(runner, *IMAGE_RUN, f"optimizer={optimizer}")
    model, data = ConvNet(3).eval(), blobs()
    model.load_state_dict(run.weights)
    for split in ("val", "test"):
        inputs, targets = data.held_out_batch(split, range(data.held_out_size(split)))
        assert F.cross_entropy(model(inputs), targets).item() == pytest.approx(run.summary[f"{split}/loss"], rel=1e-5)
        assert (model(inputs).argmax(1) == targets).double().mean().item() == run.summary[f"{split}/accuracy"]
    assert [row["step"] for row in run.read_records() if "test/loss" in row] == [12]


@pytest.mark.slow
def test_batch_norm_statistics_are_those_of_x(runner):
    run = runner(*IMAGE_RUN, "optimizer.lr=0.3").run
    inputs = torch.cat([blobs().train_batch(0, step, 6, range(6)).inputs for step in range(1, 172)])
    expected = F.conv2d(inputs, run.weights["body.0.weight"]).mean(dim=(0, 2, 3))
    torch.testing.assert_close(run.weights["body.1.running_mean"], expected)
    training = torch.load(run.directory / "checkpoint.pt", weights_only=True)["model"]["body.1.running_mean"]
    assert not torch.allclose(training, expected, atol=1e-3)


def test_a_frozen_batch_norm_keeps_its_statistics(runner):
    run = runner(*IMAGE_RUN, "model._target_=parts.FrozenNorm").run
    assert not run.weights["body.1.running_mean"].any()


def test_run_that_ends_during_warm_up_prints_a_warning(runner):
    assert "ends before the rate decays" in runner(*TEXT_RUN, "optimizer=adamw", "train.warmup_steps=12").out


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["sf_normuon", "foam", "their_sf"])
def test_evaluation_has_no_effect_on_training(runner, optimizer):
    frequent = runner(
        *IMAGE_RUN, f"optimizer={optimizer}", "train.eval_every=2", "train.ema=0.9", output="frequent"
    ).run
    once = runner(*IMAGE_RUN, f"optimizer={optimizer}", "train.eval_every=99").run
    torch.testing.assert_close(frequent.weights, once.weights, rtol=0, atol=0)
    assert frequent.summary["val/loss"] == once.summary["val/loss"]


@pytest.mark.slow
@parametrize_methods
def test_micro_batch_size_does_not_change_the_result(runner, method):
    reference = get_reference_run(runner, *TEXT_RUN, *method, "precision=fp64")
    assert_close(
        runner(*TEXT_RUN, *method, "precision=fp64", "train.micro_batch_size=4", output="split").run, reference
    )


@pytest.mark.slow
def test_saving_memory_does_not_change_the_result(runner):
    low_memory = runner(
        *TEXT_RUN, "precision=fp64", "model.checkpoint_activations=true", "model.loss_chunk=40", output="low_memory"
    )
    assert_close(
        low_memory.run, get_reference_run(runner, *TEXT_RUN, *OPTIMIZER_OVERRIDES["sf_normuon"], "precision=fp64")
    )


@pytest.mark.slow
@pytest.mark.parametrize("launch", [IMAGE_RUN, ["-m", *IMAGE_RUN, "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]])
def test_workers_do_not_change_the_result(runner, launch):
    assert_identical(
        runner.run_forked(*launch, "dataset.workers=1", output="workers").run, get_reference_run(runner, *IMAGE_RUN)
    )


@pytest.mark.slow
def test_worker_startup_is_not_counted_as_training_time(runner, monkeypatch):
    """The mock clock advances by 1000 s while a worker starts, and otherwise by 1 ms at each reading."""
    now, start = [0.0], multiprocessing.process.BaseProcess.start

    def start_slowly(process):
        now[0] += 1000
        start(process)

    monkeypatch.setattr(multiprocessing.process.BaseProcess, "start", start_slowly)
    monkeypatch.setattr(
        "runner.system.timers.Timer._get_timestamp", lambda self: now.append(0) or now[0] + len(now) / 1000
    )
    assert runner(*IMAGE_RUN, "dataset.workers=1").run.summary["time/train"] < 1 and now[0] >= 1000


@pytest.mark.slow
def test_an_error_in_a_worker_ends_the_process(runner):
    outcome = runner.run_subprocess(*IMAGE_RUN, "dataset.workers=1", env={"TRIP": "raise 5"}, status=1)
    assert "tripped" in outcome.err and outcome.run.summary["status"] == "failed"


@pytest.mark.slow
def test_seed_gives_every_optimizer_the_same_initial_weights(runner):
    arguments = ["train.steps=1", "train.log_every=1", "optimizer=sf_normuon,foam,adamw", "seed=0,1"]
    summaries = [run.summary for run in runner("-m", *[a for a in TEXT_RUN if "train." not in a], *arguments).runs]
    initial_states = {
        (s["settings"]["seed"], s["provenance"]["fingerprints"]["weights"], s["train/loss"]) for s in summaries
    }
    assert len(summaries) == 6 and len(initial_states) == 2
    assert len({weights for _, weights, _ in initial_states}) == 2


@pytest.mark.slow
@parametrize_methods
def test_divergence_is_a_result_and_keeps_the_last_finite_checkpoint(runner, monkeypatch, method):
    monkeypatch.setenv("TRIP", "nan 7")
    outcome = runner(*IMAGE_RUN, *method, "train.checkpoint_every=1", "train.log_every=3")
    assert "diverged" in outcome.out and outcome.run.summary["status"] == "diverged"
    assert [(row["step"], row["train/loss"] is None) for row in outcome.run.read_records()[1:]] == [
        (3, False),
        (4, False),
        (6, False),
        (7, True),
    ]
    assert torch.load(outcome.run.directory / "checkpoint.pt", weights_only=True)["step"] == 6
    assert "val/loss" not in outcome.run.summary and not (outcome.run.directory / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optimizer.lrr=1", "there is no key optimizer.lrr. Did you mean optimizer.lr?"),
        ("optimiser=foam", "Did you mean optimizer?"),
        ("optimizer=faom", "foam"),
        ("+train.passes=3", "there is no key train.passes"),
        ("train.steps=5 train.epochs=3", "train.steps and train.epochs each give"),
        ("train.tokens=5 train.epochs=3", "train.tokens and train.epochs each give"),
        ("model=hf", "model.name needs a value"),
        ("init_from=nowhere", "no run or file nowhere"),
        ("+optimizer.gamma=3", "gamma"),
        ("+model.depth=3", "depth"),
        ("train.batch_size=1000000000", "Lower train.batch_size=1000000000"),
        ("train.batch_size=1000000000 train.micro_batch_size=1", "Lower train.batch_size=1000000000"),
        ("train.batch_size=1000000", "Lower train.micro_batch_size below 1000000"),
        ("dataset.context=60000", "dataset.context=60000: it must be less than or equal to 32768"),
        ("dataset=image_folder dataset.path=. dataset.image_size=100000", "dataset.image_size=100000"),
        ("model.width=1000000", "model.width=1000000"),
        ("model.layers=1000000000", "model.layers=1000000000"),
        ("train.steps=-1", "train.steps=-1"),
        ("train.tokens=1e30", "train.tokens=1e+30 is too large"),
        ("train.epochs=1e300", "train.epochs=1e+300 is too large"),
        (f"train.steps={10**30}", f"train.steps={10**30}: it must be less than"),
        ("train.steps=many", "train.steps='many'"),
        ("optimizer.lr=-1", "lr must be"),
        ("optimizer.lr=nan", "optimizer.lr=nan"),
        ("optimizer=adamw optimizer.lr=fast", "optimizer.lr='fast'"),
        ("optimizer=foam optimizer.max_eps=1e-30", "max_eps"),
        ("model.heads=3", "model.heads=3"),
        ("precision=fp16", "precision='fp16'"),
        ("device=cuda:99", "GPU"),
        ("schedule=cosine", "schedule-free"),
        ("dataset=text", "dataset.path needs a value"),
        ("dataset=text dataset.path=missing.txt", "missing.txt"),
        ("dataset=text dataset.path=empty.txt", "empty"),
        ("dataset=text dataset.path=short.txt", "too short"),
        ("wandb.project=a(1)", "quote"),
        ("model=vit_tiny", "model=vit_tiny takes image data, but dataset=stdlib is text data"),
        ("model._target_=nowhere.Model", "nowhere"),
        ("seed=0,1", "--multirun"),
        ("experiment=null", "choices"),
        ("optimizer=adamw optimizer.tau=1", "not every chosen optimizer has the key optimizer.tau"),
        ("optimizer=adamw optimizer.betas=[0.9]", "too few values"),
    ],
)
def test_invalid_input_prints_one_error_and_creates_no_directory(runner, arguments, message):
    (runner.directory / "empty.txt").touch()
    (runner.directory / "short.txt").write_text("To be, or not.")
    outcome = runner(*arguments.split(), status=1)
    assert outcome.err.startswith("error: ") and message in outcome.err
    assert "Traceback" not in outcome.err and len(outcome.err.splitlines()) <= 5
    assert not outcome.output.exists()


def test_custom_loop_example_in_the_docs_runs(runner):
    guide = (ROOT / "docs" / "own-loop.md").read_text()
    exec(guide.split("```python")[1].split("```")[0], scope := {})
    x = torch.randn(64, 8)
    scope["model"].load_state_dict(torch.load("model.pt"))
    assert (scope["model"](x) - x[:, :1]).square().mean() < 0.05


def test_running_out_of_memory_names_the_key(runner, monkeypatch):
    monkeypatch.setenv("TRIP", "oom 2")
    outcome = runner(*IMAGE_RUN, status=1)
    assert "train.micro_batch_size below 6" in outcome.err and outcome.run.summary["status"] == "failed"
    assert "micro_batch_size" not in runner(*IMAGE_RUN, "train.micro_batch_size=1", status=1).err


@pytest.mark.slow
def test_help_lists_choices_and_examples(runner):
    text = runner.run_subprocess("--help").out
    assert all(part in text for part in ("sf_normuon", "foam_plain", "gpt_tiny", "python -m runner optimizer=foam"))


def test_the_runner_warms_up_and_decays_a_scheduled_optimizer(runner):
    run = runner(*TEXT_RUN, "optimizer=adamw", "optimizer.lr=0.01", "train.log_every=1").run
    decay = [0.01 * (1 + math.cos(math.pi * step / 9)) / 2 for step in range(9)]
    assert [row["train/lr"] for row in run.read_records()[1:]] == pytest.approx([0.01 / 3, 0.02 / 3, 0.01, *decay])


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [
        (ScheduleConfig(name="constant"), [1] * 6),
        (ScheduleConfig(name="linear", final=0.2), [1, 1, 1, 0.8, 0.6, 0.4]),
        (ScheduleConfig(name="wsd", decay_share=0.5), [1, 1, 1, 1, 2 / 3, 1 / 3]),
    ],
)
def test_decay_factor_follows_the_schedule(schedule, expected):
    assert [compute_decay_factor(schedule, step, 6, 2) for step in range(1, 7)] == pytest.approx(expected)


@pytest.mark.slow
@given(seed=st.integers(0, 2**40), count=st.integers(1, 300), batch_size=st.integers(1, 40))
def test_each_epoch_holds_each_example_once(seed, count, batch_size):
    steps = range(1, math.ceil(2 * count / batch_size) + 1)
    order = [int(i) for step in steps for i in get_example_indices(seed, step, batch_size, range(batch_size), count)]
    assert sorted(order[:count]) == sorted(order[count : 2 * count]) == list(range(count))
    assert count < 12 or order[:count] != order[count : 2 * count]
