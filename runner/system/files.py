"""File writes that are safe against a kill, a full disk and a lost lease; the cache directory; short digests."""

import glob
import hashlib
import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from runner.errors import UserError, WriteError
from runner.system.locks import check_leases


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Yield a temporary path, which atomically replaces `path` if this process still holds its leases.

    The caller is the only writer. Each write has its own temporary file and deletes those of earlier writes, so a
    process that was suspended during a write can neither modify nor rename the file of the process that took over.
    """
    check_leases()
    temp_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    with _translate_write_errors(path):
        for stale_path in path.parent.glob(f".{glob.escape(path.name)}.*partial"):
            stale_path.unlink(missing_ok=True)
        try:
            yield temp_path
            _fsync_file(temp_path)
            check_leases()
            temp_path.replace(path)
        finally:
            temp_path.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temp_path:
        temp_path.write_text(text, encoding="utf-8")


def append_text(path: Path, text: str) -> None:
    with _translate_write_errors(path), path.open("a", encoding="utf-8") as file:
        check_leases()  # after the open: a process that takes over later replaces `path` with a new inode
        file.write(text)


def remove_file(path: Path) -> None:
    check_leases()
    path.unlink(missing_ok=True)


def flush_to_disk(path: Path) -> None:
    with _translate_write_errors(path):
        _fsync_file(path)


def _fsync_file(path: Path) -> None:
    with path.open("ab") as file:
        os.fsync(file.fileno())


@contextmanager
def _translate_write_errors(path: Path) -> Iterator[None]:
    """Raise `WriteError` for `path`, since the `OSError` of a failed write has no file name."""
    try:
        yield
    except (OSError, RuntimeError) as error:
        cause = error if isinstance(error, OSError) else error.__context__  # torch.save raises RuntimeError
        if not isinstance(cause, OSError):
            raise
        raise WriteError(f"could not write {path}: {cause.strerror or cause}") from None


def get_cache_directory(cache: str | None) -> Path:
    """Create and return the directory `cache`, or the default cache directory if it is None."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "anytime-runner"
    directory = (Path(cache) if cache else default).expanduser()
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot create the cache directory {directory}: {error.strerror}. Set dataset.cache."
        ) from error
    return directory


def compute_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
