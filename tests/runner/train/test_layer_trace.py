"""layers.jsonl, against statistics that are computed directly from the tensors around each step."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from runner.train import layer_trace
from runner.train.layer_trace import compute_spectral_norms, estimate_largest_eigenvalues
from runner.train.trainer import Trainer
from tests.conftest import IMAGE_RUN, TEXT_RUN, assert_identical
from tests.runner.train.helpers import get_reference_run, interrupt_at_step

TRACED_RUN = [*TEXT_RUN, "diagnostics.every=2"]


class SignDescent(torch.optim.Optimizer):
    """Overwrites each gradient with its sign, and records what it saw."""

    history = []  # noqa: RUF012

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        matrices = [p for p in group["params"] if p.ndim > 1]
        self.history.append([(p.clone(), p.grad.clone(), -group["lr"] * p.grad.sign()) for p in matrices])
        for p in matrices:
            p.sub_(p.grad.sign_(), alpha=group["lr"])


def compute_expected_row(*tensors):
    weights, gradient, update = (tensor.flatten(1).numpy() for tensor in tensors)
    singular_values = np.linalg.svd(update, compute_uv=False)
    return {
        "weight_rms": np.sqrt(np.mean(weights**2)),
        "gradient_rms": np.sqrt(np.mean(gradient**2)),
        "update_rms": np.sqrt(np.mean(update**2)),
        "update_spectral_norm": singular_values[0],
        "update_stable_rank": np.sum(singular_values**2) / singular_values[0] ** 2,
        "update_weight_cosine": np.sum(update * weights) / np.linalg.norm(update) / np.linalg.norm(weights),
    }


def test_trace_matches_the_known_update_of_a_plug_in(runner):
    SignDescent.history.clear()
    optimizer = ["optimizer=any_torch", f"optimizer._target_={__name__}.SignDescent"]
    run = runner(*IMAGE_RUN, *optimizer, "precision=fp64", "train.steps=7", "diagnostics.every=3").run
    expected = [
        {"step": step, "name": f"{name}.weight", **compute_expected_row(*tensors)}
        for step in (3, 6)
        for name, tensors in zip(("body.0", "body.5", "head"), SignDescent.history[step - 1], strict=True)
    ]
    assert run.read_records("layers.jsonl") == [pytest.approx(row, abs=1e-10) for row in expected]


@pytest.mark.parametrize("warmup_decay", [False, True])
def test_schedule_free_trace_follows_z_and_gives_its_alignment(runner, monkeypatch, warmup_decay):
    history = {}

    def take_step_and_record(trainer, batches, take_step=Trainer.take_step):
        take_step(trainer, batches)
        states = trainer.optimizer.state
        history[trainer.step] = {
            name: (states[p]["z"].clone(), p.grad.clone()) for name, p in trainer.model.named_parameters()
        }

    monkeypatch.setattr(Trainer, "take_step", take_step_and_record)
    optimizer = ["optimizer.lr=0.02", "optimizer.weight_decay=5", f"optimizer.warmup_decay={warmup_decay}"]
    run = runner(*TRACED_RUN, *optimizer, "precision=fp64", "train.steps=4", "train.warmup_steps=8").run
    alignments = []
    for row in [row for row in run.read_records("layers.jsonl") if row["step"] == 4]:
        (z, _), (next_z, gradient) = history[3][row["name"]], history[4][row["name"]]
        expected = {"step": 4, "name": row["name"], **compute_expected_row(z, gradient, next_z - z)}
        if row["name"].startswith("blocks"):
            direction = (1 - 0.02 * 5 * (4 / 8 if warmup_decay else 1)) * z - next_z
            alignments.append(((direction * z).sum() / direction.norm() / z.norm()).item())
            expected["alignment"] = alignments[-1]
        assert row == pytest.approx(expected, abs=1e-10)
    assert len(alignments) > 1 and run.summary["sf/alignment"] == pytest.approx(np.mean(alignments))


def test_diagnostics_change_neither_the_weights_nor_the_identity(runner):
    traced = runner(*IMAGE_RUN, "train.steps=4", "diagnostics.every=1").run
    plain = runner(
        *IMAGE_RUN, "train.steps=4", "diagnostics.every=0", "diagnostics.initial_loss=false", output="off"
    ).run
    torch.testing.assert_close(traced.weights, plain.weights, rtol=0, atol=0)
    assert traced.directory.name == plain.directory.name and not (plain.directory / "layers.jsonl").exists()
    assert [row["step"] for row in traced.curve] == [0, 2, 4] and [row["step"] for row in plain.curve] == [2, 4]


def test_matrices_of_one_shape_are_measured_together_within_the_memory_limit(runner, monkeypatch):
    stack_sizes = []
    monkeypatch.setattr(
        layer_trace,
        "compute_spectral_norms",
        lambda stack: stack_sizes.append(len(stack)) or compute_spectral_norms(stack),
    )
    arguments = [*TRACED_RUN, "precision=fp64", "train.steps=2", "model.layers=3"]
    expected = runner(*arguments).run.read_records("layers.jsonl")
    assert sorted(stack_sizes) == [1, 3, 3, 12]  # the embedding, both MLP matrices, and attention
    stack_sizes.clear()
    monkeypatch.setattr(layer_trace, "MAX_STACK_BYTES", 5 * 16 * 16 * 8)
    monkeypatch.setattr(layer_trace, "MAX_DEVICE_COPY_BYTES", 0)
    assert runner(*arguments, output="limited").run.read_records("layers.jsonl") == [*map(pytest.approx, expected)]
    assert sorted(stack_sizes) == [1] * 7 + [2, 5, 5]


def test_a_step_that_overflows_is_traced_and_ends_as_diverged(runner):
    arguments = [*TEXT_RUN, "optimizer=sgd", "optimizer.lr=1e30", "train.steps=4", "diagnostics.every=1"]
    run = runner(*arguments, "precision=fp32", "train.log_every=4", "train.eval_every=4").run
    assert run.summary["status"] == "diverged" and run.read_records("layers.jsonl")[-1]["update_spectral_norm"] is None


def test_undefined_statistics_are_null(runner):
    """The GPT's output projections start at zero, so at step 1 the query's gradient is zero."""
    run = runner(*TEXT_RUN, "train.steps=1", "diagnostics.every=1", "optimizer.weight_decay=0").run
    rows = {row["name"]: row for row in run.read_records("layers.jsonl")}
    query, output = rows["blocks.0.query.weight"], rows["blocks.0.output.weight"]
    assert query["update_spectral_norm"] == 0 and query["update_stable_rank"] is None
    assert output["weight_rms"] == 0 and output["update_weight_cosine"] is None and output["update_stable_rank"] > 1


@pytest.mark.slow
def test_resumed_and_extended_runs_have_the_same_trace(runner):
    stopped = interrupt_at_step(runner, 4, *TRACED_RUN, "train.steps=8").run
    with (stopped.directory / "layers.jsonl").open("a") as file:  # as a kill after the checkpoint leaves it
        file.write('{"step": 6, "name": "stale"}\n{"step": 8, "na')
    runner(*TRACED_RUN, "train.steps=8")
    assert_identical(runner(*TRACED_RUN).runs[0], get_reference_run(runner, *TRACED_RUN))


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_ranks_give_the_trace_and_the_flops_of_one(runner, parallel):
    arguments = [*TRACED_RUN, "precision=fp64", "train.steps=4", "model.layers=1"]
    expected = get_reference_run(runner, *arguments)
    run = runner.run_forked(*arguments, f"parallel={parallel}", ranks=2).run
    assert run.read_records("layers.jsonl") == [pytest.approx(row) for row in expected.read_records("layers.jsonl")]
    assert run.summary["flops"] == expected.summary["flops"]


@given(rows=st.integers(2, 70), columns=st.integers(2, 70), flatness=st.sampled_from([1, 0.1, 1e-3, 0]))
def test_both_methods_match_the_singular_value_decomposition(rows, columns, flatness):
    u, values, v = np.linalg.svd(np.random.default_rng(rows).normal(size=(rows, columns)), full_matrices=False)
    matrix = torch.from_numpy(u * values**flatness @ v).float()
    assert compute_spectral_norms(matrix[None]).item() == pytest.approx(values[0] ** flatness, rel=1e-5)
    estimates = estimate_largest_eigenvalues(torch.stack([matrix @ matrix.T, torch.zeros(rows, rows)]))
    assert estimates.sqrt().tolist() == pytest.approx([values[0] ** flatness, 0], rel=1e-3)


def test_a_stack_of_experts_has_the_spectral_norm_of_its_largest_matrix():
    experts = torch.stack([scale * torch.eye(40, 50) for scale in (1, 3, 2)])
    assert compute_spectral_norms(torch.stack([experts, 2 * experts])).tolist() == pytest.approx([3, 6])
