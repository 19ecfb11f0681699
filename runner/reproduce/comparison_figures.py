"""The figures and tables of the studies that are tuned from a cold start. Each public function draws one part."""

from collections.abc import Sequence

from runner.report.anytime import AnytimeSeries, plot_anytime
from runner.report.comparison_page import build_transfer_section
from runner.report.comparison_tables import (
    build_verdict_table,
    count_final_steps,
    format_time_to_loss,
    get_common_hardware,
)
from runner.report.figures.canvas import Axes
from runner.report.figures.plot import DIVERGED, ZERO_LINE, Plot
from runner.report.formats import Number, Table, TableRow, to_number
from runner.report.groups import Comparison, Sweep, get_mean_loss
from runner.report.losses import plot_task_metrics
from runner.report.paired import UNSURE
from runner.report.result import ArmAtHorizon, ComparisonResult
from runner.report.runs import TIME
from runner.report.stats import INTERVALS
from runner.report.styles import get_display_name, get_marker_style
from runner.report.tables import TARGET_CAPTION, build_loss_row, format_final_loss
from runner.report.values import group_by
from runner.report.verdicts import Verdict, run_paired_tests
from runner.reproduce.learning_rate_figures import plot_learning_rate_sweeps

BEST, TIED, UNSETTLED = "best", "tied with the best", "unsettled"
RANK_MARKS = {TIED: " =", UNSETTLED: " ?"}
UNSETTLED_CAPTION = (
    "Unsettled means that the loss was higher, but the method's search had not converged, and more tuning might close "
    "the gap."
)


def build_ranking_figures(result: ComparisonResult) -> list[Plot | Table]:
    arms = [arm for peers in result.group_by_horizon() for arm in peers]
    baseline, ranked = arms[0], sorted(arms, key=lambda arm: get_mean_loss(arm.group))
    against_best, against_baseline = (_test_against(reference, arms) for reference in (ranked[0], baseline))
    baseline_name, hardware = get_display_name(baseline.label), get_common_hardware(arms)
    rows: list[TableRow] = []
    for arm in ranked:
        rank = _get_rank(against_best[arm]) if arm in against_best else BEST
        rows.append(
            {
                "method": arm.label,
                "val loss": format_final_loss(arm.group, bold=rank in (BEST, TIED)),
                "above the best": against_best[arm].difference.to_cell() if arm in against_best else None,
                "rank": rank,
                f"against {baseline_name}": against_baseline[arm].label if arm in against_baseline else None,
                "steps to its loss": format_time_to_loss(arm.group, baseline.group, "step"),
                "seconds to it": format_time_to_loss(arm.group, baseline.group, TIME) if hardware else None,
            }
        )
    caption = (
        f"At step {baseline.steps}, over {len(baseline.group.runs)} seeds. ± gives {INTERVALS} Verdicts are those of "
        f"runner.compare, with Holm's correction over each column. {UNSETTLED_CAPTION} The target is "
        f"{baseline_name}'s mean final loss. {TARGET_CAPTION}{_describe_timing(hardware)}"
    )
    return [_plot_ranking(rows, baseline_name), Table("ranking", "Ranking", caption, rows)]


def build_horizon_figures(result: ComparisonResult) -> list[Plot | Table]:
    peer_groups = result.group_by_horizon()
    arms = [arm for peers in peer_groups for arm in peers]
    by_label, hardware = group_by(arms, lambda arm: arm.label), get_common_hardware(arms)
    rows: list[TableRow] = []
    accuracy_rows: list[TableRow] = []
    for series in by_label:
        groups, total_steps = {f"{arm.steps} steps": arm.group for arm in series}, count_final_steps(series)
        seconds = series[-1].group.estimate_metric(TIME) if hardware else None
        total_seconds = Number(total_steps * seconds.mean / series[-1].steps, "{:.0f}") if seconds else None
        rows.append(
            build_loss_row(series[0].label, groups) | {"steps for all": total_steps, "seconds for all": total_seconds}
        )
        accuracies = {
            name: to_number(group.estimate_metric("val/accuracy"), "{:.2%}") for name, group in groups.items()
        }
        accuracy_rows.append({"method": series[0].label, **accuracies})
    caption = (
        f"± gives {INTERVALS} A method whose rate never decays has one run, read at each horizon, and any other has a "
        "run and a search for each. The last two columns give the cost of one seed's models at all the horizons, "
        "without tuning, as they were trained. Under WSD, horizons can share their constant phase only if their "
        "settings are equal."
        f"{_describe_timing(hardware)}"
    )
    items: list[Plot | Table] = [plot_anytime(list(map(_to_anytime_series, by_label)))]
    items.append(Table("losses", "Validation loss, and its cost", caption, rows))
    if "val/accuracy" in arms[0].group.runs[0].columns:
        items.append(Table("accuracies", "Validation accuracy", f"± gives {INTERVALS}", accuracy_rows))
    items += plot_task_metrics(Comparison([series[-1].group for series in by_label]))
    return [*items, _build_baseline_verdict_table(peer_groups, None), *plot_learning_rate_sweeps(result)]


