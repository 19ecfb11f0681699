"""The token cache. One process writes each entry, which is memory-mapped from then on."""

import hashlib
import json
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from runner.data.text.data import Tokens
from runner.errors import UserError
from runner.system.files import flush_to_disk, get_cache_directory, write_text
from runner.system.locks import check_leases, lock_file

FORMAT = 2  # increment whenever the same source would produce different tokens
INDEX_FILE = "index.json"
INDEX_SUFFIX = "_documents"  # of a file that locates a split's documents; the fingerprint omits it
PROGRESS_FILE = "progress.json"  # if writing fails, a directory with this file is kept for the next writer to resume
MAX_ALWAYS_HASHED_SIZE = 1 << 24  # bytes


def load_or_write_tokens(
    cache: str | None, key: Any, dtype: np.dtype, write_splits: Callable[[Path], int]
) -> tuple[dict[str, Tokens], str, int]:
    """Return each split's tokens, their fingerprint, and the number of duplicates that were removed from training.

    If `key` has no entry, `write_splits` writes each split's SPLIT.bin to a directory, and returns that number.
    """
    root = get_cache_directory(cache)
    entry = root.absolute() / "tokens" / hashlib.sha256(json.dumps([FORMAT, key]).encode()).hexdigest()[:32]
    try:
        if not entry.exists():
            entry.parent.mkdir(parents=True, exist_ok=True)
            with lock_file(entry.with_suffix(".lock")):
                if not entry.exists():  # another process may have written it while this one waited
                    _build_entry(entry, write_splits)
    except OSError as error:
        raise UserError(f"Cannot write the token cache in {root}: {error}. Set dataset.cache.") from error
    try:
        index = json.loads((entry / INDEX_FILE).read_bytes())
        _verify_entry(entry, index)
        digests = [digest for split, digest in index["digests"].items() if not split.endswith(INDEX_SUFFIX)]
        fingerprint = hashlib.sha256(bytes.fromhex("".join(digests))).hexdigest()
        tokens = {split: _map_tokens(entry / f"{split}.bin", dtype) for split in index["digests"]}
        return tokens, fingerprint, index["copies"]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"The token cache {entry} is damaged ({error}). Delete that directory.") from error


def _build_entry(entry: Path, write_splits: Callable[[Path], int]) -> None:
    temp_directory = entry.with_suffix(".partial")
    _remove_unless_resumable(temp_directory)  # left by a process that was killed
    temp_directory.mkdir(exist_ok=True)
    try:
        duplicate_count = write_splits(temp_directory)
        files = {file.stem: file for file in sorted(temp_directory.glob("*.bin"))}
        stamps = {split: _read_file_stamp(file) for split, file in files.items()}
        digests = {split: _hash_file(file) for split, file in files.items()}
        write_text(
            temp_directory / INDEX_FILE, json.dumps({"stamps": stamps, "digests": digests, "copies": duplicate_count})
        )
        for file in temp_directory.iterdir():
            flush_to_disk(file)
        check_leases()
        temp_directory.rename(entry)
        (entry / PROGRESS_FILE).unlink(missing_ok=True)
    finally:
        _remove_unless_resumable(temp_directory)


def _remove_unless_resumable(temp_directory: Path) -> None:
    if not (temp_directory / PROGRESS_FILE).exists():
        shutil.rmtree(temp_directory, ignore_errors=True)


def _verify_entry(entry: Path, index: dict[str, Any]) -> None:
    """Check each file's hash. A large file is hashed only if its size or timestamps differ from those in `index`."""
    stamps = {split: _read_file_stamp(entry / f"{split}.bin") for split in index["digests"]}
    for split, stamp in stamps.items():
        needs_hashing = stamp != index["stamps"][split] or stamp[0] <= MAX_ALWAYS_HASHED_SIZE
        if needs_hashing and _hash_file(entry / f"{split}.bin") != index["digests"][split]:
            raise ValueError(f"{split}.bin has changed since it was written")
    if stamps != index["stamps"]:
        with suppress(OSError), lock_file(entry.with_suffix(".lock")):  # a shared cache may be read-only
            write_text(entry / INDEX_FILE, json.dumps(index | {"stamps": stamps}))


def _read_file_stamp(file: Path) -> list[int]:
    stat = file.stat()
    return [stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns]  # a program can reset mtime, but not ctime


def _hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _map_tokens(file: Path, dtype: np.dtype) -> Tokens:
    return np.memmap(file, dtype, "r") if file.stat().st_size else np.empty(0, dtype)  # an empty file cannot be mapped
