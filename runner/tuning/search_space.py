"""What is searched. It follows from an optimizer's keys alone, so a plug-in gets all that a built-in one does."""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from runner.errors import UserError
from runner.launch.compose import compose_config
from runner.report.result import LEARNING_RATE_KEYS
from runner.report.values import Values, is_number
from runner.runs.summaries import flatten_dict
from runner.tuning.search import SearchDimension

GRID_RADIUS = 30  # grid values on each side of the starting value
MOMENTUM_KEYS = ("momentum", "betas.0", "beta1", "b1", "beta")  # the first that an optimizer has is searched
WEIGHT_DECAY_KEYS = ("weight_decay", "wd")
MIN_WEIGHT_DECAY = 0.01  # the grid value that follows a starting value of 0
MAX_MOMENTUM = 0.999  # or four grid values above the starting value, if that is higher
# A key in none of these is the optimizer's.
SECTIONS = ("train.", "schedule.", "model.", "dataset.", "task.", "scaling.", "diagnostics.")


def compose_values(overrides: list[str], config_dir: Path | None) -> Values:
    """The values of a config's sections, by the keys that a search uses, which leave out "optimizer."."""
    config = compose_config(overrides, config_dir).model_dump(exclude={"names", "wandb"})
    return {key.removeprefix("optimizer."): value for key, value in flatten_dict(config).items() if "." in key}


def qualify_key(key: str) -> str:
    return key if key.startswith(SECTIONS) else f"optimizer.{key}"


def format_overrides(values: Values) -> list[str]:
    return [f"{qualify_key(key)}={value}" for key, value in values.items()]


def build_search_space(values: Values, added: dict[str, float], fixed: Collection[str]) -> list[SearchDimension]:
    """The learning rate comes first. `added` has the factor for more keys, which count even if they are `fixed`."""
    numbers = {key for key, value in values.items() if is_number(value)}
    # Adam's eps only guards a division. Beside a root or a largest value, it is a preconditioner's damping.
    damping_keys = ["damping", "eps"] if numbers & {"root", "max_eps"} else ["damping"]
    factors: dict[str, float] = {}
    roles = [(LEARNING_RATE_KEYS, 2), (MOMENTUM_KEYS, 2), (damping_keys, 10), (WEIGHT_DECAY_KEYS, 4), (["beta3"], 4)]
    for names, factor in roles:
        factors |= dict.fromkeys([name for name in names if name in numbers][:1], factor)
    factors = {key: factor for key, factor in factors.items() if key in added or not _is_among(key, fixed)}
    factors |= {key: factor for key, factor in added.items() if key in numbers}
    eps_keys = ["eps", "max_eps"] if "max_eps" in numbers - {*fixed, *added} else ["eps"]
    return [build_dimension(eps_keys if key == "eps" else [key], factor, values) for key, factor in factors.items()]


def build_listed_space(tuned_keys: dict[str, float | list[float]], values: Values) -> list[SearchDimension]:
    """Each key has a factor or a list of values. Keys that are joined by spaces, as in "eps max_eps", move together."""
    return [
        SearchDimension([dict.fromkeys(keys.split(), value) for value in grid], len(grid) // 2)
        if isinstance(grid, list)
        else build_dimension(keys.split(), grid, values)
        for keys, grid in tuned_keys.items()
    ]


def build_dimension(keys: list[str], factor: float, values: Values) -> SearchDimension:
    """Grid values on both sides of the config's own `values`. Several `keys` move together."""
    key = keys[0]
    start: Any = values.get(key)
    powers = range(-GRID_RADIUS, GRID_RADIUS + 1)
    if re.search(r"momentum|beta|\.ema$|^b\d$", key) and is_number(start) and 0 <= start < 1:
        betas = {_round_value(1 - (1 - start) / factor**power) for power in powers}  # the factor divides 1 − β
        max_beta = max(MAX_MOMENTUM, _round_value(1 - (1 - start) / factor**4))
        return _build_bounded_dimension(key, start, {beta for beta in betas if 0 < beta < 1 and beta <= max_beta})
    if key in WEIGHT_DECAY_KEYS and start == 0:
        decays = {_round_value(MIN_WEIGHT_DECAY * factor**power) for power in powers if power >= 0}
        return _build_bounded_dimension(key, start, decays)
    for name in keys:
        if not is_number(values.get(name)) or values[name] <= 0:
            raise UserError(f"to be tuned by a factor, {qualify_key(name)} must start above zero")
    if re.search("steps|every|size", key) and isinstance(start, int):
        return _build_bounded_dimension(key, start, {round(start * factor**power) for power in powers} - {0})
    grid_values = [{name: _round_value(values[name] * factor**power) for name in keys} for power in powers]
    return SearchDimension(grid_values, GRID_RADIUS)


def _build_bounded_dimension(key: str, start: Any, others: set[Any]) -> SearchDimension:
    values = sorted({start, *others})
    return SearchDimension([{key: value} for value in values], values.index(start), has_lower_bound=True)


def _is_among(key: str, keys: Collection[str]) -> bool:
    return key in keys or key.partition(".")[0] in keys  # betas holds betas.0


def _round_value(value: float) -> float:
    return float(f"{value:.10g}")
