"""Digests of the code that trains a run, in this project and in plug-ins. Comments and docstrings are ignored."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import optimizers
from runner.runs.records import Settings
from runner.runs.summaries import BUILT_IN_PACKAGES, find_plug_in_targets
from runner.system.files import compute_digest

NOT_TRAINING_CODE = {"report", "compare", "tuning", "reproduce", "tracking", "launch", "cli.py", "__main__.py"}


def compute_source_digests(settings: Settings) -> dict[str, str]:
    """Return the project's digest under "runner", and one for each module that the plug-ins in `settings` import."""
    files: dict[str, Path] = {}
    for target in find_plug_in_targets(settings):
        files |= _find_plug_in_files(target)
    return {"runner": PROJECT_CODE_DIGEST} | {
        name: compute_digest(_read_normalised_source(path)) for name, path in sorted(files.items())
    }


@cache  # a process keeps running the code that it imported, even if the file is edited during a sweep
def _read_normalised_source(path: Path) -> str:
    tree = ast.parse(path.read_bytes())
    _drop_docstrings(tree)
    return ast.unparse(tree)


def _drop_docstrings(node: Any) -> None:
    """Remove every statement that is only a constant, in place."""
    for name in ("body", "orelse", "finalbody", "handlers", "cases"):
        if block := getattr(node, name, None):
            block[:] = [statement for statement in block if not _is_constant_statement(statement)]
            for statement in block:
                _drop_docstrings(statement)


def _is_constant_statement(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)


def _compute_project_digest() -> str:
    sources = {
        path.relative_to(package.parent).as_posix(): _read_normalised_source(path)
        for package in (Path(optimizers.__file__).parent, Path(__file__).parents[1])
        for path in package.rglob("*.py")
        if path.relative_to(package).parts[0] not in NOT_TRAINING_CODE
    }
    return compute_digest(sources)


PROJECT_CODE_DIGEST = _compute_project_digest()


def _find_plug_in_files(target: str) -> dict[str, Path]:
    """Return the module of `target` and its transitive imports, except installed modules of other packages."""
    site_roots = [Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    package = target.partition(".")[0]
    files: dict[str, Path] = {}
    pending = [target]
    while pending:
        name = pending.pop()
        top_level = name.partition(".")[0]
        if not name or name in files or top_level in BUILT_IN_PACKAGES:
            continue
        pending.append(name.rpartition(".")[0])
        path = _find_source_file(name)
        if path and (top_level == package or not any(path.is_relative_to(root) for root in site_roots)):
            files[name] = path
            pending += _iter_imports(path, name if path.name == "__init__.py" else name.rpartition(".")[0])
    return files


def _find_source_file(name: str) -> Path | None:
    """Locate the module `name` without importing it, so that the result does not depend on what has been imported."""
    top_level, *submodules = name.split(".")
    if top_level in sys.stdlib_module_names or top_level == "__main__":
        return None
    if (spec := importlib.util.find_spec(top_level)) is None:
        return None
    candidates = [Path(spec.origin)] if spec.origin and not submodules else []
    if submodules:
        for directory in spec.submodule_search_locations or []:
            stem = Path(directory, *submodules)
            candidates += [stem / "__init__.py", stem.with_suffix(".py")]
    return next((path for path in candidates if path.suffix == ".py" and path.is_file()), None)


def _iter_imports(path: Path, package: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)
