"""The report as one HTML page, which needs no other file."""

import base64
from collections.abc import Sequence
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from runner.report.figures.plot import Plot
from runner.report.formats import Table

_MAX_UNFOLDED_ROWS = 20
_CSS = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; background: #fff; max-width: 78rem; margin: 2rem auto;
       padding: 0 1rem; overflow-wrap: break-word }
h2 { margin-top: 2.5rem; border-bottom: 2px solid #222 }
summary, figure b { font-weight: 600; font-size: 15px; color: #222 }
summary { cursor: pointer }
details { margin: 1.2rem 0 }
a { color: #0072b2 }
.scroll { overflow-x: auto }
table { border-collapse: collapse; font-size: 14px; font-variant-numeric: tabular-nums; margin: .4rem 0 }
th, td { padding: .25rem .7rem; text-align: left; border-bottom: 1px solid #ddd }
th { border-bottom-color: #222; vertical-align: bottom }
.number { text-align: right }
td.number { white-space: nowrap }
.caption, figcaption { color: #555; font-size: 13px; margin: .3rem 0; max-width: 60rem }
.note { border-left: 4px solid #e69f00; background: #fdf6e7; padding: .4rem .8rem }
.finding { font-size: 17px; margin: .3rem 0 }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(30rem, 100%), 1fr)); gap: 2rem }
figure { margin: 0 }
figure:only-child { grid-column: 1 / -1; max-width: 46rem; margin-top: 1rem }
img { width: 100% }
"""


@dataclass
class Section:
    name: str  # starts the names of its files
    title: str
    tables: list[Table]
    plots: list[Plot] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)  # sentences to read first


def render_page(title: str, subtitle: str, sections: Sequence[Section], directory: Path) -> str:
    """The figures must have been saved in `directory`."""
    contents = "".join(f'<li><a href="#{section.name}">{escape(section.title)}</a></li>' for section in sections)
    parts = [
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{escape(title)}</title>\n<style>{_CSS}</style>",
        f"<h1>{escape(title)}</h1>\n<p>{escape(subtitle)}</p>\n<ul>{contents}</ul>",
    ]
    for section in sections:
        parts.append(f'<h2 id="{section.name}">{escape(section.title)}</h2>')
        parts += [f'<p class="finding">{escape(finding)}</p>' for finding in section.findings]
        parts += [f'<p class="note">{escape(note)}</p>' for note in section.notes]
        tables = [_render_table(table) for table in section.tables]
        figures = ['<div class="figures">', *(_render_figure(plot, directory) for plot in section.plots), "</div>"]
        parts += figures + tables if len(section.plots) == 1 else tables + figures  # a lone figure is the headline
    return "\n".join([*parts, "</html>\n"])


def _render_table(table: Table) -> str:
    is_long = len(table.rows) > _MAX_UNFOLDED_ROWS
    title = f"{table.title} ({len(table.rows)} rows)" if is_long else table.title
    return (
        f"<details{'' if is_long else ' open'}><summary>{escape(title)}</summary>"
        f'<div class="scroll">{table.to_html()}</div>'
        f'<p class="caption">{escape(table.caption)} {_render_links(table.filenames)}</p></details>'
    )


def _render_figure(plot: Plot, directory: Path) -> str:
    image = base64.b64encode((directory / f"{plot.name}.png").read_bytes()).decode()
    return (
        f'<figure><b>{escape(plot.title)}</b><img alt="{escape(plot.title)}" src="data:image/png;base64,{image}">'
        f"<figcaption>{escape(plot.caption)} {_render_links(plot.filenames)}</figcaption></figure>"
    )


def _render_links(filenames: list[str]) -> str:
    return " ".join(f'<a href="{escape(name)}">{name.rpartition(".")[2].upper()}</a>' for name in filenames)
