"""The tables of a tuned comparison."""

import math
from collections.abc import Sequence

from runner.report.formats import Number, Table, TableRow, TableValue, to_number
from runner.report.groups import SeedGroup, get_mean_loss
from runner.report.paired import ALPHA, Difference, compute_difference
from runner.report.result import ArmAtHorizon, ArmResult, SearchResult, count_trained_steps
from runner.report.runs import TIME
from runner.report.stats import INTERVALS
from runner.report.tables import TARGET_CAPTION, find_target, format_crossing, format_final_loss
from runner.report.values import format_key, format_values, group_by
from runner.report.verdicts import Verdict

SEARCH_CAPTION = (
    "Any probes found the learning rate's order of magnitude before the trials. A search has converged once it has "
    "tried every neighbour of its best point. Beyond a value on an edge there may be a better one."
)
COST_CAPTION = (
    "A method whose learning rate never decays has one run for all horizons. Under WSD, horizons with the same "
    "settings branch from one run. Any other horizon has a run of its own."
)


def build_verdict_rows(verdicts: Sequence[Verdict], across: str | None) -> list[TableRow]:
    """The rows of verdicts.csv."""
    return [
        {
            "optimizer": verdict.subject.label,
            "against": verdict.baseline.label,
            **({across: verdict.subject.arm.value} if across else {}),
            "steps": verdict.subject.steps,
            "difference": Number(verdict.difference.mean),
            "ci95": Number(math.inf if half_width is None else half_width),
            "p": Number(verdict.difference.p, "{:.2g}"),
            "verdict": verdict.label,
        }
        for verdict in verdicts
        for half_width in [verdict.difference.ci_half_width]
    ]


def build_verdict_table(verdicts: Sequence[Verdict], across: str | None) -> Table:
    rows = [
        row
        | {"difference": verdict.difference.to_cell(), "ci95": None}
        | {"margin": Number(verdict.difference.margin), "remark": verdict.remark or None}
        for verdict, row in zip(verdicts, build_verdict_rows(verdicts, across), strict=True)
    ]
    caption = (
        "The difference in validation loss is taken seed by seed, on seeds that took no part in tuning, so below zero "
        "is better. ± gives its 95% interval. The margin is what more tuning might gain the loser, plus the noise of "
        "a seed. p is from a paired t-test that the difference exceeds it, after Holm's correction over this table, "
        f"and a verdict needs p below {ALPHA}."
    )
    return Table("differences", "Verdicts", caption, rows)


def build_loss_table(peers: Sequence[ArmAtHorizon], verdicts: Sequence[Verdict]) -> Table:
    ranked = sorted(peers, key=lambda peer: get_mean_loss(peer.group))
    tied_pairs = [{verdict.subject, verdict.baseline} for verdict in verdicts if verdict.is_tie]
    rows: list[TableRow] = [
        {
            "optimizer": peer.label,
            "val loss": format_final_loss(peer.group, bold=peer is ranked[0] or {peer, ranked[0]} in tied_pairs),
            "schedule": "none" if peer.group.runs[0].schedule_free else peer.group.values["schedule.name"],
            **build_search_cells(peer.arm.search),
        }
        for peer in ranked
    ]
    caption = f"± gives {INTERVALS} Bold marks the lowest loss, and those that tie with it. {SEARCH_CAPTION}"
    return Table("results", "Final loss", caption, rows)


def build_search_cells(search: SearchResult) -> TableRow:
    """`SEARCH_CAPTION` explains these columns."""
    return {
        "chosen": format_values(search.chosen) or "not tuned",
        "trials": len(search.trials),
        "probes": len(search.bracketing_trials) or None,
        "diverged": sum(math.isinf(trial.loss) for trial in search.trials) or None,
        "converged": ("yes" if search.converged else "no") if search.trials else None,
        "on an edge": ", ".join(map(format_key, search.boundary_keys)) or None,
        "not searched": ", ".join(map(format_key, search.unsearched_keys)) or None,
    }


def build_pairwise_speed_table(peers: Sequence[ArmAtHorizon]) -> Table:
    hardware = get_common_hardware(peers)
    rows: list[TableRow] = [
        {
            "optimizer": peer.label,
            "against": baseline.label,
            "steps to its loss": format_time_to_loss(peer.group, baseline.group, "step"),
            "seconds to it": format_time_to_loss(peer.group, baseline.group, TIME) if hardware else None,
            "seconds that it took": to_number(baseline.group.estimate_metric(TIME), "{:.1f}") if hardware else None,
        }
        for baseline in peers
        for peer in peers
        if peer is not baseline and baseline.group.loss
    ]
    timing = f"Runs went one at a time, on {hardware}." if hardware else "Times are left out, as the hardware varied."
    caption = f"The target is the other optimizer's mean final loss. {TARGET_CAPTION} ± gives {INTERVALS} {timing}"
    return Table("speed", "Steps and seconds to another optimizer's loss", caption, rows)


def build_transfer_table(arms: Sequence[ArmAtHorizon], key: str) -> Table:
    rows: list[TableRow] = [
        {
            "optimizer": arm.label,
            key: arm.arm.value,
            "steps": arm.steps,
            "chosen": format_values(arm.arm.search.chosen) or "not tuned",
            "cost of not tuning again": compute_transfer_cost(arm).to_cell(),
        }
        for arm in sorted(arms, key=lambda arm: arm.label)
    ]
    caption = (
        f"The cost is the validation loss with the settings chosen at {key}={arms[0].arm.value}, less that with a "
        "value's own settings, seed by seed. ± gives its 95% interval."
    )
    return Table("settings", "Settings at each value", caption, rows)


def build_cost_table(arms: Sequence[ArmAtHorizon], across: str | None) -> Table:
    rows: list[TableRow] = [
        {
            "optimizer": series[0].label,
            **({across: series[0].arm.value} if across else {}),
            "steps for all horizons": count_final_steps(series),
            "steps of tuning": sum(arm.tuning_steps or 0 for arm in _list_arm_results(series)),
        }
        for series in group_by(arms, lambda arm: (arm.arm.value, arm.label))
    ]
    caption = (
        f"The steps that were trained for one seed's models at all the horizons, and in all trials. {COST_CAPTION}"
    )
    return Table("steps", "Steps trained", caption, rows)


def count_final_steps(series: Sequence[ArmAtHorizon]) -> int:
    """The steps that one arm's final runs trained for all its horizons, as a mean over seeds."""
    run_records = [record for arm in _list_arm_results(series) for record in arm.runs]
    return round(sum(count_trained_steps(record.summary) for record in run_records) / len(series[0].arm.runs))


def _list_arm_results(series: Sequence[ArmAtHorizon]) -> list[ArmResult]:
    """Each once, though one whose learning rate never decays serves several horizons."""
    return [arm.arm for arm in series if arm.steps == arm.arm.horizons[-1]]


def compute_transfer_cost(arm: ArmAtHorizon) -> Difference:
    return compute_difference(arm.transfer_group.losses, arm.group.losses)


def get_common_hardware(arms: Sequence[ArmAtHorizon]) -> str | None:
    """Times compare only if every run had the same hardware and threads."""
    return SeedGroup([run for arm in arms for run in arm.group.runs]).hardware


def format_time_to_loss(group: SeedGroup, baseline: SeedGroup, against: str) -> TableValue:
    """In steps or seconds, as `against` says."""
    if baseline.loss is None:
        return "no loss to reach"
    return format_crossing(find_target(group, baseline.loss.mean, against), "{:.1f}" if against == TIME else "{:.0f}")
