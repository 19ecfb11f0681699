"""From a directory of runs to the files of its report."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

from runner.errors import UserError
from runner.report.branches import build_branch_sections
from runner.report.compare import compare
from runner.report.figures.plot import Plot
from runner.report.formats import Table
from runner.report.page import Section, render_page
from runner.report.runs import SkippedRun, load_runs
from runner.report.sections import build_problem_sections, build_result_sections, build_unfinished_sections
from runner.runs.records import REPORT_MANIFEST
from runner.system.files import write_text

MAX_FIGURES = 36  # drawing takes nearly all of a report's time
_INDEX = "index.html"


def write_report(
    root: Path,
    baseline: str | None = None,
    target: float | None = None,
    *,
    pool_code: bool = False,
    max_figures: int = MAX_FIGURES,
) -> tuple[Path, list[SkippedRun]]:
    """Write `root/report`. Return its page, and the runs that were left out."""
    if target is not None and not math.isfinite(target):
        raise UserError(f"the target must be a finite loss, not {target}")
    runs, damaged = load_runs(root)
    if not runs:
        raise UserError(f"{root} holds no readable runs" + "".join(f"\n  {name}: {reason}" for name, reason in damaged))
    optimizers = sorted({run.optimizer for run in runs})
    if baseline is not None and baseline not in optimizers:
        raise UserError(f"no run uses the baseline {baseline!r}; choose from {', '.join(optimizers)}")

    comparisons, unused = compare(runs, pool_code)
    skipped = sorted(damaged + unused)
    used = [run for comparison in comparisons for group in comparison.groups for run in group.runs]
    diverged = [run for run in used if run.status == "diverged"]
    sections = build_branch_sections(runs, comparisons) + build_result_sections(comparisons, baseline, target)
    sections += build_unfinished_sections(runs) + build_problem_sections(diverged, skipped)
    _limit_figures(sections, max_figures)
    subtitle = f"Runs: {len(used) - len(diverged)} finished, {len(diverged)} diverged, {len(skipped)} left out."
    return write_sections(root / "report", f"Report on {root.resolve().name}", subtitle, sections), skipped


def write_sections(directory: Path, title: str, subtitle: str, sections: Sequence[Section]) -> Path:
    """Save every table and figure, and the page. What an earlier call wrote is removed, and nothing else."""
    filenames = _assign_filenames(sections)
    directory.mkdir(parents=True, exist_ok=True)
    manifest = directory / REPORT_MANIFEST
    previous_filenames = set(manifest.read_text(encoding="utf-8").splitlines()) if manifest.exists() else set()
    for path in [path for path in directory.iterdir() if path.name in previous_filenames]:
        path.unlink()
    write_text(manifest, "\n".join([_INDEX, *filenames]))  # first, so that an interrupted report is cleared too

    for section in sections:
        for table in section.tables:
            table.save(directory)
        for plot in list(section.plots):
            try:
                plot.save(directory)
            except UserError as error:  # factors.jsonl and layers.jsonl are read only now
                section.plots.remove(plot)
                section.notes.append(f'"{plot.title}" is not drawn: {error}')
    write_text(directory / _INDEX, render_page(title, subtitle, sections, directory))
    return directory / _INDEX


def _assign_filenames(sections: Sequence[Section]) -> list[str]:
    """Give each table and figure a name that is unique and safe for a file, and return all their filenames."""
    used_names: set[str] = set()
    filenames = []
    for section in sections:
        items: list[Table | Plot] = [*section.tables, *section.plots]
        for item in items:
            name = re.sub(r"[^a-z0-9_-]", "_", f"{section.name}-{item.name}".lower())[:120]
            item.name = f"{name}-{len(used_names)}" if name in used_names else name
            used_names.add(item.name)
            filenames += item.filenames
    return filenames


def _limit_figures(sections: Sequence[Section], max_figures: int) -> None:
    """At each `detail_level` in turn, keep each section's first figure, then each one's second, and so on."""
    order = sorted(
        (plot.detail_level, depth, index)
        for index, section in enumerate(sections)
        for depth, plot in enumerate(section.plots)
    )
    section_indices = [index for *_, index in order[: max(max_figures, 0)]]
    for index, section in enumerate(sections):
        count = section_indices.count(index)
        if dropped := section.plots[count:]:
            titles = "; ".join(plot.title for plot in dropped)
            section.notes.append(f"Not drawn without --max-figures {len(order)}: {titles}.")
            del section.plots[count:]
