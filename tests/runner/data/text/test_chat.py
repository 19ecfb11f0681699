"""dataset=chat: its record formats, its response mask and its splits."""

import csv
import gzip
import json
import math
import re
from itertools import groupby

import pyarrow
import pyarrow.parquet
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import runner as runner_package
from runner.data.text.chat import load_chat
from runner.data.text.chat_template import ChatTemplate
from runner.data.text.conversations import parse_conversation
from runner.data.text.encoders import load_encoder
from runner.data.text.mixture import load_mixture
from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.runner.data.text_helpers import PROSE, format_shard, write_file, write_records
from tests.runner.data.tokenizer_helpers import CHATML, FAMILIES, save_tokenizer

GENERATION_PROMPT = "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
TEMPLATES = {
    "chatml": CHATML + GENERATION_PROMPT,
    # The markers include the header, and omit the end of the turn.
    "marked": "{% for m in messages %}{% if m.role == 'assistant' %}{%- generation -%}{{ '<|im_start|>assistant\n' }}"
    "{{ m.content }}{% endgeneration %}{% else %}{{ '<|im_start|>' + m.role + '\n' + m.content }}{% endif %}"
    "{{ '<|im_end|>\n' }}{% endfor %}" + GENERATION_PROMPT,
    # Only the last response keeps its reasoning, so a shorter conversation is no prefix of a longer one.
    "reasoning": "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}"
    "{{ m.content if loop.last else m.content.split('</think>')[-1] }}{{ '<|im_end|>\n' }}{% endfor %}"
    + GENERATION_PROMPT,
    # The system prompt moves to the last user message.
    "moving_system": "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
    "{{ messages[0].content if loop.revindex <= 2 }}{{ m.content }}[/INST]{% else %}{{ m.content + eos_token }}"
    "{% endif %}{% endfor %}",
    "headers_only": "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}{% endfor %}",
    "tools": "{{ tools | tojson }}{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content }}"
    "{{ m.tool_calls | tojson if m.tool_calls }}{{ '<|im_end|>\n' }}{% endfor %}" + GENERATION_PROMPT,
}


def build_messages(*items):
    return [{"role": role, "content": content} for role, content in zip(items[::2], items[1::2], strict=True)]


def save_template(directory, template):
    """The EOS token is not the template's end of turn, as in a base model."""
    special = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    return save_tokenizer(directory, special, config={"eos_token": "<|endoftext|>"}, template_file=template)


def read_responses(tokenizer, directory, record):
    """Return each run of consecutive targets, as text."""
    records = [record, {"messages": build_messages("system", "s", "user", "u", "assistant", "a")}]
    paths = [write_records(directory / f"{index}.jsonl", [item]) for index, item in enumerate(records)]
    data = load_chat(paths[0], tokenizer, val_path=paths[1])
    inputs, targets = (part[0].tolist() for part in data.train_batch(0, 1, 1, range(1)))
    assert all(target in (-100, next_input) for target, next_input in zip(targets, inputs[1:], strict=False))
    runs = [list(run) for is_target, run in groupby(targets, lambda target: target != -100) if is_target]
    return [bytes(run).decode() if tokenizer == "bytes" else data.encoder.tokenizer.decode(run, False) for run in runs]


def read_conversations(data, split):
    batch = data.load_examples(split, torch.arange(data.example_counts[split]).numpy())
    return [bytes(row).rstrip(b"\0").decode() for row in batch.inputs.tolist()]


def generate_pairs(count):
    return [{"prompt": f"question {index}", "completion": f"answer {index}"} for index in range(count)]


