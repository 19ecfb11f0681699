"""The SF-NorMuon paper's presets and `paper` scales, against the tables of arXiv 2605.23061."""

import shutil

import pytest
import torch
from torchvision.transforms import v2

from optimizers import route
from runner.components import ComponentFactory
from runner.data.augment import Augmentation
from runner.launch.compose import compose_config
from runner.reproduce.study import build_specs, load_study
from tests.conftest import ROOT, Run

pytestmark = pytest.mark.slow

SF_NORMUON = {"lr": 0.01, "betas": [0.9, 0.95], "momentum": 0.8, "weight_decay": 0.05, "decay_at": "z"}
SF_ADAMW = {"lr": 0.01, "betas": [0.95, 0.99], "weight_decay": 0.05, "decay_at": "y"}
ADAMW = {"betas": [0.9, 0.95], "weight_decay": 0.1}
# By study and optimizer: the hyperparameters, and the warm-up steps.
PAPER_VALUES = {
    "anytime_cosine": {
        "sf_normuon": (SF_NORMUON, 2000),
        "sf_adamw": (SF_ADAMW, 2000),
        "adamw": (ADAMW | {"lr": 0.008}, 2500),
    },
    "anytime_772m": {
        "sf_normuon": (SF_NORMUON, 2000),
        "sf_adamw": (SF_ADAMW, 2000),
        "adamw": (ADAMW | {"lr": 0.004}, 2500),
        "normuon": ({"lr": 0.004, "momentum": 0.95, "beta2": 0.95, "weight_decay": 0.1}, 2000),
    },
    "sf_vit": {
        "sf_normuon": ({"lr": 0.015, "betas": [0.95, 0.99], "momentum": 0.9, "weight_decay": 0.25}, 4000),
        "sf_adamw": ({"lr": 0.018, "betas": [0.95, 0.99], "weight_decay": 0.15}, 2000),
        "adamw": ({"lr": 0.003, "betas": [0.9, 0.99], "weight_decay": 0.3}, 4000),
    },
}


@pytest.mark.parametrize(
    ("name", "experiment", "horizons", "batch_size"),
    [
        ("anytime_cosine", "gpt_125m_fineweb", [5000, 10000, 20000, 40000], 512),
        ("anytime_772m", "gpt_772m_fineweb", [30000, 60000, 120000], 512),
        ("sf_vit", "vit_b16_imagenet", [10000, 20000, 30000], 4096),
    ],
)
def test_study_and_preset_have_the_papers_values(tmp_path, name, experiment, horizons, batch_size):
    study = load_study(name)
    (spec,) = build_specs(study, name, study.paper, [], [], tmp_path, None).values()
    arms = {arm.label: arm for arm in spec.arms}
    for label, (expected, warmup_steps) in PAPER_VALUES[name].items():
        jobs = spec.build_jobs(arms[label], None, schedule_free="sf_" in label)
        assert [job.config_values["train.steps"] for job in jobs] == (horizons[-1:] if "sf_" in label else horizons)
        config = compose_config(jobs[-1].overrides)
        assert expected.items() <= config.optimizer.items()
        assert (config.train.warmup_steps, config.train.batch_size) == (warmup_steps, batch_size)
        assert name == "sf_vit" or config.dataset["max_tokens"] >= horizons[-1] * batch_size * 1024
        assert bool(jobs[-1].space) == (name == "anytime_cosine")  # the others are not tuned again
        preset = compose_config([f"experiment={experiment}", f"optimizer={label}"])
        assert (preset.optimizer, preset.train.warmup_steps) == (config.optimizer, warmup_steps)
        assert preset.train.steps in horizons


@pytest.mark.parametrize(
    "overrides",
    [
        "experiment=gpt_247m_wikitext103 optimizer=adamw",
        "experiment=vit_s16_imagenet model=vit_b16 optimizer=sf_normuon",
        "dataset=fineweb optimizer=sf_adamw",
        "model=gpt_772m optimizer=normuon",
    ],
)
def test_the_papers_values_do_not_apply_outside_its_presets(overrides):
    config, untuned = (compose_config([*overrides.split(), *extra]) for extra in ([], ["tuned=none"]))
    assert (config.optimizer, config.train) == (untuned.optimizer, untuned.train)


def test_vit_preset_follows_the_papers_recipe():
    config = compose_config(["experiment=vit_b16_imagenet"])
    dataset = ComponentFactory("dataset", config.dataset).arguments
    expected = {"flip": True, "mixup": 0, "randaugment_ops": 0, "label_smoothing": 0.1}
    assert expected.items() <= dataset.items() and list(dataset["mean"]) == list(dataset["std"]) == [0.5]
    crop = Augmentation(dataset["crop"]).build_training_transform(224).transforms[0]
    assert isinstance(crop, v2.RandomResizedCrop) and tuple(crop.scale) == (0.05, 1.0)

    small_model = config.model | {"width": 24, "layers": 1, "mlp_width": 24}
    model = ComponentFactory("model", small_model).build(classes=10, channels=3, image_size=32)
    assert config.model["dropout"] == 0.1 and not model(torch.randn(2, 3, 32, 32)).any()
    assert any(group["matrix"] and "patches.weight" in group["param_names"] for group in route(model))


@pytest.mark.parametrize(
    ("optimizer", "old_values"), [("sf_normuon", ["train.steps=5100"]), ("adamw", ["train.steps=5100", "tuned=none"])]
)
def test_released_run_of_an_old_preset_resumes_with_its_old_values(runner, optimizer, old_values):
    """The release made tests/format2/presets from these arguments, without `old_values`. Never regenerate it."""
    (source,) = (ROOT / "tests" / "format2" / "presets").glob(f"{optimizer}-*")
    run = Run(shutil.copytree(source, runner.directory / "runs" / source.name))
    saved_step = run.summary["step"]
    arguments = [
        *("experiment=gpt_125m_fineweb", f"optimizer={optimizer}", "compile=false", "precision=fp32"),
        *("model=gpt_125m", "model.width=8", "model.layers=1", "model.heads=2", "train.batch_size=6"),
        *("dataset=text", f"dataset.path={ROOT / 'tests/format1/built_in/data/notes'}", "dataset.context=8"),
        *("resume=always", "train.max_minutes=1e-9"),
    ]
    outcome = runner(*arguments, *old_values)
    assert f"Resuming at step {saved_step}" in outcome.out and outcome.run == run
    assert run.summary["step"] > saved_step
    assert len(runner(*arguments, *old_values[:-1]).runs) == 2  # without the last old value, it is another run
