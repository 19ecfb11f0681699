"""How many times an optimizer's FLOPs a baseline needs for the same loss, and whether that changes with size."""

__lazy_modules__ = ["scipy.interpolate"]  # slow to import, and most reports have one size

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from statistics import fmean

import numpy as np
from scipy.interpolate import PchipInterpolator
from scipy.special import stdtrit

from runner.report.paired import BETTER, UNSURE, WORSE, Difference, apply_holm_correction, compute_difference
from runner.report.stats import Curve, find_crossing

GROWS, SHRINKS = "grows", "shrinks"
MIN_TREND_SIZES = 3  # two sizes show no curvature, so they give no estimate of the interpolation error
GRID_POINTS_PER_SEGMENT = 64


@dataclass(frozen=True, eq=False)
class ScalePoint:
    """One optimizer's final losses at one size."""

    size: str  # such as "model.width=64"
    flops: float
    losses: dict[int, float]  # by seed; infinite if the run diverged
    remaining_gain: float = 0.0  # an estimate of how much lower further tuning could bring the loss

    @cached_property
    def mean_loss(self) -> float:
        return fmean(self.losses.values())


@dataclass(frozen=True, eq=False)
class ScalingCurve:
    optimizer: str
    points: list[ScalePoint]  # in strictly ascending order of FLOPs

    @cached_property
    def finite_points(self) -> list[ScalePoint]:
        return [point for point in self.points if math.isfinite(point.mean_loss)]

    @cached_property
    def dominated_points(self) -> list[ScalePoint]:
        """Those that diverged, or whose mean loss a point with fewer FLOPs has reached already."""
        losses = [point.mean_loss for point in self.points]
        return [point for index, point in enumerate(self.points) if losses[index] >= min([math.inf, *losses[:index]])]


@dataclass(frozen=True, eq=False)
class Multiplier:
    """The baseline's FLOPs over the subject's, at the loss that one of the two has at `size`."""

    size: str
    loss: float
    is_baseline_loss: bool
    baseline_flops: float
    value: float
    interval: tuple[float, float] | None  # 95%; an end outside the measured range is 0 or infinite. None for one seed
    # The rest is in units of the natural logarithm of `value`.
    log_values: np.ndarray  # for each seed, linearised around the mean
    interpolation_error: float
    tuning_rise: float  # if the subject gained its `remaining_gain`
    tuning_fall: float  # if the baseline did

    @property
    def is_bounded(self) -> bool:
        return self.interval is not None and self.interval[0] > 0 and math.isfinite(self.interval[1])


@dataclass(frozen=True)
class Trend:
    """A test of the multiplier at the highest loss, `first`, against that at the lowest, `last`."""

    first: Multiplier
    last: Multiplier
    difference: Difference  # in the logarithm: `first` less `last`


@dataclass(frozen=True)
class ScalingComparison:
    subject: ScalingCurve
    baseline: ScalingCurve
    seeds: list[int]  # that both curves have at every size
    multipliers: dict[str, Multiplier]  # by size; a size lacks one if that would need extrapolation
    trend: Trend | None = None

    @property
    def verdict(self) -> str:
        """Whether the subject's multiplier grows or shrinks with size."""
        verdict = self.trend.difference.verdict if self.trend else UNSURE
        return {BETTER: GROWS, WORSE: SHRINKS}.get(verdict, UNSURE)


def compare_scaling(subjects: Sequence[ScalingCurve], baseline: ScalingCurve) -> list[ScalingComparison]:
    """The subjects' trends are one family of tests, for Holm's correction."""
    comparisons = [_compare_curves(subject, baseline) for subject in subjects]
    trends = {index: trend for index, comparison in enumerate(comparisons) if (trend := _test_trend(comparison))}
    corrected = apply_holm_correction([trend.difference for trend in trends.values()])
    for (index, trend), difference in zip(trends.items(), corrected, strict=True):
        comparisons[index] = replace(comparisons[index], trend=replace(trend, difference=difference))
    return comparisons


