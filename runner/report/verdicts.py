"""For a pair of tuned arms at one horizon: is the first better, worse, or can we not tell?"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

from runner.report.formats import Number
from runner.report.paired import MAX_SEEDS, UNSURE, Difference, apply_holm_correction, compute_difference
from runner.report.result import ArmAtHorizon, SearchResult
from runner.report.styles import get_display_name
from runner.report.values import format_key


@dataclass(frozen=True)
class Verdict:
    subject: ArmAtHorizon
    baseline: ArmAtHorizon
    difference: Difference
    difference_as_tuned: Difference  # as if neither arm could gain from more tuning

    @property
    def loser(self) -> ArmAtHorizon:
        return self.baseline if self.difference.mean < 0 else self.subject

    @property
    def label(self) -> str:
        return self.difference.verdict

    @property
    def is_tie(self) -> bool:
        """False for a clear gap that lacks a verdict only because the loser's search has not converged."""
        return self.label == UNSURE and (self.loser.arm.search.converged or self.difference_as_tuned.verdict == UNSURE)

    @property
    def remark(self) -> str:
        """Why we cannot tell, and anything else that the verdict rests on."""
        parts = [
            f"{get_display_name(side.label)} diverged on {side.group.diverged_count} of {len(side.group.runs)} seeds."
            for side in (self.subject, self.baseline)
            if side.group.diverged_count
        ]
        search, name = self.loser.arm.search, get_display_name(self.loser.label)
        if search.failure_count:
            parts.append(f"{search.failure_count} of {name}'s tuning runs failed.")
        if math.isnan(self.difference.mean):
            return " ".join(parts)
        if self.subject.group.losses == self.baseline.group.losses:
            return " ".join([*parts, "The losses are identical."])
        if self.label == UNSURE:
            parts.append(_explain_no_verdict(self.difference, name))
        elif not search.learning_rate_key:
            parts.append(f"{name}'s learning rate was not tuned.")
        if not search.converged:
            parts.append(_describe_unconverged_search(search, name))
        return " ".join(parts)

    def format_sentence(self, across: str | None) -> str:
        subject, baseline = get_display_name(self.subject.label), get_display_name(self.baseline.label)
        claim = f"{subject} is {self.label} than {baseline}"
        if self.label == UNSURE:
            claim = f"{subject} against {baseline}: {UNSURE}"
        details = [describe_horizon(self.subject, across), f"p = {self.difference.p:.2g}"]
        if self.subject.arm.is_carried:
            details[0] += f", tuned at {self.subject.arm.tuned_at}"
        if isinstance(size := self.difference.to_cell(), Number):
            details.insert(1, size.format_text())
        return f"{claim} ({'; '.join(details)}). {self.remark}".rstrip()


def describe_horizon(arm: ArmAtHorizon, across: str | None) -> str:
    return f"{across}={arm.arm.value}, {arm.steps} steps" if across else f"{arm.steps} steps"


def run_all_paired_tests(peer_groups: Sequence[Sequence[ArmAtHorizon]]) -> list[Verdict]:
    """Each arm against each that was named before it."""
    return run_paired_tests([(later, earlier) for peers in peer_groups for earlier, later in combinations(peers, 2)])


def run_paired_tests(pairs: Sequence[tuple[ArmAtHorizon, ArmAtHorizon]]) -> list[Verdict]:
    """The pairs are one family of tests, for Holm's correction."""
    differences, differences_as_tuned = [], []
    for subject, baseline in pairs:
        losses = subject.group.losses, baseline.group.losses
        remaining_gains = subject.arm.search.remaining_gain, baseline.arm.search.remaining_gain
        differences.append(compute_difference(*losses, remaining_gains))
        differences_as_tuned.append(compute_difference(*losses, (0, 0)))
    corrected = map(apply_holm_correction, (differences, differences_as_tuned))
    return [Verdict(*pair, *tests) for pair, *tests in zip(pairs, *corrected, strict=True)]


def _explain_no_verdict(difference: Difference, loser_name: str) -> str:
    if abs(difference.mean) <= difference.margin:
        margin = Number(difference.margin).format_text()
        return f"More tuning might gain {loser_name} {margin} with seed noise, so more seeds would not settle it."
    if seed_count := difference.estimate_required_seeds():
        return f"About {seed_count} seeds would settle it."
    return f"Even {MAX_SEEDS:,} seeds might not settle it."


def _describe_unconverged_search(search: SearchResult, name: str) -> str:
    details = []
    if search.boundary_keys:
        details.append(f"its best {_join_keys(search.boundary_keys)} lay on an edge")
    if search.unsearched_keys:
        verb = "was" if len(search.unsearched_keys) == 1 else "were"
        details.append(f"{_join_keys(search.unsearched_keys)} {verb} not searched")
    text = f"{name}'s search had not converged after trial {len(search.trials)}"
    return f"{text}: {', and '.join(details)}." if details else f"{text}."


def _join_keys(keys: Sequence[str]) -> str:
    *others, last = map(format_key, keys)
    return f"{', '.join(others)} and {last}" if others else last
