"""Inspects modules by class name, which also works for scripted modules and needs no import of other packages."""

import re
from itertools import accumulate
from typing import NamedTuple

from torch import nn

EMBEDDINGS = r"Embedding|EmbeddingBag"


class NamedParameter(NamedTuple):
    param: nn.Parameter
    name: str  # in lower case; in a list or a dict of parameters, it includes the container's
    module: nn.Module
    path: str  # of the module


def is_instance_named(module: nn.Module, pattern: str) -> bool:
    """Return True if the regular expression `pattern` matches the name of the module's class or of a base class."""
    names = [getattr(module, "original_name", ""), *(cls.__name__ for cls in type(module).__mro__)]
    return any(re.fullmatch(pattern, name) for name in names)


def get_modules_on_path(model: nn.Module, path: str) -> list[nn.Module]:
    """Return the modules from `model` to the submodule at `path`. A scripted module has no `get_submodule`."""
    return list(accumulate(filter(None, path.split(".")), getattr, initial=model))


def list_named_parameters(model: nn.Module) -> list[NamedParameter]:
    """Return each parameter with each module that holds it. A parametrization's tensors belong to its layer."""
    parameters = []
    for path, module in model.named_modules():
        prefix = path.rpartition(".")[2] if is_instance_named(module, "ParameterList|ParameterDict") else ""
        for name, p in module.named_parameters(prefix, recurse=False):
            if parametrized := re.fullmatch(r"(?:(.*)\.)?parametrizations\.(\w+)", path):
                layer = parametrized[1] or ""
                parameters.append(
                    NamedParameter(p, parametrized[2].lower(), get_modules_on_path(model, layer)[-1], layer)
                )
            else:
                parameters.append(NamedParameter(p, name.lower(), module, path))
    return parameters
