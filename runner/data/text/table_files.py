"""Reads the records of a table, or one column as text. No type is inferred, so "null", "NA" and "007" are unchanged."""

__lazy_modules__ = ["pyarrow", "pyarrow.parquet"]

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain, repeat
from pathlib import Path
from typing import IO, Any

import pyarrow
import pyarrow.parquet

from runner.data.text.conversations import find_record_format
from runner.data.text.delimited import find_header, is_same_column, read_rows
from runner.errors import UserError

TEXT_DECODER = json.JSONDecoder(parse_int=str, parse_float=str)
DELIMITERS = {".csv": ",;\t|", ".tsv": "\t,;|"}  # in order of preference


def find_column(names: Iterable[str], column: str, location: str) -> str:
    """Return the name that equals `column`, or else the one that differs only in case and surrounding whitespace."""
    names = list(names)
    matches = [name for name in names if name == column] or [name for name in names if is_same_column(name, column)]
    if len(matches) != 1:
        problem = "more than one" if matches else "no"
        options = ", ".join(repr(name[:40]) for name in names[:20])
        raise UserError(
            f"{location} has {problem} column {column!r}. Set dataset.column to one of: {options}.{_advise_chat(names)}"
        )
    return matches[0]


def extract_text(record: Any, column: str, location: str) -> str:
    """Return the text in `column` of `record`, or "" for a missing value. `location` is for error messages."""
    if not isinstance(record, Mapping):
        raise UserError(f'{location} is not a record such as {{"{column}": "…"}}.')
    value = record[column if column in record else find_column(record, column, location)] if record else None
    if not isinstance(value, str | None):
        advice = _advise_chat(list(record))
        raise UserError(f"{location} has {type(value).__name__} values in the column {column!r}, not text.{advice}")
    text = value or ""
    try:
        text.encode()
    except UnicodeEncodeError as error:  # a JSON escape can produce a lone surrogate, which UTF-8 cannot encode
        raise UserError(f"{location} has half of a Unicode surrogate pair, {text[error.start]!a}.") from error
    return text


def read_csv_column(stream: IO[str], column: str, name: str, delimiters: str) -> Iterator[str]:
    """`stream` must be seekable. If several of `delimiters` fit equally well, the first is used."""
    header = find_header(stream, column, delimiters)
    if header is None:
        return
    rows = read_rows(stream, header, name)
    names = next(rows)
    index = names.index(find_column(names, column, name))
    yield from (row[index] for row in rows if index < len(row))


def read_csv_records(stream: IO[str], key_columns: list[str], name: str, delimiters: str) -> Iterator[tuple[str, Any]]:
    for column in key_columns:
        stream.seek(0)
        header = find_header(stream, column, delimiters)
        if header and any(is_same_column(cell, column) for cell in header.cells):
            break
    if header is None:
        return
    rows = read_rows(stream, header, name)
    names = next(rows)
    for number, row in enumerate(rows, 1):
        if any(map(str.strip, row)):
            yield f"Row {number} of {name}", dict(zip(names, chain(row, repeat("")), strict=False))


def read_json_column(stream: IO[str], column: str, name: str, may_be_list: bool = False) -> Iterator[str]:
    for location, record in read_json_records(stream, name, may_be_list, TEXT_DECODER.decode):
        yield extract_text(record, column, location)


def read_json_records(
    stream: IO[str], name: str, may_be_list: bool, decode: Callable[[str], Any] = json.loads
) -> Iterator[tuple[str, Any]]:
    """A file has a record on each line, or if `may_be_list`, possibly one list of them, which is loaded into memory."""
    is_list = may_be_list and stream.read(1024).lstrip().startswith("[")
    stream.seek(0)
    if is_list:
        for number, record in enumerate(_parse_json(stream.read(), name, decode), 1):
            yield f"Record {number} of {name}", record
        return
    for number, line in enumerate(stream, 1):
        if line.strip():
            location = f"Line {number} of {name}"
            yield location, _parse_json(line, location, decode)


def read_parquet_column(file: Path, column: str) -> Iterator[str]:
    return (extract_text(record, column, str(file)) for _, record in read_parquet_records(file, column))


def read_parquet_records(file: Path, column: str | None = None) -> Iterator[tuple[str, Any]]:
    """If `column` is given, only that is read."""
    try:
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            columns = None if column is None else [find_column(table.schema_arrow.names, column, str(file))]
            batches = (batch.to_pylist() for batch in table.iter_batches(batch_size=256, columns=columns))
            for number, record in enumerate(chain.from_iterable(batches), 1):
                yield f"Row {number} of {file}", record
    except pyarrow.ArrowException as error:
        raise UserError(f"{file} is not valid Parquet: {error}") from error


def _parse_json(text: str, location: str, decode: Callable[[str], Any]) -> Any:
    try:
        return decode(text)
    except json.JSONDecodeError as error:
        raise UserError(f"{location} is not valid JSON: {error.msg} (character {error.pos + 1}).") from error


def _advise_chat(names: list[str]) -> str:
    return " These are chat records, which dataset=chat reads." if find_record_format(names) else ""


TEXT_READERS: dict[str, Callable[[IO[str], str, str], Iterator[str]]] = {
    **{suffix: partial(read_csv_column, delimiters=delimiters) for suffix, delimiters in DELIMITERS.items()},
    ".jsonl": read_json_column,
    ".ndjson": read_json_column,
    ".json": partial(read_json_column, may_be_list=True),
}
TABLE_SUFFIXES = (*TEXT_READERS, ".parquet")
