"""A table, and its text as CSV, Markdown, LaTeX and HTML. Names stay text in each."""

import csv
import html
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from runner.report.stats import Estimate
from runner.report.styles import get_display_name
from runner.runs.summaries import get_number_format
from runner.system.files import atomic_write, write_text


class Number(NamedTuple):
    value: float
    template: str | None = None  # for readers, since CSV gets the value in full; None chooses by the column's sizes
    ci_half_width: float | None = None
    bound: str = ""  # "≤ " or "≥ " if the value is only a bound
    bold: bool = False  # in LaTeX and HTML

    @property
    def magnitude(self) -> float:
        return max(abs(self.value), self.ci_half_width or 0)

    def format_text(self, default_template: str | None = None) -> str:
        template = self.template or default_template or get_number_format(self.magnitude)
        interval = "" if self.ci_half_width is None else f" ± {template.format(self.ci_half_width)}"
        return self.bound + template.format(self.value) + interval


TableValue = str | int | Number | None
TableRow = dict[str, TableValue]

NAME_COLUMNS = ("optimizer", "against", "method", "baseline", "schedule-free")

_LATEX = {
    **{char: "\\" + char for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # at the start of a row, these would be arguments of \\
    **{char: f"${char}$" for char in "<>|"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"},
    **{"±": r"$\pm$", "≤": r"$\le$", "≥": r"$\ge$", "×": r"$\times$", "−": "$-$", "–": "--"},
}


def to_number(estimate: Estimate | None, template: str | None = None) -> Number | None:
    return None if estimate is None else Number(estimate.mean, template, estimate.ci_half_width)


@dataclass
class Table:
    name: str
    title: str
    caption: str
    rows: list[TableRow]

    @property
    def columns(self) -> list[str]:
        """Those with a value in any row."""
        names = dict.fromkeys(name for row in self.rows for name in row)
        return [name for name in names if any(row.get(name) is not None for row in self.rows)]

    @property
    def filenames(self) -> list[str]:
        return [f"{self.name}.{suffix}" for suffix in ("csv", "md", "tex")]

    def save(self, directory: Path) -> None:
        for name, text in zip(self.filenames, (self.to_csv(), self.markdown(), self.to_latex()), strict=True):
            with atomic_write(directory / name) as temp_path:
                temp_path.write_text(text, encoding="utf-8", newline="")

    def to_csv(self) -> str:
        columns: dict[str, list] = {}
        for name in self.columns:
            cells = [row.get(name) for row in self.rows]
            columns[name] = [_to_csv_value(cell) for cell in cells]
            half_widths = [cell.ci_half_width if isinstance(cell, Number) else None for cell in cells]
            if any(half_width is not None for half_width in half_widths):
                columns[f"{name} ci95"] = half_widths
        text = io.StringIO()
        csv.writer(text).writerows([map(_to_csv_value, columns), *zip(*columns.values(), strict=True)])
        return text.getvalue()

    def markdown(self) -> str:
        header, *body = self._format_cells(escape_markdown, "%s")
        lines = [header, ["---:" if self._is_numeric(name) else "---" for name in self.columns], *body]
        return "".join(f"| {' | '.join(line)} |\n" for line in lines) + f"\n{escape_markdown(self.caption)}\n"

    def to_latex(self) -> str:
        header, *body = [" & ".join(line) + r" \\" for line in self._format_cells(_escape_latex, r"\textbf{%s}")]
        alignment = "".join("r" if self._is_numeric(name) else "l" for name in self.columns)
        preamble = [f"% Needs booktabs. {_escape_latex(self.caption)}", rf"\begin{{tabular}}{{{alignment}}}"]
        return "\n".join([*preamble, r"\toprule", header, r"\midrule", *body, r"\bottomrule", r"\end{tabular}", ""])

    def to_html(self) -> str:
        classes = [' class="number"' if self._is_numeric(name) else "" for name in self.columns]
        lines = []
        for index, line in enumerate(self._format_cells(html.escape, "<b>%s</b>")):
            tag = "td" if index else "th"
            cells = (f"<{tag}{attribute}>{text}</{tag}>" for attribute, text in zip(classes, line, strict=True))
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "<table>\n" + "\n".join(lines) + "\n</table>"

    def _format_cells(self, escape: Callable[[str], str], bold: str) -> list[tuple[str, ...]]:
        """The header and the rows. All the numbers of a column get one format."""
        columns = []
        for name in self.columns:
            cells = [row.get(name) for row in self.rows]
            template = get_number_format(max((cell.magnitude for cell in cells if isinstance(cell, Number)), default=0))
            texts = [escape(name)]
            for cell in cells:
                if isinstance(cell, Number):
                    texts.append((bold if cell.bold else "%s") % escape(cell.format_text(template)))
                elif isinstance(cell, str) and name in NAME_COLUMNS:
                    texts.append(escape(get_display_name(cell)))
                else:
                    texts.append(escape("–" if cell is None else str(cell)))
            columns.append(texts)
        return list(zip(*columns, strict=True)) or [()]

    def _is_numeric(self, column: str) -> bool:
        return any(isinstance(row.get(column), int | Number) for row in self.rows)


def write_csv(path: Path, rows: list[TableRow]) -> None:
    """For rows that are only read by programs, and so have no caption and no other format."""
    write_text(path, Table("", "", "", rows).to_csv().replace("\r\n", "\n"))


def _to_csv_value(cell: TableValue) -> str | float | None:
    if isinstance(cell, Number):
        return f"{cell.bound}{cell.value}" if cell.bound else cell.value
    # A spreadsheet would run such text as a formula.
    return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _escape_latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))
