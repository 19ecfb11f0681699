"""The files in conf/ compose, and the workloads that they name run."""

import numpy as np
import pytest
import torch
from PIL import Image

from runner.components import ComponentFactory
from runner.launch.compose import CONFIG_DIRECTORY, compose_config
from runner.train.optimizer import build_optimizer
from tests.conftest import OPTIMIZER_OVERRIDES, SHORT_RUN, TEXT_RUN


def list_group_options(group):
    return sorted(path.stem for path in (CONFIG_DIRECTORY / group).glob("*.yaml"))


@pytest.mark.slow
@pytest.mark.parametrize("dataset", list_group_options("dataset"))
def test_dataset_selects_a_compatible_default_model(dataset):
    required_overrides = {
        "text": ["dataset.path=x"],
        "image_folder": ["dataset.path=x"],
        "hub_text": ["dataset.name=x"],
        "mixture": ["+dataset.sources.notes.path=x"],
        "tokens": ["dataset.path=x"],
        "chat": ["dataset.path=x"],
    }
    config = compose_config([f"dataset={dataset}", *required_overrides.get(dataset, [])])
    assert ComponentFactory("dataset", config.dataset).arguments
    assert ComponentFactory("model", config.model).target.accepts == (
        "text" if "context" in config.dataset else "image"
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("experiment", "size"),
    [
        ("gpt_125m_fineweb", 123_568_128),
        ("gpt_772m_fineweb", 772_177_920),
        ("vit_s16_imagenet", 22_050_664),
        ("vit_b16_imagenet", 86_567_656),
    ],
)
def test_experiments_build_their_model_and_optimizer(experiment, size):
    config = compose_config([f"experiment={experiment}"])
    shape = {"vocab_size": 50257} if "gpt" in experiment else {"classes": 1000, "channels": 3, "image_size": 224}
    with torch.device("meta"):
        model = ComponentFactory("model", config.model).build(**shape)
    optimizer = build_optimizer(ComponentFactory("optimizer", config.optimizer), config, model, group=None)
    assert sum(p.numel() for group in optimizer.param_groups for p in group["params"]) == size
    assert (  # the experiment itself sets no key of the optimizer
        compose_config([f"experiment={experiment}", "optimizer=adamw", "tuned=none"]).optimizer
        == compose_config(["optimizer=adamw", "model=gpt_small"]).optimizer
    )


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gpt_tiny", "vit_tiny"])
def test_every_optimizer_is_tuned_and_foams_family_shares_its_values(model):
    assert {f"{name}_{model}" for name in list_group_options("optimizer")} <= set(list_group_options("tuned"))
    family = ["foam", "foam_fixed_damping", "foam_no_refresh", "shampoo", "shampoo_residual"]
    configs = [compose_config([f"optimizer={name}", f"model={model}"]).optimizer for name in family]
    assert len({str([config[key] for key in ("lr", "betas", "eps", "weight_decay")]) for config in configs}) == 1
    assert configs[1]["max_eps"] == configs[1]["eps"] < configs[0]["max_eps"] == configs[2]["max_eps"]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "method"), [("vit_tiny", "foam"), ("resnet18", "adamw")])
def test_training_on_a_directory_of_images(runner, model, method):
    random = np.random.default_rng(0)
    for label, level in [("dark", 0), ("light", 150)]:
        (runner.directory / "images" / label).mkdir(parents=True)
        for index in range(20):
            pixels = random.integers(level, level + 100, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(runner.directory / "images" / label / f"{index}.PNG")
    runner.monkeypatch.setattr("optimizers.engine.batch_norm.EXAMPLE_COUNT", 24)
    data = ["dataset=image_folder", "dataset.path=images", "dataset.image_size=8", "dataset.workers=0"]
    run = runner(
        *data,
        f"model={model}",
        *OPTIMIZER_OVERRIDES.get(method, [f"optimizer={method}"]),
        *SHORT_RUN,
        "optimizer.lr=2e-3",
    ).run
    assert run.summary["val/accuracy"] == 1


@pytest.mark.slow
def test_training_on_a_table_reports_skipped_files(runner):
    (runner.directory / "notes").mkdir()
    (runner.directory / "notes" / "a.csv").write_text(
        "id;Body\n" + "".join(f"{n};note {n} of many\n" for n in range(400))
    )
    (runner.directory / "notes" / "photo.png").write_bytes(bytes(10))
    result = runner.run_forked(*TEXT_RUN, "dataset=text", "dataset.path=notes", "dataset.column=body")
    assert result.run.summary["status"] == "finished" and "skipped  1 other file(s) (photo.png)" in result.out


@pytest.mark.slow
@pytest.mark.parametrize("name", list_group_options("optimizer"))
def test_fine_tuning_lowers_the_learning_rate_only_for_pretrained_weights(name):
    command = [f"optimizer={name}", "model=hf", "model.name=any"]
    method_defaults = compose_config([f"optimizer={name}", "model=gpt_small"]).optimizer
    assert compose_config([*command, "model.pretrained=false"]).optimizer == method_defaults
    assert compose_config(command).optimizer["lr"] < method_defaults["lr"] / 3


@pytest.mark.parametrize(("batch", "steps"), [(4, 128), (100, 6)])
def test_a_warm_up_can_be_given_in_examples(batch, steps):
    assert (
        compose_config(["train.warmup_steps=${steps_for:512}", f"train.batch_size={batch}"]).train.warmup_steps == steps
    )
