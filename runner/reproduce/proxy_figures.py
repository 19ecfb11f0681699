"""The figure and tables of the test of FOAM's proxy."""

from statistics import median
from typing import Any

import numpy as np

from runner.report.figures.canvas import Axes, add_legend
from runner.report.figures.plot import Plot
from runner.report.formats import Number, Table, TableRow
from runner.report.styles import get_marker_style
from runner.report.values import group_by

Measurements = dict[str, Any]  # of one configuration, or of all

_SCORES = {"FOAM's proxy h": ("foam", "auc"), "off-diagonal fraction": ("shampoo_residual", "rival auc")}


def build_proxy_figures(data: Measurements) -> list[Plot | Table]:
    return [_build_paper_table(data), _plot_scores(data["configurations"]), _build_drift_table(data["configurations"])]


def _build_paper_table(data: Measurements) -> Table:
    configurations = data["configurations"]

    def get_column(key: str) -> list[float]:
        return [configuration[key] for configuration in configurations]

    figures = {
        "ROC-AUC of h, median": (0.9988, median(get_column("auc"))),
        "ROC-AUC of h, worst": (0.902, min(get_column("auc"))),
        "ROC-AUC of the off-diagonal fraction, median": (0.672, median(get_column("rival auc"))),
        "true error / h, median of the configurations' medians": (0.761, median(get_column("median ratio"))),
        "true error / h, median of all samples": (0.761, data["median ratio"]),
        "true error / h, largest": (0.999, max(get_column("largest ratio"))),
        "Pearson correlation of the logarithms, median": (0.9994, median(get_column("pearson"))),
        "Spearman correlation, median": (0.9982, median(get_column("spearman"))),
    }
    rows: list[TableRow] = [
        {"figure": name, "paper": Number(paper_value, "{:g}"), "ours": Number(our_value, "{:.4f}")}
        for name, (paper_value, our_value) in figures.items()
    ]
    caption = (
        f"AUCs and correlations are taken within each of {len(configurations)} configurations, which hold "
        f"{data['samples']:,} samples. An AUC is for finding the largest fifth of a configuration's true errors. We do "
        "not know which of the two median ratios is the paper's."
    )
    return Table("results", "Beside the paper", caption, rows)


def _build_drift_table(configurations: list[Measurements]) -> Table:
    columns = {
        "drift": "drift",
        "auc": "AUC of h",
        "rival auc": "AUC of the fraction",
        "median ratio": "true error / h",
    }
    rows: list[TableRow] = [
        {name: Number(median(each[key] for each in group), "{:.4g}") for key, name in columns.items()}
        for group in group_by(configurations, lambda configuration: configuration["drift"])
    ]
    return Table("by-drift", "By the size of the drift", "Medians over the configurations with that drift.", rows)


def _plot_scores(configurations: list[Measurements]) -> Plot:
    def draw_panels(proxy_axes: Axes, residual_axes: Axes, aucs: Axes) -> None:
        error, *scores = np.concatenate([configuration["first"] for configuration in configurations], axis=1)
        entries: dict[str, Any] = {}
        for axes, score, (label, (method, key)) in zip(
            (proxy_axes, residual_axes), scores, _SCORES.items(), strict=True
        ):
            colour = get_marker_style(method)["color"]
            axes.scatter(score, error, s=3, color=colour, alpha=0.35, linewidths=0, rasterized=True)
            axes.set(xscale="log", yscale="log", xlabel=label, ylabel="true error of the stale root")
            for axis in (axes.xaxis, axes.yaxis):
                axis.set_major_formatter("{x:g}")
            entries[label] = aucs.ecdf([configuration[key] for configuration in configurations], color=colour)
        (entries["true error = h"],) = proxy_axes.plot(*[[error.min(), error.max()]] * 2, "k--", linewidth=0.8)
        aucs.set(xlabel="ROC-AUC", ylabel="fraction of configurations at or below")
        add_legend(proxy_axes, entries)

    caption = "Left and middle: every damping of each configuration's first trial. Right: the AUCs, over all trials."
    return Plot("proxy", "The scores against the true error", caption, draw_panels, panel_count=3, size=(3.2, 3.0))
