"""Lists a user's data directory, ignoring hidden files and the runner's output and caches."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from runner.errors import UserError
from runner.runs.records import is_run_or_report
from runner.system.files import get_cache_directory


class DirectoryScanner:
    def __init__(self, output: str | None, cache: str | None, excluded_paths: Iterable[Path] = ()) -> None:
        """`output` and `cache` are the config's values. `excluded_paths` are read separately, as other splits."""
        paths = [*(get_cache_directory(cache) / name for name in ("", "tokens", "images")), *excluded_paths]
        if output:
            paths.append(Path(output).expanduser())
        self.ignored_paths = {*map(str, paths), *map(os.path.realpath, paths)}

    def list_entries(self, directory: Path) -> list[os.DirEntry[str]]:
        """Return the entries of `directory` that are not ignored, sorted by name."""
        try:
            entries = sorted(os.scandir(directory), key=lambda entry: entry.name)
            return [entry for entry in entries if not self._is_ignored(entry)]
        except OSError as error:
            raise UserError(f"Cannot list {error.filename}: {error.strerror}.") from error

    def list_subdirectories(self, directory: Path) -> list[Path]:
        return [Path(entry) for entry in self.list_entries(directory) if entry.is_dir()]

    def list_files(self, directory: Path) -> list[Path]:
        """Return the files at any depth, sorted by path. A symlink to a directory is listed, and not followed."""
        return sorted(map(Path, self.walk_files(directory, follow_symlinks=False)), key=Path.as_posix)

    def walk_files(self, directory: Path, follow_symlinks: bool) -> Iterator[os.DirEntry[str]]:
        for entry in self.list_entries(directory):
            if entry.is_dir(follow_symlinks=follow_symlinks):
                yield from self.walk_files(Path(entry), follow_symlinks)
            else:
                yield entry

    def _is_ignored(self, entry: os.DirEntry[str]) -> bool:
        if entry.name.startswith((".", "__MACOSX")) or entry.path in self.ignored_paths:
            return True
        if not entry.is_dir():
            return False
        real_path = os.path.realpath(entry)
        if real_path in self.ignored_paths or is_run_or_report(Path(entry)):
            return True
        # Ignore a directory such as results/ if all its children are ignored, or if it is empty and will hold runs.
        with os.scandir(entry) as children:
            visible_children = (child for child in children if not child.name.startswith("."))
            if first_child := next(visible_children, None):
                return all(map(self._is_ignored, chain([first_child], visible_children)))
        return any(path.startswith(real_path + os.sep) for path in self.ignored_paths)


def format_first_items(items: Sequence[object], max_count: int = 3) -> str:
    """Join the first `max_count` of `items` with commas, followed by an ellipsis if there are more."""
    text = ", ".join(map(str, items[:max_count]))
    return f"{text}, …" if len(items) > max_count else text


def describe_paths(paths_by_label: dict[str, list[Path]]) -> list[str]:
    """Return a phrase such as "2 table(s) (a.csv, b.csv)" for each label that has paths."""
    return [
        f"{len(paths):,} {label} ({format_first_items([path.name for path in paths])})"
        for label, paths in paths_by_label.items()
        if paths
    ]
