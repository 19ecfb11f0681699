"""Hydra's reader of YAML files, with a cache, support for a byte-order mark and a short error for other encodings."""

import pickle
from pathlib import Path

from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigResult

from runner.errors import UserError

# Each job of a sweep reads the same files. Hydra mutates the result, and unpickling is cheaper than `copy.deepcopy`.
_pickled_configs_by_text: dict[str, bytes] = {}


class FileConfigSource(file_config_source.FileConfigSource):
    """Has the name of its base class, because Hydra's plug-in scan rejects any other name for the `file` scheme."""

    def load_config(self, config_path: str) -> ConfigResult:
        if not self.is_config(config_path):
            return super().load_config(config_path)  # raises ConfigLoadError
        text = _read_utf8(Path(self.path, self._normalize_file_name(config_path)))
        if text not in _pickled_configs_by_text:
            _pickled_configs_by_text[text] = pickle.dumps(super().load_config(config_path).config)
        return ConfigResult(
            config=pickle.loads(_pickled_configs_by_text[text]),
            path=self.full_path(),
            provider=self.provider,
            header=self._get_header_dict(text),  # Hydra ignores a `# @package` line that follows a byte-order mark
        )


def _read_utf8(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line_number = error.object.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path} is not UTF-8 (line {line_number}). Save it with the UTF-8 encoding") from None


def register_config_source() -> None:
    """Call before composing. `--config-dir` always uses the `file` scheme, which no public API of Hydra can replace."""
    SourcesRegistry.instance().types["file"] = FileConfigSource
