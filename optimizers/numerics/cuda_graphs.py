"""Replays calls as CUDA graphs. A graph is keyed by everything that it has captured, so it is never stale."""

import gc
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import is_dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

MAX_WARM_KEYS = 4096  # bounds the memory for keys that occur only once


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda"


def build_graph_key(value: Any) -> Any:
    """Return the address and layout of each tensor in nested containers, and every other value itself."""
    if isinstance(value, Tensor):
        return value.data_ptr(), value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple(map(build_graph_key, value))
    if isinstance(value, Mapping):
        return tuple(value), build_graph_key(list(value.values()))
    if is_dataclass(value) and type(value).__hash__ is not object.__hash__:  # otherwise its identity is the key
        return type(value), build_graph_key(vars(value))
    return value


class GraphCache:
    """Runs a call directly the first time that its key occurs, captures it the second time, and then replays it.

    The first run allocates, compiles and autotunes, none of which can be captured. All graphs share one memory pool,
    so a call's result is valid only until the next call.

    Once there are `max_size` graphs, calls with other keys run directly. No graph is evicted, because in some versions
    of torch its destructor frees the cuBLAS workspace that the other graphs of its stream use (pytorch#193402).
    """

    def __init__(self, device: torch.device, max_size: int) -> None:
        self.device, self.max_size = device, max_size
        self.warm_keys: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[Any, Any]] = {}  # each graph with its result

    def run_function(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`. Any other value that `function` reads must be constant or updated in place."""
        key = function, build_graph_key(arguments)
        if (entry := self.graphs.get(key)) is None:
            if key not in self.warm_keys or len(self.graphs) == self.max_size:
                if len(self.warm_keys) == MAX_WARM_KEYS:
                    self.warm_keys.clear()
                result = self._warm_up(lambda: function(*arguments))
                self.warm_keys.add(key)
                return result
            if not self.graphs:
                gc.collect()  # destroying an earlier run's graph during a capture would invalidate that capture
            entry = self.graphs[key] = self._capture_graph(lambda: function(*arguments))
        graph, result = entry
        graph.replay()
        return result

    @cached_property
    def stream(self) -> Any:
        """Capture needs a side stream. The warm-up uses it too, since autograd binds its nodes to a stream."""
        return torch.cuda.Stream(self.device)

    def _warm_up(self, action: Callable[[], Any]) -> Any:
        current_stream = torch.cuda.current_stream(self.device)
        self.stream.wait_stream(current_stream)
        with torch.cuda.stream(self.stream):
            result = action()
        current_stream.wait_stream(self.stream)
        return result

    def _capture_graph(self, action: Callable[[], Any]) -> tuple[Any, Any]:
        graph = torch.cuda.CUDAGraph()
        pool = next((other.pool() for other, _ in self.graphs.values()), None)
        # Under "thread_local", a data loader's thread may pin memory during the capture.
        with torch.cuda.graph(graph, pool=pool, stream=self.stream, capture_error_mode="thread_local"):
            result = action()
        return graph, result


def upload_numbers(values: Sequence[float], buffer: Tensor) -> Tensor:
    """Copy `values` into the vector `buffer` without synchronizing. torch keeps the pinned source alive."""
    source = torch.tensor(values, dtype=buffer.dtype, device="cpu")
    return buffer.copy_(source.pin_memory() if buffer.is_cuda else source, non_blocking=True)
