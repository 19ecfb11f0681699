"""The files of a tuned comparison: verdicts.csv, and one page that leads with the verdicts."""

from collections.abc import Sequence
from pathlib import Path

from runner.report.build import write_sections
from runner.report.caveats import list_caveats
from runner.report.comparison_tables import (
    build_cost_table,
    build_loss_table,
    build_pairwise_speed_table,
    build_transfer_table,
    build_verdict_rows,
    build_verdict_table,
    get_common_hardware,
)
from runner.report.compute_sections import build_across_sections
from runner.report.figures.comparison import plot_learning_rates, plot_transfer, plot_verdicts
from runner.report.figures.diagnostics import plot_diagnostics
from runner.report.figures.plot import Plot
from runner.report.formats import write_csv
from runner.report.groups import Comparison
from runner.report.losses import loss_plot
from runner.report.page import Section
from runner.report.result import ArmAtHorizon, ComparisonResult
from runner.report.runs import TIME
from runner.report.styles import get_display_name
from runner.report.values import group_by
from runner.report.verdicts import Verdict, describe_horizon

VERDICTS_FILE = "verdicts.csv"
WARMUP_KEY = "optimizer.warmup_steps"  # a run has it only if it differs from train.warmup_steps

PeerGroups = Sequence[Sequence[ArmAtHorizon]]  # from `ComparisonResult.group_by_horizon`


def write_comparison_page(
    sections: Sequence[Section], verdicts: Sequence[Verdict], result: ComparisonResult, directory: Path, command: str
) -> Path:
    """Return the page's path."""
    names = dict.fromkeys(get_display_name(arm.label) for arm in result.arms)
    page = write_sections(directory, f"{', '.join(names)}: a comparison with equal tuning", command, sections)
    write_csv(directory / VERDICTS_FILE, build_verdict_rows(verdicts, result.across))
    return page


def build_comparison_sections(
    peer_groups: PeerGroups, verdicts: Sequence[Verdict], across: str | None
) -> list[Section]:
    sections = [
        Section("verdict", "Verdict", [build_verdict_table(verdicts, across)], [plot_verdicts(verdicts, across)])
    ]
    sections[0].findings = [verdict.format_sentence(across) for verdict in verdicts]
    sections[0].findings += filter(None, (_describe_unfinished_warmup(peers, across) for peers in peer_groups))
    if across:
        sections += build_across_sections(select_longest_horizon(peer_groups), across)
        sections.append(build_transfer_section(peer_groups, across))
    if len(peer_groups) > len({peers[0].arm.value for peers in peer_groups}):
        arms = [arm for peers in peer_groups for arm in peers]
        sections.append(Section("cost", "The cost of all the horizons", [build_cost_table(arms, across)]))
    for index, peers in enumerate(peer_groups, 1):
        name = f"at{index}-{peers[0].steps}steps" if across else f"{peers[0].steps}steps"
        title = f"{peers[0].group.runs[0].title}: {describe_horizon(peers[0], across)}"
        tables = [build_loss_table(peers, verdicts), build_pairwise_speed_table(peers)]
        notes = list_caveats([Comparison([peer.group for peer in peers])])
        if peers[0].arm.is_carried:
            notes.insert(0, f"These runs keep the settings that were tuned at {across}={peers[0].arm.tuned_at}.")
        sections.append(Section(name, title, [table for table in tables if table.rows], _plot_curves(peers), notes))
    return sections + _build_diagnostic_sections(select_longest_horizon(peer_groups), across)


def _describe_unfinished_warmup(peers: Sequence[ArmAtHorizon], across: str | None) -> str | None:
    """A length such as `train.tokens_per_parameter` does not show the user that a small model's run is this short."""
    settings = [peer.group.values for peer in peers]
    warmup_steps = max(each[WARMUP_KEY if WARMUP_KEY in each else "train.warmup_steps"] for each in settings)
    if warmup_steps < peers[0].steps:
        return None
    return (
        f"Warning ({describe_horizon(peers[0], across)}): the run ends within its {warmup_steps} warm-up steps, so no"
        " schedule decays, and a learning rate that is tuned here is too high for a longer run. Lower"
        " train.warmup_steps, or train for longer."
    )


def select_longest_horizon(peer_groups: PeerGroups) -> list[ArmAtHorizon]:
    """The arms at each value of `across`."""
    return [arm for peers in {peers[0].arm.value: peers for peers in peer_groups}.values() for arm in peers]


def build_transfer_section(peer_groups: PeerGroups, key: str) -> Section:
    arms = select_longest_horizon(peer_groups)
    tables = [] if arms[0].arm.tuned_at else [build_transfer_table(arms, key)]
    return Section("transfer", f"Across {key}", tables, plot_transfer(arms, key))


def _build_diagnostic_sections(arms: Sequence[ArmAtHorizon], across: str | None) -> list[Section]:
    """Drawing is slow, so only the last value of `across` gets more than its first figure."""
    sections = []
    for index, peers in enumerate(group_by(arms, lambda arm: arm.arm.value), 1):
        directories = {peer.label: directory for peer in peers if (directory := peer.arm.runs[0].directory)}
        if plots := plot_diagnostics(directories, peers[0].steps)[: None if arms[-1] in peers else 1]:
            name, title = f"inside{index if across else ''}", f"Inside the runs: {describe_horizon(peers[0], across)}"
            sections.append(Section(name, title, [], plots))
    return sections


def _plot_curves(peers: Sequence[ArmAtHorizon]) -> list[Plot]:
    plots = []
    if groups := [peer.group for peer in peers if peer.group.loss]:
        plots.append(loss_plot("loss-steps", groups, "step"))
        if get_common_hardware(peers):
            plots.append(loss_plot("loss-time", groups, TIME))
    for plot in plots if len(groups) < len(peers) else []:
        plot.caption += " An optimizer with a diverged seed is not drawn."
    if tuned := [peer for peer in peers if peer.arm.search.learning_rate_key and not peer.arm.is_carried]:
        plots.append(plot_learning_rates(tuned))
    return plots
