"""Infers the split of a file or directory from its name. Text and images use the same rules."""

import re
import shlex
from collections.abc import Iterable
from pathlib import Path

from runner.errors import UserError

SPLITS = ("train", "val", "test")
PATH_KEYS = {"train": "path", "val": "val_path", "test": "test_path"}
# The same keywords as in the `datasets` library.
SPLIT_BY_KEYWORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev"), "val"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), "test"),
}
AMBIGUOUS_SPLITS_ADVICE = (
    "Give the training data as dataset.path and the rest as dataset.val_path and dataset.test_path,"
    " or set dataset.named_splits=false to read the directory as one split."
)
HELD_OUT_KEYWORDS = [*(word for word, split in SPLIT_BY_KEYWORD.items() if split != "train"), "holdout", "heldout"]
# Also matches compounds, such as devtest and testdata, that do not identify one split.
HELD_OUT_WORD = re.compile(rf"({'|'.join(HELD_OUT_KEYWORDS)})+(set|data|dataset|images|imgs|split)?")
HELD_OUT_SUBSTRING = re.compile("val|dev|test|h[eo]ld")  # occurs in every such word; rejects most names cheaply


def infer_split(name: str) -> str | None:
    """Return the split whose keyword is in `name`, or None if `name` has keywords of no split or of several.

    Examples of such names are `wiki.valid.raw`, `Test Data`, `val2017`, `TrainImages` and `testset`.
    """
    splits = {SPLIT_BY_KEYWORD.get(word.removesuffix("set")) for word in _extract_words(name)} - {None}
    return splits.pop() if len(splits) == 1 else None


def is_held_out_name(name: str) -> bool:
    """Return True if `name` has a held-out keyword and no training keyword, as `val_test` but not `train_val`."""
    if not HELD_OUT_SUBSTRING.search(name.lower()):
        return False
    words = _extract_words(re.sub(r"(?i)(h[eo]l)d[\W_]?out", r"\1dout", name))
    has_training_word = any(infer_split(word) == "train" for word in words)
    return not has_training_word and any(map(HELD_OUT_WORD.fullmatch, words))


def check_training_names(held_out_paths: Iterable[Path], splits: dict[str, Path]) -> None:
    """Raise `UserError` if `held_out_paths`, the held-out names in the training split, is not empty.

    `splits` are the paths that select the current splits when `dataset.named_splits` is false.
    """
    if paths := list(dict.fromkeys(held_out_paths)):
        overrides = " ".join(f"dataset.{PATH_KEYS[split]}={shlex.quote(str(path))}" for split, path in splits.items())
        others = f" (and {len(paths) - 1:,} more)" if len(paths) > 1 else ""
        raise UserError(
            f"{paths[0]}{others} is named as held-out data, but would be trained on. To hold it out, give it as"
            " dataset.val_path or dataset.test_path, or move it out of the training data."
            f" To train on it, set {overrides} dataset.named_splits=false"
        )


def resolve_split_paths(path: str, val_path: str | None, test_path: str | None) -> dict[str, Path]:
    """Return the absolute path of each split whose config key is set."""
    paths = {}
    for (split, key), value in zip(PATH_KEYS.items(), (path, val_path, test_path), strict=True):
        if value is not None:
            expanded = Path(value).expanduser()
            # A symlink to a file keeps its name, because the suffix selects the reader.
            paths[split] = expanded.resolve() if expanded.is_dir() else expanded.parent.resolve() / expanded.name
            if not value or not paths[split].exists():
                raise UserError(f"There is no file or directory {value}. Check dataset.{key}.")
    return paths


def _extract_words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[^\W\d_]+", name) + re.findall(r"[A-Z]?[a-z]+", name)]