# Each response also occurs in a prompt or in a header.
CONVERSATION = {"messages": build_messages("system", "é", "user", "é", "assistant", "é", "user", "a", "assistant", "a")}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("bytes", ["é\x03", "a\x03"]),
        ("gpt2", ["é<|endoftext|>", "a<|endoftext|>"]),
        ("chatml", ["é<|im_end|>", "a<|im_end|>"]),
        ("marked", ["é<|im_end|>", "a<|im_end|>"]),
        ("moving_system", ["é<|endoftext|>", "a<|endoftext|>"]),
        ("llama2", ["é</s>", "a</s>"]),
        # With no generation prompt, the model has to write the header of its turn.
        ("gemma", ["<start_of_turn>assistant\né<end_of_turn>", "<start_of_turn>assistant\na<end_of_turn>"]),
        ("headers_only", ["<|im_start|>assistant\né<|im_start|>", "<|im_start|>assistant\na<|endoftext|>"]),
    ],
)
def test_only_responses_and_their_end_of_turn_are_targets(tmp_path, name, expected):
    if name in FAMILIES:
        name = save_tokenizer(tmp_path / name, **FAMILIES[name])
    elif name in TEMPLATES:
        name = save_template(tmp_path / name, TEMPLATES[name])
    assert read_responses(name, tmp_path, CONVERSATION) == expected


def test_a_template_can_rewrite_earlier_responses(tmp_path):
    messages = build_messages(
        "user", "u", "assistant", "<think>1</think>a", "user", "v", "assistant", "<think>2</think>b"
    )
    responses = read_responses(save_template(tmp_path, TEMPLATES["reasoning"]), tmp_path, {"messages": messages})
    assert responses == ["a<|im_end|>", "<think>2</think>b<|im_end|>"]


def test_tool_calls_are_targets_and_their_results_are_not(tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"x": 1}]}
    record = {
        "tools": ["f"],
        "messages": [*build_messages("user", "u"), call, *build_messages("tool", "t", "assistant", "a")],
    }
    responses = read_responses(save_template(tmp_path, TEMPLATES["tools"]), tmp_path, record)
    assert responses == ['[{"x": 1}]<|im_end|>', "a<|im_end|>"]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": build_messages("user", "u", "assistant", "x", "user", "v"), "completion": "a"},
        {"instruction": "v", "output": "a", "history": [["u", "x"]]},
        {
            "messages": [
                {"role": "assistant", "content": "x", "weight": 0},
                *build_messages("user", "v", "assistant", "a"),
            ]
        },
        {"messages": build_messages("user", "u", "assistant", "a", "user", "unanswered")},
    ],
)
def test_assistant_messages_in_a_prompt_are_not_targets(tmp_path, record):
    assert read_responses("bytes", tmp_path, record) == ["a\x03"]


@pytest.fixture(scope="module")
def chatml_template(tmp_path_factory):
    """As in GPT-2's tokenizer.json, the EOS token is matched in normalized text."""
    name = save_template(directory := tmp_path_factory.mktemp("tokenizer"), TEMPLATES["chatml"])
    definition = json.loads((directory / "tokenizer.json").read_bytes())
    definition["added_tokens"][0]["normalized"] = True
    write_file(directory / "tokenizer.json", json.dumps(definition))
    return ChatTemplate(load_encoder(name))


CONTENT = st.lists(st.sampled_from(["<|im_end|>", "<|endoftext|>", "<|im_start|>", "\n", " ", "assistant", "日", "<"]))


@given(st.lists(st.tuples(CONTENT.map("".join), CONTENT.map("".join).filter(str.strip)), min_size=1, max_size=3))
def test_special_tokens_in_messages_stay_text(chatml_template, turns):
    def encode_text(text):
        return chatml_template.tokenizer.encode("\ufdd1".join(text)).ids

    messages, expected = [], []
    for prompt, response in turns:
        messages += build_messages("user", prompt, "assistant", response)
        header = [257, *encode_text(f"user\n{prompt}"), 258, *encode_text("\n"), 257, *encode_text("assistant\n")]
        expected += [*(~token for token in header), *encode_text(response), 258, ~encode_text("\n")[0]]
    rendered = chatml_template.render_conversation(parse_conversation({"messages": messages}, ""))
    assert next(chatml_template.encode_conversations([rendered])).tolist() == expected[:-1]


