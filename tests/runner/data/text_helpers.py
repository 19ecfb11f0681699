"""Text files and tables for the tests."""

import json
import struct

import pyarrow
import pyarrow.parquet

from runner.data.listing import DirectoryScanner
from runner.data.text.documents import read_documents
from runner.data.text.sources import load_text
from runner.data.text.splits import select_files


def load_letter_files(root, names, **overrides):
    """Write files that repeat one letter each (a, b, and so on), and return the letters in each split."""
    for index, name in enumerate(names):
        text = chr(97 + index) * 400
        write_file(root / name, json.dumps({"text": text}) if name.endswith("jsonl") else text)
    data = load_text(
        str(root), context=4, **{key: str(root / value) if "path" in key else value for key, value in overrides.items()}
    )
    return {split: "".join(sorted(set(tokens.tobytes().decode()))).strip() for split, tokens in data.tokens.items()}


TEXTS = ["null", "NA", "007", "a, b; c", 'say "no"', "two\nlines", "  café"]
CELLS = ["null", "NA", "007", '"a, b; c"', '"say ""no"""', '"two\nlines"', '"  café"']
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in TEXTS)
PROSE = "".join(f"the cat {index} sat on the mat\n" for index in range(200))


def format_table(delimiter=",", header="text", row_separator="\n"):
    return row_separator.join([f"id{delimiter}{header}", *(f"1{delimiter}{cell}" for cell in CELLS)]) + "\n"


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return str(path)


def write_parquet(path, texts):
    path.parent.mkdir(parents=True, exist_ok=True)
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), path)


def read_texts(path, column=None):
    files, _ = select_files({"train": path}, column, True, DirectoryScanner(None, None))
    documents = read_documents(files["train"], column)
    return [text for document in documents if (text := "".join(document))]


def format_shard(tokens, magic=20240520, version=1, token_format="H"):
    """Return the content of an llm.c shard."""
    return struct.pack(f"<3i1012x{len(tokens)}{token_format}", magic, version, len(tokens), *tokens)


def write_records(path, records):
    return write_file(path, "".join(json.dumps(record) + "\n" for record in records))
