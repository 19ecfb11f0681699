"""Runs with different results have different identities, and no secret is recorded."""

import json
import shutil

import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st

from runner.report.caveats import list_caveats
from runner.report.compare import compare
from runner.report.runs import load_runs
from runner.runs import source_code
from runner.runs.identity import compute_sketch
from runner.runs.summaries import is_same_initialization
from tests.conftest import IMAGE_RUN, PLUGINS, TEXT_RUN, assert_identical
from tests.plugins.parts import ConvNet
from tests.runner.train.helpers import interrupt_at_step

FROM_FILE = [*IMAGE_RUN, "model._target_=parts.from_file", "~model.regularised", "+model.file=start.pt"]


def save_initial_weights(seed, scale=1.0):
    torch.manual_seed(seed)
    torch.save({name: value * scale for name, value in ConvNet(3, regularised=False).state_dict().items()}, "start.pt")


def get_report_seeds_and_notes(output):
    comparisons, excluded = compare(load_runs(output)[0])
    seeds = [[run.seed for run in setting.runs] for comparison in comparisons for setting in comparison.groups]
    return sorted(seeds), " ".join([*list_caveats(comparisons), *(reason for _, reason in excluded)])


@pytest.mark.slow
def test_different_initial_weights_create_a_new_run(runner):
    save_initial_weights(0)
    first = runner(*FROM_FILE).run
    original_files = first.read_files()
    save_initial_weights(0, scale=1 + 1e-6)
    assert "already finished" in runner(*FROM_FILE).out

    save_initial_weights(1)
    outcome = runner(*FROM_FILE, "resume=always")
    assert "started from other weights" in outcome.out and first.read_files() == original_files
    assert_identical(outcome.runs[1], runner(*FROM_FILE, output="alone").run)
    assert "other starting weights" in get_report_seeds_and_notes(outcome.output)[1]
    save_initial_weights(0)
    assert f"Extending {first.directory}," in runner(*FROM_FILE, "train.steps=14").out


@given(st.integers(0, 1000), st.integers(0, 59))
def test_sketch_tolerates_rounding_and_detects_one_changed_tensor(seed, index):
    torch.manual_seed(seed)
    model = torch.nn.Sequential(*(torch.nn.Linear(40, 40) for _ in range(30))).requires_grad_(False)
    sketch = json.loads(json.dumps(compute_sketch(model)))
    for p in model.parameters():
        p *= 1 + 1e-6 * torch.randn_like(p)
    assert is_same_initialization(sketch, compute_sketch(model))
    p = list(model.parameters())[index]
    p *= 1 + 1e-3 * torch.randn_like(p)
    assert not is_same_initialization(sketch, compute_sketch(model))


@pytest.mark.slow
def test_batch_norm_micro_batch_sizes_identify_a_run_on_any_rank_count(runner):
    arguments = [*IMAGE_RUN, "train.batch_size=16"]
    stopped = runner.run_forked(*arguments, ranks=2, env={"TRIP": "SIGTERM 5"}, status=1).run
    original_files = stopped.read_files()
    rejected = runner(*arguments, status=1)
    assert "set train.micro_batch_size=8." in rejected.err and rejected.run.read_files() == original_files
    outcome = runner(*arguments, "train.micro_batch_size=8")
    assert "Resuming at step 5" in outcome.out and outcome.run == stopped

    single_rank = runner(*arguments)
    assert "BatchNorm had other micro-batch sizes" in single_rank.out and len(single_rank.runs) == 2
    assert "already finished" in runner(*arguments, "train.micro_batch_size=99").out
    runner(*arguments, "train.micro_batch_size=8", "seed=1")
    seeds, notes = get_report_seeds_and_notes(single_rank.output)
    assert seeds == [[0], [0, 1]] and "1×16, 2×8" in notes


@pytest.mark.slow
def test_micro_batch_size_error_names_the_required_rank_count(runner):
    interrupt_at_step(runner, 3, *IMAGE_RUN)
    assert "train.micro_batch_size=6 on 1 rank(s)" in runner.run_forked(*IMAGE_RUN, ranks=2, status=1).err


@pytest.mark.slow
def test_seeds_are_pooled_across_micro_batches_without_batch_norm(runner):
    for seed, size in enumerate([2, 3]):
        outcome = runner(
            *IMAGE_RUN, "model._target_=parts.FrozenNorm", f"seed={seed}", f"train.micro_batch_size={size}"
        )
    assert get_report_seeds_and_notes(outcome.output) == ([[0, 1]], "")


