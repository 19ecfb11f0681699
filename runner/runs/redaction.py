"""Redacts the strings that a config takes from environment variables, which may be secrets."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Self

from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.resolvers import oc

from runner.runs.summaries import flatten_dict

REDACTED_SECTIONS = ("model", "dataset", "optimizer", "task")


@dataclass(frozen=True)
class SecretRedactor:
    """Replaces each such string with its reference, the unresolved interpolation, such as "${oc.env:NAME}"."""

    references: dict[str, str] = field(default_factory=dict)  # by dotted config key
    variables: set[tuple[str, str]] = field(default_factory=set)  # (config key, name of a variable that it reads)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)  # resolved strings, by config key

    @classmethod
    def from_config(cls, config: DictConfig) -> Self:
        """Resolve each value with an instrumented `oc.env` resolver, which also detects indirect references."""
        redactor = cls()
        read_variables: list[str] = []

        def resolve_variable(name: str, *default: Any) -> str | None:
            if name in os.environ:
                read_variables.append(name)
            return oc.env(name, *default)

        def scan_node(node: Any, prefix: str) -> None:
            unresolved: Any = OmegaConf.to_container(node)
            for name, reference in unresolved.items() if isinstance(unresolved, dict) else enumerate(unresolved):
                read_variables.clear()
                value = node[name]
                is_node = isinstance(value, DictConfig | ListConfig)
                if read_variables:  # oc.decode and oc.create can expand one variable into many values
                    resolved = OmegaConf.to_container(value, resolve=True) if is_node else value
                    for key, leaf in flatten_dict(resolved, f"{prefix}.{name}").items():
                        if isinstance(leaf, str):
                            redactor.references[key], redactor.secrets[key] = reference, leaf
                            redactor.variables.update((key, variable) for variable in read_variables)
                elif is_node:
                    scan_node(value, f"{prefix}.{name}")

        OmegaConf.register_new_resolver("oc.env", resolve_variable, replace=True)
        try:
            for section in REDACTED_SECTIONS:
                if isinstance(config.get(section), DictConfig):
                    scan_node(config[section], section)
        finally:
            OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
        return redactor

    def copy_reference(self, source_key: str, target_key: str) -> None:
        """Redact `target_key` too, after it has been assigned the value of `source_key`."""
        if source_key in self.references:
            self.references[target_key] = self.references[source_key]
            self.secrets[target_key] = self.secrets[source_key]

    def redact_config(self, value: Any, key: str = "") -> Any:
        """Return a copy of `value`, the config node at `key`, with references for secrets. Numbers are kept."""
        if isinstance(value, dict):
            return {name: self.redact_config(item, f"{key}.{name}") for name, item in value.items()}
        if isinstance(value, list):
            return [self.redact_config(item, f"{key}.{index}") for index, item in enumerate(value)]
        return self.references.get(key.removeprefix("."), value) if isinstance(value, str) else value

    def redact_text(self, text: str, on_console: bool = False) -> str:
        """Return `text` with references for secrets. With `on_console`, paths and short numbers are kept."""
        secrets = [(key, value, self.references[key]) for key, value in self.secrets.items()]
        secrets += [(key, os.environ.get(name, ""), f"${{oc.env:{name}}}") for key, name in sorted(self.variables)]
        for key, value, reference in sorted(secrets, key=lambda secret: -len(secret[1])):
            is_printable = key.endswith(("path", "cache")) or re.fullmatch(r"[\d.e-]{1,5}", value)
            if value and not (on_console and is_printable):
                text = reference.join(re.split(rf"(?<![^\W_]){re.escape(value)}(?![^\W_])", text))
        return text
