"""Steps that are compiled or replayed as CUDA graphs equal eager steps, although every scalar changes at each step."""

import gc
import os
import shutil
from functools import partial

import pytest
import torch
from torch import nn

from optimizers import SFNorMuon
from optimizers.engine import executor
from optimizers.numerics.cuda_graphs import GraphCache
from scripts.measure import list_uncompiled_operations
from tests.optimizers.helpers import ALL_OPTIMIZERS, build_mlp, run_steps, save_and_load
from tests.simulated_graphs import simulate_cuda_graphs

needs_compiler = pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
each_optimizer = pytest.mark.parametrize("build_optimizer", ALL_OPTIMIZERS.values(), ids=ALL_OPTIMIZERS)


@pytest.fixture
def compiled_graphs(monkeypatch):
    """Make `compile=True` fail on a graph break and generate no code, and return the list that receives its graphs."""

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph

    graphs = []
    executor._compile_function.cache_clear()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph, fullgraph=True))
    yield graphs
    executor._compile_function.cache_clear()
    torch.compiler.reset()


def train_with_schedule(model, optimizer, steps, after_step=lambda step: None):
    """Change every group's rate, decay and momentum at each step. The gradients keep their addresses."""
    for step in range(1, steps + 1):
        generator = torch.Generator().manual_seed(step)
        for p in model.parameters():
            p.grad = torch.empty_like(p) if p.grad is None else p.grad
            p.grad.copy_(torch.randn(p.shape, generator=generator))
        for group in optimizer.param_groups:
            group.update(lr=0.05 / step, weight_decay=0.1 * (step % 3))
            if "momentum" in group:
                group["momentum"] = 0.9 - 0.01 * step
            if "betas" in group:
                group["betas"] = (0.95 * group["betas"][0], 0.999 * group["betas"][1])
        optimizer.step()
        after_step(step)
    return model.state_dict()


def assert_matches_eager(build_model, build_optimizer, steps, after_step=lambda step: None, tolerance=1e-9, **options):
    model, eager_model = build_model(), build_model()
    actual = train_with_schedule(model, optimizer := build_optimizer(model, **options), steps, after_step)
    expected = train_with_schedule(eager_model, build_optimizer(eager_model), steps)
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
    return optimizer


def build_small_model():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(8, size, bias=False) for size in (8, 8, 2))).double()


@each_optimizer
def test_replayed_steps_equal_eager_steps(monkeypatch, build_optimizer):
    graphs = simulate_cuda_graphs(monkeypatch)
    assert_matches_eager(lambda: build_mlp().double(), build_optimizer, 12, tolerance=1e-7, cuda_graph=True)
    assert sum(graph.replay_count for graph in graphs) >= 2 * len(graphs) > 0


@pytest.mark.gpu
@each_optimizer
def test_steps_that_a_gpu_replays_equal_eager_steps(build_optimizer):
    optimizer = assert_matches_eager(
        lambda: build_mlp().double().cuda(), build_optimizer, 12, tolerance=1e-7, cuda_graph=True
    )
    assert any(cache.graphs for cache in optimizer.executor.graph_caches.values())


def test_a_graph_is_not_replayed_on_gradients_or_state_at_another_address(monkeypatch):
    def train(**options):
        optimizer = SFNorMuon(model := build_small_model(), **options)
        train_with_schedule(model, optimizer, 4)
        optimizer.load_state_dict(save_and_load(optimizer.state_dict()))
        train_with_schedule(model, optimizer, 4)
        return run_steps(model, optimizer)  # allocates new gradients at each step

    simulate_cuda_graphs(monkeypatch)
    torch.testing.assert_close(train(cuda_graph=True), train(), rtol=0, atol=1e-12)


def test_a_full_graph_cache_runs_new_calls_directly_and_evicts_no_graph(monkeypatch):
    graphs, cache, counters = simulate_cuda_graphs(monkeypatch), GraphCache("cpu", max_size=2), torch.zeros(4)
    for counter in counters.unbind() * 2:
        for _ in range(3):
            cache.run_function(torch.Tensor.add_, counter, 1)
    assert counters.tolist() == [6] * 4
    assert [graph.replay_count for graph in graphs] == [5, 5]


def test_garbage_is_collected_once_before_the_first_capture(monkeypatch):
    simulate_cuda_graphs(monkeypatch)
    events, cache = [], GraphCache("cpu", max_size=2)
    monkeypatch.setattr(gc, "collect", lambda: events.append("collect"))
    for name in "aabb":
        cache.run_function(events.append, name)
    assert events == ["a", "collect", "a", "b", "b"]


def test_cuda_graphs_are_refused_on_a_cpu():
    with pytest.raises(ValueError, match="cuda_graph=True needs one rank, and parameters on a GPU"):
        SFNorMuon(build_mlp(), cuda_graph=True)


@pytest.mark.slow
@each_optimizer
def test_each_stack_compiles_to_one_graph_that_serves_every_step(compiled_graphs, build_optimizer):
    graph_counts = []
    optimizer = assert_matches_eager(
        build_small_model, build_optimizer, 9, lambda _: graph_counts.append(len(compiled_graphs)), 1e-7, compile=True
    )
    # Two stacks and the norms. FOAM has another graph until its first check, and Lookahead one for each branch.
    assert 2 <= graph_counts[2] == graph_counts[-1] <= 4
    operations = [list_uncompiled_operations(optimizer.step) for _ in range(2)]  # one of the steps may be a check
    assert ["aten::copy_"] in operations  # the upload of the scalars


@pytest.mark.slow
def test_a_change_of_which_blocks_have_each_variant_does_not_recompile(compiled_graphs):
    def train(**options):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(160, 160, dtype=torch.float64) for _ in range(5))
        optimizer = SFNorMuon(model.parameters(), **options)

        def set_variants(step):
            graph_counts.append(len(compiled_graphs))
            for index, p in enumerate(model):
                optimizer.state[p]["tiles"][0]["shrinks"] = (index + step) % 5 < step

        return train_with_schedule(model, optimizer, 5, set_variants)

    graph_counts = []
    torch.testing.assert_close(train(compile=True), train(), rtol=0, atol=1e-8)  # a bound is rounded to float32
    assert graph_counts[0] + 1 == graph_counts[1] == graph_counts[-1]
    assert not any("arange" in graph.code for graph in compiled_graphs)  # the sketch would overflow int32 on a GPU


def build_awkward_model():
    """A channels-last kernel, a transposed one, and bfloat16 weights, which need masters."""
    torch.manual_seed(0)
    kernels = nn.Sequential(nn.Conv2d(4, 8, 2, bias=False), nn.ConvTranspose2d(4, 8, 2, bias=False))
    kernels.double().to(memory_format=torch.channels_last)
    return nn.Sequential(*kernels, nn.Linear(8, 2, bias=False).bfloat16())


@pytest.mark.slow
@needs_compiler
def test_generated_code_equals_eager_steps_on_any_layout():
    optimizer = assert_matches_eager(build_awkward_model, SFNorMuon, 6, compile=True)
    assert list_uncompiled_operations(optimizer.step) == ["aten::copy_"]
