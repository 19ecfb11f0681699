"""A study's claims, each put to a paired test on its result."""

import math
from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

from runner.report.formats import Table, TableRow
from runner.report.paired import (
    BETTER,
    UNSURE,
    WORSE,
    Difference,
    RemainingGains,
    apply_holm_correction,
    compute_difference,
)
from runner.report.result import ArmResult, ComparisonResult
from runner.report.runs import LOSS, Run
from runner.report.values import group_by
from runner.reproduce.study import Claim
from runner.reproduce.z_level import compute_z_metrics

MAX_LISTED_DIFFERENCES = 4
QUALITY_METRICS = ("val/", "test/")  # prefixes of the metrics that tuning improves


class Sample(NamedTuple):
    """One side of a claim, at one horizon and setting."""

    by_seed: dict[int, float]
    remaining_gain: float | None


class Pair(NamedTuple):
    values: np.ndarray  # (2, seeds): of the claim's `arm`, and of its `against`
    remaining_gains: RemainingGains


def build_claims_table(claims: Sequence[Claim], comparisons: Sequence[ComparisonResult]) -> Table:
    """A claim about an arm or a metric that the result lacks is only named in the caption."""
    rows: list[TableRow] = []
    untested = []
    for claim in claims:
        arms = [arm for comparison in comparisons if comparison.part == claim.part for arm in comparison.arms]
        if pairs := _collect_pairs(claim, arms):
            template = "{:+.1%}" if claim.relative else "{:+.4f}"
            between = ", at {} less at {}".format(*claim.between) if claim.between else ""
            rows.append(
                {
                    "claim": claim.statement,
                    "paper": claim.paper,
                    "tested": f"{claim.metric}: {claim.arm} − {claim.against}{between}",
                    "below": template.format(claim.margin).replace("-", "−") if claim.margin else "0",
                    "difference": _format_differences([compute_difference(*pair.values) for pair in pairs], template),
                    "holds here?": _evaluate_claim(claim, pairs, arms),
                }
            )
        else:
            untested.append(claim.statement)
    caption = (
        "Differences are taken seed by seed, at each horizon or setting that the claim covers, and ± gives their 95% "
        "intervals. Yes means that every interval lies below the limit. No means that one lies above it, in a paired "
        "t-test after Holm's correction within the claim. An answer about quality must also hold in validation loss "
        "with the margin of a verdict, which allows for more tuning. Yes is not corrected for the number of tests, so "
        "a table of verdicts, which is, can be less sure."
    )
    if untested:
        caption += f" Not tested, since the result lacks an arm, a metric or a second seed: {'; '.join(untested)}."
    return Table("claims", "Claims", caption, rows)


def _evaluate_claim(claim: Claim, pairs: Sequence[Pair], arms: Sequence[ArmResult]) -> str:
    """That all tests hold needs no correction, since a single failure refutes it. That any fails does."""
    tests = [compute_difference(first, second + claim.margin) for (first, second), _ in pairs]
    leads = tests
    if claim.metric.startswith(QUALITY_METRICS) and isinstance(claim.against, str) and not claim.between:
        loss_pairs = _collect_pairs(claim.model_copy(update={"metric": LOSS, "relative": False}), arms)
        # A claim to stay within a margin must survive more tuning too. A margin in other units counts as 0 here.
        loss_margin = max(claim.margin, 0) if claim.metric == LOSS and not claim.relative else 0
        leads = [compute_difference(first, second + loss_margin, gains) for (first, second), gains in loss_pairs]
    if all(test.verdict == BETTER for test in tests):
        return "yes" if all(lead.verdict != UNSURE for lead in leads) else UNSURE
    for test, lead in zip(apply_holm_correction(tests), apply_holm_correction(leads), strict=True):
        # With a negative margin, no asserts no lead.
        if test.verdict == WORSE and (claim.margin < 0 or lead.verdict != UNSURE):
            return "no"
    return UNSURE


def _format_differences(differences: list[Difference], template: str) -> str:
    if len(differences) > MAX_LISTED_DIFFERENCES:
        highest = max(differences, key=lambda difference: difference.mean)
        return f"{_format_differences([highest], template)}, the highest of {len(differences)}"
    return "; ".join(
        "diverged"
        if each.ci_half_width is None
        else f"{template.format(each.mean)} ± {template.format(each.ci_half_width).lstrip('+')}".replace("-", "−")
        for each in differences
    )


def _collect_pairs(claim: Claim, arms: Sequence[ArmResult]) -> list[Pair]:
    """For each value of `across`, horizon and pair of settings. Empty if any value is missing."""
    by_value: dict[str | None, list[Pair]] = {}
    for peers in group_by(arms, lambda arm: arm.value):
        for step in sorted({step for arm in peers for step in arm.horizons})[: claim.horizon_count]:
            sides = (_collect_samples(side, peers, claim.metric, step) for side in (claim.arm, claim.against))
            for first, second in product(*sides):
                values = np.array([(first.by_seed[seed], second.by_seed[seed]) for seed in first.by_seed]).T
                pair = Pair(
                    values / values[1] if claim.relative else values, (first.remaining_gain, second.remaining_gain)
                )
                by_value.setdefault(peers[0].value, []).append(pair)
    pairs = [pair for value_pairs in by_value.values() for pair in value_pairs]
    if claim.between:  # (a − b) − (c − d) is (a + d) − (b + c), in which a diverged seed keeps its side
        at_first, at_second = (by_value.get(value, []) for value in claim.between)
        pairs = [Pair(a.values + b.values[::-1], (None, None)) for a, b in zip(at_first, at_second, strict=False)]
    return pairs if all(values.shape[1] > 1 and not np.isnan(values).any() for values, _ in pairs) else []


def _collect_samples(side: str | float, peers: Sequence[ArmResult], metric: str, step: int) -> list[Sample]:
    """One for each setting of the arm that `side` names. An arm that was not tuned for `step` is read on the way."""
    if not isinstance(side, str):
        return [Sample({record.summary["settings"]["seed"]: side for record in peers[0].runs}, None)]
    label, _, condition = side.partition("; ")
    key, _, value = condition.partition("=")
    arms = [arm for arm in peers if arm.label == label]
    samples = []
    for arm in [arm for arm in arms if step in arm.horizons] or arms:
        runs = [run for run in arm.read_runs(step) if not key or run.values.get(f"optimizer.{key}") == float(value)]
        for setting_runs in group_by(runs, lambda run: repr(run.values)):
            by_seed = {run.seed: _read_metric(run, metric) if run.steps == step else math.nan for run in setting_runs}
            samples.append(Sample(by_seed, arm.search.remaining_gain))
    return samples


def _read_metric(run: Run, metric: str) -> float:
    if run.status == "diverged":
        return math.inf if metric.startswith(LOSS) else math.nan
    return (run.final_metrics if metric in run.final_metrics else compute_z_metrics(run)).get(metric, math.nan)
