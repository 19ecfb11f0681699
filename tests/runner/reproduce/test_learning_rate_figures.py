"""The sweeps of the learning rate that a study draws from its trials."""

import pytest
from matplotlib.figure import Figure

from runner.reproduce.learning_rate_figures import plot_learning_rate_sweeps
from runner.reproduce.result_file import load_result_file
from tests.conftest import ROOT


@pytest.mark.slow
def test_a_line_has_the_trials_with_the_values_that_its_caption_names():
    (result,) = load_result_file(ROOT / "results" / "anytime_cosine").comparisons
    anytime_plot, horizon_plot = plot_learning_rate_sweeps(result)
    assert "weight_decay=0.2 for SF-NorMuon; weight_decay=0.64 for SF-AdamW." in anytime_plot.caption
    assert "weight_decay=0.1 for AdamW; weight_decay=0.05 for NorMuon." in horizon_plot.caption

    adamw_axes, normuon_axes = Figure().subplots(1, 2)
    horizon_plot.draw(adamw_axes, normuon_axes)
    expected = [
        sorted([trial.values["lr"], trial.loss] for trial in arm.search.trials if trial.values["weight_decay"] == 0.1)
        for arm in result.arms
        if arm.label == "adamw"
    ]
    assert [line.get_xydata().tolist() for line in adamw_axes.lines if line.get_marker() == "o"] == expected
    assert len(expected) == 4 and adamw_axes.get_title() == "AdamW"
