"""`runner.load` rebuilds a run's model, and runs no untrusted code."""

import shutil

import pytest
import torch
import torch.nn.functional as F
import yaml
from safetensors.torch import load_file

import runner as package
from runner.data.text.sources import load_text
from runner.errors import UserError
from runner.launch.compose import CONFIG_DIRECTORY
from runner.models.resnet import ResNet18
from runner.runs.loading import BUILT_IN_MODELS
from runner.runs.migrations import infer_format1_model_arguments
from tests.conftest import IMAGE_RUN, PLUGINS, ROOT, TEXT_RUN
from tests.runner.train.helpers import get_reference_run


def test_loaded_model_gives_the_logged_loss_without_its_data(runner):
    (runner.directory / "a.txt").write_text("".join(f"{n} bottles\n" for n in range(400)))
    outcome = runner(*TEXT_RUN, "dataset=text", "dataset.path=a.txt", "train.export_at=[4]", "precision=fp64")
    data = load_text("a.txt", context=16, val_tokens=512)
    inputs, targets = data.held_out_batch("val", range(data.held_out_size("val")))
    (runner.directory / "a.txt").unlink()
    logged, rng_state = {row["step"]: row.get("val/loss") for row in outcome.run.read_records()}, torch.get_rng_state()
    for step, path in [(12, str(outcome.run.directory)), (4, outcome.run.directory / "model-step4.safetensors")]:
        model = package.load(path)
        assert not model.training and torch.equal(rng_state, torch.get_rng_state())
        assert F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten()).item() == pytest.approx(
            logged[step], 1e-12
        )


@pytest.mark.slow
def test_plug_in_model_requires_config_dir(runner):
    run = get_reference_run(runner, *IMAGE_RUN)
    with pytest.raises(UserError, match=r"parts\.ConvNet.*config_dir="):
        package.load(run.directory)
    torch.testing.assert_close(
        package.load(run.directory, config_dir=PLUGINS).state_dict(), run.weights, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "change",
    [
        {"_target_": "pathlib.Path.touch"},
        {"_target_": "runner.models.gpt.torch.save"},
        {"loss_chunk": {"_target_": "builtins.open", "file": "ran", "mode": "w"}},
    ],
)
def test_untrusted_target_in_a_run_config_is_rejected(runner, change):
    directory = shutil.copytree(
        next((ROOT / "tests/format1/built_in/runs").glob("foam-gpt*")), runner.directory / "run"
    )
    config = yaml.safe_load((directory / "config.yaml").read_text())
    (directory / "config.yaml").write_text(yaml.safe_dump(config | {"model": config["model"] | change}))
    with pytest.raises(UserError, match="not the project's own"):
        package.load(directory)
    assert not (runner.directory / "ran").exists()
    assert {
        yaml.safe_load(path.read_text())["_target_"] for path in CONFIG_DIRECTORY.glob("model/*.yaml")
    } == BUILT_IN_MODELS


def test_released_runs_load(runner):
    files = sorted((ROOT / "tests").glob("format*/**/model.safetensors"))
    for file in files:
        model = package.load(file.parent, config_dir=PLUGINS if "blobs" in file.parent.name else None)
        torch.testing.assert_close(model.state_dict(), load_file(file), rtol=0, atol=0)
    assert len(files) == 22
    for size in (28, 100):
        with torch.device("meta"):
            shapes = {k: t.shape for k, t in ResNet18(classes=3, channels=1, image_size=size).state_dict().items()}
            assert {
                k: t.shape for k, t in ResNet18(**infer_format1_model_arguments(shapes)).state_dict().items()
            } == shapes


def test_load_warns_when_the_weights_are_from_an_earlier_step(runner, monkeypatch):
    runner(*IMAGE_RUN, "train.max_minutes=1e-9")
    monkeypatch.setenv("TRIP", "nan 3")
    with pytest.warns(UserWarning, match="diverged at step 4.*of step 1"):
        package.load(runner(*IMAGE_RUN).run.directory, config_dir=PLUGINS)
