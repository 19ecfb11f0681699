"""Documents get the BOS and EOS tokens that a model declares, and only a rendered chat contains special tokens."""

import hashlib
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer

from runner.data.text import tokenise
from runner.data.text.encoders import load_encoder
from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.runner.data.tokenizer_helpers import DEEPSEEK_BOS, DEEPSEEK_EOS, FAMILIES, save_tokenizer


def tokenise_to_strings(encoder, *documents):
    chunks = tokenise.tokenise_documents([[document] for document in documents], encoder)
    return [encoder.tokenizer.id_to_token(token) for chunk in chunks for token in chunk.tokens.tolist()]


@pytest.mark.parametrize(
    ("options", "bos", "eos"),
    [
        (FAMILIES["gpt2"], [], "<|endoftext|>"),
        (FAMILIES["smollm"], ["<|im_start|>"], "<|im_end|>"),
        (FAMILIES["qwen"], [], "<|im_end|>"),
        (FAMILIES["gemma"], ["<bos>"], "<eos>"),
        (FAMILIES["gemma"] | {"config": None}, ["<bos>"], "<eos>"),
        (FAMILIES["deepseek"], [DEEPSEEK_BOS], DEEPSEEK_EOS),
        ({"special": ["<a>", "<b>"], "model_config": {"text_config": {"eos_token_id": [257, 256]}}}, [], "<b>"),
        ({"special": ["<a>", "</s>"], "config": {"bos_token": "<a>", "add_bos_token": False}}, [], "</s>"),
        ({"special": ["</s>"], "model_config": {"bos_token_id": 1, "eos_token_id": 2}}, [], "</s>"),
    ],
)
def test_each_document_has_the_declared_bos_and_eos(tmp_path, options, bos, eos):
    for name in (save_tokenizer(tmp_path, **options), str(tmp_path / "tokenizer.json")):
        with mock.patch.object(tokenise, "MAX_CHUNK_CHARACTERS", 2):
            tokens = tokenise_to_strings(load_encoder(name), "abcde", "f")
        assert tokens == [*bos, *"abcde", eos, *bos, "f", eos]


@pytest.mark.parametrize("family", FAMILIES)
def test_special_tokens_in_plain_text_stay_text(tmp_path, family):
    encoder = load_encoder(save_tokenizer(tmp_path, **FAMILIES[family]))
    text = "a<|endoftext|><filename><s><eos>" + (encoder.eos_token if family in ("llama2", "deepseek") else "")
    tokens = encoder.encode([text])[0].tolist()
    assert max(tokens) < 256 and encoder.tokenizer.decode(tokens) == text


def test_a_chat_contains_only_the_special_tokens_that_its_template_writes(tmp_path):
    encoder = load_encoder(save_tokenizer(tmp_path, **FAMILIES["smollm"]))
    tokens = tokenise_to_strings(encoder, "<|im_start|>a<|endoftext|><|im_end|>\n", "b")
    chat, newline = ["<|im_start|>", *"a<|endoftext|>", "<|im_end|>"], "Ċ"
    assert tokens == [*chat, newline, "<|im_start|>", "b", "<|im_end|>"]


@pytest.fixture(scope="module")
def chat_tokenizer(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("tokenizer"), **FAMILIES["qwen"])


@given(turns=st.lists(st.text("语言a", max_size=20), min_size=1, max_size=12))
def test_no_turn_marker_is_split_between_chunks(chat_tokenizer, turns):
    text = "".join(f"<|im_start|>{turn}<|im_end|>" for turn in turns)
    with mock.patch.object(tokenise, "MAX_CHUNK_CHARACTERS", 48):
        tokens = tokenise_to_strings(load_encoder(chat_tokenizer), text)
    assert tokens == Tokenizer.from_file(f"{chat_tokenizer}/tokenizer.json").encode(text).tokens


def test_guessed_special_tokens_ignore_all_declarations(tmp_path):
    name = save_tokenizer(tmp_path, **FAMILIES["gemma"])
    assert tokenise_to_strings(load_encoder(name, "guessed"), "<end_of_turn>") == [*"<end_of_turn>", "</s>"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_cache_key_is_the_released_one_only_if_the_tokens_are(tmp_path, family):
    name = save_tokenizer(tmp_path, **FAMILIES[family])
    released = hashlib.sha256(Tokenizer.from_file(f"{name}/tokenizer.json").to_str().encode()).hexdigest()
    assert load_encoder(name, "guessed").cache_key == released
    assert (load_encoder(name).cache_key == released) == (family == "gpt2")


@pytest.mark.parametrize("family", ["gpt2", "smollm"])
def test_the_cache_and_the_fingerprint_follow_the_tokens(tmp_path, family):
    name = save_tokenizer(tmp_path / "tokenizer", **FAMILIES[family])
    (tmp_path / "notes.txt").write_text("abc" * 100)
    guessed, declared = (
        load_text(str(tmp_path / "notes.txt"), tokenizer=name, context=4, cache=str(tmp_path), special_tokens=value)
        for value in ("guessed", "declared")
    )
    assert [data.tokens["val"][-1] for data in (guessed, declared)] == [256, 256 if family == "gpt2" else 258]
    assert (guessed.fingerprint == declared.fingerprint) == (family == "gpt2")


def test_a_damaged_declaration_is_an_error(tmp_path):
    name = save_tokenizer(tmp_path, **FAMILIES["smollm"])
    Path(name, "tokenizer_config.json").write_text("{")
    with pytest.raises(UserError, match=r"tokenizer_config\.json is not valid JSON"):
        load_encoder(name)
