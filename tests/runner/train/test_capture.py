"""`cuda_graph=true` trains as an eager run does. On a CPU the graphs are simulated, with a GPU's semantics."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from runner.launch.compose import compose_config
from runner.models.gpt import GPT
from runner.train.trainer import Trainer
from scripts.workload import build_single_rank_experiment, iter_batches
from tests.conftest import IMAGE_RUN, TEXT_RUN, assert_close, assert_identical
from tests.runner.train.helpers import interrupt_at_step
from tests.simulated_graphs import simulate_cuda_graphs

VIT_RUN = [*IMAGE_RUN, "model=vit_tiny", "model.width=12", "model.layers=1", "model.dropout=0.2", "model.patch_size=3"]
CASES = {
    "sf_normuon": [*TEXT_RUN, "model.layers=1", "train.micro_batch_size=4", "train.ema=0.9"],
    "foam": [*VIT_RUN, "optimizer=foam", "optimizer.check_every=5", "optimizer.eps=1e-3", "optimizer.max_eps=1e-1"],
    "adamw": [*TEXT_RUN, "model.layers=1", "optimizer=adamw", "model.checkpoint_activations=true"],
    "sgd": [*VIT_RUN, "optimizer=sgd", "train.micro_batch_size=2"],
}


class SignSGD(torch.optim.Optimizer):
    def __init__(self, params, lr, **ignored):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.sub_(p.grad.sign() * group["lr"])


class CapturableSignSGD(SignSGD):
    capturable = True


class InheritingSignSGD(CapturableSignSGD):
    pass


def build_gpt_with_hook(vocab_size, **arguments):
    model = GPT(vocab_size=vocab_size, **arguments)
    model.blocks[0].register_forward_hook(lambda module, inputs, output: output * torch.rand(()).item())
    return model


def select_optimizer(name):
    return [*TEXT_RUN, "model.layers=1", "optimizer=adamw", f"optimizer._target_={__name__}.{name}"]


CASES["plug-in"] = select_optimizer("CapturableSignSGD")


@pytest.mark.slow
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_replayed_training_equals_eager_training_and_resumes_exactly(runner, monkeypatch, device, case):
    """With a warm-up, a schedule, dropout, accumulation and evaluations between the steps."""
    graphs = simulate_cuda_graphs(monkeypatch) if device == "cpu" else None
    arguments = [*CASES[case], "precision=fp64", "diagnostics.every=3", f"device={device}"]
    result = runner(*arguments, "cuda_graph=true", output="replayed")
    assert "steps replay as CUDA graphs" in result.out
    assert result.run.summary["provenance"]["hardware"]["cuda_graph"]
    assert graphs is None or sorted(graph.replay_count for graph in graphs)[-2] >= 8  # the passes, and an update
    assert_close(result.run, runner(*arguments, output="eager").run)
    interrupt_at_step(runner, 6, *arguments, "cuda_graph=true")
    assert_identical(runner(*arguments, "cuda_graph=true").run, result.run)


@pytest.mark.gpu
@pytest.mark.parametrize("optimizer", ["sf_normuon", "foam"])
def test_compiled_and_replayed_training_in_bfloat16_follows_eager_training(runner, optimizer):
    """The width is above that at which the fast polar factor starts, and the run passes two checks."""
    arguments = [f"optimizer={optimizer}", "model.width=192", "model.layers=1", "train.steps=60", "device=cuda"]
    traced, eager = runner(*arguments, "compile=true", "cuda_graph=true"), runner(*arguments, output="eager")
    assert traced.run.summary["val/loss"] == pytest.approx(eager.run.summary["val/loss"], abs=0.03)


class OperationLog(TorchDispatchMode):
    """Lists each operation with its Python arguments, and the shapes of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace != "profiler":
            self.calls.append((function, tree_map_only(torch.Tensor, lambda t: (t.shape, t.dtype), (args, kwargs))))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("optimizer", ["sf_normuon", "foam", "adamw"])
def test_consecutive_steps_issue_the_same_operations_with_the_same_python_arguments(monkeypatch, optimizer):
    def log_steps(cuda_graph):
        config = compose_config([*TEXT_RUN, f"optimizer={optimizer}", "train.log_every=1", f"cuda_graph={cuda_graph}"])
        trainer = Trainer(build_single_rank_experiment(config.with_value("device", "cpu")))
        batches, logs = iter_batches(trainer.experiment), []
        for _ in range(3):  # within the warm-up, so the rate changes
            with OperationLog() as log:
                trainer.take_step(batches)
            logs.append(log.calls)
        return logs[1:]

    first, second = log_steps(cuda_graph=False)
    assert first != second
    simulate_cuda_graphs(monkeypatch)
    monkeypatch.setattr("optimizers.numerics.cuda_graphs.GraphCache.run_function", lambda _, f, *args: f(*args))
    first, second = log_steps(cuda_graph=True)
    assert first == second


@pytest.mark.parametrize(
    "arguments, reason",
    [
        (select_optimizer("SignSGD"), "SignSGD does not declare capturable = True"),
        (select_optimizer("InheritingSignSGD"), "InheritingSignSGD does not declare capturable = True"),
        ([*IMAGE_RUN, "model=convnet"], "does not declare capturable = True"),
        ([*TEXT_RUN, f"model._target_={__name__}.build_gpt_with_hook"], "_hook does not declare capturable = True"),
        ([*TEXT_RUN, "optimizer=sgd", "+optimizer.fused=false"], "SGD does not declare capturable = True"),
    ],
)
def test_a_plug_in_that_is_not_declared_capturable_runs_eagerly(runner, monkeypatch, arguments, reason):
    graphs = simulate_cuda_graphs(monkeypatch)
    output = runner(*arguments, "cuda_graph=true", "train.steps=4").out
    assert f"{reason}: steps run eagerly" in " ".join(output.split())
    assert not graphs


def test_an_eager_trainer_is_freed_without_garbage_collection():
    """Otherwise its optimizer's state would stay allocated during the next run of a sweep."""
    trainer = Trainer(build_single_rank_experiment(compose_config([*TEXT_RUN, "device=cpu"])))
    reference = weakref.ref(trainer)
    del trainer
    assert reference() is None


def test_a_cpu_runs_eagerly_with_the_same_identity(runner):
    result = runner(*TEXT_RUN, "cuda_graph=true")
    assert "none, because the device is not a GPU: steps run eagerly" in result.out
    assert runner(*TEXT_RUN).run.directory == result.run.directory
    evaluated = [row["time/eval"] for row in result.run.read_records() if "val/loss" in row]
    assert 0 < evaluated[0] < evaluated[1] < evaluated[2]
