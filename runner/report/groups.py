"""Groups of runs: those that are averaged, those of one optimizer, and those that are ranked together."""

import math
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from runner.report.runs import Run
from runner.report.stats import Estimate, estimate_mean
from runner.report.values import Values, find_boundary_sides, format_values, group_by, is_number, sort_unique


@dataclass(eq=False)
class SeedGroup:
    """The runs of one setting, which differ only in their seed. Each seed occurs once."""

    runs: list[Run]

    @property
    def optimizer(self) -> str:
        return self.runs[0].optimizer

    @property
    def values(self) -> Values:
        return self.runs[0].values

    @property
    def steps(self) -> int:
        return self.runs[0].steps

    @property
    def losses(self) -> list[float]:
        return [run.loss for run in self.runs]

    @cached_property
    def diverged_count(self) -> int:
        return sum(run.status == "diverged" for run in self.runs)

    @cached_property
    def loss(self) -> Estimate | None:
        """None if any seed diverged, since the mean of the other seeds would be biased."""
        return None if self.diverged_count else estimate_mean(self.losses)

    @property
    def hardware(self) -> str | None:
        """What all its times were measured on. If that varied it is None, and no times are reported."""
        descriptions = {run.hardware for run in self.runs}
        return descriptions.pop() if len(descriptions) == 1 else None

    def estimate_metric(self, metric: str) -> Estimate | None:
        if self.diverged_count or any(metric not in run.final_metrics for run in self.runs):
            return None
        return estimate_mean(run.final_metrics[metric] for run in self.runs)


def get_mean_loss(group: SeedGroup | None) -> float:
    return group.loss.mean if group and group.loss else math.inf


@dataclass(eq=False)
class Sweep:
    """The settings that one optimizer tried at one budget."""

    groups: list[SeedGroup]

    @property
    def optimizer(self) -> str:
        return self.groups[0].optimizer

    @cached_property
    def best(self) -> SeedGroup | None:
        """The lowest mean loss. Two groups are compared on their common seeds, so an easy seed cannot decide."""
        best = None
        for group in sorted(self.groups, key=lambda group: -len(group.runs)):
            if not group.diverged_count and (best is None or _has_lower_loss(group, best)):
                best = group
        return best

    @cached_property
    def swept_values(self) -> dict[str, list[Any]]:
        """Each key that took several values, with those values in order."""
        keys = sorted({key for group in self.groups for key in group.values})
        tried = {
            # Keys such as schedule.final exist only for some schedule.name, so their absence is not a value.
            key: sort_unique(
                g.values.get(key) for g in self.groups if key in g.values or not key.startswith("schedule.")
            )
            for key in keys
        }
        return {key: values for key, values in tried.items() if len(values) > 1}

    @cached_property
    def boundary_sides(self) -> dict[str, str]:
        """The numeric keys whose best value is the "lowest" or the "highest" that was tried."""
        if self.best is None:
            return {}
        sides = find_boundary_sides(self.get_swept_values(self.best), list(map(self.get_swept_values, self.groups)))
        return {key: side for key, side in sides.items() if sum(map(is_number, self.swept_values[key])) > 1}

    @cached_property
    def is_random(self) -> bool:
        """Whether a search sampled several keys at once, so that the settings do not form a grid."""
        has_scattered_key = any(len(values) > 0.75 * len(self.groups) for values in self.swept_values.values())
        return len(self.swept_values) > 1 and len(self.groups) > 4 and has_scattered_key

    def get_swept_values(self, group: SeedGroup) -> Values:
        return {key: group.values.get(key) for key in self.swept_values}

    def describe_setting(self, group: SeedGroup) -> str:
        """The swept values of `group`, and always its learning rate, its schedule and its parent."""
        keys = ["optimizer.lr", *self.swept_values, "schedule.name", "parent"]
        return format_values({key: group.values[key] for key in keys if key in group.values})


@dataclass(eq=False)
class Comparison:
    """Settings with the same data, model, number of steps and batch size."""

    groups: list[SeedGroup]

    @property
    def first_run(self) -> Run:
        """For the properties that all the runs have in common."""
        return self.groups[0].runs[0]

    @cached_property
    def sweeps(self) -> list[Sweep]:
        """One for each optimizer, best first."""
        sweeps = [Sweep(groups) for groups in group_by(self.groups, lambda group: group.optimizer)]
        return sorted(sweeps, key=lambda sweep: (get_mean_loss(sweep.best), sweep.optimizer))

    @property
    def best(self) -> list[SeedGroup]:
        return [sweep.best for sweep in self.sweeps if sweep.best]


def _has_lower_loss(group: SeedGroup, other: SeedGroup) -> bool:
    seeds = {run.seed for run in group.runs} & {run.seed for run in other.runs}
    loss, other_loss = (fmean(run.loss for run in g.runs if run.seed in seeds or not seeds) for g in (group, other))
    return loss < other_loss
