"""Hyperparameter declarations: dataclass fields whose annotations define their valid values."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from numbers import Integral, Real
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    ClassVar,
    Literal,
    NamedTuple,
    Self,
    Union,
    dataclass_transform,
    get_args,
    get_origin,
    get_type_hints,
)

from torch import Tensor


class Check(NamedTuple):
    """A constraint on a hyperparameter, declared as `Annotated[float, Check(lambda value: value > 1, "above 1")]`."""

    predicate: Callable[[Any], bool]
    description: str  # completes the error message "NAME must be …"


def is_number(value: Any) -> bool:
    return isinstance(value, Real | Tensor) and not isinstance(value, bool) and math.isfinite(value)


Beta = Annotated[float, Check(lambda value: 0 <= value < 1, "a number from 0 to below 1")]
NonNegativeFloat = Annotated[float, Check(lambda value: value >= 0, "a number, 0 or more")]
PositiveFloat = Annotated[float, Check(lambda value: value > 0, "a number above 0")]
PositiveInt = Annotated[int, Check(lambda value: value >= 1, "an integer, 1 or more")]

_TYPE_CHECKS = {
    bool: Check(lambda value: value in (True, False), "True or False"),
    int: Check(lambda value: isinstance(value, Integral), "an integer"),
    float: Check(is_number, "a finite number"),
}
_UNCONSTRAINED = Check(lambda value: True, "any value")


def build_check(annotation: Any) -> Check:
    """Return the check for bool, int, float, `Literal`, `Annotated` or a union. Other types accept any value."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Literal:
        return Check(lambda value: value in arguments, "one of " + ", ".join(map(repr, arguments)))
    if origin is Annotated:
        checks = [build_check(arguments[0]), *(item for item in arguments[1:] if isinstance(item, Check))]
        description = " and ".join(check.description for check in checks[1:] or checks)
        return Check(lambda value: all(check.predicate(value) for check in checks), description)
    if origin in (Union, UnionType):
        checks = [build_check(argument) for argument in arguments]
        description = ", or ".join(check.description for check in checks)
        return Check(lambda value: any(check.predicate(value) for check in checks), description)
    if annotation is NoneType:
        return Check(lambda value: value is None, "None")
    return _TYPE_CHECKS.get(annotation, _UNCONSTRAINED)


def validate_value(name: str, value: Any, annotation: Any) -> None:
    check = build_check(annotation)
    if not check.predicate(value):
        raise ValueError(f"{name} must be {check.description}, not {value!r}")


@dataclass_transform(kw_only_default=True, frozen_default=True)
@dataclass(frozen=True)
class Hyperparameters:
    """The hyperparameters of a direction or an iterate. Each subclass is a frozen dataclass.

    A field is a keyword argument of the optimizer and a key of its parameter groups. Its annotation defines the valid
    values; see `build_check`. An instance is built from each group at every step, so schedulers take effect.
    """

    field_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        cls.field_names = tuple(field.name for field in fields(dataclass(frozen=True, kw_only=True)(cls)))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Ignores undeclared keys, and uses the default for a missing key."""
        return cls(**{name: values[name] for name in cls.field_names if name in values})

    def validate(self) -> None:
        """Raise ValueError for an invalid field. Extend this method for a constraint on several fields."""
        annotations = get_type_hints(type(self), include_extras=True)
        for name in self.field_names:
            validate_value(name, getattr(self, name), annotations[name])
