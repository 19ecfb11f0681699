"""Errors as one short message that names the cause."""

import difflib
import os
import re
import sys
import traceback

from hydra.errors import HydraException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError, safe_load

from runner.errors import UserError
from runner.launch.compose import CONFIG_DIRECTORY
from runner.runs.redaction import SecretRedactor

CONFIG_ERRORS = (HydraException, OmegaConfBaseException, YAMLError, OSError, ValueError)


def print_error(error: Exception, redactor: SecretRedactor) -> None:
    """Print a `UserError` as one message and any other error as a traceback, both with secrets redacted."""
    if isinstance(error, UserError):
        rank = os.environ.get("RANK", "0")
        text = f"error{'' if rank == '0' else f' on rank {rank}'}: {error}\n"
    else:
        text = "".join(traceback.format_exception(error))
    sys.stderr.write(redactor.redact_text(text, on_console=True))


def describe_config_error(error: Exception) -> str:
    """Return a specific message for a common mistake, or else Hydra's message without its search path."""
    message = str(error).split("\nConfig search path")[0].strip()
    if isinstance(error, OverrideParseException):
        return f"cannot read {error.override!r}. Write key=value, and quote special characters: \"key='a (1).txt'\""
    if missing := re.match(r"Missing mandatory value: (\S+)", message):
        key = getattr(error, "full_key", None) or missing[1]
        return f"{key} needs a value: add {key}=…"
    if unknown := re.match(r"Could not override '([^']+)'", message):
        matches = difflib.get_close_matches(unknown[1], _list_config_keys(), n=1)
        if matches == [unknown[1]]:
            return f"not every chosen {unknown[1].partition('.')[0]} has the key {unknown[1]}. --cfg job lists its keys"
        hint = f"Did you mean {matches[0]}?" if matches else "--help lists the keys"
        return f"there is no key {unknown[1]}. {hint}"
    if "Config group override must be" in message:
        return "a group such as optimizer or experiment takes the name of one of its choices. --help lists them"
    if choice := re.search(r"Could not find '(\w+)/(.*)'\s+Available options in '.*':((?s:.*))", message):
        return f"there is no {choice[1]} {choice[2]!r}. Choose from: {', '.join(choice[3].split())}"
    return message.split("\n    full_key")[0]


def reject_hyphenated_overrides(arguments: list[str]) -> None:
    """`wandb agent` writes --key=value unless its sweep file says otherwise."""
    for argument in arguments:
        if (flag := re.match(r"--([\w.]+)=", argument)) and ("." in flag[1] or flag[1] in _list_config_keys()):
            raise UserError(
                f"write {argument[2:]}, with no hyphens."
                " In a W&B sweep file, end the command with ${args_no_hyphens}, as docs/sweeps.md shows"
            )


def _list_config_keys() -> list[str]:
    keys = {path.name for path in CONFIG_DIRECTORY.iterdir() if path.is_dir()}
    for path in CONFIG_DIRECTORY.rglob("*.yaml"):
        text = path.read_text(encoding="utf-8")
        is_global = path.parent == CONFIG_DIRECTORY or "@package _global_" in text
        prefix = "" if is_global else f"{path.relative_to(CONFIG_DIRECTORY).parts[0]}."
        for key, value in (safe_load(text) or {}).items():
            keys |= {f"{prefix}{key}.{inner}" for inner in value} if isinstance(value, dict) else {prefix + key}
    return sorted(keys)
