"""The search, on synthetic losses."""

import math
from functools import partial
from itertools import product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.tuning.search import (
    DEFAULT_MAX_TRIALS,
    MAX_BRACKETING_TRIALS,
    SearchDimension,
    bracket_learning_rate,
    find_best_point,
    run_search,
    summarize_search,
)
from runner.tuning.search_space import build_search_space, compose_values
from runner.tuning.trials import tune_space


def make_dimension(key, size):
    return SearchDimension([{key: index} for index in range(size)], size // 2)


def test_the_search_finds_a_quadratics_minimum_and_stops():
    space = [make_dimension("a", 17), make_dimension("b", 17)]
    scores = run_search(space, lambda point: 1 + (point[0] - 10) ** 2 + (point[1] - 7) ** 2, DEFAULT_MAX_TRIALS)
    result = summarize_search(space, scores)
    assert result.chosen == {"a": 10, "b": 7} and result.converged and not result.boundary_keys and len(scores) <= 11


@given(learning_rate_index=st.integers(5, 11), momentum_index=st.integers(5, 11))
def test_the_search_follows_a_diagonal_valley(learning_rate_index, momentum_index):
    """No step along one axis improves on a point of the valley's floor."""

    def compute_loss(point):
        learning_rate, momentum = point[0] - learning_rate_index, point[1] - momentum_index
        return 2 + 0.1 * (learning_rate + momentum) ** 2 + 0.005 * momentum**2

    space = [make_dimension("lr", 31), make_dimension("momentum", 17)]
    scores = run_search(space, compute_loss, DEFAULT_MAX_TRIALS)
    assert find_best_point(scores) == (learning_rate_index, momentum_index)


def test_the_search_passes_a_small_increase_and_ignores_a_key_without_effect():
    space = [make_dimension("a", 17), make_dimension("b", 61)]
    losses = {8: 2.0, 9: 2.01, 10: 1.9}
    scores = run_search(space, lambda point: losses.get(point[0], 3) + 1e-6 * point[1], DEFAULT_MAX_TRIALS)
    assert find_best_point(scores)[0] == 10 and summarize_search(space, scores).converged and len(scores) == 11


@given(st.lists(st.integers(1, 9), min_size=1, max_size=3), st.integers(1, 40), st.integers(0, 99))
def test_the_search_repeats_no_trial_extends_a_capped_one_and_stops_only_at_the_cap_or_an_optimum(sizes, cap, seed):
    def compute_loss(point):
        requested.append(point)
        return np.random.default_rng([seed, *point]).choice([1, 2, 3, math.inf])

    space, requested = [make_dimension(key, size) for key, size in zip(["lr", "b", "c"], sizes, strict=False)], []
    scores = run_search(space, compute_loss, cap)
    assert requested == list(scores) and len(scores) <= cap
    assert list(run_search(space, compute_loss, cap + 1))[: len(scores)] == list(scores)
    best = find_best_point(scores)
    for point in product(*map(range, sizes)) if len(scores) < cap else ():
        offsets = np.subtract(point, best)
        is_diagonal = abs(offsets[0]) == 1 and np.abs(offsets).sum() == 2 and offsets.sum() == 0
        assert point in scores or not (np.abs(offsets).sum() == 1 or is_diagonal)


@given(offset=st.integers(-24, 24), divergence_offset=st.integers(1, 6))
def test_bracketing_finds_a_learning_rate_that_is_millions_of_times_off(offset, divergence_offset):
    def compute_loss(index):
        return math.inf if index >= best + divergence_offset else math.tanh(abs(index - best) / 9)

    best = 30 + offset
    scores = bracket_learning_rate(make_dimension("lr", 61), compute_loss)
    assert min(scores, key=scores.get) == best and len(scores) <= MAX_BRACKETING_TRIALS


@pytest.mark.parametrize("compute_loss", [lambda index: math.inf, lambda index: 1.0, lambda index: -index])
def test_bracketing_is_bounded_where_there_is_no_best_learning_rate(compute_loss):
    assert 4 <= len(bracket_learning_rate(make_dimension("lr", 61), compute_loss)) <= MAX_BRACKETING_TRIALS


def test_bracketing_leaves_a_plateau():
    scores = bracket_learning_rate(make_dimension("lr", 61), lambda index: min(6, abs(index - 43)))
    assert min(scores, key=scores.get) == 43


@given(power=st.integers(-12, 12))
def test_a_learning_rates_units_do_not_change_the_trials(power):
    def compute_loss(unit, values):
        return math.log2(values["lr"] / unit / 0.005) ** 2 + math.log2(values["weight_decay"] / 0.3) ** 2

    space = build_search_space({"lr": 1e-3, "weight_decay": 0.1}, {}, ())
    results = [tune_space(space, partial(compute_loss, unit), 8, bracket=True) for unit in (1, 2**power)]
    original, scaled = ([trial.loss for trial in result.trials] for result in results)
    assert scaled == pytest.approx(original) and len(original) == 8


def test_each_search_runs_until_it_converges_or_reaches_the_cap():
    def compute_loss(best_learning_rate, values):
        return 1 + abs(math.log2(values["lr"] / best_learning_rate))

    space = build_search_space({"lr": 0.004}, {}, ())
    results = [tune_space(space, partial(compute_loss, best), 8, bracket=False) for best in (0.004, 0.064, 4.096)]
    assert [(result.chosen["lr"], len(result.trials), result.converged) for result in results] == [
        (0.004, 3, True),
        (0.064, 7, True),
        (0.512, 8, False),
    ]
    assert results[2].boundary_keys == ["lr"] and results[2].remaining_gain >= 3


def test_a_search_converges_on_a_starting_beta_near_one():
    space = build_search_space({"beta3": 0.999}, {}, ())
    scores = run_search(space, lambda point: 2 + (point[0] - space[0].start_index) ** 2, DEFAULT_MAX_TRIALS)
    assert summarize_search(space, scores).converged and len(scores) == 3


def test_a_key_that_no_trial_varied_is_not_searched_and_lies_on_no_edge():
    space = [make_dimension("lr", 17), make_dimension("momentum", 17)]
    result = summarize_search(space, run_search(space, lambda point: 2 + abs(point[0] - 8), 3))
    assert (result.unsearched_keys, result.boundary_keys, result.converged) == (["momentum"], [], False)


@given(offset=st.floats(-0.4, 0.4), other_offset=st.floats(-0.4, 0.4))
def test_the_remaining_gain_of_a_converged_search_is_what_lies_between_its_grid_values(offset, other_offset):
    def compute_loss(point):
        return 2 + 0.1 * (point[0] - 9 - offset) ** 2 + 0.02 * (point[1] - 8 - other_offset) ** 2

    space = [make_dimension("a", 17), make_dimension("b", 17)]
    scores = run_search(space, compute_loss, DEFAULT_MAX_TRIALS)
    assert summarize_search(space, scores).remaining_gain == pytest.approx(min(scores.values()) - 2, abs=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("adamw", ["lr", "betas.0", "weight_decay"]),
        ("ademamix", ["lr", "betas.0", "weight_decay", "beta3"]),
        ("sf_normuon", ["lr", "momentum", "weight_decay"]),
        ("foam", ["lr", "betas.0", "eps max_eps", "weight_decay"]),
        ("shampoo", ["lr", "betas.0", "eps", "weight_decay"]),
        ("sgd", ["lr", "momentum", "weight_decay"]),
    ],
)
def test_what_is_searched_follows_from_the_keys_and_starts_from_the_optimizers_defaults(name, keys):
    space = build_search_space(compose_values([f"optimizer={name}", "tuned=none"], None), {}, ())
    assert [" ".join(each.grid_values[0]) for each in space] == keys
    defaults = compose_values([f"optimizer={name}", "model=gpt_small"], None)
    assert all(defaults[key] == value for each in space for key, value in each.grid_values[each.start_index].items())
    assert all(0 <= values[space[1].key] < 1 for values in space[1].grid_values)


def test_keys_can_be_added_and_removed_and_no_decay_is_no_edge():
    values = {"lr": 0.1, "betas.0": 0.9, "weight_decay": 0.0, "check_every": 3}
    decay, interval = build_search_space(values, {"check_every": 2, "tau": 2}, ["lr", "betas"])
    assert [each["weight_decay"] for each in decay.grid_values[:3]] == [0, 0.01, 0.04]
    assert [each["check_every"] for each in interval.grid_values[:5]] == [1, 2, 3, 6, 12]
    assert summarize_search([decay], {(0,): 1, (1,): 2}).boundary_keys == []
    assert summarize_search([decay], {(0,): 2, (1,): 1}).boundary_keys == ["weight_decay"]
