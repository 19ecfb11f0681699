"""Reading plain text, CSV, TSV, JSON and Parquet files."""

import csv
import gzip
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from runner.data.text.sources import load_text
from runner.errors import UserError
from tests.runner.data.text_helpers import (
    CELLS,
    JSONL,
    PROSE,
    TEXTS,
    format_table,
    read_texts,
    write_file,
    write_parquet,
)

TABLE_FILES = {
    "clean.csv": format_table(),
    "excel.CSV": "\ufeff" + format_table().replace("\n", "\r\n"),
    "semicolons.csv": format_table(";"),
    "tabs.tsv": format_table("\t"),
    "spaced.csv": format_table(", "),
    "header.csv": format_table(header="TEXT "),
    "empty-rows.csv": format_table(row_separator="\n\n,\n"),
    "title.csv": "Export, March\n\n" + format_table(";", header="Text;more"),
    "comma-in-title.csv": "Reviews, 2024\n" + format_table(),
    "column-in-title.csv": "Text, 2024\n" + format_table(),
    "hint.csv": "sep=;\n" + format_table(";"),
    "one-column.csv": "\n".join(["text", *CELLS]),
    "clean.jsonl": JSONL,
    "windows.jsonl": "\ufeff" + JSONL.replace("\n", "\r\n\r\n").replace('"text"', '"Text"') + '{"text": null}',
    "lines.json": JSONL,
    "list.json": json.dumps([{"text": text} for text in TEXTS], indent=2),
    "packed.jsonl.gz": gzip.compress(JSONL.encode()),
}


@pytest.mark.parametrize("name", TABLE_FILES)
def test_tables_give_the_same_text_however_they_were_saved(tmp_path, name):
    write_file(tmp_path / name, TABLE_FILES[name])
    assert read_texts(tmp_path / name) == TEXTS


@given(st.lists(st.text('a ,"', min_size=1, max_size=6).filter(str.strip), min_size=1, max_size=6), st.booleans())
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)
def test_a_tsv_gives_a_row_for_each_line_whether_or_not_its_writer_quotes(tmp_path, texts, with_ids):
    def make_row(row_id, text):
        return [row_id, text] if with_ids else [text]

    rows = [make_row("id", "text"), *(make_row(str(index), text) for index, text in enumerate(texts, 1))]
    with (tmp_path / "quoted.tsv").open("w", newline="") as file:
        csv.writer(file, delimiter="\t").writerows(rows)
    assert read_texts(tmp_path / "quoted.tsv") == texts
    rows.append(make_row("9", '"a stray mark'))
    write_file(tmp_path / "plain.tsv", "".join("\t".join(row) + "\n" for row in rows))
    assert read_texts(tmp_path / "plain.tsv") == [*texts, '"a stray mark']


def test_stray_quotation_marks_do_not_join_the_rows_between_them(tmp_path):
    texts = ['"opens', "plain", 'closes"'] * 100
    write_file(tmp_path / "a.tsv", "id\ttext\n" + "".join(f"{index}\t{text}\n" for index, text in enumerate(texts)))
    assert read_texts(tmp_path / "a.tsv") == texts


def test_parquet_gives_the_same_text(tmp_path):
    write_parquet(tmp_path / "a.parquet", [*TEXTS, None])
    assert read_texts(tmp_path / "a.parquet", "Text") == TEXTS


INVALID_FILES = {
    "empty.txt": ("", "empty"),
    "blank.txt": (" \n\n", "empty"),
    "header-only.csv": ("id,text\n", "empty"),
    "short.txt": ("too few words", "too short"),
    "latin.txt": ("café au lait".encode("latin-1"), "not UTF-8"),
    "wide.txt": (PROSE.encode("utf-16"), "not saved as UTF-8"),
    "other.csv": ("id;body\n1;text\n", "no column 'text'.*'id', 'body'"),
    "chat.csv": (",type,message\n0,text,hello\n1,image,cat\n", "no column 'text'.*'', 'type', 'message'"),
    "recurs.csv": (
        "type,message\ntext,hi\n" + "image,cat\n" * 30 + "text,bye\n",
        "no column 'text'.*'type', 'message'",
    ),
    "ragged.tsv": ('id\ttext\n1\t"a\n2\tb"\nTotal: 2\n', "join lines that look like rows"),
    "twice.csv": ("text,text\na,b\n", "more than one column"),
    "unquoted.csv": ("id,text\n1,a\n2,b, c\n", "Line 3 .* more cells"),
    "unclosed.csv": ('id,text\n1,"a\n2,b\n', "not valid CSV"),
    "broken.jsonl": ('{"text": "a"}\n{"text"\n', "Line 2 .* not valid JSON"),
    "nested.jsonl": ('{"text": ["a"]}', "list values"),
    "bare.jsonl": ('"a"', "not a record"),
    "surrogate.jsonl": ('{"text": "a\\ud83d"}', "surrogate"),
    "broken.parquet": ("words", "not valid Parquet"),
    "broken.txt.gz": ("words", "Cannot read"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_invalid_files_are_reported_with_the_cause(tmp_path, name):
    content, message = INVALID_FILES[name]
    with pytest.raises(UserError, match=message):
        load_text(write_file(tmp_path / name, content))
    assert not list(tmp_path.rglob("*.partial"))


def test_the_suffix_of_a_symlink_selects_the_reader(tmp_path):
    (tmp_path / "a.jsonl").symlink_to(blob := write_file(tmp_path / "9f2c", JSONL * 20))
    copy = shutil.copy(blob, tmp_path / "b.jsonl")
    assert load_text(str(tmp_path / "a.jsonl"), context=4).fingerprint == load_text(str(copy), context=4).fingerprint