def test_record_formats_and_file_formats_give_the_same_data(tmp_path):
    pairs = [(f"add, {index}", str(index)) for index in range(30)]
    messages = [{"messages": build_messages("user", f"{a}\n\nnow", "assistant", b)} for a, b in pairs]
    alpaca = [{"instruction": a, "input": "now", "output": int(b)} for a, b in pairs]
    sharegpt = [[{"from": "human", "value": f"{a}\n\nnow"}, {"from": "gpt", "value": b}] for a, b in pairs]
    parts = [
        {"prompt": f"{a}\n\nnow", "completion": build_messages("assistant", [{"type": "text", "text": b}])}
        for a, b in pairs
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(messages), tmp_path / "a.parquet")
    with (tmp_path / "b.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "tools"], *([json.dumps(m["messages"]), "[]"] for m in messages)])
    paths = [
        str(tmp_path / "b.csv"),
        write_records(tmp_path / "a.jsonl", messages),
        write_records(tmp_path / "b.jsonl", [{"conversations": items} for items in sharegpt]),
        write_records(tmp_path / "c.jsonl", parts),
        write_file(tmp_path / "a.json.gz", gzip.compress(json.dumps(alpaca, indent=2).encode())),
        write_file(
            tmp_path / "a.csv", "\ufeffInstruction;Input;Output\r\n" + "".join(f"{a};now;{b}\r\n" for a, b in pairs)
        ),
        str(tmp_path / "a.parquet"),
    ]
    assert len({load_chat(path).fingerprint for path in paths}) == 1
    texts = [text for split in ("train", "val") for text in read_conversations(load_chat(paths[0]), split)]
    assert sorted(texts) == sorted(f"User:\n{a}\n\nnow\n\nAssistant:\n{b}\x03" for a, b in pairs)
    for path in paths:
        with pytest.raises(UserError, match="dataset=chat"):
            load_text(path)
    with pytest.raises(UserError, match="dataset=chat"):
        load_text(paths[1], column="messages")


def test_nan_is_a_missing_value_and_zero_is_text():
    def parse_contents(**fields):
        conversation = parse_conversation({"instruction": "a", "output": "b"} | fields, "")
        return [message["content"] for message in conversation.messages]

    assert parse_contents(input=math.nan, system=math.nan, history=math.nan) == ["a", "b"]
    assert parse_contents(output=math.nan) == parse_contents(output=build_messages("assistant", math.nan)) == []
    assert parse_contents(input=0, output=0) == ["a\n\n0", "0"]


def test_padding_is_not_counted_as_tokens(tmp_path):
    records = [{"prompt": "a", "completion": "b" * length} for length in (1, 11, 200)]
    source = {
        "path": write_records(tmp_path / "a.jsonl", records),
        "val_path": write_records(tmp_path / "b.jsonl", generate_pairs(1)),
    }
    data = load_chat(**source, context=100)
    assert 3 * data.tokens_per_example == data.train_batch(0, 1, 3, range(3)).inputs.count_nonzero() - 1
    sources = {"chat": {"type": "chat", **source}, "text": {"path": write_file(tmp_path / "a.txt", PROSE), "weight": 3}}
    mixture = load_mixture(sources, context=100)
    assert mixture.tokens_per_example == pytest.approx(
        mixture.train_batch(0, 1, 12, range(12)).inputs.count_nonzero() / 12, abs=1
    )


def test_a_cache_in_the_data_directory_is_not_read_as_data(tmp_path):
    write_records(tmp_path / "a.jsonl", generate_pairs(20))
    write_file(tmp_path / "a.bin", format_shard(PROSE.encode()))
    sources = {name: {"type": name, "path": str(tmp_path)} for name in ("chat", "tokens")}
    assert len({load_mixture(sources, "bytes", cache=str(tmp_path / "cache")).fingerprint for _ in range(2)}) == 1


@pytest.mark.parametrize("expression", ["raise_exception.__name__", "messages.clear()"])
def test_a_template_renders_in_a_sandbox(tmp_path, expression):
    path = write_records(tmp_path / "a.jsonl", generate_pairs(2))
    with pytest.raises(UserError, match="is unsafe"):
        load_chat(path, save_template(tmp_path, "{{ " + expression + " + '' }}" + CHATML))


def test_long_and_empty_records_are_counted(tmp_path):
    pairs = [("a", "b" * 11), ("a", "b" * 12), ("a" * 12, "b"), ("a" * 13, "b"), ("a" * 14, "b"), ("a", " ")]
    path = write_records(tmp_path / "a.jsonl", [{"prompt": a, "completion": b} for a, b in pairs])
    val_path = write_records(tmp_path / "b.jsonl", [{"prompt": "c", "completion": "d"}])
    data = load_chat(path, context=31, val_path=val_path)  # the template adds 19 bytes before a response
    assert data.details["too long"].startswith("2 truncated to dataset.context=31, and 2 left out")
    assert data.details["empty"].startswith("1 left out")
    assert sorted((data.train_batch(0, 1, 3, range(3)).targets != -100).sum(dim=1).tolist()) == [1, 12, 12]
    with pytest.raises(UserError, match=r"No training record .* dataset\.context=8"):
        load_chat(path, context=8, val_path=val_path)


def test_a_record_keeps_its_split_when_it_is_duplicated_or_the_file_grows(tmp_path):
    small = load_chat(write_records(tmp_path / "a.jsonl", generate_pairs(100)), val_fraction=0.2)
    large = load_chat(write_records(tmp_path / "b.jsonl", generate_pairs(150) * 2), val_fraction=0.2)
    assert 10 < small.sizes["val"] < 30 and small.sizes["val"] + small.train_size == 100
    assert set(read_conversations(large, "val")).isdisjoint(read_conversations(large, "train"))
    assert all(set(read_conversations(small, s)) < set(read_conversations(large, s)) for s in ("train", "val"))


def test_held_out_records_are_removed_from_training_in_every_source(tmp_path):
    write_records(tmp_path / "a" / "train.jsonl", generate_pairs(20))
    write_records(tmp_path / "a" / "validation.jsonl", generate_pairs(5))
    sources = {"a": str(tmp_path / "a"), "b": write_records(tmp_path / "b.jsonl", generate_pairs(30))}
    assert load_chat(sources["a"]).copies_left_out == 5
    mixture = load_mixture({name: {"type": "chat", "path": path} for name, path in sources.items()})
    train, val = (
        {text for data, _ in mixture.weighted_sources.values() for text in read_conversations(data, split)}
        for split in ("train", "val")
    )
    assert train.isdisjoint(val) and len(train | val) == 30


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"text": "a"}, "use dataset=text"),
        ([1], "is not a record"),
        ({"messages": "a"}, "must be a JSON list"),
        ({"messages": ["a"]}, "not of the form"),
        ({"messages": build_messages("bot", "a")}, "the role 'bot'"),
        ({"messages": build_messages("user", [{"type": "image"}])}, "only text"),
        ({"prompt": "a", "completion": "\ud800"}, "surrogate"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "chat template: no system role"),
    ],
)
def test_an_invalid_record_is_located(tmp_path, record, message):
    check = "{{ raise_exception('no system role') if messages[0].role == 'system' }}"
    path = write_records(tmp_path / "a.jsonl", [*generate_pairs(2), record])
    with pytest.raises(UserError, match=f"Line 3 of {re.escape(path)}.*{message}"):
        load_chat(path, save_template(tmp_path, check + CHATML))


