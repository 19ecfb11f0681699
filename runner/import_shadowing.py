"""The working directory is first in `sys.path`, so a user's `optimizers.py` there shadows our package."""

import sys
from importlib.util import find_spec
from pathlib import Path


def check_package_not_shadowed() -> None:
    spec = find_spec("optimizers")
    if not spec or not spec.origin or Path(spec.origin).with_name("sf_normuon.py").exists():
        return
    if "runner.report" in sys.orig_argv:  # imports no optimizer
        return
    path = Path(spec.origin).parent if spec.submodule_search_locations else spec.origin
    message = f"{path} shadows the runner's package named optimizers. Rename it, or change the working directory"
    raise SystemExit(f"error: {message}") if sys.argv[:1] == ["-m"] else ImportError(message)
