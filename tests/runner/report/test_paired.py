"""Paired differences and their verdicts, on simulated losses."""

import csv
import math
import statistics
from itertools import combinations, product

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

from runner.report.build import write_report
from runner.report.compare import compare
from runner.report.figures.sensitivity import plot_heat_maps, plot_sensitivities
from runner.report.paired import Difference, apply_holm_correction, compute_difference
from runner.report.runs import load_runs
from tests.synthetic_runs import write_run


def simulate_verdicts(random, means, seeds=5):
    """A seed moves every optimizer's loss, and each has noise of its own besides."""
    losses = np.add.outer(means, 0.05 * random.normal(size=seeds)) + 0.01 * random.normal(size=(len(means), seeds))
    return [
        each.verdict
        for each in apply_holm_correction(
            [compute_difference(losses, other) for other, losses in combinations(losses, 2)]
        )
    ]


@pytest.mark.slow
def test_equal_optimizers_are_rarely_told_apart_and_a_real_gap_is_detected():
    random = np.random.default_rng(0)
    false = np.mean([set(simulate_verdicts(random, [1.5] * 3)) != {"cannot tell"} for _ in range(1000)])
    assert 0.02 < false <= 0.06
    result = [simulate_verdicts(random, [1.5, 1.5, 1.45]) for _ in range(200)]
    assert np.mean([each[1:] == ["better", "better"] for each in result]) > 0.9
    assert not any("worse" in each[1:] for each in result)


def test_against_students_published_sleep_data():
    first = [0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0]
    second = [1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4]
    result = compute_difference(first, second)
    assert (result.mean, result.ci_half_width, result.p) == pytest.approx((-1.58, 0.879886, 0.002833), rel=1e-3)
    assert result.verdict == "better"


@pytest.mark.parametrize(("loser_gain", "expected"), [(0.0, "worse"), (0.05, "worse"), (0.09, "cannot tell")])
def test_a_tuned_difference_is_tested_beyond_the_losers_gain_and_the_noise(loser_gain, expected):
    winner = np.array([1.50, 1.52, 1.49, 1.51, 1.50])
    gaps = np.array([0.10, 0.11, 0.09, 0.10, 0.12])
    margin = loser_gain + statistics.stdev(gaps)
    tested = compute_difference(winner + gaps, winner, (loser_gain, 5.0))
    assert (tested.margin, tested.p) == pytest.approx((margin, stats.ttest_1samp(gaps, margin).pvalue))
    assert tested.verdict == expected and compute_difference(winner, winner + gaps, (5.0, loser_gain)).p == tested.p


def test_holms_correction():
    raw = [Difference(1, 1, p, 1, 5) for p in (0.04, 0.005, 0.03, 0.01)]
    assert [each.p for each in apply_holm_correction(raw)] == pytest.approx([0.06, 0.02, 0.06, 0.03])


def test_the_seeds_needed_are_those_of_a_table_of_power():
    assert [Difference(1, 1, 0.5, effect, 3).estimate_required_seeds() for effect in (0.5, 1.0, 0.01)] == [34, 10, None]


def test_identical_losses_have_a_p_of_one():
    result = compute_difference([1.5, 1.6, 1.4], [1.5, 1.6, 1.4])
    assert (result.mean, result.ci_half_width, result.p, result.verdict) == (0, 0, 1, "cannot tell")


def test_a_diverged_seed_counts_against_its_optimizer():
    other = [1.50, 1.52, 1.49, 1.51, 1.50]
    assert compute_difference([math.inf] * 5, other).verdict == "worse"
    assert compute_difference(other, [math.inf] * 5).verdict == "better"
    assert compute_difference([math.inf] * 5, [math.inf] * 5).verdict == "cannot tell"
    assert math.isnan(compute_difference([math.inf, 1, 1], [2, math.inf, 2]).mean)
    lucky = compute_difference([math.inf] + [0.1] * 49, other * 10)  # far ahead on all the rest
    assert (lucky.mean, lucky.seed_count, lucky.verdict) == (math.inf, 50, "cannot tell")


@pytest.mark.parametrize("remaining_gains", [(None, None), (0.01, 0.01)])
@pytest.mark.parametrize(
    ("losses", "expected"),
    [
        ([math.inf, 1.61, 1.60, 1.60, 1.61], "worse"),
        ([math.inf, math.inf, math.inf, 1.60, 1.61], "worse"),
        ([math.inf, math.inf, math.inf, math.inf, 1.49], "worse"),
        ([math.inf, 1.51, 1.50, 1.50, 1.51], "cannot tell"),
        ([math.inf, 1.53], "cannot tell"),
    ],
)
def test_divergence_does_not_hide_a_gap_and_one_diverged_seed_makes_none(losses, expected, remaining_gains):
    other = [1.50, 1.52, 1.49, 1.51, 1.50][: len(losses)]
    assert compute_difference(losses, other, remaining_gains).verdict == expected


def test_the_report_pairs_a_grids_seeds_bolds_ties_and_shows_runs_that_are_still_going(tmp_path):
    losses = {"soap": [1.0, 2.0, 3.0], "foam": [1.1, 1.95, 3.0], "adamw": [1.50, 2.51, 3.49]}
    for name, by_seed in losses.items():
        for seed, loss in enumerate(by_seed):
            write_run(tmp_path / f"{name}{seed}", name, seed=seed, loss=loss)
    write_run(tmp_path / "going", "sgd", loss=2.0, status="running", stop=40)
    directory = write_report(tmp_path, max_figures=0)[0].parent
    rows = list(csv.DictReader((directory / "100steps-differences.csv").read_text().splitlines()))
    assert [(row["optimizer"], row["against"], row["verdict"]) for row in rows] == [
        ("foam", "soap", "cannot tell"),
        ("adamw", "soap", "worse"),
        ("adamw", "foam", "worse"),
    ]
    assert float(rows[1]["difference"]) == pytest.approx(0.5)
    assert "also chose the settings" in (directory / "100steps-differences.md").read_text()
    bold = [
        line.split(" &")[0]
        for line in (directory / "100steps-results.tex").read_text().splitlines()
        if "textbf" in line
    ]
    assert bold == ["SOAP", "FOAM"]
    assert "going,sgd,running,40,100,2.6" in (directory / "unfinished1-progress.csv").read_text()


@pytest.mark.parametrize("random", [False, True])
def test_a_random_search_is_drawn_as_a_scatter_and_a_grid_as_a_heat_map(tmp_path, random):
    for index, (lr, decay) in enumerate(product([0.001, 0.01, 0.1], [0.1, 0.2])):
        jitter = 1 + random * index / 7
        write_run(tmp_path / str(index), lr=lr * jitter, options={"weight_decay": decay * jitter}, loss=2 + index)
    (comparison,), _ = compare(load_runs(tmp_path)[0])
    axes, (plot,) = Figure().add_subplot(), plot_heat_maps(comparison)
    plot_sensitivities(comparison)[0].draw(axes)
    assert plot.name == ("scatter-adamw" if random else "heat-adamw")
    assert (axes.lines[0].get_linestyle() == "None") == random
    plot.draw(axes := Figure().add_subplot())
    assert sorted(axes.collections[0].get_array().flatten()) == [2, 3, 4, 5, 6, 7]