@pytest.mark.slow
@pytest.mark.parametrize("template", [None, TEMPLATES["chatml"]], ids=["default", "chatml"])
def test_a_tuned_base_model_is_exported_with_its_template_and_stops(runner, template):
    transformers = pytest.importorskip("transformers")
    name = save_template(runner.directory / "base", template)
    sizes = dict(vocab_size=259, n_positions=64, n_embd=32, n_layer=1, n_head=2, bos_token_id=256, eos_token_id=256)
    transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).save_pretrained(name)
    write_records(runner.directory / "chat.jsonl", [{"prompt": f"{n}", "completion": "ok"} for n in range(10, 40)])
    data = ["dataset=chat", "dataset.path=chat.jsonl", "dataset.context=32", "model=hf", f"model.name={name}"]
    training = ["optimizer=adamw", "optimizer.lr=0.02", "train.steps=30", "train.warmup_steps=2", "train.batch_size=4"]
    run = runner(*data, *training, "precision=fp32").run
    model, tokenizer = runner_package.load(run.directory), runner_package.load_tokenizer(run.directory)
    prompt = tokenizer.apply_chat_template(
        build_messages("user", "77"), add_generation_prompt=True, return_tensors="pt"
    )
    reply = model.generate(**prompt, max_new_tokens=10)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == ("ok<|im_end|>" if template else "ok<|endoftext|>")
