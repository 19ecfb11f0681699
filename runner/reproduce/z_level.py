"""The SF-NorMuon paper's prediction of the RMS of z, and its figure 4."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from runner.errors import UserError
from runner.report.figures.canvas import Axes, add_legend, format_count_axis, set_log_y_axis
from runner.report.figures.plot import ZERO_LINE, Plot, draw_band
from runner.report.formats import Table, TableRow, to_number
from runner.report.groups import SeedGroup
from runner.report.result import ComparisonResult
from runner.report.runs import Run
from runner.report.stats import INTERVALS, RANGES, Curve, estimate_mean
from runner.report.styles import get_marker_style
from runner.report.values import Values
from runner.reproduce.study_tables import list_sweeps

Z_RMS, ALIGNMENT = "sf/z_rms", "sf/alignment"
WINDOW_COUNT = 48  # the points of a curve; the alignment of a single step is too noisy to draw
MAX_CHANGE_IN_PAPER = 0.01
_PREDICTION = "(0.1 / weight_decay)·(√(α² + 2·lr·weight_decay) − α)"
_TABLE_COLUMNS = {
    "largest change in a step": ("sf/max_z_rms_change", "{:.2%}"),
    "alignment": ("sf/steady_alignment", "{:.4f}"),
    "RMS of z": ("sf/steady_z_rms", "{:.3f}"),
    "over the prediction": ("sf/z_rms_over_predicted", "{:.3f}"),
    "over that for no alignment": ("sf/z_rms_over_unaligned", "{:.3f}"),
}

type Series = tuple[np.ndarray, np.ndarray]  # steps, and a value at each


def predict_z_rms(values: Values, alignment: Any) -> Any:
    """The fixed point of the RMS of z at this `alignment`, a number or an array.

    NaN except for SF-NorMuon with weight decay at z, since the formula assumes an update of RMS 0.2·lr.
    """
    is_sf_normuon = values["optimizer._target_"].endswith("SFNorMuon") and not values.get("scaling.base_width")
    if not is_sf_normuon or not values["optimizer.weight_decay"] or values["optimizer.decay_at"] != "z":
        return alignment * math.nan
    lr, weight_decay = values["optimizer.lr"], values["optimizer.weight_decay"]
    return 0.1 / weight_decay * (np.sqrt(alignment**2 + 2 * lr * weight_decay) - alignment)


def compute_z_metrics(run: Run) -> dict[str, float]:
    """The metrics that claims can name. The steady ones are means over the last quarter of the steps."""
    if not _has_alignment(run):
        return {}
    all_series = run.get_series(Z_RMS), run.get_series(ALIGNMENT)
    rms, alignment = (values[steps > 0.75 * steps[-1]].mean() for steps, values in all_series)
    steps, changes = _compute_rms_changes(run)
    changes = changes[steps > run.values["train.warmup_steps"]]
    ratio = rms / predict_z_rms(run.values, alignment)
    metrics = {
        "sf/max_z_rms_change": changes.max() if changes.size else math.nan,
        "sf/steady_alignment": alignment,
        "sf/steady_z_rms": rms,
        "sf/z_rms_over_predicted": ratio,
        "sf/z_rms_over_unaligned": rms / predict_z_rms(run.values, 0.0),
        "sf/z_rms_prediction_error": abs(ratio - 1),
    }
    return {name: float(value) for name, value in metrics.items() if math.isfinite(value)}


def build_z_level_figures(result: ComparisonResult) -> list[Plot | Table]:
    groups = [sweep.best for sweep in list_sweeps(result) if sweep.best and _has_alignment(sweep.best.runs[0])]
    if not groups:
        raise UserError(f"figures: z_level needs an arm that logs {ALIGNMENT} and did not diverge")
    return [_plot_z_level(groups), _build_z_table(groups)]


def _has_alignment(run: Run) -> bool:
    return bool(run.get_series(ALIGNMENT)[0].size)


def _compute_rms_changes(run: Run) -> Series:
    """The unsigned relative change of the RMS of z in each step. It is NaN where the previous step was not logged."""
    steps, rms = run.get_series(Z_RMS)
    return steps[1:], np.where(np.diff(steps) == 1, np.abs(rms[1:] / rms[:-1] - 1), math.nan)


def _build_window_curve(by_seed: Sequence[Series], reduce: Callable[[np.ndarray], Any] = np.mean) -> Curve:
    """Reduce each seed's values over windows of consecutive steps. All the seeds must have the same steps."""
    steps = by_seed[0][0]
    windows = np.array_split(np.arange(len(steps)), min(WINDOW_COUNT, len(steps)))
    points = np.array([[reduce(values[window]) for window in windows] for _, values in by_seed])
    return Curve(np.array([steps[window].mean() for window in windows]), points.mean(0), (points.min(0), points.max(0)))


