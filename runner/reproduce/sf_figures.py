"""The figures and tables of the SF-NorMuon studies."""

from dataclasses import replace

from runner.errors import UserError
from runner.report.anytime import build_steps_saved_table, find_anytime_series, list_horizons, plot_anytime
from runner.report.figures.canvas import Axes, add_legend, format_count_axis, set_log_y_axis
from runner.report.figures.plot import Plot, draw_band
from runner.report.formats import Table, TableRow, to_number
from runner.report.groups import SeedGroup
from runner.report.losses import loss_plot
from runner.report.result import ComparisonResult
from runner.report.stats import INTERVALS, RANGES, compute_mean_curve
from runner.report.values import group_by
from runner.reproduce.learning_rate_figures import plot_learning_rate_sweeps
from runner.reproduce.study_tables import build_study_table, group_by_length, list_sweeps
from runner.reproduce.z_level import Z_RMS


def build_anytime_figures(result: ComparisonResult) -> list[Plot | Table]:
    all_series = find_anytime_series(group_by_length(result))
    if not all_series:
        raise UserError("the anytime figure needs a schedule-free run and a scheduled one that did not diverge")
    all_series.sort(key=lambda series: (not series.is_anytime, _is_adam(series.longest.groups[0])))
    first, *others = [series for series in all_series if series.is_anytime]  # the paper's saving is over SF-AdamW
    rows = []
    for series in all_series:
        row: TableRow = {"method": series.label}
        for horizon in filter(series.get_sweep, list_horizons(all_series)):
            row[f"{horizon} steps"] = to_number(series.estimate_loss(horizon)) or "diverged"
        rows.append(row)
    caption = f"A schedule-free row is one run for each seed, read at each horizon. ± gives {INTERVALS}"
    losses = Table("losses", "Validation loss at each horizon", caption, rows)
    steps_saved = build_steps_saved_table(all_series, [(first, each) for each in others])
    return [plot_anytime(all_series), losses, steps_saved, *plot_learning_rate_sweeps(result)]


def build_decay_figures(result: ComparisonResult) -> list[Plot | Table]:
    sweeps = list_sweeps(result)
    items: list[Plot | Table] = [build_study_table(sweeps, timed=False)]
    for groups in group_by((sweep.best for sweep in sweeps if sweep.best), _is_adam):
        name = "sf_adamw" if _is_adam(groups[0]) else "sf_normuon"
        items.append(replace(loss_plot(f"loss-{name}", groups, "step"), title=f"Validation loss of {name}"))
        if not _is_adam(groups[0]):
            items.append(_plot_z_rms(groups))
    return items


def build_ablation_figures(result: ComparisonResult) -> list[Plot | Table]:
    sweeps = list_sweeps(result)
    groups = [sweep.best for sweep in sweeps if sweep.best]
    return [loss_plot("loss", groups, "step"), build_study_table(sweeps, timed=False)]


def _is_adam(group: SeedGroup) -> bool:
    return group.values["optimizer._target_"].endswith("SFAdamW")


def _plot_z_rms(groups: list[SeedGroup]) -> Plot:
    def draw_panels(axes: Axes) -> None:
        entries = {
            group.optimizer: draw_band(axes, compute_mean_curve(group.runs, Z_RMS), group.optimizer) for group in groups
        }
        axes.set(xlabel="step", ylabel="RMS of z", xlim=(0, None))
        format_count_axis(axes.xaxis)
        set_log_y_axis(axes)
        add_legend(axes, entries)

    caption = f"Over the matrices. The study sf_z_level tests the level that the paper predicts. Bands are {RANGES}"
    return Plot("z-rms", "The RMS of z", caption, draw_panels)
