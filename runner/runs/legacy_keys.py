"""Dataset keys that a release lacked, each with the value that reads the data as that release did.

These keys are outside a run's settings, because the data fingerprint covers their effect. `config.yaml` records them.
"""

from typing import Any, NamedTuple

from runner.runs.records import Settings


class LegacyKey(NamedTuple):
    targets: tuple[str, ...]  # the `dataset._target_`s that take the key
    default: Any  # as in conf/dataset/; any other value is the user's choice, and is never replaced
    legacy_value: Any


LEGACY_KEYS = {
    "split_by": LegacyKey(("runner.data.images.directory.load_image_folder",), default=None, legacy_value="index"),
    "special_tokens": LegacyKey(
        (
            "runner.data.text.sources.load_text",
            "runner.data.text.sources.load_hub_text",
            "runner.data.text.stdlib.load_stdlib",
        ),
        default="declared",
        legacy_value="guessed",
    ),
}


def get_default_keys(dataset: Settings) -> dict[str, LegacyKey]:
    """Return the entries of `LEGACY_KEYS` that apply to the config section `dataset` and have their default there."""
    return {
        name: key
        for name, key in LEGACY_KEYS.items()
        if dataset["_target_"] in key.targets and dataset.get(name, key.default) == key.default
    }


def get_legacy_values(recorded: Settings, dataset: Settings) -> Settings:
    """Return the legacy values that a `recorded` section has or implies, for keys with their default in `dataset`."""
    return {
        name: key.legacy_value
        for name, key in get_default_keys(dataset).items()
        if recorded.get(name, key.legacy_value) == key.legacy_value
    }
