"""Which runs a report puts on one curve of loss against FLOPs, and what it then says."""

import math

import pytest

from runner.report.compare import compare
from runner.report.compute_sections import build_model_size_sections
from runner.report.runs import load_runs
from runner.runs import records
from tests.synthetic_runs import write_run


def write_sized_run(root, optimizer, width, steps, loss, *, seed=0, lr=0.01, has_flops=True, **options):
    """The model has `width`**2 parameters, and a step takes as many FLOPs."""
    name = f"{optimizer}-{width}-{steps}-{seed}-{lr}-{options.get('data')}"
    directory = write_run(root / name, optimizer, steps=steps, loss=loss, seed=seed, lr=lr, **options)
    summary, rows = records.read_summary(directory), records.read_rows(directory / records.METRICS)
    summary["settings"]["model"]["width"] = width
    if has_flops:
        summary["parameter_count"] = width**2
        records.write_rows(directory / records.METRICS, [row | {"flops": row["step"] * width**2} for row in rows])
    records.write_summary(directory, summary)


def build_sections(root, baseline=None):
    runs, damaged = load_runs(root)
    assert not damaged
    return build_model_size_sections(compare(runs)[0], baseline)


def list_points(section):
    return [(row["size"], row["FLOPs"].value) for row in section.tables[-1].rows]


def test_best_settings_give_the_multipliers_and_a_diverged_size_is_named(tmp_path):
    for seed in (0, 1):
        for width in (10, 20, 40):
            loss = 4 - math.log2(width / 10) + seed / 100  # falls by 1 when the FLOPs grow by a factor of 4
            write_sized_run(tmp_path, "adamw", width, 40, loss, seed=seed)
            write_sized_run(tmp_path, "adamw", width, 40, loss + 1, seed=seed, lr=0.1)
            write_sized_run(tmp_path, "muon", width, 40, loss - 0.5, seed=seed)
            divergence = {"status": "diverged", "stop": 20} if width == 40 and seed else {}
            write_sized_run(tmp_path, "soap", width, 40, loss - 0.25, seed=seed, **divergence)
    (section,) = build_sections(tmp_path)
    rows = section.tables[0].rows
    assert [row["multiplier"].value for row in rows[:5]] == pytest.approx([2, 2, 2, 2**0.5, 2**0.5])
    assert [row["loss of"] for row in rows[:3]] == ["Muon", "Muon", "AdamW"]
    assert rows[5]["remark"] == "At model.width=40, SOAP diverged."
    assert [row["verdict"] for row in section.tables[1].rows] == ["cannot tell"] * 2
    assert list_points(section)[:3] == [("model.width=10", 4000), ("model.width=20", 16000), ("model.width=40", 64000)]
    for plot in section.plots:
        plot.save_as([tmp_path / f"{plot.name}.png"])
    assert {path.name for path in tmp_path.glob("*.png")} == {"loss-flops.png", "multipliers.png"}
    assert {row["against"] for row in build_sections(tmp_path, "muon")[0].tables[0].rows} == {"muon"}


def test_several_lengths_of_a_model_give_a_series_for_each_rule(tmp_path):
    for width, steps in [(10, 20), (20, 20), (20, 80), (30, 180)]:
        write_sized_run(tmp_path, "adamw", width, steps, 100 / width / steps)
    assert list(map(list_points, build_sections(tmp_path))) == [
        [("model.width=10", 2000), ("model.width=20", 8000)],
        [("model.width=10", 2000), ("model.width=20", 32000), ("model.width=30", 162000)],
    ]


@pytest.mark.parametrize("options", [{"data": "other"}, {"has_flops": False}])
def test_other_data_and_released_runs_are_not_on_a_curve(tmp_path, options):
    write_sized_run(tmp_path, "adamw", 10, 20, 3)
    write_sized_run(tmp_path, "adamw", 20, 20, 2, **options)
    assert not build_sections(tmp_path)