def _plot_z_level(groups: list[SeedGroup]) -> Plot:
    def draw_panels(change_axes: Axes, alignment_axes: Axes, rms_axes: Axes) -> None:
        entries: dict[str, Any] = {}
        for group in groups:
            change = _build_window_curve(list(map(_compute_rms_changes, group.runs)), lambda each: 100 * each.max())
            alignment, rms = (
                _build_window_curve([run.get_series(metric) for run in group.runs]) for metric in (ALIGNMENT, Z_RMS)
            )
            for axes, curve in ((change_axes, change), (alignment_axes, alignment), (rms_axes, rms)):
                entries[group.optimizer] = draw_band(axes, curve, group.optimizer)
            is_after_warmup = alignment.x > group.values["train.warmup_steps"]
            predicted = predict_z_rms(group.values, alignment.mean[is_after_warmup])
            style = {"color": get_marker_style(group.optimizer)["color"], "linewidth": 0.9}
            rms_axes.plot(alignment.x[is_after_warmup], predicted, linestyle="--", **style)
            rms_axes.axhline(predict_z_rms(group.values, 0.0), linestyle="-.", alpha=0.5, **style)
        (entries["predicted"],) = rms_axes.plot([], [], linestyle="--", **ZERO_LINE)
        (entries["predicted for α = 0"],) = rms_axes.plot([], [], linestyle="-.", alpha=0.5, **ZERO_LINE)
        change_axes.axhline(100 * MAX_CHANGE_IN_PAPER, **ZERO_LINE)
        alignment_axes.axhline(0, **ZERO_LINE)
        labels = {
            change_axes: "largest change of ρ in a step (%)",
            alignment_axes: "alignment α",
            rms_axes: "RMS ρ of z",
        }
        for axes, label in labels.items():
            entries["warm-up"] = axes.axvspan(0, groups[0].values["train.warmup_steps"], color="#eeeeee", zorder=0)
            axes.set(xlabel="step", ylabel=label, xlim=(0, groups[0].steps))
            format_count_axis(axes.xaxis)
        set_log_y_axis(change_axes)
        set_log_y_axis(rms_axes)
        add_legend(rms_axes, entries)

    caption = (
        "ρ is the RMS of z over all the matrices, and α is the cosine between the update and z before the step, "
        f"averaged over the matrices. A run is cut into at most {WINDOW_COUNT} windows of steps. A point is the "
        "largest change in a window on the left, where the line marks the paper's 1%, and the window's mean elsewhere. "
        f"The prediction is {_PREDICTION}, with that window's α. Bands are {RANGES}"
    )
    return Plot("z-level", "The level of z", caption, draw_panels, panel_count=3, size=(3.3, 3.0))


def _build_z_table(groups: list[SeedGroup]) -> Table:
    rows = []
    for group in groups:
        by_seed = list(map(compute_z_metrics, group.runs))
        row: TableRow = {"method": group.optimizer}
        for column, (metric, template) in _TABLE_COLUMNS.items():
            if all(metric in metrics for metrics in by_seed):
                row[column] = to_number(estimate_mean(metrics[metric] for metrics in by_seed), template)
        rows.append(row)
    caption = (
        "The change is the relative one in the RMS of z, after the warm-up. The alignment and the RMS are means over "
        f"the last quarter of the steps, and the last two columns divide the RMS by its prediction. ± gives {INTERVALS}"
    )
    return Table("results", "Results", caption, rows)
