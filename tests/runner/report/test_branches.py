"""How a report joins, ranks and draws runs that continue others."""

import shutil

import pytest

from runner.report.anytime import build_anytime_table, find_anytime_series
from runner.report.branches import build_branch_sections
from runner.report.caveats import list_caveats
from runner.report.compare import compare
from runner.report.curves import draw_curves
from runner.report.figures.canvas import create_panels
from runner.report.losses import loss_plot, plot_task_metrics
from runner.report.runs import load_run, load_runs
from runner.report.tables import build_speed_table
from runner.runs import records
from runner.runs.ancestors import iter_joined_rows
from tests.synthetic_branches import add_metrics, update_summary, write_child
from tests.synthetic_runs import CPU, write_run


def load_comparisons(root, steps):
    runs, damaged = load_runs(root)
    comparisons, skipped = compare(runs)
    assert not damaged and not skipped
    return [comparison for comparison in comparisons if comparison.first_run.steps == steps]


def list_seed_groups(comparisons):
    """The names of the runs, by comparison and then by setting."""
    return sorted(sorted([run.name for run in group.runs] for group in each.groups) for each in comparisons)


def draw_panels(plot):
    with create_panels([], plot.panel_count) as panels:
        plot.draw(*panels)
    return panels, [text.get_text() for text in panels[0].figure.legends[0].get_texts()]


def test_child_has_each_step_once_and_none_of_the_parents_later_steps(tmp_path):
    parent = write_run(tmp_path / "parent", schedule="constant", loss=lambda step: 3.0)
    child = write_child(tmp_path / "child", parent, 40, schedule="constant", loss=lambda step: 2.0)
    grandchild = write_child(tmp_path / "grandchild", child, 70, schedule="wsd", loss=lambda step: 1.0)
    run = load_run(grandchild, "grandchild")
    assert run.columns["step"].tolist() == list(range(10, 101, 10)) and not run.gaps
    assert run.get_series("val/loss")[1].tolist() == [3, 2, 2, 1, 1]
    rows = list(iter_joined_rows(grandchild, records.read_summary(grandchild), records.METRICS))
    training_losses = [3.05] * 4 + [2.05] * 3 + [1.05] * 3
    assert [row["train/loss"] for row in rows] == run.columns["train/loss"].tolist() == training_losses
    assert [row.get("val/loss") for row in rows] == [None, 3, None, 2, None, 2, None, 1, None, 1]


def test_children_are_averaged_only_with_those_of_the_same_history(tmp_path):
    for seed in (0, 1):
        parent = write_run(tmp_path / f"parent{seed}", schedule="constant", seed=seed, steps=80)
        write_child(tmp_path / f"late{seed}", parent, 80, schedule="wsd", seed=seed)
    write_child(tmp_path / "early", parent, 40, schedule="wsd", seed=1)
    other_parent = write_run(tmp_path / "other-parent", schedule="constant", seed=2, steps=80, lr=0.5)
    write_child(tmp_path / "other", other_parent, 80, schedule="wsd", seed=2)
    write_run(tmp_path / "unbroken", schedule="wsd", seed=3)
    (comparison,) = load_comparisons(tmp_path, 100)
    assert list_seed_groups([comparison]) == [[["early"], ["late0", "late1"], ["other"], ["unbroken"]]]
    descriptions = {group.runs[0].name: comparison.sweeps[0].describe_setting(group) for group in comparison.groups}
    assert "parent=step 80 (lr=0.5, schedule=constant)" in descriptions["other"]


def test_seeds_of_one_parent_are_averaged_with_a_note(tmp_path):
    parents = [write_run(tmp_path / f"parent{seed}", schedule="constant", seed=seed, steps=80) for seed in (0, 5)]
    for seed in (0, 1):
        write_child(tmp_path / f"child{seed}", parents[0], 80, seed=seed)
    write_child(tmp_path / "child5", parents[1], 80, seed=5)
    comparisons = load_comparisons(tmp_path, 100)
    assert list_seed_groups(comparisons) == [[["child0", "child1"], ["child5"]]]
    assert any("same parent" in note for note in list_caveats(comparisons))


@pytest.mark.parametrize("change", [{"data": "07e4"}, {"train": {"batch_size": 16}}], ids=["data", "batch size"])
def test_child_on_other_data_is_not_ranked_with_runs_from_scratch(tmp_path, change):
    for name in ("adamw", "muon"):
        parent = write_run(tmp_path / f"{name}-parent", name, schedule="constant", steps=40)
        write_child(tmp_path / f"{name}-child", parent, 40, name, **change)
    write_run(tmp_path / "scratch", seed=1, **change)
    comparisons = load_comparisons(tmp_path, 100)
    assert list_seed_groups(comparisons) == [[["adamw-child"], ["muon-child"]], [["scratch"]]]
    (continued,) = [comparison for comparison in comparisons if comparison.first_run.parent]
    is_data_change = "data" in change
    assert continued.first_run.get_series("val/loss")[0][0] == (40 if is_data_change else 20)
    assert any("data changed at step 40" in note for note in list_caveats([continued])) == is_data_change
    _, labels = draw_panels(loss_plot("loss", continued.best, "step"))
    assert labels[-1] == ("branch point, data changed" if is_data_change else "branch point")


