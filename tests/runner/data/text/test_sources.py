"""The built-in corpus, and the configs and imports of the text data sets."""

import inspect
import subprocess
import sys

import pydantic
import pytest
from hydra.utils import get_method
from omegaconf import OmegaConf

from runner.data.text import stdlib
from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.conftest import ROOT
from tests.runner.data.text_helpers import PROSE, write_file


def test_the_built_in_corpus_holds_out_entire_files_and_excludes_tests(tmp_path, monkeypatch, tokenizer):
    files = {
        "copy.py": "v",
        "os.py": "a",
        "json/tool.py": "b",
        "test/x.py": "!",
        "site-packages/x.py": "!",
        "x.md": "!",
    }
    for name, letter in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(letter * 20)
    monkeypatch.setattr(stdlib.sysconfig, "get_path", lambda name: str(tmp_path))
    data = stdlib.load_stdlib(context=4)
    assert data.tokens["train"].tobytes() == b"b" * 20 + b"a" * 20
    assert data.tokens["val"].tobytes() == b"v" * 20
    tokenised = stdlib.load_stdlib(context=1, tokenizer=tokenizer)  # each file is one unknown word, and then EOS
    assert {split: tokens.tolist() for split, tokens in tokenised.tokens.items()} == {
        "train": [0, 8] * 2,
        "val": [0, 8],
    }


@pytest.mark.slow
def test_bytes_import_neither_datasets_nor_tokenizers(tmp_path):
    (tmp_path / "notes.txt").write_text("some words " * 500)
    program = """
import sys
from runner.data.text import sources, stdlib
data = stdlib.load_stdlib()
assert len(data.tokens["train"]) > 5e6 and data.held_out_size("val") == 512
assert data.model_arguments == {"vocab_size": 256, "context": 128}
sources.load_text(sys.argv[1] + "/notes.txt", cache=sys.argv[1])
print({"datasets", "tokenizers", "pyarrow"} & set(sys.modules))
"""
    result = subprocess.run([sys.executable, "-c", program, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert result.stdout.strip() == "set()", result.stderr


@pytest.mark.parametrize("name", ["stdlib", "text", "hub_text", "fineweb", "wikitext103"])
def test_each_config_gives_every_argument_a_valid_value(name):
    values = OmegaConf.to_container(OmegaConf.load(ROOT / "conf" / "dataset" / f"{name}.yaml").dataset)
    parameters = inspect.signature(get_method(values.pop("_target_"))).parameters
    assert set(values) == set(parameters) - {"output", "index_documents"}  # the runner and a mixture pass these
    for key, value in values.items():
        assert pydantic.TypeAdapter(parameters[key].annotation).validate_python(value, strict=True) == value


def test_invalid_settings_are_reported(tmp_path):
    path = write_file(tmp_path / "a.txt", PROSE)
    for options, message in [
        ({"path": path + "x"}, "no file or directory"),
        ({"column": "body"}, "has no table"),
        ({"tokenizer": str(tmp_path / "none.json")}, "Cannot load the tokenizer"),
        ({"cache": path}, "Cannot .* the cache (folder|directory)"),
    ]:
        with pytest.raises(UserError, match=message):
            load_text(**{"path": path} | options)
