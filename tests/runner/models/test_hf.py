"""`model=hf`, on tiny models that the tests save with transformers."""

import json
import shutil
import sys

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import runner as package
from runner.data.text.sources import load_text
from runner.errors import UserError
from runner.runs.summaries import get_workload_key
from tests.conftest import SHORT_RUN, assert_identical

pytestmark = pytest.mark.slow

CORPUS = "".join(f"the {n % 7} quick {n % 5} foxes jump over {n % 3} dogs\n" for n in range(400))
SMALL_CONFIG = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)


def save_word_tokenizer(directory, text):
    tokenizer = Tokenizer(models.WordLevel(unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.train_from_iterator([text], trainers.WordLevelTrainer(special_tokens=["?", "<|endoftext|>"]))
    directory.mkdir(exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    torch.manual_seed(0)
    text = dict(vocab_size=32, max_position_embeddings=16, bos_token_id=1, eos_token_id=1, **SMALL_CONFIG)
    vit = transformers.ViTConfig(image_size=8, patch_size=4, num_labels=5, **SMALL_CONFIG)
    timm = {"input_size": [3, 32, 32], "mean": [0.1, 0.2, 0.3], "std": [0.5, 0.25, 0.125], "crop_pct": 1.0}
    models_by_name = {
        "gpt2": transformers.GPT2LMHeadModel(transformers.GPT2Config(**text)),
        "llama": transformers.LlamaForCausalLM(transformers.LlamaConfig(**text)).bfloat16(),
        "headless": transformers.LlamaModel(transformers.LlamaConfig(**text)),
        "bert": transformers.BertForMaskedLM(transformers.BertConfig(**text)),
        "vit": transformers.ViTForImageClassification(vit),
        "timm": transformers.TimmWrapperForImageClassification(
            transformers.TimmWrapperConfig(architecture="test_resnet", num_labels=5, pretrained_cfg=timm)
        ),
    }
    for name, model in models_by_name.items():
        model.save_pretrained(root / name)
    for name in ("gpt2", "llama", "headless", "bert"):
        save_word_tokenizer(root / name, CORPUS)
    save_word_tokenizer(root / "other", "a b c d e f g the quick")
    processor = transformers.ViTImageProcessor(
        size={"height": 8, "width": 8}, image_mean=[0.2] * 3, image_std=[0.4] * 3
    )
    processor.save_pretrained(root / "vit")
    (root / "words.txt").write_text(CORPUS)
    random = np.random.default_rng(0)
    for label, level in [("dark", 0), ("light", 150)]:
        (root / "images" / label).mkdir(parents=True)
        for index in range(20):
            pixels = random.integers(level, level + 100, (8, 8, 3), np.uint8)
            Image.fromarray(pixels).save(root / "images" / label / f"{index}.png")
    return root


def get_text_arguments(saved_models, name):
    data = ["dataset=text", f"dataset.path={saved_models / 'words.txt'}", "dataset.context=8"]
    return ["model=hf", f"model.name={saved_models / name}", *data, *SHORT_RUN]


def get_image_arguments(saved_models, name):
    data = ["dataset=image_folder", f"dataset.path={saved_models / 'images'}", "dataset.workers=0"]
    return ["model=hf", f"model.name={saved_models / name}", *data, *SHORT_RUN]


def compute_reference_loss(model, saved_models, name):
    """transformers shifts its labels itself, so it receives one more token."""
    data = load_text(str(saved_models / "words.txt"), tokenizer=str(saved_models / name), context=8)
    inputs, targets = data.held_out_batch("val", range(data.held_out_size("val")))
    tokens = torch.cat([inputs, targets[:, -1:]], dim=1)
    return model(tokens, labels=tokens).loss.item()


@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_step_0_matches_the_transformers_loss_and_the_result_loads_without_its_source(runner, saved_models, name):
    source = shutil.copytree(saved_models / name, runner.directory / "source")
    outcome = runner(*get_text_arguments(saved_models, name), f"model.name={source}", "optimizer.lr=0.01")
    first, *_, last = outcome.run.read_records()
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    assert (first["step"], first["val/loss"]) == (
        0,
        pytest.approx(compute_reference_loss(model, saved_models, name), abs=1e-5),
    )
    assert last["val/loss"] < first["val/loss"] - 0.1 and "step 0/12: val/loss" in outcome.out

    shutil.rmtree(source)
    loaded = package.load(outcome.run.directory)
    assert type(loaded) is type(model) and not loaded.training and loaded.config.use_cache
    loaded.save_pretrained("published")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained("published")
    assert compute_reference_loss(reloaded, saved_models, name) == pytest.approx(last["val/loss"], abs=1e-5)


def test_a_stopped_run_with_dropout_resumes_exactly(runner, saved_models):
    runner(*get_text_arguments(saved_models, "gpt2"), "train.max_minutes=1e-9")
    resumed = runner(*get_text_arguments(saved_models, "gpt2"))
    assert "Resuming at step 1" in resumed.out
    assert_identical(resumed.run, runner(*get_text_arguments(saved_models, "gpt2"), output="uninterrupted").run)


@pytest.mark.parametrize(
    ("name", "size", "mean", "std"),
    [("vit", 8, [0.2] * 3, [0.4] * 3), ("timm", 32, [0.1, 0.2, 0.3], [0.5, 0.25, 0.125])],
)
def test_a_classifier_gets_its_preprocessing_and_a_new_head(runner, saved_models, monkeypatch, name, size, mean, std):
    monkeypatch.setattr("optimizers.engine.batch_norm.EXAMPLE_COUNT", 24)
    run = runner(*get_image_arguments(saved_models, name), "optimizer.lr=0.01", "train.steps=20").run
    dataset = run.summary["settings"]["dataset"]
    assert [dataset[key] for key in ("image_size", "mean", "std")] == [size, mean, std]
    assert run.summary["val/accuracy"] == 1

    model = package.load(run.directory)
    levels = torch.tensor([0.2, 0.8]).view(2, 1, 1, 1)
    pixels = (levels - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
    predictions = model(pixels.expand(2, 3, size, size)).logits.argmax(dim=1)
    assert [model.config.id2label[int(label)] for label in predictions] == ["dark", "light"]

    start = runner(*get_image_arguments(saved_models, name), "train.steps=0", "dataset.mean=[0]", output="start").run
    pretrained = transformers.AutoModelForImageClassification.from_pretrained(saved_models / name).state_dict()
    changed = [key for key in pretrained if not torch.equal(pretrained[key], start.weights[key])]
    assert len(changed) == 2 and {len(start.weights[key]) for key in changed} == {2}
    assert start.summary["settings"]["dataset"]["mean"] == [0]


@pytest.mark.parametrize(
    ("name", "overrides", "expected"), [("vit", [], 3e-4), ("timm", [], 3e-3), ("timm", ["optimizer.lr=1e-5"], 1e-5)]
)
def test_default_learning_rate_is_higher_with_batch_norm(runner, saved_models, monkeypatch, name, overrides, expected):
    monkeypatch.setattr("optimizers.engine.batch_norm.EXAMPLE_COUNT", 24)
    run = runner(*get_image_arguments(saved_models, name), *overrides, "train.steps=0").run
    assert run.summary["settings"]["optimizer"]["lr"] == expected


def test_without_pretraining_the_seed_sets_the_weights_and_any_compatible_tokenizer_works(runner, saved_models):
    overrides = ["model.pretrained=false", f"dataset.tokenizer={saved_models / 'other'}", "+model.config.n_layer=2"]
    first, second = runner(
        "-m", *get_text_arguments(saved_models, "gpt2"), *overrides, "train.steps=2", "seed=0,1"
    ).runs
    assert [row["step"] for row in first.read_records()] == [0, 2] and "transformer.h.1.ln_1.weight" in first.weights
    initial_weights = [run.weights["transformer.wpe.weight"] for run in (first, second)]
    pretrained = load_file(saved_models / "gpt2" / "model.safetensors")["transformer.wpe.weight"]
    assert not torch.allclose(*initial_weights, atol=0.02) and not torch.allclose(
        initial_weights[0], pretrained, atol=0.02
    )


def test_an_edited_config_or_other_weights_are_another_run_and_are_not_ranked_together(runner, saved_models):
    source = shutil.copytree(saved_models / "gpt2", runner.directory / "source")
    arguments = [*get_text_arguments(saved_models, "gpt2"), f"model.name={source}", "train.steps=0"]
    runner(*arguments)
    assert "already" in runner(*arguments).out
    update_config(source, activation_function="relu")
    assert len(runner(*arguments).runs) == 2
    tensors = load_file(source / "model.safetensors")
    save_file({name: 2 * tensor for name, tensor in tensors.items()}, source / "model.safetensors", {"format": "pt"})
    assert len({get_workload_key(run.summary) for run in runner(*arguments, "seed=1").runs}) == 3


def test_a_name_from_the_environment_stays_out_of_the_records(runner, saved_models, monkeypatch):
    monkeypatch.setenv("NAME", str(shutil.copytree(saved_models / "gpt2", runner.directory / "private-model")))
    run = runner(*get_text_arguments(saved_models, "gpt2"), "model.name=${oc.env:NAME}", "train.steps=1").run
    assert not any(b"private-model" in content for content in run.read_files().values())


def update_config(directory, **overrides):
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | overrides))


@pytest.mark.parametrize(
    ("get_arguments", "name", "override", "message"),
    [
        (get_text_arguments, "gpt2", "dataset.context=17", "more than the 16 positions"),
        (get_text_arguments, "gpt2", "dataset.tokenizer=bytes", "has 256 tokens"),
        (get_text_arguments, "gpt2", "dataset.tokenizer={saved_models}/other", "not the tokenizer that"),
        (get_text_arguments, "gpt2", "+model.config.n_layers=2", "no key model.config.n_layers"),
        (get_text_arguments, "gpt2", "+model.config.n_layer=2", "no weights that fit transformer.h.1"),
        (get_text_arguments, "gpt2", "+model.config.attn_pdrop=abc", "attn_pdrop"),
        (get_text_arguments, "headless", "seed=0", "no weights that fit lm_head.weight"),
        (get_text_arguments, "bert", "seed=0", "not a causal language model"),
        (get_text_arguments, "vit", "seed=0", "no causal language model"),
        (get_text_arguments, "missing", "seed=0", "not a directory with a config.json"),
        (get_image_arguments, "gpt2", "seed=0", "no image classifier"),
        (get_image_arguments, "vit", "dataset.image_size=12", "does not take images of 3×12×12"),
    ],
)
def test_an_incompatible_model_is_rejected(runner, saved_models, get_arguments, name, override, message):
    outcome = runner(*get_arguments(saved_models, name), override.format(saved_models=saved_models), status=1)
    assert message in outcome.err and "Traceback" not in outcome.err and not outcome.output.exists()


def test_remote_code_runs_only_when_it_is_trusted(runner, saved_models, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(runner.directory / "modules"))
    source = shutil.copytree(saved_models / "gpt2", runner.directory / "source")
    (source / "custom.py").write_text(
        "import pathlib, transformers\npathlib.Path('ran').touch()\n"
        "class Config(transformers.GPT2Config): model_type = 'custom'\n"
        "class Model(transformers.GPT2LMHeadModel): config_class = Config\n"
    )
    update_config(
        source, model_type="custom", auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    )
    arguments = [*get_text_arguments(saved_models, "gpt2"), f"model.name={source}", "train.steps=0"]
    assert (
        "model.trust_remote_code=true" in runner(*arguments, status=1).err and not (runner.directory / "ran").exists()
    )
    run = runner(*arguments, "model.trust_remote_code=true").run
    with pytest.raises(UserError, match="config_dir"):
        package.load(run.directory)
    assert type(package.load(run.directory, config_dir=".")).__name__ == "Model"


def test_a_config_cannot_request_a_kernel_from_the_hub(runner, saved_models):
    source = shutil.copytree(saved_models / "gpt2", runner.directory / "source")
    update_config(source, attn_implementation="nobody/kernel", _attn_implementation="nobody/kernel")
    run = runner(*get_text_arguments(saved_models, "gpt2"), f"model.name={source}", "train.steps=0").run
    assert package.load(run.directory).config._attn_implementation == "sdpa"


def test_without_the_extra_the_error_says_how_to_install_it(runner, saved_models, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert '".[hf]"' in runner(*get_text_arguments(saved_models, "gpt2"), status=1).err