def test_decay_branches_are_the_baselines_of_the_anytime_table(tmp_path):
    write_run(tmp_path / "free", "sf_normuon", loss=lambda step: 4 - step / 100)
    trunk = write_run(tmp_path / "trunk", "normuon", schedule="constant", steps=80)
    for step, steps, loss in [(40, 60, 3.5), (80, 100, 3.1)]:
        write_child(tmp_path / f"decay{steps}", trunk, step, "normuon", schedule="wsd", steps=steps, loss=loss)
    rows = build_anytime_table(find_anytime_series(compare(load_runs(tmp_path)[0])[0])).rows
    assert [row["val loss"].value for row in rows] == pytest.approx([3.4, 3.5, 3.0, 3.1])


def test_parent_is_found_after_a_move_and_its_loss_is_reported(tmp_path):
    parent = write_run(tmp_path / "old" / "parent", schedule="constant", steps=40)
    write_child(tmp_path / "old" / "child", parent, 40)
    write_run(tmp_path / "old" / "scratch", seed=1)
    root = (tmp_path / "old").rename(tmp_path / "new")
    assert list_seed_groups(load_comparisons(root, 100)) == [[["child"], ["scratch"]]]
    shutil.rmtree(root / "parent")
    write_run(parent, steps=40, data="07e4")  # another run at the recorded path
    update_summary(parent, key="another key")
    comparisons = load_comparisons(root, 100)
    assert list_seed_groups(comparisons) == [[["child"]], [["scratch"]]]
    assert sum("parent is deleted or damaged" in note for note in list_caveats(comparisons)) == 1
    draw_curves(root / "child")
    assert (root / "child" / records.CURVES).exists()


def test_figure_has_each_sources_loss_from_the_parent_to_each_branch(tmp_path):
    losses = {"val/old/loss": lambda step: 2 + step / 100, "val/new/loss": lambda step: 4 - step / 100}
    parent = add_metrics(write_run(tmp_path / "parent", "normuon", schedule="constant", steps=40), **losses)
    trunk = write_child(tmp_path / "trunk", parent, 40, "normuon", schedule="constant", data="07e4")
    add_metrics(trunk, **losses)
    add_metrics(write_child(tmp_path / "decay", trunk, 60, "normuon", schedule="wsd", steps=80, data="07e4"), **losses)
    runs = load_runs(tmp_path)[0]
    comparisons = compare(runs)[0]
    (section,) = build_branch_sections(runs, comparisons)
    assert [(row["run"], row["branch step"], row["changed"]) for row in section.tables[0].rows] == [
        ("decay", 60, "schedule"),
        ("trunk", 40, "data"),
    ]
    panels, labels = draw_panels(*section.plots)
    assert labels == ["NorMuon", "NorMuon, WSD", "branch point, data changed", "branch point"]
    for axes, (metric, get_loss) in zip(panels, losses.items(), strict=True):
        assert axes.get_ylabel() == f"validation loss on {metric.split('/')[1]}"
        expected = [[[step, get_loss(step)] for step in steps] for steps in ([20, 40], [40, 60, 80, 100], [60, 80])]
        assert [line.get_xydata().tolist() for line in axes.lines[:3]] == expected
    assert [plot.name for plot in plot_task_metrics(comparisons[0])] == ["metric-old-loss", "metric-new-loss"]


def test_parents_line_passes_through_each_childs_first_evaluation(tmp_path):
    parent = write_run(tmp_path / "parent", schedule="constant", loss=lambda step: 3.0, train={"eval_every": 50})
    for step in (40, 60):
        write_child(tmp_path / f"child{step}", parent, step, schedule="wsd", steps=step + 20, loss=lambda step: 2.0)
    runs = load_runs(tmp_path)[0]
    (section,) = build_branch_sections(runs, compare(runs)[0])
    (axes,), _ = draw_panels(*section.plots)
    assert axes.lines[0].get_xydata().tolist() == [[40, 2], [50, 3], [60, 2], [100, 3]]


def test_extension_is_listed_with_the_run_that_it_extends(tmp_path):
    for steps, earlier_steps in {40: [], 60: [40], 100: [40, 60], 120: []}.items():
        earlier = [{"until_step": step, "hardware": CPU, "code": "c0de"} for step in earlier_steps]
        update_summary(write_run(tmp_path / str(steps), "sf_adamw", steps=steps, earlier=earlier), lineage="same")
    (section,) = build_branch_sections(load_runs(tmp_path)[0], [])
    assert {row["run"]: row["parent"] for row in section.tables[0].rows} == {"60": "40", "100": "60"}


@pytest.mark.parametrize(("is_pretrained", "expected"), [(False, ("≤ ", 20)), (True, ("", 16))])
def test_loss_of_random_weights_is_not_interpolated(tmp_path, is_pretrained, expected):
    directory = write_run(tmp_path / "run", loss=lambda step: 2.0)
    first_row = {"step": 0, "examples": 0, "time/train": 0.0, "val/loss": 7.0}
    records.write_rows(directory / records.METRICS, [first_row, *records.read_rows(directory / records.METRICS)])
    if is_pretrained:
        update_summary(directory, settings=records.read_summary(directory)["settings"] | {"init_from": "digest"})
    (row,) = build_speed_table(*load_comparisons(tmp_path, 100), target=3.0).rows
    assert (row["steps to target"].bound, row["steps to target"].value) == expected
