"""Writes that fail. RLIMIT_FSIZE makes a write fail part of the way through, as a full disk does."""

import errno
import os
import re
import resource
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import torch

from runner.errors import WriteError
from runner.runs import checkpoint, records
from runner.system import files
from tests.conftest import IMAGE_RUN


@contextmanager
def limit_file_size(byte_count):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize(
    "write",
    [
        lambda path: checkpoint.save_checkpoint(path, {"weight": torch.ones(100_000)}),
        lambda path: records.write_rows(path, [{"step": 1, "text": "a" * 1000}]),
        lambda path: records.append_rows(path, [{"step": 1, "text": "a" * 1000}]),
    ],
    ids=["save", "write_rows", "append_rows"],
)
def test_a_failed_write_names_the_file_and_keeps_its_rows(tmp_path, write):
    records.write_rows(path := tmp_path / "file", [{"step": 0}])
    with pytest.raises(WriteError, match=re.escape(f"could not write {path}: File too large")), limit_file_size(500):
        write(path)
    assert list(tmp_path.iterdir()) == [path] and records.read_rows(path) == [{"step": 0}]


def test_a_write_deletes_the_temporary_files_of_killed_writes(tmp_path):
    for name in (".a[1].pt.partial", ".a[1].pt.0123abcd.partial", ".b.pt.0123abcd.partial"):
        (tmp_path / name).touch()
    files.write_text(tmp_path / "a[1].pt", "")
    assert {path.name for path in tmp_path.iterdir()} == {"a[1].pt", ".b.pt.0123abcd.partial"}


@pytest.mark.slow
def test_a_full_disk_gives_one_line_that_names_the_file(runner, monkeypatch):
    monkeypatch.setattr(os, "fsync", Mock(side_effect=OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))))
    assert re.fullmatch(
        r"error: could not write \S+/config.yaml: No space left on device\n", runner(*IMAGE_RUN, status=1).err
    )
    message = runner("-m", *IMAGE_RUN, "seed=0,1", status=None).status
    assert re.fullmatch(r"error: could not write \S+/grid.json: No space left on device", message)
