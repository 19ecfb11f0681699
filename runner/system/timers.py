"""Timers that measure asynchronous GPU work and exclude compile time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Timer:
    """Sums the durations of the measured scopes. A GPU is timed by CUDA events, so only reading the total syncs."""

    def __init__(self, on_gpu: bool) -> None:
        self.on_gpu = on_gpu
        self.total = 0.0
        self._intervals: list[tuple[Any, Any]] = []
        self.is_running = False

    @contextmanager
    def measure_scope(self) -> Iterator[None]:
        start = self._get_timestamp()
        self.is_running = True
        try:
            yield
        finally:
            self.is_running = False
            self._intervals.append((start, self._get_timestamp()))

    def get_total_seconds(self) -> float:
        if self.on_gpu:
            torch.cuda.synchronize()
            self.total += sum(start.elapsed_time(end) / 1000 for start, end in self._intervals)
        else:
            self.total += sum(end - start for start, end in self._intervals)
        self._intervals.clear()
        return self.total

    def _get_timestamp(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def exclude_compile_time(*timers: Timer) -> None:
    """Until `torch.compiler.reset()`, subtract each compilation's time from those `timers` that are running."""
    start_times: list[float] = []

    def on_compile_end(_: Any) -> None:
        seconds = time.perf_counter() - start_times.pop()
        for timer in timers:
            if timer.is_running:
                timer.total -= seconds

    torch._dynamo.callback_handler.register_start_callback(lambda _: start_times.append(time.perf_counter()))
    torch._dynamo.callback_handler.register_end_callback(on_compile_end)
