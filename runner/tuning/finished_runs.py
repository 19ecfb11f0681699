"""What the launcher remembers of finished runs: their inputs, which must not change, and their directories."""

import hashlib
import json
import re
from contextlib import suppress
from pathlib import Path

from runner.errors import UserError
from runner.launch.compose import CONFIG_DIRECTORY
from runner.runs import records
from runner.runs.records import RunSummary
from runner.system.files import compute_digest, write_text

INPUT_KEY = re.compile(r"\b(dataset|model|experiment|init_from)[.=]")  # of an override that can select data or weights
EDIT_MESSAGE = (
    "was edited while the runs were in progress, so they do not compare."
    " Repeat the command, which trains the affected runs again"
)


class InputValidator:
    def __init__(self) -> None:
        self.digests: dict[tuple[str, str], str | None] = {}  # as the first run that needed each input recorded it

    def validate_run(self, summary: RunSummary, overrides: list[str]) -> None:
        """Raise if the code, data or initial weights differ from those of an earlier run that selected the same."""
        provenance, settings = summary["provenance"], summary["settings"]
        selection = json.dumps([list(filter(INPUT_KEY.search, overrides)), settings["dataset"]], sort_keys=True)
        digests = {(f"the code of {module}", ""): value for module, value in provenance["sources"].items()}
        digests["the data", selection] = provenance["fingerprints"]["data"]
        digests["init_from", selection] = settings.get("init_from")
        digests["the pretrained model", selection] = settings["model"].get("fingerprint")
        for key, value in digests.items():
            if self.digests.setdefault(key, value) != value:
                raise UserError(f"{key[0]} {EDIT_MESSAGE}")


class FinishedRuns:
    """An index on disk from a command to its run directories, which otherwise only a process could compute."""

    def __init__(self, directory: Path, config_dir: Path | None) -> None:
        self.directory = directory
        groups = ["task", *(path.name for path in CONFIG_DIRECTORY.iterdir() if path.is_dir())]
        self.config_directories = [CONFIG_DIRECTORY, *(config_dir / group for group in groups if config_dir)]
        self.config_digest = self._compute_config_digest()

    def find_directories(self, key: str) -> list[Path]:
        """Empty unless repeating the command would do nothing."""
        with suppress(FileNotFoundError, UserError):
            directories = list(map(Path, json.loads(self._get_path(key).read_text(encoding="utf-8"))))
            if all(map(_is_complete, directories)):
                return directories
        return []

    def add_directories(self, key: str, directories: list[Path]) -> None:
        """Does nothing once a YAML file has been edited, since the run may then not have the config of `key`."""
        if self._compute_config_digest() == self.config_digest:
            self.directory.mkdir(exist_ok=True)
            with suppress(UserError):  # two arms with one command may write at the same time
                write_text(self._get_path(key), json.dumps(list(map(str, directories))))

    def _get_path(self, key: str) -> Path:
        return self.directory / f"{compute_digest([key, self.config_digest])}.json"

    def _compute_config_digest(self) -> str:
        paths = sorted(path for root in self.config_directories for path in root.rglob("*.yaml") if path.is_file())
        return compute_digest({str(path): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths})


def _is_complete(directory: Path) -> bool:
    """False if the run has not ended, has rows left to send to W&B, or has a deleted model that it could restore."""
    summary = records.read_summary(directory)
    can_restore_model = (directory / records.CHECKPOINT).exists() and not (directory / records.MODEL).exists()
    if (summary["wandb"] or {}).get("behind") or (summary["status"] == "finished" and can_restore_model):
        return False
    return summary["status"] in records.FINAL_STATUSES
