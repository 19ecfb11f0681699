"""`init_from` reproduces its parent's scores, or stops with an error that names the key that differs."""

import shutil
from itertools import product

import numpy as np
import pytest
import torch
import yaml
from PIL import Image

from tests.conftest import IMAGE_RUN, ROOT, TEXT_RUN, Run, assert_identical
from tests.runner.data.tokenizer_helpers import FAMILIES, save_tokenizer
from tests.runner.train.helpers import get_reference_run

pytestmark = pytest.mark.slow

DATA = ROOT / "tests/format1/built_in/data"
SMALL = ["model.width=8", "model.layers=1", "model.heads=2"]
NOTES = ["dataset=text", f"dataset.path={DATA / 'notes'}", "dataset.context=8", *SMALL]
STRIPES = [
    *("dataset=image_folder", "dataset.path=stripes", "dataset.image_size=8", "dataset.channels=1"),
    *("dataset.workers=0", "model.mlp_width=8", *SMALL),
]


def find_released_run(format_name, dataset):
    return next((ROOT / "tests" / format_name / "built_in/runs").glob(f"sf_normuon-*-{dataset}-*seed1-*"))


def score_weights(runner, path, *arguments):
    outcome = runner(*arguments, f"init_from={path}", "train.steps=0", output="scored")
    summary = outcome.run.summary
    shutil.rmtree(outcome.output)
    return summary


def get_error(runner, path, *arguments):
    outcome = runner(*arguments, f"init_from={path}", "train.steps=0", output="failed", status=1)
    assert len(outcome.err.splitlines()) == 1 and not outcome.output.exists()
    return outcome.err


def test_model_key_that_does_not_affect_shapes_must_match(runner):
    parent = runner(*TEXT_RUN, "model.heads=4", "train.export_at=[4]").run
    moved_export = shutil.copy(parent.directory / "model-step4.safetensors", "moved.safetensors")
    for path in (parent.directory, parent.directory / "model-step4.safetensors", moved_export):
        assert "model.heads=4" in get_error(runner, path, *TEXT_RUN)
    scored = score_weights(runner, parent.directory, *TEXT_RUN, "model.heads=4", "model.checkpoint_activations=true")
    assert scored["val/loss"] == parent.summary["val/loss"]

    torch.save(parent.weights, parent.directory / "weights.pt")  # a state dict has no metadata to validate
    assert score_weights(runner, parent.directory / "weights.pt", *TEXT_RUN)["val/loss"] != scored["val/loss"]


def test_a_plug_in_argument_is_compared_with_its_default(runner):
    shutil.copytree(ROOT / "tests/plugins", "plugins")
    (runner.directory / "plugins/model/scaled.yaml").write_text("_target_: scaled_model.Scaled")
    (runner.directory / "plugins/scaled_model.py").write_text(
        "from parts import ConvNet\n"
        "class Scaled(ConvNet):\n"
        "    def __init__(self, classes, scale=1.0):\n"
        "        super().__init__(classes, regularised=False)\n"
    )
    arguments = ["--config-dir", "plugins", *IMAGE_RUN[2:], "model=scaled"]
    parent = runner(*arguments, "train.steps=1", "+model.scale=2").run
    assert "model.scale=2" in get_error(runner, parent.directory, *arguments)


