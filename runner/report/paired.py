"""Differences between two optimizers, seed by seed, and whether they are more than chance."""

__lazy_modules__ = ["scipy.stats"]  # slow to import, and one seed needs no test

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from scipy.stats import t as student

from runner.report.formats import Number, TableValue
from runner.report.groups import Comparison
from runner.report.stats import estimate_mean

ALPHA, POWER = 0.05, 0.8
MAX_SEEDS = 1000
ROUNDING_ERROR = 1e-12  # as a fraction of the loss
BETTER, WORSE, UNSURE = "better", "worse", "cannot tell"

RemainingGains = tuple[float | None, float | None]


@dataclass(frozen=True)
class Difference:
    """In the loss of one optimizer, less that of another. Below zero is better."""

    mean: float  # infinite if one diverged on more seeds than the other, and NaN if both did on as many
    ci_half_width: float | None  # of the 95% interval's width
    p: float  # from a two-sided t-test of the mean's size less the margin; 1 within the margin
    effect: float  # by how many standard deviations of a seed's difference the mean lies beyond the margin, if it does
    seed_count: int
    test_count: int = 1  # the number of tests that p has been corrected for
    margin: float = 0.0

    @property
    def verdict(self) -> str:
        if self.p >= ALPHA:
            return UNSURE
        return BETTER if self.mean < 0 else WORSE

    def estimate_required_seeds(self) -> int | None:
        """For a gap of this size to get a verdict four times in five. None if that would take over `MAX_SEEDS`."""
        counts = np.arange(self.seed_count + 1, MAX_SEEDS + 1)
        critical_values = student.ppf(1 - ALPHA / 2 / self.test_count, counts - 1)
        enough = counts[self.effect * np.sqrt(counts) >= critical_values + student.ppf(POWER, counts - 1)]
        return int(enough[0]) if len(enough) else None

    def to_cell(self) -> TableValue:
        return "diverged" if not math.isfinite(self.mean) else Number(self.mean, None, self.ci_half_width)


def compute_difference(
    losses: Sequence[float], other_losses: Sequence[float], remaining_gains: RemainingGains = (None, None)
) -> Difference:
    """A paired t-test of two or more losses by seed. The loss of a seed that diverged is infinite.

    Args:
        remaining_gains: what further tuning might gain each; None for one that was not tuned. If the loser
            was, the difference must exceed a margin: its gain, plus the standard deviation of a seed's difference,
            which is the noise that its search chose values under.
    """
    pairs = np.array([losses, other_losses], dtype=float)
    diverged = ~np.isfinite(pairs)
    is_finite_pair, seed_count = ~diverged.any(axis=0), len(losses)
    gaps = np.subtract(*np.where(is_finite_pair, pairs, 0.0))
    signs = np.subtract(*diverged.astype(float))
    largest_loss = float(np.abs(pairs[~diverged]).max(initial=0.0)) or 1.0
    has_variance = is_finite_pair.sum() > 1

    if is_finite_pair.all():
        mean, ci_half_width, *_ = estimate_mean(gaps.tolist())
    else:
        mean, ci_half_width = math.inf * int(signs.sum()), None
    margin = 0.0
    if (loser_gain := remaining_gains[1 if mean < 0 else 0]) is not None:
        noise = float(gaps[is_finite_pair].std(ddof=1)) if has_variance else 0.0
        margin = loser_gain + noise

    # A diverged seed's difference is infinite, so any finite substitute understates it, and the more decisive test
    # counts. A large one inflates the variance where few seeds diverged, and a small one hides that most did.
    substitutes = [largest_loss, np.abs(gaps).max()] if has_variance else [largest_loss]
    tests = [_run_t_test((gaps + signs * size) * np.sign(mean), margin, largest_loss) for size in substitutes]
    p, effect = (1.0, 0.0) if math.isnan(mean) else min(tests)
    return Difference(mean, ci_half_width, p, effect, seed_count, margin=margin)


def _run_t_test(gaps: np.ndarray, margin: float, loss_scale: float) -> tuple[float, float]:
    """Return `Difference.p` and `Difference.effect`, for `gaps` that are signed so that the loser's is positive."""
    mean, deviation = float(gaps.mean()), float(gaps.std(ddof=1))
    if not deviation > ROUNDING_ERROR * loss_scale:  # the same gap on every seed, which for identical runs is 0
        return (0.0, math.inf) if mean - margin > ROUNDING_ERROR * loss_scale else (1.0, 0.0)
    effect = max(0.0, (mean - margin) / deviation)
    return float(2 * student.sf(effect * math.sqrt(len(gaps)), len(gaps) - 1)), effect


def apply_holm_correction(differences: Sequence[Difference]) -> list[Difference]:
    """With p corrected so that the chance of any false verdict among them all is at most ALPHA."""
    order, corrected, min_p = sorted(range(len(differences)), key=lambda index: differences[index].p), {}, 0.0
    for position, index in enumerate(order):
        min_p = max(min_p, min(1.0, (len(order) - position) * differences[index].p))
        corrected[index] = replace(differences[index], p=min_p, test_count=len(order))
    return [corrected[index] for index in range(len(differences))]


def compare_best_settings(comparison: Comparison) -> dict[tuple[str, str], Difference]:
    """Each optimizer's best setting against those ranked above it, on their two or more common seeds."""
    differences = {}
    for above, below in combinations(comparison.best, 2):
        losses_above = {run.seed: run.loss for run in above.runs}
        if len(runs := [run for run in below.runs if run.seed in losses_above]) > 1:
            pair = [run.loss for run in runs], [losses_above[run.seed] for run in runs]
            differences[below.optimizer, above.optimizer] = compute_difference(*pair)
    return dict(zip(differences, apply_holm_correction(list(differences.values())), strict=True))
