"""Locks between processes, which may be on different machines. A killed process never holds one indefinitely."""

__lazy_modules__ = ["filelock"]

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import filelock

LEASE_SECONDS = 60.0
MAX_READ_ATTEMPTS = 10

_held_leases: list[Any] = []


@contextmanager
def lock_file(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold an exclusive lock on `path`. If `wait` is False, raise `filelock.Timeout` if a live process holds it.

    Some cluster file systems have no `flock`. There the holder renews a lease, which another process takes over once
    it has seen no renewal for `LEASE_SECONDS`. A holder that was only suspended exits when it resumes.
    """
    with ExitStack() as exit_stack:
        try:
            exit_stack.enter_context(filelock.FileLock(path, timeout=-1 if wait else 0, fallback_to_soft=False))
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            lease = filelock.SoftFileLease(
                path.with_name(f"{path.name}.lease"),
                lease_duration=LEASE_SECONDS,
                on_compromise=lambda _: _exit_on_lost_lease(path),
                timeout=-1 if wait else 1.5 * LEASE_SECONDS,
            )
            exit_stack.enter_context(lease)
            _held_leases.append(lease)
            exit_stack.callback(_held_leases.remove, lease)
        yield


def check_leases() -> None:
    """Exit if a lease was lost. Call before a write, which a resumed process may reach before its next renewal."""
    for lease in _held_leases:
        for _ in range(MAX_READ_ATTEMPTS):  # `owner` is None after a failed read
            if owner := lease.owner:
                break
            time.sleep(LEASE_SECONDS / 60)
        if not owner or owner.token != lease.token:
            _exit_on_lost_lease(lease.lock_file)


def _exit_on_lost_lease(path: Path | str) -> None:
    print(f"error: another process took over {path} while this one was suspended", file=sys.stderr, flush=True)
    os._exit(1)  # cleanup handlers would write to files that the other process now owns
