"""The launcher's pool of processes."""

import time
from multiprocessing import forkserver

import pytest

from runner.tuning.launcher import LaunchConfig, Launcher


@pytest.mark.slow
def test_starting_a_process_does_not_corrupt_the_exit_status_of_another(tmp_path, monkeypatch):
    """The delays widen the interval in which two threads can both read one process's status."""

    def read_slowly(descriptor):
        try:
            value = read_signed(descriptor)
        except EOFError:
            time.sleep(0.1)
            raise
        time.sleep(0.05)
        return value

    read_signed = forkserver.read_signed
    monkeypatch.setattr(forkserver, "read_signed", read_slowly)
    launcher = Launcher(tmp_path, LaunchConfig(jobs=4, threads=None, ranks=1))
    assert launcher.map_jobs(lambda _: launcher._run_process(print, [], None), range(16)) == [[]] * 16