def interpolate_losses(flops: Sequence[float], losses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a grid over the logarithm of two or more `flops`, and each row of `losses` on that grid.

    Loss is convex in log FLOPs, so straight lines would overstate the FLOPs that it needs. The monotone cubic follows
    the curvature, and stays between the losses of the two neighbouring sizes.
    """
    log_flops = np.log(flops)
    grid = np.unique([np.linspace(*segment, GRID_POINTS_PER_SEGMENT) for segment in pairwise(log_flops)])
    return grid, PchipInterpolator(log_flops, losses, axis=-1)(grid)


def _compare_curves(subject: ScalingCurve, baseline: ScalingCurve) -> ScalingComparison:
    seeds = sorted(set.intersection(*(set(point.losses) for point in [*subject.points, *baseline.points])))
    candidates = [
        *_estimate_multipliers(subject, baseline, seeds, is_baseline_loss=False),
        *_estimate_multipliers(baseline, subject, seeds, is_baseline_loss=True),
    ]
    multipliers = {}
    for point in subject.points:
        # At the largest size the better optimizer's loss is outside the other's range, and the reverse at the smallest.
        same_size = [multiplier for multiplier in candidates if multiplier.size == point.size]
        if same_size and point not in subject.dominated_points:
            multipliers[point.size] = min(same_size, key=lambda each: (not each.is_bounded, each.is_baseline_loss))
    return ScalingComparison(subject, baseline, seeds, multipliers)


def _estimate_multipliers(
    anchors: ScalingCurve, curve: ScalingCurve, seeds: list[int], is_baseline_loss: bool
) -> Iterator[Multiplier]:
    """Yield one for each point of `anchors` whose loss `curve` first reaches within its measured range.

    The interval inverts a paired t-test, as Fieller's does: it runs from the FLOPs at which `curve` is no longer
    significantly above that loss to those at which it is significantly below it.
    """
    if len(points := curve.finite_points) < 2:
        return
    flops, knots = [point.flops for point in points], _select_losses(points, seeds)
    grid, losses = interpolate_losses(flops, knots)
    mean, sign = losses.mean(0), -1 if is_baseline_loss else 1
    curve_gain = max(point.remaining_gain for point in points)
    for anchor in (point for point in anchors.points if point not in anchors.dominated_points):
        targets, origin = _select_losses([anchor], seeds), math.log(anchor.flops)
        target, gaps = float(targets.mean()), losses - targets
        if math.isinf(log_flops := _find_log_flops(grid, mean, target)):
            continue
        error = abs(_find_log_flops(np.log(flops), knots.mean(0), target) - log_flops)
        interval = None
        if len(seeds) > 1:
            half_width = stdtrit(len(seeds) - 1, 0.975) * gaps.std(0, ddof=1) / math.sqrt(len(seeds))
            ends = [_find_log_flops(grid, mean + side * half_width, target) + side * error for side in (-1, 1)]
            low, high = sorted(math.exp(sign * (end - origin)) for end in ends)
            interval = low, high
        index = max(1, int(np.searchsorted(grid, log_flops)))
        slope = min(mean[index] - mean[index - 1], -np.finfo(float).eps) / (grid[index] - grid[index - 1])
        residuals = np.array([np.interp(log_flops, grid, seed_gaps) for seed_gaps in gaps])
        anchor_shift, curve_shift = (
            abs(_find_log_flops(grid, mean, target + change) - log_flops)
            for change in (-anchor.remaining_gain, curve_gain)
        )
        yield Multiplier(
            size=anchor.size,
            loss=target,
            is_baseline_loss=is_baseline_loss,
            baseline_flops=anchor.flops if is_baseline_loss else math.exp(log_flops),
            value=math.exp(sign * (log_flops - origin)),
            interval=interval,
            log_values=sign * (log_flops - residuals / slope - origin),
            interpolation_error=error,
            tuning_rise=curve_shift if is_baseline_loss else anchor_shift,
            tuning_fall=anchor_shift if is_baseline_loss else curve_shift,
        )


def _select_losses(points: Sequence[ScalePoint], seeds: list[int]) -> np.ndarray:
    """Return an array of shape (seeds, points). Without two `seeds`, its one row has the means."""
    if len(seeds) < 2:
        return np.array([[point.mean_loss for point in points]])
    return np.array([[point.losses[seed] for point in points] for seed in seeds])


def _find_log_flops(log_flops: np.ndarray, losses: np.ndarray, target: float) -> float:
    """Where `losses` first fall to `target`: -inf if that is before the measured range, and inf if it is beyond it."""
    if (crossing := find_crossing(Curve(log_flops, losses, None), target)) is None:
        return math.inf
    return -math.inf if crossing.is_upper_bound and not math.isclose(losses[0], target) else crossing.x


def _test_trend(comparison: ScalingComparison) -> Trend | None:
    """None if a size is dominated, since a trend over the other sizes would hide that failure."""
    curves = comparison.subject, comparison.baseline
    bounded = sorted((each for each in comparison.multipliers.values() if each.is_bounded), key=lambda each: -each.loss)
    if len(bounded) < 2 or any(curve.dominated_points or len(curve.points) < MIN_TREND_SIZES for curve in curves):
        return None
    first, last = bounded[0], bounded[-1]
    error = first.interpolation_error + last.interpolation_error
    shrink_margin = error + first.tuning_fall + last.tuning_rise
    growth_margin = error + first.tuning_rise + last.tuning_fall
    samples = first.log_values.tolist(), last.log_values.tolist()
    return Trend(first, last, compute_difference(*samples, (shrink_margin, growth_margin)))
