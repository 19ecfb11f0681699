"""On a file system without flock. A process that is killed here simulates one on another node."""

import errno
import fcntl
import multiprocessing
import os
import signal
import socket
import time

import pytest
import torch
from filelock import Timeout

from runner.runs import checkpoint, records
from runner.system import files, locks

pytestmark = pytest.mark.slow


@pytest.fixture
def without_flock(monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", raise_enosys)


@pytest.fixture
def holder(tmp_path, monkeypatch, without_flock):
    def hold_lock():
        socket.gethostname = lambda: "another-node"
        with locks.lock_file(tmp_path / "lock"):
            (tmp_path / "held").touch()
            while True:
                locks.check_leases()
                time.sleep(0.02)

    monkeypatch.setattr(locks, "LEASE_SECONDS", 1.2)
    process = multiprocessing.get_context("fork").Process(target=hold_lock)
    process.start()
    while process.is_alive() and not (tmp_path / "held").exists():
        time.sleep(0.01)
    yield process
    process.kill()


def test_a_live_holder_keeps_the_lock_and_a_killed_one_loses_it(tmp_path, holder):
    with pytest.raises(Timeout), locks.lock_file(tmp_path / "lock", wait=False):
        pass
    assert holder.is_alive()
    holder.kill()
    with locks.lock_file(tmp_path / "lock", wait=False):
        locks.check_leases()


def test_a_suspended_holder_that_lost_the_lock_exits_when_it_resumes(tmp_path, holder):
    os.kill(holder.pid, signal.SIGSTOP)
    with locks.lock_file(tmp_path / "lock", wait=False):
        os.kill(holder.pid, signal.SIGCONT)
        holder.join(10)
        assert holder.exitcode == 1
        locks.check_leases()


def resume_after_takeover(directory, write):
    """Run `write(path, suspend)` under a lease. During `suspend()`, this process takes over and writes `path`.

    The lease is not renewed within the test, so only the write's own check can detect the loss.
    """
    path, context = directory / "file", multiprocessing.get_context("fork")
    suspended, resumed = context.Event(), context.Event()

    def suspend():
        suspended.set()
        resumed.wait()

    def write_under_lease():
        with locks.lock_file(directory / "lock"):
            write(path, suspend)

    process = context.Process(target=write_under_lease, daemon=True)
    process.start()
    assert suspended.wait(30)
    (directory / "lock.lease").unlink()  # as its expiry does
    with locks.lock_file(directory / "lock", wait=False):
        files.write_text(path, "finished")
        resumed.set()
        process.join(30)
    return process.exitcode, path.read_text() if path.exists() else None


@pytest.mark.parametrize(
    "write",
    [
        lambda path: checkpoint.save_checkpoint(path, {"weight": torch.ones(2)}),
        lambda path: records.append_rows(path, [{"step": 1}]),
        lambda path: records.write_rows(path, []),
        files.remove_file,
    ],
    ids=["save", "append_rows", "write_rows", "remove_file"],
)
def test_no_write_starts_after_the_lease_is_lost(tmp_path, without_flock, write):
    assert resume_after_takeover(tmp_path, lambda path, suspend: (suspend(), write(path))) == (1, "finished")


def test_a_write_that_was_in_progress_does_not_reach_the_new_file(tmp_path, without_flock):
    def write(path, suspend):
        with files.atomic_write(path) as temp_path, temp_path.open("w") as file:
            suspend()
            file.write("stale")

    assert resume_after_takeover(tmp_path, write) == (1, "finished")
