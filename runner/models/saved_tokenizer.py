"""Loads the tokenizer of a run."""

import tempfile
from pathlib import Path
from typing import Any

from runner.data.text.encoders import TokenizerEncoder
from runner.data.text.tokenizer_files import TOKENIZER
from runner.errors import UserError
from runner.models.hf_files import import_transformers, translate_load_errors
from runner.runs import weights
from runner.runs.loading import read_config


def load_tokenizer(run_directory: str | Path) -> Any:
    """Return the transformers tokenizer that a run was trained with, with its special tokens and chat template.

    Args:
        run_directory: a run's directory, or one of the exports in it.
    """
    directory = weights.resolve_weights_path(run_directory).parent
    if (directory / weights.TOKENIZER_DIRECTORY / TOKENIZER).is_file():
        return _read_tokenizer(directory / weights.TOKENIZER_DIRECTORY)
    name = read_config(directory)["dataset"].get("tokenizer")  # a released run has only the name
    if name in (None, "bytes"):
        raise UserError(f"{directory} has no tokenizer: its dataset.tokenizer is {name or 'not set'}")
    with tempfile.TemporaryDirectory() as temp_directory:
        TokenizerEncoder(name).save_files(Path(temp_directory))
        return _read_tokenizer(Path(temp_directory))


def _read_tokenizer(directory: Path) -> Any:
    """The generic class uses tokenizer.json unchanged, as training did, and runs no remote code."""
    tokenizer_class = import_transformers().PreTrainedTokenizerFast
    with translate_load_errors(str(directory)):
        return tokenizer_class.from_pretrained(directory)
