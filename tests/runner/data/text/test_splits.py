"""Which text files are read, and into which split."""

import pytest

from runner.data.listing import DirectoryScanner
from runner.data.text.sources import load_text
from runner.data.text.splits import select_files
from runner.errors import UserError
from tests.runner.data.text_helpers import TEXTS, format_table, load_letter_files, read_texts, write_file


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("train.txt validation.txt test.txt README.md LICENCE", {"train": "a", "val": "b", "test": "c"}),
        ("wiki.train.raw wiki.valid.raw", {"train": "a", "val": "b"}),
        ("Training/1.txt Training/2.txt Test_Data/1.py", {"train": "ab", "val": "ab", "test": "c"}),
        ("data/train-0-of-2.jsonl data/train-1-of-2.jsonl data/dev.jsonl README.md", {"train": "ab", "val": "c"}),
        ("train.py test_io.py src/test/a.c src/training/b.c notes.txt", {"train": "abcde", "val": "abcde"}),
        ("setup.py training/loop.py eval/score.py", {"train": "abc", "val": "abc"}),
        ("training_data/train.txt training_data/valid.txt", {"train": "a", "val": "b"}),
        ("latest.txt train_test.txt test/README.md tests/1.txt", {"train": "abcd", "val": "abcd"}),
    ],
)
def test_file_names_identify_the_splits(tmp_path, names, expected):
    assert load_letter_files(tmp_path / "set", names.split()) == expected


def test_splits_among_other_files_need_the_keys(tmp_path):
    root, names = tmp_path / "set", ["train.txt", "test.txt", "notes.txt"]
    with pytest.raises(UserError, match=r"notes\.txt names none.*dataset\.val_path.*dataset\.named_splits=false"):
        load_letter_files(root, names)
    with pytest.raises(UserError, match=r"extra\.txt names none"):
        load_letter_files(tmp_path / "apart", ["train.txt", "held/test.txt", "extra.txt"])
    assert load_letter_files(root, names, named_splits=False)["train"] == "abc"
    assert load_letter_files(root, names, val_path="test.txt") == {"train": "ac", "val": "b"}


def test_a_directory_symlink_is_skipped_unless_it_names_a_split(tmp_path):
    write_file(tmp_path / "store" / "1.txt", "z" * 400)
    for name in ("more", "test"):
        (tmp_path / name).mkdir()
        (tmp_path / name / name).symlink_to(tmp_path / "store")
    assert load_letter_files(tmp_path / "test", ["train.txt"])["test"] == "z"
    assert load_letter_files(tmp_path / "more", ["one.txt"])["train"] == "a"
    assert load_text(str(tmp_path / "more"), context=4).details["skipped"].startswith("1 directory symlink")


def test_a_directory_is_read_as_plain_text_or_as_tables(tmp_path):
    files = {
        "b/x.py": "two",
        "a.txt": "\ufeffone\r\n",
        ".hidden": "!",
        ".git/x": "!",
        "p.png": "\0",
        "t.csv": format_table(),
    }
    for name, content in files.items():
        write_file(tmp_path / name, content)
    assert read_texts(tmp_path) == ["one\n", "two"]
    skipped = select_files({"train": tmp_path}, None, True, DirectoryScanner(None, None))[1]["skipped"]
    assert skipped == "1 table(s), which dataset.column selects (t.csv); 1 other file(s) (p.png)"
    assert read_texts(tmp_path, "text") == TEXTS
    (tmp_path / "a.txt").rename(tmp_path / "README.md")
    (tmp_path / "b/x.py").unlink()
    assert read_texts(tmp_path) == TEXTS
