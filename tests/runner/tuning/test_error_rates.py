"""How often tuning and testing together give a wrong verdict, on simulated losses. `pytest -s` prints the rates."""

import math
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from runner.report.verdicts import run_all_paired_tests
from runner.tuning.search import DEFAULT_MAX_TRIALS
from runner.tuning.search_space import build_search_space
from runner.tuning.trials import tune_space

pytestmark = pytest.mark.slow

START = {"lr": 0.01, "momentum": 0.95, "weight_decay": 0.05}
SPACE = build_search_space(START, {}, ())
COMPARISON_COUNT = 300


@dataclass
class Surface:
    """A loss over the three keys, with the curvatures and the coupling of NorMuon's trials in results/rivals."""

    min_loss: float
    optimum: np.ndarray  # in grid steps from START; it lies between grid values

    def compute_loss(self, values):
        steps = [
            math.log2(values["lr"] / START["lr"]),
            math.log2((1 - START["momentum"]) / (1 - values["momentum"])),
            math.log(values["weight_decay"] / START["weight_decay"], 4),
        ]
        learning_rate, momentum, decay = steps - self.optimum
        decay = 4**decay - 1 if decay < 0 else decay  # too little decay costs no more than none
        return self.min_loss + 0.03 * (learning_rate + 0.5 * (momentum + decay)) ** 2 + 0.012 * (momentum**2 + decay**2)


def simulate_comparisons(gaps, far_start_count, noise, max_trials=DEFAULT_MAX_TRIALS):
    """The verdicts of each comparison. The last `far_start_count` entries start 2 to 3 grid steps from their best."""
    random, verdicts, run_counts = np.random.default_rng(0), [], []

    def run_trial(surface, values):
        return surface.compute_loss(values) + noise * random.normal()

    for _ in range(COMPARISON_COUNT):
        surfaces = []
        for index, gap in enumerate(gaps):
            optimum = random.uniform([-3, -0.5, -0.5], [3, 0.5, 0.5])
            if index >= len(gaps) - far_start_count:
                optimum[random.choice([1, 2])] = random.choice([-1, 1]) * random.uniform(2, 3)
            surfaces.append(Surface(1.7 + gap, optimum))
        searches = [tune_space(SPACE, partial(run_trial, surface), max_trials, bracket=True) for surface in surfaces]
        seed_effects, arms = 0.01 * random.normal(size=5), []
        for surface, search in zip(surfaces, searches, strict=True):
            losses = [run_trial(surface, search.chosen) + effect for effect in seed_effects]
            arms.append(SimpleNamespace(group=SimpleNamespace(losses=losses), arm=SimpleNamespace(search=search)))
            run_counts.append(len({str(trial.values) for trial in search.trials + search.bracketing_trials}))
        verdicts.append([verdict.label for verdict in run_all_paired_tests([arms])])
    verdicts = np.array(verdicts)
    print(f"{np.mean(run_counts):.0f} runs an entry, a verdict in {(verdicts != 'cannot tell').any(axis=1).mean():.1%}")
    return verdicts


@pytest.mark.parametrize("noise", [0.003, 0.01])
@pytest.mark.parametrize(("entry_count", "far_start_count"), [(2, 1), (6, 0), (6, 3)])
def test_equal_optimizers_are_rarely_told_apart(entry_count, far_start_count, noise):
    verdicts = simulate_comparisons([0] * entry_count, far_start_count, noise)
    assert (verdicts != "cannot tell").any(axis=1).mean() <= 0.05


@pytest.mark.parametrize("max_trials", [1, 4, 10])
def test_a_search_that_the_cap_cuts_short_gives_no_more_false_verdicts(max_trials):
    assert (simulate_comparisons([0, 0], 1, 0.003, max_trials) != "cannot tell").mean() <= 0.05


@pytest.mark.parametrize("far_start_count", [0, 1])
@pytest.mark.parametrize(("gap", "expected"), [(0.05, "worse"), (-0.05, "better")])
def test_a_real_gap_is_detected(gap, expected, far_start_count):
    verdicts = simulate_comparisons([0, gap], far_start_count, 0.01)
    assert (verdicts == expected).mean() >= 2 / 3 and set(verdicts.flat) <= {expected, "cannot tell"}
