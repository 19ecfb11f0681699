"""`flops`, `parameter_count` and the rates, against the formulas for a transformer."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

from runner.train import flops
from tests.conftest import IMAGE_RUN, TEXT_RUN, assert_identical

WIDTH, CONTEXT, VOCAB_SIZE, BATCH_SIZE = 16, 16, 256, 6
PARAMETER_COUNT = 2 * 12 * WIDTH**2 + VOCAB_SIZE * WIDTH
FLOPS_PER_TOKEN = 6 * PARAMETER_COUNT + 2 * 12 * WIDTH * CONTEXT
GPT_RUN = [*TEXT_RUN, "model.layers=2", "train.steps=2"]


class StatefulModel(nn.Module):
    """Each training pass changes a parameter, a buffer and a Python attribute, and draws random numbers."""

    def __init__(self, classes, regularised):
        super().__init__()
        self.norm, self.head, self.call_count = nn.BatchNorm1d(36), nn.Linear(36, classes), 0

    def forward(self, images):
        if self.training:
            self.call_count += 1
            self.head.bias.data += torch.rand(3) / self.call_count
        return self.head(self.norm(images.flatten(1)))


@pytest.mark.parametrize(
    "overrides",
    [
        "precision=fp32",
        "precision=bf16 train.micro_batch_size=1",
        "model.checkpoint_activations=true model.loss_chunk=8",
    ],
)
def test_flops_match_the_formula_for_any_attention_kernel_and_without_recomputation(runner, overrides):
    run = runner(*GPT_RUN, *overrides.split()).run
    assert [row["flops"] for row in run.curve] == [0, 2 * BATCH_SIZE * CONTEXT * FLOPS_PER_TOKEN]
    assert [row["tokens"] for row in run.curve] == [0, 2 * BATCH_SIZE * CONTEXT]
    summary = run.summary
    assert summary["parameter_count"] == PARAMETER_COUNT and "train/mfu" not in summary
    assert summary["train/tokens_per_second"] == pytest.approx(summary["tokens"] / summary["time/train"])


def test_counting_has_no_effect_on_a_stateful_model(runner, monkeypatch):
    arguments = [*IMAGE_RUN, f"model._target_={__name__}.StatefulModel", "optimizer=adamw", "train.steps=2"]
    counted = runner(*arguments).run
    flops_per_example = 2 * 3 * 36 * 3
    monkeypatch.setattr("runner.train.trainer.count_flops_per_example", lambda experiment: flops_per_example)
    assert_identical(counted, runner(*arguments, output="uncounted").run)


def test_a_model_that_cannot_be_counted_trains_without_flops(runner, monkeypatch):
    monkeypatch.setattr(StatefulModel, "__deepcopy__", lambda self, memo: 1 / 0, raising=False)
    run = runner(*IMAGE_RUN, f"model._target_={__name__}.StatefulModel", "optimizer=adamw", "train.steps=2").run
    assert run.summary["status"] == "finished" and "flops" not in run.summary


def test_mfu_is_the_rate_over_the_peak(runner, monkeypatch):
    monkeypatch.setattr("runner.train.trainer.get_peak_flops", lambda hardware: 1e12)
    summary = runner(*GPT_RUN).run.summary
    assert summary["train/mfu"] == pytest.approx(summary["flops"] / summary["time/train"] / 1e12)


@pytest.mark.parametrize(
    ("name", "precision", "expected"),
    [
        ("NVIDIA H100 80GB HBM3", "bf16", 989e12),
        ("NVIDIA H100 PCIe", "bf16", 756e12),
        ("NVIDIA H100 80GB HBM3", "fp32", None),
        ("NVIDIA H100 80GB HBM3 MIG 1g.10gb", "bf16", None),
        ("NVIDIA RTX A1000", "bf16", None),
    ],
)
def test_peak_is_known_only_for_listed_gpus_in_bfloat16(name, precision, expected):
    hardware = SimpleNamespace(on_gpu=True, precision=precision, get_description=lambda: {"name": name})
    assert flops.get_peak_flops(hardware) == expected
