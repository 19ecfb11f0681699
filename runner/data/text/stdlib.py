"""The built-in corpus: the source of the running Python's standard library, as bytes."""

__lazy_modules__ = ["runner.data.text.hold_out", "runner.data.text.sources", "runner.data.text.token_writer"]

import hashlib
import platform
import sysconfig
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import PositiveInt

from runner.data.limits import Context
from runner.data.text.data import BYTE_VOCAB_SIZE, DOCUMENT_DTYPE, DocumentIndex, TextData, Tokens
from runner.data.text.encoders import SpecialTokens, load_encoder
from runner.data.text.hold_out import pack_index_entry
from runner.data.text.sources import build_text_data
from runner.data.text.token_writer import TokenWriter
from runner.errors import UserError

# sitecustomize.py is specific to the machine.
EXCLUDED_NAMES = {"test", "tests", "idle_test", "site-packages", "dist-packages", "__pycache__", "sitecustomize.py"}
BUILD_PREFIXES = ("config-", "_sysconfig")  # generated at build time, and contain the build machine's paths
VAL_HASH_MODULUS = 20  # one file in this many is held out


def load_stdlib(
    context: Context = 128,
    val_tokens: PositiveInt = 65536,
    tokenizer: str | None = None,
    cache: str | None = None,
    special_tokens: SpecialTokens = "declared",
    index_documents: bool = False,
) -> TextData:
    """conf/dataset/stdlib.yaml describes the arguments. A hash of its relative path selects each file's split."""
    files: dict[str, list[Path]] = {"train": [], "val": []}
    for name, path in list_source_files().items():
        files["val" if zlib.crc32(name.encode()) % VAL_HASH_MODULUS == 0 else "train"].append(path)
    name = f"Python {platform.python_version()} standard library"
    train, val = (_read_bytes(paths) for paths in files.values())
    data = TextData(train, val, BYTE_VOCAB_SIZE, context, max_val_tokens=val_tokens, name=name)
    data.tokenizer = "bytes"
    if tokenizer in (None, "bytes"):
        if index_documents:
            data.documents = {split: _index_files(paths, split == "val") for split, paths in files.items()}
        return data
    readers = {split: partial(_read_documents, paths) for split, paths in files.items()}
    encoder = load_encoder(tokenizer, special_tokens)
    writer = TokenWriter(readers, encoder, val_tokens, keep_duplicates=True, index_documents=index_documents)
    return build_text_data(writer, data.fingerprint, name, {"val": ""}, context, cache)


def _index_files(files: list[Path], is_held_out: bool) -> DocumentIndex:
    """Hash each file with the final newline that dataset=text adds, so that equal files match."""
    entries = (
        pack_index_entry(hashlib.sha256(content + b"\n").digest(), 0 if is_held_out else len(content), len(content))
        for content in map(Path.read_bytes, files)
    )
    return np.frombuffer(b"".join(entries), DOCUMENT_DTYPE)


def _read_documents(files: list[Path]) -> Iterator[list[str]]:
    return ([path.read_text(encoding="utf-8", errors="replace")] for path in files)


def list_source_files() -> dict[str, Path]:
    """Return the corpus's files, keyed and sorted by relative POSIX path."""
    root = Path(sysconfig.get_path("stdlib"))
    files: list[Path] = []
    for directory, subdirectories, names in root.walk():
        subdirectories[:] = filter(_is_included, subdirectories)
        files += [directory / name for name in names if name.endswith(".py") and _is_included(name)]
    files = list(filter(Path.is_file, files))  # a symlink can be broken
    if not files:
        raise UserError(f"This Python has no library source in {root}. Use dataset=text dataset.path=FILE.")
    return dict(sorted((path.relative_to(root).as_posix(), path) for path in files))


def _is_included(name: str) -> bool:
    return name not in EXCLUDED_NAMES and not name.startswith(BUILD_PREFIXES)


def _read_bytes(files: list[Path]) -> Tokens:
    return np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8)
