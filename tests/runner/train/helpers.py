"""Helpers for tests that interrupt a run, or compare it with an uninterrupted one."""

import signal
import time

from runner.train.trainer import Trainer

REFERENCE_RUNS = {}  # by arguments


def get_reference_run(runner, *arguments):
    """Return an uninterrupted run, which is trained once in each test process. The caller must not modify it."""
    if arguments not in REFERENCE_RUNS:
        REFERENCE_RUNS[arguments] = runner(*arguments, output=f"reference{len(REFERENCE_RUNS)}").run
    return REFERENCE_RUNS[arguments]


def interrupt_at_step(runner, step, *arguments, **options):
    """Run the command in this process, and send it SIGINT after `step`."""

    def take_step_and_interrupt(trainer, batches, take_step=Trainer.take_step):
        take_step(trainer, batches)
        if trainer.step == step:
            signal.raise_signal(signal.SIGINT)

    with runner.monkeypatch.context() as patch:
        patch.setattr(Trainer, "take_step", take_step_and_interrupt)
        return runner(*arguments, status=130, **options)


def wait_for_files(*paths):
    deadline = time.monotonic() + 120
    while not all(path.exists() for path in paths):
        assert time.monotonic() < deadline
        time.sleep(0.02)
