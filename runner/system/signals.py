"""Signals that stop a run. They are deferred, so that it can save between two steps, and then forwarded."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from runner.errors import JobExit

# SIGUSR2 is how submitit announces a pre-emption or a time limit.
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGUSR2") if hasattr(signal, name)]

# How long a job that has saved at SIGTERM waits to be requeued. Slurm kills a cancelled job much sooner.
REQUEUE_WAIT_SECONDS = {"slurm": 600, "local": 10}


def has_requeue_handler() -> bool:
    """Return True if a launcher handles SIGUSR2. Call it before deferring signals, which replaces that handler."""
    return hasattr(signal, "SIGUSR2") and callable(signal.getsignal(signal.SIGUSR2))


@contextmanager
def defer_stop_signals(received: list[int]) -> Iterator[None]:
    """Within the context, append each stop signal to `received`. A second Ctrl-C is not deferred."""
    first_arrival_times: dict[int, float] = {}

    def record_signal(number: int, frame: Any) -> None:
        # One key press can arrive twice: from the terminal, and from a parent that forwards it.
        now = time.monotonic()
        if number == signal.SIGINT and now - first_arrival_times.setdefault(number, now) > 1:
            raise KeyboardInterrupt
        received.append(number)

    previous_handlers = {number: signal.signal(number, record_signal) for number in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def forward_signal(number: int) -> None:
    """Call the launcher's handler of signal `number`, which may requeue the job. If there is none, end the job."""
    handler = signal.getsignal(number)
    if not callable(handler) or handler is signal.default_int_handler:
        raise JobExit(128 + number)
    handler(number, None)


def wait_for_requeue() -> NoReturn:
    """Wait for SIGUSR2 after a SIGTERM that the launcher ignores. A pre-emption sends both, and scancel only SIGTERM.

    On timeout, the process dies of SIGTERM. If the job returned, submitit would record a result for it, although
    Slurm may still requeue it.
    """
    time.sleep(REQUEUE_WAIT_SECONDS["slurm" if "SLURM_JOB_ID" in os.environ else "local"])
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
    raise JobExit(128 + signal.SIGTERM)