@pytest.mark.slow
def test_auto_precision_is_reported_and_never_pooled(runner, monkeypatch):
    for seed, is_fast in enumerate([True, False]):
        monkeypatch.setattr("runner.system.device.has_fast_bfloat16", lambda device, is_fast=is_fast: is_fast)
        runner(*TEXT_RUN, f"seed={seed}")
    outcome = runner(*TEXT_RUN)
    assert "already finished" in outcome.out and "in bf16" in outcome.out
    runner(*TEXT_RUN, "seed=2", "precision=fp32")
    seeds, notes = get_report_seeds_and_notes(outcome.output)
    assert seeds == [[0], [1, 2]] and "differ in precision: bf16, fp32" in notes


@pytest.mark.slow
def test_comments_and_docstrings_do_not_change_the_code_digest(runner):
    parts = shutil.copytree(PLUGINS, runner.directory / "plugins") / "parts.py"
    source, arguments = parts.read_text(), ["--config-dir", parts.parent, *IMAGE_RUN[2:]]
    runner.run_forked(*arguments)
    reworded = source.replace("awkward", "odd").replace(
        "class ConvNet(nn.Module):", 'class ConvNet(nn.Module):\n    "New."'
    )
    parts.write_text(f"# A comment.\n\n{reworded}")
    assert "already finished" in runner.run_forked(*arguments).out
    parts.write_text(source.replace('"waiting-', '"idle-'))
    assert "code has changed" in runner.run_forked(*arguments).out


@pytest.mark.slow
def test_plug_in_difference_is_not_reported_as_a_code_difference(runner, monkeypatch):
    for optimizer in ("adamw", "their_sf"):
        outcome = runner(*IMAGE_RUN, f"optimizer={optimizer}")
    assert get_report_seeds_and_notes(outcome.output)[1] == ""
    monkeypatch.setattr(source_code, "PROJECT_CODE_DIGEST", "newer")
    assert ", newer)" in get_report_seeds_and_notes(runner(*IMAGE_RUN).output)[1]


@pytest.mark.slow
def test_environment_strings_are_recorded_as_references(runner, monkeypatch):
    save_initial_weights(0)
    secret = "hunter2-secret"
    for name, value in {"SECRET": secret, "LR": "0.02", "LIST": f"[{secret},3]"}.items():
        monkeypatch.setenv(name, value)
    options = "+model.options={a:'Bearer ${model.token}',b:'${oc.decode:${oc.env:LIST}}',c:'${oc.env:UNSET,plain}'}"
    arguments = [*FROM_FILE, "+model.token=${oc.env:SECRET}", options, "optimizer.lr=${oc.env:LR}"]
    outcome = runner(*arguments, "wandb.mode=offline")
    config = yaml.safe_load((outcome.run.directory / "config.yaml").read_text())
    assert config["model"] == outcome.run.summary["settings"]["model"]
    assert (config["model"]["token"], config["optimizer"]["lr"]) == ("${oc.env:SECRET}", 0.02)
    assert config["model"]["options"] == {
        "a": "Bearer ${model.token}",
        "b": ["${oc.decode:${oc.env:LIST}}", 3],
        "c": "plain",
    }
    assert "already finished" in runner(*arguments).out

    monkeypatch.setenv("TRIP", "refuse")
    failed = runner("-m", *arguments, status=1)
    assert "was refused" in failed.err and secret not in failed.err + failed.out + outcome.out
    files = [path for path in outcome.output.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert not [path for path in files if secret.encode() in path.read_bytes()]

    embedded = runner(*FROM_FILE, "+model.token='Bearer ${oc.env:SECRET}'", status=1)
    assert "token ${oc.env:SECRET} was refused" in embedded.err

    monkeypatch.delenv("TRIP")
    monkeypatch.setenv("SECRET", "another")
    assert len(runner(*arguments).runs) == 2 and len(compare(load_runs(outcome.output)[0])[0]) == 2


@pytest.mark.slow
@pytest.mark.parametrize("first", ["z", "${oc.env:DECAY_AT}"])
def test_environment_value_and_literal_value_identify_the_same_run(runner, monkeypatch, first):
    monkeypatch.setenv("DECAY_AT", "z")
    interrupt_at_step(runner, 3, *IMAGE_RUN, f"optimizer.decay_at={first}")
    second = "z" if first != "z" else "${oc.env:DECAY_AT}"
    assert "Resuming at step 3" in runner(*IMAGE_RUN, f"optimizer.decay_at={second}").out
