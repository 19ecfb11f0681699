"""Selects the files that a text data set reads, and assigns each to a split."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from runner.data.listing import DirectoryScanner, describe_paths
from runner.data.splits import (
    AMBIGUOUS_SPLITS_ADVICE,
    SPLITS,
    check_training_names,
    infer_split,
    is_held_out_name,
    resolve_split_paths,
)
from runner.data.text.documents import TOKEN_SUFFIXES, TOKENS_ADVICE, filter_readable_files, get_suffix, is_table
from runner.data.text.table_files import TABLE_SUFFIXES
from runner.errors import UserError

# The name of a source file, such as train.py or test_io.py, does not identify a split.
SOURCE_SUFFIXES = {
    *(".py", ".pyi", ".pyx", ".ipynb", ".sh", ".bash", ".bat", ".ps1", ".slurm", ".sbatch", ".cmake", ".mk"),
    *(".c", ".h", ".cc", ".cpp", ".hpp", ".cu", ".rs", ".go", ".java", ".kt", ".scala", ".swift", ".cs", ".f90"),
    *(".js", ".jsx", ".mjs", ".ts", ".tsx", ".rb", ".php", ".lua", ".r", ".jl", ".m", ".hs", ".sql"),
    *(".yaml", ".yml", ".toml", ".cfg", ".ini"),
}


def select_files(
    split_paths: dict[str, Path], column: str | None, named_splits: bool, scanner: DirectoryScanner
) -> tuple[dict[str, list[Path]], dict[str, str]]:
    """Return each split's files for dataset=text, and the header's details: each split's origin and the skipped paths.

    `split_paths` are `dataset.path`, `dataset.val_path` and `dataset.test_path`, by split.
    """
    filter_files, select = partial(_filter_text_files, column), partial(_select_tables_or_plain_text, column)
    selected, origins, skipped_paths = _assign_files(split_paths, named_splits, scanner, filter_files, select)
    return selected, origins | {"skipped": _describe_skipped(skipped_paths, column)}


def select_files_by_suffix(
    suffixes: tuple[str, ...],
    path: str,
    val_path: str | None,
    test_path: str | None,
    named_splits: bool,
    output: str | None,
    cache: str | None,
) -> tuple[dict[str, list[Path]], dict[str, str]]:
    """Like `select_files`, for a data set that reads the files with `suffixes`. The other arguments are its keys."""

    def filter_files(paths: list[Path]) -> list[Path]:
        return [path for path in paths if get_suffix(path) in suffixes and not path.is_dir()]

    def require_files(files: list[Path], split_path: Path) -> list[Path]:
        if not files:
            raise UserError(
                f"{split_path} has no {', '.join(suffixes)} file. Use dataset=text for plain text, dataset=chat for"
                " conversations, or dataset=tokens for pre-tokenised files."
            )
        return files

    split_paths = resolve_split_paths(path, val_path, test_path)
    scanner = DirectoryScanner(output, cache, [split_paths[split] for split in split_paths if split != "train"])
    selected, origins, skipped_paths = _assign_files(split_paths, named_splits, scanner, filter_files, require_files)
    return selected, origins | {"skipped": "".join(describe_paths({"other path(s)": skipped_paths}))}


def _assign_files(
    split_paths: dict[str, Path],
    named_splits: bool,
    scanner: DirectoryScanner,
    filter_files: Callable[[list[Path]], list[Path]],
    select: Callable[[list[Path], Path], list[Path]],
) -> tuple[dict[str, list[Path]], dict[str, str], list[Path]]:
    """Return each split's files, each split's origin, and the skipped paths.

    `filter_files` gives the candidates among the listed paths. `select` gives the files to read among a split's
    candidates, and raises `UserError` with the split's path if there are none.
    """
    root = split_paths["train"]
    infers_splits = named_splits and root.is_dir()
    listed = {split: scanner.list_files(path) if path.is_dir() else [path] for split, path in split_paths.items()}
    if infers_splits:
        listed["train"] = _follow_split_symlinks(root, listed["train"], scanner)
    candidates = {split: filter_files(paths) for split, paths in listed.items()}
    origins = {split: str(path) for split, path in split_paths.items()}
    inferred_splits = _group_by_split(root, candidates["train"]) if infers_splits else {}
    for split, files in inferred_splits.items():
        if split == "train" or split not in split_paths:
            candidates[split] = files
            origins[split] = f"{os.path.commonpath(files)}, {len(files):,} files" if len(files) > 1 else str(files[0])
    selected = {
        split: select(candidates[split], split_paths.get(split, root)) for split in SPLITS if split in candidates
    }
    if infers_splits:
        explicit_paths = {
            split: Path(os.path.commonpath(files)) if inferred_splits else split_paths[split]
            for split, files in selected.items()
        }
        check_training_names(_find_held_out_names(root, selected["train"]), explicit_paths)
    skipped_paths = sorted({path for paths in listed.values() for path in paths}.difference(*selected.values()))
    return selected, {split: origins[split] for split in selected}, skipped_paths


def _filter_text_files(column: str | None, paths: list[Path]) -> list[Path]:
    """Raise `UserError` for token files that have no text beside them, or only the scripts that wrote their splits."""
    files = filter_readable_files(paths, column)
    text_files = [file for file in files if not _is_readme_or_licence(file)]
    has_only_scripts = all(get_suffix(file) in SOURCE_SUFFIXES for file in text_files)
    for path in paths if has_only_scripts else []:
        if get_suffix(path) in TOKEN_SUFFIXES and (not text_files or infer_split(path.name) == "train"):
            raise UserError(f"{path} is binary, and there is no text beside it. {TOKENS_ADVICE}")
    return files


def _follow_split_symlinks(root: Path, paths: list[Path], scanner: DirectoryScanner) -> list[Path]:
    """Replace each symlink in `root` that names a split with its files. Splits often link to shared storage."""
    links = [path for path in paths if path.parent == root and path.is_dir() and infer_split(path.name)]
    linked_files = [file for link in links for file in scanner.list_files(link)]
    return sorted({*paths, *linked_files}.difference(links), key=Path.as_posix) if links else paths


def _describe_skipped(paths: list[Path], column: str | None) -> str:
    files = [path for path in paths if not path.is_dir()]
    paths_by_label = {
        "directory symlink(s), which are not followed": [path for path in paths if path.is_dir()],
        "table(s)" if column else "table(s), which dataset.column selects": list(filter(is_table, files)),
        "file(s) for dataset=tokens": [file for file in files if get_suffix(file) in TOKEN_SUFFIXES],
        "other file(s)": [file for file in files if get_suffix(file) not in (*TABLE_SUFFIXES, *TOKEN_SUFFIXES)],
    }
    return "; ".join(describe_paths(paths_by_label))


def _find_held_out_names(root: Path, files: list[Path]) -> Iterator[Path]:
    """Yield, for each file, the first path below `root` with a held-out name. Source files and READMEs are exempt."""
    for file in files:
        if get_suffix(file) not in SOURCE_SUFFIXES and not _is_readme_or_licence(file):
            names = file.parts[len(root.parts) :]
            if depth := next((depth for depth, name in enumerate(names, 1) if is_held_out_name(name)), None):
                yield root.joinpath(*names[:depth])


def _group_by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    """Return `files` by split if the path of each names a split and one is "train", or else {}.

    A README or licence that names no split is dropped. A file's marker is the part of its path that names its split.
    """
    markers, unmarked_files = {}, []
    for file in files:
        if marker := _find_split_marker(root, file):
            markers[file] = marker
        elif not _is_readme_or_licence(file):
            unmarked_files.append(file)
    if unmarked_files:
        data_markers = {marker for file, marker in markers.items() if get_suffix(file) not in SOURCE_SUFFIXES}
        _check_no_partial_layout(sorted(data_markers), unmarked_files[0].relative_to(root))
        return {}
    if len(distinct_markers := set(markers.values())) == 1:  # a sole training_data/ may itself contain the splits
        directory = distinct_markers.pop()
        if directory.is_dir() and (inner_splits := _group_by_split(directory, list(markers))):
            return inner_splits
    splits = defaultdict(list)
    for file, marker in markers.items():
        if split := infer_split(marker.name):
            splits[split].append(file)
    return splits if "train" in splits else {}


def _check_no_partial_layout(markers: list[Path], unmarked_file: Path) -> None:
    """Raise `UserError` if a held-out marker lies in or below a directory that contains a training marker."""
    train_markers = {marker.parent: marker for marker in markers if infer_split(marker.name) == "train"}
    for marker in markers:
        for parent in marker.parents:
            if parent in train_markers and infer_split(marker.name) != "train":
                raise UserError(
                    f"{train_markers[parent]} and {marker} name splits, but {unmarked_file} names none."
                    f" {AMBIGUOUS_SPLITS_ADVICE}"
                )


def _find_split_marker(root: Path, file: Path) -> Path | None:
    """Return the outermost path below `root`, down to `file` itself, whose name identifies a split."""
    relative_path = file.relative_to(root)
    candidates = list(reversed(relative_path.parents[:-1]))
    if get_suffix(file) in SOURCE_SUFFIXES:  # test/ beside train/ is a split, but src/test/ is not
        candidates = candidates[:1]
    elif not _is_readme_or_licence(file):
        candidates.append(relative_path)
    return next((root / path for path in candidates if infer_split(path.name)), None)


def _select_tables_or_plain_text(column: str | None, files: list[Path], path: Path) -> list[Path]:
    """Return the tables if the only plain text is a README or licence, and otherwise the plain text files."""
    tables, plain_files = list(filter(is_table, files)), [file for file in files if not is_table(file)]
    if files:
        return tables if tables and all(map(_is_readme_or_licence, plain_files)) else plain_files
    if not path.is_dir() and not path.is_file():
        raise UserError(f"{path} is not a regular file. Save the text to one first.")
    if column is not None:
        raise UserError(f"dataset.column is given, but {path} has no table ({', '.join(TABLE_SUFFIXES)}).")
    raise UserError(f"{path} has no text: it is empty, binary, behind a directory symlink, or not saved as UTF-8.")


def _is_readme_or_licence(file: Path) -> bool:
    return file.name.upper().startswith(("README", "LICENSE", "LICENCE"))
