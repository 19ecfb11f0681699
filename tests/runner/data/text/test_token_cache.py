"""The token cache: keys, concurrent writers and damaged entries."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from runner.data.text import token_cache
from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.runner.data.text_helpers import PROSE, write_file


def test_the_fingerprint_changes_with_an_edit_and_not_with_a_move(tmp_path):
    path = write_file(tmp_path / "a.txt", PROSE)
    first, times = load_text(path), Path(path).stat()
    assert load_text(shutil.copy(path, tmp_path / "b.txt"), cache=str(tmp_path / "c")).fingerprint == first.fingerprint
    write_file(Path(path), PROSE.replace("cat", "dog"))
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    edited = load_text(path)
    assert edited.fingerprint != first.fingerprint
    assert edited.tokens["train"][:7].tobytes() == b"the dog"


def test_jobs_that_start_together_write_the_cache_once(tmp_path):
    writes = []

    def write_splits(directory):
        writes.append(directory)
        (directory / "train.bin").write_bytes(b"abc" * 10**5)
        return 0

    def load_tokens(_):
        return token_cache.load_or_write_tokens(None, "key", np.dtype(np.uint8), write_splits)[0]["train"].tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(load_tokens, range(4))) == {b"abc" * 10**5}
    assert len(writes) == 1 and writes[0].is_relative_to(tmp_path / "cache" / "anytime-runner")


def test_a_killed_write_is_repeated_and_a_damaged_cache_is_reported(tmp_path):
    path = write_file(tmp_path / "a.txt", PROSE)
    fingerprint = load_text(path).fingerprint
    (file,) = tmp_path.rglob("train.bin")
    file.write_bytes(b"cut short")
    with pytest.raises(UserError, match=f"{file.parent.name} is damaged"):
        load_text(path)
    file.parent.rename(file.parent.with_suffix(".partial"))
    assert load_text(path).fingerprint == fingerprint


@pytest.mark.parametrize("is_large", [False, True])
def test_a_cache_that_was_overwritten_at_the_same_size_is_rejected(tmp_path, monkeypatch, is_large):
    monkeypatch.setattr(token_cache, "MAX_ALWAYS_HASHED_SIZE", 0 if is_large else 1 << 20)
    path = write_file(tmp_path / "a.txt", PROSE)
    fingerprint = load_text(path).fingerprint
    moved = shutil.copytree(tmp_path / "cache" / "anytime-runner", tmp_path / "moved")
    assert load_text(path, cache=str(moved)).fingerprint == fingerprint
    with monkeypatch.context() as patch:
        if is_large:
            patch.delattr(token_cache, "_hash_file")  # neither entry may be hashed again
        assert load_text(path).fingerprint == load_text(path, cache=str(moved)).fingerprint
    (file,) = (tmp_path / "cache").rglob("train.bin")
    before = file.stat()
    while file.stat().st_ctime_ns == before.st_ctime_ns:  # until the file system's clock has ticked
        file.write_bytes(bytes(before.st_size))
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UserError, match=r"train\.bin has changed"):
        load_text(path)
