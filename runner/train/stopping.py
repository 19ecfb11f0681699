"""Decides, identically on all ranks, whether a run must stop before its last step."""

import signal
import time

from runner.launch.sweep import SweepJob
from runner.system.ranks import World
from runner.system.signals import has_requeue_handler


class StopMonitor:
    def __init__(self, world: World, sweep_job: SweepJob | None, deadline: float) -> None:
        """`deadline` is on the monotonic clock. Create the monitor before signals are deferred."""
        self.world, self.sweep_job, self.deadline = world, sweep_job, deadline
        self.launcher_requeues = has_requeue_handler()
        self.received_signals: list[int] = []  # `defer_stop_signals` appends to it
        self.is_interrupted = False  # by a signal, or because the sweep was stopped
        self.is_preempted = False  # the job is killed soon and then requeued, so it only saves a checkpoint

    def should_stop(self) -> bool:
        """Every rank must call it."""
        signal_number, sweep_status, is_past_deadline = self.world.all_reduce_max(
            max(self.received_signals, default=0),
            self.sweep_job.get_stop_status() if self.sweep_job else 0,
            time.monotonic() > self.deadline,
        )
        if signal_number and not self.received_signals:  # only another rank received it
            self.received_signals.append(signal_number)
        self.is_interrupted = bool(signal_number or sweep_status)
        self.is_preempted = self.launcher_requeues and signal_number not in (0, signal.SIGINT)
        return self.is_interrupted or bool(is_past_deadline)
