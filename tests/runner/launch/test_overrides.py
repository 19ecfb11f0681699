"""Overrides as shells and `wandb agent` pass them."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st

from runner.launch.compose import compose_config
from runner.launch.overrides import normalize_overrides
from tests.conftest import TEXT_RUN

PATH_KEYS = [
    *("dataset.path", "dataset.val_path", "dataset.test_path", "dataset.cache", "dataset.tokenizer", "dataset.name"),
    *("dataset.repository", "model.name", "output", "init_from", "+dataset.data_dir", "++model.vocab_file"),
]
PATHS = [
    *("données/été.txt", "数据.txt", "notes (1).txt", "notes(1)", "[2024] notes.txt", "a[1,2].txt", "a (b, c).txt"),
    *("lr=0.1/notes.txt", "Bob's notes.txt", "R&D #2!.txt", "notes.txt~", "{draft}.txt", "é\\"),
]


def parse_override(override):
    (parsed,) = OverridesParser.create().parse_overrides(normalize_overrides([override]))
    return parsed


@pytest.mark.parametrize("key", PATH_KEYS)
def test_a_path_key_receives_its_value_verbatim(key):
    assert [parse_override(f"{key}={path}").value() for path in PATHS] == PATHS


def test_each_path_of_a_sweep_is_quoted_separately(monkeypatch):
    monkeypatch.setenv("HOME", "/home/zoë")
    sweep = parse_override("dataset.path=~/a.txt,Bob's.txt, é (1, 2).txt,'b,c',Ann's.txt,null")
    expected = ["'/home/zoë/a.txt'", r"'Bob\'s.txt'", "'é (1, 2).txt'", "'b,c'", r"'Ann\'s.txt'", "null"]
    assert list(sweep.sweep_string_iterator()) == expected


def test_valid_overrides_and_other_arguments_are_unchanged():
    values = ["a,b", "null", "", "'~/é (1).txt'", '"a,None,b"', "'a','b'", "${oc.env:DATA,None}/a", r"a\ \(1\).txt"]
    values += ["choice(a,b)", "[a,b]", "[[a,b],[c]]", "true", "2024", "a b.txt", "'None'", "None.txt", "???"]
    arguments = [f"dataset.path={value}" for value in values]
    arguments += ["-m", "--config-dir", "é", "--config-dir=é", "~dataset.path", "optimizer.betas=[0.9,", "tuned=none"]
    assert normalize_overrides(arguments) == arguments


@given(st.lists(st.sampled_from([*"aé ,'\"\\()[]{}=~/\n", "${x}", "None"])).map("".join))
def test_normalization_is_idempotent(value):
    normalized = normalize_overrides([f"dataset.path={value}", f"train.clip={value}"])
    assert normalize_overrides(normalized) == normalized


def test_an_interpolation_in_a_quoted_path_is_resolved(monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    assert compose_config(["dataset=text", "dataset.path=${oc.env:DATA,x}/é.txt"]).dataset["path"] == "/data/é.txt"


def test_none_is_null():
    config = compose_config(["dataset=text", "dataset.path='None'", "train.clip=None", "dataset.val_path=None"])
    assert (config.train.clip, config.dataset["val_path"], config.dataset["path"]) == (None, None, "None")
    assert normalize_overrides(["train.clip=None,1.0"]) == ["train.clip=null,1.0"]


@pytest.mark.slow
def test_the_command_line_accepts_unquoted_paths(runner, monkeypatch):
    monkeypatch.setenv("HOME", str(runner.directory))
    for name in ("plain.txt", "été [a=1].txt"):
        (runner.directory / name).write_text("".join(f"line {index}\n" for index in range(2000)))
    arguments = [*TEXT_RUN, "train.steps=2", "dataset=text"]
    expected = runner(*arguments, "dataset.path=plain.txt").run
    actual = runner("-m", *arguments, "dataset.path=~/été [a=1].txt", "dataset.cache=~/ç", output="résultats (1)").run
    assert actual.curve == expected.curve
    assert any((runner.directory / "ç").iterdir())
