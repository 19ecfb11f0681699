"""Command-line overrides, `key=value`, in Hydra's grammar."""

import os
import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import OverrideParseException

# Keys whose value can be a file system path. The suffixes also cover the keys of plug-ins, such as `dataset.data_dir`.
PATH_KEY = re.compile(
    r"output|init_from|continue_from|(model|dataset)\.(name|repository)|[\w.]+[._](path|file|dir|directory|root|cache|tokenizer)"
)
# One value of a comma-separated sweep. A comma that is quoted, escaped or inside brackets is not a separator.
SWEEP_VALUE = re.compile(
    r""",(\s*(['"])(?:\\.|(?!\2)[^\\])*\2\s*(?=,|$)|(?:\\.|\([^()]*\)|\[[^][]*]|\{[^{}]*}|[^,])*)""", re.DOTALL
)


def normalize_overrides(overrides: list[str]) -> list[str]:
    """Rewrite `overrides` in Hydra's grammar. Idempotent, and arguments that are not overrides are left unchanged.

    A path that Hydra cannot parse is quoted, and its leading `~` is expanded, which a shell does not do after a dotted
    key. An unquoted `None`, which `wandb agent` writes for a null parameter, becomes `null`.
    """
    return [_normalize_override(override) for override in overrides]


def _normalize_override(override: str) -> str:
    key, separator, value = override.partition("=")
    if not separator or key.startswith("-"):
        return override
    values = ["null" if item.strip() == "None" else item for item, _ in SWEEP_VALUE.findall(f",{value}")]
    if PATH_KEY.fullmatch(get_override_key(override)) and not _is_parsable(value):
        values = [item if _is_parsable(item) else _quote_path(item.strip()) for item in values]
    return f"{key}={','.join(values)}"


def _quote_path(path: str) -> str:
    return quote_value(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for a name such as "~draft.txt")


def _is_parsable(value: str) -> bool:
    try:
        OverridesParser.create().parse_overrides([f"key={value}"])
    except OverrideParseException:
        return False
    return True


def quote_value(text: str) -> str:
    """Quote `text`, if it has special characters, for use as the value of an override."""
    is_plain = all(char.isascii() and (char.isalnum() or char in "/._-") for char in text)
    return text if is_plain else QuotedString(text, Quote.single).with_quotes()


def get_override_key(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def deduplicate_overrides(overrides: list[str]) -> list[str]:
    """Keep the last override of each key, at the index of its first."""
    return list({get_override_key(override): override for override in overrides}.values())
