"""The predicted RMS of z, against the optimizer itself and against the recurrence that it solves."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from optimizers import SFNorMuon
from runner.errors import UserError
from runner.reproduce.result_file import load_result_file
from runner.reproduce.z_level import build_z_level_figures, compute_z_metrics, predict_z_rms
from tests.conftest import ROOT, Run
from tests.runner.reproduce.test_reproduce import read_table, reproduce, write_small_study  # noqa: F401


def build_values(lr, weight_decay, decay_at="z", name="SFNorMuon"):
    values = {"_target_": f"optimizers.{name}", "lr": lr, "weight_decay": weight_decay, "decay_at": decay_at}
    return {f"optimizer.{key}": value for key, value in values.items() if value is not None}


@given(st.floats(1e-3, 0.1), st.floats(1e-2, 0.5), st.floats(-0.3, 0.3))
def test_prediction_is_a_fixed_point_of_one_step_to_first_order(lr, weight_decay, alignment):
    rms = predict_z_rms(build_values(lr, weight_decay), alignment)
    decay, step_rms = lr * weight_decay, 0.2 * lr
    assert rms > 0 and 2 * decay * rms**2 + 2 * step_rms * alignment * rms == pytest.approx(step_rms**2)


@pytest.mark.parametrize(("momentum", "min_unaligned_ratio", "max_unaligned_ratio"), [(0, 0.97, 1.05), (0.6, 1.6, 2)])
def test_z_settles_at_the_predicted_level_under_pure_noise(momentum, min_unaligned_ratio, max_unaligned_ratio):
    weight, generator = torch.zeros(32, 32, requires_grad=True), torch.Generator().manual_seed(0)
    optimizer, values = SFNorMuon([weight], lr=0.04, weight_decay=0.5, momentum=momentum), build_values(0.04, 0.5)
    previous_z, alignments = torch.zeros(32 * 32), []
    for _ in range(300):
        weight.grad = torch.randn(32, 32, generator=generator)
        optimizer.step()
        z = optimizer.state[weight]["z"].flatten().clone()
        alignments.append(torch.cosine_similarity((1 - 0.04 * 0.5) * previous_z - z, previous_z, dim=0).item())
        previous_z = z
    rms = optimizer.metrics()["sf/z_rms"]
    assert rms == pytest.approx(predict_z_rms(values, np.mean(alignments[150:])), rel=0.05)
    assert min_unaligned_ratio < rms / predict_z_rms(values, 0.0) < max_unaligned_ratio


@pytest.mark.parametrize(
    "values",
    [
        build_values(0.01, 0.0),
        build_values(0.01, 0.05, "y"),
        build_values(0.01, 0.05, name="SFAdamW"),
        build_values(0.01, 0.05, None, "SFFOAM"),
        build_values(0.01, 0.05) | {"scaling.base_width": 64},
    ],
)
def test_only_unscaled_sf_normuon_with_decay_at_z_has_a_prediction(values):
    assert math.isnan(predict_z_rms(values, -0.01))


@pytest.fixture(scope="module")
def released_result():
    return load_result_file(ROOT / "tests" / "format2" / "studies" / "sf_ablation").comparisons[0]


@pytest.mark.parametrize(("log_interval", "expected_change"), [(1, pytest.approx(0.2)), (2, None)])
def test_metrics_of_a_known_curve(released_result, log_interval, expected_change):
    """The RMS doubles in the warm-up of 2 steps, and falls by a fifth in step 4, which logs no alignment."""
    nan = math.nan
    columns = {
        "step": log_interval * np.arange(9),
        "sf/z_rms": np.array([nan, 0.25, 0.5, 0.5, 0.4, 0.4, 0.42, 0.42, 0.42]),
        "sf/alignment": np.array([nan, nan, nan, -0.9, nan, nan, -0.9, -0.03, -0.03]),
    }
    values = build_values(0.016, 0.05) | {"train.warmup_steps": 2}
    metrics = compute_z_metrics(replace(released_result.arms[0].runs[0].to_run(), columns=columns, values=values))
    assert metrics.get("sf/max_z_rms_change") == expected_change
    # √(0.03² + 2·0.016·0.05) = 0.05, so the prediction is 2·(0.05 + 0.03), and 2·0.04 for no alignment.
    assert metrics["sf/z_rms_prediction_error"] == pytest.approx(0.42 / 0.16 - 1)
    assert metrics["sf/z_rms_over_unaligned"] == pytest.approx(0.42 / 0.08)


def test_runs_without_an_alignment_have_no_metrics_and_no_figure(released_result):
    assert compute_z_metrics(released_result.arms[0].runs[0].to_run()) == {}
    with pytest.raises(UserError, match="needs an arm that logs sf/alignment"):
        build_z_level_figures(released_result)


@pytest.mark.slow
def test_study_reports_what_its_run_logged(tmp_path, reproduce):  # noqa: F811
    arms = {"sf_normuon": {"use": "optimizer=sf_normuon optimizer.lr=0.064 optimizer.weight_decay=0.5"}}
    reproduce(write_small_study(tmp_path, "sf_z_level", arms=arms), "train.log_every=1", "--figures=figures")
    (run,) = map(Run, tmp_path.glob("results/runs/studies/small/sf_normuon-*"))
    rms = np.array([row["sf/z_rms"] for row in run.read_records() if row["step"] >= 3])  # the warm-up ends at step 3
    alignment = np.mean(
        [row["alignment"] for row in run.read_records("layers.jsonl") if row["step"] == 20 and "alignment" in row]
    )
    predicted = 0.1 / 0.5 * (math.sqrt(alignment**2 + 2 * 0.064 * 0.5) - alignment)
    (row,) = read_table(tmp_path / "figures" / "results.csv")
    assert float(row["over the prediction"]) == pytest.approx(rms[-6:].mean() / predicted, rel=1e-4)
    assert float(row["largest change in a step"]) == pytest.approx(max(abs(np.diff(rms) / rms[:-1])), rel=1e-3)
    assert (tmp_path / "figures" / "z-level.png").exists()


@pytest.mark.slow
def test_committed_result_redraws_to_the_same_text(tmp_path, reproduce):  # noqa: F811
    reproduce("sf_z_level", "--redraw", "--figures=figures")
    assert (tmp_path / "figures/README.md").read_text() == (ROOT / "results/sf_z_level/README.md").read_text()
