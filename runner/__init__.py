"""The command line, and the code that trains, records and reports runs."""

__lazy_modules__ = ["runner.models.saved_tokenizer", "runner.runs.loading"]  # --help and reports need no torch

from runner.import_shadowing import check_package_not_shadowed

check_package_not_shadowed()

from runner.models.saved_tokenizer import load_tokenizer  # noqa: E402
from runner.runs.loading import load  # noqa: E402

__all__ = ["load", "load_tokenizer"]
