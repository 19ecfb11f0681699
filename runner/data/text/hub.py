"""Streams the text of a split on the Hugging Face Hub, or in a local directory of the same layout."""

__lazy_modules__ = ["huggingface_hub"]

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import huggingface_hub

from runner.data.hub import load_builder, translate_hub_errors
from runner.data.text.table_files import extract_text
from runner.errors import UserError
from runner.runs.records import is_run_or_report
from runner.system.files import compute_digest

MISSING_NUMBER_VALUES = ["", "NA", "N/A", "NaN", "nan", "NULL", "null", "None"]


@dataclass
class HubTextReader:
    """Calling it yields a document for each row. Another process can resume from the result of `get_stream_state`."""

    location: str  # a Hub name or a local directory
    name: str
    config: str | None
    split: str
    revision: str | None
    column: str

    def __call__(self) -> Iterator[list[str]]:
        with translate_hub_errors(self.location, self.config):
            for record in self._dataset:
                yield [extract_text(record, self.column, self.name)]

    def get_stream_state(self) -> dict[str, Any]:
        return {"source": self._hash_source(), "state": self._dataset.state_dict()}

    def restore_stream_state(self, stream_state: dict[str, Any]) -> bool:
        """Return False, and restore nothing, if the data files or the version of `datasets` have changed."""
        with translate_hub_errors(self.location, self.config):
            if stream_state["source"] != self._hash_source():
                return False
            self._dataset.load_state_dict(stream_state["state"])
        return True

    def _hash_source(self) -> str:
        """The URL of a file on the Hub contains its commit hash."""
        return compute_digest([version("datasets"), list(map(str, self._get_data_files(self._builder)))])

    def _get_data_files(self, builder: Any) -> list[str]:
        return (builder.config.data_files or {}).get(self.split, [])

    @cached_property
    def _dataset(self) -> Any:
        return self._builder.as_streaming_dataset(self.split)

    @cached_property
    def _builder(self) -> Any:
        load = partial(load_builder, self.location, self.config, self.revision, data_files=self._read_card_data_files())
        builder = load()
        if builder.name == "csv":  # by default, pandas parses "null" as a missing value and "007" as 7
            features = builder.info.features or {}
            na_values = {key: MISSING_NUMBER_VALUES for key in features if "string" not in str(features[key])}
            builder = load(keep_default_na=False, na_values=na_values, converters={self.column: str})
        for file in self._get_data_files(builder):
            if is_run_or_report(Path(file).parent):  # `datasets` reads every file, and cannot exclude a directory
                raise UserError(
                    f"{file} would be read as data. Keep output, and earlier runs, outside {self.location}."
                )
        return builder

    def _read_card_data_files(self) -> Any:
        """Return the `data_files` of `config` in a local README.md, or None.

        Unless it receives them, `datasets` also requires the files of the first configuration.
        """
        card_path = Path(self.location).expanduser() / "README.md"
        if self.config and card_path.is_file():
            for entry in huggingface_hub.DatasetCard.load(card_path).data.get("configs") or []:
                if entry.get("config_name") == self.config:
                    return None if "data_dir" in entry else entry.get("data_files")
        return None
