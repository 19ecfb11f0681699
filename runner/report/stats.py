"""Means over seeds, their ranges and Student-t intervals, and where a mean curve reaches a target loss."""

import functools
import math
import statistics
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import stdtrit  # the t distribution's quantiles; scipy.stats is much slower to import

from runner.report.runs import LOSS, Run

INTERVALS = "Student-t 95% intervals of the mean over seeds; one seed has none."
# Figures show the seeds themselves: with two or three, a t interval is so wide that it hides the curves.
RANGES = "the range over seeds, from the lowest to the highest."


class Estimate(NamedTuple):
    mean: float
    ci_half_width: float | None  # of the 95% interval
    low: float
    high: float


class Curve(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    span: tuple[np.ndarray, np.ndarray] | None  # the lowest and the highest seed


class Crossing(NamedTuple):
    x: float
    is_upper_bound: bool  # the first evaluation had reached the target already


def estimate_mean(values: Iterable[float]) -> Estimate:
    sample = list(values)
    count, half_width = len(sample), None
    if count > 1:
        half_width = float(stdtrit(count - 1, 0.975)) * statistics.stdev(sample) / math.sqrt(count)
    return Estimate(statistics.fmean(sample), half_width, min(sample), max(sample))


def compute_mean_curve(runs: Sequence[Run], metric: str = LOSS, against: str = "step") -> Curve:
    """The mean over `runs` at the steps that all of them logged, so that no point has fewer seeds than another."""
    steps = functools.reduce(np.intersect1d, [run.get_series(metric)[0] for run in runs])
    x, values = (
        np.stack([run.columns[name][np.isin(run.columns["step"], steps)] for run in runs]) for name in (against, metric)
    )
    return Curve(x.mean(0), values.mean(0), (values.min(0), values.max(0)) if len(runs) > 1 else None)


def find_crossing(curve: Curve, target: float) -> Crossing | None:
    """Where `curve` first falls to `target`, interpolated linearly between its points. None if it never does."""
    indices = np.flatnonzero(curve.mean <= target + 1e-12 * abs(target))  # its own mean may be summed in another order
    if not indices.size:
        return None
    index = indices[0]
    if index == 0:
        return Crossing(float(curve.x[0]), True)
    return Crossing(float(np.interp(target, curve.mean[[index, index - 1]], curve.x[[index, index - 1]])), False)
