"""The figures of layers.jsonl and of an optimizer's own metrics."""

import numpy as np
import pytest

from runner.errors import UserError
from runner.report.build import write_report
from runner.report.figures.canvas import create_panels
from runner.report.figures.diagnostics import plot_diagnostics, read_layer_trace
from runner.report.figures.plot import Plot
from runner.runs import records
from tests.synthetic_branches import ROLES, STATISTICS, add_metrics, write_child, write_layers
from tests.synthetic_runs import write_run


def draw_panels(directories, name, last_step=100):
    (plot,) = [plot for plot in plot_diagnostics(directories, last_step) if plot.name == name]
    with create_panels([], plot.panel_count) as panels:
        plot.draw(*panels)
    return panels


@pytest.mark.parametrize("layer_count", [2, 36])
def test_maps_share_their_rows_and_their_colour_scale(tmp_path, layer_count):
    scales = {"adamw": 1, "muon": 1000}
    directories = {
        name: write_layers(write_run(tmp_path / name), [50, 100], layer_count, scales[name]) for name in scales
    }
    panels = draw_panels(directories, "layers-update_rms")
    factors = [100 * depth + role + 1 for role in range(len(ROLES)) for depth in range(layer_count)] + [1]
    for axes, scale in zip(panels, scales.values(), strict=True):
        np.testing.assert_array_equal(axes.collections[0].get_array(), scale * np.outer(factors, [50, 100]))
    assert panels[0].collections[0].get_clim() == panels[1].collections[0].get_clim()
    labels = [label.get_text() for label in panels[0].get_yticklabels()]
    expected = (
        ["blocks.0.query", "blocks.1.query"] if layer_count == 2 else ["blocks.all.query (36)", "blocks.all.key (36)"]
    )
    assert labels[:2] == expected and labels[-1] == "embedding"


def test_overview_has_the_median_up_to_the_last_step_and_names_untraced_runs(tmp_path):
    directories = {"adamw": write_layers(write_run(tmp_path / "a"), [20, 40, 60], 1), "muon": write_run(tmp_path / "b")}
    plots = plot_diagnostics(directories, 40)
    assert [plot.name for plot in plots] == ["layers", *(f"layers-{statistic}" for statistic in STATISTICS)]
    assert "No trace was recorded for Muon" in plots[0].caption
    for axes in draw_panels(directories, "layers", last_step=40):
        assert axes.lines[0].get_xydata().tolist() == [[20, 60], [40, 120]]  # the median of 1, 1, 2, ..., 6 is 3
    assert not plot_diagnostics({"muon": directories["muon"]}, 100)


def test_child_trace_starts_with_the_parents(tmp_path):
    parent = write_layers(write_run(tmp_path / "parent"), [20, 40, 60], 1)
    child = write_layers(write_child(tmp_path / "child", parent, 40), [60, 80], 1, scale=10)
    trace = read_layer_trace(child, 100)
    assert trace.statistics["weight_rms"][0].tolist() == [20, 40, 600, 800]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0.0, None])
def test_trace_without_a_drawable_value_is_drawn_empty(tmp_path, value):
    directory = write_run(tmp_path / "run")
    records.write_rows(directory / records.LAYERS, [{"step": 50, "name": "w", **dict.fromkeys(STATISTICS, value)}])
    assert not draw_panels({"adamw": directory}, "layers")[0].lines
    assert draw_panels({"adamw": directory}, "layers-update_rms")[0].collections[0].get_array().count() == 0


@pytest.mark.parametrize("line", ['{"step": 1}\n', "{\n"])
def test_damaged_trace_is_named_when_it_is_drawn(tmp_path, line):
    (write_run(tmp_path / "run") / records.LAYERS).write_text(line)
    plot, *_ = plot_diagnostics({"adamw": tmp_path / "run"}, 100)
    with pytest.raises(UserError, match=r"layers\.jsonl.* is damaged"):
        plot.save(tmp_path)


def test_optimizer_metrics_get_a_panel_each(tmp_path):
    metrics = {"sf/c": lambda step: 1 / step, "mine/agreement": lambda step: step / 100, "mine/phase": lambda step: "a"}
    directories = {
        "mine": add_metrics(write_run(tmp_path / "a"), **metrics),
        "sf_adamw": add_metrics(write_run(tmp_path / "b"), **{"sf/c": lambda step: 2 / step}),
    }
    panels = draw_panels(directories, "optimizer-metrics", last_step=40)
    assert {axes.get_title(): [line.get_ydata().tolist() for line in axes.lines] for axes in panels} == {
        "mine/agreement": [[0.2, 0.4]],
        "sf/c": [[0.05, 0.025], [0.1, 0.05]],
    }


def test_max_figures_drops_the_maps_first_and_then_the_overviews(tmp_path, monkeypatch):
    """The section of 100 steps has more figures than that of 200, since only it has FOAM."""
    names = []
    monkeypatch.setattr(Plot, "save", lambda plot, directory: names.append(plot.name))
    monkeypatch.setattr("runner.report.build.render_page", lambda *arguments: "")
    directories = [write_run(tmp_path / "a", "foam", steps=100), write_run(tmp_path / "b", steps=200)]
    write_report(tmp_path)
    expected = {name for name in names if "optimizer-metrics" not in name}
    for directory in directories:
        write_layers(directory, [50, 100], 1)
    overviews = {"100steps-layers", "200steps-layers", "100steps-optimizer-metrics"}
    for expected_names in (expected, expected | overviews):
        names.clear()
        write_report(tmp_path, max_figures=len(expected_names))
        assert set(names) == expected_names