def build_transfer_figures(result: ComparisonResult) -> list[Plot | Table]:
    peer_groups = result.group_by_horizon()
    section = build_transfer_section(peer_groups, str(result.across))
    rows = [
        build_loss_row(series[0].label, {f"{result.across}={arm.arm.value}": arm.group for arm in series})
        for series in group_by((arm for peers in peer_groups for arm in peers), lambda arm: arm.label)
    ]
    losses = Table("losses", "Validation loss", f"Tuned at each value. ± gives {INTERVALS}", rows)
    return [losses, *section.plots, *section.tables, _build_baseline_verdict_table(peer_groups, result.across)]


def _build_baseline_verdict_table(peer_groups: Sequence[Sequence[ArmAtHorizon]], across: str | None) -> Table:
    return build_verdict_table(
        run_paired_tests([(arm, peers[0]) for peers in peer_groups for arm in peers[1:]]), across
    )


def _test_against(reference: ArmAtHorizon, arms: Sequence[ArmAtHorizon]) -> dict[ArmAtHorizon, Verdict]:
    verdicts = run_paired_tests([(arm, reference) for arm in arms if arm is not reference])
    return {verdict.subject: verdict for verdict in verdicts}


def _get_rank(against_best: Verdict) -> str:
    if against_best.label != UNSURE or against_best.subject.group.diverged_count:
        return "behind"
    return TIED if against_best.is_tie else UNSETTLED


def _describe_timing(hardware: str | None) -> str:
    return f" Timed on {hardware}." if hardware else ""


def _is_anytime(series: Sequence[ArmAtHorizon]) -> bool:
    return series[0].group.values["schedule.name"] == "constant"


def _to_anytime_series(series: Sequence[ArmAtHorizon]) -> AnytimeSeries:
    return AnytimeSeries(series[0].label, {arm.steps: Sweep([arm.group]) for arm in series}, _is_anytime(series))


def _plot_ranking(rows: list[TableRow], baseline_name: str) -> Plot:
    labels = {
        "above the best": "final loss above the best",
        "steps to its loss": f"steps to {baseline_name}'s final loss",
    }
    if any(row["seconds to it"] for row in rows):
        labels["seconds to it"] = "seconds to it"

    def draw_panels(*panels: Axes) -> None:
        names = [get_display_name(str(row["method"])) + RANK_MARKS.get(str(row["rank"]), "") for row in rows]
        for axes, (column, label) in zip(panels, labels.items(), strict=True):
            axes.axvline(0, **ZERO_LINE)
            for index, row in enumerate(rows):
                style = get_marker_style(str(row["method"]))
                cell = Number(0.0) if column == "above the best" and row["rank"] == BEST else row[column]
                if isinstance(cell, Number):
                    fill = style["color"] if row["rank"] in (BEST, TIED) else "white"
                    axes.errorbar(cell.value, index, xerr=cell.ci_half_width, capsize=2, mfc=fill, ms=6, **style)
                else:
                    text = str(cell or DIVERGED)
                    axes.annotate(text, (0, index), (4, 0), textcoords="offset points", va="center", size="x-small")
            axes.set_yticks(range(len(rows)), names if axes is panels[0] else [""] * len(rows))
            axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=label)

    caption = (
        "Ranked by final validation loss. Bars are 95% intervals over seeds. = and a filled marker mean that a method "
        f"ties with the best, and ? that it is unsettled. {UNSETTLED_CAPTION}"
    )
    return Plot("ranking", "Ranking", caption, draw_panels, len(labels), (3.0, 0.8 + 0.24 * len(rows)))
