"""Parameter groups: their defaults, their validation, and the keys that hold one value for each parameter."""

from collections.abc import Sequence
from dataclasses import MISSING, fields
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

from optimizers.engine.hyperparameters import Beta, Check, NonNegativeFloat, PositiveInt, build_check, validate_value
from optimizers.engine.layout import LAYOUT_DEFAULTS, is_matrix
from optimizers.engine.rule import Direction, ParamGroup, RuleHyperparameters, Rules, UpdateRule

MATMUL_DTYPES = {"bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}

# The keys that may hold a list with one value for each parameter, and the value for a parameter that is added later.
PER_PARAM_DEFAULTS = {"param_names": "", **LAYOUT_DEFAULTS}

WIDTH_FACTORS = "width_factors"  # the key that maps each hyperparameter that the width rule scaled to its factor
PENDING_WIDTH_RATIO = "pending_width_ratio"  # the key that `scale_to_width` sets and `apply_width_ratio` removes

# The annotations of the keys that the engine reads. Directions and iterates declare all other keys.
OPTION_TYPES: dict[str, Any] = {
    "fallback_lr": NonNegativeFloat | None,
    "matmul_dtype": Literal[None, "bfloat16", "float32", "float64"],
    "maximize": bool,
    "matrix": Literal[None, True, False],
    "stacked": Literal[None, True, False],
    "transposed": Annotated[int, Check(lambda value: value >= 0, "True or False")],
    "split": PositiveInt,
}
# A method cannot declare these, because they are bookkeeping keys of a group or arguments of `MatrixOptimizer`.
RESERVED_NAMES = {
    *("params", "param_names", "method", "format", "frozen", "train_mode", "fallback_lr_ratio", "initial_lr"),
    *("routing", "fallback", "fallback_lr", "process_group", "compile", "cuda_graph", "maximize", "matrix"),
    *LAYOUT_DEFAULTS,
}


def build_defaults(optimizer_name: str, rules: Rules, arguments: dict[str, Any]) -> dict[str, Any]:
    """Return `arguments`, and the declared default of each other hyperparameter that is not fixed."""
    declared: dict[str, Any] = {}
    for rule in rules:
        for field in (field for cls in rule.hyperparameter_classes for field in fields(cls)):
            if field.name in RESERVED_NAMES:
                raise TypeError(f"{optimizer_name} declares the hyperparameter {field.name!r}, a reserved name")
            if field.name not in rule.fixed:
                declared.setdefault(field.name, field.default)
    beta_names = rules.matrix.beta_names
    if "betas" in arguments and beta_names and declared.keys() >= set(beta_names):
        for name in beta_names:
            if name in arguments:
                raise TypeError(f"{optimizer_name} got both betas and {name}; betas sets {' and '.join(beta_names)}")
            del declared[name]
        declared["betas"] = arguments["betas"]
    for name in arguments:
        if name not in declared:
            raise TypeError(
                f"{optimizer_name} got an unexpected keyword argument {name!r}."
                f" Its hyperparameters are {', '.join(sorted(declared))}"
            )
    return arguments | {
        name: value for name, value in declared.items() if name not in arguments and value is not MISSING
    }


def normalize_group(group: ParamGroup) -> None:
    """Convert values to plain types, which `torch.load(weights_only=True)` accepts."""
    if group.get("matmul_dtype") is not None:
        group["matmul_dtype"] = str(group["matmul_dtype"]).removeprefix("torch.")
    if "betas" in group:
        group["betas"] = tuple(group["betas"])  # it may be Hydra's list


def validate_group(group: ParamGroup, rules: Rules) -> None:
    """Normalize `group` in place, and raise ValueError for an invalid value."""
    if "betas" in group and not _are_valid_betas(group["betas"], rules):
        raise ValueError(f"betas must be two numbers from 0 to below 1, not {group['betas']!r}")
    normalize_group(group)
    for name, annotation in OPTION_TYPES.items():
        is_per_param = name in LAYOUT_DEFAULTS and isinstance(group[name], list)
        for value in group[name] if is_per_param else [group[name]]:
            validate_value(name, value, annotation)
    for rule in rules:
        for hyperparameters in rule.build_hyperparameters(group):
            hyperparameters.validate()


def _are_valid_betas(betas: Any, rules: Rules) -> bool:
    if not rules.matrix.beta_names:  # the method declares `betas` with its own check
        return True
    return isinstance(betas, Sequence) and len(betas) == 2 and all(map(build_check(Beta).predicate, betas))


def uses_fallback(param: Tensor, group: ParamGroup) -> bool:
    return not (is_matrix(param) if group["matrix"] is None else group["matrix"])


def set_fallback_lr(group: ParamGroup) -> None:
    """Schedulers scale only `group["lr"]`, so a group with both rules stores the fallback's rate as a ratio."""
    group["fallback_lr_ratio"] = 1.0
    if group["fallback_lr"] is None:
        return
    if all(uses_fallback(param, group) for param in group["params"]):
        group["lr"] = group["fallback_lr"]
    elif group["lr"]:
        group["fallback_lr_ratio"] = group["fallback_lr"] / float(group["lr"])
    elif not group["matrix"]:
        raise ValueError("with lr=0, fallback_lr requires a separate parameter group for the fallback's tensors")


def apply_width_ratio(group: ParamGroup, direction: Direction) -> None:
    """Scale the direction's own hyperparameters, whose values are unknown until the optimizer has the group."""
    if width_ratio := group.pop(PENDING_WIDTH_RATIO, None):
        factors = direction.compute_width_factors(group, width_ratio)
        group.update({name: group[name] * factor for name, factor in factors.items()})
        group[WIDTH_FACTORS] = group[WIDTH_FACTORS] | factors


def resolve_hyperparameters(group: ParamGroup, rule: UpdateRule, is_fallback: bool) -> RuleHyperparameters:
    """Return the current hyperparameters of `rule`, with its learning rate and with `matmul_dtype` as a dtype."""
    lr = float(group["lr"]) * (group["fallback_lr_ratio"] if is_fallback else 1.0)
    matmul_dtype = MATMUL_DTYPES.get(group["matmul_dtype"], group["matmul_dtype"])
    return rule.build_hyperparameters(group | {"lr": lr, "matmul_dtype": matmul_dtype})


class ParamRegistry(dict[Tensor, dict[str, Any]]):
    """Maps each parameter to its values in its group's lists, so that they survive edits of `group["params"]`."""

    def register_group(self, group: ParamGroup) -> None:
        for index, param in enumerate(group["params"]):
            self[param] = {key: group[key][index] for key in PER_PARAM_DEFAULTS if isinstance(group[key], list)}

    def align_lists(self, groups: list[ParamGroup], model: nn.Module | None) -> None:
        """Rebuild each list to match `group["params"]`. A parameter that replaces another inherits its values."""
        previous = dict(self)
        self.clear()
        for name, param in model.named_parameters() if model else ():
            previous[param] = previous.get(param, {}) | {"param_names": name}
        for group in groups:
            params = group["params"]
            for key, default in PER_PARAM_DEFAULTS.items():
                if isinstance(group[key], list):
                    values = group[key] if len(group[key]) == len(params) else [default] * len(params)
                    group[key] = [previous.get(p, {}).get(key, value) for p, value in zip(params, values, strict=True)]
            self.register_group(group)
