"""Grouping, sorting and formatting of config keys and their values."""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

Values = dict[str, Any]  # by dotted config key

_DISPLAY_KEYS = {"betas.0": "beta1", "betas.1": "beta2"}


def group_by[Item](items: Iterable[Item], key: Callable[[Item], Hashable]) -> list[list[Item]]:
    """The groups are in the order of their first items."""
    groups: dict[Hashable, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def sort_unique(values: Iterable[Any]) -> list[Any]:
    """The distinct values: numbers in ascending order, and then the rest."""
    return sorted(set(values), key=lambda value: (0, value) if is_number(value) else (1, str(value)))


def find_boundary_sides(best: Values, tried: Sequence[Values]) -> dict[str, str]:
    """The numeric keys whose `best` value is the "lowest" or the "highest" that was tried."""
    sides = {}
    for key in (key for key in best if is_number(best[key])):
        # In a ragged grid, prefer the trials that agree with `best` in all the other keys.
        line = [values for values in tried if all(values[other] == best[other] for other in best if other != key)]
        numbers = sort_unique(values[key] for values in (line if len(line) > 1 else tried) if is_number(values[key]))
        if best[key] in (numbers[0], numbers[-1]):
            sides[key] = "lowest" if best[key] == numbers[0] else "highest"
    return sides


def shorten_key(key: str) -> str:
    return key.removeprefix("optimizer.").removesuffix(".name")


def format_key(key: str) -> str:
    return _DISPLAY_KEYS.get(shorten_key(key), shorten_key(key))


def format_value(value: Any) -> str:
    return "none" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)


def format_values(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{format_key(key)}={format_value(value)}" for key, value in values.items())


def get_source_name(metric: str) -> str | None:
    """Return NAME for a mixture's "val/NAME/loss", and None for any other metric."""
    match = re.fullmatch(r"val/(.+)/loss", metric)
    return match[1] if match else None


def describe_metric(metric: str) -> str:
    """Return the label of a validation metric's axis."""
    source = get_source_name(metric)
    return f"validation loss on {source}" if source else metric.replace("val/", "validation ", 1)
