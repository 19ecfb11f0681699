"""Parses CSV and TSV files, detecting the header line, the delimiter and whether quotation marks are syntax."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, NamedTuple

from runner.errors import UserError

HEADER_SEARCH_LINES = 20
NUMBER = re.compile(r"\s*[-+]?(\d+[.,]?\d*|\.\d+)([eE][-+]?\d+)?\s*")
QUOTED_CELL = re.compile(r'"[^"]*(""[^"]*)*"')


class Header(NamedTuple):
    line_index: int
    delimiter: str
    cells: list[str]
    skips_initial_space: bool  # True if a space follows a delimiter; otherwise a cell's leading spaces are its text


def is_same_column(name: str, column: str) -> bool:
    return name.strip().casefold() == column.strip().casefold()


def find_header(stream: IO[str], column: str, delimiters: str) -> Header | None:
    """Return the first line that has `column`, or else the most likely header, so that an error can list its cells.

    A line after the first is data, and not a header, if a cell is a number or occurs again in its column.
    """
    csv.field_size_limit(2**31 - 1)  # the default rejects documents over 128 KiB
    first_lines = enumerate(islice(stream, HEADER_SEARCH_LINES))
    lines = [_parse_header(index, text, column, delimiters) for index, text in first_lines]
    lines = [line for line in lines if any(cell.strip() for cell in line.cells)]
    non_numeric_lines = [line for line in lines if not any(map(NUMBER.fullmatch, line.cells))]
    for line in non_numeric_lines:
        if _has_column(line.cells, column) and (line is lines[0] or not _has_recurring_cell(stream, line)):
            return line
    if lines and _has_column(lines[0].cells, column):
        return lines[0]
    likely_headers = [line for line in non_numeric_lines if len(line.cells) > 1 and not _has_column(line.cells, column)]
    return next(iter(likely_headers + lines), None)


def read_rows(stream: IO[str], header: Header, file_name: str) -> Iterator[list[str]]:
    """Return the rows of `stream`, starting with the header."""
    if header.delimiter == "\t" and all(len(row) == len(header.cells) for row in _split_at_tabs(stream, header)):
        # Each line is a row. Most programs that write such files treat quotation marks as ordinary characters.
        quoted_cells = (cell for row in _split_at_tabs(stream, header) for cell in row if cell.startswith('"'))
        if not all(map(QUOTED_CELL.fullmatch, quoted_cells)):
            return _split_at_tabs(stream, header)
    return _read_quoted_rows(stream, header, file_name)


def _read_quoted_rows(stream: IO[str], header: Header, file_name: str) -> Iterator[list[str]]:
    delimiter = header.delimiter
    reader = csv.reader(
        _read_from_header(stream, header), delimiter=delimiter, skipinitialspace=header.skips_initial_space, strict=True
    )
    column_count = multiline_count = 0
    merged_count = 0  # multiline TSV rows whose first and last lines each have enough tabs to be a row
    try:
        for row in reader:
            column_count = column_count or len(row)
            if any(cell.strip() for cell in row[column_count:]):
                raise csv.Error(f"it has more cells than the header; put quotes around text with {delimiter!r} in it")
            if delimiter == "\t" and column_count > 1 and len(lines := "\t".join(row).split("\n")) > 1:
                multiline_count += 1
                merged_count += all(line.count("\t") >= column_count - 1 for line in (lines[0], lines[-1]))
            yield row
    except csv.Error as error:
        line_number = header.line_index + reader.line_num
        raise UserError(f"Line {line_number} of {file_name} is not valid CSV: {error}.") from error
    if merged_count > multiline_count / 2:
        raise UserError(
            f"In {file_name}, quotation marks join lines that look like rows. If the quotation marks are part of"
            " the text, give every line as many tabs as the header has."
        )


def _parse_header(line_index: int, text: str, column: str, delimiters: str) -> Header:
    """Prefer the delimiter that produces `column`, and then the one that produces the most cells."""
    cells = {option: next(csv.reader([text], delimiter=option, skipinitialspace=True), []) for option in delimiters}
    delimiter = max(delimiters, key=lambda option: (_has_column(cells[option], column), len(cells[option])))
    return Header(line_index, delimiter, cells[delimiter], delimiter + " " in text)


def _has_column(cells: list[str], column: str) -> bool:
    return any(is_same_column(cell, column) for cell in cells)


def _has_recurring_cell(stream: IO[str], header: Header) -> bool:
    later_lines = islice(_read_from_header(stream, header), 1, None)
    rows = csv.reader(later_lines, delimiter=header.delimiter, skipinitialspace=True)
    return any(name and cell == name for row in rows for name, cell in zip(header.cells, row, strict=False))


def _read_from_header(stream: IO[str], header: Header) -> Iterator[str]:
    stream.seek(0)
    return islice(stream, header.line_index, None)


def _split_at_tabs(stream: IO[str], header: Header) -> Iterator[list[str]]:
    return (line.removesuffix("\n").split("\t") for line in _read_from_header(stream, header) if line.strip())
