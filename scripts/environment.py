"""Creates .venv with pip when it is missing or out of date. Needs only the standard library."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run_module(arguments: list[str], for_tests: bool) -> NoReturn:
    """Install what is needed, then replace this process with `python -m ARGUMENTS` in .venv."""
    requirements = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    min_version = re.findall(r'requires-python = ">=([\d.]+)"', requirements)[0]
    if sys.version_info < tuple(map(int, min_version.split("."))):  # checked before a working .venv is cleared
        sys.exit(f"error: the project needs Python {min_version} or later, and this is {platform.python_version()}.")
    # A stamp file holds the pyproject.toml that was installed. An installation for tests also serves for training.
    stamps = [VENV / "installed-for-tests"]
    if not for_tests:
        stamps.append(VENV / "installed")
    if not _is_venv_compatible():
        _run_install_command(sys.executable, "-m", "venv", "--clear", str(VENV))
    if not any(stamp.exists() and stamp.read_text(encoding="utf-8") == requirements for stamp in stamps):
        print(f"Installing into {VENV}. The first time takes some minutes.", flush=True)
        project = f"{ROOT}[dev]" if for_tests else str(ROOT)
        _run_install_command(str(PYTHON), "-m", "pip", "install", "-q", "--no-compile", "-e", project)
        stamps[-1].write_text(requirements, encoding="utf-8")
    # pip would take minutes to compile every module. Python compiles only those in use, and must cache them.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.execv(PYTHON, [str(PYTHON), "-m", *arguments])


def _is_venv_compatible() -> bool:
    """Installed packages are specific to a minor version, and the interpreter is a symlink that may be broken."""
    config, (major, minor) = VENV / "pyvenv.cfg", sys.version_info[:2]
    return PYTHON.exists() and config.exists() and f"= {major}.{minor}." in config.read_text(encoding="utf-8")


def _run_install_command(*command: str) -> None:
    if subprocess.run(command).returncode:
        sys.exit(f"error: could not install into {VENV}.")
