"""Compute multipliers against known scaling laws. With -s, the simulation prints its rates."""

import math
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runner.report.compute_multipliers import GROWS, SHRINKS, ScalePoint, ScalingCurve, compare_scaling
from runner.report.compute_sections import format_trend_sentence
from runner.report.paired import UNSURE

MIN_FLOPS, IRREDUCIBLE_LOSS, EXPONENT = 1e10, 1.3, 0.2
REPEAT_COUNT = 200


def compute_baseline_loss(flops):
    return IRREDUCIBLE_LOSS + (flops / MIN_FLOPS) ** -EXPONENT


def compute_true_multiplier(loss, multiplier, growth):
    """The subject at C FLOPs has the baseline's loss at `multiplier` * (C / MIN_FLOPS)**`growth` * C."""
    baseline_flops = (loss - IRREDUCIBLE_LOSS) ** (-1 / EXPONENT)
    return baseline_flops / (baseline_flops / multiplier) ** (1 / (1 + growth))


def simulate_curves(multiplier, growth=0.0, *, ratio=4, size_count=4, noise=0.0, seed_count=5, generator=None):
    """A seed shifts all its losses, and each size's, alike for both optimizers. `noise` is each run's own."""
    generator = generator or np.random.default_rng(0)
    flops = MIN_FLOPS * ratio ** np.arange(size_count, dtype=float)
    shared = noise * (generator.normal(size=(seed_count, 1)) + generator.normal(size=(seed_count, size_count)))
    curves = []
    for name, factors in [("mine", multiplier * (flops / MIN_FLOPS) ** growth), ("adamw", 1)]:
        losses = compute_baseline_loss(flops * factors) + shared + noise * generator.normal(size=shared.shape)
        points = [ScalePoint(f"size={i}", flops[i], dict(enumerate(losses[:, i]))) for i in range(size_count)]
        curves.append(ScalingCurve(name, points))
    return curves


def build_curve(name, losses, remaining_gain=0.0):
    """Each size has ten times the FLOPs of the previous one, and two seeds that differ slightly."""
    points = [
        ScalePoint(
            f"size={index}", 10.0**index, {1: loss - 1e-4 * len(name), 2: loss + 1e-4 * len(name)}, remaining_gain
        )
        for index, loss in enumerate(losses)
    ]
    return ScalingCurve(name, points)


def compare_pair(subject, baseline):
    (comparison,) = compare_scaling([subject], baseline)
    return comparison


def get_values(comparison):
    return {size: multiplier.value for size, multiplier in comparison.multipliers.items()}


def test_multipliers_on_straight_lines_match_values_worked_by_hand():
    comparison = compare_pair(build_curve("mine", [3.75, 2.5, 1.25]), build_curve("adamw", [4, 3, 2]))
    # AdamW never reaches 1.25, so the last size is taken at its loss of 2, which the subject has at 10**1.4 FLOPs.
    assert get_values(comparison) == pytest.approx({"size=0": 10**0.25, "size=1": 10**0.5, "size=2": 10**0.6})
    assert [each.is_baseline_loss for each in comparison.multipliers.values()] == [False, False, True]
    assert format_trend_sentence(comparison).startswith(
        "mine's lead over AdamW grows with size (mine's compute multiplier is 1.78 at size=0 and 3.98 at size=2; p ="
    )
    reverse = compare_pair(comparison.baseline, comparison.subject)
    assert reverse.verdict == SHRINKS and format_trend_sentence(reverse).startswith("mine's lead over AdamW grows")


@given(st.floats(0.1, 10), st.floats(-0.1, 0.2), st.sampled_from([4, 16]), st.integers(3, 5))
def test_without_noise_the_interval_holds_the_true_multiplier(multiplier, growth, ratio, size_count):
    subject, baseline = simulate_curves(multiplier, growth, ratio=ratio, size_count=size_count)
    for estimate in compare_pair(subject, baseline).multipliers.values():
        expected = compute_true_multiplier(estimate.loss, multiplier, growth)
        assert estimate.value == pytest.approx(expected, rel=0.1)
        assert estimate.interval[0] / 1.001 <= expected <= estimate.interval[1] * 1.001


