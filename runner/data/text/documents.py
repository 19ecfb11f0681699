"""Reads files as documents: one for each plain text file, and one for each row of a table."""

import gzip
import hashlib
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from runner.data.text import table_files
from runner.errors import UserError

Document = Iterable[str]  # consecutive parts, so that a large file is never in memory at once; can be iterated twice

READ_CHUNK_SIZE = 1 << 16  # characters
MAX_HASHED_FILE_SIZE = 1 << 26  # bytes
TOKEN_SUFFIXES = (".bin", ".npy")
TOKENS_ADVICE = "For pre-tokenised files, use dataset=tokens."


def filter_readable_files(paths: list[Path], column: str | None) -> list[Path]:
    """Return the tables among `paths`, and the plain text files too if `column` is None."""
    files = [path for path in paths if path.is_file()]
    return [file for file in files if is_table(file) or (column is None and _is_text(file))]


def is_table(file: Path) -> bool:
    return get_suffix(file) in table_files.TABLE_SUFFIXES


def compute_file_signature(file: Path) -> str:
    """Return the file's hash, or for a large file its size and timestamps, which avoids reading it at every start."""
    with translate_read_errors(file), file.open("rb") as stream:
        stat = os.fstat(stream.fileno())
        if stat.st_size > MAX_HASHED_FILE_SIZE:
            return f"{file.name} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}"
        return get_suffix(file) + hashlib.file_digest(stream, "sha256").hexdigest()


def read_documents(files: list[Path], column: str | None) -> Iterator[Document]:
    for file in files:
        if is_table(file):
            yield from ([text] for text in _read_column(file, column or "text"))
        else:
            yield _PlainTextDocument(file)


def read_records(file: Path, key_columns: list[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row of a table after its location. One of `key_columns` identifies the header of a CSV file."""
    with translate_read_errors(file):
        if (suffix := get_suffix(file)) == ".parquet":
            yield from table_files.read_parquet_records(file)
            return
        with _open_file(file, "rt") as stream:
            if suffix in table_files.DELIMITERS:
                yield from table_files.read_csv_records(stream, key_columns, str(file), table_files.DELIMITERS[suffix])
            else:
                yield from table_files.read_json_records(stream, str(file), may_be_list=suffix == ".json")


@dataclass(frozen=True)
class _PlainTextDocument:
    file: Path

    def __iter__(self) -> Iterator[str]:
        with translate_read_errors(self.file), _open_file(self.file, "rt") as stream:
            yield from iter(partial(stream.read, READ_CHUNK_SIZE), "")


def _read_column(file: Path, column: str) -> Iterator[str]:
    with translate_read_errors(file):
        if get_suffix(file) == ".parquet":
            yield from table_files.read_parquet_column(file, column)
        else:
            with _open_file(file, "rt") as stream:
                yield from table_files.TEXT_READERS[get_suffix(file)](stream, column, str(file))


def _is_text(file: Path) -> bool:
    """As in Git, a file is binary if its first 8000 bytes contain a null byte."""
    with translate_read_errors(file), _open_file(file, "rb") as stream:
        return b"\0" not in stream.read(8000)


def get_suffix(file: Path) -> str:
    """Return the lower-case suffix, ignoring a final .gz."""
    return Path(file.name.lower().removesuffix(".gz")).suffix


def _open_file(file: Path, mode: str) -> IO[Any]:
    """Text mode drops a byte-order mark and converts every line ending to LF."""
    opener: Any = gzip.open if file.suffix.lower() == ".gz" else open
    return opener(file, mode, encoding="utf-8-sig" if mode == "rt" else None)


@contextmanager
def translate_read_errors(file: Path) -> Iterator[None]:
    try:
        yield
    except UnicodeDecodeError as error:
        advice = TOKENS_ADVICE if get_suffix(file) in TOKEN_SUFFIXES else "Save it as UTF-8."
        raise UserError(f"{file} is not UTF-8 text. {advice}") from error
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {file}: {error}") from error
