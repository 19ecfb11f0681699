"""Runs the tensor work of a step: eagerly, or traced, which means through `torch.compile`, as CUDA graphs, or both.

A trace treats a Python float as a constant. So traced work receives each float as a 0-D view of one buffer, which is
uploaded once in a step.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

from optimizers.engine.hyperparameters import Hyperparameters
from optimizers.numerics.cuda_graphs import GraphCache, upload_numbers
from optimizers.numerics.torch_private import set_recompile_limit

MAX_GRAPHS = 1024  # a graph serves one shape of stack; torch's own limit is 8 for a function
SLOT_STRIDE = 2  # compiled GPU kernels copy an input that is not aligned to 16 bytes


def map_floats(value: Any, function: Callable[[float], Any]) -> Any:
    """Return a copy of nested tuples, lists, dicts and `Hyperparameters`, with `function` applied to each float."""
    if isinstance(value, float):
        return function(value)
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))([map_floats(item, function) for item in value])
    if isinstance(value, dict):
        return {key: map_floats(item, function) for key, item in value.items()}
    if isinstance(value, Hyperparameters):
        return type(value)(**map_floats(vars(value), function))
    return value


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    compiled = torch.compile(function, dynamic=False)

    def run_compiled(*arguments: Any) -> Any:
        with set_recompile_limit(MAX_GRAPHS):
            return compiled(*arguments)

    return run_compiled


class Executor:
    def __init__(self, compile: bool = False, cuda_graph: bool = False) -> None:
        self.compiles, self.captures = compile, cuda_graph
        self.buffers: dict[torch.device, tuple[Tensor, tuple[Tensor, ...]]] = {}  # each with its 0-D views
        self.graph_caches: dict[torch.device, GraphCache] = {}

    @property
    def traces(self) -> bool:
        return self.compiles or self.captures

    def upload_floats[T](self, structure: T, device: torch.device) -> T:
        """Return `structure` with a tensor on `device` for each float. They are valid until the next call."""
        values: list[float] = []
        map_floats(structure, lambda value: values.extend([value] * SLOT_STRIDE))
        if device not in self.buffers or len(self.buffers[device][0]) < len(values):
            buffer = torch.empty(len(values), dtype=torch.float64, device=device)
            self.buffers[device] = buffer, buffer[::SLOT_STRIDE].unbind()
        buffer, slots = self.buffers[device]
        upload_numbers(values + [0.0] * (len(buffer) - len(values)), buffer)
        slot_iterator = iter(slots)
        return map_floats(structure, lambda _: next(slot_iterator))

    def run_function(self, device: torch.device, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return `function(*arguments)`, whose tensors are on `device`."""
        if self.compiles:
            function = _compile_function(function)
        if not self.captures:
            return function(*arguments)
        if device not in self.graph_caches:
            self.graph_caches[device] = GraphCache(device, MAX_GRAPHS)
        return self.graph_caches[device].run_function(function, *arguments)


EAGER = Executor()
