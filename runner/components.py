"""Builds an object from a config section that has a `_target_`."""

import inspect
from collections.abc import Callable
from typing import Any, get_type_hints

from hydra.utils import get_object, instantiate
from pydantic import ConfigDict, TypeAdapter, ValidationError

from runner.errors import UserError

Component = dict[str, Any]  # `_target_` and its arguments, which are checked against the target's annotations

TRANSFORMERS_MODEL = "runner.models.hf.transformers_model"

# Options of `hydra.utils.instantiate`, which are not arguments of the target. The runner supplies the arguments that
# `_partial_` leaves open, and passes plain containers whatever `_convert_` says: a checkpoint cannot hold OmegaConf's.
HYDRA_OPTIONS = ("_partial_", "_convert_", "_recursive_")

# Only targets in these packages have their argument types validated. A plug-in's annotations may be inexact.
CHECKED_PACKAGES = ("runner.", "optimizers.", "torch.optim.")
VALIDATION_CONFIG = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, coerce_numbers_to_str=True)


class ComponentFactory:
    """A `_target_` and its validated arguments. `section` is their key in the config, for error messages."""

    def __init__(self, section: str, component: Component) -> None:
        self.section = section
        if "_target_" not in component:
            raise UserError(f"{section} needs a _target_: the import path of a class or function")
        self.path = component["_target_"]
        try:
            self.target: Callable[..., Any] = get_object(self.path)
        except ImportError as error:
            raise UserError(f"cannot import {section}._target_ {self.path}: {error.__cause__ or error}") from None
        self.parameters = inspect.signature(self.target).parameters
        self.hydra_options = {key: component[key] for key in HYDRA_OPTIONS if key in component}
        self.arguments = {key: value for key, value in component.items() if key not in ("_target_", *HYDRA_OPTIONS)}
        if self.target.__module__.startswith(CHECKED_PACKAGES):
            self._validate_argument_types()

    def _validate_argument_types(self) -> None:
        function = self.target.__init__ if inspect.isclass(self.target) else self.target
        for key, hint in get_type_hints(function, include_extras=True).items():
            if key in self.arguments:
                adapter = TypeAdapter(hint, config=VALIDATION_CONFIG)
                try:
                    self.arguments[key] = adapter.validate_python(self.arguments[key])
                except ValidationError as error:
                    raise to_user_error(error, self.section, key) from None

    def to_config(self) -> Component:
        """Return the config section with its values coerced to their annotated types, so 1 and 1.0 hash equally."""
        return {"_target_": self.path, **self.hydra_options, **self.arguments}

    def filter_kwargs(self, available_kwargs: dict[str, Any]) -> dict[str, Any]:
        """Return the items of `available_kwargs` that are parameters of the target."""
        return {key: value for key, value in available_kwargs.items() if key in self.parameters}

    def build(self, *args: Any, **defaults: Any) -> Any:
        """Call the target. The config's arguments take precedence over `defaults`."""
        arguments, is_recursive = dict(defaults), self.hydra_options.get("_recursive_", True)
        for key, value in self.arguments.items():
            has_target = isinstance(value, dict) and "_target_" in value
            arguments[key] = instantiate(value, _convert_="all") if is_recursive and has_target else value
        try:
            inspect.signature(self.target).bind(*args, **arguments)
        except TypeError as error:
            raise UserError(
                f"the keys under {self.section} do not match the signature of {self.path}: {error}"
            ) from None
        return self.target(*args, **arguments)


def to_user_error(error: ValidationError, *key_parts: str) -> UserError:
    """Describe the first validation error. `key_parts` name its config key; the default is pydantic's location."""
    details = error.errors()[0]
    key = ".".join(key_parts or [part for part in details["loc"] if isinstance(part, str)])
    if details["type"] == "extra_forbidden":
        return UserError(f"there is no key {key}")
    if details["type"] == "missing":
        return UserError(f"{key}={details['input']!r} has too few values" if key_parts else f"{key} needs a value")
    return UserError(f"{key}={details['input']!r}: {details['msg'].replace('Input should', 'it must')}")
