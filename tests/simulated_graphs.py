"""A CUDA graph on a CPU: a replay repeats the captured operations, with the same memory and Python arguments."""

import gc

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from optimizers.numerics import cuda_graphs

HOST_TRANSFERS = {"_local_scalar_dense", "lift_fresh", "nonzero"}  # a GPU refuses them during a capture


class SimulatedGraph(TorchDispatchMode):
    """Unlike a GPU's capture, this one also executes the operations, so it stands for the first replay."""

    def __init__(self):
        super().__init__()
        self.calls, self.replay_count = [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in HOST_TRANSFERS, f"{function} cannot be captured"
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs or {}))
        result = function(*args, **(kwargs or {}))
        if not function.is_view and torch.Tag.inplace_view not in function.tags and function.namespace != "profiler":
            self.calls.append((function, *inputs, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for function, args, kwargs, result in self.calls if self.replay_count > 1 else ():
            for target, source in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs)), strict=True):
                if torch.is_tensor(target) and target.data_ptr() != source.data_ptr():
                    target.copy_(source)


def simulate_cuda_graphs(monkeypatch):
    """Let `GraphCache` capture on a CPU, and return the list that receives its graphs."""
    graphs = []

    def capture_graph(self, action):
        with SimulatedGraph() as graph:
            result = action()
        graphs.append(graph)
        return graph, result

    monkeypatch.setattr(gc, "collect", lambda: 0)  # slow, and a simulated graph has no destructor
    monkeypatch.setattr(cuda_graphs, "can_capture", lambda device: True)
    monkeypatch.setattr(cuda_graphs.GraphCache, "_warm_up", lambda self, action: action())
    monkeypatch.setattr(cuda_graphs.GraphCache, "_capture_graph", capture_graph)
    return graphs
