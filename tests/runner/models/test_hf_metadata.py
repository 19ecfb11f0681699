"""`model=hf` keeps a model's class names, special tokens, chat template and generation config."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

import runner as package
from runner.data.text.encoders import load_encoder
from runner.data.text.tokenise import tokenise_documents
from runner.errors import UserError
from runner.models.hf import transformers_model
from runner.runs import weights
from tests.conftest import ROOT
from tests.runner.data.tokenizer_helpers import FAMILIES, save_tokenizer

pytestmark = pytest.mark.slow

SMALL_CONFIG = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
MESSAGES = [{"role": role, "content": f"I am the {role}."} for role in ("user", "assistant") * 2]


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A directory with a ViT that classifies bright images as dog (0) and dark ones as cat (1), and such images."""
    root = tmp_path_factory.mktemp("classifier")
    random = np.random.default_rng(0)
    for label, level in [("cat", 0), ("dog", 200)]:
        (root / "pets" / label).mkdir(parents=True)
        for index in range(30):
            Image.fromarray(random.integers(level, level + 50, (8, 8, 3), np.uint8)).save(
                root / "pets" / label / f"{index}.png"
            )
    torch.manual_seed(0)
    config = transformers.ViTConfig(image_size=8, patch_size=4, id2label={0: "dog", 1: "cat"}, **SMALL_CONFIG)
    model = transformers.ViTForImageClassification(config)
    optimizer, pixels = torch.optim.Adam(model.parameters(), 0.01), torch.tensor([0.8, -0.8]).view(2, 1, 1, 1)
    for _ in range(20):
        optimizer.zero_grad()
        model(pixels.expand(2, 3, 8, 8), labels=torch.tensor([0, 1])).loss.backward()
        optimizer.step()
    model.save_pretrained(root / "vit")
    return root


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("chat") / "model"
    config = transformers.GPT2Config(
        vocab_size=260, n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=257, eos_token_id=258
    )
    model = transformers.GPT2LMHeadModel(config)
    model.generation_config = transformers.GenerationConfig(do_sample=True, temperature=0.6, eos_token_id=[258, 256])
    model.save_pretrained(directory)
    save_tokenizer(directory, **FAMILIES["smollm"])
    return directory


def get_image_arguments(classifier):
    data = ["dataset=image_folder", f"dataset.path={classifier / 'pets'}", "dataset.workers=0"]
    return ["model=hf", f"model.name={classifier / 'vit'}", *data, "train.steps=0"]


def get_text_arguments(name):
    data = ["dataset=text", f"dataset.path={ROOT / 'tests/format1/built_in/data/notes'}", "dataset.context=8"]
    return ["model=hf", f"model.name={name}", *data, "train.steps=0"]


def test_a_pretrained_classifier_keeps_its_accuracy_and_its_labels(runner, classifier):
    run = runner(*get_image_arguments(classifier)).run
    model = package.load(run.directory)
    prediction = model(torch.full((1, 3, 8, 8), 0.8)).logits.argmax().item()
    assert (run.summary["val/accuracy"], model.config.id2label[prediction]) == (1, "dog")
    by_index = runner(*get_image_arguments(classifier), "model.head=by_index", output="index").run
    assert by_index.summary["val/accuracy"] == pytest.approx(0)


def test_init_from_a_saved_model_reads_the_labels_in_its_config(runner, classifier):
    model = transformers.AutoModelForImageClassification.from_pretrained(classifier / "vit")
    model.config.save_pretrained("saved")
    save_file(model.state_dict(), "saved/model.safetensors")
    assert runner(*get_image_arguments(classifier), "init_from=saved").run.summary["val/accuracy"] == 1


def test_other_class_names_need_a_choice_of_head(classifier):
    arguments = {"name": str(classifier / "vit"), "classes": 2, "class_names": ["ant", "bee"]}
    with pytest.raises(UserError, match=r"dog, cat, and the data has ant, bee\. model\.head=new"):
        transformers_model(**arguments)
    kept, new = (transformers_model(**arguments, head=head).state_dict() for head in ("by_index", "new"))
    assert [key for key in kept if not torch.equal(kept[key], new[key])] == ["classifier.weight", "classifier.bias"]