@given(*[st.lists(st.sampled_from([1, 1.5, 2, 2.5, 3, math.inf]), min_size=4, max_size=4)] * 2)
def test_any_curves_are_never_extrapolated(losses, baseline_losses):
    comparison = compare_pair(build_curve("mine", losses), build_curve("adamw", baseline_losses))
    for multiplier in comparison.multipliers.values():
        for curve, flops in [
            (comparison.baseline, multiplier.baseline_flops),
            (comparison.subject, multiplier.baseline_flops / multiplier.value),
        ]:
            assert curve.finite_points[0].flops / 1.000001 <= flops <= curve.finite_points[-1].flops * 1.000001
        assert multiplier.interval[0] / 1.000001 <= multiplier.value <= multiplier.interval[1] * 1.000001


@pytest.mark.parametrize(
    ("losses", "baseline_losses", "sizes", "reason"),
    [
        ([1.5, 1.2, 1.0], [4, 3, 2], [], "Fewer than two sizes have a multiplier"),
        ([3.75, 2.5, 1.25, math.inf], [4, 3, 2, 1], [0, 1, 2], "At size=3, mine diverged."),
        ([3.75, 2.5, 1.25, 2.0], [4, 3, 2, 1], [0, 1, 2], "At size=3, mine is no better than at a smaller size."),
        # The baseline's loss of 3.5 would give a multiplier of 600 that no user of the baseline has to pay.
        ([3.75, 2.5, 1.25, 1], [4, 3, 2, 3.5], [0, 1, 2], "At size=3, AdamW is no better than at a smaller size."),
        ([3.75, 2.5], [4, 3], [0, 1], "That needs 3 or more sizes."),
    ],
)
def test_curves_that_support_no_trend_say_why(losses, baseline_losses, sizes, reason):
    comparison = compare_pair(build_curve("mine", losses), build_curve("adamw", baseline_losses))
    assert list(comparison.multipliers) == [f"size={size}" for size in sizes]
    assert comparison.verdict == UNSURE and reason in format_trend_sentence(comparison)


def test_one_seed_gives_multipliers_with_no_interval_and_no_verdict():
    comparison = compare_pair(*simulate_curves(2, 0.2, seed_count=1))
    assert [each.interval for each in comparison.multipliers.values()] == [None] * 4
    assert comparison.verdict == UNSURE and "two or more seeds" in format_trend_sentence(comparison)


def test_a_trend_that_more_tuning_could_explain_gets_no_verdict():
    """A constant excess loss is worth more FLOPs where the curve is flatter."""
    losses = [compute_baseline_loss(MIN_FLOPS * 10**index) for index in range(6)]
    subject, excess_losses = build_curve("mine", losses), [loss + 0.1 for loss in losses]
    assert compare_pair(subject, build_curve("adamw", excess_losses)).verdict == GROWS
    assert compare_pair(subject, build_curve("adamw", excess_losses, remaining_gain=0.1)).verdict == UNSURE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("multiplier", "growth", "ratio", "noise", "seed_count"),
    [
        (1, 0, 4, 0.01, 5),
        (2, 0, 4, 0.01, 5),
        (2, 0, 4, 0.01, 2),
        (2, 0, 16, 0.003, 5),
        (1.5, 0.15, 4, 0.01, 5),
        (3, -0.15, 4, 0.01, 5),
    ],
)
def test_coverage_and_false_verdicts(multiplier, growth, ratio, noise, seed_count):
    generator, covered, verdicts = np.random.default_rng(0), [], Counter()
    exact_curves = simulate_curves(multiplier, growth, ratio=ratio)
    exact_losses = [{point.size: point.mean_loss for point in curve.points} for curve in exact_curves]
    for _ in range(REPEAT_COUNT):
        options = {"ratio": ratio, "noise": noise, "seed_count": seed_count, "generator": generator}
        comparison = compare_pair(*simulate_curves(multiplier, growth, **options))
        verdicts[comparison.verdict] += 1 / REPEAT_COUNT
        for size, estimate in comparison.multipliers.items():
            expected = compute_true_multiplier(exact_losses[estimate.is_baseline_loss][size], multiplier, growth)
            covered.append(estimate.interval[0] <= expected <= estimate.interval[1])
    print(f"\ncoverage {np.mean(covered):.1%}, grows {verdicts[GROWS]:.1%}, shrinks {verdicts[SHRINKS]:.1%}")
    assert np.mean(covered) > 0.93 and len(covered) > 3.9 * REPEAT_COUNT
    if growth:
        correct, wrong = (GROWS, SHRINKS) if growth > 0 else (SHRINKS, GROWS)
        assert verdicts[correct] > 0.4 and not verdicts[wrong]
    else:
        assert verdicts[UNSURE] > 0.95