def test_classes_are_matched_by_name(runner):
    random = np.random.default_rng(0)
    for split, (label, axis), index in product(["train", "val"], [("across", 0), ("down", 1)], range(4)):
        pixels = random.integers(50, size=(8, 8)) + 200 * (np.indices((8, 8))[axis] % 2)
        (directory := runner.directory / "stripes" / split / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    parent = runner(*STRIPES, "train.steps=40", "train.warmup_steps=3", "train.batch_size=8").run
    assert parent.summary["val/accuracy"] == 1
    assert "dataset.mean=[0.5]" in get_error(runner, parent.directory, *STRIPES, "dataset.mean=[0.1]")

    for directory in list((runner.directory / "stripes").glob("*/down")):
        directory.rename(directory.with_name("Down"))  # which sorts before "across"
    scored = score_weights(runner, parent.directory, *STRIPES, "model.dropout=0.1", "model.patch_size=2")
    assert (scored["val/accuracy"], scored["val/loss"]) == (1, pytest.approx(parent.summary["val/loss"], abs=1e-6))

    for directory in list((runner.directory / "stripes").glob("*/Down")):
        directory.rename(directory.with_name("Vertical"))
    assert "across, down, and those of dataset are Vertical, across" in get_error(runner, parent.directory, *STRIPES)


def test_the_tokenizer_and_its_special_tokens_must_match(runner):
    name = save_tokenizer(runner.directory / "parent", **FAMILIES["qwen"])
    parent = runner(*NOTES, f"dataset.tokenizer={name}", "train.steps=1").run
    shutil.move(name, "moved")
    assert score_weights(runner, parent.directory, *NOTES, "dataset.tokenizer=moved")["val/loss"] == pytest.approx(
        parent.summary["val/loss"], abs=1e-6
    )
    save_tokenizer(runner.directory / "other", **FAMILIES["gemma"])  # padded to the same embedding size
    assert f"dataset.tokenizer={name}" in get_error(runner, parent.directory, *NOTES, "dataset.tokenizer=other")
    (runner.directory / "moved/tokenizer_config.json").write_text('{"eos_token": "<|endoftext|>"}')
    assert "EOS <|im_end|>" in get_error(runner, parent.directory, *NOTES, "dataset.tokenizer=moved")


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_a_released_language_model_is_checked_against_its_config(runner, format_name):
    parent = find_released_run(format_name, "text")
    assert "model.heads=2" in get_error(runner, parent, *NOTES, "model.heads=4")
    tokenizer = save_tokenizer(runner.directory / "tokenizer", special=[])  # 256 bytes in another order
    assert "dataset.tokenizer=bytes" in get_error(runner, parent, *NOTES, f"dataset.tokenizer={tokenizer}")
    assert score_weights(runner, parent, *NOTES)["val/loss"] == pytest.approx(3.309, abs=2e-3)


@pytest.mark.parametrize("format_name", ["format1", "format2"])
def test_a_released_classifier_gets_its_class_names_from_its_unchanged_data(runner, format_name):
    parent = shutil.copytree(find_released_run(format_name, "image_folder"), runner.directory / "parent")
    config = yaml.safe_load((parent / "config.yaml").read_text())
    config["dataset"]["path"] = "original"
    (parent / "config.yaml").write_text(yaml.safe_dump(config))
    shutil.copytree(DATA / "stripes", "original")
    shutil.copytree(DATA / "stripes", "stripes")
    (runner.directory / "stripes/down").rename("stripes/Down")

    child = runner(*STRIPES, f"init_from={parent}", "train.steps=0").run
    assert torch.equal(child.weights["head.weight"], Run(parent).weights["head.weight"].flip(0).float())
    (runner.directory / "original/down").rename("original/Down")
    assert "recorded no class names" in get_error(runner, parent, *STRIPES)


def test_a_run_without_the_special_tokens_key_keeps_its_guessed_tokens(runner):
    tokenizer = save_tokenizer(runner.directory / "tokenizer", **FAMILIES["smollm"])
    arguments = [*NOTES, f"dataset.tokenizer={tokenizer}", "train.steps=3"]
    run = runner(*arguments, "dataset.special_tokens=guessed", "train.max_minutes=1e-9").run
    config = yaml.safe_load((run.directory / "config.yaml").read_text())
    del config["dataset"]["special_tokens"]
    (run.directory / "config.yaml").write_text(yaml.safe_dump(config))

    outcome = runner(*arguments, "resume=always")
    assert "Resuming at step 1" in outcome.out and outcome.run == run
    child = runner(*arguments, f"init_from={run.directory}", "dataset.context=4", output="child")
    assert "reading the data with dataset.special_tokens=guessed" in child.out

    declared = runner(*arguments, output="declared").run
    assert "dataset.special_tokens" in get_error(
        runner, declared.directory, *arguments, "dataset.special_tokens=guessed"
    )


def test_run_starts_from_the_parent_weights_with_a_new_optimizer(runner):
    parent = get_reference_run(runner, *IMAGE_RUN)
    scored = runner(*IMAGE_RUN, f"init_from={parent.directory}", "train.steps=0", "seed=5", output="scored").run
    names = ["val/loss", "val/accuracy", "test/loss"]  # with the BatchNorm statistics that were exported
    assert [[row[name] for name in names] for row in scored.read_records()] == [
        [parent.summary[name] for name in names]
    ]
    assert scored.summary["status"] == "finished" and not (scored.directory / "checkpoint.pt").exists()

    torch.save(parent.weights, "weights.pt")
    run = runner(*IMAGE_RUN, "init_from=weights.pt", "train.log_every=1").run
    assert [(row["step"], row.get("sf/c")) for row in run.read_records()[:2]] == [(0, None), (1, 1.0)]
    assert run.read_records()[0]["val/loss"] == parent.summary["val/loss"]
    assert "already finished" in runner(*IMAGE_RUN, f"init_from={parent.directory}", "train.log_every=1").out

    runner(*IMAGE_RUN, "init_from=weights.pt", "train.log_every=1", "train.max_minutes=1e-9", output="resumed")
    assert_identical(runner(*IMAGE_RUN, "init_from=weights.pt", "train.log_every=1", output="resumed").run, run)


@pytest.mark.parametrize(
    ("relative_path", "override", "message"),
    [
        ("", "model.width=32", "blocks.0.query.weight is 16×16 there, and 32×32 in the model"),
        ("", "model.layers=3", "blocks.2.query.weight is missing"),
        ("", "model.layers=1", "the model has no blocks.1.query.weight"),
        ("checkpoint.pt", "seed=0", "Give its directory"),
        ("summary.json", "seed=0", "not a safetensors file"),
        ("..", "seed=0", "has no model.safetensors"),
    ],
)
def test_mismatched_weights_are_named_in_the_error(runner, relative_path, override, message):
    parent = get_reference_run(runner, *TEXT_RUN, "train.steps=1")
    outcome = runner(*TEXT_RUN, f"init_from={parent.directory / relative_path}", override, status=1)
    assert message in outcome.err and len(outcome.err.splitlines()) == 1 and not outcome.output.exists()
