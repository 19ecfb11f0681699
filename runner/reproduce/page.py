"""From a study's data.json to its figures, its tables and the Markdown page that holds them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from runner.errors import UserError
from runner.report.caveats import list_caveats
from runner.report.compare import compare
from runner.report.comparison_tables import SEARCH_CAPTION, build_search_cells
from runner.report.figures.plot import Plot
from runner.report.formats import Table, TableRow, escape_markdown
from runner.report.result import RESULT_FILE, ComparisonResult, ResultFile
from runner.report.values import group_by
from runner.reproduce import comparison_figures, foam_figures, proxy_figures, sf_figures, z_level
from runner.reproduce.claims import build_claims_table
from runner.reproduce.result_file import load_result_file
from runner.reproduce.study import Claim
from runner.system.files import write_text

PAGE = "README.md"
FIGURE_BUILDERS: dict[str, Callable[[ComparisonResult], list[Plot | Table]]] = {
    "anytime": sf_figures.build_anytime_figures,
    "decay": sf_figures.build_decay_figures,
    "z_level": z_level.build_z_level_figures,
    "ablation": sf_figures.build_ablation_figures,
    "methods": foam_figures.build_method_figures,
    "grid": foam_figures.build_grid_figures,
    "trade_off": foam_figures.build_trade_off_figures,
    "rivals": comparison_figures.build_ranking_figures,
    "horizons": comparison_figures.build_horizon_figures,
    "transfer": comparison_figures.build_transfer_figures,
}


def write_study_page(directory: Path, claims: Sequence[Claim]) -> Path:
    """Trains nothing, and reads no run's directory. Returns the page's path."""
    result = load_result_file(directory)
    try:
        items = proxy_figures.build_proxy_figures(result.proxy) if result.proxy else []
        for comparison in result.comparisons:
            items += [_add_part_name(item, comparison.part) for item in FIGURE_BUILDERS[result.figures](comparison)]
        tables = build_claims_table(claims, result.comparisons), _build_tuning_table(result.comparisons)
        items += [table for table in tables if table.rows]
        parts = [
            f"# {escape_markdown(result.study)}",
            *map(escape_markdown, (result.description, _describe_origin(result))),
        ]
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(f"{directory / RESULT_FILE} does not hold what its figures need ({error!r})") from None
    for item in items:
        item.save(directory)
        title = escape_markdown(item.title)
        if isinstance(item, Table):
            parts += [f"## {title}", item.markdown().rstrip()]
        else:
            parts += [f"## {title}", f"![{title}]({item.name}.png)", escape_markdown(item.caption)]
    write_text(directory / PAGE, "\n\n".join(parts) + "\n")
    return directory / PAGE


def list_provenance_values(result: ResultFile, section: str, key: str) -> list[str]:
    records = [record for comparison in result.comparisons for arm in comparison.arms for record in arm.runs]
    return sorted({str(record.summary["provenance"][section][key]) for record in records})


def _add_part_name(item: Plot | Table, part: str | None) -> Plot | Table:
    return replace(item, name=f"{part}-{item.name}", title=f"{part.capitalize()}: {item.title}") if part else item


def _build_tuning_table(comparisons: Sequence[ComparisonResult]) -> Table:
    rows: list[TableRow] = [
        {
            "method": arm.label,
            "part": ", ".join(filter(None, [comparison.part, arm.value])) or None,
            "steps": arm.horizons[-1],
            **build_search_cells(arm.search),
        }
        for comparison in comparisons
        for arm in comparison.arms
        if arm.search.trials
    ]
    caption = "Trials use seed 0, which no other table or figure does. data.json has every trial's loss."
    return Table("tuning", "Tuning", f"{caption} {SEARCH_CAPTION}", rows)


def _describe_origin(result: ResultFile) -> str:
    sentences = [f"Drawn by runner.reproduce from data.json, at the {result.scale} scale."]
    if result.overrides:
        sentences.append(f"It departs from the study by {' '.join(result.overrides)}.")
    keys = {
        "Python": ("versions", "python"),
        "torch": ("versions", "torch"),
        "precision": ("hardware", "precision"),
        "data": ("fingerprints", "data"),
    }
    values = {name: " and ".join(value[:16] for value in list_provenance_values(result, *keys[name])) for name in keys}
    if result.comparisons:
        sentences.append(f"Made with {', '.join(f'{name} {value}' for name, value in values.items())}.")
    for comparison in result.comparisons:
        for arms in group_by(comparison.arms, lambda arm: arm.value):
            runs = [run for arm in arms for run in arm.read_runs(arm.horizons[-1])]
            sentences += list_caveats(compare(runs, pool_code=True)[0])
    return " ".join(dict.fromkeys(sentences))