def test_a_subset_of_a_timm_models_classes_keeps_its_logits(tmp_path):
    config = transformers.TimmWrapperConfig(architecture="test_resnet", id2label=dict(enumerate("cba")))
    source = transformers.TimmWrapperForImageClassification(config).eval()
    source.save_pretrained(tmp_path / "source")
    shape = {"channels": 3, "image_size": 32}
    transformers_model(name=str(tmp_path / "source"), classes=2, class_names=["a", "c"], **shape).save_pretrained(
        tmp_path / "subset"
    )
    subset = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "subset")
    images = torch.randn(2, 3, 32, 32)
    assert subset.config.id2label == {0: "a", 1: "c"}
    torch.testing.assert_close(subset(images).logits, source(images).logits[:, [2, 0]])


@pytest.mark.parametrize("family", ["smollm", "qwen", "gemma", "deepseek", "llama2"])
def test_a_rendered_chat_has_the_tokens_of_apply_chat_template(tmp_path, family):
    name = save_tokenizer(tmp_path, **FAMILIES[family])
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(name)
    text = reference.apply_chat_template(MESSAGES, tokenize=False)
    expected = reference.apply_chat_template(MESSAGES, return_dict=False)
    if family == "gemma":  # the other templates end with the EOS token
        expected.append(reference.eos_token_id)
    assert [
        token for chunk in tokenise_documents([[text]], load_encoder(name)) for token in chunk.tokens.tolist()
    ] == expected


def test_the_generation_config_and_the_tokenizer_are_saved_without_their_source(runner, chat_model):
    source = shutil.copytree(chat_model, runner.directory / "source")
    run = runner(*get_text_arguments(source)).run
    shutil.rmtree(source)
    package.load(run.directory).save_pretrained("published")
    package.load_tokenizer(run.directory).save_pretrained("published")

    generation = transformers.AutoModelForCausalLM.from_pretrained("published").generation_config
    assert (generation.do_sample, generation.temperature, generation.eos_token_id) == (True, 0.6, [258, 256])
    tokenizer = transformers.AutoTokenizer.from_pretrained("published")
    reference = transformers.PreTrainedTokenizerFast.from_pretrained(chat_model)
    assert (tokenizer.bos_token, tokenizer.eos_token) == ("<|im_start|>", "<|im_end|>")
    assert tokenizer.apply_chat_template(MESSAGES) == reference.apply_chat_template(MESSAGES)


def test_a_run_that_recorded_neither_reads_them_from_the_source(runner, chat_model):
    run = runner(*get_text_arguments(chat_model)).run
    arguments = json.loads(weights.read_export_header(run.directory / "model.safetensors")["arguments"])
    del arguments["generation"]
    metadata = {"run": json.dumps({"step": "0", "arguments": json.dumps(arguments)})}
    save_file(
        {key: tensor.clone() for key, tensor in run.weights.items()}, run.directory / "model.safetensors", metadata
    )
    shutil.rmtree(run.directory / "tokenizer")
    assert package.load(run.directory).generation_config.temperature == 0.6
    assert package.load_tokenizer(run.directory).eos_token == "<|im_end|>"


def test_init_from_checks_the_transformers_config(runner, chat_model):
    parent = runner(*get_text_arguments(chat_model), "+model.config.n_head=4", output="parent").run
    arguments = [*get_text_arguments(chat_model), f"init_from={parent.directory}"]
    assert "model.config.n_head=4" in runner(*arguments, status=1).err
    child = runner(*arguments, "+model.config.n_head=4", "+model.config.attn_pdrop=0.0").run
    assert child.summary["val/loss"] == parent.summary["val/loss"]


def test_a_tokenizer_without_the_models_declarations_is_an_error(runner, chat_model):
    shutil.copy(chat_model / "tokenizer.json", "bare.json")
    error = runner(*get_text_arguments(chat_model), "dataset.tokenizer=bare.json", status=1).err
    assert "<|im_end|>" in error and "dataset.tokenizer=bare.json declares no eos_token" in error
