"""What the report averages, ranks and computes, against values worked by hand."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.errors import UserError
from runner.report.anytime import build_anytime_table, build_steps_saved_table, find_anytime_series
from runner.report.compare import compare
from runner.report.figures.foam import compute_refresh_fractions
from runner.report.figures.sensitivity import compute_profile, plot_heat_maps
from runner.report.losses import loss_plot, plot_losses
from runner.report.runs import load_runs
from runner.report.sections import build_result_sections
from runner.report.stats import Curve, compute_mean_curve, estimate_mean, find_crossing
from runner.report.tables import build_speed_table, results_table
from runner.runs import records
from tests.synthetic_runs import CPU, write_run

quick = settings(derandomize=True, max_examples=60, deadline=None, database=None)
losses = st.lists(st.integers(1, 1000).map(lambda value: value / 100), min_size=2, max_size=12)


def load_comparisons(root, **options):
    runs, damaged = load_runs(root)
    assert not damaged
    return compare(runs, **options)[0]


def load_comparison(root, **options):
    (comparison,) = load_comparisons(root, **options)
    return comparison


def index_by_optimizer(table):
    return {row["optimizer"]: row for row in table.rows}


@pytest.mark.parametrize(("freedom", "value"), [(1, 12.7062), (2, 4.3027), (4, 2.7764), (30, 2.0423), (1000, 1.9623)])
def test_intervals_match_the_printed_table_of_t(freedom, value):
    sample = np.arange(freedom + 1.0)
    assert estimate_mean(sample).ci_half_width == pytest.approx(
        value * sample.std(ddof=1) / len(sample) ** 0.5, rel=1e-4
    )


def test_interval():
    assert estimate_mean([1, 2, 3]) == pytest.approx((2, 2.48414, 1, 3), abs=1e-5)  # 4.30265 / √3
    assert estimate_mean([5]) == (5, None, 5, 5)


@quick
@given(losses, st.floats(0.1, 10), st.floats(-5, 5))
def test_interval_follows_scale_and_ignores_shift_and_order(values, scale, shift):
    moved = estimate_mean(scale * value + shift for value in reversed(values))
    assert moved.ci_half_width == pytest.approx(scale * estimate_mean(values).ci_half_width, abs=1e-9)


@quick
@given(losses, st.floats(0, 11))
def test_crossing_is_the_first_point_at_the_target(values, target):
    x, mean = 10.0 * np.arange(1, len(values) + 1), np.array(values)
    point = find_crossing(Curve(x, mean, None), target)
    assert (point is None) == (min(values) > target + 1e-11)
    if point:
        assert (mean[x < point.x] > target).all()
        assert mean[0] <= target if point.is_upper_bound else np.interp(point.x, x, mean) == pytest.approx(target)


def test_mean_curve_keeps_the_steps_that_every_seed_has(tmp_path):
    write_run(tmp_path / "a", loss=2.0, train={"eval_every": 20})
    write_run(tmp_path / "b", loss=3.0, train={"eval_every": 30}, seed=1)
    (group,) = load_comparison(tmp_path).groups
    curve = compute_mean_curve(group.runs, "val/loss")
    assert curve.x.tolist() == [60, 100]
    assert curve.mean == pytest.approx([2.9, 2.5])
    assert [*curve.span[0], *curve.span[1]] == pytest.approx([2.4, 2.0, 3.4, 3.0])


def test_one_seed_never_counts_twice(tmp_path):
    shutil.copytree(write_run(tmp_path / "a", loss=2.0), tmp_path / "copy")
    write_run(tmp_path / "sparse", loss=1.0, train={"eval_every": 50, "ema": 0.9, "micro_batch_size": 2})
    write_run(tmp_path / "recoded", loss=1.0, code="beef")
    write_run(tmp_path / "b", loss=4.0, seed=1)
    (comparison,), skipped = compare(load_runs(tmp_path)[0])
    assert [group.loss.mean for group in comparison.groups] == [3.0]
    assert {name for name, _ in skipped} == {"copy", "sparse", "recoded"}


def test_other_code_is_averaged_only_on_request_and_with_a_note(tmp_path):
    write_run(tmp_path / "a", loss=2.0)
    write_run(tmp_path / "b", loss=2.0, seed=1)
    write_run(tmp_path / "c", loss=5.0, seed=2, earlier=[{"until_step": 50, "hardware": CPU, "code": "beef"}])
    assert load_comparison(tmp_path).best[0].loss.mean == 2
    pooled = load_comparison(tmp_path, pool_code=True)
    assert pooled.best[0].loss.mean == 3
    assert "different code (beef, c0de)" in build_result_sections([pooled], None, None)[0].notes[0]


@pytest.mark.parametrize("change", [{"steps": 200}, {"train": {"batch_size": 16}}, {"data": "07e4"}])
def test_other_budgets_and_data_are_ranked_apart(tmp_path, change):
    write_run(tmp_path / "a")
    write_run(tmp_path / "b", "muon", **change)
    sections = build_result_sections(load_comparisons(tmp_path), None, None)
    assert [len(section.tables[0].rows) for section in sections] == [1, 1]
    assert len({section.title for section in sections}) == len({section.name for section in sections}) == 2


def test_survivors_and_unfinished_runs_do_not_win(tmp_path):
    write_run(tmp_path / "safe", lr=0.01, loss=3.0)
    write_run(tmp_path / "survivor", lr=0.1, loss=1.0)
    write_run(tmp_path / "casualty", lr=0.1, seed=1, status="diverged", stop=30)
    write_run(tmp_path / "stopped", lr=0.03, loss=0.1, status="stopped", stop=80)
    write_run(tmp_path / "hopeless", "sgd", status="diverged", stop=0)
    rows = index_by_optimizer(results_table(load_comparison(tmp_path)))
    assert rows["adamw"]["val loss"].value == 3
    assert (rows["adamw"]["trials"], rows["adamw"]["diverged runs"], rows["sgd"]["val loss"]) == (2, 1, "diverged")


def test_fresh_seeds_do_not_unseat_the_setting_that_tuning_chose(tmp_path):
    for seed, loss in enumerate([2.0, 2.6, 2.6]):
        write_run(tmp_path / f"chosen{seed}", lr=0.01, seed=seed, loss=loss)
    write_run(tmp_path / "rival", lr=0.03, loss=2.1)
    assert load_comparison(tmp_path).best[0].loss.mean == pytest.approx(2.4)


def test_edges_follow_each_optimizers_swept_values(tmp_path):
    grids = {
        "adamw": {1: 3.0, 2: 2.0, 3: 3.0},
        "muon": {2: 2.0, 3: 3.0, 4: 4.0},
        "soap": {1: 3.0, 2: 2.0},
        "sgd": {4: 2},
    }
    for name, grid in grids.items():
        for lr, loss in grid.items():
            write_run(tmp_path / f"{name}{lr}", name, lr=lr, loss=loss)
    write_run(tmp_path / "beyond", "soap", lr=3, status="diverged", stop=10)
    flags = {
        name: row["on grid edge"] for name, row in index_by_optimizer(results_table(load_comparison(tmp_path))).items()
    }
    assert flags == {"adamw": None, "muon": "lowest lr", "soap": None, "sgd": None}


def test_ragged_grid(tmp_path):
    for lr, decay, loss in [(1, 0.1, 3.0), (2, 0.1, 2.0), (1, 0.2, 2.5), (2, 0.2, 4.0), (3, 0.2, 5.0)]:
        write_run(tmp_path / f"{lr}-{decay}", lr=lr, loss=loss, options={"decay": decay})
    (sweep,) = load_comparison(tmp_path).sweeps
    assert sweep.boundary_sides == {"optimizer.lr": "highest", "optimizer.decay": "lowest"}
    assert {key: s.loss.mean for key, s in compute_profile(sweep, "optimizer.lr").items()} == {
        (1,): 2.5,
        (2,): 2,
        (3,): 5,
    }


def test_warm_up_is_one_swept_key(tmp_path):
    for warmup in (10, 20):
        write_run(tmp_path / str(warmup), "sf_adamw", train={"warmup_steps": warmup})
    comparison = load_comparison(tmp_path)
    assert comparison.sweeps[0].swept_values == {"train.warmup_steps": [10, 20]}
    assert not plot_heat_maps(comparison)


def test_speed(tmp_path):
    write_run(tmp_path / "a", "adamw", loss=2.0)
    write_run(tmp_path / "b", "muon", loss=1.5, seconds_per_step=0.125)  # at 2.0 after 50 steps, between evaluations
    write_run(tmp_path / "c", "sgd", loss=2.5)
    write_run(tmp_path / "d", "soap", loss=0.5)
    rows = index_by_optimizer(build_speed_table(load_comparison(tmp_path)))
    keys = ["steps to target", "speed-up in steps", "seconds to target", "speed-up in time", "optimizer share"]
    assert [rows["muon"][key].value for key in keys] == pytest.approx([50, 2, 6.25, 1.6, 0.25])
    assert [rows["sgd"][key] for key in keys[:4]] == ["not reached", None, "not reached", None]
    assert [(rows["soap"][key].bound, rows["soap"][key].value) for key in keys[:2]] == [("≤ ", 20), ("≥ ", 5)]

    table = build_speed_table(load_comparison(tmp_path), "sgd", 2.25)
    assert index_by_optimizer(table)["adamw"]["steps to target"].value == pytest.approx(75)
    assert "speed-up in steps" not in table.columns
    assert "sgd does not reach" in table.caption


def test_times_stay_with_their_hardware(tmp_path):
    write_run(tmp_path / "a", "adamw", loss=2.0)
    write_run(tmp_path / "b", "muon", loss=1.5, hardware={"threads": 8})
    earlier = [{"until_step": 50, "hardware": CPU | {"name": "Other"}, "code": "c0de"}]
    write_run(tmp_path / "resumed", "soap", loss=1.5, earlier=earlier)
    write_run(tmp_path / "seed0", "sgd", loss=1.5)
    write_run(tmp_path / "seed1", "sgd", loss=1.5, seed=1, hardware={"ranks": 2})
    comparison = load_comparison(tmp_path)
    rows = index_by_optimizer(build_speed_table(comparison))
    assert [name for name, row in rows.items() if row["speed-up in time"]] == ["adamw"]
    assert {name for name, row in rows.items() if row["total seconds"]} == {"adamw", "muon"}
    assert all(row["speed-up in steps"] for row in rows.values())
    assert [plot.name for plot in plot_losses(comparison)][2:] == ["loss-time-1", "loss-time-2"]
    with pytest.raises(UserError, match="different hardware"):
        loss_plot("time", comparison.best, "time/train")


def test_anytime_uses_one_free_setting_and_the_ends_of_tuned_baselines(tmp_path):
    for steps in (100, 200):  # a run and its extension
        write_run(tmp_path / f"free{steps}", "sf_normuon", steps=steps, loss=lambda step: 4 - step / 100)
    write_run(tmp_path / "short-lived", "sf_normuon", steps=100, lr=0.1, loss=1.0)
    for steps, lr, loss in [(50, 1, 3.6), (100, 1, 3.4), (100, 2, 3.2), (200, 1, 1.5), (200, 2, 1.9)]:
        write_run(tmp_path / f"adamw{steps}-{lr}", steps=steps, lr=lr, loss=loss)
    write_run(tmp_path / "undecayed", steps=100, schedule="constant", loss=1.0)
    anytime = find_anytime_series(load_comparisons(tmp_path))
    rows = build_anytime_table(anytime).rows
    assert [row["val loss"].value for row in rows] == pytest.approx([3.5, 3.6, 3.0, 3.2, 2.0, 1.5])
    assert [row["taken from"] for row in rows[::2]] == ["linear interpolation", "evaluation on the way", "end of run"]
    assert {row["seeds"] for row in rows} == {1}
    saved = build_steps_saved_table(anytime).rows
    assert [row["steps saved"].value for row in saved[:2]] == pytest.approx([0.2, 0.2])
    assert saved[2]["steps to match"] == "not in 200"


def test_refresh_map_undoes_the_running_totals(tmp_path):
    directory = write_run(tmp_path / "a", "foam")
    counts = [(10, "left", 1, 1), (10, "right", 1, 1), (20, "left", 2, 1), (30, "left", 3, 2), (30, "right", 2, 1)]
    rows = [{"step": t, "name": "w", "block": 0, "side": s, "checks": c, "refreshes": r} for t, s, c, r in counts]
    records.write_rows(directory / records.FACTORS, rows)
    labels, edges, fractions = compute_refresh_fractions(directory, "a")
    assert (labels, edges.tolist()) == (["w left", "w right"], [0, 10, 20, 30])
    np.testing.assert_array_equal(fractions, [[1, 0, 1], [1, np.nan, 0]])


def test_damaged_runs_are_named_and_hidden_directories_ignored(tmp_path):
    names = ["cut", "garbled", "hollow", "no-summary", "repeated", "text"]
    for name in [*names, "deep/good", ".sweeps/hidden"]:
        write_run(tmp_path / name)
    metrics = (tmp_path / "cut" / records.METRICS).read_text()
    (tmp_path / "cut" / records.METRICS).write_text(metrics[:-20])
    (tmp_path / "repeated" / records.METRICS).write_text(metrics * 2)
    (tmp_path / "text" / records.METRICS).write_text(json.dumps({"step": 100, "val/loss": "low"}) + "\n")
    (tmp_path / "garbled" / records.SUMMARY).write_text("{")
    (tmp_path / "no-summary" / records.SUMMARY).unlink()
    records.write_summary(tmp_path / "hollow", records.read_summary(tmp_path / "hollow") | {"settings": {}})
    (tmp_path / "deep" / "loop").symlink_to(tmp_path)
    runs, damaged = load_runs(tmp_path)
    assert [run.name for run in runs] == ["deep/good"]
    assert [name for name, _ in damaged] == names
